"""`sk.register`: a type of the program's own, saved through two functions."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from shardkeep._base.errors import InvalidError, as_error
from shardkeep._base.names import names_under
from shardkeep._core import Scope
from shardkeep._protocols import registry
from shardkeep._protocols.contexts import Finish, LoadContext, Mode, SaveContext
from shardkeep._protocols.handlers import Handler

from . import rng
from .classes import FROM_STATE, ContainerType, newest_named
from .nodes import Node, has_text_keys, is_object, unregistered_dispatch
from .take_over import parameters_in, take_over

T = TypeVar("T")


def register(
    cls: type[T],
    *,
    to_state: Callable[[T], Mapping[str, Any]],
    from_state: Callable[[dict[str, Any]], T],
) -> None:
    """Lets a state hold objects of a class of your own. Call it on every rank.

    A load calls `to_state` on the object in the state, fills the tensors of the result in place,
    and passes the loaded dict to `from_state`. A mutable object, or a PyTorch tensor, then takes
    over the attributes of the result, so references to it stay good. An immutable one, such as a
    frozen dataclass, a named tuple or an enum, is replaced in its container. Where the state has
    `None`, the load builds the object from the checkpoint alone.

    Args:
        cls: The class. An object of a subclass is refused until that is registered too, since it
            may have more state. Registering a class again replaces its functions.
        to_state: Returns an object's contents as a dict with str keys. Its items may be anything
            that a state may hold. It is called at every save, and should not copy tensors.
        from_state: Builds an object from such a dict. Both must pass trainable tensors on as they
            are, since an optimizer refers to those. The first save checks that.

    Raises:
        InvalidError: If `cls` is not a class or is a basic one such as `dict`, or if a function is
            not callable.

    Examples:
        >>> class Scaled:
        ...     def __init__(self, data, scale):
        ...         self.data, self.scale = data, scale
        >>> sk.register(Scaled, to_state=vars, from_state=lambda state: Scaled(**state))
        >>> sk.save("scaled", {"w": Scaled(np.array([1, 2], "int8"), 0.5)})
        >>> w = Scaled(np.zeros(2, "int8"), 1.0)
        >>> _ = sk.load("scaled", {"w": w})
        >>> w.data * w.scale
        array([0.5, 1. ])
    """
    for what, function in (("to_state", to_state), ("from_state", from_state)):
        if not callable(function):
            raise InvalidError(f"{what} must be a function, not {function!r}")
    if cls is np.ndarray:
        raise InvalidError("ndarray cannot be registered, since states are made of it")
    registry.register_handler(cls, Registered(cls, to_state, from_state))


class Registered(Handler):
    needs_object = False

    def __init__(
        self, cls: type, to_state: Callable[[Any], Any], from_state: Callable[[Any], Any]
    ) -> None:
        self._cls, self._to_state, self._from_state = cls, to_state, from_state
        self._checked: set[str] = set()  # The names whose parameters survive a load.

    @staticmethod
    def of_record(record: str) -> Registered | None:
        """The handler that can build what a checkpoint has recorded, if the program has it."""
        own = {cls: h for cls, h in registry.handlers.items() if isinstance(h, Registered)}
        cls = newest_named(record, own) if record.endswith(f":{FROM_STATE}") else None
        return None if cls is None else own[cls]

    def _state_of(self, name: str, node: Any) -> dict[str, Any]:
        own = self._cls.__name__
        if type(node) is not self._cls:
            raise InvalidError(
                f"{name!r} is a {type(node).__name__}, but only its base {own} is registered, "
                "which may have less state; give it to sk.register too"
            )
        state = self._call(name, "to_state", self._to_state, node)
        if not isinstance(state, Mapping) or not has_text_keys(state):
            raise InvalidError(
                f"for {name!r}, to_state of {own} must return a dict with str keys, "
                f"not {state!r:.80}"
            )
        if again := [key for key, item in state.items() if item is node]:
            raise InvalidError(f"to_state of {own} has put {name!r} itself under {again[0]!r}")
        if name not in self._checked:
            self._check_keeps_parameters(name, node, dict(state))
            self._checked.add(name)
        return dict(state)

    def _call(self, name: str, what: str, function: Callable[[Any], Any], argument: Any) -> Any:
        try:
            return function(argument)
        except Exception as error:
            raise as_error(f"for {name!r}, {what} of {self._cls.__name__}", error) from error

    def _check_keeps_parameters(self, name: str, node: Any, state: dict[str, Any]) -> None:
        """An optimizer would go on training the old parameters, and the object would not learn."""
        is_tensor = unregistered_dispatch(self._cls).node is Node.TENSOR  # It stays itself.
        if is_tensor or not (parameters := parameters_in(node)):
            return
        generators = rng.capture(0)  # from_state may draw random numbers.
        try:
            kept = parameters_in(self.build(name, state))
        finally:
            rng.restore(generators)
        if not parameters.keys() <= kept.keys():
            raise InvalidError(
                f"{name!r} holds trainable tensors that to_state and from_state of "
                f"{self._cls.__name__} copy or leave out, so after a load an optimizer would train "
                "other tensors than the object uses. Pass the tensors or modules themselves "
                "through both functions: use vars, not dataclasses.asdict, and wrap no tensor anew"
            )

    def build(self, name: str, state: dict[str, Any]) -> Any:
        built = self._call(name, "from_state", self._from_state, state)
        if not isinstance(built, self._cls):
            raise InvalidError(
                f"for {name!r}, from_state of {self._cls.__name__} has returned a "
                f"{type(built).__name__}"
            )
        return built

    def save(self, context: SaveContext, name: str, node: Any, scope: Scope) -> None:
        state = self._state_of(name, node)
        record = f"{self._cls.__module__}:{self._cls.__qualname__}:{FROM_STATE}"
        has_objects = any(is_object(type(item)) for item in state.values())
        context.container(name, ContainerType("dict", record, has_objects).text(), scope)
        context.visit_all(names_under(f"{name}/", state), list(state.values()), scope)

    def load(self, context: LoadContext, name: str, node: Any, scope: Scope, mode: Mode) -> Finish:
        state = self._state_of(name, node)
        fill = context.visit(name, state, scope, Mode.COPY if mode is Mode.COPY else Mode.GROW)

        def finish() -> Any:
            if not context.stored.has(name):
                return node
            built = [self.build(name, fill() if fill else state)]
            # An object that the state has under two names takes over only the first's values.
            updated: set[int] = context.shared(_updated_ids)
            if mode is Mode.COPY or id(node) in updated:
                return built[0]
            updated.add(id(node))
            return take_over(node, built)

        return finish


def _updated_ids(_context: LoadContext) -> set[int]:
    return set()

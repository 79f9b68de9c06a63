"""The adapters and handlers that have been registered. It imports an adapter on first need."""

import functools
import pkgutil
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass

from shardkeep._base.errors import InvalidError, logger

from .framework import DataLoaders, Framework
from .groups import Launcher
from .handlers import AnyHandler

_ENTRY_POINTS = "shardkeep.adapters"
_BUILT_IN = (object, type(None), bool, int, float, str, bytes, dict, list, tuple)


@dataclass
class Registration:
    """A framework that is known, though the program may not use it."""

    name: str
    adapter: Framework | str
    trigger: str | None
    title: str
    launcher: Launcher | None = None
    source: str = "register_framework"

    def is_in_use(self) -> bool:
        return self.trigger is None or sys.modules.get(self.trigger) is not None

    def load(self) -> Framework:
        if not isinstance(self.adapter, str):
            return self.adapter
        what = f"the adapter {self.name} = {self.adapter}, from {self.source},"
        try:
            found = pkgutil.resolve_name(self.adapter)
            adapter = found() if isinstance(found, type) else found
        except InvalidError:  # The adapter refuses to work, and says why.
            raise
        except Exception as error:
            raise InvalidError(
                f"{what} cannot be loaded: {type(error).__name__}: {error}"
            ) from error
        if not isinstance(adapter, Framework):
            raise InvalidError(f"{what} is not a shardkeep.adapters.Framework, but {found!r}")
        self.adapter = adapter
        return adapter


_registrations: dict[str, Registration] = {}
handlers: dict[type, AnyHandler] = {}
on_change: list[Callable[[], None]] = []  # These clear the caches that depend on the two above.


def register_framework(
    name: str,
    adapter: Framework | str,
    *,
    trigger: str | None = None,
    title: str | None = None,
    launcher: Launcher | None = None,
) -> None:
    """Plugs a framework in. A package can instead declare an entry point in `shardkeep.adapters`.

    For handlers, the framework that was registered last is asked first. Registering a name again
    replaces its adapter.

    Args:
        name: The framework's name in checkpoints: letters, digits, "_" and ".".
        adapter: The adapter, or where to import it or its class from, as "module:attribute".
        trigger: A module. The adapter is imported and used only once the program has imported
            that. By default it is always used.
        title: The framework's name in messages. By default it is `name`.
        launcher: The environment variables that the framework's launcher sets.

    Raises:
        InvalidError: If `name` or `adapter` is not of that form.

    Examples:
        >>> sk.adapters.register_framework("mine", "mine_shardkeep:Adapter", trigger="mine")
    """
    if not isinstance(name, str) or not re.fullmatch(r"[\w.]+", name, re.ASCII):
        raise InvalidError(f"a framework's name has letters, digits, '_' and '.', not {name!r}")
    if not isinstance(adapter, Framework | str):
        raise InvalidError(
            f'an adapter is an instance of Framework, or "module:attribute", not {adapter!r}'
        )
    _registrations[name] = Registration(name, adapter, trigger, title or name, launcher)
    _changed()


def register_handler(cls: type, handler: AnyHandler) -> None:
    """Sets the handler for a class and its subclasses, ahead of any framework's.

    Args:
        cls: The class. Registering it again replaces its handler.
        handler: How its objects are saved and loaded.

    Raises:
        InvalidError: If `cls` is not a class or is a basic one such as `dict`, or if `handler` is
            not a handler.

    Examples:
        >>> class Skipped: ...
        >>> class SkippedHandler(sk.adapters.Handler):
        ...     def save(self, context, name, node, scope): ...
        >>> sk.adapters.register_handler(Skipped, SkippedHandler())
        >>> sk.save("some", {"a": 1, "b": Skipped()})
        >>> sk.open("some").plain_values()
        {'a': 1}
    """
    if not isinstance(cls, type):
        raise InvalidError(f"only a class can be registered, not {cls!r}")
    if cls in _BUILT_IN:
        raise InvalidError(f"{cls.__name__} cannot be registered, since states are made of it")
    if not isinstance(handler, AnyHandler):
        raise InvalidError(
            f"expected an instance of Handler or TensorHandler, or of ValueHandler, not {handler!r}"
        )
    handlers.pop(cls, None)  # The newest comes last.
    handlers[cls] = handler
    _changed()


def _changed() -> None:
    for clear in on_change:
        clear()


@functools.cache
def _discover() -> None:
    """An entry point's name is the framework's name, and also its trigger."""
    from importlib.metadata import entry_points  # It is slow to import.

    for point in entry_points(group=_ENTRY_POINTS):
        source = f"an entry point of {point.dist.name if point.dist else 'a package'}"
        own = Registration(point.name, point.value, point.name, point.name, source=source)
        if (known := _registrations.setdefault(point.name, own)) is not own:
            message = "the adapter %s = %s, from %s, is not used: %s has given that name already"
            logger.warning(message, point.name, point.value, source, known.source)


def registrations() -> dict[str, Registration]:
    """All known frameworks by name, in the order of their registration."""
    _discover()
    return _registrations


def frameworks() -> dict[str, Framework]:
    """The adapters of the frameworks that the program uses, likewise."""
    return {
        known.name: known.load() for known in list(registrations().values()) if known.is_in_use()
    }


def data_loaders() -> list[DataLoaders]:
    """What those adapters know about data loaders."""
    return [framework.data_loaders() for framework in frameworks().values()]

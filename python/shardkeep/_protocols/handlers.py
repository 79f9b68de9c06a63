"""The kinds of handler: for tensors, for objects that are one plain value, and for any other."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from shardkeep._base.errors import InvalidError
from shardkeep._core import Scope

from .contexts import Context, Finish, LoadContext, Mode, SaveContext
from .shards import Part


class Handler:
    """Saves and loads the objects of one type: a model, an optimizer, or an immutable array.

    Attributes:
        needs_object: Whether a load needs such an object in the state. If so, a list that held one
            is refused where the state has no item to fill. Set it to False if what the handler
            stores can stand for the object, as a numpy array can for an immutable array.

    Examples:
        >>> class Clock:
        ...     ticks = 0
        >>> class ClockHandler(sk.adapters.Handler):
        ...     def save(self, context, name, clock, scope):
        ...         context.value([name], clock.ticks, scope)
        ...     def load(self, context, name, clock, scope, mode):
        ...         context.request_value(name, scope)
        ...         return lambda: setattr(clock, "ticks", context.loaded_value(name))
        >>> sk.adapters.register_handler(Clock, ClockHandler())
        >>> sk.save("clock", {"clock": 12})
        >>> _ = sk.load("clock", {"clock": (clock := Clock())})
        >>> clock.ticks
        12
    """

    needs_object = True

    def takes_list(self, context: Context, name: str, items: Sequence[Any], scope: Scope) -> bool:
        """Returns whether a list or a tuple is one object, as the chunks of a model are.

        It is asked of the first item's handler. If so, `save` and `load` get the list as `node`.
        """
        return False

    def save(self, context: SaveContext, name: str, node: Any, scope: Scope) -> None:
        """Describes `node` through calls of `context`. By default, it refuses the object.

        Args:
            context: The save.
            name: The object's name. Its contents go at or below that.
            node: The object.
            scope: What it means if ranks give different data.
        """
        raise InvalidError(f"{name!r} is a {type(node).__name__}, which cannot be saved")

    def load(
        self, context: LoadContext, name: str, node: Any, scope: Scope, mode: Mode
    ) -> Finish | None:
        """Asks for the contents of `node`, and changes nothing yet. By default, it refuses.

        Args:
            context: The load.
            name: The object's name.
            node: The object.
            scope: The scope to pass on.
            mode: The mode to pass on to `context.visit`.

        Returns:
            None if filling tensors in place is all it takes. Otherwise a function, which is called
            once they are filled. If that returns a new object, the new one replaces `node` in its
            container, and the load fails if the container cannot be changed.
        """
        raise InvalidError(f"{name!r} is a {type(node).__name__}, which cannot be loaded")


class TensorHandler:
    """Shows the core the memory of a type of tensor, which a load fills in place.

    Such tensors have a `shape`, and can be wrapped in a `Shard` or a `FlatShard`.

    Attributes:
        is_weight: Whether they are checked for NaN even outside a model, as parameters are.

    Examples:
        >>> class Bytes(bytearray):
        ...     shape = property(lambda self: (len(self),))
        >>> class BytesHandler(sk.adapters.TensorHandler):
        ...     def add(self, context, names, tensors, scope, part):
        ...         for name, tensor in zip(names, tensors):
        ...             address = np.frombuffer(tensor, "uint8").ctypes.data
        ...             memory = sk.adapters.Memory("b", address, "uint8", tensor.shape, (1,), part)
        ...             context.add_memory(name, scope, memory)
        >>> sk.adapters.register_handler(Bytes, BytesHandler())
        >>> sk.save("bytes", {"b": Bytes([1, 2, 3])})
        >>> sk.open("bytes")["b"][:]
        array([1, 2, 3], dtype=uint8)
    """

    is_weight = False

    def add(
        self,
        context: Context,
        names: Sequence[str],
        tensors: Sequence[Any],
        scope: Scope,
        part: Part | None,
    ) -> None:
        """Passes each tensor to `context.add_memory`, or all to `context.add_memory_batch`.

        Args:
            context: The save or the load.
            names: The tensors' names.
            tensors: Tensors of one type. The context keeps them alive.
            scope: The scope to pass on.
            part: The `Shard` or `FlatShard` around the one tensor, if it has one.
        """
        raise NotImplementedError(f"{type(self).__name__} has no add method")

    def copy(self, tensor: Any) -> Any:
        """Returns a writable copy, which is filled for a `load_state_dict` method."""
        return tensor.copy()

    def is_trainable(self, tensor: Any) -> bool:
        """Returns whether an optimizer may refer to it, so that no copy can take its place."""
        return False

    def is_writable(self, tensor: Any) -> bool:
        """Returns whether a load can fill it. If not, a `PerRank` gets a filled copy."""
        return True

    def assign(self, tensor: Any, new: Any) -> Any:
        """For a subclass that was given to `sk.register`: makes `tensor` equal to `new`.

        Returns:
            `tensor`, or by default `new`, which then replaces it in its container.
        """
        return new


class ValueHandler:
    """Stores a small object, such as a config, as one plain value, and fills it in place.

    The ranks' objects may differ. With as many ranks, each gets its own back.

    Examples:
        >>> class Clock:
        ...     ticks = 0
        >>> class ClockHandler(sk.adapters.ValueHandler):
        ...     def capture(self, clock):
        ...         return clock.ticks
        ...     def restore(self, clock, state):
        ...         clock.ticks = state
        ...     def build(self, state):
        ...         self.restore(clock := Clock(), state)
        ...         return clock
        >>> sk.adapters.register_handler(Clock, ClockHandler())
        >>> sk.save("clock", {"clock": 12})
        >>> _ = sk.load("clock", {"clock": (clock := Clock())})
        >>> clock.ticks
        12
    """

    def capture(self, node: Any) -> Any:
        """Returns the object's state as a plain value."""
        raise NotImplementedError(f"{type(self).__name__} has no capture method")

    def restore(self, node: Any, state: Any) -> None:
        """Gives the object a state that `capture` has returned."""
        raise NotImplementedError(f"{type(self).__name__} has no restore method")

    def build(self, state: Any) -> Any:
        """Returns a new object with that state, for a load into None."""
        raise NotImplementedError(f"{type(self).__name__} has no build method")

    def check(self, node: Any, state: Any) -> Sequence[str]:
        """Raises if `restore` would, and changes nothing. By default it tries a copy.

        Returns:
            The names below the object's that `state` lacks. A load reports them as missing.
        """
        self.restore(self.build(self.capture(node)), state)
        return ()

    def merge(self, node: Any, states: list[Any]) -> Any:
        """Returns the state for a job of another size. By default, it refuses.

        Args:
            node: The object that is to be filled, or None.
            states: The different states that the ranks saved.
        """
        raise InvalidError("it differed among the ranks that saved it; load it on as many")


class GeneratorHandler(ValueHandler):
    """The handler for a random number generator, which other ranks seed anew if they must differ.

    Examples:
        >>> import random
        >>> isinstance(sk.adapters.handler_of(random.Random), sk.adapters.GeneratorHandler)
        True
    """

    def seed(self, node: Any, number: int) -> None:
        """Seeds it. The low 32 bits of `number` differ among ranks that must differ."""
        raise NotImplementedError(f"{type(self).__name__} has no seed method")


AnyHandler: TypeAlias = Handler | TensorHandler | ValueHandler

"""The calls through which a handler adds an object to a save or a load."""

import enum
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from shardkeep._base.arguments import DEFAULT_TIMEOUT
from shardkeep._core import Scope

from .groups import ProcessGroup
from .memory import Device, Memory
from .stored import Stored

T = TypeVar("T")

Finish: TypeAlias = Callable[[], Any]
"""Called once a load has filled the tensors. It returns what belongs in the object's place."""


class NotLoadedError(Exception):
    """A `Finish` lacks a part that the load left out, under strict=False or only=."""


def or_else(finish: Finish, fallback: Any) -> Any:
    """Calls a `Finish` whose names the load may have left out, under `strict=False` or `only=`.

    A handler that calls such a `Finish` directly is stopped there, and its whole object stays in
    the state. With this function it can go on without that part.

    Args:
        finish: The function to call.
        fallback: What to return if `finish` needs something that was not loaded.

    Returns:
        The result of `finish`, or `fallback`.

    Examples:
        >>> sk.adapters.or_else(lambda: "loaded", "as it was")
        'loaded'
    """
    try:
        return finish()
    except NotLoadedError:
        return fallback


class CallOptions(NamedTuple):
    """What a handler may need to know about the call that it works for.

    Attributes:
        step: The step that a Checkpointer saves; otherwise None.
        masters_only: Whether the 16-bit copies of master weights are left out.
        grows: Whether the load has `grow=`, so that a weight may be longer than it was saved.
        overlaps: Whether deferrable tensors are copied after the call has returned.
        dry_run: Whether `restore` only checks and measures the state. A handler should then raise
            what a save would, accept an object that training has yet to complete, and skip
            whatever has side effects or is slow.
        timeout: The call's timeout, in seconds.
        is_first_save: Whether a Checkpointer has taken no snapshot since its start or its restore.
        remembers: Whether the next save can `recall` what this one is given to `remember`.
        has_coordinates: Whether a guide and coordinates say where this rank's plain tensors lie.

    Examples:
        >>> sk.adapters.CallOptions().dry_run
        False
    """

    step: int | None = None
    masters_only: bool = False
    grows: bool = False
    overlaps: bool = False
    dry_run: bool = False
    timeout: float = DEFAULT_TIMEOUT
    is_first_save: bool = False
    remembers: bool = False
    has_coordinates: bool = False


class Mode(enum.Enum):
    """How a load treats the containers and tensors below a name.

    Attributes:
        EXACT: The state says what there is. Containers and tensors are filled in place.
        GROW: The same, but containers also take the items that only the checkpoint has.
        COPY: As GROW, but copies are filled, as `load_state_dict` expects. Trainable tensors and
            shards are still filled in place.

    Examples:
        >>> [mode.name for mode in sk.adapters.Mode]
        ['EXACT', 'GROW', 'COPY']
    """

    EXACT = enum.auto()
    GROW = enum.auto()
    COPY = enum.auto()


class Context(Protocol):
    """The calls that saves and loads have in common. A context serves one call on one rank.

    A name is a state's keys joined with "/", each passed through `escape`. A handler passes on the
    `scope` that it was given, or `max(scope, other)` to let the ranks' data differ more.

    Attributes:
        group: The ranks of the call. A handler must not start a collective on it.
        options: The options of the call.
        loading: Whether it is a load.
        top_level: The state's top-level items, by name.

    Examples:
        >>> class Pair:
        ...     def __init__(self, left, right):
        ...         self.left, self.right = left, right
        >>> class PairHandler(sk.adapters.Handler):
        ...     def save(self, context, name, pair, scope):
        ...         context.tensor(f"{name}/left", pair.left, scope)
        ...         context.tensor(f"{name}/right", pair.right, scope)
        ...     def load(self, context, name, pair, scope, mode):
        ...         self.save(context, name, pair, scope)
        >>> sk.adapters.register_handler(Pair, PairHandler())
        >>> sk.save("pair", {"pair": Pair(np.ones(2), np.zeros(3))})
        >>> list(sk.open("pair"))
        ['pair/left', 'pair/right']
    """

    group: ProcessGroup
    options: CallOptions
    loading: bool
    top_level: Mapping[str, Any]

    def tensor(self, name: str, tensor: Any, scope: Scope) -> None:
        """Adds a tensor, a `Shard` or a `FlatShard`, to be saved or to be filled in place."""

    def tensors_seen(self) -> Sequence[tuple[Sequence[str], Sequence[Any], Scope]]:
        """Returns the tensors and shards so far, in runs of one type: names, objects and scope."""

    def mark_model(self, name: str) -> None:
        """Says that the tensors below `name` are weights, which are checked for NaN."""

    def is_model(self, name: str) -> bool:
        """Returns whether `mark_model` has been given `name`."""

    def defer(self, work: Callable[[], None], *, first: bool = False, last: bool = False) -> None:
        """Runs `work` once the rest of the state has been seen, as an optimizer needs its model.

        Args:
            work: It may add entries.
            first: Whether it comes before the work that was deferred without `first`.
            last: Whether it also waits for the work that was deferred without `last`.
        """

    def shared(self, factory: Callable[[Any], T]) -> T:
        """Returns `factory(context)`, which is made once for each call.

        An adapter's handlers keep there what they must tell each other, and what must stay alive
        until the call has ended.
        """

    def add_memory(self, name: str, scope: Scope, *pieces: Memory) -> None:
        """Adds a tensor by its memory, which must stay alive until the call has ended.

        Args:
            name: The tensor's name.
            scope: What it means if ranks give different data.
            *pieces: Usually one. Several are `Shard`s of one tensor that lie apart in memory.
        """

    def add_memory_batch(
        self,
        names: Sequence[str],
        scope: Scope,
        addresses: Sequence[int],
        keys: Sequence[Hashable],
        describe: Callable[[int], Memory],
    ) -> None:
        """Does what `add_memory` does, but faster for many tensors of few layouts.

        Args:
            names: The tensors' names.
            scope: What it means if ranks give different data.
            addresses: Each tensor's address.
            keys: Equal for two tensors exactly if their `Memory` differs only in the address. A key
                must hold something that no other adapter's has, such as the framework's dtype.
            describe: Gives the `Memory` of the tensor at an index. It is called once for each key.
        """

    def on_filled(self, work: Callable[[], object]) -> None:
        """Runs `work` after a load has read the tensors, and before any `Finish`.

        It is for copying a stand-in on the host back to its tensor. A save never runs `work`.
        """

    def use_device(self, device: Device) -> None:
        """Gives the way to the tensors that have made-up addresses. A state can have only one."""


class SaveContext(Context, Protocol):
    """The calls with which `Handler.save` describes an object.

    Examples:
        >>> class Counter:
        ...     count = 7
        >>> class CounterHandler(sk.adapters.Handler):
        ...     def save(self, context, name, counter, scope):
        ...         context.visit(f"{name}/count", counter.count, scope)
        >>> sk.adapters.register_handler(Counter, CounterHandler())
        >>> sk.save("counter", {"counter": Counter()})
        >>> sk.open("counter").plain_values()
        {'counter/count': 7}
    """

    def visit(self, name: str, node: Any, scope: Scope) -> None:
        """Adds anything that a state may hold. A container of plain values becomes one value."""

    def visit_all(self, names: Sequence[str], nodes: Sequence[Any], scope: Scope) -> None:
        """Visits each of `nodes`. It is much faster than `visit` for runs of tensors."""

    def value(self, names: Sequence[str], value: Any, scope: Scope) -> None:
        """Adds a plain value under each of `names`. It is stored once."""

    def text(self, names: Sequence[str], text: str, scope: Scope) -> None:
        """Adds a plain value that is encoded already, as `LoadContext.loaded_text` gives it."""

    def container(self, name: str, type_name: str, scope: Scope) -> None:
        """Stores what the names below `name` form, which a load finds as `StoredEntry.type`."""

    def stateful(self, name: str, node: Any, scope: Scope) -> None:
        """Adds the result of `node.state_dict()`."""

    def preallocate(self, name: str, like: Any, scope: Scope) -> None:
        """In a dry run, counts a tensor that will exist later, and will be held as `like` is."""

    def attach(self, prefix: str, files: Mapping[str, bytes]) -> None:
        """Stores small files with a model, for its export. One rank is enough to give them.

        Args:
            prefix: What the names of the model's tensors begin with, such as "model/".
            files: The contents by name. They get no names in the open checkpoint.
        """

    def remember(self, key: Hashable, memo: object) -> None:
        """Keeps `memo` until the Checkpointer's next save has ended. It must hold no tensor.

        Args:
            key: It must hold something that no other adapter's has, such as a class.
            memo: What the handler need not work out again, if it then finds nothing changed.
        """

    def recall(self, key: Hashable) -> Any:
        """Returns what the previous save has remembered under `key`, or None."""

    def record(self, work: Callable[[], None]) -> object:
        """Runs `work`, which calls `add_memory` and `add_memory_batch` alone.

        Returns:
            The tensors that it has added, by their addresses, for `replay`.
        """

    def replay(self, recorded: object) -> None:
        """Adds those tensors again. The handler must know that they lie just as they did."""

    def mark_frozen(self, names: Iterable[str]) -> None:
        """Says that these weights are not expected to change, so that steps can share files."""

    def mark_extra(self, names: Iterable[str]) -> None:
        """Says that these names in a model are not weights, and so may hold NaN."""

    def mark_deferrable(self, names: Iterable[str], watch: Callable[[], str | None]) -> None:
        """With `options.overlaps`, lets these tensors be copied after the call has returned.

        Args:
            names: Tensors that only an optimizer's step changes. `Framework.before_each_step` must
                make that step wait.
            watch: Returns the name of one that has been written since, or None. It is also called
                from another thread.
        """


class LoadContext(Context, Protocol):
    """The calls with which `Handler.load` asks for an object's contents.

    A load has two passes. First the handlers ask for names, and must change nothing. Once the
    requests of all ranks match the checkpoint, the tensors are read and each `Finish` is called.

    Attributes:
        stored: The checkpoint's names.

    Examples:
        >>> class Frozen(tuple): ...
        >>> class FrozenHandler(sk.adapters.Handler):
        ...     def load(self, context, name, node, scope, mode):
        ...         filled = context.fill(name, np.empty(len(node)), scope)
        ...         return lambda: Frozen(filled().tolist())
        >>> sk.adapters.register_handler(Frozen, FrozenHandler())
        >>> sk.save("numbers", {"x": np.array([1.0, 2.0])})
        >>> _ = sk.load("numbers", state := {"x": Frozen([0.0, 0.0])})
        >>> state
        {'x': (1.0, 2.0)}
    """

    stored: Stored

    def visit(self, name: str, node: Any, scope: Scope, mode: Mode) -> Finish | None:
        """Asks for anything that a state may hold.

        Returns:
            A `Finish`, which the handler's own must call, or None if `node` is filled in place.
        """

    def stateful(self, name: str, node: Any, scope: Scope) -> Finish:
        """Asks for what `node.state_dict()` has. The result calls `node.load_state_dict`."""

    def fill(self, name: str, tensor: Any, scope: Scope) -> Finish:
        """Fills a new tensor or shard. The result returns it, but only if it was loaded."""

    def fill_copy(self, name: str, tensor: Any, scope: Scope) -> Finish | None:
        """Fills a copy of `tensor`, even of a trainable one. Returns what `visit` does."""

    def build(self, name: str, scope: Scope, *, framework: str = "") -> Finish:
        """Builds whatever is stored at and below `name`, with nothing in the state to go by.

        Args:
            name: A name that the checkpoint has.
            scope: The scope of what is built.
            framework: The adapter that is asked first for new tensors. By default it is the one
                that saved them.

        Returns:
            A `Finish` that returns what was built.
        """

    def update(
        self, name: str, container: Any, items: Mapping[Any, Finish], mode: Mode
    ) -> Finish | None:
        """Returns a `Finish` that puts the results of `items` into a dict, a list or a tuple."""

    def request_value(self, name: str, scope: Scope) -> None:
        """Asks for a plain value, which a `Finish` then gets from `loaded_value`."""

    def loaded_value(self, name: str, *, exact: bool = True) -> Any:
        """In a `Finish`, returns a value that was requested.

        Args:
            name: The value's name.
            exact: Whether it is an error if the program lacks the class of a part of the value.
                Otherwise that part is given as its plain content.
        """

    def loaded_text(self, name: str) -> str | None:
        """In a `Finish`, returns a requested value as it is encoded, or None if not loaded."""

    def replace_key(self, key: str, keys: Iterable[str]) -> None:
        """Says that the object at the top-level `key` is stored under the top-level `keys`.

        Stored names under those then count as unused if no rank asks for them.
        """

    def expect_megatron_model(self, record: str, trained: Sequence[str]) -> None:
        """Says that "model" has Megatron-Core's names. The load may then start again with those.

        Args:
            record: The model's settings as JSON, for the built-in guides and the load's checks.
            trained: This rank's trained parameters, in the order of their registration. They tell
                equal weights apart in the buffers of Megatron's distributed optimizer.
        """

    def allow_missing(self, names: Iterable[str]) -> None:
        """Says that the checkpoint need not have these names, even for a strict load."""

    def after_finishing(self, work: Callable[[], None]) -> None:
        """Runs `work` after every `Finish`. If it raises, the load fails on all ranks."""

    def on_success(self, work: Callable[[], None]) -> None:
        """Runs `work` once the load has succeeded on all ranks, so it may be a collective."""

    def on_failure(self, work: Callable[[], None]) -> None:
        """Runs `work` if the load fails, to take back what the first pass had to change."""

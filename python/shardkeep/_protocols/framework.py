"""A framework's adapter, and the parts of it that are not handlers."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from shardkeep._base.errors import InvalidError
from shardkeep._core import Scope

from .contexts import Finish, LoadContext, Mode
from .groups import Job, ProcessGroup
from .handlers import AnyHandler
from .stored import StoredEntry


class Generators(Protocol):
    """A framework's global random number generators, which `sk.RNG` saves for each rank.

    They may also have a method `can_restore(state)`. If that returns False, as it must on all ranks
    alike, every generator is seeded as for a job of another size.

    Examples:
        >>> generator = np.random.default_rng()
        >>> class MyGenerators:
        ...     def capture(self):
        ...         return {"mine": generator.bit_generator.state}
        ...     def restore(self, state):
        ...         generator.bit_generator.state = state.get("mine", self.capture()["mine"])
        ...     def seed(self, number):
        ...         generator.bit_generator.state = np.random.PCG64(number).state
    """

    def capture(self) -> dict[str, Any]:
        """Returns their state as plain values, under keys that no other framework uses."""

    def restore(self, state: dict[str, Any]) -> None:
        """Sets their state. `state` has the keys of the frameworks that the saving job used."""

    def seed(self, number: int) -> None:
        """Seeds them, for a job of another size. The low 32 bits differ among the ranks."""


class ValueCodec(Protocol):
    """Turns a framework's small objects, such as dtypes, into plain values and back.

    Examples:
        >>> from fractions import Fraction
        >>> class MyValues:
        ...     def encode(self, value):
        ...         return ["fraction", str(value)] if type(value) is Fraction else None
        ...     def decode(self, parts):
        ...         return Fraction(parts[1])
    """

    def encode(self, value: Any) -> list[Any] | None:
        """Returns `[kind, content, ...]` as plain values, or None for an unknown object.

        `sk.open` shows `content` in a program that has not imported the framework.
        """

    def decode(self, parts: list[Any]) -> Any:
        """Returns the object for which `encode` gave `parts`."""


class DataLoaders:
    """What `sk.Batches` needs to know about a framework's data loaders. Every method is optional.

    Without them, `sk.Batches` resumes any iterable by loading and discarding the batches that it
    has given before.

    Examples:
        >>> class MyLoaders(sk.adapters.DataLoaders):
        ...     def skip(self, loader, count):
        ...         return (loader[count:], 0) if type(loader) is range else (loader, count)
        >>> MyLoaders().skip(range(5), 3)
        (range(3, 5), 0)
    """

    def skip(self, loader: Any, count: int) -> tuple[Any, int]:
        """Skips batches without loading them, and leaves `loader` itself as it is.

        Returns:
            A loader, and how many of its batches to discard so that `count` are skipped in all.
        """
        return loader, count

    def open(self, loader: Any) -> Any:
        """Returns what to iterate for one epoch of `loader`, which is usually the loader itself."""
        return loader

    def order_of(self, loader: Any) -> Any:
        """Returns a plain value for how a loader shuffles, if other ranks would do it otherwise.

        It is None for any other loader. A job that resumes within an epoch gives the saved value to
        `reorder`.
        """
        return None

    def reorder(self, loader: Any, order: Any, epoch: int) -> Any:
        """Returns a loader that has the batch sizes of `loader`, and the saved job's `order`."""
        return loader

    def with_indices(self, loader: Any, sampler: Any, indices: Iterable[Any]) -> Any:
        """Returns a copy of a loader over an `sk.Sampler`, or None for another framework's loader.

        The copy loads `indices` in place of those of `sampler`. It has a `generator` of its own,
        which `sk.Batches` seeds with `manual_seed` at each epoch.
        """
        return None

    def position_in(self, loader: Any) -> Any:
        """Returns an object that keeps the position in `loader` for `sk.Batches`, or None.

        It is for loaders that `sk.Batches` cannot replay, such as those that read ahead. The object
        has an `epoch`, `batches_left()`, `open()` for those batches, `next_epoch()` and
        `move_to(epoch, batches, generators)`, and a handler that saves and loads it.
        """
        return None

    def is_private_generator(self, generator: Any) -> bool:
        """Returns whether a loader's `generator` is one that `sk.RNG` does not save.

        `sk.Batches` then seeds it at each epoch, with `initial_seed` and `manual_seed`.
        """
        return False

    def seed_worker(self, seed: int) -> None:
        """Seeds the framework's global generator in a worker process, before it loads a batch."""


class Framework:
    """A framework's adapter. A subclass overrides the methods that apply to it.

    Examples:
        >>> class Model: ...
        >>> class ModelHandler(sk.adapters.Handler): ...
        >>> class Mine(sk.adapters.Framework):
        ...     def handler_for(self, cls):
        ...         return ModelHandler() if issubclass(cls, Model) else None
        >>> sk.adapters.register_framework("mine", Mine())
        >>> type(sk.adapters.handler_of(Model)).__name__
        'ModelHandler'
    """

    def handler_for(self, cls: type) -> AnyHandler | None:
        """Returns the handler for objects of `cls`, or None. The answer is cached."""
        return None

    def allocate(self, entry: StoredEntry) -> Any:
        """Returns a new tensor for a load to fill where the state has none, or None.

        If no adapter gives one, the load makes a numpy array.
        """
        return None

    def build(self, context: LoadContext, entry: StoredEntry, scope: Scope) -> Finish | None:
        """Builds a stored tensor subclass where the state has none, or returns None."""
        return None

    def load_mapping(
        self,
        context: LoadContext,
        entry: StoredEntry,
        mapping: Mapping[Any, Any],
        scope: Scope,
        mode: Mode,
    ) -> Finish | None:
        """Fills a dict from a container that a handler stored, or returns None to leave it be.

        This is how an optimizer's `state_dict` loads what was saved from a live optimizer.
        """
        return None

    def generators(self) -> Generators | None:
        """Returns the global random number generators, if the framework has any."""
        return None

    def value_codec(self) -> ValueCodec | None:
        """Returns the codec for the framework's small objects, if it has any."""
        return None

    def data_loaders(self) -> DataLoaders:
        """Returns what `sk.Batches` needs to know about the framework's data loaders."""
        return DataLoaders()

    def job(self) -> Job | None:
        """Returns this process's place in a distributed job, or None if it is in none."""
        return None

    def owns_group(self, group: Any) -> bool:
        """Returns whether the `group=` of a call is this framework's, if several have a job."""
        return False

    def process_group(self, group: Any) -> ProcessGroup:
        """Returns Shardkeep's own connections among some ranks, once `job` says they have joined.

        It is called for every operation, so it should connect once and keep the result.

        Args:
            group: The `group=` of the call. None stands for the whole job.
        """
        raise InvalidError(f"the adapter {type(self).__name__} has a job, but no process_group")

    def before_each_step(self, wait: Callable[[], None], is_needed: Callable[[], bool]) -> None:
        """For `overlap=True`: makes every optimizer call `wait` before it changes a tensor.

        It is called many times with the same arguments, and should install its hook once.

        Args:
            wait: Waits until the deferrable tensors are copied.
            is_needed: Returns whether a copy is under way.
        """

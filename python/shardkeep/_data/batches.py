"""The position in the training data."""

import collections
import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

from shardkeep._base.arguments import whole_number
from shardkeep._base.errors import InvalidError
from shardkeep._distributed.ranks import place_in_job
from shardkeep._protocols import registry
from shardkeep._state import rng, values
from shardkeep.adapters import (
    Finish,
    Handler,
    LoadContext,
    Mode,
    SaveContext,
    Scope,
    register_handler,
)

from .epochs import Epochs, discard, generators_at
from .resumable_loader import ResumableLoader, sampler_of

T = TypeVar("T")
_OVER_SAMPLER = ("epoch", "samples", "length", "seed", "shuffle")
_OVER_OTHERS = ("epoch", "global_batches", "rng")
_PARTS_OF_LOADER = ("batch_sampler", "sampler", "dataset")
# These cut one order of the samples into batches, whatever their size and the number of ranks.
_IN_ORDER = ("BatchSampler", "DistributedBatchSampler")


def _first_number(loader: Any, *keys: str) -> int | None:
    holders = [loader, *(getattr(loader, part, None) for part in _PARTS_OF_LOADER)]
    found = (getattr(holder, key, None) for holder in holders for key in keys)
    return next((number for number in found if type(number) is int), None)


def _generators() -> str:
    return values.encode("the random state", rng.capture(0))


def _once_through(loader: Iterable[T]) -> Iterator[T]:
    """Some loaders are their own iterators, and each `iter` of those would start them again."""
    for known in registry.data_loaders():
        loader = known.open(loader)
    return (batch for batch in loader)


def _in_whole_steps(
    batches: Iterator[T], per_step: int, begun: int
) -> Iterator[tuple[T, float, None]]:
    wanted = per_step - begun
    while len(step := list(itertools.islice(batches, wanted))) == wanted:
        yield from ((batch, 1 / per_step, None) for batch in step)
        wanted = per_step


def _from_position(position: Any, per_step: int, begun: int) -> Iterator[tuple[Any, float, None]]:
    """It takes no batch early where it can count them, as the loader notes when it has ended."""
    left, batches = position.batches_left(), position.open() or iter(())
    if left is None:
        yield from _in_whole_steps(batches, per_step, begun)
    else:
        dropped = (left + begun) % per_step
        for number, batch in zip(range(left - dropped, 0, -1), batches, strict=False):
            if number == 1 and dropped:
                collections.deque(batches, 0)
            yield batch, 1 / per_step, None
        collections.deque(batches, 0)
    position.next_epoch()


class Batches(Generic[T]):
    """A data loader that keeps its position: a `for` over it gives the rest of the current epoch.

    Put it into the state, and a resumed job goes on at the next batch. An epoch is always a whole
    number of steps.

    Over a `Sampler`, the position is counted in samples, and holds for any number of ranks and any
    batch size. Over any other loader it is counted in steps, which a load converts where it can,
    and the batches at an epoch's end that do not fill a step are dropped.

    Args:
        loader: A data loader, or anything else that can be iterated again for each epoch.
        per_step: How many of the loader's batches make one step, as in gradient accumulation.

    Examples:
        >>> data = sk.Batches(["a", "b", "c"])
        >>> next(iter(data))
        'a'
        >>> sk.save("position", {"data": data})
        >>> resumed = sk.Batches(["a", "b", "c"])
        >>> _ = sk.load("position", {"data": resumed})
        >>> list(resumed), resumed.epoch
        (['b', 'c'], 1)
    """

    # A trainer's adapter sets these two. `_advice` ends the errors of a resume on other data.
    _advice = "to begin anew on the data, leave it out of the state that is restored"
    _restarts_epoch = False  # Whether a load goes to the start of the saved epoch.

    def __init__(self, loader: Iterable[T], per_step: int = 1) -> None:
        self._loader: Any = loader
        self._per_step = whole_number("per_step", per_step, 1)
        self._epoch = 0
        self._given = 0  # Of the loader's batches, in this epoch.
        self._rest: Iterator[tuple[T, float, int | None]] | None = None
        self._start = "null"  # The generators as the epoch began, which may decide its order.
        self._order: Any = None  # How the job that began this epoch shuffled, after a resume.
        self._epochs = Epochs(loader)
        sampler = sampler_of(loader)
        self._resumable = (
            None if sampler is None else ResumableLoader(loader, sampler, self._per_step)
        )
        kept = (
            () if sampler is not None else (x.position_in(loader) for x in registry.data_loaders())
        )
        self._kept = next((position for position in kept if position is not None), None)
        self._samples = 0  # Over a Sampler: those in this epoch's finished steps, on all ranks.
        self._weight = 1 / self._per_step

    @property
    def epoch(self) -> int:
        """How many epochs are finished."""
        return int(self._kept.epoch) if self._kept else self._epoch

    @property
    def weight(self) -> float:
        """What the last batch's mean loss counts for in its step, if ranks average their gradients.

        It is 1 / per_step, except where the batches at the end of an epoch differ in size.
        """
        return self._weight

    def __len__(self) -> int:
        """The number of batches in a whole epoch."""
        if self._resumable:
            return self._resumable.plan().steps(0) * self._per_step
        return len(self._loader) // self._per_step * self._per_step

    def __iter__(self) -> Iterator[T]:
        """Counts the batches as it gives them out, since workers load ahead."""
        while True:
            if self._rest is None:  # A restore in the middle of the loop resets it too.
                self._rest = self._open()
            rest, self._rest = self._rest, None  # If it fails, the next loop opens it anew.
            try:
                batch, self._weight, samples = next(rest)
            except StopIteration:
                self._epoch, self._given, self._samples = self._epoch + 1, 0, 0
                self._order = None
                return
            self._rest = rest
            self._given, self._samples = self._given + 1, samples or self._samples
            yield batch

    def _left(self) -> int:
        """The batches that this epoch has yet to give. It may be none, just before its end."""
        if not self._resumable:
            return len(self) - self._given
        steps = self._resumable.plan().steps(self._samples)
        return steps * self._per_step - self._given % self._per_step

    def _open(self) -> Iterator[tuple[T, float, int | None]]:
        """The result must not refer to self: workers in a reference cycle are slow to end."""
        begun = self._given % self._per_step
        if self._resumable:
            return itertools.islice(self._resumable.open(self._epoch, self._samples), begun, None)
        if self._kept:
            return _from_position(self._kept, self._per_step, begun)
        return _in_whole_steps(self._replay(), self._per_step, begun)

    def _replay(self) -> Iterator[T]:
        loader, skip = self._loader, self._given
        self._epochs.begin(self._epoch)
        if not skip:
            self._start = _generators()
            return _once_through(loader)
        has_other_order = self._order not in (None, self._own_order())
        for known in registry.data_loaders():
            if has_other_order:
                loader = known.reorder(loader, self._order, self._epoch)
            loader, skip = known.skip(loader, skip)
        with generators_at(values.decode("the random state", self._start)):
            batches = _once_through(loader)
            discard(batches, skip, self._epoch, self._advice)
        return batches

    def _own_order(self) -> Any:
        orders = (known.order_of(self._loader) for known in registry.data_loaders())
        return next((order for order in orders if order is not None), None)

    def _move_to(
        self, epoch: int, global_batches: int, start: str | None = None, order: Any = None
    ) -> None:
        self._order = order if global_batches else None
        self._epoch, self._given = epoch, global_batches * self._per_step
        self._start, self._rest = start or _generators(), None
        if self._resumable:
            self._samples = self._resumable.plan().done_after(global_batches)
        elif self._kept:
            self._epochs.begin(epoch)
            self._kept.move_to(epoch, self._given, values.decode("the random state", self._start))

    def _forget_loop(self) -> None:
        self._given, self._rest = 0, None

    def _sample_position(self) -> tuple[int, int, int, bool]:
        """Over a Sampler: the last four arguments of `_move_to_sample`."""
        assert self._resumable
        sampler = self._resumable.sampler
        return self._samples, sampler._length, sampler._seed, sampler._shuffle

    def _move_to_sample(
        self, name: str, epoch: int, samples: int, length: int, seed: int, shuffle: bool
    ) -> None:
        assert self._resumable
        sampler = self._resumable.sampler
        if samples == length:
            samples = sampler._length
        elif samples and length != sampler._length:
            raise InvalidError(
                f"{name!r} was saved after {samples} of {length} samples, but the Sampler "
                f"has {sampler._length}. Resume with the same data, or {self._advice}"
            )
        sampler._seed, sampler._shuffle = seed, shuffle
        self._epoch, self._given, self._samples, self._rest = epoch, 0, samples, None

    def _check_between_steps(self, name: str) -> None:
        if extra := self._given % self._per_step:
            raise InvalidError(
                f"{name!r} has given {extra} of a step's {self._per_step} batches. Gradients are "
                "not saved, so save after the optimizer's step"
            )

    def _own_ranks(self) -> int | None:
        """The number of ranks among which the loader distributes the samples, if it tells."""
        return _first_number(self._loader, "num_replicas", "nranks", "num_processes")

    def _sizes(self) -> dict[str, int | None]:
        """The steps in an epoch and the samples in a step, as far as the loader tells them."""
        steps = None
        with contextlib.suppress(TypeError, ValueError):  # It has no length.
            steps = len(self) // self._per_step
        size = _first_number(self._loader, "batch_size")
        ranks = self._own_ranks() or place_in_job()[1]
        return {"steps": steps, "global_batch": size and size * ranks * self._per_step}

    def _steps_like(self, name: str, done: int, saved: dict[str, Any], ranks: int) -> int:
        """How many steps take the samples that `done` steps took with those sizes and `ranks`."""
        own = {key: number for key, number in self._sizes().items() if number and saved.get(key)}
        steps, old_steps = own.get("steps", 0), saved["steps"] if "steps" in own else 0
        size, old_size = (s["global_batch"] if "global_batch" in own else 1 for s in (own, saved))
        # The last batches may be rounded to one step more.
        has_same_data = abs(steps * size - old_steps * old_size) <= max(size, old_size)
        if steps == old_steps > 0 and (size == old_size or not has_same_data):
            return done  # Ranks that share their batches have made the sizes seem to differ.
        if has_same_data and size == old_size:
            return done
        batcher = type(getattr(self._loader, "batch_sampler", None)).__name__
        # A program that shards its data itself gives other ranks another order.
        is_in_order = batcher in _IN_ORDER and (
            self._own_ranks()
            or ranks == place_in_job()[1] == 1
            or (saved.get("order") and self._own_order())
        )
        if has_same_data and steps and is_in_order and not done * old_size % size:
            return done * old_size // size
        had, has = (", ".join(f"{key}={sizes[key]}" for key in own) for sizes in (saved, own))
        raise InvalidError(
            f"{name!r} was saved within an epoch with {had}, but now has {has}, so it would skip "
            f"or repeat samples. Resume with the same data and global batch, or {self._advice}"
        )

    def _position(self) -> tuple[int, int]:
        """The epoch of the next batch, and the steps that are done in it."""
        done = self._given // self._per_step
        try:
            is_over = done > 0 and self._given == len(self)
        except (TypeError, ValueError):  # It has no length.
            is_over = False
        return (self._epoch + 1, 0) if is_over else (self._epoch, done)


class _Handler(Handler):
    needs_object = False

    def save(self, context: SaveContext, name: str, batches: Batches[Any], scope: Scope) -> None:
        if context.options.dry_run:
            return
        batches._check_between_steps(name)
        if batches._resumable:
            position = (batches.epoch, *batches._sample_position())
            for key, value in zip(_OVER_SAMPLER, position, strict=True):
                context.value([f"{name}/{key}"], value, scope)
            return
        if batches._kept:
            context.visit(name, batches._kept, scope)
            return
        epoch, done = batches._position()
        context.value([f"{name}/epoch"], epoch, scope)
        context.value([f"{name}/global_batches"], done, scope)
        start = batches._start if done else "null"
        context.text([f"{name}/rng"], start, max(scope, Scope.BUFFER))
        order = batches._order or batches._own_order()
        sizes = batches._sizes() | ({"order": order} if order else {})
        context.value([f"{name}/sizes"], sizes, max(scope, Scope.BUFFER))

    def load(
        self, context: LoadContext, name: str, batches: Batches[Any], scope: Scope, mode: Mode
    ) -> Finish | None:
        if batches._kept and not context.stored.find(f"{name}/global_batches"):
            context.after_finishing(batches._forget_loop)
            finish_position = context.visit(name, batches._kept, scope, mode)
            return finish_position and (lambda: finish_position() and batches)
        keys = _OVER_SAMPLER if batches._resumable else _OVER_OTHERS
        names, own_scope = [f"{name}/{key}" for key in keys], max(scope, Scope.BUFFER)
        for key, each in zip(keys, names, strict=True):
            context.request_value(each, own_scope if key == "rng" else scope)
        # The steps that are done, where that is not the number that was saved.
        steps, stored = 0 if batches._restarts_epoch else None, context.stored
        saved: dict[str, Any] = {}
        if not batches._resumable and (sizes := stored.find(f"{name}/sizes")):
            context.request_value(sizes.name, own_scope)
            may_differ = steps is None and sizes.loadable and stored.find(names[1])
            if may_differ and (done := stored.value(names[1])):
                saved = stored.value(sizes.name)
                steps = batches._steps_like(name, done, saved, stored.world_size)

        def finish() -> None:
            if not all(map(context.loaded_text, names)):
                return
            epoch, done = map(context.loaded_value, names[:2])
            if batches._resumable:
                batches._move_to_sample(name, epoch, done, *map(context.loaded_value, names[2:]))
            else:
                start = context.loaded_text(names[2])
                batches._move_to(epoch, done if steps is None else steps, start, saved.get("order"))

        return finish


register_handler(Batches, _Handler())

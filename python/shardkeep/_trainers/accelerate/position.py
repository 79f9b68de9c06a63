"""The position in a loader that Accelerate has prepared. The loader's order is left as it is."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from accelerate import PartialState, skip_first_batches
from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher, SeedableRandomSampler
from torch.utils import data

from shardkeep._base.errors import InvalidError
from shardkeep._data.epochs import discard, generators_at, has_workers, start_workers
from shardkeep._state import rng
from shardkeep._trainers.rank_local import RankLocal

# These draw from their `generator`, or from the global one if they have none.
_DRAWING = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


def length_of(sized: Any) -> int | None:
    with contextlib.suppress(TypeError, AttributeError):
        return len(sized)
    return None


class _Tail:
    """A sampler without its first `start` samples."""

    def __init__(self, sampler: Any, start: int) -> None:
        self._sampler, self._start = sampler, start

    def __len__(self) -> int:
        return max(len(self._sampler) - self._start, 0)

    def __iter__(self) -> Iterator[int]:
        return itertools.islice(self._sampler, self._start, None)


class Position:
    """Gives the rest of the current epoch.

    Accelerate distributes one sequence of samples among the ranks. In each round, every rank gets
    one batch. The position in that sequence is `_offset` samples, which jobs with rounds of another
    size have done, and then `_given` rounds.
    """

    def __init__(
        self,
        loader: Any,
        advice: str,
        *,
        per_step: int = 1,
        sizes: tuple[int, int] | None = None,
        skip: Callable[[Any, int], Any] = skip_first_batches,
    ) -> None:
        """`advice` ends the errors of a resume on other data.

        `sizes` are the samples in a batch and in a round. By default the loader tells them.
        """
        self.epoch = 0
        self.exhausted = False  # Nothing is left of the epoch but the events at its end.
        self.extra_steps = 0  # How many more steps were taken than this layout would have needed.
        self.is_open = False  # Whether a loop is under way.
        self.is_opening = False  # Whether the loader's `iter` is being called from here.
        self._loader, self._advice, self._skip, self._per_step = loader, advice, skip, per_step
        job = PartialState()
        self._rank = job.process_index
        self._offset = self._given = 0
        self._count: int | None = None  # Of this epoch's rounds after the offset.
        self._order: bytes | None = None  # The sampler's generator as the epoch began.
        # The global generators as the epoch began and before the newest batch was taken, and
        # whether the epoch began with persistent workers.
        self._random: dict[str, Any] = {}
        self._is_translated = False  # Whether a job with another layout began the epoch.

        outer = getattr(loader, "batch_sampler", None)
        if isinstance(getattr(loader, "sampler", None), data.BatchSampler):
            outer = loader.sampler
        self._batches: Any = outer.batch_sampler if isinstance(outer, BatchSamplerShard) else outer
        self.sampler: Any = getattr(self._batches, "sampler", None)
        self._generator = getattr(self.sampler, "generator", None)
        dataset = getattr(loader, "dataset", None)
        size = getattr(self._batches, "batch_size", None)
        dispatched = isinstance(loader, DataLoaderDispatcher)
        if sizes is None:
            cutter: Any = next((x for x in (outer, dataset) if hasattr(x, "num_processes")), job)
            is_split = getattr(loader if dispatched else outer, "split_batches", False)
            sizes = size or 1, (size or 1) * (1 if is_split else cutter.num_processes)
        self.layout = {
            "ranks": job.num_processes,
            "round": sizes[1],
            "accumulation": per_step,
            "samples": length_of(dataset),
        }
        self._is_stream = isinstance(dataset, data.IterableDataset)
        if self._is_stream:  # With several workers, the order depends on the batch size.
            same_order = dispatched and loader.num_workers <= 1
        else:
            same_order = type(self.sampler) in (
                SeedableRandomSampler,
                data.SequentialSampler,
                *_DRAWING,
            )
        # Whether the sequence is the same for any number of ranks and any size of a batch.
        self._is_portable = (
            same_order
            and type(self._batches) is data.BatchSampler
            and size == sizes[0]
            and (dispatched or outer is not self._batches or job.num_processes == 1)
        )

    @property
    def has_begun(self) -> bool:
        return bool(self._offset or self._given or self.exhausted)

    def fraction(self, whole_epoch: int) -> float:
        """How much of the epoch is done. With no length, it has `whole_epoch` batches."""
        before = self._offset / self.layout["round"]
        return float((before + self._given) / (before + (self._count or whole_epoch)))

    def batches_left(self) -> int | None:
        """The batches that are left of the epoch; None if the loader has no length."""
        if self.exhausted:
            return 0
        with self._after_offset():
            length = length_of(self._loader)
        return None if length is None else max(length - self._given, 0)

    def next_epoch(self) -> None:
        self.move_to(self.epoch + 1, 0)

    def move_to(self, epoch: int, steps: int, start: dict[str, Any] | None = None) -> None:
        """`start` has the global generators as that epoch began, if they are known."""
        self.epoch, self.exhausted, self._is_translated = epoch, False, False
        self._offset, self._given = 0, steps * self._per_step
        self._order, self._random = None, {"start": start} if start else {}
        if type(self.sampler) in _DRAWING:
            self.sampler.generator = self._generator

    def skip_to(self, rounds: int) -> None:
        """For a script that skips batches itself. It cannot know of a change of the layout."""
        if not self._is_translated:
            self._given = max(self._given, rounds)

    def open(self) -> Iterator[Any] | None:
        """The batches that are left; None if an epoch that has begun has none."""
        if self.exhausted:
            return None
        for holder in (self._loader, self._batches, self.sampler):
            if hasattr(holder, "set_epoch"):
                holder.set_epoch(self.epoch)
        left = self.batches_left()
        self._count = None if left is None else left + self._given
        if self._order is not None:
            self._set_generator(self._order)
        self._order = self._generator_state()
        now = rng.capture(self._rank)
        self._random = self._random or {"start": now, "has_workers": has_workers(self._loader)}
        if not self.has_begun:
            return self._counted(self._iter(self._loader))
        if left == 0:
            return None
        ordering = contextlib.nullcontext() if self._given else generators_at(self._random["start"])
        with self._after_offset(), ordering:
            batches = self._counted(self._catch_up(now))
            first = list(itertools.islice(batches, 1))
        return itertools.chain(first, batches) if first else None

    def _iter(self, loader: Iterable[Any]) -> Iterator[Any]:
        self.is_opening = True
        try:
            return iter(loader)
        finally:
            self.is_opening = False

    def _catch_up(self, now: dict[str, Any]) -> Iterator[Any]:
        """Accelerate reads one batch ahead, which may draw random numbers, as masking does.

        So the last two batches are taken again, the second with the generators as they then were.
        """
        again = min(self._given, 2)
        with generators_at(self._random["start"]):
            if isinstance(self._loader, DataLoaderDispatcher):
                # Accelerate would skip batches where it is given rounds, and pad differently.
                rest = self._skip(self._loader, 0)
                rest.skip_batches = self._given - again
            else:
                rest = self._skip(self._loader, self._given - again)
            if self._random.get("has_workers"):  # Then the epoch drew no seed for its workers.
                rest.base_dataloader.generator = torch.Generator()
            batches = self._iter(rest)
            discard(batches, again - 1, self.epoch, self._advice)
            if again == 2:
                rng.restore(self._random.get("last", now))
            discard(batches, min(again, 1), self.epoch, self._advice)
        return batches

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        self.is_open = True
        try:
            before = rng.capture(self._rank)
            for batch in batches:
                self._random["last"] = before
                self._given += 1
                self.exhausted = self._given == self._count
                yield batch
                before = rng.capture(self._rank)
            self.exhausted = True
        finally:
            self.is_open = False

    @contextlib.contextmanager
    def _after_offset(self) -> Iterator[None]:
        """An iteration that begins in this block leaves out the offset's samples."""
        if not self._offset:
            yield
            return
        self._batches.sampler = _Tail(self.sampler, self._offset)
        try:
            yield
        finally:
            self._batches.sampler = self.sampler

    def _generator_state(self) -> Any:
        generator = getattr(self.sampler, "generator", None)
        if isinstance(self.sampler, SeedableRandomSampler) or not hasattr(generator, "get_state"):
            return None
        return self.sampler.generator.get_state().numpy().tobytes()

    def _set_generator(self, order: bytes) -> None:
        """Accelerate gives a sampler a generator only where there are several ranks."""
        if type(self.sampler) in _DRAWING and self.sampler.generator is None:
            self._generator = self.sampler.generator = self._generator or torch.Generator()
        if self._generator_state() is not None:
            self.sampler.generator.set_state(torch.frombuffer(bytearray(order), dtype=torch.uint8))

    def record(self) -> dict[str, Any]:
        is_within = self.has_begun and not self.exhausted
        own = {
            "seed": getattr(self.sampler, "initial_seed", None),
            "order": self._order if is_within else self._generator_state(),
            "random": self._random if is_within else {},
        }
        position = {
            "epoch": self.epoch,
            "offset": self._offset,
            "rounds": self._given,
            "exhausted": self.exhausted,
            "extra_steps": self.extra_steps,
            "is_portable": self._is_portable,
            "is_translated": self._is_translated,
            "layout": self.layout,
        }
        return {"position": position, "sampler": RankLocal(own)}

    @staticmethod
    def blank() -> dict[str, Any]:
        """The state that a load fills with what `record` gave."""
        return {"position": None, "sampler": RankLocal()}

    def resume(self, record: dict[str, Any], step: int = 0, *, anew: bool = False) -> None:
        """With `anew`, the epoch begins again."""
        position, own = record["position"], record["sampler"].value
        start_workers(self._loader)
        self.move_to(position["epoch"], 0)
        self.exhausted, self.extra_steps = position["exhausted"], position["extra_steps"]
        is_same = position["layout"] == self.layout
        if not anew:
            if own["seed"] is not None and hasattr(self.sampler, "initial_seed"):
                self.sampler.initial_seed = own["seed"]
            if own["order"] is not None:
                self._set_generator(own["order"])
            elif own["random"] and type(self.sampler) in _DRAWING:
                self.sampler.generator = None  # The global generator has made this epoch's order.
            self._random = dict(own["random"])
            if is_same:
                self._offset, self._given = position["offset"], position["rounds"]
                self._is_translated = position.get("is_translated", False)
            elif not self.exhausted:
                self._random.pop("last", None)
                self._translate(position)
        if not is_same and length_of(self._loader) is not None:
            per_epoch = math.ceil(len(self._loader) / self._per_step)
            left = math.ceil((self.batches_left() or 0) / self._per_step)
            self.extra_steps = step + left - (self.epoch + 1) * per_epoch

    def _translate(self, position: dict[str, Any]) -> None:
        """Moves to the sample at which a job with another layout has stopped."""
        old, new = position["layout"], self.layout
        done = position["offset"] + position["rounds"] * old["round"]
        rounds, odd = divmod(done, new["round"])
        if not done:
            return
        if old["samples"] != new["samples"]:
            why = f"the dataset had {old['samples']} samples, and now has {new['samples']}"
        elif not (position["is_portable"] and self._is_portable):
            source = type(self._loader.dataset if self._is_stream else self.sampler).__name__
            why = f"the order of a {source} may depend on the ranks and the size of a batch"
        elif odd and self._is_stream:
            why = f"a stream cannot skip {done} samples in rounds of {new['round']}"
        else:
            self._offset, self._given = (done, 0) if odd else (0, rounds)
            self._is_translated = True
            return
        accumulation = f" and gradient_accumulation_steps={old['accumulation']}"
        raise InvalidError(
            f"the run stopped within epoch {self.epoch}, and {why}. Resume with that data, "
            f"{old['ranks']} ranks, {old['round']} samples in a batch over all ranks"
            f"{accumulation * (old['accumulation'] * self._per_step > 1)}, or {self._advice}"
        )

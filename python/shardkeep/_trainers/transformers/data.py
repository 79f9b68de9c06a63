"""The position in the Trainer's own data loader, whose order is left as it is."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from accelerate import skip_first_batches
from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher, SeedableRandomSampler
from torch.utils.data import BatchSampler, IterableDataset, SequentialSampler
from transformers.trainer_utils import has_length

from shardkeep._base.errors import InvalidError
from shardkeep._data.epochs import discard, generators_at, start_workers
from shardkeep._state import rng
from shardkeep._trainers.rank_local import RankLocal
from shardkeep._trainers.training_arguments import DATA_ADVICE


class _Tail:
    """A sampler without its first `start` samples."""

    def __init__(self, sampler: Any, start: int) -> None:
        self._sampler, self._start = sampler, start

    def __len__(self) -> int:
        return max(len(self._sampler) - self._start, 0)

    def __iter__(self) -> Iterator[int]:
        return itertools.islice(self._sampler, self._start, None)


class Data:
    """Gives the rest of the current epoch.

    Accelerate distributes one sequence of samples among the ranks. In each round, every rank gets
    one batch. The position in that sequence is `_offset` samples, which jobs with rounds of another
    size have done, and then `_given` rounds.
    """

    def __init__(self, trainer: Any, loader: Any) -> None:
        self.epoch = 0
        self.exhausted = False  # Nothing is left of the epoch but the events at its end.
        self.extra_steps = 0  # How many more steps were taken than this layout would have needed.
        self._loader = loader
        self._skip = getattr(trainer, "get_resumed_dataloader", skip_first_batches)
        self._rank = trainer.args.process_index
        self._per_step = trainer.args.gradient_accumulation_steps
        self._offset = self._given = 0
        self._count: int | None = None  # Of this epoch's rounds after the offset.
        self._order: bytes | None = None  # The sampler's generator as the epoch began.
        # The global generators as the epoch began, and before the newest batch was taken.
        self._random: dict[str, Any] = {}

        outer = getattr(loader, "batch_sampler", None)
        self._batches: Any = outer.batch_sampler if isinstance(outer, BatchSamplerShard) else outer
        self._sampler: Any = getattr(self._batches, "sampler", None)
        dataset = getattr(loader, "dataset", None)
        whole = trainer.get_total_train_batch_size(trainer.args) // self._per_step
        size = getattr(self._batches, "batch_size", None)
        self.layout = {
            "ranks": trainer.args.world_size,
            "round": trainer._train_batch_size if trainer.accelerator.split_batches else whole,
            "accumulation": self._per_step,
            "samples": len(dataset) if has_length(dataset) else None,
        }
        self._is_stream = isinstance(dataset, IterableDataset)
        dispatched = isinstance(loader, DataLoaderDispatcher)
        if self._is_stream:  # With several workers, the order depends on the batch size.
            same_order = dispatched and loader.num_workers <= 1
        else:
            same_order = type(self._sampler) in (SeedableRandomSampler, SequentialSampler)
        # Whether the sequence is the same for any number of ranks and any size of a batch.
        self._is_portable = (
            same_order
            and type(self._batches) is BatchSampler
            and size == trainer._train_batch_size
            and (dispatched or outer is not self._batches or trainer.args.world_size == 1)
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
        self._apply_offset()
        return len(self._loader) - self._given if has_length(self._loader) else None

    def next_epoch(self) -> None:
        self.move_to(self.epoch + 1, 0)

    def move_to(self, epoch: int, steps: int) -> None:
        self.epoch, self.exhausted = epoch, False
        self._offset, self._given = 0, steps * self._per_step
        self._order, self._random = None, {}

    def open(self) -> Iterator[Any] | None:
        """The batches that are left; None if an epoch that has begun has none."""
        if self.exhausted:
            return None
        for holder in (self._loader, self._batches, self._sampler):
            if hasattr(holder, "set_epoch"):
                holder.set_epoch(self.epoch)
        left = self.batches_left()
        self._count = None if left is None else left + self._given
        self._order = self._generator_state()
        now = rng.capture(self._rank)
        self._random.setdefault("start", now)
        if not self.has_begun:
            return self._counted(iter(self._loader))
        if left == 0:
            return None
        batches = self._counted(self._catch_up(now) if self._given else iter(self._loader))
        first = list(itertools.islice(batches, 1))
        return itertools.chain(first, batches) if first else None

    def _catch_up(self, now: dict[str, Any]) -> Iterator[Any]:
        """Accelerate reads one batch ahead, which may draw random numbers, as masking does.

        So the last two batches are taken again, the second with the generators as they then were.
        """
        again = min(self._given, 2)
        with generators_at(self._random["start"]):
            batches: Iterator[Any] = iter(self._skip(self._loader, self._given - again))
            discard(batches, again - 1, self.epoch, DATA_ADVICE)
            rng.restore(self._random.get("last", now))
            discard(batches, 1, self.epoch, DATA_ADVICE)
        return batches

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        while True:
            before = rng.capture(self._rank)
            try:
                batch = next(batches)
            except StopIteration:
                self.exhausted = True
                return
            self._random["last"] = before
            self._given += 1
            self.exhausted = self._given == self._count
            yield batch

    def _apply_offset(self) -> None:
        if self._is_portable and not self._is_stream:
            tail = _Tail(self._sampler, self._offset)
            self._batches.sampler = tail if self._offset else self._sampler

    def _generator_state(self) -> Any:
        generator = getattr(self._sampler, "generator", None)
        if isinstance(self._sampler, SeedableRandomSampler) or not hasattr(generator, "get_state"):
            return None
        return self._sampler.generator.get_state().numpy().tobytes()

    def record(self) -> dict[str, Any]:
        is_within = self.has_begun and not self.exhausted
        own = {
            "seed": getattr(self._sampler, "initial_seed", None),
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
            "layout": self.layout,
        }
        return {"position": position, "sampler": RankLocal(own)}

    @staticmethod
    def blank() -> dict[str, Any]:
        """The state that a load fills with what `record` gave."""
        return {"position": None, "sampler": RankLocal()}

    def resume(self, record: dict[str, Any], step: int, *, anew: bool) -> None:
        """With `anew`, the epoch begins again."""
        position, own = record["position"], record["sampler"].value
        start_workers(self._loader)
        self.move_to(position["epoch"], 0)
        self.exhausted, self.extra_steps = position["exhausted"], position["extra_steps"]
        is_same = position["layout"] == self.layout
        if not anew:
            if own["seed"] is not None and hasattr(self._sampler, "initial_seed"):
                self._sampler.initial_seed = own["seed"]
            if own["order"] is not None and self._generator_state() is not None:
                order = torch.frombuffer(bytearray(own["order"]), dtype=torch.uint8)
                self._sampler.generator.set_state(order)
            if is_same:
                self._offset, self._given = position["offset"], position["rounds"]
                self._random = own["random"]
            elif not self.exhausted:
                self._translate(position)
        if not is_same and has_length(self._loader):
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
            source = type(self._loader.dataset if self._is_stream else self._sampler).__name__
            why = f"the order of a {source} may depend on the ranks and the size of a batch"
        elif odd and self._is_stream:
            why = f"a stream cannot skip {done} samples in rounds of {new['round']}"
        else:
            self._offset, self._given = (done, 0) if odd else (0, rounds)
            return
        raise InvalidError(
            f"the run stopped within epoch {self.epoch}, and {why}. Resume with that data, "
            f"{old['ranks']} ranks, {old['round']} samples in a batch over all ranks and "
            f"gradient_accumulation_steps={old['accumulation']}, or {DATA_ADVICE}"
        )

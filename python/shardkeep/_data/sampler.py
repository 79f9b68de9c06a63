"""The order of an epoch's samples, and which of them go to which step, rank and batch."""

import dataclasses
import hashlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardkeep._base.arguments import whole_number
from shardkeep._base.errors import InvalidError
from shardkeep._distributed.ranks import place_in_job

_BLOCK = 4096


def _permuted(places: range, length: int, keys: bytes) -> list[int]:
    """Some items of a permutation of range(length), worked out without the others.

    A Feistel network permutes a square of at least `length` cells, and is applied again to what
    falls beyond. Checkpoints rely on the result, so it must never change.
    """
    side = np.uint64(max(math.isqrt(length - 1) + 1, 4))
    items = np.array(places, np.uint64)
    pending = np.arange(len(items))
    while pending.size:
        row, column = np.divmod(items[pending], side)
        for key in np.frombuffer(keys, "<u8"):
            noise = (column ^ key) * np.uint64(0x9E3779B97F4A7C15)
            noise = (noise ^ (noise >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
            row, column = column, (row + (noise >> np.uint64(24))) % side
        items[pending] = row * side + column
        pending = pending[items[pending] >= np.uint64(length)]
    return [*items.tolist()]


class Sampler:
    """Gives a data set's indices in an order that depends only on the seed and the epoch.

    Give it to a `DataLoader`, and the loader to `Batches`, which keeps the position. A job can then
    resume in the middle of an epoch on any number of ranks and with any batch size.

    Args:
        length: The number of samples in the data set.
        shuffle: Whether each epoch has a random order of its own.
        seed: Decides that order. A restore brings the saved seed back.
        drop_last: Whether to leave out the samples at an epoch's end that do not fill a step.
        rank: This process's place among those that share the data. By default it is the job's
            rank. With model parallelism, give the data-parallel rank.
        ranks: How many processes share the data. Give it together with `rank`.

    Examples:
        >>> list(sk.Sampler(6, shuffle=False, rank=1, ranks=2))
        [1, 3, 5]
        >>> sorted(sk.Sampler(4, seed=7))
        [0, 1, 2, 3]
    """

    def __init__(
        self,
        length: int,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        rank: int | None = None,
        ranks: int | None = None,
    ) -> None:
        self._length = whole_number("the length of the data set", length, 1)
        self._shuffle = bool(shuffle)
        self._seed = whole_number("seed", seed, most=2**64 - 1)
        self._drop_last = bool(drop_last)
        self._epoch = 0
        self._given_place: tuple[int, int] | None = None
        if (rank is None) != (ranks is None):
            raise InvalidError("a Sampler takes both rank= and ranks=, or neither")
        if ranks is not None:
            self._given_place = whole_number("rank", rank, 0), whole_number("ranks", ranks, 1)
            if self._given_place[0] >= ranks:
                raise InvalidError(f"rank must be below ranks, which is {ranks}, not {rank}")

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch whose order the Sampler gives. `Batches` does not need this call.

        Args:
            epoch: The epoch's number, from 0.
        """
        self._epoch = whole_number("epoch", epoch, 0)

    def __len__(self) -> int:
        ranks = self._place()[1]
        return self._length // ranks if self._drop_last else -(-self._length // ranks)

    def __iter__(self) -> Iterator[int]:
        """Gives this rank's part of an epoch. A rank that would be one short repeats a sample."""
        (rank, ranks), epoch, count = self._place(), self._epoch, len(self)
        places = range(rank, self._length, ranks)[:count]
        for start in range(0, len(places), _BLOCK):
            yield from self._samples_at(epoch, places[start : start + _BLOCK])
        if len(places) < count:
            yield from self._samples_at(epoch, range(self._length)[rank % self._length :][:1])

    def _place(self) -> tuple[int, int]:
        """The rank and the number of ranks. A loader may be made before the ranks have joined."""
        return self._given_place or place_in_job()

    def _hash(self, *about: int) -> bytes:
        return hashlib.sha512(" ".join(map(str, (self._seed, *about))).encode()).digest()

    def _samples_at(self, epoch: int, places: range) -> list[int]:
        if not self._shuffle:
            return list(places)
        return _permuted(places, self._length, self._hash(epoch))


class BatchPlan(NamedTuple):
    """One batch of one rank."""

    places: range  # In the epoch's order.
    weight: float
    done: int | None  # For a step's last batch: how many of the epoch's samples are then done.


@dataclasses.dataclass(frozen=True)
class EpochPlan:
    """Cuts an epoch into steps, and each step into `per_step` batches for each rank.

    A step's size depends only on the samples left and on the global batch, so another number of
    ranks takes the same steps.
    """

    length: int
    rank: int
    ranks: int
    batch_size: int | None  # None: the data set's items are batches already.
    per_step: int
    drop_last: bool

    @property
    def batches(self) -> int:
        """How many batches a step has, over all ranks."""
        return self.ranks * self.per_step

    @property
    def global_batch(self) -> int:
        return self.batches * (self.batch_size or 1)

    def steps(self, done: int) -> int:
        """How many steps follow the first `done` samples."""
        whole, tail = divmod(self.length - done, self.global_batch)
        return whole + (tail > 0 and not self.drop_last)

    def done_after(self, steps: int) -> int:
        """The samples in the first `steps` of an epoch."""
        full = max(min(steps, self.steps(0) - 2), 0)
        done = full * self.global_batch
        for _ in range(min(steps, self.steps(0)) - full):
            done += self._size_of_step(done)
        return done

    def _size_of_step(self, done: int) -> int:
        left, full = self.length - done, self.global_batch
        if self.drop_last:
            return full
        if self.steps(done) == 1:
            return left
        # A short tail might not give each batch a sample, so the last two steps share evenly.
        return (left + 1) // 2 if self.batch_size and 2 * left < 3 * full else full

    def batches_after(self, done: int) -> Iterator[BatchPlan]:
        """This rank's batches, from the sample `done` to the end of the epoch."""
        for _ in range(self.steps(done)):
            size = self._size_of_step(done)
            for batch in range(self.rank, self.batches, self.ranks):
                first, end = (done + size * n // self.batches for n in (batch, batch + 1))
                yield BatchPlan(
                    range(first, max(end, first + 1)),  # An empty batch repeats a sample.
                    (end - first) * self.ranks / size,
                    done + size if batch + self.ranks >= self.batches else None,
                )
            done += size

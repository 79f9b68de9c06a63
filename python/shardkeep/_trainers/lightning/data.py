"""The position in the data that Lightning trains on."""

import copy
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
)

from shardkeep import Batches, InvalidError, Sampler
from shardkeep._data.epochs import Epochs, discard
from shardkeep._state import rng

from .packages import package_of

_ADVICE = "give fit the ckpt_path of a step at an epoch's end"


def _sampler_for(loader: Any, trainer: Any) -> Sampler | None:
    """A Sampler that can replace the loader's, if the loader's only shuffles and shards."""
    if type(loader) is not DataLoader or type(loader.batch_sampler) is not BatchSampler:
        return None
    old: Any = loader.batch_sampler.sampler
    if isinstance(old, Sampler):
        return old
    if not getattr(loader, "in_order", True) or trainer.overfit_batches:
        return None
    if type(old) is DistributedSampler and len(old.dataset):  # type: ignore[arg-type]
        length = len(old.dataset)  # type: ignore[arg-type]
        return Sampler(length, old.shuffle, old.seed, old.drop_last, old.rank, old.num_replicas)
    if type(old) not in (RandomSampler, SequentialSampler) or getattr(old, "replacement", False):
        return None
    if len(old) != len(old.data_source) or not len(old):
        return None
    connector = trainer._accelerator_connector
    if connector.use_distributed_sampler and connector.is_distributed:  # Lightning then shuffles.
        place, seed = trainer.distributed_sampler_kwargs, int(os.getenv("PL_GLOBAL_SEED", "0"))
        return Sampler(len(old), True, seed, rank=place["rank"], ranks=place["num_replicas"])
    if trainer.world_size > 1:
        return None
    seed = (getattr(old, "generator", None) or torch.default_generator).initial_seed()
    return Sampler(len(old), type(old) is RandomSampler, seed, rank=0, ranks=1)


class _Feed:
    """Wraps a DataLoader in `Batches`. Lightning would replace the sampler of a bare DataLoader."""

    def __init__(self, loader: Any, sampler: Sampler, per_step: int) -> None:
        self.loader = copy.copy(loader)
        batcher = BatchSampler(
            sampler, loader.batch_sampler.batch_size, loader.batch_sampler.drop_last
        )
        vars(self.loader).update(sampler=sampler, batch_sampler=batcher)
        self.batches = Batches(self.loader, per_step)
        self.batches._advice = _ADVICE

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Any]:
        if self.batches._given and not self.batches._left():  # A finder has used the epoch up.
            self.batches._move_to(self.batches.epoch + 1, 0)
        return iter(self.batches)

    def __getattr__(self, name: str) -> Any:
        if name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)


class Data:
    """A plain DataLoader goes on at a sample, a stateful one from its state; others replay."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._loop = trainer.fit_loop
        self._start: dict[str, Any] | None = None  # The generators as the epoch began.
        self._epochs: dict[int, Epochs] = {}  # By the id of a loader.
        self._resumed: dict[str, Any] | None = None
        self._schedules = [
            each
            for each in trainer.callbacks
            if isinstance(each, package_of(trainer).callbacks.GradientAccumulationScheduler)
        ]

    def request(self, method: Callable[[], Any]) -> Any:
        """Stands in for the call that gives the training data."""
        loader = method()
        if isinstance(loader, Batches):
            loader = loader._loader
        sampler = None if self._schedules else _sampler_for(loader, self._trainer)
        if sampler is None:
            return loader
        feed = _Feed(loader, sampler, self._trainer.accumulate_grad_batches)
        return feed if len(feed) else loader  # With drop_last, it may not fill one step.

    def weight(self) -> float:
        """The factor on this batch's loss. It is 1 except in the uneven last steps of an epoch."""
        feed = self._feed
        if feed is None or feed.batches.weight == 1 / feed.batches._per_step:
            return 1
        return feed.batches.weight * feed.batches._per_step

    @property
    def _loaders(self) -> list[Any]:
        return list(self._loop._combined_loader.flattened)

    @property
    def _feed(self) -> _Feed | None:
        return next((each for each in self._loaders if isinstance(each, _Feed)), None)

    def _stateful(self) -> Any:
        """The only loader, if it has a state and a length.

        Without a length, Lightning reads a batch ahead, which the state would count as done.
        """
        loader, *others = self._loaders
        fits = hasattr(loader, "load_state_dict") and self._loop._data_fetcher.length is not None
        return loader if fits and not others else None

    def _layout(self) -> str:
        trainer = self._trainer
        return (
            f"{trainer.world_size} ranks, {trainer.num_training_batches} batches in an epoch and "
            f"accumulate_grad_batches={trainer.accumulate_grad_batches}"
        )

    def record(self, *, within: bool) -> dict[str, Any]:
        """This rank's position, `within` an epoch or between two."""
        if feed := self._feed:
            done, *order = feed.batches._sample_position()
            return {"samples": (done if within else 0, *order)}
        stateful = self._stateful()
        return {
            "ranks": self._trainer.world_size,
            "layout": self._layout(),
            "start": self._start if within else None,
            "seeds": [self._epochs_of(loader).seeds for loader in self._loaders],
            "state": None if stateful is None else stateful.state_dict(),
        }

    def resume(self, record: dict[str, Any], *, within: bool) -> None:
        """Call it once Lightning has set the loaders up."""
        trainer, feed = self._trainer, self._feed
        if feed and "samples" in record:
            feed.batches._move_to_sample("data", trainer.current_epoch, *record["samples"])
        elif within:
            for schedule in self._schedules:
                schedule.on_train_epoch_start(trainer, trainer.lightning_module)
            if feed or record.get("layout") != self._layout():
                raise InvalidError(
                    f"the run stopped within epoch {trainer.current_epoch}, and this loader's "
                    "position holds only for the loader that saved it, with "
                    f"{record.get('layout', 'its plain sampler')}. Finish the epoch with "
                    f"those, or {_ADVICE}"
                )
        stateful, is_own = self._stateful(), record.get("ranks") == trainer.world_size
        for loader, seeds in zip(self._loaders, record.get("seeds", ()), strict=False):
            if is_own:
                self._epochs_of(loader).seeds = seeds
        has_state = is_own and stateful is not None and record["state"] is not None
        if has_state and within and self._epochs_of(stateful).has_wrapped_sampler:
            has_state = False  # Lightning's wrapper hides the epoch's order from the state.
        if has_state:
            self._epochs_of(stateful).begin(trainer.current_epoch)
            stateful.load_state_dict(record["state"])
            iter(self._loop._data_fetcher)
        self._resumed = record | {"has_state": has_state} if within else None

    def _epochs_of(self, loader: Any) -> Epochs:
        self._epochs = {id(x): self._epochs.get(id(x)) or Epochs(x) for x in self._loaders}
        return self._epochs[id(loader)]

    def begin_epoch(self, method: Callable[[Any], None], fetcher: Any) -> None:
        """Stands in for the start of an epoch's loop, and opens the loaders for it."""
        resumed, self._resumed = self._resumed, None
        epoch_loop, rank = self._loop.epoch_loop, self._trainer.global_rank
        progress, was_restarting = epoch_loop.batch_progress.current, epoch_loop._restarting
        now, done = rng.capture(rank), progress.ready
        epoch_loop._restarting = True  # Lightning then does not open the loaders.
        method(fetcher)
        epoch_loop._restarting = was_restarting
        if feed := self._feed:
            if resumed is None:
                steps = done // self._trainer.accumulate_grad_batches
                feed.batches._move_to(self._trainer.current_epoch, steps)
            else:
                done = len(feed) - feed.batches._left()
                progress.increment_by(done - progress.ready)
            iter(fetcher).fetched = done
        elif resumed is None and done:  # Lightning has resumed from a file of its own.
            self._start = now
        elif resumed is None or not resumed["has_state"]:
            self._start = resumed["start"] if resumed else now
            self._replay(fetcher, done)
        if resumed is not None:
            rng.restore(now)

    def _replay(self, fetcher: Any, done: int) -> None:
        assert self._start is not None
        for loader in self._loaders:
            self._epochs_of(loader).begin(self._trainer.current_epoch)
        rng.restore(self._start)
        if any(isinstance(each, Iterator) for each in self._loaders) and fetcher.batches:
            fetcher.fetched = len(fetcher.batches)  # Opened again, it would lose that batch.
        else:
            iter(fetcher)
        batches = getattr(fetcher, "iterator_wrapper", fetcher)
        discard(batches, done, self._trainer.current_epoch, _ADVICE)

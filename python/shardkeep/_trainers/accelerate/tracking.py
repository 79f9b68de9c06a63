"""Makes a plain `for` over a prepared loader count its batches, and go on after a load."""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard, SkipBatchSampler
from torch.utils.data import IterableDataset

from .position import Position

PREPARED = (DataLoaderShard, DataLoaderDispatcher)
ADVICE = "to begin anew on the data, leave the loader out of the state that is restored"
_KEY = "_shardkeep_tracker"
_trackers: weakref.WeakSet["Tracker"] = weakref.WeakSet()


class Tracker:
    """Each `for` begins an epoch, as it does without Shardkeep, except the first after a load."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.position = Position(loader, ADVICE)
        self.position.move_to(loader.iteration, 0)
        # Puts the position where the load has left it. It stays until a second batch is taken,
        # since a script may look at one batch before its loop.
        self._rewind: Callable[[], None] | None = None
        self._resumed_epoch = 0
        self.skips_empty_rest = False  # As scripts for Accelerate's own `load_state` expect.
        if loader.use_stateful_dataloader:  # It has begun an iteration, to have a state to show.
            vars(loader.base_dataloader).update(_iterator=None, _initial_iter_for_state_dict=False)

    def resume(self, rewind: Callable[[], None]) -> None:
        rewind()
        self._rewind = rewind
        self.loader.iteration = self._resumed_epoch = self.position.epoch

    def _goes_on_to_next(self, skipped: int | None) -> bool:
        """After a save at an epoch's last batch, whether the script now means the next epoch."""
        if not self.position.exhausted:
            return False
        return self.skips_empty_rest if skipped is None else skipped < len(self.loader)

    def batches(self, skipped: int | None) -> Iterator[Any]:
        """`skipped` is what the script has given to `skip_first_batches`, if it has called that."""
        position = self.position
        if self._rewind is not None and self.loader.iteration == self._resumed_epoch:
            self._rewind()
            if self._goes_on_to_next(skipped):
                position.next_epoch()
        else:
            position.move_to(self.loader.iteration, 0)
        position.skip_to(skipped or 0)
        for batch in position.open() or ():
            yield batch
            self._rewind, self.loader.iteration = None, position.epoch
        position.next_epoch()
        self._rewind, self.loader.iteration = None, position.epoch

    def end_loop(self) -> None:
        """Forgets the position of a loop that was broken off."""
        self._rewind = None
        self.position.move_to(self.loader.iteration, 0)

    def is_source_of(self, loader: Any) -> bool:
        """Whether `skip_first_batches` has made `loader` from this one."""
        if isinstance(loader.dataset, IterableDataset):
            is_copy = not getattr(loader, "_is_accelerate_prepared", False)
            return is_copy and loader.dataset is self.loader.dataset
        skipping = _skipping_sampler(loader)
        own = (self.loader.sampler, self.loader.batch_sampler)
        return skipping is not None and any(skipping.batch_sampler is x for x in own)


def has_own_position(loader: Any) -> bool:
    """Whether it is a stateful loader over data that only its own state can bring back."""
    has_state = isinstance(loader.dataset, IterableDataset) or hasattr(loader.dataset, "state_dict")
    return bool(loader.use_stateful_dataloader) and has_state


def _skipping_sampler(loader: Any) -> Any:
    samplers = (loader.sampler, loader.batch_sampler)
    return next((x for x in samplers if isinstance(x, SkipBatchSampler)), None)


def _tracked(iterate: Callable[[Any], Iterator[Any]]) -> Callable[[Any], Iterator[Any]]:
    @functools.wraps(iterate)
    def tracked(loader: Any) -> Iterator[Any]:
        own = tracker_if_any(loader)
        tracker = own or next((x for x in _trackers if x.is_source_of(loader)), None)
        if tracker is None or tracker.position.is_opening:
            return iterate(loader)
        skipping = _skipping_sampler(loader)
        return tracker.batches(
            None if own else (loader if skipping is None else skipping).skip_batches
        )

    return tracked


@functools.cache
def _patch_classes() -> None:
    """Python looks for `__iter__` in the class. Loaders that have no tracker run as before."""
    for cls in PREPARED:
        cls.__iter__ = _tracked(cls.__iter__)


def tracker_if_any(loader: Any) -> Tracker | None:
    tracker: Tracker | None = vars(loader).get(_KEY)
    return tracker if tracker is not None and tracker.loader is loader else None


def track(loader: Any) -> Tracker:
    if (tracker := tracker_if_any(loader)) is None:
        _patch_classes()
        tracker = vars(loader)[_KEY] = Tracker(loader)
        _trackers.add(tracker)
    return tracker

"""Checkpoints for large-model training: saved without stopping, loaded under any layout."""

from ._batches import Batches
from ._checkpointer import Checkpointer
from ._core import version as __version__
from ._errors import (
    DamagedError,
    DisplacedError,
    Error,
    InvalidError,
    NotFoundError,
    StorageError,
    TimedOutError,
)
from ._functions import LoadResult, load, save
from ._guide import Guide
from ._handle import SaveHandle
from ._preemption import Preempted
from ._reader import Checkpoint, LazyTensor, open  # noqa: A004
from ._retention import Best
from ._rng import RNG
from ._sampler import Sampler
from ._station import Coordinates
from ._wrappers import FlatShard, PerRank, Shard

__all__ = [
    "RNG",
    "Batches",
    "Best",
    "Checkpoint",
    "Checkpointer",
    "Coordinates",
    "DamagedError",
    "DisplacedError",
    "Error",
    "FlatShard",
    "Guide",
    "InvalidError",
    "LazyTensor",
    "LoadResult",
    "NotFoundError",
    "PerRank",
    "Preempted",
    "Sampler",
    "SaveHandle",
    "Shard",
    "StorageError",
    "TimedOutError",
    "__version__",
    "load",
    "open",
    "save",
]

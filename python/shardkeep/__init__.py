"""Checkpoints for large-model training: saved without stopping, loaded under any layout."""

from shardkeep import _builtin, adapters  # noqa: F401  (The first registers the frameworks.)
from shardkeep._api.checkpointer import Checkpointer
from shardkeep._api.guide import Guide
from shardkeep._api.handle import SaveHandle
from shardkeep._api.placement import Coordinates
from shardkeep._api.preemption import Preempted
from shardkeep._api.reader import Checkpoint, LazyTensor, open  # noqa: A004
from shardkeep._api.retention import Best
from shardkeep._api.save_load import LoadResult, load, save
from shardkeep._base.errors import (
    DamagedError,
    DisplacedError,
    Error,
    InvalidError,
    NotFoundError,
    StorageError,
    TimedOutError,
)
from shardkeep._core import version as __version__
from shardkeep._data.batches import Batches
from shardkeep._data.sampler import Sampler
from shardkeep._protocols.shards import FlatShard, PerRank, Shard
from shardkeep._state.registered import register
from shardkeep._state.rng import RNG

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
    "adapters",
    "load",
    "open",
    "register",
    "save",
]

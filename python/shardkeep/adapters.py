"""The protocols through which a framework plugs in. The built-in adapters use only these.

A `Framework` gives a `Handler` or a `TensorHandler` for each of its types, a `ProcessGroup` for its
ranks, and its `Generators`. A handler describes an object through a `SaveContext` or a
`LoadContext`. For a single type of your own, `sk.register` is shorter.
"""

from shardkeep._base.errors import InvalidError, StorageError, TimedOutError
from shardkeep._base.names import escape, names_under, unescape
from shardkeep._base.waiting import polls
from shardkeep._core import Kind, Scope
from shardkeep._protocols.contexts import (
    CallOptions,
    Context,
    Finish,
    LoadContext,
    Mode,
    SaveContext,
    or_else,
)
from shardkeep._protocols.framework import DataLoaders, Framework, Generators, ValueCodec
from shardkeep._protocols.groups import Channel, Job, Launcher, PeerBuffers, ProcessGroup
from shardkeep._protocols.guides import renamed
from shardkeep._protocols.handlers import GeneratorHandler, Handler, TensorHandler, ValueHandler
from shardkeep._protocols.memory import Device, DeviceCopy, DeviceView, Memory, Mesh
from shardkeep._protocols.optimizers import (
    ROUNDED_SUFFIX,
    beta_power,
    optimizer_state_name,
    steps_of_powers,
)
from shardkeep._protocols.registry import register_framework, register_handler
from shardkeep._protocols.shards import FlatShard, Part, Shard
from shardkeep._protocols.stored import SUBCLASS_TYPE, Stored, StoredEntry
from shardkeep._state.nodes import handler_of

__all__ = [
    "ROUNDED_SUFFIX",
    "SUBCLASS_TYPE",
    "CallOptions",
    "Channel",
    "Context",
    "DataLoaders",
    "Device",
    "DeviceCopy",
    "DeviceView",
    "Finish",
    "FlatShard",
    "Framework",
    "GeneratorHandler",
    "Generators",
    "Handler",
    "InvalidError",
    "Job",
    "Kind",
    "Launcher",
    "LoadContext",
    "Memory",
    "Mesh",
    "Mode",
    "Part",
    "PeerBuffers",
    "ProcessGroup",
    "SaveContext",
    "Scope",
    "Shard",
    "StorageError",
    "Stored",
    "StoredEntry",
    "TensorHandler",
    "TimedOutError",
    "ValueCodec",
    "ValueHandler",
    "beta_power",
    "escape",
    "handler_of",
    "names_under",
    "optimizer_state_name",
    "or_else",
    "polls",
    "register_framework",
    "register_handler",
    "renamed",
    "steps_of_powers",
    "unescape",
]

"""A `storage_writer` and a `storage_reader` for torch.distributed.checkpoint.

DCP's planners gather and flatten the state. Shardkeep then plans the reads and writes itself.
"""

from __future__ import annotations

import dataclasses
import inspect
import os
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.checkpoint import storage
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadPlan, SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from shardkeep._api import reader, save_load
from shardkeep._base.arguments import PathLike
from shardkeep._base.errors import InvalidError
from shardkeep._base.names import unescape
from shardkeep._distributed.ranks import collectively_by, ranks_for
from shardkeep._frameworks.torch.tensors import dtype_named
from shardkeep._trainers.dcp import states

__all__ = ["StorageReader", "StorageWriter"]


def _finished(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


class _Storage:
    _call: Callable[..., Any]  # The function that takes the options.
    _planner: type
    _hooks: tuple[str, ...]  # The planner's methods through which DCP's own storage moves data.

    def __init__(self, path: PathLike | None = None, **options: Any) -> None:
        self._path, self._options = path, options

    @property
    def checkpoint_id(self) -> PathLike | None:
        """The path or None. DCP reads it where an error would reach no other rank."""
        return self._path

    @property
    def _place(self) -> PathLike:
        if self._path is None:
            raise InvalidError(
                f"give the {type(self).__name__} a path, or the call a checkpoint_id"
            )
        return self._path

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self._path = checkpoint_id or self._path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return "::" not in str(checkpoint_id)

    def prepare_local_plan(self, plan: Any) -> Any:
        """Checks the options here, since DCP shares the errors of its planning among the ranks."""
        try:
            inspect.signature(type(self)._call).bind(self._place, {}, **self._options)
        except TypeError as error:
            raise InvalidError(f"the {type(self).__name__} {error}") from None
        size = 1
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            size = ranks_for(self._options.get("group"), self._options.get("local", False)).size
        return dataclasses.replace(plan, storage_data=size)

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        for plan in plans:
            if len(plans) not in (1, plan.storage_data):
                raise InvalidError(
                    f"the call is for {len(plans)} ranks, but the {type(self).__name__} for "
                    f"{plan.storage_data}; give it the call's process_group as group="
                )
        return [dataclasses.replace(plan, storage_data=len(plans)) for plan in plans]

    def _check_collective(self, settings: dict[str, Any]) -> None:
        if not settings.get("use_collectives", True):
            raise InvalidError(f"a {type(self).__name__} needs use_collectives=True")

    def _options_for(self, plan: Any) -> dict[str, Any]:
        return self._options | ({"local": True, "group": None} if plan.storage_data == 1 else {})

    def _check_planner(self, planner: Any) -> None:
        base, kind = self._planner, type(planner)
        if not isinstance(planner, base):
            raise InvalidError(f"a {type(self).__name__} needs a planner that is a {base.__name__}")
        if own := [name for name in self._hooks if getattr(kind, name) is not getattr(base, name)]:
            raise InvalidError(
                f"a {type(self).__name__} would not call {kind.__name__}.{own[0]}; change the "
                "state in set_up_planner instead"
            )


class StorageWriter(_Storage, storage.StorageWriter):
    """A `storage_writer` for `dcp.save` and `dcp.async_save` that writes Shardkeep's format.

    Args:
        path: The checkpoint's folder. If it is None, the call's `checkpoint_id` gives it.
        **options: Those of `sk.save`. If the call has a `process_group`, pass that as `group`.

    Examples:
        >>> import torch
        >>> import torch.distributed.checkpoint as dcp
        >>> from shardkeep.dcp import StorageWriter
        >>> _ = dcp.save({"weight": torch.ones(2)}, storage_writer=StorageWriter("saved"))
        >>> sk.open("saved")["weight"][:].tolist()
        [1.0, 1.0]
    """

    _call = staticmethod(save_load.save)
    _planner = DefaultSavePlanner
    _hooks = ("resolve_data", "lookup_object", "transform_object")

    def set_up_storage_writer(self, is_coordinator: bool, *_: Any, **settings: Any) -> None:
        self._check_collective(settings)

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        options = self._options_for(plan)
        with collectively_by(options, "dcp.save"):
            self._check_planner(planner)
            state = states.state_to_save(planner)
        save_load.save(self._place, state, **options)
        return _finished([])

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """Does nothing, since `write_data` has committed the checkpoint."""


class _Names(dict[str, Any]):
    """Lists what is stored, and lets the planner ask for anything.

    It is made before the state is seen, whose names may be other spellings. The load then tells
    what is missing.
    """

    def __contains__(self, key: object) -> bool:
        return True

    def __missing__(self, key: str) -> BytesStorageMetadata:
        return BytesStorageMetadata()


def _described(tensor: reader.LazyTensor) -> TensorStorageMetadata:
    shape = torch.Size(tensor.shape)
    whole = ChunkStorageMetadata(torch.Size([0] * len(shape)), shape)
    properties = TensorProperties(dtype_named(tensor.dtype.name))
    return TensorStorageMetadata(properties, shape, [whole])


class StorageReader(_Storage, storage.StorageReader):
    """A `storage_reader` for `dcp.load` that reads any format that Shardkeep reads.

    Args:
        path: The checkpoint. If it is None, the call's `checkpoint_id` gives it.
        **options: Those of `sk.load`. If the call has a `process_group`, pass that as `group`.

    Examples:
        >>> import torch
        >>> import torch.distributed.checkpoint as dcp
        >>> from shardkeep.dcp import StorageReader
        >>> sk.save("saved", {"weight": torch.ones(2)})
        >>> state = {"weight": torch.zeros(2)}
        >>> _ = dcp.load(state, storage_reader=StorageReader("saved"))
        >>> state["weight"].tolist()
        [1.0, 1.0]
    """

    _call = staticmethod(save_load.load)
    _planner = DefaultLoadPlanner
    _hooks = ("load_bytes", "resolve_tensor", "commit_tensor", "lookup_tensor", "transform_tensor")
    _keys: frozenset[str] = frozenset()  # The checkpoint's top-level keys.

    def read_metadata(self, *_: Any, **__: Any) -> Metadata:
        names, paths = _Names(), {}
        if not self._options.keys() & {"rename", "grow", "coordinates"}:
            options = {key: self._options.get(key) for key in ("guide", "storage_options")}
            checkpoint = reader.open(self._place, **options)
            for name in (*checkpoint, *checkpoint._plain):
                path = tuple(map(unescape, name.split("/")))
                paths[key := ".".join(path)] = path
                # To DCP, a numpy array is an object like any other.
                is_tensor = name in checkpoint and checkpoint[name]._found.type != "numpy"
                names[key] = _described(checkpoint[name]) if is_tensor else names[key]
        self._keys = frozenset(path[0] for path in paths.values())
        return Metadata(names, paths)

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *_: Any, **settings: Any
    ) -> None:
        self._check_collective(settings)

    def read_data(self, plan: LoadPlan, planner: Any) -> Future[None]:
        """As with DCP's own reader, a stored name that is not asked for is no error."""
        options: dict[str, Any] = {"strict": False} | self._options_for(plan)
        with collectively_by(options, "dcp.load"):
            self._check_planner(planner)
            original = planner.original_state_dict
            state = states.state_to_fill(original)
        if "model" in self._keys and "model" not in state:  # Weights may stand at the top level.
            bare = {key: state.pop(key) for key in list(state) if str(key) not in self._keys}
        else:
            bare = {}
        state |= {"model": bare} if bare else {}
        loaded = save_load.load(self._place, state, **options)
        beyond = states.past_the_end(state, loaded.unused)
        state |= state.pop("model") if bare else {}
        if loaded.missing and not planner.allow_partial_load:
            raise InvalidError(
                f"{os.fsdecode(self._place)!r} lacks {loaded.missing[0]!r}"
                + (f" and {len(loaded.missing) - 1} more" if loaded.missing[1:] else "")
                + "; to load the rest, pass DefaultLoadPlanner(allow_partial_load=True)"
            )
        if beyond and not planner.allow_partial_load:
            raise InvalidError(
                f"{os.fsdecode(self._place)!r} has {beyond!r}, past the end of the state's list. "
                "An empty list gets all that was saved; for only the first items, pass "
                "DefaultLoadPlanner(allow_partial_load=True)"
            )
        states.merged(original, state)
        return _finished(None)

"""PyTorch's Distributed Checkpoint, with its plans and its staging buffers kept between saves."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist
from contenders import Contender
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import async_save, save
from workloads import State

WRITER_THREADS = 2


class _DcpBase(Contender):
    slow_on_small = True

    def __init__(self, folder: Path, state: State) -> None:
        super().__init__(folder, state)
        self._planner = DefaultSavePlanner(enable_plan_caching=True)
        self._writer = FileSystemWriter(
            self.folder, thread_count=WRITER_THREADS, cache_staged_state_dict=True
        )

    def load(self, target: State) -> None:
        load(dict(target.tensors), checkpoint_id=self.folder)


class Dcp(_DcpBase):
    name = "DCP save"
    loads = reshards = True

    def save(self) -> None:
        save(self.state.tensors, storage_writer=self._writer, planner=self._planner)


class DcpAsync(_DcpBase):
    """It writes in a thread."""

    name = "DCP async_save"

    def __init__(self, folder: Path, state: State) -> None:
        super().__init__(folder, state)
        self._group: Any = dist.new_group(backend="gloo")
        # Left to itself, the writer would pin its buffers, which fails without an accelerator.
        self._writer.state_dict_cache = copy.deepcopy(state.tensors)

    def save(self) -> Callable[[], object]:
        future: Any = async_save(
            self.state.tensors,
            storage_writer=self._writer,
            planner=self._planner,
            process_group=self._group,
        )
        return lambda: future.result()  # noqa: PLW0108

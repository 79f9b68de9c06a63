"""Meta's torch_checkpointing: it copies to shared memory, and a process of its own writes."""

import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.multiprocessing
from contenders import Contender, fsync
from workloads import State


def _quiet_writer() -> None:
    """It has no process group, and would warn about that when it receives a DTensor."""
    logging.getLogger("torch.distributed.device_mesh").setLevel(logging.ERROR)


def _sync_files_of(rank: int, written: Any) -> None:
    """The library syncs nothing. Its writer calls this before the ranks commit."""
    for file in Path(written.path).iterdir():
        writer = int(file.stem.rpartition("_")[2]) if file.suffix == ".pt" else 0
        if writer == rank:
            fsync(file)


def _gather_on_cpu(data: object, group: Any = None) -> dict[int, object]:
    gathered: list[object] = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, data, group)
    return dict(enumerate(gathered))


class TorchCheckpointing(Contender):
    name = "torch_checkpointing"
    loads = reshards = slow_on_small = True

    def __init__(self, folder: Path, state: State) -> None:
        super().__init__(folder, state)
        import torch_checkpointing as tc
        from torch_checkpointing.default_resharder import DefaultResharder
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        # The default keeps a descriptor open for each tensor, and passes them on one by one.
        torch.multiprocessing.set_sharing_strategy("file_system")
        # The resharder reads tensor by tensor, which beats the whole-file read of an equal layout.
        resharder: Any = DefaultResharder()
        resharder.should_reshard = lambda *_: True
        staging = tc.CheckpointStagerConfig(
            use_pinned_memory=False, use_non_blocking_copy=False, use_async_staging=False
        )
        self._manager: Any = tc.CheckpointManager.Config(
            items={"state": tc.ItemSpec(resharder=resharder)},
            save=tc.AsyncCheckpointSaverConfig(staging_config=staging),
            storage_config=LocalFileSystemStorageConfig(use_direct_io=False),
            subprocess_init_fn=_quiet_writer,
            pre_finalize_callback=functools.partial(_sync_files_of, dist.get_rank()),
        ).build()
        # Only the first save gathers metadata, and the library's own way to do it needs CUDA.
        self._manager._metadata_manager._all_gather_pickled_data = _gather_on_cpu
        self._path = str(self.folder / "checkpoint")

    def save(self) -> Callable[[], object]:
        written = self._manager.save(self._path, {"state": self.state.tensors})
        return lambda: written.result()  # noqa: PLW0108

    def load(self, target: State) -> None:
        self._manager.load(self._path, into={"state": dict(target.tensors)}, strict=True)

    def close(self) -> None:
        self._manager.close()

"""The ways to save and load a state that the benchmark compares."""

import contextlib
import mmap
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed as dist
from workloads import State

import shardkeep as sk


class Contender:
    name = ""
    stores = True  # Whether its save reaches storage.
    loads = False
    reshards = False
    recovers = False  # From memory.
    slow_on_small = False  # Whether a round of the small tensors takes it about a minute.

    def __init__(self, folder: Path, state: State) -> None:
        self.folder = folder / type(self).__name__
        self.file = self.folder / f"rank{dist.get_rank()}"
        self.state = state

    def prepare(self) -> None:
        """Untimed, before each save: deletes the previous one."""
        if dist.get_rank() == 0:
            shutil.rmtree(self.folder, ignore_errors=True)
            self.folder.mkdir()

    def save(self) -> Callable[[], object] | None:
        """Returns when training could go on. The result, if any, waits until it is durable."""
        raise NotImplementedError

    def load(self, target: State) -> None:
        raise NotImplementedError

    def crash(self) -> None:
        """Untimed, after each save and before `recover`."""

    def recover(self, target: State) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """Frees what it holds."""


def fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


class PlainCopy(Contender):
    name = "plain copy"
    stores = False

    def prepare(self) -> None:
        """The buffers are used once before the clock starts, and leave their room to the others."""
        self._pairs = [(torch.empty_like(local), local) for local in self.state.locals.values()]
        self.save()

    def crash(self) -> None:
        self._pairs = []

    def save(self) -> None:
        for buffer, local in self._pairs:
            buffer.copy_(local)


class RawFile(Contender):
    """One file for each rank, with nothing in it but the tensors' bytes."""

    name = "raw file"
    loads = True

    def __init__(self, folder: Path, state: State) -> None:
        super().__init__(folder, state)
        self._views = [local.numpy().data.cast("B") for local in state.locals.values()]

    def save(self) -> None:
        with self.file.open("wb") as file:
            file.writelines(self._views)
        fsync(self.file)

    def load(self, target: State) -> None:
        with self.file.open("rb", buffering=0) as file:
            for view in self._views:
                file.readinto(view)


class RawDirectFile(Contender):
    """The same bytes with direct I/O, from an aligned buffer, filled before the clock starts."""

    name = "raw file, direct I/O"

    def __init__(self, folder: Path, state: State) -> None:
        super().__init__(folder, state)
        size = sum(local.nbytes for local in state.locals.values())
        self._buffer = mmap.mmap(-1, size + -size % mmap.PAGESIZE)

    def prepare(self) -> None:
        super().prepare()
        self._buffer.seek(0)
        for local in self.state.locals.values():
            self._buffer.write(local.numpy().data.cast("B"))

    def save(self) -> None:
        descriptor = os.open(self.file, os.O_WRONLY | os.O_CREAT | os.O_DIRECT, 0o644)
        rest = memoryview(self._buffer)
        while rest:
            rest = rest[os.write(descriptor, rest) :]
        os.fsync(descriptor)
        os.close(descriptor)


class Shardkeep(Contender):
    name = "Shardkeep"
    loads = reshards = True

    def __init__(self, folder: Path, state: State) -> None:
        super().__init__(folder, state)
        self._checkpointer = sk.Checkpointer(self.folder, keep=1, group=state.group)
        self._step = 0

    def prepare(self) -> None:
        self._checkpointer.wait()
        for step in self.folder.glob("step-*") if dist.get_rank() == 0 else ():
            shutil.rmtree(step)

    def save(self) -> Callable[[], object]:
        self._step += 1
        return self._checkpointer.save(self._step, self.state.tensors).wait

    def load(self, target: State) -> None:
        sk.load(self.folder, target.tensors, group=target.group)

    def close(self) -> None:
        self._checkpointer.close()


class ShardkeepMemory(Shardkeep):
    """It recovers as a new job does: with a new Checkpointer, and the slots not yet mapped."""

    name = "Shardkeep, to memory"
    stores = loads = reshards = False
    recovers = True

    def prepare(self) -> None:
        """A job's first two saves map its slots."""
        self.save()
        self.save()

    def save(self) -> Callable[[], object]:
        self._step += 1
        return self._checkpointer.save(self._step, self.state.tensors, persist=False).wait

    def crash(self) -> None:
        """Then waits for the agent's rescue, as starting new processes would."""
        dist.barrier()
        with contextlib.suppress(InterruptedError), self._checkpointer:
            raise InterruptedError
        rescued = f"step-{self._step:09}"
        while not (self.folder / rescued / "manifest.json").exists() or any(
            step.name != rescued for step in self.folder.glob("step-*")
        ):
            time.sleep(0.01)
        os.sync()

    def recover(self, target: State) -> None:
        self._checkpointer = sk.Checkpointer(self.folder, keep=1)
        self._checkpointer.restore(target.tensors)
        if self._checkpointer.restored_from != "memory":
            raise AssertionError("storage was read")


class ShardkeepSync(Contender):
    name = "Shardkeep, sk.save"

    def save(self) -> None:
        sk.save(self.folder, self.state.tensors, group=self.state.group)


class Safetensors(Contender):
    """One file for each rank. It is given the local tensors, and so spared the DTensors."""

    name = "safetensors"
    loads = True

    def save(self) -> None:
        safetensors.torch.save_file(self.state.locals, self.file)
        fsync(self.file)

    def load(self, target: State) -> None:
        for name, tensor in safetensors.torch.load_file(self.file).items():
            target.locals[name].copy_(tensor)

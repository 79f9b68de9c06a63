"""Accelerate's `Accelerator`, whose `save_state` and `load_state` go through Shardkeep."""

import os
import re
import shutil
from pathlib import Path
from typing import Any

import accelerate

from shardkeep import RNG, InvalidError, NotFoundError, PerRank, load, save
from shardkeep._distributed.ranks import collectively_by
from shardkeep._frameworks.versions import require
from shardkeep._trainers import folders
from shardkeep._trainers.accelerate.tracking import (
    PREPARED,
    Tracker,
    has_own_position,
    track,
    tracker_if_any,
)

__all__ = ["Accelerator"]


def _numbered(key: str, objects: list[Any]) -> dict[str, Any]:
    return {f"{key}_{n}" if n else key: one for n, one in enumerate(objects)}


def _is_complete(folder: Path) -> bool:
    """Accelerate's own `save_state` writes the generators after the model and the optimizer."""
    return folders.is_native(folders.run_folder(folder)) or any(folder.glob("random_states_*.pkl"))


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """`accelerate.Accelerator`, whose arguments it takes.

    Its checkpoints are committed whole, need no gather, and load on any number of ranks under DDP,
    FSDP or DeepSpeed. A training loader goes on at its next batch.

    Examples:
        >>> import torch
        >>> from shardkeep.accelerate import Accelerator
        >>> accelerator = Accelerator(cpu=True)
        >>> model = accelerator.prepare(torch.nn.Linear(2, 2))
        >>> _ = accelerator.save_state("step_0")
        >>> list(sk.open("step_0/shardkeep"))[:2]
        ['model/bias', 'model/weight']
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        require("torch")
        require("accelerate")
        super().__init__(*arguments, **options)
        self._training: set[int] = set()  # The loaders, by id, in whose loops `backward` has run.

    def prepare_data_loader(self, *arguments: Any, **options: Any) -> Any:
        """Prepares a loader as Accelerate does, and counts its batches from then on."""
        loader = super().prepare_data_loader(*arguments, **options)
        if isinstance(loader, PREPARED) and not has_own_position(loader):
            track(loader).skips_empty_rest = True
        return loader

    def _trackers(self) -> list[Tracker]:
        return [x for x in map(tracker_if_any, self._dataloaders) if x is not None]

    def backward(self, *arguments: Any, **options: Any) -> None:
        """Does what Accelerate's does, and notes which loader is the training's."""
        self._training.update(id(x) for x in self._trackers() if x.position.is_open)
        super().backward(*arguments, **options)

    def _state(self) -> dict[str, Any]:
        loaders = [x if isinstance(x, PREPARED) else PerRank(x) for x in self._dataloaders]
        return {
            **_numbered("model", self._models),
            **_numbered("optimizer", self._optimizers),
            **_numbered("scheduler", self._schedulers),
            **_numbered("data", loaders),
            **_numbered("custom", self._custom_objects),
            "rng": RNG(),
        }

    def _automatic_folders(self) -> dict[int, Path]:
        """The complete checkpoints that `automatic_checkpoint_naming` has named, oldest first."""
        found = Path(self.project_dir, "checkpoints").glob("checkpoint_*")
        numbers = ((re.fullmatch(r"checkpoint_([0-9]+)", path.name), path) for path in found)
        return dict(sorted((int(n[1]), path) for n, path in numbers if n and _is_complete(path)))

    def _begin_save(self, output_dir: str | os.PathLike[str] | None) -> Path:
        if self.project_configuration.automatic_checkpoint_naming:
            output_dir = Path(self.project_dir, "checkpoints", f"checkpoint_{self.save_iteration}")
            if _is_complete(output_dir):
                raise InvalidError(
                    f"{str(output_dir)!r} is a checkpoint already. Call load_state() to go on from "
                    "the newest one, or use another project_dir"
                )
        if output_dir is None:
            raise InvalidError("save_state needs a folder, or automatic_checkpoint_naming")
        folder = folders.run_folder(Path(output_dir).expanduser()).parent
        folder.mkdir(parents=True, exist_ok=True)
        for tracker in self._trackers():  # An evaluation that was broken off starts anew.
            if not tracker.position.is_open and id(tracker) not in self._training:
                tracker.end_loop()
        return folder

    def save_state(
        self,
        output_dir: str | os.PathLike[str] | None = None,
        safe_serialization: bool = True,
        **options: Any,
    ) -> Path:
        """Saves all that was prepared or registered, into `<output_dir>/shardkeep`.

        Every rank calls it, and it returns when the checkpoint is committed. An earlier one in that
        folder stays valid until then, and so do those beyond the project's `total_limit`.

        Args:
            output_dir: The checkpoint's folder. `automatic_checkpoint_naming` chooses it itself.
            safe_serialization: Has no effect, since nothing is pickled.
            **options: Accelerate passes these to DeepSpeed's own saving. They have no effect.

        Returns:
            The checkpoint's folder.

        Raises:
            InvalidError: If the state is refused, or if gradients are being accumulated.
        """
        with collectively_by({}, "save_state"):
            folder = self._begin_save(output_dir)
        if hooks := list(self._save_model_state_pre_hook.values()):
            is_sharded = self.distributed_type.value in ("FSDP", "DEEPSPEED")
            weights = [] if is_sharded else [model.state_dict() for model in self._models]
            for hook in hooks:
                hook(self._models, weights, str(folder))
        save(folders.run_folder(folder), self._state(), overwrite=True)
        project = self.project_configuration
        project.iteration += 1
        if project.automatic_checkpoint_naming and project.total_limit and self.is_main_process:
            others = [path for path in self._automatic_folders().values() if path != folder]
            for path in others[: max(len(others) + 1 - project.total_limit, 0)]:
                shutil.rmtree(path)
        return folder

    def load_state(
        self, input_dir: str | os.PathLike[str] | None = None, *arguments: Any, **options: Any
    ) -> None:
        """Loads what `save_state` has saved. Accelerate itself loads a folder that it has written.

        Args:
            input_dir: The checkpoint's folder. With `automatic_checkpoint_naming` the default is
                the newest complete one, and the next save gets the number after that.
            *arguments: For Accelerate's own loading.
            **options: For Accelerate's own loading.

        Raises:
            NotFoundError: If there is no checkpoint.
            InvalidError: If the checkpoint does not fit what was prepared or registered.
        """
        project = self.project_configuration
        with collectively_by({}, "load_state"):
            named = self._automatic_folders() if project.automatic_checkpoint_naming else {}
            if input_dir is None and not named:
                raise NotFoundError(
                    "load_state was given no folder, and automatic_checkpoint_naming has saved none"
                )
            folder = Path(input_dir or named[max(named)]).expanduser()
        if named:
            project.iteration = max(project.iteration, max(named) + 1)
        run = folders.run_folder(folder)
        if not folders.is_native(run) and _is_complete(folder):
            super().load_state(str(folder), *arguments, **options)
            return
        is_sharded = self.distributed_type.value in ("FSDP", "DEEPSPEED")
        for hook in self._load_model_state_pre_hook.values():
            hook([] if is_sharded else list(self._models), str(folder))
        load(folder if folders.is_native(folder) else run, self._state())
        self.step = 0  # Saves come between optimizer steps.
        self._training.update(id(x) for x in self._trackers() if x.position.has_begun)

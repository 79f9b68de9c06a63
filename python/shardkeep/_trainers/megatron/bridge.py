"""The checkpoint manager that Megatron-Bridge builds from its config."""

import importlib
import types
from typing import Any, ClassVar

from shardkeep import InvalidError

from .run import COUNTERS, Options, Progress, Run, Settings

_NAME = "Megatron-Bridge"
_LOADER_STATE = "Shardkeep does not save the state of Megatron-Bridge's data loaders, as Energon's"


def _progress_in(state: Any, operations: float | None = None) -> Progress:
    own = state.train_state
    operations = own.floating_point_operations_so_far if operations is None else operations
    return Progress(own.step, operations, {key: getattr(own, key) for key in COUNTERS})


class CheckpointManager:
    options: ClassVar[Options] = Options(None, {})  # Bridge passes only its own config.

    def __init__(self, checkpoint_config: Any) -> None:
        self._config = checkpoint_config
        self._run: Run | None = None
        # Bridge calls `load` only if it sees a checkpoint, and it cannot see those in memory.
        always = types.SimpleNamespace(find_latest=lambda: 0)
        self.checkpointing_context = {"local_checkpoint_manager": always}

    def load(self, ctx: Any) -> tuple[int, float]:
        config, state = ctx.state.cfg, ctx.state

        def load_own() -> Progress:
            module = importlib.import_module("megatron.bridge.training.checkpointing")
            module.DefaultCheckpointManager(self._config).load(ctx)
            return _progress_in(state)

        if "Energon" in type(config.dataset).__name__:
            raise InvalidError(_LOADER_STATE)
        trains = ctx.optimizer is not None and not config.validation.skip_train
        objects = {
            "model": ctx.model,
            "optimizer": ctx.optimizer,
            "scheduler": ctx.opt_param_scheduler,
        }
        self._run = Run(self.options, Settings.of(self._config, trains=trains), objects, None)
        is_required = getattr(config, "_checkpoint_load_required", False)
        progress = self._run.start(_NAME, load_own, needs_checkpoint=is_required)
        vars(state.train_state).update(
            progress.counters,
            step=progress.step,
            floating_point_operations_so_far=progress.operations,
        )
        return progress.step, progress.operations

    def save(self, ctx: Any, callback_manager: Any) -> None:
        if self._run is None:
            raise InvalidError(
                "Megatron-Bridge has not let Shardkeep load, as it does not for PEFT"
            )
        if hasattr(getattr(ctx.train_data_iterator, "iterable", None), "save_state"):
            raise InvalidError(_LOADER_STATE)
        progress = _progress_in(ctx.state, ctx.num_floating_point_operations_so_far)
        self._run.save(progress, persist=not ctx.non_persistent_ckpt)

    def finalize_async_saves(
        self, state: Any, blocking: bool = False, terminate: bool = False
    ) -> None:
        """Bridge calls this before each step, and at the end."""
        if self._run is not None and terminate:
            self._run.close()
        elif self._run is not None and not blocking:
            self._run.pause(_progress_in(state))

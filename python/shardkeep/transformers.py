"""Has Hugging Face's Trainer save and resume through a Checkpointer."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers

from shardkeep._base.arguments import whole_number
from shardkeep._base.errors import InvalidError
from shardkeep._distributed.ranks import together_by
from shardkeep._trainers.training import check_run
from shardkeep._trainers.transformers.request import (
    Request,
    check_supported,
    is_trainers_own,
    refuse,
)
from shardkeep._trainers.transformers.run import Run

__all__ = ["Checkpointing", "Seq2SeqTrainer", "Trainer"]

if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object


class Checkpointing(_Trainer):  # type: ignore[misc]
    """Goes before a Trainer among the bases: `class MyTrainer(Checkpointing, SFTTrainer)`.

    `train` resumes from the run in `<output_dir>/shardkeep`, the Trainer's saves go there, and the
    trained model goes to `<output_dir>/final`. Every `snapshot_steps` steps it also saves to
    memory, and with 0 never; by default at each step, unless the arguments ask for no checkpoints
    to resume from. `checkpointer` has options for the Checkpointer, which override those that
    follow from the Trainer's arguments.
    """

    def __init__(
        self,
        *arguments: Any,
        snapshot_steps: int | None = None,
        checkpointer: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if snapshot_steps is not None:
            snapshot_steps = whole_number("snapshot_steps", snapshot_steps, 0)
        self._snapshot_steps = snapshot_steps
        self._checkpointer_options = dict(checkpointer or {})
        super().__init__(*arguments, **options)
        check_supported(self)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        bases = cls.__mro__
        if transformers.Trainer in bases[: bases.index(Checkpointing)]:
            raise InvalidError(
                f"Checkpointing must come before the Trainer in {cls.__name__}'s bases"
            )

    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, *arguments: Any, **options: Any
    ) -> Any:
        """As the Trainer's, but a run in the output folder is resumed without being asked for."""
        args, every = self.args, self._snapshot_steps
        if every is None:
            every = int(args.save_strategy != "no" and not args.save_only_model)
        with together_by(self._checkpointer_options, "the start of train"):
            if trial is not None:
                refuse("hyperparameter_search", "use the plain Trainer for the search")
            check_run(args.output_dir, self._checkpointer_options)
            request = Request.of(resume_from_checkpoint, args.output_dir)
        run = self._shardkeep_run = Run(self, request, every, self._checkpointer_options)
        self.callback_handler.callbacks.insert(0, run)
        try:
            with run.checkpointer:
                output = super().train(None, None, *arguments, **options)
        finally:
            self.remove_callback(run)
            del self._shardkeep_run
        if args.save_strategy != "no":
            self.save_model(str(Path(args.output_dir, "final")), _internal_call=True)
            self.accelerator.wait_for_everyone()
        return output

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """As the Trainer's, but also under FSDP's sharded state dicts, where that saves nothing."""
        plugin = getattr(self.accelerator.state, "fsdp_plugin", None)
        if plugin is not None and "FULL_STATE_DICT" not in str(plugin.state_dict_type):
            self._save(output_dir, state_dict=self.accelerator.get_state_dict(self.model))
        super().save_model(output_dir, _internal_call=_internal_call)

    def _init_training_state(self, *arguments: Any, **options: Any) -> tuple[int, int]:
        """Its first epoch is so early that the loop lasts until `_run_epoch` stops it."""
        super()._init_training_state(*arguments, **options)
        return -sys.maxsize, 0

    def _prepare_for_training(self, *arguments: Any, **options: Any) -> tuple[Any, Any]:
        model, loader = super()._prepare_for_training(*arguments, **options)
        self._shardkeep_run.resume(loader)
        return model, loader

    def _run_epoch(self, **given: Any) -> None:
        """The Trainer gets what is left of the epoch, as if that were all of it."""
        run = self._shardkeep_run
        run.begin_epoch(given["steps_in_epoch"])
        given["epoch"], was_over = run.data.epoch, run.is_over()
        left = run.data.batches_left()
        batches = None if was_over else run.data.open()
        if batches is not None:
            if left:
                given["steps_in_epoch"] = left
                per_step = self.args.gradient_accumulation_steps
                given["num_update_steps_per_epoch"] = math.ceil(left / per_step)
            super()._run_epoch(**given | {"train_dataloader": batches})
        elif not (was_over and run.has_ended):  # It was saved between its last step and its end.
            self.control.should_training_stop = was_over
            self.control: Any = self.callback_handler.on_epoch_end(
                self.args, self.state, self.control
            )
            names = ("model", "trial", "epoch", "ignore_keys_for_eval", "start_time")
            self._maybe_log_save_evaluate(self._tr_loss, None, *(given[name] for name in names))
        if run.is_over():
            self.control.should_training_stop = True

    def _maybe_log_save_evaluate(self, *arguments: Any, **options: Any) -> None:
        run, evaluates = self._shardkeep_run, self.control.should_evaluate
        run.reach_pause()
        super()._maybe_log_save_evaluate(*arguments, **options)
        run.snapshot(evaluated=evaluates)

    def _save_checkpoint(self, model: Any, trial: Any = None) -> None:
        self._shardkeep_run.save(persist=True)

    def _finalize_training(self, *arguments: Any, **options: Any) -> Any:
        """Callbacks find every step committed at the end of the training."""
        self._shardkeep_run.confirm_best()
        self._shardkeep_run.checkpointer.close()
        return super()._finalize_training(*arguments, **options)

    def _load_best_model(self) -> None:
        best = Path(self.state.best_model_checkpoint)
        if is_trainers_own(best):
            super()._load_best_model()
        else:
            self._shardkeep_run.load_best(best)


class Trainer(Checkpointing, transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer` with `Checkpointing`."""


class Seq2SeqTrainer(Checkpointing, transformers.Seq2SeqTrainer):  # type: ignore[misc]
    """`transformers.Seq2SeqTrainer` with `Checkpointing`."""

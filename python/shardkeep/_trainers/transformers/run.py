"""Connects one call of the Trainer's `train` to a TrainingSession."""

import functools
import math
from pathlib import Path
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import broadcast_object_list
from transformers import TrainerCallback, set_seed

from shardkeep import RNG, InvalidError
from shardkeep._data.epochs import has_workers, start_workers
from shardkeep._frameworks.torch.pretrained.records import save_beside
from shardkeep._state import rng
from shardkeep._trainers import folders
from shardkeep._trainers.rank_local import RankLocal
from shardkeep._trainers.session import Contents, TrainingSession
from shardkeep._trainers.training_arguments import best_rule

from .data import Data
from .own_weights import load_own_weights
from .progress import Progress

_BEST_FIELDS = ("best_metric", "best_global_step", "best_model_checkpoint")


class Run(TrainerCallback):
    """Gives the session the Trainer's state, and gives the Trainer what the session restores.

    It is the first callback, to correct `state.epoch`: the Trainer sees only the rest of an epoch.
    """

    def __init__(self, trainer: Any, session: TrainingSession, data: Data) -> None:
        self.session = session
        self.data = data
        self.has_ended = False  # Whether the events of an epoch's end have followed this step.
        self._trainer = trainer
        self._progress = Progress(trainer, session.guard.folder)
        self._best_before: dict[str, Any] = {}  # As it was before this step's evaluation.
        self._epoch_length = 0  # In batches.
        self._resumed: dict[str, Any] | None = None  # What `begin_epoch` has yet to put in place.

    def _objects(self) -> dict[str, Any]:
        trainer, optimizer = self._trainer, self._trainer.optimizer
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        objects = {"optimizer": optimizer, "scheduler": trainer.lr_scheduler, "rng": RNG()}
        if trainer.accelerator.scaler is not None:
            objects["scaler"] = trainer.accelerator.scaler
        return objects

    def resume(self) -> None:
        """Call it once the model has its wrappers, an optimizer and a scheduler."""
        trainer, session = self._trainer, self.session
        with session.collectively("resume"):
            state = {"model": trainer.model, **self._objects(), "data": Data.blank()}
            processor = trainer.processing_class
            if processor is None:
                processor = getattr(trainer.data_collator, "tokenizer", None)
            if hasattr(processor, "save_pretrained") and trainer.is_world_process_zero():
                save_beside(trainer.model, processor)
        state |= {"trainer": None, "unlogged": RankLocal()}
        try:
            start = session.resume(state)
        except InvalidError as error:
            if not trainer.args.save_only_model:
                raise
            raise InvalidError(
                f"{error}\nA run that was saved with save_only_model cannot be resumed; use "
                "another output_dir"
            ) from error
        if start is not None:
            if start.is_loaded:
                self._take(state, start.path.parent if folders.is_step(start.path) else start.path)
            else:
                has_weights = load_own_weights(trainer, start.path)
                with session.collectively("load of its own checkpoint"):
                    self._take_own(start.path, has_weights=has_weights)
            self._resumed = (self._resumed or {}) | {"rng": rng.capture(trainer.args.process_index)}
        session.begin(trainer.state.global_step)

    def _take(self, state: dict[str, Any], run: Path) -> None:
        """Gives the Trainer the state that was loaded from the folder `run`."""
        trainer, record = self._trainer, state["trainer"]
        with self.session.collectively("resume"):
            self._progress.resume(record, run)
            self.has_ended = record["has_ended"]
            for key in record["workers"]:
                named = isinstance(trainer.eval_dataset, dict)
                start_workers(trainer.get_eval_dataloader(key if named else None))
            anew = trainer.args.ignore_data_skip
            self.data.resume(state["data"], record["global_step"], anew=anew)
        unlogged, ranks = state["unlogged"].value, state["data"]["position"]["layout"]["ranks"]
        trainer.current_flos = unlogged["flos"] * ranks / trainer.args.world_size
        if ranks == trainer.args.world_size:
            self._resumed = unlogged
        else:  # The Trainer seeds all ranks alike, and some of its samplers depend on that.
            set_seed(broadcast_object_list([torch.initial_seed() % 2**32])[0])
        if self.data.extra_steps and trainer.args.max_steps <= 0:
            self._set_max_steps(trainer.state.max_steps + self.data.extra_steps)

    def _set_max_steps(self, max_steps: int) -> None:
        """With another global batch, the same epochs take another number of steps."""
        trainer = self._trainer
        trainer.state.max_steps = max_steps
        trainer.state.compute_steps(trainer.args, max_steps)
        if trainer._created_lr_scheduler:
            saved, groups = trainer.lr_scheduler.state_dict(), trainer.optimizer.param_groups
            rates = [group["lr"] for group in groups]
            trainer.lr_scheduler = None
            trainer.create_scheduler(num_training_steps=max_steps)
            trainer.lr_scheduler.load_state_dict(saved)
            trainer.callback_handler.lr_scheduler = trainer.lr_scheduler
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate

    def _take_own(self, checkpoint: Path, *, has_weights: bool) -> None:
        """Resumes from a checkpoint that the Trainer wrote without Shardkeep."""
        trainer, path = self._trainer, str(checkpoint)
        if not (checkpoint / "scheduler.pt").exists():
            raise InvalidError(
                f"{path!r} has no optimizer and scheduler to resume. To start from its weights, "
                "give it to from_pretrained"
            )
        if not has_weights:
            trainer._load_from_checkpoint(path)
        trainer._load_optimizer_and_scheduler(path)
        trainer._load_scaler(path)
        self._progress.resume_from_own(checkpoint)
        trainer._load_rng_state(path)
        state, batches = trainer.state, self.data.batches_left()
        per_epoch = math.ceil((batches or 0) / trainer.args.gradient_accumulation_steps)
        epoch, steps = divmod(state.global_step, per_epoch or state.max_steps)
        if trainer.args.ignore_data_skip:
            epoch, steps = int(state.epoch), 0
        elif per_epoch and abs(state.epoch * per_epoch - state.global_step) >= 1:
            raise InvalidError(
                f"{path!r} was saved with another global batch or dataset, and does not say which "
                "samples are done. Resume with those, or set ignore_data_skip=True"
            )
        self.data.move_to(epoch, steps)
        self.has_ended = not steps

    def is_finished(self) -> bool:
        state, args = self._trainer.state, self._trainer.args
        return (
            state.global_step >= state.max_steps
            or (args.max_steps <= 0 and self.data.epoch >= args.num_train_epochs)
            or (state.global_step > 0 and self._progress.has_stopped_early())
        )

    def begin_epoch(self, epoch_length: int) -> None:
        """Undoes what the start of `train` has done to a restored state."""
        trainer, resumed, self._resumed = self._trainer, self._resumed, None
        self._epoch_length = epoch_length
        if resumed is None:
            return
        self._progress.set_callbacks()
        if self.data.has_begun or trainer.args.eval_on_start:
            rng.restore(resumed["rng"])
        if "loss" in resumed:
            trainer._tr_loss += resumed["loss"]
            # The final `train_loss` is of this call's steps only.
            trainer._total_loss_scalar -= trainer.accelerator.reduce(
                trainer._tr_loss, "mean"
            ).item()
            trainer._globalstep_last_logged = resumed["since"]

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.epoch = self.data.epoch + self.data.fraction(self._epoch_length)

    def begin_pause(self) -> None:
        """Comes after each step, and again at the end of an epoch or of the training."""
        self.session.confirm_best()
        progress = self._trainer.state
        self._best_before = {name: getattr(progress, name) for name in _BEST_FIELDS}
        self.has_ended = progress.global_step == self.session.step
        if self.has_ended and (self.data.exhausted or not self._is_stopping()):
            self.data.next_epoch()

    def end_pause(self, *, has_evaluated: bool) -> None:
        step, is_last = self._trainer.state.global_step, self._is_stopping()
        self.session.pause(step, self._contents, is_last=is_last, has_changed=has_evaluated)

    def _is_stopping(self) -> bool:
        return bool(self._trainer.control.should_training_stop)

    def persist(self) -> None:
        """Saves the step where the Trainer would write a checkpoint of its own."""
        args, progress, undo_best = self._trainer.args, self._trainer.state, None
        if progress.best_global_step == progress.global_step:
            progress.best_model_checkpoint = self._step_folder()
            undo_best = functools.partial(vars(progress).update, self._best_before)
        contents = functools.partial(self._contents, only_model=args.save_only_model)
        self.session.save(progress.global_step, contents, undo_best=undo_best)

    def _step_folder(self) -> str:
        return str(folders.step_folder(self.session.guard.folder, self._trainer.state.global_step))

    def _contents(self, *, only_model: bool = False) -> Contents:
        trainer, metrics = self._trainer, {}
        state = {"model": trainer.model}
        if not only_model:
            unlogged = {"loss": trainer._tr_loss.item(), "flos": trainer.current_flos}
            unlogged["since"] = trainer._globalstep_last_logged
            state |= {
                **self._objects(),
                "data": self.data.record(),
                "unlogged": RankLocal(unlogged),
            }
        if trainer.is_world_process_zero():
            cached = getattr(trainer, "_eval_dataloaders", {}).items()
            own = {"has_ended": self.has_ended, "workers": [k for k, x in cached if has_workers(x)]}
            state["trainer"] = self._progress.record() | own
        # Only a new best step gets its metric, so retention agrees with the Trainer on ties.
        best = best_rule(trainer.args)
        if best and trainer.state.best_model_checkpoint == self._step_folder():
            metrics[best.metric] = trainer.state.best_metric
        return Contents(state, self.is_finished(), metrics)

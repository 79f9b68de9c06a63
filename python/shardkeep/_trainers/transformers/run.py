"""One call of `train`: what it resumes from, and what it saves."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import broadcast_object_list
from transformers import TrainerCallback, set_seed

from shardkeep._api.checkpointer import Checkpointer
from shardkeep._base.errors import Error, InvalidError, NotFoundError, logger
from shardkeep._data.epochs import has_workers, start_workers
from shardkeep._distributed.ranks import together_by
from shardkeep._state import rng
from shardkeep._trainers import training
from shardkeep._trainers.rank_local import Local
from shardkeep._trainers.resume_policy import Intent

from .data import Data
from .progress import Progress
from .request import Request, is_trainers_own, settings_of

_BEST_FIELDS = ("best_metric", "best_global_step", "best_model_checkpoint")


class Run(TrainerCallback):
    """As the first callback, it corrects `state.epoch`: the Trainer sees only an epoch's rest."""

    data: Data
    _intent: Intent

    def __init__(
        self, trainer: Any, request: Request, snapshot_steps: int, options: dict[str, Any]
    ) -> None:
        self.folder = training.folder_in(trainer.args.output_dir)
        self.checkpointer = Checkpointer(
            self.folder, **training.retention_of(trainer.args) | options
        )
        self.has_ended = False  # Whether the events of an epoch's end have followed this step.
        self._trainer = trainer
        self._request = request
        self._snapshot_steps = snapshot_steps
        self._options = options
        self._progress = Progress(trainer, self.folder)
        self._step = 0
        self._saved = (0, True)  # The step that was last saved, and whether to storage.
        self._best_before: dict[str, Any] = {}  # As it was before this step's evaluation.
        self._has_saved_best = False  # At the last pause.
        self._whole_epoch = 0  # In batches.
        self._resumed: dict[str, Any] | None = None  # What `begin_epoch` has yet to put in place.

    def _objects(self) -> dict[str, Any]:
        trainer, optimizer = self._trainer, self._trainer.optimizer
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        objects = {"optimizer": optimizer, "scheduler": trainer.lr_scheduler, "rng": rng.RNG()}
        if trainer.accelerator.scaler is not None:
            objects["scaler"] = trainer.accelerator.scaler
        return objects

    def resume(self, loader: Any) -> None:
        """The model has its wrappers by now, and there are an optimizer and a scheduler."""
        trainer, request = self._trainer, self._request
        with together_by(self._options, "the Trainer's resume"):
            self.data = Data(trainer, loader)
            state = {"model": trainer.model, **self._objects(), "data": Data.blank()}
        state |= {"trainer": None, "unlogged": Local()}
        self._intent = Intent(
            self.folder,
            "resume_from_checkpoint=True",
            request.resume,
            str(request.source) if request.names_source else None,
            settings_of(trainer.args, self.data.layout["samples"]),
            (trainer.args.max_steps, trainer.args.num_train_epochs),
        )
        if self._restore(state := {"intent": self._intent} | state):
            self._take(state, self.folder)
            where = f"{self.folder}, from {self.checkpointer.restored_from}"
        elif (is_own := self._agree_on_source()) is not None:
            assert request.source is not None
            if is_own:
                with together_by(self._options, "the Trainer's load of its own checkpoint"):
                    self._take_own(request.source)
            else:
                del state["intent"]
                training.load_with(self._options, request.source, state)
                is_step = training.is_step(request.source)
                self._take(state, request.source.parent if is_step else request.source)
            where = self._intent.origin = str(request.source)
        else:
            return
        self._step = trainer.state.global_step
        self._saved = (self._step, True)
        self._resumed = (self._resumed or {}) | {"rng": rng.capture(trainer.args.process_index)}
        if trainer.is_world_process_zero():
            logger.warning("the Trainer resumes after step %d of %s", self._step, where)

    def _agree_on_source(self) -> bool | None:
        """Whether a new run begins from a checkpoint of the Trainer's own; None if from none."""
        source, folder = self._request.source, self._trainer.args.output_dir
        with together_by(self._options, "the Trainer's look for a checkpoint"):
            is_own = None if source is None else is_trainers_own(source)
            if source is None and self._request.resume:
                raise NotFoundError(
                    f"resume_from_checkpoint is set, but {folder!r} has no checkpoint. Without it, "
                    "a run resumes if it can and otherwise begins"
                )
        origin = "nothing" if source is None else f"{source.name!r}{' of its own' * bool(is_own)}"
        with together_by(self._options, f"the Trainer's start from {origin}"):
            return is_own

    def _restore(self, state: dict[str, Any]) -> bool:
        try:
            return self.checkpointer.restore(state, step=self._request.step) is not None
        except Error as error:
            if not self._trainer.args.save_only_model:
                raise
            raise type(error)(
                f"{error}\nA run that was saved with save_only_model cannot be resumed; use "
                "another output_dir"
            ) from error

    def _take(self, state: dict[str, Any], run: Path) -> None:
        trainer, record = self._trainer, state["trainer"]
        with together_by(self._options, "the Trainer's resume"):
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
            self._stretch(trainer.state.max_steps + self.data.extra_steps)

    def _stretch(self, max_steps: int) -> None:
        """Since the global batch has changed, the epochs take another number of steps."""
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

    def _take_own(self, checkpoint: Path) -> None:
        trainer, path = self._trainer, str(checkpoint)
        if not (checkpoint / "scheduler.pt").exists():
            raise InvalidError(
                f"{path!r} has no optimizer and scheduler to resume. To start from its weights, "
                "give it to from_pretrained"
            )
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

    def is_over(self) -> bool:
        state, args = self._trainer.state, self._trainer.args
        return (
            state.global_step >= state.max_steps
            or (args.max_steps <= 0 and self.data.epoch >= args.num_train_epochs)
            or (state.global_step > 0 and self._progress.has_stopped_early())
        )

    def begin_epoch(self, whole_epoch: int) -> None:
        """Undoes what the start of `train` has done to a restored state."""
        trainer, resumed, self._resumed = self._trainer, self._resumed, None
        self._whole_epoch = whole_epoch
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
        state.epoch = self.data.epoch + self.data.fraction(self._whole_epoch)

    def reach_pause(self) -> None:
        """After each step, and once more at the end of an epoch, or of the training within one."""
        self.confirm_best()
        step = self._trainer.state.global_step
        self.has_ended, self._step = step == self._step, step
        if self.has_ended and (self.data.exhausted or not self._is_stopping()):
            self.data.next_epoch()

    def confirm_best(self) -> None:
        """A step whose weights are not finite is not the best, whatever its metric says."""
        progress = vars(self._trainer.state)
        if self._has_saved_best and self.checkpointer._has_turned_non_finite():
            progress.update(self._best_before)
        self._has_saved_best = False
        self._best_before = {name: progress[name] for name in _BEST_FIELDS}

    def _is_stopping(self) -> bool:
        return bool(self._trainer.control.should_training_stop)

    def snapshot(self, *, evaluated: bool) -> None:
        step, every = self._step, self._snapshot_steps
        if self._saved[0] == step:
            is_due = evaluated and not self._saved[1]
        else:
            is_due = bool(every) and (step % every == 0 or self._is_stopping())
        if is_due or (self._options.get("preempt") and self.checkpointer.preempted()):
            self.save(persist=False)

    def save(self, *, persist: bool) -> None:
        trainer, metrics = self._trainer, {}
        step, best = trainer.state.global_step, training.best_of(trainer.args)
        # Only a new best has its metric, so retention agrees with the Trainer on ties too.
        if persist and best and trainer.state.best_global_step == step:
            metrics[best.metric] = trainer.state.best_metric
            trainer.state.best_model_checkpoint = str(training.folder_of_step(self.folder, step))
        state = training.state_from(lambda: self._state_at(step, persist))
        again = self._saved == (step, True)
        self.checkpointer.save(step, state, persist, overwrite=again, metrics=metrics)
        self._saved, self._has_saved_best = (step, persist), bool(metrics)

    def _state_at(self, step: int, persist: bool) -> dict[str, Any]:
        trainer = self._trainer
        state = {"model": trainer.model}
        if not (persist and trainer.args.save_only_model):
            unlogged = {"loss": trainer._tr_loss.item(), "flos": trainer.current_flos}
            unlogged["since"] = trainer._globalstep_last_logged
            state |= {**self._objects(), "data": self.data.record(), "unlogged": Local(unlogged)}
        if trainer.is_world_process_zero():
            cached = getattr(trainer, "_eval_dataloaders", {}).items()
            own = {"has_ended": self.has_ended, "workers": [k for k, x in cached if has_workers(x)]}
            state["trainer"] = self._progress.record() | own
            state["intent"] = self._intent.record(step, is_over=self.is_over())
        return state

    def load_best(self, checkpoint: Path) -> None:
        try:
            training.load_with(self._options, checkpoint, {"model": self._trainer.model})
        except Error as error:
            raise type(error)(
                f"load_best_model_at_end cannot load the best step: {error}\nThe last step is "
                "saved; to get it, resume without that option"
            ) from error

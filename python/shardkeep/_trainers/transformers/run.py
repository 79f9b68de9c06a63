"""Connects one call of the Trainer's `train` to a TrainingSession."""

import functools
import math
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import broadcast_object_list
from transformers import TrainerCallback, set_seed

from shardkeep import RNG, InvalidError
from shardkeep._data.epochs import has_workers, start_workers
from shardkeep._state import rng
from shardkeep._trainers import folders
from shardkeep._trainers.accelerate.position import Position
from shardkeep._trainers.rank_local import RankLocal
from shardkeep._trainers.session import Contents, TrainingSession
from shardkeep._trainers.training_arguments import best_rule

from .final_model import attach_processor
from .objects import model_of, optimizer_of, scheduler_of
from .own_checkpoints import load_own_checkpoint
from .progress import Progress
from .settings import begins_pretrained, settings_of

_BEST_FIELDS = ("best_metric", "best_global_step", "best_model_checkpoint")


class Run(TrainerCallback):
    """Gives the session the Trainer's state, and gives the Trainer what the session restores.

    It is the first callback, to correct `state.epoch`: the Trainer sees only the rest of an epoch.
    """

    def __init__(self, trainer: Any, session: TrainingSession, data: Position) -> None:
        self.session = session
        self.data = data
        self.has_ended = False  # Whether the events of an epoch's end have followed this step.
        self._trainer = trainer
        self._progress = Progress(trainer, session.guard.folder)
        self._best_before: dict[str, Any] = {}  # As it was before this step's evaluation.
        self._resumed: dict[str, Any] | None = None  # What `begin_epoch` has yet to put in place.
        self._unlogged: dict[str, Any] | None = None  # Likewise for `take_unlogged`.
        self._loss: Any = None  # The Trainer's sum of the losses since its last log.
        self._is_closed = False

    def _objects(self) -> dict[str, Any]:
        trainer = self._trainer
        objects = {"model": model_of(trainer), **optimizer_of(trainer)}
        return objects | {"scheduler": scheduler_of(trainer), "rng": RNG()}

    def resume(self) -> None:
        """Call it once the model has its wrappers, an optimizer and a scheduler."""
        trainer, session = self._trainer, self.session
        with session.collectively("resume"):
            state = self._objects() | {"data": Position.blank()}
            attach_processor(trainer)
            session.guard.settings |= settings_of(trainer)
            session.guard.is_pretrained = begins_pretrained(trainer)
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
                load_own_checkpoint(trainer, start.path)
                with session.collectively("load of its own checkpoint"):
                    self._take_own(start.path)
            self._resumed = rng.capture(trainer.args.process_index)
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
            self._unlogged = unlogged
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

    def _take_own(self, checkpoint: Path) -> None:
        """Goes on at the step of a checkpoint that the Trainer wrote without Shardkeep."""
        trainer, path = self._trainer, str(checkpoint)
        max_steps = self._progress.resume_from_own(checkpoint)
        trainer._load_rng_state(path)
        state, batches = trainer.state, self.data.batches_left()
        per_epoch = math.ceil((batches or 0) / trainer.args.gradient_accumulation_steps)
        epoch, steps = divmod(state.global_step, per_epoch or state.max_steps)
        if trainer.args.ignore_data_skip:
            epoch, steps = int(state.epoch), 0
        elif batches is None and state.epoch * max_steps >= state.global_step + 1:
            epoch = int(state.epoch)  # A stream has ended. Each pass counts as `max_steps` long.
            steps = round((state.epoch - epoch) * max_steps)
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

    def begin_epoch(self) -> None:
        """Undoes what the start of `train` has done to a restored state."""
        generators, self._resumed = self._resumed, None
        if generators is None:
            return
        self._progress.set_callbacks()
        if self.data.has_begun or self._trainer.args.eval_on_start:
            rng.restore(generators)

    def take_unlogged(self, loss: torch.Tensor) -> None:
        """Notes the Trainer's sum of losses, and adds those that were restored unlogged."""
        trainer, self._loss = self._trainer, loss
        unlogged, self._unlogged = self._unlogged, None
        if unlogged is not None:
            earlier = torch.full_like(loss, unlogged["loss"])
            loss += earlier
            # The final `train_loss` is of this call's steps only.
            trainer._total_loss_scalar -= trainer.accelerator.gather(earlier[None]).mean().item()
            trainer._globalstep_last_logged = unlogged["since"]

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        whole_epoch = args.max_steps * args.gradient_accumulation_steps  # Of a stream.
        state.epoch = self.data.epoch + self.data.fraction(whole_epoch)

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self.session.close()

    def begin_pause(self) -> None:
        """Comes after each step, and again at the end of an epoch or of the training."""
        self.session.confirm_best()
        progress = self._trainer.state
        self._best_before = {name: getattr(progress, name) for name in _BEST_FIELDS}
        self.has_ended = progress.global_step == self.session.step
        if self.has_ended and (self.data.exhausted or not self._is_stopping()):
            self.data.next_epoch()

    def end_pause(self, *, has_evaluated: bool) -> None:
        step, is_last = self._trainer.state.global_step, self._is_stopping() or self.is_finished()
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
        state = {"model": model_of(trainer, alone=True)}
        if not only_model:
            unlogged = {"loss": self._loss.item(), "flos": trainer.current_flos}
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

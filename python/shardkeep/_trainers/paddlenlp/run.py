"""Connects one call of `train` of PaddleNLP's trainers to a TrainingSession."""

import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from shardkeep import Batches
from shardkeep._state import rng
from shardkeep._trainers import folders
from shardkeep._trainers.rank_local import RankLocal
from shardkeep._trainers.session import Contents, Start, TrainingSession
from shardkeep._trainers.training_arguments import best_rule

from . import auto, own_checkpoints
from .best_model import BestModel
from .layout import Generators, degrees_of
from .objects import Objects
from .progress import Progress


class Length(NamedTuple):
    steps_per_epoch: int
    max_steps: int
    epochs: int


class Run:
    """Gives the session the Trainer's state, and gives the Trainer what the session restores."""

    def __init__(
        self, trainer: Any, session: TrainingSession, data: Batches[Any], length: Length
    ) -> None:
        self.best_model = BestModel(trainer, session)
        self._trainer = trainer
        self._session = session
        self._data = data
        self._length = length
        self._progress = Progress(trainer, session.guard.folder)
        self._deferred_step: int | None = None  # Its snapshot waits for the end of its epoch.
        self._metrics: dict[int, dict[str, float]] = {}  # Of the last evaluated step, by its step.
        self._static_names = auto.static_names(trainer) if trainer.args.enable_auto_parallel else {}

    def _state(self, objects: Objects) -> dict[str, Any]:
        return objects.state | {
            "data": self._data,
            "rng": Generators(),
            "degrees": degrees_of(self._trainer.args),
            "best_metric": self._trainer.state.best_metric,
        }

    def resume(self) -> None:
        session = self._session
        with session.collectively("resume"):
            objects = Objects(self._trainer)
        state = self._state(objects)
        state |= {
            key: RankLocal(is_optional=True) for key in ("trainer", "unlogged", "static_names")
        }
        if start := session.resume(state):
            if not start.is_loaded:
                self._load_own(objects, start.path)
            with session.collectively("resume"):
                objects.hand_back()
                if start.is_loaded:
                    self._take(state, start)
                elif not self._trainer.args.ignore_load_lr_and_optim:
                    self._take_own(start.path)
        session.begin(self._trainer.state.global_step)

    def _take(self, state: dict[str, Any], start: Start) -> None:
        trainer, progress = self._trainer, self._trainer.state
        progress.global_step, progress.best_metric = start.step or 0, state["best_metric"]
        is_alike = state["degrees"] == degrees_of(trainer.args)
        if is_alike and state["rng"].loaded is not None:
            rng.restore(state["rng"].loaded)
        self._static_names = self._static_names or state["static_names"].value
        run = start.path.parent if folders.is_step(start.path) else start.path
        if (record := state["trainer"].value) is not None:
            self._progress.resume(record, state["unlogged"].value if is_alike else None, run)

    def _load_own(self, objects: Objects, checkpoint: Path) -> None:
        args = self._trainer.args
        if not own_checkpoints.trainer_loads(checkpoint, args):
            only = {"only": "model"} if args.ignore_load_lr_and_optim else {}
            self._session.load(checkpoint, objects.state, **only)

    def _take_own(self, checkpoint: Path) -> None:
        trainer = self._trainer
        self._progress.resume_from_own(own_checkpoints.trainer_state_in(checkpoint))
        own_checkpoints.load_generators(trainer, checkpoint)
        epoch, done = divmod(trainer.state.global_step, self._length.steps_per_epoch)
        self._data._move_to(epoch, 0 if trainer.args.ignore_data_skip else done)

    def epochs_left(self) -> int:
        """How many epochs the Trainer's loop has to run, the current one included."""
        epoch, steps_done = self._data._position()
        steps_left = self._length.max_steps - self._trainer.state.global_step
        if steps_left <= 0 or self._progress.has_stopped_early():
            return 0
        left = max(self._length.epochs - epoch, 0)
        if self._trainer.args.max_steps > 0:  # Earlier epochs may have had another length.
            return max(left, math.ceil((steps_done + steps_left) / self._length.steps_per_epoch))
        return left

    def begin_pause(self, loss: Any) -> None:
        self._session.confirm_best()
        self._progress.take_loss(loss)
        self._trainer.state.epoch = self._trainer.state.global_step / self._length.steps_per_epoch

    def end_pause(self) -> None:
        """A resume begins the next epoch, so an epoch's last step waits for the epoch's events."""
        step, control = self._trainer.state.global_step, self._trainer.control
        is_last = control.should_training_stop or not self.epochs_left()
        ends_epoch = is_last or self._data._position()[0] > self._data.epoch
        if ends_epoch and step not in (self._deferred_step, self._session.step):
            self._deferred_step = step
        else:
            self._session.pause(step, self._contents, is_last=is_last)

    def persist(self, metrics: Mapping[str, Any] | None) -> None:
        """Saves the step where the Trainer would write a checkpoint of its own."""
        progress, best, undo_best = self._trainer.state, best_rule(self._trainer.args), None
        if metrics and best:
            with self._session.collectively("choice of the best step"):
                score, known = float(metrics[best.metric]), progress.best_metric
            if score != known:  # Retention would give a tie to the later step.
                self._metrics = {progress.global_step: {best.metric: score}}
            undo_best = functools.partial(
                self.best_model.set, known, progress.best_model_checkpoint
            )
            is_better = known is None or (score > known if best.mode == "max" else score < known)
            if is_better and math.isfinite(score):
                step = folders.step_folder(self._session.guard.folder, progress.global_step)
                self.best_model.set(score, str(step))
        self._session.save(progress.global_step, self._contents, undo_best=undo_best)

    def _contents(self) -> Contents:
        trainer = self._trainer
        state = self._state(Objects(trainer)) | {"unlogged": RankLocal(self._progress.unlogged())}
        if trainer.is_world_process_zero():
            state["trainer"] = RankLocal(self._progress.record())
            if self._static_names:
                state["static_names"] = RankLocal(self._static_names)
        return Contents(state, not self.epochs_left(), self._metrics.get(trainer.state.global_step))

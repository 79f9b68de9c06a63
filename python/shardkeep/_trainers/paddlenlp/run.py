"""Connects one call of `train` of PaddleNLP's trainers to a TrainingSession."""

import functools
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from shardkeep import Batches
from shardkeep._state import rng
from shardkeep._trainers import folders
from shardkeep._trainers.patches import Patches
from shardkeep._trainers.rank_local import RankLocal
from shardkeep._trainers.session import Contents, Start, TrainingSession
from shardkeep._trainers.training_arguments import best_rule

from . import auto, own_checkpoints
from .best_model import BestModel
from .configs import ConfigFile, settings_of
from .layout import Generators, degrees_of
from .length import Length
from .objects import Objects
from .progress import Progress


class Run:
    """Gives the session the Trainer's state, and gives the Trainer what the session restores."""

    def __init__(
        self, trainer: Any, session: TrainingSession, data: Batches[Any], length: Length
    ) -> None:
        self._trainer = trainer
        self._session = session
        self._data = data
        self._length = length
        self._best_model = BestModel(trainer, session)
        self._progress = Progress(trainer, session.guard.folder)
        self._deferred_step: int | None = None  # Its snapshot waits for the end of its epoch.
        self._metrics: dict[int, dict[str, float]] = {}  # Of the last evaluated step, by its step.
        self._static_names = auto.static_names(trainer) if trainer.args.enable_auto_parallel else {}
        self._config: ConfigFile | None = None
        self._generators: dict[str, Any] | None = None  # As restored, until the first epoch begins.

    def _state(self, objects: Objects) -> dict[str, Any]:
        return objects.state | {
            "data": self._data,
            "rng": Generators(),
            "degrees": degrees_of(self._trainer.args),
            "best_metric": self._trainer.state.best_metric,
        }

    def resume(self) -> None:
        trainer, session = self._trainer, self._session
        with session.collectively("resume"):
            objects, self._config = Objects(trainer), ConfigFile.of(trainer.model)
            session.guard.settings |= settings_of(trainer.model)
        state = self._state(objects)
        state |= {k: RankLocal(is_optional=True) for k in ("trainer", "unlogged", "static_names")}
        if start := session.resume(state):
            if not start.is_loaded:
                self._load_own(objects, start.path)
            with session.collectively("resume"):
                objects.hand_back()
                if start.is_loaded:
                    self._take(state, start)
                elif not trainer.args.ignore_load_lr_and_optim:
                    self._take_own(start.path)
        session.begin(trainer.state.global_step)

    def _take(self, state: dict[str, Any], start: Start) -> None:
        trainer, progress, record = self._trainer, self._trainer.state, state["trainer"].value
        progress.global_step, progress.best_metric = start.step or 0, state["best_metric"]
        is_alike = state["degrees"] == degrees_of(trainer.args)
        if is_alike and state["rng"].loaded is not None:
            rng.restore(state["rng"].loaded)
            self._generators = state["rng"].loaded
        self._static_names = self._static_names or state["static_names"].value
        run = start.path.parent if folders.is_step(start.path) else start.path
        if record is not None:
            self._progress.resume(record, state["unlogged"].value if is_alike else None, run)
        self._length.resume(record and record["length"], progress.global_step, self._position())

    def _load_own(self, objects: Objects, checkpoint: Path) -> None:
        args = self._trainer.args
        if not own_checkpoints.trainer_loads(checkpoint, args):
            only = {"only": "model"} if args.ignore_load_lr_and_optim else {}
            self._session.load(checkpoint, objects.state, **only)

    def _take_own(self, checkpoint: Path) -> None:
        trainer, length = self._trainer, self._length
        own = own_checkpoints.trainer_state_in(checkpoint)
        order = own_checkpoints.order_of(checkpoint, self._data._own_order())
        position = own_checkpoints.position_of(checkpoint, own, trainer, length.steps_per_epoch)
        self._progress.resume_from_own(own)
        self._data._move_to(*position, order=order)  # One process shuffles as it was seeded.
        own_checkpoints.load_generators(trainer, checkpoint)
        self._generators = rng.capture(0)
        length.resume(None, trainer.state.global_step, position)

    def _position(self) -> tuple[int, int]:
        return self._data._position()

    def epochs_left(self) -> int:
        if self._progress.has_stopped_early():
            return 0
        return self._length.epochs_left(self._trainer.state.global_step, self._position())

    def add_hooks(self, patches: Patches) -> None:
        handler = self._trainer.callback_handler
        self._best_model.add_hooks(patches)
        patches.around(handler, "on_epoch_begin", self._begin_epoch)
        patches.around(handler, "on_epoch_end", self._end_epoch)

    def _begin_epoch(self, event: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Undoes what the events that a resume repeats have drawn from the generators."""
        generators, self._generators = self._generators, None
        if generators is not None:
            rng.restore(generators)
        control = event(*arguments, **options)
        if generators is not None and self._position()[1]:
            rng.restore(generators)
        return control

    def _end_epoch(self, event: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if self._trainer.control.should_epoch_stop:
            self._data._move_to(self._data.epoch + 1, 0)
        return event(*arguments, **options)

    def begin_pause(self, loss: Any) -> None:
        self._session.confirm_best()
        self._progress.take_loss(loss)
        epoch, done = self._position()
        self._trainer.state.epoch = epoch + done / self._length.steps_per_epoch

    def end_pause(self) -> None:
        """A resume begins the next epoch, so an epoch's last step waits for the epoch's events."""
        step, control = self._trainer.state.global_step, self._trainer.control
        is_last = control.should_training_stop or not self.epochs_left()
        ends_epoch = is_last or control.should_epoch_stop or self._position()[0] > self._data.epoch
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
                self._best_model.set, known, progress.best_model_checkpoint
            )
            is_better = known is None or (score > known if best.mode == "max" else score < known)
            if is_better and math.isfinite(score):
                step = folders.step_folder(self._session.guard.folder, progress.global_step)
                self._best_model.set(score, str(step))
        self._session.save(progress.global_step, self._contents, undo_best=undo_best)

    def _contents(self) -> Contents:
        trainer = self._trainer
        state = self._state(Objects(trainer)) | {"unlogged": RankLocal(self._progress.unlogged())}
        if trainer.is_world_process_zero():
            state["trainer"] = RankLocal(
                self._progress.record() | {"length": self._length.record()}
            )
            state |= {"config": self._config} if self._config else {}
            state |= {"static_names": RankLocal(self._static_names)} if self._static_names else {}
        return Contents(state, not self.epochs_left(), self._metrics.get(trainer.state.global_step))

"""Connects one call of `train` of PaddleNLP's Trainer to a TrainingSession."""

import functools
import json
import math
from collections.abc import Mapping
from typing import Any

from shardkeep import RNG, Batches, Coordinates, Error, Guide, InvalidError
from shardkeep._state import rng

from .session import Contents, Start, TrainingSession
from .training_arguments import best_rule


def parallelism_options(args: Any, model: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The `given` options of a Checkpointer, with a guide and coordinates where ranks need them."""
    options: dict[str, Any] = {}
    if args.tensor_parallel_degree > 1 and "guide" not in given:
        config = getattr(model, "config", None)
        kind = getattr(config, "model_type", type(model).__name__)
        try:
            options["guide"] = Guide.open(f"paddle-{kind}", config=config)
        except Error as error:
            raise InvalidError(
                f"no built-in guide says how tensor-parallel ranks hold a {kind!r}; pass "
                'checkpointer={"guide": ...}'
            ) from error
    if (options | given).get("guide") is not None:
        options["coordinates"] = Coordinates(
            tp=(args.tensor_parallel_rank, max(args.tensor_parallel_degree, 1)),
            pp=(args.pipeline_parallel_rank, max(args.pipeline_parallel_degree, 1)),
        )
    return options | given


class _Generators(RNG):
    """Keeps the loaded generators, which `Run` restores only if the parallel degrees are the same.

    Under other degrees, other groups of ranks must draw equal numbers.
    """

    loaded: dict[str, Any] | None = None

    def _restore(self, state: dict[str, Any]) -> None:
        self.loaded = state

    def _derive(self, *_: Any, **__: Any) -> None:
        """Leaves the generators as the Trainer has seeded them."""


def _degrees_of(args: Any) -> list[int]:
    kinds = ("data", "sharding", "tensor", "pipeline", "sep", "context")
    return [max(getattr(args, f"{kind}_parallel_degree"), 1) for kind in kinds]


class Run:
    """Gives the session the Trainer's state, and gives the Trainer what the session restores."""

    def __init__(
        self,
        trainer: Any,
        session: TrainingSession,
        data: Batches[Any],
        steps_per_epoch: int,
        max_steps: int,
        epochs: int,
    ) -> None:
        self._trainer = trainer
        self._session = session
        self._data = data
        self._steps_per_epoch, self._max_steps, self._epochs = steps_per_epoch, max_steps, epochs
        self._deferred_step: int | None = None  # Its snapshot waits for the end of its epoch.
        self._metrics: dict[int, dict[str, float]] = {}  # Of the last evaluated step, by its step.

    def _state(self) -> dict[str, Any]:
        trainer = self._trainer
        state = {
            "model": trainer.model,
            "optimizer": trainer.optimizer,
            "scheduler": trainer.lr_scheduler,
            "data": self._data,
            "rng": _Generators(),
            "degrees": _degrees_of(trainer.args),
            "best_metric": trainer.state.best_metric,
        }
        return state | ({"scaler": trainer.scaler} if trainer.do_grad_scaling else {})

    def resume(self) -> None:
        state = self._state()
        if start := self._session.resume(state):
            with self._session.collectively("resume"):
                self._take(state, start)
        self._session.begin(self._trainer.state.global_step)

    def _take(self, state: dict[str, Any], start: Start) -> None:
        trainer, progress = self._trainer, self._trainer.state
        if start.is_loaded:
            progress.global_step, progress.best_metric = start.step or 0, state["best_metric"]
            if state["rng"].loaded is not None and state["degrees"] == _degrees_of(trainer.args):
                rng.restore(state["rng"].loaded)
        elif not trainer.args.ignore_load_lr_and_optim:  # The Trainer has loaded the tensors.
            own = json.loads((start.path / "trainer_state.json").read_text())
            progress.global_step, progress.best_metric = own["global_step"], own["best_metric"]
            trainer._load_rng_state(str(start.path))
            epoch, done = divmod(progress.global_step, self._steps_per_epoch)
            self._data._move_to(epoch, 0 if trainer.args.ignore_data_skip else done)

    def epochs_left(self) -> int:
        """How many epochs the Trainer's loop has to run, the current one included."""
        epoch, steps_done = self._data._position()
        steps_left = self._max_steps - self._trainer.state.global_step
        if steps_left <= 0:
            return 0
        left = max(self._epochs - epoch, 0)
        if self._trainer.args.max_steps > 0:  # Earlier epochs may have had another length.
            return max(left, math.ceil((steps_done + steps_left) / self._steps_per_epoch))
        return left

    def begin_pause(self) -> None:
        self._session.confirm_best()
        self._trainer.state.epoch = self._trainer.state.global_step / self._steps_per_epoch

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
            is_better = known is None or (score > known if best.mode == "max" else score < known)
            if is_better and math.isfinite(score):
                progress.best_metric = score
            undo_best = functools.partial(setattr, progress, "best_metric", known)
        self._session.save(progress.global_step, self._contents, undo_best=undo_best)

    def _contents(self) -> Contents:
        metrics = self._metrics.get(self._trainer.state.global_step)
        return Contents(self._state(), not self.epochs_left(), metrics)

"""Has PyTorch Lightning save and resume through a Checkpointer."""

from __future__ import annotations

import datetime
import functools
import math
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from shardkeep._api.retention import Best
from shardkeep._base.arguments import PathLike, path_of, refuse_url, whole_number
from shardkeep._base.errors import InvalidError
from shardkeep._trainers import training
from shardkeep._trainers.lightning import pl
from shardkeep._trainers.lightning.patches import Patches
from shardkeep._trainers.lightning.run import Run, load_for_evaluation

__all__ = ["ModelCheckpoint"]

_REFUSED = {
    "DeepSpeedStrategy": "; for sharding, use ModelParallelStrategy",
    "FSDPStrategy": "; for sharding, use ModelParallelStrategy",
    "XLAStrategy": "",
    "SingleDeviceXLAStrategy": "",
    "StochasticWeightAveraging": "; use WeightAveraging",
    "ModelPruning": "",
}


class ModelCheckpoint(pl.callbacks.ModelCheckpoint):  # type: ignore[misc]
    """Takes the place of Lightning's ModelCheckpoint. `fit` resumes from the run in `dirpath`.

    That is by default `<default_root_dir>/shardkeep`. The newest step always stays, whatever
    `save_last` says, and so do the best `save_top_k` by `monitor`; without one, the newest
    `save_top_k`. Every `snapshot_steps` steps it also saves to memory, and with 0 never.
    `checkpointer` has further options for the Checkpointer.
    """

    def __init__(
        self,
        dirpath: PathLike | None = None,
        *,
        monitor: str | None = None,
        mode: Literal["min", "max"] = "min",
        save_top_k: int = 1,
        save_last: bool | None = None,
        every_n_train_steps: int | None = None,
        every_n_epochs: int | None = None,
        train_time_interval: datetime.timedelta | None = None,
        snapshot_steps: int = 1,
        checkpointer: Mapping[str, Any] | None = None,
    ) -> None:
        if mode not in ("min", "max"):
            raise InvalidError(f'mode is "min" or "max", not {mode!r}')
        super().__init__()
        if every_n_epochs is None:
            every_n_epochs = int(every_n_train_steps is None and train_time_interval is None)
        self.dirpath = None if dirpath is None else os.fsdecode(path_of(dirpath, "dirpath"))
        self.monitor, self.mode = monitor, mode
        self._count = None if save_top_k == -1 else whole_number("save_top_k", save_top_k, 1)
        self._every_steps = whole_number("every_n_train_steps", every_n_train_steps or 0, 0)
        self._every_epochs = whole_number("every_n_epochs", every_n_epochs, 0)
        self._interval = train_time_interval
        self._snapshot_steps = whole_number("snapshot_steps", snapshot_steps, 0)
        self._options: dict[str, Any] = {"keep": self._count}
        if monitor is not None and self._count is not None:
            self._options = {"keep": 1, "keep_best": Best(monitor, self._count, mode)}
        self._options |= checkpointer or {}
        self.best_model_path = self.last_model_path = ""
        self.best_model_score: float | None = None
        self._scores: dict[int, float] = {}  # Of the best steps, the best first.
        self._scores_before: dict[int, float] | None = None  # If the last save is among the best.
        self._patches = Patches()
        self._run: Run | None = None
        self._named: Path | None = None  # By `ckpt_path`.
        self._is_ours = self._has_diverted = self._is_ready = False
        self._ended: tuple[int, Path] | None = None  # Where the last `fit` has ended cleanly.
        self._origin: str | None = None
        self._seen: Any = None  # The monitored tensor at the last pause.
        self._has_validated = False
        self._step, self._time = 0, 0.0  # Of the last pause, and the last save to storage.

    @property
    def state_key(self) -> str:
        return "shardkeep.ModelCheckpoint"

    def state_dict(self) -> dict[str, Any]:
        return {"rule": (self.monitor, self.mode), "scores": self._scores}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict.get("rule") == (self.monitor, self.mode) and self._run is not None:
            self._scores = dict(state_dict["scores"])

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        for kind in (k for x in (trainer.strategy, *trainer.callbacks) for k in type(x).__mro__):
            if (hint := _REFUSED.get(kind.__name__)) is not None and stage == "fit":
                raise InvalidError(
                    f"{kind.__name__} is not supported with Shardkeep's callback{hint}"
                )
        if sum(isinstance(each, ModelCheckpoint) for each in trainer.callbacks) > 1:
            raise InvalidError("give the Trainer only one of Shardkeep's ModelCheckpoint")
        self.dirpath = trainer.strategy.broadcast(str(self._folder_for(trainer)))
        self._named, self._is_ready = None, stage != "fit"
        self._has_diverted = False
        connector = trainer._checkpoint_connector
        self._patches.around(connector, "resume_start", functools.partial(self._divert, trainer))
        self._patches.after(connector, "restore_training_state", lambda: self._restore(trainer))
        if stage == "fit" and not trainer.fast_dev_run:
            self._run = Run(
                trainer,
                self._patches,
                self._folder,
                self._options,
                lambda e: self._pause(trainer, e),
            )

    def _folder_for(self, trainer: Any) -> Path:
        folder = self.dirpath or training.folder_in(trainer.default_root_dir)
        return Path(folder).expanduser().resolve()

    def _find_last_checkpoints(self, trainer: Any) -> set[str]:
        """For ckpt_path="last"."""
        folder = self._folder_for(trainer)
        # A new machine's own folder is empty, and the ranks cannot yet ask each other.
        is_there = self._options.get("node_local") or training.is_native(folder)
        return {str(folder)} if is_there else set()

    @property
    def _folder(self) -> Path:
        return Path(self.dirpath or "")

    def _path_of(self, step: int) -> Path:
        return training.folder_of_step(self._folder, step)

    def _divert(
        self, trainer: Any, method: Callable[..., None], path: Any = None, *rest: Any, **how: Any
    ) -> None:
        """Lightning loads its own checkpoints, and none that a Checkpointer has saved."""
        refuse_url("ckpt_path", path)
        given = Path(path).resolve() if path else None
        is_ours = given is not None and (given == self._folder or training.is_native(given))
        if given is not None and self._options.get("node_local"):
            is_ours = trainer.strategy.reduce_boolean_decision(is_ours, all=False)
        if not self._has_diverted:  # Later calls are a finder's, which puts its own copy back.
            self._named, self._is_ours, self._has_diverted = given, is_ours, True
        method(None if is_ours else path, *rest, **how)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._is_ready = True  # The finders have had their turn.

    def _restore(self, trainer: Any) -> None:
        run, named = self._run, self._named
        if not self._is_ready:
            return
        if run is None:
            if named is not None and self._is_ours:
                load_for_evaluation(trainer, named, self._options)
            return
        if named is None and self._ended == (trainer.global_step, self._folder):
            # The same Trainer goes on with the model that it has in memory, and new optimizers.
            run.open(self._origin, fresh=True)
        else:
            self._scores = {}
            run.resume(named, is_loaded=not self._is_ours)
        scores = self._scores
        if named not in (None, self._folder):  # They may be another run's, or have been deleted.
            scores = {step: x for step, x in scores.items() if self._path_of(step).exists()}
        self._rank(scores)
        self._scores_before = None
        self._step, self._time, self._ended = trainer.global_step, time.monotonic(), None

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        if self._run is not None and (weight := self._run.weight()) != 1:
            loss.register_hook(lambda gradient: gradient * weight)

    def on_train_batch_end(self, *_: Any) -> None:
        """Lightning's own callback saves here, and at an epoch's end."""

    def on_train_epoch_end(self, *_: Any) -> None:
        """This one saves later, in `_pause`."""

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._has_validated |= self._run is not None and not trainer.sanity_checking

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        if self._seen is None and self.monitor is not None:  # A restored one is not new.
            self._seen = trainer.callback_metrics.get(self.monitor, False)

    def _is_due(self, trainer: Any, ends_epoch: bool, has_validated: bool) -> bool:
        epochs = trainer.current_epoch + (not ends_epoch)
        if self._every_epochs and (ends_epoch or has_validated) and not epochs % self._every_epochs:
            return True
        if self._has_passed(self._every_steps, trainer.global_step):
            return True
        return self._interval is not None and bool(
            trainer.strategy.broadcast(
                time.monotonic() - self._time >= self._interval.total_seconds()
            )
        )

    def _has_passed(self, every: int, step: int) -> bool:
        """With several optimizers, the step rises by more than 1."""
        return bool(every) and step // every > self._step // every

    def _pause(self, trainer: Any, ends_epoch: bool) -> None:
        run, step = self._run, trainer.global_step
        assert run is not None
        if step == self._step and not ends_epoch:
            return
        self._confirm_best(run)
        has_validated, self._has_validated = self._has_validated, False
        persist = self._is_due(trainer, ends_epoch, has_validated) or run.is_stopping()
        value = trainer.callback_metrics.get(self.monitor)
        is_new, self._seen = value is not self._seen, value
        metrics, problem = {}, None
        # Validations need not fall on the steps that are due.
        is_candidate = persist or (has_validated and not self._every_epochs)
        if is_candidate and self.monitor is not None:
            is_owed = has_validated or (ends_epoch and not trainer.enable_validation)
            score, problem = trainer.strategy.broadcast(self._score(trainer, is_new, is_owed))
            persist |= problem is not None
            if self._enters(step, score):
                metrics[self.monitor], persist = score, True
        if persist or self._has_passed(self._snapshot_steps, step):
            run.save(within=not ends_epoch, persist=persist, metrics=metrics)
        self._step = step
        if persist:
            self._time = time.monotonic()
        if problem is not None:
            raise InvalidError(f"step {step} is saved, but {problem}")

    def _score(self, trainer: Any, is_new: bool, is_owed: bool) -> tuple[float, str | None]:
        """It is NaN if none is new. Beside it is why the best steps cannot be told, if so."""
        value = trainer.callback_metrics.get(self.monitor)
        if value is None and is_owed:
            return math.nan, (
                f"has no metric {self.monitor!r} to monitor, only "
                f"{sorted(trainer.callback_metrics)}. Log it, as NaN while it has no value, or set "
                "monitor=None"
            )
        try:
            return float(value) if is_new and value is not None else math.nan, None
        except (TypeError, ValueError, RuntimeError):
            return math.nan, f"its metric {self.monitor!r} is not one number"

    def _enters(self, step: int, score: float) -> bool:
        """Only such a step is given its metric, so that retention agrees with this on ties."""
        if not math.isfinite(score):
            return False
        full = len(self._scores) == self._count and step not in self._scores
        if full and self._badness(score) >= max(map(self._badness, self._scores.values())):
            return False
        self._scores_before = self._scores
        self._rank(self._scores | {step: score})
        return True

    def _confirm_best(self, run: Run) -> None:
        """A step whose weights are not finite is not among the best, whatever its metric says."""
        before, self._scores_before = self._scores_before, None
        if before is not None and run.checkpointer and run.checkpointer._has_turned_non_finite():
            self.best_model_path, self.best_model_score = "", None
            self._rank(before)

    def _badness(self, score: float) -> float:
        return score if self.mode == "min" else -score

    def _rank(self, scores: dict[int, float]) -> None:
        order = sorted(scores, key=lambda step: (self._badness(scores[step]), -step))
        self._scores = {step: scores[step] for step in order[: self._count]}
        if order:
            self.best_model_path = str(self._path_of(order[0]))
            self.best_model_score = scores[order[0]]

    def _close(self, error: BaseException | None = None) -> None:
        run, self._run = self._run, None
        if run is None or run.checkpointer is None:
            return
        if error is None:
            self._confirm_best(run)
        run.checkpointer.__exit__(None if error is None else type(error), error, None)
        if error is None and self._path_of(run.saved[0]).exists():
            self._ended, self._origin = (run.saved[0], self._folder), run.intent.origin
            self.last_model_path = str(self._path_of(run.saved[0]))
            if self.monitor is None:
                self.best_model_path = self.last_model_path

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._close()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._patches.undo()
        self._close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._patches.undo()
        self._close(exception)

"""A callback with which PyTorch Lightning saves and resumes through a Checkpointer."""

import datetime
import functools
import math
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from shardkeep import Best, InvalidError
from shardkeep._base.arguments import PathLike, path_of, refuse_url, whole_number
from shardkeep._trainers import folders
from shardkeep._trainers.lightning.packages import CheckpointBase, require_release
from shardkeep._trainers.lightning.run import Run, load_for_evaluation
from shardkeep._trainers.lightning.support import check_supported
from shardkeep._trainers.patches import Patches
from shardkeep._trainers.resume_policy import ResumeRequest
from shardkeep._trainers.session import TrainingSession, checked_interval

__all__ = ["ModelCheckpoint"]


class ModelCheckpoint(CheckpointBase):  # type: ignore[misc]
    """Takes the place of Lightning's `ModelCheckpoint`, and makes `fit` resume by itself.

    It serves a Trainer of `lightning` and one of `pytorch_lightning` alike.

    Args:
        dirpath: The run's folder. By default it is `<default_root_dir>/shardkeep`.
        monitor: The logged metric that tells the best steps.
        mode: Whether the lowest or the highest value of `monitor` is the best.
        save_top_k: How many of the best steps stay, or without `monitor` how many of the newest.
            With -1, all stay.
        save_last: Has no effect, since the newest step always stays.
        every_n_train_steps: Saves to storage every so many steps.
        every_n_epochs: Saves to storage every so many epochs, and after the validations in those
            epochs. The default is 1 if neither of the other two intervals is given.
        train_time_interval: Saves to storage whenever so much time has passed.
        snapshot_steps: Saves to memory every so many steps; 0 for never. By default it does so as
            often as saves take no more than 1% of the time.
        checkpointer: Options for the `Checkpointer`. They override those that follow from the
            arguments above.

    Attributes:
        best_model_path: The folder of the best step, or without `monitor` of the last one.
        best_model_score: The best step's value of `monitor`.
        last_model_path: The folder of the last step, once `fit` has ended.

    Examples:
        >>> import lightning
        >>> from shardkeep.lightning import ModelCheckpoint
        >>> callback = ModelCheckpoint("runs/gpt2", monitor="val_loss", save_top_k=2)
        >>> trainer = lightning.Trainer(callbacks=[callback], max_epochs=3, logger=False)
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
        snapshot_steps: int | None = None,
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
        self._snapshot_steps = checked_interval(snapshot_steps)
        self._options: dict[str, Any] = {"keep": self._count}
        if monitor is not None and self._count is not None:
            self._options = {"keep": 1, "keep_best": Best(monitor, self._count, mode)}
        self._options |= checkpointer or {}
        self.best_model_path = self.last_model_path = ""
        self.best_model_score: float | None = None
        self._scores: dict[int, float] = {}  # Of the best steps, the best first.
        self._patches = Patches()
        self._run: Run | None = None
        self._ckpt_path: Path | None = None
        self._is_native = False  # Whether `_ckpt_path` is Shardkeep's, and not Lightning's file.
        self._load_own: Callable[[], None] | None = None  # Lightning's load, if it is put off.
        self._may_restore = False
        self._ended: tuple[int, Path] | None = None  # Where the last `fit` has ended cleanly.
        self._origin: str | None = None  # The checkpoint that the run of that `fit` began with.
        self._seen: Any = None  # The monitored tensor at the last pause.
        self._has_validated = False
        self._persist_time = 0.0  # Of the last save to storage.

    @property
    def state_key(self) -> str:
        return "shardkeep.ModelCheckpoint"

    def state_dict(self) -> dict[str, Any]:
        return {"rule": (self.monitor, self.mode), "scores": self._scores}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict.get("rule") == (self.monitor, self.mode) and self._run is not None:
            self._scores = dict(state_dict["scores"])

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        require_release(trainer)
        if stage == "fit":
            check_supported(trainer)
        if sum(isinstance(each, ModelCheckpoint) for each in trainer.callbacks) > 1:
            raise InvalidError("give the Trainer only one of Shardkeep's ModelCheckpoint")
        self.dirpath = trainer.strategy.broadcast(str(self._folder_for(trainer)))
        self._ckpt_path, self._load_own, self._may_restore = None, None, stage != "fit"
        for name, wrapper in (
            ("_restore_modules_and_callbacks", self._restore_modules),
            ("restore_training_state", self._restore),
        ):
            connector = trainer._checkpoint_connector
            self._patches.around(connector, name, functools.partial(wrapper, trainer))
        if stage == "fit" and not trainer.fast_dev_run:
            self._run = Run(trainer, self._patches, functools.partial(self._pause, trainer))

    def _folder_for(self, trainer: Any) -> Path:
        folder = self.dirpath or folders.run_folder(trainer.default_root_dir)
        return Path(folder).expanduser().resolve()

    def _find_last_checkpoints(self, trainer: Any) -> set[str]:
        """Lightning calls this to resolve ckpt_path="last"."""
        folder = self._folder_for(trainer)
        # A new machine's own folder is empty, and the ranks cannot yet ask each other.
        is_there = self._options.get("node_local") or folders.is_native(folder)
        return {str(folder)} if is_there else set()

    @property
    def _folder(self) -> Path:
        return Path(self.dirpath or "")

    def _path_of(self, step: int) -> Path:
        return folders.step_folder(self._folder, step)

    def _restore_modules(
        self, trainer: Any, method: Callable[..., None], path: Any = None, *rest: Any, **how: Any
    ) -> None:
        """Notes `ckpt_path`, and lets Lightning load it only if it is Lightning's own file."""
        refuse_url("ckpt_path", path)
        given = Path(path).resolve() if path else None
        is_native = given is not None and (given == self._folder or folders.is_native(given))
        if given is not None and self._options.get("node_local"):
            is_native = trainer.strategy.reduce_boolean_decision(is_native, all=False)
        self._ckpt_path, self._is_native = given, is_native
        load = functools.partial(method, None if is_native else path, *rest, **how)
        # A run that began with that checkpoint may have moved to ranks on which it does not load.
        if self._run is not None and trainer.strategy.restore_checkpoint_after_setup:
            self._load_own = load
        else:
            load()

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._may_restore = True  # Lightning's finders have run by now.

    def _restore(self, trainer: Any, restore_own: Callable[[], None]) -> None:
        """`restore_own` gives the loops and optimizers what Lightning itself has read, if any."""
        restore_own()
        run, named = self._run, self._ckpt_path
        if not self._may_restore:
            return
        if run is None:
            if named is not None and self._is_native:
                load_for_evaluation(trainer, named, self._options)
            return
        request = ResumeRequest()
        if named is not None:
            request = ResumeRequest.for_path(named, self._folder, trainer_loads=not self._is_native)
        # A Trainer's second `fit` goes on with the model in memory, and with new optimizers.
        goes_on = named is None and self._ended == (trainer.global_step, self._folder)
        options = self._options | ({"fresh": True} if goes_on else {})
        session = run.open(self._folder, request, options, self._snapshot_steps)
        if goes_on:
            session.guard.origin = self._origin
        else:
            self._scores = {}
            if not run.resume(session) and self._load_own is not None:
                self._load_own()
                restore_own()
        session.begin(trainer.global_step)
        scores = self._scores
        if named not in (None, self._folder):  # They may be another run's, or have been deleted.
            scores = {step: x for step, x in scores.items() if self._path_of(step).exists()}
        self._rank(scores)
        self._persist_time, self._ended = time.monotonic(), None

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        if self._run is not None and (weight := self._run.data.weight()) != 1:
            loss.register_hook(lambda gradient: gradient * weight)

    def on_train_batch_end(self, *_: Any) -> None:
        """Does nothing. The base class saves here, before the step is complete."""

    def on_train_epoch_end(self, *_: Any) -> None:
        """Does nothing. The base class saves here, before the epoch is complete."""

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._has_validated |= self._run is not None and not trainer.sanity_checking

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        if self._seen is None and self.monitor is not None:  # A restored value is no new score.
            self._seen = trainer.callback_metrics.get(self.monitor, False)

    def _is_due(
        self, trainer: Any, session: TrainingSession, ends_epoch: bool, has_validated: bool
    ) -> bool:
        """Whether one of the three intervals says that this step goes to storage."""
        epochs = trainer.current_epoch + (not ends_epoch)
        if self._every_epochs and (ends_epoch or has_validated) and not epochs % self._every_epochs:
            return True
        if session.has_passed(self._every_steps, trainer.global_step):
            return True
        if self._interval is None:
            return False
        is_late = time.monotonic() - self._persist_time >= self._interval.total_seconds()
        return bool(trainer.strategy.broadcast(is_late))

    def _pause(self, trainer: Any, ends_epoch: bool) -> None:
        run, step = self._run, trainer.global_step
        assert run is not None and run.session is not None
        session = run.session
        if step == session.step and not ends_epoch:
            return
        session.confirm_best()
        has_validated, self._has_validated = self._has_validated, False
        persist = self._is_due(trainer, session, ends_epoch, has_validated) or run.is_stopping()
        value = trainer.callback_metrics.get(self.monitor)
        is_new, self._seen = value is not self._seen, value
        undo_best, problem = None, None
        # Validations need not fall on the steps that are due.
        is_candidate = persist or (has_validated and not self._every_epochs)
        if is_candidate and self.monitor is not None:
            is_needed = has_validated or (ends_epoch and not trainer.enable_validation)
            score, problem = trainer.strategy.broadcast(self._score(trainer, is_new, is_needed))
            if self._is_among_best(step, score):
                undo_best = functools.partial(self._undo_best, self._scores)
                self._rank(self._scores | {step: score})
        # Only the best steps get their metric, so retention agrees with `_scores` on ties.
        metrics = (
            {self.monitor: self._scores[step]} if self.monitor and step in self._scores else {}
        )
        contents = functools.partial(run.contents, metrics, within=not ends_epoch)
        if persist or undo_best or problem:
            session.save(step, contents, undo_best=undo_best)
            self._persist_time = time.monotonic()
        session.pause(step, contents)
        if problem is not None:
            raise InvalidError(f"step {step} is saved, but {problem}")

    def _score(self, trainer: Any, is_new: bool, is_needed: bool) -> tuple[float, str | None]:
        """The new value of `monitor`, or NaN, and what is wrong with the metric, if anything."""
        value = trainer.callback_metrics.get(self.monitor)
        if value is None and is_needed:
            return math.nan, (
                f"has no metric {self.monitor!r} to monitor, only "
                f"{sorted(trainer.callback_metrics)}. Log it, as NaN while it has no value, or set "
                "monitor=None"
            )
        try:
            return float(value) if is_new and value is not None else math.nan, None
        except (TypeError, ValueError, RuntimeError):
            return math.nan, f"its metric {self.monitor!r} is not one number"

    def _is_among_best(self, step: int, score: float) -> bool:
        if not math.isfinite(score):
            return False
        has_room = len(self._scores) != self._count or step in self._scores
        return has_room or self._badness(score) < max(map(self._badness, self._scores.values()))

    def _undo_best(self, scores: dict[int, float]) -> None:
        self.best_model_path, self.best_model_score = "", None
        self._rank(scores)

    def _badness(self, score: float) -> float:
        return score if self.mode == "min" else -score

    def _rank(self, scores: dict[int, float]) -> None:
        order = sorted(scores, key=lambda step: (self._badness(scores[step]), -step))
        self._scores = {step: scores[step] for step in order[: self._count]}
        if order:
            self.best_model_path = str(self._path_of(order[0]))
            self.best_model_score = scores[order[0]]

    def _close(self, trainer: Any) -> None:
        if self._run is None or (session := self._run.session) is None:
            self._run = None
            return
        has_diverged = session.has_diverged()
        session.close()
        strategy, self._run = self._run.strategy, None
        if (last := self._path_of(session.saved_step)).exists():
            self._ended, self._origin = (session.saved_step, self._folder), session.guard.origin
            self.last_model_path = str(last)
        if not (has_diverged and self._scores):  # Otherwise the script gets a finite best step.
            session.check_weights(strategy)
        if self.monitor is None:
            self.best_model_path = self.last_model_path

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._close(trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._patches.undo()
        self._close(trainer)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._patches.undo()
        run, self._run = self._run, None
        if run is not None and run.session is not None:
            run.session.__exit__(type(exception), exception, None)

"""Connects one call of Lightning's `fit` to a TrainingSession."""

import signal
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from shardkeep import RNG
from shardkeep._data.epochs import has_workers, start_workers
from shardkeep._distributed.ranks import collectively_by
from shardkeep._state import rng
from shardkeep._state.classes import refuse_unbuildable
from shardkeep._trainers.patches import Patches
from shardkeep._trainers.rank_local import RankLocal
from shardkeep._trainers.resume_policy import ResumeGuard, ResumeRequest
from shardkeep._trainers.session import Contents, TrainingSession, load_checkpoint

from . import record
from .data import Data
from .packages import package_of
from .strategies import numbered, strategy_of
from .sums import Sums


def load_for_evaluation(trainer: Any, source: Path, options: Mapping[str, Any]) -> None:
    state: dict[str, Any] = {**strategy_of(trainer).model(), "lightning": None}
    load_checkpoint(source, state, options)
    with collectively_by(options, "Lightning's load"):
        record.take(trainer, state["lightning"])


class Run:
    """Gives the session Lightning's state, and gives Lightning what the session restores.

    It calls `pause` after each step, once Lightning has done all that belongs to the step, and says
    whether the step ends an epoch. Nothing is pending at such a pause, so a resumed run needs none
    of Lightning's guesses at what was left to do.
    """

    def __init__(self, trainer: Any, patches: Patches, pause: Callable[[bool], None]) -> None:
        self.session: TrainingSession | None = None
        self._trainer = trainer
        self._pause = pause
        self.data = Data(trainer)
        self.strategy = strategy_of(trainer)
        self._resumed: dict[str, Any] | None = None
        self._keeps_counts = False
        self._is_cut_short = False
        self._patches = patches
        self._sums = Sums(trainer)
        patches.around(trainer.fit_loop._data_source, "dataloader", self.data.request)

    def _take_over_loops(self) -> None:
        """Call it only after Lightning's finders, which run the loops for their trials."""
        loop, patches = self._trainer.fit_loop, self._patches
        self.strategy.take_over_steps(patches)
        patches.around(loop, "reset", self._reset_fit)
        patches.after(loop, "on_run_start", self._begin)
        patches.after(loop, "on_advance_end", self._after_epoch)
        patches.around(loop.epoch_loop, "reset", self._reset_epoch)
        patches.around(loop.epoch_loop, "on_run_start", self.data.begin_epoch)
        patches.after(loop.epoch_loop, "on_advance_end", self._after_batch)

    def _objects(self) -> dict[str, Any]:
        schedulers = [config.scheduler for config in self._trainer.lr_scheduler_configs]
        objects = self.strategy.model() | {"rng": RNG()} | self.strategy.optimizers()
        return objects | numbered("scheduler", schedulers)

    def open(
        self,
        folder: Path,
        request: ResumeRequest,
        options: dict[str, Any],
        snapshot_steps: int | None,
    ) -> TrainingSession:
        trainer = self._trainer
        with collectively_by(options, "the start of fit"):
            settings, limits = record.settings_of(trainer), (trainer.max_steps, trainer.max_epochs)
        guard = ResumeGuard(folder, request, 'ckpt_path="last"', settings, limits)
        guard.rebuild = lambda structure: record.rebuild(trainer, structure)
        previous = signal.getsignal(signal.SIGTERM)
        self.session = TrainingSession(
            guard,
            options,
            trainer_name="Lightning",
            snapshot_steps=snapshot_steps,
            is_main_rank=trainer.is_global_zero,
        )
        if (handler := signal.getsignal(signal.SIGTERM)) is not previous:
            # `preempt` has taken SIGTERM. Lightning's own handler would stop `fit` before a save.
            self._patches.after(
                trainer._signal_connector,
                "register_signal_handlers",
                lambda: signal.signal(signal.SIGTERM, handler),
            )
        self._take_over_loops()
        return self.session

    def resume(self, session: TrainingSession) -> bool:
        """Returns whether it has loaded a checkpoint, which Lightning's own is not."""
        trainer = self._trainer
        state = self._objects()
        state.update(lightning=None, own=RankLocal(distributed="sums"))
        start = session.resume(state)
        if start is None or not start.is_loaded:
            return False
        generators = rng.capture(trainer.global_rank)
        with session.collectively("resume"):
            record.take(trainer, state["lightning"])
        self._resumed = state["own"].value | {
            "rng": generators,
            "loaders_of_epoch": state["lightning"]["loaders_of_epoch"],
            "shares": state["own"].shares,
        }
        trainer.fit_loop.epoch_loop.val_loop._restarting = True  # So no sanity check is run.
        if self.is_stopping():
            record.end_averaging(trainer)
        return True

    def _reset_fit(self, method: Callable[[], None]) -> None:
        loop = self._trainer.fit_loop
        if self._resumed is None:
            method()
            return
        inner = loop.epoch_loop
        for each in (loop, inner, inner.val_loop, inner.automatic_optimization):
            each.on_iteration_done()
        inner.manual_optimization.on_iteration_done()
        method()
        if self._resumed["within"]:  # The hooks of the epoch's start have run before the save.
            stages = package_of(self._trainer).loops.fit_loop.RestartStage
            loop._restart_stage = stages.RESTARTED_MID_EPOCH
            self._keeps_counts = True

    def _begin(self) -> None:
        resumed, self._resumed = self._resumed, None
        if resumed is not None and self.session is not None:
            with self.session.collectively("resume of its data"):
                self.data.resume(resumed["data"], within=resumed["within"])
                self._sums.resume(resumed["sums"], resumed["shares"])
            self._trainer.fit_loop._last_train_dl_reload_epoch = resumed["loaders_of_epoch"]
            results = self._trainer.fit_loop.epoch_loop._results
            self._patches.around(results, "update_metrics", self._sums.update)
            if resumed["has_workers"]:
                self._trainer.validating = True
                self._trainer.fit_loop.epoch_loop.val_loop.setup_data()
                self._trainer.training = True
                for loader in self._validation_loaders():
                    start_workers(loader)
            rng.restore(resumed["rng"])

    def _validation_loaders(self) -> list[Any]:
        combined = self._trainer.fit_loop.epoch_loop.val_loop._combined_loader
        return [] if combined is None else list(combined.flattened)

    def _reset_epoch(self, method: Callable[[], None]) -> None:
        if not self._keeps_counts:
            method()
        self._keeps_counts = self._is_cut_short = False

    def is_stopping(self) -> bool:
        trainer = self._trainer
        asked = trainer.should_stop and trainer.fit_loop._can_stop_early
        out_of_epochs = 0 <= trainer.max_epochs <= trainer.current_epoch
        return bool(asked or out_of_epochs or 0 <= trainer.max_steps <= trainer.global_step)

    def _after_batch(self) -> None:
        loop = self._trainer.fit_loop.epoch_loop
        if loop._num_ready_batches_reached():
            return
        # Lightning counts an epoch that is cut short as done; a longer run should finish it.
        self._is_cut_short = self.is_stopping()
        if not loop._should_accumulate():
            self._pause(False)

    def _after_epoch(self) -> None:
        if not self._is_cut_short:
            self._pause(True)

    def contents(self, metrics: Mapping[str, float], *, within: bool) -> Contents:
        """What to save, `within` an epoch or at its end."""
        trainer = self._trainer
        own: dict[str, Any] = {"within": within, "sums": self._sums.record(within=within)}
        own["has_workers"] = any(map(has_workers, self._validation_loaders()))
        state = self._objects() | {
            "own": RankLocal(own | {"data": self.data.record(within=within)})
        }
        dumped = record.dump(trainer)
        if trainer.is_global_zero:
            refuse_unbuildable("lightning", dumped)
            state["lightning"] = dumped
        is_finished = dumped["stopped_early"] or (self.is_stopping() and not trainer.should_stop)
        return Contents(state, is_finished, metrics, record.structure_of(trainer))

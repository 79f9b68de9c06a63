"""One call of `fit`: what it resumes from, and the points at which it can save."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from shardkeep._api.checkpointer import Checkpointer
from shardkeep._base.errors import logger
from shardkeep._data.epochs import has_workers, start_workers
from shardkeep._distributed.ranks import together_by
from shardkeep._state import rng as _rng
from shardkeep._state.classes import refuse_unbuildable
from shardkeep._trainers import training
from shardkeep._trainers.rank_local import Local
from shardkeep._trainers.resume_policy import Intent

from . import pl, record
from .data import Data
from .patches import Patches
from .sums import Sums


def load_for_evaluation(trainer: Any, source: Path, options: Mapping[str, Any]) -> None:
    state: dict[str, Any] = {"model": trainer.lightning_module, "lightning": None}
    training.load_with(options, source, state)
    with together_by(options, "Lightning's load"):
        record.take(trainer, state["lightning"])


class Run:
    """`pause` is called after each step, once all that Lightning does for it is done.

    Its argument says whether an epoch has ended with it. So nothing is pending at a save, and a
    resumed run needs none of Lightning's guesses at what was.
    """

    def __init__(
        self,
        trainer: Any,
        patches: Patches,
        folder: Path,
        options: dict[str, Any],
        pause: Callable[[bool], None],
    ) -> None:
        self.checkpointer: Checkpointer | None = None
        self.saved = (0, True)  # The step that was last saved, and whether to storage.
        self._trainer, self._folder, self._options, self._pause = trainer, folder, options, pause
        self._data = Data(trainer)
        self._resumed: dict[str, Any] | None = None
        self._keeps_counts = False
        self._is_cut_short = False
        self._patches = patches
        self._sums = Sums(trainer)
        self.intent: Intent
        patches.around(trainer.fit_loop._data_source, "dataloader", self._data.request)

    def _take_over_loops(self) -> None:
        """Not earlier, since Lightning's finders run the loops for their trials."""
        loop, patches = self._trainer.fit_loop, self._patches
        patches.around(loop, "reset", self._reset_fit)
        patches.after(loop, "on_run_start", self._begin)
        patches.after(loop, "on_advance_end", self._after_epoch)
        patches.around(loop.epoch_loop, "reset", self._reset_epoch)
        patches.around(loop.epoch_loop, "on_run_start", self._data.begin_epoch)
        patches.after(loop.epoch_loop, "on_advance_end", self._after_batch)

    def weight(self) -> float:
        """The factor on this batch's loss."""
        return self._data.weight()

    def _objects(self) -> dict[str, Any]:
        trainer = self._trainer
        objects = {"model": trainer.lightning_module, "rng": _rng.RNG()}
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        for key, found in (("optimizer", trainer.optimizers), ("scheduler", schedulers)):
            objects |= {f"{key}{n or ''}": each for n, each in enumerate(found)}
        return objects

    def open(self, origin: str | None, resume: bool | None = None, **more: Any) -> Checkpointer:
        trainer = self._trainer
        with together_by(self._options, "the start of fit"):
            training.check_run(self._folder, self._options)
            settings, limits = record.settings_of(trainer), (trainer.max_steps, trainer.max_epochs)
        self.intent = Intent(self._folder, 'ckpt_path="last"', resume, origin, settings, limits)
        self.intent.prepare = lambda structure: record.rebuild(trainer, structure)
        self.saved = (trainer.global_step, True)
        self.checkpointer = Checkpointer(self._folder, **self._options | more)
        self._take_over_loops()
        return self.checkpointer

    def resume(self, named: Path | None, *, is_loaded: bool) -> None:
        """`named` is this run, a step of it to roll back to, or what a new run begins with.

        If it `is_loaded`, it is a file of Lightning's own.
        """
        trainer, step = self._trainer, training.step_in(self._folder, named) if named else None
        is_own = named == self._folder or step is not None
        checkpointer = self.open(None if is_own or not named else str(named), bool(named) or None)
        state: dict[str, Any] = {"intent": self.intent, **self._objects()}
        state |= {"lightning": None, "own": Local(distributed="sums")}
        if checkpointer.restore(state, step=step) is not None:
            where = f"{self._folder}, from {checkpointer.restored_from}"
        elif named and not is_own and not is_loaded:
            self.intent.origin = None
            training.load_with(self._options, named, state)
            where = self.intent.origin = str(named)
        else:
            return
        rng = _rng.capture(trainer.global_rank)
        with together_by(self._options, "Lightning's resume"):
            record.take(trainer, state["lightning"])
        reloaded = state["lightning"]["loaders_of_epoch"]
        self._resumed = state["own"].value | {"rng": rng, "loaders_of_epoch": reloaded}
        self._resumed["shares"] = state["own"].shares
        self.saved = (trainer.global_step, checkpointer.restored_from is not None)
        trainer.fit_loop.epoch_loop.val_loop._restarting = True  # So no sanity check is run.
        if self.is_stopping():
            record.end_averaging(trainer)
        if trainer.is_global_zero:
            logger.warning("Lightning resumes after step %d of %s", trainer.global_step, where)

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
        if self._resumed["within"]:  # The hooks of the epoch's start have had their turn.
            loop._restart_stage = pl.loops.fit_loop.RestartStage.RESTARTED_MID_EPOCH
            self._keeps_counts = True

    def _begin(self) -> None:
        resumed, self._resumed = self._resumed, None
        if resumed is not None:
            with together_by(self._options, "Lightning's resume of its data"):
                self._data.resume(resumed["data"], within=resumed["within"])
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
            _rng.restore(resumed["rng"])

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

    def save(self, *, within: bool, persist: bool, metrics: Mapping[str, float]) -> None:
        assert self.checkpointer is not None
        step = self._trainer.global_step
        state = training.state_from(lambda: self._state_at(step, within))
        again = self.saved == (step, True)
        self.checkpointer.save(step, state, persist or again, overwrite=again, metrics=metrics)
        self.saved = (step, persist or again)

    def _state_at(self, step: int, within: bool) -> dict[str, Any]:
        trainer = self._trainer
        own: dict[str, Any] = {"within": within, "sums": self._sums.record(within=within)}
        own["has_workers"] = any(map(has_workers, self._validation_loaders()))
        state = self._objects() | {"own": Local(own | {"data": self._data.record(within=within)})}
        dumped = record.dump(trainer)
        if trainer.is_global_zero:
            refuse_unbuildable("lightning", dumped)
            state["lightning"] = dumped
            is_over = dumped["stopped_early"] or (self.is_stopping() and not trainer.should_stop)
            structure = record.structure_of(trainer)
            state["intent"] = self.intent.record(step, is_over=is_over, own=structure)
        return state

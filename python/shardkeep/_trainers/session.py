"""The resume-and-save policy that all trainers share. It names no trainer."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import math
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from shardkeep import Checkpointer, InvalidError, NotFoundError, load
from shardkeep._base.arguments import whole_number
from shardkeep._base.errors import logger
from shardkeep._distributed.ranks import Phase, collectively_by
from shardkeep.adapters import Handler, SaveContext, Scope, register_handler

from .fingerprint import fingerprint_of
from .rank_local import RankLocal
from .resume_policy import ResumeGuard, ResumeRequest

_GUARD_KEY = "intent"
_MAX_OVERHEAD = 0.01
# From the sentence that advises strict=False to the end of its line.
_STRICT_ADVICE = re.compile(r"(?<=[.?]) [^.?\n]*strict=False.*")


class Contents(NamedTuple):
    """What a trainer gives for a save."""

    state: dict[str, Any]
    is_finished: bool  # Whether the training has nothing left to do after this step.
    metrics: Mapping[str, float] | None = None  # What retention chooses the best steps by.
    structure: Any = None  # For the guard's `rebuild`.


class Start(NamedTuple):
    """Where a job that does not begin from scratch gets its state."""

    path: Path
    step: int | None = None
    is_loaded: bool = True  # False for a checkpoint in the trainer's own format.


@dataclasses.dataclass
class _Failure:
    """Stands in for a state that one rank could not build. It fails the save on all ranks."""

    error: Exception


class _FailureHandler(Handler):
    def save(self, context: SaveContext, name: str, node: _Failure, scope: Scope) -> None:
        raise node.error


register_handler(_Failure, _FailureHandler())


@contextlib.contextmanager
def _advice_for_trainers() -> Iterator[None]:
    """Replaces the advice to pass strict=False, which no trainer takes."""
    try:
        yield
    except InvalidError as error:
        problem, count = _STRICT_ADVICE.subn("", str(error))
        if not count:
            raise
        raise InvalidError(
            f"{problem} Use the model and the optimizer that saved it. To begin a new run from its "
            "weights, load them with sk.load before the training, and use another folder"
        ) from error.__cause__


def checked_interval(snapshot_steps: int | None) -> int | None:
    return None if snapshot_steps is None else whole_number("snapshot_steps", snapshot_steps, 0)


def load_checkpoint(path: Path, state: dict[str, Any], options: Mapping[str, Any]) -> int | None:
    """Loads `path` with those of a Checkpointer's `options` that apply, and returns its step."""
    accepted = inspect.signature(load).parameters
    with _advice_for_trainers():
        return load(path, state, **{k: v for k, v in options.items() if k in accepted}).step


def _own_part(weight: Any) -> Any:
    """What this rank has of a weight, or None."""
    if hasattr(weight, "to_local"):
        return weight.to_local()
    if hasattr(weight, "_local_value") and weight.is_dist():  # On one of Paddle's meshes.
        return weight._local_value() if weight._is_initialized() else None
    if getattr(weight, "fw_storage", None) is not None:  # Paddle's stage 3, unless it is gathered.
        return weight.fw_storage
    return getattr(weight, "ds_tensor", weight)  # ZeRO 3's partition.


class TrainingSession:
    """One call of a trainer's `train` or `fit`: where it starts, what it saves, and how it ends.

    A trainer's adapter calls `resume` and `begin` once. At each pause, when a step or an epoch is
    complete, it calls `confirm_best` and then `pause`. At the end it calls `close` and
    `check_weights`. An exception goes to `__exit__`. All of these calls are collective.
    """

    def __init__(
        self,
        guard: ResumeGuard,
        options: Mapping[str, Any],
        *,
        trainer_name: str,
        snapshot_steps: int | None,
        is_main_rank: bool,
        saves_last_step: bool = True,
    ) -> None:
        """`options` are for the Checkpointer, and `trainer_name` is for messages.

        Without `snapshot_steps`, any step is saved to memory that the budget allows.
        """
        if snapshot_steps is None:
            snapshot_steps, options = 1, {"max_overhead": _MAX_OVERHEAD, **options}
        self.guard = guard
        self.step = 0  # Of the last pause.
        self.saved_step = 0
        self._options = options
        self._name = trainer_name
        self._snapshot_steps = snapshot_steps
        self._is_main_rank = is_main_rank
        self._saves_last_step = saves_last_step
        self._is_persisted = False  # Whether `saved_step` has been sent to storage.
        self._undo_best: Callable[[], None] | None = None
        self._start: str | None = None  # Where the job resumes from, in words.
        with self.collectively("start"):
            try:  # A TypeError from the constructor would not reach the other ranks.
                inspect.signature(Checkpointer).bind(guard.folder, **options)
            except TypeError as error:
                raise InvalidError(f"checkpointer= {error}") from None
        self._checkpointer = Checkpointer(guard.folder, **options)

    def collectively(self, phase: str) -> contextlib.AbstractContextManager[None]:
        """Around what each rank does alone. If that fails on one rank, all ranks raise."""
        return collectively_by(self._options, f"{self._name}'s {phase}")

    def resume(self, state: dict[str, Any]) -> Start | None:
        """Fills `state` from the run, or else from the request's source. None begins anew."""
        folder, request = self.guard.folder, self.guard.request
        if self.guard.compares_weights:
            self.guard.fingerprint = fingerprint_of(state, self._options)
        state[_GUARD_KEY] = self.guard
        with _advice_for_trainers():
            step = self._checkpointer.restore(state, step=request.step)
        if step is not None:
            self._start = f"{folder}, from {self._checkpointer.restored_from}"
            return Start(folder, step)
        self._agree_on_source(request)
        if request.source is None:
            return None
        self._start = self.guard.origin = str(request.source)
        if request.trainer_loads_source:
            return Start(request.source, is_loaded=False)
        state[_GUARD_KEY] = dataclasses.replace(self.guard, request=ResumeRequest(resume=True))
        return Start(request.source, self.load(request.source, state))

    def load(self, path: Path, state: dict[str, Any], **options: Any) -> int | None:
        """Loads any checkpoint as the job's ranks would their own, and returns its step."""
        return load_checkpoint(path, state, {**self._options, **options})

    def _agree_on_source(self, request: ResumeRequest) -> None:
        """Ranks may see different folders, and must not begin from different checkpoints."""
        source = request.source
        with self.collectively("look for a checkpoint"):
            if source is None and request.needs_checkpoint:
                raise NotFoundError(
                    f"the script passes {self.guard.resume_argument}, but "
                    f"{str(self.guard.folder.parent)!r} has no checkpoint. Without that argument, "
                    "a run resumes if it can and otherwise begins"
                )
        origin = "nothing" if source is None else repr(source.name)
        tag = f"start {source and source.name!r} {request.trainer_loads_source}"
        text = f"{self._name}'s start from {origin}{' of its own' * request.trainer_loads_source}"
        with collectively_by(self._options, Phase(tag, text)):
            pass  # Ranks whose tags differ raise.

    def begin(self, step: int, *, tells: bool = True) -> None:
        """Notes the step that the trainer is at, once it has taken what `resume` gave."""
        self.step = self.saved_step = step
        # A job may save the step that it has restored again, and then replaces it in storage.
        self._is_persisted = self._start is None or self._checkpointer.restored_from is not None
        if self._start is not None and self._is_main_rank and tells:
            logger.warning("%s resumes after step %d of %s", self._name, step, self._start)

    def has_passed(self, every: int, step: int) -> bool:
        """Whether a multiple of `every` lies after the last pause. A step may rise by several."""
        return bool(every) and step // every > self.step // every

    def pause(
        self,
        step: int,
        contents: Callable[[], Contents],
        *,
        is_last: bool = False,
        has_changed: bool = False,
    ) -> None:
        """Saves `step` to memory if a snapshot is due, or if the job has been preempted.

        The last step is due too, and `close` persists it. `has_changed` says that the state is
        no longer what the previous pause had, though the step may be the same.
        """
        if step == self.saved_step:
            is_required, is_wanted = has_changed and not self._is_persisted, False
        else:
            is_required = is_last and self._saves_last_step
            is_wanted = self.has_passed(self._snapshot_steps, step)
        self.step = step
        if is_required or (self._is_due(step) if is_wanted else self._is_preempted()):
            self.save(step, contents, persist=False)

    def _is_due(self, step: int, *, is_required: bool = False) -> bool:
        """It is also due if the job has been preempted. The budget counts the time from here."""
        return self._checkpointer._is_due(step, is_required=is_required, warns=True)

    def save(
        self,
        step: int,
        contents: Callable[[], Contents],
        *,
        persist: bool = True,
        undo_best: Callable[[], None] | None = None,
    ) -> None:
        """Saves `step`, and raises `Preempted` after its commit if the job has been preempted.

        A trainer that has made the step one of its best gives `undo_best`. `confirm_best` calls
        that if the step's weights turn out not to be finite.
        """
        overwrite = step == self.saved_step and self._is_persisted
        persist = persist or overwrite
        self._is_due(step, is_required=True)
        state, metrics = self._collect(step, contents)
        self._checkpointer.save(step, state, persist, overwrite=overwrite, metrics=metrics)
        self.saved_step, self._is_persisted = step, persist
        self._undo_best = undo_best or self._undo_best

    def _is_preempted(self) -> bool:
        return bool(self._options.get("preempt")) and self._checkpointer.preempted()

    def _collect(
        self, step: int, contents: Callable[[], Contents]
    ) -> tuple[dict[str, Any], Mapping[str, float] | None]:
        """The state to save, with the guard's record, and the step's metrics."""
        is_preempted = self._is_preempted()
        try:
            state, is_finished, metrics, structure = contents()
        except Exception as error:  # The save's own collective tells the other ranks.
            return {"failure": _Failure(error)}, None
        if self._is_main_rank:
            # A job that is preempted at its last step leaves the rest of the script to the next.
            is_finished = is_finished and not is_preempted
            record = self.guard.record(step, is_finished=is_finished, structure=structure)
            state = state | {_GUARD_KEY: RankLocal(record)}
        return state, metrics

    def has_diverged(self) -> bool:
        """Whether the run has had finite weights, and those of the last save are not."""
        return self._checkpointer._has_turned_non_finite()

    def confirm_best(self) -> None:
        """Takes back the last save's place among the best if its weights are not finite.

        The weights are checked in the background, so this waits until the pause after that save.
        """
        undo, self._undo_best = self._undo_best, None
        if undo is not None and self.has_diverged():
            undo()

    def close(self) -> None:
        """Waits until every step is committed, the last one included."""
        self.confirm_best()
        self._checkpointer.close()

    def check_weights(self, model: Any) -> None:
        """Raises if the training ends with NaN or +Inf in a trained weight. -Inf may be a mask."""
        with self.collectively("check of the trained model"):
            for name, weight in model.named_parameters():
                part = _own_part(weight) if getattr(weight, "requires_grad", True) else None
                if part is not None and (part.isnan().any() or (part == math.inf).any()):
                    raise InvalidError(
                        f"the training has diverged: after step {self.step}, {name!r} has NaN or "
                        f"Inf. If a step with finite weights was saved, {str(self.guard.folder)!r} "
                        "keeps the last one, and the script resumes from it when it is run again"
                    )

    def __enter__(self) -> TrainingSession:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: Any, traceback: Any) -> None:
        """An exception other than `Preempted` counts as a crash, so the snapshots stay."""
        self._checkpointer.__exit__(kind, error, traceback)

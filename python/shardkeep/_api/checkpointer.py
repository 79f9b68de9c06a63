"""The checkpoints of a training run."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from types import TracebackType
from typing import Any

from shardkeep import _core
from shardkeep._base import arguments
from shardkeep._base.arguments import DEFAULT_TIMEOUT, PathLike
from shardkeep._base.errors import Error, InvalidError, as_error, logger
from shardkeep._distributed.ranks import in_step, ranks_for, together
from shardkeep._protocols.contexts import CallOptions
from shardkeep._storage.client import StorageOptions, client_for
from shardkeep._storage.program import launcher_for

from . import overlap as _overlap
from . import reopening, retention
from .callbacks import StateCallbacks
from .guide import GuideLike
from .handle import SaveHandle
from .placement import Coordinates, Placement
from .preemption import Preempted, Preemption
from .retention import Best


def _abandon(core: _core.Checkpointer, process: int, preemption: Preemption) -> None:
    if os.getpid() == process:  # A forked child does not own the slots.
        preemption.uninstall()
        _overlap.forget(core)
        core.abandon()


def _finalize(*owned: Any) -> None:
    """Off the main thread it starts another, since one of Shardkeep's would wait for itself."""
    if threading.current_thread() is threading.main_thread():
        _abandon(*owned)
    else:
        threading.Thread(target=_abandon, args=owned, daemon=False).start()


class Checkpointer:
    """Saves the steps of a run to the folder `path` without stopping it, and restores the newest.

    A step stays if it is among the newest `keep`, a multiple of `keep_every`, or chosen by
    `keep_best`. With none of these, all stay; with any, at least the newest.

    A job may not save a top-level key that the run has and that it has not restored. `fresh` names
    the keys that it starts anew on purpose, or is True for all.

    In a distributed job every rank of `group` (by default, of the job) must create it and make the
    same calls; with `local=True` one rank acts alone. `timeout` bounds, in seconds, each wait for
    another rank and each stretch in which storage makes no progress. `threads` is by default this
    rank's share of the machine's cores.

    Snapshots lie in `shared_memory`, a tmpfs, in at most `slots` slots for each rank: by default
    two, and a third if saves would wait and there is room. With one, a crash during a save leaves
    only the last commit. After a crash they stay for `linger` seconds, and until persisted.

    With `overlap`, `save` returns before PyTorch's parameters and optimizer slots are copied, and
    the next step of any optimizer waits for that. Nothing else may change them meanwhile.

    `max_write_rate` caps the bytes that a machine writes in a second, as in "200MB".

    `path` may be a URL, such as "s3://bucket/run". `storage_options` are for its fsspec client.

    With `node_local`, the machines need share no file system: each keeps its ranks' files under
    `path`. With `replicas`, each snapshot is also copied into the memory of so many other machines.

    For model parallelism that is made of plain tensors, `guide` says how the ranks' tensors fit
    together, and `coordinates` which rank this is. The guide is stored with each step.

    `copies` is as for `load`: the copy that a restore under another layout takes where they differ.

    With `masters_only`, a Paddle layer's 16-bit weights are not stored beside their master weights.

    With `preempt`, which is True for SIGTERM, or a signal or several, the first `save` after any
    rank has got one is committed, and raises `Preempted` on all ranks.
    """

    def __init__(
        self,
        path: PathLike,
        keep: int | None = None,
        *,
        keep_every: int | None = None,
        keep_best: Best | None = None,
        fresh: bool | str | Iterable[str | int] = False,
        preempt: bool | int | Iterable[int] = False,
        overlap: bool = False,
        max_write_rate: int | str | None = None,
        guide: GuideLike | None = None,
        coordinates: Coordinates | None = None,
        copies: int | Mapping[str, int] | None = None,
        masters_only: bool = False,
        node_local: bool = False,
        replicas: int = 0,
        storage_options: StorageOptions = None,
        group: Any = None,
        local: bool = False,
        timeout: float = DEFAULT_TIMEOUT,
        threads: int | None = None,
        slots: int | None = None,
        linger: float = 600.0,
        shared_memory: PathLike = "/dev/shm",
    ) -> None:
        self._ranks = ranks_for(group, local)
        with in_step(self._ranks), together(self._ranks, "the start of a Checkpointer", timeout):
            self._preemption = Preemption(preempt)
            self._placement = Placement(guide, coordinates)
            self._overlaps = bool(overlap)
            self._options = CallOptions(
                masters_only=bool(masters_only), timeout=arguments.seconds(timeout)
            )
            run = self._run = arguments.place_of(path)
            client = client_for(run, storage_options, self._options.timeout, node_local)
            program, program_input = launcher_for(run, client)
            start = functools.partial(
                _core.Checkpointer,
                run,
                client=client,
                group=self._ranks,
                keep=arguments.count_or_none("keep", keep),
                keep_every=arguments.count_or_none("keep_every", keep_every),
                best=retention.rule_of(keep_best),
                timeout=self._options.timeout,
                linger=arguments.seconds(linger, "linger", may_be_zero=True),
                threads=arguments.thread_count(threads),
                slots=arguments.count_or_none("slots", slots, 2**31 - 1),
                shared_memory=arguments.path_of(shared_memory, "shared_memory"),
                program=program,
                program_input=program_input,
                guide=self._placement.text,
                coordinates=self._placement.coordinates,
                node_local=bool(node_local),
                replicas=arguments.whole_number("replicas", replicas, 0, 2**31 - 1),
                write_rate=arguments.rate_or_zero(max_write_rate),
                fresh=retention.fresh_keys(fresh),
                copies=arguments.copy_choices(copies),
            )
        with in_step(self._ranks):
            self._core = start()
        if self._overlaps:
            _overlap.prepare()
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._busy = False
        self._has_saved = False  # Since the start, or since the last restore.
        self._restored_from: str | None = None
        # A program that ends without closing still waits for its accepted saves to be written.
        self._finalizer = weakref.finalize(
            self, _finalize, self._core, self._process, self._preemption
        )
        self._preemption.install()

    @property
    def restored_from(self) -> str | None:
        """Where the last `restore` read: "memory", "storage", "memory and storage", or None."""
        return self._restored_from

    def restore(self, state: Any, strict: bool = True, *, step: int | None = None) -> int | None:
        """Fills `state` in place from the newest step that all ranks have, and returns that step.

        On a new run it returns None, and leaves the state as it is. A damaged step is set aside,
        with a warning, for the one before. With `step` it rolls the run back: later steps are kept,
        but no longer count. Other errors are as for `load`.

        The memory for the snapshots is then set up in the background.
        """
        options = CallOptions(timeout=self._options.timeout)
        with (
            self._turn(),
            StateCallbacks(state, self._ranks, options, placement=self._placement) as call,
        ):
            self._restored_from, self._has_saved = None, False
            with together(self._ranks, "restore", options.timeout):
                step = None if step is None else arguments.whole_number("step", step, 0)
                strict = bool(strict)
                _overlap.end(self._core)
            restored = self._core.restore(
                request=call.request,
                accept=call.accept,
                dry_run=functools.partial(call.dry_run, self._options),
                strict=strict,
                step=step,
            )
            if restored is not None:
                call.conclude()
        if restored is None:
            return None
        self._restored_from = restored.source
        return restored.step

    def save(
        self,
        step: int,
        state: Any,
        persist: bool = True,
        *,
        overwrite: bool = False,
        skip_if_busy: bool = False,
        metrics: Mapping[str, Any] | None = None,
    ) -> SaveHandle:
        """Copies `state` into memory and returns; the copy is written in the background.

        With `persist=False` it is written only if it is still the newest at a crash or at `close`.
        If no slot is free this waits; with `skip_if_busy`, all ranks skip a save to memory instead.
        A step that is already committed is refused, unless `overwrite` is set. Rank 0's `metrics`
        are stored with the step. If an earlier save has failed, this raises that and saves nothing.
        """
        problem, numbers = None, {}
        try:
            step = arguments.whole_number("step", step, 0)
            numbers = retention.numbers_of(metrics)
            persist, overwrite, skip_if_busy = bool(persist), bool(overwrite), bool(skip_if_busy)
        except Exception as error:  # Raised inside the collective, so that every rank hears of it.
            step, problem = 0, error if isinstance(error, Error) else as_error("save", error)
            persist = overwrite = skip_if_busy = False
        options = self._options._replace(step=step, overlaps=self._overlaps)
        with (
            self._turn(),
            StateCallbacks(state, self._ranks, options, problem, self._placement) as call,
        ):
            _overlap.pause(self._core)
            copy = _overlap.OverlappedSave(self._core, step) if self._overlaps else None
            if not self._has_saved:
                self._core.vouch_for(reopening.step_saved_from(self._run, state))
            saved = self._core.save(
                step,
                functools.partial(call.describe_for, copy) if copy else call.describe,
                persist=persist,
                overwrite=overwrite,
                skip_if_busy=skip_if_busy,
                stop=self._asked_to_stop(),
                metrics=numbers,
                changed=copy,
            )
            if not saved.skipped:
                self._has_saved = True
                reopening.note_save(self._run, step, state)
            if copy:
                copy.accept(saved)
        if saved.stop:
            self._core.wait_for(saved)
            preempted = self._preemption.stop_at(step)
            if self._ranks.rank == 0:
                logger.warning("%s", preempted)
            raise preempted
        return SaveHandle(self._core, saved)

    def wait_for_snapshot(self) -> None:
        """With `overlap`, waits until the last save is copied, so that anything may change.

        It also waits for the slots that are being set up, and so until nothing uses a GPU in the
        background. One rank may call it alone. A failure of the copy is left to the next `save`.
        """
        _overlap.end(self._core)
        with self._turn():
            self._core.await_slots()

    def preempted(self) -> bool:
        """Whether any rank has got a signal of `preempt`, so that the next `save` stops the job.

        It is for loops that do not save at every step. All ranks call it, and get the same answer.
        """
        with self._turn():
            return self._core.agree_to_stop(self._asked_to_stop())

    def _has_turned_non_finite(self) -> bool:
        """Whether the last save's weights are the first with NaN or Inf. All ranks call it."""
        with self._turn():
            _overlap.pause(self._core)
            return self._core.has_turned_non_finite()

    def _asked_to_stop(self) -> bool:
        return self._preemption.received is not None

    def wait(self) -> None:
        """Waits until every save so far is committed, or raises why one was not.

        One rank may call it alone. In node-local folders it waits until this rank's part is sealed.
        """
        with self._turn():
            _overlap.end(self._core)
            self._core.wait()

    def close(self) -> None:
        """Persists the newest step if it is only in memory, waits, and frees the snapshots."""
        with self._turn():
            try:
                _overlap.pause(self._core)
                self._core.close()
            finally:
                self._abandon()
        self._preemption.pass_on()

    def __enter__(self) -> Checkpointer:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """Closes. An exception counts as a crash: no collective, and the snapshots stay."""
        if kind is None or issubclass(kind, Preempted):
            self.close()
        else:
            with self._lock:
                self._abandon()

    def _abandon(self) -> None:
        if self._finalizer.detach():
            _abandon(self._core, self._process, self._preemption)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        if os.getpid() != self._process:
            raise InvalidError(
                "a Checkpointer cannot be used in a forked process; create one there"
            )
        with self._lock:
            if self._busy:
                raise InvalidError(
                    "the Checkpointer was called from within one of its own calls. In a signal "
                    "handler, set a flag, and save in the training loop"
                )
            self._busy = True
            try:
                with in_step(self._ranks):
                    yield
            finally:
                self._busy = False

"""The checkpoints of a training run."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

from shardkeep import _core
from shardkeep._base import arguments
from shardkeep._base.arguments import DEFAULT_TIMEOUT, PathLike
from shardkeep._base.errors import Error, InvalidError, as_error, logger
from shardkeep._distributed.ranks import collectively, in_step, ranks_for
from shardkeep._protocols.contexts import CallOptions
from shardkeep._state.stale import StaleCheck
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


def _as_problem(error: Exception) -> Error:
    return error if isinstance(error, Error) else as_error("save", error)


class Checkpointer:
    """Saves the steps of a training run without stopping it, and restores the newest.

    `save` copies the state into shared memory and returns. An agent process writes that snapshot to
    storage, even if the job crashes. In a distributed job, every rank creates a Checkpointer and
    makes the same calls. Use it in a `with` block, or call `close`.

    A step stays on storage if any of `keep`, `keep_every` and `keep_best` keeps it. With none of
    them every step stays, and with any of them at least the newest does.

    Args:
        path: The run's folder, or a URL such as "s3://bucket/run".
        keep: Keeps this many of the newest steps. More than one leaves a step to fall back on if
            the newest is damaged.
        keep_every: Keeps the steps that are multiples of this number.
        keep_best: Keeps the steps with the best value of one of `save`'s `metrics`.
        fresh: The top-level keys that the job starts anew on purpose, or True for all. By default
            a job may not save a key that the run has and that it has not restored, since that
            would put untrained state in its place.
        preempt: True for SIGTERM, or one or more signals. After any rank has got one, the next
            `save` is committed and raises `Preempted`. By default no signal handler is set.
        overlap: Lets `save` return before the parameters and the optimizer state are copied. The
            next optimizer step waits for the copy, and nothing else may change them until then.
            It shortens the stall on a GPU. By default `save` copies everything before it returns.
        max_overhead: The share of the time that saves may take, such as 0.01. Saves with
            `persist=False` that would exceed it are skipped, on all ranks alike, so a crash loses
            the steps since the last that was made. By default none is skipped.
        max_write_rate: The most bytes that a machine writes in a second, as in "200MB". A cap
            leaves bandwidth to the data loader, and delays commits. By default there is none.
        guide: How the ranks' plain tensors fit together under model parallelism. It is stored with
            each step, and needs `coordinates`. By default, a plain tensor that several ranks name
            is taken to be replicated.
        coordinates: This rank's place in the parallelism that `guide` describes.
        copies: Which rank's copy another layout restores where replicated tensors differed, as for
            `load`. By default such a restore is an error.
        masters_only: Leaves out Paddle's 16-bit weights where they have master weights. A load
            then rounds the masters. By default both are stored.
        node_local: Lets each machine keep its own ranks' files under `path`, on its own disk.
            Without `replicas`, losing a machine then loses the run. By default all ranks must see
            the same folder.
        replicas: Copies each snapshot into the memory of this many other machines, so that the job
            can lose as many and resume from memory. Each replica takes two more slots for each
            rank. By default there are none, and a lost machine takes the job to the last commit.
        storage_options: Options for the fsspec client of a URL. By default the client goes by its
            environment.
        group: The process group whose ranks take part. By default the whole job does.
        local: Makes this rank act alone, as a job of one.
        timeout: The most seconds to wait for another rank, or for storage to make progress. A
            short one reports a hang sooner, but fails a save that has to wait for a slow rank.
        threads: The threads that copy and read. By default they are this rank's share of the
            machine's cores, and at most 16.
        slots: The most snapshots that a rank has in memory, each as large as what it writes. By
            default it has two, and a third if saves would wait and there is room. With one, a
            crash during a save leaves only the last commit.
        linger: The seconds for which snapshots stay in memory after a crash, for a fast restart.
            One that is yet to be written stays until it is.
        shared_memory: The tmpfs that holds the slots.

    Raises:
        InvalidError: If an argument is wrong on any rank.
        TimedOutError: If a rank does not arrive.

    Examples:
        >>> state = {"weights": np.zeros(3)}
        >>> with sk.Checkpointer("run", keep=2) as ckpt:
        ...     for step in range((ckpt.restore(state) or 0) + 1, 4):
        ...         state["weights"] += 1
        ...         _ = ckpt.save(step, state)
        >>> sk.open("run").step
        3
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
        max_overhead: float | None = None,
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
        with (
            in_step(self._ranks),
            collectively(self._ranks, "the start of a Checkpointer", timeout),
        ):
            self._preemption = Preemption(preempt)
            self._placement = Placement(guide, coordinates)
            self._overlaps = bool(overlap)
            self._options = CallOptions(
                masters_only=bool(masters_only),
                timeout=arguments.seconds(timeout),
                has_coordinates=coordinates is not None,
            )
            self._max_overhead = arguments.share_or_none("max_overhead", max_overhead)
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
                max_overhead=self._max_overhead,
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
        self._stale = StaleCheck()
        self._memos: dict[Hashable, Any] = {}  # Of the handlers, from one save to the next.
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
        """Fills `state` in place from the newest valid step, in memory or in storage.

        A damaged step is quarantined with a warning, and the step before it is restored. Also on a
        new run, the state is then checked, so that what cannot be saved fails before any training.
        The slots for later snapshots are preallocated in the background.

        Args:
            state: A dict, list or tuple of models, optimizers, tensors and plain values.
            strict: Whether a missing or an unused name is an error. If False, they are logged, and
                what is missing keeps its value.
            step: Rolls the run back to this step. Later steps are kept, but no longer count. By
                default the newest is restored.

        Returns:
            The restored step, the same on all ranks. On a new run it is None, and `state` is
            unchanged.

        Raises:
            InvalidError: If the state does not fit the checkpoint, or could not be saved and
                restored.
            StorageError: If storage fails, so that the newest step cannot be told.

        Examples:
            >>> with sk.Checkpointer("run") as ckpt:
            ...     _ = ckpt.save(7, {"epoch": 2})
            >>> state = {"epoch": 0}
            >>> with sk.Checkpointer("run") as ckpt:
            ...     ckpt.restore(state), state
            (7, {'epoch': 2})
        """
        options = self._options._replace(masters_only=False)
        with (
            self._turn(),
            StateCallbacks(state, self._ranks, options, placement=self._placement) as call,
        ):
            self._restored_from, self._has_saved = None, False
            with collectively(self._ranks, "restore", options.timeout):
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
        """Copies `state` into memory and returns. The copy is written in the background.

        Args:
            step: The step's number. One below the run's newest is refused.
            state: A dict, list or tuple of models, optimizers, tensors and plain values.
            persist: Whether the step goes to storage. If False, it is written only if it is still
                the newest at a crash or at `close`, and `max_overhead` may skip it.
            overwrite: Replaces a step that is already committed. By default that is refused.
            skip_if_busy: Makes all ranks skip a save with `persist=False` if any has no free slot.
                By default they wait for one.
            metrics: Numbers by name, for `keep_best`. Rank 0's are stored with the step.

        Returns:
            A handle with which to wait for the commit, and read this save's figures.

        Raises:
            InvalidError: If the step or the state is refused.
            Error: If an earlier save has failed. This call then saves nothing.
            Preempted: After a signal of `preempt`, once this step is committed.

        Examples:
            >>> with sk.Checkpointer("run") as ckpt:
            ...     for step in range(1, 6):
            ...         _ = ckpt.save(step, {"w": np.full(2, step)}, persist=step % 2 == 0)
            >>> sk.open("run")["w"][:]
            array([5, 5])
        """
        # A problem is raised inside the collective, so that every rank hears of it.
        problem, numbers = None, {}
        try:
            persist = bool(persist)
            step = arguments.whole_number("step", step, 0)
        except Exception as error:
            problem = _as_problem(error)
            with self._turn():
                if persist is False and self._core.skip_in_silence():
                    raise problem from problem.__cause__  # No other rank would come to hear of it.
            step, persist = 0, False
        if problem is None and not self._is_due(step, is_required=persist):
            return SaveHandle(self._core, _core.Saved.of_skipped(step))
        try:
            numbers = retention.numbers_of(metrics)
            self._stale.check(step, state)
            overwrite, skip_if_busy = bool(overwrite), bool(skip_if_busy)
        except Exception as error:
            overwrite, skip_if_busy, problem = False, False, problem or _as_problem(error)
        options = self._options._replace(
            step=step, overlaps=self._overlaps, is_first_save=not self._has_saved
        )
        with (
            self._turn(),
            StateCallbacks(
                state, self._ranks, options, problem, self._placement, self._memos
            ) as call,
        ):
            _overlap.pause(self._core)
            copying = _overlap.Copying(self._core, step) if self._overlaps else None
            if not self._has_saved:
                self._core.vouch_for(reopening.step_saved_from(self._run, state))
            saved = self._core.save(
                step,
                functools.partial(call.describe_for, copying) if copying else call.describe,
                persist=persist,
                overwrite=overwrite,
                skip_if_busy=skip_if_busy,
                stop=self._asked_to_stop(),
                metrics=numbers,
                changed=copying,
            )
            if not saved.skipped:
                self._has_saved = True
                reopening.note_save(self._run, step, state)
            if copying:
                copying.save.accept(saved)
        if saved.stop:
            self._core.wait_for(saved)
            preempted = self._preemption.stop_at(step)
            if self._ranks.rank == 0:
                logger.warning("%s", preempted)
            raise preempted
        return SaveHandle(self._core, saved)

    def _is_due(self, step: int, *, is_required: bool, warns: bool = False) -> bool:
        """Whether `max_overhead` lets the step be saved. All ranks call it, and hear the same.

        The save's cost counts from here. With `warns`, the interval is logged as a warning.
        """
        if self._max_overhead is None:
            return True
        with self._turn():
            return self._core.is_due(
                step,
                is_required=is_required,
                stop=self._asked_to_stop(),
                may_stop=self._preemption.is_armed,
                warns=warns,
            )

    def wait_for_snapshot(self) -> None:
        """With `overlap`, waits until the last save is copied, so that any tensor may change.

        It also waits for the slots that are being preallocated, and so until nothing uses a GPU in
        the background. One rank may call it alone. If the copy has failed, the next `save` raises.

        Examples:
            >>> weights = np.ones(2)
            >>> with sk.Checkpointer("run", overlap=True) as ckpt:
            ...     _ = ckpt.save(1, {"weights": weights})
            ...     ckpt.wait_for_snapshot()
            ...     weights *= 0.5
        """
        _overlap.end(self._core)
        with self._turn():
            self._core.await_slots()

    def preempted(self) -> bool:
        """Asks whether any rank has got a signal of `preempt`. All ranks call it.

        It is for loops that do not save at every step.

        Returns:
            The same on all ranks. If True, the next `save` stops the job.

        Examples:
            >>> with sk.Checkpointer("run", preempt=True) as ckpt:
            ...     for step in range(1, 201):
            ...         if step % 100 == 0 or ckpt.preempted():
            ...             _ = ckpt.save(step, {"step": step})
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
        """Waits until every persistent save so far is committed. One rank may call it alone.

        With `node_local`, it waits until this machine's part is sealed.

        Raises:
            Error: If one of those saves has failed.

        Examples:
            >>> with sk.Checkpointer("run") as ckpt:
            ...     _ = ckpt.save(1, {"epoch": 0})
            ...     ckpt.wait()
            ...     sk.open("run").step
            1
        """
        with self._turn():
            _overlap.end(self._core)
            self._core.wait()

    def close(self) -> None:
        """Persists the newest step if it is only in memory, waits, and frees the snapshots.

        All ranks call it. Leaving a `with` block calls it too, unless an exception leaves it.

        Raises:
            Error: If a save has failed.

        Examples:
            >>> ckpt = sk.Checkpointer("run")
            >>> _ = ckpt.save(1, {"epoch": 0}, persist=False)
            >>> ckpt.close()
            >>> sk.open("run").step
            1
        """
        with self._turn():
            try:
                _overlap.pause(self._core)
                self._core.close()
            finally:
                self._abandon()
        self._preemption.pass_on()

    def __enter__(self) -> Checkpointer:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Closes. An exception counts as a crash: no collective, and the snapshots stay."""
        if kind is None or issubclass(kind, Preempted):
            self.close()
        else:
            with self._lock:
                self._abandon()

    def _abandon(self) -> None:
        self._memos.clear()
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

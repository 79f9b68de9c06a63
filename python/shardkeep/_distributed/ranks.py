"""Finds the ranks that take part in a call, and shares their errors."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from shardkeep import _core
from shardkeep._base import arguments
from shardkeep._base.errors import Error, InvalidError, as_error
from shardkeep._protocols import registry
from shardkeep._protocols.framework import Framework
from shardkeep._protocols.groups import Job, Launcher, ProcessGroup


class Phase(NamedTuple):
    """A call with arguments that all ranks must share. For any other call, its name will do."""

    tag: str  # What the ranks compare.
    text: str  # What messages say.


class Alone(ProcessGroup):
    """One process, which may be rank `job_rank` of a larger job. The core asks it for no sum."""

    rank = 0
    size = 1

    def __init__(self, job_rank: int) -> None:
        self._job_rank = job_rank

    def position_of(self, job_rank: int) -> int:
        return 0 if job_rank == self._job_rank else -1


@contextlib.contextmanager
def in_step(ranks: ProcessGroup) -> Iterator[None]:
    """Wraps a collective call, and tells the other ranks if this one is interrupted in it.

    An Error needs no such word, since the core raises it on all ranks.
    """
    ranks._phase = None
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Error) and ranks._phase is not None:
            ranks.abort(ranks._phase)
        raise


@contextlib.contextmanager
def collectively(ranks: ProcessGroup, phase: Phase | str, timeout: Any) -> Iterator[None]:
    """Wraps what each rank does alone, within `in_step`. If that fails on one rank, all raise.

    They also raise if their `phase`s differ. `timeout` is as the user gave it, and may be invalid.
    """
    tag, text = Phase(phase, phase) if isinstance(phase, str) else phase
    problem: Error | None = None
    seconds = arguments.DEFAULT_TIMEOUT
    with contextlib.suppress(Error):  # The block reports an invalid timeout.
        seconds = arguments.seconds(timeout)
    try:
        yield
    except Error as error:
        problem = error
    except Exception as exception:
        problem = as_error(text, exception)

    def check() -> None:
        if problem is not None:
            raise problem

    if ranks.size == 1:
        check()
        return
    try:
        _core.run_collectively(ranks, check, tag=tag, phase=text, timeout=seconds)
    except Error as shared:
        raise shared from (problem and (problem.__cause__ or problem))


def _jobs() -> list[tuple[Framework, Job]]:
    found = ((framework, framework.job()) for framework in registry.frameworks().values())
    return [(framework, job) for framework, job in found if job is not None]


def _launchers() -> list[Launcher]:
    return [known.launcher for known in registry.registrations().values() if known.launcher]


def place_in_job() -> tuple[int, int]:
    """This process's rank and the number of ranks. Until they have joined, the launcher says."""
    for _, job in _jobs():
        if job.has_joined:
            return job.rank, job.size
    for rank, size, *_ in _launchers():
        if rank in os.environ and size in os.environ:
            return int(os.environ[rank]), int(os.environ[size])
    return 0, 1


def ranks_for(group: Any, local: bool) -> ProcessGroup:
    """The ranks that the arguments `group` and `local` stand for.

    If several frameworks have joined them, the owner of `group` serves, or else the first.
    """
    if local and group is not None:
        raise InvalidError("give either group= or local=True, not both")
    jobs = _jobs()
    if joined := [pair for pair in jobs if pair[1].has_joined]:
        framework, job = next((pair for pair in joined if pair[0].owns_group(group)), joined[0])
        return Alone(job.rank) if local else framework.process_group(group)
    if group is not None:
        packages = ", ".join(launcher.package for launcher in _launchers())
        raise InvalidError(
            f"group= was given, but the job's ranks are not initialized ({packages})"
        )
    for rank, size, package, call in () if local else _launchers():
        if rank in os.environ and os.environ.get(size, "1") != "1":
            # Each of the processes would take the folder for its own.
            raise InvalidError(
                f"this is one of {os.environ[size]} processes ({size}), but {package} is not "
                f"initialized. Call {call} first, or pass local=True to act alone"
            )
    # A framework's meshes may go by the launcher's ranks, even before those have joined.
    return Alone(jobs[0][1].rank if jobs else 0)


@contextlib.contextmanager
def collectively_by(options: Mapping[str, Any], phase: Phase | str) -> Iterator[None]:
    """As `collectively`, with the ranks and the timeout that the keywords in `options` give."""
    ranks = ranks_for(options.get("group"), options.get("local", False))
    timeout = options.get("timeout", arguments.DEFAULT_TIMEOUT)
    with in_step(ranks), collectively(ranks, phase, timeout):
        yield

"""Who takes part in an operation."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from shardkeep import _core
from shardkeep._base import arguments
from shardkeep._base.errors import Error, InvalidError, as_error


class Ranks(Protocol):
    """The ranks of a job, numbered from 0, and the one collective that the core needs."""

    phase: str | None
    """That of the last `sum`."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def position_of(self, job_rank: int) -> int:
        """The number here of a rank of the whole job; -1 if it takes no part."""

    def sum(self, words: bytearray, phase: str, timeout: float) -> None:
        """Adds up 64-bit words over the ranks, in place."""

    def break_off(self) -> None:
        """Tells the other ranks that this one has left `phase` before its end."""


class Alone:
    """One process, which may be rank `job_rank` of a larger job."""

    rank = 0
    size = 1
    phase: str | None = None

    def __init__(self, job_rank: int) -> None:
        self._job_rank = job_rank

    def position_of(self, job_rank: int) -> int:
        return 0 if job_rank == self._job_rank else -1

    def sum(self, words: bytearray, phase: str, timeout: float) -> None:
        """The sum over one rank is what it gave."""

    def break_off(self) -> None:
        """There is nobody to tell."""


@contextlib.contextmanager
def in_step(ranks: Ranks) -> Iterator[None]:
    """Around a collective call. An Error is raised on all ranks, but an interrupt is not."""
    ranks.phase = None
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Error):
            ranks.break_off()
        raise


@contextlib.contextmanager
def together(ranks: Ranks, phase: str, timeout: Any) -> Iterator[None]:
    """Within `in_step`, around what each rank does alone. If that fails on one, all raise.

    So they do if they give different `phase`s. `timeout` is as the user gave it.
    """
    problem: Error | None = None
    seconds = arguments.DEFAULT_TIMEOUT
    with contextlib.suppress(Error):  # The block reports that.
        seconds = arguments.seconds(timeout)
    try:
        yield
    except Error as error:
        problem = error
    except Exception as exception:
        problem = as_error(phase, exception)

    def check() -> None:
        if problem is not None:
            raise problem

    if ranks.size == 1:
        check()
        return
    try:
        _core.together(ranks, phase, seconds, check)
    except Error as shared:
        raise shared from (problem and (problem.__cause__ or problem))


def _framework_of(group: Any) -> str | None:
    """The one that has joined the job's ranks. If both have, PyTorch unless `group` is Paddle's."""
    torch: Any = sys.modules.get("torch.distributed")
    paddle: Any = sys.modules.get("paddle.distributed")
    has_torch = torch is not None and torch.is_available() and torch.is_initialized()
    has_paddle = paddle is not None and paddle.is_initialized()
    if has_paddle and (not has_torch or type(group).__module__.startswith("paddle.")):
        return "paddle"
    return "torch" if has_torch else None


# What launchers set: the rank, the number of ranks, and what the program must then call.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "torch.distributed", "init_process_group"),
    ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM", "paddle.distributed", "init_parallel_env"),
)


def place_in_job() -> tuple[int, int]:
    """This process's rank and the number of ranks; the launcher's until they have joined."""
    if framework := _framework_of(None):
        distributed = sys.modules[f"{framework}.distributed"]
        return distributed.get_rank(), distributed.get_world_size()
    for rank, size, *_ in _LAUNCHERS:
        if rank in os.environ and size in os.environ:
            return int(os.environ[rank]), int(os.environ[size])
    return 0, 1


def ranks_for(group: Any, local: bool) -> Ranks:
    """The ranks that the arguments `group` and `local` stand for."""
    if local and group is not None:
        raise InvalidError("give either group= or local=True, not both")
    framework = _framework_of(group)
    if framework is not None and local:
        return Alone(sys.modules[f"{framework}.distributed"].get_rank())
    if framework == "torch":
        from shardkeep._frameworks.torch import group as torch_group

        return torch_group.side_group(group)
    if framework == "paddle":
        from shardkeep._frameworks.paddle import group as paddle_group

        return paddle_group.side_group(group)
    if group is not None:
        raise InvalidError(
            "group= was given, but torch.distributed is not initialized, nor paddle.distributed"
        )
    for rank, size, package, call in () if local else _LAUNCHERS:
        if rank in os.environ and os.environ.get(size, "1") != "1":
            # Each of the processes would take the folder for its own.
            raise InvalidError(
                f"this is one of {os.environ[size]} processes ({size}), but {package} is not "
                f"initialized. Call {call} first, or pass local=True to act alone"
            )
    # Paddle's meshes go by the launcher's ranks, whether or not those have been joined.
    paddle: Any = sys.modules.get("paddle.distributed")
    return Alone(paddle.get_rank() if paddle else 0)


@contextlib.contextmanager
def together_by(options: Mapping[str, Any], phase: str) -> Iterator[None]:
    """`together`, for the ranks and with the timeout of a Checkpointer's or a call's `options`."""
    ranks = ranks_for(options.get("group"), options.get("local", False))
    timeout = options.get("timeout", arguments.DEFAULT_TIMEOUT)
    with in_step(ranks), together(ranks, phase, timeout):
        yield

"""How the ranks of a job talk to each other."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeAlias

from shardkeep._base.errors import InvalidError

PeerBuffers: TypeAlias = Sequence[tuple[int, memoryview]]
"""Buffers, each with the rank that it goes to or comes from."""


class Job(NamedTuple):
    """A process's place in a distributed job.

    Attributes:
        rank: Its rank in the whole job.
        size: The number of ranks.
        has_joined: False if the framework knows these from the launcher, but has not connected.

    Examples:
        >>> sk.adapters.Job(rank=1, size=4).has_joined
        True
    """

    rank: int
    size: int
    has_joined: bool = True


class Launcher(NamedTuple):
    """How to tell that a process is one of several, before its framework has joined them.

    A save in such a process is refused, since each process would take the folder for its own.

    Attributes:
        rank_variable: The environment variable that has the process's rank.
        size_variable: The one that has the number of processes.
        package: What joins the processes, for the error message.
        call: The function of `package` that the program must call.

    Examples:
        >>> launcher = sk.adapters.Launcher("MY_RANK", "MY_SIZE", "mine.distributed", "init")
    """

    rank_variable: str
    size_variable: str
    package: str
    call: str


class Channel(Protocol):
    """Connections among a group's ranks that a background thread has to itself, for replicas.

    Examples:
        >>> class MyChannel:
        ...     def __init__(self, group):
        ...         self.exchange, self.close = group.exchange, group.disconnect
    """

    def exchange(
        self, sent: PeerBuffers, received: PeerBuffers, phase: str, timeout: float
    ) -> None:
        """Does what `ProcessGroup.exchange` does."""

    def close(self) -> None:
        """Closes the connections, so that a waiting `exchange` fails, on any thread or rank."""


class ProcessGroup:
    """The ranks that take part in a call, numbered from 0. A subclass must implement `sum`.

    Its connections must be its own, since training's collectives may run at the same time.

    Attributes:
        rank: This process's number in the group.
        size: The number of ranks in the group.
        can_exchange: Whether it implements `exchange` and `open_channel`. Replicas, and reads from
            another machine's memory or disk, need them. It must be the same on all ranks, and the
            group's first `sum` may set it.

    Examples:
        >>> class OverMpi(sk.adapters.ProcessGroup):
        ...     def __init__(self, comm):
        ...         self.comm, self.rank, self.size = comm.Dup(), comm.rank, comm.size
        ...     def sum(self, words, phase, timeout):
        ...         total = np.frombuffer(words, "uint64")
        ...         self.comm.Allreduce(total.copy(), total)
    """

    rank: int
    size: int
    can_exchange = False
    _phase: str | None = None  # That of the last `sum` in the current call. The core sets it.

    def sum(self, words: bytearray, phase: str, timeout: float) -> None:
        """Adds up unsigned 64-bit words over all ranks, in place and modulo 2^64.

        Args:
            words: As many on every rank.
            phase: What the ranks are doing, for error messages.
            timeout: The most seconds to wait.

        Raises:
            TimedOutError: If a rank does not arrive. The message should name it, and `phase`.
        """
        raise NotImplementedError(f"{type(self).__name__} has no sum method")

    def position_of(self, job_rank: int) -> int:
        """Returns the number in this group of a rank of the job, or -1 if it takes no part.

        By default the group is the whole job.
        """
        return job_rank

    def abort(self, phase: str) -> None:
        """Tells the other ranks that an interrupt has made this one leave `phase` before its end.

        They may be at any `sum` of that phase, and this rank's next `sum` belongs to another call.
        By default it does nothing, which serves a job that ends at an interrupt.
        """

    def exchange(
        self, sent: PeerBuffers, received: PeerBuffers, phase: str, timeout: float
    ) -> None:
        """Sends and receives buffers. Those between two ranks arrive in order.

        Only the ranks that have something to send or receive call it, and only after a `sum`.
        Whatever it raises, it must not touch the buffers afterwards.

        Raises:
            TimedOutError: If a peer does not answer within `timeout` seconds.
        """
        raise InvalidError(f"a {type(self).__name__} cannot send bytes between ranks")

    def open_channel(self, phase: str, timeout: float) -> Channel:
        """Returns new connections among the same ranks. All ranks call it."""
        raise InvalidError(f"a {type(self).__name__} cannot open a channel")

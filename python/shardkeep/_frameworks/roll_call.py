"""How ranks agree on why a collective has failed, through the job's key-value store.

Each rank whose collective fails signs in. After a short grace, the first rank to get there names
those that have not. That verdict holds for all ranks, and ends the connections that failed.
"""

from collections.abc import Sequence
from typing import NamedTuple

from shardkeep.adapters import polls

GRACE = 3.0  # Seconds for the ranks that did arrive to sign in.
MOST_NAMED = 16


class Verdict(NamedTuple):
    phase: str  # The phase that failed. A rank that is in another never arrived at this one.
    message: str


class RollCall:
    """The protocol. A subclass implements the first five methods on its framework's store."""

    def sign_in(self) -> None:
        raise NotImplementedError

    def missing(self) -> list[int]:
        """The ranks that have not signed in."""
        raise NotImplementedError

    def read(self) -> str | None:
        """The text that was proposed first, without waiting for one."""
        raise NotImplementedError

    def propose(self, text: str) -> str:
        """Returns the text that was proposed first, which may be this one."""
        raise NotImplementedError

    def hosts_of(self, ranks: list[int]) -> list[str]:
        """The other machines that these ranks are on, if that is known."""
        return []

    def verdict(self) -> Verdict | None:
        text = self.read()
        return None if text is None else Verdict(*text.split("\n", 1))

    def _decide(self, phase: str, message: str) -> Verdict:
        return Verdict(*self.propose(f"{phase}\n{message}").split("\n", 1))

    def report_interrupt(self, rank: int, phase: str) -> None:
        self._decide(phase, f"rank {rank} was interrupted in {phase}")

    def take(self, phase: str, timeout: float, cause: object) -> Verdict:
        """Signs in after a failure, and returns the verdict, which is the same on all ranks."""
        self.sign_in()
        for _ in polls(GRACE):
            if verdict := self.verdict():
                return verdict
            if not (missing := self.missing()):
                late = f"a rank was late for {phase} (the timeout is {timeout:g} s)"
                return self._decide(phase, f"{late}, or the network failed: {cause}")
        hosts = self.hosts_of(missing[:MOST_NAMED])
        return self._decide(phase, absence(missing, phase, timeout, hosts))


def named(ranks: list[int], hosts: Sequence[str]) -> str:
    listed = ", ".join(map(str, ranks[:MOST_NAMED]))
    if len(ranks) > MOST_NAMED:
        listed += f" and {len(ranks) - MOST_NAMED} more"
    if hosts:
        listed += f" (on {', '.join(map(repr, hosts))})"
    return f"{'ranks' if len(ranks) > 1 else 'rank'} {listed}"


def absence(ranks: list[int], phase: str, timeout: float, hosts: Sequence[str] = ()) -> str:
    return (
        f"{named(ranks, hosts)} did not arrive at {phase} (the timeout is {timeout:g} s). "
        "Every rank must make this call; one that acts alone passes local=True"
    )


def link_failure(phase: str, timeout: float, peer: int, cause: str) -> str:
    return f"{phase} failed at rank {peer} (the timeout is {timeout:g} s): {cause}"


def lost_store(phase: str, cause: object) -> str:
    return (
        f"the job's key-value store or network failed during {phase}; has rank 0 or the launcher "
        f"ended? ({cause})"
    )

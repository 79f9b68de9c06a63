"""Waiting for other ranks, and what to say when they do not come."""

import time
from collections.abc import Iterator, Sequence

GRACE = 3.0  # For the ranks that did arrive to say so.
MOST_NAMED = 16


def polls(seconds: float, least: float = 0.001) -> Iterator[None]:
    """Yields at once, and then ever more rarely, until the time is up."""
    start = time.monotonic()
    yield
    while (waited := time.monotonic() - start) < seconds:
        time.sleep(min(max(waited / 20, least), 0.5))
        yield


def absence(ranks: list[int], phase: str, timeout: float, hosts: Sequence[str] = ()) -> str:
    listed = ", ".join(map(str, ranks[:MOST_NAMED]))
    if len(ranks) > MOST_NAMED:
        listed += f" and {len(ranks) - MOST_NAMED} more"
    if hosts:
        listed += f" (on {', '.join(map(repr, hosts))})"
    return (
        f"{'ranks' if len(ranks) > 1 else 'rank'} {listed} did not arrive at {phase} (the timeout "
        f"is {timeout:g} s). Every rank must make this call; one that acts alone passes local=True"
    )


def lateness(phase: str, timeout: float, cause: object) -> str:
    return (
        f"a rank was late for {phase} (the timeout is {timeout:g} s), or the network failed: "
        f"{cause}"
    )


def lost_store(phase: str, cause: object) -> str:
    return (
        f"the job's key-value store or network failed during {phase}; has rank 0 or the launcher "
        f"ended? ({cause})"
    )

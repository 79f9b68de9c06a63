"""Waiting by polling."""

import time
from collections.abc import Iterator


def polls(seconds: float, least: float = 0.001) -> Iterator[None]:
    """Yields at once, and then ever more rarely, until the time is up.

    Args:
        seconds: How long to go on.
        least: The shortest pause, in seconds. The longest is half a second.

    Examples:
        >>> is_ready = iter([False, False, True])
        >>> any(next(is_ready) for _ in sk.adapters.polls(10))
        True
    """
    start = time.monotonic()
    yield
    while (waited := time.monotonic() - start) < seconds:
        time.sleep(min(max(waited / 20, least), 0.5))
        yield

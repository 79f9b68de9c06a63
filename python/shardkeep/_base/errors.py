"""The package's exceptions and logger. Each subclass stands for a Fault of src/base/error.h."""

import logging

logger = logging.getLogger("shardkeep")


class Error(Exception):
    """Any failure of Shardkeep. It names the file, tensor or rank, the cause, and what to do.

    What is raised is always one of its subclasses. An error that ranks share has one class on all.
    """

    __module__ = "shardkeep"


class InvalidError(Error):
    """The call cannot be done as it was made: a wrong argument, or a state that does not fit the
    checkpoint. It also stands for an exception in the program's own code, which is its cause."""

    __module__ = "shardkeep"


class NotFoundError(Error):
    """Storage has answered that a path does not exist, or a checkpoint has no such tensor."""

    __module__ = "shardkeep"


class DamagedError(Error):
    """A checkpoint is incomplete, or differs from what was written."""

    __module__ = "shardkeep"


class StorageError(Error):
    """An operation on storage, memory or a device failed. That says nothing of what is stored."""

    __module__ = "shardkeep"


class TimedOutError(Error):
    """A rank did not arrive or was interrupted, or a write made no progress within `timeout`."""

    __module__ = "shardkeep"


class DisplacedError(Error):
    """The run has gone on without this job, or is no longer where it was."""

    __module__ = "shardkeep"


class NoAnswerError(OSError):
    """An object store has not answered, and its client's tries are used up. It is internal."""


def as_error(doing: str, exception: Exception) -> Error:
    """Wraps an exception of the program's code in an Error, which the core can share."""
    error = InvalidError(f"{doing} failed: {type(exception).__name__}: {exception}")
    error.__cause__ = exception
    return error

"""The package's exceptions and logger. Each subclass stands for a Fault of src/base/error.h."""

import logging

logger = logging.getLogger("shardkeep")


class Error(Exception):
    """Any failure of Shardkeep. It names the file, tensor or rank, the cause, and what to do.

    What is raised is always a subclass. An error that ranks share has the same class on all.

    Examples:
        >>> try:
        ...     sk.open("nowhere")
        ... except sk.Error as error:
        ...     print(type(error).__name__)
        NotFoundError
    """

    __module__ = "shardkeep"


class InvalidError(Error):
    """A wrong argument, or a state that does not fit the checkpoint or the run.

    An exception in the program's own code, such as `state_dict`, is raised as its `__cause__`.

    Examples:
        >>> sk.save("two", {"w": np.zeros(2)})
        >>> try:
        ...     sk.load("two", {"w": np.zeros(3)})
        ... except sk.InvalidError:
        ...     print("another shape")
        another shape
    """

    __module__ = "shardkeep"


class NotFoundError(Error):
    """Storage has answered that a path does not exist, or a checkpoint has no such tensor.

    Examples:
        >>> try:
        ...     sk.load("pretrained", {"w": np.zeros(2)})
        ... except sk.NotFoundError:
        ...     print("starting from scratch")
        starting from scratch
    """

    __module__ = "shardkeep"


class DamagedError(Error):
    """A checkpoint is incomplete, or differs from what was written.

    Examples:
        >>> sk.save("cut", {"w": np.zeros(2)})
        >>> import os; os.truncate("cut/manifest.json", 40)
        >>> try:
        ...     sk.open("cut")
        ... except sk.DamagedError:
        ...     print("damaged")
        damaged
    """

    __module__ = "shardkeep"


class StorageError(Error):
    """An operation on storage, memory or a device failed. That says nothing of what is stored.

    Examples:
        >>> try:
        ...     sk.save("checkpoint", {"epoch": 1})
        ... except sk.StorageError as error:
        ...     print("is the disk full?", error)
    """

    __module__ = "shardkeep"


class TimedOutError(Error):
    """A rank did not arrive or was interrupted, or a write made no progress within `timeout`.

    Examples:
        >>> try:
        ...     sk.save("checkpoint", {"epoch": 1}, timeout=60)
        ... except sk.TimedOutError as error:
        ...     print(error)  # It names the missing ranks.
    """

    __module__ = "shardkeep"


class DisplacedError(Error):
    """The run has gone on without this job, or is no longer where it was.

    Examples:
        >>> try:
        ...     with sk.Checkpointer("run") as ckpt:
        ...         _ = ckpt.save(1, {"epoch": 1})
        ... except sk.DisplacedError:
        ...     print("another job has the run, so this one must stop")
    """

    __module__ = "shardkeep"


class NoAnswerError(OSError):
    """An object store has not answered, and its client's tries are used up. It is internal."""


def as_error(doing: str, exception: Exception) -> Error:
    """Wraps an exception of the program's code in an Error, which the core can share."""
    error = InvalidError(f"{doing} failed: {type(exception).__name__}: {exception}")
    error.__cause__ = exception
    return error

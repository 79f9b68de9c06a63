"""Errors of storage for real processes, through the library in storage_faults.cpp."""

import errno
import os
import subprocess
import time
from pathlib import Path

ERRORS = (errno.ESTALE, errno.EIO, errno.EMFILE, errno.EACCES)


def build(folder):
    """Returns what to put into LD_PRELOAD."""
    library = Path(folder, "storage_faults.so")
    source = Path(__file__).with_suffix(".cpp")
    flags = ["-std=c++20", "-U_FORTIFY_SOURCE", "-shared", "-fPIC"]
    subprocess.run(["g++", *flags, source, "-o", library], check=True)
    return str(library)


def expose(folder):
    """From now on, this process and the agents that it starts meet the faults of `folder`."""
    os.environ["STORAGE_FAULTS"] = str(folder)


def fail(folder, code, seconds, *, after=0.0, one_in=1):
    start = time.monotonic() + after
    Path(folder, "fault.new").symlink_to(f"{code} {one_in} {start} {start + seconds}")
    Path(folder, "fault.new").replace(Path(folder, "fault"))


def injected(folder):
    tally = Path(folder, "injected")
    return tally.stat().st_size if tally.exists() else 0

"""The tests' stand-in for a GPU, with which the benchmarks of devices run on any machine."""

import importlib
import sys
from pathlib import Path

STAND_IN = "standin"


def install_stand_in() -> str:
    """Installs it in this process, and returns its name."""
    sys.path.append(str(Path(__file__).parents[1] / "tests" / "python"))
    importlib.import_module("stand_in_gpu").Gpu()
    return STAND_IN

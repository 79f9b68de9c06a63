"""The parts of shardkeep.lightning."""

import importlib
import sys
from typing import Any

# The same code is released under two names, whose classes do not mix.
_has_old_name = "pytorch_lightning" in sys.modules and "lightning" not in sys.modules
try:
    pl: Any = importlib.import_module("pytorch_lightning" if _has_old_name else "lightning.pytorch")
except ModuleNotFoundError:
    pl = importlib.import_module("pytorch_lightning")

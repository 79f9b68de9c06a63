"""The oldest release of each framework that works, and the refusal of older ones."""

import re
import sys

from shardkeep.adapters import InvalidError

# docs/install.md has the same table, and `make test-oldest` runs these releases.
OLDEST = {
    "torch": "2.4.0",
    "transformers": "4.57.0",
    "accelerate": "1.3.0",
    "peft": "0.17.0",
    "deepspeed": "0.16.0",
    "lightning": "2.5.0",
}
_OTHER_NAMES = {"pytorch-lightning": "lightning"}


def _release(version: str) -> tuple[int, ...] | None:
    """The three numbers that a version begins with, so that "2.6.0a0+abc" counts as 2.6.0."""
    found = re.match(r"v?(\d+)\.(\d+)(?:\.(\d+))?", version)
    return found and tuple(int(number or 0) for number in found.groups())


def require(distribution_name: str, version: str | None = None) -> None:
    """Raises if the program uses a release of that framework which is too old.

    By default `version` is that of the imported module, since a copy that comes first on the path
    may have no metadata. A framework that the program has not imported passes, and so does a build
    whose version names no release.
    """
    needed = OLDEST[_OTHER_NAMES.get(distribution_name, distribution_name)]
    if version is None:
        version = str(getattr(sys.modules.get(distribution_name), "__version__", ""))
    found, oldest = _release(version), _release(needed)
    if found is not None and oldest is not None and found < oldest:
        raise InvalidError(
            f"{distribution_name} {version} is too old for Shardkeep, which needs {needed} or "
            f"later. Upgrade it: pip install '{distribution_name}>={needed}'"
        )

"""Lightning is released under two names, whose classes do not mix. Either may have the Trainer."""

import importlib
from typing import Any

from shardkeep import InvalidError
from shardkeep._frameworks.versions import require

_DISTRIBUTIONS = {"lightning.pytorch": "lightning", "pytorch_lightning": "pytorch-lightning"}


def _is_absence(error: Exception) -> bool:
    return isinstance(error, ModuleNotFoundError) and error.name in ("lightning", *_DISTRIBUTIONS)


def _import_all() -> dict[str, Any]:
    """The packages that can be imported. A broken one must not stop a program of the other."""
    found, errors = {}, []
    for name in _DISTRIBUTIONS:
        try:
            found[name] = importlib.import_module(name)
        except Exception as error:
            errors.append(error)
    if not found:
        raise min(errors, key=_is_absence)
    return found


_packages = _import_all()

# A Trainer knows its checkpoint callback by its own package's class, and the program may import
# that package later. So the callback derives from the class of each.
CheckpointBase: Any = type(
    "CheckpointBase", tuple(pl.callbacks.ModelCheckpoint for pl in _packages.values()), {}
)


def _name_for(trainer: Any) -> str:
    for name, pl in _packages.items():
        if isinstance(trainer, pl.Trainer):
            return name
    raise InvalidError(f"{type(trainer).__name__} is not a Trainer of {' or '.join(_packages)}")


def package_of(trainer: Any) -> Any:
    """`lightning.pytorch` or `pytorch_lightning`, whichever `trainer` is from."""
    return _packages[_name_for(trainer)]


def require_release(trainer: Any) -> None:
    require(_DISTRIBUTIONS[_name_for(trainer)], package_of(trainer).__version__)

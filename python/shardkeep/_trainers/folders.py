"""Where a trainer's run and its steps are."""

from pathlib import Path

from shardkeep import _core
from shardkeep._base.arguments import refuse_url


def run_folder(output_dir: str | Path) -> Path:
    """The folder of the run that belongs to a trainer's output folder."""
    refuse_url("a trainer's output folder", output_dir)
    return Path(output_dir, "shardkeep")


def step_folder(run: Path, step: int) -> Path:
    return run / _core.step_folder_name(step)


def step_in(run: Path, path: Path) -> int | None:
    """The step whose folder `path` is, or None if `path` is no step of `run`."""
    may_be = path.parent == run and path.name.isascii()
    return _core.parse_step_folder_name(path.name) if may_be else None


def is_step(path: Path) -> bool:
    """Whether `path` is the folder of one checkpoint in Shardkeep's format."""
    return (path / _core.manifest_name).exists()


def is_native(path: Path) -> bool:
    """Whether `path` is the folder of a step or of a run."""
    return is_step(path) or any(
        is_step(one) for one in path.glob("*") if step_in(path, one) is not None
    )

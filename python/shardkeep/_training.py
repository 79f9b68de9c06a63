"""What the integrations with trainers have in common."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from . import _core
from ._arguments import refuse_url
from ._functions import load
from ._retention import Best

_LOAD_OPTIONS = (
    "copies",
    "guide",
    "coordinates",
    "group",
    "local",
    "node_local",
    "timeout",
    "threads",
)


def folder_in(output_dir: str | Path) -> Path:
    refuse_url("a trainer's output folder", output_dir)
    return Path(output_dir, "shardkeep")


def folder_of_step(run: Path, step: int) -> Path:
    return run / _core.step_folder_name(step)


def step_in(run: Path, path: Path) -> int | None:
    """The step whose folder `path` is, if it is one of `run`."""
    may_be = path.parent == run and path.name.isascii()
    return _core.parse_step_folder_name(path.name) if may_be else None


def is_step(path: Path) -> bool:
    """Whether it is the folder of one checkpoint in Shardkeep's format."""
    return (path / _core.manifest_name).exists()


def is_native(path: Path) -> bool:
    """Whether it is the folder of a step or a run."""
    return is_step(path) or any(
        is_step(one) for one in path.glob("*") if step_in(path, one) is not None
    )


def load_with(options: Mapping[str, Any], path: Path, state: dict[str, Any]) -> None:
    """`options` are those of a Checkpointer."""
    load(path, state, **{k: v for k, v in options.items() if k in _LOAD_OPTIONS})


def best_of(args: Any) -> Best | None:
    """The rule that tells the best step, from the TrainingArguments of either Trainer."""
    if args.metric_for_best_model is None:
        return None
    mode: Literal["min", "max"] = "max" if args.greater_is_better else "min"
    return Best("eval_" + args.metric_for_best_model.removeprefix("eval_"), 1, mode)


def retention_of(args: Any) -> dict[str, Any]:
    """As options for a Checkpointer. With no limit, all steps stay."""
    if (args.save_total_limit or 0) <= 0:
        return {}
    return {"keep": args.save_total_limit, "keep_best": best_of(args)}

"""What the integrations with trainers have in common."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from shardkeep import _core
from shardkeep._api.checkpointer import Checkpointer
from shardkeep._api.retention import Best
from shardkeep._api.save_load import load
from shardkeep._base.arguments import refuse_url
from shardkeep._base.errors import InvalidError
from shardkeep.adapters import Handler, SaveContext, Scope, register_handler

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


class _Failure:
    """In a state, it fails the save on all ranks."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class _FailureHandler(Handler):
    def save(self, context: SaveContext, name: str, node: _Failure, scope: Scope) -> None:
        raise node.error


register_handler(_Failure, _FailureHandler())


def state_from(build: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """The state to save. If this rank cannot build it, the save tells the others, at no cost."""
    try:
        return build()
    except Exception as error:
        return {"failure": _Failure(error)}


def folder_in(output_dir: str | Path) -> Path:
    refuse_url("a trainer's output folder", output_dir)
    return Path(output_dir, "shardkeep")


def check_run(output_dir: str | Path, options: Mapping[str, Any]) -> None:
    """For what would fail before the Checkpointer could tell the other ranks."""
    try:
        inspect.signature(Checkpointer).bind(folder_in(output_dir), **options)
    except TypeError as error:
        raise InvalidError(f"checkpointer= {error}") from None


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

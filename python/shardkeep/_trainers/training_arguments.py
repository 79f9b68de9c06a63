"""Reads the arguments that Hugging Face's Trainer and PaddleNLP's have in common."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

from shardkeep import Best, Error, InvalidError
from shardkeep._base.arguments import refuse_url

from .folders import run_folder
from .resume_policy import ResumeGuard, ResumeRequest
from .session import TrainingSession
from .settings import as_json

DATA_ADVICE = "set ignore_data_skip=True to begin the epoch again"
_SETTINGS = ("learning_rate", "lr_scheduler_type", "optim", "weight_decay", "seed", "data_seed")
_SCHEDULE = ("warmup_steps", "warmup_ratio", "lr_scheduler_kwargs")

# These keys of an adapter's config say how it was made or loaded, and not what it computes.
_NOT_THE_ADAPTERS = {"auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version"}


def check_order(cls: type, mixin: type) -> None:
    """A Trainer that comes before `Checkpointing` would train without it."""
    loops = [b for b in cls.__mro__ if b is mixin or {"train", "evaluate"} <= vars(b).keys()]
    if len(loops) > 1 and loops[-1] is mixin:
        raise InvalidError(f"Checkpointing must come before the Trainer in {cls.__name__}'s bases")


def best_rule(args: Any) -> Best | None:
    """The rule that tells the best step, if the arguments name a metric."""
    if args.metric_for_best_model is None:
        return None
    mode: Literal["min", "max"] = "max" if args.greater_is_better else "min"
    return Best("eval_" + args.metric_for_best_model.removeprefix("eval_"), 1, mode)


@contextlib.contextmanager
def loading_best() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise type(error)(
            f"load_best_model_at_end cannot load the best step: {error}\nThe last step is saved; "
            "to get it, resume without that option"
        ) from error


def resume_request(
    given: str | os.PathLike[str] | bool | None,
    output_dir: str,
    find_last: Callable[[], str | None],
    trainer_loads: Callable[[Path], bool],
) -> ResumeRequest:
    """The meaning of `resume_from_checkpoint=given`.

    `find_last` gives the newest of the Trainer's own checkpoints in `output_dir`. `trainer_loads`
    tells whether a checkpoint is in the Trainer's own format.
    """
    if given is None or given is False:
        return ResumeRequest(given)
    refuse_url("resume_from_checkpoint", given)
    run = run_folder(output_dir).resolve()
    if given is True or (path := Path(given).resolve()) in (run, Path(output_dir).resolve()):
        last = find_last()
        source = Path(last).resolve() if last else None
        is_own = source is not None and trainer_loads(source)
        return ResumeRequest(True, None, source, is_own, needs_checkpoint=True)
    if run_folder(path).is_dir():
        path = run_folder(path)
    return ResumeRequest.for_path(path, run, trainer_loads=trainer_loads(path))


def _guard(trainer: Any, request: ResumeRequest, samples: int | None) -> ResumeGuard:
    args, model = trainer.args, trainer.model
    values = {name: getattr(args, name, None) for name in _SETTINGS}
    settings = {name: getattr(value, "value", value) for name, value in values.items()}
    settings |= as_json({name: getattr(args, name, None) or None for name in _SCHEDULE})
    settings["samples"] = samples
    # A resume would put the stored base model in the place of another one of the same shape.
    base = str(getattr(getattr(model, "config", None), "name_or_path", None) or "")
    settings["base_model"] = Path(base).name
    adapters = getattr(model, "peft_config", {})
    settings["lora_alpha"] = [getattr(config, "lora_alpha", None) for config in adapters.values()]
    settings["adapters"] = list(adapters)
    for adapter, config in adapters.items():
        own = as_json(config.to_dict())
        settings |= {f"{adapter}.{key}": own[key] for key in own if key not in _NOT_THE_ADAPTERS}
    limits = (args.max_steps, args.num_train_epochs)
    folder = run_folder(args.output_dir)
    return ResumeGuard(
        folder, request, "resume_from_checkpoint=True", settings, limits, base_path=base
    )


def open_session(
    trainer: Any,
    request: ResumeRequest,
    options: dict[str, Any],
    *,
    snapshot_steps: int | None,
    samples: int | None,
) -> TrainingSession:
    """`options` are for the Checkpointer. `samples` is the training data's length, if known."""
    args = trainer.args
    wants_to_resume = args.save_strategy != "no" and not getattr(args, "save_only_model", False)
    if snapshot_steps is None and not wants_to_resume:
        snapshot_steps = 0
    if (args.save_total_limit or 0) > 0:
        options = {"keep": args.save_total_limit} | options
    if options.get("keep") or options.get("keep_every"):
        options = {"keep_best": best_rule(args)} | options
    return TrainingSession(
        _guard(trainer, request, samples),
        options,
        trainer_name="the Trainer",
        snapshot_steps=snapshot_steps,
        is_main_rank=trainer.is_world_process_zero(),
        saves_last_step=wants_to_resume or snapshot_steps != 0,
    )

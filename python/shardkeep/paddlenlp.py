"""Has PaddleNLP's Trainer save and resume through a Checkpointer."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardkeep._api.checkpointer import Checkpointer
from shardkeep._api.guide import Guide
from shardkeep._api.placement import Coordinates
from shardkeep._base.arguments import whole_number
from shardkeep._base.errors import Error, InvalidError
from shardkeep._data.batches import Batches
from shardkeep._distributed.ranks import together_by
from shardkeep._state import rng
from shardkeep._trainers import training

__all__ = ["Checkpointing"]

if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object


class Checkpointing(_Trainer):  # type: ignore[misc]
    """Goes before a Trainer among the bases: `class MyTrainer(Checkpointing, Trainer)`.

    `train` resumes from the run in `<output_dir>/shardkeep`, and the Trainer's saves go there.
    Every `snapshot_steps` steps it also saves to memory, and with 0 never. `checkpointer` has
    options for the Checkpointer, which override those that follow from the Trainer's arguments.
    """

    def __init__(
        self,
        *arguments: Any,
        snapshot_steps: int = 1,
        checkpointer: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self._snapshot_steps = whole_number("snapshot_steps", snapshot_steps, 0)
        self._checkpointer_options = dict(checkpointer or {})
        super().__init__(*arguments, **options)
        for option in ("enable_auto_parallel", "load_best_model_at_end"):
            if getattr(self.args, option):
                raise InvalidError(f"the Trainer's {option} is not supported with Checkpointing")

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        """With True, the Trainer would insist on a checkpoint of its own."""
        if resume_from_checkpoint is True and training.folder_in(self.args.output_dir).is_dir():
            own = any(Path(self.args.output_dir).glob("checkpoint-*"))
            resume_from_checkpoint = own or None
        return super().train(resume_from_checkpoint, *arguments, **options)

    def _inner_training_loop(
        self,
        args: Any,
        model: Any,
        loader: Any,
        batches_per_epoch: int | None,
        max_steps: int,
        epochs: int,
        steps_per_epoch: int,
        samples: int,
        resume_from_checkpoint: str | None,
        ignore_keys_for_eval: Any,
    ) -> Any:
        """By now the optimizer has its wrappers. The Trainer's own skipping of data is left out."""
        per_step = args.gradient_accumulation_steps
        with together_by(self._checkpointer_options, "the start of train"):
            training.check_run(args.output_dir, self._checkpointer_options)
            data = Batches(loader, min(per_step, batches_per_epoch or per_step))
            data._way_out = "set ignore_data_skip=True to begin the epoch again"
            data._restarts_epoch = args.ignore_data_skip
            options = _options_for(args, self.model, self._checkpointer_options)
        with Checkpointer(training.folder_in(args.output_dir), **options) as checkpointer:
            run = self._shardkeep_run = _Run(self, checkpointer, data, steps_per_epoch)
            step = run.restore()
            with together_by(options, "the Trainer's resume"):
                run.resume(step, resume_from_checkpoint)
            left = epochs - data.epoch if self.state.global_step < max_steps else 0
            sizes = (batches_per_epoch, max_steps, left, steps_per_epoch, samples)
            return super()._inner_training_loop(
                args, model, data, *sizes, None, ignore_keys_for_eval
            )

    def _maybe_log_save_evaluate(self, *arguments: Any, **options: Any) -> None:
        """Called after each step and each epoch."""
        step = self.state.global_step
        self.state.epoch = step / self._shardkeep_run.steps_per_epoch
        super()._maybe_log_save_evaluate(*arguments, **options)
        if self._snapshot_steps and step % self._snapshot_steps == 0:
            self._shardkeep_run.save(persist=False)

    def _save_checkpoint(self, model: Any, metrics: Mapping[str, Any] | None = None) -> None:
        self._shardkeep_run.save(persist=True, metrics=metrics)


def _options_for(args: Any, model: Any, given: dict[str, Any]) -> dict[str, Any]:
    options = training.retention_of(args)
    if args.tensor_parallel_degree > 1 and "guide" not in given:
        config = getattr(model, "config", None)
        kind = getattr(config, "model_type", type(model).__name__)
        try:
            options["guide"] = Guide.open(f"paddle-{kind}", config=config)
        except Error as error:
            raise InvalidError(
                f"no built-in guide says how tensor-parallel ranks hold a {kind!r}; pass "
                'checkpointer={"guide": ...}'
            ) from error
    if (options | given).get("guide") is not None:
        options["coordinates"] = Coordinates(
            tp=(args.tensor_parallel_rank, max(args.tensor_parallel_degree, 1)),
            pp=(args.pipeline_parallel_rank, max(args.pipeline_parallel_degree, 1)),
        )
    return options | given


class _Generators(rng.RNG):
    """Holds a loaded state back. Under other degrees, other ranks must draw the same numbers."""

    loaded: dict[str, Any] | None = None

    def _restore(self, state: dict[str, Any]) -> None:
        self.loaded = state

    def _derive(self, *_: Any, **__: Any) -> None:
        """They stay as the Trainer has seeded them."""


def _degrees_of(args: Any) -> list[int]:
    kinds = ("data", "sharding", "tensor", "pipeline", "sep", "context")
    return [max(getattr(args, f"{kind}_parallel_degree"), 1) for kind in kinds]


class _Run:
    """One call of `train`."""

    def __init__(
        self, trainer: Any, checkpointer: Checkpointer, data: Batches[Any], steps_per_epoch: int
    ) -> None:
        self.steps_per_epoch = steps_per_epoch
        self._trainer = trainer
        self._checkpointer = checkpointer
        self._data = data
        self._newest = (0, True)  # The step that was last saved, and whether to storage.
        self._state: dict[str, Any] = {
            "model": trainer.model,
            "optimizer": trainer.optimizer,
            "scheduler": trainer.lr_scheduler,
            "data": data,
            "rng": _Generators(),
            "degrees": _degrees_of(trainer.args),
            "best_metric": None,
        }
        if trainer.do_grad_scaling:
            self._state["scaler"] = trainer.scaler

    def restore(self) -> int | None:
        return self._checkpointer.restore(self._state)

    def resume(self, step: int | None, own_checkpoint: str | None) -> None:
        """On a new run, it goes on from `own_checkpoint`, whose tensors the Trainer has loaded."""
        trainer = self._trainer
        degrees, generators = _degrees_of(trainer.args), self._state["rng"].loaded
        if generators is not None and self._state["degrees"] == degrees:
            rng.restore(generators)
        self._state["degrees"] = degrees
        if step is None and own_checkpoint and not trainer.args.ignore_load_lr_and_optim:
            progress = json.loads(Path(own_checkpoint, "trainer_state.json").read_text())
            step, self._state["best_metric"] = progress["global_step"], progress["best_metric"]
            trainer._load_rng_state(own_checkpoint)
            epoch, done = divmod(step, self.steps_per_epoch)
            self._data._move_to(epoch, 0 if trainer.args.ignore_data_skip else done)
        trainer.state.global_step = step or 0
        trainer.state.best_metric = self._state["best_metric"]
        self._newest = (step or 0, True)

    def save(self, *, persist: bool, metrics: Mapping[str, Any] | None = None) -> None:
        step = self._trainer.state.global_step
        if (step, persist) > self._newest:
            figures: dict[str, float] = {}
            state = training.state_from(lambda: self._state_with(metrics, figures))
            self._checkpointer.save(step, state, persist, metrics=figures)
            self._newest = (step, persist)

    def _state_with(
        self, metrics: Mapping[str, Any] | None, figures: dict[str, float]
    ) -> dict[str, Any]:
        """Puts the metric that retention goes by into `figures`."""
        progress = self._trainer.state
        if metrics and (best := training.best_of(self._trainer.args)):
            metric, mode = best.metric, best.mode
            figures[metric] = value = float(metrics[metric])
            known = value if progress.best_metric is None else progress.best_metric
            progress.best_metric = (max if mode == "max" else min)(known, value)
        self._state["best_metric"] = progress.best_metric
        return self._state

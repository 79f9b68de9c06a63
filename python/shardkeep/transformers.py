"""Hugging Face's Trainer, saving and resuming through a Checkpointer."""

import contextlib
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers

from shardkeep._distributed.ranks import collectively_by
from shardkeep._trainers.session import checked_interval, load_checkpoint
from shardkeep._trainers.training_arguments import (
    check_order,
    loading_best,
    open_session,
    resume_request,
)
from shardkeep._trainers.transformers.data import position_in
from shardkeep._trainers.transformers.final_model import is_sharded, save_sharded
from shardkeep._trainers.transformers.loop import Loop
from shardkeep._trainers.transformers.objects import model_of
from shardkeep._trainers.transformers.own_checkpoints import (
    is_trainers_own,
    last_in,
    load_own_weights,
)
from shardkeep._trainers.transformers.run import Run
from shardkeep._trainers.transformers.support import check_supported, refuse

__all__ = ["Checkpointing", "Seq2SeqTrainer", "Trainer"]

if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object


class Checkpointing(_Trainer):  # type: ignore[misc]
    """Makes any subclass of `transformers.Trainer` save and resume through Shardkeep.

    Put it before the Trainer among the bases. `train` then resumes from the run in
    `<output_dir>/shardkeep`, the Trainer's saves go to that run, and the trained model goes to
    `<output_dir>/final`.

    Args:
        *arguments: The Trainer's own.
        snapshot_steps: Saves to memory every so many steps; 0 for never. By default it does so as
            often as saves take no more than 1% of the time, and never with `save_strategy="no"` or
            `save_only_model`.
        checkpointer: Options for the `Checkpointer`. They override those that follow from the
            Trainer's arguments.
        **options: The Trainer's own.

    Raises:
        InvalidError: If the Trainer's arguments ask for something that is not supported.

    Examples:
        >>> import transformers
        >>> from shardkeep.transformers import Checkpointing
        >>> class MyTrainer(Checkpointing, transformers.Trainer):
        ...     pass
    """

    def __init__(
        self,
        *arguments: Any,
        snapshot_steps: int | None = None,
        checkpointer: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self._snapshot_steps = checked_interval(snapshot_steps)
        self._checkpointer_options = dict(checkpointer or {})
        super().__init__(*arguments, **options)
        check_supported(self)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        check_order(cls, Checkpointing)

    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, *arguments: Any, **options: Any
    ) -> Any:
        """Trains as the Trainer does, but resumes the run in the output folder if there is one.

        Args:
            resume_from_checkpoint: None resumes the run, unless that is finished or had other
                settings. True resumes it in those cases too, and False insists on a new run. The
                folder of one of the run's steps rolls back to that step. Any other checkpoint is
                what a new run begins with.
            trial: Must be None, since `hyperparameter_search` is not supported.
            *arguments: The Trainer's own.
            **options: The Trainer's own.

        Returns:
            The Trainer's `TrainOutput`.

        Raises:
            InvalidError: If the folder's run may not be the one that the script means, or if the
                trained model has NaN or Inf.
            NotFoundError: If `resume_from_checkpoint` is True, and there is no checkpoint.
            Preempted: If the Checkpointer has `preempt`, and a rank has got the signal.
        """
        args = self.args
        with collectively_by(self._checkpointer_options, "the start of train"):
            if trial is not None:
                refuse("hyperparameter_search", "use the plain Trainer for the search")
            self._resume_request = resume_request(
                resume_from_checkpoint,
                args.output_dir,
                lambda: last_in(args.output_dir),
                is_trainers_own,
            )
        with contextlib.ExitStack() as exits:
            loop = exits.enter_context(Loop(self, functools.partial(self._start_run, exits)))
            output = super().train(None, None, *arguments, **options)
            loop.run.session.check_weights(self.model)
        if args.save_strategy != "no":
            self.save_model(str(Path(args.output_dir, "final")), _internal_call=True)
            self.accelerator.wait_for_everyone()
        return output

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Writes the model for `from_pretrained`. Under FSDP and ZeRO 3 nothing is gathered.

        Args:
            output_dir: The folder to write. By default it is that of the Trainer's arguments.
            _internal_call: The Trainer's own.
        """
        if not is_sharded(self):
            super().save_model(output_dir, _internal_call=_internal_call)
            return
        save_sharded(self, output_dir or self.args.output_dir)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _collectively(self, phase: str) -> contextlib.AbstractContextManager[None]:
        return collectively_by(self._checkpointer_options, f"the Trainer's {phase}")

    def _start_run(self, exits: contextlib.ExitStack[Any], loader: Any) -> Run:
        with self._collectively("look at its data"):
            data = position_in(self, loader)
        session = open_session(
            self,
            self._resume_request,
            self._checkpointer_options,
            snapshot_steps=self._snapshot_steps,
            samples=data.layout["samples"],
        )
        run = self._shardkeep_run = Run(self, exits.enter_context(session), data)
        exits.callback(delattr, self, "_shardkeep_run")
        self.callback_handler.callbacks.insert(0, run)
        exits.callback(self.remove_callback, run)
        run.resume()
        return run

    def _save_checkpoint(self, model: Any, trial: Any = None) -> None:
        self._shardkeep_run.persist()

    def _load_best_model(self) -> None:
        best = Path(self.state.best_model_checkpoint)
        if is_trainers_own(best):
            if not load_own_weights(self, best):
                super()._load_best_model()
            return
        with loading_best():
            load_checkpoint(best, {"model": model_of(self, alone=True)}, self._checkpointer_options)


class Trainer(Checkpointing, transformers.Trainer):
    """`transformers.Trainer` with `Checkpointing`, whose arguments it takes.

    Examples:
        >>> import torch, transformers
        >>> from shardkeep.transformers import Trainer
        >>> config = transformers.GPT2Config(n_embd=4, n_head=1, n_layer=1, n_positions=4)
        >>> args = transformers.TrainingArguments("out", max_steps=2, use_cpu=True)
        >>> data = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}]
        >>> trainer = Trainer(transformers.GPT2LMHeadModel(config), args, train_dataset=data)
        >>> trainer.train().global_step  # doctest: +ELLIPSIS
        {...}
        2
        >>> sk.open("out/shardkeep").step
        2
    """


class Seq2SeqTrainer(Checkpointing, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer` with `Checkpointing`, whose arguments it takes.

    Examples:
        >>> import transformers
        >>> from shardkeep.transformers import Seq2SeqTrainer
        >>> config = transformers.T5Config(vocab_size=8, d_model=4, d_ff=4, num_layers=1)
        >>> model = transformers.T5ForConditionalGeneration(config)
        >>> args = transformers.Seq2SeqTrainingArguments("out", use_cpu=True)
        >>> trainer = Seq2SeqTrainer(model, args, snapshot_steps=10)
    """

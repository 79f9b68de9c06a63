"""PaddleNLP's Trainer and AutoTrainer, saving and resuming through a Checkpointer."""

import contextlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from shardkeep import Batches, InvalidError
from shardkeep._distributed.ranks import collectively_by
from shardkeep._trainers.paddlenlp import auto, own_checkpoints
from shardkeep._trainers.paddlenlp.layout import parallelism_options
from shardkeep._trainers.paddlenlp.length import Length, stretch_schedule
from shardkeep._trainers.paddlenlp.objects import Objects
from shardkeep._trainers.paddlenlp.progress import log_entry
from shardkeep._trainers.paddlenlp.run import Run
from shardkeep._trainers.patches import Patches
from shardkeep._trainers.session import checked_interval
from shardkeep._trainers.training_arguments import (
    DATA_ADVICE,
    check_order,
    open_session,
    resume_request,
)

__all__ = ["Checkpointing"]

if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object


class Checkpointing(_Trainer):  # type: ignore[misc]
    """Makes any subclass of `paddlenlp.trainer.Trainer` save and resume through Shardkeep.

    Put it before the Trainer, or before `AutoTrainer`, among the bases. `train` then resumes from
    the run in `<output_dir>/shardkeep`, and the Trainer's saves go to that run.

    Args:
        *arguments: The Trainer's own.
        snapshot_steps: Saves to memory every so many steps; 0 for never. By default it does so as
            often as saves take no more than 1% of the time, and never with `save_strategy="no"`.
        checkpointer: Options for the `Checkpointer`. They override those that follow from the
            Trainer's arguments.
        **options: The Trainer's own.

    Raises:
        InvalidError: With `enable_auto_parallel` in a class that is no `AutoTrainer`.

    Examples:
        >>> from paddlenlp.trainer import Trainer
        >>> from shardkeep.paddlenlp import Checkpointing
        >>> class MyTrainer(Checkpointing, Trainer):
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
        self._made_scheduler = None  # One that the script has given keeps its length.
        super().__init__(*arguments, **options)
        auto.check_kind(self)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        check_order(cls, Checkpointing)

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        """Trains as the Trainer does, but resumes the run in the output folder if there is one.

        Args:
            resume_from_checkpoint: None resumes the run, unless that is finished or had other
                settings. True resumes it in those cases too, and False insists on a new run. The
                folder of one of the run's steps rolls back to that step. Any other checkpoint is
                what a new run begins with.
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
        with collectively_by(self._checkpointer_options, "the start of train"):
            request = self._resume_request = resume_request(
                own_checkpoints.agreed(resume_from_checkpoint),
                self.args.output_dir,
                lambda: own_checkpoints.last_in(self.args),
                own_checkpoints.is_own,
            )
            is_native = request.source and not request.trainer_loads_source
            if is_native and self.args.ignore_load_lr_and_optim:
                raise InvalidError(
                    "ignore_load_lr_and_optim is only for the Trainer's own checkpoints. To begin "
                    f"from the weights in {str(request.source)!r}, load them with sk.load"
                )
            source = request.source if request.trainer_loads_source else None
            is_its_own = source and own_checkpoints.trainer_loads(source, self.args)
        return super().train(str(source) if is_its_own else None, *arguments, **options)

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
        """Resumes here, where the optimizer has its wrappers. `Batches` skips the data."""
        patches, per_step = Patches(), args.gradient_accumulation_steps
        with contextlib.ExitStack() as stack:
            stack.callback(patches.undo)
            stack.callback(setattr, args, "load_best_model_at_end", args.load_best_model_at_end)
            with collectively_by(self._checkpointer_options, "the set-up of the Trainer's loop"):
                if args.enable_auto_parallel:
                    data = auto.wrap_early(self, model, loader, patches)
                else:
                    loader = data = Batches(loader, min(per_step, batches_per_epoch or per_step))
                data._advice = DATA_ADVICE
                data._restarts_epoch = args.ignore_data_skip
                options = parallelism_options(args, self.model, self._checkpointer_options)
                count = None if batches_per_epoch is None else len(self.train_dataset)
                steps = data._sizes()["steps"] or steps_per_epoch
                length = Length(args, steps, steps_per_epoch, max_steps, epochs)
            request, every = self._resume_request, self._snapshot_steps
            session = stack.enter_context(
                open_session(self, request, options, snapshot_steps=every, samples=count)
            )
            run = self._shardkeep_run = Run(self, session, data, length)
            run.resume()
            run.add_hooks(patches)
            if length.max_steps != max_steps and self.lr_scheduler is self._made_scheduler:
                stretch_schedule(self, length.max_steps)
            sizes = (
                batches_per_epoch,
                length.max_steps,
                run.epochs_left(),
                steps_per_epoch,
                samples,
            )
            output = super()._inner_training_loop(
                args, model, loader, *sizes, None, ignore_keys_for_eval
            )
        session.check_weights(Objects(self).state["model"])
        return output

    def create_scheduler(self, num_training_steps: int) -> Any:
        """Does what the Trainer's does."""
        is_new = self.lr_scheduler is None
        made = super().create_scheduler(num_training_steps)
        self._made_scheduler = self._made_scheduler or (self.lr_scheduler if is_new else None)
        return made

    def log(self, logs: dict[str, Any], **options: Any) -> None:
        """Logs as the Trainer does, and adds to `state.log_history`, which the Trainer empties."""
        history = self.state.log_history
        super().log(logs, **options)
        if self.state.log_history is not history:
            history += self.state.log_history or [log_entry(logs, self.state.global_step)]
            self.state.log_history = history

    def _maybe_log_save_evaluate(self, tr_loss: Any, *arguments: Any, **options: Any) -> None:
        """The Trainer calls this after each step, and again at the end of each epoch."""
        self._shardkeep_run.begin_pause(tr_loss)
        super()._maybe_log_save_evaluate(tr_loss, *arguments, **options)
        self._shardkeep_run.end_pause()

    def _save_checkpoint(self, model: Any, metrics: Mapping[str, Any] | None = None) -> None:
        self._shardkeep_run.persist(metrics)

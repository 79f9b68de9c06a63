"""Steers the Trainer's loop, so that each of its epochs is the rest of the run's current one."""

import logging
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

from shardkeep._trainers.patches import Patches

from .run import Run

_TRAINERS_LOG = logging.getLogger("transformers.trainer")


class Loop:
    """Stands in for the training loader, which the loop asks only for its length and its batches.

    Newer Trainers have a method for one epoch, and get it there. Older ones have their whole loop
    in one method, and get it from `get_train_dataloader`.
    """

    def __init__(self, trainer: Any, start: Callable[[Any], Run]) -> None:
        """`start` gets the loader, once the model has its wrappers, and resumes the run."""
        self._trainer, self._start = trainer, start
        self.run: Run
        self._loader: Any = None
        self._epochs = 0  # As the Trainer has worked them out.
        self._is_empty = False  # Whether this epoch has nothing left but the events at its end.
        self._repeats_end = False  # Whether even those are done.
        self._is_at_end = False
        self._patches = Patches()

    def __enter__(self) -> "Loop":
        trainer, around = self._trainer, self._patches.around
        if hasattr(trainer, "_run_epoch"):
            around(trainer, "_run_epoch", self._run_epoch)
        else:
            around(trainer, "get_train_dataloader", self._stand_in)
        around(trainer, "set_initial_training_values", self._initial_values)
        around(trainer, "_maybe_log_save_evaluate", self._pause)
        around(trainer.callback_handler, "on_train_begin", self._begin)
        around(trainer.callback_handler, "on_epoch_end", self._end_epoch)
        around(trainer.callback_handler, "on_train_end", self._end)
        _TRAINERS_LOG.addFilter(self._is_worth_logging)
        return self

    def __exit__(self, *_: object) -> None:
        _TRAINERS_LOG.removeFilter(self._is_worth_logging)
        self._patches.undo()

    def _is_worth_logging(self, _record: logging.LogRecord) -> bool:
        """The Trainer warns of an epoch with no batch."""
        return not self._is_empty

    def _stand_in(self, get_loader: Callable[[], Any]) -> Any:
        if self._loader is not None:  # The program asks for it.
            return get_loader()
        self._loader = get_loader()
        return self

    def _initial_values(self, method: Any, args: Any, loader: Any, *others: Any) -> tuple[Any, ...]:
        """With `max_steps`, a resumed run may touch more epochs than the Trainer has reckoned."""
        self._epochs, *rest = method(args, self._loader if loader is self else loader, *others)
        return sys.maxsize if args.max_steps > 0 else self._epochs, *rest

    def _begin(self, on_train_begin: Any, args: Any, *_: Any) -> Any:
        trainer, handler = self._trainer, self._trainer.callback_handler
        if handler.train_dataloader is self:
            handler.train_dataloader = self._loader
        trainer.state.num_train_epochs = self._epochs
        self.run = self._start(handler.train_dataloader)
        state = trainer.state
        trainer._globalstep_last_logged = trainer._initial_global_step = state.global_step
        trainer._initial_num_input_tokens_seen = state.num_input_tokens_seen
        return on_train_begin(args, state, trainer.control)

    def __len__(self) -> int:
        return 1 if self.run.is_finished() else self.run.data.batches_left() or 1

    def __iter__(self) -> Iterator[Any]:
        run = self.run
        run.begin_epoch()
        was_finished = run.is_finished()
        batches = None if was_finished else run.data.open()
        self._is_empty, self._repeats_end = batches is None, was_finished and run.has_ended
        return iter(()) if batches is None else batches

    def _run_epoch(self, method: Any, **given: Any) -> None:
        self.run.take_unlogged(self._trainer._tr_loss)
        given |= {"epoch": self.run.data.epoch, "train_dataloader": self}
        if self.run.is_finished() or self.run.data.batches_left() is not None:
            steps = math.ceil(len(self) / self._trainer.args.gradient_accumulation_steps)
            given |= {"steps_in_epoch": len(self), "num_update_steps_per_epoch": steps}
        method(**given)

    def _end_epoch(self, on_epoch_end: Any, args: Any, state: Any, control: Any) -> Any:
        self._is_at_end = True
        if self._is_empty:  # The Trainer would take that for the end of the data.
            self._is_empty, control.should_training_stop = False, self.run.is_finished()
        return control if self._repeats_end else on_epoch_end(args, state, control)

    def _pause(self, log_save_evaluate: Any, loss: Any, *arguments: Any, **options: Any) -> None:
        run, trainer = self.run, self._trainer
        run.take_unlogged(loss)
        if not self._repeats_end:
            evaluates = trainer.control.should_evaluate
            run.begin_pause()
            log_save_evaluate(loss, *arguments, **options)
            run.end_pause(has_evaluated=evaluates)
        if self._is_at_end and (trainer.control.should_training_stop or run.is_finished()):
            trainer.control.should_training_stop = True
            run.close()  # The Trainer goes on to load the best step, and to prune its own.
        self._is_at_end = False

    def _end(self, on_train_end: Any, *arguments: Any) -> Any:
        self.run.close()
        return on_train_end(*arguments)

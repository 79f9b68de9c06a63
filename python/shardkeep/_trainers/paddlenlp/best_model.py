"""`load_best_model_at_end`, for which the Trainer's loop has no hook."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from shardkeep import InvalidError
from shardkeep._trainers.patches import Patches
from shardkeep._trainers.session import TrainingSession
from shardkeep._trainers.training_arguments import loading_best

from .objects import Objects
from .own_checkpoints import trainer_loads


class BestModel:
    """Hides the option from the loop, unless that can load the best checkpoint itself."""

    def __init__(self, trainer: Any, session: TrainingSession) -> None:
        self._trainer = trainer
        self._session = session
        self._is_wanted = trainer.args.load_best_model_at_end

    def add_hooks(self, patches: Patches) -> None:
        patches.around(self._trainer.callback_handler, "on_train_begin", self._begin)
        patches.around(self._trainer.callback_handler, "on_train_end", self._end)

    def set(self, score: float | None, folder: str | None) -> None:
        state, args = self._trainer.state, self._trainer.args
        state.best_metric, state.best_model_checkpoint = score, folder
        is_step = folder is None or Path(folder).parent == self._session.guard.folder
        args.load_best_model_at_end = (
            self._is_wanted and not is_step and trainer_loads(Path(folder or ""), args)
        )

    def _begin(self, event: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        control = event(*arguments, **options)  # Early stopping asks for the option here.
        self.set(self._trainer.state.best_metric, self._trainer.state.best_model_checkpoint)
        return control

    def _end(self, event: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self._session.close()
        state, args = self._trainer.state, self._trainer.args
        is_loaded, args.load_best_model_at_end = args.load_best_model_at_end, self._is_wanted
        if self._is_wanted and not is_loaded and state.best_metric is not None:
            objects = Objects(self._trainer)
            with loading_best():
                if state.best_model_checkpoint is None:
                    raise InvalidError(f"the run does not say which has had {state.best_metric}")
                self._session.load(Path(state.best_model_checkpoint), objects.state, only="model")
            objects.hand_back()
        return event(*arguments, **options)

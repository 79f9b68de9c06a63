"""The Trainer's state and that of its callbacks. As in its own checkpoints, rank 0's counts."""

import json
from pathlib import Path
from typing import Any

from transformers import EarlyStoppingCallback
from transformers.trainer_callback import ExportableState

from shardkeep._state.classes import refuse_unbuildable
from shardkeep._trainers.history import History, best_from, best_in

# The other fields follow from the arguments.
_FIELDS = (
    "epoch",
    "global_step",
    "num_input_tokens_seen",
    "total_flos",
    "best_metric",
    "best_global_step",
    "best_model_checkpoint",
)


class Progress:
    def __init__(self, trainer: Any, folder: Path) -> None:
        self._trainer = trainer
        self._folder = folder
        self._history = History()

    def _callbacks(self) -> dict[str, list[Any]]:
        by_class: dict[str, list[Any]] = {}
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, ExportableState):
                by_class.setdefault(type(callback).__name__, []).append(callback)
        return by_class

    def record(self) -> dict[str, Any]:
        state = self._trainer.state
        record = {field: getattr(state, field) for field in _FIELDS}
        record["best_model_checkpoint"] = best_in(self._folder, state.best_model_checkpoint)
        record["log_history"] = self._history.encode(state.log_history)
        record["stateful_callbacks"] = {
            name: [callback.state() for callback in callbacks]
            for name, callbacks in self._callbacks().items()
        }
        refuse_unbuildable("trainer", record)
        return record

    def resume(self, record: dict[str, Any], run: Path) -> None:
        """`run` is the folder of the run that has saved the record."""
        history = History.decode(record["log_history"])
        best = best_from(run, record["best_model_checkpoint"])
        self._take(record | {"log_history": history, "best_model_checkpoint": best})

    def resume_from_own(self, checkpoint: Path) -> int:
        """Returns the `max_steps` of the job that has saved it."""
        record = json.loads((checkpoint / "trainer_state.json").read_text())
        record["stateful_callbacks"] = {
            name: states if isinstance(states, list) else [states]
            for name, states in record.get("stateful_callbacks", {}).items()
            if name != "TrainerControl"
        }
        self._take(record)
        return int(record["max_steps"])

    def _take(self, record: dict[str, Any]) -> None:
        for field in (*_FIELDS, "log_history", "stateful_callbacks"):
            if field in record:
                setattr(self._trainer.state, field, record[field])
        self._trainer._load_callback_state()  # It makes new ones, if the arguments say so.
        self.set_callbacks()

    def set_callbacks(self) -> None:
        """Their attributes become the restored ones. Their arguments stay the script's."""
        stored = self._trainer.state.stateful_callbacks
        for name, callbacks in self._callbacks().items():
            for callback, state in zip(callbacks, stored.get(name, ()), strict=False):
                for attribute, value in state.get("attributes", {}).items():
                    setattr(callback, attribute, value)

    def has_stopped_early(self) -> bool:
        return any(
            callback.early_stopping_patience_counter >= max(callback.early_stopping_patience, 1)
            for callback in self._trainer.callback_handler.callbacks
            if isinstance(callback, EarlyStoppingCallback)
        )

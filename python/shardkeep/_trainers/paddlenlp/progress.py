"""The Trainer's state, log and early stopping. As in its own checkpoints, rank 0's count."""

from pathlib import Path
from typing import Any

from shardkeep._trainers.history import History, best_from, best_in

_COUNTS = ("_skip_global_steps", "_skip_steps_since_last_logged")
_PATIENCE = "early_stopping_patience_counter"


class Progress:
    def __init__(self, trainer: Any, folder: Path) -> None:
        self._trainer = trainer
        self._folder = folder
        self._history = History()
        self._loss: Any = None  # The Trainer's sum of the losses since its last log.
        self._earlier_total = 0.0  # These two wait for the loop, which begins by resetting its own.
        self._unlogged: dict[str, Any] | None = None

    def _stoppers(self) -> list[Any]:
        return [c for c in self._trainer.callback_handler.callbacks if hasattr(c, _PATIENCE)]

    def has_stopped_early(self) -> bool:
        return any(
            getattr(one, _PATIENCE) >= max(one.early_stopping_patience, 1)
            for one in self._stoppers()
        )

    def record(self) -> dict[str, Any]:
        trainer, state = self._trainer, self._trainer.state
        return {
            "best_model_checkpoint": best_in(self._folder, state.best_model_checkpoint),
            "log_history": self._history.encode(state.log_history),
            "total_flos": state.total_flos,
            "total_loss": float(trainer._total_loss_scalar),
            "counts": [getattr(trainer, name) for name in _COUNTS],
            "patience": [getattr(one, _PATIENCE) for one in self._stoppers()],
        }

    def unlogged(self) -> dict[str, Any]:
        """This rank's own losses since the last log."""
        loss = float(self._trainer._get_item_from_loss(self._loss))
        return {"loss": loss, "since": self._trainer._globalstep_last_logged}

    def resume(self, record: dict[str, Any], unlogged: dict[str, Any] | None, run: Path) -> None:
        """`run` is the folder of the run that has saved the record."""
        trainer, state = self._trainer, self._trainer.state
        state.best_model_checkpoint = best_from(run, record["best_model_checkpoint"])
        state.log_history = History.decode(record["log_history"])
        state.total_flos = record["total_flos"]
        self._earlier_total, self._unlogged = record["total_loss"], unlogged
        for name, count in zip(_COUNTS, record["counts"], strict=True):
            setattr(trainer, name, count)
        if unlogged is None:
            trainer._skip_steps_since_last_logged = 0
        for one, count in zip(self._stoppers(), record["patience"], strict=False):
            setattr(one, _PATIENCE, count)

    def resume_from_own(self, own: dict[str, Any]) -> None:
        for field in ("global_step", "best_metric", "best_model_checkpoint", "log_history"):
            if own.get(field) is not None:
                setattr(self._trainer.state, field, own[field])

    def take_loss(self, loss: Any) -> None:
        """Notes the Trainer's sum of losses, and adds those that were restored."""
        trainer, self._loss = self._trainer, loss
        trainer._total_loss_scalar += self._earlier_total
        unlogged, self._unlogged, self._earlier_total = self._unlogged, None, 0.0
        if unlogged is not None:
            trainer._globalstep_last_logged = unlogged["since"]
            if loss._is_initialized():
                local = loss._local_value() if loss.is_dist() else loss
                local.scale_(1, unlogged["loss"])


def log_entry(logs: dict[str, Any], step: int) -> dict[str, Any]:
    """The numbers and the text of one log. A script may also log what no checkpoint can keep."""
    plain = {k: v.item() if getattr(v, "shape", 0) in ((), [], [1]) else v for k, v in logs.items()}
    return {k: v for k, v in plain.items() if isinstance(v, int | float | str)} | {"step": step}

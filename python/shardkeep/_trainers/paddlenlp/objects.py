"""The Trainer's model, optimizer, scheduler and scaler, as a state has them."""

from typing import Any


class Objects:
    def __init__(self, trainer: Any) -> None:
        self.state = {
            "model": trainer.model,
            "optimizer": trainer.optimizer,
            "scheduler": trainer.lr_scheduler,
        }
        if trainer.do_grad_scaling:
            self.state["scaler"] = trainer.scaler
        self._graph = None
        if trainer.args.enable_auto_parallel and trainer.args.to_static:
            from .static_graph import StaticGraph  # It imports Paddle.

            self._graph = StaticGraph(trainer)
            self.state |= {"model": self._graph.model, "optimizer": self._graph.optimizer}

    def hand_back(self) -> None:
        """After a load. A static graph may have given copies."""
        if self._graph is not None:
            self._graph.hand_back()

"""The handler for a `torch.Generator` that a program has made."""

from typing import Any

import torch

from shardkeep.adapters import GeneratorHandler


class TorchGeneratorHandler(GeneratorHandler):
    def capture(self, node: torch.Generator) -> Any:
        return {"device": node.device.type, "state": node.get_state().numpy().tobytes()}

    def restore(self, node: torch.Generator, state: Any) -> None:
        if state["device"] != node.device.type:
            raise ValueError(f"it is for {node.device.type}, and was saved for {state['device']}")
        node.set_state(torch.frombuffer(bytearray(state["state"]), dtype=torch.uint8))

    def build(self, state: Any) -> torch.Generator:
        self.restore(made := torch.Generator(state["device"]), state)
        return made

    def seed(self, node: torch.Generator, number: int) -> None:
        node.manual_seed(number)

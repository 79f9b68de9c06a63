"""The adapter for DeepSpeed's engine. It is imported only once the program has imported that."""

import sys

from shardkeep._state.nodes import Handling, Node

from . import engine


def handling_of(kind: type) -> Handling | None:
    base = getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", ())
    if issubclass(kind, base):
        return Handling(Node.ADAPTED, save=engine.save, load=engine.load)
    return None

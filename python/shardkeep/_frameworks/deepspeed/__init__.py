"""The adapter for DeepSpeed's engine. It is imported only once the program has imported that."""

from shardkeep._frameworks.versions import require
from shardkeep.adapters import Framework, Handler

from . import engine


class DeepSpeed(Framework):
    def handler_for(self, cls: type) -> Handler | None:
        if not engine.is_engine_class(cls):
            return None
        require("deepspeed")
        return engine.EngineHandler()

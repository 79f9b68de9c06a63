"""The adapter for DeepSpeed's engine. It is imported only once the program has imported that."""

from shardkeep.adapters import Framework, Handler

from . import engine


class DeepSpeed(Framework):
    def handler_for(self, cls: type) -> Handler | None:
        return engine.EngineHandler() if engine.is_engine_class(cls) else None

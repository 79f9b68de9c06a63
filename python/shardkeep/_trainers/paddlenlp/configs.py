"""The configs of PaddleNLP's models: what a run records of them, and what tells two runs apart."""

import json
import re
from dataclasses import dataclass
from typing import Any

from shardkeep._trainers.settings import as_json
from shardkeep.adapters import Handler, SaveContext, Scope, register_handler

# These change what a model computes, and not its shapes. A config also has the parallel layout and
# whatever the script has put there.
_OF_THE_MODEL = re.compile(
    r"rope_(?!fusion).*|.*_norm_eps.*|hidden_act|alibi|num_.*_heads|.*sliding_window"
)
_OF_THE_ADAPTER = ("lora_alpha", "rslora", "lora_plus_scale", "lora_dropout")


def settings_of(model: Any) -> dict[str, Any]:
    config, adapter = getattr(model, "config", None), getattr(model, "lora_config", None)
    own = vars(config).items() if hasattr(config, "to_json_string") else ()
    settings = {f"config.{key}": value for key, value in own if _OF_THE_MODEL.fullmatch(key)}
    settings |= {f"lora.{k}": getattr(adapter, k) for k in _OF_THE_ADAPTER if hasattr(adapter, k)}
    return as_json(settings)


@dataclass
class ConfigFile:
    """Stands in a state for the model's config.json, which a conversion then writes."""

    text: bytes

    @classmethod
    def of(cls, model: Any) -> "ConfigFile | None":
        """It is None for an adapter, and for a layer that is no pretrained model."""
        if not any(kind.__name__ == "PretrainedModel" for kind in type(model).__mro__):
            return None
        config = json.loads(model.config.to_json_string(saving_file=True))
        config = {key: value for key, value in config.items() if "_parallel_" not in key}
        config["tie_word_embeddings"] = bool(model.config.tie_word_embeddings)
        name = re.sub(r"(Pipe|3DAuto|Auto|Net)$", "", type(model).__name__)
        config["architectures"] = config.get("architectures") or [name]
        return cls(json.dumps(config, indent=2).encode() + b"\n")


class _Handler(Handler):
    def save(self, context: SaveContext, name: str, node: ConfigFile, scope: Scope) -> None:
        context.attach("model/", {"config.json": node.text})


register_handler(ConfigFile, _Handler())

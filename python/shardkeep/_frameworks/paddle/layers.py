"""A layer's tensors, under structured names without the prefixes of wrappers."""

import re
from typing import Any

import paddle

from shardkeep.adapters import InvalidError, Scope, names_under

from .tensors import Weight
from .wrapping import class_names

# These keep a layer as `_layers`.
_WRAPPERS = frozenset({"DataParallel", "MetaParallelBase", "MixPrecisionLayer"})
_REFUSED = {
    "GroupShardedStage2": "sharding stage 2",
    "GroupShardedStage3": "sharding stage 3",
    "FullyShard": "sharding stage 3",
}
_STATISTICS = ("_mean", "_variance")  # Paddle's batch norms have these as frozen parameters.
_IN_CHUNK = re.compile(r"(\d+)\.(\d+)\.(.*)")


def _is_wrapper(layer: Any) -> bool:
    return not _WRAPPERS.isdisjoint(class_names(type(layer)))


def _unwrapped(layer: Any, key: str) -> str:
    kept = []
    for part in key.split("."):
        if part != "_layers" or not _is_wrapper(layer):
            kept.append(part)
        layer = getattr(layer, "_sub_layers", {}).get(part)
    return ".".join(kept)


def _without_chunks(state_dict: dict[str, Any]) -> dict[str, Any]:
    """Virtual stages count their layers within chunks, and name shared layers there once more."""
    shared = {id(tensor) for key, tensor in state_dict.items() if key.startswith("shared_layers.")}
    flat = {}
    for key, tensor in state_dict.items():
        if id(tensor) in shared and key[0].isdigit():
            continue
        found = _IN_CHUNK.fullmatch(key)
        flat[f"{int(found[1]) + int(found[2])}.{found[3]}" if found else key] = tensor
    return flat


class Contents:
    """A layer's state_dict, with each entry's name and scope."""

    def __init__(self, name: str, layer: Any, scope: Scope) -> None:
        while _is_wrapper(layer):
            layer = layer._layers
        self._layer = layer
        self._own: set[int] = set()
        self._buffers: dict[int, Scope] = {}
        hooks = self._survey(name)
        # The hook of amp.decorate's save_dtype gives cast copies.
        only_casts = hooks and all("StateDictHook" in class_names(type(hook)) for hook in hooks)
        named = self._state_dict = (
            layer.state_dict(use_hook=False) if only_casts else layer.state_dict()
        )
        if any(type(sub).__name__ == "PipelineLayerChunk" for sub in layer._sub_layers.values()):
            named = _without_chunks(named)
        keys = [_unwrapped(layer, key) if "_layers." in key else key for key in named]
        self.weights = [
            Weight(entry, tensor, max(scope, self._buffers.get(id(tensor), scope)))
            for entry, tensor in zip(names_under(name + "/", keys), named.values(), strict=True)
        ]
        for weight in self.weights:
            if not isinstance(weight.tensor, paddle.Tensor):
                raise InvalidError(
                    f"{weight.name!r} is a {type(weight.tensor).__name__}, but a layer's "
                    "state_dict may have only tensors of Paddle's dynamic mode"
                )
            if hasattr(weight.tensor, "fw_storage"):
                raise InvalidError(f"{name!r} is under sharding stage 3, which is not supported")

    def _survey(self, name: str) -> list[Any]:
        """Notes the tensors of all sublayers, and returns their state_dict hooks."""
        hooks: list[Any] = []
        layers = [self._layer]
        for layer in layers:
            for kind in _REFUSED.keys() & class_names(type(layer)):
                raise InvalidError(
                    f"{name!r} is under {_REFUSED[kind]} ({kind}), which is not supported"
                )
            hooks += layer._state_dict_hooks.values()
            parameters = layer._parameters
            self._own.update(map(id, parameters.values()))
            self._buffers |= dict.fromkeys(map(id, layer._buffers.values()), Scope.COPIES)
            for held in (parameters, layer._buffers):
                self._buffers |= {id(held[key]): Scope.BUFFER for key in _STATISTICS if key in held}
            layers += (sub for sub in layer._sub_layers.values() if sub is not None)
        return hooks

    def hand_back(self) -> None:
        """After a load. A state_dict of the program's own may have given copies."""
        own = self._own | self._buffers.keys()
        if any(id(weight.tensor) not in own for weight in self.weights):
            self._layer.set_state_dict(self._state_dict)

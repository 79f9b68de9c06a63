"""A layer's tensors, under structured names without the prefixes of wrappers."""

import re
from typing import Any

import paddle

from shardkeep.adapters import InvalidError, Scope, names_under

from .classes import class_names
from .slices import STAGE_3, Slice, is_sliced, slice_of, wrappers_of
from .tensors import Weight
from .wrapping import await_device

_STAGE_2 = "GroupShardedStage2"
# Each with the attribute that has its layer.
_WRAPPERS = {
    "DataParallel": "_layers",
    "MetaParallelBase": "_layers",
    "MixPrecisionLayer": "_layers",
    _STAGE_2: "_layer",
    STAGE_3: "_layer",
}
_STATISTICS = ("_mean", "_variance")  # Paddle's batch norms have these as frozen parameters.
_IN_CHUNK = re.compile(r"(\d+)\.(\d+)\.(.*)")


def _wrapped_as(layer: Any) -> str | None:
    return next((_WRAPPERS[kind] for kind in class_names(type(layer)) if kind in _WRAPPERS), None)


def _unwrapped(layer: Any, key: str) -> str:
    kept = []
    for part in key.split("."):
        if part != _wrapped_as(layer):
            kept.append(part)
        layer = getattr(layer, "_sub_layers", {}).get(part)
    return ".".join(kept)


def _offloaded(name: str, stage: int) -> InvalidError:
    return InvalidError(
        f"{name!r} is under sharding stage {stage} with offload, which is not supported"
    )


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
        layers = [layer]
        while inside := _wrapped_as(layer):
            layer = getattr(layer, inside)
        self.layers = layers  # With all sublayers.
        self._layer = layer
        self._own: set[int] = set()
        self.buffers: dict[int, Scope] = {}  # By id. A batch norm's statistics count too.
        hooks = self._survey(name, layers)
        # The hook of amp.decorate's save_dtype gives cast copies.
        only_casts = hooks and all("StateDictHook" in class_names(type(hook)) for hook in hooks)
        named = self._state_dict = (
            layer.state_dict(use_hook=False) if only_casts else layer.state_dict()
        )
        if any(type(sub).__name__ == "PipelineLayerChunk" for sub in layer._sub_layers.values()):
            named = _without_chunks(named)
        keys = [_unwrapped(layer, key) if "_layer" in key else key for key in named]
        self.weights = [
            Weight(entry, tensor, max(scope, self.buffers.get(id(tensor), scope)))
            for entry, tensor in zip(names_under(name + "/", keys), named.values(), strict=True)
        ]
        for weight in self.weights:
            if not isinstance(weight.tensor, paddle.Tensor):
                raise InvalidError(
                    f"{weight.name!r} is a {type(weight.tensor).__name__}, but a layer's "
                    "state_dict may have only tensors of Paddle's dynamic mode"
                )
        self.slices = self._slices(name, layers)

    def _slices(self, name: str, layers: list[Any]) -> dict[int, Slice]:
        """Under sharding stage 3, this rank's slices, by the id of their parameter."""
        if not (sliced := [w for w in self.weights if is_sliced(w.tensor)]):
            return {}
        wrappers = wrappers_of(layers)
        if any(wrapper._offload for wrapper in wrappers):
            raise _offloaded(name, 3)
        if self._has_copies():
            raise InvalidError(
                f"{name!r} has a state_dict with tensors that are not its own, which is not "
                "supported under sharding stage 3"
            )
        return {id(w.tensor): slice_of(w.name, w.tensor, wrappers) for w in sliced}

    def _survey(self, name: str, layers: list[Any]) -> list[Any]:
        """Adds all sublayers to `layers`, notes their tensors, and returns the state_dict hooks."""
        hooks: list[Any] = []
        for layer in layers:
            kinds = class_names(type(layer))
            if "FullyShard" in kinds:
                raise InvalidError(f"{name!r} is under FullyShard, which is not supported")
            if (_STAGE_2 in kinds or STAGE_3 in kinds) and layer._offload:
                raise _offloaded(name, 2 if _STAGE_2 in kinds else 3)
            if _STAGE_2 in kinds and any(o._broadcast_overlap for o in layer._sharding_optimizers):
                await_device()
            hooks += layer._state_dict_hooks.values()
            parameters = layer._parameters
            self._own.update(map(id, parameters.values()))
            self.buffers |= dict.fromkeys(map(id, layer._buffers.values()), Scope.COPIES)
            for held in (parameters, layer._buffers):
                self.buffers |= {id(held[key]): Scope.BUFFER for key in _STATISTICS if key in held}
            layers += (sub for sub in layer._sub_layers.values() if sub is not None)
        return hooks

    def _has_copies(self) -> bool:
        own = self._own | self.buffers.keys()
        return any(id(weight.tensor) not in own for weight in self.weights)

    def hand_back(self) -> None:
        """After a load. A state_dict of the program's own may have given copies."""
        if self._has_copies():
            self._layer.set_state_dict(self._state_dict)

"""The layers of bitsandbytes, whose weights mean nothing without what they keep beside them."""

import json
import sys
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch

from shardkeep.adapters import (
    Finish,
    InvalidError,
    LoadContext,
    SaveContext,
    Scope,
    escape,
    or_else,
)

from .wrappers import prefixed_modules

_PACKED = ".quant_state."  # In the name of the tensor that has a state's settings, as JSON.


class _Weight(NamedTuple):
    """A 4-bit weight."""

    key: str
    codes: Any  # None where FSDP has taken the parameter away.
    states: list[Any]  # Its QuantState, as the parameter and as the layer has it.
    entries: dict[str, torch.Tensor]


def _weights_in(root: torch.nn.Module) -> list[_Weight]:
    kind = sys.modules["bitsandbytes.functional"].QuantState
    weights, modules = [], dict(prefixed_modules(root))
    for prefix, module in modules.items():
        if "quant_state" not in vars(module):
            continue
        key, codes = prefix + "weight", getattr(module, "weight", None)
        owner, is_parametrized, rest = prefix.rpartition("parametrizations.")
        if is_parametrized:
            key = owner + (attribute := rest.partition(".")[0])
            codes = modules[f"{owner}parametrizations.{attribute}."].original
        found = (getattr(holder, "quant_state", None) for holder in (codes, module))
        if states := [state for state in found if isinstance(state, kind)]:
            parts = states[0].as_dict(packed=True).items()
            weights.append(_Weight(key, codes, states, {f"{key}.{k}": x for k, x in parts}))
    return weights


class Quantized:
    """The quantized layers of the first of `modules`, which has the others.

    Attributes:
        keys: The names in the model that are saved and loaded here, and not as its other entries.
    """

    def __init__(self, name: str, modules: list[torch.nn.Module]) -> None:
        self._name = name
        self._weights: list[_Weight] = []
        self._int8: dict[str, Any] = {}
        if (layers := sys.modules.get("bitsandbytes.nn.modules")) is not None:
            if any("quant_state" in vars(module) for module in modules):
                self._weights = _weights_in(modules[0])
            if any(issubclass(kind, layers.Linear8bitLt) for kind in set(map(type, modules))):
                found = prefixed_modules(modules[0])
                self._int8 = {k: x for k, x in found if isinstance(x, layers.Linear8bitLt)}
        # After its first forward pass, a layer's own load no longer finds its scales.
        scales = ((k, getattr(x.weight, "SCB", None), x.state.SCB) for k, x in self._int8.items())
        self._scales = {
            prefix + "SCB": moved if own is None else own
            for prefix, own, moved in scales
            if not self._int8[prefix].state.has_fp16_weights
            and (own is not None or moved is not None)
        }
        self.keys = self._scales.keys() | {
            key for weight in self._weights for key in weight.entries
        }

    def _full(self, key: str) -> str:
        return f"{self._name}/{escape(key, self._name)}"

    def save(self, context: SaveContext, scope: Scope, saved: Iterable[str]) -> None:
        """`saved` has the model's names so far. Under FSDP, its state_dict has only the codes."""
        entries = self._scales | {k: x for w in self._weights for k, x in w.entries.items()}
        context.mark_frozen(map(self._full, entries))
        for key in saved if entries else ():
            entries.pop(key, None)
        context.visit_all(list(map(self._full, entries)), list(entries.values()), scope)
        # Codes that are stored as floats look like NaN here and there.
        context.mark_extra(self._full(weight.key) for weight in self._weights)

    def load(self, context: LoadContext, scope: Scope) -> Finish | None:
        """The caller asks for the codes."""
        for key, scales in self._scales.items():
            self._check_together(context, key.removesuffix("SCB") + "weight", [key])
            context.tensor(self._full(key), scales, scope)
        steps = [self._load_state(context, weight, scope) for weight in self._weights]

        def finish() -> None:
            for step in steps:
                or_else(step, None)
            for layer in self._int8.values():
                _drop_cached(layer)

        return finish if steps or self._int8 else None

    def _check_together(self, context: LoadContext, key: str, others: Collection[str]) -> None:
        def is_loaded(one: str) -> bool:
            found = context.stored.find(self._full(one))
            return found is not None and found.loadable

        for other in others:
            if is_loaded(other) != is_loaded(key):
                there, absent = (key, other) if is_loaded(key) else (other, key)
                raise InvalidError(
                    f"{self._full(there)!r} would be loaded without {self._full(absent)!r}, and "
                    "a quantized weight needs both. Quantize the model as the saved one was"
                )

    def _load_state(self, context: LoadContext, weight: _Weight, scope: Scope) -> Finish:
        name = self._full(weight.key)
        self._check_together(context, weight.key, weight.entries)
        found, dtype = context.stored.find(name), getattr(weight.codes, "dtype", None)
        if found and found.loadable and dtype and str(dtype) != f"torch.{found.dtype}":
            raise InvalidError(
                f"{name!r} has 4-bit codes, which are stored as {found.dtype} in the checkpoint "
                f"and as {dtype} in the model; give the model the same quant_storage"
            )
        (packed,) = (key for key in weight.entries if _PACKED in key)
        parts = {
            key: context.build(self._full(key), scope, framework="torch")
            if key == packed and found and found.loadable
            else context.fill(self._full(key), tensor, scope)
            for key, tensor in weight.entries.items()
        }

        def finish() -> None:
            loaded = {key: part() for key, part in parts.items()}
            _check_settings(name, loaded[packed], weight.entries[packed])
            first = weight.states[0]
            new = type(first).from_dict(loaded, first.absmax.device)
            for state in weight.states:
                vars(state).update(vars(new))

        return finish


def _check_settings(name: str, stored: torch.Tensor, own: torch.Tensor) -> None:
    """Only the offset and the dtypes depend on the weights that were quantized."""
    saved, present = (json.loads(bytes(x.tolist())) for x in (stored, own))
    for key in (saved.keys() | present.keys()) - {"nested_offset"}:
        # bitsandbytes looks a dtype up in torch, where another name could cause an import.
        is_dtype = isinstance(vars(torch).get(str(saved.get(key))), torch.dtype)
        if saved.get(key) != present.get(key) and not (key.endswith("dtype") and is_dtype):
            raise InvalidError(
                f"{name!r} was quantized with {key}={saved.get(key)}, but the model has "
                f"{key}={present.get(key)}"
            )


def _drop_cached(layer: Any) -> None:
    """An 8-bit layer computes with `CB`, which need not be its weight's memory."""
    if layer.state.has_fp16_weights:
        layer.state.reset_grads()
        return
    for holder in (layer.weight, layer.state):
        if getattr(holder, "CB", None) is not None:
            holder.CB = layer.weight.data

"""The Megatron models and optimizers that one call has met."""

import operator
from dataclasses import dataclass, field
from typing import Any

import torch

from shardkeep._frameworks.torch.modules import modules_in
from shardkeep.adapters import Context, SaveContext, Scope

from .classes import unwrapped
from .layout import Layout, Piece, check_supported, layout_of, sharded_state_of, tensors_in
from .shares import Share, Shares

_AXES = ("tensor", "pipeline", "expert")
_shape = operator.attrgetter("shape")


class Model:
    """A rank's chunks of one model. The constructor raises if their layout cannot be told."""

    def __init__(self, context: Context, name: str, chunks: list[Any], scope: Scope) -> None:
        self.name, self.scope = name, scope
        self.chunks = [unwrapped(chunk) for chunk in chunks]
        self.modules = [module for chunk in self.chunks for module in modules_in(chunk)]
        self.tensors = tensors_in(self.modules)
        self.stored_labels: dict[str, str] = {}  # Where a checkpoint spells one otherwise.
        self._states: list[dict[str, Any]] | None = None
        self.layout = self._remembered(context) if context.options.remembers else self._describe()

    def states(self) -> list[dict[str, Any]]:
        """Each chunk's sharded_state_dict."""
        if self._states is None:
            self._states = list(map(sharded_state_of, self.chunks))
        return self._states

    def _describe(self) -> Layout:
        check_supported(self.chunks, self.tensors)
        return layout_of(self.states(), self.tensors)

    def _remembered(self, context: Any) -> Layout:
        saver: SaveContext = context
        facts = [list(map(get, self.tensors)) for get in (id, type, _shape)]
        facts.append(
            [(id(module), *module._modules, *module._parameters) for module in self.modules]
        )
        known = saver.recall(key := (Model, self.name))
        layout: Layout = known[1] if known and known[0] == facts else self._describe()
        saver.remember(key, (facts, layout))
        return layout

    def label_of(self, piece: Piece) -> str:
        return self.stored_labels.get(piece.label, piece.label)

    def tensor_of(self, piece: Piece) -> torch.Tensor:
        return self.tensors[piece.owner]

    def held(self, shares: Shares) -> list[tuple[Piece, Share]]:
        """The pieces of which this rank steps any part."""
        found = ((piece, shares.get(id(self.tensors[piece.owner]))) for piece in self.layout.pieces)
        return [(piece, share) for piece, share in found if share and share.holds(piece)]


def is_model_parallel(chunk: Any) -> bool:
    config = getattr(unwrapped(chunk), "config", None)
    return any(getattr(config, f"{axis}_model_parallel_size", 1) > 1 for axis in _AXES)


def is_whole_job(context: Context) -> bool:
    """Whether all ranks take part in the call, as Megatron's own collectives need."""
    dist = torch.distributed
    return not dist.is_initialized() or context.group.size == dist.get_world_size()


@dataclass
class Live:
    described: dict[str, Model] = field(default_factory=dict)
    models: list[Model] = field(default_factory=list)  # Those stored by their sharded keys.
    optimizers: list[tuple[Any, Shares]] = field(default_factory=list)  # Those stored by name.
    # Those that are stored as their state_dict, with their master weights in it.
    by_position: list[Any] = field(default_factory=list)
    obstacle: str = ""  # Why a model is treated as any module.

    def owner_of(self, shares: Shares) -> Model | None:
        """The model that has all of an optimizer's parameters."""
        return next((m for m in self.models if shares.keys() <= set(map(id, m.tensors))), None)

    def trainers_of(self, model: Model) -> list[tuple[Any, Shares]]:
        return [pair for pair in self.optimizers if self.owner_of(pair[1]) is model]


def live_in(_context: Context) -> Live:
    """For `context.shared`."""
    return Live()

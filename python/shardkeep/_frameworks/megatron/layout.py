"""Where a model's tensors lie in the whole model, as its sharded_state_dict says."""

import bisect
import dataclasses
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from shardkeep._frameworks.torch.reuse import PLAIN
from shardkeep.adapters import FlatShard, Part, Shard, escape, renamed

from .classes import UnsupportedError, is_a

_PREFIX = "chunk."  # So that the keys of any module begin as those of a whole model do.
_INTERLEAVING = ("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size")
Dims = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Piece:
    """Consecutive elements of a live tensor that are one rank's part of a stored tensor."""

    label: str
    owner: int  # The live tensor's position.
    begin: int
    shape: Dims
    global_shape: Dims
    boxes: tuple[tuple[Dims, Dims], ...]  # They are joined along `dim`.
    dim: int
    is_padded: bool  # Whether its rows are a vocabulary, which each layout pads in its own way.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def shard(self, local: Any) -> Shard:
        return Shard(local, self.global_shape, boxes=self.boxes, dim=self.dim)

    def of(self, tensor: torch.Tensor) -> torch.Tensor | Part:
        """Its part of the live tensor, or of another of that shape."""
        if tensor.shape != self.shape:
            tensor = tensor.detach().view(-1).narrow(0, self.begin, self.size).view(self.shape)
        return tensor if self.shape == self.global_shape else self.shard(tensor)

    def overlap(self, start: int, count: int) -> range:
        """Which of `count` elements of the live tensor, from `start` on, are this piece's."""
        return range(max(self.begin, start), min(self.begin + self.size, start + count))

    def of_range(self, flat: torch.Tensor, start: int) -> FlatShard:
        """Its part of `flat`, which stands for the live tensor's elements from `start` on."""
        own = self.overlap(start, flat.numel())
        local = flat.detach().narrow(0, own.start - start, len(own))
        return FlatShard(local, self.global_shape, own.start - self.begin, within=self.shard(None))


@dataclass
class Layout:
    """It refers to tensors by their position, and so keeps none alive."""

    pieces: list[Piece] = dataclasses.field(default_factory=list)
    # For each object's label, the number of its chunk and its key in the state_dict.
    objects: dict[str, tuple[int, str]] = dataclasses.field(default_factory=dict)
    stacks_layers: bool = False


def tensors_in(modules: list[torch.nn.Module]) -> list[torch.Tensor]:
    held = (x for m in modules for own in (m._parameters, m._buffers) for x in own.values())
    return list({id(x): x for x in held if x is not None}.values())


def check_supported(chunks: list[Any], tensors: list[torch.Tensor]) -> None:
    for tensor in tensors:
        if type(tensor) not in PLAIN or tensor.is_meta:
            kind = "on the meta device" if tensor.is_meta else f"a {type(tensor).__name__}"
            raise UnsupportedError(
                f"one of its tensors is {kind}, as under FSDP or --fp8-param-gather"
            )
    for setting in _INTERLEAVING:
        if any(getattr(getattr(chunk, "config", None), setting, None) for chunk in chunks):
            raise UnsupportedError(f"with {setting}, its gate and up rows alternate in blocks")


def sharded_state_of(chunk: Any) -> dict[str, Any]:
    state = sys.modules.get("megatron.core.parallel_state")
    group = getattr(getattr(chunk, "pg_collection", None), "dp_cp", None)
    if group is None and (state is None or not state.is_initialized()):
        raise UnsupportedError("Megatron's model parallelism has not been initialized")
    metadata = {} if group is None else {"dp_cp_group": group}
    entries = chunk.sharded_state_dict(prefix=_PREFIX, metadata=metadata)
    return {key.removeprefix(_PREFIX): entry for key, entry in entries.items()}


def _leaves(entry: Any) -> Iterator[Any]:
    if is_a(type(entry), "ShardedTensorFactory"):
        entry = entry.build()
    if isinstance(entry, dict | list):
        for item in entry.values() if isinstance(entry, dict) else entry:
            yield from _leaves(item)
    elif not is_a(type(entry), "LocalNonpersistentObject"):
        yield entry


def _named(key: str, index: Dims) -> tuple[str, int]:
    """The label, and how many of the first dimensions have become numbers in it."""
    name, rest = renamed("megatron-stacks", key, index)
    return escape(name.removeprefix(_PREFIX), "the model"), len(index) - len(rest)


class _Describer:
    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self.layout = Layout()
        self._tensors = tensors
        self._places = sorted((x.data_ptr(), at) for at, x in enumerate(tensors) if x.numel())

    def add_chunk(self, number: int, state: dict[str, Any]) -> None:
        for key, entry in state.items():
            for leaf in _leaves(entry):
                if is_a(type(leaf), "ShardedTensor"):
                    self._add_tensor(leaf)
                elif is_a(type(leaf), "ShardedObject") and leaf is entry:
                    self._add_object(leaf, number, key)
                else:
                    raise UnsupportedError(f"{key!r} is a {type(leaf).__name__}, and not sharded")

    def _add_object(self, entry: Any, number: int, key: str) -> None:
        label, taken = _named(entry.key, tuple(entry.global_offset))
        if math.prod(entry.global_shape[taken:]) > 1:
            raise UnsupportedError(f"each rank has its own {key!r}")
        self.layout.objects[label] = number, key

    def _owner_of(self, entry: Any) -> tuple[int, int]:
        """The live tensor that it is a view of, and its first element's position in that."""
        data = entry.data
        found = bisect.bisect_right(self._places, (data.data_ptr(), len(self._tensors)))
        address, at = self._places[max(found - 1, 0)]
        owner, begin = self._tensors[at], (data.data_ptr() - address) // data.element_size()
        is_within = 0 <= begin <= owner.numel() - data.numel() and owner.dtype == data.dtype
        if not (is_within and data.is_contiguous() and owner.is_contiguous()):
            name = entry.key.removeprefix(_PREFIX)
            raise UnsupportedError(f"its sharded_state_dict copies or reorders {name!r}")
        return at, begin

    def _add_tensor(self, entry: Any) -> None:
        if not entry.data.numel():
            return
        stacked = entry.prepend_axis_num
        label, taken = _named(entry.key, tuple(entry.global_offset[:stacked]))
        # Only experts are stacked if there are as many numbers as the key has parts for them.
        self.layout.stacks_layers |= taken > entry.key.count(".experts.experts.")
        dim = stacked - taken
        shape = (1,) * dim + tuple(entry.data.shape)
        box = tuple(entry.global_offset[taken:]), shape
        whole = tuple(entry.global_shape[taken:])
        piece = Piece(
            label, *self._owner_of(entry), shape, whole, (box,), dim, entry.allow_shape_mismatch
        )
        pieces = self.layout.pieces
        if pieces and (pieces[-1].label, pieces[-1].owner) == (label, piece.owner):
            piece = _joined(pieces.pop(), piece)
        pieces.append(piece)

    def check_complete(self) -> None:
        covered = [0] * len(self._tensors)
        for piece in self.layout.pieces:
            covered[piece.owner] += piece.size
        for tensor, count in zip(self._tensors, covered, strict=True):
            if count < tensor.numel() and isinstance(tensor, torch.nn.Parameter):
                shape = list(tensor.shape)
                raise UnsupportedError(f"its sharded_state_dict lacks a parameter of shape {shape}")


def _joined(first: Piece, second: Piece) -> Piece:
    """A gated weight is its gate's rows, and then its up rows."""
    dim = first.dim
    if (
        first.begin + first.size != second.begin
        or first.shape[dim + 1 :] != second.shape[dim + 1 :]
    ):
        raise UnsupportedError(f"its sharded_state_dict reorders {first.label!r}")
    shape = (*first.shape[:dim], first.shape[dim] + second.shape[dim], *first.shape[dim + 1 :])
    boxes = first.boxes + second.boxes
    offsets = [offset[dim] for offset, _ in boxes]
    if shape == first.global_shape and offsets != sorted(offsets):
        raise UnsupportedError(f"its sharded_state_dict reorders {first.label!r}")
    return dataclasses.replace(first, shape=shape, boxes=boxes)


def layout_of(states: list[dict[str, Any]], tensors: list[torch.Tensor]) -> Layout:
    """`states` has each chunk's sharded state, and `tensors` the parameters and buffers of all."""
    describer = _Describer(tensors)
    for number, state in enumerate(states):
        describer.add_chunk(number, state)
    describer.check_complete()
    return describer.layout

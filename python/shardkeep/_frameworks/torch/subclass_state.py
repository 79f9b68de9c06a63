"""An optimizer's state that is of a tensor subclass, such as torchao's 8-bit moments."""

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from shardkeep.adapters import (
    SUBCLASS_TYPE,
    Finish,
    InvalidError,
    LoadContext,
    SaveContext,
    Scope,
    StoredEntry,
    escape,
)

from . import torchao
from .cuts import Cuts
from .flattening import Flattened, class_name, is_flattened
from .held_state import optimizers_in
from .new_subclasses import UnbuildableError, new_local, sharded_like
from .subclass_records import Record
from .subclasses import load_into, save_by_rank, through_blocks
from .tensors import is_dtensor_class, local_of
from .trial_step import first_state

# The state that a load has given one class on all ranks, whatever the sizes of its shards.
_uniform = WeakIdKeyDictionary()


def note_uniform(state: torch.Tensor) -> None:
    if is_dtensor_class(type(state)):
        _uniform[state] = True


def low_bit_in(optimizer: Any) -> Any:
    """The torchao optimizer that it is or wraps, or None."""
    return next(filter(torchao.is_low_bit, optimizers_in(optimizer)), None)


def announce(context: SaveContext, name: str, low_bit: Any) -> None:
    """In a dry run, shows that there will be subclasses, for the checks that refuse those."""
    example = torchao.quantized_zeros(low_bit, torch.empty(low_bit.block_size, device="meta"), "")
    context.container(f"{name}/@expected", SUBCLASS_TYPE + class_name(type(example)), Scope.SHARED)


def save_uneven(
    context: SaveContext, prefix: str, low_bit: Any, state: dict[str, Any]
) -> dict[str, Any]:
    """Saves the state that torchao quantizes only on some ranks, and returns the rest."""
    rest = {}
    for key, item in state.items():
        name = f"{prefix}/{escape(key, prefix)}"
        if not is_dtensor_class(type(item)):
            rest[key] = item
        elif local_of(item).numel():  # An empty shard is plain, whatever the others are.
            cuts = Cuts.of(context, name, item)
            if item not in _uniform and (kind := torchao.mixed_class(low_bit, cuts)):
                save_by_rank(context, Flattened(name, local_of(item)), cuts, kind)
            else:
                rest[key] = item
    return rest


class SubclassState:
    """Gives one parameter's stored state a tensor to be loaded into."""

    def __init__(
        self, context: LoadContext, optimizer: Any, low_bit: Any, parameter: Any, group: Any
    ) -> None:
        self._context, self._optimizer, self._low_bit = context, optimizer, low_bit
        self._parameter, self._group = parameter, group
        self._local = local_of(parameter)
        self._trial: dict[str, Any] | None = None

    def request(self, key: str, found: StoredEntry, present: Any, scope: Scope) -> Finish:
        context, parameter = self._context, self._parameter
        is_sharded = is_dtensor_class(type(parameter))
        if not found.loadable:
            return context.fill(found.name, torch.empty(0, device="cpu"), scope)
        if is_sharded and not self._local.numel():
            return lambda: torch.zeros_like(parameter, requires_grad=False)
        record = Record(context, found)
        is_sharded = is_sharded and record.shape == parameter.shape
        cuts = Cuts.of(context, found.name, parameter) if is_sharded else None
        item = self._target(record, key, present, cuts)
        if is_sharded and not is_dtensor_class(type(item)) and item is not present:
            item = sharded_like(parameter, item, parameter.dtype if self._low_bit else item.dtype)
        local = local_of(item)
        own = Cuts.none(item) if local is item else Cuts.of(context, found.name, item)
        load_into(context, record, Flattened(found.name, local), own, scope)
        if not record.is_by_rank:
            note_uniform(item)
        return lambda: item

    def _target(self, record: Record, key: str, present: Any, cuts: Cuts | None) -> Any:
        if record.is_by_rank and record.fields["class"] == "torch.Tensor":
            dtype = record.fields["dtype"]
            return torch.zeros(self._local.shape, dtype=dtype, device=self._local.device)
        if self._low_bit is not None:
            return self._quantized(record, key, present)
        if is_flattened(type(local_of(present))):
            return present
        if type(self._optimizer).__module__.startswith("torch.optim"):
            like = torch.zeros_like(self._parameter, requires_grad=False)
            return self._checked(record, like)
        if cuts is None and not record.fields["cuts"]:
            is_as_saved = True
        else:
            is_as_saved = cuts is not None and record.has_cuts(cuts, self._local)
        try:
            if is_as_saved:
                return new_local(self._context, record, self._local.device)
        except UnbuildableError:
            pass
        if self._trial is None:
            self._trial = first_state(record.name, self._optimizer, self._parameter, self._group)
        return self._checked(record, self._trial.get(key))

    def _quantized(self, record: Record, key: str, present: Any) -> Any:
        block = self._low_bit.block_size
        if self._local.numel() % block:
            why = through_blocks(self._local.shape, block)
            is_whole = self._local.shape == record.shape
            raise record.misfit(f"blocks differ: {why}") if is_whole else record.cannot_reshard(why)
        # Its dtype is only a label, which torchao changes as it shards the state.
        dtype = record.fields["dtype"]
        if is_flattened(type(local_of(present))) and local_of(present).dtype == dtype:
            return present
        return torchao.quantized_zeros(self._low_bit, self._local, key).to(dtype)

    def _checked(self, record: Record, item: Any) -> Any:
        if not is_flattened(type(local_of(item))):
            raise InvalidError(
                f"{record.name!r} was saved from a {record.kind}, which "
                f"{type(self._optimizer).__name__} does not keep there. Resume with the optimizer "
                "that saved it, or leave it out of the state to start it afresh"
            )
        return item

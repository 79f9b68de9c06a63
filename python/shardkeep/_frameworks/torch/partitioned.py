"""Optimizers of which each rank has a part, shown as plain ones over the state's own tensors."""

import collections
from typing import Any

import torch

from shardkeep._frameworks.optimizer_dicts import settings_in
from shardkeep.adapters import Context, InvalidError

from . import fsdp1


class View:
    """`plain` is what is saved and loaded. Here it is the optimizer itself."""

    def __init__(self, optimizer: Any) -> None:
        self.plain = optimizer
        self.elsewhere: set[int] = set()  # The ids of the parameters whose state other ranks have.

    def put_back(self) -> None:
        """Moves what was loaded into `plain` to the real optimizer."""


class _Partitioned(View):
    def __init__(self, outer: Any, inner: Any, members: list[list[torch.Tensor]]) -> None:
        super().__init__(object.__new__(type(inner)))
        self._outer, self._inner = outer, inner
        groups = [
            settings_in(group) | {"params": own}
            for group, own in zip(outer.param_groups, members, strict=True)
        ]
        vars(self.plain).update(
            vars(inner), param_groups=groups, state=collections.defaultdict(dict)
        )

    def put_back(self) -> None:
        for optimizer in (self._outer, self._inner):
            for group, loaded in zip(optimizer.param_groups, self.plain.param_groups, strict=True):
                group.update(settings_in(loaded))


class _ZeroRedundancy(_Partitioned):
    """Each rank has the state of some whole parameters."""

    def __init__(self, name: str, optimizer: Any) -> None:
        if optimizer._overlap_with_ddp:
            raise InvalidError(
                f"{name!r} has overlap_with_ddp=True, which hides its state; turn that off"
            )
        members = [group["params"] for group in optimizer.param_groups]
        super().__init__(optimizer, optimizer.optim, members)
        self.plain.state.update(self._inner.state)
        own = {id(p) for group in self._inner.param_groups for p in group["params"]}
        self.elsewhere = {id(p) for group in members for p in group} - own

    def put_back(self) -> None:
        super().put_back()
        self._inner.state.clear()
        self._inner.state.update(self.plain.state)


class _OverFsdp1(_Partitioned):
    """Its parameters are flat shards, or with use_orig_params, each weight's range of one."""

    def __init__(self, context: Context, name: str, optimizer: Any) -> None:
        self._name = name
        self._ranges: dict[torch.Tensor, list[fsdp1.Range]] = {}
        members: list[list[torch.Tensor]] = []
        for group in optimizer.param_groups:
            members.append([])
            for parameter in group["params"]:
                ranges = fsdp1.ranges_of(context, parameter)
                if ranges is None and fsdp1.is_flattened(parameter):
                    raise InvalidError(
                        f"{name!r} is over FSDP1's parameters, so put the FSDP1 model itself into "
                        "the state too, and not its state_dict"
                    )
                self._ranges[parameter] = ranges or []
                members[-1] += [own.part.local for own in ranges] if ranges else [parameter]
        super().__init__(optimizer, optimizer, members)
        for parameter, ranges in self._ranges.items():
            state = optimizer.state.get(parameter)
            if state and not ranges:
                self.plain.state[parameter] = state
            for own in ranges:
                if not own.part.local.numel():  # It gets no gradient here, and counts no steps.
                    self.elsewhere.add(id(own.part.local))
                elif state:
                    cut = {key: self._cut(parameter, own, key, x) for key, x in state.items()}
                    self.plain.state[own.part.local] = cut

    def _cut(self, parameter: torch.Tensor, own: fsdp1.Range, key: str, item: Any) -> Any:
        if not isinstance(item, torch.Tensor) or not item.ndim:
            return item
        if item.shape != parameter.shape:
            raise InvalidError(
                f"{self._name!r} has state {key!r} that is not shaped like FSDP1's shard"
            )
        return item[own.span] if _is_flat(parameter) else item.view(-1)

    def put_back(self) -> None:
        super().put_back()
        for parameter, ranges in self._ranges.items():
            held = [own for own in ranges if own.part.local.numel()]
            state = self._joined(parameter, held) if ranges else self.plain.state.get(parameter)
            self._inner.state.pop(parameter, None)
            if state:
                self._inner.state[parameter] = state

    def _joined(self, parameter: torch.Tensor, ranges: list[fsdp1.Range]) -> dict[str, Any]:
        loaded = [self.plain.state.get(own.part.local, {}) for own in ranges]
        present, state = self._inner.state.get(parameter, {}), {}
        for key in dict.fromkeys(key for each in loaded for key in each):
            pieces: list[Any] = [each.get(key) for each in loaded]
            first = pieces[0]
            if all(getattr(piece, "ndim", 0) for piece in pieces):
                if not _is_flat(parameter):
                    state[key] = first.view(parameter.shape)
                    continue
                if key not in present or present[key].dtype != first.dtype:
                    present[key] = first.new_zeros(parameter.shape)
                state[key] = present[key]
                for own, piece in zip(ranges, pieces, strict=True):
                    state[key][own.span] = piece
            elif all(piece is not None for piece in pieces) and all(x == first for x in pieces):
                state[key] = first
            else:
                raise InvalidError(
                    f"{self._name!r} was saved with a {key!r} that differs among weights which "
                    "FSDP1 has flattened into one; wrap the model with use_orig_params=True"
                )
        return state


def _is_flat(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "_shard_param_infos")


def view_of(context: Context, name: str, optimizer: torch.optim.Optimizer) -> View:
    """Returns the optimizer as a plain one. The rest of the state must have been seen."""
    if any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(optimizer).__mro__):
        return _ZeroRedundancy(name, optimizer)
    if any(fsdp1.is_flattened(p) for group in optimizer.param_groups for p in group["params"]):
        return _OverFsdp1(context, name, optimizer)
    return View(optimizer)

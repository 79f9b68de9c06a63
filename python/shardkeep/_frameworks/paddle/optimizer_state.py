"""A parameter's master weight and accumulators, where Paddle's optimizers keep them."""

import collections
from dataclasses import dataclass
from typing import Any

import paddle

from shardkeep._frameworks.optimizer_dicts import POWERS
from shardkeep.adapters import Context, InvalidError, Scope, optimizer_state_name

from . import tensors
from .meshes import local_of
from .naming import Named
from .wrapping import Share, Stack


@dataclass
class Held:
    master: Any
    accumulators: dict[str, Any]  # Under the optimizer's own keys.


def _is_number(key: str, tensor: Any, share: Share) -> bool:
    """Whether it is one number for the whole parameter, even if that too has one element."""
    return key in POWERS or (tensor.shape == [1] and share.stepped.shape != [1])


def add_state(context: Context, name: str, kind: str, tensor: Any, named: Named) -> None:
    share = named.share
    scope = Scope.PER_RANK if named.scope is Scope.PER_RANK else Scope.SHARED
    if _is_number(kind, tensor, share):
        tensors.add_as_number(context, name, tensor, scope)
    elif share.part is None or tensor.shape == share.stepped.shape:
        tensors.add(context, name, tensor, scope, share.part)
    else:
        raise InvalidError(
            f"{name!r} is not shaped like its sharded parameter, which is not supported"
        )


class StateAccess:
    """Reads and changes what an optimizer holds."""

    def __init__(self, stack: Stack) -> None:
        self._stack = stack
        self._inner = stack.inner
        self._names: dict[str, str] = {}
        if self._inner._accumulators_holder:
            self._take_pending()

    def name_of(self, key: str) -> str:
        """The catalog's name for one of the optimizer's keys."""
        if key not in self._names:
            prefix = "" if self._inner._name is None else self._inner._name + "_"
            self._names[key] = optimizer_state_name(key.removeprefix(prefix))
        return self._names[key]

    def live(self, share: Share) -> Held:
        if share.stepped is None:
            return Held(None, {})
        master = self._inner._master_weights.get(share.stepped.name)
        master = master if share.may_have_master else None
        owner = (share.stepped if master is None else master).name
        held = self._inner._accumulators.items()
        return Held(master, {key: table[owner] for key, table in held if owner in table})

    def _create(self, share: Share) -> None:
        """Creates the state as a first step does. That takes no gradient and no collective."""
        with paddle.no_grad():
            if share.view is not None:
                share.view.fill_slice_param(share.stepped)
            block = paddle.base.framework.default_main_program().global_block()
            given = [share.stepped]
            if share.group is not None and self._stack.maker is self._inner:
                given = share.group | {"params": given}  # type: ignore[assignment]
            self._stack.maker._create_accumulators(block, given)

    def _take_pending(self) -> None:
        """Paddle's set_state_dict only keeps a fresh optimizer's state for its next step."""
        pending = self._inner._accumulators_holder
        for share in self._stack.shares:
            if share.stepped is not None and not (live := self.live(share)).accumulators:
                owners = (share.stepped, live.master)
                prefixes = tuple(one.name + "_" for one in owners if one is not None)
                if any(key.startswith(prefixes) for key in pending):
                    self._create(share)

    def fresh(self, share: Share) -> Held:
        """The state of a first step. The optimizer does not get it, as a load may yet fail."""
        held, master = vars(self._inner), self.live(share).master
        empty: dict[str, Any] = {
            "_accumulators": collections.defaultdict(dict),
            "_accumulators_holder": {},
            "_already_create_accumulator": set(),
            "_master_weights": {} if master is None else {share.stepped.name: master},
            "_opti_name_list": [],
        }
        kept = {key: held[key] for key in empty}
        held.update(empty)
        try:
            # Paddle's own files have these names, which would otherwise count up with each try.
            with paddle.utils.unique_name.guard():
                self._create(share)
            return self.live(share)
        finally:
            held.update(kept)

    def put(self, share: Share, state: Held) -> None:
        inner, name = self._inner, share.stepped.name
        if state.master is not None:
            inner._master_weights[name] = state.master
        for key, tensor in state.accumulators.items():
            inner._accumulators[key][name if state.master is None else state.master.name] = tensor
        if state.accumulators:
            inner._already_create_accumulator.add(name)

    def reset(self, share: Share) -> None:
        """Resets the state to before the first step, in place: a fused step refers to it."""
        live = self.live(share).accumulators
        for key, start in self.fresh(share).accumulators.items() if live else ():
            tensor = live[key]
            if tensor.is_dist() and not start.is_dist():
                start = paddle.distributed.shard_tensor(  # noqa: PLW2901
                    start, tensor.process_mesh, tensor.placements
                )
            if 0 not in local_of(tensor).shape:
                local_of(tensor).copy_(local_of(start), True)

    def finish(self) -> None:
        """Drops what set_state_dict has left, and has fused storage take in the new state."""
        self._inner._accumulators_holder = {}
        if getattr(self._inner, "_use_fusion_storage", False):
            self._inner.need_refuse()

"""Refuses an optimizer whose state_dict leaves out tensors that it trains or holds as state."""

import collections
from collections.abc import Iterator
from typing import Any

import torch

from shardkeep._frameworks.common import entries_seen, model_of
from shardkeep.adapters import (
    Context,
    InvalidError,
    Part,
    SaveContext,
)

from . import torchao
from .flattening import innermost
from .fsdp1 import is_flattened as is_flat_parameter
from .modules import composites, models_seen
from .tensors import local_of

# By package and class. They make or lose their state at a step, so a new one shows no fault.
_REFUSED = {
    ("megatron", "DistributedOptimizer"): (
        "its state_dict has neither its master weights nor its moments. Put the Megatron model "
        "itself into the state too, and pass neither guide= nor coordinates="
    ),
    ("megatron", "LayerWiseDistributedOptimizer"): (
        "each rank's state_dict has other parameters under the same numbers. Put the Megatron "
        "model itself into the state too, and pass neither guide= nor coordinates="
    ),
    ("torchao", "CPUOffloadOptimizer"): (
        "its state_dict leaves out its copies of the weights, which would replace the restored "
        "ones at the next step. Use a low-bit optimizer, or FSDP2's CPU offload"
    ),
}
_DEEPEST = 4
_PROBE_LENGTH = 10007  # No real tensor is likely to have it.


def is_optimizer_class(kind: type) -> bool:
    """Whether it acts as an optimizer, as a wrapper around one does."""
    methods = all(hasattr(kind, name) for name in ("step", "state_dict", "load_state_dict"))
    trains = hasattr(kind, "zero_grad") or hasattr(kind, "param_groups")
    return methods and trains and not issubclass(kind, torch.nn.Module)


def _held(value: Any, depth: int = 0) -> Iterator[Any]:
    """The objects in `value`, through any containers."""
    if not isinstance(value, dict | list | tuple | collections.deque):
        yield value
    elif depth < _DEEPEST:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _held(item, depth + 1)


def _attributes(optimizer: Any) -> dict[str, Any]:
    own = getattr(optimizer, "__dict__", {})
    return {key: x for key, x in own.items() if key not in ("state", "param_groups", "defaults")}


def optimizers_in(optimizer: Any) -> list[Any]:
    """The optimizer, and all that it wraps."""
    found = [optimizer]
    for outer in found:
        held = list(_held(_attributes(outer)))
        kinds = set(filter(is_optimizer_class, set(map(type, held))))
        for inner in held if kinds else ():
            if type(inner) in kinds and not any(inner is known for known in found):
                found.append(inner)
    return found


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    groups = getattr(optimizer, "__dict__", {}).get("param_groups", ())
    return [p for group in groups for p in group["params"]]


def check_class(name: str, optimizer: Any) -> None:
    """Refuses what is known to lose state, before it has any."""
    for one in optimizers_in(optimizer):
        what = f"{name!r} {'is' if one is optimizer else 'wraps'} a {type(one).__name__}"
        for kind in type(one).__mro__:
            if why := _REFUSED.get((kind.__module__.partition(".")[0], kind.__name__)):
                raise InvalidError(f"{what}, which could not be restored: {why}")
        if _has_blocks(one) and any(map(is_flat_parameter, parameters_of(one))):
            refuse_blocks(name, one, "FSDP1")


def _has_blocks(optimizer: Any) -> bool:
    bits = getattr(getattr(optimizer, "args", None), "optim_bits", None)  # Of bitsandbytes.
    return torchao.is_low_bit(optimizer) or bits == 8


def refuse_blocks(name: str, optimizer: Any, sharder: str) -> None:
    """Refuses an optimizer that quantizes its state in blocks, where it sees only shards."""
    if _has_blocks(optimizer):
        raise InvalidError(
            f"{name!r} has a {type(optimizer).__name__}, whose blocks follow the shards of "
            f"{sharder} and not the weights, so its state cannot be stored by weight. Use DDP, or "
            "FSDP2 with one of torchao's optimizers"
        )


def _memory(tensor: Any) -> Any:
    tensor = innermost(tensor)
    try:
        return tensor.untyped_storage().data_ptr() or id(tensor)
    except (RuntimeError, ValueError, NotImplementedError):  # It is sparse, lazy or a wrapper.
        return id(tensor)


def _tensors(value: Any) -> list[torch.Tensor]:
    return [item for item in _held(value, -_DEEPEST) if isinstance(item, torch.Tensor)]


def _size(tensor: torch.Tensor) -> int:
    return 0 if torch.nn.parameter.is_lazy(tensor) else int(local_of(tensor).numel())


def _copies_of_weights(optimizer: Any, parameters: list[Any]) -> Iterator[tuple[str, Any]]:
    """Its attributes that look like master weights or averages, and not like tables or scratch."""
    sizes, total = set(map(_size, parameters)), sum(map(_size, parameters))
    known: set[Any] = set()
    for key, value in _attributes(optimizer).items():
        if any(word in key for word in ("grad", "qmap", "workspace", "scratch")):
            continue
        for x in _tensors(value):
            is_like = _size(x) == total or (x is not value and _size(x) in sizes)
            if is_like and x.is_floating_point() and _size(x) > 1:
                gradients = (p.grad for p in parameters if p.is_leaf and p.grad is not None)
                known = known or set(map(_memory, (*parameters, *gradients)))
                if _memory(x) not in known:
                    yield f"its attribute {key!r}", x


def _needed(optimizer: Any, *, has_model: bool) -> Iterator[tuple[str, Any]]:
    """The tensors that a resume depends on, each with a word for it."""
    optimizers = optimizers_in(optimizer)
    parameters = list({id(p): p for one in optimizers for p in parameters_of(one)}.values())
    # Without a model, nothing tells master weights from weights that are saved elsewhere.
    named = optimizer.param_groups if isinstance(optimizer, torch.optim.Optimizer) else ()
    found = {id(p) for group in named for p in group["params"]}
    for p in parameters if has_model else ():
        if id(p) not in found and not is_flat_parameter(p) and not p.is_meta:
            yield "weights that it trains", p
    for one in optimizers:
        state = getattr(one, "__dict__", {}).get("state")
        for own in state.values() if isinstance(state, dict) else ():
            for key, item in own.items() if isinstance(own, dict) else [("state", own)]:
                yield from ((f"its state {key!r}", x) for x in _tensors(item) if x.ndim)
        yield from _copies_of_weights(one, parameters)


def _check_covered(context: SaveContext, name: str, optimizer: Any, own: list[Any] | None) -> None:
    """`own` has the tensors of its state_dict, unless they are among the state's entries."""
    seen = entries_seen(context) + context.shared(composites)
    entries = [(n, x.local if isinstance(x, Part) else x) for n, x, _ in seen]
    entries = [(n, x) for n, x in entries if isinstance(x, torch.Tensor)]
    if own is None:
        own = [x for n, x in entries if n.startswith(f"{name}/")]
    saved = {id(x): x for x in (*own, *(x for _, x in entries))}
    for _, model, _ in context.shared(models_seen):  # A hook may have given copies of these.
        saved.update((id(p), p) for p in model.parameters())
    has_model = any(context.is_model(model_of(n)) for n, _ in entries)
    needed = {id(x): (what, x) for what, x in _needed(optimizer, has_model=has_model)}
    if needed.keys() <= saved.keys():
        return
    places, held = set(map(_memory, saved.values())), {_memory(x) for _, x in needed.values()}
    absent = [(what, x) for what, x in needed.values() if _memory(x) not in places]
    copies = [x for x in own if x.ndim and _memory(x) not in held]  # They may have any layout.
    if sum(_size(x) for _, x in absent) <= sum(map(_size, copies)):
        return
    sizes = collections.Counter(map(_size, copies))
    for what, tensor in absent:
        sizes[_size(tensor)] -= 1
        if sizes[_size(tensor)] < 0 < _size(tensor):
            raise _refusal(name, optimizer, f"{what}, of shape {list(tensor.shape)}")


def _refusal(name: str, optimizer: Any, what: str) -> InvalidError:
    return InvalidError(
        f"{name!r} is a {type(optimizer).__name__}, whose state_dict leaves out {what}, so a "
        "resumed run would not go on as this one. Add that to its state_dict and load_state_dict, "
        "or put those tensors, or the optimizer that it wraps, into the state too"
    )


def _future_keys(optimizer: Any) -> tuple[str, ...]:
    if isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW):
        return "exp_avg", "exp_avg_sq"
    if isinstance(optimizer, torch.optim.SGD) and optimizer.defaults["momentum"]:
        return ("momentum_buffer",)
    return ()


def _tensors_to_come(context: SaveContext, name: str, optimizer: Any) -> list[Any] | None:
    """The tensors of its state_dict, or None if that needs real state.

    Each new optimizer in it gets some state for the moment. That shows whether the state_dict
    passes state on, and keeps the state_dict from taking a step to make some.
    """
    new = [
        one for one in optimizers_in(optimizer) if getattr(one, "__dict__", {}).get("state") == {}
    ]
    new = [one for one in new if parameters_of(one)]
    wanted: list[tuple[Any, int]] = []
    for number, one in enumerate(new):
        length = _PROBE_LENGTH + number
        keys = _future_keys(one) or (() if one is optimizer else ("exp_avg",))
        marks = {key: torch.zeros(length, device="cpu") for key in keys}
        one.state[parameters_of(one)[0]] = {"step": torch.ones((), device="cpu"), **marks}
        if one is optimizer or id(one) not in context.shared(optimizers_seen):
            wanted += [(one, length)] * len(keys)
    try:
        tensors = _tensors(optimizer.state_dict())
    except Exception:
        return None
    finally:
        for one in new:
            one.state.clear()
    sizes = collections.Counter(map(_size, tensors))
    for one, length in wanted:
        sizes[length] -= 1
        if sizes[length] < 0:
            raise _refusal(name, optimizer, f"the state of its {type(one).__name__}")
    return [x for x in tensors if not 0 <= _size(x) - _PROBE_LENGTH < len(new)]


def optimizers_seen(_context: Context) -> set[int]:
    """The ids of the torch.optim optimizers that the state has."""
    return set()


def check_whole(context: SaveContext, name: str, optimizer: Any, state_dict: Any = None) -> None:
    """Checks it once all of the state has been seen, since another key may have what it omits."""
    is_builtin = type(optimizer).__module__.startswith("torch.optim")
    if is_builtin and not getattr(optimizer, "_optimizer_state_dict_post_hooks", None):
        return

    def check() -> None:
        if not context.options.dry_run:
            _check_covered(context, name, optimizer, state_dict and _tensors(state_dict))
        elif (own := _tensors_to_come(context, name, optimizer)) is not None:
            _check_covered(context, name, optimizer, own)

    context.defer(check, last=True)

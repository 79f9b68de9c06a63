"""The state of each parameter that a rank steps, its group's settings, and the loss scale."""

from collections.abc import Callable
from typing import Any

import torch

from shardkeep._frameworks.optimizer_dicts import (
    GROUP,
    check_model,
    origin_of,
    settings_in,
    settings_of,
    state_keys_under,
)
from shardkeep._frameworks.torch.optimizer_saving import algorithm_of, expected_tensors
from shardkeep._frameworks.torch.optimizers import IMPLEMENTATION, counts_on_device
from shardkeep.adapters import (
    Finish,
    InvalidError,
    Kind,
    LoadContext,
    SaveContext,
    Scope,
    escape,
    or_else,
    unescape,
)

from .columns import save_column
from .layout import Piece
from .live import Model
from .shares import Share, Shares, leaves_of

Held = list[tuple[Piece, Share]]
_SCALER = "grad_scaler"
_OF_THE_LAYOUT = "is_expert_parallel"  # Without that, experts are in the other weights' groups.
_OF_THE_JOB = (_OF_THE_LAYOUT, "step", *IMPLEMENTATION)  # No load changes these settings.


def _algorithm(optimizer: Any) -> str:
    found = {algorithm_of(one.optimizer) for one in leaves_of(optimizer) if one.optimizer}
    return found.pop() if len(found) == 1 else ""


def _counts_by_group(inner: Any) -> bool:
    """The fused optimizers of Transformer Engine and Apex keep one step for each group."""
    packages = {kind.__module__.partition(".")[0] for kind in type(inner).__mro__}
    return not packages.isdisjoint(("transformer_engine", "apex"))


def _by_group(held: Held) -> list[Held]:
    groups: dict[int, Held] = {}
    for pair in held:
        groups.setdefault(id(pair[1].group), []).append(pair)
    return list(groups.values())


def _scalers(name: str, optimizer: Any) -> list[tuple[str, Any]]:
    """Each member of a chain has its own."""
    scalers = (getattr(one, _SCALER, None) for one in leaves_of(optimizer))
    dynamic = [scaler for scaler in scalers if scaler is not None and scaler.state_dict()]
    return [(f"{name}/@extra/{_SCALER}{at or ''}", scaler) for at, scaler in enumerate(dynamic)]


def _save_state(context: SaveContext, name: str, held: Held, scope: Scope) -> None:
    columns: dict[str, tuple[Held, list[Any]]] = {}
    for pair in held:
        for key, item in pair[1].state.items():
            pairs, items = columns.setdefault(key, ([], []))
            pairs.append(pair)
            items.append(item)
    for key, (pairs, items) in columns.items():
        part = escape(key, name)
        names = [f"{name}/{piece.label}/{part}" for piece, _ in pairs]
        if key == "step" or not any(isinstance(x, torch.Tensor) and x.ndim for x in items):
            context.visit_all(names, items, scope)
            continue
        for entry, (_, share), item in zip(names, pairs, items, strict=True):
            if getattr(item, "shape", None) != share.stepped.shape:
                kind = type(share.optimizer.optimizer).__name__
                raise InvalidError(
                    f"{entry!r} is not shaped like its parameter, so {kind} is not supported"
                )
        save_column(context, names, pairs, items, scope)


def save(
    context: SaveContext, name: str, optimizer: Any, model: Model, shares: Shares, scope: Scope
) -> None:
    context.container(name, f"optimizer:{_algorithm(optimizer)}:{model.name}", scope)
    held = model.held(shares)
    for members in _by_group(held):
        settings = settings_in(members[0][1].group)
        step = settings.pop("step", None)
        settings.pop(_OF_THE_LAYOUT, None)
        context.value([f"{name}/{piece.label}/{GROUP}" for piece, _ in members], settings, scope)
        uncounted = [piece for piece, own in members if own.state and "step" not in own.state]
        if step is not None and uncounted:
            context.value([f"{name}/{piece.label}/step" for piece in uncounted], int(step), scope)
    _save_state(context, name, held, scope)
    for piece, share in held if context.options.dry_run else ():
        for number in range(0 if share.state else expected_tensors(share.group)):
            like = share.part(piece, share.stepped)
            context.preallocate(f"{name}/{piece.label}/@expected{number}", like, scope)
    for entry, scaler in _scalers(name, optimizer):
        context.visit(entry, scaler.state_dict(), Scope.BUFFER)


class _GroupLoad:
    """Allocates the state from the checkpoint's catalog, so a fresh optimizer needs no step."""

    def __init__(self, context: LoadContext, share: Share, scope: Scope) -> None:
        self._context, self._scope = context, scope
        self._group, self._inner = share.group, share.optimizer.optimizer
        self._settings: list[str] = []
        self._states: dict[int, tuple[Share, dict[str, Finish]]] = {}
        self._tensors: dict[tuple[int, str], torch.Tensor] = {}  # Pieces may share one.

    def request(self, prefix: str, piece: Piece, share: Share) -> None:
        context = self._context
        self._settings.append(f"{prefix}/{GROUP}")
        context.request_value(self._settings[-1], self._scope)
        if not context.stored.has(prefix):
            return
        _, items = self._states.setdefault(id(share.stepped), (share, {}))
        for part in state_keys_under(context, prefix, self._scope):
            key, found = unescape(part), context.stored.find(name := f"{prefix}/{part}")
            if key == "step" or found is None or found.kind is not Kind.TENSOR or not found.shape:
                items[key] = context.build(name, self._scope, framework="torch")
            else:
                items[key] = self._fill(name, key, piece, share)

    def _fill(self, name: str, key: str, piece: Piece, share: Share) -> Finish:
        tensor = self._tensors.get((id(share.stepped), key), share.state.get(key))
        if not isinstance(tensor, torch.Tensor) or tensor.shape != share.stepped.shape:
            tensor = torch.zeros_like(share.stepped, requires_grad=False)
        self._tensors[id(share.stepped), key] = tensor
        filled = self._context.fill(name, share.part(piece, tensor), self._scope)
        return lambda: (filled(), tensor)[1]

    def _set(self, key: str, value: Any) -> None:
        if isinstance(self._group.get(key), torch.Tensor):  # A CUDA graph has its address.
            self._group[key].detach().copy_(torch.as_tensor(value))
        else:
            self._group[key] = value

    def _count(self, states: list[tuple[Share, dict[str, Any]]]) -> None:
        counted = [(share, state) for share, state in states if "step" in state]
        if not _counts_by_group(self._inner):
            for share, state in counted if algorithm_of(self._inner) else ():
                device = share.stepped.device if counts_on_device(self._group) else "cpu"
                state["step"] = torch.tensor(float(state["step"]), device=device)
            return
        steps = {int(state.pop("step")) for _, state in counted}
        if len(steps) > 1:
            raise InvalidError(
                f"parameters beside {self._settings[0]!r} have made {min(steps)} and {max(steps)} "
                f"steps, but {type(self._inner).__name__} counts one for all of a group"
            )
        if steps or "step" in self._group:
            step = max(steps, default=0)
            is_tensor = "step" not in self._group and getattr(self._inner, "capturable", False)
            device = states[0][0].stepped.device
            self._set("step", torch.tensor([step], device=device).int() if is_tensor else step)

    def finish(self) -> None:
        for key, value in settings_of(self._context, self._settings).items():
            if key not in _OF_THE_JOB:
                self._set(key, value)
        states = []
        for share, items in self._states.values():
            state = or_else(lambda: {key: get() for key, get in items.items()}, None)  # noqa: B023
            if state is not None:
                states.append((share, state))
        if states:
            self._count(states)
        for share, state in states:
            self._inner.state.pop(share.stepped, None)
            if state:
                self._inner.state[share.stepped] = state


def _load_scalers(context: LoadContext, name: str, optimizer: Any) -> Callable[[], None]:
    """A job with more optimizers, or with another dtype, takes what there is."""
    extras = f"{name}/@extra"
    saved = {
        f"{extras}/{part}": context.build(f"{extras}/{part}", Scope.BUFFER, framework="torch")
        for part in context.stored.children(extras)
        if part.startswith(_SCALER)
    }

    def finish() -> None:
        for entry, scaler in _scalers(name, optimizer) if saved else ():
            state = or_else(saved.get(entry) or next(iter(saved.values())), None)
            if state:
                scaler.load_state_dict(state | {"scale": state["scale"].clone()})

    return finish


def load(
    context: LoadContext, name: str, optimizer: Any, model: Model, shares: Shares, scope: Scope
) -> Finish:
    inner = next((one.optimizer for one in leaves_of(optimizer) if one.optimizer), optimizer)
    saved_model = origin_of(context.stored, name, inner, _algorithm(optimizer))
    check_model(context, name, saved_model, model.name)
    finishes = [_load_scalers(context, name, optimizer)]
    for members in _by_group(model.held(shares)):
        group = _GroupLoad(context, members[0][1], scope)
        for piece, share in members:
            group.request(f"{name}/{model.label_of(piece)}", piece, share)
        finishes.append(group.finish)
    for part in context.stored.children(name):
        if part.startswith("@group"):  # The settings of an empty group of PyTorch's.
            context.request_value(f"{name}/{part}", scope)

    def finish() -> None:
        for work in finishes:
            work()

    return finish

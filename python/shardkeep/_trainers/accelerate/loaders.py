"""Prepared loaders in a state, alone or under `Batches`."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher
from accelerate.state import GradientState
from accelerate.utils import send_to_device

from shardkeep._data.sampler import Sampler
from shardkeep._frameworks.torch.loaders import TorchLoaders
from shardkeep.adapters import (
    Finish,
    Handler,
    InvalidError,
    LoadContext,
    Mode,
    SaveContext,
    Scope,
    register_handler,
)

from .position import Position
from .tracking import ADVICE, PREPARED, Tracker, has_own_position, track, tracker_if_any


def _load(
    context: LoadContext,
    name: str,
    position: Position,
    scope: Scope,
    resume: Callable[[Callable[[], None]], None],
) -> Finish:
    record = Position.blank()
    fill = context.visit(name, record, scope, Mode.EXACT)

    def finish() -> None:
        if fill is not None and fill()["position"] is not None:
            resume(functools.partial(position.resume, record))

    return finish


class PositionHandler(Handler):
    def save(self, context: SaveContext, name: str, node: Position, scope: Scope) -> None:
        context.visit(name, node.record(), scope)

    def load(
        self, context: LoadContext, name: str, node: Position, scope: Scope, mode: Mode
    ) -> Finish:
        return _load(context, name, node, scope, lambda rewind: rewind())


def _checked_tracker(name: str, loader: Any) -> Tracker:
    if tracker_if_any(loader) is None and loader in GradientState().dataloader_references:
        raise InvalidError(
            f"{name!r} began an epoch before Shardkeep saw it, so its position is unknown. Give "
            "the state to restore before the loop, or put the loader into sk.Batches"
        )
    tracker = track(loader)
    sampler = tracker.position.sampler
    if isinstance(sampler, Sampler) and sampler._place()[1] > 1:
        raise InvalidError(
            f"the Sampler of {name!r} gives each rank its part, and Accelerate distributes that "
            "part again. Put the loader into sk.Batches, which distributes the samples once"
        )
    return tracker


class _Stateful:
    """A loader that keeps its position itself, though not its count of epochs."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def state_dict(self) -> dict[str, Any]:
        own, loader = self._loader.state_dict(), self._loader
        is_ending = own.get("_iterator_finished") and loader.gradient_state.in_dataloader
        return {**own, "epochs": loader.iteration + bool(is_ending)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loader.iteration = state.pop("epochs")
        self._loader.load_state_dict(state)
        with torch.random.fork_rng([]):  # This begins its iteration, which draws a seed.
            self._loader.base_dataloader.state_dict()


class LoaderHandler(Handler):
    def save(self, context: SaveContext, name: str, node: Any, scope: Scope) -> None:
        if has_own_position(node):
            return context.stateful(name, _Stateful(node), Scope.PER_RANK)
        tracker = _checked_tracker(name, node)
        if tracker.position.is_open and not GradientState().sync_gradients:
            raise InvalidError(
                f"{name!r} is within a step whose gradients are being accumulated. Those are not "
                "saved, so save only if accelerator.sync_gradients is true"
            )
        return context.visit(name, tracker.position, scope)

    def load(self, context: LoadContext, name: str, node: Any, scope: Scope, mode: Mode) -> Finish:
        if has_own_position(node):
            fill = context.stateful(name, _Stateful(node), Scope.PER_RANK)
            return lambda: fill() and node
        tracker = _checked_tracker(name, node)
        return _load(context, name, tracker.position, scope, tracker.resume)


class _OnDevice:
    """Gives another loader's batches as the prepared loader gives its own, but reads none ahead."""

    def __init__(self, prepared: Any, inner: Any) -> None:
        self._prepared, self._inner, self.generator = prepared, inner, inner.generator

    def __iter__(self) -> Iterator[Any]:
        prepared, count = self._prepared, len(self._inner)
        is_dispatcher = isinstance(prepared, DataLoaderDispatcher)
        device = prepared.state.device if is_dispatcher else prepared.device
        prepared.begin()
        prepared.remainder = -1  # No sample is repeated to fill the last batch.
        try:
            for number, batch in enumerate(self._inner, 1):
                prepared.end_of_dataloader = number == count
                yield send_to_device(batch, device, prepared._non_blocking) if device else batch
        finally:
            prepared.end()


def position_in(loader: Any) -> Position | None:
    if not isinstance(loader, PREPARED):
        return None
    tracker = tracker_if_any(loader)
    return Position(loader, ADVICE) if tracker is None else tracker.position


def with_indices(loader: Any, sampler: Any, indices: Any) -> Any:
    """The Sampler distributes the samples, so Accelerate's own distribution is taken out."""
    if not isinstance(loader, PREPARED):
        return None
    base = copy.copy(loader.base_dataloader)
    if any(getattr(x, "split_batches", False) for x in (loader, base.batch_sampler)):
        raise InvalidError(
            "a Sampler gives each rank whole batches, so it does not go with split_batches"
        )
    if isinstance(base.batch_sampler, BatchSamplerShard):
        vars(base)["batch_sampler"] = base.batch_sampler.batch_sampler
    return _OnDevice(loader, TorchLoaders().with_indices(base, sampler, indices))


def handler_for(cls: type) -> Handler | None:
    return LoaderHandler() if issubclass(cls, PREPARED) else None


register_handler(Position, PositionHandler())

"""Parameters under fleet's sharding stage 3, of which each rank keeps one flat slice."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import paddle

from shardkeep.adapters import (
    Context,
    FlatShard,
    InvalidError,
    LoadContext,
    Part,
    Scope,
    or_else,
)

from . import tensors
from .classes import class_names

STAGE_3 = "GroupShardedStage3"
PREFIX = "slice@"  # Before the parameter's name, in the optimizer.


def is_sliced(tensor: Any) -> bool:
    return hasattr(tensor, "fw_storage")


def is_stage_3(owner: Any) -> bool:
    return STAGE_3 in class_names(type(owner))


def wrappers_of(layers: Iterable[Any]) -> list[Any]:
    """The stage 3 wrappers around these layers. Only a layer's forward hook knows its wrapper."""
    hooks = (hook for layer in layers for hook in layer._forward_pre_hooks.values())
    own = (h for h in hooks if getattr(h, "__qualname__", "").startswith(STAGE_3 + "."))
    held = (cell.cell_contents for hook in own for cell in hook.__closure__)
    return list({id(one): one for one in held if is_stage_3(one)}.values())


class Slice:
    """This rank's slice of a parameter, with any padding.

    It is usually the parameter's `fw_storage`. While the parameter is gathered there is none, and
    Paddle cuts the next one from the gathered buffer. Frozen parameters stay gathered for good.
    """

    def __init__(self, wrapper: Any, parameter: Any) -> None:
        self._wrapper = wrapper
        self._parameter = parameter
        self._buffers = wrapper._task_flow.full_param  # Each with its gather, by static name.
        self._range = wrapper._param2buffer[parameter.name][wrapper._rank]
        self.is_gathered = parameter.status == "all"
        self.part = FlatShard(None, parameter.shape, self._range[0])

    @functools.cached_property
    def values(self) -> Any:
        start, end = self._range
        if not self.is_gathered:
            return self._parameter.fw_storage._slice(0, end - start)
        buffer = self._gathered_buffer()
        return (self._padded(self._parameter) if buffer is None else buffer)._slice(start, end)

    def _gathered_buffer(self) -> Any:
        """The padded buffer that the gathered parameter is a view of, or None."""
        buffer, _ = self._buffers.get(self._parameter.name, (None, None))
        is_shared = buffer is not None and buffer.data_ptr() == self._parameter.data_ptr()
        return buffer if is_shared else None

    def _padded(self, whole: Any) -> Any:
        padding = self._wrapper._param2buffer_size[self._parameter.name] - whole._numel()
        with paddle.amp.auto_cast(enable=False):
            return paddle.concat([whole.detach().flatten(), paddle.zeros([padding], whole.dtype)])

    def as_stepped(self) -> Any:
        """As the optimizer gets it. Paddle makes such a parameter anew for each step."""
        values = self.values
        stepped = paddle.base.framework.EagerParamBase(
            values.shape, values.dtype, name=PREFIX + self._parameter.name
        )
        values._share_buffer_to(stepped)
        return stepped

    def master(self) -> Any:
        return self._wrapper._optim._master_weights.get(PREFIX + self._parameter.name)

    def save(self, context: Context, name: str, scope: Scope) -> None:
        if self.is_gathered and scope is Scope.BUFFER:  # Each rank updates its own statistics.
            tensors.add(context, name, self._parameter, scope)
        else:
            tensors.add(context, name, self.values, scope, self.part)

    def load(self, context: LoadContext, name: str, scope: Scope) -> None:
        if self.is_gathered:
            tensors.add(context, name, self._parameter, scope)
            if self._gathered_buffer() is None:
                context.after_finishing(lambda: self._hold(self._parameter))
        elif scope is Scope.BUFFER:  # So that each rank gets its own statistics back.
            filled = context.fill(name, self._statistics, scope)
            context.after_finishing(lambda: self._hold(or_else(filled, None)))
        else:
            tensors.add(context, name, self.values, scope, self.part)
        context.on_filled(self._drop_copies)

    def _drop_copies(self) -> None:
        """Drops what has the old values: a prefetch, or the result of `convert2cpu`."""
        if self.is_gathered:
            return
        _, gather = self._buffers.pop(self._parameter.name, (None, None))
        if gather is not None:
            gather.wait()
        self._parameter._clear_data()

    @functools.cached_property
    def _statistics(self) -> Any:
        return paddle.empty(self._parameter.shape, self._parameter.dtype)

    def _hold(self, whole: Any) -> None:
        """Leaves the parameter gathered, with these values, as a backward pass does."""
        if whole is None:
            return
        parameter, buffer = self._parameter, self._padded(whole)
        buffer._slice(0, parameter._numel())._share_buffer_to(parameter)
        self._buffers[parameter.name] = (buffer, None)
        parameter.fw_storage, parameter.status = None, "all"
        parameter.use_count = max(parameter.use_count, 1)


def slice_of(name: str, parameter: Any, wrappers: list[Any]) -> Slice:
    for wrapper in wrappers:
        if parameter.name in wrapper._param2buffer:
            return Slice(wrapper, parameter)
    raise InvalidError(
        f"{name!r} is sliced, but not by a {STAGE_3} around its layer. FullyShard, and copies of a "
        "layer under sharding stage 3, are not supported"
    )


class BareParameterHandler(tensors.PaddleTensorHandler):
    """For parameters outside any layer, as in a state_dict. Nothing says where their slices lie."""

    def add(
        self,
        context: Context,
        names: Sequence[str],
        tensors: Sequence[Any],
        scope: Scope,
        part: Part | None,
    ) -> None:
        for name, tensor in zip(names, tensors, strict=True):
            is_released = is_sliced(tensor) and tensor.status != "all"
            if is_released and (context.loading or not tensor._is_initialized()):
                raise InvalidError(
                    f"{name!r} is under sharding stage 3, so the state must have its layer, and "
                    "not the bare tensor"
                )
        super().add(context, names, tensors, scope, part)

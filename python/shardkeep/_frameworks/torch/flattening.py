"""A tensor subclass as it describes itself: its inner tensors, and its metadata."""

import copyreg
import types
from collections.abc import Mapping
from typing import Any

import torch

from shardkeep.adapters import InvalidError

from .tensors import is_dtensor_class

CLASS = "__class__"  # As in the description of a pickled object.
_SCALARS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.Size)
_DEEPEST = 16


def is_flattened(kind: type) -> bool:
    """Whether a class is saved as its inner tensors. The result of a collective is waited for."""
    return (
        hasattr(kind, "__tensor_flatten__")
        and not hasattr(kind, "trigger_wait")
        and not is_dtensor_class(kind)
    )


def class_name(kind: Any) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def defined_class(name: str) -> Any:
    """The newest subclass of that name which the program has defined. It imports nothing."""
    kinds: list[type] = [torch.Tensor]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    return next((k for k in reversed(kinds) if class_name(k) == name and is_flattened(k)), None)


def attributes_of(tensor: Any) -> dict[str, Any]:
    slots = copyreg._slotnames(type(tensor))  # type: ignore[attr-defined]
    return dict(vars(tensor)) | {key: getattr(tensor, key) for key in slots if hasattr(tensor, key)}


def described(value: Any, depth: int = 0) -> Any:
    """`value` as plain values, spelled as the reader of torch.save's files spells them."""
    if type(value) in _SCALARS or isinstance(value, torch.device):
        return value
    if isinstance(value, torch.Tensor):
        raise TypeError("it holds a tensor")
    if depth > _DEEPEST:
        raise TypeError("it holds itself, or is nested too deeply")
    if type(value) in (list, tuple, set, frozenset):
        return type(value)(described(item, depth + 1) for item in value)
    if isinstance(value, dict):
        return {key: described(item, depth + 1) for key, item in value.items()}
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        return class_name(value)
    if isinstance(value, torch.layout | torch.memory_format):
        return str(value)
    reduced = value.__reduce_ex__(2)
    if isinstance(reduced, str):
        return reduced
    parts: list[Any] = [*reduced, None]
    maker, arguments, state = parts[:3]
    if maker.__name__ == "__newobj__":
        maker, arguments = arguments[0], arguments[1:]
    members = state if isinstance(state, dict) else {} if state is None else {"__state__": state}
    fields = ({"__args__": arguments} if arguments else {}) | members
    return {CLASS: class_name(maker)} | described(fields, depth + 1)


def _is_same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        is_alike = (first.shape, first.dtype) == (second.shape, second.dtype)
        return is_alike and bool(
            ((first == second) | ((first != first) & (second != second))).all()
        )
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and _is_same([*first.values()], [*second.values()])
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_is_same, first, second))
    try:
        return bool(described(first) == described(second))
    except TypeError:
        return False


def _holds_tensor(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_tensor, value.values() if isinstance(value, dict) else value))
    return isinstance(value, torch.Tensor)


def _address(tensor: torch.Tensor) -> int:
    """Where its own memory is, or 0 for a wrapper, which has none."""
    try:
        return torch.Tensor.data_ptr(tensor)
    except RuntimeError:
        return 0


def innermost(tensor: Any) -> Any:
    """The first tensor in it that has memory of its own."""
    while hasattr(type(tensor), "__tensor_flatten__") and (keys := tensor.__tensor_flatten__()[0]):
        tensor = getattr(tensor, keys[0])
    return tensor


class Flattened:
    """A plain tensor counts as a subclass whose one inner tensor is itself."""

    def __init__(self, name: str, tensor: Any) -> None:
        self.name, self.tensor = name, tensor
        self.is_plain = not is_flattened(type(tensor))
        self.inner: dict[str, Any] = {"values": tensor}
        self.derived: dict[str, Any] = {}  # Other tensors of its own, which a pickle has too.
        self.metadata: Any = None
        if self.is_plain:
            return
        if tensor.layout != torch.strided or tensor.is_nested:
            raise InvalidError(
                f"{name!r} is a sparse, nested or quantized tensor; give a dense one"
            )
        try:
            keys, self.metadata = tensor.__tensor_flatten__()
            self.inner = {key: getattr(tensor, key) for key in keys}
        except Exception as error:
            raise self.refusal(f"its __tensor_flatten__ fails with {error!r}") from error

    def tensors(self) -> dict[str, Any]:
        return self.inner | self.derived

    def refusal(self, why: str) -> InvalidError:
        return InvalidError(
            f"{self.name!r} is a {type(self.tensor).__name__}, which would not come back whole: "
            f"{why}. Fix the class, or give it to sk.register"
        )

    def description(self) -> Any:
        try:
            return described(self.metadata)
        except Exception as error:
            raise self.refusal(f"its metadata cannot be recorded, as {error}") from error

    def rebuilt(self, inner: Mapping[str, Any] | None = None) -> Any:
        tensor = self.tensor
        try:
            return type(tensor).__tensor_unflatten__(
                dict(inner or self.inner), self.metadata, tensor.shape, tensor.stride()
            )
        except Exception as error:
            raise self.refusal(f"its __tensor_unflatten__ fails with {error!r}") from error

    def check_whole(self) -> None:
        """Refuses a tensor that is more than its inner tensors and its metadata."""
        if self.is_plain:
            return
        if not self.inner:
            raise self.refusal("its __tensor_flatten__ names no tensor")
        for key, inner in self.inner.items():
            if not isinstance(inner, torch.Tensor):
                raise self.refusal(f"its {key!r} is a {type(inner).__name__}, and not a tensor")
            again = getattr(self.tensor, key)
            if again is not inner and _address(again) != _address(inner):
                raise self.refusal(f"its {key!r} is a copy, which a load would fill in vain")
        if (own := _address(self.tensor)) and own not in map(_address, self.inner.values()):
            raise self.refusal("it has memory of its own, which its __tensor_flatten__ leaves out")
        rebuilt = self.rebuilt()
        if (type(rebuilt), getattr(rebuilt, "shape", None)) != (
            type(self.tensor),
            self.tensor.shape,
        ):
            raise self.refusal("its __tensor_unflatten__ gives another class or shape")
        # Frameworks put marks and gradients on any parameter, and those are not the class's.
        made = attributes_of(rebuilt)
        for key, value in attributes_of(self.tensor).items():
            if key in made:
                is_lost = key not in self.inner and not _is_same(value, made[key])
            else:
                is_lost = key not in self.inner and "grad" not in key and _holds_tensor(value)
            if is_lost:
                raise self.refusal(f"its __tensor_flatten__ leaves out {key!r}")

    def refresh(self) -> None:
        """Works out again the attributes that follow from the inner tensors."""
        for key, value in {} if self.is_plain else attributes_of(self.rebuilt()).items():
            if key not in self.tensors():
                setattr(self.tensor, key, value)


def cloned(name: str, tensor: Any) -> Any:
    """A copy that does not depend on which operators the subclass has."""
    flat = Flattened(name, tensor)
    if flat.is_plain:
        return tensor.detach().clone()
    return flat.rebuilt({key: cloned(name, inner) for key, inner in flat.inner.items()})

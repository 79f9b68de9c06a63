"""Optimizers, by parameter name.

Each parameter has its state ("<optimizer>/<parameter>/exp_avg") and the hyperparameters of its
group ("<optimizer>/<parameter>/param_group"), so that ranks may hold any parameters in any groups.
Where another program has stored no names, "@param<position>" stands for them.
"""

import collections
import operator
from typing import Any

import torch

from shardkeep._frameworks.optimizer_dicts import (
    GROUP,
    check_model,
    empty_group,
    is_by_position,
    origin_of,
    settings_of,
    state_keys_under,
)
from shardkeep.adapters import (
    Finish,
    Handler,
    InvalidError,
    Kind,
    LoadContext,
    Mode,
    SaveContext,
    Scope,
    Stored,
    StoredEntry,
    or_else,
    unescape,
)

from .flattening import is_flattened
from .held_state import check_class, optimizers_seen
from .optimizer_saving import algorithm_of, checked_state_dict, extras_of, save_optimizer
from .parameters import Parameter, named_groups, sole_model
from .partitioned import View, view_of
from .subclass_records import is_subclass
from .subclass_state import SubclassState, low_bit_in, note_uniform
from .tensors import allocate, dtype_named, has_shards, is_dtensor_class, local_of

# How a step is computed depends on the hardware, and so is up to the program that resumes.
IMPLEMENTATION = ("foreach", "fused", "capturable", "differentiable")


# The keys of torch.optim's state that are numbers, and its algorithms with state of other shapes.
SCALARS = ("step", "mu_product", "eta", "mu")
_OWN_SHAPES = ("Adafactor", "LBFGS")


def check_algorithm(stored: Stored, name: str, optimizer: torch.optim.Optimizer) -> str:
    return origin_of(stored, name, optimizer, algorithm_of(optimizer))


def counts_on_device(group: dict[str, Any]) -> bool:
    return bool(group.get("fused") or group.get("capturable"))


def _is_counter(key: str, *, plain: bool) -> bool:
    """Whether it is 0-d state that stays on the host, unless the group counts on the device."""
    return key == "step" or (plain and key == "mu_product")


def _moved(item: Any, device: torch.device, group: dict[str, Any], key: Any = None) -> Any:
    """Moves nested tensors to the parameter's device, as load_state_dict does."""
    if isinstance(item, torch.Tensor):
        return item if key == "step" and not counts_on_device(group) else item.to(device)
    if isinstance(item, dict):
        for own in item:
            item[own] = _moved(item[own], device, group, own)
    elif isinstance(item, list | collections.deque):
        for at in range(len(item)):
            item[at] = _moved(item[at], device, group)
    elif isinstance(item, tuple):
        items = [_moved(one, device, group) for one in item]
        if any(map(operator.is_not, items, item)):
            return tuple.__new__(type(item), items)
    return item


class OptimizerHandler(Handler):
    """An optimizer is handled last, since it finds its parameters' names among the others."""

    def save(self, context: SaveContext, name: str, node: Any, scope: Scope) -> None:
        check_class(name, node)
        context.shared(optimizers_seen).add(id(node))
        context.defer(lambda: save_optimizer(context, name, node, scope))

    def load(self, context: LoadContext, name: str, node: Any, scope: Scope, mode: Mode) -> Finish:
        check_class(name, node)
        restorer = _Restorer(context, name, node, scope)
        context.defer(restorer.request)
        return restorer.finish


class _Restorer:
    """Allocates the state from the checkpoint's catalog, so a fresh optimizer needs no step."""

    def __init__(
        self, context: LoadContext, name: str, optimizer: torch.optim.Optimizer, scope: Scope
    ) -> None:
        self._context = context
        self._stored = context.stored
        self._name = name
        self._given = self._optimizer = optimizer
        self._view = View(optimizer)
        self._scope = scope
        self._state_dict: dict[str, Any] = {}
        self._states: list[tuple[torch.Tensor, int, dict[str, Finish]]] = []
        self._settings: list[list[str]] = []  # For each group, the names of its stored settings.
        self._extras: Finish | None = None
        self._taken: set[str] = set()  # The prefixes that some parameter has.
        self._algorithm = ""
        self._low_bit: Any = None
        self._saved_model = ""
        self._positions: dict[int, int] = {}  # By the id of a parameter.
        self._given_names: dict[int, str] = {}  # Likewise, the names given to the optimizer.

    def request(self) -> None:
        self._view = view_of(self._context, self._name, self._given)
        self._optimizer = self._view.plain
        self._algorithm = algorithm_of(self._optimizer)
        self._low_bit = low_bit_in(self._optimizer)
        self._state_dict = checked_state_dict(self._name, self._optimizer)
        groups = named_groups(self._context, self._name, self._optimizer)
        self._saved_model = check_algorithm(self._stored, self._name, self._optimizer)
        check_model(self._context, self._name, self._saved_model, sole_model(groups))
        self._taken = {f"{self._name}/{p.label}" for group in groups for p in group}
        self._find_positions(groups)
        for number, group in enumerate(self._state_dict["param_groups"]):
            self._given_names.update(
                zip(map(id, groups[number]), group.get("param_names", ()), strict=False)
            )
            names = [
                self._request_parameter(parameter, index, group)
                for parameter, index in zip(groups[number], group["params"], strict=True)
            ]
            self._settings.append(names or [empty_group(self._name, number)])
        for part in self._stored.children(self._name):
            if part.startswith("@group"):
                self._context.request_value(f"{self._name}/{part}", self._scope)
        extras, place = extras_of(self._state_dict), f"{self._name}/@extra"
        if extras or self._stored.has(place):
            self._extras = self._context.visit(place, extras, self._scope, Mode.COPY)

    def _find_positions(self, groups: list[list[Parameter]]) -> None:
        if not is_by_position(self._context, self._name, list(map(len, groups)), self._scope):
            return
        parameters = (parameter for group in groups for parameter in group)
        self._positions = {id(parameter): at for at, parameter in enumerate(parameters)}

    def _prefixes(self, parameter: Parameter) -> list[str]:
        """Where the parameter's state is stored: for a tied one, perhaps under each name."""
        own = f"{self._name}/{parameter.label}"
        if len(parameter.names) <= 1 and self._stored.find(f"{own}/{GROUP}"):
            return [own]
        names = list(parameter.names)
        names += [f.tied_to for n in parameter.names if (f := self._stored.find(n)) and f.tied_to]
        qualified = "/" in parameter.label
        if qualified and self._saved_model:  # Then only that model's parameters have state.
            names = [n for n in names if n.startswith(self._saved_model + "/")]
        # In the job that saved it, the optimizer may have spanned more models, or fewer.
        for spelling in (qualified, not qualified):
            labels = dict.fromkeys(n if spelling else n.rpartition("/")[2] for n in names)
            prefixes = [f"{self._name}/{label}" for label in labels]
            free = [p for p in prefixes if p == own or p not in self._taken]
            if stored := [p for p in free if self._stored.has(p)]:
                self._taken.update(stored)
                return stored
        if id(parameter) in self._given_names:  # They may be relative to a part of the model.
            given = f"{self._name}/{self._given_names[id(parameter)]}"
            if given not in self._taken and self._stored.has(given):
                self._taken.add(given)
                return [given]
        if id(parameter) in self._positions:
            return [f"{self._name}/@param{self._positions[id(parameter)]}"]
        return [own]

    def _request_parameter(self, parameter: Parameter, index: int, group: dict[str, Any]) -> str:
        first, *others = self._prefixes(parameter)
        scope = Scope.PER_RANK if parameter.scope is Scope.PER_RANK else self._scope
        present = self._state_dict["state"].get(index, {})
        self._context.request_value(f"{first}/{GROUP}", self._scope)
        if id(parameter.tensor) in self._view.elsewhere:
            return f"{first}/{GROUP}"
        items: dict[str, Finish] = {}
        targets = {}
        subclass = SubclassState(
            self._context, self._optimizer, self._low_bit, parameter.tensor, group
        )
        for part in state_keys_under(self._context, first, scope):
            key, name = unescape(part), f"{first}/{part}"
            found = self._stored.find(name)
            if found is not None and found.kind is Kind.TENSOR:
                item = self._state_tensor(parameter, key, found, present.get(key), group)
                if self._low_bit is not None:
                    note_uniform(item)
                targets[part] = item if key == "step" else parameter.wrap(item)
                filled = self._context.fill(name, targets[part], scope)
                items[key] = lambda filled=filled, item=item: (filled(), item)[1]  # type: ignore[misc]
            elif found is not None and is_subclass(found):
                items[key] = subclass.request(key, found, present.get(key), scope)
                if found.loadable and others:
                    targets[part] = items[key]()
            else:
                items[key] = self._nested(parameter, name, scope, group)
        for other in others:  # The core checks that these equal the first.
            for part in self._stored.children(other):
                if part in targets:
                    self._context.tensor(f"{other}/{part}", targets[part], scope)
                else:
                    self._context.build(f"{other}/{part}", scope)
        if items or self._stored.has(first):
            self._states.append((parameter.tensor, index, items))
        return f"{first}/{GROUP}"

    def _nested(self, parameter: Parameter, name: str, scope: Scope, group: Any) -> Finish:
        """State that is a value, a list or a dict. Shards in it are cut as the parameter is."""
        found, tensor = self._stored.find(name), parameter.tensor
        is_sharded = is_dtensor_class(type(tensor)) or parameter.part is not None
        if is_sharded and has_shards(self._stored, name):
            if found is not None and found.kind is Kind.TENSOR:
                item = self._state_tensor(parameter, "", found, None, group)
                filled = self._context.fill(name, parameter.wrap(item), scope)
                return lambda: (filled(), item)[1]
            if found is not None and is_subclass(found):
                own = SubclassState(self._context, self._optimizer, None, tensor, group)
                return own.request("", found, None, scope)
            kind = found.type if found else "dict"
            if kind in ("dict", "list", "tuple"):
                parts = self._stored.children(name)
                made = {p: self._nested(parameter, f"{name}/{p}", scope, group) for p in parts}
                if kind == "dict":
                    return lambda: {unescape(part): get() for part, get in made.items()}
                sequence = list if kind == "list" else tuple
                return lambda: sequence(made[part]() for part in sorted(made, key=int))
        build, device = self._context.build(name, scope), local_of(tensor).device
        key = unescape(name.rpartition("/")[2])
        return build if device.type == "cpu" else lambda: _moved(build(), device, group, key)

    def _state_tensor(
        self,
        parameter: Parameter,
        key: str,
        found: StoredEntry,
        present: Any,
        group: dict[str, Any],
    ) -> torch.Tensor:
        tensor: Any = parameter.tensor
        stored_shape = tuple(found.shape)
        whole = tuple(parameter.part.global_shape if parameter.part else tensor.shape)
        saved = self._stored.find(parameter.names[0]) if parameter.names else None
        if saved is not None and saved.kind is Kind.TENSOR and self._context.options.grows:
            whole = tuple(saved.shape)
        follows = stored_shape == whole and (bool(whole) or key not in SCALARS)
        plain = type(self._optimizer).__module__.startswith("torch.optim")
        if plain and stored_shape and not follows and self._algorithm not in _OWN_SHAPES:
            raise InvalidError(
                f"{found.name!r} has shape {list(stored_shape)}, but its parameter {list(whole)}"
            )
        # State keeps its stored dtype. If that was its parameter's, it follows the parameter.
        dtype = dtype_named(found.dtype)
        if key in SCALARS and plain:  # A step in bfloat16 would stop counting.
            dtype = torch.promote_types(dtype, torch.float32)
        elif (follows or stored_shape) and (saved.dtype == found.dtype if saved else plain):
            dtype = tensor.dtype
        shape = tuple(tensor.shape) if follows else stored_shape
        if self._low_bit is not None and is_flattened(type(local_of(present))):
            present = None  # The job that saved it had shards too small to be quantized.
        if isinstance(present, torch.Tensor) and (present.shape, present.dtype) == (shape, dtype):
            return present
        if follows:
            return torch.zeros_like(tensor, dtype=dtype, requires_grad=False)
        item = allocate(found).to(dtype)
        if stored_shape or counts_on_device(group) or not _is_counter(key, plain=plain):
            item = item.to(local_of(tensor).device)
        if stored_shape and is_dtensor_class(type(tensor)):  # Replicated, as new_zeros makes it.
            item = type(tensor).from_local(item, tensor.device_mesh, run_check=False)
        return item

    def _group(self, names: list[str], group: dict[str, Any], first: Any) -> dict[str, Any]:
        """`first` is the group's first parameter, or None."""
        settings = settings_of(self._context, names)
        for key, value in settings.items():
            if isinstance(group.get(key), torch.Tensor):  # A compiled step has its address.
                settings[key] = group[key].detach().copy_(torch.as_tensor(value))
            elif isinstance(value, torch.Tensor) and first is not None:
                is_on_device = value.ndim or counts_on_device(group)
                settings[key] = value.to(local_of(first).device) if is_on_device else value
        return {k: v for k, v in settings.items() if k not in IMPLEMENTATION or k not in group}

    def finish(self) -> torch.optim.Optimizer:
        self._put_in()
        self._view.put_back()
        return self._given

    def _put_in(self) -> None:
        optimizer = self._optimizer
        groups = self._state_dict["param_groups"]
        firsts = [next(iter(group["params"]), None) for group in optimizer.param_groups]
        settings = [self._group(*each) for each in zip(self._settings, groups, firsts, strict=True)]
        loaded = []
        for tensor, index, finishes in self._states:
            build = lambda finishes=finishes: {k: f() for k, f in finishes.items()}  # noqa: E731
            if (items := or_else(build, None)) is not None:
                loaded.append((tensor, index, items))

        if self._extras is None and not _customizes_loading(optimizer):
            for group, values in zip(optimizer.param_groups, settings, strict=True):
                group.update(values)
            for tensor, _, items in loaded:
                optimizer.state.pop(tensor, None)
                if items:
                    optimizer.state[tensor] = items
            # As load_state_dict does: this is where AdamW insists on its kind of weight decay.
            optimizer.__setstate__(
                {"state": optimizer.state, "param_groups": optimizer.param_groups}
            )
            return

        extras = self._extras() if self._extras else {}
        state = self._state_dict["state"] | {index: items for _, index, items in loaded}
        optimizer.load_state_dict(
            extras
            | {
                "state": {k: v for k, v in state.items() if v != {}} | extras.get("state", {}),
                "param_groups": [g | values for g, values in zip(groups, settings, strict=True)],
            }
        )
        for tensor, _, items in loaded:  # The base class has cast state to the parameter's dtype.
            for key, item in items.items():
                now = optimizer.state[tensor].get(key)
                if isinstance(now, torch.Tensor) and now.dtype != getattr(item, "dtype", now.dtype):
                    optimizer.state[tensor][key] = item


def _customizes_loading(optimizer: torch.optim.Optimizer) -> bool:
    base, kind = torch.optim.Optimizer, type(optimizer)
    return bool(
        kind.state_dict is not base.state_dict
        or kind.load_state_dict is not base.load_state_dict
        or getattr(optimizer, "_optimizer_load_state_dict_pre_hooks", None)
        or getattr(optimizer, "_optimizer_load_state_dict_post_hooks", None)
    )

"""Runs the code with which a model loads itself: hooks, and methods that it overrides."""

import contextlib
import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch

from shardkeep.adapters import InvalidError

from .borrowing import are_same, borrowed
from .rehearsal import rehearsal
from .storages import is_dense
from .survey import Survey, standard_entries, state_dict_of
from .wrappers import is_own_code, prefixed_modules, unwrapped


def loads_itself(module: torch.nn.Module) -> bool:
    code = (type(module)._load_from_state_dict, *module._load_state_dict_pre_hooks.values())
    return any(map(is_own_code, code))


class Hooks:
    """Those of the first of `modules`, which has the others. Names have no wrappers' prefixes.

    Attributes:
        prefixes: What the names begin with that the model's own code gets to see.
    """

    def __init__(self, name: str, modules: list[torch.nn.Module], survey: Survey | None) -> None:
        self._name, self._modules, self._root = name, modules, modules[0]
        self.survey = survey or Survey()
        self.prefixes: tuple[str, ...] = ()
        if is_own_code(self._root.load_state_dict):
            self.prefixes = ("",)
        elif any(map(loads_itself, modules)):
            self.prefixes = tuple(k for k, x in prefixed_modules(self._root) if loads_itself(x))

    def see(self, name: str) -> bool:
        return name.startswith(self.prefixes)

    def run_afterwards(self) -> bool:
        hooks = (hook for m in self._modules for hook in m._load_state_dict_post_hooks.values())
        return any(map(is_own_code, hooks))

    @contextlib.contextmanager
    def _judging(self, given: Mapping[str, Any], needed: Collection[str]) -> Iterator[None]:
        """Lets PyTorch pass over what is filled in place or never saved, and over nothing else."""
        root, survey = self._root, self.survey
        expected = {*needed, *survey.folded, *(unwrapped(root, key) for key in given)}
        faults: list[str] = []

        def judge(_module: Any, keys: Any) -> None:
            missing, unexpected = keys.missing_keys, keys.unexpected_keys
            missing[:] = [key for key in missing if unwrapped(root, key) in expected]
            unexpected[:] = [key for key in unexpected if unwrapped(root, key) not in survey.views]
            faults[:] = [f"ignores {key!r}" for key in unexpected]
            faults.extend(f"leaves {key!r} as it was" for key in missing)

        hooks: Any = root._load_state_dict_post_hooks
        hooks[judge] = judge
        try:
            yield
        finally:
            del hooks[judge]
        if faults:  # Its load_state_dict is not strict.
            raise InvalidError(f"load_state_dict of {self._name!r} {faults[0]}")

    def load(
        self, state_dict: Any, is_in_place: Callable[[str], bool], needed: Collection[str] = ()
    ) -> None:
        """Calls load_state_dict.

        Args:
            state_dict: What it gets.
            is_in_place: Says which of the keys have the model's own memory, filled already.
            needed: Names that `state_dict` lacks, and that the hooks must make of others.
        """
        places = [(m._parameters, *item) for m in self._modules for item in m._parameters.items()]
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._judging(state_dict, needed))
            if self.prefixes:
                state_dict = stack.enter_context(borrowed(state_dict, is_in_place))
            self._root.load_state_dict(state_dict)
            for place in places:
                _keep_parameter(*place)
        self.survey.is_loadable = True

    def rehearse(self, state_dict: Any, needed: Collection[str] = ()) -> dict[str, Any]:
        """Fails as `load` would, and changes nothing. Returns the shapes that it would lead to."""
        with rehearsal(self._modules):
            with self._judging(state_dict, needed):
                self._root.load_state_dict(copy.copy(state_dict))
            entries = (*state_dict_of(self._root).items(), *standard_entries(self._root))
            return {unwrapped(self._root, key): getattr(x, "shape", None) for key, x in entries}


def _keep_parameter(holder: dict[str, Any], key: str, old: Any) -> None:
    """An optimizer would go on training a parameter that a hook has replaced."""
    new: Any = holder.get(key)
    if new is old or not (is_dense(old) and is_dense(new) and old.requires_grad):
        return
    if type(new) is type(old) and new.device == old.device:
        if not are_same(old, new):
            old.data, old.grad = new.data, None
        holder[key] = old

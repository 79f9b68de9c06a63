"""Optimizer state as it is stored, by parameter, and how it fills an optimizer's state_dict."""

from collections.abc import Mapping
from typing import Any

from shardkeep.adapters import (
    Finish,
    InvalidError,
    LoadContext,
    Mode,
    Scope,
    Stored,
    escape,
    unescape,
)

GROUP = "param_group"
POSITIONS = "@positions"  # The size of each group, if any parameter is stored by position.
POWERS = ("beta1_pow_acc", "beta2_pow_acc")  # How Paddle counts Adam's steps.


def state_keys_under(context: LoadContext, prefix: str, scope: Scope) -> list[str]:
    """The keys of a parameter's stored state, without Paddle's powers, which would go stale."""
    parts = context.stored.children(prefix)
    for part in parts:
        if part in POWERS:
            context.build(f"{prefix}/{part}", scope)  # So that it does not count as unused.
    return [part for part in parts if part != GROUP and part not in POWERS]


def origin_of(stored: Stored, name: str, optimizer: Any, own_algorithm: str) -> str:
    """Refuses another algorithm's state. Returns the key of the model that it was for, if known."""
    found = stored.find(name)
    if found is None or not found.type.startswith("optimizer:"):
        return ""
    _, algorithm, saved_model = found.type.split(":", 2)
    if algorithm and own_algorithm not in ("", algorithm):
        raise InvalidError(
            f"{name!r} was saved from {algorithm}, and cannot be loaded into "
            f"{type(optimizer).__name__}; leave it out of the state to start it afresh"
        )
    return saved_model


def check_model(context: LoadContext, name: str, saved_model: str, model: str) -> None:
    if model and saved_model != model and context.is_model(saved_model):
        raise InvalidError(
            f"{name!r} was saved for the parameters of {saved_model!r}, but now has those of "
            f"{model!r}"
        )


def empty_group(name: str, number: int) -> str:
    return f"{name}/@group{number}"


def is_by_position(context: LoadContext, name: str, sizes: list[int], scope: Scope) -> bool:
    """Whether the optimizer is stored by position. Its groups must then have had these `sizes`."""
    place = f"{name}/{POSITIONS}"
    if context.stored.find(place) is None:
        return False
    context.request_value(place, scope)
    if (saved := context.stored.value(place)) != sizes:
        raise InvalidError(
            f"{name!r} is stored by position, for groups of {saved} parameters, but its "
            f"groups have {sizes}; group them as they were saved, or leave it out of the state"
        )
    return True


def settings_in(group: Mapping[str, Any]) -> dict[str, Any]:
    """The hyperparameters of a live group: all but its members."""
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def settings_of(context: LoadContext, names: list[str]) -> dict[str, Any]:
    """The loaded hyperparameters of a group, whose parameters each have them under a name."""
    texts = {text: name for name in names if (text := context.loaded_text(name)) is not None}
    if len(texts) > 1:
        a, b = list(texts.values())[:2]
        raise InvalidError(
            f"{a!r} and {b!r} differ, but their parameters are now in one group; group them "
            "as they were saved"
        )
    return context.loaded_value(next(iter(texts.values()))) if texts else {}


class OptimizerDict:
    def __init__(self, context: LoadContext, name: str, scope: Scope, mode: Mode) -> None:
        self._context = context
        self._name = name
        self._scope = scope
        self._mode = mode

    @staticmethod
    def is_one(node: Any) -> bool:
        return isinstance(node, Mapping) and any(
            str(key).partition(".")[0] == "param_groups" for key in node
        )

    def visit(self, node: Mapping[str, Any]) -> Finish:
        fixes = self._nested(node) if "param_groups" in node else self._flattened(node)
        return self._context.update(self._name, node, fixes, self._mode) or (lambda: node)

    def _visit(self, name: str, node: Any) -> Finish:
        return self._context.visit(name, node, self._scope, self._mode) or (lambda: node)

    def _state_of(self, prefix: str, live: Mapping[str, Any]) -> Finish:
        fixes = {
            key: self._visit(f"{prefix}/{escape(key, prefix)}", item) for key, item in live.items()
        }
        for part in state_keys_under(self._context, prefix, self._scope):
            if (key := unescape(part)) not in fixes:
                fixes[key] = self._context.build(f"{prefix}/{part}", self._scope, framework="torch")
        return self._context.update(prefix, dict(live), fixes, self._mode) or dict

    def _settings(self, prefixes: list[str]) -> Finish:
        names = [f"{prefix}/{GROUP}" for prefix in prefixes]
        for name in names:
            self._context.request_value(name, self._scope)
        return lambda: settings_of(self._context, names)

    def _nested(self, node: Mapping[str, Any]) -> dict[Any, Finish]:
        groups, state = node["param_groups"], node.get("state", {})
        sizes = [len(group["params"]) for group in groups]
        by_position = is_by_position(self._context, self._name, sizes, self._scope)
        states: dict[Any, Finish] = {}
        settings: list[Finish] = []
        for number, group in enumerate(groups):
            prefixes = []
            for key, label in zip(
                group["params"], group.get("param_names", group["params"]), strict=True
            ):
                part = escape(key if isinstance(key, str) else label, self._name)
                prefixes.append(f"{self._name}/{f'@param{len(states)}' if by_position else part}")
                states[key] = self._state_of(prefixes[-1], state.get(key, {}))
            empty = empty_group(self._name, number)
            settings.append(self._settings(prefixes) if prefixes else self._visit(empty, None))

        def filled_groups() -> list[dict[str, Any]]:
            return [dict(g) | (get() or {}) for g, get in zip(groups, settings, strict=True)]

        extras = {
            key: self._visit(f"{self._name}/@extra/{escape(key, self._name)}", item)
            for key, item in node.items()
            if key not in ("state", "param_groups")
        }
        return extras | {
            "state": lambda: {key: held for key, get in states.items() if (held := get())},
            "param_groups": filled_groups,
        }

    def _flattened(self, node: Mapping[str, Any]) -> dict[Any, Finish]:
        """The keys are as in "state.<parameter>.step" and "param_groups.<parameter>.lr"."""
        fixes: dict[Any, Finish] = {}
        settings: dict[str, Finish] = {}
        for key, item in node.items():
            kind, _, rest = key.partition(".")
            label, _, last = rest.rpartition(".")
            prefix = f"{self._name}/{escape(label, self._name)}"
            if kind == "state":
                fixes[key] = self._visit(f"{prefix}/{escape(last, prefix)}", item)
                continue
            if prefix not in settings:
                settings[prefix] = self._settings([prefix])
                state_keys_under(self._context, prefix, self._scope)
            get = settings[prefix]
            fixes[key] = lambda get=get, last=last, item=item: get().get(last, item)  # type: ignore[misc]
        return fixes

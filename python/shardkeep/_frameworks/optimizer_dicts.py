"""Fills an optimizer's state_dict, as a Stateful gives it, from state stored by parameter."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from shardkeep._base.errors import InvalidError
from shardkeep._base.names import escape, unescape

if TYPE_CHECKING:
    from shardkeep._core import Scope
    from shardkeep._state.load_walk import Finish, Loader, Mode
    from shardkeep._state.stored import Stored

GROUP = "param_group"
POSITIONS = "@positions"  # The size of each group, if any parameter is stored by position.
POWERS = ("beta1_pow_acc", "beta2_pow_acc")  # How Paddle counts Adam's steps.


def slots_under(loader: Loader, prefix: str, scope: Scope) -> list[str]:
    """A parameter's stored slots that PyTorch takes. It would let Paddle's powers go stale."""
    parts = loader.stored.children(prefix)
    for part in parts:
        if part in POWERS:
            loader.adopt(f"{prefix}/{part}", scope)  # So that it does not count as unused.
    return [part for part in parts if part != GROUP and part not in POWERS]


def origin_of(stored: Stored, name: str, optimizer: Any, own_algorithm: str) -> str:
    """Refuses the state of another. Returns the key of the model that it was for, if known."""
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


def check_model(loader: Loader, name: str, saved_model: str, model: str) -> None:
    if model and saved_model != model and saved_model in loader.builder.models:
        raise InvalidError(
            f"{name!r} was saved for the parameters of {saved_model!r}, but now has those of "
            f"{model!r}"
        )


def empty_group(name: str, number: int) -> str:
    return f"{name}/@group{number}"


def is_by_position(loader: Loader, name: str, sizes: list[int], scope: Scope) -> bool:
    """Fails if it is, and its groups had other sizes."""
    place = f"{name}/{POSITIONS}"
    if (found := loader.stored.find(place)) is None:
        return False
    loader.ask_value(place, scope)
    if (saved := loader.peek(found)) != sizes:
        raise InvalidError(
            f"{name!r} is stored by position, for groups of {saved} parameters, but its "
            f"groups have {sizes}; group them as they were saved, or leave it out of the state"
        )
    return True


def settings_of(loader: Loader, names: list[str]) -> dict[str, Any]:
    """Those of a group whose parameters have theirs under `names`."""
    texts = {loader.texts[name]: name for name in names if name in loader.texts}
    if len(texts) > 1:
        a, b = list(texts.values())[:2]
        raise InvalidError(
            f"{a!r} and {b!r} differ, but their parameters are now in one group; group them "
            "as they were saved"
        )
    return loader.built_value(next(iter(texts.values()))) if texts else {}


class OptimizerDict:
    def __init__(self, loader: Loader, name: str, scope: Scope, mode: Mode) -> None:
        self._loader = loader
        self._name = name
        self._scope = scope
        self._mode = mode

    @staticmethod
    def is_one(node: Any) -> bool:
        return isinstance(node, Mapping) and any(
            str(key).partition(".")[0] == "param_groups" for key in node
        )

    def visit(self, node: Mapping[str, Any]) -> Finish | None:
        fixes = self._nested(node) if "param_groups" in node else self._flattened(node)
        return self._loader.apply(node, fixes, self._mode)

    def _visit(self, name: str, node: Any) -> Finish:
        return self._loader.visit(name, node, self._scope, self._mode) or (lambda: node)

    def _slots(self, prefix: str, live: Mapping[str, Any]) -> Finish:
        fixes = {
            key: self._visit(f"{prefix}/{escape(key, prefix)}", slot) for key, slot in live.items()
        }
        for part in slots_under(self._loader, prefix, self._scope):
            if (key := unescape(part)) not in fixes:
                fixes[key] = self._loader.adopt(f"{prefix}/{part}", self._scope, into="torch")
        return self._loader.apply(dict(live), fixes, self._mode) or dict

    def _settings(self, prefixes: list[str]) -> Finish:
        names = [f"{prefix}/{GROUP}" for prefix in prefixes]
        for name in names:
            self._loader.ask_value(name, self._scope)
        return lambda: settings_of(self._loader, names)

    def _nested(self, node: Mapping[str, Any]) -> dict[Any, Finish]:
        groups, state = node["param_groups"], node.get("state", {})
        sizes = [len(group["params"]) for group in groups]
        by_position = is_by_position(self._loader, self._name, sizes, self._scope)
        slots: dict[Any, Finish] = {}
        settings: list[Finish] = []
        for number, group in enumerate(groups):
            prefixes = []
            for key, label in zip(
                group["params"], group.get("param_names", group["params"]), strict=True
            ):
                part = escape(key if isinstance(key, str) else label, self._name)
                prefixes.append(f"{self._name}/{f'@param{len(slots)}' if by_position else part}")
                slots[key] = self._slots(prefixes[-1], state.get(key, {}))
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
            "state": lambda: {key: held for key, get in slots.items() if (held := get())},
            "param_groups": filled_groups,
        }

    def _flattened(self, node: Mapping[str, Any]) -> dict[Any, Finish]:
        """With keys such as "state.<parameter>.step" and "param_groups.<parameter>.lr"."""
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
                slots_under(self._loader, prefix, self._scope)
            get = settings[prefix]
            fixes[key] = lambda get=get, last=last, item=item: get().get(last, item)  # type: ignore[misc]
        return fixes

"""The adapter for OmegaConf. It is imported only once the program has imported omegaconf.

An interpolation that calls a resolver is code, so a load never takes one from a checkpoint. The
config keeps its own if that is the same, and otherwise gets the result that was saved with it.
"""

import contextlib
import functools
import operator
import re
from collections.abc import Iterator
from typing import Any

from omegaconf import MISSING, Container, OmegaConf, flag_override

from shardkeep import adapters

_Path = tuple[Any, ...]
_REFERENCE = re.compile(r"\$\{[\w.\[\]-]*\}")
_ABSENT = object()


def _raw(config: Any) -> Any:
    return OmegaConf.to_container(config, resolve=False)


def _items(raw: Any) -> dict[Any, Any]:
    if isinstance(raw, list | tuple):
        return dict(enumerate(raw))
    return raw if isinstance(raw, dict) else {}


def _rebuilt(raw: Any, items: dict[Any, Any]) -> Any:
    return items if isinstance(raw, dict) else type(raw)(items.values())


def _is_interpolation(raw: Any) -> bool:
    return isinstance(raw, str) and "${" in raw


def _calls_resolver(text: str) -> bool:
    rest, count = _REFERENCE.subn("", text)
    return _calls_resolver(rest) if count else "${" in text


def _interpolations(raw: Any, path: _Path = ()) -> Iterator[tuple[_Path, str]]:
    if _is_interpolation(raw):
        yield path, raw
    for key, item in _items(raw).items():
        yield from _interpolations(item, (*path, key))


def _result(config: Any, path: _Path) -> Any:
    """What an interpolation gives, or MISSING unless that is a plain value."""
    with contextlib.suppress(Exception):
        result = functools.reduce(operator.getitem, path, config)
        if isinstance(result, Container):
            return OmegaConf.to_container(result, resolve=True)
        if result is None or isinstance(result, bool | int | float | str):
            return result
    return MISSING


def _escaped(value: Any) -> Any:
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", lambda found: found[1] * 2 + "\\${", value)
    items = _items(value)
    return _rebuilt(value, {key: _escaped(x) for key, x in items.items()}) if items else value


def _without_code(raw: Any, own: Any, results: dict[_Path, Any], path: _Path = ()) -> Any:
    if _is_interpolation(raw) and _calls_resolver(raw) and raw != own:
        return _escaped(results.get(path, MISSING))
    items = {
        key: _without_code(item, _items(own).get(key), results, (*path, key))
        for key, item in _items(raw).items()
    }
    return _rebuilt(raw, items) if items else raw


def _writable(config: Any) -> Any:
    return flag_override(config, ["readonly", "struct"], False)


def _fill(config: Any, raw: Any) -> None:
    """The configs within it stay the objects that they are."""
    own = _raw(config)
    with _writable(config):
        if isinstance(raw, list):
            del config[len(raw) :]
            config.extend(raw[len(own) :])
        for key, item in _items(raw).items():
            old = _items(own).get(key, _ABSENT)
            if type(old) is type(item) and isinstance(item, dict | list):
                _fill(config[key], item)
            elif repr(old) != repr(item):
                config[key] = item


def _lacking(own: Any, raw: Any) -> Iterator[str]:
    for key, item in _items(own).items():
        part = adapters.escape(str(key), "")
        if key in _items(raw) and type(item) is type(raw[key]):
            yield from (f"{part}/{rest}" for rest in _lacking(item, raw[key]))
        elif isinstance(own, dict) and key not in raw:
            yield part


def _merged(raws: list[Any], own: Any) -> Any:
    """Where the ranks differed, as in `local_rank`, the config keeps what it has."""
    first = raws[0]
    if all(raw == first for raw in raws):
        return first
    if all(isinstance(raw, dict) and raw.keys() == first.keys() for raw in raws):
        own = _items(own)
        return {key: _merged([raw[key] for raw in raws], own.get(key, _ABSENT)) for key in first}
    if own is _ABSENT:
        raise ValueError("the ranks that saved it differed, in a setting that it does not have")
    return own


class _ConfigHandler(adapters.ValueHandler):
    def capture(self, node: Any) -> Any:
        # A part of a config may refer to what is outside it.
        raw, is_part = _raw(node), node._get_parent() is not None
        paths = (path for path, text in _interpolations(raw) if is_part or _calls_resolver(text))
        return {"config": raw, "results": {path: _result(node, path) for path in paths}}

    def restore(self, node: Any, state: Any) -> None:
        _fill(node, _without_code(state["config"], _raw(node), state["results"]))
        self._keep_results(node, state)

    def build(self, state: Any) -> Any:
        made = OmegaConf.create(_without_code(state["config"], None, state["results"]))
        self._keep_results(made, state)
        return made

    def _keep_results(self, config: Any, state: Any) -> None:
        for path, text in _interpolations(state["config"]):
            saved = state["results"].get(path, MISSING)
            if saved != MISSING and not _calls_resolver(text) and _result(config, path) != saved:
                holder = functools.reduce(operator.getitem, path[:-1], config)
                with _writable(holder):
                    holder[path[-1]] = _escaped(saved)

    def check(self, node: Any, state: Any) -> list[str]:
        own = _raw(node)
        if not isinstance(state, dict) or type(state.get("config")) is not type(own):
            raise TypeError("that is no such config")
        return list(_lacking(own, state["config"]))

    def merge(self, node: Any, states: list[Any]) -> Any:
        own = _ABSENT if node is None else _raw(node)
        return states[0] | {"config": _merged([state["config"] for state in states], own)}


class Configs(adapters.Framework):
    def handler_for(self, cls: type) -> adapters.ValueHandler | None:
        return _ConfigHandler() if issubclass(cls, Container) else None

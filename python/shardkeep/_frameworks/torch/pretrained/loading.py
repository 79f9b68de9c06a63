"""Prepares the load of a model, so that it gives what `from_pretrained` gives."""

import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch

from shardkeep.adapters import Context, Kind, LoadContext, escape, unescape

from .adapted import adapters_of, base_names
from .kinds import Member, base_of, library_of, models_among, shapes_below
from .tracing import inputs_of, traced, views_of


def left_on_meta(_context: Context) -> set[int]:
    """The ids of the tensors that stay on the meta device, for another load to fill."""
    return set()


def prepare_load(
    context: LoadContext,
    name: str,
    modules: list[torch.nn.Module],
    members: Callable[[], list[Member]],
) -> bool:
    """Call it before asking for the tensors of the first of `modules`, which has the others.

    Returns:
        Whether it has any such model, whose tensors may then be other objects.
    """
    models = models_among(modules) if context.stored.has(name) else []
    for prefix, model in models:
        _Load(context, name, prefix, model, shapes_below(prefix, members())).run()
    return bool(models)


class _Load:
    """Names are those below the model. A base name is what it would be with no adapter."""

    def __init__(
        self,
        context: LoadContext,
        name: str,
        prefix: str,
        model: Any,
        shapes: dict[str, tuple[int, ...]],
    ) -> None:
        self.context, self.name, self.prefix, self.model = context, name, prefix, model
        self.base = base_of(model)
        self.shapes = shapes
        self.is_transformers = library_of(self.base) == "transformers"
        self.optional: set[str] = set()  # What the checkpoint need not have.
        self.is_adapter_only = False
        self.rules: list[Any] | None = None  # transformers' rules that the files have needed.

    def full(self, key: str) -> str:
        return f"{self.name}/{escape(self.prefix + key, self.name)}"

    def find(self, key: str) -> Any:
        return self.context.stored.find(self.full(key))

    @functools.cached_property
    def skeleton(self) -> Any:
        from .skeleton import Skeleton

        return Skeleton.of(self.base)

    def run(self) -> None:
        if self.context.stored.is_pretrained or not all(map(self.find, self.shapes)):
            self._translate()
        if self.is_transformers:
            from .setup import SetUp

            SetUp(self).run()
        if adapters_of(self.model) and self.is_transformers:
            absent = (x for x in (*self.model.parameters(), *self.model.buffers()) if x.is_meta)
            self.context.shared(left_on_meta).update(map(id, absent))
        self.context.allow_missing(map(self.full, self.optional))

    def _stored_shapes(self) -> dict[str, list[int]]:
        keys = (unescape(part) for part in self.context.stored.children(self.name))
        own = (key.removeprefix(self.prefix) for key in keys if key.startswith(self.prefix))
        entries = ((key, self.find(key)) for key in own)
        return {key: x.shape for key, x in entries if x is not None and x.kind is Kind.TENSOR}

    def _translate(self) -> None:
        stored = self._stored_shapes()
        if not stored:
            return
        if adapters_of(self.model) and self._read_adapter(stored):
            return
        plain = base_names(self.model, self.shapes, with_copies=True)
        if any(key in self.shapes and plain.get(key) != key for key in stored):
            return  # It was saved with its adapters.
        found, ignored = self._read_base(set(plain.values()), stored)
        self._apply({name: found[base] for name, base in plain.items() if base in found}, ignored)

    def _read_adapter(self, stored: dict[str, list[int]]) -> bool:
        from . import adapters

        config = self.context.stored.attachment(
            self.full(next(iter(stored))), "adapter_config.json"
        )
        if config is None and self.shapes.keys() >= stored.keys():
            return False
        read = adapters.from_file(self.model, self.shapes, stored, config)
        if read is not None:
            tensors, needed, repeated = read
            self._apply(tensors, repeated)
            self.optional = self.shapes.keys() - needed
            self.is_adapter_only = True
        return read is not None

    def _read_base(
        self, names: set[str], stored: dict[str, list[int]]
    ) -> tuple[dict[str, Any], list[str]]:
        if not self.is_transformers:
            tensors = traced(stored)
            if library_of(self.base) == "diffusers":
                self.base._fix_state_dict_keys_on_load(tensors)
            return tensors, []
        from .naming import from_files

        reading = from_files(self.base, self.skeleton, names, stored)
        is_pretrained = self.context.stored.is_pretrained
        if not is_pretrained and all(x.expression == k for k, x in reading.tensors.items()):
            return reading.tensors, []
        lacking = set(self.skeleton.may_lack()) if self.skeleton else set()
        self.optional = {
            k for k, base in base_names(self.model, self.shapes).items() if base in lacking
        }
        if not is_pretrained:
            return reading.tensors, reading.ignored
        self.rules = reading.rules
        if reading.other_parts and self.context.group.rank == 0:
            self.context.on_success(functools.partial(self._tell_of, reading.other_parts))
        return reading.tensors, reading.ignored + reading.other_parts

    def _tell_of(self, names: list[str]) -> None:
        more = f" and {len(names) - 8} more" if len(names) > 8 else ""
        logging.getLogger("shardkeep").warning(
            "not loaded, as %s has no such part: %s%s",
            type(self.base).__name__,
            ", ".join(map(repr, names[:8])),
            more,
        )

    def _apply(self, tensors: Mapping[str, Any], ignored: list[str]) -> None:
        expressions = {name: tensor.expression for name, tensor in tensors.items()}
        changed = {name: own for name, own in expressions.items() if own != name}
        # What a view takes is no longer there under its own name, unless a view gives that too.
        taken = set().union(*map(inputs_of, changed.values()))
        changed |= {name: name for name in taken if expressions.get(name) == name}
        if changed or ignored:
            self.context.stored.translate(f"{self.name}/{self.prefix}", views_of(changed), ignored)

"""Attaches to a saved model what its export will need, so that the export needs no Python."""

import json
import logging
import pickle
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from shardkeep.adapters import SaveContext, Scope, escape

from .adapted import active_adapters, adapters_of, base_names, is_merged
from .kinds import (
    Member,
    base_of,
    class_of,
    library_of,
    models_among,
    models_in,
    settled,
    shapes_below,
)
from .tracing import views_of

_Files = dict[str, bytes]


class _Memo:
    """What is known of one model. Each part is worked out again only when its key changes."""

    def __init__(self) -> None:
        self.parts: dict[str, tuple[Any, Any]] = {}
        self.beside: _Files = {}

    def get(self, part: str, key: Any, make: Callable[[], Any]) -> Any:
        if part not in self.parts or self.parts[part][0] != key:
            self.parts[part] = key, make()
        return self.parts[part][1]


_memos: "weakref.WeakKeyDictionary[Any, _Memo]" = weakref.WeakKeyDictionary()


def save_beside(root: torch.nn.Module, processor: Any) -> None:
    """Has later saves of a model include the files of its tokenizer or processor."""
    from .configs import files_in

    with tempfile.TemporaryDirectory() as folder:
        processor.save_pretrained(folder)
        files = files_in(folder)
    for _, model in models_in(root):
        _memos.setdefault(model, _Memo()).beside = files


def attach_records(
    context: SaveContext,
    name: str,
    modules: list[torch.nn.Module],
    scope: Scope,
    members: Callable[[], list[Member]],
) -> None:
    """For the first of `modules`, which has the others. Only the first rank stores records."""
    for prefix, model in models_among(modules):
        if not context.options.dry_run:
            settled.add(base_of(model))
        if context.group.rank == 0 and scope is not Scope.PER_RANK:
            memo = _memos.setdefault(model, _Memo())
            files = _Recorder(memo, prefix, model, members()).files()
            context.attach(f"{name}/{escape(prefix, name) if prefix else ''}", memo.beside | files)


def _numbers_in(config: Any) -> list[Any]:
    """The settings that names and shapes may follow from."""
    return [
        _numbers_in(value) if hasattr(value, "model_type") else value
        for value in vars(config).values()
        if isinstance(value, int) or hasattr(value, "model_type")
    ]


class _Recorder:
    def __init__(self, memo: _Memo, prefix: str, model: Any, members: list[Member]) -> None:
        self._memo, self._prefix, self._model, self._members = memo, prefix, model, members
        self._count = len(members)
        self._base = base_of(model)
        self._library = library_of(self._base)

    def files(self) -> _Files:
        """A save never fails for its record. An export without one asks transformers."""
        try:
            key = self._count, self._settings(), self._adapter_state()
        except Exception:
            key = self._count, b"", None
        files: _Files = self._memo.get("files", key, self._guarded_files)
        return files

    def _settings(self) -> bytes:
        own = vars(self._base)
        keys = ("config", "generation_config", "_internal_dict", "pretrained_cfg", "num_classes")
        return pickle.dumps([id(own.get("_weight_conversions")), *map(own.get, keys)])

    def _adapter_state(self) -> Any:
        if not (configs := adapters_of(self._model)):
            return None
        return repr(configs), active_adapters(self._model), is_merged(self._model), self._trained()

    def _trained(self) -> list[str]:
        return [
            name.removeprefix(self._prefix)
            for name, _, tensor in self._members
            if name.startswith(self._prefix) and getattr(tensor, "requires_grad", False)
        ]

    def _guarded_files(self) -> _Files:
        try:
            return self._files()
        except Exception as error:
            message = "the config of %s cannot be recorded, so an export will need --config: %r"
            logging.getLogger("shardkeep").warning(message, class_of(self._model).__name__, error)
            return {}

    def _files(self) -> _Files:
        shapes = shapes_below(self._prefix, self._members)
        record: dict[str, Any] = {"prefix": self._prefix}
        if adapters_of(self._model):
            from . import adapters

            record |= adapters.describe(self._model, shapes, self._trained())
        base_shapes = {base: shapes[name] for name, base in base_names(self._model, shapes).items()}
        describe = {
            "transformers": self._transformers,
            "diffusers": self._diffusers,
            "timm": self._timm,
        }
        files = describe[self._library](record, base_shapes) if self._library in describe else {}
        return files | {"record": json.dumps(record, separators=(",", ":")).encode()}

    def _transformers(self, record: dict[str, Any], shapes: dict[str, Any]) -> _Files:
        from . import configs, naming

        record["rules"] = naming.labels_of_used_rules(self._base)
        key = self._count, _numbers_in(self._base.config), record["rules"]
        record |= self._memo.get("skeleton", key, lambda: self._describe_transformers(shapes))
        record["older_keys"] = configs.older_keys(self._base.config)
        return configs.files_of(self._base)

    def _describe_transformers(self, shapes: dict[str, Any]) -> dict[str, Any]:
        from . import blanks, description, naming
        from .skeleton import Skeleton

        skeleton = Skeleton.of(self._base)
        if skeleton is None:
            saved = naming.to_files(self._base, shapes).items()
            return {"to_files": views_of({k: x.expression for k, x in saved if x.expression != k})}
        skeleton, keys = description.with_grown_vocabulary(skeleton, shapes, self._base)
        record = description.describe(skeleton, keys)
        places = blanks.places_in(self._model)
        derived = {
            base: places[k]
            for k, base in base_names(self._model, places).items()
            if places[k].is_derived()
        }
        values = blanks.initial_values(skeleton, derived)
        own = {name: derived[name].tensor for name in blanks.differing(derived, values)}
        digests = {name: blanks.digest_of(x) for name, x in own.items() if not x.is_meta}
        return record | {"own_buffers": digests}

    def _diffusers(self, record: dict[str, Any], shapes: dict[str, Any]) -> _Files:
        model, cls = self._base, class_of(self._base)
        config = json.loads(model.to_json_string()) | {"_class_name": cls.__name__}
        kept = [
            name
            for name in shapes
            if not set(cls._keep_in_fp32_modules or ()).isdisjoint(name.split("."))
        ]
        record |= {"fp32": {"float16": kept, "bfloat16": kept}}
        record |= _shapes_of(lambda: cls.from_config(config))
        return {"config.json": (json.dumps(config, indent=2, sort_keys=True) + "\n").encode()}

    def _timm(self, record: dict[str, Any], shapes: dict[str, Any]) -> _Files:
        import timm

        with tempfile.TemporaryDirectory() as folder:
            timm.models._hub.save_config_for_hf(self._base, path := Path(folder, "config.json"))
            text = path.read_bytes()
        config = json.loads(text)
        options = {"num_classes": config["num_classes"], **config.get("model_args", {})}
        record |= _shapes_of(lambda: timm.create_model(config["architecture"], **options))
        return {"config.json": text}


def _shapes_of(build: Callable[[], torch.nn.Module]) -> dict[str, Any]:
    """The names and shapes that a config gives, if the model can be built from it."""
    try:
        with torch.random.fork_rng([]), torch.device("meta"):
            model = build()
    except Exception:
        return {}
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    return {"class": type(model).__name__, "shapes": shapes}

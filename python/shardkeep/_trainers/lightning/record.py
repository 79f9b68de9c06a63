"""What a Lightning checkpoint has beside the model, the optimizers and the schedulers."""

import enum
from typing import Any

from shardkeep import InvalidError
from shardkeep._trainers.settings import optimizer_settings

from .packages import package_of
from .strategies import numbered, strategy_of


def _holders(trainer: Any) -> dict[str, Any]:
    found = (trainer.precision_plugin, trainer.datamodule)
    return {type(each).__qualname__: each for each in found if each is not None}


def _callbacks(trainer: Any, kind: str) -> list[Any]:
    own = getattr(package_of(trainer).callbacks, kind, ())  # An older release may lack it.
    return [each for each in trainer.callbacks if isinstance(each, own)]


def _has_stopped_early(trainer: Any) -> bool:
    stoppers = _callbacks(trainer, "EarlyStopping")
    return any(x.stopped_epoch or x.wait_count >= max(x.patience, 1) for x in stoppers)


def dump(trainer: Any) -> dict[str, Any]:
    """Does what Lightning's dump_checkpoint does, hooks included, but gathers no tensors."""
    pl, loop = package_of(trainer), trainer.fit_loop
    call, weights = pl.trainer.call, strategy_of(trainer).state_dict()
    loops = loop.state_dict()
    loops["state_dict"].pop("combined_loader", None)  # Each rank keeps its own.
    record = {
        "epoch": trainer.current_epoch,
        "global_step": trainer.global_step,
        "pytorch-lightning_version": pl.__version__,
        "state_dict": dict(weights),
        "loops": {"fit_loop": loops},
        "callbacks": call._call_callbacks_state_dict(trainer),
        "stopped_early": trainer.should_stop and _has_stopped_early(trainer),
        "loaders_of_epoch": loop._last_train_dl_reload_epoch,
    }
    record |= {key: state for key, x in _holders(trainer).items() if (state := x.state_dict())}
    trainer.precision_plugin.on_save_checkpoint(record)
    call._call_callbacks_on_save_checkpoint(trainer, record)
    call._call_lightning_module_hook(trainer, "on_save_checkpoint", record)
    # The model is saved apart, so this keeps only what a hook has added, such as averaged weights.
    given = record.get("state_dict", {})
    record["state_dict"] = {key: x for key, x in given.items() if x is not weights.get(key)}
    return record


def take(trainer: Any, record: dict[str, Any]) -> None:
    """Gives Lightning what `dump` returned. Call it once the model is loaded."""
    module, call = trainer.lightning_module, package_of(trainer).trainer.call
    fitting, own = trainer.state.fn == "fit", record["state_dict"]
    strategy = strategy_of(trainer)
    if own and not fitting and strategy.hides_weights:
        raise InvalidError(
            f"a hook has put weights of its own into the checkpoint, such as {next(iter(own))!r}, "
            "which cannot be loaded under FSDPStrategy or ZeRO 3. Evaluate under another strategy"
        )
    record["state_dict"] = strategy.state_dict() | own
    call._call_lightning_module_hook(trainer, "on_load_checkpoint", record)
    if own and not fitting:
        module.load_state_dict(record["state_dict"], strict=module.strict_loading)
    trainer.precision_plugin.on_load_checkpoint(record)
    for key, holder in _holders(trainer).items():
        if key in record:
            holder.load_state_dict(record[key])
    call._call_callbacks_on_load_checkpoint(trainer, record)
    call._call_callbacks_load_state_dict(trainer, record)
    if fitting:
        trainer.fit_loop.load_state_dict(record["loops"]["fit_loop"])
        trainer.should_stop = record["stopped_early"]


def structure_of(trainer: Any) -> Any:
    """What fine-tuning has unfrozen so far. `rebuild` puts that in place before a load."""
    if not (callbacks := _callbacks(trainer, "BaseFinetuning")):
        return None
    module = trainer.lightning_module
    return {
        "groups": [callback.state_dict() for callback in callbacks],
        "trained": [name for name, weight in module.named_parameters() if weight.requires_grad],
        "tracked": [k for k, x in module.named_modules() if getattr(x, "track_running_stats", 0)],
    }


def rebuild(trainer: Any, structure: Any) -> None:
    if structure is None:
        return
    module, trained = trainer.lightning_module, set(structure["trained"])
    for callback, state in zip(
        _callbacks(trainer, "BaseFinetuning"), structure["groups"], strict=False
    ):
        callback.load_state_dict(state)
        callback.on_fit_start(trainer, module)
    for name, weight in module.named_parameters():
        weight.requires_grad_(name in trained)
    for name in structure["tracked"]:
        module.get_submodule(name).track_running_stats = True


def _setting(value: Any) -> Any:
    """None for dicts and lists, which often have what differs at each start, such as a path."""
    if isinstance(value, type):
        return value.__qualname__
    if isinstance(value, enum.Enum) or type(value).__name__ == "dtype":
        return str(value)
    return value if type(value) in (bool, int, float, str) else None


def settings_of(trainer: Any) -> dict[str, Any]:
    found = strategy_of(trainer).learning_rates()
    found.update(trainer.lightning_module.hparams)
    # The size of a batch changes with the number of ranks.
    kept = (key for key in found if "batch" not in key and "workers" not in key)
    settings = {key: own for key in kept if (own := _setting(found[key])) is not None}
    for name, optimizer in numbered("optimizer", trainer.optimizers).items():
        settings |= optimizer_settings(name, optimizer)
    return settings


def end_averaging(trainer: Any) -> None:
    """A `fit` with nothing left to do does not run the hook that puts the average in the model."""
    for callback in _callbacks(trainer, "WeightAveraging"):
        callback.on_train_end(trainer, trainer.lightning_module)

"""What a Lightning checkpoint has beside the model, the optimizers and the schedulers."""

from typing import Any

from . import pl


def _holders(trainer: Any) -> dict[str, Any]:
    found = (trainer.precision_plugin, trainer.datamodule)
    return {type(each).__qualname__: each for each in found if each is not None}


def _has_stopped_early(callback: Any) -> bool:
    return isinstance(callback, pl.callbacks.EarlyStopping) and bool(
        callback.stopped_epoch or callback.wait_count >= max(callback.patience, 1)
    )


def dump(trainer: Any) -> dict[str, Any]:
    """Does what Lightning's dump_checkpoint does, hooks included, but gathers no tensors."""
    module, call, loop = trainer.lightning_module, pl.trainer.call, trainer.fit_loop
    weights = module.state_dict()
    loops = loop.state_dict()
    loops["state_dict"].pop("combined_loader", None)  # Each rank keeps its own.
    record = {
        "epoch": trainer.current_epoch,
        "global_step": trainer.global_step,
        "pytorch-lightning_version": pl.__version__,
        "state_dict": dict(weights),
        "loops": {"fit_loop": loops},
        "callbacks": call._call_callbacks_state_dict(trainer),
        "stopped_early": trainer.should_stop and any(map(_has_stopped_early, trainer.callbacks)),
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
    module, call = trainer.lightning_module, pl.trainer.call
    fitting, own = trainer.state.fn == "fit", record["state_dict"]
    record["state_dict"] = module.state_dict() | own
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


def _finetuners(trainer: Any) -> list[Any]:
    return [each for each in trainer.callbacks if isinstance(each, pl.callbacks.BaseFinetuning)]


def structure_of(trainer: Any) -> Any:
    """What fine-tuning has unfrozen so far. `rebuild` puts that in place before a load."""
    if not (callbacks := _finetuners(trainer)):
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
    for callback, state in zip(_finetuners(trainer), structure["groups"], strict=False):
        callback.load_state_dict(state)
        callback.on_fit_start(trainer, module)
    for name, weight in module.named_parameters():
        weight.requires_grad_(name in trained)
    for name in structure["tracked"]:
        module.get_submodule(name).track_running_stats = True


def settings_of(trainer: Any) -> dict[str, Any]:
    found = {f"lr{n or ''}": x.defaults.get("lr") for n, x in enumerate(trainer.optimizers)}
    found.update(trainer.lightning_module.hparams)
    # The size of a batch changes with the number of ranks.
    kept = (key for key in found if "batch" not in key and "workers" not in key)
    return {key: found[key] for key in kept if type(found[key]) in (bool, int, float, str)}


def end_averaging(trainer: Any) -> None:
    """A `fit` with nothing left to do does not run the hook that puts the average in the model."""
    for callback in trainer.callbacks:
        if any(kind.__name__ == "WeightAveraging" for kind in type(callback).__mro__):
            callback.on_train_end(trainer, trainer.lightning_module)

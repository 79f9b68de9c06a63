"""Where each of Lightning's strategies keeps the model and the optimizers. Nothing is gathered."""

from collections.abc import Iterator
from typing import Any

import torch

from shardkeep import InvalidError
from shardkeep._frameworks.torch import fsdp1
from shardkeep._frameworks.torch.wrappers import WRAPPED, prefixed_modules
from shardkeep._trainers.patches import Patches

from .packages import package_of


def plain_name(name: str) -> str:
    """A name from `named_modules` or `named_parameters`, as it is under any strategy."""
    return ".".join(part for part in name.split(".") if part not in WRAPPED)


def numbered(key: str, objects: list[Any]) -> dict[str, Any]:
    return {f"{key}{n or ''}": each for n, each in enumerate(objects)}


class Strategy:
    """One device, DDP and ModelParallelStrategy, under which the module has all its weights."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    @property
    def hides_weights(self) -> bool:
        """Whether the module's own `state_dict` and `load_state_dict` are of no use."""
        return False

    def model(self) -> dict[str, Any]:
        """The part of the state that has the weights."""
        return {"model": self._trainer.lightning_module}

    def optimizers(self) -> dict[str, Any]:
        """The part of the state that has the optimizers, unless `model` has them."""
        return numbered("optimizer", self._trainer.optimizers)

    def learning_rates(self) -> dict[str, Any]:
        return numbered("lr", [x.defaults.get("lr") for x in self._trainer.optimizers])

    def state_dict(self) -> dict[str, Any]:
        """What the hooks of a save or a load get as the checkpoint's "state_dict"."""
        return dict(self._trainer.lightning_module.state_dict())

    def named_parameters(self) -> Iterator[tuple[str, Any]]:
        """What this rank has of each weight."""
        for name, weight in self._trainer.lightning_module.named_parameters():
            yield plain_name(name), weight

    def take_over_steps(self, patches: Patches) -> None:
        """Makes sure that no gradients are pending where Lightning counts a step or an epoch."""


class _Fsdp(Strategy):
    @property
    def hides_weights(self) -> bool:
        return True

    def model(self) -> dict[str, Any]:
        return {"model": self._trainer.strategy.model}

    def state_dict(self) -> dict[str, Any]:
        """The weights are on the meta device, so that no hook takes a shard for the whole."""
        root = self._trainer.strategy.model
        modules = list(prefixed_modules(root))
        prefixes = {id(module): prefix for prefix, module in modules}
        found = {
            prefix + key: tensor
            for prefix, module in modules
            for key, tensor in (*module._parameters.items(), *module._buffers.items())
            if tensor is not None
            and key not in {"_flat_param", *module._non_persistent_buffers_set}
        }
        for handle in fsdp1.handles_of(list(root.modules())):
            flat = handle.flat_param
            for info, shape in zip(flat._param_infos, flat._shapes, strict=True):
                name = prefixes[id(info.module)] + info.param_name
                found[name] = torch.empty(shape, dtype=flat.dtype, device="meta")
            for tie in flat._shared_param_infos:
                first = prefixes[id(tie.prim_module)] + tie.prim_param_name
                found[prefixes[id(tie.module)] + tie.param_name] = found[first]
        return found


class _DeepSpeed(Strategy):
    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self._has_gradients = False

    @property
    def hides_weights(self) -> bool:
        return bool(self._trainer.strategy.zero_stage_3)

    def model(self) -> dict[str, Any]:
        from shardkeep._frameworks.deepspeed.engine import EngineView

        engine, evaluates = self._trainer.strategy.deepspeed_engine, self._trainer.state.fn != "fit"
        return {"engine": EngineView(engine, has_only_model=evaluates)}

    def state_dict(self) -> dict[str, Any]:
        """Under ZeRO 3 the module has empty placeholders, which a hook would take for weights."""
        found = super().state_dict()
        for name, weight in self._trainer.lightning_module.named_parameters(remove_duplicate=False):
            if name in found and hasattr(weight, "ds_shape"):
                found[name] = torch.empty(weight.ds_shape, dtype=weight.dtype, device="meta")
        return found

    def optimizers(self) -> dict[str, Any]:
        return {}

    def learning_rates(self) -> dict[str, Any]:
        return {"lr": self._trainer.strategy.deepspeed_engine.basic_optimizer.defaults.get("lr")}

    def take_over_steps(self, patches: Patches) -> None:
        """An epoch's last batch ends a step, as it does under every other strategy.

        DeepSpeed would carry the gradients over into the next epoch, and from then on step at
        other batches than Lightning counts.
        """
        loop = self._trainer.fit_loop.epoch_loop
        patches.around(
            loop, "_should_accumulate", lambda own: own() and not loop._num_ready_batches_reached()
        )
        patches.around(loop.automatic_optimization, "run", self._run_batch)
        patches.around(self._trainer.fit_loop, "on_advance_end", self._end_epoch)

    def _run_batch(self, method: Any, *arguments: Any) -> Any:
        self._has_gradients = self._trainer.fit_loop.epoch_loop._should_accumulate()
        engine = self._trainer.strategy.deepspeed_engine
        engine.set_gradient_accumulation_boundary(not self._has_gradients)
        return method(*arguments)

    def _end_epoch(self, method: Any) -> None:
        trainer = self._trainer
        if self._has_gradients and not trainer.should_stop:
            raise InvalidError(
                f"epoch {trainer.current_epoch} has ended within a gradient accumulation, and "
                "DeepSpeed would carry those gradients over, which no checkpoint has. Return -1 "
                "from on_train_batch_start only at the first batch of a step"
            )
        method()


def strategy_of(trainer: Any) -> Strategy:
    kinds = package_of(trainer).strategies
    if isinstance(trainer.strategy, kinds.DeepSpeedStrategy):
        return _DeepSpeed(trainer)
    return (_Fsdp if isinstance(trainer.strategy, kinds.FSDPStrategy) else Strategy)(trainer)

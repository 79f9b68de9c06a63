"""Refuses the strategies and callbacks that Shardkeep's callback does not support."""

from typing import Any

from shardkeep import InvalidError
from shardkeep._frameworks.versions import require

from .packages import package_of
from .strategies import strategy_of

_REFUSED = {
    "XLAStrategy": "",
    "SingleDeviceXLAStrategy": "",
    "StochasticWeightAveraging": "; use WeightAveraging",
    "ModelPruning": "",
}


def check_supported(trainer: Any) -> None:
    """Call it at the start of `fit`."""
    if isinstance(trainer.strategy, package_of(trainer).strategies.DeepSpeedStrategy):
        require("deepspeed")
    refused = dict(_REFUSED)
    if strategy_of(trainer).hides_weights:
        # Fine-tuning compares weights by value, and so gives each rank other parameter groups.
        reason = " under FSDPStrategy or ZeRO 3, where it takes shards for whole weights"
        refused |= dict.fromkeys(("WeightAveraging", "BaseFinetuning"), reason)
    for kind in (k for x in (trainer.strategy, *trainer.callbacks) for k in type(x).__mro__):
        if (hint := refused.get(kind.__name__)) is not None:
            raise InvalidError(f"{kind.__name__} is not supported with Shardkeep's callback{hint}")

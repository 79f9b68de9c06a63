"""Makes the training loops of Megatron-LM and Megatron-Bridge save and resume through Shardkeep."""

import importlib
from collections.abc import Mapping
from typing import Any

from shardkeep import InvalidError
from shardkeep._api.guide import GuideLike
from shardkeep._trainers.megatron.bridge import CheckpointManager as _Manager
from shardkeep._trainers.megatron.run import Options
from shardkeep._trainers.megatron.script import Script
from shardkeep._trainers.session import checked_interval

__all__ = ["install", "install_in_bridge"]

BridgeManager = _Manager  # Bridge takes no class from a private module.
_installed: list[Script] = []


def install(
    *,
    snapshot_steps: int | None = None,
    checkpointer: Mapping[str, Any] | None = None,
    guide: GuideLike | None = None,
) -> None:
    """Makes Megatron-LM's `pretrain` save to the run in `<--save>/shardkeep`, and resume from it.

    Call it before `pretrain`. A second call replaces the options of the first.

    Args:
        snapshot_steps: Saves to memory every so many steps; 0 for never. By default it does so as
            often as saves take no more than 1% of the time.
        checkpointer: Options for the `Checkpointer`, such as `{"keep": 3}`.
        guide: For the checkpoint from which a new run begins, as in `sk.load`. A resume needs none.

    Examples:
        >>> import shardkeep.megatron
        >>> shardkeep.megatron.install(checkpointer={"keep": 3})  # doctest: +SKIP
    """
    options = Options(checked_interval(snapshot_steps), dict(checkpointer or {}), guide)
    while _installed:
        _installed.pop().patches.undo()
    _installed.append(Script(options))


def install_in_bridge(
    config: Any,
    *,
    snapshot_steps: int | None = None,
    checkpointer: Mapping[str, Any] | None = None,
    guide: GuideLike | None = None,
) -> None:
    """Makes Megatron-Bridge save to the run in `<checkpoint.save>/shardkeep`, and resume from it.

    Args:
        config: The `ConfigContainer` that is then given to `pretrain` or `finetune`.
        snapshot_steps: As for `install`.
        checkpointer: As for `install`.
        guide: As for `install`.

    Raises:
        InvalidError: If the config has `peft`, for which Bridge does not let a manager resume.

    Examples:
        >>> import shardkeep.megatron
        >>> shardkeep.megatron.install_in_bridge(config)  # doctest: +SKIP
    """
    if config.peft is not None:
        raise InvalidError("Megatron-Bridge does not let Shardkeep resume a run that has peft")
    _Manager.options = Options(checked_interval(snapshot_steps), dict(checkpointer or {}), guide)
    path = f"{__name__}.BridgeManager"
    allowing = importlib.import_module("megatron.bridge.utils.instantiate_utils")
    allowing.target_allowlist.add_exact(path)
    config.checkpoint.custom_manager_class = path

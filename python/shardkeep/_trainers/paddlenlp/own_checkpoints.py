"""Checkpoints that one of PaddleNLP's trainers wrote without Shardkeep."""

import importlib
from pathlib import Path
from typing import Any, cast

from shardkeep._state import rng
from shardkeep._trainers.folders import is_native


def last_in(folder: str, args: Any) -> str | None:
    find = importlib.import_module("paddlenlp.trainer.trainer_utils").get_last_checkpoint
    is_async = args.unified_checkpoint and "async_save" in args.unified_checkpoint_config
    return cast("str | None", find(folder, args.output_signal_dir, is_async))


def trainer_loads(checkpoint: Path, args: Any) -> bool:
    """Whether the Trainer's own code loads its tensors.

    Fleet's Trainer cannot read the files of `AutoTrainer`. That one reads only its own, and leaves
    the optimizer's state as it is wherever the static names differ.
    """
    is_distributed = (checkpoint / "dist_ckpt").is_dir()
    return not (is_native(checkpoint) or is_distributed or args.enable_auto_parallel)


def load_generators(trainer: Any, checkpoint: Path) -> None:
    """Collective. It keeps the present ones where tensor-parallel ranks would get different ones.

    Those must drop the same activations. The files give each rank the state of the one that had its
    number, whatever the layout was.
    """
    import paddle

    def agree() -> bool:
        group = paddle.distributed.fleet.get_hybrid_communicate_group().get_model_parallel_group()
        own = rng.capture(0)["paddle"]
        states: list[Any] = []
        paddle.distributed.all_gather_object(states, own | {"tracked": None}, group)
        return all(state == states[0] for state in states)

    before, must_agree = rng.capture(0), trainer.args.tensor_parallel_degree > 1 and agree()
    trainer._load_rng_state(str(checkpoint))
    if must_agree and not agree():
        rng.restore(before)

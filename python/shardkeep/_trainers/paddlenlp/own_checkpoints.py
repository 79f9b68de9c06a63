"""Checkpoints that one of PaddleNLP's trainers wrote without Shardkeep.

Each machine may have only some of their files, or none. So all of these functions are collective.
"""

import importlib
import json
from pathlib import Path
from typing import Any

from shardkeep import InvalidError, NotFoundError
from shardkeep._state import rng
from shardkeep._trainers import folders


def _of_all(own: Any, group: Any = None) -> list[Any]:
    import paddle

    if paddle.distributed.get_world_size() == 1:
        return [own]
    found: list[Any] = []
    paddle.distributed.all_gather_object(found, own, group)
    return found


def agreed(given: Any) -> Any:
    """`resume_from_checkpoint`, which a script leaves at None on a machine without the folder."""
    own = given if given is None or isinstance(given, bool) else str(given)
    named = [one for one in _of_all(own) if one is not None]
    kinds = sorted({repr(one if isinstance(one, bool) else Path(one).name) for one in named})
    if len(kinds) > 1:
        raise InvalidError(f"the ranks differ in resume_from_checkpoint: {', '.join(kinds)}")
    return named[0] if named and given is None else given


def last_in(args: Any) -> str | None:
    find = importlib.import_module("paddlenlp.trainer.trainer_utils").get_last_checkpoint
    is_async = args.unified_checkpoint and "async_save" in args.unified_checkpoint_config
    folder = Path(args.output_dir)
    own = find(str(folder), args.output_signal_dir, is_async) if folder.is_dir() else None
    names = [Path(last).name for last in _of_all(own) if last]
    return str(folder / max(names, key=lambda name: (len(name), name))) if names else None


def is_own(checkpoint: Path) -> bool:
    return not any(_of_all(folders.is_native(checkpoint)))


def trainer_loads(checkpoint: Path, args: Any) -> bool:
    """Whether the Trainer's own code loads its tensors.

    Fleet's Trainer cannot read the files of `AutoTrainer`. That one reads only its own, and leaves
    the optimizer's state as it is wherever the static names differ.
    """
    if args.enable_auto_parallel:
        return False
    return is_own(checkpoint) and not any(_of_all((checkpoint / "dist_ckpt").is_dir()))


def trainer_state_in(checkpoint: Path) -> dict[str, Any]:
    file = checkpoint / "trainer_state.json"
    for text in filter(None, _of_all(file.read_bytes() if file.is_file() else None)):
        return dict(json.loads(text))
    raise NotFoundError(
        f"{str(checkpoint)!r} has no {file.name} to resume from. For its weights alone, set "
        "ignore_load_lr_and_optim=True"
    )


def load_generators(trainer: Any, checkpoint: Path) -> None:
    """It keeps the present ones where tensor-parallel ranks would get different ones.

    Those must drop the same activations. The files give each rank the state of the one that had its
    number, whatever the layout was.
    """
    import paddle

    def agree() -> bool:
        group = paddle.distributed.fleet.get_hybrid_communicate_group().get_model_parallel_group()
        states = _of_all(rng.capture(0)["paddle"] | {"tracked": None}, group)
        return all(state == states[0] for state in states)

    before, must_agree = rng.capture(0), trainer.args.tensor_parallel_degree > 1 and agree()
    trainer._load_rng_state(str(checkpoint))
    if must_agree and not agree():
        rng.restore(before)

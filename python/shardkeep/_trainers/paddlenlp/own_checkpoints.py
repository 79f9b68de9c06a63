"""Checkpoints that one of PaddleNLP's trainers wrote without Shardkeep.

Each machine may have only some of their files, or none. So these functions are collective.
"""

import importlib
import json
import re
from pathlib import Path
from typing import Any

from shardkeep import InvalidError, NotFoundError
from shardkeep._state import rng
from shardkeep._trainers import folders
from shardkeep._trainers.training_arguments import DATA_ADVICE

_RNG_FILE = re.compile(r"rng_state(?:_([1-9]\d*))?\.pth")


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

    Fleet's Trainer cannot read the files of `AutoTrainer`, nor a Unified Checkpoint unless it is
    told to. `AutoTrainer` reads only its own, and skips optimizer state under other static names.
    """
    if args.enable_auto_parallel:
        return False
    others = ["dist_ckpt", *["model.safetensors.index.json"] * (not args.unified_checkpoint)]
    has_others = any((checkpoint / name).exists() for name in others)
    return is_own(checkpoint) and not any(_of_all(has_others))


def trainer_state_in(checkpoint: Path) -> dict[str, Any]:
    file = checkpoint / "trainer_state.json"
    for text in filter(None, _of_all(file.read_bytes() if file.is_file() else None)):
        return dict(json.loads(text))
    raise NotFoundError(
        f"{str(checkpoint)!r} has no {file.name} to resume from. For its weights alone, set "
        "ignore_load_lr_and_optim=True"
    )


def position_of(
    checkpoint: Path, own: dict[str, Any], trainer: Any, steps_per_epoch: int
) -> tuple[int, int]:
    """The epoch and its steps that are done, by the Trainer's state `own`. It is not collective."""
    step = own["global_step"]
    is_known = own.get("epoch") is not None and hasattr(trainer.train_dataset, "__len__")
    is_alike = not is_known or abs(own["epoch"] * steps_per_epoch - step) < 1
    epoch, done = divmod(step, steps_per_epoch)
    if trainer.args.ignore_data_skip:
        return epoch if is_alike else int(own["epoch"]), 0
    if not is_alike:
        raise InvalidError(
            f"{str(checkpoint)!r} was saved with another global batch or dataset, and does not say "
            f"which samples are done. Resume with those, or {DATA_ADVICE}"
        )
    return epoch, done


def order_of(checkpoint: Path, own: dict[str, Any] | None) -> dict[str, Any] | None:
    """How its job has shuffled, given the loader's `own` way. Only its ranks' number is known."""
    import paddle

    names = (file.name for file in checkpoint.glob("*"))
    found = set().union(*_of_all({n for n in names if n.startswith(("rng_state", "dist_ckpt"))}))
    sizes = [int(m[1] or 1) for name in found if (m := _RNG_FILE.fullmatch(name))]
    if own is None or not sizes or 1 < sizes[0] == paddle.distributed.get_world_size():
        return None
    is_plain = sizes[0] == 1 and "dist_ckpt" not in found
    return own | {"padded": None if is_plain else -(-own["length"] // sizes[0]) * sizes[0]}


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

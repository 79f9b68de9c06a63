"""What differs for `AutoTrainer`, which wraps its model, optimizer and loader within its loop."""

from collections.abc import Iterator
from typing import Any

from shardkeep import Batches, InvalidError
from shardkeep._trainers.patches import Patches


class _Loader:
    """`Batches` in the form of a `ShardDataloader`."""

    _dataloader = None  # The loop looks for a sampler there, to skip batches itself.

    def __init__(self, data: Batches[Any]) -> None:
        self._data = data

    def __call__(self) -> "_Loader":
        return self

    def __iter__(self) -> Iterator[Any]:
        return iter(self._data)


def check_kind(trainer: Any) -> None:
    if trainer.args.enable_auto_parallel and not hasattr(trainer, "_wrap_for_auto"):
        raise InvalidError(
            "enable_auto_parallel needs PaddleNLP's AutoTrainer: put Checkpointing before that"
        )


def wrap_early(trainer: Any, model: Any, loader: Any, patches: Patches) -> Batches[Any]:
    """Wraps before the loop, so that a resume finds the wrappers. Each batch is a whole step's."""
    wrapped, sharded = trainer._wrap_for_auto(model, loader)
    data: Batches[Any] = Batches(sharded)
    patches.around(trainer, "_wrap_for_auto", lambda *_: (wrapped, _Loader(data)))
    return data


def static_names(trainer: Any) -> dict[str, Any]:
    """What `convert` needs to write the trainer's own files."""
    import paddle

    return {
        "parameters": {name: weight.name for name, weight in trainer.model.state_dict().items()},
        "flex_checkpoint": "flex_checkpoint" in paddle.distributed.load_state_dict.__module__,
    }

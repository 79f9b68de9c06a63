"""A static graph's state as a layer and an optimizer of dynamic mode, which the adapter knows.

Their tensors, which may be copies, are from `DistModel.state_dict`, as in the trainer's own saves.
"""

import collections
import copy
import re
from typing import Any

import paddle

from shardkeep import InvalidError

# The graph sets these anew at each step.
_TRANSIENT = re.compile("learning_rate_|gradient_merge_|@GRAD@MERG|eager_tmp")
_STATE = re.compile(
    r"(?P<owner>.*?)(?P<master>_fp32_master_\d+)?"
    r"(?:_(?P<kind>moment1|moment2|moment2_max|beta[12]_pow_acc|velocity)_\d+)?"
)


class _Weights(paddle.nn.Layer):  # type: ignore[misc]
    def __init__(self, tensors: dict[str, Any]) -> None:
        super().__init__()
        self._parameters.update(tensors)


class StaticGraph:
    def __init__(self, trainer: Any) -> None:
        if getattr(trainer.args, "should_load_model_with_tensor_fusion", False):
            raise InvalidError("enable_tensor_fusion is not supported with to_static")
        graph = self._graph = trainer.model_wrapped
        if graph._mode != "train":  # The first call builds the graph.
            graph.train()
        self._given = [
            {key: t for key, t in graph.state_dict(part).items() if not _TRANSIENT.search(key)}
            for part in ("param", "opt")
        ]
        weights, own = self._given[0], trainer.model.state_dict()
        for name, weight in weights.items():
            if name not in own:
                raise InvalidError(f"the static graph has {name!r}, which the model lacks")
            weight.name, weight.stop_gradient = own[name].name, own[name].stop_gradient
            weight.trainable = not weight.stop_gradient
        first = {own[name].name: weights[name] for name in own if name in weights}
        self.model = _Weights({k: first[own[k].name] for k in own if own[k].name in first})
        self.optimizer = self._optimizer_like(trainer.optimizer, first)

    def _optimizer_like(self, wrapped: Any, weights: dict[str, Any]) -> Any:
        """`weights` are those of this rank's graph, by static name."""
        optimizer = copy.copy(vars(wrapped).get("_inner_opt", wrapped))
        optimizer._accumulators = collections.defaultdict(dict)
        optimizer._master_weights, owners = {}, set()
        for key, tensor in self._given[1].items():
            parts = _STATE.fullmatch(key)
            if parts is None or parts["owner"] not in weights or key in weights:
                raise InvalidError(
                    f"the static graph keeps {key!r}, which is no parameter's state. That is not "
                    "supported; train without to_static"
                )
            tensor.name = key
            owners.add(parts["owner"])
            if parts["kind"] is None:
                optimizer._master_weights[parts["owner"]] = tensor
            else:
                holder = parts["owner"] + (parts["master"] or "")
                optimizer._accumulators[parts["kind"]][holder] = tensor
        stepped = [weight for name, weight in weights.items() if name in owners or not owners]
        optimizer._parameter_list = optimizer._param_groups = stepped  # The graph has cleared them.
        optimizer._multi_precision = bool(optimizer._master_weights)
        return optimizer

    def hand_back(self) -> None:
        for tensors in self._given:
            self._graph.set_state_dict(tensors)

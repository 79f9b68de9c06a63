"""A Paddle layer's buffers and running statistics, where they differ among ranks."""

import pytest
from paddle_ranks import paddle, run_ranks, with_paddle

import shardkeep as sk

pytestmark = pytest.mark.heavy


def layer_with(value):
    layer = paddle.nn.BatchNorm1D(2)
    layer.register_buffer("expert_bias", paddle.full([2], float(value)))
    layer._mean.set_value(paddle.full([2], float(value)))
    return layer


def loaded(path, **options):
    sk.load(path, {"model": (layer := layer_with(0))}, **options)
    return float(layer.expert_bias[0]), float(layer._mean[0])


def save_and_load(rank, path):
    paddle.distributed.init_parallel_env()
    sk.save(path, {"model": layer_with(rank + 1)})
    with pytest.raises(sk.Error, match=r"'model/expert_bias'.*copies="):
        loaded(path, local=True)
    return loaded(path), loaded(path, local=True, copies={"*_bias": 1})


@with_paddle
def test_only_statistics_need_no_choice_at_another_size(path):
    assert run_ranks(2, save_and_load, path) == [((1, 1), (2, 1)), ((2, 2), (2, 1))]

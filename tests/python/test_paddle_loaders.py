"""`sk.Batches` over Paddle's loaders, each of which shuffles in a way of its own."""

import itertools

import numpy as np
import pytest
from paddle_ranks import paddle, with_paddle

import shardkeep as sk

pytestmark = pytest.mark.heavy

COUNT, GLOBAL_BATCH = 61, 6


def ranks_of(size):
    """With no size, it is the one loader of a program that is not distributed."""
    samples, io = np.arange(COUNT), paddle.io
    samplers = [
        io.DistributedBatchSampler(samples, GLOBAL_BATCH // size, size, rank, shuffle=True)
        for rank in range(size)
    ] or [io.BatchSampler(samples, shuffle=True, batch_size=GLOBAL_BATCH)]
    return [sk.Batches(io.DataLoader(samples, batch_sampler=sampler)) for sampler in samplers]


def take(ranks, steps=None):
    """The samples of each step."""
    own = [[batch.tolist() for batch in itertools.islice(data, steps)] for data in ranks]
    return [sorted(itertools.chain(*step)) for step in zip(*own, strict=True)]


@pytest.mark.parametrize("sizes", [(0, 2, 3), (2, 0, 3), (3, 2, 0), (1, 6, 2)])
@with_paddle
def test_an_epoch_keeps_its_order_on_any_number_of_ranks(tmp_path, sizes):
    np.random.seed(0)
    expected, found = take(ranks_of(sizes[0]), 9), []
    np.random.seed(0)
    for number, size in enumerate(sizes):
        ranks = ranks_of(size)
        for data in ranks if number else ():
            sk.load(tmp_path / str(number - 1), {"data": data})
        found += take(ranks, 3)
        sk.save(tmp_path / str(number), {"data": ranks[0]})
    assert found == expected
    take(ranks)
    fresh = ranks_of(sizes[-1])
    take(fresh)
    np.random.seed(1)
    second = take(ranks)
    np.random.seed(1)
    assert second == take(fresh)

"""Fleet's own sharding, tensor and pipeline parallelism. Each job loads what the last has saved."""

import functools
from typing import NamedTuple

import numpy as np
import pytest
from paddle_ranks import paddle, run_ranks, with_paddle
from paddle_states import (
    descend,
    let_fleet_run_on_a_cpu,
    mixed_adamw,
    same,
    shares_of,
    whole_of,
)

import shardkeep as sk

pytestmark = pytest.mark.heavy

GUIDE = "split 0.* dim=-1\nsplit 1.weight"
CUTS = {"0.weight": 1, "0.bias": 0, "1.weight": 0}


class Layout(NamedTuple):
    sharding: int = 1
    tp: int = 1
    pp: int = 1
    split_param: bool = True
    chunks: int = 1


def build(layout, dtype, seed):
    fleet, nn = paddle.distributed.fleet, paddle.nn
    parallel, is_alone = fleet.meta_parallel, layout == Layout()
    if not is_alone:
        strategy = fleet.DistributedStrategy()
        degrees = zip(("sharding_degree", "mp_degree", "pp_degree"), layout, strict=False)
        strategy.hybrid_configs = dict(degrees, dp_degree=1)
        strategy.hybrid_configs["sharding_configs"].split_param = layout.split_param
        strategy.pipeline_configs = {"accumulate_steps": 4, "micro_batch_size": 1}
        fleet.init(is_collective=True, strategy=strategy)
        parallel.model_parallel_random_seed(seed)
    else:
        paddle.seed(seed)
    column, row = nn.Linear, nn.Linear
    if layout.tp > 1:
        column = functools.partial(parallel.ColumnParallelLinear, has_bias=True)
        row = parallel.RowParallelLinear
    layers = [column(22, 60), row(60, 4), nn.Linear(4, 1), nn.Linear(1, 3)]
    if layout.pp > 1:
        chunks = layout.chunks if layout.chunks > 1 else None
        topology = fleet.get_hybrid_communicate_group().topology()
        model = parallel.PipelineLayer(
            layers, None, topology, seg_method="layer:Linear", num_virtual_pipeline_stages=chunks
        )
    else:
        model = nn.Sequential(*layers)
    for parameter in model.parameters():
        parameter.set_value(parameter + 0.25)  # The biases would have no gradient.
    model.to(dtype=dtype)
    optimizer = mixed_adamw(model.parameters())
    names = {
        p.name: f"{n}.{key}" for n, x in enumerate(layers) for key, p in x.state_dict().items()
    }
    if is_alone:
        return model, optimizer, names
    mixed = fleet.utils.mix_precision_utils  # For gradients in 32 bits.
    mixed.MixPrecisionLayer(model)
    optimizer = mixed.MixPrecisionOptimizer(optimizer)
    if layout.chunks == 1:  # The interleaved schedule would want three stages.
        model = fleet.distributed_model(model)
    return model, fleet.distributed_optimizer(optimizer), names


def job(_, layout, dtype, run, steps):
    """Its state after the restore, and after each step. The first step is saved."""
    let_fleet_run_on_a_cpu()
    model, optimizer, names = build(layout, dtype, seed=sum(layout) + steps)
    options, tp_rank = {}, 0
    if layout.tp > 1:
        groups = paddle.distributed.fleet.get_hybrid_communicate_group()
        tp_rank = groups.get_model_parallel_rank()
        where = sk.Coordinates(tp=(tp_rank, layout.tp), pp=(groups.get_stage_id(), layout.pp))
        options = {"guide": sk.Guide(GUIDE), "coordinates": where}
    state = {"model": model, "optimizer": optimizer}
    weights = {names[parameter.name]: parameter for parameter in model.parameters()}
    with sk.Checkpointer(run, **options) as ckpt:
        done = ckpt.restore(state) or 0
        found = [shares_of(weights, optimizer, tp_rank)]
        for step in range(steps):
            descend(model)
            optimizer.step()
            optimizer.clear_grad()
            found.append(shares_of(weights, optimizer, tp_rank))
            if step == 0:
                ckpt.save(done + 1, state)
    return found


def run_job(layout, dtype, run, steps=1):
    size = layout.sharding * layout.tp * layout.pp
    by_rank = run_ranks(size, job, layout, dtype, run, steps)
    return list(zip(*by_rank, strict=True))


def bits(by_rank):
    return {key: array.tobytes() for key, array in whole_of(by_rank, CUTS).items()}


def go_through(layouts, dtype, run, saved):
    """Each restores what the last one saved, and steps as that would have."""
    for layout in layouts:
        loaded, *stepped = run_job(layout, dtype, run, 2)
        same(bits(loaded), bits(saved[0]))
        expected = whole_of(saved[1], CUTS)
        for key, array in whole_of(stepped[0], CUTS).items():  # A third of three is not exact.
            assert np.allclose(array, expected[key], 2e-3 if dtype == "float16" else 1e-5), key
        saved = stepped
    return saved


@pytest.mark.smoke("paddle")
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@with_paddle
def test_split_param_from_4_to_3_to_1(path, dtype):
    _, *saved = run_job(Layout(4), dtype, path, 2)
    ranges = [(share.start, len(share.values), share.size) for r in saved[0] for share in r["held"]]
    assert any(start >= size for start, _, size in ranges)  # All padding.
    assert any(start < size < start + length for start, length, size in ranges)
    assert any(0 < start < size for start, _, size in ranges)
    assert len({share.name for share in saved[0][0]["held"]}) < 8  # The others are empty.
    assert len(bits(saved[0])) == 8 * (6 if dtype == "float16" else 5)

    loaded, *again = run_job(Layout(4), dtype, path, 2)
    same(bits(loaded), bits(saved[0]))
    same(bits(again[0]), bits(saved[1]))
    go_through([Layout(3), Layout()], dtype, path, again)
    assert sk.open(path)["optimizer/0.weight/step"][...] == 4


@with_paddle
def test_between_tensor_pipeline_and_sharding_degrees(path):
    _, *saved = run_job(Layout(2, tp=2), "float16", path, 2)
    layouts = [
        Layout(2, split_param=False),
        Layout(tp=2, pp=2),
        Layout(2, pp=2),
        Layout(pp=2, chunks=2),
        Layout(2, tp=2),
        Layout(),
    ]
    go_through(layouts, "float16", path, saved)


def without_a_guide(_, path):
    model, optimizer, _ = build(Layout(tp=2), "float32", 1)
    with pytest.raises(sk.Error, match=r"model/0\.weight.* differ"):
        sk.save(path, {"model": model, "optimizer": optimizer})


@with_paddle
def test_tensor_parallelism_needs_a_guide(path):
    run_ranks(2, without_a_guide, path)

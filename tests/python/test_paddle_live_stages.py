"""Fleet's sharding stages 2 and 3, with real forward and backward passes."""

import importlib
import os
import signal
from typing import NamedTuple

import numpy as np
import pytest
from paddle_ranks import paddle, run_ranks, with_paddle
from paddle_states import (
    let_stages_run_on_a_cpu,
    let_tensor_parallel_layers_run_on_a_cpu,
    mixed_adamw,
    same,
    shares_of,
    whole_of,
)

import shardkeep as sk

pytestmark = pytest.mark.heavy

LEVELS = ("os", "os_g", "p_g_os")


class Layout(NamedTuple):
    level: str = ""  # Or "stage1" or "split_param".
    sharding: int = 1
    dp: int = 1
    tp: int = 1
    main_grad: bool = False
    overlap: bool = False
    groups: bool = False

    @property
    def size(self):
        return self.sharding * self.dp * self.tp


def network(dtype, seed):
    """Stage 3 is told to exclude `norm`. It slices the vectors only under a segment size of 8.

    Their slices are then all padding, except on the first rank.
    """
    nn = paddle.nn

    class Linear(nn.Linear):
        def forward(self, x):
            return x @ self.weight.astype("float32") + self.bias.astype("float32")

    paddle.seed(seed)
    model = nn.Sequential(
        ("first", Linear(5, 12)),
        ("up", Linear(12, 12)),
        ("frozen", Linear(12, 12)),
        ("stats", nn.BatchNorm1D(12)),
        ("drop", nn.Dropout(0.2)),
        ("tied", Linear(12, 12)),
        ("norm", nn.LayerNorm(12)),
        ("head", Linear(12, 1)),
    )
    model.tied.weight = model.up.weight
    for parameter in model.parameters():
        parameter.set_value(parameter + paddle.rand(parameter.shape) / 4)
    for layer in (model.first, model.up, model.frozen, model.tied, model.head):
        layer.to(dtype=dtype)
    for parameter in (*model.first.parameters(), model.frozen.weight):
        parameter.trainable = False
    model.register_buffer("table", paddle.rand([20]))
    return model


def join(layout):
    let_stages_run_on_a_cpu()
    if layout.size == 1:
        return None
    fleet = paddle.distributed.fleet
    strategy = fleet.DistributedStrategy()
    degrees = {"sharding_degree": layout.sharding, "dp_degree": layout.dp, "mp_degree": layout.tp}
    strategy.hybrid_configs = degrees
    strategy.hybrid_configs["sharding_configs"].split_param = layout.level == "split_param"
    fleet.init(is_collective=True, strategy=strategy)
    return fleet.get_hybrid_communicate_group()


class Job:
    def __init__(self, layout, dtype="bfloat16", seed=0, model=None, **options):
        fleet = paddle.distributed.fleet
        self.bare = model = model or network(dtype, seed)
        listed = model.parameters()
        if layout.groups or layout.level == "split_param":  # Paddle fails on frozen ones there.
            listed = [p for p in listed if p.trainable]
        if layout.groups:
            listed = [{"params": listed[:5]}, {"params": listed[5:], "weight_decay": 0.5}]
        self.inner = optimizer = mixed_adamw(listed)
        if layout.main_grad:
            fleet.utils.mix_precision_utils.MixPrecisionLayer(model, "bfloat16")
            optimizer = fleet.utils.mix_precision_utils.MixPrecisionOptimizer(optimizer)
        if layout.level in LEVELS:
            groups = fleet.get_hybrid_communicate_group()
            options = {"segment_size": 12, "exclude_layer": ["LayerNorm"]} | options
            model, optimizer, _ = paddle.distributed.sharding.group_sharded_parallel(
                model,
                optimizer,
                layout.level,
                group=groups.get_sharding_parallel_group(),
                dp_group=groups.get_data_parallel_group() if layout.dp > 1 else None,
                **options,
            )
        elif layout.level:
            optimizer = fleet.distributed_optimizer(optimizer)
        if layout.overlap:
            optimizer._set_broadcast_overlap(True, model, 1)
        self.model, self.optimizer = model, optimizer
        self.state = {"model": model, "optimizer": optimizer}

    def step(self, number):
        paddle.seed(number)
        loss = (self.model(paddle.randn([4, 5])) - paddle.randn([4, 1])).square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.clear_grad()
        return loss.item()

    def output(self):
        self.model.eval()
        with paddle.no_grad():
            result = self.model(paddle.linspace(-1, 1, 10).reshape([2, 5]))
        self.model.train()
        assert result.isfinite().all()
        return result.numpy().tobytes()

    def shares(self, tp_rank=0):
        return shares_of(self.bare.state_dict(), self.optimizer, tp_rank)

    def bits(self):
        """This rank's, with a gathered weight cut as a released one is."""
        found = {}
        for share in (s for shares in self.shares().values() for s in shares):
            weight, values = self.bare.state_dict()[share.name], share.values
            if share.slot == "weight" and hasattr(weight, "fw_storage"):
                start, end = self.model._param2buffer[weight.name][self.model._rank]
                values = values[start - share.start : min(end, share.size) - share.start]
                values = values if start < share.size else values[:0]
            found[share[:2]] = values.tobytes()
        return found


def train(rank, layout, dtype, run, seed, die_at=None):
    """Each rank has its own data, and so its own statistics."""
    join(layout)
    job = Job(layout, dtype, seed, segment_size=8)
    state = job.state | ({"model": job.bare} if seed % 2 else {})
    with sk.Checkpointer(run) as ckpt:
        losses = []
        for step in range((ckpt.restore(state) or 0) + 1, 6):
            losses.append(job.step(10 * step + rank))
            if step == 2:
                job.output()
            ckpt.save(step, state, persist=step == 1)
            if step == die_at:
                paddle.distributed.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
    return losses[-2:], job.output(), job.bits()


@pytest.mark.parametrize(
    ("layout", "dtype"),
    [
        (Layout("os", 2, groups=True), "float32"),
        (Layout("os_g", 2, main_grad=True, overlap=True), "bfloat16"),
        (Layout("p_g_os", 2), "float32"),
        (Layout("p_g_os", 3, main_grad=True), "bfloat16"),
    ],
)
@with_paddle
def test_a_killed_run_goes_on_bit_equal(tmp_path, layout, dtype):
    size = layout.size
    unbroken = run_ranks(size, train, layout, dtype, tmp_path / "unbroken", 0)
    for seed, step in enumerate((2, 3)):
        run_ranks(size, train, layout, dtype, tmp_path / "run", seed, step, may_die=range(size))
    resumed = run_ranks(size, train, layout, dtype, tmp_path / "run", 2)
    for found, expected in zip(resumed, unbroken, strict=True):
        assert found[:2] == expected[:2]
        same(found[2], expected[2])


def go_on(_, layout, dtype, run, seed):
    """Its state and output after the restore, and after each of two steps. It saves the first."""
    join(layout)
    job = Job(layout, dtype, seed)
    with sk.Checkpointer(run) as ckpt:
        done = ckpt.restore(job.state) or 0
        found = [(job.shares(), job.output())]
        for step in (done + 1, done + 2):
            job.step(step)
            found.append((job.shares(), job.output()))
            if step == done + 1:
                ckpt.save(step, job.state)
    return found


def joined(by_rank):
    """A tied weight's state is read under both of its names."""
    assert len({output for _, output in by_rank}) == 1
    return whole_of([shares for shares, _ in by_rank], {}), by_rank[0][1]


def as_bytes(whole):
    return {key: array.tobytes() for key, array in whole.items()}


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@with_paddle
def test_between_all_stages_and_degrees(path, dtype):
    layouts = [Layout("p_g_os", 3), Layout("os_g", 2), Layout("p_g_os", 2), Layout()]
    if dtype == "bfloat16":
        layouts[2:2] = [Layout("split_param", 2, main_grad=True), Layout("p_g_os", 2, dp=2)]
        layouts[4:5] = [Layout("stage1", 2), Layout("os_g", 2, dp=2)]
    layouts.append(Layout("p_g_os", 2))
    saved = ahead = names = None
    for seed, layout in enumerate(layouts):
        by_rank = run_ranks(layout.size, go_on, layout, dtype, path, seed)
        loaded, stepped, further = map(joined, zip(*by_rank, strict=True))
        if saved:
            same(as_bytes(loaded[0]), as_bytes(saved[0]))
            assert loaded[1] == saved[1]
            for key, array in stepped[0].items():  # Ranks round their shares of the gradient.
                assert np.allclose(array, ahead[0][key], 0.02, 2e-3), (layout, key)
            assert sorted(sk.open(path)) == names
        saved, ahead, names = stepped, further, sorted(sk.open(path))
    assert sk.open(path)["optimizer/up.weight/step"][...] == len(layouts)


def tensor_parallel(_, layout, run, seed):
    groups = join(layout)
    parallel, nn = paddle.distributed.fleet.meta_parallel, paddle.nn
    layers, options, tp_rank = [nn.Linear(5, 40), nn.Linear(40, 1)], {}, 0
    if groups:
        parallel.model_parallel_random_seed(seed)
        let_tensor_parallel_layers_run_on_a_cpu()
        column = parallel.ColumnParallelLinear(5, 40, has_bias=True, gather_output=False)
        layers = [column, parallel.RowParallelLinear(40, 1, input_is_parallel=True)]
        tp_rank = groups.get_model_parallel_rank()
        guide = sk.Guide("split 0.* dim=-1\nsplit 1.weight")
        options = {"guide": guide, "coordinates": sk.Coordinates(tp=(tp_rank, 2))}
    model = bare = nn.Sequential(*layers)
    if groups:
        model = parallel.TensorParallel(model, groups, strategy=None)
        model._pre_forward = lambda *_: None  # It would broadcast the input between devices.
    job = Job(layout, model=model)
    job.bare = bare
    with sk.Checkpointer(run, **options) as ckpt:
        step = (ckpt.restore(job.state) or 0) + 1
        loaded = job.shares(tp_rank)
        job.step(step)
        ckpt.save(step, job.state)
    return loaded, job.shares(tp_rank)


@with_paddle
def test_over_tensor_parallelism(path):
    cuts, saved = {"0.weight": 1, "0.bias": 0, "1.weight": 0}, None
    for seed, layout in enumerate([Layout("os_g", 2, tp=2), Layout("p_g_os", 2, tp=2), Layout()]):
        by_rank = run_ranks(layout.size, tensor_parallel, layout, path, seed)
        loaded, stepped = (as_bytes(whole_of(r, cuts)) for r in zip(*by_rank, strict=True))
        if saved:
            same(loaded, saved)
        saved = stepped


def roll_back(_, level, folder):
    layout = Layout(level, 2)
    join(layout)
    job = Job(layout, segment_size=8)
    model, gather = job.model, getattr(job.model, "get_all_parameters", lambda **_: None)
    moments = {
        "after a step": lambda: None,
        "after an evaluation": job.output,
        "gathered": gather,
        "copied to the host": lambda: gather(convert2cpu=True),
    }
    sk.save(folder / "fresh", job.state)
    losses = [job.step(1), job.step(2)]
    for moment, reach in moments.items():
        reach()
        sk.save(folder / moment, job.state)
        saved, expected = job.bits(), (job.step(3), job.step(4), job.output())
        for later in moments.values():
            later()
            before = job.bits()
            with pytest.raises(sk.Error, match="absent"):
                sk.load(folder / moment, job.state | {"absent": paddle.ones([1])})
            same(job.bits(), before)
            sk.load(folder / moment, job.state)
            same(job.bits(), saved)
            assert (job.step(3), job.step(4), job.output()) == expected, moment
    job.bare.first(paddle.ones([1, 5]))  # It prefetches the next layer.
    sk.load(folder / "fresh", job.state)
    assert [job.step(1), job.step(2)] == losses

    gather()
    getattr(model, "init_slice_param", lambda: None)()  # It gives the weights other memory.
    sk.load(folder / "fresh", job.state)
    assert [job.step(1), job.step(2)] == losses

    gather(convert2cpu=True)
    sk.load(folder / "gathered", {"model": model}, only="model")
    assert level != "p_g_os" or not job.bare.up.weight._is_initialized()


@pytest.mark.parametrize("level", ["os_g", "p_g_os"])
@with_paddle
def test_a_rollback_whatever_is_gathered(tmp_path, level):
    run_ranks(2, roll_back, level, tmp_path)


def weights_alone(_, level, folder):
    layout = Layout(level, 2)
    join(layout)
    job = Job(layout)
    job.step(1)
    sk.save(folder / "all", job.state)
    sk.save(folder / "masters", job.state, masters_only=True)
    sk.save(folder / "model", {"model": paddle.nn.LayerDict({"inner": job.model})})
    assert "model/inner.up.weight" in sk.open(folder / "model")
    saved, output = job.bits(), job.output()
    for seed, name in enumerate(("all", "masters"), 1):
        other = Job(layout._replace(main_grad=seed == 2), seed=seed)
        sk.load(folder / name, {"model": other.bare}, only="model")
        found = other.bits()
        same(found, {key: bits for key, bits in saved.items() if key[1] in ("weight", "master")})
        assert other.output() == output
    other = Job(layout, seed=3)
    sk.load(folder / "model", {"model": paddle.nn.LayerDict({"inner": other.bare})})
    other.inner.set_lr(0.0)  # A step then only rounds the masters.
    other.bare.stats._use_global_stats = True
    other.step(2)
    assert other.output() == output


@pytest.mark.parametrize("level", ["os_g", "p_g_os"])
@with_paddle
def test_a_model_without_its_optimizer(tmp_path, level):
    run_ranks(2, weights_alone, level, tmp_path)


def freeze(_, layout, folder):
    """Only the owner of a frozen weight can see that it has a master."""
    join(layout)
    job = Job(layout)
    with sk.Checkpointer(folder / "first") as ckpt:
        ckpt.restore(job.state)
        job.step(1)
        job.bare.up.weight.trainable = False
        ckpt.save(1, job.state)
    source, found = folder / "first", [job.shares()]
    for seed in (1, 2):
        model = network("bfloat16", seed)
        model.up.weight.trainable = False
        other = Job(layout, model=model)
        sk.load(source, other.state)
        found.append(other.shares())
        sk.save(source := folder / str(seed), other.state)
    return found


@pytest.mark.parametrize("level", ["stage1", "os_g", "p_g_os"])
@with_paddle
def test_a_weight_that_is_frozen_during_the_run_keeps_its_master(tmp_path, level):
    by_rank = run_ranks(2, freeze, Layout(level, 2), tmp_path)
    saved, *loaded = (as_bytes(whole_of(one, {})) for one in zip(*by_rank, strict=True))
    assert ("up.weight", "master") in saved
    for found in loaded:
        same(found, saved)


def groups_and_functions(_, path):
    """A step of stage 3 swaps the groups' parameters for slices, which have other names."""
    layout = Layout("p_g_os", 2, groups=True)
    join(layout)
    job, other = (Job(layout, "float32", seed) for seed in (0, 1))
    job.inner._apply_decay_param_fun = {p.name for p in job.bare.parameters()}.__contains__
    job.step(1)
    sk.save(path, job.state)
    sk.load(path, other.state)
    same(other.bits(), job.bits())
    values = sk.open(path).plain_values()
    decays = [
        values[f"optimizer/{n}/param_group"]["weight_decay"] for n in ("up.weight", "head.bias")
    ]
    assert decays == [0, 0.5]


@with_paddle
def test_parameter_groups_under_stage_3(path):
    run_ranks(2, groups_and_functions, path)


def refusals(_, folder):
    join(Layout("os_g", 2))
    two, three = (Job(Layout(level, 2, main_grad=True)) for level in LEVELS[1:])
    off_two, off_three = (Job(Layout(x, 2), "float16", offload=True) for x in LEVELS[1:])
    source = "paddle.distributed.fleet.meta_parallel.sharding.group_sharded_fully_shard"
    fully = object.__new__(importlib.import_module(source).FullyShard)
    paddle.nn.Layer.__init__(fully)
    stray = paddle.nn.Layer()
    stray.weight = three.bare.up.weight
    doubling = Job(Layout("p_g_os", 2)).bare
    doubling.register_state_dict_hook(lambda found: found | {"twice": found["table"] * 2})
    cases = [
        ({"optimizer": off_two.optimizer}, "stage 2 with offload"),
        ({"model": off_two.model}, "stage 2 with offload"),
        ({"optimizer": off_three.optimizer}, "stage 3 with offload"),
        ({"model": off_three.bare}, "stage 3 with offload"),
        ({"model": two.bare, "optimizer": two.inner}, "beneath a GroupShardedOptimizerStage2"),
        ({"model": three.bare, "optimizer": three.inner}, "group_sharded_parallel has returned"),
        ({"model": three.model.state_dict()}, "stage 3, so the state must have its layer"),
        ({"model": fully}, "under FullyShard"),
        ({"model": stray}, "not by a GroupShardedStage3 around its layer"),
        ({"model": doubling}, "tensors that are not its own"),
    ]
    for number, (state, message) in enumerate(cases):
        with sk.Checkpointer(folder / str(number)) as ckpt, pytest.raises(sk.Error, match=message):
            ckpt.restore(state)

    three.model.get_all_parameters(convert2cpu=True, with_freeze_param=True)
    sk.save(folder / "gathered", {"model": three.model.state_dict()})
    for model, message in (
        (three.model.state_dict(), "must have its layer"),
        (off_two.bare, "sharding with offload"),
    ):
        with pytest.raises(sk.Error, match=message):
            sk.load(folder / "gathered", {"model": model})


@with_paddle
def test_what_is_not_supported_is_refused_before_training(tmp_path):
    run_ranks(2, refusals, tmp_path)

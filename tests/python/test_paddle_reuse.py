"""A Checkpointer adds Paddle's tensors as its last save did, unless anything about them differs."""

import numpy as np
import pytest
from paddle_ranks import paddle, run_joined, run_ranks, with_paddle
from paddle_states import made_up_step, mixed_adamw, net, stored_bits
from test_paddle_live_stages import Job, Layout, join

import shardkeep as sk

pytestmark = pytest.mark.heavy


def contents(path):
    stored = sk.open(path)
    kinds = {name: (tensor.dtype, tensor.shape) for name, tensor in stored.items()}
    return stored_bits(path), kinds, stored.plain_values()


def check_changes(path, state, changes, rank=0, *, may_replay=(), **options):
    """After each change, a save equals that of a new Checkpointer, and the next one replays."""
    walk, replays, frozen = sk._state.save_walk.SaveWalk, [], []
    replay, mark_frozen = walk.replay, walk.mark_frozen
    walk.replay = lambda self, recorded: (replays.append(1), replay(self, recorded))
    walk.mark_frozen = lambda self, names: (frozen.append(names), mark_frozen(self, names))
    with sk.Checkpointer(path / "run", **options) as ckpt:
        ckpt.save(0, state)
        for number, (name, change) in enumerate(changes.items(), 1):
            with paddle.no_grad():
                change()
            replays.clear()
            (handle := ckpt.save(2 * number, state)).wait()
            assert len(replays) == (name in may_replay), name
            with sk.Checkpointer(path / name, **options) as afresh:
                assert afresh.save(2 * number, state).nbytes == handle.nbytes, name
            assert frozen[-1] == frozen[-2], name
            assert rank or contents(path / "run") == contents(path / name), name
            replays.clear()
            ckpt.save(2 * number + 1, state)
            assert replays, name


@with_paddle
def test_no_change_of_a_layer_or_an_optimizer_is_missed(path):
    model = net(0, (6, 6, 6))
    model.down.bias.trainable = False
    groups = [{"params": model.up.parameters()}, {"params": model.down.parameters()}]
    optimizer = paddle.optimizer.AdamW(0.01, parameters=groups)
    state = {"model": model, "optimizer": optimizer, "bare": model.down.weight}
    up, tables, added = model.up.weight, optimizer._accumulators, paddle.nn.Linear(3, 3)

    def set_moment(tensor):
        tables["moment1"][up.name] = tensor

    def swap_owners():
        table, other = tables["moment2"], model.down.weight.name
        names = {up.name: other, other: up.name}
        tables["moment2"] = {names.get(name, name): tensor for name, tensor in table.items()}

    changes = {
        "first step": lambda: made_up_step(model, optimizer, 0),
        "step": lambda: made_up_step(model, optimizer, 1),
        "rate": lambda: optimizer.set_lr(0.5),
        "setting": lambda: optimizer._param_groups[1].update(weight_decay=0.3, beta1=0.8),
        "thawed": lambda: setattr(model.down.bias, "trainable", True),
        "new accumulator": lambda: made_up_step(model, optimizer, 2),
        "frozen": lambda: setattr(model.up.bias, "trainable", False),
        "moved": lambda: setattr(up, "data", up + 1),
        "turned": lambda: setattr(up, "data", up.T),
        "replaced moment": lambda: set_moment(paddle.rand([6, 6])),
        "other dtype": lambda: set_moment(tables["moment1"][up.name].view("int32")),
        "other shape": lambda: set_moment(tables["moment1"][up.name].reshape([4, 9])),
        "shared moment": lambda: set_moment(tables["moment1"][model.down.weight.name]),
        "own moment": lambda: set_moment(paddle.rand([6, 6])),
        "swapped": swap_owners,
        "replaced power": lambda: tables["beta1_pow_acc"].update(
            {up.name: paddle.full([1], 0.9**4)}
        ),
        "new layer": lambda: model.add_sublayer("more", added),
        "new group": lambda: optimizer._add_param_group({"params": added.parameters()}),
        "new buffer": lambda: model.register_buffer("table", paddle.rand([3])),
        "replaced buffer": lambda: setattr(model, "table", paddle.rand([4])),
        "tied": lambda: model.add_parameter("twin", up),
        "renamed": lambda: state.update(net=state.pop("model")),
        "no optimizer": lambda: state.pop("optimizer"),
    }
    check_changes(path, state, changes, may_replay=("step", "rate", "setting"))


@pytest.mark.parametrize("masters_only", [False, True])
@with_paddle
def test_nor_is_a_change_of_a_master(path, masters_only):
    model = net(0, dtype="bfloat16")
    optimizer, name = mixed_adamw(model.parameters()), model.up.weight.name

    def replace_master():
        master = optimizer._master_weights[name]
        optimizer._master_weights[name] = new = master + 1
        new.name = master.name

    changes = {
        "first step": lambda: made_up_step(model, optimizer, 0),
        "step": lambda: made_up_step(model, optimizer, 1),
        "master": replace_master,
        "dtype": lambda: setattr(model.up.weight, "data", model.up.weight.view("float16")),
    }
    state = {"model": model, "optimizer": optimizer}
    check_changes(path, state, changes, may_replay=["step"], masters_only=masters_only)


def on_a_mesh(rank, path):
    """The same memory comes to stand for other parts of the whole."""
    dist, layer = paddle.distributed, paddle.nn.Layer()
    local = paddle.to_tensor(np.arange(16, dtype="float32").reshape(4, 4) + 100 * rank)

    def place(ranks, *placements):
        mesh = dist.ProcessMesh(ranks, dim_names=["x", "y"])
        tensor = dist.auto_parallel.api.dtensor_from_local(local, mesh, list(placements))
        assert tensor.data_ptr() == local.data_ptr()
        layer.table._set_impl(tensor)

    layer.register_buffer("table", paddle.ones([1]))
    rows, columns, whole = dist.Shard(0), dist.Shard(1), dist.Replicate()
    changes = {
        "rows": lambda: place([[0, 1]], whole, rows),
        "columns": lambda: place([[0, 1]], whole, columns),
        "other ranks": lambda: place([[1, 0]], whole, columns),
        "other placements": lambda: place([[1, 0]], rows, columns),
    }
    check_changes(path, {"model": layer}, changes, rank)


@with_paddle
def test_nor_is_a_change_of_a_mesh(path):
    run_joined(2, on_a_mesh, path)


def under_fleet(rank, layout, path):
    join(layout)
    job = Job(layout)

    def step(number):
        with paddle.enable_grad():
            job.step(number)

    changes = {"first step": lambda: step(0), "step": lambda: step(1)}
    check_changes(path, job.state, changes, rank, may_replay=["step"])


@pytest.mark.parametrize("level", ["stage1", "split_param", "os_g"])
@with_paddle
def test_sharded_optimizers_are_replayed_too(path, level):
    run_ranks(2, under_fleet, Layout(level, 2, main_grad=True), path)

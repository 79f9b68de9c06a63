"""Checkpointer(overlap=True) with Paddle's optimizers, and with all that wraps them."""

from unittest import mock

import numpy as np
import pytest
from paddle_ranks import notices, paddle, run_joined, run_ranks, with_paddle
from paddle_states import made_up_step, net, same, stored_bits
from test_paddle_live_stages import Job, Layout, join

import shardkeep as sk
from shardkeep._api.overlap import OverlappedSave

pytestmark = pytest.mark.heavy

SIZES = (300, 400, 200)


def hold_copies():
    """No copy ends before something waits for it, so any earlier write fails its snapshot.

    Returns a list that gets the deferrable names of each save.
    """
    look, mark = OverlappedSave.changed_by_the_end, sk._state.save_walk.SaveWalk.mark_deferrable
    marked = []

    def look_late(copy):
        assert copy._is_awaited.wait(50)
        return look(copy)

    def note(walk, names, watch):
        marked.append(set(names))
        mark(walk, names, watch)

    OverlappedSave.changed_by_the_end = look_late
    sk._state.save_walk.SaveWalk.mark_deferrable = note
    return marked


def check_each_step(rank, path, state, step_once):
    """Each overlapped snapshot equals a plain save of the same moment."""
    marked, told = hold_copies(), notices()
    with sk.Checkpointer(path, overlap=True) as ckpt:
        for step in range(3):
            sk.save(path.with_name(f"plain{step}"), state)
            assert ckpt.save(step, state)._saved.overlaps
            step_once(step)
    assert not told
    plain = [stored_bits(path.with_name(f"plain{step}")) for step in range(3) if rank == 0]
    for step, expected in enumerate(plain):
        same(stored_bits(path / f"step-{step:09}"), expected)
        assert expected != plain[step - 1]
    return marked[-1]


def scaler_on_a_cpu():
    """Paddle turns off one that is made without a device."""
    place = mock.Mock(**{"is_gpu_place.return_value": True})
    tracer = mock.Mock(_expected_place=place)
    with mock.patch("paddle.amp.grad_scaler._dygraph_tracer", return_value=tracer):
        scaler = paddle.amp.GradScaler()
    assert scaler.is_enable()
    return scaler


@pytest.mark.parametrize("how", ["step", "minimize", "bound", "scaler", "subclass", "unsaved"])
@with_paddle
def test_the_step_waits_for_the_copy(path, how):
    class Decay(paddle.optimizer.Momentum):
        @paddle.no_grad()
        def step(self):
            for parameter in self._parameter_list:
                parameter.scale_(0.5)
            super().step()

    model, scaler = net(0, SIZES), scaler_on_a_cpu()
    kind = Decay if how == "subclass" else paddle.optimizer.AdamW
    optimizer = kind(0.01, parameters=model.parameters())
    bound_early = optimizer.step

    def step_once(_):
        loss = model(paddle.randn([4, SIZES[0]])).square().mean()
        (scaler.scale(loss) if how == "scaler" else loss).backward()
        ways = {
            "minimize": lambda: optimizer.minimize(loss),
            "bound": bound_early,
            "scaler": lambda: (scaler.step(optimizer), scaler.update()),
        }
        ways.get(how, optimizer.step)()
        optimizer.clear_grad()

    state = {"model": model} | ({} if how == "unsaved" else {"optimizer": optimizer})
    assert "model/up.weight" in check_each_step(0, path, state, step_once)


def under_fleet(rank, layout, dtype, path):
    class Linear(paddle.nn.Linear):
        def forward(self, x):
            return x @ self.weight.astype("float32") + self.bias.astype("float32")

    join(layout)
    paddle.seed(0)
    model = paddle.nn.Sequential(Linear(5, 400), Linear(400, 400), Linear(400, 400), Linear(400, 1))
    job = Job(layout, dtype, model=model.to(dtype=dtype))
    return check_each_step(rank, path, job.state, lambda step: job.step(10 * step + rank))


@pytest.mark.parametrize(
    ("layout", "dtype"),
    [
        (Layout("stage1", 2), "float32"),
        (Layout("split_param", 2, main_grad=True), "bfloat16"),
        (Layout("os_g", 2), "float32"),
        (Layout("p_g_os", 2, main_grad=True), "bfloat16"),
    ],
)
@with_paddle
def test_fleets_wrappers_wait_too(path, layout, dtype):
    marked = set.union(*run_ranks(2, under_fleet, layout, dtype, path))
    assert {"model/1.weight", "optimizer/1.weight/exp_avg"} <= marked
    assert ("working/1.weight" in marked) == (dtype == "bfloat16")


def on_a_mesh(rank, path):
    dist, model = paddle.distributed, net(0, SIZES)
    mesh = dist.ProcessMesh([0, 1], dim_names=["x"])
    model.up.weight = dist.shard_tensor(model.up.weight, mesh, [dist.Shard(1)])
    model.up.bias = dist.shard_tensor(model.up.bias, mesh, [dist.Shard(0)])
    optimizer = dist.shard_optimizer(paddle.optimizer.AdamW(parameters=model.up.parameters()))

    def step_once(_):
        inputs = dist.shard_tensor(paddle.ones([2, SIZES[0]]), mesh, [dist.Replicate()])
        model.up(inputs).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()

    return check_each_step(rank, path, {"model": model.up, "optimizer": optimizer}, step_once)


@with_paddle
def test_a_meshs_optimizer_waits_too(path):
    large = {"model/weight", "optimizer/weight/exp_avg", "optimizer/weight/exp_avg_sq"}
    assert run_joined(2, on_a_mesh, path) == [large] * 2


@with_paddle
def test_so_does_the_call_of_a_static_graph(path):
    dist, model = paddle.distributed, paddle.nn.Linear(*SIZES[:2])
    mesh = dist.ProcessMesh([0], dim_names=["x"])
    model.weight = dist.shard_tensor(model.weight, mesh, [dist.Replicate()])
    batch = [paddle.ones([2, size]) for size in SIZES[:2]]
    loader = paddle.io.DataLoader(paddle.io.TensorDataset(batch), batch_size=2)
    loader = dist.shard_dataloader(loader, mesh)
    optimizer = paddle.optimizer.SGD(0.1, model.parameters())
    graph = dist.to_static(model, loader, paddle.nn.MSELoss(), optimizer)
    graph.train()
    graph(*next(iter(loader)))
    model._parameters.update(graph.state_dict("param"))  # They share the graph's memory.
    model.weight.trainable, model.weight.stop_gradient = True, False
    check_each_step(0, path, {"model": model}, lambda _: graph(*next(iter(loader))))


@with_paddle
def test_what_the_forward_pass_or_other_code_changes_is_copied_in_the_call(path):
    nn = paddle.nn
    model = nn.Sequential(
        nn.Embedding(40, 5000, max_norm=1.0), nn.BatchNorm1D(5000), nn.Linear(5000, 30)
    )
    model[2].register_buffer("table", paddle.zeros([50_000]))
    model[1].weight.trainable = False
    average, optimizer = net(0, SIZES), paddle.optimizer.SGD(parameters=model.parameters())

    def step_once(step):
        loss = model(paddle.arange(8) + step).square().mean()
        model[2].table.add_(paddle.ones([1]))
        average.up.weight.set_value(average.up.weight + 1)
        loss.backward()
        optimizer.step()

    state = {"model": model, "average": average, "optimizer": optimizer}
    marked = check_each_step(0, path, state, step_once)
    assert marked == {"model/1.weight", "model/1.bias", "model/2.weight"}


@pytest.mark.parametrize("write", ["counted", "sampled"])
@with_paddle
def test_a_write_before_the_step_fails_that_snapshot(path, write):
    model = net(0, SIZES)
    state = {"model": model, "optimizer": paddle.optimizer.AdamW(parameters=model.parameters())}
    hold_copies()
    with sk.Checkpointer(path, overlap=True) as ckpt:
        ckpt.save(1, state)
        made_up_step(*state.values(), 0)
        handle = ckpt.save(2, state)
        if write == "counted":
            model.up.weight.detach()[5, 123] = 7
        else:
            model.up.weight.set_value(model.up.weight + 1)
        with pytest.raises(sk.Error, match=r"'model/up\.weight' was changed"):
            handle.wait()
    assert sk.open(path).step == 1


@with_paddle
def test_a_weight_that_gets_other_memory_is_saved_as_it_was(path):
    model = net(0, SIZES)
    with paddle.no_grad():
        model.up.weight.scale_(2)
    expected = {name: weight.numpy() for name, weight in model.state_dict().items()}
    hold_copies()
    with sk.Checkpointer(path, overlap=True) as ckpt:
        assert ckpt.save(1, {"model": model})._saved.overlaps
        model.up.weight.data = paddle.zeros(SIZES[:2])
        model.down.weight.get_tensor()._clear()
        _reuses_what_is_free = [paddle.ones(SIZES[1:]) for _ in range(4)]
    for name, array in expected.items():
        assert np.array_equal(sk.open(path)[f"model/{name}"][...], array)

"""Paddle's auto-parallel tensors, and its process groups."""

import concurrent.futures
import itertools
import os
import signal
import socket
import time

import numpy as np
import pytest
from paddle_ranks import paddle, run_joined, with_paddle
from paddle_states import array_of, bits_of, made_up_step, mixed_adamw, net, same, tensors_of

import shardkeep as sk

pytestmark = pytest.mark.heavy

STEPS, STOP = 7, 5  # An epoch has three.


def on_meshes(seed, stages):
    """Its first linear is cut by columns, and its second by rows."""
    dist = paddle.distributed
    model = net(seed, (6, 8, 4))
    meshes = [dist.ProcessMesh(ranks, dim_names=["x"]) for ranks in stages]
    for layer, mesh, cuts in ((model.up, meshes[0], (1, 0)), (model.down, meshes[-1], (0, None))):
        for key, dim in zip(("weight", "bias"), cuts, strict=True):
            placement = dist.Replicate() if dim is None else dist.Shard(dim)
            setattr(layer, key, dist.shard_tensor(getattr(layer, key), mesh, [placement]))
    scheduler = paddle.optimizer.lr.StepDecay(0.01, 2, 0.5)
    optimizer = dist.shard_optimizer(
        paddle.optimizer.AdamW(scheduler, parameters=model.parameters())
    )
    return model, optimizer, scheduler, meshes


def hand_over(tensor, source, mesh):
    """To the other of two ranks. Paddle's reshard to another mesh crashes on the CPU."""
    dist = paddle.distributed
    is_source = dist.get_rank() == source
    values = tensor._local_value().detach().clone() if is_source else paddle.zeros([2, 8])
    dist.broadcast(values, source)
    handed = dist.shard_tensor(values, mesh, [dist.Replicate()])
    handed.stop_gradient = False
    return handed


def forward_and_backward(model, batch, meshes):
    """On the CPU, a rank cannot pass through the layers of another mesh."""
    rank = paddle.distributed.get_rank()
    is_first = rank in meshes[0].process_ids
    hidden = model.drop(model.up(batch).tanh()) if is_first else None
    given = hidden if len(meshes) == 1 else hand_over(hidden, 0, meshes[1])
    if rank in meshes[-1].process_ids:
        model.down(model.drop(given)).square().mean().backward()
    if len(meshes) == 2:
        gradient = hand_over(None if is_first else given.grad, 1, meshes[0])
        if is_first:
            hidden.backward(gradient)


def train(seed, stages, run, *, save_at=None):
    dist = paddle.distributed
    model, optimizer, scheduler, meshes = on_meshes(seed, stages)
    np.random.seed(seed)
    samples = paddle.io.TensorDataset([paddle.arange(72, dtype="float32").reshape([12, 6]).sin()])
    loader = paddle.io.DataLoader(samples, batch_size=2, shuffle=True)
    data = sk.Batches(loader, per_step=2)
    state = {"model": model, "optimizer": optimizer, "data": data, "rng": sk.RNG()}
    with sk.Checkpointer(run) as ckpt:
        step, at_save = ckpt.restore(state) or 0, None
        while step < STEPS:
            for number, (batch,) in enumerate(data, 1):
                inputs = dist.shard_tensor(batch, meshes[0], [dist.Replicate()])
                forward_and_backward(model, inputs, meshes)
                if number % 2:
                    continue
                optimizer.step()
                optimizer.clear_grad()
                scheduler.step()
                if (step := step + 1) == save_at:
                    add_placeholders(model, optimizer)
                    ckpt.save(step, state)
                    at_save = pieces_of(model, optimizer)
                if step == STEPS:
                    break
    return at_save, pieces_of(model, optimizer)


def add_placeholders(model, optimizer):
    """The slots that a step on a device makes for the parameters of other meshes."""
    rank, block = paddle.distributed.get_rank(), paddle.static.default_main_program().global_block()
    others = [p for p in model.parameters() if rank not in p.process_mesh.process_ids]
    optimizer._inner_opt._create_accumulators(block, others)
    assert len(optimizer._accumulators["moment1"]) == 4


def pieces_of(model, optimizer):
    """What this rank has, with the dimension that it is cut along."""
    rank, weights = paddle.distributed.get_rank(), model.state_dict()
    return {
        key: (array_of(t), t.placements[0].get_dim() if t.placements[0].is_shard() else None)
        for key, t in tensors_of(model, optimizer).items()
        if rank in weights[key[0]].process_mesh.process_ids
    }


def joined(by_rank):
    whole = {}
    for key in {key for pieces in by_rank for key in pieces}:
        arrays, dims = zip(*(pieces[key] for pieces in by_rank if key in pieces), strict=True)
        if dims[0] is None:
            assert len({array.tobytes() for array in arrays}) == 1
        whole[key] = (arrays[0] if dims[0] is None else np.concatenate(arrays, dims[0])).tobytes()
    return whole


def train_and_resume(_, stages, run):
    at_save, unbroken = train(0, stages, run, save_at=STOP)
    return at_save, unbroken, train(1, stages, run)[1]


def only_load(rank, runs):
    found = []
    for run, stages in runs:
        model, optimizer, scheduler, _ = on_meshes(2, stages)
        sk.load(run, {"model": model, "optimizer": optimizer})
        assert scheduler.last_epoch == STOP
        pieces = pieces_of(model, optimizer)
        held = tensors_of(model, optimizer)
        assert {key for key in held if key[1] != "weight"} <= pieces.keys()  # No placeholders.
        found.append(pieces)
    return found


@with_paddle
def test_meshes_resume_exactly_and_on_other_numbers_of_ranks(tmp_path):
    layouts = {"sharded": [[0, 1]], "staged": [[0], [1]]}
    results = run_joined(
        2, lambda rank: [train_and_resume(rank, s, tmp_path / k) for k, s in layouts.items()]
    )
    saved = []
    for by_rank in zip(*results, strict=True):
        at_save, unbroken, resumed = map(joined, zip(*by_rank, strict=True))
        same(resumed, unbroken)
        assert len(at_save) == 20
        assert not (still := [key for key in at_save if at_save[key] == unbroken[key]]), still
        saved.append(at_save)
    runs = [(tmp_path / k, s) for k in layouts for s in ([[0, 1, 2]], [[2], [0, 1]])]
    for number, by_rank in enumerate(zip(*run_joined(3, only_load, runs), strict=True)):
        same(joined(by_rank), saved[number // 2])
    for name, expected in zip(layouts, saved, strict=True):
        model = net(3, (6, 8, 4))
        optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
        sk.load(tmp_path / name, {"model": model, "optimizer": optimizer})
        same(bits_of(model, optimizer), expected)


def across_two_axes(rank, folder):
    dist = paddle.distributed
    mesh = dist.ProcessMesh([[0, 2], [1, 3]], dim_names=["dp", "mp"])
    whole = np.arange(15, dtype="float32").reshape(5, 3)
    saved = dist.shard_tensor(whole, mesh, [dist.Shard(1), dist.Shard(0)])
    sk.save(folder / "grid", {"w": saved})
    line = dist.ProcessMesh([0, 1, 2, 3], dim_names=["x"])
    loaded = dist.shard_tensor(np.zeros((5, 3), "float32"), mesh, [dist.Replicate(), dist.Shard(1)])
    sk.load(folder / "grid", {"w": loaded})
    assert np.array_equal(array_of(loaded), whole[:, :2] if rank < 2 else whole[:, 2:])
    short = dist.shard_tensor(whole[:3], line, [dist.Shard(0)])  # The last rank has no row.
    sk.save(folder / "short", {"w": short})

    # Sharding stage 1 on a mesh: the masters and moments are cut, and the weights are not.
    model = net(0, (8, 8, 4), "bfloat16")
    dist.shard_layer(model, line)
    inner = paddle.optimizer.AdamW(parameters=model.parameters(), multi_precision=True)
    state = {
        "model": model,
        "optimizer": dist.shard_optimizer(inner, dist.ShardingStage1("x", line)),
    }
    sk.load(folder / "mixed", state)
    sk.save(folder / "again", state, masters_only=True)
    return pieces_of(model, inner)


@with_paddle
def test_two_axes_an_empty_shard_and_masters_that_are_cut(tmp_path):
    model = net(1, (8, 8, 4), "bfloat16")
    made_up_step(model, optimizer := mixed_adamw(model.parameters()), 0)
    sk.save(tmp_path / "mixed", {"model": model, "optimizer": optimizer}, masters_only=True)
    by_rank = run_joined(4, across_two_axes, tmp_path)
    same(joined(by_rank), bits_of(model, optimizer))
    assert [by_rank[1]["up.weight", key][0].shape[0] for key in ("weight", "master")] == [8, 2]
    assert sk.open(tmp_path / "grid")["w"][...].ravel().tolist() == list(range(15))
    assert sk.open(tmp_path / "short")["w"][...].ravel().tolist() == list(range(9))
    before, after = sk.open(tmp_path / "mixed"), sk.open(tmp_path / "again")
    assert {k: v[...].tobytes() for k, v in before.items()} == {
        k: v[...].tobytes() for k, v in after.items()
    }


def with_other_optimizers(_, folder):
    dist = paddle.distributed
    mesh = dist.ProcessMesh([0, 1], dim_names=["x"])

    def build(seed, stage):
        model = net(seed, (6, 8, 4))
        model.eval()
        dist.shard_layer(model, mesh)
        optimizer = paddle.optimizer.AdamW(0.01, parameters=model.parameters())
        if stage:
            optimizer = dist.shard_optimizer(optimizer, stage("x", mesh))
        return {"model": model, "optimizer": optimizer}

    def step(model, optimizer):
        model(dist.shard_tensor(paddle.ones([2, 6]), mesh, [dist.Replicate()])).sum().backward()
        optimizer.step()
        optimizer.clear_grad()
        return bits_of(model, optimizer)

    for number, stage in enumerate((None, dist.ShardingStage1, dist.ShardingStage2)):
        first, fresh = build(0, stage), build(1, stage)
        step(**first)
        sk.save(folder / str(number), first)
        expected = step(**first)
        for state in (fresh, first):
            sk.load(folder / str(number), state)
            same(step(**state), expected)


@with_paddle
def test_a_bare_optimizer_and_sharding_stages_on_a_mesh(tmp_path):
    run_joined(2, with_other_optimizers, tmp_path)


@with_paddle
def test_the_ranks_sum_much_and_take_in_no_stranger():
    from shardkeep._frameworks.paddle.tree import Tree

    trees = [Tree(rank, 11, "127.0.0.1") for rank in range(11)]
    address = ("127.0.0.1", int(trees[0].address.split()[1]))
    silent, wrong = socket.create_connection(address), socket.create_connection(address)
    wrong.send(bytes(16))

    def take_part(rank):
        tree, words = trees[rank], bytearray(np.full(1 << 20, 2**63 + rank, "uint64").data)
        if tree.parent is not None:
            tree.join(trees[tree.parent].address, 10)
        tree.admit()
        tree.sum(words)
        return np.unique(np.frombuffer(words, "uint64")).tolist()

    with concurrent.futures.ThreadPoolExecutor(11) as pool:
        assert list(pool.map(take_part, range(11))) == [[2**63 + 55]] * 11
    assert silent.recv(1) == wrong.recv(1) == b""
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)


def sharded_batches(rank, path):
    mesh = paddle.distributed.ProcessMesh([0, 1], dim_names=["dp"])
    mesh.get_rank_by_dim_and_process_id = lambda *_: rank  # Paddle's fails with a recent numpy.

    def batches():
        samples = paddle.io.TensorDataset([paddle.arange(24).reshape([24, 1])])
        loader = paddle.io.DataLoader(samples, batch_size=4, shuffle=True)
        return sk.Batches(paddle.distributed.shard_dataloader(loader, mesh, shard_dims="dp"), 2)

    def numbers(data, count=None):
        return [n for (b,) in itertools.islice(data, count) for n in array_of(b).ravel().tolist()]

    first, second = batches(), batches()
    epochs = [numbers(first), numbers(first, 4)]
    sk.save(path, {"data": first})
    sk.load(path, {"data": second})
    epochs[1] += (rest := numbers(second))
    assert rest == numbers(first) and epochs[0] != epochs[1]
    return epochs


@with_paddle
def test_a_sharded_loader_goes_on_where_it_was(path):
    for first, second in zip(*run_joined(2, sharded_batches, path), strict=True):
        assert sorted(first + second) == list(range(24))


def absent(rank, folder):
    from shardkeep._frameworks import roll_call
    from shardkeep._frameworks.paddle import board, group, tree

    roll_call.GRACE = 0.5
    board.GRACE, group._PATIENCE, tree._FAN_OUT = 0.5, 0.1, 1
    dist, state = paddle.distributed, {"w": paddle.ones([2])}

    def failure(name, **options):
        with pytest.raises(sk.Error) as caught:
            sk.save(folder / name, state, **options)
        return str(caught.value)

    for name, late in (("before they have met", 1), ("afterwards", 2), ("the root", 0)):
        if rank == late:
            dist.barrier()
        assert f"rank {late} did not arrive at sk.save" in failure(name, timeout=0.4)
        if rank != late:
            dist.barrier()
        sk.save(folder / name, state)

    time.sleep(0.5 * (rank == 1))
    sk.save(folder / "late", state)

    if rank == 1:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            sk.save(folder / "interrupted", state)
    if rank != 0:
        dist.barrier()
    if rank != 1:
        assert "rank 1 was interrupted in sk.save" in failure("interrupted")
    if rank == 0:
        dist.barrier()

    norm = paddle.nn.BatchNorm1D(2)
    norm(paddle.to_tensor([[0.0, 1.0], [rank, 2.0]]))
    sk.save(folder / "norm", {"model": norm})
    sk.load(folder / "norm", {"model": (fresh := paddle.nn.BatchNorm1D(2))})
    same(bits_of(fresh), bits_of(norm))
    pair = dist.new_group([1, 2])
    sk.save(folder / f"pair{rank > 0}", state, group=pair if rank else None, local=not rank)
    dist.barrier()
    if rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    assert "rank 2 did not arrive at sk.save" in failure("dead")


@with_paddle
def test_a_missing_rank_is_named_and_a_late_one_waited_for(tmp_path):
    run_joined(3, absent, tmp_path, may_die=[2])
    assert [sk.open(tmp_path / f"pair{both}").world_size for both in (False, True)] == [1, 2]
    os.environ.update(PADDLE_TRAINER_ID="1", PADDLE_TRAINERS_NUM="2")
    with pytest.raises(sk.Error, match="Call init_parallel_env first"):
        sk.save(tmp_path / "unjoined", {"a": 1})

"""Replicated tensors and values whose copies differ among ranks: how they are saved and resumed."""

import contextlib
import io
import os
import pickle
import signal

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import bits, cli, data_files, run_ranks, steps_of
from stand_in_gpu import NAME, Gpu
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard

import shardkeep as sk
from shardkeep.dcp import StorageReader, StorageWriter

LARGE = (6000, 2000)  # Of float32: more than a save to memory compares in full for its size alone.


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def held(model, optimizer):
    """The bits of all that this rank has."""
    found = {name: bits(local(tensor)) for name, tensor in model.state_dict().items()}
    for name, parameter in model.named_parameters():
        for key, tensor in optimizer.state.get(parameter, {}).items():
            found[f"{name}/{key}"] = bits(local(tensor))
    return found | {"lr": optimizer.param_groups[0]["lr"]}


def bytes_in(folder):
    return sum(file.stat().st_size for file in data_files(folder))


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(700, 512)
        self.frozen = torch.nn.Linear(512, 512).requires_grad_(False)
        self.head = torch.nn.Linear(512, 700, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.frozen(self.embed(tokens))).logsumexp(-1).mean()


def training(parallelism, seed):
    torch.manual_seed(seed)
    model = net = Tied()
    if parallelism == "ddp":
        net = torch.nn.parallel.DistributedDataParallel(model)
    else:
        shape = {"hsdp": (2, 2), "fsdp": (1, 4)}[parallelism]
        fully_shard(model, mesh=init_device_mesh("cpu", shape, mesh_dim_names=("dp", "shard")))
    return model, {"model": net, "optimizer": torch.optim.AdamW([model.embed.weight])}


def take_step(state, rank):
    state["model"](torch.arange(5) + rank).backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("parallelism", "size", "overlap"), [("ddp", 3, False), ("ddp", 2, True), ("hsdp", 4, False)]
)
def test_the_same_layout_resumes_each_ranks_own_and_saves_again(path, parallelism, size, overlap):
    def save(rank):
        model, state = training(parallelism, 0)
        with sk.Checkpointer(path, overlap=overlap) as ckpt:
            take_step(state, rank)
            ckpt.save(1, state)
            take_step(state, rank)
            if rank == size - 1:
                moment = state["optimizer"].state[model.embed.weight]["exp_avg"]
                for tensor in (model.embed.weight, model.frozen.weight, moment):
                    local(tensor.detach())[200, 7] += 1
                state["optimizer"].param_groups[0]["lr"] *= 2
            ckpt.save(2, state)
        return held(model, state["optimizer"])

    def resume(_, step):
        model, state = training(parallelism, 1)
        with sk.Checkpointer(path, overlap=overlap) as ckpt:
            assert ckpt.restore(state) == step
            ckpt.save(step + 1, state)
        return held(model, state["optimizer"])

    saved = run_ranks(size, save)
    assert run_ranks(size, resume, 2) == saved
    assert run_ranks(size, resume, 3) == saved
    cli("verify", path, "--finite")
    first, last = sk.open(path, copies=0), sk.open(path, copies=2 if size == 3 else 1)
    for name in ("model/head.weight", "model/frozen.weight", "optimizer/embed.weight/exp_avg"):
        assert np.count_nonzero(first[name][...] != last[name][...]) == 1


def test_another_layout_of_the_same_size_is_no_mixture(path):
    def work(rank):
        model, state = training("hsdp", 0)
        with sk.Checkpointer(path) as ckpt:
            ckpt.save(1, state)
            local(model.frozen.weight).fill_(rank)
            ckpt.save(2, state)
        for parallelism in ("fsdp", "ddp"):
            model, state = training(parallelism, 1)
            before = held(model, state["optimizer"])
            with pytest.raises(sk.Error, match=r"'model/frozen.weight'.* rank 0 and rank 2 differ"):
                sk.load(path, state, strict=False)
            assert held(model, state["optimizer"]) == before
            sk.load(path, state, copies=1)
            expected = torch.tensor([2.0, 3.0]).repeat_interleave(256)[:, None].expand(512, 512)
            assert bits(model.frozen.weight) == bits(expected)

    run_ranks(4, work)


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("how", ["persist", "stop", "device", "close", "crash"])
def test_one_element_of_a_large_tensor_is_noticed(path, how):
    def state_of(rank, device="cpu"):
        state = {"w": torch.zeros(LARGE, device=device)}
        state["w"][1000 + 4000 * rank, 5] = rank + 1
        return state

    def save(rank):
        device = NAME if how == "device" and Gpu() else "cpu"
        # A stop makes the save persistent, which only the rank that got the signal knows at first.
        others = {f"x{n}": torch.zeros(LARGE) for n in range(2 if how == "stop" else 0)}
        with (
            contextlib.suppress(sk.Preempted),
            sk.Checkpointer(path, preempt=signal.SIGUSR1) as ckpt,
        ):
            ckpt.save(1, others | {"w": torch.zeros(LARGE)}).wait()
            if how == "stop":
                others["x0"][3000, 0] = rank
                if rank == 1:
                    signal.raise_signal(signal.SIGUSR1)
                ckpt.save(2, others | {"w": torch.zeros(LARGE)}, persist=False)
            ckpt.save(2, state_of(rank, device), persist=how in ("persist", "device"))
            if how == "crash":
                torch.distributed.barrier()
                os.kill(os.getpid(), signal.SIGKILL)

    def restore(rank):
        state = {"x0" if how == "stop" else "w": torch.ones(LARGE)}
        with sk.Checkpointer(path) as ckpt:
            assert ckpt.restore(state) == 2
        if how == "stop":
            assert state["x0"].sum() == state["x0"][3000, 0] == rank
        else:
            assert torch.equal(state["w"], state_of(rank)["w"])

    run_ranks(2, save, may_die=[0, 1] if how == "crash" else [])
    run_ranks(2, restore)


def test_a_difference_that_disappears_is_stored_once_again(path):
    def work(rank):
        state = {"w": np.zeros(1 << 18), "loss": 0.0}
        with sk.Checkpointer(path) as ckpt:
            for step, value in enumerate([0, rank, 7]):
                state["w"][-1] = state["loss"] = float(value)
                ckpt.save(step, state)

    run_ranks(3, work)
    sizes = [bytes_in(step) >> 21 for step in sorted(path.glob("step-*"))]
    assert sizes == [1, 3, 1]
    assert (sk.open(path)["w"][-1], sk.open(path).plain_values()) == (7, {"loss": 7.0})
    versions = [(step / "manifest.json").read_text()[:40] for step in sorted(path.glob("step-*"))]
    assert ['"version":2' in text for text in versions] == [False, True, False]


def test_shards_of_which_only_some_are_replicated(path):
    def state_of(rank, value):
        start = (0, 4, 4)[rank]
        return {
            "box": sk.Shard(np.full((4, 3), value, np.float32), (8, 3), (start, 0)),
            "flat": sk.FlatShard(np.full((4, 5, 5)[rank], value, np.float32), (3, 3), start),
        }

    def work(rank):
        with sk.Checkpointer(path) as ckpt:
            ckpt.save(1, state_of(rank, 0))
            ckpt.save(2, state_of(rank, rank))
        for source in (path, path.with_name("converted")):
            if rank == 0 and source != path:
                cli("convert", path, source)
            torch.distributed.barrier()
            sk.load(source, state := state_of(rank, -1))
            assert all((part.local == rank).all() for part in state.values())

    run_ranks(3, work)
    for number in range(2):
        found = sk.open(path, copies=number)
        assert found["box"][:, 0].tolist() == [0] * 4 + [number + 1] * 4
        assert found["flat"][...].ravel().tolist() == [0] * 4 + [number + 1] * 5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_rounding_is_no_error_at_a_first_save_or_in_another_layout(path, dtype):
    def own(rank):
        torch.manual_seed(0)
        weight = torch.randn(1500, 1000).to(dtype)
        return weight.nextafter(weight + rank)

    def state_of(tensor, loss):
        mesh = init_device_mesh("cpu", (2,))
        return {"w": DTensor.from_local(tensor, mesh, [Replicate()], run_check=False), "loss": loss}

    def work(rank):
        sk.save(path, state_of(own(rank), 0.5 + rank * 1e-9))
        sk.load(path, state := state_of(own(0).zero_(), 0.0))
        assert (bits(local(state["w"])), state["loss"]) == (bits(own(rank)), 0.5 + rank * 1e-9)
        sharded = state["w"].redistribute(placements=[Shard(0)])
        sk.load(path, {"w": sharded})
        assert bits(sharded) == bits(own(0))

    run_ranks(2, work)
    assert bits(sk.open(path)["w"][...]) == bits(own(0))
    assert sk.open(path).plain_values() == {"loss": 0.5}
    cli("convert", path, path.with_suffix(".pt"))
    assert bits(torch.load(path.with_suffix(".pt"))["w"]) == bits(own(0))


@pytest.mark.parametrize(
    ("first", "second", "agree"),
    [
        ([1.0, 1e-9], [1.0, -1e-9], True),
        ([np.nan, -np.inf, 0.0, 0.5], [np.nan, -np.inf, -0.0, 0.5000001], True),
        ([1.0, 0.5], [1.0, 0.5001], False),
        ([1e-9, 1e-9], [1e-9, 2e-9], False),
        ([-1e30, 0.5], [-1e30, 0.6], False),
        ([2e6], [2e6 + 1], False),
        ([1.0, 1.0], [1.0, np.nan], False),
        ([3e38], [np.inf], False),
    ],
)
def test_what_counts_as_rounding(path, first, second, agree):
    def work(rank):
        with sk.Checkpointer(path) as ckpt:
            ckpt.save(1, {"w": np.float32(first)})
            ckpt.save(2, {"w": np.float32(second if rank else first)})

    run_ranks(2, work)
    with contextlib.nullcontext() if agree else pytest.raises(sk.Error, match="more than rounding"):
        assert bits(sk.open(path)["w"][...]) == bits(np.float32(first))


def router(value):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    model.register_buffer("expert_bias", torch.full((4,), float(value)))
    torch.nn.init.ones_(model[0].weight), torch.nn.init.ones_(model[0].bias)
    model[1].running_mean += value
    model[1].num_batches_tracked += value
    return model


def test_a_copy_is_chosen_where_they_plainly_differ(path, tmp_path):
    def save(rank):
        with sk.Checkpointer(path) as ckpt:
            ckpt.save(1, {"model": router(rank + 1), "rng": sk.RNG()})

    def contents(model):
        return model.expert_bias[0].item(), model[1].running_mean[0].item()

    def restore(_, copies):
        with sk.Checkpointer(path, copies=copies) as ckpt:
            ckpt.restore({"model": (model := router(0)), "rng": sk.RNG()})
        return contents(model)

    run_ranks(3, save)
    advice = r"'model/expert_bias'.*copies=\{'model/expert_bias': 0\}.*--copies"
    with pytest.raises(sk.Error, match=advice):
        sk.open(path)["model/expert_bias"][...]
    with pytest.raises(sk.Error, match=advice):
        restore(0, None)
    assert steps_of(path) == [1]
    assert run_ranks(2, restore, {"*_bias": 2}) == [(3, 1)] * 2
    assert run_ranks(2, restore, 1) == [(2, 2)] * 2
    assert run_ranks(3, restore, 1) == [(1, 1), (2, 2), (3, 3)]
    with pytest.raises(sk.Error, match="numbers 0 to 2"):
        sk.open(path, copies=3)
    with pytest.raises(sk.Error, match="copies must be"):
        sk.open(path, copies="first")

    for to in ("safetensors", "torch", "hf", "dcp"):
        out = tmp_path / to
        for dry in ([], ["--dry-run"]):
            assert "'model/expert_bias'" in cli("convert", path, out, "--to", to, *dry, status=2)
        assert not out.exists()
        cli("convert", path, out, "--to", to, "--copies", "model/expert_bias=1")
        sk.load(out, {"model": (model := router(0))})
        assert contents(model) == (2, 1)
    assert "takes N or GLOB=N" in cli("convert", path, tmp_path / "x", "--copies", "a", status=2)
    assert "3 copies that differ" in cli("inspect", path)
    cli("convert", path, tmp_path / "same")
    cli("diff", path, tmp_path / "same")
    cli("convert", path, tmp_path / "one", "--copies", "*_bias=0")
    assert "model/expert_bias/@2" in cli("diff", path, tmp_path / "one", status=1)


def test_through_dcps_storage_classes(path):
    def save(rank):
        torch.manual_seed(rank)
        state = {"model": router(rank + 1).state_dict(), "rng": torch.get_rng_state()}
        dcp.save(state, storage_writer=StorageWriter(path))

    def load(_, **options):
        state = {"model": (model := router(0)).state_dict(), "rng": torch.get_rng_state()}
        dcp.load(state, storage_reader=StorageReader(path, **options))
        return model.expert_bias[0].item(), model[1].running_mean[0].item()

    def load_on_more(rank):
        with pytest.raises(dcp.CheckpointException, match="'model/expert_bias'"):
            load(rank)
        return load(rank, copies={"*_bias": 1})

    run_ranks(2, save)
    assert run_ranks(2, load) == [(1, 1), (2, 2)]
    assert run_ranks(3, load_on_more) == [(2, 1)] * 3


def test_what_was_loaded_as_copies_can_be_saved_but_nothing_else(path):
    def save(rank):
        with sk.Checkpointer(path / "run") as ckpt:
            ckpt.save(1, {"w": np.zeros(3)})
            ckpt.save(2, state := {"w": np.full(3, float(rank))})
        sk.save(path / "final", state)

    def load_and_save(rank):
        sk.load(path / "final", state := {"w": np.empty(3)})
        sk.save(path / "again", state)
        with pytest.raises(sk.Error, match="'v' differs between rank 0 and rank 1"):
            sk.save(path / "other", state | {"v": np.full(3, float(rank))})

    run_ranks(2, save)
    run_ranks(2, load_and_save)
    assert [sk.open(path / "again", copies=number)["w"][0] for number in range(2)] == [0, 1]


class Scaled(torch.nn.Module):
    """It keeps its extra state as Transformer Engine does: as the bytes of a pickle of tensors."""

    def __init__(self, history, as_tensor):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(2))
        self.history, self.as_tensor = torch.tensor(history), as_tensor

    def get_extra_state(self):
        pickled = pickle.dumps({"history": self.history})
        return (
            torch.frombuffer(bytearray(pickled), dtype=torch.uint8) if self.as_tensor else pickled
        )

    def set_extra_state(self, state):
        self.history = pickle.load(io.BytesIO(bytes(state)))["history"]


@pytest.mark.parametrize(("as_tensor", "guided"), [(True, False), (False, False), (True, True)])
@pytest.mark.parametrize("lengths", [(3, 3), (3, 5)])
def test_pickled_extra_state_is_each_ranks_own(path, as_tensor, guided, lengths):
    def work(rank):
        where = {"guide": sk.Guide("split weight"), "coordinates": sk.Coordinates(tp=(rank, 2))}
        history = [float(rank)] * lengths[rank]
        with sk.Checkpointer(path, **(where if guided else {})) as ckpt:
            ckpt.save(1, {"model": Scaled(history, as_tensor)})
            ckpt.restore({"model": (model := Scaled([], as_tensor))})
        assert model.history.tolist() == history

    run_ranks(2, work)
    model = Scaled([], as_tensor)
    model.weight.data = torch.ones(4 if guided else 2)
    with pytest.raises(sk.Error, match=r"'model/_extra_state'.*copies="):
        sk.load(path, {"model": model})
    sk.load(path, {"model": model}, copies=1)
    assert model.history.tolist() == [1.0] * lengths[1]


GUIDE = """
pad embed size=5 multiple=2
split embed
average gain
tie head = embed
"""


def test_under_a_guide(path):
    """TP 2 x DP 2. Each tensor is replicated across DP, and the norm across TP too."""

    def weights(value):
        embed = np.full((4, 2), value, np.float32)
        own = {name: np.full(2, value, np.float32) for name in ("norm", "gain")}
        return {"model": own | {"embed": embed, "head": embed}}

    def checkpointer(tp, size, **options):
        where = sk.Coordinates(tp=(tp, size))
        return sk.Checkpointer(path, guide=sk.Guide(GUIDE), coordinates=where, **options)

    def save(rank):
        with checkpointer(rank % 2, 2) as ckpt:
            ckpt.save(1, weights(0))
            ckpt.save(2, weights(rank))

    def resume(rank):
        with checkpointer(rank % 2, 2) as ckpt:
            step = ckpt.restore(state := weights(-1))
            ckpt.save(step + 1, state)
        assert all((array == rank).all() for array in state["model"].values())

    def without_dp(rank):
        with checkpointer(rank, 2) as ckpt, pytest.raises(sk.Error, match="more than rounding"):
            ckpt.restore(weights(-1))
        with checkpointer(rank, 2, copies=1) as ckpt:
            ckpt.restore(state := weights(-1))
        found = {name: set(array.ravel()) for name, array in state["model"].items()}
        assert found == {"norm": {1}, "gain": {2 + rank}, "embed": {2 + rank}, "head": {2 + rank}}

    run_ranks(4, save)
    run_ranks(4, resume)
    run_ranks(2, without_dp)
    for name in ("embed", "head", "gain", "norm"):
        with pytest.raises(sk.Error, match="more than rounding"):
            sk.open(path)[f"model/{name}"][...]
    found = sk.open(path, copies=1)
    assert found["model/head"][:, 0].tolist() == [2, 2, 2, 2, 3]
    assert found["model/gain"][...].tolist() == [2.5, 2.5]


@pytest.mark.parametrize("in_ranges", [False, True])
@pytest.mark.parametrize("drift", [2**-50, 1])
def test_a_tie_that_drifts_between_pipeline_stages(path, in_ranges, drift):
    guide = sk.Guide("pad embed size=3 multiple=4\ntie head = embed")

    def work(stage):
        weight = np.ones(4)
        part = sk.FlatShard(weight, (4,), 0) if in_ranges else weight
        state = {"model": {("embed", "head")[stage]: part}}
        with sk.Checkpointer(path, guide=guide, coordinates=sk.Coordinates(pp=(stage, 2))) as ckpt:
            ckpt.save(1, state)
            weight += stage * drift
            ckpt.save(2, state).wait()
            weight.fill(-1)
            return ckpt.restore(state), weight.tolist()

    def head(**options):
        sk.load(path, {"model": dict.fromkeys(("embed", "head"), weight := np.zeros(3))}, **options)
        return weight.tolist()

    assert run_ranks(2, work) == [(2, [1] * 4), (2, [1 + drift] * 4)]
    cli("verify", path)
    with pytest.raises(sk.Error, match="copies=") if drift == 1 else contextlib.nullcontext():
        assert head() == [1] * 3
    assert head(copies=1) == [1 + drift] * 3
    cli("convert", path, path.with_name("one"), status=2 if drift == 1 else 0)


def test_stages_do_not_each_take_their_own_from_data_parallel_copies(path):
    def work(rank):
        with sk.Checkpointer(path) as ckpt:
            for step in range(2):
                ckpt.save(step, {"model": {key: np.full(2, rank * step) for key in "ab"}})
        state = {"model": {"ab"[rank]: np.full(2, -1)}}
        with pytest.raises(sk.Error, match="more than rounding"):
            sk.load(path, state)
        sk.load(path, state, copies=0)
        assert state["model"]["ab"[rank]].tolist() == [0, 0]

    run_ranks(2, work)


def test_with_node_local_folders(machines):
    def save(rank):
        with machines.checkpointer(rank) as ckpt:
            for step in range(2):
                ckpt.save(step, {"w": np.full(1 << 16, 0.3 + rank * step * 1e-16)})

    def restore(rank, is_sharded):
        array = np.zeros(1 << 15 if is_sharded else 1 << 16)
        with machines.checkpointer(rank) as ckpt:
            ckpt.restore({"w": sk.Shard(array, (1 << 16,), (rank << 15,)) if is_sharded else array})
        return set(array)

    run_ranks(2, save)
    assert '"version":2' in (machines.path(1) / "step-000000001/manifest.json").read_text()
    assert run_ranks(2, restore, False) == [{0.3}, {0.3 + 1e-16}]
    assert run_ranks(2, restore, True) == [{0.3}, {0.3}]

"""Tensors on a device. The same code runs on a GPU, and on a stand-in for one."""

import contextlib
import logging
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import bits, cli, data_files, eventually, flip_bit, needs_gpu, steps_of
from on_devices import anywhere, on
from stand_in_gpu import NAME

import shardkeep as sk

MIB = 1 << 20


def assortment(device, seed):
    torch.manual_seed(seed)

    def noise(*shape, dtype=torch.float32):
        size = int(np.prod(shape)) * dtype.itemsize
        return torch.randint(0, 256, (size,), dtype=torch.uint8).to(device).view(dtype).view(shape)

    flat, tied = noise(5000), noise(70, 30)
    return {
        "large": noise(3 * MIB + 5),
        "transposed": noise(2100, 2101).T,  # More than the buffer on the device.
        "channels_last": noise(8, 9, 10, 11).contiguous(memory_format=torch.channels_last),
        "every_third": noise(999, dtype=torch.bfloat16)[1::3],
        "odd_bytes": noise(41, 7, dtype=torch.int8)[:, 2:5],
        "wide": noise(33, 5, dtype=torch.complex128).T,
        "conjugate": torch.randn(7, dtype=torch.complex64, device=device).conj(),
        "scalar": noise(dtype=torch.int64),
        "empty": torch.zeros(0, 3, device=device),
        "views": [flat[:1000], flat[1000:].view(40, 100)],
        "tied": [tied, tied],
        "small": [noise(3 + i % 4, dtype=(torch.uint8, torch.float64)[i % 2]) for i in range(60)],
        "on_host": np.random.default_rng(seed).random(30_000),
    }


def all_bits(state):
    found = {}
    for key, node in state.items():
        for name, leaf in enumerate(node) if isinstance(node, list) else [(None, node)]:
            found[key if name is None else f"{key}/{name}"] = bits(leaf)
    return found


@anywhere
@pytest.mark.parametrize("how", ["checkpointer", "save"])
def test_every_kind_of_tensor_comes_back(path, device, how):
    def work(_, gpu):
        state, loaded = assortment(device, 1), assortment(device, 2)
        if how == "save":
            sk.save(path, state, max_memory="4MiB")
            sk.load(path, loaded, max_memory="4MiB")
        else:
            with sk.Checkpointer(path, threads=3) as ckpt:
                ckpt.save(1, state)
                assert ckpt.restore(loaded) == 1
        assert all_bits(loaded) == all_bits(state)
        assert gpu is None or gpu.kernels
        return all_bits(state)

    (saved,) = on(device, work)
    assert {name: bits(tensor[...]) for name, tensor in sk.open(path).items()} == saved
    cli("verify", path)


@anywhere
def test_a_state_of_many_flights(path, device):
    def work(*_):
        state = {"w": torch.arange(70 * MIB, dtype=torch.int32, device=device)}
        with sk.Checkpointer(path, threads=2, slots=1) as ckpt:
            ckpt.save(1, state)
            state["w"].zero_()
            ckpt.restore(state)
        assert torch.equal(state["w"].cpu(), torch.arange(70 * MIB, dtype=torch.int32))

    on(device, work)


@anywhere
def test_copies_come_after_the_work_that_is_queued(path, device):
    def work(_, gpu):
        def queue_fill(tensor, value):
            with gpu.on(gpu.training) if gpu else contextlib.nullcontext():
                if not gpu:
                    torch.cuda._sleep(500_000_000)
                tensor.fill_(value)
            assert not gpu or gpu.training.queue

        w = torch.zeros(MIB, device=device)
        with sk.Checkpointer(path) as ckpt:
            queue_fill(w, 1)
            ckpt.save(1, {"w": w})
            queue_fill(w, 2)
            ckpt.restore({"w": w})
        assert not (gpu and gpu.training.queue)
        assert w.unique().tolist() == [1]

    on(device, work)


@anywhere
def test_resharding_and_casts(path, device):
    whole = torch.randn(600, 500)

    def save(rank, _):
        shard = sk.Shard(whole[300 * rank :][:300].to(device), (600, 500), (300 * rank, 0))
        sk.save(path, {"w": shard, "replica": whole.to(device).clone()})

    def load(rank, _):
        flat = torch.full((100_001,), 7, dtype=torch.bfloat16, device=device)
        column = torch.zeros(600, 1000, device=device)[:, ::2]
        sk.load(path, {"w": sk.FlatShard(flat, (600, 500), 100_001 * rank), "replica": column})
        assert bits(column) == bits(whole)
        return flat.cpu()

    on(device, save, 2)
    flat = torch.cat(on(device, load, 3))
    assert bits(flat[:-3]) == bits(whole.view(-1).bfloat16())
    assert flat[-3:].tolist() == [7, 7, 7]


@anywhere
@pytest.mark.parametrize("max_memory", ["2MiB", "128MiB"])
def test_a_load_takes_what_grows_on_its_way(path, device, max_memory):
    """An expanded tensor, the widest cast, and many views of the same stored bytes."""
    small, row = torch.randn(3 * MIB).to(torch.float8_e4m3fn), torch.randn(9000)
    stored = {"expanded": torch.randn(3, 1).expand(3, 3 * MIB), "cast": small}
    stored |= {"transposed": torch.randn(700, 900).T} | {f"row{n}": row[n:] for n in range(40)}
    torch.save(stored, path)

    def work(_, gpu):
        state = {
            k: torch.zeros(x.shape, dtype=torch.double, device=device) for k, x in stored.items()
        }
        sk.load(path, {"model": state}, max_memory=max_memory)
        assert all_bits(state) == all_bits({name: x.double() for name, x in stored.items()})
        assert not gpu or sum(gpu.pinned_buffers) <= (2 if max_memory == "2MiB" else 64) * MIB

    on(device, work)


@anywhere
def test_a_guide_places_them_and_they_stay_steady(path, device):
    whole = torch.randn(200, 400)

    def work(rank, _):
        model = torch.nn.Linear(200, 200, bias=False, device=device)
        model.weight.data.copy_(whole[:, 200 * rank :][:, :200])
        guiding = {
            "guide": sk.Guide("split weight dim=1"),
            "coordinates": sk.Coordinates(tp=(rank, 2)),
        }
        with sk.Checkpointer(path, overlap=True, **guiding) as ckpt:
            assert not ckpt.save(0, {"model": model})._saved.overlaps  # It checks itself.
            assert ckpt.save(1, {"model": model})._saved.overlaps

    on(device, work, 2)
    assert bits(sk.open(path)["model/weight"][...]) == bits(whole)


@anywhere
def test_replicas_are_compared_wherever_they_lie(path, device):
    def work(rank, _):
        w = torch.arange(2 * MIB, dtype=torch.float32).view(-1, 64)
        own = w if rank else w.to(device).T.contiguous().T  # Rank 1 has it on the host.
        with sk.Checkpointer(path) as ckpt:
            assert ckpt.save(1, {"w": own}).nbytes < 0.6 * w.nbytes
            assert ckpt.save(2, {"w": own}).nbytes < 0.6 * w.nbytes
        own = w.to(device)
        own[-1, -1] += rank
        with pytest.raises(sk.Error, match="'w' differs between rank 0 and rank 1"):
            sk.save(path / "other", {"w": own})

    on(device, work, 2)


@anywhere
def test_damage_and_shared_memory_are_loud(path, device):
    def work(*_):
        sk.save(path, {"a": torch.ones(MIB), "b": torch.full((MIB,), 2.0)})
        memory = torch.zeros(2 * MIB, device=device)
        with pytest.raises(sk.Error, match="shares memory"):
            sk.load(path, {"a": memory[:MIB], "b": memory[MIB - 1 : -1]})
        memory.zero_()
        flip_bit(data_files(path)[0], 6 * MIB)
        with pytest.raises(sk.Error, match=r"'b'.*damaged"):
            sk.load(path, {"a": memory[:MIB], "b": memory[MIB:]}, max_memory="2MiB")
        assert set(memory.tolist()) == {0, 1, 2}

    on(device, work)


@anywhere
def test_training_with_overlap(path, device):
    def work(*_):
        layers = torch.nn.Linear(300, 300), torch.nn.BatchNorm1d(300), torch.nn.Linear(300, 300)
        model = torch.nn.Sequential(*layers).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        expected = {}
        with sk.Checkpointer(path, overlap=True) as ckpt:
            for step in range(1, 6):
                model(torch.randn(8, 300, device=device)).square().sum().backward()
                optimizer.step()
                live = {f"model/{key}": value for key, value in model.state_dict().items()}
                live["optimizer/2.weight/exp_avg"] = optimizer.state[layers[2].weight]["exp_avg"]
                expected[step] = {name: bits(tensor) for name, tensor in live.items()}
                handle = ckpt.save(step, {"model": model, "optimizer": optimizer})
                assert handle._saved.overlaps == (step > 1)
        return expected

    for step, tensors in on(device, work)[0].items():
        stored = sk.open(path / f"step-{step:09}")
        assert {name: bits(stored[name][...]) for name in tensors} == tensors


@needs_gpu
def test_on_a_gpu_memory_is_bounded_and_the_generator_comes_back(path):
    def work(*_):
        state = {"w": torch.randn(9000, 9000, device="cuda").T, "rng": sk.RNG()}
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        sk.save(path, state)
        drawn = torch.rand(3, device="cuda")
        sk.load(path, state)
        assert torch.cuda.max_memory_allocated() - before < 20 * MIB
        assert torch.equal(drawn, torch.rand(3, device="cuda"))

    on("cuda", work)


@needs_gpu
def test_on_a_gpu_a_stream_that_is_stuck_loses_only_that_save(path):
    def work(*_):
        state = {"w": torch.ones(MIB, device="cuda")}
        with sk.Checkpointer(path) as ckpt:
            ckpt.save(1, state)
        with sk.Checkpointer(path, timeout=2) as ckpt:
            ckpt.restore(state)
            ckpt.wait_for_snapshot()
            torch.cuda._sleep(8_000_000_000)  # Cycles: 4 s or more.
            with pytest.raises(sk.Error, match=r"has not finished.*within 2 s"):
                ckpt.save(2, state, persist=False)
            torch.cuda.synchronize()
            ckpt.save(3, state)

    on("cuda", work)
    assert steps_of(path) == [1, 3]


@needs_gpu
def test_on_a_gpu_a_captured_step_goes_on_from_what_is_restored(path):
    def work(*_):
        model, inputs = torch.nn.Linear(600, 600).cuda(), torch.randn(8, 600, device="cuda")
        rate = torch.tensor(0.01, device="cuda")
        optimizer = torch.optim.AdamW(model.parameters(), rate, capturable=True)
        state, graph = {"model": model, "optimizer": optimizer}, torch.cuda.CUDAGraph()

        def step():
            model(inputs).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()

        with sk.Checkpointer(path, overlap=True) as ckpt:
            ckpt.restore(state)
            with torch.cuda.stream(torch.cuda.Stream()):
                step()
                ckpt.save(1, state)
            ckpt.wait_for_snapshot()
            with torch.cuda.graph(graph):
                step()
            graph.replay(), graph.replay()
            expected = bits(model.weight)
            rate.fill_(5), graph.replay()
            ckpt.restore(state)
            assert bits(model.weight) != expected
            graph.replay(), graph.replay()
        assert bits(model.weight) == expected

    on("cuda", work)


@needs_gpu
def test_on_a_gpu_a_graph_is_captured_while_slots_are_pinned_and_filled(path):
    def work(*_):
        model = torch.nn.Linear(16_000, 16_000, device="cuda")
        count, graphs = torch.zeros((), device="cuda"), []
        count.add_(0)
        with sk.Checkpointer(path, overlap=True) as ckpt:
            ckpt.restore({"model": model})
            for step in range(1, 4):
                ckpt.save(step, {"model": model}, persist=False)
                graphs.append(torch.cuda.CUDAGraph())
                with torch.cuda.stream(torch.cuda.Stream()):
                    graphs[-1].capture_begin()  # torch.cuda.graph would wait for the copies first.
                    count.add_(1), time.sleep(0.3)
                    graphs[-1].capture_end()
        for graph in graphs:
            graph.replay()
        assert count.item() == 3
        assert bits(sk.open(path)["model/weight"][...]) == bits(model.weight)

    on("cuda", work)


@needs_gpu
def test_on_a_gpu_the_side_stream_is_not_from_pytorchs_pools(path):
    def work(*_):
        state = {"w": torch.ones(MIB, device="cuda")}
        with sk.Checkpointer(path) as ckpt:
            ckpt.save(1, state)
        (link,) = sk._frameworks.devices.copying._links.values()
        pools = [torch.cuda.Stream(priority=-level) for level in range(6) for _ in range(32)]
        assert link.side.stream.cuda_stream not in {stream.cuda_stream for stream in pools}

    on("cuda", work)


class Nested(torch.optim.Optimizer):
    """It keeps lists and dicts of tensors, as SOAP and Shampoo do, and a tensor in its group."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for p in group["params"]:
            own = self.state[p]
            if not own:
                own["sides"] = [p.new_zeros(n, n) for n in p.shape]
                own["roots"] = {"left": (p.new_ones(len(p)),), "count": 0}
                own["norm"], own["step"] = p.new_ones(()), torch.tensor(0.0)
            own["sides"][0] += p.grad @ p.grad.T
            own["roots"]["left"][0].add_(own["sides"][0].diag())
            own["norm"] += p.grad.norm()
            own["step"] += 1
            group.setdefault("steps", torch.zeros(1, device=p.device)).add_(1)
            p.sub_(p.grad / own["roots"]["left"][0][:, None] / own["norm"] / group["steps"])


@anywhere
def test_optimizer_state_comes_back_to_where_it_was(path, device):
    def job(seed):
        torch.manual_seed(seed)
        model = torch.nn.Linear(5, 4, bias=False, device=device)
        return {"model": model, "optimizer": Nested(model.parameters())}

    def step(model, optimizer):
        model.weight.grad = model.weight.detach().sin()
        optimizer.step()
        leaves = torch.utils._pytree.tree_flatten_with_path(optimizer.state_dict())[0]
        found = {str(k): (x.device, bits(x)) for k, x in leaves if isinstance(x, torch.Tensor)}
        return found | {"weight": bits(model.weight)}

    def work(*_):
        saved, loaded = job(1), job(2)
        step(**saved)
        sk.save(path, saved)
        sk.load(path, loaded)
        assert step(**loaded) == step(**saved)

    on(device, work)


def test_small_tensors_travel_together_through_one_buffer(path):
    def work(_, gpu):
        state = {str(i): torch.full((256,), float(i), device=NAME) for i in range(2000)}
        state["strided"] = torch.ones(3000, 3000, device=NAME).T
        with sk.Checkpointer(path) as ckpt:
            ckpt.save(1, state)
            ckpt.restore(state)
        assert len(gpu.kernels) < 40
        assert gpu.allocated == [16 * MIB + 16]

    on(NAME, work)


def test_slots_are_pinned_from_restore_on_and_until_they_are_freed(path):
    def work(_, gpu):
        state = {"w": torch.ones(MIB, device=NAME)}
        with sk.Checkpointer(path) as ckpt:
            ckpt.restore(state)
            eventually(lambda: sum(gpu.pinned.values()) > 2 * 8 * MIB)
            ckpt.wait_for_snapshot()
            before = dict(gpu.pinned)
            for step in range(3):
                ckpt.save(step, state).wait()
            assert gpu.pinned == before
            for step in range(3, 6):
                ckpt.save(step, {"w": torch.ones(20 * MIB, device=NAME)}, persist=False)
            ckpt.wait_for_snapshot()
            assert 2 * 80 * MIB < sum(gpu.pinned.values()) < 2 * 86 * MIB
            chunk = sk.adapters.Device.PINNED_CHUNK
            assert all(at % chunk + size <= chunk for at, size in gpu.pinned.items())
        assert not gpu.pinned

    on(NAME, work)


def test_neither_a_save_nor_the_end_waits_for_a_driver_that_is_stuck(path):
    def is_mapped(address):
        lines = Path("/proc/self/maps").read_text().splitlines()
        ranges = (line.split()[0].split("-") for line in lines if "/dev/shm" in line)
        return any(int(begin, 16) <= address < int(end, 16) for begin, end in ranges)

    def work(_, gpu):
        sk._frameworks.devices.pinning._PATIENCE = 0.01
        gpu.driver.clear()
        with sk.Checkpointer(path) as ckpt:
            ckpt.restore({"w": torch.zeros(MIB, device=NAME)})
            ckpt.save(1, {"w": torch.ones(MIB, device=NAME)})
            assert not gpu.pinned
            gpu.driver.set()
            ckpt.wait_for_snapshot()
            gpu.driver.clear()
        addresses = list(gpu.pinned)
        assert addresses and all(map(is_mapped, addresses))
        gpu.driver.set()
        eventually(lambda: not gpu.pinned and not any(map(is_mapped, addresses)))

    on(NAME, work)
    assert sk.open(path)["w"][...].all()


def test_a_slot_that_cannot_be_pinned_still_serves(path, caplog):
    def work(_, gpu):
        gpu.pin_error = 2
        with sk.Checkpointer(path) as ckpt:
            ckpt.save(1, {"w": torch.ones(MIB, device=NAME)})
            ckpt.wait_for_snapshot()
        assert "cannot be pinned" in caplog.text

    on(NAME, work)
    assert sk.open(path)["w"][...].all()


@pytest.mark.parametrize(
    ("before", "after", "moves"),
    [
        ((3, [3]), (1, [1]), {3: 1}),
        ((0, [3]), (0, [1]), {3: 1}),  # The program does not call set_device.
        ((0, [0, 1, 2]), (0, [0, 1, 2]), {0: 0, 1: 1, 2: 2}),  # One model over several GPUs.
        ((3, [0, 3]), (0, [0]), {3: 0}),  # Some library has made a context on GPU 0.
        ((0, [0, 3]), (0, [3]), {0: 0, 3: 3}),
    ],
)
def test_the_generators_of_the_gpus_in_use_come_back(path, monkeypatch, before, after, moves):
    """Each of `before` and `after` is the current GPU and those with a context."""

    def gpus(current, used):
        states = [torch.randint(256, (16,), dtype=torch.uint8) for _ in range(4)]
        number = lambda device: current if device.index is None else device.index  # noqa: E731
        calls = {
            "is_available": lambda: True,
            "is_initialized": lambda: True,
            "device_count": lambda: 4,
            "current_device": lambda: current,
            "get_rng_state": lambda device: states[number(device)],
            "set_rng_state": lambda state, device: states.__setitem__(number(device), state),
        }
        for name, call in calls.items():
            monkeypatch.setattr(torch.cuda, name, call)
        monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", used.__contains__, raising=False)
        return states

    saved = gpus(*before)
    sk.save(path, {"rng": sk.RNG()})
    now = gpus(*after)
    sk.load(path, {"rng": sk.RNG()})
    assert all(torch.equal(saved[old], now[new]) for old, new in moves.items())


def test_a_device_that_fails_or_is_stuck_loses_only_that_save(path):
    def work(_, gpu):
        state = {"a": torch.ones(MIB, device=NAME), "b": torch.ones(2 * MIB, device=NAME)}
        with sk.Checkpointer(path, timeout=0.5) as ckpt:
            ckpt.save(1, state).wait()
            gpu.fails_after = len(gpu.kernels) + 1
            with pytest.raises(sk.Error, match="on fire"):
                ckpt.save(2, state, persist=False)
            gpu.fails_after, gpu.is_stuck = None, True
            with pytest.raises(sk.Error, match=r"has not finished.*within 0.5 s"):
                ckpt.save(3, state, persist=False)
            gpu.is_stuck = False
            ckpt.save(4, state)

    on(NAME, work)
    assert steps_of(path) == [1, 4]


@pytest.mark.parametrize("undone", [False, True])
def test_a_write_that_pytorch_does_not_count_is_seen_in_the_samples(path, undone):
    """If it is undone before the copy ends, only the slot shows it."""

    def work(_, gpu):
        logging.disable()
        model = torch.nn.Linear(1000, 1000, device=NAME)
        ckpt = sk.Checkpointer(path, overlap=True, threads=1)
        ckpt.save(1, {"model": model}).wait()
        gpu.bus.clear()
        handle = ckpt.save(2, {"model": model})
        before = model.weight.detach().clone()
        model.weight.data.mul_(1.0001)
        if undone:
            watch = sk._api.overlap._copying[ckpt._core]._watches[0]
            read = watch._read
            watch._read = lambda: (model.weight.data.copy_(before), read())[1]
        threading.Timer(0.01, gpu.bus.set).start()
        with pytest.raises(sk.Error, match=r"step 2 was not saved.*'model/weight' was changed"):
            handle.wait()
        assert torch.equal(model.weight, before) == undone
        ckpt.close()

    on(NAME, work)
    assert steps_of(path) == [1]

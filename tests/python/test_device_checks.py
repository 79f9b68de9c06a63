"""What stays on a device because of digests, and the check of the device's first copies."""

import types
from pathlib import Path

import pytest
import torch
from foreign import contents
from helpers import bits, cli, needs_gpu
from on_devices import anywhere, on
from stand_in_gpu import NAME, aten

import shardkeep as sk
from shardkeep._doctor.findings import Severity
from shardkeep._doctor.gpu import check_gpu
from shardkeep._frameworks.devices import runtime
from shardkeep._frameworks.torch import cuda

MIB = 1 << 20


def tuned(device):
    """Frozen weights that are digested alone, joined, strided or unaligned, and their ends."""
    torch.manual_seed(0)
    weights = {
        "large": torch.randn(5 * MIB + 3),
        "wide": torch.randn(64, 1024, dtype=torch.float64),
        "narrow": torch.randn(300, 301).bfloat16(),
        "transposed": torch.randn(700, 900).T,
    }
    weights = {name: weight.to(device) for name, weight in weights.items()}
    weights["unaligned"] = torch.randn(MIB + 1).bfloat16().to(device)[1:]
    model = torch.nn.Linear(90, 90, device=device)
    for name, weight in weights.items():
        model.register_parameter(name, torch.nn.Parameter(weight, requires_grad=False))
    return model


def weights_of(model):
    return {f"model/{name}": bits(weight) for name, weight in model.state_dict().items()}


def swap_rows(weight):
    weight[:2] = weight[:2].flip(0)


CHANGES = {
    "large": [lambda w: w[3 * MIB].add_(1), lambda w: w[-1].add_(1), torch.Tensor.neg_],
    "wide": [torch.Tensor.neg_, lambda w: w[5, 2:4].neg_(), swap_rows],
    "narrow": [lambda w: w[7, 7].neg_(), lambda w: w[-1, -1].neg_()],
    "transposed": [lambda w: w[400, 1].neg_(), swap_rows],
    "unaligned": [lambda w: w[0].neg_(), lambda w: w[500_000].neg_()],
}


@anywhere
@pytest.mark.parametrize("overlap", [False, True])
def test_any_change_of_a_frozen_weight_is_saved(path, device, overlap):
    def work(*_):
        model, step = tuned(device), 0
        with sk.Checkpointer(path, overlap=overlap, keep=1) as ckpt:
            ckpt.save(step, {"model": model})
            for name, changes in CHANGES.items():
                for change in changes:
                    ckpt.save(step := step + 1, {"model": model}, persist=False).wait()
                    change(getattr(model, name).data)
                    ckpt.save(step := step + 1, {"model": model}).wait()
                    assert contents(path) == weights_of(model)

    on(device, work)
    cli("verify", path)


@pytest.mark.parametrize("overlap", [False, True])
def test_frozen_weights_do_not_cross_the_bus_again(path, overlap):
    def work(_, gpu):
        model = tuned(NAME)
        with sk.Checkpointer(path, overlap=overlap) as ckpt:
            for step in range(4):
                gpu.bytes_down = 0
                handle = ckpt.save(step, {"model": model})
                handle.wait()
            assert gpu.bytes_down < handle.nbytes / 100
        return weights_of(model)

    assert on(NAME, work) == [contents(path)]


@anywhere
def test_replicated_tensors_are_compared_on_the_device(path, device):
    def work(rank, gpu):
        state = {"w": torch.arange(8 * MIB, dtype=torch.float32).to(device)}
        with sk.Checkpointer(path) as ckpt:
            ckpt.save(1, state)
            before = gpu and gpu.bytes_down
            assert ckpt.save(2, state).nbytes < 17 * MIB
            assert not gpu or gpu.bytes_down - before < 17 * MIB
            state["w"][5_000_000] += rank
            assert ckpt.save(3, state).nbytes > 32 * MIB  # Each rank keeps its own.
            expected = bits(state["w"])
            state["w"].zero_()
            ckpt.restore(state)
        assert bits(state["w"]) == expected

    on(device, work, 2)


def flip_a_bit(_op, target):
    for tensor in target if isinstance(target, list) else [target]:
        if tensor.numel() and tensor.is_contiguous():
            tensor.view(-1).view(torch.uint8)[-1] ^= 1


def break_down(gpu, how):
    if how == "wrong bytes":
        gpu.spoil = flip_a_bit
    elif how == "an error":
        gpu.fails_after = 0
    else:
        gpu.new_stream = lambda _: getattr(gpu, "no_such_function", None).call()


FAULTS = pytest.mark.parametrize("how", ["wrong bytes", "an error", "no stream"])


@FAULTS
@pytest.mark.parametrize("by", ["checkpointer", "save"])
def test_a_first_save_that_goes_wrong_takes_ordinary_copies(path, how, by):
    def work(_, gpu):
        model = tuned(NAME)
        break_down(gpu, how)
        if by == "save":
            sk.save(path, {"model": model})
            return weights_of(model)
        with sk.Checkpointer(path, overlap=True) as ckpt:
            for step in range(3):
                model.large.data[step] += step % 2
                ckpt.save(step, {"model": model}).wait()
                assert contents(path) == weights_of(model)
        return weights_of(model)

    assert on(NAME, work, falls_back=True) == [contents(path)]


@FAULTS
def test_a_first_load_that_goes_wrong_takes_ordinary_copies(path, how):
    saved = tuned("cpu")
    sk.save(path, {"model": saved})

    def work(_, gpu):
        model = tuned(NAME)
        for weight in model.parameters():
            weight.data.zero_()
        break_down(gpu, how)
        sk.load(path, {"model": model})
        return weights_of(model)

    assert on(NAME, work, falls_back=True) == [weights_of(saved)]


def test_an_upload_that_strays_into_what_has_been_checked_is_made_good(path):
    sk.save(path, {"a": torch.ones(4 * MIB), "b": torch.ones(4 * MIB)})

    def work(_, gpu):
        state, targets = {key: torch.zeros(4 * MIB, device=NAME) for key in "ab"}, []

        def stray(_op, target):
            targets.append(target)
            if len(targets) == 3:
                targets[0].zero_(), target.zero_()

        gpu.spoil = stray
        sk.load(path, state, threads=1)
        assert all(tensor.cpu().eq(1).all() for tensor in state.values())

    on(NAME, work, falls_back=True)


def test_every_job_checks_its_first_snapshot(path):
    def work(_, gpu):
        state = {"w": torch.ones(MIB, device=NAME)}
        sk.save(path / "early", state)
        gpu.spoil = flip_a_bit
        with sk.Checkpointer(path / "run") as ckpt:
            ckpt.save(1, state)

    on(NAME, work, falls_back=True)
    assert sk.open(path / "run")["w"][...].min() == sk.open(path / "run")["w"][...].max() == 1


def test_digests_that_go_wrong_do_not_hide_a_difference(path):
    def work(rank, gpu):
        gpu.spoil = lambda op, target: op.overloadpacket is aten.sum and target.zero_()
        state = {"w": torch.ones(MIB, device=NAME)}
        state["w"][1000] += rank
        with pytest.raises(sk.Error, match="'w' differs between rank 0 and rank 1"):
            sk.save(path, state)

    on(NAME, work, 2, falls_back=True)


@pytest.mark.skipif(not Path("/proc/self/numa_maps").exists(), reason="the kernel has no NUMA")
@pytest.mark.parametrize(("node", "policy"), [(0, "prefer:0"), (-1, "default"), (900, "default")])
def test_snapshots_lie_on_the_node_of_the_device(path, node, policy):
    def work(_, gpu):
        gpu.node = node
        state = {"model": tuned(NAME)}
        with sk.Checkpointer(path) as ckpt:
            ckpt.restore(state)
            ckpt.save(1, state)
            lines = Path("/proc/self/numa_maps").read_text().splitlines()
        return [line.split()[1] for line in lines if "/slot-" in line or "/frozen-" in line]

    assert on(NAME, work) == [[policy] * 3]


def test_the_node_of_a_gpu_is_that_of_its_bus(tmp_path, monkeypatch):
    (tmp_path / "0000:9b:00.0").mkdir()
    (tmp_path / "0000:9b:00.0" / "numa_node").write_text("1\n")
    buses = [{"pci_domain_id": 0, "pci_bus_id": bus, "pci_device_id": 0} for bus in (155, 3)] + [{}]
    monkeypatch.setattr(runtime, "_PCI_DEVICES", tmp_path)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda n: types.SimpleNamespace(**buses[n])
    )
    assert [cuda.Cuda().numa_node(n) for n in range(3)] == [1, -1, -1]


def gpu_findings(device, **options):
    found = check_gpu(torch.device(device, 0), "the GPU", "/dev/shm", **options)
    return [(one.severity, one.found) for one in found]


def test_the_doctor_finds_a_device_that_works():
    (found,) = on(NAME, lambda *_: gpu_findings(NAME, size=8 << 20))
    assert found[0] == (Severity.OK, "the GPU: saves and loads are exact") and len(found) == 2
    assert "one pinned copy" in found[1][1]


@needs_gpu
def test_on_a_gpu_the_doctor_finds_nothing_amiss():
    (found,) = on("cuda", lambda *_: gpu_findings("cuda"))
    assert found[0][0] == Severity.OK and len(found) == 2


@pytest.mark.parametrize("fault", ["always", "later", "pinning"])
def test_the_doctor_finds_a_device_that_does_not(fault):
    def work(_, gpu):
        gpu.pin_error = 2 * (fault == "pinning")
        faulty = {"always": lambda: True, "later": lambda: gpu.bytes_down > 40 << 20}.get(fault)
        gpu.spoil = faulty and (lambda *given: faulty() and flip_a_bit(*given))
        return gpu_findings(NAME, size=8 << 20)

    (found,) = on(NAME, work, falls_back=fault != "pinning")
    expected = {"always": "ordinary copies", "later": "other values", "pinning": "be pinned"}[fault]
    assert any(severity >= Severity.WARNING and expected in text for severity, text in found)

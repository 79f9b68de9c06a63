"""Checkpointer(overlap=True): the copy goes on during forward and backward."""

import copy
import gc
import os
import signal
import threading
import time

import pytest
import torch
from helpers import bits, eventually, python, run_ranks, steps_of
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import shardkeep as sk
from shardkeep._api.overlap import OverlappedSave


@pytest.fixture
def gate(monkeypatch):
    """While it is clear, no copy in the background ends."""
    gate, look = threading.Event(), OverlappedSave.changed_by_the_end

    def look_late(copy):
        assert gate.wait(60)
        return look(copy)

    monkeypatch.setattr(OverlappedSave, "changed_by_the_end", look_late)
    monkeypatch.setattr(sk._api.overlap, "_told", set())
    gate.set()
    yield gate
    gate.set()


def make_model(**embedding):
    torch.manual_seed(0)
    layers = nn.Embedding(400, 200, **embedding), nn.BatchNorm1d(200), nn.Linear(200, 400)
    return nn.Sequential(*layers)


def make_state(kind=torch.optim.AdamW, **embedding):
    model = make_model(**embedding)
    state = {"model": model, "optimizer": kind(model.parameters(), lr=0.01)}
    train(state)
    return state


def backward(state):
    state["optimizer"].zero_grad()
    state["model"](torch.randint(400, (16,))).square().mean().backward()


def train(state):
    backward(state)
    state["optimizer"].step()


def contents(path):
    return {name: bits(tensor[...]) for name, tensor in sk.open(path).items()}


def check_each_step(path, state, steps=4, step_once=train, rank=0):
    """Each overlapped snapshot equals a plain save of the same moment."""
    with sk.Checkpointer(path, overlap=True) as ckpt:
        for step in range(steps):
            sk.save(path.with_name(f"plain{step}"), state)
            assert ckpt.save(step, state)._saved.overlaps
            step_once(state)
    for step in range(steps) if rank == 0 else ():
        assert contents(path / f"step-{step:09}") == contents(path.with_name(f"plain{step}"))


def late(gate, seconds=0.05):
    """A step that begins with the copy still going on."""

    def step_once(state):
        backward(state)
        threading.Timer(seconds, gate.set).start()
        state["optimizer"].step()
        assert gate.is_set()
        gate.clear()

    gate.clear()
    return step_once


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_the_step_waits_for_the_copy(path, gate, options, caplog):
    state = make_state(lambda *given, lr: torch.optim.AdamW(*given, lr, **options))
    check_each_step(path, state, step_once=late(gate))
    assert not caplog.text


@pytest.mark.slow
def test_a_compiled_step_waits_too(path, gate):
    state = make_state()
    state["optimizer"].step = torch.compile(state["optimizer"].step, backend="eager")
    train(state)
    check_each_step(path, state, 3, late(gate))


@pytest.mark.parametrize("by_name", [True, False])
def test_a_closure_runs_before_the_wait(path, gate, by_name):
    def step_once(state):
        def closure():
            backward(state)
            threading.Timer(0.05, gate.set).start()
            return "loss"

        step = state["optimizer"].step
        assert (step(closure=closure) if by_name else step(closure)) == "loss"
        assert gate.is_set()
        gate.clear()

    state = make_state()
    gate.clear()
    check_each_step(path, state, 2, step_once)


def test_a_write_that_is_still_under_way_when_the_copy_ends_is_seen(path):
    """It touches no sample, and PyTorch counts it only when it returns."""
    state = make_state()
    weight = state["model"][0].weight.detach().view(-1)
    index, ones = torch.tensor([777]).expand(30_000_000), torch.ones(1).expand(30_000_000)
    with sk.Checkpointer(path, overlap=True) as ckpt:
        for step in range(3):
            weight[777] = 0
            before = bits(state["model"][0].weight)
            handle = ckpt.save(step, state)
            weight.scatter_add_(0, index, ones)
            try:
                handle.wait()
            except sk.Error as error:
                assert "'model/0.weight' was changed" in str(error)
            else:
                assert contents(path)["model/0.weight"] == before


def test_an_interrupt_at_the_end_of_a_save_leaves_its_copy_to_be_waited_for(
    path, gate, monkeypatch
):
    def interrupt(*_):
        raise KeyboardInterrupt

    state = make_state()
    with sk.Checkpointer(path, overlap=True) as ckpt:
        step_once = late(gate)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(sk._base.errors.logger, "info", interrupt)
            ckpt.save(1, state)
        step_once(state)
    assert steps_of(path) == [1]


def test_weights_that_forward_changes_and_averages_are_copied_at_once(path, gate):
    state = make_state(max_norm=0.5)
    state["model"][2].weight = state["model"][0].weight
    state["optimizer"] = torch.optim.AdamW(state["model"].parameters())
    train(state)
    state["average"] = copy.deepcopy(state["model"])
    slow = late(gate)

    def step_once(state):
        with torch.no_grad():
            state["average"][0].weight.lerp_(state["model"][0].weight, 0.1)
        slow(state)

    check_each_step(path, state, step_once=step_once)


@pytest.mark.parametrize("layout", ["ddp", "fsdp2", "fsdp1", "zero"])
def test_on_two_ranks(path, gate, layout, caplog):
    def work(rank):
        model = make_model()
        if layout == "fsdp2":
            fully_shard(model)
        elif layout == "fsdp1":
            model = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
        else:
            model = nn.parallel.DistributedDataParallel(model)
        if layout == "zero":
            optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
        else:
            optimizer = torch.optim.AdamW(model.parameters())
        torch.manual_seed(rank)
        state = {"model": model, "optimizer": optimizer}
        train(state)
        check_each_step(path, state, 3, late(gate), rank)
        assert "changed" not in caplog.text

    run_ranks(2, work)


WRITES = {
    "counted": lambda weight: weight.detach()[123, 45].add_(1),
    "through_data": lambda weight: weight.data.mul_(0.999),
    "through_numpy": lambda weight: weight.detach().numpy().__setitem__((-1, -1), 5),
}


@pytest.mark.parametrize("persist", [True, False])
@pytest.mark.parametrize("write", WRITES)
def test_another_write_fails_that_snapshot_alone(path, gate, write, persist):
    state = make_state()
    with sk.Checkpointer(path, overlap=True) as ckpt:
        ckpt.save(1, state, persist=False).wait()
        before = bits(state["model"][2].weight)
        gate.clear()
        handle = ckpt.save(2, state, persist)
        WRITES[write](state["model"][2].weight)
        assert not handle.done()
        gate.set()
        with pytest.raises(sk.Error, match=r"step 2 was not saved.*'model/2.weight' was changed"):
            ckpt.save(3, state)
        assert ckpt.restore(state) == 1
        assert bits(state["model"][2].weight) == before
        ckpt.save(2, state)
    assert steps_of(path)[-1] == 2


@pytest.mark.parametrize("heard_by", ["handle", "wait", "close"])
def test_a_failed_copy_to_memory_is_raised_once(path, gate, heard_by):
    state = make_state()
    ckpt = sk.Checkpointer(path, overlap=True)
    ckpt.save(1, state, persist=False).wait()
    gate.clear()
    handle = ckpt.save(2, state, persist=False)
    state["optimizer"].state[state["model"][0].weight]["exp_avg"].zero_()
    gate.set()
    with pytest.raises(sk.Error, match=r"'optimizer/0.weight/exp_avg' was changed"):
        {"handle": handle.wait, "wait": ckpt.wait, "close": ckpt.close}[heard_by]()
    ckpt.close()
    eventually(lambda: steps_of(path) == [1])


@pytest.mark.parametrize("persist", [True, False])
def test_a_write_on_one_rank_is_an_error_on_all(path, gate, persist):
    def work(rank):
        model = make_model()
        fully_shard(model)
        state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
        with sk.Checkpointer(path, overlap=True) as ckpt:
            ckpt.save(1, state, persist=False).wait()
            gate.clear()
            ckpt.save(2, state, persist)
            if rank == 1:
                with torch.no_grad():
                    model[0].weight.add_(1)
            gate.set()
            with pytest.raises(
                sk.Error, match=r"step 2 was not saved.*'model/0.weight' was changed"
            ):
                for step in range(3, 1000):
                    ckpt.save(step, state, persist=False)
                    time.sleep(0.01)
            return step

    first, second = run_ranks(2, work)
    assert first == second
    assert steps_of(path) == [1 if first == 3 else first - 1]


def test_a_write_after_the_copy_is_a_warning_unless_it_was_waited_for(path, gate, caplog):
    state = make_state()
    with sk.Checkpointer(path, overlap=True) as ckpt:
        for step in (1, 2):
            handle = ckpt.save(step, state, persist=False)
            eventually(handle.done) if step == 2 else ckpt.wait_for_snapshot()
            WRITES["counted"](state["model"][2].weight)
            train(state)
            assert ("'model/2.weight' was changed between" in caplog.text) == (step == 2)
    assert steps_of(path) == [2]


def test_a_load_waits_and_memory_that_is_replaced_is_kept(path, gate):
    state = make_state()
    sk.save(path.with_name("old"), state)
    train(state)
    sk.save(path.with_name("new"), state)
    with sk.Checkpointer(path, overlap=True) as ckpt:
        gate.clear()
        handle = ckpt.save(1, state)
        state["model"][0].weight.data = torch.zeros(400, 200)
        threading.Timer(0.1, gate.set).start()
        sk.load(path.with_name("old"), state)
        assert gate.is_set() and handle.stall_seconds >= handle.snapshot_seconds > 0
    assert contents(path) == contents(path.with_name("new"))


def test_death_during_the_copy_leaves_the_step_before(path, gate):
    def work(_):
        state = make_state()
        ckpt = sk.Checkpointer(path, overlap=True)
        ckpt.save(1, state, persist=False)
        train(state)
        gate.clear()
        ckpt.save(2, state)
        os.kill(os.getpid(), signal.SIGKILL)

    run_ranks(1, work, may_die=[0])
    state, expected = make_state(), make_state()
    train(state)
    with sk.Checkpointer(path) as ckpt:
        assert ckpt.restore(state) == 1
    assert bits(state["model"][0].weight) == bits(expected["model"][0].weight)


def test_replicas_are_sent_once_the_copy_has_ended(path, gate, machines):
    def save(rank):
        ckpt = machines.checkpointer(rank, path, overlap=True, replicas=1)
        gate.clear()
        ckpt.save(1, make_state(), persist=False)
        threading.Timer(0.1, gate.set).start()
        ckpt.wait()
        torch.distributed.barrier()
        os.kill(os.getpid(), signal.SIGKILL)

    def restore(rank):
        state = make_state()
        train(state)
        with machines.checkpointer(2 * rank, path) as ckpt:
            assert (ckpt.restore(state), ckpt.restored_from) == (1, "memory")
        for name, weight in make_state()["model"].named_parameters():
            assert bits(state["model"].get_parameter(name)) == bits(weight)

    run_ranks(2, save, may_die=[0, 1])
    run_ranks(2, restore)


@pytest.mark.slow
def test_a_checkpointer_that_is_dropped_or_a_program_that_ends_finishes_the_copy(path, gate):
    state = make_state()
    gate.clear()
    cycle = [sk.Checkpointer(path, overlap=True)]
    cycle.append(cycle)
    cycle[0].save(1, state)
    watch = sk._api.overlap._copying[cycle[0]._core]._watches[0]
    read = watch._read
    watch._read = lambda: (gc.collect(), read())[1]  # On the very thread that it has to wait for.
    del cycle
    gate.set()
    eventually(lambda: steps_of(path) == [1])
    for thread in threading.enumerate():
        if "_abandon" in thread.name:
            thread.join()

    code = """if True:
        import sys, torch, shardkeep as sk
        ckpt = sk.Checkpointer(sys.argv[1], overlap=True, fresh=True)
        ckpt.save(2, {"model": torch.nn.Linear(4000, 4000)})"""
    assert python(code, path) == ""
    assert steps_of(path) == [1, 2]


def test_it_says_when_nothing_can_be_overlapped(path, gate, caplog):
    with sk.Checkpointer(path, overlap=True) as ckpt:
        assert ckpt.save(1, nn.Linear(3000, 2000).state_dict(), persist=False).done()
    assert "overlap=True has no effect" in caplog.text

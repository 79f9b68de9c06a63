"""A job cannot save over what it has not restored."""

import numpy as np
import pytest
import torch
from helpers import events_of, run_ranks, steps_of

import shardkeep as sk


def state_of(value):
    return {"model": {"w": np.full(4, value, "f4")}, "optimizer": {"m": np.full(4, value, "f4")}}


def only(state, key):
    return {key: state[key]}


@pytest.fixture
def run(path):
    with sk.Checkpointer(path) as ckpt:
        for step in (1, 2):
            ckpt.save(step, state_of(step))
    return path


@pytest.mark.parametrize("state", [state_of(0), {"net": np.zeros(3)}])
@pytest.mark.parametrize("persist", [True, False])
@pytest.mark.parametrize("tries", [False, True])
def test_a_job_that_has_restored_nothing_is_refused(run, state, persist, tries):
    with sk.Checkpointer(run, keep=1) as ckpt:
        if tries:
            with pytest.raises(sk.Error, match="shape"):
                ckpt.restore({"model": {"w": np.zeros(5)}})
        for step in (3, 4):
            with pytest.raises(
                sk.Error, match=r"has step 2.*restore\(\).*another folder.*fresh=True"
            ):
                ckpt.save(step, state, persist)
    assert steps_of(run) == [1, 2]
    assert ("failure", 3) in events_of(run)
    with sk.Checkpointer(run, fresh=True) as ckpt:
        ckpt.save(3, state)
    assert steps_of(run) == [1, 2, 3]


@pytest.mark.parametrize("read", ["restore", "load"])
def test_a_key_that_was_left_unrestored_is_refused_whenever_it_comes(run, read):
    state = state_of(0)
    with sk.Checkpointer(run, keep=1) as ckpt:
        ckpt.restore(only(state, "model")) if read == "restore" else sk.load(
            run, only(state, "model")
        )
        for step in (3, 4):
            with pytest.raises(sk.Error, match=r"step 2 .* has 'optimizer'.*fresh=\['optimizer'\]"):
                ckpt.save(step, state)
            ckpt.save(step, only(state, "model") | {"new": step})
    assert steps_of(run) == [2, 4]
    with sk.Checkpointer(run, keep=1) as ckpt:  # Only an older step has it now.
        ckpt.restore(only(state, "model"))
        with pytest.raises(sk.Error, match=r"step 2 .* has 'optimizer'"):
            ckpt.save(5, state)
    with sk.Checkpointer(run, keep=1, fresh="optimizer") as ckpt:
        ckpt.restore(only(state, "model"))
        ckpt.save(5, state)
    assert sk.open(run)["optimizer/m"][...].tolist() == [0] * 4


@pytest.mark.parametrize("source", ["", "step-000000002"])
def test_reading_the_newest_step_with_load_will_do(run, source):
    state = state_of(0)
    for key in state:
        sk.load(run / source, only(state, key))
    with sk.Checkpointer(run, keep=1) as ckpt:
        for step in (3, 4):
            ckpt.save(step, state)
    assert steps_of(run) == [4]


def test_reading_an_older_step_or_another_run_will_not(run, tmp_path):
    sk.save(tmp_path / "other", state_of(9))
    for source in (run / "step-000000001", tmp_path / "other"):
        sk.load(source, state := state_of(0))
        with sk.Checkpointer(run) as ckpt, pytest.raises(sk.Error, match="has not restored it"):
            ckpt.save(3, state)


def test_a_restore_that_takes_next_to_nothing_does_not_count(run):
    state = state_of(0) | {"model": {"other": np.zeros(4)}}
    with sk.Checkpointer(run) as ckpt:
        assert ckpt.restore(state, strict=False) == 2
        with pytest.raises(sk.Error, match="has 'model', which this job has not restored"):
            ckpt.save(3, state)


@pytest.mark.parametrize("how", ["only", "strict"])
def test_a_part_of_a_key_that_was_left_out_is_refused_until_it_is_loaded(path, how):
    with sk.Checkpointer(path) as ckpt:
        ckpt.save(1, {"app": state_of(1)})
    state = {"app": state_of(0)}
    with sk.Checkpointer(path, keep=1) as ckpt:
        if how == "only":
            sk.load(path, state, only="app/model")
        else:
            ckpt.restore({"app": only(state["app"], "model")}, strict=False)
        with pytest.raises(sk.Error, match=r"has 'app/optimizer/m'.*fresh=\['app'\]"):
            ckpt.save(2, state)
        sk.load(path, state, only="app/optimizer")
        ckpt.save(2, state)
    assert sk.open(path)["app/optimizer/m"][...].tolist() == [1] * 4


def test_another_model_is_refused_and_a_changed_one_is_not(path):
    def net(*sizes):
        return torch.nn.Sequential(*(torch.nn.Linear(4, size) for size in sizes))

    with sk.Checkpointer(path) as ckpt:
        ckpt.save(1, {"net": net(4, 4, 4)})
    with sk.Checkpointer(path) as ckpt:
        ckpt.restore({"net": net(4, 4, 4)})
        with pytest.raises(sk.Error, match=r"'net' is another model.* 0 of that one's 6 tensors"):
            ckpt.save(2, {"net": net(2, 2, 2)})
        ckpt.save(2, {"net": net(4, 8, 2, 4).half()})
    assert steps_of(path) == [1, 2]


@pytest.mark.parametrize("node_local", [False, True])
def test_ranks_may_each_restore_their_own_keys_and_are_refused_together(path, machines, node_local):
    def job(rank, restores, steps):
        state = {f"stage{rank}": np.zeros(3)} | ({"optimizer": np.zeros(3)} if rank == 1 else {})
        with machines.checkpointer(rank, None if node_local else path, keep=1) as ckpt:
            ckpt.restore(state if restores else only(state, f"stage{rank}"))
            if not restores:
                with pytest.raises(sk.Error, match="has 'optimizer'"):
                    ckpt.save(steps[0], state)
            for step in steps:
                ckpt.save(step, state if restores else only(state, f"stage{rank}"))

    run_ranks(2, job, True, [1])
    run_ranks(2, job, True, [2])
    run_ranks(2, job, False, [3, 4])
    for folder in map(machines.path, (0, 1)) if node_local else [path]:
        assert steps_of(folder) == [2, 4]


def test_an_empty_state_and_a_wrong_option_are_named(run):
    with sk.Checkpointer(run, fresh=True) as ckpt, pytest.raises(sk.Error, match="state is empty"):
        ckpt.save(3, {})
    with pytest.raises(sk.Error, match="fresh must be"):
        sk.Checkpointer(run, fresh=[1.5])


def test_a_process_may_open_its_run_again_for_the_same_objects_and_no_others(path):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())

    def save(step, optimizer):
        with sk.Checkpointer(path, keep=1) as ckpt:
            ckpt.save(step, {"model": model, "optimizer": optimizer, "rng": sk.RNG(), "n": step})

    for step in (1, 2):
        save(step, optimizer)
    with pytest.raises(sk.Error, match="has not restored"):
        save(3, torch.optim.SGD(model.parameters()))
    run_ranks(1, lambda _: save(3, optimizer))  # Another process has gone on since.
    with pytest.raises(sk.Error, match="already has step 3"):
        save(4, optimizer)
    assert steps_of(path) == [3]


def test_restores_add_up_and_a_job_may_rewind_only_its_model(run):
    state = state_of(0)
    with sk.Checkpointer(run) as ckpt:
        step = ckpt.restore({"model": state["model"]})
        ckpt.restore({"optimizer": state["optimizer"]})
        ckpt.save(step + 1, state)
    assert sk.open(run)["optimizer/m"][0] == sk.open(run)["model/w"][0] == step
    with sk.Checkpointer(run.with_name("new")) as ckpt:
        for step in (1, 2):
            ckpt.save(step, state := state_of(step))
        assert ckpt.restore({"model": state["model"]}, step=1) == 1
        ckpt.save(2, state)
    saved = sk.open(run.with_name("new"))
    assert (saved["model/w"][0], saved["optimizer/m"][0]) == (1, 2)


def test_a_key_of_an_older_step_can_be_read_from_there_as_the_error_says(path):
    with sk.Checkpointer(path) as ckpt:
        ckpt.save(1, state_of(1))
        ckpt.save(2, {"model": state_of(2)["model"]})
    state, older = state_of(0), path / "step-000000001"
    with sk.Checkpointer(path) as ckpt:
        ckpt.restore({"model": state["model"]})
        sk.load(older, {"model": state_of(0)["model"]})
        with pytest.raises(sk.InvalidError, match=f"Read it with sk.load from '{older}'"):
            ckpt.save(3, state)
        sk.load(older, {"optimizer": state["optimizer"]})
        ckpt.save(3, state)
    assert (sk.open(path)["model/w"][0], sk.open(path)["optimizer/m"][0]) == (2, 1)

"""Other systems' checkpoints, of which each machine has written its part to its own disk."""

import os
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from foreign import fresh, snapshot, trained
from helpers import differing, flip_bit, run_ranks
from test_dcp import as_dicts, sharded

import shardkeep as sk


def outcomes(machines, seating, name="", keys=("model", "optimizer", "scheduler"), **options):
    """The state that the ranks have loaded, or else their error."""

    def work(rank):
        state = {key: value for key, value in fresh(wrap=sharded).items() if key in keys}
        try:
            sk.load(machines.path(seating[rank]) / name, state, node_local=True, **options)
        except sk.DamagedError as error:
            return str(error)
        return snapshot(state)

    first, *others = run_ranks(len(seating), work)
    assert all(other == first for other in others)
    return first


def save_with_dcp(machines, seating, name, seed=0):
    def work(rank):
        torch.manual_seed(seed)
        state = trained(wrap=sharded)
        dcp.save(as_dicts(state), checkpoint_id=machines.path(seating[rank]) / name)
        return snapshot(state)

    return run_ranks(len(seating), work)[0]


def test_dcp(machines):
    save_with_dcp(machines, (0, 1, 1), "step-5", seed=1)
    expected = save_with_dcp(machines, (0, 1, 1), "step-10")
    first, second = (machines.path(machine) / "step-10" for machine in (0, 1))
    assert sorted(os.listdir(second)) == ["__1_0.distcp", "__2_0.distcp"]
    assert not differing(outcomes(machines, (2, 1, 0, 0)), expected)

    # The same size, and the same names inside.
    shutil.copy(machines.path(1) / "step-5/__1_0.distcp", first)
    error = outcomes(machines, (0, 1), "step-10")
    assert "__1_0.distcp' differ" in error
    assert f"{first}' (rank 0)" in error and f"{second}' (rank 1)" in error
    (first / "__1_0.distcp").unlink()

    file = second / "__2_0.distcp"
    flip_bit(file, file.read_bytes().index(expected["model/up.weight"][2][-16:]))
    assert "fail their CRC" in outcomes(machines, (1, 0, 0, 0), "step-10")
    file.unlink()
    error = outcomes(machines, (0, 1), "step-10")
    assert "missing: '__2_0.distcp'" in error and f"{second}' (rank 1)" in error


def save_with_deepspeed(machines, stage, folder, seed=0, **config):
    """Two machines, of which the second has two ranks."""
    import with_deepspeed as ds

    def work(rank):
        engine = ds.engine_for(ds.config_for(stage, "fp32", **config), seed=seed)
        ds.train(engine, 2)
        if config:  # What DeepSpeed has worked out, had the launcher given it this local rank.
            engine.local_rank = max(rank - 1, 0)
            engine._configure_checkpointing()
        engine.module.seen.fill_(rank)
        (path := machines.path(min(rank, 1)) / folder / "tag").mkdir(parents=True, exist_ok=True)
        engine.save_checkpoint(path.parent, path.name, client_state={"rank": rank})
        return ds.live_truth(engine)

    return run_ranks(3, work)[0]


@pytest.mark.heavy
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_deepspeed(machines, stage):
    truth = save_with_deepspeed(machines, stage, "")
    assert not (machines.path(1) / "latest").exists()
    found = outcomes(machines, (1, 0), keys=("model", "optimizer"))
    assert len(truth) > 15 and not differing(found | truth, found)

    next(machines.path(1).glob("tag/*rank_2_*optim_states.pt")).unlink()
    error = outcomes(machines, (1, 0), keys=("model", "optimizer"))
    assert "file of rank 2 is missing" in error and f"{machines.path(1)}' (rank 0)" in error


@pytest.mark.heavy
def test_deepspeeds_model_file_on_each_machine_may_differ_only_in_what_is_the_ranks_own(machines):
    local = {"checkpoint": {"use_node_local_storage": True}}
    truth = save_with_deepspeed(machines, 2, "new", **local)
    name = "tag/mp_rank_00_model_states.pt"
    assert len({(machines.path(m) / "new" / name).read_bytes() for m in (0, 1)}) == 2
    found = outcomes(machines, (0, 1), "new", ("model", "optimizer"))
    assert not differing(found | truth, found)
    assert found["model/seen"][2] == bytes(8)

    save_with_deepspeed(machines, 2, "old", seed=1, **local)
    shutil.copy(machines.path(1) / "old" / name, machines.path(1) / "new" / name)
    assert f"{name}' differ" in outcomes(machines, (0, 1), "new", ("model", "optimizer"))

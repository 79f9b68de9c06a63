"""Trainers whose model parallelism is made of plain tensors."""

import json
import os
import signal

import numpy as np
import pytest
import torch
from by_hand import numbered, weights_in
from helpers import bits, cli, run_ranks

import shardkeep as sk

GUIDE = "pad table size=5 multiple=2\nsplit table\naverage norm\nreplicate bias\n"


def guiding(rank, size, text=GUIDE):
    return {"guide": sk.Guide(text), "coordinates": sk.Coordinates(tp=(rank, size))}


def state_of(rank, size, factor=1):
    rows = -(-5 // (2 * size)) * 2
    weights = {
        "table": numbered(rows, 3, start=1 + rank * rows * 3),
        "norm": numbered(2, start=rank * 4),
        "bias": numbered(2),
    }
    return {"model": {name: weight * factor for name, weight in weights.items()}, "epoch": factor}


def as_lists(state):
    return {name: weight.tolist() for name, weight in state["model"].items()}


def test_the_same_layout_resumes_exactly_from_memory_and_another_gets_the_whole(path):
    def crash(rank):
        ckpt = sk.Checkpointer(path, **guiding(rank, 2))
        ckpt.save(1, state_of(rank, 2), persist=False)
        sk.save(path.with_name("barrier"), {})
        os.kill(os.getpid(), signal.SIGKILL)

    def resume(rank, size):
        state = state_of(rank, size, -1)
        with sk.Checkpointer(path, **guiding(rank, size)) as ckpt:
            assert (ckpt.restore(state), state["epoch"]) == (1, 1)
        return as_lists(state), ckpt.restored_from

    run_ranks(2, crash, may_die=[0, 1])
    assert run_ranks(2, resume, 2) == [(as_lists(state_of(r, 2)), "memory") for r in range(2)]
    table = np.vstack([numbered(5, 3, start=1), np.zeros((1, 3))])
    assert [found for found, _ in run_ranks(3, resume, 3)] == [
        {"table": rows.tolist(), "norm": [2, 3], "bias": [0, 1]} for rows in np.split(table, 3)
    ]


@pytest.fixture
def saved(path):
    run_ranks(2, lambda rank: sk.save(path, state_of(rank, 2), **guiding(rank, 2)))
    return path


def test_the_guide_travels_in_the_manifest(tmp_path, saved):
    assert json.loads((saved / "manifest.json").read_text())["guide"] == GUIDE
    assert cli("guide", saved) == GUIDE
    cli("convert", saved, tmp_path / "copy")
    for folder in (saved, tmp_path / "copy"):
        found = weights_in(folder)
        assert bits(found["table"]) == bits(numbered(5, 3, start=1))
        assert found["norm"].tolist() == [2, 3]
        state = state_of(0, 3, 0)
        sk.load(folder, state, coordinates=sk.Coordinates(tp=(1, 3)))
        assert bits(state["model"]["table"]) == bits(numbered(2, 3, start=7))


@pytest.mark.parametrize(
    ("text", "place", "message"),
    [
        ("average norm", lambda rank: (rank, 2), "'model/table'"),
        ("split table\nreplicate norm", lambda rank: (rank, 2), "'model/norm'"),
        ("split table\nsplit norm", lambda rank: (0, 2), "'model/(table|norm)'"),
        ("split table\nsplit norm", lambda rank: (rank, 3), "'model/(table|norm)'"),
        ("split table heads=1\nsplit norm", lambda rank: (rank, 2), "'model/table'"),
        ("split table sections=2,1\nsplit norm", lambda rank: (rank, 2), "does not suit the rule"),
    ],
)
def test_a_save_that_the_guide_does_not_explain_is_refused(path, text, place, message):
    def work(rank):
        with pytest.raises(sk.Error, match=message):
            sk.save(path, state_of(rank, 2), **guiding(*place(rank), text))

    run_ranks(2, work)
    assert not (path / "manifest.json").exists()


def test_ranks_must_have_one_guide(path):
    def work(rank):
        own = guiding(rank, 2, GUIDE.replace("5", f"{5 + rank}"))
        with pytest.raises(sk.Error, match="the ranks have 2 different guides"):
            sk.save(path, state_of(rank, 2), **own)
        with pytest.raises(sk.Error, match="the ranks have 2 different guides"):
            sk.Checkpointer(path, **own)

    run_ranks(2, work)


def test_a_sharded_buffer_needs_a_rule_too(path):
    def work(rank):
        model = torch.nn.Module()
        model.register_buffer("scale", torch.full((1,), rank % 2))
        model.register_buffer("seen", torch.full((1,), rank // 2))
        with pytest.raises(sk.Error, match="'model/scale' differs"):
            sk.save(path, {"model": model}, **guiding(rank % 2, 2, "replicate seen"))
        sk.save(path, {"model": model}, **guiding(rank % 2, 2, "replicate seen\nsplit scale"))

    run_ranks(4, work)
    assert sk.open(path)["model/scale"][...].tolist() == [0, 1]


@pytest.mark.parametrize("axis", ["pp", "ep"])
def test_every_stage_must_take_part(path, axis):
    half = {"guide": sk.Guide(), "coordinates": sk.Coordinates(**{axis: (0, 2)})}
    with pytest.raises(sk.Error, match=rf"no rank has the coordinates {axis}=\(1, 2\)"):
        sk.save(path, state_of(0, 1), **half)
    with pytest.raises(sk.Error, match="no rank has the coordinates"):
        sk.Checkpointer(path, **half)


def test_a_guide_that_contradicts_the_stored_one_is_followed_only_by_choice(saved, caplog):
    whole = weights_in(saved, sk.Guide(GUIDE))["table"]
    assert caplog.text == ""
    for text, stored in [
        ("pad table size=4", "pad table size=5"),
        ("split table sections=1,1", "split table'"),
    ]:
        with pytest.raises(sk.Error, match=f"but it was saved by '{stored}.*'allow other-guide'"):
            weights_in(saved, sk.Guide(text))
    chosen = sk.Guide("pad table size=4\nallow other-guide")
    assert weights_in(saved, chosen)["table"].tolist() == whole[:4].tolist()


def test_a_load_under_a_wrong_place_changes_nothing(saved):
    state = state_of(0, 2, 0)
    with pytest.raises(sk.Error, match="'model/table'"):
        sk.load(saved, state, coordinates=sk.Coordinates(tp=(0, 3)))
    assert not any(weight.any() for weight in state["model"].values())


def test_uneven_and_virtual_stages_name_their_layers(path):
    guide = sk.Guide().layers("h.{n}")

    def work(rank):
        layers = [[0, 2, 4], [1, 3]][rank]
        state = {"model": {f"h.{n}": np.full(1, layer) for n, layer in enumerate(layers)}}
        with pytest.raises(sk.Error, match="does not say how many layers there are"):
            sk.save(path, state, guide=guide, coordinates=sk.Coordinates(pp=(rank, 2)))
        sk.save(path, state, guide=guide, coordinates=sk.Coordinates(pp=(rank, 2), layers=layers))

    def resume(rank, count):
        layers = [[0], range(1, count)][rank]
        state = {"model": {f"h.{n}": np.full(1, -1) for n in range(len(layers))}}
        sk.load(path, state, coordinates=sk.Coordinates(pp=(rank, 2), layers=layers))
        return [weight[0] for weight in state["model"].values()]

    run_ranks(2, work)
    assert weights_in(path) == {f"h.{n}": n for n in range(5)}
    assert run_ranks(2, resume, 5) == [[0], [1, 2, 3, 4]]
    with pytest.raises(AssertionError, match=r"model/h\.4"):
        run_ranks(2, resume, 4)


def test_bad_arguments(path):
    with pytest.raises(sk.Error, match="guide= and coordinates= go together"):
        sk.Checkpointer(path, guide="megatron")
    with pytest.raises(sk.Error, match="with the rank below the size"):
        sk.Coordinates(tp=(2, 2))
    with pytest.raises(sk.Error, match=r"must be a pair \(rank, size\)"):
        sk.Coordinates(tp=2)


def test_a_rule_that_matches_nothing_stops_a_save_where_values_would_be_misplaced(path, caplog):
    harmful = GUIDE + "pad tabel size=5"
    with sk.Checkpointer(path, **guiding(0, 1, harmful)) as ckpt:
        for step in (1, 2):
            with pytest.raises(sk.InvalidError, match="line 5 of the guide: 'tabel' matches no"):
                ckpt.save(step, state_of(0, 1))
    sk.save(path / "one", state_of(0, 1), **guiding(0, 1, harmful + " optional"))
    assert "model/table" in sk.open(path / "one")
    assert "tabel" not in caplog.text
    sk.save(path / "two", state_of(0, 1), **guiding(0, 1, GUIDE + "split tabel"))
    assert "line 5 of the guide: 'tabel' matches no parameter" in caplog.text

"""Files that the first release wrote. Every later one must read them: never write them again."""

import json
import random
import shutil

import format_1 as truth
import numpy as np
import pytest
import torch
from foreign import contents
from helpers import ROOT, bits, cli, cli_json, run_ranks
from xxhash import xxh3_64_hexdigest

import shardkeep as sk

KEPT = ROOT / "tests/data/format-1"


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(KEPT / "run", tmp_path / "run")


def exact(tree):
    """So that equality also goes by types, and by the bits of floats."""
    if isinstance(tree, np.ndarray | torch.Tensor):
        return bits(tree)
    if isinstance(tree, sk.Shard | sk.FlatShard):
        return exact(tree.local)
    if isinstance(tree, sk.PerRank):
        return exact(tree.value)
    if hasattr(tree, "state_dict"):
        return exact(dict(tree.state_dict()))
    if type(tree) is dict:
        return {key: exact(item) for key, item in tree.items()}
    return [exact(item) for item in tree] if type(tree) is list else repr(tree)


def all_tensors(step):
    found = truth.tensors_at(step)
    for rank in range(truth.RANKS):
        found[f"own/seen/@{rank}"] = truth.own_at(step, rank)["seen"]
    found["model/mean"] = truth.numbers(step, 2)  # Of a buffer, the lowest rank's.
    return exact(found)


def digest_of(text):
    return xxh3_64_hexdigest(text.encode())


def tagged_values(checkpoint):
    values = checkpoint.plain_values().items()
    return exact({name[7:]: value for name, value in values if name.startswith("values/")})


def test_the_steps_are_whole(run):
    steps = cli_json("inspect", run)["steps"]
    assert [(one["step"], one["state"], one["metrics"]) for one in steps] == [
        (10, "committed", truth.METRICS[10]),
        (20, "committed", truth.METRICS[20]),
        (30, "superseded", {}),
    ]
    assert '"linked":true' in (run / "step-000000020/manifest.json").read_text()
    for folder in (*run.glob("step-*"), KEPT / "guided", KEPT / "progress"):
        assert "is valid" in cli("verify", folder)


@pytest.mark.parametrize(("folder", "step"), [("", 20), ("step-000000010", 10)])
def test_it_opens(run, folder, step):
    checkpoint = sk.open(run / folder)
    assert (checkpoint.step, checkpoint.world_size) == (step, truth.RANKS)
    assert contents(run / folder) == all_tensors(step)
    values = checkpoint.plain_values()
    assert tagged_values(checkpoint) == exact(truth.VALUES)
    assert [values[f"own/position/@{rank}"] for rank in range(3)] == [(step, r) for r in range(3)]
    assert values["optimizer/embed.weight/param_group"]["lr"] == 1 / step


def test_keys_that_a_later_release_adds_are_ignored(run):
    def with_a_key(value):
        if isinstance(value, list):
            return [with_a_key(item) for item in value]
        if not isinstance(value, dict):
            return value
        inner = {k: item if k == "metrics" else with_a_key(item) for k, item in value.items()}
        return inner | {"later": [{}]}

    def write_manifest(manifest):
        text = json.dumps(manifest, separators=(",", ":"))[:-1]
        file.write_text(f'{text},"checksum":"{digest_of(text)}"}}\n')

    file = run / "step-000000020/manifest.json"
    manifest = with_a_key(json.loads(file.read_text()))
    del manifest["checksum"]
    index = file.with_name(manifest["ranks"][0]["index"]["name"])
    index.write_text(text := json.dumps(with_a_key(json.loads(index.read_text()))))
    manifest["ranks"][0]["index"].update(size=len(text), digest=digest_of(text))
    write_manifest(manifest)
    assert contents(file.parent) == all_tensors(20)
    write_manifest(manifest | {"version": 99})
    with pytest.raises(sk.Error, match="version 99"):
        sk.open(file.parent)


def test_its_ranks_restore_it_and_go_on(run):
    def work(rank):
        state = truth.state_at(1, rank) | truth.fresh_training()
        state |= {"values": None, "own": sk.PerRank(None)}
        with sk.Checkpointer(run, keep=1, keep_best=sk.Best("loss", mode="max")) as ckpt:
            assert ckpt.restore(state) == 20
            ckpt.save(21, state)
        found, expected = exact(state), exact(truth.state_at(20, rank))
        for one in (found, expected):  # A later PyTorch has more settings.
            group = one["optimizer"].pop("param_groups")[0]
            one["settings"] = group["lr"], group["betas"]
        assert found == expected

    run_ranks(truth.RANKS, work)
    # The new step says of its buffer that another layout has to choose a copy.
    found = {name: bits(tensor[...]) for name, tensor in sk.open(run, copies=0).items()}
    assert found == all_tensors(20)
    assert sorted(step.name[-2:] for step in run.glob("step-*")) == ["10", "21", "30"]


def test_one_process_restores_it(run):
    expected = truth.tensors_at(20)
    state = {key: np.zeros_like(expected[key]) for key in ("rows", "columns", "fused", "flat")}
    training = truth.fresh_training()
    with sk.Checkpointer(run) as ckpt:
        assert ckpt.restore(state | training) == 20
    assert exact(state) == {key: bits(expected[key]) for key in state}
    assert exact(training["model"]) == exact(truth.state_at(20, 0)["model"])


@pytest.mark.parametrize("to", ["shardkeep", "safetensors"])
def test_it_converts(run, tmp_path, to):
    cli("convert", run, tmp_path / "out", "--to", to)
    assert contents(tmp_path / "out") == all_tensors(20)
    assert tagged_values(sk.open(tmp_path / "out")) == exact(truth.VALUES)


def test_its_stored_guide_applies(tmp_path):
    cli("convert", KEPT / "guided", tmp_path / "whole.safetensors")
    for path in (KEPT / "guided", tmp_path / "whole.safetensors"):
        assert contents(path) == exact(truth.guided_tensors())
    for tp, stage in np.ndindex(2, 2):
        expected = truth.guided_weights(tp, stage)
        weights = {name: np.full_like(array, -1) for name, array in expected.items()}
        where = sk.Coordinates(tp=(tp, 2), pp=(stage, 2))
        sk.load(KEPT / "guided", {"model": weights}, strict=False, coordinates=where)
        assert exact(weights) == exact(expected)


def test_the_generators_and_the_data_go_on():
    def draws():
        return random.random(), np.random.random(), torch.rand(()).item()

    truth.seed_generators(1)
    expected, data = draws(), truth.batches()
    sk.load(KEPT / "progress", {"data": data, "rng": sk.RNG()})
    assert draws() == expected
    # The epoch began with [4, 3] and [5, 6]. A position holds only while the order is the same.
    assert [batch.tolist() for batch in data] == [[2, 1], [9, 8], [7, 0]]

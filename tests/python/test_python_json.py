"""Every JSON file of another system is read as Python's json module wrote it."""

import json
import math

import pytest
import safetensors.torch
import torch
from helpers import bits, cli

import shardkeep as sk

# Mamba's config has Infinity, and a diverged run's log has NaN.
UNUSUAL = {
    "time_step_limit": [0.0, math.inf],
    "nested": {"low": -math.inf, "losses": [None, math.nan, None]},
    "NaN": 'the words "Infinity" and NaN, \\',
    "large": [2**63, 2**64, -(2**63) - 1, 10**30],
}
WEIGHTS = {"embed.weight": torch.linspace(0, 1, 12).reshape(4, 3), "norm.weight": torch.ones(3)}


def write_json(path, value, encoding="utf-8"):
    path.write_text(json.dumps(value, indent=2), encoding)


def unusual_in(members):
    """As text, since NaN does not equal itself."""
    return repr({key: members[key] for key in UNUSUAL})


@pytest.fixture(params=["utf-8", "utf-8-sig"])
def folder(request, tmp_path):
    """A Trainer's step. Some editors save a file with a byte order mark."""
    folder = tmp_path / "checkpoint"
    folder.mkdir()
    shard = "model-00001-of-00001.safetensors"
    safetensors.torch.save_file(WEIGHTS, folder / shard, {"format": "pt"})
    files = {
        "config.json": {"model_type": "toy", "dtype": "float32", "rows": 3, **UNUSUAL},
        "trainer_state.json": {"global_step": 5, "log_history": [UNUSUAL], "best_metric": math.inf},
        "model.safetensors.index.json": {
            "metadata": UNUSUAL,
            "weight_map": dict.fromkeys(WEIGHTS, shard),
        },
    }
    for name, value in files.items():
        write_json(folder / name, value, request.param)
    return folder


def test_an_index_and_a_trainers_state(folder):
    with sk.open(folder) as checkpoint:
        assert checkpoint.step == 5
        assert bits(checkpoint["model/embed.weight"][...]) == bits(WEIGHTS["embed.weight"])
        values = checkpoint.plain_values()
    assert unusual_in(values["trainer_state/log_history"][0]) == repr(UNUSUAL)
    assert values["trainer_state/best_metric"] == math.inf


@pytest.mark.parametrize("given", [False, True])
def test_a_config_gets_its_new_dtype_and_keeps_all_else(folder, tmp_path, given):
    options = ("--config", folder / "config.json") if given else ()
    cli("convert", folder, tmp_path / "out", "--to", "hf", "--dtype", "bf16", *options)
    config = json.loads((tmp_path / "out/config.json").read_text("utf-8"))
    assert config["dtype"] == "bfloat16"
    assert unusual_in(config) == repr(UNUSUAL)


def test_a_guide_gets_its_sizes_from_a_config(folder, tmp_path):
    (tmp_path / "my.guide").write_text("pad embed.weight size=rows")
    cli("convert", folder, tmp_path / "out", "--guide", tmp_path / "my.guide")
    assert sk.open(tmp_path / "out")["model/embed.weight"].shape == (3, 3)


def test_a_config_that_forbids_ties_is_heeded(tmp_path):
    weight = WEIGHTS["embed.weight"]
    sk.save(tmp_path / "in", {"model": {"embed": weight, "head": weight}})
    config = tmp_path / "config.json"
    write_json(config, {"model_type": "toy", "tie_word_embeddings": False, **UNUSUAL})
    cli("convert", tmp_path / "in", tmp_path / "out", "--to", "hf", "--config", config)
    assert set(safetensors.torch.load_file(tmp_path / "out/model.safetensors")) == {"embed", "head"}


def test_paddles_files_are_written_and_read_with_them(folder, tmp_path):
    out = tmp_path / "out"
    cli("convert", folder, out, "--to", "paddle-unified", "--allow", "no-guide")
    assert unusual_in(json.loads((out / "config.json").read_text())) == repr(UNUSUAL)
    state = json.loads((out / "trainer_state.json").read_text())
    assert (unusual_in(state["log_history"][0]), state["best_metric"]) == (repr(UNUSUAL), math.inf)
    index = out / "model.safetensors.index.json"
    write_json(index, json.loads(index.read_text()) | {"metadata": UNUSUAL})
    cli("diff", folder, out)


def test_torch_load_gets_the_same_numbers(folder, tmp_path):
    cli("convert", folder, tmp_path / "out.pt")
    state = torch.load(tmp_path / "out.pt", weights_only=True)["trainer_state"]
    assert unusual_in(state["log_history"][0]) == repr(UNUSUAL)

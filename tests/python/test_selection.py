"""--only and --rename, the same on sk.load, and verify --finite."""

import numpy as np
import pytest
import torch
from foreign import fresh, snapshot, trained
from helpers import cli, cli_json, differing

import shardkeep as sk


@pytest.fixture
def source(path):
    sk.save(
        path,
        {
            "ema": {"h.1.w": np.full(2, 0)},
            "model": {"h.1.w": np.full(2, 1), "h.11.w": np.full(2, 2)},
        },
    )
    return path


@pytest.mark.parametrize(
    ("options", "names"),
    [
        (["--rename", "h.1=first"], ["ema/first.w", "model/first.w", "model/h.11.w"]),
        (["--rename", "h.="], ["ema/1.w", "model/1.w", "model/11.w"]),
        (["--rename", "model/=model/net."], ["ema/h.1.w", "model/net.h.1.w", "model/net.h.11.w"]),
        (["--rename", "model/h.*.*=m/*/*"], ["ema/h.1.w", "m/1/w", "m/11/w"]),
        (
            ["--rename", "model=old", "--rename", "ema=model"],
            ["model/h.1.w", "old/h.1.w", "old/h.11.w"],
        ),
        (["--only", "ema", "--rename", "ema=model"], ["model/h.1.w"]),
    ],
)
@pytest.mark.parametrize("to", ["shardkeep", "torch", "dcp"])
def test_renames(source, tmp_path, options, names, to):
    cli("convert", source, tmp_path / "out", "--to", to, *options)
    assert {name: tensor[0] for name, tensor in sk.open(tmp_path / "out").items()} == {
        n: i for i, n in enumerate(names)
    }


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("ema=model", "would both be named 'model/h.1.w'"),
        ("mod=x", "matches no name"),
        ("model", "OLD=NEW"),
        ("=x", "must not be empty"),
        ("ema=*", "fewer '*'"),
        ("ema=", "empty part"),
    ],
)
def test_a_bad_rule_is_refused(source, tmp_path, rule, message):
    assert message in cli("convert", source, tmp_path / "out", "--rename", rule, status=2)
    assert not (tmp_path / "out").exists()


def test_a_load_takes_only_what_is_chosen_and_is_strict_about_that(source):
    state = {
        "model": {"h.1.w": np.full(2, 9), "h.11.w": np.full(2, 9), "new": np.full(2, 9)},
        "step": 9,
    }
    assert sk.load(source, state, only="model/h.11.*").missing == []
    assert [array[0] for array in state["model"].values()] == [9, 2, 9]
    with pytest.raises(sk.Error, match=r"lacks 'model/h\.11\.w'.*'model/new'"):
        sk.load(source, state, only="ema", rename={"ema": "model"})
    sk.load(source, state, only=["ema/h.1.*"], rename={"ema": "model"})
    assert [array[0] for array in state["model"].values()] == [0, 2, 9]
    with pytest.raises(sk.Error, match="none of the names"):
        sk.load(source, state, only="ema")
    for bad in ({"only": []}, {"only": 3}, {"rename": "a=b"}, {"rename": {"a": None}}):
        with pytest.raises(sk.Error, match="must be"):
            sk.load(source, state, **bad)


def test_a_parameter_is_renamed_with_its_slots(path, tmp_path):
    old, new = trained(), fresh()
    sk.save(path, old)
    cli("convert", path, tmp_path / "out.pt", "--rename", "up.=fc1.", "--rename", "optimizer=opt")
    assert "fc1.bias" in torch.load(tmp_path / "out.pt")["opt"]["state"]
    sk.load(tmp_path / "out.pt", new, rename={"fc1": "up", "opt": "optimizer"})
    assert not differing(snapshot(new), snapshot(old))
    other = fresh()
    sk.load(path, other, only="model")
    assert not other["optimizer"].state
    assert torch.equal(other["model"].up.bias, old["model"].up.bias)


@pytest.mark.parametrize(
    "dtype", [torch.float8_e5m2, torch.bfloat16, torch.float32, torch.float64, torch.complex64]
)
def test_verify_finds_what_is_not_finite(path, dtype):
    bad = torch.zeros(700, 1000)
    bad[3, 4], bad[699, 999], bad[500, 0] = float("nan"), float("-inf"), float("inf")
    large = torch.tensor([1e300], dtype=torch.float64)
    sk.save(path, {"bad": bad.to(dtype), "large": large, "count": torch.tensor([-1])})
    cli("verify", path)
    (damage,) = cli_json("verify", path, "--finite", "--max-memory", "2MiB", status=1)["damage"]
    assert damage["message"] == "'bad' is not finite: 1 NaN and 2 Inf, the first at [3, 4]"


def test_a_rule_for_a_top_level_key_leaves_the_same_word_in_other_names(path, tmp_path):
    sk.save(path, {key: {"model.w": np.ones(1)} for key in ("model", "ema")})
    cli("convert", path, tmp_path / "out", "--rename", "model=old", "--rename", "ema=model")
    assert set(sk.open(tmp_path / "out")) == {"old/model.w", "model/model.w"}


@pytest.mark.parametrize("to", ["shardkeep", "safetensors", "torch", "dcp"])
def test_a_cast_keeps_a_step_and_takes_8_bit_floats_only_by_choice(path, tmp_path, to):
    sk.save(path, {"step": torch.tensor(70001.0), "w": torch.ones(2).to(torch.float8_e4m3fn)})
    command = ("convert", path, tmp_path / "out", "--to", to, "--dtype", "fp16")
    assert "no scale" in cli(*command, status=2)
    cli(*command, "--allow", "unscaled-cast")
    found = sk.open(tmp_path / "out")
    assert (found["step"][...], found["w"].dtype) == (70001, np.float16)

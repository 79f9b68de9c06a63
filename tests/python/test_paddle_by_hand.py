"""Paddle's files as they are after long runs, in old releases, and when damaged, with no Paddle."""

import json
import pickle
import sys
import types

import numpy as np
import pytest
import safetensors.numpy
import torch
from families import changed, saved_model
from foreign import contents, trained
from helpers import bits, cli

import shardkeep as sk

WEIGHT = np.arange(12, dtype=np.float32).reshape(3, 4)


def dump(file, state, protocol=4):
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(pickle.dumps(state, protocol))
    return file


def power(beta, steps):
    return np.multiply.accumulate(np.full(steps + 1, beta, np.float32))[-1:]


def save_pair(folder, steps, betas=(0.9, 0.999), names=("model_state", "optimizer")):
    table = {"StructuredToParameterName@@": {"w": "linear_0.w_0"}}
    dump(folder / f"{names[0]}.pdparams", {"w": WEIGHT} | table)
    slots = {"moment1": WEIGHT + 1, "moment2": WEIGHT + 2}
    slots |= {f"beta{i + 1}_pow_acc": power(beta, steps) for i, beta in enumerate(betas)}
    dump(folder / f"{names[1]}.pdopt", {f"linear_0.w_0_{k}_0": v for k, v in slots.items()})


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.9, 0.95)])
@pytest.mark.parametrize("steps", [0, 1, 700, 1500])
def test_the_step_comes_from_the_powers(path, steps, betas):
    save_pair(path, steps, betas)
    assert sk.open(path)["optimizer/w/step"][...] == steps


def test_a_recorded_step_stands_in_for_powers_that_have_underflowed(path):
    save_pair(path, 200_000)
    assert sk.open(path)["optimizer/w/step"][...] >= 200_000
    (path / "trainer_state.json").write_text('{"global_step": 200000}')
    assert sk.open(path)["optimizer/w/step"][...] == 200_000


def test_steps_that_a_loss_scaler_has_skipped_do_not_count(path):
    save_pair(path, 17)
    (path / "trainer_state.json").write_text('{"global_step": 20}')
    assert (sk.open(path).step, sk.open(path)["optimizer/w/step"][...]) == (20, 17)


def test_unusual_betas_give_no_step_and_so_no_optimizer_for_pytorch(path, tmp_path, caplog):
    save_pair(path, 17, (0.77, 0.913))
    assert "optimizer/w/step" not in sk.open(path)
    assert "how many steps" in caplog.text
    assert "--only '!optimizer'" in cli("convert", path, tmp_path / "out.pt", status=2)
    model = torch.nn.ParameterDict({"w": torch.zeros(3, 4)})
    with pytest.raises(sk.Error, match="step"):
        sk.load(path, {"model": model, "optimizer": torch.optim.AdamW(model.parameters())})


@pytest.mark.parametrize("to", ["paddle-unified", "paddle-dist"])
def test_the_powers_come_from_pytorchs_step(path, tmp_path, to):
    state = trained()
    sk.save(path, state)
    cli("convert", path, tmp_path / "out", "--to", to, "--allow", "no-guide")
    found = sk.open(tmp_path / "out")
    slots = state["optimizer"].state[state["model"].up.weight]
    assert bits(found["optimizer/up.weight/exp_avg"][...]) == bits(slots["exp_avg"])
    assert found["optimizer/up.weight/beta2_pow_acc"][...] == power(0.999, 3)
    assert found["optimizer/up.weight/step"][...] == 3
    assert found.plain_values()["scheduler/last_epoch"] == 3


@pytest.mark.parametrize("to", ["torch", "dcp", "shardkeep"])
def test_an_optimizer_loads_into_pytorch_by_way_of_any_format(path, tmp_path, to):
    save_pair(path, 5, (0.9, 0.95), ("net", "net"))
    cli("convert", path, tmp_path / "out", "--to", to)
    model = torch.nn.ParameterDict({"w": torch.zeros(3, 4)})
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.5)
    sk.load(tmp_path / "out", {"model": model, "optimizer": optimizer})
    slots, group = optimizer.state[model["w"]], optimizer.param_groups[0]
    assert sorted(slots) == ["exp_avg", "exp_avg_sq", "step"]
    assert (bits(slots["exp_avg_sq"]), slots["step"]) == (bits(WEIGHT + 2), 5)
    assert (group["lr"], group["betas"]) == (0.5, (0.9, 0.95))


def test_a_large_array_in_parts(path):
    plan = {"w": {"OriginShape": (3, 4), "slices": ["w@@.0", "w@@.1"]}}
    state = {
        "w@@.0": WEIGHT.ravel()[:7],
        "w@@.1": WEIGHT.ravel()[7:],
        "UnpackBigParamInfor@@": plan,
    }
    assert contents(dump(path / "a.pdparams", state, 2)) == {"model/w": bits(WEIGHT)}
    del state["w@@.1"]
    assert "do not add up" in cli("verify", dump(path / "a.pdparams", state, 2), status=1)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_file_that_is_cut_short_is_refused(path, protocol):
    file = dump(path / "a.pdparams", {"w": np.asfortranarray(WEIGHT)}, protocol)
    assert contents(file) == {"model/w": bits(WEIGHT)}
    whole = file.read_bytes()
    for size in range(1, len(whole), 7):
        file.write_bytes(whole[:size])
        with pytest.raises(sk.Error, match=r"a\.pdparams"):
            sk.open(file)


def test_weights_that_are_not_their_masters_are_kept_beside_them(path, tmp_path):
    half = WEIGHT.astype(np.float16)
    dump(path / "a.pdparams", {"w": half, "StructuredToParameterName@@": {"w": "w_0"}})
    dump(path / "a.pdopt", {"master_weights": {"w_0": WEIGHT + 5}})
    assert contents(path) == {"model/w": bits(WEIGHT + 5), "working/w": bits(half)}
    assert "--allow mixed-saves" in cli("convert", path, tmp_path / "out", status=2)


def test_the_classes_of_the_first_distributed_checkpoints(path, monkeypatch):
    """They have no dtype, no global shape and no nesting."""
    name = "paddle.distributed.checkpoint.metadata"
    for depth in range(4):
        part = name.rsplit(".", depth)[0]
        monkeypatch.setitem(sys.modules, part, types.ModuleType(part))

    def make(kind, **fields):
        known = vars(sys.modules[name])
        made = known.setdefault(kind, type(kind, (), {"__module__": name}))()
        vars(made).update(fields)
        return made

    chunks, files = [], {}
    for rank, (begin, end) in enumerate([(0, 3), (3, 4)]):
        dump(path / f"{rank}_0.distcp", {"w": WEIGHT[:, begin:end].copy()})
        at = {"global_offset": (0, begin)}
        chunks.append(make("LocalTensorMetadata", local_shape=(3, end - begin), **at))
        files[make("LocalTensorIndex", tensor_key="w", **at)] = f"{rank}_0.distcp"
    metadata = make("Metadata", state_dict_metadata={"w": chunks}, storage_metadata=files)
    dump(path / "0.metadata", metadata)
    assert (contents(path), sk.open(path).world_size) == ({"model/w": bits(WEIGHT)}, 2)
    del chunks[0]
    dump(path / "0.metadata", metadata)
    assert "'w'" in cli("verify", path, status=1)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
@pytest.mark.parametrize("fused", [0, 1])
@pytest.mark.parametrize("guide", [(), ("--guide", "paddleformers")])
def test_a_model_is_transposed_once_whichever_way_it_goes(tmp_path, family, fused, guide):
    saved_model(family, tmp_path / "0", torch.bfloat16)
    fusing = (f"--set=fuse_attention_qkv={fused}", f"--set=fuse_attention_ffn={fused}")
    route = ["hf", "paddle-unified", "paddle-dist", "paddle-unified", "hf"]
    for at, to in enumerate(route):
        cli("convert", tmp_path / str(at), tmp_path / str(at + 1), "--to", to, *guide, *fusing)
        down = next(t for n, t in sk.open(tmp_path / str(at + 1)).items() if "down_proj" in n)
        assert down.shape == ((32, 24) if to == "hf" else (24, 32))
    assert any("qkv_proj" in name for name in sk.open(tmp_path / "3")) == fused
    assert not changed(tmp_path / "0", tmp_path / "5")
    assert json.loads((tmp_path / "2/config.json").read_text())["dtype"] == "bfloat16"


def test_names_that_do_not_tell_what_is_transposed_need_a_guide(tmp_path):
    saved_model("llama", tmp_path / "hf")
    to = ("--to", "paddle-unified", "--guide", "paddleformers")
    cli("convert", tmp_path / "hf", tmp_path / "paddle", *to)
    report = cli("convert", tmp_path / "paddle", tmp_path / "back", "--to", "hf", status=2)
    assert "--guide paddleformers" in report


def test_two_snapshots_of_a_layer_are_no_tie(path):
    old = np.zeros((100, 16), np.float32)
    new = old.copy()
    new[50] = 1
    names = dict.fromkeys(["old", "new", "tied"], "embedding_0.w_0")
    state = {"old": old, "tied": old.copy(), "new": new, "StructuredToParameterName@@": names}
    file = dump(path / "a.pdparams", state)
    assert contents(file) == {f"model/{name}": bits(state[name]) for name in names}
    assert "tied to model/old" in cli("inspect", file)
    cli("verify", file)


def test_an_optimizer_of_a_later_save_is_read_only_by_choice(path):
    save_pair(path, 17)
    (path / "trainer_state.json").write_text('{"global_step": 10}')
    with pytest.raises(sk.Error, match="has made 17 steps, so the files may not be from one save"):
        sk.load(path, {"optimizer": None})
    assert bits(sk.open(path)["model/w"][...]) == bits(WEIGHT)
    assert sk.open(path, guide=sk.Guide().allow("mixed-saves"))["optimizer/w/step"][...] == 17


def test_tensor_parallel_ranks_with_the_same_weights(path):
    for rank in "01":
        dump(path / f"model_state.tp0{rank}.pdparams", {"w": WEIGHT})
    with pytest.raises(sk.Error, match="is split among them, so it is a copy"):
        sk.open(path, guide=sk.Guide().split("w"))
    assert bits(sk.open(path, guide=sk.Guide().replicate("w"))["model/w"][...]) == bits(WEIGHT)


def test_an_adapter_beside_the_weights_is_not_ignored(path):
    files = [
        dump(path / f"{stem}model_state.pdparams", {"w": WEIGHT + len(stem)})
        for stem in ("", "lora_")
    ]
    with pytest.raises(sk.Error, match="two sets of weights"):
        contents(path)
    assert list(map(contents, files)) == [{"model/w": bits(WEIGHT + n)} for n in (0, 5)]


def test_a_trainers_folder_without_its_optimizer_is_not_whole(path):
    save_pair(path, 3)
    dump(path / "scheduler.pdparams", {"last_epoch": 3})
    cli("verify", path)
    (path / "optimizer.pdopt").unlink()
    assert "lacks optimizer.pdopt" in cli("verify", path, status=1)


def test_one_ranks_file_in_the_place_of_anothers(tmp_path):
    for stage in "01":
        dump(tmp_path / f"stages/model_state.pp0{stage}.pdparams", {"w": WEIGHT})
    assert "so it is a copy" in cli("verify", tmp_path / "stages", status=1)
    for shard in "01":
        save_pair(tmp_path / "shards", 3, names=("model_state", f"optimizer.shard0{shard}"))
    assert "whole in the files of two ranks" in cli("verify", tmp_path / "shards", status=1)


def test_an_unmerged_optimizer_must_have_every_slot(path):
    path.mkdir()
    weights = {"a": WEIGHT, "b": WEIGHT}
    safetensors.numpy.save_file(weights, path / "model.safetensors", {"format": "np"})
    (path / "optimizer.safetensors.index.json").write_text("{}")
    for shard, (name, count) in enumerate([("a", 2), ("b", 1)]):
        slots = {f"{name}/moment{n + 1}_0": WEIGHT for n in range(count)}
        safetensors.numpy.save_file(slots, path / f"optimizer.shard0{shard}.safetensors")
    assert "no file has 'b/moment2_0'" in cli("verify", path, status=1)


def test_rope_scaling_crosses_or_is_refused(tmp_path):
    def convert(source, to, *options, status=0, **changes):
        file = tmp_path / source / "config.json"
        config = {
            k: v for k, v in (json.loads(file.read_text()) | changes).items() if v is not None
        }
        file.write_text(json.dumps(config))
        report = cli(
            "convert",
            tmp_path / source,
            tmp_path / to,
            "--to",
            to,
            "--force",
            *options,
            status=status,
        )
        return report, json.loads((tmp_path / to / "config.json").read_text())

    saved_model("llama", tmp_path / "start")
    linear = {"rope_type": "linear", "factor": 4.0}
    _, config = convert("start", "paddle-unified", rope_parameters=linear)
    assert (config["rope_scaling_type"], config["rope_scaling_factor"]) == ("linear", 4)
    _, config = convert("paddle-unified", "hf", rope_parameters=None, rope_scaling=None)
    assert config["rope_scaling"] == linear
    assert "does not apply" in convert("paddle-unified", "hf", status=2, rope_scaling_type="ntk")[0]
    assert "--allow biases" in convert("start", "paddle-unified", status=2, mlp_bias=True)[0]

    # PaddleNLP's Qwen2 does neither, and its guide does not say that it does.
    saved_model("qwen2", tmp_path / "qwen2")
    report, _ = convert("qwen2", "paddle-unified", status=2, rope_parameters=linear, mlp_bias=True)
    assert "--allow rope-scaling" in report
    _, config = convert("qwen2", "paddle-unified", "--allow", "rope-scaling")
    assert "rope_scaling_type" not in config
    assert (
        "does not apply"
        in convert("paddle-unified", "hf", status=2, rope_scaling=None, rope_scaling_type="linear")[
            0
        ]
    )

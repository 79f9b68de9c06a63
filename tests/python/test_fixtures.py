"""Checkpoints that DeepSpeed and PyTorch have written, each with the truth from the live job.

They are not part of the project: SHARDKEEP_FIXTURES names their folder.
"""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from foreign import contents
from helpers import ROOT, bits, cli, cli_json, differing

import shardkeep as sk

FIXTURES = Path(os.environ.get("SHARDKEEP_FIXTURES", ROOT.parent / "shared/fixtures"))


def cases(kind):
    found = sorted(FIXTURES.glob(f"{kind}/*/case.json"))
    return [pytest.param(f.parent, json.loads(f.read_text()), id=f.parent.name) for f in found]


def loaded_like(folder, expected):
    """Loads into tensors of the truth's dtypes, which are wider for what has no master copy."""
    state = {}
    for name, tensor in expected.items():
        *parents, key = name.split("/")
        place = state
        for parent in parents:
            place = place.setdefault(parent, {})
        place[key] = torch.ones_like(tensor)
    assert sk.load(folder, state, strict=False).missing == []

    def flat(prefix, node):
        if isinstance(node, torch.Tensor):
            return {prefix[:-1]: bits(node)}
        return {
            k: v for key, inner in node.items() for k, v in flat(f"{prefix}{key}/", inner).items()
        }

    return flat("", state)


@pytest.mark.parametrize(("folder", "facts"), cases("deepspeed"))
def test_deepspeed(folder, facts, tmp_path):
    expected = safetensors.torch.load_file(folder / "expected.safetensors")
    checkpoint = sk.open(folder)
    if "optimizer/@positions" in checkpoint.plain_values():
        assert facts["stage"] == 0
        expected = {name: tensor for name, tensor in expected.items() if name.startswith("model/")}
    assert not differing(loaded_like(folder, expected), {k: bits(v) for k, v in expected.items()})
    assert {n for n in checkpoint if n.startswith("model/")} == {
        n for n in expected if n.startswith("model/")
    }
    assert checkpoint.step == facts["step"]
    tensors = cli_json("inspect", folder)["tensors"]
    ties = {t["name"]: t["tied_to"] for t in tensors if "tied_to" in t}
    assert ties == {f"model/{alias}": f"model/{owner}" for alias, owner in facts["aliases"].items()}
    cli("verify", folder, "--finite")
    risks = ("--allow", "objects-as-dicts", "--allow", "untrained-weights")
    for to in ("shardkeep", "safetensors", "torch", "dcp", "deepspeed-universal"):
        if to == "deepspeed-universal" and "optimizer/@positions" in checkpoint.plain_values():
            continue
        if to == "deepspeed-universal" and any("_experts." in name for name in checkpoint):
            assert "has experts" in cli("convert", folder, tmp_path / to, "--to", to, status=2)
            continue
        cli("convert", folder, tmp_path / to, "--to", to, *risks)
        assert contents(tmp_path / to) == contents(folder)
        cli("convert", tmp_path / to, tmp_path / f"hf-{to}", "--to", "hf")
        dtype = sk.open(tmp_path / f"hf-{to}")[
            next(t["name"] for t in tensors if "emb" in t["name"])
        ].dtype
        assert dtype.name == {"bf16": "bfloat16", "fp32": "float32"}[facts["dtype"]]


@pytest.mark.parametrize(("folder", "facts"), cases("deepspeed"))
def test_no_file_of_deepspeed_can_go_unnoticed(folder, facts, path):
    shutil.copytree(folder, path)
    for file in sorted(path.rglob("*.pt"))[:40]:
        if "universal_tp" in folder.name and file.name.startswith("mp_rank"):
            continue
        hidden = file.rename(path / "hidden")
        if any(path.rglob("*.pt")):
            # Nothing says that a tied module has a file, and its masters are elsewhere.
            is_tied = file.name == "layer_00-model_states.pt"
            output = cli("verify", path, status=0 if is_tied else 1)
            assert "missing" in output
            if rank := re.search(r"pp_rank_(\d+)", file.name):
                assert f"of rank {rank[1]} is missing" in output
        hidden.rename(file)


@pytest.mark.parametrize(("folder", "facts"), cases("dcp"))
def test_dcp(folder, facts):
    def name_of(key):
        if slot := re.fullmatch(r"optim\.state\.(.*)\.(\w+)", key):
            return f"optimizer/{slot[1]}/{slot[2]}"
        return key.replace(".", "/", 1)

    expected = safetensors.torch.load_file(folder / "expected.safetensors")
    assert not differing(
        contents(folder / "ckpt"), {name_of(k): bits(v) for k, v in expected.items()}
    )
    values, objects = sk.open(folder / "ckpt").plain_values(), facts["objects"]
    assert (
        values["optimizer/lm_head.weight/param_group"]["lr"] == objects["optim.param_groups.0.lr"]
    )
    assert (values["scheduler/last_epoch"], values["note"]) == (
        objects["sched.last_epoch"],
        objects["note"],
    )
    cli("verify", folder / "ckpt", "--finite")

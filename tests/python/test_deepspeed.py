"""Fresh checkpoints of the real DeepSpeed."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from foreign import contents, fresh, snapshot
from helpers import bits, cli, cli_json, differing, python, run_ranks
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardkeep as sk

pytestmark = pytest.mark.heavy
FP32_SUMS = {"data_types": {"grad_accum_dtype": "fp32"}}


@pytest.fixture(scope="module")
def ds():
    import with_deepspeed

    return with_deepspeed


def wrong(folder, truth):
    found = contents(folder)
    return [name for name in truth if found.get(name) != truth[name]]


@pytest.mark.smoke("deepspeed")
@pytest.mark.parametrize(
    ("size", "stage", "dtype", "options"),
    [
        *((3, stage, dtype, {}) for stage in (1, 2, 3) for dtype in ("fp32", "bf16", "fp16")),
        (1, 2, "bf16", {}),
        (3, 1, "bf16", FP32_SUMS),
        (3, 3, "bf16", {"zero": {"sub_group_size": 100}}),
        (5, 2, "bf16", {"zero": {"parameter_alignment": True}}),
    ],
)
def test_zero_resumes_in_plain_pytorch(ds, path, size, stage, dtype, options):
    truth = ds.save(path, size, ds.config_for(stage, dtype, **options))
    assert not wrong(path, truth)
    cli("verify", path, "--finite")
    state = fresh() | {"epoch": 0}
    del state["scheduler"]
    state["optimizer"].param_groups[1]["lr"] = 9
    assert sk.load(path, state).step == 2
    resumed = snapshot(state)
    assert differing(resumed | truth, resumed) == (
        [] if dtype == "fp32" else ["model/frozen.weight"]
    )
    assert (state["epoch"], state["optimizer"].param_groups[1]["lr"]) == (5, 0.02)
    state["model"](torch.arange(5)).backward()
    state["optimizer"].step()
    assert {int(slots["step"]) for slots in state["optimizer"].state.values()} == {3}


def module_of(engine):
    return {f"model/{name}": bits(tensor) for name, tensor in engine.module.state_dict().items()}


@pytest.mark.parametrize(
    ("stage", "dtype", "options"),
    [
        (0, "fp32", {}),
        (0, "bf16", {}),
        (0, "fp16", {}),
        (2, "fp32", {"zero": {"round_robin_gradients": True}}),
        (2, "bf16", {"zero": {"round_robin_gradients": True}}),
    ],
)
def test_the_export_is_the_module(ds, path, tmp_path, stage, dtype, options):
    truth = ds.save(path, 3, ds.config_for(stage, dtype, **options), truth=module_of)
    cli("convert", path, tmp_path / "out", "--to", "hf")
    assert contents(tmp_path / "out") == truth
    assert sk.open(path)["model/up.weight"].dtype == np.float32
    assert ("optimizer/up.weight/exp_avg" in sk.open(path)) == ((stage, dtype) != (0, "fp32"))
    state = fresh()
    sk.load(path, {key: state[key] for key in ("model", "optimizer")})
    assert len(state["optimizer"].state) == 6


def test_a_fused_optimizer_without_zero(ds, path, monkeypatch):
    # DeepSpeed takes this path for its own compiled optimizers, and it works with any.
    monkeypatch.setattr("deepspeed.runtime.engine.FusedAdam", torch.optim.AdamW, raising=False)
    monkeypatch.setattr("deepspeed.ops.adam.FusedAdam", torch.optim.AdamW)

    def truth(engine):
        wrapper, found = engine.optimizer, {}
        for lows, flat in zip(wrapper.fp16_groups, wrapper.fp32_groups_flat, strict=True):
            sizes = [low.numel() for low in lows]
            moments = wrapper.optimizer.state[flat]["exp_avg"].split(sizes)
            for low, master, moment in zip(lows, flat.split(sizes), moments, strict=True):
                found[f"model/{engine.param_names[low]}"] = bits(master.view(low.shape))
                found[f"optimizer/{engine.param_names[low]}/exp_avg"] = bits(moment.view(low.shape))
        return found

    assert not wrong(path, ds.save(path, 2, ds.config_for(0, "fp16"), truth=truth))


@pytest.mark.parametrize(("data_first", "as_file"), [(False, False), (True, False), (True, True)])
def test_experts_get_their_global_names(ds, path, tmp_path, data_first, as_file):
    config = ds.config_for(2, use_data_before_expert_parallelism=data_first)
    (tmp_path / "ds.json").write_text(json.dumps(config))
    truth = ds.save(path, 4, str(tmp_path / "ds.json") if as_file else config, ep=2)
    assert "optimizer/moe.deepspeed_moe.experts.deepspeed_experts.3.weight/exp_avg" in truth
    assert not wrong(path, truth)
    cli("verify", path)


def test_before_the_first_step_and_with_buffers_that_differ(ds, path):
    def work(rank):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
        engine = ds.start(model, model.parameters(), ds.config_for(3, "fp32"))
        model[1].running_mean.fill_(rank)
        engine.save_checkpoint(str(path))
        new = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
        sk.load(path, {"model": new, "optimizer": torch.optim.AdamW(new.parameters())})
        return new[1].running_mean[0].item()

    assert run_ranks(2, work) == [0, 1]


def to_universal(tag, out):
    command = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal"]
    command += ["--inject_missing_state", "--input_folder", tag, "--output_folder", out]
    command += ["--num_extract_workers", "1", "--num_merge_workers", "1"]
    subprocess.run(command, check=True, capture_output=True)


@pytest.mark.parametrize("stage", [2, 3])
def test_universal_folders(ds, path, tmp_path, stage):
    ds.save(path, 3, ds.config_for(stage))
    to_universal(path / "global_step2", tmp_path / "run/universal")
    assert sk.open(tmp_path / "run").format == "deepspeed-universal"
    assert contents(tmp_path / "run") == contents(path)


def linears(*wraps):
    torch.manual_seed(0)
    return torch.nn.Sequential(*(wrap(torch.nn.Linear(8, 8)) for wrap in wraps))


def plain(layer):
    return layer


def save_model(ds, path, size, config, model, **options):
    def work(_):
        engine = ds.start(model, [p for p in model.parameters() if p.requires_grad], config)
        engine.backward(engine(torch.rand(2, 8).bfloat16()).float().sum())
        engine.step()
        engine.save_checkpoint(str(path), **options)

    run_ranks(size, work)


def test_a_universal_folder_that_deepspeed_has_scrambled_is_refused(ds, path, tmp_path):
    config = ds.config_for(2, zero={"round_robin_gradients": True})
    save_model(ds, path, 2, config, linears(plain, plain, plain))
    cli("verify", path)
    to_universal(path / "global_step1", tmp_path / "universal")
    with pytest.raises(sk.Error, match="scrambles a run with round_robin_gradients"):
        sk.open(tmp_path / "universal")


@pytest.mark.parametrize("stage", [2, 3])
def test_activation_checkpointing_changes_no_name(ds, path, tmp_path, stage):
    save_model(ds, path, 2, ds.config_for(stage), linears(plain, checkpoint_wrapper))
    save_model(ds, tmp_path / "plain", 2, ds.config_for(stage), linears(plain, plain))
    cli("verify", path)
    assert contents(path) == contents(tmp_path / "plain")


def test_a_model_that_is_not_all_there_is_not_exported_in_silence(ds, path, tmp_path):
    model = linears(plain, lambda layer: layer.requires_grad_(False))
    for excluded in (False, True):
        save_model(ds, path, 1, ds.config_for(2), model, exclude_frozen_parameters=excluded)
        command = ["convert", path, tmp_path / "out", "--to", "hf", "--force"]
        assert ("exclude_frozen_parameters" in cli(*command, status=2 * excluded)) == excluded
    cli(*command, "--allow", "partial-model")
    assert set(contents(tmp_path / "out")) == {"model/0.weight", "model/0.bias"}

    # DeepSpeed does not record this tie.
    save_model(ds, tmp_path / "tied", 1, ds.config_for(3), torch.nn.Sequential(model[0], model[0]))
    command = ["convert", tmp_path / "tied", tmp_path / "part", "--to", "hf"]
    assert "the whole of 'model/1.weight'" in cli(*command, "--only", "model", status=2)
    cli(*command, "--only", "!model/1.*")


def test_a_trainers_files_beside_the_tag_come_along_and_are_not_replaced(ds, path):
    model = linears(plain)
    save_model(ds, path, 1, ds.config_for(3), model)
    (path / "trainer_state.json").write_text('{"global_step": 7}')
    torch.save({"last_epoch": 7}, path / "scheduler.pt")
    state = {"model": model, "scheduler": {"last_epoch": 0}}
    assert (sk.load(path, state).step, state["scheduler"]) == (7, {"last_epoch": 7})
    assert "is the source" in cli("convert", path, path, "--to", "hf", "--force", status=2)
    next(path.glob("*/*optim_states.pt")).unlink()
    assert "weights of its own" in cli("inspect", path, status=2)


def test_what_lightning_has_consolidated(ds, path, tmp_path):
    from lightning.pytorch.utilities.deepspeed import convert_zero_checkpoint_to_fp32_state_dict

    save_model(ds, path, 2, ds.config_for(2), linears(plain, plain))
    convert_zero_checkpoint_to_fp32_state_dict(path, tmp_path / "one.ckpt")
    assert len(found := contents(tmp_path / "one.ckpt")) == 4
    assert not wrong(path, found)
    alone = next(path.glob("*/*optim_states.pt")).rename(tmp_path / "alone.pt")
    assert "cannot be read alone" in cli("inspect", alone, status=2)


@pytest.mark.parametrize("stage", [2, 3])
def test_folders_as_people_have_them(ds, tmp_path, stage):
    run, later = tmp_path / "my run é", tmp_path / "later"
    truth = ds.save(run, 12, ds.config_for(stage))
    ds.save(later, 12, ds.config_for(stage), steps=3)
    tag = run / "global_step2"

    def file(rank, folder=tag):
        return folder / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"

    (run / "latest").write_text("global_step2\r\n")
    for stray in (".DS_Store", f"._{file(1).name}", f"{file(1).name}.bak", "notes.pt"):
        (tag / stray).write_text("stray")
    for given in (run, f"{run}/", tag, f"{tag}/", file(7), run / "latest"):
        assert not wrong(given, truth)
    (run / "latest").write_text("global_step9")
    assert "'global_step9', which is not there" in cli("inspect", run, status=2)
    (run / "latest").write_text("../later/global_step3")
    assert "not in its folder" in cli("inspect", run, status=2)
    (run / "latest").unlink()
    assert not wrong(run, truth)

    for extra, message in (("010", "of rank 10 twice"), (12, "of rank 12")):
        shutil.copy(file(10), file(extra))
        assert message in cli("verify", run, status=1)
        file(extra).unlink()
    kept = file(10).rename(tmp_path / "kept")
    assert "of rank 10 is missing" in cli("verify", run, status=1)
    for impostor, message in (
        (file(9), "rank 9"),
        (file(10, later / "global_step3"), "another step"),
    ):
        shutil.copy(impostor, file(10))
        output = cli("verify", run, status=1)
        assert "rank 10" in output
        assert message in output
    kept.rename(file(10))

    model_file = min(tag.glob("*model_states.pt"))
    own = model_file.read_bytes()
    shutil.copy(later / "global_step3" / model_file.name, model_file)
    assert "save" in cli("verify", run, status=1)
    model_file.write_bytes(own)

    for rank in range(12):
        file(rank).unlink()
    assert "optimizer file of ranks 0-11 is missing" in cli("verify", run, status=1)
    if stage == 2:
        assert sk.open(run)["model/up.weight"].dtype.name == "bfloat16"
    else:
        assert "In stage 3 the weights are in those" in cli("inspect", run, status=2)
        assert "cannot be read alone" in cli(
            "inspect", model_file.rename(tmp_path / "x.pt"), status=2
        )


def test_128_ranks(ds, path):
    truth = ds.save_rank_by_rank(path, 128, ds.config_for(2))
    assert len(truth) == 3 * 6
    assert not wrong(path, truth)
    assert cli_json("inspect", path)["world_size"] == 128
    cli("verify", path)
    (path / "global_step1/bf16_zero_pp_rank_100_mp_rank_00_optim_states.pt").unlink()
    assert "of rank 100 is missing" in cli("verify", path, status=1)


def test_zero_3_of_distilgpt2_continues_under_fsdp2_and_exports(ds, path, tmp_path):
    name, tokens = "distilbert/distilgpt2", torch.arange(100, 132).reshape(2, 16)
    # In a process of its own, as ranks cannot be forked from one with the client's threads.
    code = "import sys, transformers as t; m = t.AutoModelForCausalLM.from_pretrained(sys.argv[1])"
    python(code + "; m.save_pretrained(sys.argv[2])", name, tmp_path / "hub")
    config = transformers.AutoConfig.from_pretrained(tmp_path / "hub")

    def digests(found):
        return {key: (dtype, shape, hash(data)) for key, (dtype, shape, data) in found.items()}

    def train(rank):
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hub")
        engine = ds.start(
            model, [{"params": list(model.parameters()), "lr": 1e-5}], ds.config_for(3, "fp32")
        )
        for step in range(2):
            engine.backward(engine(tokens + rank + step, labels=tokens + rank + step).loss)
            engine.step()
        engine.save_checkpoint(str(path))
        engine.eval()
        with torch.no_grad():
            return digests(ds.truth_of(engine)), bits(engine(tokens).logits)

    def resume(_):
        model = transformers.AutoModelForCausalLM.from_config(config)
        mesh = init_device_mesh("cpu", (2,))
        for part in (*model.transformer.h, model):
            fully_shard(part, mesh=mesh)
        state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
        step = sk.load(path, state).step
        found = snapshot(state)
        groups = found.pop("groups")
        model(tokens, labels=tokens).loss.backward()
        state["optimizer"].step()
        return (
            digests(found),
            step,
            groups,
            {int(s["step"]) for s in state["optimizer"].state.values()},
        )

    truth, logits = run_ranks(3, train, timeout=300)[0]
    found, step, groups, counts = run_ranks(2, resume, timeout=300)[0]
    assert len(truth) == 3 * 76
    assert not [name for name in truth if found[name] != truth[name]]
    assert (step, groups, counts) == (2, [(1e-5, (0.9, 0.999))], {3})

    cli(
        "convert",
        path,
        tmp_path / "out",
        "--to",
        "hf",
        "--config",
        tmp_path / "hub",
        "--max-shard-size",
        "200MB",
    )
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert bits(exported(tokens).logits) == logits

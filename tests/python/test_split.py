"""convert and verify with --split, and conversions that are interrupted."""

import json
import os
import re
import shutil
import signal
import subprocess

import pytest
import safetensors.torch
import torch
from helpers import PROGRAM, cli, cli_json, data_files, eventually, flip_bit

import shardkeep as sk

FORMATS = ["shardkeep", "safetensors", "torch", "dcp", "hf", "deepspeed-universal", "megatron"]
FORMATS += ["paddle-unified", "paddle-dist"]
IN_STINTS = ("--max-memory", "2MiB")  # Of 8 MiB.


def weights(seed=0):
    random = torch.Generator().manual_seed(seed)
    shapes = {"a": (2311, 2048), "b": (5,), "c": (1024, 3001), "d": (701, 2048)}
    return {name: torch.rand(shape, generator=random) for name, shape in shapes.items()}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("split") / "source"
    sk.save(path, {"model": weights()})
    return path


def start(rank, size, *args):
    """One task, as srun starts it."""
    env = {k: v for k, v in os.environ.items() if k not in ("RANK", "WORLD_SIZE")}
    env |= {"SLURM_PROCID": str(rank), "SLURM_NTASKS": str(size)}
    command = [PROGRAM, *map(str, args), "--split"]
    return subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(tasks, status=0):
    outputs = [task.communicate(timeout=100)[0] for task in tasks]
    assert [task.returncode for task in tasks] == [status] * len(tasks), outputs
    return outputs


def srun(size, *args, status=0):
    return finish([start(rank, size, *args) for rank in range(size)], status)


def contents(folder):
    """Native names differ in their attempt, and so does the manifest that has them."""
    files = (f for f in folder.rglob("*") if f.is_file() and f.name != "manifest.json")
    return {
        re.sub(r"\.[0-9a-f]{12}-0", "", str(file.relative_to(folder))): hash(file.read_bytes())
        for file in files
    }


def interrupt(source, target, *options, by=signal.SIGKILL):
    """Ends a conversion that has a receipt for some of its work, and has not published it."""
    command = [PROGRAM, "convert", source, target, *IN_STINTS, *options]
    for _ in range(50):
        shutil.rmtree(target.parent, ignore_errors=True)
        target.parent.mkdir()
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            while process.poll() is None and not receipts(target.parent):
                continue
            process.send_signal(by)
            said = process.communicate()[1]
        if receipts(target.parent) and all(
            ".shardkeep-" in str(f) for f in target.parent.rglob("*") if f.is_file()
        ):
            return process.returncode, said
    pytest.fail("each conversion ended before it could be interrupted")


def receipts(folder):
    try:
        return [file for file in folder.rglob("receipt-*") if file.stat().st_size]
    except FileNotFoundError:
        return []


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize("to", FORMATS)
def test_split_and_resumed_conversions_give_the_bytes_of_one_process(source, tmp_path, to):
    one, split, resumed = (tmp_path / name / "out" for name in ("one", "split", "resumed"))
    options = ("--to", to, "--allow", "no-guide")
    cli("convert", source, one, *options)
    expected = contents(one.parent)

    said = srun(3, "convert", source, split, *options)
    assert "wrote" in said[0]
    assert said[1:] == ["", ""]
    assert contents(split.parent) == expected
    assert [path.name for path in split.parent.iterdir()] == ["out"]

    interrupt(source, resumed, *options)
    assert "resuming" in cli("convert", source, resumed, *options)
    assert contents(resumed.parent) == expected


def test_ranks_resume_what_one_process_has_left_at_sigterm(source, tmp_path):
    target = tmp_path / "to/out.pt"
    status, said = interrupt(source, target, by=signal.SIGTERM)
    assert status == 130
    assert "run the same command again to resume" in said
    assert "resuming" in srun(2, "convert", source, target)[0]
    torch.testing.assert_close(torch.load(target)["model"], weights(), rtol=0, atol=0)
    cli("verify", target)


def test_a_draft_of_other_options_is_not_resumed(source, tmp_path):
    target = tmp_path / "to/out.safetensors"
    interrupt(source, target, "--dtype", "fp16")
    assert "starting anew" in cli("convert", source, target, "--dtype", "bf16")
    assert torch.equal(safetensors.torch.load_file(target)["model/a"], weights()["a"].bfloat16())
    assert list(target.parent.iterdir()) == [target]


def test_a_source_that_has_changed_in_place_is_not_resumed(tmp_path):
    source, target = tmp_path / "in.safetensors", tmp_path / "to/out"
    safetensors.torch.save_file(weights(), source)
    interrupt(source, target)
    before = source.stat()
    flip_bit(source, 5000)
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "starting anew" in cli("convert", source, target)
    cli("diff", source, target)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("change", [None, "adapter_model.safetensors", "adapter_config.json"])
def test_a_merge_is_resumed_unless_its_adapter_has_changed(tmp_path, change):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    one, resumed = tmp_path / "one/out", tmp_path / "resumed/out"
    sk.save(base, {"model": {f"{name}.weight": tensor for name, tensor in weights().items()}})
    adapter.mkdir()
    factors = {"a.lora_A.weight": torch.rand(2, 2048), "a.lora_B.weight": torch.rand(2311, 2)}
    safetensors.torch.save_file(factors, adapter / "adapter_model.safetensors")
    config = '{"peft_type": "LORA", "r": 2, "lora_alpha": 4}'
    (adapter / "adapter_config.json").write_text(config)
    options = ["--to", "hf", "--merge-adapter", "--base", base]
    interrupt(adapter, resumed, *options)
    if change == "adapter_config.json":
        (adapter / change).write_text(config.replace("4", "6"))
    elif change:
        flip_bit(adapter / change, 5000)
    assert ("resuming" in cli("convert", adapter, resumed, *options)) == (change is None)
    cli("convert", adapter, one, *options)
    assert contents(resumed.parent) == contents(one.parent)


def test_a_crc_is_checked_although_no_rank_and_no_run_reads_all_that_it_covers(tmp_path):
    source, target = tmp_path / "in.pt", tmp_path / "to/out.safetensors"
    torch.save({"w": torch.ones(9_000_000)}, source)
    assert "wrote" in srun(3, "convert", source, tmp_path / "sound.safetensors")[0]
    flip_bit(source, 1_000_000)
    assert all("fail their CRC" in said for said in srun(3, "convert", source, target, status=2))
    assert not target.exists()
    interrupt(source, target)
    assert re.search("(?s)resuming.*fail their CRC", cli("convert", source, target, status=2))
    assert not list(target.parent.iterdir())


def test_a_dead_rank_is_named_and_the_next_launch_ignores_what_it_has_left(source, tmp_path):
    words = ("convert", source, tmp_path / "out")
    for victim in (0, 1):
        tasks = [start(rank, 3, *words, "--timeout", 4) for rank in (0, 1)]
        eventually(lambda victim=victim: len(list(tmp_path.glob(".*/*/1.said-0"))) > victim)
        for task in tasks if victim == 0 else [tasks.pop()]:
            task.kill()
            task.communicate()
    said = finish([*tasks, start(2, 3, *words, "--timeout", 60)], status=2)
    assert all("no sign of life from rank 1 for 4 s" in text for text in said)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("present", "absent"), [(0, 1), (1, 0)])
def test_a_rank_that_never_comes_is_named(source, present, absent, tmp_path):
    task = start(present, 2, "verify", source, "--meet", tmp_path, "--timeout", 1)
    assert f"rank {absent} did not come" in finish([task], status=2)[0]


def test_ranks_that_fail_or_disagree_are_named(source, tmp_path):
    target = tmp_path / "to/out"
    tasks = [start(0, 2, "convert", source, target), start(1, 2, "convert", "/nowhere", target)]
    assert "rank 1 failed: '/nowhere' does not exist" in finish(tasks, status=2)[0]
    tasks = [
        start(rank, 2, "convert", source, target, "--dtype", dtype)
        for rank, dtype in enumerate(["fp16", "bf16"])
    ]
    assert all("rank 0 and rank 1 differ" in said for said in finish(tasks, status=2))
    assert not list(target.parent.iterdir())


@pytest.mark.parametrize("to", ["shardkeep", "torch", "dcp"])
def test_every_rank_has_the_verdict_of_one_process(source, tmp_path, to):
    path = tmp_path / "out"
    cli("convert", source, path, "--to", to)
    assert "is valid" in srun(3, "verify", path, "--finite")[0]
    file = max((f for f in tmp_path.rglob("*") if f.is_file()), key=lambda f: f.stat().st_size)
    for share in (0.95, 0.1):
        flip_bit(file, int(file.stat().st_size * share))
        said = srun(3, "verify", path, "--json", status=1)
        assert json.loads(said[0]) == cli_json("verify", path, status=1)
    os.truncate(file, 1000)
    assert json.loads(srun(3, "verify", path, "--json", status=1)[0])["whole"] is False
    assert [found.name for found in tmp_path.iterdir()] == ["out"]


def test_what_only_the_last_rank_finds_counts(path):
    sk.save(path, {"a": torch.ones(99_000), "b": torch.full((99_000,), torch.nan), "c": 1})
    assert "'b' is not finite" in srun(2, "verify", path, "--finite", status=1)[0]
    data_files(path)[0].unlink()
    assert "is missing" in srun(2, "verify", path, status=1)[0]


def test_wrong_usage(source, tmp_path, monkeypatch):
    for name in ("RANK", "WORLD_SIZE", "SLURM_PROCID"):
        monkeypatch.delenv(name, raising=False)
    assert "torchrun --no-python" in cli("verify", source, "--split", status=2)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "2")
    assert "RANK is 2, but WORLD_SIZE is 2" in cli("verify", source, "--split", status=2)
    assert "is valid" in cli("verify", source)
    said = cli("convert", source, tmp_path / "out", "--split", "--dry-run", status=2)
    assert "excludes" in said

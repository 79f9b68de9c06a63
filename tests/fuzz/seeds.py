"""Writes the inputs from which `make fuzz` starts, with the real PyTorch, DeepSpeed and Paddle."""

import argparse
import collections
import io
import json
import pathlib
import shutil
import sys
import tempfile
import zipfile

sys.path.insert(0, str(pathlib.Path(__file__).parents[1] / "python"))
sys.path.insert(0, str(pathlib.Path(__file__).parents[2] / "bench"))

import megatron_jobs
import numpy as np
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import with_deepspeed as ds
from foreign import trained
from helpers import ROOT, cli, run_ranks
from paddlenlp_jobs import job
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torchao.optim.subclass_8bit import OptimState8bit

import shardkeep as sk


def saved(state, **options):
    buffer = io.BytesIO()
    torch.save(state, buffer, **options)
    return buffer.getvalue()


def pickle_in(data):
    archive = zipfile.ZipFile(io.BytesIO(data))
    return archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl")))


def states():
    base, model = torch.randn(4, 4), torch.nn.Linear(2, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), torch.tensor(0.1), momentum=0.9)
    model.weight.sum().backward()
    optimizer.step()
    yield {"module.a": base.t(), "module.b": base[1, ::2], "module.c": torch.nn.Parameter(base)}
    yield {
        "state_dict": model.state_dict(),
        "optimizer_states": [optimizer.state_dict()],
        "step": 3,
    }
    yield [model, np.arange(6).reshape(2, 3), np.float32(1), argparse.Namespace(w=base)]
    yield {1: {2**70, b"\xff"}, "x": (1j, range(3), collections.deque([1]), pathlib.Path("a"))}
    yield {"y": [base.shape, base.device, base.dtype, collections.Counter("a"), bytearray(2)]}
    yield {"blocks": OptimState8bit.zeros((2, 4), block_size=4)}


def native(folder):
    def work(rank):
        flat = sk.FlatShard(np.zeros(5), (3, 3), 5 * rank)
        sk.save(folder, {"f": flat, "w": np.ones(3), "own": sk.PerRank([np.ones(1), rank]), "v": 1})

    run_ranks(2, work)
    manifest = (folder / "manifest.json").read_bytes().rpartition(b',"checksum"')[0]
    return manifest + b"\0" + next(folder.glob("*index*")).read_bytes()


def records():
    """For the three weights of that target."""
    stacked = ["reshape", ["cat", ["b.0", ["zeros", "b.1", [2, 3, 4]]], 0], [2, 2, 12]]
    views = [
        {"for": ["0", "1"], "tensors": {"c.{n}": ["permute", "b.{n}", [2, 0, 1]]}},
        {"tensors": {"d": ["slice", stacked, 2, 3, 6], "e": ["cat", ["a", "b.1"], 1]}},
    ]
    shapes = {name: [2, 3, 4] for name in ("a", "b.0", "b.1")}
    yield {"class": "C", "shapes": shapes, "to_files": views, "fp32": {"float16": ["a"]}}
    yield {"shapes": shapes, "ties": {"b.1": "b.0"}, "unsaved": ["a"], "config_keys": {"k": 1}}
    adapter = {"name": "x", "config": '{"r": 3}', "is_active": True, "to_file": views}
    yield {"adapters": [adapter], "names": list(shapes), "to_base": views, "prefix": ""}


def save_dtensors(rank, folder):
    mesh = init_device_mesh("cpu", (2,))
    model = fully_shard(torch.nn.Linear(2, 3), mesh=mesh)
    model.register_buffer("own", torch.tensor([rank]))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    weights = model.state_dict()
    weights["sharded"] = sharded_tensor.ones(ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"]), 3)
    blocks = OptimState8bit.zeros((2, 4), block_size=4)
    weights["blocks"] = DTensor.from_local(blocks, mesh, [Shard(0)])
    extra = {"lr_scheduler": {"last_epoch": 1}, "rng": torch.tensor([rank])}
    states = {"model": weights, "optim": optimizer.state_dict(), "extra_state": extra}
    for kind, state in states.items():
        torch.save(state, folder / f"{kind}_world_size_2_rank_{rank}.pt")


def write_examples(examples, scratch):
    (examples / "dtensors").mkdir()
    run_ranks(2, save_dtensors, examples / "dtensors")
    for stage, ep in ((0, None), (2, 2), (3, None)):
        ds.save(scratch / str(stage), 2, ds.config_for(stage), ep=ep, truth=lambda _: {})
        shutil.move(scratch / f"{stage}/global_step2", examples / f"zero{stage}")
    state = trained(named=True)
    dcp.save(
        {key: part.state_dict() for key, part in state.items()}, checkpoint_id=examples / "dcp"
    )
    cli("convert", examples / "dcp", examples / "hf", "--to", "hf", "--max-shard-size", "3KB")


def write_megatrons_examples(examples, scratch):
    """Its optimizer's buffers have no names."""
    formats = ("dp_reshardable", "dp_zero_gather_scatter")

    def work(job):
        job.train(1)
        for sharding in formats:
            job.save_as_megatron(scratch / sharding, sharding)

    megatron_jobs.Setup(dp=2, settings=(("num_layers", 1),)).run(work)
    for sharding in formats:
        shutil.move(scratch / sharding / "iter_0000001", examples / sharding)


def write_paddles_examples(examples, scratch):
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    job("make_model", scratch / "llama", "Llama", num_attention_heads=2, **sizes)
    sharded = {"ranks": 2, "sharding": "stage1", "sharding_parallel_degree": 2}
    split = sharded | {"sharding_parallel_config": "split_param", "amp_master_grad": True}
    split |= {"bf16": True, "fp16_opt_level": "O2"}
    for name, options in {
        "quantized": sharded | {"ckpt_quant_stage": "O2"},
        "unmerged": split | {"unified_checkpoint_config": "ignore_merge_optimizer"},
        "ranks": split | {"unified_checkpoint": False, "save_sharded_model": True},
    }.items():
        job("train", scratch / "llama", scratch / name, **options)
        shutil.move(scratch / name / "checkpoint-2", examples / name)
    job("save_distributed", examples / "distributed", dtype="bfloat16")


def main(out, scratch):
    torch.set_num_threads(1)
    examples = out / "examples"
    examples.mkdir(parents=True)
    write_examples(examples, scratch)
    write_megatrons_examples(examples, scratch)
    write_paddles_examples(examples, scratch)
    seeds = collections.defaultdict(list, manifest=[native(scratch / "native")])
    for i, folder in enumerate(sorted(examples.iterdir())):
        for j, file in enumerate(sorted(folder.iterdir())):
            data = file.read_bytes()
            if file.suffix != ".distcp":
                seeds["folder"].append(
                    bytes([i, j]) + (pickle_in(data) if file.suffix == ".pt" else data)
                )
    for state in states():
        seeds["pickle"] += [pickle_in(saved(state, pickle_protocol=p)) for p in (2, 5)]
    torch.serialization.set_crc32_options(False)
    for state in states():
        seeds["zip"] += [saved(state, _use_new_zipfile_serialization=z) for z in (True, False)]
    cli("convert", scratch / "native", scratch / "own.safetensors")
    seeds["safetensors"].append((scratch / "own.safetensors").read_bytes())
    notes = {"b": "a", "DCP_SHARDING_INFO": '{"a": {"saved_offsets": [0]}}'}
    seeds["safetensors"].append(
        safetensors.torch.save({"a": torch.ones(3), "e": torch.ones(0, 2)}, notes)
    )
    own = (ROOT / "tests/cpp/small_megatron.h").read_bytes().split(b'R"(')[1].split(b')";')[0]
    seeds["guide"] = [own, b"split *.up ranges=0:4|4:12 view=-1,3\nsplit re:.*qkv default size=20"]
    seeds["guide"] += [file.read_bytes() for file in sorted(ROOT.glob("guides/*"))]
    value = {"NaN": [float("nan"), None, -float("inf")], '"\\': 10**30, "t": {"$tuple": [0.5, "é"]}}
    seeds["json"] = [json.dumps(value).encode(), json.dumps(value, indent=2).encode("utf-8-sig")]
    seeds["record"] = [json.dumps(record).encode() for record in records()]
    for target, inputs in seeds.items():
        (out / target).mkdir()
        for number, data in enumerate(inputs):
            (out / target / f"seed-{number}").write_bytes(data)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(pathlib.Path(sys.argv[1]), pathlib.Path(temporary))

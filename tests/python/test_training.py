"""Real training under each parallel layout: save, then resume in new processes."""

import random

import numpy as np
import pytest
import safetensors
import torch
import torch.distributed as dist
from helpers import bits, cli, data_files, differing, run_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardkeep as sk

WORDS, WIDTH, HIDDEN = 7, 6, 10  # Uneven over 3 and 4 ranks.


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.norm, self.drop = nn.BatchNorm1d(WIDTH), nn.Dropout(0.3)
        self.gate = nn.Parameter(torch.randn(3, WIDTH))  # Empty on the fourth rank.

    def forward(self, x):
        return self.drop(self.norm(x + self.down(self.up(x).relu()))) * self.gate.sum(0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleDict({str(i): Block() for i in range(2)})
        self.blocks["0"].down.bias.requires_grad_(False)
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, x):
        x = x if self.embed is None else self.embed(x)
        for block in self.blocks.values():
            x = block(x)
        return x if self.head is None else self.head(x)


def tensor_parallel(model, mesh):
    for block in model.blocks.values():
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})


def sharded(model, mesh):
    for block in model.blocks.values():
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)


class Job:
    def __init__(self, layout, seed, optimizer="AdamW"):
        rank, size = dist.get_rank(), dist.get_world_size()
        torch.manual_seed(seed)
        self.model = model = self.wrapped = Model()
        self.schedule, data_rank = None, rank
        if layout == "ddp":
            self.wrapped = nn.parallel.DistributedDataParallel(model)
        elif layout == "fsdp":
            sharded(model, init_device_mesh("cpu", (size,)))
        elif layout == "hsdp":
            sharded(model, init_device_mesh("cpu", (2, size // 2), mesh_dim_names=("r", "s")))
        elif layout == "tp":
            tensor_parallel(model, init_device_mesh("cpu", (size,)))
            data_rank = 0
        elif layout == "fsdp+tp":
            mesh = init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("dp", "tp"))
            tensor_parallel(model, mesh["tp"])
            sharded(model, mesh["dp"])
            data_rank = rank // 2
        elif layout == "pipeline":
            del model.blocks[str(1 - rank)]
            setattr(model, "embed" if rank else "head", None)
            hidden = torch.zeros(4, WIDTH, requires_grad=True)
            ends = (
                torch.zeros(4, dtype=torch.long),
                hidden,
                torch.zeros(4, WORDS, requires_grad=True),
            )
            stage = PipelineStage(model, rank, 2, torch.device("cpu"), ends[rank], ends[rank + 1])
            self.schedule = ScheduleGPipe(stage, 2, nn.functional.cross_entropy)
        trained = [p for p in model.parameters() if p.requires_grad]
        groups = [{"params": [p for p in trained if p.ndim == 2], "weight_decay": 0.1}]
        groups.append({"params": [p for p in trained if p.ndim != 2], "weight_decay": 0.0})
        self.optimizer = getattr(torch.optim, optimizer)(groups, lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.5)
        self.state = {"model": self.wrapped, "optimizer": self.optimizer, "rng": sk.RNG()}
        self.state["scheduler"] = self.scheduler
        for set_seed in (torch.manual_seed, np.random.seed, random.seed):
            set_seed(100 * seed + data_rank)

    def step(self):
        words = torch.from_numpy(np.random.randint(0, WORDS, 8))
        labels = (words + random.randrange(3)) % WORDS
        if self.schedule is None:
            nn.functional.cross_entropy(self.wrapped(words), labels).backward()
        elif dist.get_rank() == 0:
            self.schedule.step(words)
        else:
            self.schedule.step(target=labels)
        if self.schedule is not None:  # The two stages keep their copies of the tied weight equal.
            dist.all_reduce((self.model.embed or self.model.head).weight.grad)
        self.optimizer.step(), self.scheduler.step(), self.optimizer.zero_grad()

    def contents(self):
        """All of the state, through PyTorch alone, under the names that Shardkeep should give."""
        found = {f"model/{name}": bits(t) for name, t in self.model.state_dict().items()}
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            for key, slot in self.optimizer.state.get(parameter, {}).items():
                found[f"optimizer/{name}/{key}"] = bits(slot)
                assert not slot.ndim or isinstance(slot, DTensor) == isinstance(parameter, DTensor)
        found["rates"] = [(g["lr"], g["weight_decay"]) for g in self.optimizer.param_groups]
        return found | {"scheduler": self.scheduler.state_dict()}


def run(_, layout, path, seed, steps, optimizer="AdamW"):
    """Returns the step that it resumed from, and the contents at that step and each later one."""
    job = Job(layout, seed, optimizer)
    with sk.Checkpointer(path, keep=2) as ckpt:
        done = ckpt.restore(job.state)
        history = {done or 0: job.contents()}
        for step in range((done or 0) + 1, steps + 1):
            job.step()
            ckpt.save(step, job.state)
            history[step] = job.contents()
    return done, history


def run_without_saving(_, layout, steps, optimizer):
    job = Job(layout, 1, optimizer)
    return {step: (job.step(), job.contents())[1] for step in range(1, steps + 1)}


LAYOUTS = [("plain", 1), ("ddp", 2), ("fsdp", 4), ("hsdp", 4), ("tp", 2), ("fsdp+tp", 4)]
LAYOUTS += [("pipeline", 2), ("fsdp", 3)]


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize(
    ("layout", "size", "optimizer"),
    [(*layout, "AdamW") for layout in LAYOUTS]
    + [("ddp", 2, "Adafactor")]
    + [("fsdp", 2, name) for name in ("NAdam", "ASGD", "Adagrad")],
)
def test_a_resumed_run_is_bit_equal_to_an_unbroken_one(path, layout, size, optimizer):
    unbroken = run_ranks(size, run_without_saving, layout, 6, optimizer)
    run_ranks(size, run, layout, path, 1, 3, optimizer)
    for rank, (done, history) in enumerate(run_ranks(size, run, layout, path, 2, 6, optimizer)):
        assert done == 3
        for step in range(3, 7):
            assert differing(history[step], unbroken[rank][step]) == [], (rank, step)


def slow_unless(layout, quick):
    return () if layout in quick else pytest.mark.slow


SAVERS = [
    pytest.param(layout, id=layout[0], marks=slow_unless(layout, [("fsdp+tp", 4), ("pipeline", 2)]))
    for layout in LAYOUTS[:-1]
]
LOADERS = [
    pytest.param(*layout, marks=slow_unless(layout, [("plain", 1), ("tp", 2), ("fsdp", 3)]))
    for layout in LAYOUTS
]


@pytest.fixture(scope="module", params=SAVERS)
def trained(request, tmp_path_factory):
    """A run's folder, and each rank's contents at its last step."""
    path = tmp_path_factory.mktemp("run")
    results = run_ranks(request.param[1], run, request.param[0], path, 1, 2)
    return path, [history[2] for _, history in results]


def lowest_ranks(contents):
    return {key: value for own in reversed(contents) for key, value in own.items()}


def resume(_, layout, path):
    job = Job(layout, 2)
    assert sk.load(path, job.state).step == 2
    contents = job.contents()
    job.step()  # The slots are laid out as the optimizer needs them.
    return contents


@pytest.mark.parametrize(("layout", "size"), LOADERS)
def test_every_layout_loads_what_every_other_saved(trained, layout, size):
    path, saved = trained
    for rank, found in enumerate(run_ranks(size, resume, layout, path)):
        # Statistics of BatchNorm are a rank's own if it has some, and else the lowest rank's.
        expected = lowest_ranks(saved) | (saved[rank] if size == len(saved) else {})
        if layout == "pipeline":
            others = ("embed", "blocks.0") if rank else ("head", "blocks.1")
            expected = {k: v for k, v in expected.items() if not any(o in k for o in others)}
        assert differing(found, expected) == []


def test_the_files_and_the_export_are_what_the_reference_library_reads(trained, tmp_path):
    path, saved = trained
    expected = {key: value for key, value in lowest_ranks(saved).items() if "/" in key}
    cli("convert", path, tmp_path / "all.safetensors")
    with safetensors.safe_open(tmp_path / "all.safetensors", "pt") as export:
        whole = {key: export.get_tensor(key) for key in export.keys()}  # noqa: SIM118
    # Slots of a tied weight go under its first name, unless pipeline stages saved both.
    assert all("optimizer/head" in key for key in expected.keys() - whole.keys())
    assert differing({k: bits(t) for k, t in whole.items()}, {k: expected[k] for k in whole}) == []
    for file in data_files(path / "step-000000002"):
        with safetensors.safe_open(file, "pt") as pieces:
            for key in pieces.keys():  # noqa: SIM118
                name, _, box = key.partition("/@")
                index = [slice(*map(int, r.split(":"))) for r in box[1:-1].split(",") if r]
                if "running_" not in name:
                    assert bits(pieces.get_tensor(key)) == bits(whole[name][tuple(index)]), key
    cli("convert", path, tmp_path / "copy")
    cli("diff", path, tmp_path / "copy")
    cli("verify", tmp_path / "copy")

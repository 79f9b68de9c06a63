"""FSDP1 and ZeroRedundancyOptimizer, against what PyTorch itself gathers of them."""

import pytest
import torch
import torch.distributed as dist
from foreign import contents
from helpers import bits, differing, run_ranks
from test_training import WORDS, Model, sharded
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy
from torch.distributed.optim import ZeroRedundancyOptimizer

import shardkeep as sk

FSDP1 = {
    "flat": {},
    "original": {"use_orig_params": True},
    "gradients": {"use_orig_params": True, "sharding_strategy": ShardingStrategy.SHARD_GRAD_OP},
    "unsharded": {"use_orig_params": True, "sharding_strategy": ShardingStrategy.NO_SHARD},
    "hybrid": {"sharding_strategy": ShardingStrategy.HYBRID_SHARD},
    "mixed": {"mixed_precision": MixedPrecision(torch.bfloat16, torch.float32)},
}
pytestmark = pytest.mark.filterwarnings("ignore")


class Job:
    def __init__(self, layout, seed):
        torch.manual_seed(seed)
        model, size = Model().requires_grad_(), dist.get_world_size()
        for block in model.blocks.values():
            block.norm = nn.LayerNorm(block.up.in_features)
        model.blocks["0"].up.requires_grad_(False)
        model.register_buffer("table", torch.randint(99, (3,)))
        if layout in FSDP1:
            options = FSDP1[layout] | {"device_id": torch.device("cpu")}
            if layout == "hybrid":
                options["device_mesh"] = init_device_mesh("cpu", (2, 2), mesh_dim_names=("r", "s"))
            model.blocks["0"].up = FullyShardedDataParallel(model.blocks["0"].up, **options)
            model.blocks["1"] = FullyShardedDataParallel(model.blocks["1"], **options)
            model = FullyShardedDataParallel(model, **options)
        elif layout == "fsdp2":
            sharded(model, init_device_mesh("cpu", (size,)))
        else:
            model = nn.parallel.DistributedDataParallel(model)
        groups = [
            {"params": [p for n, p in trained if ("blocks.1" in n) == late], "lr": lr}
            for trained in [[pair for pair in model.named_parameters() if pair[1].requires_grad]]
            for late, lr in ((False, 0.01), (True, 0.02))
        ]
        if layout == "zero":
            self.optimizer = ZeroRedundancyOptimizer(groups, torch.optim.AdamW)
        else:
            self.optimizer = torch.optim.AdamW(groups)
        self.model, self.scheduler = model, torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.9)
        self.state = {"model": model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        self.state["rng"] = sk.RNG()
        torch.manual_seed(10 * seed + dist.get_rank())

    def step(self):
        words = torch.randint(WORDS, (8,))
        loss = nn.functional.cross_entropy(self.model(words).float(), words.flip(0))
        loss.backward()
        self.optimizer.step(), self.scheduler.step(), self.optimizer.zero_grad()
        return loss.item()

    def gathered(self):
        optimizer = self.optimizer
        if isinstance(optimizer, ZeroRedundancyOptimizer):
            for rank in range(dist.get_world_size()):
                optimizer.consolidate_state_dict(rank)
                whole = optimizer.state_dict() if rank == dist.get_rank() else locals().get("whole")
            optimizer = torch.optim.AdamW([{"params": g["params"]} for g in optimizer.param_groups])
            optimizer.load_state_dict(whole)
        options = StateDictOptions(full_state_dict=True)
        weights, slots = get_state_dict(self.model, optimizer, options=options)
        found = {f"model/{name}": bits(tensor) for name, tensor in weights.items()}
        for name, own in slots["state"].items():
            found |= {f"optimizer/{name}/{key}": bits(slot) for key, slot in own.items()}
        return found | {"rates": [group["lr"] for group in self.optimizer.param_groups]}


LAYOUTS = [("flat", 3), ("original", 4), ("gradients", 2), ("unsharded", 2), ("hybrid", 4)]
LAYOUTS += [("mixed", 2), ("zero", 2)]


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize(("layout", "size"), LAYOUTS)
def test_a_resume_is_exact_and_the_checkpoint_is_what_pytorch_gathers(path, layout, size):
    def work(_):
        first = Job(layout, 1)
        first.step(), first.step()
        sk.save(path, first.state)
        saved, unbroken = first.gathered(), [first.step(), first.step(), first.gathered()]
        fresh, used = Job(layout, 2), Job(layout, 3)
        used.step()
        with torch.no_grad():  # FSDP1 keeps the weights that this gathers.
            used.model(torch.arange(WORDS))
        for job in (fresh, used):
            sk.load(path, job.state)
            assert [job.step(), job.step(), job.gathered()] == unbroken
            sk.save(path.with_name("again"), job.state, overwrite=True)
        return saved

    saved = run_ranks(size, work)[0]
    assert differing(contents(path), saved) == ["rates"]


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (("flat", 2), ("original", 3)),
        (("original", 3), ("fsdp2", 2)),
        (("fsdp2", 2), ("flat", 3)),
        (("flat", 3), ("zero", 2)),
        (("zero", 3), ("ddp", 1)),
        (("ddp", 2), ("zero", 4)),
    ],
)
def test_other_layouts_load_it(path, old, new):
    def save(_):
        job = Job(old[0], 1)
        job.step()
        sk.save(path, job.state)
        return job.gathered()

    def load(_):
        job = Job(new[0], 2)
        sk.load(path, job.state)
        found = job.gathered()
        job.step()
        sk.save(path.with_name("next"), job.state)
        return found

    saved = run_ranks(old[1], save)[0]
    assert all(differing(found, saved) == [] for found in run_ranks(new[1], load))


def test_what_fsdp1_cannot_take_is_refused(path):
    def work(_):
        job = Job("ddp", 1)
        job.step()
        next(iter(job.optimizer.state.values()))["step"] += 1
        sk.save(path, job.state)
        flat = Job("flat", 1)
        with pytest.raises(sk.Error, match=r"'step' that differs.*use_orig_params=True"):
            sk.load(path, flat.state)
        with pytest.raises(sk.Error, match="put the FSDP1 model itself into the state"):
            sk.save(path.with_name("other"), {"optimizer": flat.optimizer})

    run_ranks(2, work)


def test_several_models_with_averages_a_scaler_and_compiled_code(path):
    def make(seed):
        torch.manual_seed(seed)
        maker, critic = torch.compile(nn.Linear(3, 3), backend="eager"), nn.Linear(3, 1)
        average = torch.optim.swa_utils.get_ema_multi_avg_fn(0.7)
        return {
            "maker": maker,
            "critic": critic,
            "optimizers": [
                torch.optim.Adam(maker.parameters()),
                torch.optim.Adafactor(critic.parameters()),
            ],
            "ema": torch.optim.swa_utils.AveragedModel(critic, multi_avg_fn=average),
            "scaler": torch.amp.GradScaler("cpu", growth_interval=3),
            "rng": sk.RNG(),
        }

    def train(state, steps):
        scaler = state["scaler"]
        for _ in range(steps):
            scaler.scale(state["critic"](state["maker"](torch.rand(4, 3))).sum()).backward()
            for optimizer in state["optimizers"]:
                scaler.step(optimizer), optimizer.zero_grad()
            scaler.update(), state["ema"].update_parameters(state["critic"])
        models = (state[key].state_dict() for key in ("maker", "critic", "ema"))
        return [bits(x) for own in models for x in own.values()], scaler.state_dict()

    train(first := make(0), 4)
    sk.save(path, first)
    expected = train(first, 4)
    sk.load(path, second := make(1))
    assert train(second, 4) == expected and expected[1]["scale"] == 4 * 65536
    assert "maker/weight" in sk.open(path)

"""Trains with the real DeepSpeed on CPU ranks, saves, and takes the truth from the live engine."""

import contextlib
import itertools
import multiprocessing
import os
import re
import sys
import types

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.checkpoint import ds_to_universal
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from foreign import Net, groups_of
from helpers import bits, run_ranks
from torch.testing._internal.distributed.fake_pg import FakeStore

with contextlib.suppress(ModuleNotFoundError):  # The oldest release has no Muon.
    import deepspeed.runtime.zero.muon.muon_optimizer  # Takes seconds, which each rank would spend.

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would have to be compiled.
# PyTorch computes in fp16 on any processor, if slowly.
type(deepspeed.get_accelerator()).is_fp16_supported = lambda _: True
type(deepspeed.get_accelerator()).supported_dtypes = lambda _: [
    torch.float,
    torch.bfloat16,
    torch.half,
]


class WithExperts(Net):
    def __init__(self, ep):
        super().__init__()
        self.moe = MoE(13, torch.nn.Linear(13, 13), 4, ep, min_capacity=8, use_rts=False)

    def forward(self, tokens):
        return super().forward(tokens) + self.moe(self.embed(tokens))[0].float().square().mean()


def config_for(stage, dtype="bf16", zero=None, **others):
    sizes = {"reduce_bucket_size": 5_000_000, "allgather_bucket_size": 5_000_000}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": stage} | sizes | (zero or {}),
    }
    if dtype != "fp32":
        config[dtype] = {"enabled": True} | ({"initial_scale_power": 4} if dtype == "fp16" else {})
    return config | others


def join():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_SIZE=size)
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)


def engine_for(config, ep=None, seed=0, **options):
    torch.manual_seed(seed)
    model = WithExperts(ep) if ep else Net()
    groups = [group | {"name": str(number)} for number, group in enumerate(groups_of(model))]
    if ep:
        groups = split_params_into_different_moe_groups_for_optimizer(groups)
    return start(model, groups, config, **options)


def train(engine, steps):
    for _ in range(steps):
        tokens = (torch.arange(37) * (dist.get_rank() + engine.global_steps + 1)) % 37
        if isinstance(engine.module, PipelineModule):
            engine.train_batch(itertools.repeat((tokens[None], tokens[None])))
        else:
            engine.backward(engine(tokens))
            engine.step()


def gathered(engine):
    """The master weights and the moments, or else the frozen weights, by DeepSpeed's getters."""
    link_all_groups(engine)
    found = {}
    for name, weight in engine.module.named_parameters():
        if not weight.requires_grad:
            with deepspeed.zero.GatheredParameters(weight):
                found[name] = weight.detach().clone()
            continue
        found[name] = safe_get_full_fp32_param(weight)
        for key in ("exp_avg", "exp_avg_sq"):
            found[f"{name}/{key}"] = safe_get_full_optimizer_state(weight, key)
    return found


class Embedding(torch.nn.Module):
    """Only its table is kept equal across the stages that use it."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(37, 13))
        self.gain = torch.nn.Parameter(torch.rand(13))

    def forward(self, tokens):
        return self.weight[tokens] * self.gain


def pipeline_for(config, stages, seed=0):
    def head(embedding, hidden):
        return (hidden * embedding.gain) @ embedding.weight.t()

    def loss(logits, labels):
        return torch.nn.functional.cross_entropy(logits[0].float(), labels[0])

    join()
    torch.manual_seed(seed)
    layers = [
        TiedLayerSpec("embed", Embedding),
        LayerSpec(torch.nn.Linear, 13, 17),
        torch.tanh,
        LayerSpec(torch.nn.Linear, 17, 13),
        LayerSpec(torch.nn.LayerNorm, 13),
        TiedLayerSpec("embed", Embedding, forward_fn=head),
    ]
    model = PipelineModule(layers, stages, loss_fn=loss, partition_method="uniform")
    return start(model, groups_of(model), config)


def three_dimensional(layers, config, pp, tp):
    """Its steps change only the moments."""
    join()
    topology = PipeModelDataParallelTopology(pp, tp, dist.get_world_size() // (pp * tp))
    model = PipelineModule(
        layers, topology=topology, loss_fn=lambda x, _: x.sum(), partition_method="uniform"
    )
    config = config | {"pipeline": {"pipe_partitioned": False, "grad_partitioned": False}}
    return start(model, [{"params": list(model.parameters()), "lr": 0.0}], config)


def start(model, groups, config, scheduler=None, **options):
    join()
    optimizer = torch.optim.AdamW(groups)
    if scheduler:
        options["lr_scheduler"] = scheduler(optimizer)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config, **options)[0]


def tensor_parallel_grid(tp):
    """What DeepSpeed calls an mpu."""
    ranks = torch.arange(dist.get_world_size()).reshape(-1, tp)
    grid = types.SimpleNamespace()
    for kinds, lists in ((("model", "tensor_model"), ranks), (("data",), ranks.t())):
        group = dist.new_subgroups_by_enumeration(lists.tolist())[0]
        facts = {"group": group, "rank": dist.get_rank(group), "world_size": group.size()}
        for kind, (what, fact) in itertools.product(kinds, facts.items()):
            setattr(grid, f"get_{kind}_parallel_{what}", lambda fact=fact: fact)
    return grid


def to_universal(source, destination):
    sys.argv[1:] = ["--input_folder", str(source), "--output_folder", str(destination)]
    sys.argv += ["--num_extract_workers", "1", "--num_merge_workers", "1"]
    ds_to_universal.main(ds_to_universal.parse_arguments())


def live_truth(engine):
    link_all_groups(engine)
    return truth_of(engine)


def truth_of(engine):
    """The master weights and the moments, of the experts that this rank has."""
    found = {}
    for name, parameter in engine.module.named_parameters():
        if not parameter.requires_grad:
            continue
        label = name
        if expert := re.search(r"deepspeed_experts\.(\d+)", name):
            moe = engine.module.moe
            first = dist.get_rank(moe.deepspeed_moe.ep_group) * moe.num_local_experts
            label = name.replace(expert[0], f"deepspeed_experts.{first + int(expert[1])}")
        found[f"model/{label}"] = bits(safe_get_full_fp32_param(parameter))
        for slot in ("exp_avg", "exp_avg_sq"):
            found[f"optimizer/{label}/{slot}"] = bits(
                safe_get_full_optimizer_state(parameter, slot)
            )
    return found


def link_all_groups(engine):
    """DeepSpeed lets only the first group's slots be read until this is done."""
    wrapper = engine.optimizer
    for number, flat in enumerate(
        getattr(wrapper, "single_partition_of_fp32_groups", None)
        or getattr(wrapper, "fp32_groups_flat_partition", [])
    ):
        lows = getattr(wrapper, "bit16_groups", None) or wrapper.bf16_groups
        deepspeed.utils.lazy_init_hp_params_optimizer_state(
            lows[number], flat, wrapper.optimizer.state
        )


def save(folder, size, config, ep=None, steps=2, truth=truth_of):
    """Returns the truth, and the bits of the module's parameters and buffers before training."""

    def work(rank):
        torch.manual_seed(0)
        model = WithExperts(ep) if ep else Net()
        groups = [group | {"name": str(number)} for number, group in enumerate(groups_of(model))]
        if ep:
            groups = split_params_into_different_moe_groups_for_optimizer(groups)
        constant = {
            "frozen.weight": model.frozen.weight.detach().clone(),
            "seen": model.seen.clone(),
        }
        engine = start(model, groups, config)
        for step in range(steps):
            engine.backward(engine((torch.arange(37) * (rank + step + 1)) % 37))
            engine.step()
        engine.save_checkpoint(str(folder), client_state={"epoch": 5})
        if steps:
            link_all_groups(engine)
        constant["frozen.weight"] = constant["frozen.weight"].to(model.frozen.weight.dtype)
        return truth(engine) | {f"model/{name}": bits(tensor) for name, tensor in constant.items()}

    return {name: value for found in run_ranks(size, work) for name, value in found.items()}


def _save_alone(folder, rank, size, config):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    torch.manual_seed(0)
    model = Net()
    engine = start(model, groups_of(model), config)
    engine.backward(engine(torch.arange(37)))
    engine.step()
    link_all_groups(engine)
    torch.manual_seed(1)
    truth = {}
    for name, fresh in Net().named_parameters():
        if not fresh.requires_grad:
            continue
        parameter = model.get_parameter(name)
        weight, first, second = torch.rand(3, *fresh.shape)
        parameter.data.copy_(weight)
        deepspeed.utils.safe_set_full_fp32_param(parameter, weight)
        truth[f"model/{name}"] = bits(weight)
        for slot, value in (("exp_avg", first), ("exp_avg_sq", second)):
            deepspeed.utils.safe_set_full_optimizer_state(parameter, value, slot)
            truth[f"optimizer/{name}/{slot}"] = bits(value)
    engine.save_checkpoint(str(folder))
    return truth


def save_rank_by_rank(folder, size, config):
    """Stage 1 or 2 on more ranks than fit in memory. No messages pass between them, so each is
    given the same full weights and moments, and DeepSpeed cuts its partition out of those."""
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
        calls = [(folder, rank, size, config) for rank in range(size)]
        return pool.starmap(_save_alone, calls, chunksize=1)[0]

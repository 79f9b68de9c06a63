"""Training by the real megatron-core on CPU ranks, and its state as the ranks have it."""

import copy
import dataclasses
import functools
import multiprocessing
import types

import megatron.core
import megatron_on_cpu
import torch
import torch.distributed as dist
import with_megatron as mc
from families import CONFIGS, NEWER
from helpers import run_ranks
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.layer_wise_optimizer import LayerWiseDistributedOptimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.module import Float16Module

import shardkeep as sk

RELEASE = tuple(map(int, megatron.core.__version__.split(".")[:2]))
LENGTH, SAMPLES = 8, 12
ROWS = 256  # Any tensor-parallel size divides it, so that losses can be compared.


@dataclasses.dataclass(frozen=True)
class Setup:
    family: str = "llama"
    tp: int = 1
    pp: int = 1
    dp: int = 1
    ep: int = 1
    chunks: int | None = None
    whole_experts: bool = False
    dtype: torch.dtype = torch.bfloat16
    distributed: bool = True
    overlap: bool = False  # Of the gathers and reductions, with small buckets.
    bucket_size: int | None = None
    rate: float = 0.01
    dropout: float = 0.0
    rows: int | None = ROWS
    seed: int = 1
    frozen: tuple[str, ...] = ()  # Parts of names.
    settings: tuple = ()  # Pairs, for the model's config.

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def on(self, tp=1, pp=1, dp=1, ep=1, chunks=None, **changes):
        """The same training under another layout, and from other initial weights."""
        return self.but(tp=tp, pp=pp, dp=dp, ep=ep, chunks=chunks, seed=self.seed + 1, **changes)

    @property
    def config(self):
        return (CONFIGS | NEWER)[self.family]()

    def run(self, work):
        """Returns each rank's result of `work(job)`."""

        def main(_):
            mc.start(self.tp, self.pp, self.ep, self.chunks, self.whole_experts)
            try:
                return work(Job(self))
            finally:
                for server in multiprocessing.active_children():  # Megatron's would outlive a rank.
                    server.kill()

        return run_ranks(self.tp * self.pp * self.dp, main, timeout=300)


class Job:
    def __init__(self, setup):
        self.setup, self.rank = setup, dist.get_rank()
        stage = parallel_state.get_pipeline_model_parallel_rank()
        torch.manual_seed(setup.seed + 100 * stage)
        self.cores = [self._core(n) for n in (range(setup.chunks) if setup.chunks else [None])]
        tensor_parallel.model_parallel_cuda_manual_seed(setup.seed + 100 * stage)
        self.model = [self._wrapped(core) for core in self.cores]
        self.optimizer = self.new_optimizer()
        self.scheduler = self.new_scheduler()
        self.state = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}

    def _core(self, chunk):
        setup = self.setup
        settings = {"hidden_dropout": setup.dropout, "attention_dropout": setup.dropout}
        if setup.chunks:  # In one batch, the two messages between two stages would be mixed up.
            settings |= {"overlap_p2p_comm": True, "batch_p2p_comm": False}
        core = mc.model_for(
            setup.config, setup.dtype, chunk, setup.rows, **settings | dict(setup.settings)
        )
        for name, parameter in core.named_parameters():
            parameter.requires_grad = not any(part in name for part in setup.frozen)
        # With experts under tensor parallelism, training mode wants Transformer Engine's norms.
        return core.train(not core.config.num_moe_experts or setup.tp == 1)

    def _wrapped(self, core):
        setup = self.setup
        options = DistributedDataParallelConfig(
            use_distributed_optimizer=setup.distributed,
            grad_reduce_in_fp32=True,
            overlap_grad_reduce=setup.overlap or bool(setup.bucket_size),
            overlap_param_gather=setup.overlap,
            bucket_size=setup.bucket_size or (3000 if setup.overlap else None),
        )
        inner = core if setup.dtype == torch.float32 else Float16Module(core.config, core)
        return DistributedDataParallel(core.config, options, inner)

    def new_optimizer(self, **options):
        setup = self.setup
        config = OptimizerConfig(
            lr=setup.rate,
            min_lr=0.0,
            bf16=setup.dtype == torch.bfloat16,
            fp16=setup.dtype == torch.float16,
            params_dtype=setup.dtype,
            clip_grad=0.0,
            use_distributed_optimizer=setup.distributed,
            initial_loss_scale=64,
            loss_scale_window=2,
            **options,
        )
        return get_megatron_optimizer(config, self.model)

    def new_layer_wise_optimizer(self):
        """Each parameter is stepped by one rank, as for Muon."""
        config = OptimizerConfig(lr=self.setup.rate, min_lr=0.0, clip_grad=0.0)
        chain = get_megatron_optimizer(config, self.model).chained_optimizers
        config.bf16, groups = True, ProcessGroupCollection.use_mpu_process_groups()
        return LayerWiseDistributedOptimizer([one.optimizer for one in chain], config, groups)

    def new_scheduler(self, **options):
        options = {"max_lr": self.setup.rate, "use_checkpoint_opt_param_scheduler": False} | options
        return OptimizerParamScheduler(
            self.optimizer, init_lr=self.setup.rate / 2, min_lr=0.0, lr_warmup_steps=2,
            lr_decay_steps=20, lr_decay_style="cosine", start_wd=0.0, end_wd=0.1, wd_incr_steps=20,
            wd_incr_style="linear", **options,
        )  # fmt: skip

    def _forward(self, batches, model):
        tokens = next(batches)
        mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
        output = model(tokens[:, :-1], torch.arange(LENGTH)[None], mask)

        def loss_of(logits):
            logits = logits[0, :, : self.setup.config.vocab_size].float()
            loss = torch.nn.functional.cross_entropy(logits, tokens[0, 1:])
            return loss, {"loss": loss.item()}

        return output, loss_of

    def step(self):
        """Returns the loss, on every rank. The data follows from the scheduler's count."""
        generator = torch.Generator().manual_seed(self.scheduler.num_steps)
        tokens = torch.randint(40, (SAMPLES, 1, LENGTH + 1), generator=generator)
        own = tokens[parallel_state.get_data_parallel_rank() :: self.setup.dp]
        for chunk, core in zip(self.model, self.cores, strict=True):
            chunk.zero_grad_buffer()
            core.config.finalize_model_grads_func = finalize_model_grads
            core.config.grad_scale_func = self.optimizer.scale_loss
            core.config.no_sync_func = (
                [c.no_sync for c in self.model] if self.setup.chunks else chunk.no_sync
            )
        self.optimizer.zero_grad()
        losses = get_forward_backward_func()(
            forward_step_func=self._forward,
            data_iterator=[iter(own) for _ in self.model],
            model=self.model,
            num_microbatches=len(own),
            seq_length=LENGTH,
            micro_batch_size=1,
        )
        for part in self.optimizer.chained_optimizers:
            assert not part.prepare_grads()
            part.step_with_ready_grads()
        if isinstance(self.optimizer, LayerWiseDistributedOptimizer):
            for owner, weights in enumerate(self.optimizer.dp_cp_params_list):
                for weight in weights:  # Its own gather is uneven, which gloo cannot do.
                    dist.broadcast(weight.data, owner)
        self.scheduler.step(1)
        total = torch.tensor(sum(one["loss"] for one in losses), dtype=torch.float64)
        dist.all_reduce(total)
        return total.item() / SAMPLES / self.setup.tp

    def train(self, steps):
        return [self.step() for _ in range(steps)]

    def sharded_state(self, sharding, is_loading=False, **metadata):
        """As Megatron-LM's generate_state_dict makes it."""
        metadata |= {"distrib_optim_sharding_type": sharding, "chained_optim_avoid_prefix": True}
        keys = ["model"] if len(self.cores) == 1 else [f"model{n}" for n in range(len(self.cores))]
        chunks = (core.sharded_state_dict(metadata=metadata) for core in self.cores)
        state = dict(zip(keys, chunks, strict=True))
        state["optimizer"] = self.optimizer.sharded_state_dict(state, is_loading, metadata=metadata)
        return state

    def own_state(self):
        arguments = mc.arguments_for(self.setup.config)
        arguments.bf16 = self.setup.dtype == torch.bfloat16
        return {
            "args": types.SimpleNamespace(**vars(arguments)),
            "checkpoint_version": 3.0,
            "iteration": self.scheduler.num_steps,
            "opt_param_scheduler": self.scheduler.state_dict(),
        }

    def save_as_megatron(self, folder, sharding):
        """`sharding` is a format of the optimizer in torch_dist, or "torch" for a file per rank."""
        if self.setup.overlap:
            for chunk in self.model:
                chunk.start_param_sync(force_sync=True)
        folder = folder / f"iter_{self.scheduler.num_steps:07}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder.parent / "latest_checkpointed_iteration.txt").write_text(
            str(self.scheduler.num_steps)
        )
        dist.barrier()
        if sharding != "torch":
            mc.dist_checkpointing.save(self.sharded_state(sharding) | self.own_state(), str(folder))
            return
        folder /= mc.folder_of_rank()
        state = self.own_state() | {"optimizer": self.optimizer.state_dict()}
        for number, core in enumerate(self.cores):
            state[f"model{number if self.setup.chunks else ''}"] = (
                core.state_dict_for_save_checkpoint()
            )
        if mc.saves_a_file():
            folder.mkdir(exist_ok=True)
            torch.save(state, folder / "model_optim_rng.pt")
        self.optimizer.save_parameter_state(str(folder / "distrib_optim.pt"))

    def load_as_megatron(self, folder, strict):
        """As Megatron-LM's load_checkpoint does it."""
        metadata = mc.dist_checkpointing.load_content_metadata(str(folder))
        megatron_on_cpu.let_megatron_load()
        wanted = self.sharded_state(metadata.get("distrib_optim_sharding_type"), True, **metadata)
        state = mc.dist_checkpointing.load(wanted, str(folder), strict=strict)
        for key, core in zip(wanted, self.cores, strict=False):
            core.load_state_dict(state[key])
        self.optimizer.load_state_dict(state["optimizer"])
        self.scheduler.load_state_dict(state["opt_param_scheduler"])

    def _stepped(self):
        """Each parameter, the first element that this rank steps, and its master and state."""
        for part in self.optimizer.chained_optimizers:
            inner = part.optimizer
            for parameter in (p for core in self.cores for p in core.parameters()):
                master = vars(parameter).get("main_param", parameter)
                if not self.setup.distributed:
                    if any(master is p for group in inner.param_groups for p in group["params"]):
                        yield parameter, 0, {"master": master, **inner.state.get(master, {})}
                elif parameter in part.model_param_gbuf_map:
                    start = part._get_model_param_range_map(parameter)["param"].start
                    state = part._get_main_param_and_optimizer_states(parameter)
                    yield parameter, start, {"master": state.pop("param"), **state}

    def pieces(self):
        """Whole tensors under Megatron's keys, with NaN where this rank has nothing."""
        entries = [x for core in self.cores for x in core.sharded_state_dict().values()]
        by_id = {id(entry.data): entry for entry in entries}
        wholes = {}
        for parameter, start, state in self._stepped():
            for kind, values in state.items():
                local = torch.full((parameter.numel(),), torch.nan)
                if kind == "step":
                    local[:] = values
                else:
                    local[start : start + values.numel()] = values.detach().view(-1)
                entry = copy.copy(by_id[id(parameter)])
                entry.data = local.view(parameter.shape)
                for one in entry.build() if hasattr(entry, "build") else [entry]:
                    whole = wholes.setdefault(
                        (one.key, kind), torch.full(one.global_shape, torch.nan)
                    )
                    shape = (1,) * one.prepend_axis_num + one.local_shape
                    box = zip(one.global_offset, shape, strict=True)
                    whole[tuple(slice(at, at + size) for at, size in box)] = one.data
        return wholes


def joined(pieces):
    """The ranks' `pieces` as whole tensors, under the names of a checkpoint."""
    named = {}
    for key, kind in {key for own in pieces for key in own}:
        whole = functools.reduce(
            torch.fmax, (own[key, kind] for own in pieces if (key, kind) in own)
        )
        stacks = {key: whole}
        if ".layers." in key and not key.split(".layers.")[1][0].isdigit():
            stacks = {key.replace(".layers.", f".layers.{n}."): x for n, x in enumerate(whole)}
        if ".experts.experts." in key:
            stacks = {
                name.replace(".experts.experts.", f".experts.local_experts.{n}."): x
                for name, experts in stacks.items()
                for n, x in enumerate(experts)
            }
        for name, tensor in stacks.items():
            if tensor.isnan().all():  # Its layer is frozen.
                continue
            assert not tensor.isnan().any()
            label = f"model/{name}" if kind == "master" else f"optimizer/{name}/{kind}"
            named[label] = tensor.max() if kind == "step" else tensor
    return named


def differing(expected, found):
    assert expected
    return [k for k, x in expected.items() if k not in found or not torch.equal(x, found[k])]


def stored(path, **options):
    """A checkpoint's tensors and steps, with the norms under the names of the sharded keys."""
    checkpoint = sk.open(path, **options)
    found = {
        k: torch.tensor(x[...].astype("float32"))
        for k, x in checkpoint.items()
        if "@" not in k and k.startswith(("model/", "optimizer/"))
    }
    values = checkpoint.plain_values().items()
    found |= {name: torch.tensor(float(x)) for name, x in values if name.endswith("/step")}
    keys = {
        "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
        "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
    }
    for old, new in keys.items():
        found |= {name.replace(old, new): tensor for name, tensor in found.items()}
    return found

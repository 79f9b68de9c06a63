"""Lightning's strategies on CPU ranks, and the whole state of a Trainer under each of them.

Lightning allows FSDPStrategy and DeepSpeedStrategy only on GPUs. The two subclasses here lift that
check and choose the CPU as the device, so the real FSDP and the real engine train over gloo.
"""

import contextlib
import functools
import logging
from logging.handlers import BufferingHandler
from unittest import mock

import torch
import torch.distributed as dist
import with_deepspeed
from helpers import bits
from lightning.pytorch import Callback, strategies
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp import _optim_utils as fsdp_optimizers
from torch.distributed.fsdp import _state_dict_utils as fsdp_state_dicts
from torch.distributed.fsdp._flat_param import FlatParamHandle
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader
from with_lightning import ModelCheckpoint, Task, loader_of, trainer_of

MOMENTS = ("exp_avg", "exp_avg_sq")


class Fsdp(strategies.FSDPStrategy):
    def setup_environment(self):
        """It runs in forked ranks, so these patches reach no other test."""
        FullyShardedDataParallel.__init__ = _wrap_on_cpu
        FlatParamHandle.to_cpu = lambda _: contextlib.nullcontext()  # It frees what is on a CPU.
        fsdp_optimizers._unflatten_orig_param_states = _copy_moments
        super().setup_environment()


def _copy_moments(*arguments, _own=fsdp_optimizers._unflatten_orig_param_states):
    """FSDP gathers each moment into one buffer, and counts on `cpu()` to copy it from there."""
    _own(*arguments[:-1], cpu_offload=False)


def _wrap_on_cpu(wrapper, *arguments, _own=FullyShardedDataParallel.__init__, **options):
    _own(wrapper, *arguments, **options | {"device_id": torch.device("cpu")})


class DeepSpeed(strategies.DeepSpeedStrategy):
    root_device = torch.device("cpu", 0)  # Lightning gives DeepSpeed the index.

    def setup_environment(self):
        self.set_world_ranks()
        with_deepspeed.join()


def _deepspeed(stage, **options):
    sizes = {"allgather_bucket_size": 10_000, "reduce_bucket_size": 10_000}
    strategy = DeepSpeed(stage=stage, logging_level=logging.ERROR, **sizes, **options)
    strategy.config["zero_force_ds_cpu_optimizer"] = False  # It would have to be compiled.
    if stage == 3:  # Or it would keep such small weights whole.
        strategy.config["zero_optimization"]["stage3_param_persistence_threshold"] = 12
    return strategy


LINEAR = {"auto_wrap_policy": {torch.nn.Linear}}
STRATEGIES = {
    "single": lambda: "auto",
    "ddp": lambda: "ddp",
    "model_parallel": lambda: strategies.ModelParallelStrategy(dist.get_world_size(), 1),
    "fsdp": lambda: Fsdp(**LINEAR),
    "fsdp_root": Fsdp,
    "fsdp_flat": lambda: Fsdp(use_orig_params=False, **LINEAR),
    "fsdp_sharded_files": lambda: Fsdp(state_dict_type="sharded", **LINEAR),
    "zero1": lambda: _deepspeed(1),
    "zero2": lambda: _deepspeed(2),
    "zero3": lambda: _deepspeed(3),
    "zero2_offload": lambda: _deepspeed(2, offload_optimizer=True),
    "zero3_offload": lambda: _deepspeed(3, offload_optimizer=True, offload_parameters=True),
}


class ShardableTask(Task):
    """It has the one scheduler that DeepSpeed allows, and may have a frozen layer."""

    def __init__(self, watch=None, dropout=0.3, scores=None, frozen=0):
        """`frozen` is the seed of the first layer, which is then not trained."""
        super().__init__(watch, dropout, scores)
        if frozen:
            self.pretrain(frozen).requires_grad_(False)
        self.net.forward = functools.partial(self._cast, self.net.forward)
        self.outputs = []  # Of the network, at each validation.

    def _cast(self, forward, inputs):
        dtypes = {"bf16": torch.bfloat16, "16": torch.float16, "32": torch.float32}
        return forward(inputs.to(dtypes[self.trainer.precision.partition("-")[0]]))

    def configure_optimizers(self):
        optimizers, schedulers = super().configure_optimizers()
        return optimizers, schedulers[:1]

    def validation_step(self, batch):
        super().validation_step(batch)
        self.test_step(batch)

    def test_step(self, batch):
        self.outputs.append(bits(self.net(torch.eye(3))))

    def on_save_checkpoint(self, checkpoint):
        super().on_save_checkpoint(checkpoint)
        assert "net.3.weight" in checkpoint["state_dict"] or self.global_rank


def state_of(trainer):
    """The master weights and the moments, gathered by each framework's own means."""
    model, (optimizer,) = trainer.strategy.model, trainer.optimizers
    found = {"rate": optimizer.param_groups[0]["lr"], "step": trainer.global_step}
    if isinstance(trainer.strategy, DeepSpeed):
        return found | {k: bits(x.float()) for k, x in with_deepspeed.gathered(model).items()}
    if isinstance(trainer.strategy, Fsdp):
        weights = model.state_dict()
        moments = FullyShardedDataParallel.optim_state_dict(model, optimizer)["state"]
    else:
        # After a validation, FSDP2's root has the weights that it has gathered.
        getattr(trainer.lightning_module.net, "reshard", lambda: None)()
        weights = dict(trainer.lightning_module.named_parameters())
        moments = {k: optimizer.state[x] for k, x in weights.items() if x in optimizer.state}
    found |= {name: bits(weight) for name, weight in weights.items()}
    return found | {f"{k}/{x}": bits(own[x]) for k, own in moments.items() for x in MOMENTS}


class Witness(Callback):
    """Notes the whole state after each step, and the one that a resumed job begins with."""

    def __init__(self, file):
        self._file = file

    def _note(self, trainer, label):
        state = state_of(trainer)
        if trainer.is_global_zero:
            torch.save(state, f"{self._file}.{label}")

    def on_train_start(self, trainer, task):
        if trainer.global_step:
            self._note(trainer, f"resumed{trainer.global_step}")

    def on_train_batch_end(self, trainer, *_):
        if not trainer.fit_loop._should_accumulate():
            self._note(trainer, f"after{trainer.global_step}")


@contextlib.contextmanager
def no_gather():
    """Fails if FSDP, a DTensor or ZeRO 3 is asked for whole weights."""

    def fail(*_, **__):
        raise AssertionError("the weights were gathered")

    names = [(fsdp_state_dicts, "_enter_unshard_params_ctx"), (DTensor, "full_tensor")]
    names += [(with_deepspeed.deepspeed.zero.GatheredParameters, "__enter__")]
    with contextlib.ExitStack() as stack:
        for holder, name in names:
            stack.enter_context(mock.patch.object(holder, name, fail))
        yield


def trainer_for(path, strategy, *callbacks, **options):
    return trainer_of(path, *callbacks, strategy=STRATEGIES[strategy](), **options)


def fit(watch, path, strategy, seed, *, length=40, size=2, data="shuffled", **options):
    torch.manual_seed(seed)
    task = ShardableTask(watch, options.pop("dropout", 0.3), frozen=options.pop("frozen", 0))
    torch.manual_seed(10 * seed + dist.get_rank())
    callbacks = [options.pop("saving", lambda: ModelCheckpoint(snapshot_steps=1))()]
    callbacks += [make() for make in options.pop("callbacks", ())]
    is_witnessed = options.pop("witness", False)
    callbacks += [Witness(path)] if is_witnessed else []
    named = options.pop("ckpt_path", None)
    trainer = trainer_for(path, strategy, *callbacks, **{"accumulate_grad_batches": 2} | options)
    logging.getLogger("shardkeep").addHandler(log := BufferingHandler(100))
    with contextlib.nullcontext() if is_witnessed or named else no_gather():
        trainer.fit(task, loader_of(data, length, size), DataLoader(range(4)), ckpt_path=named)
    last = {"events": task.events, "output": task.outputs[-1:], "random": torch.rand(()).item()}
    return state_of(trainer) | last | {"log": [record.getMessage() for record in log.buffer]}

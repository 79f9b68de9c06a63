"""Runs Megatron-LM's real `pretrain` on CPU ranks. It needs a release whose wheel has that."""

import json
import os
import signal
import sys

import megatron_on_cpu
import torch
import torch.distributed as dist
from helpers import run_ranks
from megatron.core import parallel_state
from megatron.core.enums import ModelType
from megatron.training import argument_utils, arguments, global_vars, initialize, training

import shardkeep.megatron

LENGTH = 8
MODEL = f"""
    --num-layers 4 --hidden-size 32 --ffn-hidden-size 24 --num-attention-heads 8
    --group-query-attention --num-query-groups 2 --swiglu --normalization RMSNorm
    --disable-bias-linear --untie-embeddings-and-output-weights --position-embedding-type rope
    --norm-epsilon 1e-6 --seq-length {LENGTH} --max-position-embeddings 16
    --tokenizer-type NullTokenizer --vocab-size 131
"""
TRAINING = """
    --micro-batch-size 1 --global-batch-size 6 --train-iters 8 --lr 0.01 --min-lr 0.001
    --lr-warmup-iters 2 --lr-decay-style cosine --clip-grad 0 --bf16 --use-distributed-optimizer
    --hidden-dropout 0 --attention-dropout 0 --eval-iters 0 --eval-interval 100 --log-interval 100
    --num-workers 0 --mock-data --dataloader-type single
"""
ON_CPU = """
    --distributed-backend gloo --transformer-impl local --use-cpu-initialization
    --no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-bias-swiglu-fusion
    --no-bias-dropout-fusion --no-rope-fusion --no-persist-layer-norm --rerun-mode disabled
"""


class Tokens(torch.utils.data.Dataset):
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        return torch.randint(40, (LENGTH + 1,), generator=torch.Generator().manual_seed(index))


def datasets(*_, **__):
    return Tokens(), None, None


datasets.is_distributed = True


def forward_for(log, dies_after, step_now):
    """Each sample's loss goes into `log`. All ranks are killed as they begin a later step."""

    def forward(batches, model):
        if dies_after is not None and step_now() >= dies_after:
            os.kill(os.getpid(), signal.SIGKILL)
        tokens = next(batches)
        mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
        output = model(tokens[:, :-1], torch.arange(LENGTH)[None], mask, labels=tokens[:, 1:])

        def loss_of(losses):
            if parallel_state.get_tensor_model_parallel_rank() == 0:
                with open(log, "a") as file:
                    file.write(
                        json.dumps([step_now() + 1, tokens.tolist(), losses.mean().item()]) + "\n"
                    )
            return losses.mean(), {"loss": losses.mean().detach()}

        return output, loss_of

    return forward


def stand_in():
    megatron_on_cpu.stand_in_for_cuda()
    megatron_on_cpu.stand_in_for_a_device()
    megatron_on_cpu.let_megatron_load()
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"


def note_fsdp_state(folder):
    """At each save, a rank writes its own masters and moments, and the number of its model part."""
    save = training.save_checkpoint

    def noting(step, model, optimizer, *arguments, **options):
        part = parallel_state.get_tensor_model_parallel_rank()
        state = {}
        model[0].state_dict()  # It puts the masters in the parameters' places.
        for one in getattr(optimizer, "chained_optimizers", [optimizer]):
            for master in (p for group in one.optimizer.param_groups for p in group["params"]):
                name = one._param_name(master).replace("module.", "")
                for kind, tensor in {
                    "master": master,
                    **one.optimizer.state.get(master, {}),
                }.items():
                    if kind != "step":
                        state[name, kind, part] = tensor.to_local().detach().flatten().clone()
        torch.save(state, folder / f"live{dist.get_rank()}")
        save(step, model, optimizer, *arguments, **options)

    training.save_checkpoint = noting


def pretrain(size, log, flags, *, dies_after=None, options=None, ends_saving_early=False):
    """With `options` of None, Megatron saves and loads by itself."""

    def work(_):
        stand_in()
        if "--use-megatron-fsdp" in flags:
            del os.environ["CUDA_DEVICE_MAX_CONNECTIONS"]
            megatron_on_cpu.stand_in_for_fsdp()
            note_fsdp_state(log.parent)
        initialize._compile_dependencies = lambda: None
        training.set_jit_fusion_options = training.warmup_training_kernels = lambda *_, **__: None
        sys.argv = ["pretrain_gpt.py", *f"{MODEL} {TRAINING} {ON_CPU} {flags}".split()]
        if options is not None:
            shardkeep.megatron.install(**options)
        if ends_saving_early:  # As release 0.16 does, before it saves the last step.
            finalize = training.maybe_finalize_async_save
            training.maybe_finalize_async_save = lambda blocking, **_: finalize(blocking, blocking)
        given = arguments.parse_and_validate_args()
        model = argument_utils.gpt_config_from_args(given)
        config = argument_utils.pretrain_cfg_container_from_args(given, model)
        global_vars.set_run_config(config)
        forward = forward_for(log, dies_after, lambda: global_vars.get_train_state().iteration)
        try:
            training.pretrain(config, datasets, ModelType.encoder_or_decoder, forward)
        except SystemExit as stop:
            assert not stop.code

    run_ranks(size, work, may_die=range(size) if dies_after else (), timeout=120)
    return losses_in(log)


def losses_in(log):
    """For each step, the loss of each sample."""
    steps = {}
    for line in log.read_text().splitlines() if log.exists() else ():
        step, tokens, loss = json.loads(line)
        steps.setdefault(step, {})[str(tokens)] = loss
    log.unlink(missing_ok=True)
    return steps

"""Runs Megatron-Bridge's real `pretrain` on CPU ranks. Packages that it only imports are stubs."""

import dataclasses
import importlib.abc
import importlib.machinery
import importlib.util
import logging
import sys
import types

import torch
import with_megatron_lm as lm
from helpers import run_ranks

import shardkeep.megatron

ONLY_IMPORTED = (
    "transformer_engine",
    "modelopt",
    "diffusers",
    "datasets",
    "hydra",
    "fla",
    "peft",
    "PIL",
    "torch.utils.tensorboard",
)


class Stub(types.ModuleType):
    __path__ = ()

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        kind = type(name, (), {"__init__": lambda *_, **__: None})
        setattr(self, name, kind if name[0].isupper() else Stub(f"{self.__name__}.{name}"))
        return getattr(self, name)

    def __call__(self, *arguments, **_):
        return arguments[0] if arguments and callable(arguments[0]) else self


class Stubs(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, *_):
        is_stub = f"{name}.".startswith(tuple(f"{one}." for one in ONLY_IMPORTED))
        return importlib.machinery.ModuleSpec(name, self) if is_stub else None

    def create_module(self, spec):
        return Stub(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.insert(0, Stubs())
for below in ("", ".models", ".models.conversion"):  # They would import every model.
    package = f"megatron.bridge{below}"
    sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
logging.disable(logging.INFO)
from megatron.bridge.models.gpt_provider import GPTModelProvider, local_layer_spec  # noqa: E402
from megatron.bridge.models.t5_provider import T5ModelProvider  # noqa: E402

vars(sys.modules["megatron.bridge.models"]).update(
    GPTModelProvider=GPTModelProvider, T5ModelProvider=T5ModelProvider
)
from megatron.bridge.training import config as configs  # noqa: E402
from megatron.bridge.training import initialize, setup, train  # noqa: E402
from megatron.bridge.training.pretrain import pretrain as bridge_pretrain  # noqa: E402


@dataclasses.dataclass
class Data(configs.DatasetProvider):
    seq_length: int = lm.LENGTH

    def build_datasets(self, context):
        return lm.datasets()


def config_for(tp, pp, dropout, rate, exit_interval, checkpoint):
    return configs.ConfigContainer(
        model=GPTModelProvider(
            num_layers=4, hidden_size=32, ffn_hidden_size=24, num_attention_heads=8,
            num_query_groups=2, gated_linear_unit=True, activation_func=torch.nn.functional.silu,
            normalization="RMSNorm", add_bias_linear=False, position_embedding_type="rope",
            share_embeddings_and_output_weights=False, layernorm_epsilon=1e-6, seq_length=lm.LENGTH,
            hidden_dropout=dropout, attention_dropout=0.0, bf16=True, params_dtype=torch.bfloat16,
            pipeline_dtype=torch.bfloat16, tensor_model_parallel_size=tp,
            pipeline_model_parallel_size=pp, transformer_layer_spec=local_layer_spec,
            transformer_impl="local", use_cpu_initialization=True, persist_layer_norm=False,
            gradient_accumulation_fusion=False, masked_softmax_fusion=False,
            cross_entropy_loss_fusion=False, apply_rope_fusion=False,
        ),
        train=configs.TrainingConfig(
            micro_batch_size=1, global_batch_size=6, train_iters=8, exit_interval=exit_interval
        ),
        validation=configs.ValidationConfig(eval_iters=0, eval_interval=100),
        optimizer=configs.OptimizerConfig(
            lr=rate, min_lr=rate / 10, clip_grad=0.0, bf16=True, params_dtype=torch.bfloat16,
            use_distributed_optimizer=True,
        ),
        ddp=configs.DistributedDataParallelConfig(use_distributed_optimizer=True),
        scheduler=configs.SchedulerConfig(
            lr_decay_style="cosine", lr_warmup_iters=2, start_weight_decay=0.1, end_weight_decay=0.1
        ),
        dataset=Data(dataloader_type="single", num_workers=0, persistent_workers=False),
        logger=configs.LoggerConfig(log_interval=100),
        tokenizer=configs.TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=131),
        checkpoint=configs.CheckpointConfig(**checkpoint),
        dist=configs.DistributedInitConfig(distributed_backend="gloo"),
    )  # fmt: skip


def pretrain(
    size,
    log,
    *,
    tp=1,
    pp=1,
    dropout=0.0,
    rate=0.01,
    exit_interval=None,
    dies_after=None,
    options=None,
    **checkpoint,
):
    """With `options` of None, Bridge saves and loads by itself."""

    def work(_):
        lm.stand_in()
        initialize.compile_helpers = initialize._bind_cuda_context_on_autograd_worker = lambda: None
        setup.set_jit_fusion_options = lambda *_: None
        train.get_tensor_shapes_adjust_fn_for_distillation = lambda *_, **__: None
        config = config_for(tp, pp, dropout, rate, exit_interval, checkpoint)
        if options is not None:
            shardkeep.megatron.install_in_bridge(config, **options)

        def forward(state, batches, model, return_schedule_plan=False):
            return lm.forward_for(log, dies_after, lambda: state.train_state.step)(batches, model)

        try:
            bridge_pretrain(config, forward)
        except SystemExit as stop:
            assert not stop.code

    run_ranks(size, work, may_die=range(size) if dies_after else (), timeout=120)
    return lm.losses_in(log)

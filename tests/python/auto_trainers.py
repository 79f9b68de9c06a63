"""PaddleNLP's real AutoTrainer with its Llama on meshes, and fleet's Trainer with that model."""

import importlib
import os
import subprocess
import sys

import numpy as np
from paddle_ranks import die_together, paddle, paddlenlp
from paddle_states import let_fleet_run_on_a_cpu, tensors_of

from shardkeep._storage.program import PROGRAM
from shardkeep.paddlenlp import Checkpointing


def samples(count):
    """The first token of each is its number."""
    return [dict.fromkeys(("input_ids", "labels"), np.arange(n, n + 6) % 48) for n in range(count)]


def let_auto_trainer_be_imported():
    """From Paddle 3.2 on, the modules that it imports have other names."""
    if not hasattr(paddle.distributed, "flex_checkpoint"):
        return

    def index_on(mesh, axis, rank):  # Paddle's own fails under numpy 2.4.
        places = np.argwhere(mesh.mesh == rank)
        return int(places[0][mesh.dim_names.index(axis)]) if len(places) else -1

    paddle.distributed.ProcessMesh.get_rank_by_dim_and_process_id = index_on
    for part in ("", ".load_state_dict", ".metadata", ".utils"):
        moved = importlib.import_module(f"paddle.distributed.flex_checkpoint.dcp{part}")
        sys.modules[f"paddle.distributed.checkpoint{part}"] = moved


def let_meshes_run_on_a_cpu():
    """Stands in for a reduce-scatter, and for the move to a GPU within load_state_dict."""
    dist, reshard = paddle.distributed, paddle.distributed.reshard

    def by_all_reduce(tensor, mesh, placements):
        if any(placement.is_partial() for placement in tensor.placements):
            summed = [dist.Replicate() if p.is_partial() else p for p in tensor.placements]
            tensor = reshard(tensor, mesh, summed)
        return reshard(tensor, mesh, placements)

    dist.reshard = by_all_reduce
    paddle.Tensor.cuda = lambda tensor: tensor


def let_graphs_run_on_a_cpu():
    """A static graph's groups insist on NCCL, and get gloo. Its barriers are left out."""
    core, rank = paddle.base.core, paddle.distributed.get_rank()

    def instantiate(group):
        if not group._is_instantiate and group.id and group.nranks > 1 and rank in group.ranks:
            port = int(os.environ["PADDLE_MASTER"].split(":")[1]) % 1000 * 3 + 15_000 + group.id
            store = core.TCPStore("127.0.0.1", port, rank == group.ranks[0], 0)
            place = (str(group.id), group.local_rank(rank), group.nranks)
            core.CommContextManager.create_gloo_comm_context(store, *place)
        group._is_instantiate = True

    paddle.distributed.auto_parallel.static.process_group.ProcessGroup.instantiate = instantiate
    reshard = core.reshard
    core.reshard = lambda tensor, layout: (
        reshard(tensor, layout) if tensor._is_initialized() else tensor
    )
    sys.modules["paddle._legacy_C_ops"].barrier = lambda *_: None


def let_the_loader_begin_again():
    """Under Paddle 3.1, the stock trainer would fail at its second epoch."""
    kind = paddle.distributed.auto_parallel.api.ShardDataloader
    take = kind.__next__

    def take_or_reset(loader):
        try:
            return take(loader)
        except StopIteration:
            loader.iter = None
            raise

    kind.__next__ = take_or_reset


def is_here(tensor):
    return not tensor.is_dist() or paddle.distributed.get_rank() in tensor.process_mesh.process_ids


class WithoutForward:
    """The CPU build has no 16-bit matmul, and crashes at any tensor of another stage's mesh.

    So the gradient of each weight is that weight, after dropout.
    """

    def _split_batches_for_accumulation(self, inputs):
        return [inputs] * self.args.gradient_accumulation_steps

    def training_step(self, model, _inputs):
        total = 0.0
        for weight in filter(is_here, self.model.parameters()):
            kept = paddle.nn.functional.dropout(weight.astype("float32"), self.dropout)
            (kept.square().sum() / 2).backward()
            total += float(np.square(weight.astype("float32").numpy()).sum())
        return total if self.args.enable_auto_parallel else paddle.to_tensor(total)

    def _load_from_checkpoint(self, checkpoint=None):
        """The stock trainer would make its optimizer's state by a step on all meshes."""
        if self.args.enable_auto_parallel:
            block = paddle.static.default_main_program().global_block()
            self.optimizer._create_accumulators(block, filter(is_here, self.model.parameters()))
        super()._load_from_checkpoint(checkpoint)

    def optimizer_step(self):
        """Adds the state that a step on a device makes for the parameters of other meshes."""
        super().optimizer_step()
        others = [
            p for p in self.model.parameters() if not is_here(p) and p.dtype.name == "FLOAT32"
        ]
        block = paddle.static.default_main_program().global_block()
        self.optimizer._inner_opt._create_accumulators(block, others)


class WithoutSteps:
    """The CPU build can make such a static graph, but not run it."""

    def training_step(self, _model, _inputs):
        return 0.0


def _sum_of_squares(model, tokens):
    total = tokens.astype("float32").mean()
    for weight in model.parameters():
        total = total + weight.astype("float32").square().sum()
    return total


def _loss(_criterion, total, labels):
    return total + labels.astype("float32").mean()


def stand_ins_for(arguments, model, halves):
    stages = [option.value for option in arguments.sharding]
    if not (halves or arguments.pipeline_parallel_degree > 1):
        needs_one = bool(stages) if arguments.to_static else stages == ["stage3"]
        if not needs_one:
            return ()
    if arguments.to_static and halves:
        llama = sys.modules[type(model).__module__]
        type(model).forward, llama.LlamaPretrainingCriterion3DAuto.forward = _sum_of_squares, _loss
    return (WithoutSteps if arguments.to_static else WithoutForward,)


def trainer_for(folder, steps, *, auto=True, ours=True, seed=0, dropout=0.2, **settings):
    let_fleet_run_on_a_cpu()
    let_auto_trainer_be_imported()
    let_meshes_run_on_a_cpu()
    let_graphs_run_on_a_cpu()
    count, halves = settings.pop("count", 12), settings.pop("halves", False)
    has_buffer = settings.pop("buffer", False)
    shape = {"fuse_attention_qkv": (fused := settings.pop("fused", False))}
    shape |= {"fuse_attention_ffn": fused, "num_hidden_layers": settings.pop("layers", 2)}
    shape |= settings.pop("config", {})
    own = ("snapshot_steps", "checkpointer", "callbacks")
    options = {key: settings.pop(key) for key in own if key in settings}
    usual = {"gradient_accumulation_steps": 2, "save_steps": 100, "learning_rate": 0.01}
    usual |= {"lr_scheduler_type": "constant_with_warmup", "warmup_steps": 4}
    usual |= {"per_device_train_batch_size": 1, "logging_steps": 2, "max_grad_norm": 0}
    if auto:
        base = importlib.import_module("paddlenlp.trainer.auto_trainer").AutoTrainer
        kind = paddlenlp.trainer.auto_training_args.AutoTrainingArguments
        kind.pipeline_schedule_mode = "1F1B"  # It leaves this field to the script.
    else:
        base, kind = paddlenlp.trainer.Trainer, paddlenlp.trainer.TrainingArguments
    arguments = kind(
        str(folder),
        device="cpu",
        do_train=True,
        enable_auto_parallel=auto,
        max_steps=steps,
        report_to=["none"],
        disable_tqdm=True,
        fp16_opt_level="O2" if halves else "O1",
        **usual | settings,
    )
    config = paddlenlp.transformers.LlamaConfig(
        vocab_size=48,
        hidden_size=16,
        intermediate_size=24,
        num_attention_heads=2,
        tensor_parallel_degree=arguments.tensor_parallel_degree,
        tensor_parallel_rank=arguments.tensor_parallel_rank,
        pipeline_parallel_degree=arguments.pipeline_parallel_degree,
        **shape,
    )
    paddle.seed(seed)
    paddle.set_default_dtype(halves or "float32")
    if auto:
        llama = importlib.import_module("paddlenlp.transformers.llama.modeling_auto")
        if arguments.use_intermediate_api:
            with paddle.LazyGuard():
                model = paddlenlp.transformers.LlamaForCausalLMNet(config)
        else:
            model = llama.LlamaForCausalLM3DAuto(config)
        options["criterion"] = llama.LlamaPretrainingCriterion3DAuto(config)
    else:
        model = paddlenlp.transformers.LlamaForCausalLM(config)
    paddle.set_default_dtype("float32")
    if has_buffer:
        mesh = paddle.distributed.fleet.auto.get_mesh()
        placements = [paddle.distributed.Replicate()] * mesh.ndim
        model.register_buffer("scale", paddle.distributed.shard_tensor([2.0], mesh, placements))
    if dropout:
        model.llama.norm.register_forward_post_hook(
            lambda layer, _, hidden: paddle.nn.functional.dropout(
                hidden, dropout, training=layer.training
            )
        )
    bases = (Checkpointing,) * ours + stand_ins_for(arguments, model, halves) + (base,)
    if not ours:
        let_the_loader_begin_again()
    data = {"train_dataset": samples(count), "eval_dataset": samples(2)}
    return type("Trainer", bases, {"dropout": dropout})(
        model=model, args=arguments, **data, **options
    )


def state_of(trainer):
    """The whole tensors that this rank has a part of, read without Shardkeep."""
    weights = trainer.model.state_dict()
    if not trainer.args.to_static:
        found = tensors_of(trainer.model, trainer.optimizer)
    else:
        found = {(k, "weight"): v for k, v in trainer.model_wrapped.state_dict("param").items()}
        for key, tensor in trainer.model_wrapped.state_dict("opt").items():
            for name, weight in weights.items():
                if key.startswith(f"{weight.name}_"):
                    kind = key.removeprefix(f"{weight.name}_").removeprefix("fp32_master_0")
                    found[name, kind.removeprefix("_").removesuffix("_0") or "master"] = tensor
    keys = sorted(key for key in found if key[0] in weights and is_here(weights[key[0]]))
    return {key: found[key].numpy().tobytes() for key in keys}


class Seen(dict):
    """What a job has done: its state at the `start` and the `end`, its `batches` and its `log`."""


def train(_, folder, steps, settings, resume=None, die_at=None):
    seen = Seen(batches=[])

    class Watcher(paddlenlp.trainer.TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            if state.global_step and settings.get("ours", True):
                seen["start"] = state_of(trainer)

        def on_load_data_end(self, args, state, control, inputs, **_):
            tokens = inputs["input_ids"]
            if is_here(tokens):
                own = tokens._local_value() if tokens.is_dist() else tokens
                seen["batches"].append((state.global_step, own[:, 0].tolist()))

        def on_step_begin(self, args, state, control, **_):
            if state.global_step == die_at:
                die_together()

    trainer = trainer_for(folder, steps, **settings)
    trainer.add_callback(Watcher())
    output = trainer.train(resume)
    assert steps in (output.global_step, -1)
    seen |= {"epoch": trainer.state.epoch, "rate": trainer.optimizer.get_lr()}
    losses = [(e["step"], e["loss"]) for e in trainer.state.log_history if "loss" in e]
    return seen | {"end": state_of(trainer), "log": losses, "loss": output.training_loss}


def whole(by_rank, when="end"):
    found = {}
    for seen in by_rank:
        assert all(found.setdefault(key, bits) == bits for key, bits in seen[when].items())
    return found


def convert(source, destination, *options, to="paddle-dist", only="!rng"):
    chosen = ["--only", only] if only else []
    command = [PROGRAM, "convert", source, destination, "--to", to, *chosen, *options]
    return subprocess.run(command, capture_output=True, text=True, check=False)

"""A small GPT-2 for the real Trainer."""

import contextlib
import os

import accelerate
import peft
import torch
import torch.distributed as dist
import transformers
from helpers import bits, differing
from resuming import tensors_of
from torch.distributed.fsdp import FullyShardedDataParallel, _optim_utils
from torch.distributed.fsdp._flat_param import FlatParamHandle

from shardkeep.transformers import Checkpointing

IS_OLDER = transformers.__version__.startswith("4.")
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def model_of(seed, dropout=0.2, lora=False):
    torch.manual_seed(0 if lora else seed)
    rates = {f"{place}_pdrop": dropout for place in ("resid", "embd", "attn")}
    sizes = {"vocab_size": 130, "n_positions": 6, "n_embd": 12, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
    if not lora:
        return model
    torch.manual_seed(seed)
    config = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, lora_dropout=dropout)
    return peft.get_peft_model(model, config)


def samples(length):
    """The first token of each is its number."""
    rows = (torch.tensor([n, n % 2, 1, 2, 3, 4]) for n in range(length))
    return [{"input_ids": row, "labels": row} for row in rows]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(samples(40))


def masking(rows):
    """It draws random numbers as it loads, as the collator for masked language models does."""
    batch = transformers.default_data_collator(rows)
    batch["input_ids"][:, -1] = torch.randint(5, (len(rows),))
    return batch


def shard_on_the_cpu():
    """Accelerate turns FSDP on only for accelerators, though its code for FSDP2 runs anywhere."""
    state, initialize = (
        accelerate.state.AcceleratorState,
        accelerate.state.AcceleratorState.__init__,
    )

    def as_on_a_gpu(self, *arguments, fsdp_plugin=None, **options):
        initialize(self, *arguments, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = accelerate.DistributedType.FSDP, fsdp_plugin
            accelerate.PartialState._shared_state["distributed_type"] = self.distributed_type

    state.__init__ = as_on_a_gpu
    # FSDP1 counts on a move to the CPU to make a copy.
    FlatParamHandle.to_cpu = lambda _: contextlib.nullcontext()
    unflatten = _optim_utils._unflatten_orig_param_states
    _optim_utils._unflatten_orig_param_states = lambda *given: unflatten(*given[:-1], False)
    os.environ.update(ACCELERATE_USE_FSDP="true", ACCELERATE_TORCH_DEVICE="cpu")


def zero_config(stage, offload):
    import with_deepspeed

    with_deepspeed.join()
    if IS_OLDER:  # DeepSpeed drops empty groups under its scheduler, which older PyTorch allows.
        torch.optim.lr_scheduler.zip = lambda *sequences, **_: zip(*sequences, strict=False)
    places = ("offload_optimizer", "offload_param")[: offload * (stage - 1)]
    zero = {place: {"device": "cpu"} for place in places} | {
        "stage3_param_persistence_threshold": 20
    }
    automatic = (
        "train_micro_batch_size_per_gpu",
        "gradient_accumulation_steps",
        "gradient_clipping",
    )
    config = with_deepspeed.config_for(stage, "fp32", zero, zero_force_ds_cpu_optimizer=False)
    return config | dict.fromkeys(automatic, "auto")


def _whole(tensor):
    return bits(tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor)


def state_of(model, optimizer):
    """Weights and moments, gathered by the frameworks' own means and named alike under all."""
    if hasattr(model, "zero_optimization_stage"):
        import with_deepspeed

        found, groups = with_deepspeed.gathered(model), model.optimizer.param_groups
    else:
        is_fsdp1 = isinstance(model, FullyShardedDataParallel)
        inner = getattr(optimizer, "optimizer", optimizer)
        model = model.module if type(model).__name__ == "DistributedDataParallel" else model
        if is_fsdp1:
            weights, moments = (
                model.state_dict(),
                FullyShardedDataParallel.optim_state_dict(model, inner)["state"],
            )
            weights = {
                name: weights[name] for name in weights if not name.endswith("lm_head.weight")
            }
        else:
            weights = dict(model.named_parameters())
            moments = {name: inner.state.get(weight, {}) for name, weight in weights.items()}
        found, groups = dict(weights), inner.param_groups
        for name, own in moments.items():
            found |= {f"{name}/{key}": own[key] for key in own if key != "step"}
    return {name: _whole(x) for name, x in found.items()} | {"rate": groups[0]["lr"]}


def check_final(folder, expected, lora):
    if lora:
        final = peft.PeftModel.from_pretrained(model_of(0), folder)
    else:
        final = transformers.AutoModelForCausalLM.from_pretrained(folder)
    weights = {name: bits(weight) for name, weight in final.named_parameters()}
    assert differing(weights, {name: expected[name] for name in weights}) == []


class Watched(transformers.Trainer):
    watch = None
    scores = None

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        if self.watch and model.training:
            self.watch.batch()
            logits, labels = outputs.logits[:, :-1].flatten(0, 1), inputs["labels"][:, 1:].flatten()
            mean = torch.nn.functional.cross_entropy(logits, labels).item()
            self.watch.note(self.state.global_step, inputs["input_ids"][:, 0].tolist(), mean)
        return (loss, outputs) if return_outputs else loss


class Ours(Checkpointing, Watched):
    pass


def trainer_of(path, seed=1, kind=Ours, length=38, dropout=0.2, lora=False, **options):
    keys = ("data_collator", "callbacks", "snapshot_steps", "checkpointer")
    own = {key: options.pop(key) for key in keys if key in options}
    if issubclass(kind, Checkpointing) and options.get("save_strategy") != "no":
        own.setdefault("snapshot_steps", None if options.get("save_only_model") else 1)
    scores = options.pop("scores", None)
    if scores:
        own["compute_metrics"] = lambda _: {"score": scores[trainer.state.global_step // 2 - 1]}
        options |= {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2}
        options |= {"metric_for_best_model": "score", "greater_is_better": False}
    on_cpu = options.pop("device", "cpu") == "cpu"
    if version := options.pop("sharded", False):
        config = {"version": version, "cpu_ram_efficient_loading": False}
        os.environ["FSDP_VERSION"] = str(version)  # transformers 4 has no other way to say it.
        if options.pop("in_parts", False):
            config["state_dict_type"] = "SHARDED_STATE_DICT"
        if version == 1:
            config |= {"sync_module_states": not on_cpu, "use_orig_params": True}
        options |= {"fsdp": "full_shard auto_wrap" if IS_OLDER else True, "fsdp_config": config}
        if on_cpu:
            shard_on_the_cpu()
    if "zero" in options:
        options["deepspeed"] = zero_config(options.pop("zero"), options.pop("offload", False))
    defaults = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    defaults |= {"num_train_epochs": 2, "learning_rate": 0.01, "logging_steps": 3, "save_steps": 4}
    arguments = transformers.TrainingArguments(
        path, use_cpu=on_cpu, report_to=[], disable_tqdm=True, **defaults | options
    )
    data = {"train_dataset": samples(length) if length else Stream(), "eval_dataset": samples(4)}
    trainer = kind(model_of(seed, dropout, lora), arguments, **data, **own)
    trainer.remove_callback(transformers.PrinterCallback)
    if kind is Ours and (
        version or options.get("deepspeed", {}).get("zero_optimization", {}).get("stage") == 3
    ):
        trainer._save = None  # It would be given the gathered model.
    return trainer


class NotingState(transformers.TrainerCallback):
    def __init__(self, trainer):
        self.trainer = trainer

    def on_step_end(self, args, state, control, **_):
        trainer = self.trainer
        if state.global_step:
            trainer.watch.note_state(state_of(trainer.model_wrapped, trainer.optimizer))

    on_train_begin = on_step_end


def train(watch, path, seed, resume=None, by_name=False, **options):
    """With `by_name`, it notes and returns the state under names that hold for any strategy."""
    if dist.get_world_size() == 1:
        dist.destroy_process_group()
        dist.barrier = lambda: None
    trainer = trainer_of(path, seed, **options)
    trainer.watch = watch
    if by_name:
        trainer.add_callback(NotingState(trainer))
    trainer.train(resume)
    losses = [
        (entry["step"], entry["loss"]) for entry in trainer.state.log_history if "loss" in entry
    ]
    if by_name:
        return state_of(trainer.model_wrapped, trainer.optimizer) | {"log": losses}
    return tensors_of(trainer.model, trainer.optimizer) | {"log": losses}

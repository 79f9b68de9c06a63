"""What the examples of the docs take for granted, and what their hidden code may call."""

from pathlib import Path

import torch
import transformers
from by_hand import numbered, weights_in, write_deepspeed
from families import CONFIGS, TOKENS, changed, saved_model
from foreign import contents, fresh, snapshot, trained
from helpers import bits, cli, crash, eventually, node_of, run_ranks, steps_of

import shardkeep as sk


def training(before_step=lambda step: None):
    """The names in the docs' training loops. Every call gives the same model and the same steps."""
    torch.manual_seed(0)
    state = fresh()
    model, optimizer, scheduler = state.values()

    def train_one_step():
        before_step(scheduler.last_epoch + 1)
        optimizer.zero_grad()
        model(torch.randint(37, (5,))).backward()
        optimizer.step()
        scheduler.step()

    return state | {"sk": sk, "state": state | {"rng": sk.RNG()}, "train_one_step": train_one_step}


def all_names():
    """The names with which a section starts."""
    helpers = [Path, bits, changed, cli, contents, crash, eventually, fresh, node_of, numbered]
    helpers += [saved_model, snapshot, steps_of, weights_in]
    return globals() | {one.__name__: one for one in helpers} | training() | {"steps": 3}


def weights_of(model):
    """A model's weights in the form that `contents` gives."""
    return {f"model/{name}": bits(tensor) for name, tensor in model.state_dict().items()}


def pretrained(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")


def gpt2():
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(CONFIGS["gpt2"]())


def untrained_like(model):
    """Another model of the same kind, with other weights, and an optimizer for it."""
    other = transformers.AutoModelForCausalLM.from_config(model.config)
    return other, torch.optim.AdamW(other.parameters())


def save_run(steps=(1,), **others):
    """Saves a trained state as these steps of runs/gpt2, and returns the state."""
    state = trained() | others
    with sk.Checkpointer("runs/gpt2") as ckpt:
        for step, loss in zip(steps, (0.5, 0.1, 0.9, 0.2, 0.8, 0.7, 0.6), strict=False):
            ckpt.save(step, state, metrics={"val_loss": loss})
    return state


def save_gpt2_run():
    """Leaves a real GPT-2 in runs/gpt2. Returns its weights in bfloat16."""
    model = gpt2()
    with sk.Checkpointer("runs/gpt2") as ckpt:
        ckpt.save(1, {"model": model})
    return weights_of(model.bfloat16())


def save_lora_run():
    import peft

    config = peft.LoraConfig(r=2, fan_in_fan_out=True, init_lora_weights=False)
    model = peft.get_peft_model(gpt2(), config).eval()
    with sk.Checkpointer("runs/lora") as ckpt:
        ckpt.save(1, {"model": model})
    return model


def save_with_torch(file):
    """Writes step 3 of a trained state with torch.save, and returns the state."""
    state = trained(named=True)
    Path(file).parent.mkdir(parents=True)
    torch.save({key: part.state_dict() for key, part in state.items()} | {"step": 3}, file)
    return state


def save_zero_3():
    """Has DeepSpeed write runs/zero3, leaves the config in base, and returns the weights."""
    import with_deepspeed

    def work(_):
        model, config = gpt2(), with_deepspeed.config_for(3, "fp32")
        engine = with_deepspeed.start(model, [{"params": [*model.parameters()], "lr": 0}], config)
        engine.backward(engine(TOKENS, labels=TOKENS).loss)
        engine.step()
        engine.save_checkpoint("runs/zero3")

    model = gpt2()  # Before the fork, so that each rank need not import the model's class.
    model.config.save_pretrained("base")
    run_ranks(2, work)
    return weights_of(model)


def save_shards_without_a_rule(folder):
    """Two tensor-parallel ranks each have half of the rows of "w"."""
    shards = [{"w": numbered(2, 3, start=6 * rank), "norm": numbered(3)} for rank in range(2)]
    write_deepspeed(Path(folder), shards)


def save_for_paddle(folder):
    """Writes a trained Llama and its optimizer as a folder of PaddleNLP, and returns the two.

    test_paddle_trainer_files.py has PaddleNLP itself write and read such folders.
    """
    model = saved_model("llama", "base")
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    model(TOKENS, labels=TOKENS).loss.backward()
    state["optimizer"].step()
    sk.save("old", state)
    cli("convert", "old", folder, "--to", "paddle-unified", "--config", "base")
    return state

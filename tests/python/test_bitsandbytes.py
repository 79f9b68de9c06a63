"""Layers of bitsandbytes come back with their scales, and QLoRA resumes exactly."""

import copy
import functools
import os
import signal

import pytest
import torch
from helpers import bits, run_ranks
from torch import nn

import shardkeep as sk

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]

FOUR_BIT = [
    {"quant_type": "nf4", "compress_statistics": True},
    {"quant_type": "fp4", "compress_statistics": False},
    {"quant_type": "nf4", "compress_statistics": True, "quant_storage": torch.bfloat16},
    {"quant_type": "fp4", "compress_statistics": True, "quant_storage": torch.float32},
]


def layers(seed, shape=(64, 128), **options):
    """Without options they have 8 bits."""
    import bitsandbytes as bnb

    torch.manual_seed(seed)
    if options:
        first = bnb.nn.Linear4bit(*shape, **options)
    else:
        first = bnb.nn.Linear8bitLt(*shape, has_fp16_weights=False)
    first.weight.data *= 1 + 30 * seed
    return nn.Sequential(first.to("cpu"), nn.Linear(shape[1], 4))


def outputs(model):
    return bits(model(torch.linspace(-1, 1, 192).view(3, 64)))


@pytest.mark.parametrize("source", ["run", "torch.save"])
@pytest.mark.parametrize("before", [lambda x: x, copy.deepcopy, lambda x: outputs(x) and x])
@pytest.mark.parametrize("options", [*FOUR_BIT, {}], ids=str)
def test_a_model_of_other_weights_gives_the_saved_outputs(path, tmp_path, options, before, source):
    saved, loaded = layers(0, **options), before(layers(1, **options))
    expected = outputs(saved)
    if source == "run":
        with sk.Checkpointer(path) as ckpt:
            assert ckpt.restore({"model": saved}) is None
            ckpt.save(1, {"model": saved})
        with sk.Checkpointer(path) as ckpt:
            assert ckpt.restore({"model": loaded}) == 1
    else:
        torch.save(saved.state_dict(), tmp_path / "model.pt")
        sk.load(tmp_path / "model.pt", {"model": loaded})
    assert outputs(loaded) == outputs(saved) == expected
    assert list(map(bits, loaded.state_dict().values())) == list(
        map(bits, saved.state_dict().values())
    )


def test_a_parameter_that_is_quantized_by_a_parametrization(path):
    from bitsandbytes.nn.parametrize import replace_parameter_4bit

    saved, loaded = nn.Linear(64, 128), nn.Linear(64, 128)
    for model in (saved, loaded):
        replace_parameter_4bit(model, "weight", compress_statistics=True)
    sk.save(path, {"model": saved})
    sk.load(path, {"model": loaded})
    assert outputs(loaded) == outputs(saved)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quant_type": "fp4"}, "without 'model/0.weight.quant_state.bitsandbytes__fp4'"),
        ({"compress_statistics": False}, "is uint8 in the checkpoint, but float32"),
        ({"quant_storage": torch.float16}, "the same quant_storage"),
        ({"shape": (128, 64), "bias": False}, r"quantized with shape=\[128, 64\]"),
    ],
)
def test_another_quantization_is_an_error_also_without_strict(path, change, message):
    sk.save(path, {"model": layers(0, **FOUR_BIT[2])[:1]})
    with pytest.raises(sk.InvalidError, match=message):
        sk.load(path, {"model": layers(1, **FOUR_BIT[2] | change)[:1]}, strict=False)


@pytest.mark.parametrize("originals", [True, False])
def test_under_fsdp1_on_other_ranks(path, originals):
    from torch.distributed.fsdp import FullyShardedDataParallel

    def work(_, seed):
        model = layers(seed, **FOUR_BIT[3]).requires_grad_(False)
        model = FullyShardedDataParallel(
            model, device_id=torch.device("cpu"), use_orig_params=originals
        )
        (sk.load if seed else sk.save)(path, {"model": model})
        return outputs(model)

    assert run_ranks(2, work, 0)[0] == run_ranks(3, work, 1)[2]


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    from transformers import LlamaConfig, LlamaForCausalLM

    folder = tmp_path_factory.mktemp("bases")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    for seed in range(2):
        torch.manual_seed(seed)
        config = LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
        LlamaForCausalLM(config).save_pretrained(folder / str(seed))
    return folder


SCHEMES = {
    "nf4": {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": {"bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": torch.float32},
    "int8": {"load_in_4bit": False, "load_in_8bit": True},
}


def quantized(base, scheme):
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    config = BitsAndBytesConfig(**{"load_in_4bit": True} | SCHEMES[scheme])
    return AutoModelForCausalLM.from_pretrained(base, quantization_config=config, device_map="cpu")


def qlora(base, scheme, seed):
    import peft

    model = peft.prepare_model_for_kbit_training(quantized(base, scheme))
    torch.manual_seed(seed)
    lora = peft.LoraConfig(
        r=4, target_modules="all-linear", lora_dropout=0.1, task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(model, lora).train()


TOKENS = torch.arange(24 * 8).view(24, 8) ** 2 % 31


def tensors_of(model):
    return {key: bits(x) for key, x in model.state_dict().items()}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_qlora_in_a_plain_loop(path, bases, scheme):
    def run(folder, seed, last):
        model = qlora(bases / str(seed), scheme, seed)
        optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 0.01)
        state = {"model": model, "optimizer": optimizer, "rng": sk.RNG()}
        with sk.Checkpointer(folder) as ckpt:
            for step in range((ckpt.restore(state) or 0) + 1, last + 1):
                batch = TOKENS[step : step + 2]
                model(batch, labels=batch).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                ckpt.save(step, state)
        return tensors_of(model)

    halfway = run(path / "broken", 0, 3)
    assert run(path / "broken", 1, 6) == run(path / "whole", 0, 6) != halfway


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_files_of_a_quantized_base_load_below_an_adapter(path, bases, scheme):
    (base := quantized(bases / "0", scheme)).save_pretrained(path)
    model = qlora(bases / "1", scheme, 0).eval()
    result = sk.load(path, {"model": model}, strict=False)
    assert all("lora_" in name for name in result.missing) and not result.unused
    assert bits(model(TOKENS).logits) == bits(base(TOKENS).logits)


@pytest.mark.parametrize(
    "scheme", [pytest.param("nf4", marks=pytest.mark.smoke("bitsandbytes")), "fp4", "int8"]
)
def test_qlora_in_the_trainer(tmp_path, bases, scheme):
    import transformers

    from shardkeep.transformers import Trainer

    class Killing(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 8:
                os.kill(os.getpid(), signal.SIGKILL)

    def work(_, cls, folder, callbacks=()):
        model, steps = qlora(bases / "0", scheme, 0), []
        model.register_forward_hook(lambda *_: steps.append(1))
        arguments = transformers.TrainingArguments(
            tmp_path / folder,
            use_cpu=True,
            num_train_epochs=2,
            per_device_train_batch_size=4,
            learning_rate=0.01,
            save_steps=4,
            report_to=[],
            disable_tqdm=True,
        )
        data = [{"input_ids": row, "labels": row} for row in TOKENS]
        cls(model, arguments, train_dataset=data, callbacks=list(callbacks)).train()
        return len(steps), tensors_of(model)

    run = functools.partial(run_ranks, 1, work)
    ((_, expected),) = run(transformers.Trainer, "plain")
    run(Trainer, "run", [Killing()], may_die=[0])
    assert run(Trainer, "run") == [(4, expected)]

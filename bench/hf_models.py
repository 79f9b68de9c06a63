"""The models of hf_export.py and hf_start.py: `hf_models.py write|check KIND FOLDER GIGABYTES`.

A tensor's values follow from its name, so an output is checked without its source, one tensor at a
time. `check` takes the export of what `write` has written.
"""

import functools
import json
import sys
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

import shardkeep as sk

Tensors = dict[str, torch.Tensor]

SIZES = {"vocab_size": 8192, "num_attention_heads": 32, "head_dim": 128}
# The widths of Qwen3-8B, and those of Qwen3-30B-A3B with a quarter of its experts.
DENSE = SIZES | {"hidden_size": 4096, "intermediate_size": 12288, "num_key_value_heads": 8}
EXPERTS = SIZES | {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 32,
    "num_key_value_heads": 4,
}
BLOCK, ALPHA = 128, 32


def on_meta(config: Any) -> Any:
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def empty_model(kind: str, gigabytes: float) -> Any:
    """With the number of layers that comes nearest to that size."""

    def with_layers(count: int) -> Any:
        name, sizes = ("qwen3_moe", EXPERTS) if "experts" in kind else ("qwen3", DENSE)
        return on_meta(transformers.AutoConfig.for_model(name, num_hidden_layers=count, **sizes))

    one, two = (2 * with_layers(count).num_parameters() for count in (1, 2))
    return with_layers(max(1, 1 + round((gigabytes * 1e9 - one) / (two - one))))


@functools.cache
def pool(dtype: torch.dtype) -> torch.Tensor:
    """Its length is a prime, so no two rows of a tensor are the same."""
    return (0.02 * torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))).to(dtype)


def values(name: str, shape: Sequence[int], dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    count, numbers = torch.Size(shape).numel(), pool(dtype)
    start = numbers.roll(zlib.crc32(name.encode()) % len(numbers))[:count]
    return start.repeat(-(-count // len(start)))[:count].reshape(tuple(shape))


def weights(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    return ((name, values(name, tensor.shape)) for name, tensor in model.state_dict().items())


def is_linear(name: str) -> bool:
    return name.endswith("_proj.weight")


def quantized(name: str, shape: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor]:
    scales = values(name + "_scale_inv", [size // BLOCK for size in shape], torch.float32).abs()
    return values(name, shape, torch.float8_e4m3fn), scales


def adapter_of(kind: str, name: str, shape: Sequence[int]) -> Tensors:
    method, rank = kind.split("-")
    shapes = {"lora_A.weight": [int(rank), shape[1]], "lora_B.weight": [shape[0], int(rank)]}
    if method == "dora":
        shapes["lora_magnitude_vector"] = [shape[0]]
    module = "base_model.model." + name.removesuffix("weight")
    return {module + key: values(module + key, shapes[key], torch.float32) for key in shapes}


def write_fp8(model: Any, folder: Path) -> None:
    tensors = {}
    for name, tensor in model.state_dict().items():
        if is_linear(name):
            tensors[name], tensors[name + "_scale_inv"] = quantized(name, tensor.shape)
        else:
            tensors[name] = values(name, tensor.shape)
    model.config.architectures = [type(model).__name__]
    model.config.quantization_config = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
    }
    model.config.save_pretrained(folder)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def write_adapter(kind: str, model: Any, folder: Path) -> None:
    tensors: Tensors = {}
    for name, tensor in model.state_dict().items():
        tensors |= adapter_of(kind, name, tensor.shape) if is_linear(name) else {}
    method, rank = kind.split("-")
    config = {"peft_type": "LORA", "target_modules": "all-linear", "lora_alpha": ALPHA}
    folder.mkdir()
    (folder / "adapter_config.json").write_text(
        json.dumps(config | {"r": int(rank), "use_dora": method == "dora"})
    )
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")


def write(kind: str, model: Any, folder: Path) -> None:
    if kind == "fp8":
        write_fp8(model, folder)
    elif kind.startswith(("lora", "dora")):
        write_adapter(kind, model, folder)
    else:
        model.to_empty(device="cpu")
        for name, tensor in model.state_dict().items():
            tensor.copy_(values(name, tensor.shape))
        if kind == "live-experts":
            sk.save(folder, {"model": model})
        else:
            model.save_pretrained(folder, max_shard_size="5GB")


def exported(kind: str, model: Any, name: str, weight: torch.Tensor) -> Tensors:
    """What becomes of one tensor of the model."""
    if kind == "live-experts":
        return dict(revert_weight_conversion(model, {name: weight}))
    if not is_linear(name):
        return {name: weight}
    if kind == "fp8":
        codes, scales = quantized(name, weight.shape)
        blocks = codes.float().view(scales.shape[0], BLOCK, scales.shape[1], BLOCK)
        return {name: (blocks * scales[:, None, :, None]).view(weight.shape).bfloat16()}
    a, b, *magnitude = adapter_of(kind, name, weight.shape).values()
    merged = (b @ a).mul_(ALPHA / len(a)).add_(weight)
    if magnitude:
        merged *= (magnitude[0] / merged.norm(dim=1))[:, None]
    return {name: merged.bfloat16()}


def check(kind: str, model: Any, folder: Path) -> None:
    """A merge may differ by one rounding. Everything else is the same bit for bit."""
    homes: dict[str, Any] = {}
    for file in folder.glob("*.safetensors"):
        opened = safetensors.safe_open(file, "pt")
        homes |= dict.fromkeys(opened.keys(), opened)
    for own_name, weight in weights(model):
        for name, expected in exported(kind, model, own_name, weight).items():
            found = homes.pop(name).get_tensor(name)
            if found.dtype == expected.dtype and torch.equal(found, expected):
                continue
            if not kind.startswith(("lora", "dora")):
                raise SystemExit(f"{name} is wrong")
            torch.testing.assert_close(found, expected, rtol=2**-7, atol=1e-8)
    if homes:
        raise SystemExit(f"{sorted(homes)} should not be there")


if __name__ == "__main__":
    action, kind, folder, gigabytes = sys.argv[1:]
    {"write": write, "check": check}[action](
        kind, empty_model(kind, float(gigabytes)), Path(folder)
    )

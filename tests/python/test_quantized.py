"""Quantized weights become what transformers makes of them, or travel with their scales."""

import json
import os
import shutil
import struct

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers
from families import TOKENS, saved_model
from foreign import contents
from helpers import bits, cli, cli_json, differing, run_ranks
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import shardkeep as sk

E4M3 = torch.float8_e4m3fn
UP = "model.layers.0.mlp.up_proj.weight"


def write(folder, tensors, quantization=None):
    """Writes a folder, or replaces the weights of one. With no `quantization` it has no config."""
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if quantization is not None:
        file = folder / "config.json"
        config = json.loads(file.read_text()) if file.exists() else {"model_type": "own"}
        file.write_text(json.dumps(config | {"quantization_config": quantization}))
    return folder


def fp8(block, **more):
    return {"quant_method": "fp8", "weight_block_size": block} | more


def codes(*shape, dtype=E4M3):
    return (torch.randn(shape) * 50).to(dtype)


def random_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def by_numpy(weight, scales, block):
    numbers = getattr(ml_dtypes, bits(weight)[0])
    values = weight.view(torch.uint8).numpy().view(numbers).astype(np.float32)
    factors = scales.float().numpy().repeat(block[0], -2).repeat(block[1], -1)
    return torch.from_numpy(values * factors[..., : weight.shape[-2], : weight.shape[-1]])


def quantized_model(folder, family="llama", block=(4, 8), exponents=False, static=False):
    saved_model(family, folder, torch.bfloat16)
    tensors = load_file(folder / "model.safetensors")
    for name, weight in list(tensors.items()):
        if not name.endswith(("proj.weight", "w1.weight", "w2.weight", "w3.weight")):
            continue
        grid = (weight.shape[0] // block[0], weight.shape[1] // block[1]) if block else ()
        tensors[name] = codes(*weight.shape)
        tensors[name + "_scale_inv"] = (
            random_bytes(*grid, low=116, high=121) if exponents else torch.rand(grid) / 100
        )
        if static:
            tensors[name.replace(".weight", ".activation_scale")] = torch.rand(())
    scheme = "static" if static else "dynamic"
    return write(folder, tensors, fp8(block, activation_scheme=scheme))


def gpt_oss(folder):
    config = transformers.GptOssConfig(
        vocab_size=131,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=8,
        num_local_experts=3,
        num_experts_per_tok=2,
    )
    transformers.GptOssForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[name + "_blocks"] = random_bytes(experts, outputs, inputs // 32, 16)
        tensors[name + "_scales"] = random_bytes(experts, outputs, inputs // 32, low=118, high=124)
    return write(folder, tensors, {"quant_method": "mxfp4"})


def by_transformers(folder, dtype):
    settings = config_of(folder)["quantization_config"]
    is_fp8 = settings["quant_method"] == "fp8"
    kind = transformers.FineGrainedFP8Config if is_fp8 else transformers.Mxfp4Config
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, quantization_config=kind(dequantize=True)
    )


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def all_bits(tensors):
    return {name: bits(tensor) for name, tensor in tensors.items()}


def refused(source, out, *options):
    said = cli("convert", source, out, *options, status=2)
    assert not out.exists()
    return said


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return quantized_model(tmp_path_factory.mktemp("llama"))


MODELS = {
    "blocks": quantized_model,
    "mxfp4": gpt_oss,
    "experts": lambda folder: quantized_model(folder, "mixtral"),
    "exponents": lambda folder: quantized_model(folder, exponents=True),
    "one scale": lambda folder: quantized_model(folder, block=None, static=True),
}


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize(
    ("kind", "dtype"), [(kind, d) for d in ("bfloat16", "float32", "float16") for kind in MODELS]
)
def test_a_load_and_an_export_give_what_transformers_does(tmp_path, caplog, kind, dtype):
    folder, out = MODELS[kind](tmp_path / "in"), tmp_path / "out"
    judge = by_transformers(folder, getattr(torch, dtype))
    expected = all_bits(judge.state_dict())

    cli("convert", folder, out, "--to", "hf", "--dtype", dtype)
    assert "quantization_config" not in config_of(out)
    exported = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert not differing(all_bits(exported.state_dict()), expected)
    assert bits(exported(TOKENS).logits) == bits(judge(TOKENS).logits)

    for parameter in exported.parameters():
        parameter.data.zero_()
    caplog.clear()
    sk.load(folder, {"model": exported})
    assert not differing(all_bits(exported.state_dict()), expected)
    assert dtype == "float16" or "narrowing" not in caplog.text


@pytest.mark.parametrize(
    ("shape", "block", "dtype", "scale_dtype"),
    [
        ((576, 700), (128, 128), E4M3, torch.float32),
        ((192, 130), (128, 128), E4M3, torch.bfloat16),  # The grid also divides this shape.
        ((3, 70, 45), (16, 32), E4M3, torch.float8_e8m0fnu),
        ((5, 100), (1, 32), torch.float8_e5m2, torch.float16),
        ((9, 11), (2, 3), torch.float8_e4m3fnuz, torch.float32),
    ],
)
def test_partial_blocks(tmp_path, shape, block, dtype, scale_dtype):
    weight = codes(*shape, dtype=dtype).float().nan_to_num().to(dtype)
    grid = (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))
    scales = (torch.rand(grid) + 0.01).to(scale_dtype)
    folder = write(tmp_path / "in", {"w": weight, "w_scale_inv": scales}, fp8(block))
    expected = by_numpy(weight, scales, block)
    sk.load(folder, state := {"model": {"w": torch.zeros(shape)}})
    assert bits(state["model"]["w"]) == bits(expected)
    cli("convert", folder, tmp_path / "out.pt", "--dtype", "bf16")
    assert contents(tmp_path / "out.pt") == {"model/w": bits(expected.bfloat16())}


@pytest.mark.parametrize("is_portable", [False, True])
def test_every_code_and_exponent_of_mxfp4(tmp_path, monkeypatch, is_portable):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    every = torch.arange(256, dtype=torch.uint8)
    blocks, scales = every.repeat(256).view(2, 128, 16, 16), every.repeat_interleave(16)
    tensors = {"w_blocks": blocks, "w_scales": scales.view(2, 128, 16)}
    folder = write(tmp_path / "in", tensors, {"quant_method": "mxfp4"})
    if is_portable:
        monkeypatch.setenv("SHARDKEEP_KERNELS", "portable")
    cli("convert", folder, tmp_path / "out", "--dtype", "bf16")
    expected = convert_moe_packed_tensors(*tensors.values())
    assert contents(tmp_path / "out") == {"model/w": bits(expected)}


def test_other_spellings_and_4_bit_experts_in_an_fp8_model(tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    pairs = {
        "a": (codes(8, 16), "scale", torch.rand(2, 2).to(torch.float8_e8m0fnu)),
        "b": (codes(8, 16), "qscale_weight", torch.rand(2, 2)),
        "c": (random_bytes(5, 48).view(torch.int8), "scale", random_bytes(5, 3, low=99, high=140)),
    }
    tensors = {"norm.scale": torch.rand(3)}
    expected = {"model/norm.scale": bits(tensors["norm.scale"])}
    for name, (weight, leaf, scales) in pairs.items():
        tensors |= {f"{name}.weight": weight, f"{name}.{leaf}": scales}
        values = Fp8Dequantize(None)._dequantize_one(weight, scales, torch.float32)
        expected[f"model/{name}.weight"] = bits(values)
    folder = write(tmp_path / "in", tensors, fp8([4, 8], expert_dtype="fp4"))
    cli("convert", folder, tmp_path / "out", "--dtype", "fp32")
    assert not differing(contents(tmp_path / "out"), expected)


def test_stacked_experts_with_one_scale_each(tmp_path):
    weight, scales = codes(3, 4, 5), torch.rand(3)
    tensors = {"up": weight, "up_scale_inv": scales, "up_activation_scale": torch.rand(3)}
    sk.load(write(tmp_path / "in", tensors), state := {"model": {"up": torch.zeros(3, 4, 5)}})
    assert bits(state["model"]["up"]) == bits(weight.float() * scales[:, None, None])


def bytes_read():
    with open("/proc/self/io") as file:
        return int(file.readline().split()[1])


def load_shards(rank, folder, shapes):
    mesh = init_device_mesh("cpu", (3,))
    results = []
    for dim in (0, 1):
        model = {
            name: distribute_tensor(torch.zeros(shape), mesh, [Shard(dim)], src_data_rank=None)
            for name, shape in shapes.items()
        }
        sk.load(folder, {"model": model})
        before = bytes_read()
        sk.load(folder, {"model": model})
        results.append((bytes_read() - before, all_bits(model)))
    return results


def test_each_rank_dequantizes_its_own_shard(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    weight, scales = codes(1100, 1000), torch.rand(9, 8)
    blocks, exponents = random_bytes(4, 7, 2, 16), random_bytes(4, 7, 2, low=120, high=130)
    expected = {
        "fp8": {"w": by_numpy(weight, scales, (128, 128))},
        "mx": {"w": convert_moe_packed_tensors(blocks, exponents, dtype=torch.float32)},
    }
    write(tmp_path / "fp8", {"w": weight, "w_scale_inv": scales}, fp8([128, 128]))
    write(tmp_path / "mx", {"w_blocks": blocks, "w_scales": exponents})

    def work(rank):
        return {
            name: load_shards(rank, tmp_path / name, {"w": tensors["w"].shape})
            for name, tensors in expected.items()
        }

    for results in run_ranks(3, work):
        for name, tensors in expected.items():
            assert [found for _, found in results[name]] == [all_bits(tensors)] * 2
        assert results["fp8"][0][0] < 0.4 * weight.numel()


def test_ranks_may_differ_in_whether_they_want_floats(tmp_path):
    tensors = {f"{name}.weight": codes(4, 4) for name in "ab"}
    tensors |= {f"{name}.weight_scale_inv": torch.rand(1, 1) for name in "ab"}
    folder = write(tmp_path / "in", tensors)
    stored = {name: tensor for name, tensor in tensors.items() if name.startswith("a")}
    floats = {"b.weight": tensors["b.weight"].float() * tensors["b.weight_scale_inv"]}

    def work(rank):
        own = {name: torch.zeros_like(one) for name, one in (stored, floats)[rank].items()}
        sk.load(folder, {"model": own})
        with pytest.raises(sk.InvalidError, match=r"'model/b.weight'.*no rank asks for"):
            sk.load(folder, {"model": own if rank == 0 else {}})
        return all_bits(own)

    assert run_ranks(2, work) == [all_bits(stored), all_bits(floats)]


def test_a_block_size_is_never_guessed(tmp_path):
    weight, scales = codes(192, 256), torch.rand(2, 2)
    tensors = {"w": weight, "w_scale_inv": scales}
    state = {"model": {"w": torch.zeros(192, 256)}}
    for name, config, cause in (("none", None, "no config.json"), ("other", fp8([8, 8]), "suit")):
        folder = write(tmp_path / name, tensors, config)
        assert cause in refused(folder, tmp_path / "out", "--dtype", "bf16")
        with pytest.raises(sk.InvalidError, match=cause):
            sk.load(folder, state, strict=False)
    given = write(tmp_path / "right", tensors, fp8([128, 128]))
    cli("convert", tmp_path / "none", tmp_path / "out", "--dtype", "fp32", "--config", given)
    assert contents(tmp_path / "out") == {"model/w": bits(by_numpy(weight, scales, (128, 128)))}


def test_a_weight_whose_scales_are_missing_is_not_cast(tmp_path):
    folder = write(tmp_path / "in", {"fc.weight": codes(4, 4)}, fp8([2, 2]))
    with pytest.raises(sk.InvalidError, match="its scales are missing"):
        sk.load(folder, {"model": {"fc.weight": torch.zeros(4, 4)}})
    assert "its scales are missing" in refused(folder, tmp_path / "out", "--dtype", "bf16")


def test_a_quantized_state_takes_codes_only_with_their_scales(llama):
    stored = load_file(llama / "model.safetensors")
    model = {name: torch.zeros_like(tensor) for name, tensor in stored.items()}
    sk.load(llama, {"model": model})
    assert all_bits(model) == all_bits(stored)
    del model[UP + "_scale_inv"]
    for weight in (model[UP], model[UP].float()):
        with pytest.raises(sk.InvalidError, match=f"without scales such as 'model/{UP}_scale_inv"):
            sk.load(llama, {"model": model | {UP: weight}}, strict=False)
    with pytest.raises(sk.InvalidError, match="its scales do not follow"):
        sk.load(llama, {"model": {UP: model[UP]}}, strict=False, only="!*_scale_inv")


@pytest.mark.parametrize("kind", ["blocks", "mxfp4"])
def test_a_copy_stays_quantized(tmp_path, kind):
    folder = MODELS[kind](tmp_path / "in")
    cli("convert", folder, tmp_path / "native")
    cli("convert", tmp_path / "native", tmp_path / "back", "--to", "hf")
    assert not differing(contents(folder), contents(tmp_path / "back"))
    assert (
        config_of(tmp_path / "back")["quantization_config"]
        == config_of(folder)["quantization_config"]
    )
    for name in ("in", "native"):
        cli("convert", tmp_path / name, tmp_path / f"{name}.pt", "--dtype", "bf16")
    assert not differing(contents(tmp_path / "in.pt"), contents(tmp_path / "native.pt"))
    cli("convert", tmp_path / "native", tmp_path / "floats", "--dtype", "bf16")
    cli("convert", tmp_path / "floats", tmp_path / "floats-hf", "--to", "hf")
    assert "quantization_config" not in config_of(tmp_path / "floats-hf")
    assert not differing(contents(tmp_path / "floats-hf"), contents(tmp_path / "in.pt"))


def test_scales_follow_a_selection(llama, tmp_path):
    stored, name = contents(llama), f"model/{UP}"
    cli("convert", llama, tmp_path / "one", "--only", name, "--rename", "mlp=ffn")
    assert contents(tmp_path / "one") == {
        key.replace("mlp", "ffn"): stored[key] for key in (name, name + "_scale_inv")
    }
    cli("convert", llama, tmp_path / "rest", "--only", f"!{name}")
    assert differing(contents(tmp_path / "rest"), stored) == [name, name + "_scale_inv"]

    tensors = load_file(llama / "model.safetensors")
    values = by_numpy(tensors[UP], tensors[UP + "_scale_inv"], (4, 8))
    for options, key in (
        (("--only", "!*_scale_inv"), name),
        (("--rename", "up_proj.weight=w"), name.replace("up_proj.weight", "w")),
    ):
        assert "pass --dtype" in refused(llama, tmp_path / "out", *options)
        cli("convert", llama, tmp_path / "out", *options, "--dtype", "fp32")
        assert contents(tmp_path / "out")[key] == bits(values)
        shutil.rmtree(tmp_path / "out")
    sk.load(llama, state := {"model": {UP: torch.zeros_like(values)}}, only=name)
    assert bits(state["model"][UP]) == bits(values)


def test_mxfp4_is_chosen_by_either_name(tmp_path):
    tensors = {f"{n}_blocks": random_bytes(2, 3, 1, 16) for n in "ab"} | {"xa": torch.ones(1)}
    tensors |= {f"{n}_scales": random_bytes(2, 3, 1, high=200) for n in "ab"}
    folder = write(tmp_path / "in", tensors)
    for number, (options, names) in enumerate(
        [
            (("--only", "*a"), "a_blocks a_scales xa"),
            (("--only", "*a_blocks"), "a_blocks a_scales"),
            (("--only", "!model/b"), "a_blocks a_scales xa"),
            (("--only", "model/b", "--dtype", "bf16"), "b"),
        ]
    ):
        cli("convert", folder, tmp_path / str(number), *options)
        assert sorted(sk.open(tmp_path / str(number))) == [f"model/{n}" for n in names.split()]


def test_a_guide_moves_only_dequantized_weights(llama, tmp_path):
    options = ("--to", "megatron", "--tp", "2")
    assert "pass --dtype" in refused(llama, tmp_path / "mg", *options)
    cli("convert", llama, tmp_path / "mg", *options, "--dtype", "bf16")
    cli("convert", tmp_path / "mg", tmp_path / "back", "--to", "hf")
    cli("convert", llama, tmp_path / "direct", "--to", "hf", "--dtype", "bf16")
    assert not differing(contents(tmp_path / "direct"), contents(tmp_path / "back"))
    assert "quantization_config" not in config_of(tmp_path / "back")

    tensors = load_file(llama / "model.safetensors")
    values = by_numpy(tensors[UP], tensors[UP + "_scale_inv"], (4, 8)).T
    state = {"model": {"turned": torch.zeros(values.shape)}}
    sk.load(llama, state, strict=False, guide=sk.Guide(f"rename {UP} -> turned transpose"))
    assert bits(state["model"]["turned"]) == bits(values)


def test_a_model_parallel_rank_gets_whole_blocks_or_floats(tmp_path):
    weight, scales = codes(6, 4), torch.rand(2, 1)
    folder = write(
        tmp_path / "in", {"fc.weight": weight, "fc.weight_scale_inv": scales}, fp8([4, 4])
    )
    options = {"guide": sk.Guide("split fc.* dim=0"), "coordinates": sk.Coordinates(tp=(1, 2))}
    sk.load(folder, state := {"model": {"fc.weight": torch.zeros(3, 4)}}, **options)
    assert bits(state["model"]["fc.weight"]) == bits(by_numpy(weight, scales, (4, 4))[3:])
    model = {"fc.weight": codes(3, 4), "fc.weight_scale_inv": torch.zeros(1, 1)}
    with pytest.raises(sk.InvalidError, match="which this layout cuts"):
        sk.load(folder, {"model": model}, **options)


def test_the_exported_config_is_true_to_the_weights(llama, tmp_path):
    saved_model("llama", tmp_path / "plain")
    cli("convert", tmp_path / "plain", tmp_path / "out", "--to", "hf", "--config", llama)
    assert "quantization_config" not in config_of(tmp_path / "out")
    said = refused(llama, tmp_path / "wrong", "--to", "hf", "--config", tmp_path / "plain")
    assert "has no quantization_config" in said
    assert "lose its scales" in refused(llama, tmp_path / "wrong", "--dtype", "float8_e4m3fn")


def test_a_dry_run_shows_the_dequantized_weights(llama, tmp_path):
    rows = cli_json("convert", llama, tmp_path / "out", "--dtype", "bf16", "--dry-run")["tensors"]
    cli("convert", llama, tmp_path / "out", "--dtype", "bf16")
    assert {row["name"]: (row["dtype"], tuple(row["shape"])) for row in rows} == {
        name: found[:2] for name, found in contents(tmp_path / "out").items()
    }


def integers(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


OTHER_SCHEMES = {
    "gptq": lambda: {
        "qweight": integers(2, 8),
        "qzeros": integers(1, 1),
        "scales": torch.rand(1, 8),
    },
    "bitsandbytes": lambda: {
        "weight": random_bytes(64, 1),
        "weight.absmax": torch.rand(2),
        "weight.quant_map": torch.rand(16),
        "weight.quant_state.bitsandbytes__nf4": random_bytes(70),
    },
    "compressed-tensors": lambda: {"weight": codes(8, 16), "weight_scale": torch.rand(8, 1)},
    "modelopt": lambda: {
        "weight": random_bytes(8, 8),
        "weight_scale": codes(8, 1),
        "weight_scale_2": torch.rand(()),
        "input_scale": torch.rand(1),
    },
    # The same names as block FP8, under a method that may mean something else by them.
    "quark": lambda: {"weight": codes(8, 16), "weight_scale_inv": torch.rand(1, 1)},
}


@pytest.mark.parametrize(
    ("method", "has_config"),
    [(m, True) for m in OTHER_SCHEMES] + [(m, False) for m in OTHER_SCHEMES if m != "quark"],
)
def test_another_scheme_is_copied_or_refused(tmp_path, method, has_config):
    parts = {f"fc.{leaf}": tensor for leaf, tensor in OTHER_SCHEMES[method]().items()}
    settings = {"quant_method": method} if has_config else None
    folder = write(tmp_path / "in", parts | {"norm.weight": torch.ones(4)}, settings)
    stored, out = contents(folder), tmp_path / "out"
    weight = "model/" + next(iter(parts))

    cli("convert", folder, tmp_path / "copy", "--to", "hf")
    assert not differing(contents(tmp_path / "copy"), stored)
    assert not has_config or config_of(tmp_path / "copy")["quantization_config"] == settings
    cli("convert", folder, tmp_path / "one", "--only", weight)
    assert differing(contents(tmp_path / "one"), stored) == ["model/norm.weight"]

    assert "cannot be dequantized" in refused(folder, out, "--dtype", "bf16")
    assert "without scales" in refused(
        folder, out, "--rename", f"*.{weight.split('.')[1]}=*.x.weight"
    )
    with pytest.raises(sk.InvalidError, match="cannot be dequantized"):
        sk.load(folder, {"model": {"fc.weight": torch.zeros(8, 16)}}, strict=False)

    cli("convert", folder, out, "--dtype", "bf16", "--allow", "unscaled-cast")
    is_cast = stored[weight][0] == "float8_e4m3fn"
    assert differing(contents(out), stored) == [weight] * is_cast + ["model/norm.weight"]


PACKED = {
    "a": ("F4", [3, 8]),
    "b": ("F6_E2M3", [2, 8]),
    "c": ("F6_E3M2", [4, 3]),
    "d": ("F4", [2, 3]),
}


def read_raw(file):
    data = file.read_bytes()
    start = 8 + struct.unpack("<Q", data[:8])[0]
    header = json.loads(data[8:start])
    header.pop("__metadata__", None)
    return {
        name: (one["dtype"], one["shape"], data[start:][slice(*one["data_offsets"])])
        for name, one in header.items()
    }


def write_raw(file, tensors):
    header, data = {}, b""
    for name, (dtype, shape) in tensors.items():
        size = int(np.prod(shape)) * int(dtype[1]) // 8
        header[name] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": [len(data), len(data) + size],
        }
        data += os.urandom(size)
    text = json.dumps(header).encode()
    file.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return file


def test_sub_byte_dtypes_are_copied_unchanged(tmp_path):
    file = write_raw(tmp_path / "in.safetensors", PACKED)
    assert "float6_e2m3fn_packed" in cli("inspect", file)
    assert sk.open(file)["model/b"][1].tobytes() == read_raw(file)["b"][2][6:]
    source = file
    for name in ("native", "one.safetensors"):
        cli("convert", source, source := tmp_path / name, "--dtype", "bf16")
        cli("verify", source)
        cli("diff", file, source)
    cli("convert", source, tmp_path / "hf", "--to", "hf")
    assert read_raw(tmp_path / "hf/model.safetensors") == read_raw(file)
    assert "6-bit" in refused(file, tmp_path / "out.pt")
    broken = write_raw(tmp_path / "broken.safetensors", {"a": ("F4", [3])})
    assert "whole bytes" in cli("inspect", broken, status=2)


def test_f4_is_pytorchs_pair_of_4_bit_floats(tmp_path):
    pairs = random_bytes(3, 4).view(torch.float4_e2m1fn_x2)
    folder = write(tmp_path / "in", {"w": pairs})
    sk.save(tmp_path / "saved", {"model": {"w": pairs}})
    cli("convert", tmp_path / "saved", tmp_path / "out.pt")
    cli("convert", tmp_path / "out.pt", tmp_path / "hf", "--to", "hf")
    found = [load_file(tmp_path / "hf/model.safetensors"), torch.load(tmp_path / "out.pt")["model"]]
    for source in (folder, tmp_path / "saved"):
        found.append({"w": torch.zeros(3, 4, dtype=torch.uint8).view(pairs.dtype)})
        sk.load(source, {"model": found[-1]})
    for one in found:
        assert one["w"].dtype == pairs.dtype
        assert torch.equal(one["w"].view(torch.uint8), pairs.view(torch.uint8))
    with pytest.raises(sk.InvalidError, match="only floating-point types are cast"):
        sk.load(folder, {"model": {"w": torch.zeros(3, 4)}})

"""--merge-adapter with adapters that are made by hand. test_merge_peft.py has PEFT's."""

import json
import os
import re
import subprocess

import pytest
import safetensors.torch
import torch
from helpers import PROGRAM, bits, cli, cli_json, flip_bit

import shardkeep as sk

RANK, SCALE = 5, 1.5
WRAPPED = "base_model.model."


class Files:
    """A base with a linear layer, an embedding and a norm, and an adapter of the first two."""

    def __init__(self, folder, rows=37, columns=45, dtype=torch.bfloat16, dora=False):
        torch.manual_seed(0)
        self.base, self.adapter, self.out = folder / "base", folder / "adapter", folder / "out"
        self.weights = {
            "up.weight": torch.randn(rows, columns).to(dtype),
            "table.weight": torch.randn(rows + 2, columns).to(dtype),
            "norm.weight": torch.randn(columns).to(dtype),
        }
        self.tensors = {
            "up.lora_A.weight": torch.randn(RANK, columns),
            "up.lora_B.weight": torch.randn(rows, RANK),
            "table.lora_embedding_A": torch.randn(RANK, rows + 2),
            "table.lora_embedding_B": torch.randn(columns, RANK),
        }
        if dora:
            self.tensors["up.lora_magnitude_vector"] = torch.rand(rows)
            self.tensors["table.lora_magnitude_vector"] = torch.rand(columns)
        self.config = {
            "peft_type": "LORA",
            "r": RANK,
            "lora_alpha": RANK * SCALE,
            "use_dora": dora,
            "base_model_name_or_path": str(self.base),
        }
        self.base.mkdir()
        self.adapter.mkdir()
        self.save()

    def save(self):
        safetensors.torch.save_file(self.weights, self.base / "model.safetensors")
        safetensors.torch.save_file(self.wrapped(), self.adapter / "adapter_model.safetensors")
        (self.adapter / "adapter_config.json").write_text(json.dumps(self.config))

    def wrapped(self):
        return {WRAPPED + key: tensor for key, tensor in self.tensors.items()}

    def command(self, *options):
        return ["convert", self.adapter, self.out, "--to", "hf", "--merge-adapter", *options]

    def merge(self, *options, status=0):
        return cli(*self.command(*options), status=status)

    def result(self):
        return safetensors.torch.load_file(self.out / "model.safetensors")

    def check(self):
        """Against the formula in float64."""
        given = {key: tensor.double() for key, tensor in (self.weights | self.tensors).items()}
        changes = {
            "up": given["up.lora_B.weight"] @ given["up.lora_A.weight"],
            "table": (given["table.lora_embedding_B"] @ given["table.lora_embedding_A"]).T,
        }
        expected = dict(self.weights)
        for (module, change), dim in zip(changes.items(), (1, 0), strict=True):
            total = given[f"{module}.weight"] + SCALE * change
            if self.config["use_dora"]:
                factors = given[f"{module}.lora_magnitude_vector"] / total.norm(dim=dim)
                total *= factors.unsqueeze(dim)
            expected[f"{module}.weight"] = total.to(self.weights["up.weight"].dtype)
        eps = torch.finfo(expected["up.weight"].dtype).eps
        torch.testing.assert_close(self.result(), expected, rtol=eps, atol=1e-5)


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_merge_follows_the_formula(tmp_path, dtype, dora):
    files = Files(tmp_path, dtype=dtype, dora=dora)
    files.merge()
    files.check()


@pytest.mark.parametrize("dora", [False, True])
def test_a_merge_does_not_depend_on_how_the_work_is_cut(tmp_path, dora):
    files = Files(tmp_path, 611, 1013, torch.float32, dora)
    files.merge()
    files.check()
    written = files.out / "model.safetensors"
    expected = written.read_bytes()

    def start(*options, **variables):
        command = [PROGRAM, *files.command("--force", *options)]
        return subprocess.Popen(command, env=os.environ | variables, stderr=subprocess.PIPE)

    def check(*processes):
        for process in processes:
            _, said = process.communicate()
            assert process.returncode == 0, said
        assert written.read_bytes() == expected
        written.unlink()

    check(start("--max-memory", "2MiB"))
    check(*[start("--split", RANK=str(rank), WORLD_SIZE="3") for rank in range(3)])
    _, refusal = start(SHARDKEEP_KERNELS="none").communicate()
    for kernels in re.search(r"runs only: (.*)", refusal.decode())[1].split(", "):
        check(start(SHARDKEEP_KERNELS=kernels))


def test_a_trainers_step_gives_only_its_weights(files):
    (files.adapter / "trainer_state.json").write_text('{"global_step": 7}')
    torch.save({"last_epoch": 7}, files.adapter / "scheduler.pt")
    cli("convert", files.adapter, files.out, "--merge-adapter")
    merged = sk.open(files.out)
    assert (merged.step, set(merged)) == (7, {f"model/{key}" for key in files.weights})


def test_a_dry_run_says_what_is_merged(files):
    rows = cli_json(*files.command("--dry-run"))["tensors"]
    merged = {row["name"] for row in rows if "LoRA of rank 5, scaled by 1.5" in row["how"]}
    assert merged == {"model/up.weight", "model/table.weight"}
    assert not files.out.exists()


def test_the_output_may_be_chosen_renamed_and_of_any_format(files):
    files.merge()
    target = files.out.with_name("one.pt")
    options = ["--merge-adapter", "--only", "model/up.*", "--rename", "model=ema"]
    cli("convert", files.adapter, target, *options)
    assert bits(torch.load(target)["ema"]["up.weight"]) == bits(files.result()["up.weight"])


def test_the_tokenizer_is_the_adapters_if_it_has_one(files):
    def put(folder, *names):
        for name in names:
            (folder / name).write_text(json.dumps({"from": folder.name}))

    def origins():
        files.merge()
        found = {file.name: file.read_text() for file in files.out.glob("*.json")}
        files.out = files.out.with_name("next")
        return {name: json.loads(text)["from"] for name, text in found.items()}

    (files.base / "config.json").write_text(json.dumps({"model_type": "own", "from": "base"}))
    names = ["generation_config.json", "tokenizer_config.json", "added_tokens.json"]
    put(files.base, *names)
    assert origins() == dict.fromkeys(["config.json", *names], "base")
    put(files.adapter, "tokenizer_config.json", "tokenizer.json")
    assert origins() == {
        "config.json": "base",
        "generation_config.json": "base",
        "tokenizer_config.json": "adapter",
        "tokenizer.json": "adapter",
    }


@pytest.mark.parametrize("name", ["org/model", "s3://bucket/model", None])
def test_a_base_that_is_no_folder_must_be_given(files, name):
    files.config["base_model_name_or_path"] = name
    files.save()
    assert "with --base" in files.merge(status=2)
    files.merge("--base", files.base)
    files.check()


@pytest.mark.slow
def test_the_base_may_be_at_a_url(tmp_path):
    files = Files(tmp_path, 1611, 1013, dora=True)
    files.merge("--base", f"file://{files.base}")
    files.check()


@pytest.mark.parametrize("place", ["base", "base/inner", "adapter", "adapter/inner", "link"])
def test_neither_input_is_written_over(files, tmp_path, place):
    (tmp_path / "link").symlink_to(files.base)
    before = {file: file.read_bytes() for file in tmp_path.glob("*/*")}
    files.out = tmp_path / place
    assert "convert to another place" in files.merge("--force", status=2)
    assert {file: file.read_bytes() for file in tmp_path.glob("*/*")} == before


@pytest.mark.parametrize("negated", [False, True], ids=["stored", "computed"])
def test_the_crcs_of_a_pickled_adapter_are_checked(files, negated):
    (files.adapter / "adapter_model.safetensors").unlink()
    tensors, pickled = files.wrapped(), files.adapter / "adapter_model.bin"
    key = WRAPPED + "up.lora_B.weight"
    stored = -tensors[key] if negated else tensors[key]
    torch.save(tensors | {key: stored._neg_view() if negated else stored}, pickled)
    files.merge()
    files.check()
    flip_bit(pickled, pickled.read_bytes().index(bits(stored)[2]) + 9)
    assert "fail their CRC" in files.merge("--force", status=2)


def test_the_checksums_of_a_saved_base_are_checked(files, path):
    sk.save(path, {"model": files.weights, "other": torch.ones(3)})
    files.merge("--base", path)
    files.check()
    wanted = bits(files.weights["up.weight"])[2]
    [file] = [file for file in path.rglob("*") if file.is_file() and wanted in file.read_bytes()]
    flip_bit(file, file.read_bytes().index(wanted) + 9)
    assert "fail their checksum" in files.merge("--base", path, "--force", status=2)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"peft_type": "IA3"}, 'peft_type is "IA3"'),
        ({"alora_invocation_tokens": [1]}, "aLoRA"),
        ({"layer_replication": [[0, 1], [0, 1]]}, "more layers than its base"),
        ({"use_later_variant": True}, "'use_later_variant'"),
        ({"init_lora_weights": "loftq"}, "initialized by 'loftq'"),
        ({"r": 4}, "rank of 4"),
        ({"r": 0}, "the rank 0"),
        ({"r": "5"}, "wrong type"),
        ({"rank_pattern": {"(?!a)up": 5}}, "no regular expression that RE2 takes"),
        ({"use_dora": True}, "has no magnitude vector"),
        ({"lora_bias": True}, "has no bias of lora_B"),
        ({"trainable_token_indices": [1]}, "lacks the rows"),
        ({"modules_to_save": ["norm"]}, "lacks 'norm'"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(files, settings, cause):
    files.config |= settings
    files.save()
    assert cause in files.merge(status=2)
    assert not files.out.exists()


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ({"up.lora_B.weight": None}, "lacks lora_B of 'up'"),
        ({"up.lora_B.weight": (0,)}, "do not fit 'up.weight'"),
        ({"up.lora_A.weight": (5, 37), "up.lora_B.weight": (45, 5)}, "do not fit 'up.weight'"),
        ({"up.lora_E": (5, 1)}, "'up.lora_E'"),
        ({"up.lora_magnitude_vector": (37,)}, "use_dora false"),
        ({"down.lora_A.weight": (5, 9), "down.lora_B.weight": (9, 5)}, "down.weight"),
        ({"other.weight": (3,)}, "other.weight"),
        ({"table.base_layer.weight": (39, 44)}, "but the base's is"),
        ({"table.token_adapter.trainable_tokens_delta": (1, 45)}, "trainable_token_indices"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(files, shapes, cause):
    for key, shape in shapes.items():
        files.tensors.pop(key, None)
        if shape:
            files.tensors[key] = torch.ones(shape)
    files.save()
    assert cause in files.merge(status=2)


@pytest.mark.parametrize("dtype", [None, "bf16"])
def test_a_base_in_block_fp8_is_dequantized(files, dtype):
    codes = (torch.randn(37, 45) * 50).to(torch.float8_e4m3fn)
    scales = 2.0 ** torch.randint(-8, -4, (3, 3))
    files.weights |= {"up.weight": codes, "up.weight_scale_inv": scales}
    files.save()
    quantization = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    config = {"model_type": "own", "quantization_config": quantization}
    (files.base / "config.json").write_text(json.dumps(config))
    files.merge(*["--dtype", dtype] * bool(dtype))
    factors = files.weights.pop("up.weight_scale_inv").kron(torch.ones(16, 16))[:37, :45]
    files.weights["up.weight"] = (codes.float() * factors).bfloat16()
    files.check()
    assert "quantization_config" not in json.loads((files.out / "config.json").read_text())


@pytest.mark.parametrize("scales", [{}, {"up.SCB": torch.ones(37)}])
@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_a_base_of_other_codes_is_refused(files, dtype, scales):
    files.weights |= scales | {"up.weight": files.weights["up.weight"].to(dtype)}
    files.save()
    assert "quantized" in files.merge(status=2)


def test_an_adapter_that_has_lost_its_layers_is_refused(files):
    files.tensors = {"norm.weight": files.weights["norm.weight"]}
    files.save()
    assert "no lora_A or lora_B" in files.merge(status=2)


def test_a_model_is_no_adapter(files):
    said = cli("convert", files.base, files.out, "--merge-adapter", status=2)
    assert "adapter_config.json" in said

"""Hugging Face folders, and what --to hf writes, against transformers itself."""

import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers
from foreign import contents
from helpers import bits, cli, cli_json

import shardkeep as sk

TOKENS = torch.arange(24).reshape(2, 12)
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n"


def small_model(tied=True):
    config = transformers.GPT2Config(
        vocab_size=50, n_positions=16, n_embd=16, n_layer=2, n_head=2, tie_word_embeddings=tied,
        bos_token_id=0, eos_token_id=0,
    )  # fmt: skip
    return transformers.GPT2LMHeadModel(config).eval()


def from_pretrained(folder):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(info.values()), info
    return model


def weights(model):
    return {f"model/{name}": bits(tensor) for name, tensor in model.state_dict().items()}


@pytest.fixture
def model():
    return small_model()


@pytest.fixture
def shards(model, path):
    model.save_pretrained(path, max_shard_size="8KB")
    return sorted(path.glob("model-*.safetensors"))


def save_as_bin(model, folder, count):
    folder.mkdir()
    items = list(model.state_dict().items())
    names = (
        [f"pytorch_model-{i + 1:05}-of-{count:05}.bin" for i in range(count)]
        if count > 1
        else ["pytorch_model.bin"]
    )
    for i, name in enumerate(names):
        torch.save(dict(items[i::count]), folder / name)
    if count > 1:
        index = {"weight_map": {key: names[i % count] for i, (key, _) in enumerate(items)}}
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("kind", ["safetensors", "bin"])
def test_a_folder_fills_a_model_ties_included(model, path, kind, count):
    if kind == "bin":
        save_as_bin(model, path, count)
    else:
        model.save_pretrained(path, max_shard_size="8KB" if count > 1 else "1GB")
    (path / "notes.pt").write_text("a stray file")
    for given in (path, f"{path}/", *(f for f in path.iterdir() if "model" in f.name)):
        new = small_model()
        sk.load(given, {"model": new})
        assert weights(new) == weights(model)
    cli("verify", path)


def test_an_untied_model_misses_the_name_that_was_dropped(shards, path):
    with pytest.raises(sk.Error, match=r"lacks 'model/lm_head\.weight'"):
        sk.load(path, {"model": small_model(tied=False)})


def test_the_hub_cache(shards, path, tmp_path):
    repository = tmp_path / "models--org--name"
    for folder in ("blobs", "refs", "snapshots/abc", "snapshots/old"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text("abc")
    for number, file in enumerate(sorted(path.iterdir())):
        shutil.copy(file, repository / f"blobs/{number}")
        (repository / "snapshots/abc" / file.name).symlink_to(f"../../blobs/{number}")
    assert (
        contents(repository)
        == contents(repository / "snapshots/abc" / shards[1].name)
        == contents(path)
    )
    (repository / "snapshots/abc" / shards[1].name).resolve().unlink()
    assert shards[1].name in cli("inspect", repository, status=2)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda file: file.unlink(), "missing"),
        (lambda file: file.write_text(LFS), "Git LFS pointer"),
        (lambda file: file.write_text("<!DOCTYPE html><title>403</title>"), "web page"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "cut off"),
        (lambda file: file.write_bytes(file.read_bytes()[:20]), "cut off"),
        (lambda file: file.write_bytes(b""), "cut off"),
        (
            lambda file: safetensors.torch.save_file({"other": torch.ones(1)}, file),
            "the index puts there",
        ),
    ],
)
def test_a_bad_shard_is_named_with_its_cause(shards, path, spoil, message):
    spoil(shards[1])
    output = cli("verify", path, status=1)
    assert message in output
    assert shards[1].name in output


def test_a_lone_pointer_and_a_folder_with_no_weights(model, path):
    model.save_pretrained(path)
    (path / "model.safetensors").write_text(LFS)
    for given in (path, path / "model.safetensors"):
        assert "Git LFS pointer" in cli("inspect", given, status=2)
    (path / "model.safetensors").unlink()
    assert "but no weights" in cli("inspect", path, status=2)


def test_the_index_is_not_needed_and_cannot_lead_out_of_the_folder(shards, path):
    expected, index = contents(path), path / "model.safetensors.index.json"
    index.write_text(index.read_text().replace(shards[0].name, f"../{path.name}/{shards[0].name}"))
    assert "not in its folder" in cli("inspect", path, status=2)
    index.unlink()
    assert contents(path) == expected
    shards[-1].unlink()
    assert shards[-1].name in cli("inspect", path, status=2)


def test_a_run_leads_to_its_highest_step_and_anything_unclear_is_asked_about(model, tmp_path):
    run = tmp_path / "my run é"
    for step in (9, 10):
        model.save_pretrained(run / f"checkpoint-{step}")
        (run / f"checkpoint-{step}/trainer_state.json").write_text(
            f'{{"global_step": {step}, "loss": NaN}}'
        )
    assert sk.open(run).step == 10
    (run / "checkpoint-10/optimizer.pt").write_text(LFS)
    sk.load(run, {"model": small_model()})
    assert "Git LFS pointer" in cli("verify", run, status=1)
    (run / "checkpoint-9").rename(run / "best")
    (run / "checkpoint-10").rename(run / "last")
    assert "'best', 'last'. Give one" in cli("inspect", run, status=2).replace("' and '", "', '")


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("size", ["8KB", "1GB"])
def test_transformers_loads_an_export(path, tmp_path, size, tied):
    model, out = small_model(tied), tmp_path / "out"
    sk.save(path, {"model": model, "optimizer": torch.optim.Adam(model.parameters())})
    model.config.save_pretrained(tmp_path / "config")
    (tmp_path / "config/tokenizer.json").write_text("{}")
    cli(
        "convert",
        path,
        out,
        "--to",
        "hf",
        "--max-shard-size",
        size,
        "--config",
        tmp_path / "config",
    )
    assert torch.equal(from_pretrained(out)(TOKENS).logits, model(TOKENS).logits)
    assert contents(out) == weights(model)
    assert (out / "tokenizer.json").exists()

    files = {f.name: safetensors.torch.load_file(f) for f in out.glob("*.safetensors")}
    assert any("lm_head.weight" in tensors for tensors in files.values()) != tied
    assert (out / "model.safetensors.index.json").exists() == (size == "8KB")
    if size == "8KB":
        index = json.loads((out / "model.safetensors.index.json").read_text())
        assert index["weight_map"] == {
            key: name for name, tensors in files.items() for key in tensors
        }
        sizes = [sum(t.nbytes for t in tensors.values()) for tensors in files.values()]
        assert index["metadata"]["total_size"] == sum(sizes)
        assert max(sizes) <= 8000


def test_a_cast_reaches_the_config_which_comes_from_the_source(model, shards, path, tmp_path):
    cli("convert", path, tmp_path / "out", "--to", "hf", "--dtype", "bf16")
    assert weights(from_pretrained(tmp_path / "out")) == weights(model.to(torch.bfloat16))


def test_nothing_is_replaced_without_force_and_then_only_the_checkpoint(shards, path, tmp_path):
    out = shutil.copytree(path, tmp_path / "out")
    (out / "README.md").write_text("mine")
    before = {f.name: f.read_bytes() for f in out.iterdir()}
    assert "--force" in cli("convert", path, out, "--to", "hf", status=2)
    assert {f.name: f.read_bytes() for f in out.iterdir()} == before
    cli("convert", path, out, "--to", "hf", "--force")
    assert {f.name for f in out.iterdir()} == {
        "README.md",
        "config.json",
        "generation_config.json",
        "model.safetensors",
    }
    for source in (out, out / "model.safetensors"):
        assert "is the source" in cli("convert", source, out, "--to", "hf", "--force", status=2)
    cli("diff", path, out)


def test_an_export_says_what_it_lacks(path, tmp_path):
    sk.save(path, {"ema": {"w": torch.ones(2)}})
    assert "--rename" in cli("convert", path, tmp_path / "out", "--to", "hf", status=2)
    assert "--config" in cli(
        "convert", path, tmp_path / "out", "--to", "hf", "--rename", "ema=model"
    )
    assert cli_json("inspect", tmp_path / "out")["format"] == "hf"
    assert "--max-shard-size is only for --to" in cli(
        "convert", path, tmp_path / "x.pt", "--max-shard-size", "1GB", status=2
    )


def test_only_the_ties_that_transformers_makes_are_left_to_it(model, path, tmp_path):
    model.transformer.h[1].mlp = model.transformer.h[0].mlp
    sk.save(path, {"model": model})
    model.config.save_pretrained(path)
    assert "tie again: 'lm_head.weight'\n" in cli("convert", path, tmp_path / "out", "--to", "hf")
    assert weights(from_pretrained(tmp_path / "out")) == weights(model)


def test_shards_that_count_from_zero_or_have_other_names(shards, path):
    expected, index = contents(path), path / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"model-', '"model.safetensors-'))
    renamed = [s.rename(path / s.name.replace("model-", "model.safetensors-")) for s in shards]
    assert contents(renamed[1]) == expected
    index.unlink()
    for number, shard in enumerate(renamed):
        shard.rename(path / f"model-{number:05}-of-{len(shards) - 1:05}.safetensors")
    assert contents(path) == expected


def test_force_leaves_no_other_checkpoint_in_place_of_the_export(shards, path, tmp_path):
    for kind in ("shardkeep", "dcp"):
        cli("convert", path, tmp_path / kind, "--to", kind)
        output = cli("convert", path, tmp_path / kind, "--to", "hf", "--force", status=2)
        assert f"another format ({kind})" in output
    out = shutil.copytree(path, tmp_path / "out")
    torch.save({}, out / "optimizer.pt")
    assert "has 'optimizer.pt'" in cli("convert", path, out, "--to", "hf", "--force", status=2)


def test_a_tensor_with_many_names_is_exported_under_each(path, tmp_path):
    config = transformers.T5Config(vocab_size=50, d_model=8, d_ff=8, d_kv=4, num_layers=1)
    model = transformers.T5ForConditionalGeneration(config)
    sk.save(path, {"model": model.state_dict()})
    config.save_pretrained(path)
    assert "tie again" not in cli("convert", path, tmp_path / "out", "--to", "hf", asks=False)
    again = transformers.T5ForConditionalGeneration.from_pretrained(tmp_path / "out")
    assert weights(again) == weights(model)
    assert again.lm_head.weight is again.shared.weight


def test_a_shard_of_a_variant_stands_for_all_of_it(model, shards, path, tmp_path):
    model.save_pretrained(tmp_path / "variant", variant="fp32", max_shard_size="8KB")
    first, second, *_ = sorted(tmp_path.glob("variant/*.safetensors"))
    assert contents(first) == contents(path)
    second.unlink()
    assert second.name in cli("inspect", first, status=2)


def test_what_a_folder_has_besides_is_named(model, path):
    model.save_pretrained(path / "checkpoint-1")
    model.config.save_pretrained(path / "checkpoint-2")
    for name in ("adapter_model.safetensors", "optimizer_1.bin"):
        (path / "checkpoint-1" / name).touch()
    output = cli("verify", path)
    for name in ("checkpoint-2", "adapter_model.safetensors", "optimizer_1.bin"):
        assert f"'{name}'" in output


def test_an_adapters_config_makes_an_adapter_and_a_models_code_comes_along(tmp_path):
    torch.save({"a": torch.ones(9), "b": torch.ones(9)}, path := tmp_path / "model.pt")
    (config := tmp_path / "config").mkdir()
    for name in ("adapter_config.json", "modeling_own.py", "train.py"):
        (config / name).write_text("{}")
    out = tmp_path / "out"
    cli("convert", path, out, "--to", "hf", "--config", config, "--max-shard-size", "40")
    expected = {"adapter_config.json", "adapter_model.safetensors", "modeling_own.py"}
    assert {file.name for file in out.iterdir()} == expected


def test_of_two_files_for_one_key_the_trainers_is_read(shards, path):
    for name in ("scheduler.pt", "scheduler.bin"):
        torch.save({"file": name}, path / name)
    state = {"scheduler": {"file": ""}}
    sk.load(path, state)
    assert state["scheduler"] == {"file": "scheduler.pt"}

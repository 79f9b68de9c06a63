"""What a guide does with shards in files, and what is said where it does not suit them."""

import re

import numpy as np
import pytest
import torch
from by_hand import Layout, numbered, read_megatron, weights_in, write_deepspeed, write_megatron
from helpers import bits, cli, cli_json

import shardkeep as sk


@pytest.fixture
def shards(tmp_path):
    """Two ranks of a model for which nothing has a rule."""
    ranks = [
        {
            "blocks.0.norm": numbered(3),
            "blocks.1.norm": numbered(3, start=5),
            "blocks.0.up": numbered(2, 3, start=10 * rank),
            "table": numbered(3, 3 - rank),
        }
        for rank in range(2)
    ]
    return write_deepspeed(tmp_path / "tag", ranks)


def guide_file(tmp_path, text):
    (tmp_path / "my.guide").write_text(text)
    return "--guide", tmp_path / "my.guide"


def test_with_no_rule_nothing_is_guessed(tmp_path, shards):
    said = cli("convert", shards, tmp_path / "out", status=2)
    assert "'model/blocks.0.up'" in said
    assert "no split, replicate or average rule" in said
    assert not (tmp_path / "out").exists()
    with pytest.raises(sk.Error, match="no split, replicate or average rule"):
        sk.load(shards, {"model": {"table": np.zeros((3, 5), np.float32)}})
    with pytest.raises(KeyError, match="no split, replicate or average rule"):
        sk.open(shards)["model/table"]
    assert "not checked: 'model/blocks.0.norm'" in cli("verify", shards)
    cli("convert", shards, tmp_path / "out", "--dry-run", status=2)


def test_a_draft_is_finished_and_used(tmp_path, shards):
    draft = cli("guide", shards)
    assert [line.split("  #")[0] for line in draft.splitlines()[2:]] == [
        "replicate blocks.{n}.norm",
        "# split blocks.{n}.up dim=?",
        "split table dim=1",
    ]
    given = guide_file(tmp_path, draft.replace("# split", "split").replace("dim=?", "dim=0"))
    assert cli("guide", shards, *given).splitlines()[1] == "split blocks.{n}.up dim=0"
    fates = cli("convert", shards, tmp_path / "out", *given, "--dry-run")
    assert "2 equal copies" in fates
    assert "2 shards of [2, 3], by line 4 of" in fates
    assert not (tmp_path / "out").exists()
    cli("convert", shards, tmp_path / "out", *given)
    table = np.hstack([numbered(3, 3), numbered(3, 2)])
    assert bits(weights_in(tmp_path / "out")["table"]) == bits(table)


def test_a_rule_that_matches_nothing_is_reported_with_its_line(tmp_path, shards):
    text = "replicate *.norm, *.nrom\nsplit *.up\nsplit table dim=1\ndrop x optional\nrename y -> z"
    said = cli("convert", shards, tmp_path / "out", *guide_file(tmp_path, text))
    assert f"line 1 of '{tmp_path}/my.guide': '*.nrom' matches no parameter" in said
    assert "line 5 of" in said
    assert said.count("matches no parameter") == 2
    given = guide_file(tmp_path, "split table dim=1\nsplit *\nreplicate *.norm")
    assert re.search(r"line 3 .* is never reached, as 'split \*'", cli("inspect", shards, *given))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("replicate *.up", "differs between the tensor-parallel ranks"),
        ("replicate table", r"float32 \[3, 3\] and a tensor of float32 \[3, 2\]"),
        ("split table", "does not suit the rule 'split table'"),
        ("split *.up dim=2", "has no dimension 2"),
        ("split *.up sections=1,2", "cannot be divided in the proportions"),
        ("split *.up size=5", "does not suit the rule"),
        ("split *.up heads=1", "differs between the tensor-parallel ranks"),
        ("split *.up ranges=0:2|1:3", "overlap or leave a gap"),
        ("average table", "ranks have"),
        ("tie blocks.1.norm = blocks.0.norm", "differ, but the guide ties them"),
        ("refuse *.up  # it is quantized", "refuses it: it is quantized"),
        ("rename blocks.1.norm -> table", "would both be named"),
        ("rename *.up, *.down -> *.both sections=1,1", "goes with 'model/blocks.0.down'"),
    ],
)
def test_a_wrong_rule_gives_no_output(tmp_path, shards, rule, message):
    given = guide_file(
        tmp_path, rule + "\nreplicate *.norm\nsplit *.up optional\nsplit table dim=1 optional"
    )
    assert re.search(message, cli("convert", shards, tmp_path / "out", *given, status=2))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_an_average_is_summed_in_rank_order(tmp_path, dtype):
    copies = torch.randn(3, 700, 101, generator=torch.Generator().manual_seed(0)).to(dtype)
    folder = write_deepspeed(tmp_path / "tag", [{"w": copy.clone()} for copy in copies])
    wide = copies if dtype is torch.float64 else copies.float()
    mean = ((wide[0] + wide[1] + wide[2]) / 3).to(dtype)
    found = sk.open(folder, guide=sk.Guide().average("w"))["model/w"]
    assert bits(found[...]) == bits(mean)
    assert bits(found[650:, 3:9]) == bits(mean[650:, 3:9])


def test_two_key_value_heads_on_four_ranks(tmp_path):
    whole = numbered(8, 3)  # Four heads of queries, two of keys and two of values.
    ranks = [{"qkv": whole[rows]} for rows in ([0, 4, 6], [1, 4, 6], [2, 5, 7], [3, 5, 7])]
    folder = write_deepspeed(tmp_path / "tag", ranks)
    assert bits(weights_in(folder, sk.Guide("split qkv heads=4,2,2"))["qkv"]) == bits(whole)
    found = weights_in(folder, sk.Guide("split qkv heads=4,2,2 interleaved"))["qkv"]
    assert bits(found) == bits(whole[[0, 1, 4, 6, 2, 3, 5, 7]])


def test_stages_and_experts_that_count_from_0_need_a_rule(tmp_path):
    args = {"pipeline_model_parallel_size": 2, "expert_model_parallel_size": 2}

    def weights(place):
        _, stage, ep = place
        return {f"h.{n}.e.0": numbered(1, start=20 * stage + 10 * n + ep) for n in range(2 - stage)}

    folder = write_megatron(tmp_path / "in", Layout(1, 2, 2), weights, args=args)
    assert weights_in(folder) == {}
    assert "layers h.{n}.*  # differing between stages" in cli("guide", folder).splitlines()
    assert "needs a layers rule" in cli("convert", folder, tmp_path / "out", status=2)
    with pytest.raises(sk.Error, match="there should be 4 layers, but there are 3, from 0 to 2"):
        weights_in(folder, sk.Guide().layers("h.{n}.*", count=4))
    with pytest.raises(sk.Error, match="needs an experts rule"):
        weights_in(folder, sk.Guide().layers("h.{n}.*"))
    found = weights_in(folder, sk.Guide().layers("h.{n}.*").experts("*.e.{n}"))
    assert found == {f"h.{n}.e.{e}": 10 * n + e for n in range(3) for e in range(2)}


def test_megatrons_folders_must_be_those_of_one_save(tmp_path):
    args = {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2}
    folder = write_megatron(tmp_path / "iter_0000003", Layout(2, 2), lambda _: {}, args=args)
    last = folder / "mp_rank_01_001/model_optim_rng.pt"
    torch.save({"model": {}, "iteration": 2}, last)
    assert "is from iteration 2, and not from 3" in cli("verify", folder, status=1)
    last.unlink()
    assert "mp_rank_01_001" in cli("verify", folder, status=1)
    last.parent.rmdir()
    assert "the folder 'mp_rank_01_001' is missing" in cli("verify", folder, status=1)
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("4")
    assert "names 'iter_0000004', which is missing" in cli("verify", tmp_path, status=1)


def test_an_optimizer_that_cannot_be_read_is_named_and_the_weights_open(tmp_path, caplog):
    name = "decoder.layers.0.self_attention.linear_qkv.weight"
    folder = write_megatron(tmp_path, Layout(2), lambda at: {name: numbered(2, 3, start=6 * at[0])})
    (folder / "mp_rank_00/distrib_optim.pt").write_bytes(b"")
    assert bits(weights_in(folder)[name]) == bits(numbered(4, 3))
    assert "distrib_optim.pt" in caplog.text


def test_the_writer_of_megatron_needs_a_rule_for_each_weight(tmp_path):
    sk.save(tmp_path / "in", {"model": {"h.0.w": numbered(4, 2), "h.1.w": numbered(4, 2, start=8)}})
    start = ("convert", tmp_path / "in", tmp_path / "out")
    assert "no split or replicate rule" in cli(*start, *Layout(2).options(), status=2)
    assert "no layers, first or last rule" in cli(*start, *Layout(1, 2).options(), status=2)
    given = guide_file(tmp_path, "split *.w\nlayers h.{n}.*")
    assert "cannot be cut evenly for 3" in cli(*start, *Layout(3).options(), *given, status=2)
    assert "2 layers cannot be shared" in cli(*start, *Layout(1, 3).options(), *given, status=2)
    assert "--ep needs experts" in cli(*start, *Layout(1, 1, 2).options(), *given, status=2)
    part = (*start, *Layout(1, 2).options(), *given, "--only", "model/h.1.*")
    assert "there should be 2 layers, but there are 1, from 1 to 1" in cli(*part, status=2)
    assert "--to megatron" in cli(*start, "--tp", 2, status=2)
    assert not (tmp_path / "out").exists()
    fates = cli(*start, *Layout(2, 2).options(), *given, "--dry-run")
    assert "to mp_rank_00_001 as h.0.w of [2, 2]" in fates


@pytest.mark.parametrize("to", ["megatron", "deepspeed-universal"])
def test_force_leaves_no_file_of_the_output_before(tmp_path, to):
    given = guide_file(tmp_path, "split *")
    for name in "ab":
        sk.save(tmp_path / name, {"model": {name: numbered(4, 2)}})
    layout = lambda tp: ("--to", to, *(("--tp", tp) if to == "megatron" else ()), *given)  # noqa: E731
    cli("convert", tmp_path / "a", tmp_path / "out", *layout(4))
    (tmp_path / "out/notes.txt").write_text("mine")
    assert "--force" in cli("convert", tmp_path / "b", tmp_path / "out", *layout(2), status=2)
    cli("convert", tmp_path / "b", tmp_path / "out", *layout(2), "--force")
    assert [t["name"] for t in cli_json("inspect", tmp_path / "out")["tensors"]] == ["model/b"]
    assert (tmp_path / "out/notes.txt").read_text() == "mine"
    assert not list(tmp_path.rglob(".shardkeep-*"))
    if to == "megatron":
        found = read_megatron(tmp_path / "out", Layout(2), (1, 0, 0))
        assert bits(found["b"]) == bits(numbered(2, 2, start=4))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("source", ["in", "in.pt", "in.safetensors"])
def test_a_large_matrix_is_transposed_in_strips(tmp_path, source):
    matrix = torch.arange(4099 * 4111, dtype=torch.int32).reshape(4099, 4111)
    sk.save(tmp_path / "saved", {"model": {"odd": np.ones(3, np.int8), "w": matrix}})
    cli("convert", tmp_path / "saved", tmp_path / source)
    given = guide_file(tmp_path, "rename w -> v transpose")
    cli("convert", tmp_path / source, tmp_path / "out.pt", *given)
    assert torch.equal(torch.load(tmp_path / "out.pt")["model"]["v"], matrix.t())
    state = {"model": {"v": torch.empty(4111, 4099, dtype=torch.int32)}}
    sk.load(tmp_path / source, state, only="model/v", guide=given[1])
    assert torch.equal(state["model"]["v"], matrix.t())

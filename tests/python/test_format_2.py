"""Files of format 2. Every later release must read them: never write them again."""

import shutil

import format_2 as truth
import numpy as np
import pytest
import torch
from format_1 import numbers
from helpers import ROOT, bits, cli, run_ranks
from test_format_1 import exact

import shardkeep as sk

KEPT = ROOT / "tests/data/format-2/run"


def test_it_opens_with_and_without_a_choice():
    assert '"version":2' in (KEPT / "step-000000002/manifest.json").read_text()
    cli("verify", KEPT)
    checkpoint = sk.open(KEPT)
    assert bits(checkpoint["same"][...]) == bits(numbers(1, 3))
    assert checkpoint["drifted"][...].tolist() == [0.5] * 3
    for name in ("rows", "model/seen"):
        with pytest.raises(sk.Error, match=f"'{name}' was saved in . copies"):
            checkpoint[name][...]
    chosen = sk.open(KEPT, copies={"rows": 1, "*": 3})
    assert bits(chosen["rows"][...]) == bits(np.concatenate([numbers(r, 2, 3) for r in (2, 3)]))
    assert bits(chosen["model/seen"][...]) == bits(numbers(3, 4))
    assert chosen.plain_values() == {"loss": 3.0}


@pytest.mark.parametrize("is_converted", [False, True])
def test_its_ranks_restore_it_and_go_on(path, is_converted):
    if is_converted:
        cli("convert", KEPT, path / "step-000000002")
    else:
        shutil.copytree(KEPT, path)

    def work(rank):
        with sk.Checkpointer(path) as ckpt:
            state = truth.state_of(rank, 50)
            assert ckpt.restore(state) == 2
            ckpt.save(3, state)
        assert exact(state) == exact(truth.state_of(rank, rank))

    run_ranks(truth.RANKS, work)
    cli("diff", KEPT, path)


def test_its_record_exports_a_model_with_no_python(path):
    cli("convert", KEPT.parent / "recorded", path, "--to", "hf", asks=False)
    assert "model/model.layers.0.block_sparse_moe.experts.1.w3.weight" in sk.open(path)
    model, tokens = truth.mixtral(), torch.arange(8)[None]
    assert torch.equal(type(model).from_pretrained(path)(tokens).logits, model(tokens).logits)

"""Releases that are too old are refused early, and the manual's table of versions is true."""

import re
import sys

import pytest
import torch
from helpers import python, run_ranks
from pages import ROOT

import shardkeep as sk
from shardkeep._frameworks.versions import OLDEST, require
from shardkeep._state.nodes import dispatch


def test_the_manuals_table_has_the_releases_that_the_tests_run():
    rows = re.findall(
        r"\| ([\d.]+) \| ([\d.]+) \| `make test-oldest-(\w+)` \|",
        (ROOT / "docs/install.md").read_text(),
    )
    pins = "".join((ROOT / f"requirements-{x}.txt").read_text() for x in ("dev", "frameworks"))
    newest = dict(re.findall(r"^(\w+)==([\d.]+)", pins, re.MULTILINE))
    assert rows == [(oldest, newest[name], name) for name, oldest in OLDEST.items()]


@pytest.mark.parametrize("version", ["2.4.0", "2.4.0a0+07cecf4.nv24.05", "2.10", "3.0.0", "main"])
def test_builds_of_later_releases_pass(version):
    require("torch", version)
    with pytest.raises(
        sk.InvalidError, match=r"torch 2\.3\.1\+cu121 is too old.* 2\.4\.0 or later"
    ):
        require("torch", "2.3.1+cu121")


def test_an_old_pytorch_is_refused_before_a_run_is_made(path):
    code = """
import sys, torch, shardkeep as sk
torch.__version__ = "2.3.1"
try:
    sk.Checkpointer(sys.argv[1])
except sk.InvalidError as error:
    print(error)
"""
    assert python(code, path).startswith("torch 2.3.1 is too old") and not path.exists()


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["transformers", "accelerate", "peft", "deepspeed"])
def test_the_trainer_refuses_an_old_release_as_it_is_made(path, name):
    import with_transformers
    from resuming import launch

    import shardkeep.transformers

    def work(_):
        check = shardkeep.transformers.check_supported

        def as_if_old(trainer):  # The frameworks check each other's versions before that.
            sys.modules[name].__version__ = "0.9.9"
            check(trainer)

        shardkeep.transformers.check_supported = as_if_old
        with pytest.raises(sk.InvalidError, match=rf"{name} 0\.9\.9 is too old"):
            with_transformers.trainer_of(path, lora=True, zero=1)

    launch(2, work)


@pytest.mark.heavy
def test_lightning_and_accelerate_refuse_an_old_release(path):
    import accelerate
    import lightning.pytorch as pl
    from lightning.pytorch.demos.boring_classes import BoringModel

    from shardkeep.accelerate import Accelerator
    from shardkeep.lightning import ModelCheckpoint

    def work(_):
        torch.distributed.destroy_process_group()
        loader = accelerate.Accelerator(cpu=True).prepare(torch.utils.data.DataLoader(range(4)))
        accelerate.__version__ = pl.__version__ = "0.9.9"
        dispatch.clear()  # An earlier test may have had such a loader.
        for start in (Accelerator, lambda: sk.save(path, {"data": loader})):
            with pytest.raises(sk.InvalidError, match=r"accelerate 0\.9\.9 is too old"):
                start()
        sk.save(path, {"model": torch.nn.Linear(1, 1), "data": sk.Batches([1, 2])})
        trainer = pl.Trainer(callbacks=[ModelCheckpoint(path)], logger=False)
        with pytest.raises(sk.InvalidError, match=r"lightning 0\.9\.9 is too old"):
            trainer.validate(BoringModel())

    run_ranks(1, work)

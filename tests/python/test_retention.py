"""Which steps stay: by a Checkpointer's rules, and by `shardkeep prune`."""

import os
import re
import shutil

import numpy as np
import pytest
import torch
from helpers import (
    cli,
    cli_json,
    data_files,
    flip_bit,
    names_in,
    restored,
    save_steps,
    state_at,
    steps_of,
)

import shardkeep as sk

LOSSES = {1: 5.0, 2: 1.0, 3: float("nan"), 4: 2.0, 5: 9.0, 6: -float("inf"), 7: 3.0, 8: 4.0}


def save_losses(path, steps, **options):
    with sk.Checkpointer(path, **options) as ckpt:
        ckpt.restore(state_at(0))
        for step in steps:
            ckpt.save(step, state_at(step), metrics={"loss": torch.tensor(LOSSES[step]), "n": 1})


def test_keep_holds_across_restarts_and_spares_what_is_not_ours(path):
    save_steps(path, [1, 2, 3])
    (path / "step-000000001/notes.txt").write_text("mine")
    (path / "step-2").mkdir()
    shutil.move(path / "step-000000002", path.parent / "archived")
    (path / "step-000000002").symlink_to(path.parent / "archived")
    save_steps(path, [4, 5], keep=2)
    assert steps_of(path) == [2, 4, 5]
    assert os.listdir(path / "step-000000001") == ["notes.txt"]
    assert (path / "step-2").exists()


@pytest.mark.parametrize(
    ("rules", "flags", "kept"),
    [
        ({"keep_every": 3}, "--keep-every 3", [3, 6, 8]),
        ({"keep": 3, "keep_every": 4}, "--keep 03 --keep-every 4", [4, 6, 7, 8]),
        ({"keep_best": sk.Best("loss", 2)}, "--metric loss --keep-best 2", [2, 4, 8]),
        (
            {"keep": 2, "keep_best": sk.Best("loss", mode="max")},
            "--keep 2 --metric loss --mode max",
            [5, 7, 8],
        ),
        ({}, "", list(LOSSES)),
    ],
)
def test_the_rules_work_across_restarts_and_alike_in_the_program(
    path, tmp_path, rules, flags, kept
):
    for steps in ([1, 2], [3], [4, 5, 6], [7, 8]):
        save_losses(path, steps, **rules)
    assert steps_of(path) == kept

    save_losses(run := tmp_path / "all", LOSSES)
    planned = cli_json("prune", run, *flags.split(), "--dry-run")["steps"]
    assert ([s["step"] for s in planned if s["kept"]], steps_of(run)) == (kept, list(LOSSES))
    assert cli("prune", run, *flags.split()).count(" deleted ") == len(LOSSES) - len(kept)
    assert sorted(os.listdir(run)) == sorted(os.listdir(path))
    assert cli_json("inspect", run)["steps"][-1]["metrics"] == {"loss": 4.0, "n": 1.0}


def test_a_step_that_is_being_read_is_not_taken(path):
    with sk.Checkpointer(path, keep=1) as ckpt:
        ckpt.save(1, state_at(1)).wait()
        opened = sk.open(path)
        for step in (2, 3):
            ckpt.save(step, state_at(step))
        ckpt.wait()
        assert "in use" in cli("prune", path, "--keep", 1)
        assert (steps_of(path), opened["w"][0]) == ([1, 3], 1)
        del opened
        ckpt.save(4, state_at(4))
    assert steps_of(path) == [4]


def test_a_live_run_can_be_loaded_at_any_moment(path):
    loaded = state_at(0)
    with sk.Checkpointer(path, keep=1) as ckpt:
        ckpt.save(0, state_at(0)).wait()
        for step in range(1, 150):
            ckpt.save(step, state_at(step))
            for _ in range(5):
                assert sk.load(path, loaded).step == loaded["w"][0]


def test_the_last_good_step_is_never_taken(path):
    save_steps(path, [1, 2, 3, 4])
    data_files(path / "step-000000003")[0].unlink()
    flip_bit(path / "step-000000004/manifest.json", 40)
    cli("prune", path, "--keep", 1)
    assert (steps_of(path), restored(path)[0]) == ([2, 3, 4], 2)


def test_abandoned_attempts_go_and_steps_set_aside_go_only_when_asked(path):
    save_steps(path, [1, 2, 3, 4, 5])
    for file in (path / "step-000000001").iterdir():
        if file.suffix != ".safetensors":
            file.unlink()
    shutil.copy(data_files(path / "step-000000003")[0], path / "step-000000002")
    flip_bit(data_files(path / "step-000000005")[0], 4100)
    with sk.Checkpointer(path) as ckpt:
        assert (ckpt.restore(state_at(0)), ckpt.restore(state_at(0), step=3)) == (4, 3)
    cli("prune", path)
    aside = ["damaged-step-000000005", "step-000000004"]
    assert set(names_in(path)) == {"step-000000002", "step-000000003", *aside}
    assert len(data_files(path / "step-000000002")) == 1
    cli("prune", path, "--delete-quarantined")
    assert set(names_in(path)) == {"step-000000002", "step-000000003"}


def test_mistakes_are_named_and_delete_nothing(path, caplog):
    save_losses(path, [1, 2])
    for arguments, message in (
        ([path, "--metric", "los"], "they have 'loss', 'n'"),
        ([path, "--keep", "0"], "at least 1"),
        ([path, "--keep", "-1"], "at least 1"),
        ([path, "--keep-best", "1"], "requires --metric"),
        ([path / "step-000000001", "--keep", "1"], "not the folder of a run"),
        ([path / "none"], "does not exist"),
    ):
        assert message in cli("prune", *arguments, status=2)
    for call, message in (
        (lambda: sk.Best("loss", 0), "count"),
        (lambda: sk.Best("loss", mode="lowest"), "mode"),
        (lambda: sk.Best(3), "name"),
        (lambda: sk.Checkpointer(path, keep_best=2), "sk.Best"),
    ):
        with pytest.raises(sk.Error, match=message):
            call()
    assert steps_of(path) == [1, 2]
    with sk.Checkpointer(path, keep_best=sk.Best("loss"), fresh=True) as ckpt:
        for metrics in (0.3, {"loss": "0.3"}, {"loss": np.ones(2)}, {"loss": None}, {1: 1}):
            with pytest.raises(sk.Error, match="metric"):
                ckpt.save(3, state_at(3), metrics=metrics)
        ckpt.save(3, state_at(3), metrics={"los": 0})
    with sk.Checkpointer(path, keep_best=sk.Best("loss"), fresh=True) as ckpt:
        ckpt.save(4, state_at(4), persist=False, metrics={"loss": 0})
    assert re.search(r"step 3 cannot be .* lack that\n.*step 4 cannot .*persist=False", caplog.text)


def save_with(path, metrics, **options):
    with sk.Checkpointer(path, **options) as ckpt:
        first = (ckpt.restore(state_at(0)) or 0) + 1
        for step, figures in enumerate(metrics, first):
            ckpt.save(step, state_at(step), metrics=figures)


@pytest.mark.parametrize("later", [{"loss": 9}, {}])
def test_a_metric_that_no_step_has_deletes_nothing(path, caplog, later):
    save_with(path, [{"loss": n} for n in range(4)], keep=1, keep_best=sk.Best("loss", 2))
    save_with(path, [later] * 3, keep=1, keep_best=sk.Best("los", 2))
    assert steps_of(path) == [1, 2, 4, 5, 6, 7]
    assert caplog.text.count("no step has the metric 'los' of keep_best; they have 'loss'") == 1
    save_with(path, [later], keep=1, keep_best=sk.Best("loss", 2))
    assert steps_of(path) == [1, 2, 8]


def test_a_metric_that_was_renamed_leaves_the_steps_that_have_the_old_name(path):
    save_with(path, [{"loss": n} for n in range(4)], keep=1, keep_best=sk.Best("loss", 2))
    save_with(path, [{"val/loss": n} for n in (5, 6, 7)], keep=1, keep_best=sk.Best("val/loss"))
    assert steps_of(path) == [1, 2, 4, 5, 7]


def test_a_metric_that_only_some_steps_have_keeps_no_others(path):
    metrics = [{"lr": 1} | ({"loss": step} if step % 3 == 0 else {}) for step in range(1, 9)]
    save_with(path, metrics, keep=1, keep_best=sk.Best("loss"))
    assert steps_of(path) == [3, 8]


@pytest.mark.parametrize("later", [{}, {"optimizer": None}, {"optimizer": {}}])
@pytest.mark.parametrize("by_hand", [False, True])
def test_the_newest_step_with_a_key_that_later_ones_lack_stays(path, later, by_hand):
    with sk.Checkpointer(path, keep=None if by_hand else 2) as ckpt:
        for step in range(1, 8):
            ckpt.save(step, state_at(step) | ({"optimizer": state_at(step)} if step < 4 else later))
        ckpt.wait()
        if by_hand:
            assert "the newest that has 'optimizer'" in cli("prune", path, "--keep", 2)
        assert steps_of(path) == [3, 6, 7]
        ckpt.save(8, state_at(8) | {"optimizer": state_at(8)})
    cli("prune", path, "--keep", 2)
    assert steps_of(path) == [7, 8]


def test_a_link_to_nothing_is_no_step_and_blocks_nothing(path, caplog):
    save_steps(path, [1, 2, 3, 4])
    for name in ("step-000000001", "step-000000004"):
        shutil.rmtree(path / name)
        (path / name).symlink_to(f"../archive/{name}")
    assert "a link to nothing" in cli("inspect", path)
    save_with(path, [{}, {}], keep=2)
    assert "step-000000004' is a link to nothing, so step 3 is restored" in caplog.text
    cli("prune", path, "--keep", 1)
    assert names_in(path) == ["damaged-step-000000004", "step-000000001", "step-000000005"]
    shutil.rmtree(path / "step-000000005")
    with pytest.raises(sk.Error, match="link to nothing, and the run has no other step"):
        restored(path)


@pytest.mark.parametrize("file", ["index.*", "*.meta", "*.safetensors"])
def test_the_program_deletes_nothing_for_a_newest_step_that_is_damaged(path, file):
    save_steps(path, [1, 2])
    (damaged,) = (path / "step-000000002").glob(file)
    flip_bit(damaged, damaged.stat().st_size - 1)
    assert "nothing is deleted, since step 2" in cli("prune", path, "--keep", 1, status=2)
    assert restored(path)[:2] == (1, 1)

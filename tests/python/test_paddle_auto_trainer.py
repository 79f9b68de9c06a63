"""Checkpointing before PaddleNLP's AutoTrainer."""

import os
import shlex
import subprocess

import pytest
from auto_trainers import convert, state_of, train, trainer_for, whole
from paddle_ranks import paddlenlp, run_ranks, with_auto_trainer, with_paddlenlp
from paddle_states import same
from pages import block

import shardkeep as sk
from shardkeep._storage.program import PROGRAM
from shardkeep.paddlenlp import Checkpointing

pytestmark = pytest.mark.heavy

TENSORS, STAGES = {"tensor_parallel_degree": 2}, {"pipeline_parallel_degree": 2}
SHARDED, STATIC = {"sharding": "stage1"}, {"to_static": True}
STOCK, FLEET = {"ours": False}, {"auto": False}
TWICE = {"per_device_train_batch_size": 2}
HALVES = {"halves": "bfloat16"}  # The weights have this dtype, and so masters.


def kill_and_resume(folder, size, settings):
    """An epoch has three steps. It is killed in the middle of the first two, and between others."""
    settings = settings | {"count": 6 * (1 if settings.keys() & (TENSORS | STAGES) else size)}
    stock = run_ranks(size, train, folder / "stock", 10, settings | STOCK)
    unbroken = run_ranks(size, train, folder / "unbroken", 10, settings)
    settings |= {"snapshot_steps": 1}
    for seed, step in enumerate((1, 5, 6)):
        job = (folder, 10, settings | {"seed": seed}, None, step)
        run_ranks(size, train, *job, may_die=range(size))
    resumed = run_ranks(size, train, folder, 10, settings | {"seed": 3})
    same(whole(resumed), whole(stock))
    assert resumed[0]["batches"] == stock[0]["batches"][6:]
    steps, losses = zip(*resumed[0]["log"], strict=True)
    assert steps == (2, 4, 6, 8, 10)
    assert losses == pytest.approx([loss for _, loss in unbroken[0]["log"]], rel=1e-6)
    assert resumed[0]["loss"] == pytest.approx(stock[0]["loss"], rel=1e-6)


@pytest.mark.smoke("paddlenlp")
@pytest.mark.parametrize(
    ("size", "settings"),
    [
        (2, {}),
        (2, TENSORS),
        (2, STAGES),
        (2, SHARDED),
        (1, HALVES),
        (2, STATIC | TENSORS),
        (2, TENSORS | {"use_intermediate_api": True}),
    ],
    ids=["data", "tensor", "stages", "sharding", "masters", "static", "intermediate"],
)
@with_auto_trainer
def test_killed_in_mid_epoch_it_ends_as_the_stock_trainer_does(tmp_path, size, settings):
    kill_and_resume(tmp_path, size, settings)


@with_paddlenlp
def test_the_same_under_the_newest_paddle(tmp_path):
    kill_and_resume(tmp_path, 2, TENSORS)


def go_through(folder, layouts, common):
    """Each job makes one step, from the very state that the last one ended with."""
    jobs = []
    for step, (size, layout) in enumerate(layouts, 1):
        jobs.append(run_ranks(size, train, folder, step, common | layout | {"seed": step}))
        if step > 1:
            same(whole(jobs[-1], "start"), whole(jobs[-2]))
    return jobs


def samples_of(jobs):
    """For each job, those that any of its ranks has trained on."""
    return [{n for seen in job for _, batch in seen["batches"] for n in batch} for job in jobs]


@with_auto_trainer
def test_it_goes_on_under_other_meshes_with_the_next_samples(tmp_path):
    layouts = [(2, {}), (2, TENSORS | TWICE), (4, STAGES), (2, SHARDED), (2, STATIC)]
    layouts += [(4, STAGES | TENSORS | TWICE), (2, {"sharding": "stage3"})]
    layouts += [(2, STATIC | TENSORS | TWICE), (2, {"sharding": "stage2"}), (1, TWICE)]
    done = samples_of(go_through(tmp_path, layouts, {"count": 40, "dropout": 0}))
    assert sorted(n for job in done for n in job) == list(range(40))


@with_auto_trainer
def test_masters_go_along_to_other_meshes_and_to_fleet(tmp_path):
    layouts = [(2, {}), (2, STAGES | TWICE), (1, FLEET | TWICE), (1, TWICE)]
    jobs = go_through(tmp_path, layouts, HALVES | {"dropout": 0})
    assert ("lm_head.weight", "master") in whole(jobs[-1])


@pytest.mark.parametrize(
    ("size", "layout", "common"),
    [(2, STAGES, {}), (2, SHARDED, {}), (1, {}, {"halves": "float16"})],
    ids=["stages", "sharding", "masters"],
)
@with_auto_trainer
def test_a_static_graph_that_cannot_run_here_takes_and_gives_the_state(
    tmp_path, size, layout, common
):
    common = common | {"gradient_accumulation_steps": 1, "ignore_data_skip": True}
    first, _, last = go_through(tmp_path, [(1, {}), (size, STATIC | layout), (1, {})], common)
    same(whole(last, "start"), whole(first))


@with_auto_trainer
def test_a_run_goes_between_fleet_and_meshes(tmp_path):
    """Each trainer and each number of ranks would shuffle these 25 samples in its own way."""
    layouts = [(1, FLEET | TWICE), (2, {}), (2, FLEET), (2, STAGES | TWICE), (1, FLEET | TWICE)]
    done = samples_of(go_through(tmp_path / "a", layouts, {"count": 25}))
    assert len(set().union(*done)) == sum(map(len, done)) == 20
    done = samples_of(go_through(tmp_path / "b", layouts[1:], {"count": 25}))
    assert len(set().union(*done)) >= 15  # Two ranks pad the epoch with one sample.


@pytest.mark.parametrize("fused", [False, True])
@with_auto_trainer
def test_a_model_computes_the_same_in_either_trainer_and_on_any_mesh(tmp_path, fused):
    common = {"dropout": 0, "fused": fused, "logging_steps": 1, "learning_rate": 0.1, "count": 24}
    expected = run_ranks(1, train, tmp_path / "alone", 9, common)[0]["log"]
    for steps, size, layout in [(4, 1, {}), (5, 1, FLEET), (7, 2, TENSORS), (9, 1, FLEET)]:
        log = run_ranks(size, train, tmp_path, steps, common | layout)[0]["log"]
    assert dict(log) == pytest.approx(dict(expected), rel=1e-4)


@with_auto_trainer
def test_ignore_data_skip_begins_the_epoch_again(tmp_path):
    first = run_ranks(2, train, tmp_path, 5, {})
    again = run_ranks(2, train, tmp_path, 7, {"ignore_data_skip": True, "seed": 1})
    same(whole(again, "start"), whole(first))
    assert [batch for _, batch in again[0]["batches"]] == [b for _, b in first[0]["batches"][3:]]


@pytest.mark.parametrize(
    ("size", "settings"),
    [(2, TENSORS), (2, STAGES), (1, HALVES), (2, STATIC | TENSORS)],
    ids=["tensor", "stages", "masters", "static"],
)
@with_auto_trainer
def test_it_takes_over_from_a_dist_ckpt(tmp_path, size, settings):
    settings = settings | {"count": 6, "save_steps": 4}
    stock = run_ranks(size, train, tmp_path, 7, settings | STOCK)
    resumed = run_ranks(size, train, tmp_path, 7, settings | {"seed": 1}, True)
    same(whole(resumed), whole(stock))
    others = [{}] if "to_static" in settings else [{}, FLEET]
    for number, other in enumerate(others):
        other |= {"halves": settings.get("halves"), "count": 6}
        job = (tmp_path / str(number), 5, other, str(tmp_path / "checkpoint-4"))
        same(whole(run_ranks(1, train, *job), "start"), whole(resumed, "start"))


@with_auto_trainer
def test_it_takes_over_from_a_unified_checkpoint(tmp_path):
    own = FLEET | STOCK | {"unified_checkpoint": True, "save_steps": 2}
    fleet = run_ranks(2, train, tmp_path, 2, own)
    same(whole(run_ranks(2, train, tmp_path, 3, TENSORS | TWICE, True), "start"), whole(fleet))


@pytest.mark.parametrize(
    ("size", "settings"),
    [(2, TENSORS), (2, STAGES), (2, HALVES), (2, STATIC | TENSORS)],
    ids=["tensor", "stages", "masters", "static"],
)
@with_auto_trainer
def test_the_stock_trainer_resumes_from_what_convert_writes(tmp_path, size, settings):
    settings = settings | {"dropout": 0, "count": 24}
    unbroken = run_ranks(size, train, tmp_path / "unbroken", 5, settings | STOCK)
    run_ranks(size, train, tmp_path, 2, settings)
    done = convert(tmp_path / "shardkeep", tmp_path / "out/checkpoint-2", "--max-shard-size", "20k")
    assert done.returncode == 0, done.stderr
    resumed = run_ranks(
        size,
        train,
        tmp_path / "out",
        5,
        settings | STOCK | {"seed": 1},
        str(tmp_path / "out/checkpoint-2"),
    )
    same(whole(resumed), whole(unbroken))
    written, saved = sk.open(tmp_path / "out/checkpoint-2"), sk.open(tmp_path / "shardkeep")
    name = "optimizer/lm_head.weight/exp_avg"
    assert written[name][...].tobytes() == saved[name][...].tobytes()


@pytest.mark.parametrize("to", ["paddle-dist", "paddle-unified"])
@with_auto_trainer
def test_a_run_converts_without_its_random_state_only_on_request(tmp_path, to):
    run_ranks(1, train, tmp_path, 2, {})
    done = convert(tmp_path / "shardkeep", tmp_path / "out", to=to, only=None)
    assert done.returncode == 2
    assert "no place for 'rng'" in done.stderr
    assert "--only '!rng'" in done.stderr
    assert not (tmp_path / "out").exists()
    done = convert(tmp_path / "shardkeep", tmp_path / "weights", to=to, only="!optimizer")
    assert done.returncode == 0, done.stderr


@with_auto_trainer
def test_a_run_of_fleet_gets_static_names_from_any_save_of_the_auto_trainer(tmp_path):
    os.chdir(tmp_path)
    fleet = run_ranks(2, train, "fleet", 2, FLEET)
    run_ranks(1, train, "auto", 1, STOCK | {"save_steps": 1})
    run_ranks(1, train, "ours", 1, {})
    example = block("docs/paddle-files.md", "--names-from").text
    subprocess.run([PROGRAM, *shlex.split(example)[1:]], check=True)
    assert not convert("fleet/shardkeep", "second", "--names-from", "ours/shardkeep").returncode
    for number, out in enumerate(("auto/checkpoint-500", "second")):
        settings = TENSORS | {"dropout": 0, "seed": 1}
        ours = run_ranks(2, train, f"new{number}", 3, settings, out)
        same(whole(ours, "start"), whole(fleet))
        same(whole(run_ranks(2, train, "stock", 3, settings | STOCK, out)), whole(ours))
    for layers, message in ((1, "lacks 'llama.layers.1"), (3, "also has 'llama.layers.2")):
        run_ranks(1, train, f"with{layers}", 1, {"layers": layers})
        done = convert("fleet/shardkeep", "no", "--names-from", f"with{layers}/shardkeep")
        assert f"another model, which {message}" in done.stderr
    done = convert("ours/shardkeep", "no", "--names-from", "fleet/shardkeep")
    assert "has no static names" in done.stderr
    assert not (tmp_path / "no").exists()


@with_auto_trainer
def test_the_best_step_is_loaded_at_the_end(tmp_path):
    """The CPU build crashes in AutoTrainer's own evaluation, so the scores are made up."""

    def train_for_the_best(_):
        settings = {"evaluation_strategy": "steps", "eval_steps": 1, "save_steps": 1}
        settings |= {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
        trainer = trainer_for(tmp_path / "best", 4, **settings | TENSORS)
        trainer.evaluate = lambda **_: {"eval_loss": abs(trainer.state.global_step - 2)}
        trainer.train()
        return state_of(trainer)

    found, expected = run_ranks(2, train_for_the_best), run_ranks(2, train, tmp_path, 2, TENSORS)
    weights = [key for key in found[0] if key[1] == "weight"]
    same({key: found[0][key] for key in weights}, {key: whole(expected)[key] for key in weights})


@with_auto_trainer
def test_what_it_cannot_do_is_refused_before_the_first_step(tmp_path):
    fusing = STATIC | SHARDED | {"sharding_parallel_config": "enable_tensor_fusion"}

    def refused(_):
        with pytest.raises(sk.InvalidError, match="enable_tensor_fusion is not supported"):
            trainer_for(tmp_path, 2, **fusing).train()

    run_ranks(2, refused)
    auto = trainer_for(tmp_path, 2)
    with pytest.raises(sk.InvalidError, match="needs PaddleNLP's AutoTrainer"):
        type("Plain", (Checkpointing, paddlenlp.trainer.Trainer), {})(auto.model, args=auto.args)


@with_auto_trainer
def test_the_manuals_example(tmp_path):
    stock = trainer_for(tmp_path, 3, ours=False)
    names = {"model": stock.model, "criterion": stock.criterion, "dataset": stock.train_dataset}
    block("docs/paddlenlp.md", "MyAutoTrainer").run(args=stock.args, **names)
    assert sk.open(tmp_path / "shardkeep")["optimizer/lm_head.weight/step"][...] == 3


@with_auto_trainer
def test_fleets_stock_trainer_resumes_from_a_run_on_meshes(tmp_path):
    settings = {"dropout": 0, "count": 24}
    run_ranks(2, train, tmp_path, 2, settings)
    out = str(tmp_path / "checkpoint-2")
    assert not convert(tmp_path / "shardkeep", out, to="paddle-unified").returncode
    own = settings | FLEET | STOCK | {"unified_checkpoint": True, "seed": 1}
    stock = run_ranks(2, train, tmp_path / "stock", 4, own, out)
    same(whole(stock), whole(run_ranks(2, train, tmp_path, 4, settings | FLEET)))


@with_auto_trainer
def test_a_buffer_does_not_hide_the_static_names_of_a_dist_ckpt(tmp_path):
    settings = STOCK | {"buffer": True, "dropout": 0, "count": 24, "save_steps": 2}
    unbroken = run_ranks(2, train, tmp_path, 4, settings)
    assert not convert(tmp_path / "checkpoint-2", tmp_path / "copy", only=None).returncode
    resumed = run_ranks(
        2, train, tmp_path / "new", 4, settings | {"seed": 1}, str(tmp_path / "copy")
    )
    same(whole(resumed), whole(unbroken))

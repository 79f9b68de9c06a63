"""shardkeep.lightning under each of Lightning's strategies, FSDP and DeepSpeed among them."""

import functools
import itertools

import pytest
import torch
from helpers import differing, steps_of
from resuming import check_follows, launch
from test_lightning import averaging
from torch.utils.data import DataLoader

import shardkeep as sk

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def real():
    import with_lightning_strategies

    return with_lightning_strategies


def names(value):
    return "-".join(value) or "plain" if isinstance(value, dict) else None


def ranks_for(strategy, ranks=2):
    return 1 if strategy == "single" else ranks


BF16 = {"precision": "bf16-true"}
ZERO = ("zero1", "zero2", "zero3", "zero2_offload", "zero3_offload")
SEVERAL_RANKS = ("ddp", "model_parallel", "fsdp", *ZERO)


@pytest.mark.parametrize(
    ("strategy", "options"),
    [
        *((name, {}) for name in ("single", "ddp", "model_parallel", "fsdp", "fsdp_flat")),
        ("zero2", {"precision": "16-mixed", "gradient_clip_val": 0.5}),
        ("zero1", {"data": "stateful", "callbacks": [averaging]}),
        ("fsdp_root", {"frozen": 1, "precision": "bf16-mixed"}),
        ("zero1", {}),
        ("zero2", BF16),
        ("zero3", BF16 | {"frozen": 1}),
        ("zero2_offload", BF16 | {"frozen": 1}),
        ("zero3_offload", BF16),
        # An epoch of 9 batches ends within a gradient accumulation.
        ("zero2", {"limit_train_batches": 9}),
        ("zero3", {"data": "stream", "size": 5, "accumulate_grad_batches": 3}),
    ],
    ids=names,
)
def test_killed_in_each_epoch_it_restarts_from_memory_bit_equal(real, tmp_path, strategy, options):
    ranks = ranks_for(strategy)
    job = functools.partial(launch, ranks, real.fit, **{"size": 4 // ranks} | options)
    unbroken = job(tmp_path / "unbroken", strategy, 1)
    job(tmp_path / "run", strategy, 1, fatal=6)
    second = job(tmp_path / "run", strategy, 2, fatal=10)
    resumed = job(tmp_path / "run", strategy, 3)
    assert resumed[0].tensors["log"][-1].endswith("from memory")
    for own, middle, expected in zip(resumed, second, unbroken, strict=True):
        assert middle.notes[0][0] > 0
        assert 0 < len(own.notes) < len(expected.notes) / 2
        assert own.notes == expected.notes[-len(own.notes) :]
        assert differing(own.tensors | {"log": 0}, expected.tensors | {"log": 0}) == []


@pytest.mark.parametrize(
    "chain",
    [
        (("single", 1), ("ddp", 2), ("model_parallel", 3), ("ddp", 3)),
        (("model_parallel", 2), ("fsdp", 3), ("fsdp_flat", 2), ("single", 1)),
        (("zero1", 2), ("zero2", 3), ("zero3", 2), ("zero1", 3)),
        (("zero2_offload", 3), ("zero3_offload", 2), ("zero3", 3), ("zero2", 2)),
        (("fsdp_root", 2), ("zero3_offload", 3), ("zero2_offload", 2), ("fsdp", 3)),
    ],
    ids=lambda chain: "-".join(f"{name}x{ranks}" for name, ranks in chain),
)
def test_on_other_ranks_the_state_is_bit_equal_and_each_sample_is_seen_once(real, tmp_path, chain):
    def job(name, strategy, ranks, **options):
        options |= {"length": 60, "size": 12 // per_step // ranks, "dropout": 0}
        options["accumulate_grad_batches"] = per_step
        return launch(ranks, real.fit, tmp_path / name, strategy, 1, **options)

    # DeepSpeed scales accumulated gradients in its own way, so a mixed chain accumulates none.
    per_step = 2 if len({name in ZERO for name, _ in chain}) == 1 else 1
    # An epoch has 5 steps, and the jobs end after steps 2, 6 and 8.
    kills = (3 * per_step, 5 * per_step, 2 * per_step + 1, None)
    jobs = [
        job("run", *each, fatal=at, witness=True) for each, at in zip(chain, kills, strict=True)
    ]
    for step in (2, 6, 8):
        saved, resumed = (torch.load(tmp_path / f"run.{x}{step}") for x in ("after", "resumed"))
        assert len(saved) == 14 and differing(saved, resumed) == []
    check_follows(job("unbroken", *chain[0]), jobs, 60, 2)
    # The epoch's metrics cover the batches of all three jobs that had a part in it.
    notes = [note for outcomes in jobs[1:] for outcome in outcomes for note in outcome.notes]
    every = jobs[-1][0].tensors["events"][-1][2][2]
    assert {step for step, _, loss in notes if loss in every} == set(range(5, 10))


@pytest.mark.parametrize("strategy", [*SEVERAL_RANKS, "fsdp_sharded_files"])
def test_it_begins_with_lightnings_own_checkpoint(real, tmp_path, strategy):
    from lightning.pytorch.callbacks import ModelCheckpoint

    def job(ranks, seed, **options):
        options |= {"length": 24, "size": 6 // ranks, "dropout": 0, "witness": True}
        return launch(ranks, real.fit, tmp_path / "run", strategy, seed, **options)

    job(2, 1, saving=lambda: ModelCheckpoint(tmp_path, "own"), max_epochs=1)
    second = job(2, 2, ckpt_path=tmp_path / "own.ckpt", fatal=4)
    # The same script goes on with its own run, on ranks for which DeepSpeed's files are not.
    third = job(3, 3, ckpt_path=tmp_path / "own.ckpt")
    seen = [note[1] for outcome in second for note in outcome.notes if note[0] == 2]
    seen += [note[1] for outcome in third for note in outcome.notes]
    assert sorted(itertools.chain(*seen)) == list(range(24))
    for step in (2, 3):
        saved, resumed = (torch.load(tmp_path / f"run.{x}{step}") for x in ("after", "resumed"))
        assert differing(saved, resumed) == []
    assert [event[1] for event in third[0].tensors["events"] if event[0] == "end"] == [2, 4]
    assert steps_of(tmp_path / "run/shardkeep")[-1] == 4


@pytest.mark.parametrize(
    ("strategy", "options"),
    [
        *((name, {}) for name in ("ddp", "model_parallel", "fsdp", "zero1")),
        *((name, BF16) for name in ZERO[1:]),
    ],
    ids=names,
)
def test_the_best_step_loads_for_evaluation(real, path, strategy, options):
    def work(_):
        task, data = real.ShardableTask(scores=[3, 1, 2]), DataLoader(range(2))
        callback = real.ModelCheckpoint(path, monitor="score")
        settings = options | {"max_epochs": 3, "num_sanity_val_steps": 0}
        trainer = real.trainer_for(path.parent, strategy, callback, **settings)
        with real.no_gather():
            trainer.fit(task, DataLoader(range(8), 2), data)
            task.scores = None
            trainer.validate(task, data, ckpt_path="best", verbose=False)
            other = real.trainer_for(path.parent, strategy, real.ModelCheckpoint(path), **options)
            other.test(new := real.ShardableTask(), data, callback.best_model_path, verbose=False)
        return task.outputs + new.outputs

    for outcome in launch(2, work):
        first, best, last, validated, tested = outcome.tensors
        assert first != best != last and validated == tested == best
    assert steps_of(path) == [4, 6]


@pytest.mark.parametrize("strategy", ["single", *SEVERAL_RANKS, "fsdp_root"])
def test_a_run_with_other_frozen_weights_is_not_resumed(real, path, strategy):
    def job(ranks, seed, frozen, **options):
        ranks = ranks_for(strategy, ranks)
        options |= {"length": 24, "size": 6 // ranks, "frozen": frozen}
        return launch(ranks, real.fit, path, strategy, seed, **options)

    job(2, 1, frozen=1, max_epochs=1)
    with pytest.raises(AssertionError, match="at step 2, which began with other frozen weights"):
        job(2, 1, frozen=2)
    assert job(3, 2, frozen=1)[0].notes[0][0] == 2


@pytest.mark.parametrize("strategy", ZERO)
def test_under_deepspeed_an_epochs_short_last_step_is_as_under_ddp(real, tmp_path, strategy):
    def weights(name):
        options = {"length": 26, "dropout": 0, "accumulate_grad_batches": 3}
        outcome, _ = launch(2, real.fit, tmp_path / name, name, 1, **options)
        assert outcome.tensors["step"] == 6
        stored = sk.open(tmp_path / name / "shardkeep")
        return stored["model/net.0.weight"][...], stored["optimizer/net.0.weight/exp_avg"][...]

    weight, moment = weights(strategy)
    # Lightning divides the loss by the batches of a step, and DeepSpeed does so again.
    torch.testing.assert_close((weight, moment * 3), weights("ddp"))


@pytest.mark.parametrize("strategy", ["fsdp", "zero3"])
def test_divergence_in_a_shard_is_an_error(real, path, strategy):
    def work(_):
        task = real.ShardableTask()
        task.net[3].weight.data[0, -1] = float("nan")
        task.mean.nan_strategy = task.every.nan_strategy = 0.0
        trainer = real.trainer_for(path, strategy, real.ModelCheckpoint(), max_epochs=1)
        with pytest.raises(sk.InvalidError, match=r"diverged: after step 1, 'net\."):
            trainer.fit(task, DataLoader(range(4), 2), DataLoader(range(2)))

    launch(2, work)


def test_what_would_not_resume_is_refused(real, path):
    from with_lightning import Thawing

    def work(_):
        class WeightAveraging(real.Callback): ...

        data = DataLoader(range(16), 2), DataLoader(range(2))
        for strategy, callback, name in (
            ("fsdp", WeightAveraging(), "WeightAveraging"),
            ("zero3", WeightAveraging(), "WeightAveraging"),
            ("fsdp", Thawing(), "Finetuning"),
        ):
            trainer = real.trainer_for(path, strategy, real.ModelCheckpoint(), callback)
            with pytest.raises(sk.InvalidError, match=rf"{name} is not .* under FSDPStrategy"):
                trainer.fit(real.ShardableTask(), *data)

        for strategy in ("fsdp", "zero3"):
            task = real.ShardableTask()
            task.on_save_checkpoint = lambda c: c.update(copy=c["state_dict"]["net.0.weight"] * 2)
            with pytest.raises(sk.InvalidError, match=r"lightning/copy.* meta"):
                real.trainer_for(path, strategy, real.ModelCheckpoint()).fit(task, *data)

        task = real.ShardableTask()
        task.on_train_batch_start = lambda _, number: -1 if number == 3 else None
        callback = real.ModelCheckpoint(path / "other")
        with pytest.raises(sk.InvalidError, match="epoch 0 has ended within a gradient accum"):
            real.trainer_for(path, "zero2", callback, accumulate_grad_batches=2).fit(task, *data)

    launch(2, work)

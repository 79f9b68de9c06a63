"""shardkeep.transformers under DeepSpeed and FSDP."""

import contextlib

import pytest
from helpers import bits, steps_of
from resuming import check_follows, check_handed_over, check_resumed, launch

import shardkeep as sk

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]

STRATEGIES = {
    "ddp": {},
    "fsdp1": {"sharded": 1},
    "fsdp2": {"sharded": 2},
    "zero1": {"zero": 1},
    "zero2": {"zero": 2},
    "zero3": {"zero": 3},
    "zero2-offload": {"zero": 2, "offload": True},
    "zero3-offload": {"zero": 3, "offload": True},
}
ALL = STRATEGIES | {f"{name}-lora": own | {"lora": True} for name, own in STRATEGIES.items()}
MOST = [*STRATEGIES, "ddp-lora", "fsdp1-lora", "fsdp2-lora", "zero2-lora", "zero3-lora"]
SMALL = {"per_device_train_batch_size": 2}


@pytest.fixture(scope="module")
def real():
    import with_deepspeed  # noqa: F401  Takes seconds, which each rank would spend.
    import with_transformers

    return with_transformers


@pytest.mark.parametrize("strategy", ALL)
def test_a_run_that_is_killed_in_each_epoch_ends_bit_equal_to_the_plain_trainers(
    real, tmp_path, strategy
):
    """The first restart is from memory, as no step is in storage by then."""
    options = ALL[strategy] | SMALL | {"by_name": True}
    unbroken = launch(
        2, real.train, tmp_path / "own", 1, kind=real.Watched, save_strategy="no", **options
    )
    launch(2, real.train, tmp_path / "run", 1, fatal=6, **options)
    second = launch(2, real.train, tmp_path / "run", 2, fatal=10, **options)
    assert second[0].notes == unbroken[0].notes[4:13]
    resumed = launch(2, real.train, tmp_path / "run", 3, **options)
    check_resumed(resumed, unbroken, (6, 10))
    real.check_final(tmp_path / "run/final", unbroken[0].tensors, options.get("lora"))


@pytest.mark.parametrize(
    "strategies",
    [
        ("zero3", "zero2", "ddp", "zero1", "zero3-offload"),
        ("fsdp1", "zero2-offload", "fsdp1", "fsdp2", "ddp"),
        ("zero3-lora", "fsdp2-lora", "zero2-lora", "fsdp1-lora", "ddp-lora"),
    ],
    ids="-".join,
)
def test_on_other_ranks_and_strategies_the_state_is_equal_and_each_sample_is_seen_once(
    real, tmp_path, strategies
):
    def job(ranks, name, strategy, **options):
        options |= {"per_device_train_batch_size": 12 // ranks, "dropout": 0, "length": 120}
        return launch(
            ranks, real.train, tmp_path / name, 1, by_name=True, **ALL[strategy], **options
        )

    plans = zip((2, 3, 2, 3, 2), strategies, (6, 4, 8, 4, None), strict=True)
    jobs = [job(ranks, "run", strategy, fatal=fatal) for ranks, strategy, fatal in plans]
    check_handed_over(jobs)
    check_follows(
        job(1, "unbroken", "ddp-lora" if "lora" in strategies[0] else "ddp"), jobs, 120, 2
    )


@pytest.mark.parametrize(
    ("strategy", "in_parts"),
    [*((name, False) for name in MOST), *((name, True) for name in MOST if "fsdp" in name)],
)
def test_it_takes_over_the_trainers_own_checkpoint(real, path, strategy, in_parts):
    options = ALL[strategy] | SMALL | {"by_name": True, "logging_steps": 2}
    options |= {"in_parts": True} if in_parts else {}
    unbroken = launch(2, real.train, path / "own", 1, kind=real.Watched, **options)
    resumed = launch(
        2, real.train, path / "run", 2, resume=str(path / "own/checkpoint-4"), **options
    )
    check_resumed(resumed, unbroken, (16,))


def test_adafactor_on_partitions_resumes_bit_equal_and_on_other_ranks(real, tmp_path):
    def job(name, ranks=2, **options):
        options |= {"zero": 2, "optim": "adafactor", "per_device_train_batch_size": 6 // ranks}
        return launch(ranks, work, tmp_path / name, **options)

    def work(watch, path, **options):
        trainer = real.trainer_of(path, length=36, **options)
        trainer.watch = watch
        trainer.train()
        return {name: bits(x) for name, x in trainer.model.state_dict().items()}

    unbroken = job("own", kind=real.Watched)
    for name in ("run", "moved"):
        job(name, fatal=5)
    check_resumed(job("run"), unbroken, (8,))
    assert job("moved", 3)[0].notes[0][0] == 2


def test_deepspeeds_own_checkpoint_goes_to_another_size_and_stage(real, path):
    def job(ranks, name, **options):
        options |= {"per_device_train_batch_size": 12 // ranks, "dropout": 0, "length": 120}
        return launch(ranks, real.train, path / name, 1, by_name=True, **options)

    jobs = [job(2, "run", kind=real.Watched, zero=3, fatal=10), job(3, "run", resume=True, zero=2)]
    check_handed_over(jobs)
    check_follows(job(1, "unbroken"), jobs, 120, 2)


@pytest.mark.parametrize("strategy", MOST)
def test_the_best_model_is_from_before_a_restart(real, path, strategy):
    options = ALL[strategy] | SMALL | {"by_name": True, "scores": [5, 2, 9, 2, 8]}
    options |= {"load_best_model_at_end": True, "save_total_limit": 1}
    first, _ = launch(2, real.train, path, 1, fatal=10, **options)
    launch(2, real.train, path, 2, **options)
    assert steps_of(path / "shardkeep") == [4, 10]
    real.check_final(path / "final", first.states[-1], options.get("lora"))


@pytest.mark.parametrize("strategy", ["zero3", "fsdp2", "zero3-lora"])
def test_save_model_writes_beside_the_run_with_no_gather(real, path, strategy):
    def work(watch):
        trainer = real.trainer_of(path, max_steps=2, **ALL[strategy])
        trainer.train()
        trainer.save_model()
        return real.state_of(trainer.model_wrapped, trainer.optimizer)

    first, _ = launch(2, work)
    real.check_final(path, first.tensors, "lora" in strategy)
    assert steps_of(path / "shardkeep") == [2]
    assert (path / "final/config.json").exists() != ("lora" in strategy)


@pytest.mark.parametrize("strategy", ["ddp-lora", "fsdp2-lora", "zero3-lora"])
def test_other_frozen_weights_or_another_adapter_are_another_job(real, path, strategy):
    def work(_, message, base=0, **adapter):
        trainer = real.trainer_of(path, max_steps=2 + bool(message), **ALL[strategy])
        vars(trainer.model.peft_config["default"]).update(adapter)
        trainer.model.transformer.ln_f.bias.data[-1] += base
        with pytest.raises(sk.InvalidError, match=message) if message else contextlib.nullcontext():
            trainer.train()

    launch(2, work, None)
    launch(2, work, "other frozen weights", base=1)
    launch(2, work, r"other settings \(default.lora_dropout=0.2\)", lora_dropout=0.5)
    assert steps_of(path / "shardkeep") == [2]

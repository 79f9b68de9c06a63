"""shardkeep.transformers under the real Trainer, Accelerate and PEFT."""

import functools

import pytest
import torch
import transformers
from helpers import bits, differing, run_ranks, steps_of
from resuming import check_follows, check_resumed, launch

import shardkeep as sk

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]

PERSISTENT = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}


@pytest.fixture(scope="module")
def real():
    import with_transformers

    return with_transformers


def masking(rows):
    import with_transformers

    return with_transformers.masking(rows)


@pytest.mark.smoke("transformers")
@pytest.mark.parametrize(
    ("size", "fatal", "options"),
    [
        (2, (4, 10), {"per_device_train_batch_size": 2}),
        (2, (6, 8), {"per_device_train_batch_size": 2, "sharded": 2}),
        (2, (6, 8), {"per_device_train_batch_size": 2, "lora": True}),
        (1, (11, 4), {}),
        (1, (4, 4, 6), {"data_collator": masking, "eval_strategy": "epoch"}),
        (1, (6, 8), {"eval_strategy": "steps", "eval_steps": 2, **PERSISTENT}),
        (1, (6, 8), {"length": None, "max_steps": 10}),
        (1, (6, 8), {"train_sampling_strategy": "group_by_length", "dataloader_num_workers": 1}),
    ],
    ids=lambda value: "-".join(map(str, value)) if not isinstance(value, int) else None,
)
def test_a_run_that_is_killed_ends_bit_equal_to_the_plain_trainers(
    real, tmp_path, size, fatal, options
):
    plain = {"kind": real.Watched, "save_strategy": "no"}
    unbroken = launch(size, real.train, tmp_path / "unbroken", 1, **plain, **options)
    for batch in fatal:
        launch(size, real.train, tmp_path / "run", 1, fatal=batch, **options)
    resumed = launch(size, real.train, tmp_path / "run", 2, **options)
    check_resumed(resumed, unbroken, fatal)
    if options.get("lora"):
        final = real.peft.PeftModel.from_pretrained(real.model_of(0), tmp_path / "run/final")
    else:
        final = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/final")
    assert all(bits(x) == resumed[0].tensors[name] for name, x in final.state_dict().items())


def test_under_the_default_budget_a_run_that_is_killed_ends_bit_equal(real, tmp_path):
    options = {"per_device_train_batch_size": 2, "data_collator": masking}
    unbroken = launch(2, real.train, tmp_path / "unbroken", 1, kind=real.Watched, **options)
    for batch in (4, 10):
        launch(2, real.train, tmp_path, 1, fatal=batch, snapshot_steps=None, **options)
    resumed = launch(2, real.train, tmp_path, 2, snapshot_steps=None, **options)
    check_resumed(resumed, unbroken, fatal=(2, 2))  # A job's first saves are never skipped.


def test_a_signal_to_one_rank_stops_all_and_the_run_goes_on_bit_equal(real, tmp_path):
    options = {"per_device_train_batch_size": 2, "num_train_epochs": 1, "eval_strategy": "epoch"}
    unbroken = launch(2, real.train, tmp_path / "unbroken", 1, kind=real.Watched, **options)
    options |= {"snapshot_steps": 0, "checkpointer": {"preempt": True}}
    for batch, step, steps in ((5, 3, [3]), (4, 5, [3, 4, 5])):  # Step 5 is the last.
        stopped = launch(2, real.train, tmp_path, 1, warned=batch, **options)
        assert [outcome.tensors.step for outcome in stopped] == [step, step]
        assert steps_of(tmp_path / "shardkeep") == steps
    assert not (tmp_path / "final").exists()
    for own, expected in zip(launch(2, real.train, tmp_path, 2, **options), unbroken, strict=True):
        assert differing(own.tensors, expected.tensors) == []
    final = sk.open(tmp_path / "final")["model/transformer.wte.weight"]
    assert bits(final[...]) == unbroken[0].tensors["transformer.wte.weight"]


def test_on_4_then_2_then_3_ranks_each_sample_is_seen_once(real, tmp_path):
    def job(ranks, name, per_step, **options):
        options |= {"per_device_train_batch_size": 24 // ranks // per_step, "dropout": 0}
        options |= {"gradient_accumulation_steps": per_step, "length": 120}
        return launch(ranks, real.train, tmp_path / name, 1, **options)

    jobs = [job(4, "run", 2, fatal=6), job(2, "run", 3, fatal=14, sharded=2), job(3, "run", 1)]
    check_follows(job(1, "unbroken", 1), jobs, 120, 2)


def test_with_another_global_batch_the_epoch_goes_on_at_its_sample(real, path):
    (first,) = launch(1, real.train, path, 1, fatal=5)
    (rest,) = launch(1, real.train, path, 1, per_device_train_batch_size=3)
    seen = [sample for _, own, _ in first.notes + rest.notes for sample in own]
    assert sorted(seen[:38]) == sorted(seen[38:]) == list(range(38))
    assert rest.tensors["rates 0"] == [0, 0]


def alone(work):
    """Accelerate's state is global, so each case has a process."""

    def main(_):
        import torch.distributed as dist

        dist.destroy_process_group()
        work()

    run_ranks(1, main)


def test_retention_and_the_best_model_hold_across_a_restart(real, path):
    options = {"scores": [5, 2, 9, 2, 8], "load_best_model_at_end": True, "save_total_limit": 1}
    launch(1, real.train, path, 1, fatal=14, **options)
    (resumed,) = launch(1, real.train, path, 2, **options)
    assert steps_of(path / "shardkeep") == [4, 10]
    name = "transformer.wte.weight"
    best, last = (sk.open(path / f"shardkeep/step-{n:09}")[f"model/{name}"] for n in (4, 10))
    final = sk.open(path / "final")[f"model/{name}"]
    assert resumed.tensors[name] == bits(best[...]) == bits(final[...]) != bits(last[...])


class Diverging(transformers.TrainerCallback):
    def __init__(self, step=5):
        self.step = step

    def on_step_end(self, args, state, control, model, **_):
        bias = model.transformer.ln_f.bias.data
        if state.global_step == self.step and not hasattr(bias, "to_local"):
            bias[0] = float("nan")
        elif state.global_step == self.step and args.process_index == 1:
            bias.to_local()[0] = float("nan")


@pytest.mark.parametrize(("ranks", "first", "kept"), [(1, 1, 6), (2, 6, 5)])
def test_a_model_that_has_diverged_is_an_error_and_is_not_exported(real, path, ranks, first, kept):
    """On 2 ranks, only the second one's shard has NaN."""
    options = {"max_steps": 6, "sharded": 2 * (ranks > 1), "callbacks": [Diverging(first)]}

    def work(watch):
        with pytest.raises(sk.InvalidError, match=r"diverged: after step 6, 'transformer\."):
            real.train(watch, path, 1, **options)

    launch(ranks, work)
    assert not (path / "final").exists()
    with sk.Checkpointer(path / "shardkeep") as ckpt:
        assert ckpt.restore({"trainer": None}) == kept


@pytest.mark.parametrize(("ranks", "last"), [(1, 8), (2, 6)])
def test_a_step_that_is_not_finite_is_not_the_best_whatever_its_metric(real, path, ranks, last):
    options = {"scores": [5, 3, 2, 1], "load_best_model_at_end": True, "save_total_limit": 1}
    launch(ranks, real.train, path, 1, max_steps=last, callbacks=[Diverging()], **options)
    assert steps_of(path / "shardkeep") == [4, last]
    best, final = sk.open(path / "shardkeep/step-000000004"), sk.open(path / "final")
    for name in ("model/transformer.ln_f.bias", "model/transformer.wte.weight"):
        assert bits(final[name][...]) == bits(best[name][...])


def test_early_stopping_counts_on_after_a_restart(real, path):
    options = {"scores": [1, 2, 3, 4, 5], "callbacks": [transformers.EarlyStoppingCallback(3)]}
    launch(1, real.train, path, 1, fatal=14, **options)
    launch(1, real.train, path, 1, **options)
    assert steps_of(path / "shardkeep") == [2, 4, 6, 8]


def test_it_goes_on_from_the_trainers_own_checkpoint(real, tmp_path):
    (unbroken,) = launch(1, real.train, tmp_path / "own", 1, kind=real.Watched)
    start = str(tmp_path / "own/checkpoint-4")
    launch(1, real.train, tmp_path / "run", 2, resume=start, fatal=6)
    (resumed,) = launch(1, real.train, tmp_path / "run", 3, resume=start)
    assert resumed.notes == unbroken.notes[12:]
    # The Trainer's own checkpoint lacks the losses since its last log.
    assert differing(resumed.tensors, unbroken.tensors) == ["log"]


def test_it_goes_on_from_the_trainers_own_checkpoint_in_a_streams_second_pass(real, tmp_path):
    options = {"length": 0, "max_steps": 12, "dropout": 0}
    (unbroken,) = launch(1, real.train, tmp_path / "own", 1, kind=real.Watched, **options)
    start = str(tmp_path / "own/checkpoint-8")
    (resumed,) = launch(1, real.train, tmp_path / "run", 2, resume=start, **options)
    assert resumed.notes == unbroken.notes[16:]


def test_a_rollback_and_a_longer_run(real, path):
    options = {"lr_scheduler_type": "constant"}
    (unbroken,) = launch(1, real.train, path / "unbroken", 1, **options)
    launch(1, real.train, path, 1, max_steps=7, **options)
    for resume, done in ((True, 7), (str(path / "shardkeep/step-000000004"), 4)):
        (resumed,) = launch(1, real.train, path, 2, resume=resume, **options)
        assert resumed.notes == unbroken.notes[2 * done :]
        assert differing(resumed.tensors, unbroken.tensors) == []


def test_a_run_that_may_not_be_meant_is_not_resumed(real, path):
    def work():
        with pytest.raises(sk.Error, match="has no checkpoint"):
            real.trainer_of(path).train(True)
        real.trainer_of(path).train()
        for resume, options, message in [
            (None, {}, "which is finished"),
            (None, {"learning_rate": 0.5}, r"other settings \(learning_rate=0.01"),
            (False, {}, "asks not to resume"),
        ]:
            trainer = real.trainer_of(path, **options)
            before = bits(trainer.model.lm_head.weight)
            with pytest.raises(sk.Error, match=message):
                trainer.train(resume)
            assert bits(trainer.model.lm_head.weight) == before
        trainer = real.trainer_of(path)
        trainer.model.extra = torch.nn.Linear(1, 1)
        with pytest.raises(sk.Error, match=r"lacks 'model/extra.*with sk\.load") as caught:
            trainer.train(True)
        assert "strict" not in str(caught.value)
        with pytest.raises(sk.Error, match="auto_find_batch_size is not supported"):
            real.trainer_of(path, auto_find_batch_size=True)
        with pytest.raises(sk.Error, match="must come before"):
            type("Wrong", (transformers.Trainer, real.Checkpointing), {})

    alone(work)
    assert steps_of(path / "shardkeep") == [4, 8, 10]


def test_another_base_model_or_lora_alpha_is_another_run(real, path):
    def trainer_of(base, alpha, steps):
        trainer = real.trainer_of(path, lora=True, max_steps=steps)
        trainer.model.config.name_or_path = base
        trainer.model.peft_config["default"].lora_alpha = alpha
        return trainer

    def work():
        trainer_of("/disk1/small", 8, 1).train()
        for base, alpha, changed in (("other", 8, "base_model='small'"), ("small", 64, "lora_a")):
            with pytest.raises(sk.Error, match=rf"other settings \({changed}"):
                trainer_of(base, alpha, 2).train()
        assert trainer_of("/disk2/small", 8, 2).train().global_step == 2

    alone(work)


def test_another_optimizer_config_or_pretrained_weights_are_another_run(real, path, tmp_path):
    def trainer_of(steps, rate=0.01, config=(), **options):
        trainer = real.trainer_of(path, max_steps=steps, **options)
        model = type(trainer.model).from_pretrained(tmp_path / "base", **dict(config))
        optimizer = torch.optim.AdamW(model.parameters(), rate)
        given = {"train_dataset": trainer.train_dataset, "optimizers": (optimizer, None)}
        return real.Ours(model, trainer.args, **given)

    def work():
        real.model_of(1).save_pretrained(tmp_path / "base")
        trainer = trainer_of(1, lr_scheduler_type="constant")
        trainer.train()
        trainer.args.max_steps = 2  # The same objects go on, though they are trained by now.
        assert trainer.train().global_step == 2
        longer = functools.partial(trainer_of, 3, lr_scheduler_type="constant")
        for change, message in (
            ({"rate": 0.5}, "optimizer.lr=0.01"),
            ({"warmup_steps": 2}, "warmup_steps=None"),
            ({"config": {"activation_function": "relu"}}, "config.activation_function='gelu_new'"),
        ):
            with pytest.raises(sk.InvalidError, match=rf"other settings \({message}\)"):
                longer(**change).train()
        assert longer(gradient_checkpointing=True).train().global_step == 3
        if real.IS_OLDER:  # It leaves no mark on a model that it has loaded.
            return
        real.model_of(2).save_pretrained(tmp_path / "base")
        with pytest.raises(sk.InvalidError, match="began with another model"):
            trainer_of(4, lr_scheduler_type="constant").train()

    alone(work)


def test_a_random_head_on_frozen_pretrained_weights_is_the_same_run(real, path, tmp_path):
    def train(seed):
        trainer = real.trainer_of(path, max_steps=seed)
        model = type(trainer.model).from_pretrained(tmp_path / "base").requires_grad_(False)
        torch.manual_seed(seed)
        model.lm_head = torch.nn.Linear(12, 130)
        return real.Ours(model, trainer.args, train_dataset=trainer.train_dataset).train()

    def work():
        real.model_of(1).save_pretrained(tmp_path / "base")
        train(1)
        before = sk.open(path / "shardkeep")["optimizer/lm_head.bias/step"][...]
        train(2)
        assert (before, sk.open(path / "shardkeep")["optimizer/lm_head.bias/step"][...]) == (1, 2)

    alone(work)


def test_a_failure_on_one_rank_reaches_all(real, path):
    class Logging(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            state.log_history.append({"thing": object()})

    def work(_):
        trainer = real.trainer_of(path, callbacks=[Logging()])
        is_odd = trainer.args.process_index == 1
        with pytest.raises(sk.InvalidError, match="rank 1: resume_from_checkpoint must be on a"):
            trainer.train("memory://run" if is_odd else None)
        with pytest.raises(sk.NotFoundError, match="rank 1: the script passes resume_from"):
            trainer.train(True if is_odd else None)
        with pytest.raises(sk.InvalidError, match="rank 0: 'trainer/log_history' holds a object"):
            trainer.train()

    launch(2, work)

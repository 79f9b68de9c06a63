"""PaddleNLP's real Trainer, with a small Llama."""

import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from paddle_ranks import die_together, paddle, paddlenlp, run_ranks, with_paddlenlp
from paddle_states import descend, let_fleet_run_on_a_cpu, net, same, shares_of, whole_of
from pages import block

import shardkeep as sk
from shardkeep._storage.program import PROGRAM
from shardkeep.paddlenlp import Checkpointing

pytestmark = pytest.mark.heavy

SAMPLES = [dict.fromkeys(("input_ids", "labels"), np.arange(n, n + 6) % 16) for n in range(12)]


def trainer_for(folder, steps, *, ours=True, forward=True, tied=False, seed=0, **settings):
    let_fleet_run_on_a_cpu()
    own = ("snapshot_steps", "checkpointer", "compute_metrics")
    options = {key: settings.pop(key) for key in own if key in settings}
    usual = {"gradient_accumulation_steps": 2, "save_steps": 100, "learning_rate": 0.01}
    arguments = paddlenlp.trainer.TrainingArguments(
        str(folder),
        device="cpu",
        do_train=True,
        max_steps=steps,
        max_grad_norm=0,
        lr_scheduler_type="constant_with_warmup",
        warmup_steps=0 if not forward else 4,
        per_device_train_batch_size=1 if paddle.distributed.get_world_size() > 1 else 2,
        report_to=["none"],
        disable_tqdm=True,
        **usual | settings,
    )
    config = paddlenlp.transformers.LlamaConfig(
        vocab_size=16 if forward else 640,  # So that stages cut a tied weight differently.
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
        fuse_attention_ffn=True,
        tie_word_embeddings=tied,
        tensor_parallel_degree=arguments.tensor_parallel_degree,
        tensor_parallel_rank=arguments.tensor_parallel_rank,
    )
    paddle.seed(seed)
    kind = "LlamaForCausalLM" + "Pipe" * (arguments.pipeline_parallel_degree > 1)
    model = getattr(paddlenlp.transformers, kind)(config)

    class Plain(paddlenlp.trainer.Trainer):
        def training_step(self, wrapped, inputs):
            return super().training_step(wrapped, inputs) if forward else descend(self.model)

    class Trainer(Checkpointing, Plain):
        pass

    if forward:
        model.llama.norm.register_forward_post_hook(
            lambda layer, _, hidden: paddle.nn.functional.dropout(hidden, 0.2, None, layer.training)
        )
    kind = Trainer if ours else Plain
    return kind(model, args=arguments, train_dataset=SAMPLES, eval_dataset=SAMPLES[:2], **options)


def shares(trainer):
    weights = trainer.model.state_dict()
    return shares_of(weights, trainer.optimizer, trainer.args.tensor_parallel_rank)


def bits(by_rank):
    return {key: array.tobytes() for key, array in whole_of(by_rank, {}).items()}


def train(_, folder, steps, settings, resume=None, die_at=None):
    class Killer(paddlenlp.trainer.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == die_at:
                die_together()

    trainer = trainer_for(folder, steps, **settings)
    trainer.add_callback(Killer())
    assert trainer.train(resume).global_step == steps
    return shares(trainer)


def steps_in(folder):
    return sorted(int(m.parent.name[5:]) for m in Path(folder).glob("shardkeep/*/manifest.json"))


@pytest.mark.smoke("paddlenlp")
@pytest.mark.parametrize("size", [1, 2])
@with_paddlenlp
def test_a_killed_trainer_goes_on_bit_equal(tmp_path, size):
    """An epoch has three steps. It is killed at the end of one, and in the middle of the next."""
    unbroken = run_ranks(size, train, tmp_path / "unbroken", 7, {"ours": size == 1})
    for seed, step in enumerate((3, 5)):
        run_ranks(size, train, tmp_path, 7, {"seed": seed}, None, step, may_die=range(size))
    for resume in (None, True):  # The second has nothing left to do.
        same(bits(run_ranks(size, train, tmp_path, 7, {"seed": 2}, resume)), bits(unbroken))
    assert steps_in(tmp_path)[-1] == 7


def train_until_preempted(rank, folder, settings, step):
    """The last rank gets SIGTERM during `step`. Returns where it has stopped and evaluated."""

    class Warner(paddlenlp.trainer.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if (state.global_step + 1, rank + 1) == (step, args.world_size):
                signal.raise_signal(signal.SIGTERM)

        def on_evaluate(self, args, state, control, **_):
            evaluated.append(state.global_step)

    trainer, evaluated = trainer_for(folder, 7, **settings), []
    trainer.add_callback(Warner())
    with pytest.raises(sk.Preempted) as stop:
        trainer.train()
    return stop.value.step, evaluated


@with_paddlenlp
def test_a_signal_to_one_rank_stops_all_and_the_run_goes_on_bit_equal(tmp_path):
    """Step 3 ends an epoch, whose evaluation must not be lost. Step 7 is the last."""
    settings = {"evaluation_strategy": "epoch"}
    unbroken = run_ranks(2, train, tmp_path / "unbroken", 7, settings | {"ours": False})
    settings |= {"snapshot_steps": 0, "checkpointer": {"preempt": True}}
    for step, evaluated in ((2, []), (3, [3]), (7, [6, 7])):
        stopped = run_ranks(2, train_until_preempted, tmp_path, settings, step)
        assert (stopped, steps_in(tmp_path)[-1]) == ([(step, evaluated)] * 2, step)
    same(bits(run_ranks(2, train, tmp_path, 7, settings | {"seed": 1})), bits(unbroken))


@with_paddlenlp
def test_resume_from_checkpoint_means_what_it_does_for_the_other_trainers(tmp_path):
    run, other = tmp_path / "run", tmp_path / "other"
    with pytest.raises(sk.NotFoundError, match="has no checkpoint"):
        trainer_for(run, 4).train(True)
    unbroken = train(0, run, 4, {"save_steps": 2}, False)
    train(0, other, 1, {})
    for resume, steps, settings, message in [
        (False, 5, {}, "asks not to resume"),
        (None, 4, {}, "which is finished"),
        (None, 5, {"learning_rate": 0.5}, r"other settings \(learning_rate=0.01\)"),
        (str(other), 5, {}, "did not begin with"),
    ]:
        trainer = trainer_for(run, steps, seed=1, **settings)
        before = trainer.model.lm_head.weight.numpy().tobytes()
        with pytest.raises(sk.InvalidError, match=message):
            trainer.train(resume)
        assert trainer.model.lm_head.weight.numpy().tobytes() == before
    assert steps_in(run) == [2, 4]
    for folder in (tmp_path / "new", run):  # A new run from that step, and a rollback to it.
        found = train(0, folder, 4, {"seed": 1}, str(run / "shardkeep/step-000000002"))
        same(bits([found]), bits([unbroken]))


@with_paddlenlp
def test_a_step_that_is_not_finite_is_not_the_best_and_ends_in_an_error(tmp_path):
    class Diverging(paddlenlp.trainer.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 4:
                weight = trainer.model.lm_head.weight
                weight.set_value(paddle.full_like(weight, float("nan")))

    scores = iter([float("nan"), 2, 2, 1])
    settings = {"save_steps": 1, "save_total_limit": 1, "evaluation_strategy": "steps"}
    settings |= {"eval_steps": 1, "metric_for_best_model": "score", "greater_is_better": False}
    trainer = trainer_for(
        tmp_path, 4, compute_metrics=lambda _: {"score": next(scores)}, **settings
    )
    trainer.add_callback(Diverging())
    with pytest.raises(sk.InvalidError, match=r"diverged: after step 4, 'lm_head\.weight'"):
        trainer.train()
    assert (trainer.state.best_metric, steps_in(tmp_path)) == (2, [2, 3, 4])


@with_paddlenlp
def test_it_takes_over_from_a_unified_checkpoint(tmp_path):
    own = {"ours": False, "unified_checkpoint": True, "save_steps": 1}
    unbroken = run_ranks(2, train, tmp_path, 7, own)
    settings = {"seed": 1, "unified_checkpoint": True}
    resumed = run_ranks(2, train, tmp_path, 7, settings, str(tmp_path / "checkpoint-4"))
    same(bits(resumed), bits(unbroken))

    trainer = trainer_for(tmp_path, 7, seed=2)
    trainer.create_optimizer_and_scheduler(7)
    sk.load(tmp_path / "checkpoint-7", {"model": trainer.model, "optimizer": trainer.optimizer})
    same(bits([shares(trainer)]), bits(unbroken))
    assert trainer.lr_scheduler.last_epoch == 7


def draws(_, folder, steps, settings):
    trainer = trainer_for(folder, steps, forward=False, **settings)
    paddle.seed(trainer.args.dataset_rank)
    trainer.train()
    return paddle.rand([1]).item()


@with_paddlenlp
def test_tensor_parallel_ranks_do_not_inherit_the_generators_of_others(tmp_path):
    assert len(set(run_ranks(2, draws, tmp_path, 1, {}))) == 2
    assert len(set(run_ranks(2, draws, tmp_path, 2, {"tensor_parallel_degree": 2}))) == 1


@with_paddlenlp
def test_the_manuals_examples(tmp_path):
    os.chdir(tmp_path)
    plain = trainer_for(tmp_path, 3, ours=False)
    block("docs/paddlenlp.md", "MyTrainer(").run(
        model=plain.model, args=plain.args, dataset=SAMPLES
    )
    assert steps_in(tmp_path) == [3]

    model = net(0)
    names = {"model": model, "optimizer": paddle.optimizer.AdamW(parameters=model.parameters())}
    names |= {"loader": [paddle.ones([2, 6])] * 9, "loss_of": lambda batch: model(batch).sum()}
    for epochs in (1, 3):
        block("docs/paddle.md", "sk.Batches").run(epochs=epochs, **names)
    assert sk.open("runs/mlp")["optimizer/up.bias/step"][...] == 6


@with_paddlenlp
def test_the_trainers_arguments_choose_what_is_kept(tmp_path):
    settings = {"save_steps": 2, "save_total_limit": 1, "snapshot_steps": 0}
    settings |= {"evaluation_strategy": "steps", "eval_steps": 2}
    settings |= {"metric_for_best_model": "loss", "greater_is_better": True}
    first = trainer_for(tmp_path, 7, **settings)
    first.train()
    assert steps_in(tmp_path) == [2, 7]
    second = trainer_for(tmp_path, 9, **settings)
    second.train()
    assert steps_in(tmp_path) == [2, 9]
    assert (second.state.best_metric, second.state.epoch) == (first.state.best_metric, 3)
    trainer_for(tmp_path / "epochs", 6, save_strategy="epoch").train()
    assert steps_in(tmp_path / "epochs") == [3, 6]


SCORES = {1: 5, 2: 3, 3: 4, 4: 3, 5: 6, 6: 1}  # With a patience of 3, the last comes too late.


def train_for_the_best(_, folder, settings, resume=None, die_at=None):
    class Watcher(paddlenlp.trainer.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == die_at:
                trainer._shardkeep_run._session._checkpointer.wait()  # The test moves the run.
                die_together()

        def on_train_end(self, args, state, control, **_):
            seen.append(shares(trainer))

    usual = {"save_steps": 1, "evaluation_strategy": "steps", "eval_steps": 1, "logging_steps": 2}
    usual |= {"metric_for_best_model": "score", "greater_is_better": False}
    usual |= {"compute_metrics": lambda _: {"score": SCORES[trainer.state.global_step]}}
    trainer, seen = trainer_for(folder, 9, load_best_model_at_end=True, **usual | settings), []
    trainer.add_callback(paddlenlp.trainer.EarlyStoppingCallback(3))
    trainer.add_callback(Watcher())
    output = trainer.train(resume)
    assert (output.global_step, trainer.state.best_metric) == (5, 3)
    assert trainer.args.load_best_model_at_end
    return seen[0], trainer.state, output.training_loss


def weights_in(by_rank):
    return {key: value for key, value in bits(by_rank).items() if key[1] == "weight"}


@pytest.mark.parametrize(
    ("size", "settings"),
    [
        (1, {"checkpointer": {"keep": 1}}),
        (2, {"save_total_limit": 1, "sharding": "stage1", "sharding_parallel_degree": 2}),
    ],
)
@with_paddlenlp
def test_the_best_step_the_patience_and_the_log_outlive_a_kill(tmp_path, size, settings):
    at_best = run_ranks(size, train, tmp_path / "short", 2, settings)
    unbroken = run_ranks(size, train_for_the_best, tmp_path / "unbroken", settings)
    run_ranks(size, train_for_the_best, tmp_path / "a", settings, None, 3, may_die=range(size))
    (tmp_path / "a").rename(tmp_path / "moved")
    resumed = run_ranks(size, train_for_the_best, tmp_path / "moved", settings | {"seed": 1})
    same(weights_in([found for found, _, _ in resumed]), weights_in(at_best))
    (_, state, loss), (_, expected, expected_loss) = resumed[0], unbroken[0]
    assert state.best_model_checkpoint == str(tmp_path / "moved/shardkeep/step-000000002")
    assert (steps_in(tmp_path / "moved"), loss) == ([2, 5], pytest.approx(expected_loss))
    for key, steps in (("loss", [2, 4]), ("eval_score", [1, 2, 3, 4, 5])):
        logs = ({e["step"]: e[key] for e in s.log_history if key in e} for s in (state, expected))
        assert (own := next(logs)) == pytest.approx(next(logs))
        assert list(own) == steps
    with pytest.raises(AssertionError, match="which is finished"):
        run_ranks(size, train_for_the_best, tmp_path / "moved", settings)


@with_paddlenlp
def test_the_best_step_may_be_one_that_the_stock_trainer_saved(tmp_path):
    stock = run_ranks(1, train_for_the_best, tmp_path, {"ours": False})
    job = (tmp_path / "new", {"seed": 1}, str(tmp_path / "checkpoint-2"))
    found, state, _ = run_ranks(1, train_for_the_best, *job)[0]
    assert state.best_model_checkpoint == str(tmp_path / "checkpoint-2")
    same(weights_in([found]), weights_in([stock[0][0]]))


@with_paddlenlp
def test_it_goes_on_under_other_degrees(tmp_path):
    """The gradient is the weight itself, so every layout must arrive where one process does."""
    common = {"forward": False, "tied": True, "gradient_accumulation_steps": 1}
    common |= {"amp_master_grad": True, "bf16": True, "fp16_opt_level": "O2"}
    tensors, stages = {"tensor_parallel_degree": 2}, {"pipeline_parallel_degree": 2}
    whole = {"sharding": "stage1", "sharding_parallel_degree": 2}
    split = whole | {"sharding_parallel_config": "split_param"}
    layouts = [(1, {}), (8, tensors | stages | split), (4, tensors | whole), (2, stages)]
    layouts.append((1, {"ignore_data_skip": True}))  # Seven samples are done, and it takes two.
    expected = run_ranks(1, train, tmp_path / "alone", len(layouts), common)
    for step, (size, layout) in enumerate(layouts, 1):
        found = run_ranks(size, train, tmp_path, step, common | layout | {"seed": step - 1})
    same(bits(found), bits(expected))


@with_paddlenlp
def test_under_another_global_batch_it_goes_on_at_the_next_sample(tmp_path):
    seen = []

    def train_to(steps, per_step, **settings):
        trainer = trainer_for(tmp_path, steps, gradient_accumulation_steps=per_step, **settings)
        note = lambda _, __, given: seen.extend(given["input_ids"][:, 0].tolist())  # noqa: E731
        trainer.model.register_forward_pre_hook(note, with_kwargs=True)
        trainer.train()

    train_to(1, 2), train_to(2, 1)
    with pytest.raises(sk.InvalidError, match="set ignore_data_skip=True"):
        train_to(3, 2)
    train_to(3, 3)
    assert sorted(seen) == list(range(12))
    train_to(4, 1)  # Its 4 steps would fit into the epoch that is over.
    assert (len(seen), steps_in(tmp_path)[-1]) == (14, 4)


@with_paddlenlp
def test_a_run_without_the_trainers_record_goes_on_and_is_loud_about_its_best_step(tmp_path):
    """Release 0.1.0 saved only the best metric."""
    settings = {"evaluation_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    settings |= {"metric_for_best_model": "loss", "greater_is_better": True}
    unbroken = train(0, tmp_path / "unbroken", 4, settings)
    step, older = tmp_path / "unbroken/shardkeep/step-000000002", tmp_path / "older"
    only = ["--only", "!trainer", "--only", "!unlogged"]
    subprocess.run([PROGRAM, "convert", step, older, *only], check=True)
    same(bits([train(0, tmp_path, 4, settings | {"seed": 1}, str(older))]), bits([unbroken]))
    with pytest.raises(sk.InvalidError, match="cannot load the best step: the run does not say"):
        train(0, tmp_path, 5, settings | {"load_best_model_at_end": True})

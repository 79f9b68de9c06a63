"""How both of PaddleNLP's trainers go through their epochs after a resume."""

import numpy as np
import pytest
from auto_trainers import convert, train, trainer_for, whole
from paddle_ranks import paddle, paddlenlp, run_ranks, with_auto_trainer
from paddle_states import same

import shardkeep as sk
from shardkeep.paddlenlp import Checkpointing

pytestmark = pytest.mark.heavy

both = pytest.mark.parametrize("auto", [False, True], ids=["fleet", "auto"])


def samples_of(job):
    return [n for seen in job for _, batch in seen["batches"] for n in batch]


def killed(size, folder, steps, settings, step):
    job = (folder, steps, settings | {"snapshot_steps": 1}, None, step)
    run_ranks(size, train, *job, may_die=range(size))


@both
@pytest.mark.parametrize(("first", "step", "second"), [(1, 6, 2), (1, 16, 2), (2, 4, 1)])
@with_auto_trainer
def test_the_epochs_are_finished_under_another_global_batch(tmp_path, auto, first, step, second):
    settings = {"auto": auto, "count": 24, "num_train_epochs": 2, "gradient_accumulation_steps": 1}
    settings |= {"per_device_train_batch_size": 2, "lr_scheduler_type": "linear", "warmup_steps": 0}
    killed(first, tmp_path, -1, settings, step)
    killed(second, tmp_path, -1, settings, step + 1)
    last = run_ranks(second, train, tmp_path, -1, settings)
    assert len(samples_of(last)) == 48 - 2 * (first * step + second)
    assert (last[0]["epoch"], last[0]["rate"]) == (2, 0)
    with pytest.raises(AssertionError, match="which is finished"):
        run_ranks(second, train, tmp_path, -1, settings)


@with_auto_trainer
def test_a_run_of_fleet_keeps_its_epochs_where_the_auto_trainer_would_end_early(tmp_path):
    killed(2, tmp_path, -1, {"auto": False, "num_train_epochs": 2}, 2)
    last = run_ranks(2, train, tmp_path, -1, {"num_train_epochs": 2})
    assert (len(samples_of(last)), last[0]["epoch"]) == (16, 2)


def callbacks(stop_at=None):
    class Drawing(paddlenlp.trainer.TrainerCallback):
        def on_train_begin(self, *_, **__):
            paddle.rand([1])

        on_epoch_begin = on_train_begin

        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop = state.global_step == stop_at

    return [Drawing()]


@both
@with_auto_trainer
def test_what_callbacks_draw_is_not_drawn_again(tmp_path, auto):
    settings = {"auto": auto, "callbacks": callbacks()}
    stock = run_ranks(2, train, tmp_path / "stock", 7, settings | {"ours": False})
    for step in (3, 4):
        killed(2, tmp_path, 7, settings, step)
    same(whole(run_ranks(2, train, tmp_path, 7, settings)), whole(stock))


@with_auto_trainer
def test_an_epoch_that_a_callback_stops_is_over(tmp_path):
    settings = {"auto": False, "callbacks": callbacks(stop_at=2)}
    stock = run_ranks(2, train, tmp_path / "stock", 7, settings | {"ours": False})
    same(whole(run_ranks(2, train, tmp_path / "unbroken", 7, settings)), whole(stock))
    killed(2, tmp_path, 7, settings, 2)
    same(whole(run_ranks(2, train, tmp_path, 7, settings)), whole(stock))


@pytest.mark.parametrize(
    ("first", "second"),
    [((1, False), (1, False)), ((1, False), (1, True)), ((2, True), (1, False))],
)
@with_auto_trainer
def test_an_epoch_of_a_stock_trainer_keeps_its_order(tmp_path, first, second):
    def settings(size, auto):
        return {"auto": auto, "count": 21, "per_device_train_batch_size": 2 // size}

    own = settings(*first) | {"ours": False, "save_steps": 2, "unified_checkpoint": not first[1]}
    stock, checkpoint = run_ranks(first[0], train, tmp_path, 5, own), str(tmp_path / "checkpoint-2")
    ours = run_ranks(second[0], train, tmp_path / "new", 5, settings(*second), checkpoint)
    later = [n for seen in stock for step, batch in seen["batches"] if step >= 2 for n in batch]
    assert sorted(samples_of(ours)) == sorted(later)
    other = settings(*second) | {"gradient_accumulation_steps": 1}
    with pytest.raises(AssertionError, match="another global batch or dataset"):
        run_ranks(second[0], train, tmp_path / "other", 5, other, checkpoint)


@with_auto_trainer
def test_a_model_that_computes_otherwise_is_another_job(tmp_path):
    run_ranks(1, train, tmp_path, 1, {})
    with pytest.raises(AssertionError, match=r"other settings \(config.rope_theta=10000"):
        run_ranks(1, train, tmp_path, 2, {"config": {"rope_theta": 500.0}})
    with pytest.raises(sk.InvalidError, match="must come before the Trainer"):
        type("Late", (paddlenlp.trainer.Trainer, Checkpointing), {})


@pytest.mark.parametrize("settings", [{"auto": False}, {"tensor_parallel_degree": 2}])
@with_auto_trainer
def test_a_run_converts_with_its_config(tmp_path, settings):
    tokens = np.arange(6)[None]

    def logits(_):
        trainer = trainer_for(tmp_path, 2, dropout=0, config={"rope_theta": 50.0}, **settings)
        trainer.train()
        mesh = trainer.model.lm_head.weight.process_mesh
        given = paddle.to_tensor(tokens)
        if mesh is None:
            return trainer.model(given)[0].numpy()
        placements = [paddle.distributed.Replicate()] * mesh.ndim
        return trainer.model(paddle.distributed.shard_tensor(given, mesh, placements)).numpy()

    expected = run_ranks(2, logits)[0]
    for kind, only in (("paddle-unified", "!rng"), ("hf", None)):
        done = convert(tmp_path / "shardkeep", tmp_path / kind, to=kind, only=only)
        assert done.returncode == 0, done.stderr
    model = paddlenlp.transformers.AutoModelForCausalLM.from_pretrained(
        str(tmp_path / "paddle-unified")
    )
    np.testing.assert_allclose(model(paddle.to_tensor(tokens))[0].numpy(), expected, atol=1e-5)
    exported = sk.open(tmp_path / "hf")["model/model.layers.0.mlp.up_proj.weight"][...]
    assert np.array_equal(exported.T, model.llama.layers[0].mlp.up_proj.weight.numpy())


@with_auto_trainer
def test_a_run_of_lora_has_its_scale_checked_and_is_no_plain_model(tmp_path):
    def train_lora(_, steps, alpha):
        plain = trainer_for(tmp_path, steps, auto=False)
        peft = paddlenlp.peft
        config = peft.LoRAConfig(
            target_modules=[".*q_proj.*"], r=2, lora_alpha=alpha, dtype="float32"
        )
        model = peft.LoRAModel(plain.model, config)
        model.mark_only_lora_as_trainable()
        type(plain)(model, args=plain.args, train_dataset=plain.train_dataset).train()

    run_ranks(1, train_lora, 1, 4)
    with pytest.raises(AssertionError, match=r"other settings \(lora.lora_alpha=4\)"):
        run_ranks(1, train_lora, 2, 40)
    done = convert(tmp_path / "shardkeep", tmp_path / "out", to="paddle-unified")
    assert "resume it and call save_model" in done.stderr
    assert not (tmp_path / "out").exists()

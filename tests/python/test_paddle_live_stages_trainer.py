"""PaddleNLP's real Trainer under sharding stages 2 and 3."""

import functools

import pytest
from paddle_ranks import paddle, paddlenlp, run_ranks, with_paddlenlp
from paddle_states import let_stages_run_on_a_cpu, same
from test_paddle_live_trainer import bits, shares, train, trainer_for

import shardkeep as sk

pytestmark = pytest.mark.heavy


def slice_small_weights():
    """The Trainer would have stage 3 slice only weights with over a million elements."""
    let_stages_run_on_a_cpu()
    sharding = paddle.distributed.sharding
    wrap = sharding.group_sharded_parallel
    sharding.group_sharded_parallel = functools.partial(wrap, segment_size=100)


def under(stage):
    return {"sharding": stage, "sharding_parallel_degree": 2}


def restored(_, folder, settings):
    """The state of a finished run, and its model as `save_model` then writes it."""
    trainer = trainer_for(folder, 7, seed=3, **settings)
    trainer.train(True)
    found = shares(trainer)
    trainer.save_model(str(folder / "final"))
    return found


@pytest.mark.parametrize(("stage", "other"), [("stage2", "stage3"), ("stage3", "stage2")])
@with_paddlenlp
def test_a_killed_trainer_goes_on_bit_equal(tmp_path, stage, other):
    """An epoch has three steps, and an evaluation at its end."""
    slice_small_weights()
    settings = under(stage) | {"evaluation_strategy": "epoch"}
    unbroken = run_ranks(2, train, tmp_path / "unbroken", 7, settings | {"ours": False})
    assert any(share.start for share in unbroken[1]["held"]) == (stage == "stage3")
    for seed, step in enumerate((3, 5)):
        run_ranks(2, train, tmp_path, 7, settings | {"seed": seed}, None, step, may_die=range(2))
    expected = bits(unbroken)
    same(bits(run_ranks(2, train, tmp_path, 7, settings | {"seed": 2})), expected)

    same(bits(run_ranks(2, restored, tmp_path, under(other))), expected)
    (file,) = (tmp_path / "final").glob("model_state*.pdparams")
    written = paddle.load(str(file), return_numpy=True)
    weights = {key: value for key, value in expected.items() if key[1] == "weight"}
    same({(name, "weight"): array.tobytes() for name, array in written.items()}, weights)
    same(bits(run_ranks(1, restored, tmp_path, {})), expected)


def diverge(rank, folder):
    class Diverging(paddlenlp.trainer.TrainerCallback):
        def on_step_end(self, *_, **__):
            if rank == 1:
                own = trainer.model.lm_head.weight.fw_storage
                own.set_value(paddle.full_like(own, float("nan")))

    trainer = trainer_for(folder, 1, **under("stage3"))
    trainer.add_callback(Diverging())
    with pytest.raises(sk.InvalidError, match=r"diverged: after step 1, 'lm_head\.weight'"):
        trainer.train()


@with_paddlenlp
def test_nan_in_one_ranks_slice_ends_in_an_error(tmp_path):
    slice_small_weights()
    run_ranks(2, diverge, tmp_path)

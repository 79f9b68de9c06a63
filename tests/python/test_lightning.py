"""shardkeep.lightning under the real Lightning."""

import collections
import datetime

import pytest
import torch
from helpers import bits, differing, steps_of
from resuming import check_follows, launch
from torch.utils.data import DataLoader

import shardkeep as sk

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def real():
    import with_lightning

    return with_lightning


def averaging():
    from lightning.pytorch.callbacks import EMAWeightAveraging

    return EMAWeightAveraging(decay=0.5)


def thawing():
    import with_lightning

    return with_lightning.Thawing()


def accumulating():
    from lightning.pytorch.callbacks import GradientAccumulationScheduler

    return GradientAccumulationScheduler({0: 2, 1: 3})


@pytest.mark.smoke("lightning")
@pytest.mark.parametrize(
    ("size", "fatal", "options"),
    [
        (2, (4, 7), {"size": 2}),
        (2, (6, 7), {"size": 2, "sharded": True}),
        (1, (11, 4), {"data": "ours", "enable_progress_bar": True}),
        (1, (6, 9), {"val_check_interval": 4, "callbacks": [averaging]}),
        (1, (5, 5), {"limit_train_batches": 7, "reload_dataloaders_every_n_epochs": 1}),
        (1, (4, 9), {"manual": True, "workers": 1}),
        (1, (14,), {"callbacks": [thawing]}),
        (1, (4, 13), {"accumulate_grad_batches": 1, "callbacks": [accumulating]}),
        *((1, (6, 7, 4), {"data": data}) for data in ("weighted", "stream", "two", "stateful")),
        # The last job has another seed, and begins before the second epoch.
        (1, (6,), {"data": "stateful"}),
        *(
            (2, at, {"data": x, "size": 2})
            for x in ("stateful", "seeded")
            for at in ((6,), (6, 10))
        ),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else None,
)
def test_a_run_that_is_killed_ends_bit_equal(real, tmp_path, size, fatal, options):
    unbroken = launch(size, real.fit, tmp_path / "unbroken", 1, **options)
    for batch in fatal:
        launch(size, real.fit, tmp_path / "run", 1, fatal=batch, **options)
    resumed = launch(size, real.fit, tmp_path / "run", 2, **options)
    for own, expected in zip(resumed, unbroken, strict=True):
        assert 0 < len(own.notes) <= len(expected.notes) - sum(fatal) / 2
        assert own.notes == expected.notes[-len(own.notes) :]
        assert own.tensors["events"] == expected.tensors["events"]
        assert differing(own.tensors, expected.tensors) == []


def test_under_the_default_budget_a_run_that_is_killed_ends_bit_equal(real, tmp_path):
    options = {"size": 2, "saving": {"snapshot_steps": None}}
    unbroken = launch(2, real.fit, tmp_path / "unbroken", 1, size=2)
    for batch in (4, 7):
        launch(2, real.fit, tmp_path / "run", 1, fatal=batch, **options)
    resumed = launch(2, real.fit, tmp_path / "run", 2, **options)
    for own, expected in zip(resumed, unbroken, strict=True):
        assert 0 < len(own.notes) < len(expected.notes)
        assert own.notes == expected.notes[-len(own.notes) :]
        assert differing(own.tensors, expected.tensors) == []


def test_a_signal_to_one_rank_stops_all_and_the_run_goes_on_bit_equal(real, tmp_path):
    unbroken = launch(2, real.fit, tmp_path / "unbroken", 1, size=2, max_epochs=1)
    saving = {"snapshot_steps": 0, "save_top_k": -1, "checkpointer": {"preempt": True}}
    options = {"size": 2, "max_epochs": 1, "saving": saving}
    for batch, steps in ((5, [3]), (4, [3, 5])):  # Step 5 is the last.
        stopped = launch(2, real.fit, tmp_path, 1, warned=batch, **options)
        assert [outcome.tensors.step for outcome in stopped] == [steps[-1]] * 2
        assert steps_of(tmp_path / "shardkeep") == steps
    for own, expected in zip(launch(2, real.fit, tmp_path, 2, **options), unbroken, strict=True):
        assert differing(own.tensors, expected.tensors) == []


def test_on_4_then_2_then_3_ranks_each_sample_is_seen_once(real, tmp_path):
    def job(ranks, name, per_step, **options):
        size = 24 // ranks // per_step
        options |= {"length": 120, "size": size, "accumulate_grad_batches": per_step, "dropout": 0}
        return launch(ranks, real.fit, tmp_path / name, 1, **options)

    jobs = [job(4, "run", 2, fatal=6), job(2, "run", 3, fatal=14, sharded=True), job(3, "run", 1)]
    check_follows(job(2, "unbroken", 1), jobs, 120, 2)


def test_a_longer_run_finishes_the_epoch_and_a_finished_one_does_nothing(real, tmp_path):
    def job(name, seed, **options):
        return launch(1, real.fit, tmp_path / name, seed, callbacks=[averaging], **options)[0]

    unbroken, _, longer = job("unbroken", 1), job("run", 1, max_steps=3), job("run", 2)
    again = job("run", 3, ckpt_path="last")
    assert (longer.notes, again.notes) == (unbroken.notes[6:], [])
    assert differing(longer.tensors, unbroken.tensors) == []
    assert differing(again.tensors, unbroken.tensors) == []


def test_uneven_batches_count_by_their_samples(real, tmp_path):
    def weights(size, per_step):
        options = {"length": 9, "size": size, "accumulate_grad_batches": per_step, "dropout": 0}
        (outcome,) = launch(1, real.fit, tmp_path / str(size), 1, **options)
        assert max(len(samples) for _, samples, _ in outcome.notes) <= size
        return sk.open(tmp_path / str(size) / "shardkeep")["model/net.0.weight"][...]

    torch.testing.assert_close(weights(1, 4), weights(4, 1))


def test_a_loader_that_cannot_move_to_other_ranks_says_what_to_do(real, path):
    launch(2, real.fit, path, 1, data="stream", fatal=14)
    with pytest.raises(AssertionError, match=r"within epoch 1.*2 ranks.*ckpt_path of a step"):
        launch(1, real.fit, path, 1, data="stream")
    trainer = real.trainer_of(path, real.ModelCheckpoint())
    data = real.loader_of("stream", 0, 4), DataLoader([0])
    trainer.fit(real.Task(), *data, ckpt_path=path / "shardkeep/step-000000005")
    assert trainer.global_step == 15


def fit(real, path, callback, *others, scores=None, ckpt_path=None, **options):
    trainer, task = real.trainer_of(path, callback, *others, **options), real.Task(scores=scores)
    trainer.fit(task, DataLoader(range(8), 4), DataLoader([0]), ckpt_path=ckpt_path)
    return trainer, task


def diverging(real, step):
    class Diverging(real.lightning.Callback):
        def setup(self, trainer, task, stage):
            task.unused = torch.nn.Parameter(torch.zeros(1))  # The Task's metrics need a loss.

        def on_train_batch_end(self, trainer, task, *_):
            if trainer.global_step == step:
                task.unused.data[0] = float("nan")

    return Diverging()


@pytest.mark.parametrize("epochs", [3, 5])
def test_a_step_that_is_not_finite_is_not_the_best_whatever_its_metric(real, path, epochs):
    callback = real.ModelCheckpoint(path, monitor="score")
    fit(real, path.parent, callback, diverging(real, 5), scores=[5, 4, 3, 2, 1], max_epochs=epochs)
    assert (callback.best_model_path, callback.best_model_score) == (f"{path}/step-000000004", 4)
    assert steps_of(path) == [4, 2 * epochs]


@pytest.mark.parametrize(("first", "monitor", "steps"), [(4, None, [3, 6]), (1, "score", [6])])
def test_divergence_with_no_finite_best_step_is_an_error(real, path, first, monitor, steps):
    callback = real.ModelCheckpoint(path, monitor=monitor, snapshot_steps=1)
    with pytest.raises(sk.InvalidError, match="diverged: after step 6, 'unused'"):
        fit(real, path.parent, callback, diverging(real, first), max_epochs=3)
    assert steps_of(path)[-len(steps) :] == steps


def test_the_best_steps_stay_across_restarts_and_load_by_name(real, path):
    scores = [5, 2, 9, 3, 3, float("nan"), 8]
    for epochs in (3, 7):
        callback = real.ModelCheckpoint(path, monitor="score", save_top_k=2)
        trainer, task = fit(real, path.parent, callback, scores=scores, max_epochs=epochs)
    assert steps_of(path) == [4, 8, 14]
    assert (callback.best_model_path, callback.best_model_score) == (f"{path}/step-000000004", 2)
    assert callback.last_model_path == f"{path}/step-000000014"
    task.scores = None
    trainer.validate(task, DataLoader([0]), ckpt_path="best", verbose=False)
    best = sk.open(callback.best_model_path)["model/net.0.weight"][...]
    assert bits(task.net[0].weight) == bits(best) != bits(sk.open(path)["model/net.0.weight"][...])
    other = real.trainer_of(path.parent, real.ModelCheckpoint(path))
    other.validate(last := real.Task(), DataLoader([0]), ckpt_path="last", verbose=False)
    assert bits(last.net[0].weight) == bits(sk.open(path)["model/net.0.weight"][...])
    trainer.save_checkpoint(path.parent / "own.ckpt")
    assert bits(real.Task.load_from_checkpoint(path.parent / "own.ckpt").net[0].weight) == bits(
        best
    )


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, [10]),
        ({"save_top_k": -1, "every_n_train_steps": 3}, [3, 6, 9, 10]),
        ({"save_top_k": 2, "every_n_epochs": 2, "snapshot_steps": 0}, [8, 10]),
        ({"save_top_k": 3, "train_time_interval": datetime.timedelta(0)}, [8, 9, 10]),
        ({"monitor": "score", "mode": "max", "every_n_train_steps": 3}, [2, 10]),
    ],
)
def test_when_it_persists(real, path, options, steps):
    fit(real, path, real.ModelCheckpoint(**options), max_epochs=5)
    assert steps_of(path / "shardkeep") == steps


def test_early_stopping_holds_across_restarts(real, path):
    from lightning.pytorch.callbacks import EarlyStopping

    for epochs, expected in ((3, 6), (9, 8), (9, 8)):
        callbacks = real.ModelCheckpoint(), EarlyStopping("score", patience=2)
        options = {"scores": [2, 1] + [3] * 7, "max_epochs": epochs, "ckpt_path": "last"}
        trainer, _ = fit(real, path, *callbacks, **options)
        assert trainer.global_step == expected


def test_it_goes_on_from_lightnings_own_file_and_then_from_its_run(real, tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint

    own = ModelCheckpoint(tmp_path / "own")
    fit(real, tmp_path, own)
    for epochs, ends in ((3, [2, 4, 6]), (4, [2, 4, 6, 8])):
        callback = real.ModelCheckpoint(save_top_k=-1)
        _, task = fit(real, tmp_path, callback, ckpt_path=own.best_model_path, max_epochs=epochs)
        assert [event[1] for event in task.events if event[0] == "end"] == ends
    assert steps_of(tmp_path / "shardkeep") == [6, 8]
    assert sk.open(tmp_path / "shardkeep")["optimizer/net.0.bias/step"][...] == 8


def test_what_it_cannot_do_is_refused(real, path):
    for options, message in (({"save_top_k": 0}, "save_top_k"), ({"mode": "low"}, "mode")):
        with pytest.raises(sk.Error, match=message):
            real.ModelCheckpoint(**options)
    fit(real, path, real.ModelCheckpoint(), fast_dev_run=True)
    assert not (path / "shardkeep").exists()
    fit(real, path, real.ModelCheckpoint())
    task = real.Task()
    task.net[0] = torch.nn.Linear(3, 5)
    with pytest.raises(sk.Error, match=r"net\.0\.weight"):
        trainer = real.trainer_of(path, real.ModelCheckpoint(), max_epochs=3)
        trainer.fit(task, DataLoader(range(8)))
    with pytest.raises(sk.Error, match="ModelPruning is not supported"):
        fit(
            real,
            path,
            real.ModelCheckpoint(),
            real.lightning.pytorch.callbacks.ModelPruning("l1_unstructured"),
        )
    assert steps_of(path / "shardkeep") == [4]


def test_a_run_that_may_not_be_meant_is_not_resumed(real, tmp_path):
    for name in ("run", "other"):
        fit(real, tmp_path / name, real.ModelCheckpoint())
    for epochs, hparams, named, message in [
        (2, {}, None, 'which is finished. Pass ckpt_path="last"'),
        (3, {"lr": 0.5}, None, r"other settings \(lr=0.02\)"),
        (3, {}, tmp_path / "other/shardkeep", "did not begin with"),
    ]:
        trainer = real.trainer_of(tmp_path / "run", real.ModelCheckpoint(), max_epochs=epochs)
        task = real.Task()
        task.hparams.update(hparams)
        before = bits(task.net[0].weight)
        with pytest.raises(sk.Error, match=message):
            trainer.fit(task, DataLoader(range(8)), ckpt_path=named)
        assert bits(task.net[0].weight) == before
    named = tmp_path / "other/shardkeep"
    trainer, _ = fit(real, tmp_path / "new", real.ModelCheckpoint(), ckpt_path=named, max_epochs=3)
    assert (trainer.global_step, steps_of(tmp_path / "new/shardkeep")) == (6, [6])


def test_hparams_and_the_optimizers_settings_tell_another_job(real, path):
    def fit_to(epochs, activation=torch.nn.ReLU, decay=0.1):
        task = real.Task()
        task.hparams.update(activation=activation, limit=float("nan"), log={"id": epochs})
        task.configure_optimizers = lambda: torch.optim.AdamW(task.parameters(), weight_decay=decay)
        trainer = real.trainer_of(path, real.ModelCheckpoint(), max_epochs=epochs)
        trainer.fit(task, DataLoader(range(8), 4), DataLoader([0]))

    fit_to(1)
    with pytest.raises(sk.InvalidError, match=r"settings \(activation='ReLU'\)"):
        fit_to(2, activation=torch.nn.GELU)
    with pytest.raises(sk.InvalidError, match=r"settings \(optimizer.weight_decay=0.1\)"):
        fit_to(2, decay=0)
    fit_to(2)
    assert steps_of(path / "shardkeep") == [4]


def test_a_finder_and_then_two_fits_of_one_trainer(real, path):
    trainer, task = real.trainer_of(path, real.ModelCheckpoint(save_top_k=-1)), real.Task()
    task.configure_optimizers = lambda: torch.optim.SGD(task.parameters(), 0.0)
    data = DataLoader(range(8), 4), DataLoader([0])
    real.lightning.pytorch.tuner.Tuner(trainer).lr_find(
        task, *data, num_training=5, update_attr=False
    )
    trainer.fit(task, *data)
    torch.nn.init.zeros_(task.net[0].weight)
    trainer.fit_loop.max_epochs = 3
    trainer.fit(task, *data)
    assert steps_of(path / "shardkeep") == [2, 4, 6] and not task.net[0].weight.any()


@pytest.mark.parametrize(("old", "new"), [(3, 2), (2, 3)])
def test_an_epochs_sums_go_on_under_other_ranks(real, path, old, new):
    def job(ranks, **options):
        sizes = {"length": 24, "size": 6 // ranks, "accumulate_grad_batches": 1, "max_epochs": 1}
        return launch(ranks, real.fit, path, 1, **sizes, **options)

    first, second = job(old, fatal=3), job(new)
    notes = [note for outcome in (*first, *second) for note in outcome.notes]
    assert sorted(sample for _, samples, _ in notes for sample in samples) == list(range(24))
    losses = [loss for _, _, loss in notes]
    logged, mean, every = second[0].tensors["events"][-1][2]
    assert logged == pytest.approx(sum(len(samples) * loss for _, samples, loss in notes) / 24)
    assert mean == pytest.approx(sum(losses) / len(losses))
    assert sorted(every) == pytest.approx(sorted(losses))


def test_a_metric_that_is_not_logged_is_an_error_once_the_step_is_saved(real, path):
    with pytest.raises(sk.InvalidError, match="step 2 is saved, but has no metric 'scor'"):
        fit(real, path.parent, real.ModelCheckpoint(path, monitor="scor"))
    assert steps_of(path) == [2]


def test_a_failure_on_one_rank_reaches_all(real, tmp_path):
    def work(_, hook, change):
        task = real.Task()
        if torch.distributed.get_rank() == (hook == "on_load_checkpoint"):
            setattr(task, hook, change)
        trainer = real.trainer_of(tmp_path, real.ModelCheckpoint())
        with pytest.raises(sk.InvalidError) as caught:
            trainer.fit(task, DataLoader(range(8), 2), DataLoader([0, 1]))
        return str(caught.value)

    def errors(*arguments):
        first, second = launch(2, work, *arguments)
        assert first.tensors == second.tensors
        return first.tensors

    counts = {"counts": collections.defaultdict(lambda: 1)}
    assert "'lightning/counts' is a defaultdict" in errors(
        "on_save_checkpoint", lambda c: c.update(counts)
    )
    launch(2, real.fit, tmp_path, 1, fatal=5)
    assert "rank 1: Lightning's resume failed: KeyError" in errors(
        "on_load_checkpoint", lambda c: c[0]
    )

"""What the real Accelerate prepares, in a state and under shardkeep.accelerate."""

import contextlib
import functools

import pytest
import torch
from resuming import by_step, check_follows, check_handed_over, check_resumed, launch
from torch.utils.data import DataLoader

import shardkeep as sk

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]

PERSISTENT = {"num_workers": 1, "persistent_workers": True}


@pytest.fixture(scope="module")
def real():
    import with_accelerate
    import with_deepspeed  # noqa: F401  Takes seconds, which each rank would spend.

    return with_accelerate


def noisy(samples):
    import with_accelerate

    return with_accelerate.noisy(samples)


def words(value):
    return (
        "-".join(f"{v if k == 'strategy' else k}" for k, v in value.items())
        if isinstance(value, dict)
        else None
    )


@pytest.mark.smoke("accelerate")
@pytest.mark.parametrize(
    ("size", "fatal", "options"),
    [
        (2, (4, 6), {"collate_fn": noisy}),
        (2, (4, 8), {"strategy": "fsdp2", "per_step": 2}),
        (2, (4, 8), {"strategy": "zero2", "per_step": 2}),
        (2, (4, 6), {"strategy": "zero1"}),
        (2, (4, 6), {"strategy": "zero3"}),
        (2, (7, 2, 2), {"length": 22}),  # At the last batch of an epoch, and at the first.
        (2, (4, 6), {"config": {"dispatch_batches": True}, "length": 23}),
        (2, (4, 12), {"config": {"split_batches": True, "use_seedable_sampler": True}}),
        (1, (7, 10), {"collate_fn": noisy, "per_step": 5}),
        (1, (4, 12), {"length": 0, "config": {"use_stateful_dataloader": True}, "epochs": 4}),
        (1, (4, 12), PERSISTENT),
        (1, (4, 12), {"generator": torch.Generator().manual_seed(3), **PERSISTENT}),
    ],
    ids=words,
)
def test_a_run_that_is_killed_ends_bit_equal_to_one_without_shardkeep(
    real, path, size, fatal, options
):
    unbroken = launch(size, real.train, None, 1, **options)
    for seed, batch in enumerate(fatal, 1):
        launch(size, real.train, path, seed, fatal=batch, **options)
    check_resumed(launch(size, real.train, path, 9, **options), unbroken, fatal)


def test_a_stateful_loader_over_a_plain_data_set_goes_on_in_any_epoch(real, tmp_path):
    job = functools.partial(launch, 2, real.train, config={"use_stateful_dataloader": True})
    unbroken = job(tmp_path / "unbroken", 1)
    for seed, batch in enumerate(fatal := (3, 5, 3), 1):
        job(tmp_path / "run", seed, fatal=batch)
    check_resumed(job(tmp_path / "run", 9), unbroken, fatal)


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (2, {"collate_fn": noisy, "per_step": 2, "length": 28}),
        (1, {"collate_fn": noisy, "size": 4}),
        (2, {"collate_fn": noisy, "sampler": True, "per_step": 2}),
        (1, {"sampler": True, "size": 4}),
    ],
    ids=words,
)
def test_batches_over_a_prepared_loader_go_on_in_any_epoch(real, tmp_path, size, options):
    options |= {"batches": True, "epochs": 3}
    unbroken = launch(size, real.train, tmp_path / "unbroken", 1, **options)
    samples, _ = by_step(unbroken)
    assert len(samples) == 18 // options.get("per_step", 1)
    assert len({x for step in samples[: len(samples) // 3] for x in step}) == 24
    for seed, batch in enumerate(fatal := (4, 6, 5), 1):
        launch(size, real.train, tmp_path / "run", seed, fatal=batch, **options)
    check_resumed(launch(size, real.train, tmp_path / "run", 9, **options), unbroken, fatal)


@pytest.mark.parametrize(
    "options", [{}, {"batches": True}, {"batches": True, "sampler": True}], ids=words
)
def test_on_other_ranks_and_strategies_the_state_is_equal_and_each_sample_is_seen_once(
    real, tmp_path, options
):
    def job(ranks, strategy, name="run", **more):
        more |= {"length": 48, "size": 6 // ranks, "dropout": 0}
        return launch(ranks, real.train, tmp_path / name, 1, strategy, **options, **more)

    jobs = [job(2, "ddp", fatal=4), job(3, "zero3", fatal=4), job(1, "ddp", fatal=2)]
    jobs += [job(2, "fsdp2", fatal=4), job(3, "zero2", fatal=3), job(2, "zero1")]
    check_handed_over(jobs)
    unbroken = job(2, "ddp", "unbroken")
    check_follows(unbroken, jobs, 48, 2)
    assert jobs[-1][0].tensors["rate"] == pytest.approx(unbroken[0].tensors["rate"])


def test_with_another_global_batch_the_epoch_goes_on_at_its_sample(real, path):
    jobs = [launch(1, real.train, path, 1, length=26, size=2, fatal=2)]
    jobs += [launch(2, real.train, path, 2, length=26, size=2, fatal=3)]
    jobs += [launch(2, real.train, path, 3, length=26, size=2, epochs=1)]
    assert sorted(x for step in by_step(*jobs)[0] for x in step) == list(range(26))


@pytest.mark.parametrize(
    ("strategy", "skips"), [("ddp", True), ("ddp", False), ("fsdp2", True), ("zero2", True)]
)
def test_save_state_and_load_state_resume_bit_equal(real, tmp_path, strategy, skips):
    def job(name, seed, **options):
        return launch(
            2, real.train_with_save_state, tmp_path / name, seed, strategy, skips=skips, **options
        )

    unbroken = job("unbroken", 1)
    job("run", 1, fatal=4)
    job("run", 2, fatal=8)
    (tmp_path / "run/checkpoints/checkpoint_4/shardkeep").mkdir(parents=True)  # A torn save.
    check_resumed(job("run", 3), unbroken, (4, 8))
    kept = sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir())
    assert kept == ["checkpoint_4", "checkpoint_5"]


@pytest.mark.parametrize("skips", [True, False, "to the end"])
def test_load_state_goes_on_after_an_epochs_last_batch(real, tmp_path, skips):
    job = functools.partial(launch, 2, real.train_with_save_state, skips=skips)
    unbroken = job(tmp_path / "unbroken", 1)
    job(tmp_path / "run", 1, fatal=7)
    check_resumed(job(tmp_path / "run", 2), unbroken, (12,))


def job_with_save_state(real, folder, ranks, strategy, **options):
    options |= {"size": 6 // ranks, "length": 48, "dropout": 0}
    return launch(ranks, real.train_with_save_state, folder, 1, strategy, **options)


def test_load_state_goes_to_other_ranks(real, tmp_path):
    job = functools.partial(job_with_save_state, real, tmp_path / "run")
    unbroken = job_with_save_state(real, tmp_path / "unbroken", 2, "ddp")
    check_follows(unbroken, [job(2, "zero2", fatal=4), job(3, "fsdp2")], 48, 2)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2", "zero1", "zero2", "zero3"])
def test_load_state_takes_over_accelerates_own(real, tmp_path, strategy):
    job = functools.partial(job_with_save_state, real, tmp_path / "run", 2, strategy)
    unbroken = job_with_save_state(real, tmp_path / "unbroken", 2, strategy)
    check_follows(unbroken, [job(kind=real.accelerate.Accelerator, fatal=4), job()], 48, 2)


def test_the_hooks_of_save_state_run_and_its_folder_is_replaced_whole(real, path):
    def work(_):
        accelerator = real.accelerator_for("ddp", real.shardkeep.accelerate.Accelerator)
        net, calls = accelerator.prepare(torch.nn.Linear(1, 1)), []
        accelerator.register_save_state_pre_hook(lambda _, w, f: calls.append((list(w.pop()), f)))
        accelerator.register_load_state_pre_hook(lambda m, f: calls.append((m.pop(), f)))
        with pytest.raises(sk.NotFoundError):
            accelerator.load_state(path)
        for value in (1, 2):
            net.bias.data.fill_(value)
            assert accelerator.save_state(path) == path
        net.bias.data.zero_()
        accelerator.load_state(path)
        assert net.bias.item() == 2
        assert calls[-2:] == [(["weight", "bias"], str(path)), (net, str(path))]

    launch(1, work)


def test_an_engine_alone_keeps_the_scheduler_that_accelerate_steps(real, tmp_path):
    def work(watch):
        accelerator = real.accelerator_for("zero2")
        *objects, data = real.prepared(accelerator, 1)
        with sk.Checkpointer(tmp_path / "run") as ckpt:
            step = ckpt.restore({"engine": objects[0]}) or 0
            real.learn(watch, accelerator, objects, step, next(iter(data)))
            ckpt.save(step + 1, {"engine": objects[0]})
        with pytest.raises(sk.InvalidError, match="'optimizer' is a part of a DeepSpeed engine"):
            sk.save(tmp_path / "part", {"model": objects[0].module, "optimizer": objects[1]})
        return objects[2].get_last_lr()

    rates = [launch(1, work)[0].tensors for _ in range(2)]
    assert rates == [[0.02 * (1 - n / 40)] for n in (1, 2)]


def test_a_scheduler_that_the_checkpoint_lacks_catches_up(real, path):
    def work(watch, steps):
        accelerator = real.accelerator_for("zero2")
        *objects, data = real.prepared(accelerator, 1)
        if path.exists():
            sk.load(path, {"engine": objects[0]})
        for step, batch in zip(range(steps), data, strict=False):
            real.learn(watch, accelerator, objects, step, batch)
        objects[0].save_checkpoint(path)
        return objects[2].get_last_lr()

    rates = [launch(2, work, steps)[0].tensors for steps in (3, 2)]
    assert rates == [[0.02 * (1 - n / 40)] for n in (3, 5)]


def test_a_schedule_that_cannot_catch_up_is_an_error_until_it_is_stepped(real, path):
    def save(watch):
        accelerator = real.accelerator_for("zero2")
        *objects, data = real.prepared(accelerator, 1)
        for step, batch in zip(range(3), data, strict=False):
            real.learn(watch, accelerator, objects, step, batch)
        objects[0].save_checkpoint(path)

    def resume(_, is_stepped):
        engine, _, wrapper, _ = real.prepared(real.accelerator_for("zero2"), 2)
        scheduler = wrapper.scheduler
        scheduler.lr_lambdas = [lambda n: 0.5**n]
        for _ in range(3 * is_stepped):
            scheduler.step()
        error = pytest.raises(sk.InvalidError, match="step 3 does not lead to the saved learning")
        with contextlib.nullcontext() if is_stepped else error:
            sk.load(path, {"engine": engine})
        assert scheduler.last_epoch == 3

    launch(1, save)
    for is_stepped in (False, True):
        launch(1, resume, is_stepped)


def test_the_loss_scale_goes_with_the_optimizer(real, path):
    def work(_):
        real.accelerator_for("ddp")
        states = []
        for scale in (8.0, 64.0):
            net, scaler = torch.nn.Linear(1, 1), torch.amp.GradScaler("cpu", init_scale=scale)
            optimizer = torch.optim.SGD(net.parameters())
            wrapper = real.accelerate.optimizer.AcceleratedOptimizer(optimizer, scaler=scaler)
            states.append({"model": net, "optimizer": wrapper})
        sk.save(path, states[0])
        sk.load(path, states[1])
        assert scaler.get_scale() == 8

    launch(1, work)


def test_a_look_at_one_batch_and_a_loop_that_was_broken_off_keep_the_position(real, path):
    def work(_):
        accelerator = real.accelerator_for("ddp")
        old, new = (accelerator.prepare(DataLoader(range(12), 2, shuffle=True)) for _ in range(2))
        sk.save(path, {"data": old})
        seen = []
        for batch in old:
            seen += batch.tolist()
            if len(seen) == 6:
                break
        sk.save(path, {"data": old}, overwrite=True)
        sk.load(path, {"data": new})
        next(iter(new))
        assert sorted(seen + torch.cat(list(new)).tolist()) == list(range(12))
        assert (len(list(new)), new.iteration) == (6, 2)

    launch(1, work)


def test_a_position_that_could_not_be_resumed_is_refused(real, path):
    def work(watch):
        accelerator = real.accelerator_for("ddp", gradient_accumulation_steps=2)
        *objects, data = real.prepared(accelerator, 1)
        batches = iter(data)
        next(batches)
        with pytest.raises(sk.InvalidError, match="'data' began an epoch before Shardkeep saw it"):
            sk.save(path, {"data": data})
        list(batches)
        sk.save(path / "start", {"data": data})
        real.learn(watch, accelerator, objects, 0, next(batches := iter(data)))
        with pytest.raises(sk.InvalidError, match=r"only if accelerator\.sync_gradients"):
            sk.save(path, {"data": data})
        twice = accelerator.prepare(DataLoader(range(8), 2, sampler=sk.Sampler(8)))
        with pytest.raises(sk.InvalidError, match="distributes that part again"):
            sk.save(path, {"data": twice})

    launch(2, work)

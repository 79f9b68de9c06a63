"""Megatron's objects one by one, and in the states that are not the usual three."""

import pytest
import torch
import torch.distributed as dist

import shardkeep as sk

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def jobs():
    import megatron_jobs

    return megatron_jobs


def weights_of(job):
    for chunk in job.model if job.setup.overlap else ():
        chunk.start_param_sync(force_sync=True)
    return [weight.detach().clone() for core in job.cores for weight in core.parameters()]


@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"distributed": False}], ids=str)
def test_a_job_that_has_gone_on_is_rolled_back(jobs, path, options):
    def work(job):
        with sk.Checkpointer(path) as ckpt:
            ckpt.restore(job.state)
            job.train(2)
            ckpt.save(2, job.state).wait()
            first = job.train(3)
            assert ckpt.restore(job.state) == 2 == job.scheduler.num_steps
            assert job.train(3) == first

    jobs.Setup(dp=2, **options).run(work)


def test_a_save_before_the_first_step_empties_an_optimizer_that_has_stepped(jobs, path):
    def work(job):
        sk.save(path, job.state)
        first = job.train(3)
        sk.load(path, job.state)
        assert job.train(3) == first

    jobs.Setup(dp=2).run(work)


@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"distributed": False}], ids=str)
def test_the_model_alone_is_saved_up_to_date_and_its_load_reaches_the_masters(jobs, path, options):
    def save(job):
        job.train(2)
        sk.save(path, {"model": job.model})
        return weights_of(job)

    def load(job):
        sk.load(path, {"model": job.model})
        job.step()
        return weights_of(job)

    setup = jobs.Setup(dp=2, **options)
    saved, found = setup.run(save)[0], setup.but(seed=3, rate=0.0).run(load)[1]
    assert all(map(torch.equal, saved, found))


def test_a_model_with_no_optimizer_gets_the_rounded_masters(jobs, path):
    def work(job):
        job.train(2)
        sk.save(path, job.state)
        other = job._core(None)
        sk.load(path, {"model": other}, only="model")
        assert all(map(torch.equal, weights_of(job), other.parameters()))

    jobs.Setup(tp=2, dp=2).run(work)


def test_one_rank_loads_alone(jobs, path):
    def work(job):
        job.train(2)
        sk.save(path, job.state)
        weights, pieces = weights_of(job), job.pieces()
        job.train(1)
        if job.rank == 1:
            sk.load(path, job.state, local=True, strict=False)
            assert all(map(torch.equal, weights, weights_of(job)))
            torch.testing.assert_close(job.pieces(), pieces, rtol=0, atol=0, equal_nan=True)

    jobs.Setup(dp=2).run(work)


def test_an_optimizer_of_pytorchs_over_a_tensor_parallel_model(jobs, path):
    def state_of(job):
        return {"model": job.cores[0], "optimizer": torch.optim.AdamW(job.cores[0].parameters())}

    def save(job):
        state = state_of(job)
        for weight in job.cores[0].parameters():
            weight.grad = weight.detach().clone()
        state["optimizer"].param_groups[0].update(lr=0.0, betas=(0.5, 0.5))
        state["optimizer"].step()
        sk.save(path, state)

    def load(job):
        sk.load(path, state := state_of(job))
        for weight in job.cores[0].parameters():
            assert torch.equal(state["optimizer"].state[weight]["exp_avg"], weight / 2)

    setup = jobs.Setup(dtype=torch.float32, distributed=False)
    setup.on(tp=2).run(save)
    setup.on(pp=2).run(load)


class FusedAdam(torch.optim.AdamW):
    """Counts its steps by group, as Transformer Engine's does."""

    __module__ = "transformer_engine.pytorch.optimizers"

    def step(self):
        for group in self.param_groups:
            count = group.get("step", 0)
            for state in (self.state[p] for p in group["params"] if self.state.get(p)):
                state["step"] = torch.tensor(float(count))
            group["step"] = count + 1
        super().step()
        for state in self.state.values():
            del state["step"]


@pytest.mark.parametrize(("saved", "loaded"), [(True, True), (True, False), (False, True)])
def test_steps_that_are_counted_by_group(jobs, path, saved, loaded):
    def prepared(job, is_fused):
        for part in job.optimizer.chained_optimizers if is_fused else ():
            part.optimizer.__class__ = FusedAdam
        return job

    def save(job):
        prepared(job, saved).train(3)
        sk.save(path, job.state)
        return job.train(3)

    def load(job):
        sk.load(path, prepared(job, loaded).state)
        return job.train(3)

    setup = jobs.Setup(dp=2)
    assert setup.run(save) == setup.but(seed=4).run(load)


def test_the_layer_wise_optimizer_resumes_on_other_ranks(jobs, path):
    def layer_wise(job):
        job.optimizer = job.new_layer_wise_optimizer()
        job.scheduler = job.new_scheduler()
        return {"model": job.model, "optimizer": job.optimizer, "scheduler": job.scheduler}

    def save(job):
        state = layer_wise(job)
        job.train(2)
        sk.save(path, state)
        return job.train(3)

    def load(job):
        sk.load(path, layer_wise(job))
        return job.train(3)

    setup = jobs.Setup(dp=2, distributed=False)
    losses = setup.run(save)[0]
    assert setup.but(seed=3).run(load)[0] == losses
    assert setup.on(dp=3).run(load)[0] == pytest.approx(losses, abs=0.004)


def test_extra_state_follows_its_layer_to_another_stage(jobs, path):
    def with_scales(job, make):
        kind = type(job.cores[0].decoder.layers[0].mlp.linear_fc2)
        kind.get_extra_state = lambda self: vars(self).get("scales")
        kind.set_extra_state = lambda self, state: vars(self).update(scales=state)
        layers = {layer.layer_number: layer.mlp.linear_fc2 for layer in job.cores[0].decoder.layers}
        for number, module in layers.items():
            vars(module)["scales"] = make(number)
        return layers

    def scales(number):
        return torch.arange(number + 2, dtype=torch.uint8)

    def save(job):
        with_scales(job, scales)
        sk.save(path, job.state)

    def load(job):
        layers = with_scales(job, lambda _: None)
        sk.load(path, job.state)
        assert all(torch.equal(module.scales, scales(n)) for n, module in layers.items())

    jobs.Setup(tp=2).run(save)
    jobs.Setup(pp=2).run(load)


def test_the_scheduler_keeps_megatrons_rules_for_another_schedule(jobs, path):
    def work(job):
        job.train(1)
        sk.save(path, job.state)
        rate = job.optimizer.param_groups[0]["lr"]
        job.setup = job.setup.but(rate=2 * job.setup.rate)

        def rate_after_load(**options):
            job.optimizer = job.new_optimizer()
            scheduler = job.new_scheduler(**options)
            sk.load(path, {"model": job.model, "optimizer": job.optimizer, "scheduler": scheduler})
            assert scheduler.num_steps == 1
            return job.optimizer.param_groups[0]["lr"]

        with pytest.raises(sk.InvalidError, match=r"another schedule.*learning rate"):
            rate_after_load()
        assert rate_after_load(override_opt_param_scheduler=True) == 2 * rate
        assert rate_after_load(use_checkpoint_opt_param_scheduler=True) == pytest.approx(
            rate * 4 / 3
        )

    jobs.Setup().run(work)


def test_the_tracker_alone_resumes_its_draws(jobs, path):
    def draw(tracker):
        with tracker.fork():
            return torch.rand(3).tolist()

    def work(job):
        tracker = jobs.tensor_parallel.get_cuda_rng_tracker()
        draw(tracker)
        sk.save(path, {"tracker": tracker})
        first = draw(tracker)
        sk.load(path, {"tracker": tracker})
        assert draw(tracker) == first
        return first

    assert len(set(map(tuple, jobs.Setup(tp=2).run(work)))) == 2


@pytest.mark.parametrize("saved", [{"dp": 4}, {"dp": 2}, {"tp": 4, "family": "gpt2"}], ids=str)
def test_under_another_layout_a_tensor_parallel_group_still_shares_its_dropout(jobs, path, saved):
    def save(job):
        torch.manual_seed(job.rank)
        sk.save(path, {"rng": sk.RNG()})

    def load(_):
        sk.load(path, {"rng": sk.RNG()})
        with jobs.tensor_parallel.get_cuda_rng_tracker().fork():
            own = torch.rand(()).item()
        return torch.rand(()).item(), own

    jobs.Setup(**saved).run(save)
    shared, own = zip(*jobs.Setup(tp=2, dp=2).run(load), strict=True)
    assert shared[0] == shared[1] != shared[2] == shared[3] and own[0] != own[1]


def test_an_optimizer_that_could_not_be_restored_is_refused(jobs, path):
    def work(job):
        job.step()
        with pytest.raises(sk.InvalidError, match="DistributedOptimizer"):
            sk.save(path, {"optimizer": job.optimizer})
        job.optimizer.chained_optimizers[0].config.use_precision_aware_optimizer = True
        with pytest.raises(sk.InvalidError, match="use_precision_aware_optimizer"):
            sk.save(path, job.state)
        dist.barrier()
        assert not path.exists()

    jobs.Setup(dp=2).run(work)

"""A live engine of the real DeepSpeed in a state."""

import itertools

import pytest
import torch
import torch.distributed as dist
from foreign import Net, contents, groups_of, snapshot
from helpers import bits, cli, cli_json, differing, eventually, run_ranks
from slots import own_slots, ready_slots
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardkeep as sk

pytestmark = pytest.mark.heavy
NONE_KEPT = {"stage3_param_persistence_threshold": 0}
FP32_SUMS = {"data_types": {"grad_accum_dtype": "fp32"}}


@pytest.fixture(scope="module")
def ds():
    import with_deepspeed

    return with_deepspeed


def merged(results):
    return {name: value for found in reversed(results) for name, value in found.items()}


def decay(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def steps_in(optimizer):
    return {int(slots["step"]) for slots in optimizer.state.values()}


@pytest.mark.smoke("deepspeed")
def test_from_zero_2_to_zero_3_to_fsdp2_and_back(ds, path):
    """Each job restores, shows what it has, trains for two steps, shows that, and saves."""

    def under_deepspeed(_, stage, seed):
        engine = ds.engine_for(ds.config_for(stage), seed=seed, scheduler=decay)
        with sk.Checkpointer(path) as ckpt:
            done = ckpt.restore({"engine": engine}) or 0
            before = ds.live_truth(engine) if done else {}
            assert engine.global_steps == done
            ds.train(engine, 2)
            assert steps_in(engine.optimizer.optimizer) == {done + 2}
            assert engine.get_lr() == [lr / 2 ** (done + 2) for lr in (0.01, 0.02)]
            ckpt.save(done + 2, {"engine": engine})
        return before, ds.live_truth(engine)

    def under_fsdp2(rank):
        model = fully_shard(Net(), mesh=init_device_mesh("cpu", (4,)))
        optimizer = torch.optim.AdamW(groups_of(model))
        state = {"model": model, "optimizer": optimizer, "scheduler": decay(optimizer)}
        with sk.Checkpointer(path) as ckpt:
            done = ckpt.restore(state)
            before = snapshot(state)
            for _ in range(2):
                optimizer.zero_grad()
                model(torch.arange(37) * (rank + 1) % 37).backward()
                optimizer.step()
                state["scheduler"].step()
            assert steps_in(optimizer) == {done + 2}
            ckpt.save(done + 2, state)
        return before, snapshot(state)

    jobs = [
        run_ranks(3, under_deepspeed, 2, 0)[0],
        run_ranks(2, under_deepspeed, 3, 1)[0],
        run_ranks(4, under_fsdp2)[0],
        run_ranks(2, under_deepspeed, 3, 2)[0],
        run_ranks(3, under_deepspeed, 2, 3)[0],
    ]
    names = list(jobs[0][1])
    assert len(names) == 18
    for (_, handed), (taken, after) in itertools.pairwise(jobs):
        assert [name for name in names if handed[name] != taken[name]] == []
        assert [name for name in names if after[name] == taken[name]] == []
    first, last = contents(path / "step-000000002"), contents(path)
    for name in ("model/frozen.weight", "model/seen", "model/table"):
        assert first[name] == last[name]


@pytest.mark.parametrize(("stage", "dtype"), [(0, "fp32"), (2, "bf16"), (3, "fp16")])
def test_overlap_with_slots_that_are_ready(ds, path, stage, dtype, caplog):
    def work(_):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Embedding(37, 1000), torch.nn.Linear(1000, 2000))
        engine = ds.start(model, model.parameters(), ds.config_for(stage, dtype))
        with sk.Checkpointer(path, overlap=True) as ckpt:
            ckpt.restore({"engine": engine})
            slots = eventually(ready_slots)
            for step in range(3):
                engine.backward(engine(torch.arange(37)).float().square().mean())
                engine.step()
                assert not sk._api.overlap._copying
                sk.save(path.with_name(f"plain{step}"), {"engine": engine})
                assert ckpt.save(step, {"engine": engine})._saved.overlaps
            assert own_slots().keys() >= slots.keys()
        assert "changed" not in caplog.text

    run_ranks(2, work)
    for step in range(3):
        cli("diff", path / f"step-{step:09}", path.with_name(f"plain{step}"))


def no_gathers():
    def refuse(*_, **__):
        raise AssertionError("a save has gathered")

    kept = {k: getattr(dist, k) for k in ("all_gather", "all_gather_into_tensor", "all_reduce")}
    vars(dist).update(dict.fromkeys(kept, refuse))
    return kept


@pytest.mark.parametrize(
    ("stage", "dtype", "options"),
    [
        (0, "fp32", {}),
        (0, "fp16", {}),
        (1, "bf16", FP32_SUMS),
        (1, "fp32", {"zero": {"round_robin_gradients": True}}),
        (2, "fp16", {"zero": {"parameter_alignment": True}}),
        (3, "fp16", {"zero": {"sub_group_size": 100}}),
        (3, "bf16", {"zero": {"zero_hpz_partition_size": 3} | NONE_KEPT}),
    ],
)
def test_a_resumed_engine_goes_on_as_if_never_stopped(ds, tmp_path, stage, dtype, options):
    config = ds.config_for(stage, dtype, **options)
    if dtype == "fp16":  # It overflows at first, and then the scale grows again.
        config["fp16"] |= {"initial_scale_power": 18, "loss_scale_window": 2, "hysteresis": 1}

    def work(rank):
        unbroken = ds.engine_for(config)
        ds.train(unbroken, 7)
        kept = no_gathers()
        sk.save(tmp_path / "middle", {"engine": unbroken})
        vars(dist).update(kept)
        resumed = ds.engine_for(config, seed=1)
        ds.train(resumed, stage == 3)  # Then it has gathered some weights, and keeps them.
        sk.load(tmp_path / "middle", {"engine": resumed})
        found = []
        for number, engine in enumerate((unbroken, resumed)):
            ds.train(engine, 3)
            sk.save(tmp_path / str(number), {"engine": engine})
            scale = getattr(engine.optimizer, "loss_scale", None)
            found.append((bits(engine(torch.arange(37))), engine.skipped_steps, scale))
        assert found[0] == found[1]
        assert (0 < resumed.skipped_steps < 7) == (dtype == "fp16" and stage > 0)
        assert scale != 2**18
        unbroken.save_checkpoint(str(tmp_path / "theirs"))

    run_ranks(3, work)
    cli("diff", tmp_path / "0", tmp_path / "1")
    ours, theirs = contents(tmp_path / "0"), contents(tmp_path / "theirs")
    assert not [n for n in theirs if n.startswith("model/") and ours[n] != theirs[n]]
    tensors = {t["name"]: t for t in cli_json("inspect", tmp_path / "0")["tensors"]}
    assert tensors["model/head.weight"]["tied_to"] == "model/embed.weight"
    trained_in = {"bf16": "bfloat16", "fp16": "float16"}.get(dtype)
    assert tensors["model/up.weight"].get("training_dtype") == trained_in


def test_an_engine_loads_what_deepspeed_saved_at_another_stage(ds, path):
    truth = ds.save(path, 3, ds.config_for(3, "fp16"))

    def work(_):
        engine = ds.engine_for(ds.config_for(1, "fp16"), seed=1)
        engine.optimizer.loss_scaler.cur_scale = 1.0
        state = {"model": engine, "epoch": 0}
        sk.load(path, state)
        assert (state["epoch"], engine.global_steps, engine.optimizer.loss_scale) == (5, 2, 16.0)
        module = {f"model/{name}": bits(t) for name, t in engine.module.state_dict().items()}
        return module | ds.live_truth(engine)

    found = run_ranks(2, work)[0]
    assert not differing(found | truth, found)


def test_experts_move_to_other_ranks(ds, path):
    def work(_, ep):
        engine = ds.engine_for(ds.config_for(2), ep, seed=ep)
        ds.train(engine, 2) if ep == 4 else sk.load(path, {"engine": engine})
        truth = ds.live_truth(engine)
        sk.save(path, {"engine": engine}) if ep == 4 else ds.train(engine, 1)
        return truth

    assert not differing(merged(run_ranks(4, work, 4)), merged(run_ranks(2, work, 2)))


@pytest.mark.parametrize(("stage", "options"), [(0, {}), (1, FP32_SUMS)])
def test_pipelines(ds, tmp_path, stage, options):
    config = ds.config_for(stage, gradient_accumulation_steps=2, **options)

    def first(_):
        engine = ds.pipeline_for(config, 2)
        ds.train(engine, 2)
        sk.save(tmp_path / "middle", {"engine": engine})
        engine.save_checkpoint(str(tmp_path / "theirs"))
        truth = ds.live_truth(engine)
        ds.train(engine, 2)
        return truth, ds.live_truth(engine)

    def resume(_, stages):
        engine = ds.pipeline_for(config, stages, seed=1)
        sk.load(tmp_path / "middle", {"engine": engine})
        truth = ds.live_truth(engine)
        ds.train(engine, 2)
        return truth, ds.live_truth(engine)

    unbroken = run_ranks(4, first)
    assert run_ranks(4, resume, 2) == unbroken
    truth = merged([middle for middle, _ in unbroken])
    assert not differing(merged([middle for middle, _ in run_ranks(3, resume, 3)]), truth)
    # The two stages' gains have drifted apart, and DeepSpeed's files do not say which counts.
    assert "needs a layers rule; if only the first" in cli("verify", tmp_path / "theirs", status=1)
    theirs = sk.open(tmp_path / "theirs", guide=sk.Guide().tie("tied_modules.*"))
    assert not [name for name in truth if bits(theirs[name][...]) != truth[name]]


def test_several_engines_and_bad_states(ds, path):
    def work(_):
        actor, critic, other = (ds.engine_for(ds.config_for(s), seed=s) for s in (2, 3, 1))
        ds.train(actor, 1)
        ds.train(critic, 2)
        sk.save(path, {"actor": actor, "critic": critic})
        sk.load(path, {"critic": other})
        assert (other.global_steps, ds.live_truth(other)) == (2, ds.live_truth(critic))
        with pytest.raises(sk.Error, match="is stored as 'optimizer', which the state has too"):
            sk.save(path / "no", {"engine": actor, "optimizer": actor.optimizer})
        with pytest.raises(sk.Error, match=r"lacks 'model/gain'"):
            sk.load(path, {"engine": other})

    run_ranks(2, work)


def test_the_module_of_an_engine_does_not_stand_for_it(ds, path):
    def work(_):
        partitioned = ds.engine_for(ds.config_for(3, zero=NONE_KEPT))
        with pytest.raises(sk.Error, match="Put the DeepSpeed engine into the state"):
            sk.save(path, {"model": partitioned.module})
        engine = ds.engine_for(ds.config_for(1))
        weights = {key: torch.ones_like(x) for key, x in engine.module.state_dict().items()}
        sk.save(path, {"model": weights})
        with pytest.raises(sk.InvalidError, match=r'would replace it .* only="model"'):
            sk.load(path, {"model": engine.module})
        sk.load(path, {"engine": engine}, only="model")
        assert all(weight.eq(1).all() for weight in engine.module.parameters())
        assert all(flat.eq(1).any() for flat in engine.optimizer.single_partition_of_fp32_groups)

    run_ranks(2, work)


def muon_engine(ds, stage, **zero):
    ds.join()
    torch.compiler.set_stance("force_eager")
    model, muon = Net(), {"type": "muon", "params": {"lr": 0.01, "torch_adam": True}}
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    config = ds.config_for(stage, zero={"reduce_scatter": False} | zero, optimizer=muon)
    config["zero_force_ds_cpu_optimizer"] = False
    return ds.deepspeed.initialize(model=model, model_parameters=trained, config=config)[0]


@pytest.mark.parametrize(
    ("size", "stage", "zero"),
    [
        (2, 1, {}),
        (3, 2, {"reduce_scatter": True}),
        (2, 2, {"round_robin_gradients": True}),
        (2, 2, {"offload_optimizer": {"device": "cpu"}}),
        (2, 3, {}),
        (2, 3, {"save_muon_momentum_buffer_in_memory": True}),
    ],
)
def test_muon_goes_on_from_a_save_and_from_deepspeeds_files(ds, path, size, stage, zero):
    def work(_):
        engines = {name: muon_engine(ds, stage, **zero) for name in ("unbroken", "ours", "theirs")}
        ds.train(engines["unbroken"], 2)
        sk.save(path / "ours", {"engine": engines["unbroken"]})
        engines["unbroken"].save_checkpoint(path / "theirs")
        for name, engine in engines.items():
            if name != "unbroken":
                sk.load(path / name, {"engine": engine})
            ds.train(engine, 2)
            sk.save(path / "end" / name, {"engine": engine})

    run_ranks(size, work)
    for name in ("ours", "theirs"):
        cli("diff", path / "end/unbroken", path / "end" / name)


def test_muons_momentum_goes_to_another_size_and_stage(ds, path):
    def work(_, stage, source):
        engine = muon_engine(ds, stage)
        sk.load(path / source, {"engine": engine}) if source else ds.train(engine, 2)
        sk.save(path / str(stage), {"engine": engine})

    for size, stage, source in ((2, 2, None), (3, 3, "2"), (4, 1, "3")):
        run_ranks(size, work, stage, source)
    first, last = sk.open(path / "2"), sk.open(path / "1")
    momenta = [name for name in first if name.endswith("momentum_buffer")]
    assert len(momenta) > 1 and all(first[name][...].any() for name in momenta)
    assert all((first[name][...] == last[name][...]).all() for name in momenta)

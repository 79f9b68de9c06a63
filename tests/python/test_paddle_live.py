"""Paddle's live objects in one process."""

import sys
import time

import ml_dtypes
import numpy as np
import pytest
from paddle_ranks import notices, paddle, with_paddle
from paddle_states import bits_of, made_up_step, mixed_adamw, net, same, tensors_of
from slots import own_slots, ready_slots

import shardkeep as sk

pytestmark = pytest.mark.heavy


def trained(seed, make, steps=0, dtype=None):
    model = net(seed, dtype=dtype)
    state = {"model": model, "optimizer": make(model.parameters())}
    for step in range(steps):
        made_up_step(model, state["optimizer"], step)
    return state


def bits(state):
    return bits_of(state["model"], state["optimizer"])


def adamw(parameters, **options):
    return paddle.optimizer.AdamW(0.01, parameters=parameters, **options)


@with_paddle
def test_the_first_saves_find_their_slots_ready(path):
    model = paddle.nn.Linear(2000, 2000)
    state = {"model": model, "optimizer": adamw(model.parameters())}
    with sk.Checkpointer(path) as ckpt:
        ckpt.restore(state)
        deadline = time.monotonic() + 60
        while not (slots := ready_slots()):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        made_up_step(model, state["optimizer"], 0)
        assert ckpt.save(1, state).nbytes > 48e6
        assert own_slots().keys() == slots.keys()


@with_paddle
def test_tensors_of_any_dtype_and_strides(path):
    def tensors(start):
        grid = paddle.arange(start, start + 24, dtype="float32").reshape([4, 6])
        kinds = ("bfloat16", "float16", "float64", "int8", "int64", "bool", "complex64")
        state = {kind: grid.astype(kind) for kind in kinds}
        views = {"turned": grid.clone().T, "column": grid.clone()[:, 2], "rows": grid.clone()[1:3]}
        return state | views | {"one": grid.sum(), "none": paddle.zeros([0, 3])}

    saved, loaded = tensors(0), tensors(50)
    sk.save(path, saved | {"grown": [paddle.ones([2])]})
    state = loaded | {"grown": None}
    sk.load(path, state)
    for name, tensor in saved.items():
        assert np.array_equal(loaded[name].numpy(), tensor.numpy()), name
    assert isinstance(state["grown"][0], paddle.Tensor)
    assert np.array_equal(sk.open(path)["turned"][...], np.arange(24).reshape(4, 6).T)
    assert sk.open(path)["bfloat16"].dtype == ml_dtypes.bfloat16
    assert "torch" not in sys.modules


@with_paddle
def test_each_optimizer_goes_on_bit_equal_from_a_fresh_one(tmp_path):
    kinds = paddle.optimizer
    names = "SGD Momentum Adam AdamW Adamax Adagrad Adadelta RMSProp Lamb NAdam RAdam Rprop ASGD"
    makers = [lambda p, k=k: getattr(kinds, k)(0.01, parameters=p) for k in names.split()]
    makers += [
        lambda p: adamw(p, amsgrad=True, name="named"),
        lambda p: kinds.Adam(0.01, parameters=p, use_multi_tensor=True),
        lambda p: adamw([{"params": p[:1], "beta1": 0.5}, {"params": p[1:], "learning_rate": 0.1}]),
    ]
    for number, make in enumerate(makers):
        first, second = trained(0, make, 3), trained(1, make)
        sk.save(tmp_path / str(number), first)
        sk.load(tmp_path / str(number), second)
        for state in (first, second):
            made_up_step(state["model"], state["optimizer"], 3)
        same(bits(first), bits(second))
    assert all(key.endswith("_0") for key in second["optimizer"].state_dict())
    stored = sk.open(tmp_path / str(number))
    slots = {name.rpartition("/")[2] for name in stored if name.startswith("optimizer/up.bias/")}
    assert slots == {"exp_avg", "exp_avg_sq", "beta1_pow_acc", "beta2_pow_acc", "step"}
    assert stored["optimizer/up.weight/beta1_pow_acc"][...].tolist() == 0.5**4
    assert [stored[f"optimizer/up.{n}/step"][...] for n in ("weight", "bias")] == [3, 3]
    groups = stored.plain_values()
    assert groups["optimizer/up.weight/param_group"]["betas"] == (0.5, 0.999)
    assert groups["optimizer/up.bias/param_group"]["lr"] == pytest.approx(0.001)
    with pytest.raises(sk.Error, match="saved from Adam, and cannot be loaded into Lamb"):
        sk.load(tmp_path / str(number), trained(1, makers[8]))


@with_paddle
def test_saving_and_failed_loads_change_nothing_and_step_0_resets(tmp_path):
    never, state = trained(0, mixed_adamw, 2, "bfloat16"), trained(0, mixed_adamw, 0, "bfloat16")
    sk.save(tmp_path / "start", state)
    sk.save(tmp_path / "later", never)
    with pytest.raises(sk.Error, match="lacks 'more'"):
        sk.load(tmp_path / "later", state | {"more": 1})
    assert not state["optimizer"].state_dict()
    for _ in range(2):
        for step in range(2):
            made_up_step(state["model"], state["optimizer"], step)
        same(bits(state), bits(never))
        sk.load(tmp_path / "start", state)


@with_paddle
def test_state_that_set_state_dict_has_only_put_aside_is_saved(path):
    with paddle.utils.unique_name.guard():
        first = trained(0, adamw, 2)
    with paddle.utils.unique_name.guard():
        second = trained(0, adamw)
        second["optimizer"].set_state_dict(first["optimizer"].state_dict())
        sk.save(path, second)
    expected = tensors_of(*first.values())["up.bias", "moment2"].numpy()
    assert np.array_equal(sk.open(path)["optimizer/up.bias/exp_avg_sq"][...], expected)


@with_paddle
def test_paddles_own_files_fill_live_objects(tmp_path):
    with paddle.utils.unique_name.guard():
        first = trained(0, mixed_adamw, 2, "bfloat16")
    for part, file in (("model", "a/x.pdparams"), ("optimizer", "a/x.pdopt")):
        paddle.save(first[part].state_dict(), str(tmp_path / file))
    sk.load(tmp_path / "a", second := trained(1, mixed_adamw, 0, "bfloat16"))
    same(bits(second), bits(first))

    (tmp_path / "a/x.pdopt").rename(tmp_path / "alone.pdopt")  # Which has only static names.
    with paddle.utils.unique_name.guard():
        third = trained(2, mixed_adamw, 0, "bfloat16")
    sk.load(tmp_path / "a/x.pdparams", {"model": third["model"]})
    sk.load(tmp_path / "alone.pdopt", {"optimizer": third["optimizer"]})
    same(bits(third), bits(first))


@with_paddle
def test_master_weights_beside_their_weights_alone_or_made_from_them(tmp_path):
    logged = notices()
    first = trained(0, mixed_adamw, 2, "bfloat16")
    rounded, live = bits(first), tensors_of(*first.values())
    first["model"].up.bias.set_value(paddle.full([7], 3, "bfloat16"))  # Not its master's value.
    sk.save(tmp_path / "both", first)
    sk.save(tmp_path / "masters", first, masters_only=True)
    sk.save(tmp_path / "weights", {"model": first["model"]})
    master = live["up.weight", "master"].numpy()
    assert np.array_equal(sk.open(tmp_path / "both")["model/up.weight"][...], master)
    assert sk.open(tmp_path / "both")["working/up.bias"][...].tolist() == [3] * 7
    assert not any(name.startswith("working") for name in sk.open(tmp_path / "masters"))
    for folder, expected in (("both", bits(first)), ("masters", rounded)):
        sk.load(tmp_path / folder, second := trained(1, mixed_adamw, 0, "bfloat16"))
        same(bits(second), expected)
    sk.load(tmp_path / "both", {"model": (alone := net(1, dtype="bfloat16"))})
    same(bits_of(alone), bits_of(first["model"]))
    sk.load(tmp_path / "both", {"model": (wide := net(1))})
    assert np.array_equal(wide.up.weight.numpy(), master)
    assert logged == []

    sk.load(tmp_path / "weights", second, only="model")
    assert tensors_of(*second.values())["up.bias", "master"].tolist() == [3] * 7
    assert len(logged) == 1 and "no master weights for 'model/up.weight' and 3 more" in logged[0]

    other = trained(2, mixed_adamw, 1, "bfloat16")
    sk.save(tmp_path / "two", first | {"critic": other["model"], "its": other["optimizer"]})
    assert "critic_working/up.bias" in sk.open(tmp_path / "two")
    sk.load(tmp_path / "two", {"model": alone}, rename={"model": "old", "critic": "model"})
    same(bits_of(alone), bits_of(other["model"]))


@with_paddle
def test_ties_frozen_weights_buffers_and_several_models(path):
    def build(seed):
        a, b = net(seed, (5, 5, 5)), net(seed + 1)
        a.down.weight, b.up.bias.stop_gradient = a.up.weight, True
        b.register_buffer("kept", paddle.rand([2]))
        for layer in b.sublayers(include_self=True):
            layer.register_state_dict_hook(
                sys.modules["paddle.amp.auto_cast"].StateDictHook("float16")
            )
        both = paddle.nn.LayerList([a, b])
        return both, {"optimizer": adamw(both.parameters()), "a": a, "b": b}

    (first, saved), (second, loaded) = build(0), build(5)
    made_up_step(first, saved["optimizer"], 0)
    sk.save(path, saved)
    sk.load(path, loaded)
    same(bits_of(first, saved["optimizer"]), bits_of(second, loaded["optimizer"]))
    stored = sk.open(path)
    assert stored["b/kept"].dtype == np.float32
    assert "optimizer/a/up.weight/exp_avg" in stored
    assert not {"optimizer/a/down.weight/exp_avg", "optimizer/b/up.bias/exp_avg"} & set(stored)


@with_paddle
def test_the_scheduler_the_rate_the_scaler_and_the_generators(tmp_path):
    lr = paddle.optimizer.lr
    tracker = paddle.distributed.fleet.meta_parallel.get_rng_state_tracker()
    tracker.add("local_seed", 7)

    def build(steps):
        scheduler = lr.LinearWarmup(lr.CosineAnnealingDecay(0.1, 10), 2, 0.0, 0.1)
        for _ in range(steps):
            scheduler.step()
        state = trained(0, lambda p: paddle.optimizer.AdamW(scheduler, parameters=p))
        return state, scheduler

    def scaler(scale):  # On the CPU it switches itself off, and takes none of its settings.
        made = paddle.amp.GradScaler(False)
        settings = {"_incr_ratio": 2.0, "_decr_ratio": 0.5, "_incr_every_n_steps": 9}
        settings |= {"_decr_every_n_nan_or_inf": 1, "_incr_count": int(scale), "_decr_count": 0}
        vars(made).update(settings, _enable=True, _scale=paddle.to_tensor([scale]))
        return made

    def draws():
        with tracker.rng_state("local_seed"):
            tracked = paddle.rand([2]).tolist()
        return tracked, paddle.rand([2]).tolist(), np.random.rand()

    state, first = build(5)
    draws()
    sk.save(tmp_path / "a", state | {"scaler": scaler(8.0), "rng": sk.RNG()})
    expected = draws()
    for named in (False, True):
        state, second = build(0)
        state |= {"scaler": scaler(2.0), "rng": sk.RNG()} | ({"scheduler": second} if named else {})
        sk.load(tmp_path / "a", state)
        assert second.state_dict() == first.state_dict()
        assert (state["scaler"]._scale.item(), state["scaler"]._incr_count) == (8, 8)
        assert draws() == expected

    logged = notices()
    state = trained(0, adamw)
    state["optimizer"].set_lr(0.003)
    sk.save(tmp_path / "b", state)
    sk.load(tmp_path / "b", state := trained(0, lambda p: adamw(p, epsilon=0.1)))
    assert state["optimizer"].get_lr() == 0.003
    assert logged == ["'optimizer' keeps its own eps, though the checkpoint has others"]


@with_paddle
def test_the_count_of_steps_outlives_the_powers(tmp_path):
    def make(parameters):
        return adamw(parameters, beta1=0.01, beta2=0.02)

    def count(folder):
        return sk.open(tmp_path / folder)["optimizer/up.bias/step"][...]

    state = trained(0, make, 30)
    with sk.Checkpointer(tmp_path / "a") as ckpt:
        ckpt.save(30, state)
    sk.load(tmp_path / "a", state := trained(1, make))
    sk.save(tmp_path / "b", state)
    with sk.Checkpointer(tmp_path / "c") as ckpt:
        ckpt.save(100, trained(0, make, 4))  # A loss scaler has skipped the rest.
    assert [count(folder) for folder in "abc"] == [30, 30, 4]


@with_paddle
def test_what_is_not_supported_is_refused_by_name(path):
    model = net(0)
    parameters, incubate = model.parameters(), paddle.incubate
    with paddle.LazyGuard():
        lazy = paddle.nn.Linear(2, 2)
    mesh = paddle.distributed.ProcessMesh([0])
    partial = paddle.distributed.shard_tensor(
        paddle.ones([2]), mesh, [paddle.distributed.Partial()]
    )
    fused = paddle.distributed.shard_optimizer(adamw(parameters))
    fused.enable_tensor_fusion = True
    half = net(0, dtype="bfloat16")
    for node, message in (
        (paddle.optimizer.LBFGS(parameters=parameters), "is a LBFGS"),
        (incubate.LookAhead(adamw(parameters)), "is a LookAhead"),
        (fused, "fused tensors"),
        (adamw(net(0).parameters()), "is nowhere in the state"),
        ([half.state_dict(), mixed_adamw(half.parameters())], "must have its layer"),
        (lazy, "'x/weight' has no memory"),
        (partial, "placement Partial"),
        (paddle.eye(2).to_sparse_coo(2), "sparse"),
        (paddle.static.Program(), "static graph"),
    ):
        with pytest.raises(sk.Error, match=message):
            sk.save(path, {"model": model, "x": node})


@with_paddle
def test_batches_go_on_in_the_same_order_without_loading_the_skipped(tmp_path):
    loaded = []

    class Numbers(paddle.io.Dataset):
        def __len__(self):
            return 22

        def __getitem__(self, index):
            loaded.append(index)
            return np.int64(index)

    def run(seed, size, per_step, restore=None):
        np.random.seed(seed)
        paddle.seed(seed)
        loader = paddle.io.DataLoader(Numbers(), batch_size=size, shuffle=True, drop_last=True)
        data = sk.Batches(loader, per_step)
        state, steps, samples = {"rng": sk.RNG(), "data": data}, [], []
        if restore:
            sk.load(tmp_path / str(restore), state)
        while data.epoch < 2:
            for batch in data:
                samples += batch.tolist()
                if len(samples) < 4:
                    with pytest.raises(sk.Error, match="save after the optimizer's step"):
                        sk.save(tmp_path / "amid", state)
                    continue
                steps.append((samples, paddle.rand([1]).item(), np.random.rand()))
                samples = []
                if not restore:
                    sk.save(tmp_path / str(len(steps)), state)
        return steps

    unbroken = run(0, 2, 2)
    assert len(unbroken) == 10 and unbroken[0][0] != unbroken[5][0]
    for done in (3, 5, 9):
        loaded.clear()
        assert run(1, 2, 2, done) == unbroken[done:]
    assert len(loaded) == 8
    assert run(1, 4, 1, 3) == unbroken[3:]
    assert sk.open(tmp_path / "8").plain_values()["data/global_batches"] == 3
    with pytest.raises(sk.Error, match="would skip or repeat samples"):
        run(1, 11, 1, 4)


def torch_state():
    torch = sys.modules["torch"]
    model = torch.nn.ParameterDict({"w": torch.nn.Parameter(torch.ones(3))})
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, (0.8, 0.9))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


@with_paddle
def go_on_in_paddle(source, target):
    model = paddle.nn.ParameterDict({"w": paddle.create_parameter([3], "float32")})
    scheduler = paddle.optimizer.lr.ExponentialDecay(0.01, 0.5)
    optimizer = paddle.optimizer.AdamW(scheduler, 0.8, 0.9, parameters=model.parameters())
    state = {"model": model, "optimizer": optimizer}
    sk.load(source, state)
    assert scheduler() == 0.01 / 4
    (model["w"] ** 2).sum().backward()
    optimizer.step()
    scheduler.step()
    sk.save(target, state)


def test_adam_goes_from_pytorch_to_paddle_and_back(tmp_path):
    def train(state):
        state["optimizer"].zero_grad()
        (state["model"]["w"] ** 2).sum().backward()
        state["optimizer"].step()
        state["scheduler"].step()

    state = torch_state()
    train(state)
    train(state)
    sk.save(tmp_path / "torch", state)
    go_on_in_paddle(source=tmp_path / "torch", target=tmp_path / "paddle")
    train(state)
    expected = state["optimizer"].state_dict()["state"][0]
    back = torch_state()
    sk.load(tmp_path / "paddle", {key: back[key] for key in ("model", "optimizer")})
    as_dict = {"optimizer": {"state": {}, "param_groups": [{"params": ["w"]}]}}
    sk.load(tmp_path / "paddle", as_dict)
    for slots in (back["optimizer"].state_dict()["state"][0], as_dict["optimizer"]["state"]["w"]):
        assert slots.keys() == expected.keys()
        assert all(slots[key].allclose(expected[key]) for key in slots)
    assert back["model"]["w"].allclose(state["model"]["w"], rtol=1e-6, atol=0)


@pytest.mark.parametrize("factor", [1, 3])
@with_paddle
def test_warm_restarts_go_on_in_their_cycle(path, factor):
    first, second = (paddle.optimizer.lr.CosineAnnealingWarmRestarts(0.1, 2, factor) for _ in "ab")
    for _ in range(11):
        first.step()
    sk.save(path, {"scheduler": first})
    sk.load(path, {"scheduler": second})
    for _ in range(20):
        first.step(), second.step()
        assert first() == second()


@pytest.mark.parametrize("name", ["SGD", "Rprop", "ASGD", "AdamW"])
@with_paddle
def test_paddles_own_pair_of_files_with_a_weight_that_had_no_gradient(path, name):
    def make(seed):
        paddle.seed(seed)
        model = paddle.nn.LayerDict({key: paddle.nn.Linear(2, 3) for key in ("used", "spare")})
        optimizer = getattr(paddle.optimizer, name)(0.01, parameters=model.parameters())
        return {"model": model, "optimizer": optimizer}

    def step(state):
        state["model"]["used"](paddle.ones([1, 2])).square().sum().backward()
        state["optimizer"].step(), state["optimizer"].clear_grad()
        return [weight.numpy().tobytes() for weight in state["model"].parameters()]

    step(first := make(0))
    paddle.save(first["model"].state_dict(), str(path / "a.pdparams"))
    paddle.save(first["optimizer"].state_dict(), str(path / "a.pdopt"))
    sk.load(path, second := make(1))
    assert step(second) == step(first)


@with_paddle
def test_each_of_two_optimizers_in_one_file_has_its_scheduler(path):
    def make(steps):
        state = {}
        for key, rate in (("maker", 0.1), ("critic", 0.2)):
            scheduler = paddle.optimizer.lr.ExponentialDecay(rate, 0.5)
            own = trained(0, lambda p, s=scheduler: paddle.optimizer.Adam(s, parameters=p), steps)
            state |= {key: own["model"], f"{key}_optimizer": own["optimizer"]}
            for _ in range(steps):
                scheduler.step()
        return state

    paddle.save({key: x.state_dict() for key, x in make(2).items()}, str(path / "all.pdparams"))
    sk.load(path / "all.pdparams", state := make(0))
    assert [state[f"{key}_optimizer"].get_lr() for key in ("maker", "critic")] == [0.025, 0.05]


@with_paddle
def test_momentum_records_each_groups_decay(path):
    model = paddle.nn.Linear(2, 2)
    groups = [{"params": [model.weight], "weight_decay": 0.25}, {"params": [model.bias]}]
    sk.save(path, {"model": model, "optimizer": paddle.optimizer.Momentum(parameters=groups)})
    values = sk.open(path).plain_values()
    decays = [values[f"optimizer/{key}/param_group"]["weight_decay"] for key in ("weight", "bias")]
    assert decays == [0.25, 0]


@with_paddle
def test_a_layer_that_is_loaded_alone_takes_its_optimizers_masters_along(path):
    saved, live = trained(0, mixed_adamw, 2, "bfloat16"), trained(1, mixed_adamw, 1, "bfloat16")
    sk.save(path, saved)
    before = bits(live)
    sk.load(path, {"model": live["model"]})
    weights = {key: x for key, x in bits(saved).items() if key[1] in ("weight", "master")}
    same(bits(live), before | weights)


@with_paddle
def test_a_tracked_generator_that_is_added_after_the_load_gets_its_state(path):
    tracker = paddle.distributed.fleet.meta_parallel.get_rng_state_tracker()

    def draw():
        with tracker.rng_state("late"):
            return paddle.rand([2]).tolist()

    tracker.add("late", 7)
    draw()
    sk.save(path, {"rng": sk.RNG()})
    expected = draw()
    tracker.reset()
    sk.load(path, {"rng": sk.RNG()})
    tracker.add("late", 7)
    assert draw() == expected


@with_paddle
def test_a_parameter_that_had_no_state_in_paddles_files_loses_the_one_it_has(tmp_path):
    def build(seed, is_frozen):
        with paddle.utils.unique_name.guard():
            state = trained(seed, adamw)
            state["model"].up.bias.stop_gradient = is_frozen
            made_up_step(state["model"], state["optimizer"], seed)
        state["model"].up.bias.stop_gradient = False
        return state

    saved, live = build(0, True), build(1, False)
    for part, file in (("model", "x.pdparams"), ("optimizer", "x.pdopt")):
        paddle.save(saved[part].state_dict(), str(tmp_path / file))
    sk.load(tmp_path, live)
    for state in (saved, live):
        made_up_step(state["model"], state["optimizer"], 2)
    same(bits(live), bits(saved))

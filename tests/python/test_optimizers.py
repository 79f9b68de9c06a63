"""Every torch.optim optimizer and scheduler, in one process."""

import pytest
import torch
from helpers import bits, cli
from torch.optim import lr_scheduler as lr

import shardkeep as sk

OPTIMIZERS = [
    name
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and torch.optim.Optimizer in kind.__mro__[1:]
]
OPTIONS = {"SGD": {"momentum": 0.9}, "RMSprop": {"momentum": 0.9, "centered": True}}
OPTIONS |= {"Adam": {"amsgrad": True}, "LBFGS": {"max_iter": 3}, "AdamW": {"fused": True}}


def build(name, seed):
    torch.manual_seed(seed)
    if name == "SparseAdam":
        model = torch.nn.Embedding(8, 4, sparse=True)
    else:
        layers = [torch.nn.Embedding(8, 4), torch.nn.Linear(4, 3, bias=name != "Muon")]
        model = torch.nn.Sequential(*layers)
    return model, getattr(torch.optim, name)(model.parameters(), lr=0.01, **OPTIONS.get(name, {}))


def train(model, optimizer, steps, scheduler=None):
    def closure():
        optimizer.zero_grad()
        loss = (model(torch.tensor([1, 2, 5])).float() - 1).square().sum()
        loss.backward()
        return loss

    for _ in range(steps):
        loss = optimizer.step(closure)
        if scheduler:
            scheduler.step(*[loss.item() * 0] * isinstance(scheduler, lr.ReduceLROnPlateau))
    return [bits(parameter) for parameter in model.parameters()]


def test_the_list_of_optimizers_is_not_empty():
    assert {"Adam", "LBFGS", "Adafactor", "Muon"} < set(OPTIMIZERS)


@pytest.mark.parametrize("target", ["fresh", "with gradients", "used"])
@pytest.mark.parametrize("saved_after", [0, 3])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_goes_on_bit_for_bit(path, name, saved_after, target):
    expected = train(*build(name, 0), saved_after + 3)
    model, optimizer = build(name, 0)
    train(model, optimizer, saved_after)
    sk.save(path, {"optimizer": optimizer, "model": model})
    assert train(model, optimizer, 3) == expected, "saving changed the state"

    model, optimizer = build(name, 1)
    if target == "used":
        train(model, optimizer, 5)
    elif target == "with gradients":
        model(torch.tensor([0])).sum().backward()
    optimizer.param_groups[0]["lr"] = 5.0
    hook = optimizer.register_step_pre_hook(lambda *_: pytest.fail("the load made a step"))
    sk.load(path, {"optimizer": optimizer, "model": model})
    hook.remove()
    assert train(model, optimizer, 3) == expected


SCHEDULERS = {
    "lambda": lambda o: lr.LambdaLR(o, lambda step: 0.9**step),
    "multistep": lambda o: lr.MultiStepLR(o, [2, 5, 6]),
    "cosine": lambda o: lr.CosineAnnealingWarmRestarts(o, 3),
    "one cycle": lambda o: lr.OneCycleLR(o, 0.1, total_steps=12),
    "cyclic": lambda o: lr.CyclicLR(o, 0.01, 0.1, 2),
    "plateau": lambda o: lr.ReduceLROnPlateau(o, patience=2),
    "sequential": lambda o: lr.SequentialLR(o, [lr.LinearLR(o), lr.MultiStepLR(o, [2])], [3]),
    "chained": lambda o: lr.ChainedScheduler([lr.ConstantLR(o), lr.ExponentialLR(o, 0.9)]),
}


@pytest.mark.parametrize("rate", [float, torch.tensor])
@pytest.mark.parametrize("make", SCHEDULERS.values(), ids=SCHEDULERS)
def test_schedulers(path, make, rate):
    def job(seed):
        model, _ = build("SGD", seed)
        optimizer = torch.optim.Adam(model.parameters(), lr=rate(0.01))
        return {"model": model, "optimizer": optimizer, "scheduler": make(optimizer)}

    first, second = job(0), job(1)
    train(**first, steps=4)
    sk.save(path, first)
    sk.load(path, second)
    assert train(**second, steps=5) == train(**first, steps=5)


def test_state_goes_by_name_and_not_by_position(path):
    def job(order):
        torch.manual_seed(0)
        model = torch.nn.Sequential(
            torch.nn.Embedding(8, 4), *[torch.nn.Linear(4, 4) for _ in "ab"]
        )
        groups = [{"params": list(model[i].parameters())[::order], "lr": 0.1**i} for i in range(3)]
        return {"model": model, "optimizer": torch.optim.Adam(groups[::order])}

    first, second = job(1), job(-1)
    train(**first, steps=2)
    sk.save(path, first)
    assert {"optimizer/1.weight/exp_avg", "optimizer/2.bias/step"} < set(sk.open(path))
    sk.load(path, second)
    assert train(**second, steps=2) == train(**first, steps=2)

    second["optimizer"] = torch.optim.Adam(second["model"].parameters())
    with pytest.raises(sk.Error, match="now in one group"):
        sk.load(path, second)


def test_an_optimizer_over_several_models_and_a_bare_parameter(path):
    def job():
        a, b, scale = (
            torch.nn.Linear(2, 2),
            torch.nn.Linear(2, 2),
            torch.ones((), requires_grad=True),
        )
        optimizer = torch.optim.Adam([*a.parameters(), *b.parameters(), scale])
        return {"a": a, "b": b.state_dict(), "scale": scale, "optimizer": optimizer}

    first, second = job(), job()
    for parameter in first["optimizer"].param_groups[0]["params"]:
        parameter.grad = torch.randn_like(parameter)
    first["optimizer"].step()
    sk.save(path, first)
    assert {f"optimizer/{n}/exp_avg" for n in ("a/weight", "b/weight", "scale")} < set(
        sk.open(path)
    )
    sk.load(path, second)
    assert repr(second["optimizer"].state_dict()) == repr(first["optimizer"].state_dict())


class Wide(torch.optim.Optimizer):
    """Keeps float32 slots for bfloat16 parameters."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.calls = 0


class Counting(Wide):
    def state_dict(self):
        return super().state_dict() | {"calls": self.calls}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.calls = state_dict["calls"]


@pytest.mark.parametrize("kind", [Wide, Counting])
def test_slots_keep_their_stored_dtype(path, kind):
    model = torch.nn.Linear(3, 3, bias=False).bfloat16()
    saved, loaded = kind(model.parameters()), kind(model.parameters())
    saved.state[model.weight] = {"master": torch.randn(3, 3), "codes": torch.arange(5), "n": 4}
    saved.calls = 9
    sk.save(path, {"model": model, "optimizer": saved})
    sk.load(path, {"model": model, "optimizer": loaded})
    assert repr(loaded.state_dict()) == repr(saved.state_dict())
    assert bits(loaded.state[model.weight]["master"]) == bits(saved.state[model.weight]["master"])


def test_slots_follow_a_parameter_into_another_dtype(path):
    model, optimizer = build("Adam", 0)
    train(model, optimizer, 2)
    sk.save(path, {"model": model, "optimizer": optimizer})
    narrow, fresh = build("Adam", 1)
    sk.load(path, {"model": narrow.bfloat16(), "optimizer": fresh})
    slots = fresh.state[narrow[0].weight]
    assert bits(slots["exp_avg"]) == bits(optimizer.state[model[0].weight]["exp_avg"].bfloat16())
    assert slots["step"].dtype == torch.float32
    train(narrow, fresh, 1)


def test_mistakes_are_named(path):
    model, optimizer = build("Adam", 0)
    train(model, optimizer, 1)
    with pytest.raises(sk.Error, match="put the model in the state"):
        sk.save(path, {"optimizer": optimizer})
    sk.save(path, {"model": model, "optimizer": optimizer})
    with pytest.raises(sk.Error, match=r"saved from Adam.*into SGD"):
        sk.load(path, {"model": model, "optimizer": torch.optim.SGD(model.parameters())})
    with pytest.raises(sk.Error, match=r"optimizer/0\.weight/.*no rank asks for"):
        sk.load(path, {"model": model, "optimizer": torch.optim.Adam(model[1].parameters())})
    sk.save(path, {"model": model}, overwrite=True)
    with pytest.raises(sk.Error, match=r"lacks 'optimizer/0\.weight"):
        sk.load(path, {"model": model, "optimizer": optimizer})
    before = repr(optimizer.state_dict())
    sk.load(path, {"model": model, "optimizer": optimizer}, strict=False)
    assert repr(optimizer.state_dict()) == before


def test_named_parameters_need_no_model(path):
    model, _ = build("Adam", 0)
    saved, loaded = (torch.optim.Adam(model.named_parameters()) for _ in range(2))
    train(model, saved, 2)
    sk.save(path, {"optimizer": saved})
    sk.load(path, {"optimizer": loaded})
    assert repr(loaded.state_dict()) == repr(saved.state_dict())


def test_a_scheduler_notices_that_its_groups_have_moved(path):
    def job(order):
        model = torch.nn.Linear(2, 2)
        groups = [{"params": [model.weight], "lr": 1.0}, {"params": [model.bias], "lr": 0.001}]
        optimizer = torch.optim.SGD(groups[::order])
        return {"scheduler": lr.LambdaLR(optimizer, lambda _: 1), "model": model, "o": optimizer}

    sk.save(path, job(1))
    with pytest.raises(sk.Error, match="groups as they were saved"):
        sk.load(path, job(-1))


def test_adamw_keeps_its_kind_of_weight_decay(path):
    model = torch.nn.Linear(2, 2)
    sk.save(path, {"model": model, "optimizer": torch.optim.Adam(model.parameters())})
    sk.load(path, {"model": model, "optimizer": (adamw := torch.optim.AdamW(model.parameters()))})
    assert adamw.param_groups[0]["decoupled_weight_decay"]


def test_state_does_not_pass_to_another_model_or_shape(path):
    a, b = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(a.named_parameters())
    a(torch.ones(2)).sum().backward()
    optimizer.step()
    sk.save(path, {"a": a, "b": b, "a list": list(a.parameters()), "o": optimizer})
    with pytest.raises(sk.Error, match="saved for the parameters of 'a'"):
        sk.load(path, {"a": a, "b": b, "o": torch.optim.Adam(b.parameters())})
    both = torch.optim.Adam([*b.parameters(), *a.parameters()])
    result = sk.load(path, {"a": a, "b": b, "o": both}, strict=False)
    assert result.missing == ["o/b/weight/param_group", "o/b/bias/param_group"]
    assert (a.weight in both.state, b.weight in both.state) == (True, False)
    with pytest.raises(sk.Error, match=r"'o/weight/exp_avg' has shape \[2, 2\]"):
        sk.load(path, {"o": torch.optim.Adam(torch.nn.Linear(3, 3).named_parameters())})


def test_a_narrowed_export_and_a_scalar_parameter_can_train_on(path, tmp_path):
    def job(dtype):
        scale = torch.ones((), dtype=dtype, requires_grad=True)
        scale.grad = torch.ones_like(scale)
        return {"scale": scale, "o": torch.optim.NAdam([scale])}

    saved, loaded = job(torch.float32), job(torch.float64)
    for _ in range(256):
        saved["o"].step()
    sk.save(path, saved)
    cli("convert", path, tmp_path / "narrow", "--dtype", "bf16")
    sk.load(tmp_path / "narrow", loaded)
    loaded["o"].step()
    assert loaded["o"].state[loaded["scale"]]["step"] == 257


def adam_after(steps):
    weight = torch.nn.Parameter(torch.ones(3))
    optimizer = torch.optim.Adam([weight])
    for _ in range(steps):
        weight.grad = torch.arange(3.0)
        optimizer.step()
    return optimizer


def test_a_fresh_state_dict_takes_the_state_of_a_saved_one(path):
    saved, fresh = adam_after(2), adam_after(0)
    sk.save(path, {"optimizer": saved.state_dict()})
    sk.load(path, state := {"optimizer": fresh.state_dict()})
    fresh.load_state_dict(state["optimizer"])
    torch.testing.assert_close(fresh.state_dict()["state"], saved.state_dict()["state"])
    assert fresh.state_dict()["param_groups"] == saved.state_dict()["param_groups"]


@pytest.mark.parametrize("place", [lambda x: x, lambda x: [x], lambda x: {"generator": x}])
def test_a_state_dict_from_before_the_loop_is_refused_at_its_second_step(path, place):
    optimizer = adam_after(0)
    with sk.Checkpointer(path) as ckpt:
        ckpt.save(1, {"optimizer": place(optimizer.state_dict())})
        ckpt.save(2, once := {"optimizer": place(optimizer.state_dict())})
        ckpt.save(2, once, overwrite=True)
        with pytest.raises(sk.InvalidError, match=r"'optimizer.*step 2 had.*themselves"):
            ckpt.save(3, once)
    assert sk.open(path).step == 2


def test_a_group_that_was_added_after_the_scheduler_resumes(path):
    def make():
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD([model.weight], 1.0)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        optimizer.add_param_group({"params": [model.bias], "lr": 8.0})
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    def rates_after(state, steps):
        for _ in range(steps):
            state["optimizer"].step()
            state["scheduler"].step()
        return state["scheduler"].get_last_lr()

    saved, loaded = make(), make()
    rates_after(saved, 3)
    sk.save(path, saved)
    sk.load(path, loaded)
    assert rates_after(loaded, 1) == [0.25, 2.0]

"""An optimizer whose state_dict is not all of it is refused at the start. Any other resumes."""

import copy

import pytest
import torch
from helpers import bits, run_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardkeep as sk
from shardkeep._frameworks.torch.optimizers import _moved


class Masters:
    """Trains copies of the weights in float64."""

    def __init__(self, parameters, keeps=("inner", "masters"), give=lambda x: x):
        self.weights, self.keeps, self.give = list(parameters), keeps, give
        self.masters = [p.detach().double().requires_grad_() for p in self.weights]
        self.inner = torch.optim.Adam(self.masters, lr=0.1)

    def zero_grad(self):
        for weight in self.weights:
            weight.grad = None

    @torch.no_grad()
    def step(self):
        for weight, master in zip(self.weights, self.masters, strict=True):
            master.grad = weight.grad.double()
        self.inner.step()
        for weight, master in zip(self.weights, self.masters, strict=True):
            weight.copy_(master)

    def state_dict(self):
        both = {"inner": self.inner.state_dict(), "masters": self.masters}
        return self.give({key: both[key] for key in self.keeps})

    @torch.no_grad()
    def load_state_dict(self, contents):
        self.inner.load_state_dict(contents["inner"])
        if "masters" in contents:
            for own, given in zip(self.masters, contents["masters"], strict=True):
                own.copy_(given)


class Lookahead(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, lr=0.1)
        self.slow = [p.detach().clone() for p in self.param_groups[0]["params"]]


class Light(torch.optim.Adam):
    def state_dict(self):
        contents = super().state_dict()
        states = contents["state"].items()
        return contents | {"state": {at: {"exp_avg": own["exp_avg"]} for at, own in states}}


class Late(torch.optim.Optimizer):
    """Only its first step shows what it leaves out."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for p in self.param_groups[0]["params"]:
            self.state[p]["sum"] = p.grad.clone()

    def state_dict(self):
        return super().state_dict() | {"state": {}}


def state_of(seed, kind, shape=(4, 3), **options):
    torch.manual_seed(seed)
    model = torch.nn.Linear(*shape)
    return {"model": model, "optimizer": kind(model.parameters(), **options)}


def train(state, steps):
    model = state["model"]
    for step in steps:
        model(torch.arange(model.in_features).add(step).sin()).square().sum().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
    return bits(model.weight)


def check_resume(path, make):
    with sk.Checkpointer(path) as ckpt:
        state = make(1)
        assert ckpt.restore(state) is None
        train(state, range(2))
        ckpt.save(2, state)
    with sk.Checkpointer(path) as ckpt:
        state = make(2)
        assert ckpt.restore(state) == 2
        assert train(state, range(2, 5)) == train(make(1), range(5))


@pytest.mark.parametrize(
    ("kind", "options", "lost"),
    [
        (Masters, {"keeps": ["inner"]}, "weights that it trains"),
        (Masters, {"keeps": ["masters"]}, "the state of its Adam|its state 'exp_avg'"),
        (Lookahead, {}, "its attribute 'slow'"),
        (Light, {}, "the state of its Light|its state 'exp_avg_sq'"),
    ],
)
def test_what_leaves_tensors_out_is_refused_before_and_after_a_step(path, kind, options, lost):
    state = state_of(1, kind, **options)
    message = f"'optimizer' is a {kind.__name__}, whose state_dict leaves out ({lost})"
    with sk.Checkpointer(path) as ckpt:
        with pytest.raises(sk.InvalidError, match=message):
            ckpt.restore(state)
        train(state, [0])
        with pytest.raises(sk.InvalidError, match=message):
            ckpt.save(1, state)


def test_state_that_appears_later_is_refused_at_the_save(path):
    train(state := state_of(1, Late), [0])
    with pytest.raises(sk.InvalidError, match="Late, whose state_dict leaves out its state 'sum'"):
        sk.save(path, state)


@pytest.mark.parametrize("give", [lambda x: x, copy.deepcopy], ids=["itself", "copies"])
def test_a_complete_wrapper_resumes(path, give):
    check_resume(path, lambda seed: state_of(seed, Masters, give=give))


def test_another_key_may_have_what_the_state_dict_leaves_out(path):
    def make(seed):
        state = state_of(seed, Masters, keeps=["inner"])
        return state | {"masters": state["optimizer"].masters}

    check_resume(path, make)


class Nested(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            own = self.state[p].setdefault("own", {"past": [torch.zeros_like(p)], "count": 0})
            own["past"], own["count"] = [p.grad.clone(), own["past"][0]], own["count"] + 1
            p.sub_((own["past"][0] + own["past"][1]) / (10 * own["count"]))


@pytest.mark.parametrize("kind", [Nested, Masters])
def test_nested_state_and_wrappers_resume_in_shards(path, kind):
    def make(seed):
        torch.manual_seed(seed)
        model = fully_shard(torch.nn.Linear(4, 3), mesh=init_device_mesh("cpu", (2,)))
        return {"model": model, "optimizer": kind(model.parameters())}

    run_ranks(2, lambda _: check_resume(path, make))


@pytest.mark.parametrize("fused", [False, True])
def test_nested_state_goes_to_the_devices_that_load_state_dict_chooses(fused):
    def nested():
        return {"step": torch.ones(()), "in": ([torch.ones(())], {"step": torch.ones(())})}

    def devices(item):
        return torch.utils._pytree.tree_map(lambda tensor: tensor.device.type, item)

    parameter = torch.nn.Parameter(torch.ones(2, device="meta"))
    optimizer = torch.optim.Optimizer([parameter], {"fused": fused})
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: {"own": nested()}}})
    moved = _moved(nested(), parameter.device, optimizer.param_groups[0])
    assert devices(moved) == devices(optimizer.state[parameter]["own"])


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["AdamW8bit", "PagedAdamW8bit", "PagedAdamW32bit", "Lion8bit"])
def test_the_optimizers_of_bitsandbytes_resume(path, name):
    import bitsandbytes

    check_resume(path, lambda seed: state_of(seed, getattr(bitsandbytes.optim, name), (64, 256)))


@pytest.mark.heavy
def test_torchaos_offload_is_refused_by_its_class(path):
    from torchao.optim import CPUOffloadOptimizer

    optimizer = object.__new__(CPUOffloadOptimizer)  # Its constructor needs a GPU.
    with sk.Checkpointer(path) as ckpt, pytest.raises(sk.InvalidError, match="CPUOffloadOptimizer"):
        ckpt.restore({"optimizer": optimizer})

"""Modules that shape their own state come back as they were saved, or are refused at the start."""

import warnings

import pytest
import torch
import torch.ao.quantization as quantization
from helpers import bits, run_ranks
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.profiler import ProfilerActivity, profile

import shardkeep as sk
from shardkeep._frameworks.torch import borrowing

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def fuse(_module, state_dict, prefix, _metadata):
    parts = [state_dict.pop(f"{prefix}{part}.weight").detach() for part in "ab"]
    state_dict[prefix + "ab"] = torch.cat(parts)


def unfuse(_module, state_dict, prefix, *_):
    if prefix + "ab" in state_dict:
        parts = state_dict.pop(prefix + "ab").chunk(2)
        state_dict[prefix + "a.weight"], state_dict[prefix + "b.weight"] = parts


def split(_module, state_dict, prefix, _metadata):
    state_dict[prefix + "top"], state_dict[prefix + "bottom"] = state_dict.pop(
        prefix + "a.weight"
    ).chunk(2)


def join(_module, state_dict, prefix, *_):
    if prefix + "top" in state_dict:
        parts = [state_dict.pop(prefix + key) for key in ("top", "bottom")]
        state_dict[prefix + "a.weight"] = torch.cat(parts)


@pytest.fixture(params=["this PyTorch's", "an older PyTorch's"])
def lender(request, monkeypatch):
    if "older" in request.param:
        monkeypatch.setattr(borrowing, "_CAN_SWAP", False)


class Pair(nn.Module):
    def __init__(self, on_save=None, on_load=None, width=4):
        super().__init__()
        self.a, self.b = nn.Linear(width, width), nn.Linear(width, width)
        if on_save:
            self._register_state_dict_hook(on_save)
        if on_load:
            self._register_load_state_dict_pre_hook(on_load, with_module=True)

    def forward(self, x):
        return self.a(x) * self.b(x)


class Remembering(nn.Linear):
    """Its buffers begin empty and as None, and it has no hook for them."""

    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("seen", torch.empty(0))
        self.register_buffer("last", None)

    def forward(self, x):
        y = super().forward(x) + self.seen.sum() + (0 if self.last is None else self.last)
        self.seen, self.last = torch.cat([self.seen, x[0, :1]]), y.detach().mean(0)
        return y


class Growing(nn.Module):
    """Its parameter gains rows, and its hook makes room for those that were saved."""

    def __init__(self):
        super().__init__()
        self.rows = nn.Parameter(torch.randn(1, 4))

    def forward(self, x):
        if len(self.rows) == 1:
            self.rows.data = self.rows.data.repeat(3, 1)
        return x @ self.rows.T

    def _load_from_state_dict(self, state_dict, prefix, *rest):
        self.rows = nn.Parameter(torch.empty(state_dict[prefix + "rows"].shape))
        super()._load_from_state_dict(state_dict, prefix, *rest)


class Calibrating(nn.Linear):
    """Its state_dict has an entry only once it has run."""

    def __init__(self):
        super().__init__(4, 4)
        self.scale = None

    def forward(self, x):
        self.scale = self.scale or x.std().item()
        return super().forward(x) / self.scale

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.scale:
            destination[prefix + "scale"] = torch.tensor(self.scale, dtype=torch.float64)

    def _load_from_state_dict(self, state_dict, prefix, *rest):
        if prefix + "scale" in state_dict:
            self.scale = state_dict.pop(prefix + "scale").item()
        super()._load_from_state_dict(state_dict, prefix, *rest)


def observed(version):
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 3), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("x86", version)
    return quantization.prepare_qat(model.train())


MODELS = {
    "fused": lambda: nn.Sequential(Pair(fuse, unfuse), Pair(fuse, unfuse)),
    "split": lambda: nn.Sequential(Pair(split, join), nn.Linear(4, 4)),
    "split into views, with no load hook": lambda: Pair(split),
    "wrapped": lambda: nn.DataParallel(checkpoint_wrapper(Pair(fuse, unfuse))),
    "lazy": lambda: nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d(), nn.LazyLinear(2)),
    "observers": lambda: observed(0),
    "fused observers": lambda: observed(1),
    "buffers that grow": Remembering,
    "a parameter that grows": Growing,
    "an entry that appears": lambda: nn.DataParallel(nn.Sequential(Calibrating())),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
    "spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
}


def job(make, seed):
    torch.manual_seed(seed)
    model = make()
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.05)}


def train(state, steps):
    losses = []
    for step in steps:
        state["optimizer"].zero_grad()
        batch = torch.randn(8, 4, generator=torch.Generator().manual_seed(step))
        losses.append(state["model"](batch).square().mean())
        losses[-1].backward()
        state["optimizer"].step()
    return list(map(bits, (*losses, *state["model"].parameters(), *state["model"].buffers())))


@pytest.mark.parametrize("source", ["run", "torch.save"])
@pytest.mark.parametrize("kind", MODELS)
def test_it_goes_on_as_the_unbroken_run(path, tmp_path, kind, source):
    first, second = job(MODELS[kind], 0), job(MODELS[kind], 1)
    if source == "run":
        with sk.Checkpointer(path) as ckpt:
            assert ckpt.restore(first) is None
            assert train(first, [0, 1]) == train(job(MODELS[kind], 0), [0, 1]) or kind == "lazy"
            ckpt.save(2, first)
        with sk.Checkpointer(path) as ckpt:
            assert ckpt.restore(second) == 2
    else:
        train(first, [0, 1])
        torch.save({key: x.state_dict() for key, x in first.items()}, tmp_path / "own.pt")
        sk.load(tmp_path / "own.pt", second)
    assert train(second, [2, 3]) == train(first, [2, 3])


def test_a_hook_takes_the_names_of_older_files(tmp_path):
    saved, loaded = Pair(fuse), nn.DataParallel(Pair(on_load=unfuse))
    torch.save(saved.state_dict(), tmp_path / "old.pt")
    sk.load(tmp_path / "old.pt", {"model": loaded})
    assert list(map(bits, loaded.parameters())) == list(map(bits, saved.parameters()))


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (lambda: Pair(width=3), r"'model/a.weight' has shape \[3, 3\]"),
        (lambda: Pair(split), "lacks 'model/a.weight'"),
        (lambda: Pair().add_module("c", nn.Linear(1, 1)), "'model/c.*no rank asks for"),
    ],
)
def test_what_a_hook_does_not_resolve_fails_before_anything_changes(path, saved, message):
    if (other := saved()) is None:
        (other := Pair()).c = nn.Linear(1, 1)
    sk.save(path, {"model": other})
    model = Pair(on_load=lambda module, *_: module.b.reset_parameters())
    before = list(map(bits, model.parameters()))
    with pytest.raises(sk.InvalidError, match=message):
        sk.load(path, {"model": model})
    assert list(map(bits, model.parameters())) == before


def test_a_failed_load_leaves_a_lazy_module_lazy(path):
    sk.save(path, {"model": nn.Linear(4, 3), "x": torch.ones(2)})
    model = nn.LazyLinear(3)
    with pytest.raises(sk.InvalidError, match="'x' has shape"):
        sk.load(path, {"model": model, "x": torch.ones(3)})
    assert model(torch.ones(1, 7)).shape == (1, 3)


def peak_bytes(work):
    """The most that PyTorch's allocator has given out at once, beyond what it had before."""
    with (
        warnings.catch_warnings(),
        profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording,
    ):
        work()
    events = (x for x in recording.profiler.kineto_results.events() if x.name() == "[memory]")
    held = peak = 0
    for event in sorted(events, key=lambda x: x.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


class Overriding(nn.Linear):
    def _load_from_state_dict(self, *args):
        super()._load_from_state_dict(*args)


class Resetting(nn.Linear):
    def _load_from_state_dict(self, *args):
        self.weight.data.normal_()
        super()._load_from_state_dict(*args)


class Assigning(nn.Linear):
    def _load_from_state_dict(self, state_dict, prefix, *_):
        self.weight = nn.Parameter(state_dict[prefix + "weight"])
        self.bias.data = state_dict[prefix + "bias"]


def with_root_hook(model):
    model._register_load_state_dict_pre_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    ("make", "layers"),
    [
        (lambda: nn.Sequential(*(Overriding(256, 256) for _ in range(8))), 0.1),
        (lambda: with_root_hook(nn.Sequential(*(nn.Linear(256, 256) for _ in range(8)))), 0.1),
        (lambda: nn.Sequential(*(Assigning(256, 256) for _ in range(8))), 0.1),
        (lambda: nn.Sequential(*(Resetting(256, 256) for _ in range(8))), 1.1),
        (lambda: nn.Sequential(*(Pair(split, join, 256) for _ in range(8))), 2.1),
        # What its own state_dict allocates, once.
        (lambda: nn.Sequential(*(Pair(fuse, unfuse, 256) for _ in range(4))), 8.1),
    ],
)
@pytest.mark.usefixtures("lender")
def test_a_load_hook_costs_no_copy_of_the_model(path, make, layers):
    saved, loaded = make(), make()
    if isinstance(saved[0], Resetting) and not borrowing._CAN_SWAP:
        layers = 8.1  # What the hook overwrites stays copied until the load ends.
    with sk.Checkpointer(path) as ckpt:
        ckpt.save(1, {"model": saved})
    places = [(id(x), x.data_ptr()) for x in loaded.parameters() if x.ndim == 2]
    layer = 256 * 256 * 4
    assert peak_bytes(lambda: torch.ones(256, 256)) == layer
    with sk.Checkpointer(path) as ckpt:
        assert peak_bytes(lambda: ckpt.restore({"model": loaded})) < layers * layer
    assert list(map(bits, loaded.parameters())) == list(map(bits, saved.parameters()))
    assert [(id(x), x.data_ptr()) for x in loaded.parameters() if x.ndim == 2] == places


def swap(_module, state_dict, *_):
    state_dict["a.weight"], state_dict["b.weight"] = state_dict["b.weight"], state_dict["a.weight"]


def transpose(_module, state_dict, *_):
    state_dict["a.weight"] = state_dict["a.weight"].T


def double(_module, state_dict, *_):
    state_dict["b.weight"] = state_dict["a.weight"] + 0
    state_dict["a.weight"].mul_(2)


def keep(module, state_dict, *_):
    module.first_row = state_dict["a.weight"][0].data


def reset(module, *_):
    torch._foreach_zero_([x.data for x in module.parameters()])


@pytest.mark.parametrize("hook", [swap, transpose, double, keep, reset])
@pytest.mark.usefixtures("lender")
def test_a_hook_has_the_effect_that_it_has_in_pytorch(path, hook):
    saved, ours, theirs = Pair(), Pair(on_load=hook), Pair(on_load=hook)
    sk.save(path, {"model": saved})
    sk.load(path, {"model": ours})
    theirs.load_state_dict({key: x.clone() for key, x in saved.state_dict().items()})
    assert list(map(bits, ours.parameters())) == list(map(bits, theirs.parameters()))
    if hook is keep:
        nn.init.zeros_(ours.a.weight)
        assert bits(ours.first_row) == bits(saved.a.weight[0])


def test_hooks_under_fsdp2_on_other_ranks(path):
    def sharded(seed):
        torch.manual_seed(seed)
        model = with_root_hook(nn.Sequential(Resetting(4, 6), Pair(width=6)))
        model[1]._register_state_dict_hook(fuse)
        model[1]._register_load_state_dict_pre_hook(unfuse, with_module=True)
        return fully_shard(model)

    def work(_, loads):
        state = job(lambda: sharded(loads), 0)
        with sk.Checkpointer(path) as ckpt:
            if ckpt.restore(state) is None:
                train(state, [0])
                ckpt.save(1, state)
        moments = [own["exp_avg"] for own in state["optimizer"].state.values()]
        return list(map(bits, (*state["model"].parameters(), *moments)))

    assert run_ranks(2, work, 0)[0] == run_ranks(3, work, 1)[2]


def leave_out_b(_module, state_dict, prefix, _metadata):
    state_dict.update({key: x.detach().clone() for key, x in state_dict.items()})
    del state_dict[prefix + "b.weight"]


def leave_out_half(*args):
    split(*args)
    del args[1]["bottom"]


class Counting(nn.Linear):
    def get_extra_state(self):
        return 3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Pair(leave_out_b), "leaves out 'b.weight', which is trained"),
        (lambda: Pair(leave_out_half), "leaves out 'a.weight', which is trained"),
        (lambda: Pair(fuse), "has 'ab', which its load_state_dict does not take"),
        (lambda: Counting(1, 1), "has '_extra_state', which its load_state_dict does not take"),
    ],
)
@pytest.mark.parametrize("keys", [["model"], ["model", "optimizer"]])
def test_what_would_not_come_back_whole_is_refused(path, make, message, keys):
    state = {key: x for key, x in job(make, 0).items() if key in keys}
    with sk.Checkpointer(path) as ckpt:
        for call in (ckpt.restore, lambda x: ckpt.save(1, x), lambda x: sk.save(path / "one", x)):
            with pytest.raises(sk.InvalidError, match=message):
                call(state)


def test_a_load_hook_that_does_not_undo_the_save_hook_is_refused_on_a_new_run(path):
    with sk.Checkpointer(path) as ckpt, pytest.raises(sk.InvalidError, match="its own state_dict"):
        ckpt.restore({"model": Pair(fuse, join)})


@pytest.mark.parametrize("why", ["frozen", "in no optimizer", "beside the model"])
def test_a_state_dict_may_leave_out_what_is_not_lost(path, why):
    def make(seed):
        torch.manual_seed(seed)
        model = Pair(leave_out_b, lambda *_: None)
        model.b.weight.requires_grad_(why != "frozen")
        if why == "in no optimizer":
            return {"model": model, "optimizer": torch.optim.SGD(model.a.parameters())}
        return {"model": model} | ({} if why == "frozen" else {"b": model.b.weight})

    saved, loaded = make(0), make(1)
    sk.save(path, saved)
    sk.load(path, loaded)
    assert bits(loaded["model"].a.weight) == bits(saved["model"].a.weight)
    is_back = torch.equal(loaded["model"].b.weight, saved["model"].b.weight)
    assert is_back == (why == "beside the model")

"""A program's own tensor subclasses come back whole, or are refused by name."""

import enum

import pytest
import torch
import torch.distributed as dist
from helpers import bits, cli, run_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import shardkeep as sk


class Rounding(enum.Enum):
    NEAREST = 1
    DOWN = 2


class Blocks(torch.Tensor):
    """Codes of 8 bits, with a scale for each block. The last block may be short."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes, scale, table, block_size, mode=None):
        self = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)
        self.codes, self.scale, self.table = codes, scale, table
        self.block_size, self.mode = block_size, mode
        self.inverse = 1 / scale  # It follows from the rest.
        return self

    @classmethod
    def of(cls, values, block_size=4, mode=None):
        padded = torch.nn.functional.pad(values.flatten(), (0, -values.numel() % block_size))
        scale = padded.view(-1, block_size).abs().amax(1).clamp(min=1e-9) / 127
        codes = values / scale.repeat_interleave(block_size)[: values.numel()].view(values.shape)
        return cls(codes.round().to(torch.int8), scale, torch.arange(4.0), block_size, mode)

    def floats(self):
        scales = self.scale.repeat_interleave(self.block_size)[: self.numel()]
        return self.codes * scales.view(self.shape)

    def __tensor_flatten__(self):
        return ["codes", "scale", "table"], {"block_size": self.block_size, "mode": self.mode}

    @classmethod
    def __tensor_unflatten__(cls, inner, metadata, _size, _stride):
        return cls(**inner, **metadata)

    @classmethod
    def __torch_dispatch__(cls, op, _types, args=(), kwargs=None):
        if op in (torch.ops.aten.detach.default, torch.ops.aten.view.default):
            x = args[0]
            return cls(x.codes, x.scale, x.table, x.block_size, x.mode)
        return op(*(x.floats() if isinstance(x, cls) else x for x in args), **kwargs or {})


def random(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def model_of(seed, **options):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
    for at, layer in enumerate(model):
        layer.weight = torch.nn.Parameter(Blocks.of(random(seed + at, 8, 8), **options))
    return model


def floats(tensor):
    return bits(getattr(tensor, "_local_tensor", tensor).floats())


def sharded(local, shape, dim=0):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    stride = torch.empty(shape).stride()
    return DTensor.from_local(local, mesh, [Shard(dim)], shape=torch.Size(shape), stride=stride)


def shard_of(seed, shape, dim=0, **options):
    chunks = random(seed, *shape).chunk(dist.get_world_size(), dim)
    rank = dist.get_rank()
    own = chunks[rank] if rank < len(chunks) else chunks[0][:0]
    return sharded(Blocks.of(own.contiguous(), **options), shape, dim)


class Momentum(torch.optim.Optimizer):
    def __init__(self, parameters, **options):
        super().__init__(parameters, {"lr": 0.1})
        self.options = options

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            own, gradient = (getattr(x, "_local_tensor", x) for x in (p, p.grad))
            if old := self.state[p]:
                gradient = gradient + getattr(old["m"], "_local_tensor", old["m"]).floats() / 2
            new = Blocks.of(gradient, **self.options)
            self.state[p]["m"] = new if own is p else sharded(new, p.shape)
            own -= new.floats() / 10


@pytest.fixture(params=["shardkeep", "torch"])
def write(request, tmp_path):
    def to_disk(state):
        if request.param == "shardkeep":
            sk.save(tmp_path / "saved", state, overwrite=True)
        else:
            plain = {k: x.state_dict() if hasattr(x, "state_dict") else x for k, x in state.items()}
            torch.save(plain, tmp_path / "saved")
        return tmp_path / "saved"

    return to_disk


def test_weights_are_filled_in_place(write):
    saved, model = model_of(1, mode=Rounding.DOWN), model_of(5, mode=Rounding.DOWN)
    weight = model[0].weight
    sk.load(write({"model": saved}), {"model": model})
    assert model[0].weight is weight and weight.requires_grad
    assert bits(model(torch.ones(2, 8))) == bits(saved(torch.ones(2, 8)))
    assert bits(weight.inverse) == bits(saved[0].weight.inverse)


def test_other_metadata_or_another_kind_of_tensor_is_an_error_that_changes_nothing(write):
    path = write({"model": model_of(1, mode=Rounding.DOWN)})
    narrow = model_of(2, mode=Rounding.DOWN)
    narrow[0].weight.scale = narrow[0].weight.scale.half()
    plain = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
    for model, message in (
        (model_of(2, block_size=8, mode=Rounding.DOWN), "block_size is 4 in the checkpoint, but 8"),
        (model_of(2, mode=Rounding.NEAREST), "mode.* is 2 in the checkpoint, but 1"),
        (narrow, "'scale' is float32 in the checkpoint, but float16"),
        (plain, "loads only into a tensor of that class"),
    ):
        before = bits(model[0].weight + 0)
        for strict in (True, False):
            with pytest.raises(sk.InvalidError, match=f"'model/0.weight' is a .*Blocks.*{message}"):
                sk.load(path, {"model": model}, strict=strict)
        assert bits(model[0].weight + 0) == before
    with pytest.raises(sk.InvalidError, match="lacks its 'scale'"):
        sk.load(path, {"model": model_of(2, mode=Rounding.DOWN)}, only="!*/scale", strict=False)
    with pytest.raises(sk.InvalidError, match="plain tensor in the checkpoint, but a Blocks"):
        sk.load(write({"model": plain}), {"model": model_of(2)})


def test_only_leaves_a_whole_tensor_out(write):
    saved, model = model_of(1), model_of(5)
    sk.load(write({"model": saved}), {"model": model}, only="model/1.weight")
    assert floats(model[0].weight) == floats(model_of(5)[0].weight)
    assert floats(model[1].weight) == floats(saved[1].weight)


def test_no_tool_gives_codes_for_values(write, tmp_path):
    path = write({"model": model_of(1)})
    with pytest.raises(KeyError, match="tensor subclass"):
        sk.open(path)["model/0.weight"]
    for options in (["hf"], ["safetensors"], ["torch"], ["dcp"], ["shardkeep", "--dtype", "bf16"]):
        output = cli("convert", path, tmp_path / "out", "--to", *options, status=2)
        assert "'model/0.weight' is a test_subclasses.Blocks" in output
        assert not (tmp_path / "out").exists()
    cli("convert", path, tmp_path / "out", "--to", "shardkeep", "--rename", "model=net")
    sk.load(tmp_path / "out", {"net": (model := model_of(5))})
    assert floats(model[0].weight) == floats(model_of(1)[0].weight)


def test_a_guide_does_not_move_codes_away_from_their_scales(write):
    path, guide = write({"model": model_of(1)}), sk.Guide("rename * -> * transpose")
    with pytest.raises(sk.InvalidError, match="no guide applies to a tensor subclass"):
        sk.load(path, {"model": model_of(2)}, guide=guide)


def test_where_the_state_has_none_a_defined_class_is_built(write):
    class Holder:
        held = None

        def state_dict(self):
            return {"held": self.held}

        def load_state_dict(self, contents):
            self.held = contents["held"]

    saved = Holder()
    saved.held = Blocks.of(random(1, 4, 4))
    path = write({"x": saved.held, "holder": saved})
    sk.load(path, state := {"x": None, "holder": Holder()})
    assert floats(state["x"]) == floats(state["holder"].held) == floats(saved.held)
    state["holder"].held = before = Blocks.of(random(2, 4, 4))
    sk.load(path, state)
    assert floats(state["holder"].held) == floats(saved.held) != floats(before)


def test_a_class_that_the_program_lacks_is_not_imported(path):
    kind = type("Gone", (Blocks,), {"__module__": "antigravity"})
    sk.save(path, {"x": kind.of(random(1, 4, 4))})
    kind.__module__ = "elsewhere"
    with pytest.raises(sk.InvalidError, match=r"has not defined antigravity\.Gone"):
        sk.load(path, {"x": None})


def test_a_subclass_within_a_subclass(write):
    def nested(seed):
        outer = Blocks.of(random(seed, 8, 8))
        return Blocks(outer.codes, outer.scale, Blocks.of(random(seed + 1, 4)), 4)

    sk.load(write({"x": nested(1), "step": 1}), state := {"x": nested(3)})
    assert floats(state["x"]) == floats(nested(1))
    assert floats(state["x"].table) == floats(nested(1).table)


class Forgetful(Blocks):
    def __tensor_flatten__(self):
        return ["codes", "scale", "table"], {"block_size": self.block_size}


class Irreversible(Blocks):
    __tensor_unflatten__ = None


def with_attribute(**attributes):
    tensor = Blocks.of(torch.ones(4))
    vars(tensor).update(attributes)
    return tensor


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Forgetful.of(torch.ones(4), mode=1), "Forgetful.*leaves out 'mode'"),
        (lambda: with_attribute(residual=torch.ones(4)), "Blocks.*leaves out 'residual'"),
        (lambda: Irreversible.of(torch.ones(4)), "Irreversible.*__tensor_unflatten__ fails"),
        (lambda: Blocks.of(torch.ones(4), mode=torch.ones(1)), "Blocks.*metadata.*holds a tensor"),
        (lambda: sk.Shard(Blocks.of(torch.ones(4)), (4,), (0,)), "Blocks.*only as a DTensor"),
    ],
)
def test_what_would_not_come_back_whole_is_refused_at_the_start(path, make, message):
    with sk.Checkpointer(path) as ckpt, pytest.raises(sk.InvalidError, match=f"'x' is a {message}"):
        ckpt.restore({"x": make()})


def test_an_optimizer_finds_its_parameters_among_detached_ones(path):
    model = model_of(1)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.5)
    for at, layer in enumerate(model):
        optimizer.state[layer.weight]["momentum_buffer"] = torch.full((8, 8), float(at))
    sk.save(path, {"model": model.state_dict(), "optimizer": optimizer})
    assert [sk.open(path)[f"optimizer/{n}.weight/momentum_buffer"][0, 0] for n in "01"] == [0, 1]


def train(state, steps):
    (weight,) = state["model"].values()
    for step in steps:
        gradient = random(step, *weight.shape)
        is_sharded = isinstance(weight, DTensor)
        weight.grad = (
            distribute_tensor(gradient, weight.device_mesh, [Shard(0)]) if is_sharded else gradient
        )
        state["optimizer"].step()
    return bits(weight)


def training(seed, shape=(12, 4), **options):
    weight = random(seed, *shape)
    if dist.is_initialized():
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        weight = distribute_tensor(weight, mesh, [Shard(0)])
    weight = torch.nn.Parameter(weight)
    return {"model": {"w": weight}, "optimizer": Momentum([weight], **options)}


@pytest.mark.parametrize("mode", [None, Rounding.DOWN])
def test_a_new_optimizer_gets_its_state(write, mode):
    first, second = training(1, mode=mode), training(2, mode=mode)
    train(first, range(2))
    sk.load(path := write(first), second)
    assert train(second, range(2, 4)) == train(first, range(2, 4))
    other = torch.optim.SGD(second["model"].values())
    with pytest.raises(sk.InvalidError, match="Blocks, which SGD does not keep"):
        sk.load(path, second | {"optimizer": other})


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("ranks", [3, 1, 2, 4])
def test_sharded_optimizer_state_resumes_on_other_ranks(tmp_path, ranks):
    def first(rank):
        train(state := training(1), range(2))
        sk.save(tmp_path / "own", state)
        (tmp_path / "files").mkdir(exist_ok=True)
        plain = state | {"optimizer": state["optimizer"].state_dict()}
        torch.save(plain, tmp_path / f"files/rank{rank}.pt")

    def second(_):
        results = []
        for source in ("own", "files"):
            sk.load(tmp_path / source, state := training(2))
            results.append(train(state, range(2, 4)))
        return results

    run_ranks(2, first)
    assert run_ranks(ranks, second)[0] == [train(training(1), range(4))] * 2


def test_any_cuts_come_back_as_they_were_and_others_say_why_not(path):
    cases = {
        "uneven": ((5, 4), 0, 4),
        "empty": ((1, 8), 0, 4),
        "columns": ((4, 8), 1, 4),
        "padded": ((10, 6), 0, 16),  # Two shards have 2 blocks each, and the whole has 4 too.
        "ragged": ((5, 3), 0, 4),
    }

    def state_of(seed):
        return {k: shard_of(seed, s, d, block_size=b) for k, (s, d, b) in cases.items()}

    def work(_):
        sk.save(path, saved := state_of(1))
        sk.load(path, state := state_of(2))
        with pytest.raises(sk.InvalidError, match="cannot be resharded"):
            sk.load(path, {"columns": shard_of(2, (4, 8), 0)})
        return [key for key in cases if floats(state[key]) != floats(saved[key])]

    assert run_ranks(2, work) == [[], []]
    for key, (shape, _, block) in cases.items():
        state = {key: Blocks.of(random(2, *shape), block)}
        if key in ("uneven", "empty"):
            sk.load(path, state)
            assert floats(state[key]) == floats(Blocks.of(random(1, *shape), block))
            continue
        with pytest.raises(
            sk.InvalidError, match=f"'{key}' is a Blocks, which cannot be resharded"
        ):
            sk.load(path, state, strict=False)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("as_files", [False, True])
def test_a_scale_that_differs_among_the_shards_is_not_given_to_other_shards(path, as_files):
    def state_of(seed, dim=0):
        own = random(seed, 8, 8).chunk(dist.get_world_size(), dim)[dist.get_rank()]
        local = Blocks(own.to(torch.int8), own.amax(), torch.ones(2), None)
        return {"x": sharded(local, (8, 8), dim), "step": 1}

    def refuse(_, dim=0):
        with pytest.raises(sk.InvalidError, match="each shard has a 'scale' of its own"):
            sk.load(path, state_of(2, dim))

    def work(rank):
        torch.save(state_of(1), path / f"rank{rank}.pt") if as_files else sk.save(path, state_of(1))
        dist.barrier()
        sk.load(path, state := state_of(2))
        refuse(rank, dim=1)
        return bool(state["x"]._local_tensor.scale == state_of(1)["x"]._local_tensor.scale)

    path.mkdir()
    assert run_ranks(2, work) == [True, True]
    run_ranks(4, refuse)

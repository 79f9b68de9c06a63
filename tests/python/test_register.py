"""sk.register, with the types that programs really have."""

import enum
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from helpers import run_ranks

import shardkeep as sk


def by_fields(cls):
    sk.register(cls, to_state=vars, from_state=lambda state: cls(**state))
    return cls


@by_fields
@dataclass
class Scaled:
    data: Any
    scale: Any


@by_fields
@dataclass(frozen=True)
class Frozen:
    data: Any
    scale: Any


def scaled(number, cls=Scaled):
    return cls(torch.full((3,), number, dtype=torch.int8), number / 4)


def content(one):
    return type(one), one.data.tolist(), one.scale


class Holder:
    """As many do, it resets what it has before it takes the new."""

    def __init__(self, *items):
        self.items = list(items)

    def state_dict(self):
        return {"items": self.items}

    def load_state_dict(self, state):
        for item in self.items:
            item.data.zero_()
        self.items = state["items"]


@pytest.mark.parametrize("cls", [Scaled, Frozen])
def test_objects_are_restored_wherever_they_are(path, cls):
    def state_of(n):
        nested = [1, (scaled(n + 1, cls),), {"a": Scaled(scaled(n + 2, cls), None)}]
        own = {"own": sk.PerRank(scaled(n + 3, cls)), "holder": Holder(scaled(n + 4, cls))}
        return {"top": scaled(n, cls), "nested": nested} | own

    with sk.Checkpointer(path) as ckpt:
        ckpt.save(1, state_of(10))
    state = state_of(0)
    with sk.Checkpointer(path) as ckpt:
        assert ckpt.restore(state) == 1
    found = [state["top"], state["nested"][1][0], state["nested"][2]["a"].data]
    found += [state["own"].value, *state["holder"].items]
    assert list(map(content, found)) == [content(scaled(n, cls)) for n in range(10, 15)]


def test_references_to_a_mutable_object_stay_good_and_an_immutable_one_is_replaced(path):
    @dataclass(slots=True)
    class Slotted:
        data: Any
        scale: Any

    class Pair(NamedTuple):
        data: Any
        scale: Any

    for cls in (Slotted, Pair):
        sk.register(
            cls,
            to_state=lambda x: {"data": x.data, "scale": x.scale},
            from_state=lambda state, cls=cls: cls(**state),
        )
    classes = [Scaled, Slotted, Frozen, Pair]
    sk.save(path, [scaled(4, cls) for cls in classes])
    old = [scaled(0, cls) for cls in classes]
    sk.load(path, state := list(old))
    assert list(map(content, state)) == [content(scaled(4, cls)) for cls in classes]
    assert [a is b for a, b in zip(old, state, strict=True)] == [True, True, False, False]
    assert [one.scale for one in old] == [1, 1, 0, 0]


def test_shared_instances_are_not_overwritten(path):
    class Color(enum.Enum):
        RED = 1
        BLUE = 2

    class Unit:
        def __init__(self, name):
            self.name = name

    units = {name: Unit(name) for name in ("m", "s")}
    sk.register(Color, to_state=lambda c: {"name": c.name}, from_state=lambda s: Color[s["name"]])
    sk.register(Unit, to_state=vars, from_state=lambda state: units[state["name"]])
    sk.save(path, [Color.BLUE, units["s"], scaled(1), scaled(2)])
    twice = Scaled(None, None)
    sk.load(path, state := [Color.RED, units["m"], twice, twice])
    assert state[:2] == [Color.BLUE, units["s"]]
    assert (Color.RED.value, units["m"].name) == (1, "m")
    assert list(map(content, state[2:])) == [content(scaled(1)), content(scaled(2))]


def test_an_object_is_not_left_with_what_a_finalizer_has_released(path):
    @dataclass
    class Owner:
        items: list

        def __del__(self):
            self.items.clear()

    sk.register(Owner, to_state=vars, from_state=lambda state: Owner(list(state["items"])))
    sk.save(path, [Owner([1, 2])])
    sk.load(path, state := [Owner([])])
    assert state[0].items == [1, 2]


def test_objects_are_built_where_the_state_has_none(path):
    sk.save(path, {"one": scaled(1), "list": [scaled(2)], "holder": Holder(scaled(3), scaled(4))})
    sk.load(path, state := {"one": None, "list": [], "holder": Holder(scaled(0))})
    found = [state["one"], *state["list"], *state["holder"].items]
    assert list(map(content, found)) == [content(scaled(n)) for n in (1, 2, 3, 4)]


def test_a_program_that_has_not_registered_the_class_gets_no_dict_in_its_place(path):
    def save(_rank):
        sk.save(path, {"x": scaled(1, by_fields(type("Unknown", (Scaled,), {})))})

    run_ranks(1, save)
    with pytest.raises(sk.InvalidError, match=r"'x'.*Unknown.*sk.register"):
        sk.load(path, {"x": None})
    sk.load(path, state := {"x": {"data": None, "scale": None}})
    assert content(Scaled(**state["x"])) == content(scaled(1))


def test_read_only_arrays_and_missing_names(path):
    sk.save(path, {"a": Frozen(np.arange(3), 2)})
    (zeros := np.zeros(3, int)).flags.writeable = False
    state = {"a": Frozen(zeros, 0), "b": (missing := Frozen(zeros, 0))}
    with pytest.raises(sk.InvalidError, match="b/data"):
        sk.load(path, state)
    assert sk.load(path, state, strict=False).missing == ["b/data", "b/scale"]
    assert content(state["a"]) == (Frozen, [0, 1, 2], 2)
    assert state["b"] is missing and not zeros.any()


def test_shards_in_an_object_are_resharded(path):
    @dataclass
    class Rows:
        local: Any
        first: int
        scale: float

    sk.register(
        Rows,
        to_state=lambda x: {"rows": sk.Shard(x.local, (6,), (x.first,)), "scale": x.scale},
        from_state=lambda s: Rows(
            s["rows"].local, len(s["rows"].local) * torch.distributed.get_rank(), s["scale"]
        ),
    )

    def save(rank):
        with pytest.raises(sk.InvalidError, match="x/scale"):
            sk.save(path, {"x": Rows(torch.zeros(3), 3 * rank, rank)})
        sk.save(path, {"x": Rows(torch.arange(3.0) + 3 * rank, 3 * rank, 0.5)})

    def load(rank):
        sk.load(path, {"x": (rows := Rows(torch.zeros(2), 2 * rank, 0))})
        return rows.local.tolist(), rows.scale

    run_ranks(2, save)
    assert run_ranks(3, load) == [([0, 1], 0.5), ([2, 3], 0.5), ([4, 5], 0.5)]


class Quantized(torch.Tensor):
    """A wrapper with no memory of its own, as torchao's tensors are."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes, scale):
        self = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)
        self.codes, self.scale = codes, scale
        return self

    @classmethod
    def __torch_dispatch__(cls, op, _types, args=(), kwargs=None):
        if op is torch.ops.aten.detach.default:
            return Quantized(args[0].codes, args[0].scale)
        return op(*(x.codes * x.scale if type(x) is cls else x for x in args), **kwargs or {})


class Tagged(torch.Tensor):
    unit = None


def tagged(data, unit):
    tensor = data.as_subclass(Tagged)
    tensor.unit = unit
    return tensor


def test_a_new_tensor_from_a_handler_reaches_its_module(path):
    class Measured(torch.Tensor):
        pass

    def measured(data, unit):
        tensor = data.as_subclass(Measured)
        tensor.unit = unit
        return tensor

    class Handler(sk.adapters.Handler):
        def save(self, context, name, node, scope):
            context.visit(name, {"data": node.as_subclass(torch.Tensor), "unit": node.unit}, scope)

        def load(self, context, name, node, scope, mode):
            built = context.build(name, scope)
            return lambda: measured(**built())

    sk.adapters.register_handler(Measured, Handler())
    saved, loaded = torch.nn.Module(), torch.nn.Module()
    saved.register_buffer("limit", measured(torch.ones(2), "m"))
    loaded.register_buffer("limit", measured(torch.zeros(2), "ft"))
    sk.save(path, {"model": saved})
    sk.load(path, {"model": loaded})
    assert (loaded.limit.tolist(), loaded.limit.unit) == ([1, 1], "m")


def test_tensor_subclasses_in_a_module(path):
    def model_of(n):
        model = torch.nn.Linear(2, 2)
        codes = torch.full((2, 2), n, dtype=torch.int8)
        model.weight = torch.nn.Parameter(Quantized(codes, n / 4))
        model.register_buffer("limit", tagged(torch.full((2,), float(n)), f"unit {n}"))
        return model, torch.optim.SGD(model.parameters(), lr=n / 8, momentum=0.9)

    model, optimizer = model_of(2)
    optimizer.state[model.weight]["momentum_buffer"] = torch.full((2, 2), 7.0)
    with pytest.raises(sk.InvalidError, match=r"'model/weight' is a Quantized.*sk.register"):
        sk.save(path, {"model": model})
    sk.register(
        Quantized,
        to_state=lambda x: {"codes": x.codes, "scale": x.scale},
        from_state=lambda state: Quantized(**state),
    )
    sk.register(
        Tagged,
        to_state=lambda x: {"data": x.as_subclass(torch.Tensor).clone(), "unit": x.unit},
        from_state=lambda state: tagged(**state),
    )
    sk.save(path, {"model": model, "optimizer": optimizer})
    fresh, fresh_optimizer = model_of(1)
    weight = fresh.weight
    sk.load(path, {"model": fresh, "optimizer": fresh_optimizer})
    assert (
        fresh.weight is weight and isinstance(weight, torch.nn.Parameter) and weight.requires_grad
    )
    assert torch.equal(fresh(torch.ones(1, 2)), model(torch.ones(1, 2)))
    assert (fresh.limit.tolist(), fresh.limit.unit) == ([2, 2], "unit 2")
    assert fresh_optimizer.state[weight]["momentum_buffer"].tolist() == [[7, 7], [7, 7]]


def test_registering_late_again_and_for_a_subclass(path):
    @dataclass
    class Base:
        a: int

    @dataclass
    class Derived(Base):
        b: int

    sk.save(path.with_name("unregistered"), {"x": Base(1)})
    sk.register(Base, to_state=lambda _: {"wrong": 0}, from_state=dict)
    by_fields(Base)
    with pytest.raises(sk.InvalidError, match="'y' is a Derived, but only its base Base"):
        sk.save(path, {"x": Base(1), "y": Derived(2, 3)})
    by_fields(Derived)
    sk.save(path, {"x": Base(1), "y": Derived(2, 3)})
    sk.load(path, state := {"x": Base(0), "y": Derived(0, 0)})
    assert state == {"x": Base(1), "y": Derived(2, 3)}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"cls": 5}, "only a class can be registered"),
        ({"cls": list}, "list cannot be registered"),
        ({"cls": np.ndarray}, "ndarray cannot be registered"),
        ({"from_state": None}, "from_state must be a function"),
        ({"to_state": lambda x: x.a}, "to_state of Mine must return a dict with str keys, not 1"),
        ({"to_state": lambda x: {"me": x}}, "has put 'x' itself under 'me'"),
        ({"to_state": lambda x: {"copy": type(x)()}}, "returns an object of its own class"),
        ({"to_state": lambda x: x.b}, "AttributeError"),
        ({"from_state": dict}, "from_state of Mine has returned a dict"),
    ],
)
def test_a_wrong_registration_is_an_error(path, given, message):
    @dataclass
    class Mine:
        a: int = 1

    right = {"cls": Mine, "to_state": vars, "from_state": lambda state: Mine(**state)}
    with pytest.raises(sk.InvalidError, match=message):
        sk.register(**right | given)
        sk.save(path, {"x": Mine()})
        sk.load(path, {"x": Mine()})


@dataclass
class Learned:
    held: Any


def rebuilt(state):
    layer = torch.nn.Linear(1, 1)
    layer.load_state_dict(state["held"].state_dict())
    return Learned(layer)


@pytest.mark.parametrize(
    ("make", "to_state", "from_state"),
    [
        (lambda layer: layer.weight, asdict, lambda state: Learned(**state)),
        (lambda layer: [layer.weight], asdict, lambda state: Learned(**state)),
        (lambda layer: layer.weight, vars, lambda s: Learned(torch.nn.Parameter(s["held"]))),
        (lambda layer: layer, vars, rebuilt),
    ],
)
def test_functions_that_would_cut_parameters_off_their_optimizer_are_refused(
    path, make, to_state, from_state
):
    def start(seed):
        torch.manual_seed(seed)
        layer = torch.nn.Linear(1, 1)
        return layer, {"learned": Learned(make(layer))}

    by_fields(Learned)
    saved, state = start(0)
    sk.save(path / "good", state)
    layer, state = start(1)
    held = state["learned"].held
    sk.load(path / "good", state)
    assert state["learned"].held is held and torch.equal(layer.weight, saved.weight)

    sk.register(Learned, to_state=to_state, from_state=from_state)
    layer, state = start(1)
    before, generator = layer.weight.item(), torch.get_rng_state()
    for call, place in ((sk.save, "bad"), (sk.load, "good")):
        with pytest.raises(sk.InvalidError, match=r"'learned' holds trainable .* of Learned"):
            call(path / place, state)
    assert layer.weight.item() == before and torch.equal(torch.get_rng_state(), generator)


def test_a_slot_that_the_result_lacks_is_not_left_stale(path):
    class Cached:
        __slots__ = ("number", "square")

        def __init__(self, number):
            self.number = number

    sk.register(Cached, to_state=lambda x: {"n": x.number}, from_state=lambda s: Cached(s["n"]))
    sk.save(path, {"x": Cached(3)})
    x = Cached(1)
    x.square = 1
    sk.load(path, {"x": x})
    assert x.number == 3 and not hasattr(x, "square")


def test_an_object_that_refers_to_itself_is_filled(path):
    class Counter:
        def __init__(self, count):
            self.count, self.callback = count, self.add

        def add(self):
            self.count += 1

    sk.register(Counter, to_state=lambda x: {"n": x.count}, from_state=lambda s: Counter(s["n"]))
    sk.save(path, {"x": Counter(3)})
    x = Counter(0)
    sk.load(path, {"x": x})
    x.callback()
    x.add()
    assert x.count == 5


def test_random_numbers_that_from_state_draws_do_not_move_the_restored_generators(path):
    sk.register(Learned, to_state=vars, from_state=lambda s: (torch.rand(1), Learned(**s))[1])
    sk.save(path, {"rng": sk.RNG(), "x": Learned(1)})
    expected = torch.rand(1)
    sk.load(path, {"rng": sk.RNG(), "x": Learned(0)})
    assert torch.rand(1) == expected


def test_errors_name_the_function_and_the_missing_registration(path):
    sk.register(Learned, to_state=vars, from_state=lambda state: state["misspelt"])
    sk.save(path, {"x": Learned(1)})
    with pytest.raises(sk.InvalidError, match=r"for 'x', from_state of Learned.*KeyError"):
        sk.load(path, {"x": Learned(0)})

    class Stranger: ...

    with pytest.raises(sk.InvalidError, match="Stranger is not registered"):
        sk.load(path, {"x": Stranger()})

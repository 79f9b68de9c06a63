"""Configs of OmegaConf are filled in place, and a checkpoint cannot have a resolver called."""

import dataclasses
import enum

import pytest
import torch
from helpers import run_ranks
from test_state import Holder

import shardkeep as sk

pytestmark = pytest.mark.heavy


@pytest.fixture
def conf():
    from omegaconf import OmegaConf

    OmegaConf.register_resolver("twice", lambda x: 2 * x, replace=True)
    return OmegaConf


def settings(n):
    model = {"width": n, "lr": "${lr}", "hidden": "${twice:${.width}}", "sizes": [{"a": n}] * n}
    return {"lr": n / 2, "model": model, "later": "???", "betas": [0.5, n / 10], 3: None}


@pytest.mark.parametrize("wrap", [dict, Holder])
@pytest.mark.parametrize("n", [1, 3])
def test_it_is_filled_in_place_with_its_interpolations_and_flags(path, conf, wrap, n):
    saved, live = conf.create(settings(n) | {"new": {"x": 1}}), conf.create(settings(2))
    conf.set_readonly(live, True)
    conf.set_struct(live, True)
    model = live.model
    sk.save(path, {"o": wrap(config=saved)})
    sk.load(path, {"o": wrap(config=live)})
    assert conf.to_container(live) == conf.to_container(saved)
    assert (model.width, model.lr, model.hidden) == (n, n / 2, 2 * n)
    assert conf.is_readonly(model) and conf.is_struct(model)


def test_a_part_of_a_config_keeps_what_it_referred_to(path, conf):
    saved, live = conf.create(settings(1)), conf.create(settings(2))
    sk.save(path, {"a": saved.model, "b": saved.model, "c": saved.betas, "d": saved.model})
    sk.load(path, state := {"a": live.model, "b": None, "c": None, "d": {"width": 0}})
    expected = conf.to_container(saved.model, resolve=True)
    assert [conf.to_container(state[key], resolve=True) for key in "ab"] == [expected] * 2
    assert (type(state["c"]), state["c"], state["d"]) == (type(saved.betas), [0.5, 0.1], expected)


def test_a_stored_resolver_is_never_called(path, conf):
    calls = []
    conf.register_resolver("run", lambda x: calls.append(x) or "\\${run:again}", replace=True)
    saved = conf.create({"name": "run", "a": "${run:1}", "b": ["${${name}:2}"]})
    sk.save(path, {"live": saved, "anew": saved})
    calls.clear()
    sk.load(path, state := {"live": conf.create({"a": 0}), "anew": None})
    for loaded in state.values():
        assert (loaded.a, loaded.b[0], calls) == ("\\${run:again}", "\\${run:again}", [])


class Kind(enum.Enum):
    SMALL = 1
    LARGE = 2


@dataclasses.dataclass
class Schema:
    kind: Kind = Kind.SMALL
    sizes: list[int] = dataclasses.field(default_factory=list)
    pair: tuple[int, int] = (0, 0)


def test_a_structured_config_keeps_its_schema(path, conf):
    sk.save(path, {"config": conf.structured(Schema(Kind.LARGE, [1], (2, 3)))})
    sk.load(path, {"config": (live := conf.structured(Schema))})
    loaded = conf.to_object(live)
    assert (loaded.kind, loaded.sizes, tuple(loaded.pair)) == (Kind.LARGE, [1], (2, 3))


def test_a_setting_that_the_checkpoint_lacks_is_missing(path, conf):
    sk.save(path, {"config": conf.create({"a": {"x": 1}})})
    live = conf.create({"a": {"x": 0, "y": 2}})
    with pytest.raises(sk.InvalidError, match="lacks 'config/a/y'"):
        sk.load(path, {"config": live})
    assert sk.load(path, {"config": live}, strict=False).missing == ["config/a/y"]
    assert live == {"a": {"x": 1, "y": 2}}


def test_it_takes_a_stored_dict(path, conf):
    sk.save(path, {"config": {"a": {"x": 1}}})
    sk.load(path, {"config": (live := conf.create({"a": {"x": 0}}))})
    assert live.a.x == 1


def test_an_optimizer_with_settings_from_a_config(path, conf):
    def make(n):
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.Adam(model.parameters())
        optimizer.param_groups[0]["betas"] = conf.create(settings(n)).betas
        return {"model": model, "optimizer": optimizer}

    sk.save(path, make(1))
    sk.load(path, state := make(2))
    assert state["optimizer"].param_groups[0]["betas"] == [0.5, 0.1]


def test_settings_in_which_ranks_differ(path, conf):
    def load(rank):
        sk.load(path, {"config": (live := conf.create({"lr": 0, "at": {"rank": 10 + rank}}))})
        return live.lr, live.at.rank

    run_ranks(2, lambda r: sk.save(path, {"config": conf.create({"lr": 1, "at": {"rank": r}})}))
    assert run_ranks(2, load) == [(1, 0), (1, 1)]
    assert run_ranks(3, load) == [(1, 10), (1, 11), (1, 12)]

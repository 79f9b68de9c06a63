"""A Checkpointer reuses what it knows of a state, and notices every change."""

import gc
import weakref

import pytest
import torch
from foreign import contents
from helpers import cli, run_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard

import shardkeep as sk
from shardkeep._state.builder import Builder


def job():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(70, 70) for _ in range(6)))
    model[5].weight = model[4].weight
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(70)).sum().backward()
    optimizer.step()
    loose = {f"t{n}": torch.randn(4, 4, dtype=torch.complex64) for n in range(9)}
    return {"model": model, "optimizer": optimizer, "loose": loose | {"empty": torch.zeros(0)}}


def set_data(tensor, new):
    tensor.data = new(tensor.data)


def replace(holder, key, new):
    holder[key] = new(holder[key])


def move(holder, old, new):
    holder[new] = holder.pop(old)


def swap(holder, first, second):
    holder[first], holder[second] = holder[second], holder[first]


def state_of(s, layer):
    return s["optimizer"].state[s["model"][layer].bias]


def add_entry(_module, state_dict, prefix, *_):
    state_dict[prefix + "weight"] = state_dict[prefix + "weight"] * 2


CHANGES = {
    "other memory": lambda s: set_data(s["model"][1].weight, lambda x: x + 1),
    "other strides": lambda s: set_data(s["model"][1].weight, torch.Tensor.t),
    "transposed in place": lambda s: s["loose"]["t3"].t_(),
    "other shape": lambda s: set_data(s["loose"]["t3"], lambda x: x.view(2, 8)),
    "shorter": lambda s: set_data(s["loose"]["t3"], lambda x: x[:2]),
    "other dtype": lambda s: replace(s["loose"], "t3", lambda x: x.view(torch.int64)),
    "conjugated": lambda s: replace(s["loose"], "t3", torch.conj),
    "negated": lambda s: replace(s["loose"], "t3", torch._neg_view),
    "cast": lambda s: s["model"].bfloat16(),
    "renamed": lambda s: move(s["loose"], "t8", "last"),
    "swapped": lambda s: swap(s["loose"], "t1", "t2"),
    "tied": lambda s: s["loose"].update(t2=s["loose"]["t1"]),
    "tied to the model": lambda s: s.update(other=s["model"][2].weight.detach()),
    "untied": lambda s: setattr(s["model"][5], "weight", nn.Parameter(torch.ones(70, 70))),
    "layers swapped": lambda s: swap(s["model"]._modules, "1", "2"),
    "layer renamed": lambda s: move(s["model"]._modules, "5", "last"),
    "layer added": lambda s: s["model"].append(nn.BatchNorm1d(3)),
    "buffer added": lambda s: s["model"][2].register_buffer("count", torch.ones(1)),
    "buffer not persistent": lambda s: s["model"][0]._non_persistent_buffers_set.add("kept"),
    "hook": lambda s: s["model"][1].register_state_dict_post_hook(add_entry),
    "pre-hook": lambda s: s["model"][1].register_state_dict_pre_hook(
        lambda module, *_: module.bias.data.fill_(7)
    ),
    "frozen": lambda s: s["model"][0].requires_grad_(False),
    "model renamed": lambda s: move(s, "model", "net"),
    "rate": lambda s: s["optimizer"].param_groups[0].update(lr=0.5),
    "state replaced": lambda s: replace(state_of(s, 1), "exp_avg", lambda x: x + 1),
    "state swapped": lambda s: swap(s["optimizer"].state, s["model"][1].bias, s["model"][2].bias),
    "state renamed": lambda s: move(state_of(s, 1), "exp_avg_sq", "other"),
    "state added": lambda s: state_of(s, 1).update(count=3),
    "state dropped": lambda s: s["optimizer"].state.pop(s["model"][1].bias),
    "state beside": lambda s: s["optimizer"].state.update(own={"seen": 1}),
    "parameters reordered": lambda s: s["optimizer"].param_groups[0]["params"].reverse(),
    "group added": lambda s: s["optimizer"].add_param_group(
        {"params": s["optimizer"].param_groups[0]["params"].pop(), "lr": 0.25}
    ),
}


def stored(path):
    opened = sk.open(path)
    ties = {found.name: found.tied_to for found in opened._checkpoint.items()}
    return contents(path), opened.plain_values(), ties


@pytest.mark.parametrize("overlap", [False, True])
def test_after_any_change_a_save_stores_what_a_first_one_would(tmp_path, overlap):
    for name, change in CHANGES.items():
        state = job()
        state["model"][0].register_buffer("kept", torch.ones(2))
        with sk.Checkpointer(tmp_path / name, overlap=overlap, fresh=True) as ckpt:
            for step in (1, 2):
                ckpt.save(step, state, persist=False).wait()
            change(state)
            for step in (3, 4):
                ckpt.save(step, state).wait()
        sk.save(tmp_path / "first", state, overwrite=True)
        expected = stored(tmp_path / "first")
        for step in (3, 4):
            assert stored(tmp_path / name / f"step-{step:09}") == expected, name


def test_an_unchanged_state_is_not_walked_again(path, monkeypatch):
    state, calls = job(), []
    del state["loose"]
    for owner, name in (
        (nn.Linear, "_save_to_state_dict"),
        (torch.optim.AdamW, "state_dict"),
        (Builder, "add_memory_batch"),
    ):
        real = getattr(owner, name)
        counted = lambda *a, real=real, name=name, **k: (calls.append(name), real(*a, **k))[1]  # noqa: E731
        counted.__module__ = real.__module__
        monkeypatch.setattr(owner, name, counted)
    with sk.Checkpointer(path, overlap=True) as ckpt:
        ckpt.save(1, state)
        assert len(set(calls)) == 3
        calls.clear()
        state["optimizer"].step()
        ckpt.save(2, state)
        assert not calls
    sk.save(path / "first", state)
    cli("diff", path, path / "first")


def test_nothing_of_the_state_is_kept_alive(path):
    state = job()
    watched = [state["model"], state["model"][1], state["model"][1].weight, state["loose"]["t1"]]
    references = [weakref.ref(x) for x in (*watched, state_of(state, 1)["exp_avg"])]
    with sk.Checkpointer(path) as ckpt:
        for step in (1, 2):
            ckpt.save(step, state, persist=False)
        del state, watched
        gc.collect()
        assert [reference() for reference in references] == [None] * 5


def test_a_storage_that_is_freed_is_an_error(path):
    state = job()
    with sk.Checkpointer(path) as ckpt:
        ckpt.save(1, state)
        state["loose"]["t3"].untyped_storage().resize_(0)
        with pytest.raises(sk.InvalidError, match="'loose/t3' has no memory"):
            ckpt.save(2, state)


def test_the_same_memory_under_another_sharding(path):
    def work(rank):
        mesh = init_device_mesh("cpu", (2,))
        locals_ = [torch.full((2, 2), float(n)) for n in range(9)]
        with sk.Checkpointer(path) as ckpt:
            for step, cut in enumerate((Shard(0), Shard(0), Shard(1), Replicate())):
                whole = (DTensor.from_local(x, mesh, [cut], run_check=False) for x in locals_)
                ckpt.save(step, dict(enumerate(whole)))

    run_ranks(2, work)
    shapes = [sk.open(path / f"step-{step:09}")["5"].shape for step in range(4)]
    assert shapes == [(4, 2), (4, 2), (2, 4), (2, 2)]


def test_fsdp2_that_has_gathered_its_weights_saves_its_shards(path):
    def work(_):
        model = fully_shard(job()["model"])
        with sk.Checkpointer(path) as ckpt:
            for step in (1, 2):
                ckpt.save(step, {"model": model})
            model[0].bias.data.fill_(3)
            with torch.no_grad():
                model(torch.ones(70))  # The root keeps what it has gathered.
            assert not isinstance(model[0].bias, DTensor)
            model[0].bias.data.fill_(9)  # Only the gathered copy has that.
            ckpt.save(3, {"model": model})

    run_ranks(2, work)
    assert (sk.open(path)["model/0.bias"][...] == 3).all()

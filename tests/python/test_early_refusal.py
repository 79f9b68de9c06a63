"""`restore` refuses, also on a new run, a state that could not be saved or could not come back."""

import threading
import types

import numpy as np
import pytest
import torch
from helpers import bits, run_ranks

import shardkeep as sk


class Holder:
    def __init__(self, item):
        self.item = item

    def state_dict(self):
        return {"item": self.item}

    def load_state_dict(self, contents):
        self.item = contents["item"]


def scheduler_with(item):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    scheduler.item = item
    return scheduler


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"x": threading.Lock()}, "'x' holds a _thread.lock"),
        ({"x": Holder(print)}, "'x/item' holds a builtin_function"),
        ({"x": scheduler_with(print)}, "builtin_function"),
        ({"x": torch.eye(2).to_sparse()}, "'x' is a sparse"),
        ({"x": torch.optim.SGD(torch.nn.Linear(1, 1).parameters())}, "nowhere in the state"),
        ({"x": torch.nn.Linear(1, 1, device="meta")}, "meta device"),
        ({"x": [np.frombuffer(bytes(8))]}, "'x/0' is read"),
        ({"x": torch.ones(1).expand(3)}, "'x' is read-only or an expanded view"),
        ({"x": types.MappingProxyType({"a": 1})}, "'x' is a mappingproxy"),
        ((np.ones(2), 3), "plain values in a tuple"),
    ],
)
def test_a_new_run_refuses_at_restore(path, state, message):
    with sk.Checkpointer(path) as ckpt:
        with pytest.raises(sk.InvalidError, match=message):
            ckpt.restore(state)
        assert ckpt.restore({"x": 1}) is None
        ckpt.save(1, {"x": 1})
    assert sk.open(path).plain_values() == {"x": 1}


def test_all_ranks_hear_of_one_ranks_fault_and_of_shards_that_leave_a_gap(path):
    def work(rank):
        with sk.Checkpointer(path) as ckpt:
            with pytest.raises(sk.InvalidError, match="holds a builtin_function"):
                ckpt.restore({"x": sk.PerRank(print if rank else 1)})
            with pytest.raises(sk.InvalidError, match="'x'"):
                ckpt.restore({"x": sk.Shard(np.ones(2), (6,), (2 * rank,))})
            return ckpt.restore({"x": sk.Shard(np.ones(3), (6,), (3 * rank,))})

    assert run_ranks(2, work) == [None, None]


def test_what_training_has_yet_to_complete_passes_and_is_left_alone(path):
    class Loader(Holder):
        def __iter__(self):
            return iter(())

        def state_dict(self):
            pytest.fail("that would start an epoch")

    class Wrapper(Holder):
        def state_dict(self):
            pytest.fail("that may step the optimizer")

    model = torch.nn.Sequential(torch.nn.LazyLinear(2), torch.nn.LazyBatchNorm1d())
    optimizer = torch.optim.Adam(model.parameters())
    state = {"model": model, "optimizer": optimizer, "best": None, "rng": sk.RNG()}
    generator = bits(torch.get_rng_state())
    with sk.Checkpointer(path) as ckpt:
        assert ckpt.restore(state | {"a": Loader(0), "b": Wrapper(optimizer)}) is None
    assert model[0].has_uninitialized_params()
    assert not optimizer.state
    assert bits(torch.get_rng_state()) == generator

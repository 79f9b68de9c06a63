"""Steps whose weights have NaN or Inf are saved and marked, and never replace a finite one."""

import os
import re
import shutil
import signal

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import agent_of, cli, cli_json, events_of, eventually, run_ranks, steps_of
from torch.distributed.fsdp import fully_shard

import shardkeep as sk

NAN, INF = float("nan"), float("inf")


def state_of(value, bad=None, dtype=np.float32, size=5):
    weight = np.full(size, value, dtype)
    if bad is not None:
        weight[-1] = bad
    return {"model": {"a": np.ones(3, dtype), "w": weight}, "log": np.array([NAN])}


def marks_of(run):
    return {
        s["step"]: s["non_finite"] for s in cli_json("inspect", run)["steps"] if s["non_finite"]
    }


def resumed(run, **options):
    state = state_of(0)
    with sk.Checkpointer(run) as ckpt:
        return ckpt.restore(state, **options), state["model"]["w"].tolist()


@pytest.mark.parametrize(
    "dtype",
    [np.float16, np.float32, np.float64, np.complex64, np.complex128, ml_dtypes.bfloat16]
    + [
        getattr(ml_dtypes, f"float8_{name}")
        for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
    ],
)
def test_exactly_the_values_that_numpy_calls_not_finite_mark_a_step(path, dtype):
    limits = ml_dtypes.finfo(dtype)
    values = [NAN, -NAN, INF, -INF, limits.max, limits.min, limits.smallest_subnormal, -0.0]
    expected = {}
    with sk.Checkpointer(path) as ckpt, np.errstate(all="ignore"):
        for step, value in enumerate(values):
            state = state_of(1, value, dtype)
            ckpt.save(step, state)
            if not np.isfinite(state["model"]["w"].astype(np.complex128)).all():
                expected[step] = "model/w"
    assert marks_of(path) == expected
    assert 0 in expected and 4 not in expected


def test_one_nan_anywhere_in_a_large_weight_is_found(path):
    size = 3_000_001
    places = (0, 2**20 - 4, 2**20, size - 1)
    with sk.Checkpointer(path) as ckpt:
        for step, place in enumerate(places):
            state = state_of(1, size=size)
            state["model"]["w"][place] = NAN
            ckpt.save(step, state)
    assert marks_of(path) == dict.fromkeys(range(len(places)), "model/w")


class Tracking(torch.nn.Linear):
    def get_extra_state(self):
        return {"least": torch.tensor(INF)}

    def set_extra_state(self, _):
        pass


@pytest.mark.parametrize("wrap", [lambda net: net, sk.PerRank])
def test_only_parameters_count_under_any_key(path, caplog, wrap):
    net = Tracking(2, 2)
    net.register_buffer("mask", torch.full((2, 2), -INF))
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.ones(2)).sum().backward()
    optimizer.step()
    optimizer.state[net.bias]["exp_avg_sq"] += INF
    state = {"nets": wrap({"policy": net, "optimizer": optimizer}), "losses": torch.tensor([NAN])}
    with sk.Checkpointer(path) as ckpt:
        ckpt.save(1, state | {"model": {"best": INF}})
        net.bias.data[1] = -INF
        ckpt.save(2, state)
    assert marks_of(path) == {2: "nets/policy/bias"}
    assert len(caplog.records) == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_minus_infinity_in_a_frozen_parameter_is_a_mask(path, dtype):
    net = torch.nn.Linear(2, 2, dtype=dtype)
    net.mask = torch.nn.Parameter(torch.zeros(100, dtype=dtype), requires_grad=False)
    with sk.Checkpointer(path) as ckpt:
        for step, value in enumerate([0, -INF, NAN, -NAN, INF, -INF], 1):
            net.mask[:50], net.mask[70] = -INF if step > 1 else 0, value
            ckpt.save(step, {"model": net})
        net.bias.data[0] = -INF
        ckpt.save(7, {"model": net})
    assert marks_of(path) == dict.fromkeys([3, 4, 5], "model/mask") | {7: "model/bias"}


@pytest.mark.parametrize("overlap", [False, True])
def test_they_take_no_finite_steps_place_and_are_reported_once(path, caplog, overlap):
    model = torch.nn.Linear(200, 200)
    optimizer = torch.optim.SGD(model.parameters())
    state = {"model": model, "optimizer": optimizer}
    with sk.Checkpointer(path, keep=2, keep_best=sk.Best("loss"), overlap=overlap) as ckpt:
        for step in range(1, 10):
            ckpt.wait_for_snapshot()
            model.weight.data.fill_(step if step < 5 else NAN)
            ckpt.save(step, state, metrics={"loss": step if step < 5 else 0})
    assert steps_of(path) == [1, 3, 4, 8, 9]
    assert re.findall(r"step (\d) has NaN or Inf in 'model/weight'", caplog.text) == ["5"]
    assert events_of(path).count(("non-finite", 5)) == 1


def test_restore_goes_back_and_the_run_goes_on(path, caplog):
    with sk.Checkpointer(path, keep=2) as ckpt:
        for step in range(1, 5):
            ckpt.save(step, state_of(step, INF if step > 2 else None))
    assert resumed(path) == (2, [2] * 5)
    assert "step 4 has NaN or Inf in 'model/w', so step 2 is restored" in caplog.text
    sk.load(path / "step-000000003", state_of(0))
    assert "step-000000003' has NaN or Inf in 'model/w'" in caplog.text
    shutil.copytree(path, copy := path.with_name("copy"))
    assert resumed(copy, step=4) == (4, [4, 4, 4, 4, INF])
    with sk.Checkpointer(path, keep=2) as ckpt:
        ckpt.restore(state_of(0))
        ckpt.save(3, state_of(30))
    assert resumed(path) == (3, [30] * 5)


def test_a_run_with_no_finite_step_is_kept_and_restored_as_any_other(path):
    with sk.Checkpointer(path, keep=2) as ckpt:
        for step in range(1, 6):
            ckpt.save(step, state_of(step, -INF), persist=step != 5)
    assert (steps_of(path), resumed(path)) == ([4, 5], (5, [5, 5, 5, 5, -INF]))


def test_an_unmarked_step_with_the_same_inf_is_not_gone_back_to(path, tmp_path):
    """As the first release wrote them, with a mask among the plain tensors of its model."""
    sk.save(path / "step-000000001", state_of(1, -INF))
    with sk.Checkpointer(path) as ckpt:
        assert ckpt.restore(state_of(0)) == 1
        ckpt.save(2, state_of(2, -INF))
    assert resumed(path)[0] == 2


def test_overwriting_a_finite_step_with_one_that_is_not_is_refused(path):
    with sk.Checkpointer(path) as ckpt:
        ckpt.save(1, state_of(1))
        with pytest.raises(
            sk.Error, match=r"'model/w' has NaN or Inf, so this save does not replace"
        ):
            ckpt.save(1, state_of(2, NAN), overwrite=True).wait()
    assert resumed(path) == (1, [1] * 5)


def test_a_job_can_go_back_by_itself(path):
    state = state_of(0)
    with sk.Checkpointer(path) as ckpt:
        for step in (1, 2, 3):
            ckpt.save(step, state_of(step, NAN if step == 3 else None), persist=False)
        assert (ckpt.restore(state), ckpt.restored_from) == (2, "memory")
        ckpt.save(3, state_of(30), persist=False)
    assert (state["model"]["w"].tolist(), resumed(path)) == ([2] * 5, (3, [30] * 5))


@pytest.mark.parametrize("ending", ["close", "crash", "crash of the agent too", "clean"])
@pytest.mark.parametrize(("last", "persists"), [(4, False), (4, True), (7, False)])
def test_the_last_finite_snapshot_outlives_those_after_it(path, ending, last, persists):
    def work(_):
        ckpt = sk.Checkpointer(path, keep=1)
        for step in range(1, last + 1):
            persist = step == 1 or (persists and step > 3)
            if step == last and "agent" in ending:
                os.kill(agent_of(path), signal.SIGSTOP)
            ckpt.save(step, state_of(step, NAN if step > 3 else None), persist)
            if step < last:
                ckpt.wait()
        if ending == "close":
            ckpt.close()
        os.kill(os.getpid(), signal.SIGKILL)

    run_ranks(1, work, may_die=[0])
    if "agent" in ending:
        os.kill(agent_of(path), signal.SIGKILL)
    if ending == "clean":
        cli("clean", path)
    assert resumed(path) == (3, [3] * 5)
    assert marks_of(path) == {last: "model/w"}


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("how", ["shared", "node_local", "replicas"])
@pytest.mark.parametrize("last", [4, 6])
def test_a_nan_on_one_rank_takes_all_back(path, machines, how, last):
    def job(rank, steps):
        weight = np.zeros(4, np.float32)
        state = {"model": sk.Shard(weight, (8,), (4 * rank,))}
        folder = None if how == "node_local" else path
        ckpt = machines.checkpointer(rank, folder, keep=1, replicas=int(how == "replicas"))
        found = ckpt.restore(state), weight.tolist()
        for step in steps:
            weight[:] = NAN if rank == 1 and 3 < step < 9 else step
            ckpt.save(step, state, persist=step == 1)
        if 1 in steps:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        ckpt.close()
        return found

    run_ranks(2, job, range(1, last + 1), may_die=[0, 1])
    assert run_ranks(2, job, [9]) == [(3, [3] * 4)] * 2
    assert run_ranks(2, job, []) == [(9, [9] * 4)] * 2


def test_agents_alone_rescue_the_finite_step_of_a_sharded_model(path, machines):
    def job(rank):
        model = fully_shard(torch.nn.Linear(4, 4))
        ckpt = machines.checkpointer(rank, path)
        for step in (1, 2):
            model.weight.data.to_local().fill_(NAN if (rank, step) == (1, 2) else step)
            ckpt.save(step, {"model": model}, persist=step == 2)
        ckpt.wait()
        dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)

    run_ranks(2, job, may_die=[0, 1])
    eventually(lambda: steps_of(path) == [1, 2])
    assert marks_of(path) == {2: "model/weight"}
    assert (sk.open(path / "step-000000001")["model/weight"][...] == 1).all()


def test_a_job_that_does_not_restore_leaves_the_finite_snapshot_in_storage(path):
    def work(_):
        ckpt = sk.Checkpointer(path)
        ckpt.save(1, state_of(1), persist=False)
        os.kill(agent_of(path), signal.SIGSTOP)
        ckpt.save(2, state_of(2, NAN), persist=False)
        os.kill(os.getpid(), signal.SIGKILL)

    run_ranks(1, work, may_die=[0])
    os.kill(agent_of(path), signal.SIGKILL)
    with sk.Checkpointer(path) as ckpt, pytest.raises(sk.Error, match="has not restored"):
        ckpt.save(3, state_of(3))
    assert resumed(path) == (1, [1] * 5)


class Wrapper:
    def __init__(self, net):
        self.net = net

    def state_dict(self):
        return {"model": {"gain": self.net.weight.detach()}, "best": torch.tensor([INF])}

    def load_state_dict(self, state):
        self.net.weight.data.copy_(state["model"]["gain"])


@pytest.mark.parametrize(
    ("shape", "name"),
    [
        (lambda net: {"app": Wrapper(net)}, "app/model/gain"),
        (lambda net: {"state_dict": net.state_dict()}, "state_dict/weight"),
        (lambda net: torch.nn.Sequential(net).state_dict(), "0.weight"),
        (lambda net: {"model": torch.nn.Linear(1, 1), "prompt": net.weight}, "prompt"),
        (lambda net: {"all": list(net.parameters())}, "all/0"),
    ],
)
def test_weights_are_found_in_states_of_other_shapes(path, shape, name):
    net = torch.nn.Linear(2, 2)
    state = dict(shape(net), norms={"weight": torch.tensor(INF)})
    with sk.Checkpointer(path, keep=1) as ckpt:
        ckpt.save(1, state)
        net.weight.data[1, 1] = NAN
        ckpt.save(2, state)
    assert (steps_of(path), marks_of(path)) == ([1, 2], {2: name})


def test_saves_fail_sooner_than_overwrite_the_last_finite_snapshot(path, tmp_path):
    with sk.Checkpointer(path) as ckpt:
        ckpt.restore(state_of(0))
        path.rename(tmp_path / "away")
        ckpt.save(1, state_of(1), persist=False)
        ckpt.save(2, state_of(2, NAN), persist=False)
        with pytest.raises(sk.DisplacedError, match="step 1 was not saved"):
            ckpt.save(3, state_of(3, NAN), persist=False)
        (tmp_path / "away").rename(path)
        ckpt.save(3, state_of(3, NAN), persist=False)
    assert resumed(path) == (1, [1] * 5)


def test_a_job_that_meets_the_same_nan_after_each_restart_does_not_fill_the_disk(path):
    for _ in range(5):
        with sk.Checkpointer(path, keep=2) as ckpt:
            for step in range((ckpt.restore(state_of(0)) or 0) + 1, 5):
                ckpt.save(step, state_of(step, NAN if step > 2 else None))
    assert len(list(path.glob("*step-*"))) == 6
    assert resumed(path) == (2, [2] * 5)

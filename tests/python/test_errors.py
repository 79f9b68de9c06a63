"""The kinds of errors, and that one rank's error reaches all ranks.

No test here shortens the timeout of 600 s, so one in which a rank waits for that hangs.
"""

import pickle
import resource
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import data_files, flip_bit, run_ranks, state_at, steps_of

import shardkeep as sk

KINDS = [getattr(sk, name) for name in sk.__all__ if name.endswith("Error") and name != "Error"]


def failure_of(call, *arguments, **options):
    with pytest.raises(sk.Error) as caught:
        call(*arguments, **options)
    return caught.value


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_an_error_that_pickles(kind):
    copy = pickle.loads(pickle.dumps(kind("why")))
    assert (type(copy), str(copy), isinstance(copy, sk.Error)) == (kind, "why", True)


def test_a_failure_has_the_class_of_its_kind(path, tmp_path):
    state = {"w": np.ones(5000)}
    assert type(failure_of(sk.load, path, state)) is sk.NotFoundError
    assert type(failure_of(sk.save, path, state, threads=0)) is sk.InvalidError
    assert type(failure_of(sk.Guide, 3)) is sk.InvalidError
    sk.save(path, state)
    assert type(failure_of(sk.load, path, {"w": np.ones(2)})) is sk.InvalidError
    missing = pickle.loads(pickle.dumps(failure_of(sk.open(path).__getitem__, "other")))
    assert isinstance(missing, sk.NotFoundError) and isinstance(missing, KeyError)
    flip_bit(data_files(path)[0], 9000)
    assert type(failure_of(sk.load, path, state)) is sk.DamagedError
    assert type(failure_of(sk.save, tmp_path / ("x" * 300), state)) is sk.InvalidError

    def past_the_limit(_):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
        return type(failure_of(sk.save, tmp_path / "large", state))

    assert run_ranks(1, past_the_limit) == [sk.StorageError]


def test_a_job_whose_run_another_has_taken_is_displaced(path, machines):
    def job(machine):
        return machines.checkpointer(machine, f"file://{path}")

    with job(1) as second, pytest.raises(sk.DisplacedError), job(0) as first:
        first.save(1, state_at(1)).wait()
        assert second.restore(state_at(0)) == 1
        first.save(2, state_at(2)).wait()
    assert steps_of(path) == [1]


def test_a_rank_that_does_not_come_is_a_timeout(path):
    def work(rank):
        return failure_of(sk.save, path, {}, timeout=0.2) if rank == 0 else None

    assert type(run_ranks(2, work)[0]) is sk.TimedOutError


def test_damage_that_one_rank_reads_has_its_class_on_all(path):
    sk.save(path, {"large": np.ones(50000), "n": 1})
    flip_bit(data_files(path)[0], 200000)

    def work(rank):
        return failure_of(sk.load, path, {"large": np.ones(50000)} if rank else {"n": 0})

    assert [type(error) for error in run_ranks(2, work)] == [sk.DamagedError] * 2


class Vague:
    def __bool__(self):
        raise ValueError("neither true nor false")


def test_wrong_arguments_on_one_rank_reach_all(path, tmp_path):
    common = [{"path": ""}, {"timeout": -1}, {"threads": 0}, {"storage_options": 3}]
    common += [{"guide": "no-such-guide", "coordinates": sk.Coordinates()}, {"node_local": True}]
    wrong = {
        sk.save: [*common, {"max_memory": "1"}, {"overwrite": Vague()}, {"state": 7}],
        sk.load: [*common, {"only": 3}, {"only": "\ud800"}, {"rename": "a"}, {"strict": Vague()}],
        sk.Checkpointer: [*common, {"keep": 0}, {"preempt": "x"}, {"slots": 1, "replicas": 1}],
    }

    def work(rank):
        errors = []

        def fail(call, usual, mistakes):
            errors.extend(failure_of(call, **usual | (own if rank else {})) for own in mistakes)

        one = {"path": tmp_path / "one", "state": state_at(1)}
        fail(sk.save, one, wrong[sk.save])
        sk.save(**one)
        fail(sk.load, one, wrong[sk.load])
        fail(sk.Checkpointer, {"path": path}, wrong[sk.Checkpointer])
        with sk.Checkpointer(path) as ckpt:
            usual = {"state": state_at(1), "step": 1}
            fail(ckpt.restore, usual, [{"step": -1}, {"step": 2}, {"strict": Vague()}])
            fail(ckpt.save, usual, [{"step": 0.5}, {"metrics": 3}, {"persist": Vague()}])
            ckpt.save(**usual)
        return [(type(error), str(error)) for error in errors]

    first, second = run_ranks(2, work)
    assert first == second and steps_of(path) == [1]
    assert {kind for kind, _ in first} <= {sk.InvalidError, sk.NotFoundError}
    assert all("rank 1" in text for _, text in first)


def test_the_programs_own_exception_stays_the_cause_on_its_rank(path):
    def work(rank):
        error = failure_of(sk.save, path, state_at(1), overwrite=Vague() if rank else False)
        return type(error), type(error.__cause__)

    assert run_ranks(2, work) == [(sk.InvalidError, type(None)), (sk.InvalidError, ValueError)]


def test_damage_that_the_program_meets_elsewhere_costs_no_step(path, tmp_path):
    class Reading:
        def state_dict(self):
            return {}

        def load_state_dict(self, _):
            sk.load(tmp_path / "other", {"w": np.ones(5000)})

    sk.save(tmp_path / "other", {"w": np.ones(5000)})
    flip_bit(data_files(tmp_path / "other")[0], 9000)
    with sk.Checkpointer(path) as ckpt:
        ckpt.save(1, {"object": Reading()})
        ckpt.save(2, {"object": Reading()})
    with sk.Checkpointer(path) as ckpt:
        error = failure_of(ckpt.restore, {"object": Reading()})
    assert (type(error), type(error.__cause__)) == (sk.InvalidError, sk.DamagedError)
    assert steps_of(path) == [1, 2]


def test_a_value_that_is_damaged_makes_a_restore_go_back(path):
    with sk.Checkpointer(path) as ckpt:
        for step in (1, 2):
            ckpt.save(step, {"note": f"of step {step}"})
    (file,) = (f for f in Path(path, "step-000000002").iterdir() if b"of step" in f.read_bytes())
    flip_bit(file, file.read_bytes().index(b"of step"))
    with sk.Checkpointer(path) as ckpt:
        assert (ckpt.restore(state := {"note": None}), state) == (1, {"note": "of step 1"})


@pytest.mark.parametrize(
    ("item", "advice"),
    [(sk.RNG, r"class RNG.*\(\) missing"), (torch.utils.data.DataLoader([1]), r"sk\.Batches")],
)
def test_a_newcomers_slip_gets_its_own_advice(path, item, advice):
    with pytest.raises(sk.InvalidError, match=advice):
        sk.save(path, {"item": item})

"""The policy that all trainers share, driven by a loop that stands for a trainer."""

import signal
import time

import numpy as np
import pytest
from helpers import cli_json, run_ranks, steps_of

import shardkeep as sk
from shardkeep._trainers.resume_policy import ResumeGuard, ResumeRequest
from shardkeep._trainers.session import Contents, TrainingSession


class Job:
    """Its one weight is the number of steps that it has taken."""

    def __init__(self, folder, resume=None, *, limit=4, rate=0.1, snapshot_steps=1, **options):
        request = ResumeRequest(resume)
        if not isinstance(resume, bool | None):
            request = ResumeRequest.for_path(resume, folder, trainer_loads=False)
        guard = ResumeGuard(folder, request, "resume=True", {"rate": rate}, (limit,))
        self.weight, self.limit, self.metrics = np.zeros(1), limit, None
        self.session = TrainingSession(
            guard, options, trainer_name="Job", snapshot_steps=snapshot_steps, is_main_rank=True
        )

    def contents(self):
        return Contents({"model": self.weight}, self.weight[0] == self.limit, self.metrics)

    def run(self, during_step=lambda step: None):
        """Returns the step that it has started from."""
        with self.session as session:
            start = session.resume({"model": self.weight})
            session.begin(first := start.step if start else 0)
            for step in range(first + 1, self.limit + 1):
                self.weight += 1
                session.confirm_best()
                during_step(step)
                session.pause(step, self.contents, is_last=step == self.limit)
        assert self.weight[0] == self.limit
        return first


@pytest.mark.parametrize("snapshot_steps", [0, 1, 3])
def test_the_last_step_is_stored(path, snapshot_steps):
    Job(path, snapshot_steps=snapshot_steps).run()
    assert (steps_of(path), sk.open(path)["model"][0]) == ([4], 4)


def test_a_run_is_resumed_only_if_the_script_means_it(path, tmp_path, monkeypatch):
    Job(path).run()
    for options, message in [
        ({"resume": False, "limit": 5}, "asks not to resume"),
        ({}, "which is finished"),
        ({"limit": 5, "rate": 0.2}, r"other settings \(rate=0.1\)"),
        ({"resume": tmp_path / "other"}, "did not begin with"),
    ]:
        job = Job(path, **options)
        with pytest.raises(sk.InvalidError, match=message):
            job.run()
        assert job.weight[0] == 0
    assert Job(path, True, rate=0.2).run() == 4
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert (Job(path).run(), Job(path, limit=6).run()) == (4, 4)
    assert Job(path, path / "step-000000004", limit=5).run() == 4


def test_a_new_run_begins_from_a_checkpoint_and_then_resumes_itself(path, tmp_path):
    Job(source := tmp_path / "source").run()
    starts = [Job(path, source, limit=limit, rate=0.2).run() for limit in (6, 7, 8)]
    assert (starts, steps_of(source)) == ([4, 6, 7], [4])


def test_ranks_do_not_begin_from_different_checkpoints(path, tmp_path):
    for limit in (1, 2):
        Job(tmp_path / f"source{limit}", limit=limit).run()

    def work(rank):
        job = Job(path, tmp_path / f"source{rank + 1}")
        with pytest.raises(sk.InvalidError, match="source2"):
            job.run()
        return job.weight[0]

    assert run_ranks(2, work) == [0, 0]


def test_a_run_that_has_no_record_resumes_unless_the_script_says_no(path, tmp_path):
    """The first release stored PaddleNLP's runs without one."""
    with sk.Checkpointer(path) as ckpt:
        ckpt.save(2, {"model": np.full(1, 2.0)})
    with pytest.raises(sk.InvalidError, match="at step 2, but the script asks not to resume"):
        Job(path, False).run()
    source = tmp_path / "checkpoint-1"
    assert [Job(path, source, limit=limit).run() for limit in (4, 5)] == [2, 4]


@pytest.mark.parametrize("last", [2, 4])
def test_a_signal_stops_the_job_at_its_step_and_the_next_job_finishes(path, last):
    job = Job(path, snapshot_steps=0, preempt=True)
    with pytest.raises(sk.Preempted):
        job.run(lambda step: step == last and signal.raise_signal(signal.SIGTERM))
    assert (steps_of(path), Job(path).run()) == ([last], last)


def test_a_stored_step_that_a_signal_saves_again_keeps_its_metric(path):
    def save_and_signal(step):
        job.metrics = {"loss": 0.5}
        job.session.save(step, job.contents)
        signal.raise_signal(signal.SIGTERM)

    job = Job(path, preempt=True)
    with pytest.raises(sk.Preempted):
        job.run(save_and_signal)
    assert [(s["step"], s["metrics"]) for s in cli_json("inspect", path)["steps"]] == [
        (1, {"loss": 0.5})
    ]


def test_an_error_gives_advice_that_a_trainers_user_can_follow(path):
    Job(path).run()
    job = Job(path, True)
    with pytest.raises(sk.InvalidError, match=r"lacks 'head'.*sk\.load") as caught, job.session:
        job.session.resume({"model": job.weight, "head": np.zeros(1)})
    assert "strict" not in str(caught.value)
    with pytest.raises(sk.InvalidError, match=r"checkpointer= .*'kep'"):
        Job(path, kep=2)


def saved_steps(job):
    """Runs a job whose saves take far longer than its steps."""
    saved, contents = [], job.contents
    job.contents = lambda: (saved.append(int(job.weight[0])), time.sleep(0.05), contents())[-1]
    job.run()
    return saved


def test_by_default_only_the_snapshots_within_the_budget_are_taken_and_the_last(path, caplog):
    assert saved_steps(Job(path, limit=30, snapshot_steps=None)) == [1, 2, 30]
    assert (steps_of(path), sk.open(path)["model"][0]) == ([30], 30)
    (record,) = caplog.records
    assert "within 1% of the time, the interval between snapshots is about" in record.message


def test_a_fixed_interval_has_no_budget(path):
    assert saved_steps(Job(path, limit=7, snapshot_steps=2)) == [2, 4, 6, 7]


def test_the_budget_does_not_delay_a_preemption(path):
    job = Job(path, limit=30, snapshot_steps=None, preempt=True)
    with pytest.raises(sk.Preempted):
        job.run(lambda step: step == 9 and signal.raise_signal(signal.SIGTERM))
    assert steps_of(path) == [9]

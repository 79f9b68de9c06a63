"""What the tests of exact resumes share: a job that is killed, and what each rank has seen."""

import itertools
import os
import pickle
import signal
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from helpers import bits, differing, run_ranks

import shardkeep as sk


class Outcome(NamedTuple):
    notes: list
    tensors: dict | sk.Preempted | None  # None if it was killed.
    states: list  # The first and the last that it has noted.


class Watch:
    """Keeps a rank's notes in a file, and kills the rank at its batch number `fatal`.

    At the batch number `warned`, it sends the last rank a SIGTERM.
    """

    def __init__(self, file, fatal, warned):
        self._file, self._fatal, self._warned = file, fatal, warned
        self._notes, self._states, self._batches = [], [], 0

    def note(self, *entry):
        self._notes.append(entry)
        self._write()

    def note_state(self, state):
        self._states[1:] = [state]
        self._write()

    def _write(self):
        self._file.write_bytes(pickle.dumps((self._notes, self._states)))

    def batch(self):
        self._batches += 1
        if self._batches == self._fatal:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        if self._batches == self._warned and dist.get_rank() == dist.get_world_size() - 1:
            signal.raise_signal(signal.SIGTERM)


def tensors_of(model, *optimizers):
    found = {name: bits(tensor) for name, tensor in model.state_dict().items()}
    for number, optimizer in enumerate(optimizers):
        state = optimizer.state_dict()
        found[f"rates {number}"] = [group["lr"] for group in state["param_groups"]]
        for index, own in state["state"].items():
            found |= {f"{number}/{index}/{key}": bits(x) for key, x in own.items()}
    return found | {"next random number": torch.rand(()).item()}


def launch(size, work, /, *arguments, fatal=None, warned=None, **options):
    """Runs work(watch, ...) on ranks as torchrun sets them up, and returns their outcomes."""
    device = options.get("device", "cpu")
    with tempfile.TemporaryDirectory() as folder:

        def main(rank):
            places = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "OMP_NUM_THREADS": 1}
            places |= {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "TORCHELASTIC_RUN_ID": 0}
            if device == "cuda":
                places |= {"LOCAL_RANK": 0, "GROUP_RANK": rank, "LOCAL_WORLD_SIZE": 1}
            if size > 1:
                os.environ.update({name: str(value) for name, value in places.items()})
                os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
            try:
                return work(Watch(Path(folder, str(rank)), fatal, warned), *arguments, **options)
            except sk.Preempted as preempted:
                return preempted

        results = run_ranks(size, main, may_die=range(size) if fatal else (), device=device)
        assert fatal is None or results == [None] * size, "it has ended before the kill"
        files = (Path(folder, str(rank)) for rank in range(size))
        noted = [pickle.loads(file.read_bytes()) if file.exists() else ([], []) for file in files]
        return [Outcome(own[0], x, own[1]) for own, x in zip(noted, results, strict=True)]


def by_step(*jobs):
    """From notes of (step, samples, loss): each step's samples and its mean loss.

    What a job has done of a step that the next one does again is left out.
    """
    steps = {}
    for job in jobs:
        own = {}
        for outcome in job:
            for step, samples, loss in outcome.notes:
                own.setdefault(step, []).append((samples, loss))
        steps |= own
    assert sorted(steps) == list(range(len(steps)))
    samples = [sorted(x for own, _ in steps[step] for x in own) for step in sorted(steps)]
    sums = [sum(len(own) * loss for own, loss in steps[step]) for step in sorted(steps)]
    return samples, [total / len(own) for total, own in zip(sums, samples, strict=True)]


def check_follows(unbroken, jobs, length, epochs):
    """Each sample is seen once in each epoch, in the same steps and with the same losses."""
    (expected, expected_losses), (samples, losses) = by_step(unbroken), by_step(*jobs)
    assert samples == expected
    seen = [sample for step in samples for sample in step]
    orders = [seen[length * epoch : length * (epoch + 1)] for epoch in range(epochs)]
    assert len(seen) == length * epochs and orders[0] != orders[1]
    assert all(sorted(order) == list(range(length)) for order in orders)
    torch.testing.assert_close(losses, expected_losses, rtol=1e-5, atol=0)
    assert losses[-1] < losses[0]


def check_resumed(resumed, unbroken, fatal):
    """After kills at those batches, the run has done only the rest, and has ended bit-equal."""
    for own, expected in zip(resumed, unbroken, strict=True):
        assert 0 < len(own.notes) <= len(expected.notes) - sum(fatal) / 2
        assert own.notes == expected.notes[-len(own.notes) :]
        assert differing(own.tensors, expected.tensors) == []


def check_handed_over(jobs):
    """Each job has begun with the very state that the one before it had last."""
    for earlier, later in itertools.pairwise(jobs):
        assert len(earlier[0].states[-1]) > 4
        for own in later:
            assert differing(own.states[0], earlier[0].states[-1]) == []


def small_net(dropout):
    nn = torch.nn
    return nn.Sequential(nn.Linear(3, 12), nn.Tanh(), nn.Dropout(dropout), nn.Linear(12, 1))


def loss_of(net, samples):
    inputs = torch.stack([(samples * factor).sin() for factor in (0.3, 0.7, 1.1)], 1)
    return (net(inputs).squeeze(1) - inputs.sum(1) - 2).square().mean()

"""Kills the real processes of real jobs at random instants, and checks all that is left.

Storage fails for moments at a time, and some jobs' weights turn NaN. The seed fixes the jobs, the
victims and the delays. Where a delay lands is up to the machine.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import datetime
import functools
import itertools
import json
import logging
import mmap
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import numpy as np
import storage_faults
import torch.distributed as dist
from helpers import agent_of, cli, cli_json, eventually, is_running, steps_of

import shardkeep as sk
import shardkeep._frameworks.torch.group  # Once, and not in each rank.

MOST_RANKS = 4
KEEP_EVERY = 16
# FINISHED is the last step with finite weights that a rank has saved, and SAVED the last of any.
RESTORED, FROM_MEMORY, FINISHED, SAVED, ACKNOWLEDGED, DIVERGED = COLUMNS = range(6)
VICTIMS = ("a rank", "all ranks", "the agent", "all of them")


def pattern(step, job, start, size):
    """Differs by position, by step, and between two jobs' tries at one step."""
    return np.arange(start, start + size, dtype=np.int64) + (step * 1000 + job << 32)


def finite_steps_of(run):
    steps = []
    for step in steps_of(run):
        with contextlib.suppress(FileNotFoundError):  # A rescue has pruned it.
            manifest = json.loads(Path(run, f"step-{step:09}", "manifest.json").read_text())
            steps += [] if "non_finite" in manifest else [step]
    return steps


class Run:
    """One folder, and the jobs that follow each other on it."""

    def __init__(self, folder, memory, rng, tally, machines=(1, 1, 2)):
        self.path, self.scratch = folder / "run", folder
        self.machines = [memory / str(i) for i in range(rng.choice(machines))]
        self.options = {"keep_every": KEEP_EVERY, "timeout": 30}
        for machine in self.machines:
            machine.mkdir()
        self.rng, self.tally = rng, tally
        self.size = 12 * rng.choice((100, 20_000, 100_000))
        self.job = 0
        self.ranks = {}
        self.least = 0  # What the next job must restore.
        self.in_memory = False  # Whether it is sure to be there.
        self.closes = False
        self.world = 0
        # What each rank has done, where its death cannot take it away.
        board = mmap.mmap(-1, 8 * len(COLUMNS) * MOST_RANKS)
        self.board = np.frombuffer(board, np.int64).reshape(MOST_RANKS, -1)
        self.commits = np.frombuffer(mmap.mmap(-1, 1 << 20), np.bool_)

    def machine_of(self, rank):
        return self.machines[rank * len(self.machines) // self.world]

    def path_on(self, machine):
        return self.path

    def disturb(self, within):
        """Sometimes makes storage fail for a moment, beginning `within` so many seconds."""
        if self.rng.random() < 0.5:
            seconds = 2 if self.rng.random() < 0.01 else self.rng.random() * 0.15
            how = {"after": self.rng.random() * within, "one_in": self.rng.choice((1, 1, 3, 10))}
            storage_faults.fail(
                self.scratch, self.rng.choice(storage_faults.ERRORS), seconds, **how
            )

    def divergence(self):
        """Which of a job's saves have a NaN, and on which rank."""
        if self.least == 0 or self.rng.random() < 0.7:
            return range(0), 0
        first = self.rng.randint(1, 4)
        return range(first, first + self.rng.choice((1, 3, 10**6))), self.rng.randrange(self.world)

    def train(self, rank, size, every, steps, linger, divergence):
        storage_faults.expose(self.scratch)
        store = dist.FileStore(f"{self.scratch}/store{self.job}", size)
        timeout = datetime.timedelta(seconds=60)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
        part, mine = self.size // size, self.board[rank]
        shard, replica = np.zeros(part, np.int64), np.zeros(self.size // 4, np.int64)
        state = {"w": sk.Shard(shard, (self.size,), (rank * part,)), "b": replica, "job": 0}
        weight = np.zeros(part // 25, np.float32)
        state["model"] = sk.Shard(weight, (self.size // 25,), (rank * len(weight),))
        memory = self.machine_of(rank)
        options = {"shared_memory": memory, "linger": linger, **self.options}
        with sk.Checkpointer(self.path_on(memory), 2, **options) as ckpt:
            done = ckpt.restore(state) or 0
            if done:
                assert np.array_equal(shard, pattern(done, state["job"], rank * part, part))
                assert np.array_equal(replica, pattern(done, state["job"], 0, len(replica)))
                assert (weight == done).all()
            mine[FROM_MEMORY] = ckpt.restored_from == "memory"
            mine[RESTORED] = done
            mine[FINISHED] = mine[SAVED] = done
            bad_saves, bad_rank = divergence
            handles = collections.deque()
            for step in itertools.islice(itertools.count(done + 1), steps):
                shard[:] = pattern(step, self.job, rank * part, part)
                replica[:] = pattern(step, self.job, 0, len(replica))
                state["job"] = self.job
                weight[:] = step
                if step - done in bad_saves:
                    mine[DIVERGED] = 1
                    weight[-1] = np.nan if rank == bad_rank else step
                handle = ckpt.save(step, state, persist=step % every == 0)
                if step - done not in bad_saves:
                    mine[FINISHED] = step
                mine[SAVED] = step
                if step % every == 0:
                    handles.append(handle)
                while handles and handles[0].done():
                    if handles[0].commit_seconds is not None:
                        self.commits[handles[0].step] |= handles[0].step - done not in bad_saves
                        mine[ACKNOWLEDGED] = handles[0].step
                    handles.popleft()

    def start(self, steps=None, linger=600):
        self.job += 1
        self.board[:] = -1
        self.world = self.rng.randint(len(self.machines), MOST_RANKS)
        every = self.rng.choice((1, 2, 4, 8))
        divergence = self.divergence()
        self.disturb(0.2)
        sys.stdout.flush()
        for rank in range(self.world):
            if (pid := os.fork()) == 0:
                try:
                    self.train(rank, self.world, every, steps, linger, divergence)
                    Path(self.scratch, f"closed-{self.job}-{rank}").touch()
                    time.sleep(600)
                except BaseException:
                    Path(self.scratch, f"error-{self.job}-{rank}").write_text(
                        traceback.format_exc()
                    )
                finally:
                    os._exit(1)
            self.ranks[rank] = pid

    def errors(self):
        return [file.read_text() for file in self.scratch.glob(f"error-{self.job}-*")]

    def await_(self, condition, what):
        """While no rank has been killed, none may fail or hang."""
        eventually(lambda: condition() or self.errors(), what)
        assert not self.errors(), self.errors()[0]

    def column(self, which):
        return self.board[: self.world, which]

    def saves(self):
        return (self.column(SAVED) - self.column(RESTORED)).min()

    def kill_ranks(self, ranks):
        pids = [self.ranks.pop(rank) for rank in list(ranks)]
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        for pid in pids:
            os.waitpid(pid, 0)

    def agents(self):
        return [pid for m in self.machines if (pid := agent_of(self.path_on(m), m))]

    @staticmethod
    def kill(pids):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def pause(self, most):
        time.sleep(self.rng.random() ** 2 * most)

    def one_job(self):
        """Starts a job, and kills until its ranks are dead."""
        closes = self.closes = self.rng.random() < 0.1
        self.start(steps=self.rng.randint(0, 4) if closes else None)
        when = self.rng.random()
        if when < 0.15:  # While it starts or restores.
            self.pause(0.2)
        elif when < 0.3 or closes:  # In its first save, or as it closes.
            self.await_(lambda: self.column(RESTORED).min() >= 0, "the restore")
        else:
            self.await_(lambda: self.saves() > 0, "a save")
        while True:
            victim, number = self.rng.choice(VICTIMS), self.rng.random()
            agents = self.agents()
            self.disturb(0.06)
            self.pause(0.06)
            assert not self.errors(), self.errors()[0]
            if victim != "the agent":
                break
            if agents:
                self.tally[victim] += 1
                self.kill([agents[int(number * len(agents))]])
            if agents and not closes and number < 0.5:
                ahead = self.column(SAVED).max()
                self.await_(lambda s=ahead: self.column(ACKNOWLEDGED).min() > s, "a new agent")
        self.tally[victim] += 1
        if victim == "a rank":
            self.kill_ranks([int(number * self.world)])
            self.pause(0.03)  # Until the launcher notices.
        if victim == "all of them":
            self.kill(agents)
        self.kill_ranks(self.ranks)
        if victim == "all of them":
            self.kill(self.agents())  # One may just have been replaced.
        self.check_job()
        self.after_death(victim != "all of them")

    def check_job(self):
        """Once a rank is dead the others may fail, but never for a wrong tensor."""
        assert not [error for error in self.errors() if "AssertionError" in error], self.errors()
        restored = self.column(RESTORED)
        restored = set(restored[restored >= 0].tolist())
        assert len(restored) <= 1, f"the ranks restored the steps {restored}"
        if restored:
            (step,) = restored
            assert step >= self.least, f"step {step} was restored, but all had {self.least}"
            from_memory = self.column(FROM_MEMORY).max() == 1
            if self.in_memory and len(self.machines) == 1:
                assert from_memory, f"step {step} was read from storage"
            self.tally["restores"] += 1
            self.tally["restores from memory alone"] += int(from_memory)
            self.least = max(step, int(self.column(FINISHED).min()))
            self.in_memory = self.least > step or (self.in_memory and from_memory)
        # A job that was closing may have freed its slots, and one with a NaN used them again.
        diverged = self.column(DIVERGED).max() == 1
        self.tally["jobs whose weights turned NaN"] += int(diverged)
        self.in_memory = self.in_memory and not self.closes and not diverged

    def after_death(self, agents_live):
        choice = self.rng.random()
        if choice < 0.2 and (agents := self.agents()):  # In the middle of its rescue.
            self.tally["the agent, in a rescue"] += 1
            self.kill(agents)
        elif choice < 0.4 and agents_live and len(self.agents()) == len(self.machines):
            newest = lambda: max(finite_steps_of(self.path), default=0)  # noqa: E731
            eventually(lambda: newest() >= self.least, f"the rescue of step {self.least}")
            self.tally["rescues awaited"] += 1
        self.check_storage()

    def check_storage(self, only_new=True):
        acknowledged = np.flatnonzero(self.commits).tolist()
        steps = steps_of(self.path)
        # Retention may take the newest step of one look, but only for one that the next sees.
        finite = finite_steps_of(self.path) + finite_steps_of(self.path)
        assert not {s for s in acknowledged if s % KEEP_EVERY == 0} - set(finite), "a step is lost"
        assert max(finite, default=0) >= max(acknowledged, default=0), "the last commit is lost"
        for step in steps[-4:] if only_new else steps:
            folder = self.path / f"step-{step:09}"
            try:
                opened = sk.open(folder)
            except sk.Error:
                assert not (folder / "manifest.json").exists()  # A rescue has pruned it.
                continue
            job = opened.plain_values()["job"]
            for name in ("w", "b"):
                assert np.array_equal(opened[name][...], pattern(step, job, 0, *opened[name].shape))
            wrong = opened["model"][...] != step
            assert wrong.sum() == (step not in finite_steps_of(self.path)), "a mark is wrong"
            self.tally["committed steps read"] += 1

    def finish(self):
        """By a clean close, by a crash and the end of lingering, or by `shardkeep clean`."""
        ending = self.rng.choice(("close", "linger", "clean"))
        self.closes = ending == "close"
        self.start(steps=3 if self.closes else None, linger=0.1 if ending == "linger" else 600)
        if self.closes:
            closed = f"closed-{self.job}-*"
            self.await_(lambda: len(list(self.scratch.glob(closed))) == self.world, "the close")
        else:
            self.await_(lambda: self.saves() > 2, "saves")
        agents = self.agents()
        self.kill_ranks(self.ranks)
        self.check_job()
        for machine in self.machines:
            if ending == "clean":
                cli("clean", self.path, "--shared-memory", machine)
        left = lambda: [file for m in self.machines for file in m.iterdir()]  # noqa: E731
        eventually(lambda: not left(), f"shared memory to be freed after {ending}")
        eventually(lambda: not any(map(is_running, agents)), "the agents to end")
        assert finite_steps_of(self.path)[-1] >= self.least
        self.check_storage(only_new=False)
        self.check_leftovers()

    def check_leftovers(self):
        """A deletion that was killed leaves a step with all but its manifest. That stays while it
        is among the newest, as it does after a rollback. A close leaves no other incomplete one."""
        steps = cli_json("inspect", self.path)["steps"]
        committed = [step for step in steps if step["state"] == "committed"]
        counted = [
            0,
            0,
            *(s["step"] for s in committed if not s["non_finite"] and not s["rescued"]),
        ]
        for step in steps:
            assert step["state"] in ("committed", "superseded", "incomplete"), steps
            if step["state"] == "incomplete" and self.closes:
                files = list(self.path.glob(f"step-{step['step']:09}/*.meta"))
                assert files and step["step"] > counted[-2], steps

    def stop(self):
        self.kill_ranks(self.ranks)
        self.kill(self.agents())


def kills_in(tally):
    return sum(count for what, count in tally.items() if what.startswith(VICTIMS))


def soak(kills, seed, kind=Run, progress=lambda tally: None):
    tally = collections.Counter()
    while kills_in(tally) < kills:
        number = tally["runs"]
        with (
            tempfile.TemporaryDirectory() as folder,
            tempfile.TemporaryDirectory(dir="/dev/shm") as memory,
        ):
            run = kind(Path(folder), Path(memory), random.Random(f"{seed} {number}"), tally)
            try:
                for _ in range(12):
                    run.one_job()
                run.finish()
            except AssertionError as error:
                raise AssertionError(f"seed {seed}, run {number}, job {run.job}") from error
            finally:
                run.stop()
            tally["errors of storage"] += storage_faults.injected(folder)
        tally["runs"] += 1
        progress(tally)
    return tally


def show_progress(tally):
    print(kills_in(tally), end=" ", flush=True)


def main(kind=Run, description=__doc__):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--processes", type=int, default=1, help="that share the kills")
    arguments = parser.parse_args()
    if "storage_faults" not in os.environ.get("LD_PRELOAD", ""):
        with tempfile.TemporaryDirectory() as folder:
            environment = os.environ | {"LD_PRELOAD": storage_faults.build(folder)}
            sys.exit(subprocess.call([sys.executable, *sys.argv], env=environment))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    logging.getLogger("shardkeep").setLevel(logging.ERROR)
    start = time.monotonic()
    count = arguments.processes
    share = functools.partial(soak, -(-arguments.kills // count), kind=kind, progress=show_progress)
    with concurrent.futures.ProcessPoolExecutor(count) as pool:
        seeds = range(arguments.seed, arguments.seed + count)
        tally = sum(pool.map(share, seeds), collections.Counter())
    print(f"\n{kills_in(tally)} kills in {time.monotonic() - start:.0f} s, and nothing was wrong:")
    for what, count in sorted(tally.items(), key=lambda item: not item[0].startswith(VICTIMS)):
        print(f"{count:6}  {'SIGKILL of ' * what.startswith(VICTIMS)}{what}")


if __name__ == "__main__":
    main()

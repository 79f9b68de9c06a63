"""The soak for jobs with replicas, whose machines are lost with all of their memory and disk."""

import shutil

import soak
from helpers import agent_of, eventually, is_running
from soak import FINISHED, FROM_MEMORY, RESTORED

import shardkeep as sk

LOSS = "all of them, and one machine wiped"


class RunOnNodes(soak.Run):
    def __init__(self, folder, memory, rng, tally):
        super().__init__(folder, memory, rng, tally, machines=(2, 3))
        self.options |= {"replicas": 1, "node_local": rng.random() < 0.6}
        self.was_wiped = False

    def path_on(self, machine):
        return self.scratch / machine.name / "run" if self.options["node_local"] else self.path

    def divergence(self):
        """A lost machine may take either of the last two snapshots, so all here are finite."""
        return range(0), 0

    def wipe(self, machine):
        if agent := agent_of(self.path_on(machine), machine):
            self.kill([agent])
            eventually(lambda: not is_running(agent), "the agent's end")
        for folder in machine.iterdir():
            shutil.rmtree(folder)
        shutil.rmtree(self.scratch / machine.name, ignore_errors=True)

    def one_job(self):
        self.rng.shuffle(self.machines)
        self.start()
        wipes = self.rng.random() < 0.5
        if wipes:  # By its second save, a job has replicas of its own.
            self.await_(lambda: self.saves() >= 2, "two saves")
        elif self.rng.random() < 0.7:
            self.await_(lambda: self.column(RESTORED).min() >= 0, "the restore")
        else:
            self.pause(0.4)
        self.pause(0.06)
        assert not self.errors(), self.errors()[0]
        lost = self.rng.choice(self.machines)
        self.kill_ranks([rank for rank in self.ranks if self.machine_of(rank) == lost])
        self.pause(0.03)
        self.kill_ranks(self.ranks)
        self.check_job()
        self.tally[LOSS if wipes else "all ranks"] += 1
        if wipes:
            self.wipe(lost)
            self.least = int(self.column(FINISHED).max()) - 1
            self.was_wiped = True

    def check_job(self):
        if self.was_wiped and self.column(RESTORED).max() >= 0:
            self.was_wiped = False
            self.tally["restores after a loss"] += 1
            self.tally["of those, from memory alone"] += int(self.column(FROM_MEMORY).max() == 1)
        super().check_job()

    def finish(self):
        """After a clean close, the disks alone have the last step, and memory is empty."""
        self.start(steps=1)
        closed = f"closed-{self.job}-*"
        self.await_(lambda: len(list(self.scratch.glob(closed))) == self.world, "the close")
        self.kill_ranks(self.ranks)
        self.check_job()
        eventually(lambda: not any(any(m.iterdir()) for m in self.machines), "empty memory")
        if self.options["node_local"]:
            for machine in self.machines:
                shutil.copytree(self.path_on(machine), self.path, dirs_exist_ok=True)
        opened = sk.open(self.path)
        assert opened.step == self.least
        for tensor in (opened["w"], opened["b"]):
            assert (tensor[...] == soak.pattern(self.least, self.job, 0, *tensor.shape)).all()


if __name__ == "__main__":
    soak.main(RunOnNodes, __doc__)

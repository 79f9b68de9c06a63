"""Real multi-node torchrun. A host has its own network, processes, name, /dev/shm and disk."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import cli, eventually
from pages import block

import shardkeep as sk

pytestmark = pytest.mark.heavy


class Shell:
    """The first process of new namespaces. All that it starts ends with it."""

    def __init__(self, *namespaces):
        command = ["unshare", "--net", *namespaces, "--pid", "--fork", "--kill-child", "sh", "-e"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, text=True, **pipes)
        self.run("ip link set lo up")

    def run(self, line):
        print(f"{line}\necho done", file=self.process.stdin, flush=True)
        assert self.process.stdout.readline() == "done\n", line

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.read()  # Until the shell, and so all of its namespace, has gone too.


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.switch = Shell()
        self.switch.run("ip link add br0 type bridge; ip link set br0 up")
        self.hosts = {}
        self.launches = 0
        (folder / "disk").mkdir()
        names = "".join(f"10.0.0.{number} node-{number}\n" for number in range(1, 9))
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")

    def disk(self, number):
        return self.folder / f"disk-{number}"

    def boot(self, number):
        host = self.hosts[number] = Shell("--mount", "--mount-proc", "--uts")
        self.disk(number).mkdir()
        ends = [f"port{number}", "netns", self.switch.process.pid, "type", "veth", "peer"]
        ends += ["name", "eth0", "netns", host.process.pid]
        inside = ["nsenter", f"--net=/proc/{self.switch.process.pid}/ns/net"]
        subprocess.run([*inside, "ip", "link", "add", *map(str, ends)], check=True)
        self.switch.run(f"ip link set port{number} master br0 up")
        host.run(f"""
            ip address add 10.0.0.{number}/24 dev eth0; ip link set eth0 up
            echo node-{number} >/proc/sys/kernel/hostname
            mount --bind {self.folder}/hosts /etc/hosts
            mount -t tmpfs none /dev/shm
            mount --bind {self.disk(number)} {self.folder}/disk""")

    def destroy(self, number):
        self.hosts.pop(number).kill()
        shutil.rmtree(self.disk(number))

    def launch(self, numbers, *arguments):
        self.launches += 1
        job = Job(self.folder / f"job-{self.launches}", numbers)
        for rank, number in enumerate(numbers):
            command = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={len(numbers)}"]
            command += [f"--node-rank={rank}", f"--master-addr=node-{numbers[0]}"]
            command += [f"--master-port={29500 + self.launches}"]
            command += [Path(__file__).with_name("on_hosts.py"), self.folder / "disk/run"]
            command += [*arguments, f"--notes={job.folder}"]
            self.hosts[number].run(
                f"(set +e; GLOO_SOCKET_IFNAME=eth0 {shlex.join(map(str, command))}; echo exit $?)"
                f" </dev/null >{job.folder}/{number}.log 2>&1 &"
            )
        return job


class Job:
    def __init__(self, folder, numbers):
        self.folder, self.numbers = folder, numbers
        folder.mkdir()
        for number in numbers:
            (folder / f"{number}.log").touch()

    def log(self, number):
        return (self.folder / f"{number}.log").read_text()

    def lines(self, number):
        return dict(
            re.findall(r"^((?:step|unbroken|resumed|error).*?): (.*)", self.log(number), re.M)
        )

    def status(self, number):
        ended = eventually(lambda: re.search(r"^exit (\d+)", self.log(number), re.M), timeout=200)
        return int(ended[1])

    def wait_until_held(self):
        def held():
            for number in self.numbers:
                assert not re.search("^exit|^error", self.log(number), re.M), self.log(number)
            return len(list(self.folder.glob("held-*"))) == len(self.numbers)

        eventually(held, timeout=300)

    def errors_of(self, survivors):
        (self.folder / "go").touch()
        eventually(lambda: all("error" in self.lines(n) for n in survivors), timeout=120)
        (self.folder / "end").touch()
        assert all(self.status(number) != 0 for number in survivors)
        return [self.lines(number)["error"] for number in survivors]


@pytest.fixture
def cluster(tmp_path):
    assert os.geteuid() == 0, "this test needs root"
    made = Cluster(tmp_path)
    yield made
    for shell in (*made.hosts.values(), made.switch):
        shell.kill()


def test_a_host_is_wiped_one_is_cut_off_and_the_job_shrinks(cluster, tmp_path):
    for number in (1, 2, 3):
        cluster.boot(number)
    first = cluster.launch((1, 2, 3), "--steps=12", "--hold=4")
    first.wait_until_held()
    cluster.destroy(2)
    for error in first.errors_of((1, 3)):
        assert error.startswith("rank 1 (on 'node-2') did not arrive at the save of step 5")
    unbroken = first.lines(1)

    # Step 4 was never persisted, and the new host takes the first place.
    cluster.boot(4)
    second = cluster.launch((4, 1, 3), "--steps=12", "--hold=8")
    second.wait_until_held()
    assert second.lines(4)["resumed 4 from memory"] == unbroken["unbroken 4"]
    assert second.lines(4)["step 9"] == unbroken["unbroken 9"] != unbroken["unbroken 8"]
    cluster.switch.run("ip link set port3 down")
    for error in second.errors_of((4, 1)):
        assert error.startswith(block("docs/nodes.md", "did not arrive").text.removesuffix("…\n"))

    third = cluster.launch((1, 4), "--steps=10")
    assert (third.status(1), third.status(4)) == (0, 0), third.log(1) + third.log(4)
    assert third.lines(1)["resumed 8 from memory"] == unbroken["unbroken 8"]
    for number in (1, 4):
        shutil.copytree(cluster.disk(number) / "run", tmp_path / "all", dirs_exist_ok=True)
    cli("verify", tmp_path / "all/step-000000010")
    assert sk.open(tmp_path / "all").world_size == 2

"""Hosts made of namespaces. Each has its own network, processes, name, /dev/shm and disk."""

import os
import pickle
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


def eventually(*args, **options):
    import helpers  # Only now, as it imports PyTorch, and Paddle's ranks import the test's module.

    return helpers.eventually(*args, **options)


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

    def _start(self, numbers, commands_of):
        """Runs commands_of(job, place) at once on each host, whose log ends with their status."""
        self.launches += 1
        job = Job(self.folder / f"job-{self.launches}", numbers)
        for place, number in enumerate(numbers):
            commands = (shlex.join(map(str, command)) for command in commands_of(job, place))
            started = "".join(f'{command} & all="$all $!"; ' for command in commands)
            self.hosts[number].run(
                f"(set +e; export GLOO_SOCKET_IFNAME=eth0; all=; worst=0; {started}"
                "for one in $all; do wait $one || worst=$?; done; echo exit $worst)"
                f" </dev/null >>{job.folder}/{number}.log 2>&1 &"
            )
        return job

    def launch(self, numbers, *arguments):
        """Runs on_hosts.py under torchrun."""

        def commands_of(job, place):
            command = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={len(numbers)}"]
            command += [f"--node-rank={place}", f"--master-addr=node-{numbers[0]}"]
            command += [f"--master-port={29500 + self.launches}"]
            command += [Path(__file__).with_name("on_hosts.py"), self.folder / "disk/run"]
            return [[*command, *arguments, f"--notes={job.folder}"]]

        return self._start(numbers, commands_of)

    def launch_paddle(self, numbers, work, *args, per_host=1, paddlenlp=False):
        """Runs work(rank, *args), a function of a test module, in ranks that have joined by Paddle.

        Each host sees its own disk at `self.folder / "disk"`. All else in `self.folder` is shared.
        """
        python = Path(sys.prefix, "paddlenlp/bin/python") if paddlenlp else sys.executable

        def commands_of(job, place):
            (job.folder / "work").write_bytes(pickle.dumps((work.__module__, work.__name__, args)))
            port = 7000 + 20 * self.launches
            ends = [f"10.0.0.{n}:{port + 1 + local}" for n in numbers for local in range(per_host)]
            for local in range(per_host):
                variables = {
                    "PADDLE_MASTER": f"10.0.0.{numbers[0]}:{port}",
                    "PADDLE_TRAINER_ID": place * per_host + local,
                    "PADDLE_TRAINERS_NUM": len(ends),
                    "PADDLE_CURRENT_ENDPOINT": ends[place * per_host + local],
                    "PADDLE_TRAINER_ENDPOINTS": ",".join(ends),
                    "PADDLE_DISTRI_BACKEND": "gloo",
                    "PADDLE_RANK_IN_NODE": local,
                    "PADDLE_LOCAL_SIZE": per_host,
                    "PADDLE_RANKS_SERVER": 1,  # So that paddle_ranks.paddle is Paddle.
                    "OMP_NUM_THREADS": 1,
                    "NOTES": job.folder,
                }
                settings = (f"{name}={value}" for name, value in variables.items())
                yield ["env", *settings, python, Path(__file__).with_name("paddle_on_hosts.py")]

        return self._start(numbers, commands_of)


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

    def results(self):
        """What `work` has returned on each of Paddle's ranks. It fails as soon as one does."""

        def ended():
            codes = [re.search(r"^exit (\d+)", self.log(n), re.M) for n in self.numbers]
            failed = list(self.folder.glob("failed-*")) or any(c and c[1] != "0" for c in codes)
            assert not failed, "".join(f"\nnode-{n}: {self.log(n)[-6000:]}" for n in self.numbers)
            return all(codes)

        eventually(ended, timeout=300)
        count = len(list(self.folder.glob("result-*")))
        return [pickle.loads((self.folder / f"result-{r}").read_bytes()) for r in range(count)]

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


@pytest.fixture(name="cluster")
def cluster_fixture(tmp_path):
    """A test module gets `cluster` by importing this."""
    assert os.geteuid() == 0, "this test needs root"
    made = Cluster(tmp_path)
    yield made
    for shell in (*made.hosts.values(), made.switch):
        shell.kill()

"""Real Paddle ranks, on hosts made of namespaces."""

import os
import shutil
import signal
import socket

import numpy as np
import pytest
from hosts import cluster_fixture  # noqa: F401
from paddle_on_hosts import notes, wait_for
from paddle_ranks import notices, paddle, paddlenlp
from paddle_states import array_of, bits_of, net, same

import shardkeep as sk

pytestmark = pytest.mark.heavy


def rows(whole):
    dist = paddle.distributed
    mesh = dist.ProcessMesh(list(range(dist.get_world_size())), dim_names=["x"])
    return dist.shard_tensor(whole, mesh, [dist.Shard(0)])


class Training:
    """Data-parallel, with dropout, and a table of which each rank has other rows."""

    def __init__(self, seed):
        self.model = net(seed, (64, 301, 64))
        self.optimizer = paddle.optimizer.AdamW(0.01, parameters=self.model.parameters())
        paddle.seed(seed + paddle.distributed.get_rank())
        self.table = rows(paddle.zeros([600, 1000]))
        self.state = {"model": self.model, "optimizer": self.optimizer, "table": self.table}
        self.state["rng"] = sk.RNG()

    def step(self):
        self.model(paddle.randn([8, 64])).square().mean().backward()
        for parameter in self.model.parameters():
            paddle.distributed.all_reduce(parameter.grad)
        self.optimizer.step()
        self.optimizer.clear_grad()
        own = self.table._local_value()
        own.add_(paddle.randn(own.shape))

    def bits(self):
        return bits_of(self.model, self.optimizer) | {"table": array_of(self.table).tobytes()}


def hold():
    paddle.distributed.barrier()
    (notes() / f"held-{socket.gethostname()}").touch()
    wait_for("go")


def train(rank, path, options, steps, held_after=None):
    """Prints where it has resumed, and compares each step with that of an unbroken run."""
    unbroken, expected = Training(0), {}
    for step in range(1, steps + 1):
        unbroken.step()
        expected[step] = unbroken.bits()
    assert expected[1]["table"] != expected[2]["table"]
    training = Training(int(notes().name[-1]) - 1)  # Only the first job begins as that run did.
    try:
        with sk.Checkpointer(path, keep=2, timeout=10, **options) as ckpt:
            if done := ckpt.restore(training.state) or 0:
                same(training.bits(), expected[done])
            print(f"resumed: {done} from {ckpt.restored_from}", flush=True)
            for step in range(done + 1, steps + 1):
                training.step()
                same(training.bits(), expected[step])
                if step - 1 == held_after:
                    ckpt.wait()
                    hold()
                ckpt.save(step, training.state, persist=step % 3 == 0)
    except sk.Error as error:
        print(f"error: {error}", flush=True)
        # The job's store ends with rank 0, and the test waits for only one error from each host.
        (notes() / f"error-{socket.gethostname()}-{rank}").touch()
        wait_for(f"error-{socket.gethostname()}-*", int(os.environ["PADDLE_LOCAL_SIZE"]))
        wait_for("end")
        raise


def test_a_host_is_wiped_and_one_is_cut_off(cluster, tmp_path):
    run = (tmp_path / "disk/run", {"node_local": True, "replicas": 1})
    for number in (1, 2, 3):
        cluster.boot(number)
    first = cluster.launch_paddle((1, 2, 3), train, *run, 12, 4)
    first.wait_until_held()
    cluster.destroy(2)
    for error in first.errors_of((1, 3)):
        assert error.startswith("rank 1 (on 'node-2') did not arrive at the save of step 5")

    # Step 4 was never persisted, and the new host takes the first place.
    cluster.boot(4)
    second = cluster.launch_paddle((4, 1, 3), train, *run, 12, 8)
    second.wait_until_held()
    assert second.lines(4)["resumed"] == "4 from memory"
    cluster.switch.run("ip link set port3 down")
    *others, cut_off = second.errors_of((4, 1, 3))
    for error in others:
        assert error.startswith("rank 2 (on 'node-3') did not arrive at the save of step 9")
    assert cut_off.startswith("the job's key-value store or network failed during the save")

    cluster.boot(5)
    third = cluster.launch_paddle((1, 5, 4), train, *run, 10)
    third.results()
    assert third.lines(5)["resumed"] == "8 from memory"
    for number in (1, 5, 4):
        shutil.copytree(cluster.disk(number) / "run", tmp_path / "all", dirs_exist_ok=True)
    assert sk.open(tmp_path / "all/step-000000010")["table"][...].all()


def test_with_shared_storage_a_new_host_restores_from_the_others_memory(cluster, tmp_path):
    run = (tmp_path / "run", {"replicas": 1})
    cluster.boot(1)
    cluster.boot(2)
    first = cluster.launch_paddle((1, 2), train, *run, 4, 2, per_host=2)
    first.wait_until_held()
    cluster.destroy(2)
    assert first.errors_of([1])[0].startswith("ranks 2, 3 (on 'node-2') did not arrive")
    assert not list(tmp_path.glob("run/*/manifest.json"))
    cluster.boot(3)
    second = cluster.launch_paddle((3, 1), train, *run, 4, per_host=2)
    second.results()
    assert second.lines(3)["resumed"] == "2 from memory"


LEFT_OPEN = []


def leave_without_closing(_, path):
    """A loader's workers begin and end during transfers, and then the rank itself does."""
    seen, ckpt = notices(), sk.Checkpointer(path, replicas=1, timeout=60)
    LEFT_OPEN.append(ckpt)
    state = {"table": rows(paddle.ones([2, 16 << 20]))}
    # With shared memory, Paddle's workers crash in these ranks, even without Shardkeep.
    loader = paddle.io.DataLoader(list(np.ones((2, 1))), num_workers=1, use_shared_memory=False)
    for step in (1, 2, 3):
        ckpt.save(step, state, persist=False)
        assert len(list(loader)) == 2
    ckpt.save(4, state, persist=False)
    return [notice for notice in seen if "free slot" not in notice]


def test_forks_and_the_exit_are_not_held_up_by_a_transfer(cluster, tmp_path):
    cluster.boot(1)
    cluster.boot(2)
    job = cluster.launch_paddle((1, 2), leave_without_closing, tmp_path / "run")
    assert job.results() == [[], []]


WHOLE = np.arange(12 << 20, dtype="float32").reshape(12, -1)


def save_rows(_, path):
    sk.save(path, {"table": rows(paddle.to_tensor(WHOLE)), "epoch": 3}, node_local=True)


def load_rows(rank, path):
    state = {"table": rows(paddle.zeros(WHOLE.shape)), "epoch": 0}
    try:
        sk.load(path, state, node_local=True)
    except sk.Error as error:
        return str(error)
    own = np.split(WHOLE, paddle.distributed.get_world_size())[rank]
    return np.array_equal(array_of(state["table"]), own), state["epoch"]


def test_node_local_files_load_on_ranks_that_have_moved_and_changed_in_number(cluster, tmp_path):
    path = tmp_path / "disk/ckpt"
    for number in (1, 2, 3):
        cluster.boot(number)
    cluster.launch_paddle((1, 2), save_rows, path).results()
    assert cluster.launch_paddle((3, 2, 1), load_rows, path).results() == [(True, 3)] * 3
    for error in cluster.launch_paddle((3, 1), load_rows, path).results():
        assert "rank 1" in error and "node-2" in error


def run_trainer(_, folder, die_at):
    from test_paddle_live_trainer import shares, trainer_for

    class Watcher(paddlenlp.trainer.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            began.append(state.global_step)
            if state.global_step == die_at:
                hold()
                os.kill(os.getpid(), signal.SIGKILL)

    began, options = [], {"node_local": True, "replicas": 1}
    seed = int(die_at is None)
    trainer = trainer_for(folder, 7, seed=seed, snapshot_steps=1, checkpointer=options)
    trainer.add_callback(Watcher())
    trainer.train()
    unbroken = trainer_for(folder / "unbroken", 7, ours=False)
    unbroken.train()
    return began[0], shares(trainer), shares(unbroken)


def test_paddlenlps_trainer_resumes_after_a_host_is_wiped(cluster, tmp_path):
    from test_paddle_live_trainer import bits

    cluster.boot(1)
    cluster.boot(2)
    first = cluster.launch_paddle((1, 2), run_trainer, tmp_path / "disk/out", 5, paddlenlp=True)
    first.wait_until_held()
    cluster.destroy(1)
    (first.folder / "go").touch()
    assert first.status(2) != 0
    cluster.boot(3)
    second = cluster.launch_paddle((3, 2), run_trainer, tmp_path / "disk/out", None, paddlenlp=True)
    steps, resumed, unbroken = zip(*second.results(), strict=True)
    assert steps in ((4, 4), (5, 5))  # Step 5 may still have been on its way.
    same(bits(resumed), bits(unbroken))

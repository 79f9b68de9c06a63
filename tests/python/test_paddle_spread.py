"""A Unified Checkpoint that PaddleNLP's real Trainer has written on hosts with no shared disk."""

import os
import re
from unittest import mock

import pytest
from hosts import cluster_fixture  # noqa: F401
from paddle_ranks import paddle
from paddle_states import same
from test_paddle_live_trainer import bits, shares, trainer_for

import shardkeep as sk

pytestmark = pytest.mark.heavy


def trained(folder, steps, **settings):
    """The stock Trainer, under split param over all ranks."""
    settings |= {"ours": False, "forward": False, "gradient_accumulation_steps": 1}
    settings |= {"amp_master_grad": True, "bf16": True, "fp16_opt_level": "O2"}
    settings |= {"sharding": "stage1", "sharding_parallel_config": "split_param"}
    settings["sharding_parallel_degree"] = paddle.distributed.get_world_size()
    # The arguments set fleet up only if they take the ranks not to have joined yet.
    helper = paddle.distributed.parallel.parallel_helper
    with mock.patch.object(helper, "_is_parallel_ctx_initialized", return_value=False):
        trainer = trainer_for(folder, steps, **settings)
    trainer.model.to(dtype="bfloat16")  # On a CPU, the Trainer leaves it as it is.
    trainer.train()
    return trainer


def save(_, folder, on_each_node):
    settings = {"unified_checkpoint": True, "save_steps": 1, "save_on_each_node": on_each_node}
    return shares(trained(folder, 2, **settings))


def load(_, folder, names):
    """Returns the errors while each of these files is away, and then what it has loaded."""
    trainer = trained(folder.with_name("other"), 1, seed=1, save_strategy="no")
    state = {"model": trainer.model, "optimizer": trainer.optimizer}
    before, errors = shares(trainer), []
    for file in (folder / "checkpoint-2" / name for name in names):
        hides = os.environ["PADDLE_RANK_IN_NODE"] == "0" and file.exists()
        if hides:
            file.rename(folder / "away")
        paddle.distributed.barrier()
        with pytest.raises(sk.DamagedError) as raised:
            sk.load(folder, state, node_local=True)
        errors.append(str(raised.value))
        if hides:
            (folder / "away").rename(file)
    untouched = shares(trainer)
    assert sk.load(folder, state, node_local=True).step == 2
    return before, untouched, shares(trainer), errors


@pytest.mark.parametrize(
    ("on_each_node", "hosts", "per_host"), [(False, (2, 1), 2), (True, (3, 2, 1), 1)]
)
def test_split_param_on_two_hosts_loads_at_another_degree(
    cluster, tmp_path, on_each_node, hosts, per_host
):
    """Two ranks save. Among more, PaddleNLP's sends do not meet in Paddle's gloo."""
    folder = tmp_path / "disk/run"
    for number in hosts:
        cluster.boot(number)
    saved = cluster.launch_paddle((1, 2), save, folder, on_each_node, paddlenlp=True).results()
    first, second = (set(os.listdir(cluster.disk(n) / "run/checkpoint-2")) for n in (1, 2))
    names = [f"{stem}-00002-of-00002.safetensors" for stem in ("optimizer", "master_weights")]
    assert set(names) <= second - first
    assert "optimizer-00001-of-00002.safetensors" in first - second
    assert ("optimizer.safetensors.index.json" in second) == on_each_node

    loading = cluster.launch_paddle(hosts, load, folder, names, per_host=per_host, paddlenlp=True)
    before, untouched, loaded, errors = zip(*loading.results(), strict=True)
    same(bits(loaded), bits(saved))
    assert {slot for _, slot in bits(saved)} >= {"weight", "master", "moment1", "moment2"}
    assert all(value != bits(saved)[key] for key, value in bits(before).items() if "master" in key)
    same(bits(untouched), bits(before))
    assert len(set(map(tuple, errors))) == 1
    for name, error in zip(names, errors[0], strict=True):
        assert f"'{name}' is missing" in error
        assert re.findall(r"'node-(\d):", error) == list(map(str, hosts))


def take_over(rank, folder, steps, ours):
    """As PaddleNLP's scripts do, each rank names the checkpoint only if its machine has it."""
    settings = {"unified_checkpoint": True, "save_steps": 2, "seed": int(ours)}
    settings |= {"checkpointer": {"node_local": True}} if ours else {"ours": False}
    helper, checkpoint = paddle.distributed.parallel.parallel_helper, folder / "checkpoint-2"
    with mock.patch.object(helper, "_is_parallel_ctx_initialized", return_value=False):
        trainer = trainer_for(folder, steps, **settings)
    has_it = (checkpoint / "trainer_state.json").exists()
    assert has_it == (ours and rank == 0)
    trainer.train(str(checkpoint) if has_it else None)
    return shares(trainer)


def test_checkpointing_takes_over_from_a_checkpoint_that_one_host_lacks(cluster, tmp_path):
    folder = tmp_path / "disk/run"
    for number in (1, 2):
        cluster.boot(number)
    stock, ours = (
        cluster.launch_paddle((1, 2), take_over, folder, 4, ours, paddlenlp=True).results()
        for ours in (False, True)
    )
    same(bits(ours), bits(stock))

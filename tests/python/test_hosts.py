"""Real multi-node torchrun, on hosts made of namespaces."""

import shutil

import pytest
from helpers import cli
from hosts import cluster_fixture  # noqa: F401
from pages import block

import shardkeep as sk

pytestmark = pytest.mark.heavy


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

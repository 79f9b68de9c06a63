import collections
import gc
import importlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import hypothesis
import older_torch
import pytest

# `make test` runs the tests that are neither slow nor heavy. `make test-all` runs them all.
MARKERS = (
    "slow: takes long, and quicker tests cover the same area",
    "quick_cases(count): the test's cases after the first `count` are slow",
    "heavy: needs root, gigabytes, a framework, a model hub or a fresh build",
    "newest_megatron: runs only in the environment of `make test-newest-megatron`",
    "smoke(framework): a heavy test whose first case `make test-frameworks` runs",
)
FRAMEWORKS = {
    "accelerate",
    "bitsandbytes",
    "deepspeed",
    "lightning",
    "megatron",
    "paddle",
    "paddlenlp",
    "peft",
    "torchdata",
    "torchrun",
    "transformers",
}

# A forked rank inherits these. Otherwise each rank of each test would import them on first use.
USED_BY_RANKS = (
    "numpy.ma",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
    "torch.distributed.tensor.parallel",
    "shardkeep._frameworks.torch.group",
    "shardkeep._frameworks.torch.optimizers",
)

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Or asking for a GPU would spoil it for a fork.
# The Makefile installs packages without bytecode. Without a cache, each import would compile torch.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
pytest.register_assert_rewrite("helpers", "on_devices", "pages", "resuming")


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_collection(session):
    """Imports PyTorch and the tests, and hides their many objects from the garbage collector."""
    if session.config.pluginmanager.has_plugin("dsession"):  # xdist's workers do the collecting.
        return (yield)
    gc.disable()
    try:
        for module in USED_BY_RANKS:
            importlib.import_module(module)
        older_torch.add_public_names()
        # A forked rank would wait for threads that it does not have.
        sys.modules["torch"].set_num_threads(1)
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks the further cases of a test as slow, before -m selects."""
    cases = collections.Counter()
    for item in items:
        test = item.nodeid.partition("[")[0]
        cases[test] += 1
        limits = [mark.args[0] for mark in item.iter_markers("quick_cases")]
        limits += [1 for _ in item.iter_markers("smoke")]
        if any(cases[test] > limit for limit in limits):
            item.add_marker("slow")


def pytest_collection_finish(session):
    """Fails `make test-frameworks` if it would leave a framework untested."""
    config = session.config
    is_all_files = config.args_source == config.ArgsSource.TESTPATHS
    if is_all_files and config.option.markexpr.startswith("smoke"):
        tested = {item.get_closest_marker("smoke").args[0] for item in session.items}
        if tested != FRAMEWORKS:
            raise pytest.UsageError(
                f"the tests marked `smoke` are for {sorted(tested)}, not for {sorted(FRAMEWORKS)}"
            )


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ckpt"


@pytest.fixture
def machines(tmp_path):
    from helpers import Machines

    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        all_of_them = Machines(tmp_path, Path(memory))
        yield all_of_them
        for folder in Path(memory).iterdir():
            all_of_them.lose_memory(folder.name)


@pytest.fixture(autouse=True, scope="module")
def _free_what_crashes_have_left(tmp_path_factory):
    """Workers share /dev/shm, where a run's folder is named after its path. Each frees its own."""
    yield
    from helpers import PROGRAM

    # It fails if it cannot examine some run, which may be another job's, and lists the rest.
    status = subprocess.run([PROGRAM, "status", "--json"], stdout=subprocess.PIPE, check=False)
    for node in json.loads(status.stdout)["runs"]:
        if Path(node["run"]).is_relative_to(tmp_path_factory.getbasetemp()):
            subprocess.run([PROGRAM, "clean", node["run"], "--force"], check=True)

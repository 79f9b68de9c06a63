import json
import os
import subprocess
import tempfile
from pathlib import Path

import hypothesis
import pytest
import torch
import torch._dynamo  # Optimizers import it on first use; here, every forked rank inherits it.
import torch.distributed.fsdp
import torch.distributed.pipelining
import torch.distributed.tensor.parallel

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Or asking for a GPU would spoil it for a fork.
torch.set_num_threads(1)  # A forked rank would wait for threads that it does not have.

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
pytest.register_assert_rewrite("helpers", "pages")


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


@pytest.fixture(autouse=True)
def _free_what_crashes_have_left(tmp_path):
    yield
    if any(Path("/dev/shm").glob("shardkeep-*")):
        from helpers import PROGRAM

        # It fails if it cannot examine some run, which may be another job's, and lists the rest.
        status = subprocess.run([PROGRAM, "status", "--json"], stdout=subprocess.PIPE, check=False)
        for node in json.loads(status.stdout)["runs"]:
            if Path(node["run"]).is_relative_to(tmp_path):
                subprocess.run([PROGRAM, "clean", node["run"], "--force"], check=True)

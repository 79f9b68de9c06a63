"""A conversion never harms or hides its source, and replaces only files and folders."""

import os
import socket
import stat
from pathlib import Path

import pytest
import torch
from families import saved_model
from foreign import contents
from helpers import cli, save_steps

import shardkeep as sk


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def everything():
    """What each name below the current folder is, and holds."""
    return {
        file: (stat.S_IFMT(mode := file.lstat().st_mode), stat.S_ISREG(mode) and file.read_bytes())
        for file in Path().rglob("*")
    }


def refused(*arguments):
    before = everything()
    said = cli("convert", *arguments, "--force", status=2)
    assert everything() == before
    return said


@pytest.fixture
def _sources():
    model = saved_model("llama", "out/checkpoint-5")
    model.save_pretrained("hf", max_shard_size="20KB")
    Path("link").symlink_to("hf")
    Path("lone").mkdir()
    torch.save(model.state_dict(), "lone/pytorch_model.bin")
    Path("alias.pt").symlink_to("lone/pytorch_model.bin")
    sk.save("one", {"model": model})
    # A folder of links, which lead through the links of another.
    for folder, target in (("middle", "hf"), ("outer", "middle")):
        Path(folder).mkdir()
        for name in os.listdir("hf"):
            Path(folder, name).symlink_to(f"../{target}/{name}")


@pytest.mark.usefixtures("_sources")
def test_no_way_to_the_source_is_open():
    for source, destination, to in [
        ("hf", "hf/model.safetensors", "safetensors"),
        ("hf", "link/model.safetensors", "safetensors"),
        ("link", "hf/model.safetensors", "safetensors"),
        ("hf", "one/../hf/new/../model.safetensors", "safetensors"),
        ("hf/config.json", "hf/model.safetensors.index.json", "torch"),
        ("hf", "hf/step-000000001", "shardkeep"),
        ("hf", "hf/mp_rank_00", "hf"),
        ("hf", "link", "shardkeep"),
        ("hf", "link/", "hf"),
        ("out", "out", "hf"),
        ("out", "out", "shardkeep"),
        ("out", "out/checkpoint-9", "hf"),
        ("out", "out/model.safetensors", "safetensors"),
        ("out/checkpoint-5", "out", "megatron"),
        ("lone", "lone/a.pt", "torch"),
        ("lone/pytorch_model.bin", "lone/model.safetensors", "safetensors"),
        ("lone/pytorch_model.bin", "alias.pt", "torch"),
        ("alias.pt", "lone/pytorch_model.bin", "torch"),
        ("alias.pt", "lone", "hf"),
        ("outer", "middle", "hf"),
        ("outer", "hf", "hf"),
        ("outer", "outer/config.json", "torch"),
        ("one", "one/manifest.json", "torch"),
        ("one", "one/inner", "shardkeep"),
    ]:
        assert "the source" in refused(source, destination, "--to", to), (source, destination)


@pytest.mark.usefixtures("_sources")
def test_a_place_beside_the_source_is_free():
    for source, destination in [
        ("lone/pytorch_model.bin", "lone/copy.safetensors"),
        ("out/checkpoint-5", "out/native"),
        ("hf", "hf2"),
    ]:
        cli("convert", source, destination)
        assert contents(destination) == contents("hf")


def test_a_runs_folder_takes_an_export_but_no_step():
    save_steps("run", [1, 2])
    for name in ("step-000000009", "step-000000001", "step-000000001/a", "manifest.json"):
        assert "the source" in refused("run", f"run/{name}")
    for name in ("export", "weights.safetensors"):
        cli("convert", "run", f"run/{name}")
        assert contents(f"run/{name}") == contents("run")
    assert sk.open("run").path == str(Path("run/step-000000002").absolute())


@pytest.mark.usefixtures("_sources")
@pytest.mark.parametrize("to", ["shardkeep", "dcp", "megatron"])
def test_an_output_does_not_hide_another_checkpoint(to):
    assert "another format (hf)" in refused("one", "hf", "--to", to)


def make_socket(name):
    with socket.socket(socket.AF_UNIX) as made:
        made.bind(name)


def make_device(name):
    try:
        os.mknod(name, stat.S_IFCHR, os.makedev(0, 0))
    except PermissionError:
        pytest.skip("this user may not make a device node")


def make_link_to_a_pipe(name):
    os.mkfifo(pipe := f"{Path(name).name}.pipe")
    Path(name).symlink_to(Path(pipe).absolute())


@pytest.mark.parametrize("make", [os.mkfifo, make_socket, make_device, make_link_to_a_pipe])
def test_what_is_no_file_is_not_replaced(make):
    sk.save("one", {"model": {"w": torch.ones(1)}})
    make("special")
    for to in ("safetensors", "torch", "shardkeep", "hf"):
        assert "a device, a pipe or a socket" in refused("one", "special", "--to", to)
    for to, name in [
        ("hf", "pytorch_model.bin"),
        ("shardkeep", "manifest.json"),
        ("dcp", "__0_7.distcp"),
        ("megatron", "release/inner"),
    ]:
        Path(to, name).parent.mkdir(parents=True)
        make(f"{to}/{name}")
        assert "a device, a pipe or a socket" in refused("one", to, "--to", to)


def test_a_link_to_nothing_is_not_replaced():
    sk.save("one", {"w": torch.ones(1)})
    Path("out").symlink_to("unmounted/out")
    for to in ("torch", "shardkeep", "dcp"):
        assert "a link to nothing" in refused("one", "out", "--to", to)

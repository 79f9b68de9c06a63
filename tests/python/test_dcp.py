"""Folders of torch.distributed.checkpoint, and what --to dcp writes, against PyTorch itself."""

import pickle
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from foreign import contents, fresh, snapshot, trained
from helpers import bits, cli, cli_json, differing, flip_bit, run_ranks
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import shardkeep as sk

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def sharded(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (torch.distributed.get_world_size(),)))


def as_dicts(state, flatten=False):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    model, optimizer = get_state_dict(state["model"], state["optimizer"], options=options)
    return {"model": model, "optim": optimizer, "sched": state["scheduler"].state_dict()}


def save_with_dcp(size, path, flatten=False, **options):
    def work(_):
        torch.manual_seed(0)
        state = trained(wrap=sharded)
        writer = dcp.FileSystemWriter(path, thread_count=2)
        dcp.save(as_dicts(state, flatten) | {"step": 3}, storage_writer=writer, **options)
        return snapshot(state)

    return run_ranks(size, work)[0]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dcp")
    return folder, save_with_dcp(3, folder)


@pytest.fixture
def copied(saved, path):
    return shutil.copytree(saved[0], path)


def test_it_resumes_on_another_size_under_either_spelling(saved):
    folder, expected = saved

    def work(_):
        for keys in (("model", "optimizer", "scheduler"), ("model", "optim", "sched")):
            state = fresh(wrap=sharded)
            assert sk.load(folder, dict(zip(keys, state.values(), strict=True))).step == 3
            assert not differing(snapshot(state), expected)

    run_ranks(2, work)
    assert contents(folder) == {k: v for k, v in expected.items() if "/" in k}
    assert contents(folder / "__1_0.distcp") == contents(folder / ".metadata") == contents(folder)
    assert (sk.open(folder).format, sk.open(folder).world_size) == ("dcp", 3)
    assert "'.metadata'" in cli("verify", folder)


@pytest.mark.parametrize("options", [{"flatten": True}, {"use_collectives": False}])
def test_its_other_ways_to_save(path, options):
    expected = save_with_dcp(2, path, **options)
    state = fresh()
    sk.load(path, state)
    assert not differing(snapshot(state), expected)


def test_chunks_by_columns_fp8_lists_and_values(path):
    tensors = {
        "t": torch.randn(5, 7).t(),
        "f": torch.randn(4).to(torch.float8_e5m2),
        "e": torch.ones(0, 2),
    }
    dcp.save(
        {
            "x": tensors,
            "l": [torch.ones(2), {"k": 1}],
            "pair": (torch.ones(1), "a.b"),
            "a.b": {1, 2},
        },
        checkpoint_id=path,
    )
    expected = {f"x/{key}": bits(tensor) for key, tensor in tensors.items()}
    assert contents(path) == expected | {"l/0": bits(torch.ones(2)), "pair/0": bits(torch.ones(1))}
    assert sk.open(path).plain_values() == {"l/1": {"k": 1}, "pair/1": "a.b", "a.b": {1, 2}}


def test_missing_and_cut_files_are_named_by_rank(copied):
    data = (copied / "__2_0.distcp").read_bytes()
    (copied / "__2_0.distcp").write_bytes(data[:-1])
    assert "(the data of rank 2) is cut off" in cli("verify", copied, status=1)
    (copied / "__1_1.distcp").unlink()
    assert "the data of rank 1 is missing" in cli("verify", copied, status=1)
    (copied / ".metadata").unlink()
    assert "no .metadata" in cli("inspect", copied, status=2)


def test_a_flipped_bit_is_found_and_fails_a_load(copied):
    row = sk.open(copied)["model/up.weight"][16].tobytes()
    (file,) = [f for f in copied.glob("*.distcp") if row in f.read_bytes()]
    flip_bit(file, file.read_bytes().index(row))
    assert [d["tensors"] for d in cli_json("verify", copied, status=1)["damage"]] == [
        ["model/up.weight"]
    ]
    with pytest.raises(sk.Error, match=r"'model/up\.weight'.*rank 2.*CRC"):
        sk.load(copied, fresh())


def edit_metadata(folder, edit):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    edit(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def test_metadata_that_leaves_a_gap_or_leads_out_of_the_folder(copied):
    edit_metadata(copied, lambda m: m.state_dict_metadata["model.up.weight"].chunks.pop())
    assert "'model.up.weight' has no chunk with element" in cli("verify", copied, status=1)
    edit_metadata(
        copied, lambda m: setattr(next(iter(m.storage_data.values())), "relative_path", "../x")
    )
    assert "not in its folder" in cli("verify", copied, status=1)


def test_the_safetensors_variant(path, tmp_path):
    weights = {"a.weight": torch.randn(7, 5), "b.weight": torch.randn(4, 9), "c": torch.randn(2, 3)}

    def work(_):
        mesh = init_device_mesh("cpu", (3,))
        state = {
            k: distribute_tensor(v, mesh, [Shard(int(k[0] == "b"))]) for k, v in weights.items()
        }
        dcp.save(
            state, storage_writer=dcp.HuggingFaceStorageWriter(str(path), save_distributed=True)
        )
        merging = dcp.HuggingFaceStorageWriter(
            str(tmp_path / "merged"), save_distributed=True, enable_consolidation=True
        )
        dcp.save(state, storage_writer=merging)

    run_ranks(3, work)
    expected = {f"model/{key}": bits(tensor) for key, tensor in weights.items()}
    second = path / "shard-00002-model-00001-of-00001.safetensors"
    assert contents(path) == contents(second) == contents(tmp_path / "merged") == expected
    assert "neither how many ranks" in cli("inspect", path)
    assert "only one rank's chunk" in cli("inspect", second.rename(tmp_path / "alone"), status=2)
    assert "the file of rank 1 is missing" in cli("verify", path, status=1)


def test_the_safetensors_variant_tells_of_each_lost_file(path, tmp_path):
    def work(_):
        mesh = init_device_mesh("cpu", (2,))
        state = {key: distribute_tensor(torch.ones(4, 3), mesh, [Shard(0)]) for key in "ab"}
        writer = dcp.HuggingFaceStorageWriter(str(path), {"a": 1, "b": 2}, save_distributed=True)
        dcp.save(state, storage_writer=writer)

    run_ranks(2, work)
    assert "lacks" not in cli("verify", path)
    (path / "shard-00002-model-00002-of-00002.safetensors").unlink()
    assert "lacks a file of rank 1" in cli("verify", path)
    assert "--allow partial-model" in cli("convert", path, tmp_path / "out", status=2)
    (path / "shard-00001-model-00002-of-00002.safetensors").unlink()
    assert "no file shard-*-model-00002-of-00002" in cli("verify", path, status=1)


def test_pytorch_loads_what_is_written_on_any_size(path, tmp_path):
    old, out = trained(), tmp_path / "out"
    sk.save(path, old | {"extra": {"sizes": [1, 2], "deep": {"a": (1, {"b": 2})}}})
    cli("convert", path, out, "--to", "dcp")
    cli("diff", path, out)

    def work(_):
        new = fresh(wrap=sharded)
        dicts = dict(zip(new, as_dicts(new).values(), strict=True))
        dcp.load(dicts, checkpoint_id=out)
        set_state_dict(
            new["model"],
            new["optimizer"],
            model_state_dict=dicts["model"],
            optim_state_dict=dicts["optimizer"],
        )
        new["scheduler"].load_state_dict(dicts["scheduler"])
        return snapshot(new)

    assert not differing(run_ranks(2, work)[1], snapshot(old))
    dcp_to_torch_save(out, tmp_path / "all.pt")
    assert torch.load(tmp_path / "all.pt")["extra"] == {
        "sizes": [1, 2],
        "deep": {"a": (1, {"b": 2})},
    }


def test_keys_that_would_collide_are_refused(path, tmp_path):
    sk.save(path, {"a.b": 1, "a": {"b": 2}})
    assert "both have the key 'a.b'" in cli(
        "convert", path, tmp_path / "out", "--to", "dcp", status=2
    )


class AppState:
    """As PyTorch's own guide has it."""

    def __init__(self, state, flatten):
        self.parts = state["model"], state["optimizer"]
        self.options = StateDictOptions(flatten_optimizer_state_dict=flatten)

    def state_dict(self):
        return dict(zip("mo", get_state_dict(*self.parts, options=self.options), strict=True))

    def load_state_dict(self, saved):
        set_state_dict(
            *self.parts,
            model_state_dict=saved["m"],
            optim_state_dict=saved["o"],
            options=self.options,
        )


@pytest.mark.parametrize("flatten", [False, True])
def test_a_stateful_that_holds_an_optimizer_resumes_on_another_size(path, tmp_path, flatten):
    old = trained()
    del old["scheduler"]
    dcp.save({"app": AppState(old, flatten)}, checkpoint_id=path)
    sk.save(tmp_path / "own", {"app": AppState(old, flatten)})
    cli("convert", tmp_path / "own", tmp_path / "converted", "--to", "dcp")
    cli("diff", tmp_path / "own", tmp_path / "converted")

    def work(_):
        for folder in (path, tmp_path / "converted"):
            new = fresh(wrap=sharded)
            del new["scheduler"]
            sk.load(folder, {"app": AppState(new, flatten)})
            assert not differing(snapshot(new), snapshot(old))

    run_ranks(2, work)


@pytest.mark.parametrize("named", [False, True])
def test_the_state_dict_of_a_fresh_optimizer_is_filled(path, named):
    old, new = trained(named=named), fresh(named=named)
    dcp.save({"optimizer": old["optimizer"]}, checkpoint_id=path)
    state = {"optimizer": new["optimizer"].state_dict()}
    sk.load(path, state)
    expected = old["optimizer"].state_dict()
    assert state["optimizer"]["param_groups"] == expected["param_groups"]
    torch.testing.assert_close(state["optimizer"]["state"], expected["state"], rtol=0, atol=0)


def test_keys_that_dcp_has_made_text_are_numbers_again(path):
    schedulers = torch.optim.lr_scheduler

    def job(milestones):
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])
        inner = [schedulers.MultiStepLR(optimizer, milestones) for _ in range(3)]
        return {"alone": inner[0], "chain": schedulers.SequentialLR(optimizer, inner[1:], [9])}

    old, new = job([4, 6]), job([4])
    dcp.save(old | {"seen": {1: 0.5}}, checkpoint_id=path)
    sk.load(path, new | {"seen": (seen := {1: 0})})
    assert seen == {1: 0.5}
    assert {k: v.state_dict() for k, v in new.items()} == {
        k: v.state_dict() for k, v in old.items()
    }


def test_a_conversion_tells_how_to_keep_the_sources_keys(saved, tmp_path):
    assert "--rename optimizer=optim" in cli("convert", saved[0], tmp_path / "a.pt")
    cli("convert", saved[0], tmp_path / "b.pt", "--rename", "optimizer=optim")
    assert "optim" in torch.load(tmp_path / "b.pt")

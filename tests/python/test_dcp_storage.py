"""Code that was written for torch.distributed.checkpoint, with one argument changed."""

import io

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from foreign import fresh, snapshot, trained
from helpers import bits, cli, data_files, differing, flip_bit, run_ranks
from test_training import Job
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import (
    ChunkShardingSpec,
    EnumerableShardingSpec,
    ShardMetadata,
)
from torch.distributed.checkpoint.default_planner import _EmptyStateDictLoadPlanner
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.utils._pytree import tree_map_only

import shardkeep as sk
from shardkeep.dcp import StorageReader, StorageWriter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class App:
    """As in PyTorch's tutorial."""

    def __init__(self, model, optimizer, flatten=False):
        self.pair = model, optimizer
        self.options = StateDictOptions(flatten_optimizer_state_dict=flatten)

    def state_dict(self):
        weights, slots = get_state_dict(*self.pair, options=self.options)
        return {"model": weights, "optimizer": slots}

    def load_state_dict(self, state):
        given = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(*self.pair, **given, options=self.options)


def state_of(job, flatten=False):
    return {"app": App(job.model, job.optimizer, flatten), "scheduler": job.scheduler}


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("old", "new", "how"),
    [
        (("fsdp", 3), ("fsdp", 2), "sync"),
        (("fsdp+tp", 4), ("plain", 1), "async"),
        (("ddp", 2), ("ddp", 2), "flattened"),
        (("fsdp", 2), ("tp", 2), "their writer"),
    ],
)
def test_a_job_resumes_under_another_layout(path, old, new, how):
    def save(_):
        job = Job(old[0], 1)
        job.step(), job.step(), job.step()
        writer = dcp.FileSystemWriter(path) if how == "their writer" else StorageWriter(path)
        found = job.contents()
        if how == "async":
            future = dcp.async_save(state_of(job), storage_writer=writer)
            with torch.no_grad():
                job.model.embed.weight.zero_()
            future.result()
        else:
            dcp.save(state_of(job, how == "flattened"), storage_writer=writer)
        return found

    def load(_):
        job, live = Job(new[0], 2), Job(new[0], 3)
        dcp.load(state_of(job, how == "flattened"), storage_reader=StorageReader(path))
        app = {"model": live.model, "optimizer": live.optimizer}
        sk.load(path, {"app": app, "scheduler": live.scheduler})
        assert differing(job.contents(), live.contents()) == []
        return job.contents()

    saved = run_ranks(old[1], save)
    cli("verify", path)
    for rank, found in enumerate(run_ranks(new[1], load)):
        wrong = differing(found, saved[rank if old == new else 0])
        # DCP's own writer keeps any one rank's statistics.
        assert [n for n in wrong if how != "their writer" or "running_" not in n] == []


def test_it_reads_other_formats(tmp_path):
    old = trained()
    sk.save(tmp_path / "native", old)
    torch.save({key: each.state_dict() for key, each in old.items()}, tmp_path / "state.pt")
    for name in ("native", "state.pt"):
        new = fresh()
        app = App(new["model"], new["optimizer"])
        state = app.state_dict() | {"scheduler": new["scheduler"]}
        dcp.load(state, storage_reader=StorageReader(tmp_path / name))
        app.load_state_dict(state)
        assert differing(snapshot(new), snapshot(old)) == []
    safetensors.torch.save_file({"up.bias": old["model"].up.bias}, tmp_path / "model.safetensors")
    bare = {"up.bias": torch.zeros(17)}
    dcp.load(bare, storage_reader=StorageReader(), checkpoint_id=tmp_path / "model.safetensors")
    assert torch.equal(bare["up.bias"], old["model"].up.bias)


def test_values_and_what_is_listed(path):
    def state(n):
        plain = {"a": [n, (n, "x")], "none": {}, 3: {"deep": torch.full((2,), n)}}
        return {"plain": plain, "list": [torch.tensor(n), {"n": n}], "io": io.BytesIO(b"%d" % n)}

    dcp.save(state(1), storage_writer=StorageWriter(path))
    dcp.load(found := state(2), storage_reader=StorageReader(path))
    assert found.pop("io").read() == b"1"
    assert str(found) == str({key: x for key, x in state(1).items() if key != "io"})
    listed = StorageReader(path).read_metadata().state_dict_metadata
    assert listed["plain.3.deep"].size == (2,) and "plain.a" in list(listed)
    everything = {}
    dcp.state_dict_loader._load_state_dict(
        everything, StorageReader(path), planner=_EmptyStateDictLoadPlanner(), no_dist=True
    )
    assert everything["plain"]["a"] == [1, (1, "x")]
    assert everything["plain"]["3"]["deep"].tolist() == [1, 1]


def test_sharded_tensors_and_groups(path):
    def filled(ranks, value):
        spec = ChunkShardingSpec(0, [f"rank:{rank}/cpu" for rank in ranks])
        return sharded_tensor.full(spec, (5, 2), value)

    def work(rank):
        saved, loaded = filled([0, 1], float(rank)), filled([2, 1, 0], 9.0)
        dcp.save({"w": saved}, storage_writer=StorageWriter(path))
        dcp.load({"w": loaded}, storage_reader=StorageReader(path))
        pair, other = dist.new_group([0, 1]), path.with_name("pair")
        if rank < 2:
            with pytest.raises(dcp.CheckpointException, match="process_group as group="):
                dcp.save({"n": 1}, storage_writer=StorageWriter(other), process_group=pair)
            dcp.save({"n": 1}, storage_writer=StorageWriter(other, group=pair), process_group=pair)
        return loaded.local_tensor()[:, 0].tolist()

    assert run_ranks(3, work) == [[1], [0, 1], [0, 0]]
    assert sk.open(path.with_name("pair")).world_size == 2


def in_boxes(boxes, fill):
    """Of a tensor of 6 by 4. Each box is an offset, a shape and a rank."""
    places = [
        ShardMetadata(list(offset), list(shape), f"rank:{rank}/cpu")
        for offset, shape, rank in boxes
    ]
    tensor = sharded_tensor.zeros(EnumerableShardingSpec(places), 6, 4)
    for shard in tensor.local_shards() if fill else ():
        shard.tensor.copy_(box_of(shard))
    return tensor


def box_of(shard):
    (row, column), (rows, columns) = shard.metadata.shard_offsets, shard.metadata.shard_sizes
    return torch.arange(1.0, 25).view(6, 4)[row : row + rows, column : column + columns]


@pytest.mark.parametrize("writer", [StorageWriter, dcp.FileSystemWriter])
def test_a_rank_may_have_several_shards_of_a_tensor_or_none(path, writer):
    diagonal = [((0, 0), (2, 1), 0), ((0, 1), (2, 3), 2), ((2, 0), (4, 1), 2), ((2, 1), (4, 3), 0)]
    rows = [((0, 0), (1, 4), 1), ((1, 0), (2, 4), 0), ((3, 0), (3, 4), 1)]

    def work(_):
        def state(first, second, fill):
            listed = [in_boxes(first, fill), in_boxes(second, fill)]
            return {"one": in_boxes(first, fill), "list": listed}

        dcp.save(state(diagonal, rows, True), storage_writer=writer(path))
        dcp.load(found := state(rows, diagonal, False), storage_reader=StorageReader(path))
        shards = [s for tensor in (found["one"], *found["list"]) for s in tensor.local_shards()]
        assert all(torch.equal(shard.tensor, box_of(shard)) for shard in shards)
        return len(shards)

    assert run_ranks(3, work) == [4, 4, 2]
    for name in ("one", "list/0", "list/1"):
        assert sk.open(path)[name][...].ravel().tolist() == list(range(1, 25))


@pytest.mark.parametrize("writer", [StorageWriter, dcp.FileSystemWriter])
def test_a_list_of_another_length_is_refused(path, writer):
    def load(length, **options):
        state = {"a": {"list": [torch.zeros(1) for _ in range(length)]}}
        dcp.load(state, storage_reader=StorageReader(path), **options)
        return [tensor.item() for tensor in state["a"]["list"]]

    dcp.save({"a": {"list": [torch.ones(1), torch.full((1,), 2.0)]}}, storage_writer=writer(path))
    assert load(0) == load(2) == [1, 2]
    with pytest.raises(dcp.CheckpointException, match="'a/list/1', past the end"):
        load(1)
    with pytest.raises(dcp.CheckpointException, match="lacks 'a/list/2'"):
        load(3)
    assert load(1, planner=dcp.DefaultLoadPlanner(allow_partial_load=True)) == [1]


def test_a_mistake_on_one_rank_reaches_all(path):
    class Own(dcp.DefaultLoadPlanner):
        def commit_tensor(self, item, tensor):
            tensor.zero_()

    def work(rank):
        state, odd = {"w": torch.ones(1)}, rank == 1
        for options, message in [
            ({"path": None}, "give the StorageWriter a path"),
            ({"threads": 0}, "threads must be"),
            ({"thread_count": 2}, "unexpected keyword argument 'thread_count'"),
            ({"local": True}, "the call is for 2 ranks"),
        ]:
            writer = StorageWriter(**{"path": path} | (options if odd else {}))
            with pytest.raises(dcp.CheckpointException, match=message):
                dcp.save(state, storage_writer=writer)
        dcp.save(state, storage_writer=StorageWriter(path))
        with pytest.raises(dcp.CheckpointException, match=r"would not call Own\.commit_tensor"):
            dcp.load(state, storage_reader=StorageReader(path), planner=Own() if odd else None)

    run_ranks(2, work)


def test_faults_are_loud(path):
    class Own(dcp.DefaultSavePlanner):
        def resolve_data(self, item):
            return torch.zeros(2)

    weights = torch.arange(5000.0)
    dcp.save({"w": weights, "unasked": 1}, storage_writer=StorageWriter(path))
    partial = {"w": torch.zeros(5000), "new": torch.ones(1)}
    lenient = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(partial, storage_reader=StorageReader(path), planner=lenient)
    assert bits(partial["w"]) == bits(weights) and partial["new"].item() == 1
    with pytest.raises(dcp.CheckpointException, match="lacks 'new'"):
        dcp.load(partial, storage_reader=StorageReader(path))
    with pytest.raises(dcp.CheckpointException, match="overwrite"):
        dcp.save({"w": weights}, storage_writer=StorageWriter(path))
    with pytest.raises(dcp.CheckpointException, match=r"would not call Own\.resolve_data"):
        dcp.save({"w": weights}, storage_writer=StorageWriter(path, overwrite=True), planner=Own())
    flip_bit(data_files(path)[0], 9000)
    with pytest.raises(dcp.CheckpointException, match="checksum"):
        dcp.load({"w": torch.zeros(5000)}, storage_reader=StorageReader(path))


@pytest.mark.parametrize("writer", [StorageWriter, dcp.FileSystemWriter])
def test_states_as_scripts_have_them(path, writer):
    def state(steps):
        torch.manual_seed(steps), np.random.seed(steps)
        model = torch.nn.Sequential(torch.nn.Linear(2, 2))
        optimizer = torch.optim.Adam(model.parameters())
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])
        for _ in range(steps):
            model(torch.ones(2)).sum().backward()
            optimizer.step(), scheduler.step()
        others = {"log": [{"loss": steps}], "array": np.arange(2) + steps}
        others |= {"numpy": np.random.get_state(), "scheduler": scheduler.state_dict()}
        return {**model.state_dict(), "optimizer": optimizer.state_dict(), **others}

    saved, found, expected = state(3), state(1), state(1)
    dcp.save(saved, storage_writer=writer(path))
    dcp.load(found, storage_reader=StorageReader(path))
    dcp.save(saved, checkpoint_id=path.with_name("theirs"))
    dcp.load(expected, checkpoint_id=path.with_name("theirs"))
    assert found.pop("scheduler") == saved["scheduler"]
    del expected["scheduler"]  # DCP's own reader adds the milestones again, as text.
    np.testing.assert_equal(
        tree_map_only(torch.Tensor, bits, found), tree_map_only(torch.Tensor, bits, expected)
    )

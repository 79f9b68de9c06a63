"""A reader written from docs/format.md alone, and that page's examples beside real files."""

import itertools
import json
import re

import numpy as np
import torch
import xxhash
from helpers import crash, data_files, run_ranks, state_at
from pages import block
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import shardkeep as sk


def parts_of(run):
    for i in range(run.get("count", 1)):
        offset, shape = list(run["offset"]), run["shape"]
        begin, end = run.get("range", (0, int(np.prod(shape))))
        if run.get("along") == "range":
            begin, end = begin + i * (end - begin), end + i * (end - begin)
        elif "along" in run:
            offset[run["along"]] += i * shape[run["along"]]
        box = tuple(slice(o, o + n) for o, n in zip(offset, shape, strict=True))
        yield run["rank"] + i * run.get("rank_step", 0), (*box, ...), begin, end


def read_by_the_specification(folder):
    digest = xxhash.xxh3_64_hexdigest
    text = (folder / "manifest.json").read_bytes()
    manifest = json.loads(text)
    assert manifest["checksum"] == digest(text[: text.rindex(b',"checksum"')])
    found, streams = {}, {}
    for rank in manifest["ranks"]:
        meta = (folder / rank["meta"]["name"]).read_bytes()
        for file in rank["data"]:
            data = (folder / file["name"]).read_bytes()
            blocks = [data[at : at + 65536] for at in range(0, file["size"], 65536)]
            table = np.array([xxhash.xxh3_64_intdigest(b) for b in blocks], "<u8").tobytes()
            assert meta.startswith(table) and digest(table) == file["digest"]
            meta = meta[len(table) :]
            streams[rank["rank"], int(file["name"].split(".")[2])] = data[file["header_size"] :]
        assert digest(meta) == rank["meta"]["digest"]
        found |= dict(map(json.loads, line.split(b"\t")) for line in meta.splitlines())
    text = (folder / manifest["ranks"][0]["index"]["name"]).read_bytes()
    assert digest(text) == manifest["ranks"][0]["index"]["digest"]
    index = json.loads(text)
    for family in (f for f in index["families"] if f["kind"] == "tensor"):
        for member in family["members"]:
            tensor = found[index["names"][member]] = np.zeros(family["shape"], family["dtype"])
            for rank, box, begin, end in (p for run in family["runs"] for p in parts_of(run)):
                stream = streams[rank, family["file"]]
                tensor[box].flat[begin:end] = np.frombuffer(stream, tensor.dtype, end - begin)
                streams[rank, family["file"]] = stream[(end - begin) * tensor.itemsize :]
    assert not any(streams.values())
    return found | {index["names"][a]: found[index["names"][o]] for a, o in index["ties"]}


def test_the_specification_is_enough_to_read_a_checkpoint(path):
    grid, large = np.arange(77).reshape(7, 11), np.arange(1_200_000, dtype=np.float32)

    def work(rank):
        state = {"large": large, "alias": large, "scalar": np.array(3, np.int8), "lr": (0.5, None)}
        for name, array in (("a", grid), ("b", -grid)):
            state[name] = sk.Shard(array[:, 4 * rank : 4 * rank + 4], grid.shape, (0, 4 * rank))
        state["flat"] = sk.FlatShard(np.arange(26 * rank, 26 * rank + 26), grid.shape, 26 * rank)
        with sk.Checkpointer(path) as ckpt:
            ckpt.save(5, state)

    run_ranks(3, work)
    found = read_by_the_specification(path / "step-000000005")
    assert found.pop("lr") == {"$tuple": [0.5, None]}
    expected = {"large": large, "alias": large, "scalar": 3, "a": grid, "b": -grid, "flat": grid}
    assert {name: np.array_equal(found[name], expected[name]) for name in found} == dict.fromkeys(
        expected, True
    )


def outline(value):
    """JSON with only the type of what depends on the job and its data."""
    if isinstance(value, list):
        return [outline(item) for item in value]
    if not isinstance(value, dict):
        return value
    varying = ("name", "digest", "checksum", "size", "attempt", "job", "number", "host", "process")
    return [(key, type(item) if key in varying else outline(item)) for key, item in value.items()]


def test_the_pages_folder_and_manifest(path):
    def work(rank):
        with sk.Checkpointer(path) as ckpt:
            ckpt.save(1200, {} if rank else {"w": np.ones(4)})

    run_ranks(2, work)
    name, *files = (line.split()[0] for line in block("docs/format.md", "the commit").lines)
    manifest = json.loads((path / name / "manifest.json").read_text())
    files = {file.replace("<attempt>", manifest["attempt"]).replace("<n>", "0") for file in files}
    assert files == {f.name for f in (path / name).iterdir() if "rank-00001" not in f.name}
    assert outline(manifest) == outline(json.loads(block("docs/format.md", '"world_size"').text))


def test_the_pages_index(path):
    def work(rank):
        mesh = init_device_mesh("cpu", (4,))
        a, b = (distribute_tensor(torch.rand(7, 4), mesh, [Shard(0)]) for _ in "ab")
        sk.save(path, {"model": {"a": a, "b": b, "alias": a}})

    run_ranks(4, work)
    found = json.loads(next(path.glob("index.*")).read_text())
    assert found == json.loads(block("docs/format.md", '"families"').text)


def test_the_pages_order_of_data(path):
    """Each element tells its family, its member and its part."""

    def work(rank):
        state = {}
        for member, family in itertools.product(range(2), range(2)):
            local = np.array([[family, member, part] for part in range(2)], f"i{2 - family}")
            boxes = [((rank + 2 * part, 0), (1, 3)) for part in range(2)]
            state[f"{member}{family}"] = sk.Shard(local, (4, 3), boxes=boxes)
        sk.save(path, state)

    run_ranks(2, work)
    loops = re.findall("for each .*?(family|member|part)", block("docs/format.md", "for each").text)
    expected = b""
    for numbers in itertools.product(range(2), repeat=3):
        at = dict(zip(loops, numbers, strict=True))
        expected += np.array(
            [at["family"], at["member"], at["part"]], f"i{2 - at['family']}"
        ).tobytes()
    assert data_files(path)[0].read_bytes()[4096:] == expected


def test_the_pages_generation(path):
    crash(path, [1])
    with sk.Checkpointer(path) as ckpt:
        ckpt.restore(state_at(0))
        found = json.loads((path / "generation.json").read_text())
    shown = json.loads(block("docs/format.md", '"inherited"').text)
    for generation in (found, shown):
        assert all(re.fullmatch(r"[0-9a-f]{12}-\d+", one) for one in generation["inherited"])
        generation["inherited"] = []
    assert outline(found) == outline(shown)

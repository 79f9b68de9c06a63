"""Sharding by hand and by mesh: any tiling saved and any other loaded equal the plain array."""

import itertools
import math
import random

import numpy as np
import pytest
import torch
from helpers import bits, cli, data_files, run_ranks
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import shardkeep as sk

PADDING = 99


def cut(array, box):
    return array[(*(slice(o, o + n) for o, n in zip(*box, strict=True)), ...)]


def shards_of(rng, shape, count):
    """Up to `count` shards that tile `shape`, each a list of boxes and the dim that joins them."""
    boxes = [((0,) * len(shape), shape)]
    fused = bool(shape) and count > 1 and rng.random() < 0.4
    if fused:  # Sections, each cut among all the shards, as a QKV weight is.
        dim = rng.randrange(len(shape))
        edges = [0, *sorted(rng.randint(0, shape[dim]) for _ in range(3 * count - 1)), shape[dim]]
        slabs = [
            (
                tuple(a * (d == dim) for d in range(len(shape))),
                (*shape[:dim], b - a, *shape[dim + 1 :]),
            )
            for a, b in itertools.pairwise(edges)
        ]
        return [(slabs[i::count], dim) for i in range(count)]
    while shape and len(boxes) < count:
        offset, size = map(list, boxes.pop(rng.randrange(len(boxes))))
        dim = rng.randrange(len(shape))
        low = rng.randint(0, size[dim])
        boxes.append((tuple(offset), (*size[:dim], low, *size[dim + 1 :])))
        offset[dim], size[dim] = offset[dim] + low, size[dim] - low
        boxes.append((tuple(offset), tuple(size)))
    return [([box], 0) for box in boxes]


def tiling(rng, array, size):
    """For each rank, its part of `array`: boxes, padded flat ranges, replicas, or nothing."""
    shards = shards_of(rng, array.shape, rng.randint(1, size))
    parts = []
    for number, (boxes, dim) in enumerate(shards):
        pieces = [cut(array, box) for box in boxes]
        local = np.concatenate(pieces, dim) if len(pieces) > 1 else pieces[0].copy()
        local = local.copy(order=rng.choice("CF"))
        shard = sk.Shard(local, array.shape, boxes=boxes, dim=dim)
        if len(boxes) == 1:
            shard = sk.Shard(local, global_shape=array.shape, offset=boxes[0][0])
        ranges = rng.randint(0, size - len(parts) - (len(shards) - number - 1))
        if ranges == 0:
            parts.append(shard)
            continue
        length = -(-local.size // ranges) + rng.randint(0, 3)
        flat = np.full(ranges * length, PADDING, array.dtype)
        flat[: local.size] = local.ravel()
        within = rng.choice([shard, boxes[0] if len(boxes) == 1 else shard])
        for i in range(ranges):
            piece = flat[i * length : (i + 1) * length]
            parts.append(sk.FlatShard(piece, array.shape, start=i * length, within=within))
    empty = sk.FlatShard(np.zeros(0, array.dtype), array.shape, start=0)
    parts += [rng.choice([None, empty, rng.choice(parts)]) for _ in range(size - len(parts))]
    rng.shuffle(parts)
    return parts


def random_arrays(seed):
    rng = random.Random(seed)
    shapes = [tuple(rng.randint(0, 9) for _ in range(rng.randint(0, 4))) for _ in range(150)]
    shapes += [(1201, 1003), (3, 500, 701), (1_500_001,)]
    generator = np.random.default_rng(seed)
    dtypes = itertools.cycle(["int32", "float64", "uint8", "complex128", "float16"])
    return [generator.integers(0, 98, shape).astype(next(dtypes)) for shape in shapes]


def random_state(seed, layout_seed, rank, size):
    rng = random.Random(layout_seed)
    parts = {f"t{i}": tiling(rng, array, size)[rank] for i, array in enumerate(random_arrays(seed))}
    return {"model": {name: part for name, part in parts.items() if part is not None}}


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("seed", "savers", "loaders"), [(1, 1, 4), (2, 3, 2), (3, 4, 5), (4, 6, 3)]
)
def test_any_tiling_loads_under_any_other(path, seed, savers, loaders):
    def save(rank):
        state = random_state(seed, seed, rank, savers)
        if seed % 2:
            sk.save(path, state)
        else:
            with sk.Checkpointer(path) as ckpt:
                ckpt.save(1, state)

    def load(rank):
        state = random_state(seed, 100 + seed, rank, loaders)
        expected = {name: bits(part.local) for name, part in state["model"].items()}
        for part in state["model"].values():
            part.local[...] = PADDING
        sk.load(path, state)
        return [name for name, part in state["model"].items() if bits(part.local) != expected[name]]

    run_ranks(savers, save)
    opened = sk.open(path)
    for i, array in enumerate(random_arrays(seed)):
        assert bits(opened[f"model/t{i}"][...]) == bits(array)
    assert run_ranks(loaders, load) == [[]] * loaders


def test_every_placement_on_a_mesh_agrees_with_pytorch(path):
    from torch.distributed.tensor.placement_types import _StridedShard  # Not in PyTorch 2.4.

    choices = [Replicate(), Shard(0), Shard(1)]
    placements = list(itertools.product(choices, choices))
    shapes = [(7, 5), (3, 1), (1, 8), (12, 12)]
    cases = [(shape, placement) for shape in shapes for placement in placements]
    cases += [
        ((12, 12), (_StridedShard(0, split_factor=f), Shard(d))) for f in (2, 3) for d in (0, 1)
    ]

    def whole(shape):
        return torch.arange(float(math.prod(shape))).reshape(shape)

    def work(_):
        mesh = DeviceMesh("cpu", [[3, 1], [0, 2]])  # Not in the order of the ranks.
        state = {
            str(i): distribute_tensor(whole(shape), mesh, placement, src_data_rank=None)
            for i, (shape, placement) in enumerate(cases)
        }
        sk.save(path, state)
        blank = {
            key: DTensor(torch.zeros_like(t.to_local()), t._spec, requires_grad=False)
            for key, t in state.items()
        }
        sk.load(path, blank)
        return [key for key in state if bits(blank[key].to_local()) != bits(state[key].to_local())]

    assert run_ranks(4, work) == [[]] * 4
    opened = sk.open(path)
    for i, (shape, placement) in enumerate(cases):
        assert bits(opened[str(i)][...]) == bits(whole(shape)), (shape, placement)


def test_fsdp_over_uneven_tensor_parallelism(path):
    def work(_):
        mesh = init_device_mesh("cpu", (4, 2), mesh_dim_names=("dp", "tp"))
        model = torch.nn.ParameterList(
            distribute_tensor(torch.arange(rows * 2.0).reshape(rows, 2), mesh["tp"], [Shard(0)])
            for rows in range(2, 20)
        )
        fully_shard(holder := torch.nn.Sequential(model), mesh=mesh["dp"])
        sk.save(path, {"model": holder})

    run_ranks(8, work)
    for rows, tensor in zip(range(2, 20), sk.open(path).values(), strict=True):
        assert tensor[...].ravel().tolist() == list(range(rows * 2))


def test_a_rank_outside_the_mesh_holds_nothing_and_partial_sums_are_refused(path):
    def work(_):
        mesh = DeviceMesh("cpu", [0, 2])
        sk.save(path, {"w": distribute_tensor(torch.arange(5.0), mesh, [Shard(0)])})
        partial = DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (3,)), [Partial()])
        with pytest.raises(sk.Error, match=r"'p' has the placement Partial"):
            sk.save(path, {"p": partial}, overwrite=True)

    run_ranks(3, work)
    assert sk.open(path)["w"][:].tolist() == [0, 1, 2, 3, 4]


def test_fused_qkv_with_fewer_kv_heads_than_ranks_and_its_optimizer(path):
    """8 rows of queries, then 2 heads of keys and 2 of values, of 2 rows each."""

    def job(rank, size, full):
        head, rows = rank * 2 // size, 8 // size
        spans = [(rank * rows, rows), (8 + 2 * head, 2), (12 + 2 * head, 2)]
        local = torch.cat([full[a : a + n] for a, n in spans]).requires_grad_()
        shard = sk.Shard(local, (16, 3), boxes=[((a, 0), (n, 3)) for a, n in spans])
        return local, {"model": {"qkv": shard}, "optimizer": torch.optim.Adam([local], lr=0)}

    full = torch.arange(48.0).reshape(16, 3)

    def save(rank):
        local, state = job(rank, 4, full)
        local.grad = local.detach().clone()
        state["optimizer"].step()
        sk.save(path, state)

    def load(rank):
        local, state = job(rank, 2, torch.zeros(16, 3))
        sk.load(path, state)
        expected = job(rank, 2, full)[0]
        assert bits(local) == bits(expected)
        assert torch.allclose(state["optimizer"].state[local]["exp_avg"], expected / 10)

    run_ranks(4, save)
    assert bits(sk.open(path)["model/qkv"][...]) == bits(full)
    run_ranks(2, load)


def test_twelve_ranks_are_ordered_by_number_and_a_lost_file_is_named_by_rank(path):
    def work(rank):
        sk.save(path, {"w": sk.FlatShard(np.arange(rank * 5, rank * 5 + 5), (3, 19), rank * 5)})

    run_ranks(12, work)
    assert sk.open(path)["w"][...].ravel().tolist() == list(range(57))
    data_files(path)[10].unlink()
    with pytest.raises(sk.Error, match=r"the data of rank 10\) is missing"):
        sk.open(path)["w"][...]
    assert "rank 10" in cli("verify", path, status=1)

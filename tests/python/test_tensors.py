"""Every dtype, shape and stride, and casts as PyTorch makes them."""

import itertools
import logging

import ml_dtypes
import numpy as np
import pytest
import safetensors
import torch
from helpers import bits, cli, data_files, python, run_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import shardkeep as sk

FLOATS = ["float64", "float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e4m3fnuz"]
FLOATS += ["float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]
DTYPES = [*FLOATS, "bool", "complex64", "complex128"]
DTYPES += [f"{sign}int{width}" for sign in ("", "u") for width in (8, 16, 32, 64)]


def noise(name, shape):
    dtype = getattr(torch, name)
    count = int(np.prod(shape))
    raw = torch.randint(0, 2 if name == "bool" else 256, ((count + 1) * dtype.itemsize,))
    return raw.to(torch.uint8).view(dtype)[:count].reshape(shape)


def save_by_slot(path, state):
    with sk.Checkpointer(path) as ckpt:
        ckpt.save(1, state)


both_ways = pytest.mark.parametrize("save", [sk.save, save_by_slot])


@both_ways
def test_every_dtype_and_shape_comes_back_bit_for_bit(path, save):
    torch.manual_seed(0)
    shapes = [(), (0,), (3, 0, 2), (1,), (5, 7), (2, 1, 3, 1, 2, 2, 1, 1, 2), (70001,)]
    state = {f"{name}{shape}": noise(name, shape) for name in DTYPES for shape in shapes}
    save(path, state)
    as_torch = {key: torch.empty_like(tensor) for key, tensor in state.items()}
    as_numpy = {key: np.empty(t.shape, bits(t)[0]) for key, t in state.items()}
    sk.load(path, as_torch)
    sk.load(path, as_numpy)
    opened = sk.open(path)
    for key, tensor in state.items():
        assert bits(tensor) == bits(as_torch[key]) == bits(as_numpy[key]) == bits(opened[key][...])


def test_the_reference_library_reads_every_dtype_from_data_files_and_exports(path, tmp_path):
    state = {name: noise(name, (5, 3)) for name in DTYPES} | {"scalar": noise("int64", ())}
    sk.save(path, state)
    cli("convert", path, tmp_path / "all.safetensors")
    state["complex128"] = torch.view_as_real(state["complex128"])
    for file in [*data_files(path), tmp_path / "all.safetensors"]:
        raw = dict(safetensors.deserialize(file.read_bytes()))
        assert {k: (tuple(v["shape"]), bytes(v["data"])) for k, v in raw.items()} == {
            key: bits(tensor)[1:] for key, tensor in state.items()
        }
        with safetensors.safe_open(file, "pt") as opened:
            for key in state:
                assert bits(opened.get_tensor(key)) == bits(state[key])
    cli("diff", path, tmp_path / "all.safetensors")


VIEWS = {
    "transposed": lambda t: t.permute(2, 0, 1),
    "stepped": lambda t: t[1::2, :, ::3],
    "column": lambda t: t[:, :, 5],
    "offset": lambda t: t[3:],
    "conjugate": lambda t: t.conj(),
    "negative": lambda t: t.conj().imag,
}


@both_ways
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_are_saved_by_value_and_filled_in_place(path, save, view):
    source = torch.randn(40, 50, 60, dtype=torch.complex64)
    save(path, {"w": view(source)})
    assert bits(sk.open(path)["w"][...]) == bits(view(source))
    target, expected = torch.zeros_like(source), torch.zeros_like(source)
    view(expected).copy_(view(source))
    sk.load(path, {"w": view(target)})
    assert bits(target) == bits(expected)


@both_ways
def test_numpy_views_of_every_kind(path, save):
    base = np.arange(120_000, dtype=np.int32).reshape(300, 400)
    unaligned = np.frombuffer(bytearray(801), np.float64, offset=1)
    unaligned[:] = range(100)
    state = {
        "reversed": base[::-1, ::-2],
        "fortran": np.asfortranarray(base),
        "broadcast": np.broadcast_to(base[0], (50, 400)),
        "windows": np.lib.stride_tricks.sliding_window_view(base[0], 7),
        "big_endian": base.astype(">i4"),
        "unaligned": unaligned,
        "bf16": base.astype(ml_dtypes.bfloat16).T,
    }
    save(path, state)
    loaded = {key: np.zeros(a.shape, a.dtype, order="F")[::-1] for key, a in state.items()}
    sk.load(path, loaded)
    for key, array in state.items():
        assert np.array_equal(loaded[key], array), key


def hard_cases(name):
    """Every value of a narrow type. For wide ones, those at which narrower types round."""
    dtype = getattr(torch, name)
    if dtype.itemsize <= 2:
        codes = torch.arange(256**dtype.itemsize)
        return codes.to(torch.uint8 if dtype.itemsize == 1 else torch.int16).view(dtype)
    low = torch.tensor([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    floats = (torch.arange(65536)[:, None] << 16 | low).to(torch.int32).view(torch.float32).ravel()
    if name == "float32":
        return floats
    return torch.cat([floats.double(), floats.double() * (1 + 2**-30), noise(name, (9999,))])


@pytest.mark.parametrize("source", FLOATS)
def test_casts_round_as_pytorch_does(path, source):
    values = hard_cases(source)
    sk.save(path, {"w": values})
    for target in FLOATS:
        expected = values.to(getattr(torch, target))
        found = torch.empty_like(expected)
        sk.load(path, {"w": found})
        # Which NaN it is differs even among PyTorch's own code paths.
        nan = expected.double().isnan()
        assert torch.equal(found.double().isnan(), nan), target
        assert bits(found.double()[~nan]) == bits(expected.double()[~nan]), target


def test_only_narrowing_casts_are_logged(path, caplog):
    sk.save(path, {"w": torch.ones(3, dtype=torch.float16)})
    for dtype, logged in [(torch.float32, False), (torch.float16, False), (torch.bfloat16, True)]:
        caplog.clear()
        with caplog.at_level(logging.WARNING):
            sk.load(path, {"w": torch.zeros(3, dtype=dtype)})
        assert ("'w' (float16 to bfloat16)" in caplog.text) == logged == bool(caplog.records)


def test_no_cast_but_float_to_float(path):
    names = ["float32", "int32", "int64", "bool", "complex64", "complex128"]
    sk.save(path, {name: np.ones(2, name) for name in names})
    for stored, wanted in itertools.permutations(names, 2):
        with pytest.raises(sk.Error, match=f"{stored} in the checkpoint, but {wanted}"):
            sk.load(path, {stored: np.zeros(2, wanted)}, strict=False)


def freed():
    tensor = torch.ones(4)[1:]
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.eye(3).to_sparse(), "sparse"),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "nested"),
        (lambda: torch.empty(3, device="meta"), "meta device"),
        (lambda: torch.nn.LazyLinear(3), "lazy module"),
        (lambda: torch.empty(3, dtype=torch.uint4), "not supported"),
        (lambda: np.array(["a"]), "not supported"),
        (lambda: np.array([None]), "not supported"),
        (lambda: np.ma.array([1.0]), "masked"),
        (freed, "no memory"),
    ],
)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_what_cannot_be_saved_is_named(path, make, cause):
    with pytest.raises(sk.Error, match=f"'odd.*{cause}"):
        sk.save(path, {"odd": make()})
    assert not path.exists()


def test_what_cannot_be_filled_is_named(path):
    sk.save(path, {"w": np.ones((2, 3), np.float32)})
    with pytest.raises(sk.Error, match=r"'w'.*expanded"):
        sk.load(path, {"w": torch.zeros(3).expand(2, 3)})
    with pytest.raises(sk.Error, match=r"'w'.*read-only"):
        sk.load(path, {"w": np.broadcast_to(np.zeros((2, 3), np.float32), (2, 3))})


def test_portable_kernels_write_what_the_fast_ones_read_and_no_framework_is_needed(path):
    code = """if True:
        import sys, numpy as np, shardkeep as sk
        with sk.Checkpointer(sys.argv[1]) as ckpt:
            ckpt.save(1, {"w": np.arange(100_000), "rng": sk.RNG()})
        print(sk._core.kernels(), "torch" in sys.modules)"""
    assert python(code, path, env={"SHARDKEEP_KERNELS": "portable"}) == "portable False\n"
    assert np.array_equal(sk.open(path)["w"], np.arange(100_000))


def save_ties_among_others(_, path):
    meshes = [init_device_mesh("cpu", (1,) * axes) for axes in (1, 2, 3)]

    def spread(*placements):
        return DTensor.from_local(torch.ones(2, 3), meshes[len(placements) - 1], placements)

    makers = [lambda: torch.ones(2, 3), lambda: torch.ones(3, 2).T, lambda: torch.ones(2, 3) * 1j]
    makers += [lambda: spread(Shard(0)), lambda: spread(Replicate())]
    makers += [lambda: spread(Shard(0), Shard(1)), lambda: spread(*[Replicate()] * 3)]
    state = {}
    for number, (make, other) in enumerate(itertools.product(makers, repeat=2)):
        tied = make()
        state[f"{number}"] = {"alone": {"first": tied}, "among": {"other": other(), "same": tied}}
    sk.save(path, state)
    return len(state)


def test_a_tie_is_kept_whatever_its_neighbours_are(path):
    [count] = run_ranks(1, save_ties_among_others, path)
    ties = [line.split() for line in cli("inspect", path).splitlines() if "tied to" in line]
    assert [(words[0], words[-1]) for words in ties] == [
        (f"{number}/among/same", f"{number}/alone/first") for number in range(count)
    ]

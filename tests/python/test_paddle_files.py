"""Against the real paddle.save, save_state_dict and load_state_dict."""

import numpy as np
import pytest
from foreign import contents
from helpers import bits, cli, differing
from paddlenlp_jobs import exact, job, stored

import shardkeep as sk

pytestmark = pytest.mark.heavy
RANDOM = np.random.default_rng(0)
ARRAYS = {
    "a": RANDOM.random((7, 10), np.float32),
    "b": RANDOM.random((4, 3, 5), np.float32),
    "c": RANDOM.integers(0, 2**40, 9),
}


def under(key, state):
    return {name: value for name, value in state.items() if name.startswith(key)}


@pytest.mark.parametrize(
    ("protocol", "kind", "dtype"),
    [
        (4, "AdamW", "float32"),
        (4, "AdamW", "bfloat16"),
        (2, "AdamW", "float16"),
        (3, "Momentum", "float32"),
        (4, "RMSProp", "float32"),
    ],
)
def test_paddle_save(tmp_path, caplog, protocol, kind, dtype):
    state = exact(job("save_pickles", tmp_path, protocol, kind=kind, dtype=dtype))
    for source in ("pair", "pair/net.pdopt", "all.ckpt"):
        assert not differing(stored(tmp_path / source), state), source
        cli("verify", tmp_path / source)
    values = sk.open(tmp_path / "all.ckpt").plain_values()
    assert (values["epoch"], values["scheduler/last_epoch"]) == (4, 3)
    weights = sk.open(tmp_path / "pair/net.pdparams")
    assert weights["model/up.weight"].dtype.name == dtype
    if kind == "AdamW":
        assert sk.open(tmp_path / "pair")["optimizer/up.weight/step"][...] == 3
    assert not caplog.text

    alone = stored(tmp_path / "alone.pdopt")
    assert "static names" in caplog.text
    assert set(under("optimizer/up.weight", state).values()) <= set(alone.values())


@pytest.mark.parametrize("protocol", [2, 4])
def test_tensors_of_every_dtype_anywhere_in_a_state(tmp_path, protocol):
    kinds = "bool int8 uint8 int16 int32 int64 float16 uint16 float32 float64 complex64 complex128"
    arrays = {kind: (RANDOM.random((3, 4)) * 99).astype(kind) for kind in kinds.split()}
    arrays |= {"scalar": np.array(1.5, np.float32), "empty": np.zeros((0, 3), np.float32)}
    job("save_tensors", tmp_path / "state.pd", arrays, protocol)
    expected = {f"some/{name}": array for name, array in arrays.items()}
    expected |= {"some/dense": arrays["bool"], "list/0": arrays["bool"]}
    assert not differing(contents(tmp_path / "state.pd"), exact(expected))


@pytest.mark.smoke("paddle")
@pytest.mark.parametrize(
    ("mesh", "dims", "options"),
    [
        ([0, 1, 2], {"a": [0], "b": [2], "c": [None]}, {}),
        ([[0, 1], [2, 3]], {"a": [1, 0], "b": [None, 1], "c": [0, None]}, {}),
        ([0, 1], {"a": [1], "b": [0], "c": [0]}, {"safetensors": True}),
    ],
)
def test_a_distributed_checkpoint(path, mesh, dims, options):
    ranks = np.size(mesh)
    job("save_on_mesh", path, ARRAYS, mesh, dims, ranks=ranks, **options)
    assert contents(path) == {f"model/{name}": bits(array) for name, array in ARRAYS.items()}
    cli("verify", path)
    last = max(path.glob("*_0.*"))
    last.unlink()
    assert last.name in cli("verify", path, status=1)


def test_flattened_ranges(path):
    job("save_flat_ranges", path, ARRAYS["a"], [0, 13, 64, 70], ranks=3)
    assert contents(path) == {"model/w": bits(ARRAYS["a"])}


def test_metadata_that_paddle_has_kept_from_an_earlier_save_is_refused(path):
    job("save_on_mesh", path, ARRAYS, [0, 1], dict.fromkeys("abc", (0,)), ranks=2)
    other = {"a": ARRAYS["a"] + 1}
    job("save_on_mesh", path, other, [0, 1], {"a": [1]}, ranks=2)
    assert "the metadata is of another" in cli("inspect", path, status=2)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_optimizer_in_a_distributed_checkpoint_and_back(path, tmp_path, sharded, dtype):
    state = exact(job("save_distributed", path, sharded, dtype=dtype))
    assert not differing(stored(path), state)
    cli("convert", path, tmp_path / "native")
    limit = ("--max-shard-size", "3KB") if sharded else ()
    cli("convert", tmp_path / "native", tmp_path / "ours", "--to", "paddle-dist", *limit)
    assert not differing(stored(tmp_path / "ours"), state)
    assert not differing(exact(job("load_distributed", tmp_path / "ours", dtype=dtype)), state)

"""A framework that plugs in through the public API alone.

Each rank is a new interpreter that imports this file, which therefore imports no real framework.
"""

import ctypes
import json
import os
import random
import re
import subprocess
import sys
import types
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import shardkeep as sk
from shardkeep import adapters

HERE = Path(__file__).parent
ROWS = 7  # Neither 2 nor 3 ranks divide them.

# The framework

toy = types.SimpleNamespace(group=None, generator=random.Random())


@dataclass(frozen=True)
class Array:
    """Immutable, and cut into rows over the ranks."""

    rows: np.ndarray
    first: int
    shape: tuple

    @classmethod
    def of(cls, whole):
        rank, size = (toy.group.rank, toy.group.size) if toy.group else (0, 1)
        first, end = (len(whole) * r // size for r in (rank, rank + 1))
        return cls(whole[first:end].copy(), first, whole.shape)

    def __post_init__(self):
        self.rows.flags.writeable = False

    def __add__(self, number):
        return Array(self.rows + number, self.first, self.shape)


class Buffer:
    """Mutable, and not made of numpy's memory."""

    def __init__(self, *numbers):
        self.data, self.shape = (ctypes.c_int32 * len(numbers))(*numbers), (len(numbers),)


@dataclass(frozen=True)
class Precision:
    bits: int


@dataclass
class Model:
    weights: dict


class FileGroup(adapters.ProcessGroup):
    def __init__(self, folder, rank, size):
        self.folder, self.rank, self.size, self.sums = Path(folder), rank, size, 0

    def sum(self, words, phase, timeout):
        self.sums += 1
        files = [self.folder / f"{self.sums}-{rank}" for rank in range(self.size)]
        (partial := self.folder / f"partial-{self.rank}").write_bytes(words)
        partial.rename(files[self.rank])
        if not any(all(map(Path.exists, files)) for _ in adapters.polls(timeout)):
            raise adapters.TimedOutError(f"a rank did not arrive at {phase}")
        words[:] = sum(np.fromfile(file, "uint64") for file in files).tobytes()


# Its adapter


class ArrayHandler(adapters.Handler):
    def save(self, context, name, array, scope):
        context.tensor(name, sk.Shard(array.rows, array.shape, (array.first, 0)), scope)

    def load(self, context, name, array, scope, mode):
        shard = sk.Shard(np.empty_like(array.rows), array.shape, (array.first, 0))
        filled = context.fill(name, shard, scope)
        return lambda: Array(filled().local, array.first, array.shape)


class BufferHandler(adapters.TensorHandler):
    def add(self, context, names, tensors, scope, part):
        for name, one in zip(names, tensors, strict=True):
            address = ctypes.addressof(one.data)
            memory = adapters.Memory("toy", address, "int32", one.shape, (4,), part)
            context.add_memory(name, scope, memory)


class ModelHandler(adapters.Handler):
    def save(self, context, name, model, scope):
        context.mark_model(name)
        context.visit(name, model.weights, scope)

    def load(self, context, name, model, scope, mode):
        context.mark_model(name)
        weights = context.visit(name, model.weights, scope, mode)
        return lambda: setattr(model, "weights", weights())


class Toy(adapters.Framework, adapters.Generators, adapters.ValueCodec):
    def handler_for(self, cls):
        return {Array: ArrayHandler(), Buffer: BufferHandler(), Model: ModelHandler()}.get(cls)

    def allocate(self, entry):
        return Buffer(*[0] * entry.shape[0]) if entry.type == "toy" else None

    def job(self):
        return toy.group and adapters.Job(toy.group.rank, toy.group.size)

    def process_group(self, group):
        return toy.group

    def generators(self):
        return self

    def capture(self):
        return {"toy": toy.generator.getstate()}

    def restore(self, state):
        toy.generator.setstate(state["toy"])

    def seed(self, number):
        toy.generator.seed(number)

    def value_codec(self):
        return self

    def encode(self, value):
        return ["precision", value.bits] if type(value) is Precision else None

    def decode(self, parts):
        return Precision(parts[1])


# A job in it

START = np.arange(ROWS * 2.0).reshape(ROWS, 2)


def train(run, meeting, rank, size, last_step, poisoned_step):
    """Prints what it has restored, and the next random number after each step."""
    adapters.register_framework("toy", Toy())
    toy.group = FileGroup(meeting, rank, size)
    toy.generator.seed(os.urandom(8))
    model, counts = Model({"w": Array.of(START)}), Buffer(0, 0)
    state = {"model": model, "history": [Array.of(START * 0)], "counts": counts}
    state |= {"precision": Precision(0), "rng": sk.RNG()}
    with sk.Checkpointer(run, timeout=200) as ckpt:
        done = ckpt.restore(state)
        report = {
            "step": done,
            "w": model.weights["w"].rows.tolist(),
            "history": state["history"][0].rows.tolist(),
            "counts": list(counts.data),
            "bits": state["precision"].bits,
            "drawn": toy.generator.random(),
        }
        for step in range((done or 0) + 1, last_step + 1):
            state["history"][0] = model.weights["w"]
            model.weights["w"] += np.nan if step == poisoned_step else step
            counts.data[step % 2] += step
            state["precision"] = Precision(8 * step)
            ckpt.save(step, state)
    assert "torch" not in sys.modules
    print(json.dumps(report | {"next": toy.generator.random()}))


def start(code, *paths, cwd=None):
    search = os.pathsep.join(map(str, (HERE, *paths)))
    return subprocess.Popen(
        [sys.executable, "-c", code],
        env=os.environ | {"PYTHONPATH": search},
        cwd=cwd,
        stdout=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    output, _ = process.communicate()
    assert process.returncode == 0
    return output


def job(run, size, last_step, poisoned_step=None):
    meeting = run.with_name(f"meeting-{len(list(run.parent.iterdir()))}")
    meeting.mkdir()
    calls = [(str(run), str(meeting), rank, size, last_step, poisoned_step) for rank in range(size)]
    ranks = [start(f"import test_adapters; test_adapters.train{call}") for call in calls]
    return [json.loads(output_of(rank)) for rank in ranks]


def test_it_saves_on_two_ranks_and_resumes_on_three(path):
    first = job(path, 2, last_step=3)
    assert [rank["step"] for rank in first] == [None, None]
    assert sk.open(path)["model/w"][:].tolist() == (START + 6).tolist()

    same = job(path, 2, last_step=3)
    assert [rank["drawn"] for rank in same] == [rank["next"] for rank in first]

    more = job(path, 3, last_step=4)
    assert [len(rank["w"]) for rank in more] == [2, 2, 3]
    assert [row for rank in more for row in rank["w"]] == (START + 6).tolist()
    assert [row for rank in more for row in rank["history"]] == (START + 3).tolist()
    assert [(rank["step"], rank["counts"], rank["bits"]) for rank in more] == [(3, [2, 4], 24)] * 3
    assert len({rank["drawn"] for rank in more}) == 3
    assert sk.open(path)["model/w"][:].tolist() == (START + 10).tolist()


def test_its_model_goes_back_to_the_last_finite_step(path):
    job(path, 1, last_step=2, poisoned_step=2)
    (resumed,) = job(path, 1, last_step=0)
    assert (resumed["step"], resumed["w"]) == (1, (START + 1).tolist())


def install(folder, target, adapter):
    """A package with the module `toy`, and an entry point for it."""
    (info := folder / "toy_plugin-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: toy-plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[shardkeep.adapters]\ntoy = {target}\n")
    (folder / "toy.py").write_text("")
    (folder / "toy_plugin.py").write_text(adapter)


def test_an_entry_point_is_loaded_once_its_framework_is_imported(tmp_path):
    install(tmp_path, "toy_plugin:Toy", "from test_adapters import Toy")
    code = """if True:
        import sys, shardkeep as sk
        sk.save("plain", {"a": 1, "rng": sk.RNG()})
        assert "toy_plugin" not in sys.modules
        import toy
        from test_adapters import Buffer, Precision
        sk.save("own", {"buffer": Buffer(3, 4), "precision": Precision(16)})
        sk.load("own", state := {"buffer": None, "precision": None})
        print(list(state["buffer"].data), state["precision"], "torch" in sys.modules)
    """
    assert output_of(start(code, tmp_path, cwd=tmp_path)) == "[3, 4] Precision(bits=16) False\n"
    code = """if True:
        import pytest, shardkeep as sk
        print(sk.open("own").plain_values())
        with pytest.raises(sk.InvalidError, match="'precision' is a precision of toy; import toy"):
            sk.load("own", {"precision": None})
    """
    assert output_of(start(code, tmp_path, cwd=tmp_path)) == "{'precision': 16}\n"
    with pytest.raises(sk.InvalidError, match=r"'precision'.*no adapter is registered.*toy"):
        sk.load(tmp_path / "own", {"precision": None})


@pytest.mark.parametrize(
    ("adapter", "cause"),
    [("import nowhere", "No module named 'nowhere'"), ("Toy = 5", "not a shardkeep.adapters")],
)
def test_a_broken_entry_point_is_named(tmp_path, adapter, cause):
    install(tmp_path, "toy_plugin:Toy", adapter)
    code = """if True:
        import shardkeep as sk
        sk.save("unaffected", {"a": 1})
        import toy
        try:
            sk.save("refused", {"a": 1})
        except sk.InvalidError as error:
            print(error)
    """
    message = output_of(start(code, tmp_path, cwd=tmp_path))
    assert "toy = toy_plugin:Toy, from an entry point of toy-plugin" in message
    assert cause in message


def test_names_that_would_be_misread_are_refused(tmp_path):
    code = """if True:
        import pytest, shardkeep as sk
        from test_adapters import Precision, Toy
        sk.adapters.register_framework("set", Toy())
        with pytest.raises(sk.InvalidError, match="cannot be named 'set'"):
            sk.save("tag", {"precision": Precision(8)})
        sk.adapters.register_framework("other", Toy())
        with pytest.raises(sk.InvalidError, match=r"two adapters .* under the key 'toy'"):
            sk.save("key", {"rng": sk.RNG()})
    """
    output_of(start(code, cwd=tmp_path))


@pytest.fixture
def saved(path):
    adapters.register_handler(Array, ArrayHandler())
    sk.save(path, {"0": Array.of(START), "in": {"0": Array.of(START)}, "list": [Array.of(START)]})
    return path


def test_a_new_object_replaces_the_old_one_only_if_it_was_loaded(saved):
    old = Array.of(START * 0)
    state = {"0": old, "in": (old,), "other": old}
    assert sk.load(saved, state, strict=False).missing == ["other"]
    assert state["0"].rows.tolist() == state["in"][0].rows.tolist() == START.tolist()
    assert state["other"] is old and not old.rows.any()
    sk.load(saved, state := {"0": old, "in": [old]}, only="0")
    assert state["0"] is not old and state["in"][0] is old


def test_a_container_that_cannot_take_the_new_object_is_an_error(saved):
    old = Array.of(START * 0)
    with pytest.raises(sk.InvalidError, match="is a tuple and cannot be changed"):
        sk.load(saved, (old,))
    with pytest.raises(sk.InvalidError, match="mappingproxy cannot be filled"):
        sk.load(saved, {"in": types.MappingProxyType({"0": old})})
    with pytest.raises(sk.InvalidError, match=r"'list'.*Put them there to be filled"):
        sk.load(saved, {"list": []})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: adapters.register_framework("a b", Toy()), "letters, digits"),
        (lambda: adapters.register_framework("toy", Toy), "an instance of Framework"),
        (lambda: adapters.register_handler(Array, ArrayHandler), "an instance of Handler"),
        (lambda: adapters.register_handler(dict, ArrayHandler()), "dict cannot be registered"),
    ],
)
def test_a_wrong_registration_is_refused(call, message):
    with pytest.raises(sk.InvalidError, match=message):
        call()


def test_the_page_on_adapters_runs(tmp_path):
    page = (HERE.parents[1] / "docs/adapters.md").read_text()
    script = "".join(re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE))
    output_of(start(script, cwd=tmp_path))
    assert sk.open(tmp_path / "vector").world_size == 2

"""Runs a test of Paddle's on a GPU, and on the stand-in for one in stand_in_cuda.cpp.

The stand-in runs Shardkeep's own kernels: their PTX is turned into C++, line by line.
"""

import ctypes
import functools
import hashlib
import importlib.util
import os
import pickle
import re
import runpy
import subprocess
import sys
import tempfile
from importlib.metadata import distributions
from pathlib import Path

import paddle_ranks
import pytest
from paddle_ranks import notices, paddle

import shardkeep as sk

NAME = "standin"
_SOURCE = Path(__file__).with_suffix(".cpp")
_KERNELS = Path(sk.__file__).parent / "_frameworks/paddle/kernels.py"
_HAS_GPU = Path("/dev/nvidiactl").exists() and any(distributions(name="paddlepaddle-gpu"))
needs_gpu = pytest.mark.skipif(not _HAS_GPU, reason="needs a GPU, and Paddle's build for one")
anywhere = pytest.mark.parametrize("device", [NAME, pytest.param("gpu", marks=needs_gpu)])

_REGISTERS = {"pred": "bool", "b16": "u16", "b32": "u32", "b64": "u64"}
# By their opcodes without the type, which is T. An operand in brackets is a sum.
_INSTRUCTIONS = {
    "mov": "{0} = T({1})",
    "cvt.u64": "{0} = u64(T({1}))",
    "cvt.s64": "{0} = s64(T({1}))",
    "add": "{0} = T({1} + {2})",
    "div": "{0} = T({1}) / T({2})",
    "rem": "{0} = T({1}) % T({2})",
    "mul.lo": "{0} = T({1} * {2})",
    "mul.wide": "{0} = u64(T({1})) * T({2})",
    "mad.lo": "{0} = T({1} * {2} + {3})",
    "mad.wide": "{0} = u64(T({1})) * T({2}) + {3}",
    "setp.ne": "{0} = T({1}) != T({2})",
    "setp.ge": "{0} = T({1}) >= T({2})",
    "setp.lt": "{0} = T({1}) < T({2})",
    "selp": "{0} = {3} ? {1} : {2}",
    "ld.param": "{0} = *reinterpret_cast<const T*>({1})",
    "ld": "{0} = element<T>({1})",
    "st": "element<T>({0}) = {1}",
    "red.add": "element<T>({0}) += {1}",
    "bra": "goto {0}",
    "ret": "return",
}


def _statement(line):
    line = re.sub(r"%(\w+)\.([xy])", r"thread.\1_\2", line).replace("%", "r_")
    if found := re.fullmatch(r"\.reg \.(\w+) (.*);", line):
        return f"{_REGISTERS[found[1]]} {found[2]};"
    if not line.endswith(";"):  # A label, or nothing.
        return line
    parts = re.fullmatch(r"(?:@(\w+) )?([\w.]+?)(?:\.([usb]\d+))?(?: (.*))?;", line)
    guard, opcode, kind, operands = parts.groups("")
    work = _INSTRUCTIONS[opcode].format(*re.sub(r"[][]", "", operands).split(", "))
    return f"if ({guard or 'true'}) {{ using T = {kind.replace('b', 'u') or 'void'}; {work}; }}"


def _as_cpp(ptx):
    entries = []
    for name, listed, body in re.findall(r"\.entry (\w+)\((.*?)\)\n{(.*?)}", ptx, re.DOTALL):
        parameters = re.findall(r"\.[ub](\d+) (\w+)(?:\[(\d+)])?", listed)
        sizes = ", ".join(str(int(bits) // 8 * int(count or 1)) for bits, _, count in parameters)
        lines = [f"u64 {own[1]} = u64(given[{at}].data());" for at, own in enumerate(parameters)]
        lines += map(_statement, map(str.strip, body.splitlines()))
        function = "[](Thread thread, const std::vector<std::string>& given)"
        entries.append(f'{{"{name}", {{{function} {{{os.linesep.join(lines)}}}, {{{sizes}}}}}}}')
    return f"const std::map<std::string, Kernel> kernels = {{{', '.join(entries)}}};"


@functools.cache
def _library():
    """Builds it, unless an earlier test has. That must not import Paddle, which would load it."""
    kernels = _as_cpp(runpy.run_path(_KERNELS)["PTX"])
    headers = Path(importlib.util.find_spec("paddle").origin).with_name("include")
    version = hashlib.sha256(_SOURCE.read_bytes() + kernels.encode()).hexdigest()[:16]
    folder = Path(__file__).parents[2] / "build" / f"stand-in-cuda-{version}"
    if not (library := folder / "stand_in.so").exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as own:
            Path(own, "kernels.inc").write_text(kernels)
            flags = ["-std=c++20", "-O2", "-shared", "-fPIC", "-I", headers]
            subprocess.run(["g++", *flags, "-I", own, _SOURCE, "-o", f"{own}/made"], check=True)
            Path(own, "made").replace(library)
    return library


class StandIn:
    """Its attributes are the library's counts and switches."""

    def __init__(self):
        from shardkeep._frameworks.paddle import devices

        devices.DRIVERS[NAME] = str(_library())
        vars(self)["_library"] = ctypes.CDLL(_library())

    def __getattr__(self, name):
        return ctypes.c_int64.in_dll(self._library, name).value

    def __setattr__(self, name, value):
        ctypes.c_int64.in_dll(self._library, name).value = value

    def fill_later(self, tensor, byte):
        """Queues that on the current stream."""
        words = map(ctypes.c_uint64, (tensor.data_ptr(), byte, tensor.size * tensor.element_size()))
        self._library.fill_later(paddle.device.current_stream(), *words)


def apart(test):
    """Has the test run in a new process, with a network of its own and without PyTorch."""
    if "PADDLE_RANKS_SERVER" in os.environ:
        return test

    @functools.wraps(test)
    def start(**arguments):
        done = subprocess.run(
            [*paddle_ranks.in_own_network(), sys.executable, __file__],
            input=pickle.dumps((test.__module__, test.__name__, arguments)),
            env=os.environ | {"PADDLE_RANKS_SERVER": "1", "OMP_NUM_THREADS": "1"},
            capture_output=True,
            check=False,
        )
        assert done.returncode == 0, done.stderr.decode()

    return start


def on(device, work, ranks=1, *, falls_back=False):
    """Runs work(rank, gpu) in new processes; `gpu` is the stand-in, or None.

    Only they import Paddle, since a fork cannot use a GPU that its parent has looked for. The
    fallback on Paddle's copies would hide a fault of Shardkeep's own, so it fails the test.
    """
    if device == NAME:
        os.environ["CUSTOM_DEVICE_ROOT"] = str(_library().parent)
    paddle_ranks.keep_gloo_groups_apart = lambda: None  # There is only one.

    def main(rank):
        if ranks > 1:
            paddle.distributed.init_parallel_env()
        paddle.set_device(f"{device}:0")
        log = notices()
        result = work(rank, StandIn() if device == NAME else None)
        assert len([text for text in log if "ordinary copies" in text]) == falls_back, log
        assert "torch" not in sys.modules
        return result

    return paddle_ranks.run_ranks(ranks, main, timeout=200)


if __name__ == "__main__":
    module, name, arguments = pickle.load(sys.stdin.buffer)
    getattr(importlib.import_module(module), name)(**arguments)

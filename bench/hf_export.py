"""Exporting a mixture of experts, dequantizing and merging, each beside a copy of its output."""

import argparse
import sys
import tempfile
from pathlib import Path

from export import PROGRAM, Command, copying, race, remove, size_of, timed

MODELS: Command = [sys.executable, Path(__file__).with_name("hf_models.py")]
ADAPTERS = ["lora-16", "lora-64", "dora-16"]


def compare(kind: str, inputs: list[Path], options: Command, gigabytes: float, rounds: int) -> None:
    """The first output has its values checked, and is then what the copy reads."""
    first, out = inputs[0].with_name("first"), inputs[0].with_name("out")
    convert: Command = [PROGRAM, "convert", "--to", "hf", *options, inputs[0]]
    timed([*convert, first])
    timed([*MODELS, "check", kind, first, str(gigabytes)])
    read, written = sum(map(size_of, inputs)), size_of(first)
    print(f"\n{kind}: {read / 1e9:.1f} GB read, {written / 1e9:.1f} GB written")
    contenders = {
        "shardkeep convert": [*convert, out],
        "copy and fsync": copying(first, written, out),
    }
    race(contenders, [*inputs, first], out, rounds)
    remove(first)


def measure(folder: Path, kind: str, gigabytes: float, rounds: int) -> None:
    def written(kind: str) -> Path:
        if not (folder / kind).exists():
            timed([*MODELS, "write", kind, folder / kind, str(gigabytes)])
        return folder / kind

    inputs = [written(kind)]
    options: Command = ["--dtype", "bf16"] if kind == "fp8" else []
    if kind in ADAPTERS:
        inputs.append(written("dense"))
        options = ["--merge-adapter", "--base", inputs[1]]
    compare(kind, inputs, options, gigabytes, rounds)
    remove(inputs[0])


def parse_arguments(description: str, kinds: list[str], sizes: list[float]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--folder", type=Path, default="build", help="on the disk to measure")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--gigabytes", type=float, nargs="+", default=sizes, help="in bfloat16")
    parser.add_argument("--only", nargs="+", choices=kinds, default=kinds)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments(__doc__, ["live-experts", "fp8", *ADAPTERS], [1, 10])
    for gigabytes in arguments.gigabytes:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            for kind in arguments.only:
                measure(Path(folder), kind, gigabytes, arguments.rounds)


if __name__ == "__main__":
    main()

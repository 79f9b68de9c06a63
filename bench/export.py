"""`shardkeep convert` beside a copy and the frameworks' own converters, each a whole process."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

PROGRAM = str(Path(sys.executable).with_name("shardkeep"))
TIME_BOUND, MEMORY_BOUND, INSPECT_BOUND = 1.3, 256 << 20, 0.1
DCP_TO_TORCH = """import sys
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
dcp_to_torch_save(*sys.argv[1:])"""
DS_TO_UNIVERSAL = "deepspeed.checkpoint.ds_to_universal"
# The peers hold all in memory, so they run only where it has room.
LARGEST_FOR_PEERS = 4e9

Command = list[str | Path]


class Run(NamedTuple):
    seconds: float
    peak: int


def timed(command: Command) -> Run:
    """This process imports no framework, since a child's peak starts at its parent's size."""
    os.sync()
    with tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, status
        errors.seek(0)
        if status:
            raise SystemExit(f"{command} failed:\n{errors.read()}")
    return Run(seconds, usage.ru_maxrss * 1024)


def files_in(path: Path) -> list[Path]:
    return sorted(file for file in (path, *path.rglob("*")) if file.is_file())


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in files_in(path))


def drop_cache(path: Path) -> None:
    os.sync()
    for file in files_in(path):
        with file.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def copying(source: Path, size: int, out: Path) -> Command:
    """Copies the first `size` bytes of the largest files, and syncs them."""
    lines = ['mkdir "$0"']
    for number, file in enumerate(sorted(files_in(source), key=size_of, reverse=True)):
        if (count := min(size, size_of(file))) > 0:
            lines.append(f'dd if="{file}" of="$0/{number}" bs=8M count={count} iflag=count_bytes')
        size -= count
    return ["sh", "-ec", "\n".join([*lines, 'sync "$0"/* "$0"']), out]


def compare(source: Path, options: list[str], peers: dict[str, Command], rounds: int) -> None:
    out = source.with_name("out")
    ours: Command = [PROGRAM, "convert", source, out, *options]
    timed(ours)
    written = size_of(out)
    timed([PROGRAM, "verify", out])
    contenders = {
        "shardkeep convert": ours,
        "copy and fsync": copying(source, written, out),
    } | peers
    print(f"\n{source.name}, {size_of(source) / 1e9:.1f} GB,", *options, end=": ")
    print(f"{written / 1e9:.1f} GB written")
    race(contenders, [source], out, rounds)


def race(contenders: dict[str, Command], inputs: list[Path], out: Path, rounds: int) -> None:
    """The contenders take turns at writing `out`, each with none of `inputs` in the page cache."""
    runs = defaultdict(list)
    for _ in range(rounds):
        for name, command in contenders.items():
            remove(out)
            for path in inputs:
                drop_cache(path)
            runs[name].append(timed(command))
    remove(out)
    seconds = {name: statistics.median(run.seconds for run in runs[name]) for name in runs}
    peaks = {name: max(run.peak for run in runs[name]) for name in runs}
    for name in runs:
        print(f"  {name:20}{seconds[name]:8.2f} s {peaks[name] / 2**20:7.0f} MiB")
    ratio = seconds["shardkeep convert"] / seconds["copy and fsync"]
    each = sorted(
        a.seconds / b.seconds
        for a, b in zip(runs["shardkeep convert"], runs["copy and fsync"], strict=True)
    )
    met = ratio <= TIME_BOUND and peaks["shardkeep convert"] < MEMORY_BOUND
    print(
        f"  {ratio:.2f}x the time of the copy (rounds {each[0]:.2f} to {each[-1]:.2f}); at most "
        f"{TIME_BOUND}x, and under 256 MiB: {'met' if met else 'MISSED'}",
        flush=True,
    )


def compare_inspect(source: Path, rounds: int) -> None:
    commands: list[Command] = [[PROGRAM, "inspect", source], ["cat", *files_in(source)]]
    for cold in (True, False):
        seconds: list[list[float]] = [[], []]
        for _ in range(rounds):
            for command, samples in zip(commands, seconds, strict=True):
                if cold:
                    drop_cache(source)
                samples.append(timed(command).seconds)
        ours, theirs = map(statistics.median, seconds)
        verdict = "met" if ours / theirs < INSPECT_BOUND else "MISSED"
        print(
            f"  inspect, {'cold' if cold else 'warm'}: {ours:.3f} s, {ours / theirs:.3f}x the time "
            f"of reading it; under {INSPECT_BOUND}x: {verdict}",
            flush=True,
        )


def peers_for(kind: str, source: Path, out: Path) -> dict[str, tuple[str, Command]]:
    """By the format to write, the framework's converter and its arguments to Python."""
    if kind == "dcp":
        return {"torch": ("dcp_to_torch_save", ["-c", DCP_TO_TORCH, source, out])}
    folders: Command = ["--input_folder", source / "global_step1", "--output_folder", out]
    return {
        "hf": ("zero_to_fp32", [source / "zero_to_fp32.py", source, out]),
        "deepspeed-universal": ("ds_to_universal", ["-m", DS_TO_UNIVERSAL, *folders]),
    }


def measure(folder: Path, kind: str, copies: int, rounds: int) -> None:
    source, out = folder / kind, folder / "out"
    timed(
        [sys.executable, Path(__file__).with_name("export_sources.py"), kind, source, str(copies)]
    )
    small = size_of(source) < LARGEST_FOR_PEERS
    if kind == "hf":
        shards, layout = folder / "megatron", ["--to", "megatron", "--tp", "2", "--pp", "2"]
        compare(source, layout, {}, rounds)
        timed([PROGRAM, "convert", source, shards, *layout])
        compare(shards, ["--to", "megatron", "--tp", "4", "--pp", "3"], {}, rounds)
        compare(shards, ["--to", "hf"], {}, rounds)
        return
    for to, (name, arguments) in peers_for(kind, source, out).items():
        compare(source, ["--to", to], {name: [sys.executable, *arguments]} if small else {}, rounds)
    if small:
        compare_inspect(source, 2 * rounds - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default="build", help="on the disk to measure")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--copies", type=int, nargs="+", default=[1, 10], help="of GPT-2 and Adam")
    arguments = parser.parse_args()
    os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo")
    for copies in arguments.copies:
        for kind in ("zero", "dcp", "hf"):
            with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
                measure(Path(folder), kind, copies, arguments.rounds)


if __name__ == "__main__":
    main()

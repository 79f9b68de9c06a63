"""Shardkeep beside a plain copy, raw files and other checkpoint libraries, on two ranks."""

import argparse
import os
import statistics
import sys
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import measure
from measure import BLOCKED, COLD, COLUMNS, DURABLE, RECOVER, RESHARD, WARM, Samples
from ranks import on_ranks
from workloads import WORKLOADS


class Target(NamedTuple):
    """The time of `ours` over the peer's, in `column` unless it has another, is at most `bound`."""

    workload: str
    column: str
    peer: str
    bound: float
    ours: str = "Shardkeep"
    peers_column: str | None = None


TARGETS = [
    *(
        Target(workload, *rest)
        for workload in ("gpt2", "large", "many")
        for rest in (
            (BLOCKED, "plain copy", 0.75),
            (DURABLE, "raw file", 1.1),
            (COLD, "raw file", 1.1),
            (WARM, "safetensors", 1.0),
        )
    ),
    Target("gpt2", BLOCKED, "DCP async_save", 1 / 3),
    Target("gpt2", BLOCKED, "DLRover, to memory", 0.75),
    Target("gpt2", DURABLE, "raw file, direct I/O", 1.1),
    Target("gpt2", WARM, "raw file", 1.3),
    Target("gpt2", RESHARD, "DCP save", 1 / 3),
    Target("gpt2", RECOVER, "plain copy", 1.25, "Shardkeep, to memory", BLOCKED),
    Target("small", BLOCKED, "DLRover, to memory", 0.1),
    Target("small", BLOCKED, "safetensors", 0.1),
    Target("small", DURABLE, "safetensors", 1 / 3),
    Target("small", WARM, "safetensors", 1 / 3),
    Target("paddle", BLOCKED, "plain copy", 0.85),
    *(
        Target("paddle", column, peer, 1.0)
        for peer in ("paddle.save", "Paddle save_state_dict")
        for column in (DURABLE, WARM, COLD)
    ),
]
MEMORY_BOUND = 256 << 20
NOT_PEERS = ("Shardkeep", "plain copy", "raw file")


def _print_verdict(column: str, found: str, rounds: list[float], wanted: str, met: bool) -> None:
    spread = f"rounds {min(rounds):.2f} to {max(rounds):.2f}" if rounds else ""
    print(f"{column:12} {found:40} {spread:23} {wanted:19} {'met' if met else 'MISSED'}")


def _report_best_peers(samples: Samples, median: dict[tuple[str, str], float]) -> None:
    for column in COLUMNS:
        ours = ("Shardkeep, to memory" if column == RECOVER else "Shardkeep", column)
        peers = [key for key in samples if key[1] == column and not key[0].startswith(NOT_PEERS)]
        if ours not in samples or not peers:
            continue
        best = min(peers, key=median.__getitem__)
        ratio = median[ours] / median[best]
        # A slow peer may have run only the first round.
        each = [a / b for a, b in zip(samples[ours], samples[best], strict=False)]
        found = f"{ratio:.2f}x the time of {best[0]}"
        _print_verdict(column, found, each, "ahead of every peer", ratio < 1)


def report(workload: str, samples: Samples, memory: float) -> None:
    median = {key: statistics.median(figures) for key, figures in samples.items()}
    print(f"\n{WORKLOADS[workload].__doc__} Seconds, medians.\n")
    print(f"{'':22}" + "".join(f"{column:>13}" for column in COLUMNS))
    for name in dict.fromkeys(name for name, _ in samples):
        cells = (f"{median[name, c]:13.3f}" if (name, c) in median else " " * 13 for c in COLUMNS)
        print(f"{name:22}{''.join(cells)}".rstrip())
    print()
    for _, column, peer, bound, name, peers_column in (
        t for t in TARGETS if t.workload == workload
    ):
        ours, theirs = samples.get((name, column)), samples.get((peer, peers_column or column))
        if not ours or not theirs:
            continue
        ratio = statistics.median(ours) / statistics.median(theirs)
        each = [a / b if bound > 0.5 else b / a for a, b in zip(ours, theirs, strict=True)]
        if bound > 0.5:
            found, wanted = f"{ratio:.2f}x the time of {peer}", f"at most {bound:g}x"
        else:
            found, wanted = f"{1 / ratio:.1f}x faster than {peer}", f"at least {1 / bound:g}x"
        _print_verdict(column, found, each, wanted, ratio <= bound)
    found = f"{memory / 2**20:.0f} MiB a rank beyond the slots"
    _print_verdict("memory", found, [], "under 256 MiB", memory < MEMORY_BOUND)
    _report_best_peers(samples, median)
    sys.stdout.flush()


def _move_to_own_network() -> None:
    """Paddle's key-value store listens on every interface, so it gets only a loopback."""
    if "OWN_NETWORK" not in os.environ:
        user = [] if os.geteuid() == 0 else ["--map-root-user"]
        shell = ["sh", "-ec", 'ip link set lo up; OWN_NETWORK=1 exec "$@"', "sh"]
        os.execvp("unshare", ["unshare", *user, "--net", *shell, sys.executable, *sys.argv])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default="build", help="on the disk to measure")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--workload", choices=WORKLOADS, action="append")
    parser.add_argument("--skip", action="append", default=[], help="contenders that start so")
    arguments = parser.parse_args()
    workloads = arguments.workload or WORKLOADS
    if "paddle" in workloads:
        _move_to_own_network()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.filterwarnings("ignore", module="torch.distributed.checkpoint")

    def wanted(name: str) -> bool:
        return not name.startswith(tuple(arguments.skip))

    def run(workload: str, folder: Path) -> None:
        samples = on_ranks(lambda: measure.times(workload, folder, arguments.rounds, wanted))
        report(workload, samples, on_ranks(lambda: measure.memory_beyond_slots(workload, folder)))

    for workload in workloads:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            run(workload, Path(folder))


if __name__ == "__main__":
    main()

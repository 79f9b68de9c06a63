"""A load from slow remote storage into a stand-in GPU's tensors, beside one into the host's."""

import argparse
import functools
import os
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import fsspec
import torch
import torch.distributed as dist
from fsspec.implementations.local import LocalFileSystem
from ranks import on_ranks
from stand_in import install_stand_in

import shardkeep as sk

BOUND, SAVERS, TENSORS, SHAPE = 1.1, 4, 32, (4096, 1024)  # 512 MiB.


class Remote(LocalFileSystem):  # type: ignore[misc]
    """Local files, each request for which takes `latency` seconds more."""

    protocol = "remote"
    latency = 0.0
    requests: list[str] = []  # noqa: RUF012

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        return "/" + str(path).removeprefix("remote://host").lstrip("/")

    def _request(self, kind: str) -> None:
        self.requests.append(kind)
        time.sleep(self.latency)

    def info(self, *given: Any, **named: Any) -> Any:
        self._request("info")
        return super().info(*given, **named)

    def cat_file(self, path: str, start: int = 0, end: int | None = None, **_: Any) -> bytes:
        self._request("read")
        with Path(self._strip_protocol(path)).open("rb") as file:
            file.seek(start or 0)
            return file.read(-1 if end is None else end - (start or 0))


def values() -> dict[str, torch.Tensor]:
    whole = torch.arange(SHAPE[0] * SHAPE[1], dtype=torch.int32).view(SHAPE)
    return {f"w{n}": whole + n for n in range(TENSORS)}


def save(folder: Path) -> None:
    first = dist.get_rank() * (rows := SHAPE[0] // SAVERS)
    shards = {k: sk.Shard(x[first:][:rows], SHAPE, (first, 0)) for k, x in values().items()}
    sk.save(folder, shards)


def measure(folder: Path, rounds: int, latency: float) -> None:
    Remote.latency = latency
    fsspec.register_implementation("remote", Remote)
    expected = values()
    states = {
        name: {key: torch.zeros(SHAPE, dtype=torch.int32, device=device) for key in expected}
        for name, device in (("host", "cpu"), ("device", install_stand_in()))
    }
    samples: dict[str, list[tuple[float, int]]] = defaultdict(list)
    for number in range(-1, rounds + 1):  # One round imports the client.
        for name, state in list(states.items())[: 1 if number < 0 else 2]:
            torch._foreach_zero_(list(state.values()))
            Remote.requests.clear()
            start = time.perf_counter()
            sk.load(f"remote://host{folder.absolute()}", state)
            samples[name].append((time.perf_counter() - start, len(Remote.requests)))
            if not all(torch.equal(state[key].cpu(), x) for key, x in expected.items()):
                raise AssertionError(f"the load into the {name} has given wrong values")
    print(f"\n512 MiB from {SAVERS} ranks, at {1000 * latency:g} ms a request. Medians.\n")
    rows = {
        "host": samples["host"][1:],
        "device": samples["device"][1:],
        "device, a process's first": samples["device"][:1],
    }
    host = [statistics.median(column) for column in zip(*rows["host"], strict=True)]
    for name, own in rows.items():
        seconds, requests = (statistics.median(column) for column in zip(*own, strict=True))
        ratios = seconds / host[0], requests / host[1]
        verdict = f"at most {BOUND}x   {'met' if max(ratios) <= BOUND else 'MISSED'}"
        print(
            f"{name:27}{seconds:6.3f} s ({ratios[0]:.2f}x){requests:5.0f} requests "
            f"({ratios[1]:.2f}x)   {verdict * (name != 'host')}".rstrip(),
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default="build", help="for the files")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--latency", type=float, default=0.08, help="in seconds")
    arguments = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory(dir=arguments.folder) as own:
        folder = Path(own, "saved")
        on_ranks(functools.partial(save, folder), SAVERS)
        on_ranks(functools.partial(measure, folder, arguments.rounds, arguments.latency), 1)


if __name__ == "__main__":
    main()

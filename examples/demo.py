"""Trains on 2 ranks and resumes on 3; then kills a rank, and lets torchrun restart the job.

Both are compared with a run that never stopped.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import huggingface_hub

MODEL = "distilbert/distilgpt2"
TOLERANCE = 2e-3  # Three ranks add up the gradients in another order than two.


def fetch_model() -> str:
    try:
        config = huggingface_hub.hf_hub_download(MODEL, "config.json")
        for file in ("model.safetensors", "tokenizer.json", "tokenizer_config.json"):
            huggingface_hub.hf_hub_download(MODEL, file)
    except Exception as error:  # The hub's client raises many kinds of error when it is offline.
        print(
            f"No model hub is in reach ({type(error).__name__}): "
            "a small model is trained from scratch."
        )
        return "small"
    print(f"Fine-tuning {MODEL} on the Python language reference, with FSDP2 on the CPU.")
    return str(Path(config).parent)


def train(ranks: int, folder: Path, *options: object, restarts: int = 0) -> dict[str, Any]:
    """Runs train.py under torchrun. The ranks meet through files, so no port is public."""
    with tempfile.TemporaryDirectory() as scratch:
        report, log = Path(scratch, "report.json"), Path(scratch, "log")
        environment = os.environ | {
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // ranks)),
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        }
        command: list[object] = [sys.executable, "-m", "torch.distributed.run"]
        command += [f"--nproc-per-node={ranks}", f"--max-restarts={restarts}"]
        command += ["--rdzv-backend=c10d", f"--rdzv-endpoint={scratch}/launcher"]
        command += ["--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"]
        command += [Path(__file__).with_name("train.py"), folder, *options]
        command += ["--report", report, "--rendezvous", Path(scratch, "ranks")]
        with log.open("w") as errors:  # After a crash, every process prints a long traceback.
            done = subprocess.run([*map(str, command)], env=environment, stderr=errors, check=False)
        if done.returncode:
            raise SystemExit(log.read_text())
        result: dict[str, Any] = json.loads(report.read_text())
    return result


def print_saves(reports: list[dict[str, Any]]) -> None:
    print("\nstep  ranks       size     stall  durable after  write rate")
    for report in reports:
        for number, by_rank in enumerate(zip(*report["saves"], strict=True)):
            steps, sizes, stalls, commits = zip(*by_rank, strict=True)
            rate = sum(sizes) / max(commits)
            note = "" if number else "  (a first save plans, and sets its memory up)"
            print(
                f"{steps[0]:4} {len(steps):6} {sum(sizes) / 1e6:7.0f} MB "
                f"{max(stalls) * 1e3:6.0f} ms "
                f"{max(commits):12.2f} s {rate / 1e9:6.2f} GB/s{note}"
            )


def print_curves(unbroken: dict[str, float], resumed: dict[str, float], stop: int) -> None:
    low, high = min(unbroken.values()), max(unbroken.values())
    print(f"\n{'step':>4}  {'loss, never stopped':34} loss, stopped and resumed")
    for step, loss in unbroken.items():
        a, b = (
            f"{value:.4f} " + "#" * (2 + round(22 * (value - low) / (high - low)))
            for value in (loss, resumed[step])
        )
        print(f"{step:>4}  {a:34} {b}")
        if int(step) == stop:
            print(f"{'':40} -- stopped on 2 ranks, resumed on 3 --")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12, choices=range(4, 1001, 4), metavar="4N")
    steps = parser.parse_args().steps
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    options = ("--model", fetch_model(), "--steps", steps)
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        print(f"\nOn 2 ranks until step {steps // 2}, each saved and every second persisted:")
        first = train(2, run, *options, "--stop", steps // 2)
        print("\nOn 3 ranks, in new processes:")
        second = train(3, run, *options)
        crash = steps // 2 + 1
        print(f"\nAnew on 2 ranks, with a crash after step {crash}, which is only in memory:")
        crashed = train(2, Path(folder, "crash"), *options, "--crash-after", crash, restarts=1)
        print("\nFor comparison, on 2 ranks, with no saves and no stop:")
        reference = train(2, Path(folder, "none"), *options, "--persist-every", 0)

    unbroken = reference["losses"]
    print_saves([first, second])
    resumed = first["losses"] | second["losses"]
    print_curves(unbroken, resumed, steps // 2)
    gap = max(abs(unbroken[step] - resumed[step]) for step in unbroken)
    print(f"\nThe two curves differ by at most {gap:.1e}.")
    if not gap < TOLERANCE:
        raise SystemExit("That is more than rounding explains.")
    if crashed["digests"] != reference["digests"]:
        raise SystemExit("The run that crashed has ended with other weights.")
    print("The run that crashed has ended with the same weights and moments, bit for bit.")


if __name__ == "__main__":
    main()

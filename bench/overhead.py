"""What the trainers' default saving costs a run with short steps, and what a crash then loses."""

import argparse
import functools
import itertools
import logging
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import lightning
import torch
import transformers
from ranks import on_ranks

import shardkeep as sk
import shardkeep.lightning
import shardkeep.transformers

BOUND, MOST_COPIES = 0.02, 5
OFF, DEFAULT, EVERY_STEP = "no snapshots", "default", "snapshot_steps=1"
SNAPSHOT_STEPS = {OFF: 0, DEFAULT: None, EVERY_STEP: 1}
WIDTH, LAYERS = 1024, 32  # With AdamW's moments, 403 MB.


class Model(torch.nn.Module):
    """Its steps are short, as it has one sample and touches each weight only a few times."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        for layer in self.layers:
            x = x + layer(x).tanh() / LAYERS
        return {"loss": (x - 1).square().mean()}


class Timeline(NamedTuple):
    """For each step: the seconds of its own work, and those from its end to the next's start."""

    work: list[float]
    pauses: list[float]
    snapshots: list[int]  # Their steps.


class Clock:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._marks: list[float] = []
        self.snapshots: list[int] = []
        save = sk.Checkpointer.save

        def noting(checkpointer: sk.Checkpointer, step: int, *given: Any, **named: Any) -> Any:
            self.snapshots.append(step)
            return save(checkpointer, step, *given, **named)

        sk.Checkpointer.save = noting  # type: ignore[method-assign, assignment]

    def mark(self) -> bool:
        """Call it at each step's start and end. Returns whether the time is up."""
        self._marks.append(time.perf_counter())
        return self._marks[-1] - self._marks[0] > self._seconds

    def timeline(self) -> Timeline:
        spans = [end - start for start, end in itertools.pairwise(self._marks)]
        return Timeline(spans[:-1:2], spans[1::2], self.snapshots[:-1])


def _samples() -> list[dict[str, torch.Tensor]]:
    return [{"x": x} for x in torch.randn(100_000, 1).expand(-1, WIDTH)]


def with_trainer(folder: str, clock: Clock, snapshot_steps: int | None) -> None:
    class Marks(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            clock.mark()

        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            control.should_training_stop = clock.mark()

    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        save_steps=10**6,
        max_grad_norm=0,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    trainer = shardkeep.transformers.Trainer(
        Model(), arguments, train_dataset=_samples(), snapshot_steps=snapshot_steps
    )
    trainer.add_callback(Marks)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()


def with_lightning(folder: str, clock: Clock, snapshot_steps: int | None) -> None:
    class Task(lightning.LightningModule):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = Model()

        def training_step(self, batch: Any) -> Any:
            return self.model(**batch)

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters(), 5e-5, fused=True)

        def on_train_batch_start(self, *_: Any) -> None:
            clock.mark()

        def on_train_batch_end(self, *_: Any) -> None:
            self.trainer.should_stop = clock.mark()

    saving = shardkeep.lightning.ModelCheckpoint(folder, snapshot_steps=snapshot_steps)
    quiet: Any = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(callbacks=[saving], max_epochs=1, accelerator="cpu", **quiet)
    trainer.fit(Task(), torch.utils.data.DataLoader(_samples()))  # type: ignore[arg-type]


Train = Callable[[str, Clock, int | None], None]
TRAINERS: dict[str, Train] = {"Trainer": with_trainer, "Lightning": with_lightning}


def run(train: Train, folder: Path, seconds: float, snapshot_steps: int | None) -> Timeline:
    torch.distributed.destroy_process_group()  # It is a job of one process.
    clock = Clock(seconds)
    with tempfile.TemporaryDirectory(dir=folder) as own:
        train(own, clock, snapshot_steps)
    return clock.timeline()


def seconds_of_a_copy() -> float:
    pairs = [(x.detach().clone(), x.detach()) for _ in range(3) for x in Model().parameters()]
    times = []
    for _ in range(9):
        start = time.perf_counter()
        for buffer, tensor in pairs:
            buffer.copy_(tensor)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def loss_of(own: Timeline, without: Timeline) -> float:
    """The share of the time that goes into longer pauses, and into slower steps after a snapshot.

    Runs differ by more than the bound, so those steps are compared with the others of their run.
    """
    lost = sum(own.pauses) - len(own.pauses) * statistics.mean(without.pauses)
    after = [step for step in own.snapshots if 1 < step < len(own.work)]
    if 0 < len(after) < len(own.work) / 2:
        usual = [statistics.median(own.work[max(step - 10, 0) : step + 10]) for step in after]
        lost += max(sum(own.work[step] for step in after) - sum(usual), 0)
    return lost / (sum(own.work) + sum(own.pauses))


def report(name: str, copy: float, timelines: dict[str, Timeline]) -> None:
    step = sum(map(statistics.median, timelines[DEFAULT][:2]))
    print(f"\n{name}: a step takes {step:.3f} s, which is {step / copy:.1f} copies of the state.\n")
    print(f"{'':18}{'steps':>7}{'snapshots':>11}{'lost':>8}   steps lost at a crash: mean, most")
    for setting in (DEFAULT, EVERY_STEP):
        own = timelines[setting]
        newest = itertools.accumulate(
            (step * (step in own.snapshots) for step in range(1, len(own.work) + 1)), max
        )
        behind = [step - saved for step, saved in enumerate(newest, 1)]
        figures = f"{len(own.work):7}{len(own.snapshots):11}{loss_of(own, timelines[OFF]):8.2%}"
        print(f"{setting:18}{figures}   {statistics.mean(behind):.1f}, {max(behind)}")
    lost = loss_of(timelines[DEFAULT], timelines[OFF])
    verdict = "met" if lost < BOUND else "MISSED"
    if step > MOST_COPIES * copy:
        verdict += f", but the steps are longer than {MOST_COPIES} copies"
    print(f"\nthe default loses {lost:.2%}   under {BOUND:.0%}   {verdict}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trainer", nargs="+", choices=TRAINERS, default=list(TRAINERS))
    parser.add_argument("--folder", type=Path, default="build", help="for the runs")
    parser.add_argument("--seconds", type=float, default=60, help="of the run with the defaults")
    arguments = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.simplefilter("ignore")
    for name in ("lightning.pytorch", "lightning.pytorch.utilities.rank_zero", "transformers"):
        logging.getLogger(name).setLevel(logging.ERROR)
    for name in arguments.trainer:
        timelines = {}
        for setting, steps in SNAPSHOT_STEPS.items():
            seconds = arguments.seconds / (1 if setting == DEFAULT else 6)
            work = functools.partial(run, TRAINERS[name], arguments.folder, seconds, steps)
            timelines[setting] = on_ranks(work, 1)
        report(name, on_ranks(seconds_of_a_copy, 1), timelines)


if __name__ == "__main__":
    main()

"""Trains a small GPT-2 with Lightning. Run it again after a crash, on any ranks.

torchrun --nproc-per-node 2 examples/train_lightning.py runs/lightning --crash-after 7
python examples/train_lightning.py runs/lightning
shardkeep convert runs/lightning/shardkeep gpt2-hf --to hf
"""

import os
from typing import Any

import lightning
import torch
from toy import crash, parse_arguments, sequences, small_gpt2

from shardkeep.lightning import ModelCheckpoint  # In place of Lightning's.


class Task(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self, crash_after: int | None) -> None:
        super().__init__()
        self.gpt2, self.crash_after = small_gpt2(), crash_after

    def training_step(self, tokens: torch.Tensor) -> Any:
        if self.global_step == self.crash_after:
            crash()
        return self.gpt2(tokens, labels=tokens).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 0.01)


def main() -> None:
    given, ranks = parse_arguments(__doc__), int(os.getenv("WORLD_SIZE", "1"))
    task = Task(given.crash_after)
    trainer = lightning.Trainer(
        default_root_dir=given.run,
        callbacks=[ModelCheckpoint(every_n_train_steps=5, save_top_k=2)],
        max_epochs=2,
        devices=ranks,
        logger=False,
    )
    trainer.fit(task, torch.utils.data.DataLoader(sequences(), 12 // ranks, shuffle=True))


if __name__ == "__main__":
    main()

"""How long the training is. With another global batch, the same epochs take other steps."""

import math
from typing import Any


class Length:
    """`counted` is the Trainer's count of an epoch's steps, from which it has `max_steps`.

    `AutoTrainer` divides that count by the accumulation once too often, and so ends early.
    """

    def __init__(
        self, args: Any, steps_per_epoch: int, counted: int, max_steps: int, epochs: int
    ) -> None:
        self.steps_per_epoch = steps_per_epoch
        self.max_steps = max_steps
        self._args = args
        self._epochs = epochs
        self._share = counted / steps_per_epoch  # Of the epochs, as the run's first job had it.
        self._extra = 0  # The steps that earlier jobs have made beyond what this one would have.

    def record(self) -> dict[str, Any]:
        return {"steps_per_epoch": self.steps_per_epoch, "share": self._share, "extra": self._extra}

    def resume(self, record: dict[str, Any] | None, step: int, position: tuple[int, int]) -> None:
        """`position` is the epoch that goes on after `step`, and the steps that are done in it."""
        self._share = record["share"] if record else self._share
        if record and record["steps_per_epoch"] == self.steps_per_epoch:
            self._extra = record["extra"]
        elif record or not self._args.ignore_data_skip:
            self._extra = step - (position[0] * self.steps_per_epoch + position[1])
        if self._args.max_steps <= 0:
            counted = max(round(self.steps_per_epoch * self._share), 1)
            self.max_steps = int(counted * self._args.num_train_epochs) + self._extra

    def epochs_left(self, step: int, position: tuple[int, int]) -> int:
        """How many epochs the Trainer's loop has to run, the current one included."""
        if step >= self.max_steps:
            return 0
        left = max(self._epochs - position[0], 0)
        if self._args.max_steps > 0:  # Earlier epochs may have had another length.
            return max(
                left, math.ceil((position[1] + self.max_steps - step) / self.steps_per_epoch)
            )
        return left


def stretch_schedule(trainer: Any, max_steps: int) -> None:
    """Gives the scheduler that the Trainer has made another length. The optimizer refers to it."""
    scheduler, trainer.lr_scheduler = trainer.lr_scheduler, None
    reached = scheduler.state_dict()
    trainer.create_scheduler(num_training_steps=max_steps)
    vars(scheduler).update(vars(trainer.lr_scheduler))
    scheduler.set_state_dict(reached)
    trainer.lr_scheduler = scheduler

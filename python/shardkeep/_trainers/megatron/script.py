"""Takes the place of the functions through which Megatron-LM's `pretrain` saves and loads."""

import importlib
from collections.abc import Callable
from typing import Any

from shardkeep import InvalidError
from shardkeep._trainers.patches import Patches

from .run import COUNTERS, OPERATIONS, Options, Progress, Run, Settings

_NAME = "Megatron-LM"


class Script:
    def __init__(self, options: Options) -> None:
        self._training: Any = importlib.import_module("megatron.training.training")
        self._options = options
        self._run: Run | None = None
        self._is_setting_up = self._is_training = self._has_ended_saving = False
        self.patches = Patches()
        for name in ("setup_model_and_optimizer", "load_checkpoint", "save_checkpoint", "train",
                     "checkpoint_and_decide_exit", "maybe_finalize_async_save"):  # fmt: skip
            self.patches.around(self._training, name, getattr(self, f"_{name}"))

    def _counter_holders(self) -> list[Any]:
        """Newer releases have moved the counters from the arguments into a state of their own."""
        state = getattr(self._training, "get_train_state", lambda: None)()
        return [self._training.get_args()] if state is None else [self._training.get_args(), state]

    def _progress(self, step: int, operations: float) -> Progress:
        holders = self._counter_holders()
        counters = {key: max(getattr(one, key, 0) for one in holders) for key in COUNTERS}
        return Progress(step, operations, counters)

    def _start(
        self, model: Any, optimizer: Any, scheduler: Any, load_own: Callable[[], tuple[int, float]]
    ) -> tuple[int, float]:
        arguments = self._training.get_args()
        if getattr(arguments, "dataloader_save", None):
            raise InvalidError(
                "Shardkeep does not save the data loader's state for dataloader_save"
            )
        config = getattr(self._training, "get_run_config", lambda: None)()
        settings = Settings.of(
            getattr(config, "checkpoint", arguments), trains=optimizer is not None
        )
        objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        self._run = Run(self._options, settings, objects, arguments)
        progress = self._run.start(_NAME, lambda: self._progress(*load_own()))
        for holder in self._counter_holders():
            vars(holder).update(progress.counters)
        return progress.step, progress.operations

    def _setup_model_and_optimizer(self, own: Any, *arguments: Any, **options: Any) -> Any:
        if self._run is not None:  # The job has restarted within its process.
            self._run.abandon()
        self._run, self._is_setting_up = None, True
        try:
            built = own(*arguments, **options)
        finally:
            self._is_setting_up = False
        if self._run is None:  # The script has named nothing to load.
            self._start(*built[:3], lambda: (0, 0))  # type: ignore[call-arg]
        return built

    def _load_checkpoint(self, own: Any, *arguments: Any, **options: Any) -> Any:
        is_start = self._is_setting_up and len(arguments) >= 3  # Upcycling names its arguments.
        if not is_start:
            return own(*arguments, **options)
        return self._start(*arguments[:3], lambda: own(*arguments, **options))  # type: ignore[call-arg]

    def _save_checkpoint(self, own: Any, *arguments: Any, **options: Any) -> None:
        if self._is_setting_up or self._run is None or not self._run.is_open:
            own(*arguments, **options)  # It converts or upcycles a checkpoint.
            return
        operations = arguments[4] if len(arguments) > 4 else options[OPERATIONS]
        persist = not options.get("non_persistent_ckpt")
        self._run.save(self._progress(arguments[0], operations), persist=persist)

    def _train(self, own: Any, *arguments: Any, **options: Any) -> Any:
        """Some releases end their saving in here, and save the last step afterwards."""
        self._is_training = True
        try:
            return own(*arguments, **options)
        except SystemExit:
            if self._has_ended_saving and self._run is not None:
                self._run.close()
            raise
        finally:
            self._is_training = self._has_ended_saving = False

    def _checkpoint_and_decide_exit(self, own: Any, *arguments: Any, **options: Any) -> Any:
        exits = own(*arguments, **options)
        if self._run is not None:
            self._run.pause(self._progress(*arguments[3:5]))
        return exits

    def _maybe_finalize_async_save(
        self, own: Any, blocking: bool = False, terminate: bool = False
    ) -> None:
        own(blocking=blocking, terminate=terminate)
        if terminate and self._is_training:
            self._has_ended_saving = True
        elif terminate and self._run is not None:
            self._run.close()

"""One job of either of Megatron's training loops: where it starts, and what it saves."""

import dataclasses
import importlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist

import shardkeep as sk
from shardkeep._api.guide import GuideLike
from shardkeep._base.arguments import refuse_url
from shardkeep._base.errors import logger
from shardkeep._distributed.ranks import collectively_by
from shardkeep._trainers.folders import is_native, run_folder, step_folder
from shardkeep._trainers.resume_policy import ResumeGuard, ResumeRequest
from shardkeep._trainers.session import Contents, TrainingSession, load_checkpoint

COUNTERS = ("consumed_train_samples", "skipped_train_samples", "consumed_valid_samples")
OPERATIONS = "num_floating_point_operations_so_far"
_ARGUMENTS = "args"
# Megatron-LM's own loader compares these with the job's, after --to megatron-dist.
_COMPARED = (
    "num_layers",
    "hidden_size",
    "num_attention_heads",
    "gdp_num_householder",
    "add_position_embedding",
    "max_position_embeddings",
    "make_vocab_size_divisible_by",
    "tokenizer_type",
    "data_parallel_random_init",
    "global_batch_size",
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
)
_LATEST = "latest_checkpointed_iteration.txt"
_OWN_MARKS = (_LATEST, "latest_train_state.pt")


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `install`."""

    snapshot_steps: int | None
    checkpointer: Mapping[str, Any]
    guide: GuideLike | None = None


@dataclasses.dataclass(frozen=True)
class Settings:
    """What the script says of checkpoints."""

    save: Path | None
    load: Path | None
    pretrained: Path | None
    step: int | None
    is_finetuning: bool
    exits_if_missing: bool
    loads_optimizer: bool
    loads_generators: bool

    @classmethod
    def of(cls, given: Any, *, trains: bool) -> "Settings":
        """`given` is Megatron-LM's arguments, or either loop's CheckpointConfig."""

        def path(key: str) -> Path | None:
            text = getattr(given, key, None)
            refuse_url(key, text or "")
            return Path(text).resolve() if text else None

        def is_on(key: str) -> bool:
            return bool(getattr(given, key, True)) and not getattr(given, f"no_{key}", False)

        return cls(
            path("save") if trains else None,
            path("load"),
            path("pretrained_checkpoint"),
            getattr(given, "ckpt_step", None),
            bool(getattr(given, "finetune", False)),
            bool(getattr(given, "exit_on_missing_checkpoint", False)),
            *map(is_on, ("load_optim", "load_rng")),
        )

    @property
    def may_begin_anew(self) -> bool:
        """Only a script that loads nothing, or what it will save, may find no checkpoint."""
        insists = self.is_finetuning or self.exits_if_missing or self.step is not None
        return self.load is None or (self.load == self.save and not insists)


@dataclasses.dataclass
class Progress:
    step: int = 0
    operations: float = 0
    counters: dict[str, int] = dataclasses.field(default_factory=dict)


def _is_megatrons(folder: Path) -> bool:
    return any((folder / name).exists() for name in _OWN_MARKS)


def _checkpoint_in(folder: Path | None, save: Path | None) -> Path | None:
    """The folder for saves may have logs alone. Any other that is not empty counts."""
    if folder is None:
        return None
    if is_native(run_folder(folder)):
        return run_folder(folder)
    has_weights = (folder / "config.json").exists() or (folder / ".metadata").exists()
    is_any = _is_megatrons(folder) or is_native(folder) or has_weights or folder.is_file()
    return folder if is_any or (folder != save and any(folder.glob("*"))) else None


class Run:
    """A loop calls `start`, `save` where it would save, `pause` after each step, and `close`."""

    def __init__(
        self, options: Options, settings: Settings, objects: Mapping[str, Any], model_settings: Any
    ) -> None:
        """`objects` are the model, the optimizer and the scheduler, by those keys."""
        self._options, self._settings, self._objects = options, settings, objects
        self._arguments = {}
        for key in _COMPARED:
            value = getattr(model_settings, key, None)
            self._arguments[key] = value if isinstance(value, int | str) else None
        self._session: TrainingSession | None = None

    def _state(self, progress: Progress) -> dict[str, Any]:
        state = {key: one for key, one in self._objects.items() if one is not None}
        arguments = self._arguments | dict.fromkeys(COUNTERS, 0) | progress.counters
        return state | {"rng": sk.RNG(), _ARGUMENTS: arguments, OPERATIONS: progress.operations}

    def _find_source(self) -> tuple[Path | None, bool]:
        """What a new run begins with, and whether it takes only the weights of that."""
        settings = self._settings
        found = _checkpoint_in(settings.load, settings.save)
        if found is not None and (settings.save is None or found != run_folder(settings.save)):
            return found, settings.is_finetuning
        pretrained = _checkpoint_in(settings.pretrained, settings.save)
        if found is None and settings.pretrained and not pretrained:
            raise sk.NotFoundError(f"{str(settings.pretrained)!r} has no pretrained checkpoint")
        return pretrained, True

    def _open(self, folder: Path, source: Path | None, trainer_name: str) -> TrainingSession:
        settings = self._settings
        is_own = settings.load == folder
        request = ResumeRequest(
            resume=bool(settings.load or settings.pretrained),
            step=settings.step if is_own and is_native(run_folder(folder)) else None,
            source=source,
            trainer_loads_source=True,
            names_source=not is_own and source is not None,
        )
        guard = ResumeGuard(run_folder(folder), request, "that folder's parent to load", {}, ())
        guard.compares_weights = False
        return TrainingSession(
            guard,
            self._options.checkpointer,
            trainer_name=trainer_name,
            snapshot_steps=self._options.snapshot_steps,
            is_main_rank=dist.get_rank() == 0,
        )

    def start(
        self, trainer_name: str, load_own: Callable[[], Progress], *, needs_checkpoint: bool = False
    ) -> Progress:
        """`load_own` is the loop's own loader, for Megatron's own checkpoints."""
        save, state = self._settings.save, self._state(Progress())
        with collectively_by(self._options.checkpointer, f"{trainer_name}'s look for a checkpoint"):
            source, takes_only_weights = self._find_source()
        start = None
        if save is not None:
            self._session = self._open(save, source, trainer_name)
            start = self._session.resume(state)
        if start is not None and start.is_loaded:
            progress = self._progress_in(state, start.step)
        elif source is None:
            progress = self._begin_anew(needs_checkpoint)
        elif _is_megatrons(source):
            progress = load_own()
        else:
            progress = self._load(source, takes_only_weights)
        if self._session is not None:
            self._check_is_newest(progress.step)
            self._session.begin(progress.step, tells=progress.step > 0)
        return progress

    def _begin_anew(self, needs_checkpoint: bool) -> Progress:
        load = self._settings.load
        if needs_checkpoint or not self._settings.may_begin_anew:
            raise sk.NotFoundError(
                f"{str(load or '')!r} has no checkpoint to load. To begin with random weights if "
                "there is none, save to that folder, and ask for no fine-tuning and no step"
            )
        if load is not None and dist.get_rank() == 0:
            logger.warning("%s has no checkpoint, so the training begins with random weights", load)
        return Progress()

    def _check_is_newest(self, step: int) -> None:
        assert self._session is not None and self._settings.save is not None
        with self._session.collectively("look at its own checkpoints"):
            file = self._settings.save / _LATEST
            latest = file.read_text().strip() if file.exists() else ""
            if latest.isdecimal() and int(latest) > step and self._settings.step is None:
                raise sk.InvalidError(
                    f"{str(file.parent)!r} has Megatron's iteration {latest}, which is newer than "
                    f"step {step}, at which this job starts. Save to another folder"
                )

    @staticmethod
    def _progress_in(state: dict[str, Any], step: int | None) -> Progress:
        counters = {key: state[_ARGUMENTS][key] for key in COUNTERS}
        calculator = importlib.import_module("megatron.core.num_microbatches_calculator")
        calculator.update_num_microbatches(consumed_samples=counters[COUNTERS[0]], verbose=True)
        return Progress(step or 0, state[OPERATIONS], counters)

    def _load(self, source: Path, takes_only_weights: bool) -> Progress:
        settings, guide = self._settings, self._options.guide
        options = {"guide": guide, **self._options.checkpointer}
        is_trainers_run = source == run_folder(source.parent)
        if settings.step is not None and is_trainers_run and not takes_only_weights:
            source = step_folder(source, settings.step)
        with collectively_by(options, "the look into a checkpoint"):
            stored = sk.open(source, guide=guide)
            keys = {name.partition("/")[0] for name in (*stored, *stored.plain_values())}
            is_run = stored.format == "shardkeep" and _ARGUMENTS in keys
            if not takes_only_weights and stored.format == "megatron":
                raise sk.InvalidError(
                    f"{str(source)!r} is one of Megatron's iterations. To go on from it, load its "
                    "parent folder and give its step; to take its weights alone, fine-tune"
                )
            if not takes_only_weights and "optimizer" in keys and not is_run:
                raise sk.InvalidError(
                    f"{str(source)!r} has an optimizer, but not Megatron's position in the data. "
                    "To begin with its weights alone, give it as the pretrained checkpoint"
                )
        if takes_only_weights or not is_run:
            objects = {key: self._objects[key] for key in ("model", "optimizer")}
            state = {key: one for key, one in objects.items() if one is not None}
            load_checkpoint(source, state, {**options, "only": "model"})
            if dist.get_rank() == 0:
                logger.warning("the training begins with the weights of %s", source)
            return Progress()
        state = self._state(Progress())
        if not settings.loads_optimizer:
            state = {key: x for key, x in state.items() if key not in ("optimizer", "scheduler")}
        if not settings.loads_generators:
            del state["rng"]
        return self._progress_in(state, load_checkpoint(source, state, options))

    @property
    def is_open(self) -> bool:
        return self._session is not None

    def save(self, progress: Progress, *, persist: bool) -> None:
        assert self._session is not None
        self._session.save(progress.step, self._contents(progress), persist=persist)

    def pause(self, progress: Progress) -> None:
        if self._session is not None:
            self._session.pause(progress.step, self._contents(progress))

    def _contents(self, progress: Progress) -> Callable[[], Contents]:
        return lambda: Contents(self._state(progress), is_finished=False)

    def close(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            session.close()

    def abandon(self) -> None:
        """Ends the run as a crash would, so that its snapshots stay."""
        session, self._session = self._session, None
        if session is not None:
            session.__exit__(RuntimeError, RuntimeError("the job restarts"), None)

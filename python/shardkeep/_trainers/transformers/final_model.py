"""Writes a sharded model for `from_pretrained`, with no gather."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

import torch
import transformers

from shardkeep import InvalidError, save
from shardkeep._base.errors import logger
from shardkeep._frameworks.torch.pretrained.kinds import base_of
from shardkeep._frameworks.torch.pretrained.records import save_beside
from shardkeep._storage.program import PROGRAM

from .objects import adapts, engine_of, model_of


def is_sharded(trainer: Any) -> bool:
    if (engine := engine_of(trainer)) is not None:
        return bool(engine.zero_optimization_partition_weights())
    return bool(trainer.is_fsdp_enabled)


def attach_processor(trainer: Any) -> None:
    """Has the saves of the model include its tokenizer."""
    processor = trainer.processing_class
    if processor is None:
        processor = getattr(trainer.data_collator, "tokenizer", None)
    if hasattr(processor, "save_pretrained") and trainer.is_world_process_zero():
        save_beside(trainer.model, processor)


def _saves_as_usual(trainer: Any) -> bool:
    """Whether no code of the program's own decides what the folder has."""
    base = base_of(trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False))
    return (
        type(trainer)._save is transformers.Trainer._save
        and isinstance(base, transformers.PreTrainedModel)
        and type(base).save_pretrained is transformers.PreTrainedModel.save_pretrained
        and base._auto_class is None
    )


def _export(trainer: Any, folder: str) -> None:
    """Each rank writes its shards, and then the ranks convert them together."""
    args, model = trainer.args, trainer.model
    scratch = Path(args.output_dir, ".shardkeep-export")
    embeddings = (model.get_input_embeddings(), model.get_output_embeddings())
    kept = {id(p) for layer in embeddings if layer is not None for p in layer.parameters()}

    def is_only_the_bases(name: str, parameter: Any) -> bool:
        is_adapters = not set(name.split(".")).isdisjoint(model.peft_config)
        return not (parameter.requires_grad or is_adapters or id(parameter) in kept)

    with trainer._collectively("export"):
        attach_processor(trainer)
        if trainer.is_world_process_zero():
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir(parents=True)
    try:
        may_lack = is_only_the_bases if adapts(trainer) else None
        save(scratch / "model", {"model": model_of(trainer, alone=True, may_lack=may_lack)})
        command: list[Any] = [
            PROGRAM,
            "convert",
            scratch / "model",
            folder,
            "--to",
            "hf",
            "--force",
        ]
        command += ["--split", "--meet", scratch]
        place = {"RANK": str(args.process_index), "WORLD_SIZE": str(args.world_size)}
        with trainer._collectively("export"):
            done = subprocess.run(
                command, env=os.environ | place, capture_output=True, text=True, check=False
            )
            if done.returncode:
                raise InvalidError(done.stderr.strip())
            if trainer.is_world_process_zero():
                torch.save(args, Path(folder, "training_args.bin"))
    finally:
        if trainer.is_world_process_zero():
            shutil.rmtree(scratch, ignore_errors=True)


def save_sharded(trainer: Any, folder: str) -> None:
    """Collective. What only `save_pretrained` can write is gathered for it."""
    if _saves_as_usual(trainer):
        try:
            return _export(trainer, folder)
        except InvalidError as error:
            if trainer.is_world_process_zero():
                logger.warning(
                    "the model is gathered for %r, as its export failed: %s", folder, error
                )
    if (engine := engine_of(trainer)) is not None:
        weights = engine._zero3_consolidated_16bit_state_dict()
    else:
        weights = trainer.accelerator.get_state_dict(trainer.model)
    if trainer.args.should_save:
        trainer._save(folder, state_dict=weights)
    return None

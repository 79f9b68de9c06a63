"""Loops as people write them for the real Accelerate, on CPU ranks."""

import contextlib
import os

import accelerate
import torch
import torch.distributed as dist
from resuming import loss_of, small_net
from torch.utils.data import DataLoader
from with_transformers import shard_on_the_cpu, state_of

import shardkeep as sk
import shardkeep.accelerate


def accelerator_for(strategy, kind=accelerate.Accelerator, **options):
    """`strategy` is "ddp", "fsdp2", or "zero" and a stage."""
    if dist.get_world_size() == 1 and strategy == "ddp":
        dist.destroy_process_group()
        dist.barrier = lambda: None
    if strategy == "fsdp2":
        shard_on_the_cpu()
        options["fsdp_plugin"] = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2)
    if not strategy.startswith("zero"):
        return kind(cpu=True, **options)
    import with_deepspeed

    with_deepspeed.join()
    accelerate.PartialState(cpu=True)  # Accelerate would take each CPU rank for a job of one.
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    config = with_deepspeed.config_for(
        int(strategy[-1]), "fp32", gradient_accumulation_steps="auto", gradient_clipping=0
    )
    return kind(deepspeed_plugin=accelerate.DeepSpeedPlugin(hf_ds_config=config), **options)


def noisy(samples):
    """It draws random numbers as it loads, as masking and augmentation do."""
    return torch.tensor(samples) + torch.rand(len(samples)) / 2


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(12))


def prepared(accelerator, seed, length=24, size=2, dropout=0.2, sampler=False, **loader):
    torch.manual_seed(seed)
    net = small_net(dropout)
    optimizer = torch.optim.AdamW(net.parameters(), 0.02)
    horizon = 40 * accelerator.num_processes  # Accelerate steps it once for each rank.
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 - n / horizon)
    order = {"sampler": sk.Sampler(length)} if sampler else {"shuffle": bool(length)}
    data = DataLoader(range(length) if length else Stream(), size, **order, **loader)
    return accelerator.prepare(net, optimizer, scheduler, data)


def learn(watch, accelerator, objects, step, batch):
    """Returns whether the batch has ended a step."""
    net, optimizer, scheduler = objects
    watch.batch()
    with accelerator.accumulate(net):
        loss = loss_of(net, batch.float())
        watch.note(step, batch.long().tolist(), loss.item())
        accelerator.backward(loss)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return accelerator.sync_gradients


def train(watch, path, seed, strategy="ddp", per_step=1, batches=False, epochs=2, **options):
    """With a Checkpointer, or with no Shardkeep at all if `path` is None."""
    config = accelerate.DataLoaderConfiguration(**options.pop("config", {}))
    accelerator = accelerator_for(
        strategy, gradient_accumulation_steps=per_step, dataloader_config=config
    )
    *objects, data = prepared(accelerator, seed, **options)
    data = sk.Batches(data, per_step) if batches else data
    state = dict(zip(("model", "optimizer", "scheduler"), objects, strict=True))
    state |= {"data": data, "rng": sk.RNG()}
    with sk.Checkpointer(path) if path else contextlib.nullcontext() as ckpt:
        step = (ckpt and ckpt.restore(state)) or 0
        if step:
            watch.note_state(state_of(*objects[:2]))
        for _ in range(data.epoch if batches else data.iteration, epochs):
            for batch in data:
                if learn(watch, accelerator, objects, step, batch):
                    step += 1
                    if ckpt:
                        ckpt.save(step, state, persist=False)
                    watch.note_state(state_of(*objects[:2]))
            torch.rand(1)  # What ends an epoch, such as an evaluation, must not be left out.
    return state_of(*objects[:2]) | {"next random number": torch.rand(()).item()}


class Steps:
    done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def train_with_save_state(
    watch, path, seed, strategy="ddp", kind=shardkeep.accelerate.Accelerator, skips=True, **options
):
    """As Accelerate's examples do it, with an evaluation that is broken off."""
    project = accelerate.utils.ProjectConfiguration(
        str(path), automatic_checkpoint_naming=True, total_limit=2
    )
    accelerator = accelerator_for(
        strategy, kind, gradient_accumulation_steps=2, project_config=project
    )
    *objects, data = prepared(accelerator, seed, **options)
    held_out = accelerator.prepare(DataLoader(range(12), 2, shuffle=True))
    accelerator.register_for_checkpointing(steps := Steps())
    if (path / "checkpoints").exists():
        accelerator.load_state()
    first, skipped = divmod(2 * steps.done, len(data))
    if skips == "to the end" and first and not skipped:  # As a script that counts epochs itself.
        first, skipped = first - 1, len(data)
    for epoch in range(first, 2):
        is_skipping = skips and epoch == first
        for batch in accelerator.skip_first_batches(data, skipped) if is_skipping else data:
            if learn(watch, accelerator, objects, steps.done, batch):
                steps.done += 1
                evaluated = next(iter(held_out)).tolist()
                accelerator.save_state()
    return state_of(*objects[:2]) | {"evaluated": evaluated}

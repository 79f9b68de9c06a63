"""A small task for the real Lightning."""

import logging

import lightning
import torch
import torch.distributed as dist
import torchmetrics
from lightning.pytorch.strategies import ModelParallelStrategy
from resuming import loss_of, small_net, tensors_of
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, WeightedRandomSampler

import shardkeep as sk
from shardkeep.lightning import ModelCheckpoint

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(40).tolist())


def loader_of(kind, length, size):
    samples = range(length)
    if kind == "stateful":
        from torchdata.stateful_dataloader import StatefulDataLoader

        return StatefulDataLoader(samples, size, shuffle=True)
    own = torch.Generator().manual_seed(torch.initial_seed())
    return {
        "shuffled": lambda: DataLoader(samples, size, shuffle=True),
        "ours": lambda: DataLoader(samples, size, sampler=sk.Sampler(length), num_workers=1),
        "weighted": lambda: DataLoader(samples, size, sampler=WeightedRandomSampler([1] * 9, 40)),
        "seeded": lambda: DataLoader(samples, size, sampler=SubsetRandomSampler(samples, own)),
        "stream": lambda: DataLoader(Stream(), size),
        "two": lambda: [DataLoader(range(n), size, shuffle=True) for n in (length, length - 1)],
    }[kind]()


class Task(lightning.LightningModule):
    """It has what a resume could lose or do twice: hooks, counts and both kinds of scheduler."""

    def __init__(self, watch=None, dropout=0.3, scores=None):
        super().__init__()
        self.net, self.watch, self.scores = small_net(dropout), watch, scores
        self.events = []
        self.mean, self.every = torchmetrics.MeanMetric(), torchmetrics.CatMetric()

    def pretrain(self, seed):
        """Gives the first layer the same weights in every job, as a frozen one needs."""
        generator = torch.Generator().manual_seed(seed)
        for weight in self.net[0].parameters():
            weight.data.uniform_(-0.5, 0.5, generator=generator)
        return self.net[0]

    def configure_model(self):
        is_due = self._trainer and isinstance(self.trainer.strategy, ModelParallelStrategy)
        if is_due and not hasattr(self.net[0].weight, "placements"):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], 0.02)
        schedulers = torch.optim.lr_scheduler
        each_step = {"scheduler": schedulers.ExponentialLR(optimizer, 0.99), "interval": "step"}
        plateau = schedulers.ReduceLROnPlateau(optimizer, "max", 0.9, patience=0)
        others = [schedulers.StepLR(optimizer, 1, 0.8), {"scheduler": plateau, "monitor": "score"}]
        if any(isinstance(each, Thawing) for each in self.trainer.callbacks):
            return optimizer
        return [optimizer], [each_step, *others]

    def training_step(self, batch):
        samples = torch.cat(batch) if isinstance(batch, list) else batch
        loss = loss_of(self.net, samples)
        self.log(
            "loss", loss, on_step=False, on_epoch=True, batch_size=len(samples), sync_dist=True
        )
        self.mean.update(loss.detach()), self.every.update(loss.detach())
        if self.watch:
            self.watch.batch()
            self.watch.note(self.global_step, samples.tolist(), loss.item())
        return loss

    def validation_step(self, batch):
        score = self.scores[self.current_epoch] if self.scores else 1 / (1 + self.global_step)
        self.log("score", float(score), batch_size=1)

    def on_train_epoch_start(self):
        self.events.append(("start", self.current_epoch, self.global_step))

    def on_validation_end(self):
        self.events.append(("validation", self.global_step))

    def on_train_epoch_end(self):
        means = self.trainer.callback_metrics["loss"], self.mean.compute(), self.every.compute()
        self.events.append(("end", self.global_step, [mean.tolist() for mean in means]))
        self.mean.reset(), self.every.reset()

    def on_save_checkpoint(self, checkpoint):
        checkpoint["events"] = self.events

    def on_load_checkpoint(self, checkpoint):
        self.events = checkpoint["events"]


class Thawing(lightning.pytorch.callbacks.BaseFinetuning):
    def freeze_before_training(self, task):
        self.freeze(task.pretrain(1))

    def finetune_function(self, task, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(task.net[0], optimizer)


class ManualTask(Task):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.automatic_optimization = False

    def configure_optimizers(self):
        return [torch.optim.Adam(self.net[n].parameters(), 0.02) for n in (0, 3)]

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch))
        for optimizer in self.optimizers():
            optimizer.step(), optimizer.zero_grad()


def trainer_of(path, *callbacks, **options):
    size = dist.get_world_size() if dist.is_initialized() else 1
    defaults = {"max_epochs": 2, "logger": False, "enable_model_summary": False, "devices": size}
    defaults |= {"strategy": "ddp" if size > 1 else "auto", "enable_progress_bar": False}
    defaults["accelerator"] = options.pop("device", "cpu")
    if defaults["accelerator"] == "cuda":
        defaults |= {"devices": 1, "num_nodes": size}
    return lightning.Trainer(default_root_dir=path, callbacks=list(callbacks), **defaults | options)


def fit(watch, path, seed, data="shuffled", length=40, size=4, dropout=0.3, **options):
    torch.manual_seed(seed)
    task = (ManualTask if options.pop("manual", False) else Task)(watch, dropout)
    torch.manual_seed(10 * seed + dist.get_rank())
    if options.pop("sharded", False):
        options["strategy"] = ModelParallelStrategy(dist.get_world_size(), 1)
    callbacks = [make() for make in options.pop("callbacks", ())]
    if task.automatic_optimization:
        options.setdefault("accumulate_grad_batches", 2)
    named, workers = options.pop("ckpt_path", None), options.pop("workers", 0)
    checks = DataLoader(range(4), num_workers=workers, persistent_workers=bool(workers))
    saving = {"snapshot_steps": 1} | options.pop("saving", {})
    trainer = trainer_of(path, ModelCheckpoint(**saving), *callbacks, **options)
    trainer.fit(task, loader_of(data, length, size), checks, ckpt_path=named)
    found = tensors_of(task, *trainer.optimizers)
    for callback in callbacks:
        found |= tensors_of(getattr(callback, "_average_model", torch.nn.Module()))
    counts = trainer.global_step, trainer.fit_loop.epoch_loop._batches_that_stepped
    return found | {"events": task.events, "counts": counts}

"""A loop of one's own, killed and resumed."""

import pytest
import torch
import torch.distributed as dist
from helpers import differing, run_ranks
from resuming import check_follows, launch, loss_of, small_net, tensors_of
from torch.utils.data import DataLoader, WeightedRandomSampler

import shardkeep as sk

LENGTH = 113  # No batch divides it.


def train(watch, path, seed, dropout, per_step=2, workers=0):
    torch.manual_seed(seed)
    model = torch.nn.parallel.DistributedDataParallel(small_net(dropout))
    torch.manual_seed(10 * seed + dist.get_rank())
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    size = 24 // per_step // dist.get_world_size()
    sampler = sk.Sampler(LENGTH, seed=seed)
    data = sk.Batches(
        DataLoader(range(LENGTH), size, sampler=sampler, num_workers=workers), per_step
    )
    state = {"model": model, "optimizer": optimizer, "data": data, "rng": sk.RNG()}
    with sk.Checkpointer(path) as ckpt:
        step = ckpt.restore(state) or 0
        while data.epoch < 2:
            for number, batch in enumerate(data, 1):
                watch.batch()
                loss = loss_of(model, batch)
                (loss * data.weight).backward()
                watch.note(step, batch.tolist(), loss.item())
                if number % per_step == 0:
                    optimizer.step(), optimizer.zero_grad()
                    ckpt.save(step := step + 1, state, persist=False)
    return tensors_of(model, optimizer)


def test_a_run_that_is_killed_in_mid_epoch_ends_bit_equal(tmp_path):
    unbroken = launch(2, train, tmp_path / "unbroken", 1, 0.3)
    launch(2, train, tmp_path / "run", 1, 0.3, fatal=6)
    launch(2, train, tmp_path / "run", 2, 0.3, fatal=10)
    for own, expected in zip(launch(2, train, tmp_path / "run", 3, 0.3), unbroken, strict=True):
        assert own.notes == expected.notes[12:]
        assert differing(own.tensors, expected.tensors) == []


def test_on_4_then_2_then_3_ranks_each_sample_is_seen_once(tmp_path):
    jobs = [
        launch(4, train, tmp_path / "run", 1, 0, fatal=6),
        launch(2, train, tmp_path / "run", 2, 0, per_step=3, fatal=14),
        launch(3, train, tmp_path / "run", 3, 0, per_step=1, workers=1),
    ]
    check_follows(launch(1, train, tmp_path / "unbroken", 1, 0), jobs, LENGTH, 2)


@pytest.mark.parametrize("kind", ["generator", "weighted", "persistent"])
@pytest.mark.parametrize("done", [6, 8])
def test_other_loaders_keep_their_order(path, kind, done):
    def make():
        own = torch.Generator().manual_seed(5)
        options = {
            "generator": {"shuffle": True, "generator": own},
            "weighted": {"sampler": WeightedRandomSampler([1] * 12, 12, generator=own)},
            "persistent": {"shuffle": True, "num_workers": 1, "persistent_workers": True},
        }
        return {"data": sk.Batches(DataLoader(range(12), 2, **options[kind])), "rng": sk.RNG()}

    def run(state):
        seen = []
        while state["data"].epoch < 3:
            for batch in state["data"]:
                seen.append(batch.tolist())
                if len(seen) == done and not path.exists():
                    sk.save(path, state)
        return seen

    unbroken = run(make())
    sk.load(path, state := make())
    assert run(state) == unbroken[done:] and unbroken[:6] != unbroken[6:12]


@pytest.mark.smoke("torchdata")
@pytest.mark.heavy
@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_data_loader_is_per_rank_state(path, workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def make(rank):
        samples = range(100 * rank, 100 * rank + 20)
        return {"data": sk.PerRank(StatefulDataLoader(samples, 2, True, num_workers=workers))}

    def work(rank):
        first, second = make(rank), make(rank)
        batches = iter(first["data"].value)
        for _ in range(3 + rank):
            next(batches)
        sk.save(path, first)
        sk.load(path, second)
        rest = [batch.tolist() for batch in batches]
        assert [batch.tolist() for batch in second["data"].value] == rest
        return len(rest)

    assert run_ranks(2, work) == [7, 6]
    with pytest.raises(sk.Error, match=r"each of 2 ranks .* pass strict=False.*sk\.Sampler"):
        sk.load(path, make(0))
    assert sk.load(path, make(0), strict=False).missing

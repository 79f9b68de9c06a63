"""The position in the data: sk.Sampler and sk.Batches, with each rank played in turn."""

import collections
import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DataLoader

import shardkeep as sk


def batches(length=100, size=4, per_step=1, dataset=None, loader=None, **options):
    sampler = sk.Sampler(length, **options)
    dataset = range(length) if dataset is None else dataset
    return sk.Batches(DataLoader(dataset, size, sampler=sampler, **loader or {}), per_step)


def job(ranks, *arguments, **options):
    return [batches(*arguments, rank=rank, ranks=ranks, **options) for rank in range(ranks)]


def steps(datas, per_step, limit=None):
    """Each step's batches over all ranks, with their weights. Ranks must have equally many."""
    limit = None if limit is None else limit * per_step
    by_rank = [[(b.tolist(), d.weight) for b in itertools.islice(d, limit)] for d in datas]
    rounds = list(zip(*by_rank, strict=True))
    assert len(rounds) % per_step == 0
    return [sum(rounds[n : n + per_step], ()) for n in range(0, len(rounds), per_step)]


def samples_of(step):
    return [sample for batch, weight in step if weight for sample in batch]


def hand_over(path, source, *targets):
    sk.save(path, {"data": source}, overwrite=True)
    for target in targets:
        sk.load(path, {"data": target})


layouts = st.tuples(st.integers(1, 4), st.integers(1, 5), st.integers(1, 3))


@settings(max_examples=60, deadline=None)
@given(st.integers(1, 90), layouts, st.integers(0, 6), layouts)
def test_each_sample_counts_once_whatever_the_layouts(tmp_path_factory, length, old, taken, new):
    before, after = (job(ranks, length, size, per_step) for ranks, size, per_step in (old, new))
    taken = min(taken, len(before[0]) // old[2])
    first = steps(before, old[2], taken)
    hand_over(tmp_path_factory.mktemp("data") / "saved", before[-1], *after)
    rest = steps(after, new[2])
    order = list(sk.Sampler(length))
    assert sorted(order) == list(range(length))
    assert [sample for step in first + rest for sample in samples_of(step)] == order
    ranks, size, per_step = new
    for step in rest:
        count = len(samples_of(step))
        for batch, weight in step:
            assert 1 <= len(batch) <= size
            assert weight == len(batch) * ranks / count or (not weight and count < ranks * per_step)
    assert after[0].epoch == 1
    assert len(steps(after, per_step)) * per_step == len(after[0])


@pytest.mark.parametrize(
    ("length", "sizes"), [(48, [24, 24]), (60, [24, 24, 12]), (49, [24, 13, 12]), (13, [13])]
)
def test_a_global_batch_gives_the_same_steps_however_it_is_made_up(length, sizes):
    found = [
        [samples_of(step) for step in steps(job(ranks, length, size, per_step), per_step)]
        for ranks, size, per_step in [(1, 24, 1), (4, 2, 3), (2, 6, 2), (3, 8, 1)]
    ]
    assert [len(step) for step in found[0]] == sizes
    assert all(each == found[0] for each in found)


@pytest.mark.parametrize("how", [{"drop_last": True}, {"loader": {"drop_last": True}}])
def test_drop_last_leaves_only_full_steps(how):
    found = steps(job(3, 100, 4, 2, **how), 2)
    assert [len(batch) for step in found for batch, _ in step] == [4] * 24
    with pytest.raises(sk.Error, match="20 samples do not fill one step of 24"):
        steps(job(3, 20, 4, 2, **how), 2)


def test_items_that_are_batches_already(caplog):
    dataset = torch.arange(10).view(5, 2)
    found = steps(job(2, 5, None, dataset=dataset, shuffle=False), 1)
    assert [samples_of(step) for step in found] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert "repeats one, with a weight of 0" in caplog.text


def test_the_order_is_fixed_for_ever_and_well_mixed():
    assert list(sk.Sampler(10, seed=7)) == [8, 6, 4, 3, 7, 0, 9, 5, 1, 2]
    sampler, counts = sk.Sampler(5), collections.Counter()
    for epoch in range(500):
        sampler.set_epoch(epoch)
        counts.update(enumerate(sampler))
    assert len(counts) == 25 and 65 < min(counts.values()) <= max(counts.values()) < 135
    order = np.array(list(sk.Sampler(10_000)))
    assert sorted(order) == list(range(10_000))
    assert abs(np.corrcoef(order, np.arange(10_000))[0, 1]) < 0.04
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.04


def test_alone_a_sampler_gives_ranks_equally_many():
    def shares(**options):
        return [list(sk.Sampler(5, False, rank=rank, ranks=2, **options)) for rank in (0, 1)]

    assert shares() == [[0, 2, 4], [1, 3, 1]]
    assert shares(drop_last=True) == [[0, 2], [1, 3]]


def test_skipping_loads_nothing(tmp_path):
    loaded = []

    class Endless:
        def __getitem__(self, index):
            loaded.append(index)
            return index

    length = 10**15
    order = {"length": length, "seed": 0, "shuffle": True}
    data = batches(length, dataset=Endless())
    hand_over(tmp_path / "far", {"epoch": 3, "samples": length - 8, **order}, data)
    assert [sample for batch in data for sample in batch.tolist()] == loaded
    assert len(set(loaded)) == 8 and data.epoch == 4


class Noisy:
    def __len__(self):
        return 22

    def __getitem__(self, index):
        return torch.tensor([index, random.random(), np.random.rand(), torch.rand(()).item()])


@pytest.mark.parametrize(
    "workers", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
)
def test_a_resume_is_exact_with_random_samples_and_work_between_epochs(tmp_path, workers):
    def run(seed, restore=None):
        for seed_with in (random.seed, np.random.seed, torch.manual_seed):
            seed_with(seed)
        data = batches(22, 3, 2, Noisy(), workers, seed=seed)
        state, log = {"data": data, "rng": sk.RNG()}, []
        if restore:
            next(iter(data))  # The workers are ahead, somewhere else.
            sk.load(tmp_path / str(restore), state)
        while data.epoch < 2:
            for number, batch in enumerate(data, 1):
                log.append((batch.tolist(), torch.rand(()).item()))
                if number % 2 == 0 and not restore:
                    sk.save(tmp_path / str(len(log)), state)
            log.append(torch.rand(()).item())
        return log

    unbroken = run(0)
    noise = [row[3] for entry in unbroken if isinstance(entry, tuple) for row in entry[0]]
    assert len(set(noise)) == 44
    for done in (2, 8, 13):
        assert run(1, done) == unbroken[done:]


def test_a_batch_that_failed_comes_again():
    failures = [5]

    class Flaky:
        def __getitem__(self, index):
            if index in failures:
                raise OSError(failures.pop())
            return index

    data, seen = batches(12, 2, 3, Flaky(), shuffle=False), []
    with pytest.raises(OSError, match="5"):
        for batch in data:
            seen += batch.tolist()
    assert seen + torch.cat(list(data)).tolist() == list(range(12))


def test_other_data_is_refused_in_the_middle_of_an_epoch_only(tmp_path):
    old, new = batches(8, 2, 2), batches(12)
    next(iter(old))
    with pytest.raises(sk.Error, match="save after the optimizer's step"):
        hand_over(tmp_path / "saved", old)
    next(iter(old))
    with pytest.raises(sk.Error, match="after 4 of 8 samples, but the Sampler has 12"):
        hand_over(tmp_path / "saved", old, new)
    steps([old], 2, 1)
    hand_over(tmp_path / "saved", old, new)
    assert (len(list(new)), len(list(new)), new.epoch) == (0, 3, 2)


def test_what_has_no_position_is_refused():
    class Buckets(BatchSampler):
        pass

    sampler = sk.Sampler(8)
    for make, message in [
        (lambda: sk.Sampler(range(8)), "length of the data set must be a whole number"),
        (lambda: sk.Sampler(0), "at least 1"),
        (lambda: sk.Sampler(8, rank=1), "both rank= and ranks="),
        (lambda: sk.Sampler(8, rank=2, ranks=2), "below ranks"),
        (lambda: sk.Batches(sampler), "needs a DataLoader"),
        (lambda: batches(loader={"in_order": False}), "in_order=False"),
        (lambda: sk.Batches(DataLoader([], batch_sampler=Buckets(sampler, 2, False))), "Buckets"),
    ]:
        with pytest.raises(sk.Error, match=message):
            make()


class Numbers(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(100))


@pytest.mark.parametrize("samples", [range(100), Numbers()], ids=["list", "stream"])
def test_another_loader_goes_on_at_the_next_sample_or_refuses(path, samples):
    def batches(size, per_step):
        return sk.Batches(torch.utils.data.DataLoader(samples, size), per_step)

    next(iter(saved := batches(8, 1)))
    sk.save(path, {"data": saved})
    sk.load(path, {"data": (same := batches(4, 2))})
    assert next(iter(same)).tolist() == [8, 9, 10, 11]
    is_stream = isinstance(samples, Numbers)
    if not is_stream:
        sk.load(path, {"data": (halved := batches(4, 1))})
        assert next(iter(halved)).tolist() == [8, 9, 10, 11]
        with pytest.raises(sk.InvalidError, match=r"steps=13, .* but now has steps=25"):
            sk.load(path, {"data": sk.Batches(torch.utils.data.DataLoader(range(200), 8))})
    for size, per_step in [(8, 2), (9, 1), *[(4, 1)] * is_stream]:
        with pytest.raises(sk.InvalidError, match=r"with .*global_batch=8, .* skip or repeat"):
            sk.load(path, {"data": batches(size, per_step)})
    list(saved)
    sk.save(path, {"data": saved}, overwrite=True)
    sk.load(path, {"data": (other := batches(4, 1))})
    assert (other.epoch, next(iter(other)).tolist()) == (1, [0, 1, 2, 3])

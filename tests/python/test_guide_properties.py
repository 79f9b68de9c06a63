"""Random guides and layouts. Each hop is checked against numpy, not only the way back."""

import random

import numpy as np
import pytest
import torch
from by_hand import Layout, RandomModel, add_parameters, read_megatron, weights_in, write_megatron
from helpers import bits, cli, differing, run_ranks

import shardkeep as sk


def unlike(a, b):
    return differing(*({name: bits(tensor) for name, tensor in one.items()} for one in (a, b)))


def random_layout(rng, most):
    while True:
        layout = Layout(rng.choice([1, 2, 3, 4, 6]), rng.choice([1, 2, 3]), rng.choice([1, 2]))
        if len(layout.places()) <= most:
            return layout


@pytest.mark.quick_cases(15)
@pytest.mark.parametrize("seed", range(60))
def test_files_go_from_a_to_b_to_a(tmp_path, seed):
    rng = random.Random(seed)
    model, a, b = RandomModel(rng), random_layout(rng, 12), random_layout(rng, 12)
    guide = tmp_path / "model.guide"
    guide.write_text(model.guide())
    sizes = {"tensor": a.tp, "pipeline": a.pp, "expert": a.ep}
    args = {f"{kind}_model_parallel_size": size for kind, size in sizes.items()}
    write_megatron(tmp_path / "a", a, lambda place: model.shards(place, a), args=args)
    whole = model.whole | ({"end.tied": model.whole["start.a"]} if model.is_tied else {})
    assert not unlike(weights_in(tmp_path / "a", guide), whole)
    cli("convert", tmp_path / "a", tmp_path / "b", *b.options(), "--guide", guide)
    cli("convert", tmp_path / "b", tmp_path / "back", *a.options())
    for folder, layout in (("b", b), ("back", a)):
        for place in layout.places():
            found = read_megatron(tmp_path / folder, layout, place)
            assert not unlike(found, model.shards(place, layout))


def training_state(shards, factor):
    """Each slot is a multiple of its weight."""
    model = torch.nn.Module()
    add_parameters(
        model, {name: torch.from_numpy(shard * factor) for name, shard in shards.items()}
    )
    optimizer = torch.optim.Adam(model.parameters())
    for parameter in model.parameters() if factor else ():
        slots = {"exp_avg": parameter.data * 2, "exp_avg_sq": parameter.data * 4}
        optimizer.state[parameter] = slots | {"step": torch.tensor(5.0)}
    return {"model": model, "optimizer": optimizer}


def tensors_of(state):
    parameters = dict(state["model"].named_parameters())
    slots = ((name, state["optimizer"].state[p]) for name, p in parameters.items())
    return parameters | {(name, key): own[key] for name, own in slots for key in own}


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("seed", range(12))
def test_a_live_job_goes_from_a_to_b_to_a(path, seed):
    rng = random.Random(1000 + seed)
    model, a, b = RandomModel(rng), random_layout(rng, 6), random_layout(rng, 6)

    def work(rank, layout, step):
        place = layout.places()[rank % len(layout.places())]
        expected = training_state(model.shards(place, layout), 1)
        state = training_state(model.shards(place, layout), 0) if step else expected
        where = layout.coordinates(place)
        with sk.Checkpointer(path, guide=sk.Guide(model.guide()), coordinates=where) as ckpt:
            assert ckpt.restore(state) == (step or None)
            ckpt.save(step + 1, state)
        assert not unlike(tensors_of(state), tensors_of(expected))

    for step, layout in enumerate((a, b, a)):
        size = len(layout.places())
        run_ranks(size * (2 if size < 4 else 1), work, layout, step)
    found = sk.open(path)
    for name, whole in model.whole.items():
        assert bits(found[f"model/{name}"][...]) == bits(whole)
        assert bits(found[f"optimizer/{name}/exp_avg"][...]) == bits(whole * 2)


def random_rename(rng, name):
    """A rule, the weights under its left names, and those under its right ones."""
    values = np.random.default_rng(rng.getrandbits(32))
    sections = [rng.randint(1, 3) for _ in range(rng.randint(1, 3))]
    groups, count = rng.randint(1, 3), rng.randint(1, 3)
    dim, stacks, transposes = rng.randint(0, 1), rng.random() < 0.4, rng.random() < 0.4
    stays_one = len(sections) == 1 or rng.random() < 0.3
    parts = [""] if stays_one else [f".p{number}" for number in range(len(sections))]
    left, right = {}, {}
    for n in range(count):
        blocks = [values.standard_normal((groups, size * 2, 5), np.float32) for size in sections]
        left[f"{name}.{n}.w"] = np.concatenate(blocks, 1).reshape(-1, 5).swapaxes(0, dim)
        apart = [block.reshape(-1, 5).swapaxes(0, dim) for block in blocks]
        for part, tensor in zip(
            parts, [np.concatenate(apart, dim)] if stays_one else apart, strict=True
        ):
            right.setdefault(part, []).append(tensor.T if transposes else tensor)
    pattern = f"new.{name}" + ("" if stacks else ".{n}")
    right = {
        pattern.format(n=n) + part + ".w": tensor
        for part, tensors in right.items()
        for n, tensor in enumerate([np.stack(tensors)] if stacks else tensors)
    }
    rule = f"rename {name}.{{n}}.* -> {', '.join(f'{pattern}{part}.*' for part in parts)} dim={dim}"
    rule += f" sections={','.join(map(str, sections))} groups={groups}" + " transpose" * transposes
    return rule, left, right


@pytest.mark.quick_cases(10)
@pytest.mark.parametrize("seed", range(40))
def test_names_are_translated_there_and_back(tmp_path, seed):
    rng = random.Random(seed)
    rules, lefts, rights = zip(*(random_rename(rng, name) for name in "abc"), strict=True)
    left, right = ({k: v for one in side for k, v in one.items()} for side in (lefts, rights))
    guide = tmp_path / "names.guide"
    guide.write_text("\n".join(rules))
    before = training_state({name: np.ascontiguousarray(v) for name, v in left.items()}, 1)
    sk.save(tmp_path / "left", before)
    cli("convert", tmp_path / "left", tmp_path / "right", "--guide", guide)
    after = training_state(right, 0)
    sk.load(tmp_path / "right", after)
    assert not unlike(tensors_of(after), tensors_of(training_state(right, 1)))
    cli("convert", tmp_path / "right", tmp_path / "back", "--guide", guide, "--reverse")
    cli("diff", tmp_path / "left", tmp_path / "back")

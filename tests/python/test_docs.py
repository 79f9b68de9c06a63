"""The examples of the README and the docs run, and the docs agree with the product.

pages.py says how the examples of a page are run. An example that needs a kill, several ranks or a
stand-in has a test of its own here.
"""

import contextlib
import functools
import importlib.metadata
import os
import re
import signal
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pages
import pytest
import scenes
import torch
import torch.distributed.checkpoint as dcp
from by_hand import Layout, numbered, weights_in, write_megatron
from families import TOKENS
from foreign import contents, snapshot
from helpers import ROOT, agent_of, bits, cli, eventually, run_ranks, steps_of
from paddle_ranks import in_own_network
from scenes import training

import shardkeep as sk

pytestmark = pytest.mark.filterwarnings("ignore")

TUTORIAL = "docs/tutorial.md"
# The examples of these pages build on each other or need a framework, so other tests run them.
RUN_ELSEWHERE = {TUTORIAL, "docs/adapters.md", "docs/trainers.md"}
MANUAL = [page for page in pages.PAGES if page == "README.md" or page.startswith("docs/")]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def example(link):
    """The first block of a section."""
    return pages.section(link).shown[0]


# All pages


@pytest.mark.parametrize(
    "section",
    [
        pytest.param(section, id=section.name, marks=[pytest.mark.heavy] * section.is_heavy)
        for page in MANUAL
        for section in pages.sections_of(page)
        if section.has_examples and page not in RUN_ELSEWHERE
    ],
)
def test_the_examples_run(section, monkeypatch):
    section.run(scenes.all_names() | {"setenv": monkeypatch.setenv})


def anchors_of(page):
    return set(map(pages.anchor_of, re.findall(r"^#+ (.*)", pages.prose_of(page), re.MULTILINE)))


def test_links_and_paths_lead_somewhere():
    broken = []
    for page in pages.PAGES:
        prose = pages.prose_of(page)
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = os.path.normpath(Path(page).parent / file) if file else page
            if not (ROOT / target).exists() or (anchor and anchor not in anchors_of(target)):
                broken.append((page, file, anchor))
        paths = re.findall(r"[` ]((?:bench|examples|scripts|src|tests)/[\w./-]+)[` ]", prose)
        broken += [(page, path) for path in paths if page in MANUAL and not (ROOT / path).exists()]
    assert not broken


def test_the_make_targets_are_the_makefiles():
    text = "".join((ROOT / page).read_text() for page in MANUAL)
    named = set(re.findall(r"`make ([a-z0-9-]+)", text))
    named |= set(re.findall(r"^make (\S+)", example("README.md").text, re.MULTILINE))
    targets = re.findall(r"^[a-z0-9-]+(?=:)|test-oldest-\w+", (ROOT / "Makefile").read_text(), re.M)
    assert "test" in named and named <= set(targets)


def test_the_programs_page_has_its_commands_and_options():
    page = (ROOT / "docs/program.md").read_text()
    commands = re.findall(r"^  ([a-z]+) ", cli("--help").partition("ommands:")[2], re.MULTILINE)
    assert "convert" in commands and all(f"`{command} " in page for command in commands)
    helps = "".join(cli(command, "--help") for command in commands)
    of_others = {"--nproc-per-node", "--no-python", "--nodes"}
    options = functools.partial(re.findall, r"--[a-z][a-z-]*")
    assert set(options(page)) - of_others == set(options(helps))


def test_the_api_reference_has_every_public_name():
    text = "".join(page.read_text() for page in ROOT.glob("docs/api/*.md"))
    shown = set(re.findall(r"^::: shardkeep\.(?:adapters\.)?(\w+)", text, re.MULTILINE))
    assert {*sk.__all__, *sk.adapters.__all__} - shown == {"__version__", "adapters"}


def test_the_extra_for_s3_has_its_client():
    extra = re.fullmatch(r"pip install '\.\[(\w+)\]'\n", example("docs/object-stores.md").text)[1]
    requirements = "\n".join(importlib.metadata.requires("shardkeep"))
    assert re.search(rf"^s3fs\b.*extra == .{extra}.$", requirements, re.MULTILINE)


# The tutorial


def away_from_the_network():
    """torchrun's store listens on every interface, so it gets its own network where that works."""
    prefix = in_own_network()
    trial = subprocess.run([*prefix, "true"], capture_output=True, check=False)
    return [] if trial.returncode else prefix


@pytest.mark.heavy
@pytest.mark.smoke("torchrun")
def test_the_tutorial():
    """The page's marks compare the losses and the logits. This compares all that was saved."""
    names, prefix = scenes.all_names(), away_from_the_network()
    for section in pages.sections_of(TUTORIAL):
        names = section.run(names, prefix)

    unbroken, resumed = sk.open("runs/unbroken"), sk.open("runs/demo")
    assert [(run.step, run.world_size) for run in (unbroken, resumed)] == [(12, 2), (12, 3)]
    assert resumed.plain_values() == unbroken.plain_values()
    assert resumed.keys() == unbroken.keys()
    for name, tensor in unbroken.items():
        error = np.linalg.norm(resumed[name][...] - tensor[...])
        assert error <= 1e-3 * np.linalg.norm(tensor[...]), name
    assert contents("exported") == {
        name: value for name, value in contents("runs/demo").items() if name.startswith("model/")
    }


# Training loops


def after_steps(steps):
    names = training()
    for _ in range(steps):
        names["train_one_step"]()
    return snapshot(names["state"])


def signal_at(fatal, number):
    return lambda step: step == fatal and os.kill(os.getpid(), number)


@pytest.mark.parametrize("link", ["README.md#in-a-training-loop", "docs/usage.md"])
def test_the_loop_loses_no_step_to_a_kill(link):
    loop = example(link)
    run_ranks(1, lambda _: loop.run(steps=7, **training(signal_at(5, signal.SIGKILL))), may_die=[0])
    names = loop.run(steps=7, **training())
    assert (names["done"], names["ckpt"].restored_from) == (4, "memory")
    assert snapshot(names["state"]) == after_steps(7)
    assert steps_of("runs/gpt2")[-1] == 7


def test_overlap():
    def large(names):  # Small tensors are copied at once.
        model = names["model"] = torch.nn.Sequential(names["model"], torch.nn.Linear(200, 200))
        names["state"]["model"] = model
        return names

    loop = example("docs/overlap.md")
    loop.run(steps=3, **large(training()))
    names = loop.run(steps=5, **large(training()))
    plain = large(training())
    for _ in range(5):
        plain["train_one_step"]()
    assert snapshot(names["state"]) == snapshot(plain["state"])
    with sk.Checkpointer("runs/gpt2", overlap=True) as ckpt:
        example("docs/overlap.md#the-contract").run(
            **names | {"ckpt": ckpt, "step": 6, "torch": torch}
        )
    assert bits(sk.open("runs/gpt2")["model/1.weight"][...]) == bits(plain["model"][1].weight)
    assert bits(names["model"][1].weight) == bits(plain["model"][1].weight.clamp(-0.01, 0.01))


@pytest.mark.parametrize(
    "link", ["docs/crashes.md#preemption", "docs/recipes.md#survive-preemption"]
)
def test_preemption(link):
    loop = example(link)

    def work(_):
        with pytest.raises(sk.Preempted) as raised:
            loop.run(steps=9, **training(signal_at(3, signal.SIGTERM)))
        return raised.value.step, raised.value.code

    assert run_ranks(1, work) == [(3, 128 + signal.SIGTERM)]
    assert steps_of("runs/gpt2") == [3]
    assert snapshot(loop.run(steps=5, **training())["state"]) == after_steps(5)


def test_an_agent_of_ones_own_serves_job_after_job():
    command = example("docs/crashes.md#the-agent").text
    with subprocess.Popen(command.split(), env=pages.environment()) as agent:
        try:
            eventually(lambda: agent_of("runs/gpt2") == agent.pid, "the agent")
            for step in (1, 2):
                with sk.Checkpointer("runs/gpt2", fresh=True) as ckpt:
                    ckpt.save(step, {"w": np.ones(3)}).wait()
                    assert agent_of("runs/gpt2") == agent.pid
        finally:
            agent.terminate()
    assert (agent.returncode, steps_of("runs/gpt2")) == (0, [1, 2])


def test_the_loop_over_data_sees_each_sample_once_in_an_epoch():
    loop = example("docs/data.md")

    def job(batches):
        names, seen = training(), []

        def loss_of(batch):
            if len(seen) == batches:
                raise InterruptedError
            seen.append(batch.tolist())
            return names["model"](batch)

        with pytest.raises(InterruptedError) if batches else contextlib.nullcontext():
            loop.run(torch=torch, dataset=torch.arange(24), loss_of=loss_of, **names)
        return seen

    # The first job ends in the middle of its third step.
    seen = [sample for batch in job(5)[:4] + job(None) for sample in batch]
    assert sorted(seen[:24]) == sorted(seen[24:]) == list(range(24)) and seen[:24] != seen[24:]
    assert sk.open("runs/exact").step == 6


def test_machines_with_their_own_disks():
    loop = example("docs/nodes.md")

    def work(rank, memory):
        """A machine is a folder on disk, and one in shared memory."""
        for folder in (disk := Path(f"node-{rank + 1}"), memory := Path(memory, str(rank))):
            folder.mkdir()
        os.chdir(disk)
        sk.Checkpointer = functools.partial(sk.Checkpointer, shared_memory=memory)
        part = np.full(2, 1198 + rank)
        state = {"w": sk.Shard(part, (6,), (2 * rank,))}
        with sk.Checkpointer("runs/local", node_local=True) as ckpt:
            ckpt.save(1198, state)
        part[:] = 0
        loop.run(sk=sk, state=state, steps=1200, train_one_step=lambda: np.add(part, 1, out=part))

    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        run_ranks(3, work, memory)
    cli("verify", "node-1/runs/local", status=1)
    # There is no other host to copy from.
    rsync = 'rsync() { mkdir -p "$3"; cp "$1" "${2/://}" "$3"; }'
    pages.shell(example("docs/nodes.md#node-local-folders").text, before=rsync)
    assert sk.open("gathered")["w"][...].tolist() == [1200, 1200, 1201, 1201, 1202, 1202]


@pytest.mark.heavy
def test_a_deepspeed_engine_resumes_at_another_stage():
    import with_deepspeed

    def work(_, stage, steps):
        model, config = scenes.gpt2().eval(), with_deepspeed.config_for(stage, "fp32")
        engine = with_deepspeed.start(model, [{"params": [*model.parameters()]}], config)
        losses = []

        def train_one_step():
            engine.backward(loss := engine(TOKENS, labels=TOKENS).loss)
            engine.step()
            losses.append(loss.item())

        loop = example("docs/deepspeed.md")
        loop.run(sk=sk, engine=engine, steps=steps, train_one_step=train_one_step)
        return losses

    scenes.gpt2()  # Before the fork, so that each rank need not import the model's class.
    resumed = run_ranks(2, work, 3, 2)[0] + run_ranks(2, work, 1, 4)[0]
    Path("runs").rename("resumed")
    assert resumed == pytest.approx(run_ranks(2, work, 3, 4)[0], rel=1e-5)
    assert resumed[2] != pytest.approx(resumed[0], rel=1e-3)


# The Python API


def test_retention():
    save = example("docs/retention.md")
    losses = {999: 0.1, 1000: 0.9, 1001: 0.3, 1002: 0.2, 1003: 0.4, 1004: 0.5, 1005: 0.6}
    state = {"w": np.ones(2)}
    for step, loss in losses.items():
        save.run(sk=sk, state=state, step=step, loss=loss)
    assert steps_of("runs/tuned") == [999, 1000, 1002, 1003, 1004, 1005]


def test_the_wrappers_name_the_parts_that_their_comments_say():
    whole, tall = numbered(8, 4), numbered(16, 4)
    parts = [whole[4:], tall[[0, 1, 2, 3, 8, 9]], whole.ravel()[16:], whole[4:].ravel()[6:11]]
    *shards, per_rank = example("docs/ranks.md#shards-made-by-hand").lines
    for number, (line, part) in enumerate(zip(shards, parts, strict=True)):
        shard = eval(line, {"sk": sk, "rank": 1, "local": np.zeros_like(part)})
        sk.save(str(number), {"w": numbered(*shard.global_shape)})
        sk.load(str(number), {"w": shard})
        assert np.array_equal(shard.local, part)
    sk.save("own", {"data": eval(per_rank)})
    sk.load("own", {"data": (own := sk.PerRank(None))})
    assert own.value == {"position": 17}


def test_moving_falls_back_on_the_old_run_only_once():
    state = pages.section("docs/moving.md").run(scenes.all_names())["state"]
    with sk.Checkpointer("runs/new") as ckpt:
        ckpt.save(4, state)
    assert example("docs/moving.md").run(sk=sk, state=scenes.fresh())["done"] == 4


@pytest.mark.parametrize(("sign", "format_"), [("-", "dcp"), ("+", "shardkeep")])
def test_moving_from_dcp(path, sign, format_):
    *save, load = example("docs/moving.md#torchdistributedcheckpoint").side(sign).lines
    names = {"dcp": dcp, "path": path, "state": {"w": torch.arange(3)}}
    exec("\n".join(save), names)
    exec(load, names | {"state": (state := {"w": torch.zeros(3, dtype=torch.int64)})})
    assert (sk.open(path).format, state["w"].tolist()) == (format_, [0, 1, 2])


# The program


SRUN = """srun() {
  for rank in $(seq 0 $(($2 - 1))); do
    SLURM_PROCID=$rank SLURM_NTASKS=$2 "${@:3}" &
    tasks+=($!)
  done
  for task in "${tasks[@]}"; do wait "$task"; done
}"""


@pytest.mark.heavy
def test_splitting_the_work():
    """torchrun is the real one, and srun is a stand-in."""
    scenes.save_run()
    commands = example("docs/program.md#splitting-the-work").text
    output = pages.shell(commands, before=SRUN, prefix=away_from_the_network())
    assert (output.count("gpt2-hf (hf)"), output.count("step-000000001 is")) == (1, 1)
    cli("convert", "runs/gpt2", "alone", "--to", "hf")
    assert contents("gpt2-hf") == contents("alone")


# Guides


def test_the_example_of_a_guide():
    config = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
    config |= {"vocab_size": 13, "tie_word_embeddings": True}
    guide = sk.Guide(example("docs/guides.md#the-format").text, config=config)
    whole = {"embed.weight": numbered(13, 4), "norm.weight": numbered(4)}
    whole["head.weight"] = whole["embed.weight"]
    shapes = {"qkv": (8, 4), "gate_up": (4, 4), "out": (4, 4), "down": (4, 2), "norm": (4,)}
    for n in range(2):
        whole |= {f"blocks.{n}.{k}.weight": numbered(*s, start=n) for k, s in shapes.items()}

    def shards_of(place):
        tp, stage, _ = place
        cuts = {"qkv": [2 * tp, 2 * tp + 1, 4 + tp, 6 + tp], "gate_up": [tp, 2 + tp], "norm": ...}
        cuts |= {"out": np.s_[:, 2 * tp : 2 * tp + 2], "down": np.s_[:, tp : tp + 1]}
        held = {f"blocks.0.{k}.weight": whole[f"blocks.{stage}.{k}.weight"][cuts[k]] for k in cuts}
        table = np.pad(whole["embed.weight"], [(0, 3), (0, 0)])[8 * tp :][:8]
        ends = [{"embed.weight": table}, {"head.weight": table, "norm.weight": numbered(4)}]
        return held | ends[stage]

    found = weights_in(write_megatron(Path("shards"), Layout(2, 2), shards_of), guide)
    np.testing.assert_equal(found, whole)


def test_a_guide_in_a_trainer():
    whole = {"embed.weight": numbered(37, 2)}
    for n in range(4):
        whole[f"blocks.{n}.qkv.weight"] = numbered(8, 2, start=n)
        whole[f"blocks.{n}.down.weight"] = numbered(2, 2, start=n)

    def work(rank):
        stage, tp = divmod(rank, 2)
        table = np.pad(whole["embed.weight"], [(0, 11), (0, 0)])
        model = {} if stage else {"embed.weight": table[24 * tp :][:24]}
        for n in range(2):
            qkv, down = (whole[f"blocks.{2 * stage + n}.{k}.weight"] for k in ("qkv", "down"))
            model[f"blocks.{n}.qkv.weight"] = qkv[[2 * tp, 2 * tp + 1, 4 + tp, 6 + tp]]
            model[f"blocks.{n}.down.weight"] = down[:, tp : tp + 1]
        names = {"tp_rank": tp, "tp_size": 2, "stage": stage, "stages": 2}
        save = example("docs/guides.md#in-a-trainer")
        return [save.run(sk=sk, state={"model": model}, **names)["done"] for _ in range(2)]

    assert run_ranks(4, work) == [[0, 1]] * 4
    np.testing.assert_equal(weights_in("runs/sharded"), whole)

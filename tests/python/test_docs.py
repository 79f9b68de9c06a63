"""Every block of the README and the docs runs in some test. pages.py says how a test takes one.

Here are the checks on all pages, and the blocks that need no more than PyTorch and transformers.
"""

import contextlib
import functools
import importlib.metadata
import os
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pages
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from by_hand import Layout, numbered, weights_in, write_deepspeed, write_megatron
from families import CONFIGS, TOKENS, changed, saved_model
from foreign import contents, fresh, snapshot, trained
from helpers import ROOT, agent_of, bits, cli, eventually, run_ranks, steps_of
from paddle_ranks import in_own_network
from pages import block

import shardkeep as sk

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


# All pages


def test_a_test_takes_every_block():
    assert not pages.untaken_blocks()


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", pages.prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_and_paths_lead_somewhere():
    broken = []
    for page in pages.PAGES:
        prose = pages.prose_of(page)
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = os.path.normpath(Path(page).parent / file) if file else page
            if not (ROOT / target).exists() or (anchor and anchor not in anchors_of(target)):
                broken.append((page, file, anchor))
        paths = re.findall(r"[` ]((?:bench|examples|scripts|src|tests)/[\w./-]+)[` ]", prose)
        broken += [(page, path) for path in paths if not (ROOT / path).exists()]
    assert not broken
    assert set(re.findall(r"\((docs/[\w-]+\.md)", pages.prose_of("README.md"))) == {
        *pages.PAGES[1:]
    }


def test_the_make_targets_are_the_makefiles():
    text = "".join((ROOT / page).read_text() for page in pages.PAGES)
    named = set(re.findall(r"(?:^|`)make ([a-z0-9-]+)", text, re.MULTILINE))
    targets = re.findall(r"^([a-z0-9-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert "test" in named and named <= set(targets)


def test_the_programs_page_has_its_commands_and_options():
    page = (ROOT / "docs/program.md").read_text()
    commands = re.findall(r"^  ([a-z]+) ", cli("--help").partition("ommands:")[2], re.MULTILINE)
    assert "convert" in commands and all(f"`{command} " in page for command in commands)
    helps = "".join(cli(command, "--help") for command in commands)
    of_others = {"--build", "--install", "--nproc-per-node", "--no-python", "--nodes"}
    options = functools.partial(re.findall, r"--[a-z][a-z-]*")
    assert set(options(page)) - of_others == set(options(helps))


# Commands that take minutes are run by tests of their own.


def is_in_a_test(pattern):
    files = set(Path(__file__).parent.glob("test_*.py")) - {Path(__file__)}
    return any(re.search(pattern, file.read_text()) for file in files)


def test_the_first_commands():
    demo, test, install = (
        line.split("#")[0].strip() for line in block("README.md", "make demo").lines
    )
    assert "python examples/demo.py" in pages.shell(f"cd {ROOT}; {demo} --dry-run")
    assert is_in_a_test("examples/demo.py")
    assert "pytest" in pages.shell(f"cd {ROOT}; {test} --dry-run")
    assert install == "pip install ." and is_in_a_test("def test_pip_installs")


def test_the_extra_for_s3_has_its_client():
    extra = re.fullmatch(
        r"pip install '\.\[(\w+)\]'\n", block("docs/object-stores.md", "pip install").text
    )[1]
    requirements = "\n".join(importlib.metadata.requires("shardkeep"))
    assert re.search(rf"^s3fs\b.*extra == .{extra}.$", requirements, re.MULTILINE)


# Training loops


def training(before_step=lambda step: None):
    """The names that the manual's loops take for granted. Every run of them is the same."""
    torch.manual_seed(0)
    state = fresh()
    model, optimizer, scheduler = state.values()

    def train_one_step():
        before_step(scheduler.last_epoch + 1)
        optimizer.zero_grad()
        model(torch.randint(37, (5,))).backward()
        optimizer.step()
        scheduler.step()

    return state | {"sk": sk, "state": state | {"rng": sk.RNG()}, "train_one_step": train_one_step}


def after_steps(steps):
    names = training()
    for _ in range(steps):
        names["train_one_step"]()
    return snapshot(names["state"])


def signal_at(fatal, number):
    return lambda step: step == fatal and os.kill(os.getpid(), number)


@pytest.mark.parametrize("page", ["README", "usage", "crashes"])
def test_the_loop_loses_no_step_to_a_kill(page):
    loop = {
        "README": block("README.md", "train_one_step"),
        "usage": block("docs/usage.md", '"runs/gpt2", keep=3)'),
        "crashes": block("docs/crashes.md", '"runs/gpt2", keep=3)'),
    }[page]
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

    loop = block("docs/overlap.md", "overlap=True")
    loop.run(steps=3, **large(training()))
    names = loop.run(steps=5, **large(training()))
    plain = large(training())
    for _ in range(5):
        plain["train_one_step"]()
    assert snapshot(names["state"]) == snapshot(plain["state"])
    with sk.Checkpointer("runs/gpt2", overlap=True) as ckpt:
        block("docs/overlap.md", "clamp_").run(**names | {"ckpt": ckpt, "step": 6, "torch": torch})
    assert bits(sk.open("runs/gpt2")["model/1.weight"][...]) == bits(plain["model"][1].weight)
    assert bits(names["model"][1].weight) == bits(plain["model"][1].weight.clamp(-0.01, 0.01))


def test_preemption():
    loop = block("docs/crashes.md", "preempt=True")

    def work(_):
        with pytest.raises(sk.Preempted) as raised:
            loop.run(steps=9, **training(signal_at(3, signal.SIGTERM)))
        return raised.value.step, raised.value.code

    assert run_ranks(1, work) == [(3, 128 + signal.SIGTERM)]
    assert steps_of("runs/gpt2") == [3]
    assert snapshot(loop.run(steps=5, **training())["state"]) == after_steps(5)


def test_an_agent_of_ones_own_serves_job_after_job():
    command = block("docs/crashes.md", "shardkeep agent").text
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
    loop = block("docs/data.md", "sk.Sampler")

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
    loop = block("docs/nodes.md", "node_local=True")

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
    assert "is whole" in block("docs/nodes.md", "rsync").shell(before=rsync)[-1]
    assert sk.open("gathered")["w"][...].tolist() == [1200, 1200, 1201, 1201, 1202, 1202]


# The Python API


def save_run(steps=(1,), **others):
    state = trained() | others
    with sk.Checkpointer("runs/gpt2") as ckpt:
        for step, loss in zip(steps, (0.5, 0.1, 0.9, 0.2, 0.8, 0.7, 0.6), strict=False):
            ckpt.save(step, state, metrics={"val_loss": loss})
    return state


def test_retention():
    save = block("docs/usage.md", "keep_best=best")
    losses = {999: 0.1, 1000: 0.9, 1001: 0.3, 1002: 0.2, 1003: 0.4, 1004: 0.5, 1005: 0.6}
    state = {"w": np.ones(2)}
    for step, loss in losses.items():
        save.run(sk=sk, state=state, step=step, loss=loss)
    assert steps_of("runs/tuned") == [999, 1000, 1002, 1003, 1004, 1005]


def test_opening():
    state = save_run()
    names = block("docs/usage.md", "plain_values()").run(sk=sk)
    assert (bits(names["rows"]), names["epoch"]) == (bits(state["model"].embed.weight[2:4]), 3)


def test_the_wrappers_name_the_parts_that_their_comments_say():
    whole, tall = numbered(8, 4), numbered(16, 4)
    parts = [whole[4:], tall[[0, 1, 2, 3, 8, 9]], whole.ravel()[16:], whole[4:].ravel()[6:11]]
    *shards, per_rank = block("docs/usage.md", "sk.FlatShard(").lines
    for number, (line, part) in enumerate(zip(shards, parts, strict=True)):
        shard = eval(line, {"sk": sk, "rank": 1, "local": np.zeros_like(part)})
        sk.save(str(number), {"w": numbered(*shard.global_shape)})
        sk.load(str(number), {"w": shard})
        assert np.array_equal(shard.local, part)
    sk.save("own", {"data": eval(per_rank)})
    sk.load("own", {"data": (own := sk.PerRank(None))})
    assert own.value == {"position": 17}


def test_moving_falls_back_on_the_old_run_once():
    old, fallback = trained(named=True), block("docs/moving.md", "runs/old")
    Path("runs/old").mkdir(parents=True)
    torch.save({key: part.state_dict() for key, part in old.items()} | {"step": 3}, "runs/old/a.pt")
    state = fresh()
    assert fallback.run(sk=sk, state=state)["done"] == 3
    assert snapshot(state) == snapshot(old)
    with sk.Checkpointer("runs/new") as ckpt:
        ckpt.save(4, state)
    assert fallback.run(sk=sk, state=fresh())["done"] == 4


@pytest.mark.parametrize(("sign", "format_"), [("-", "dcp"), ("+", "shardkeep")])
def test_moving_from_dcp(path, sign, format_):
    *save, load = block("docs/moving.md", "StorageWriter").side(sign).lines
    names = {"dcp": dcp, "path": path, "state": {"w": torch.arange(3)}}
    exec("\n".join(save), names)
    exec(load, names | {"state": (state := {"w": torch.zeros(3, dtype=torch.int64)})})
    assert (sk.open(path).format, state["w"].tolist()) == (format_, [0, 1, 2])


# The program


def test_convert():
    state = save_run(ema=(ema := fresh()["model"]))
    block("docs/program.md", "--only ema").shell()
    weights = state["model"].bfloat16().state_dict()
    assert contents("weights.safetensors") == {f"model/{k}": bits(v) for k, v in weights.items()}
    assert sk.open("ema-hf").format == "hf"
    assert contents("ema-hf")["model/up.weight"] == bits(ema.up.weight)


def test_prune():
    steps = [999, 1000, 1001, 1002, 1003, 1004, 1005]
    save_run(steps)
    [command] = block("docs/program.md", "shardkeep prune").lines
    assert "step-000001001" in pages.shell(command) and steps_of("runs/gpt2") == steps
    pages.shell(command.replace("--dry-run", ""))
    assert steps_of("runs/gpt2") == [1000, 1003, 1004, 1005]


SRUN = """srun() {
  for rank in $(seq 0 $(($2 - 1))); do
    SLURM_PROCID=$rank SLURM_NTASKS=$2 "${@:3}" &
    tasks+=($!)
  done
  for task in "${tasks[@]}"; do wait "$task"; done
}"""


@pytest.mark.heavy
def test_splitting_the_work():
    """The real torchrun, whose store listens on every interface. srun is a stand-in."""
    save_run()
    converted, verified = block("docs/program.md", "--split").shell(
        before=SRUN, prefix=in_own_network()
    )
    assert (converted.count("wrote"), verified.count("is whole")) == (1, 1)
    cli("convert", "runs/gpt2", "alone", "--to", "hf")
    assert contents("gpt2-hf") == contents("alone")


def save_zero_3():
    """Leaves runs/zero3 and base/config.json, and returns the weights."""
    import with_deepspeed

    def work(_):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(CONFIGS["gpt2"]())
        weights = {name: bits(tensor) for name, tensor in model.state_dict().items()}
        config = with_deepspeed.config_for(3, "fp32")
        engine = with_deepspeed.start(model, [{"params": [*model.parameters()], "lr": 0}], config)
        engine.backward(engine(TOKENS, labels=TOKENS).loss)
        engine.step()
        engine.save_checkpoint("runs/zero3")
        return weights

    CONFIGS["gpt2"]().save_pretrained("base")
    return run_ranks(2, work)[0]


@pytest.mark.heavy
def test_the_commands_on_other_systems_files():
    def exported():
        model = transformers.AutoModelForCausalLM.from_pretrained("gpt2-hf")
        return {name: bits(tensor) for name, tensor in model.state_dict().items()}

    saved_model("llama", "llama-hf")
    saved_model("gpt2", "imported")  # Here, so that each rank need not import it.
    weights = save_zero_3()
    assert "deepspeed" in block("docs/foreign.md", "runs/zero3").shell()[0]
    assert exported() == weights

    shutil.rmtree("gpt2-hf")
    save_run()
    inspected, verified, *_ = block("README.md", "shardkeep inspect").shell()
    assert "model/embed.weight" in inspected and "is whole" in verified
    assert exported() == weights
    assert len(list(Path("llama-megatron").glob("*/mp_rank_*"))) == 4 * 2
    cli("diff", "llama-megatron", "llama-hf", "--guide", "llama")


# Guides


def test_the_commands_with_guides():
    saved_model("llama", "llama-hf")
    cli("convert", "llama-hf", "runs/megatron", *Layout(2, 2).options())
    shards = [{"w": numbered(2, 3, start=6 * rank), "norm": numbered(3)} for rank in range(2)]
    write_deepspeed(Path("runs/custom"), shards)
    editor = "EDITOR=edit; edit() { sed -i 's/^# split w dim=?/split w dim=0/' $1; }"
    *_, planned = block("docs/guides.md", "shardkeep guide").shell(before=editor)
    assert len(list(Path("llama-mg").glob("*/mp_rank_*"))) == 4 * 2
    assert not changed("llama-hf", "llama-out")
    assert "model/w" in planned and not Path("whole").exists()
    assert np.array_equal(weights_in("runs/custom", "my.guide")["w"], numbered(4, 3))


def test_the_example_of_a_guide():
    config = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
    config |= {"vocab_size": 13, "tie_word_embeddings": True}
    guide = sk.Guide(block("docs/guides.md", "let kv").text, config=config)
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
        save = block("docs/guides.md", "sk.Coordinates")
        return [save.run(sk=sk, state={"model": model}, **names)["done"] for _ in range(2)]

    assert run_ranks(4, work) == [[0, 1]] * 4
    np.testing.assert_equal(weights_in("runs/sharded"), whole)


def test_to_and_from_paddles_files():
    """test_paddle_trainer_files.py has PaddleNLP itself write and read such folders."""
    model = saved_model("llama", "base")
    old = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    model(TOKENS, labels=TOKENS).loss.backward()
    old["optimizer"].step()
    sk.save("old", old)
    cli("convert", "old", "output/checkpoint-500", "--to", "paddle-unified", "--config", "base")

    assert "is whole" in block("docs/paddle-files.md", "shardkeep verify").shell()[0]
    assert contents("llama-hf") == {f"model/{k}": bits(v) for k, v in model.state_dict().items()}
    assert contents("llama-paddle").items() < contents("output/checkpoint-500").items()

    model = transformers.AutoModelForCausalLM.from_config(model.config)
    new = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    block("docs/paddle-files.md", "sk.load").run(sk=sk, **new)
    assert snapshot(new) == snapshot(old)


# Output


def test_the_benchmarks_output_is_what_it_prints_for_those_times(capsys):
    import chart
    import run as bench

    shown = block("docs/benchmarks.md", "Seconds, medians.").text
    for title, table in chart.tables_in(shown).items():
        samples = {key: [seconds] for key, seconds in table.items()}
        workload = next(name for name, kind in bench.WORKLOADS.items() if kind.__doc__ == title)
        bench.report(workload, samples, 0)

    def without_ratios(text):
        """They come from the rounds, and from more digits than the table has."""
        return re.sub(
            r"[\d.]+x (?=the|faster)|rounds .*? to \S+|\d+ MiB a|met|MISSED", "", text
        ).split()

    assert without_ratios(capsys.readouterr().out) == without_ratios(shown)
    assert chart.CHART.read_text() == chart.draw(chart.PAGE.read_text()), "run bench/chart.py"

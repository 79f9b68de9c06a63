"""Checkpoints with one file of torch.save for each rank, as verl and SkyRL leave them."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
import transformers
from families import TOKENS, saved_model
from foreign import Net, contents
from helpers import bits, cli, flip_bit, run_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardkeep as sk

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def file_of(folder, kind, rank, size=3):
    return folder / f"{kind}_world_size_{size}_rank_{rank}.pt"


def save_as_verl(folder, **states):
    folder.mkdir(parents=True, exist_ok=True)
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    for kind, state in states.items():
        torch.save(state, file_of(folder, kind, rank, size))


def whole(tensor):
    return bits(tensor.full_tensor() if isinstance(tensor, DTensor) else tensor)


def training_state(model):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def tensors_of(state):
    model, optimizer = state["model"], state["optimizer"]
    found = {f"model/{name}": whole(tensor) for name, tensor in model.state_dict().items()}
    for name, parameter in model.named_parameters():
        for key, tensor in optimizer.state.get(parameter, {}).items():
            found[f"optimizer/{name}/{key}"] = whole(tensor)
    return found


def seeded_net():
    torch.manual_seed(0)
    return Net()


@pytest.fixture(scope="module")
def saved_run(tmp_path_factory):
    """Two steps of FSDP2 on 3 ranks, and the tensors of the second. One rank has none of `gain`."""
    run = tmp_path_factory.mktemp("run")

    def work(rank):
        state = training_state(fully_shard(seeded_net(), mesh=init_device_mesh("cpu", (3,))))
        torch.manual_seed(rank)
        for step in (1, 2):
            state["model"](torch.randint(37, (5,))).backward()
            state["optimizer"].step()
            state["scheduler"].step()
            rng = {"cpu": torch.get_rng_state(), "numpy": np.random.RandomState(rank).get_state()}
            extra = {"lr_scheduler": state["scheduler"].state_dict(), "rank": rank, "tag": "a"}
            save_as_verl(
                run / f"global_step_{step}/actor",
                model=state["model"].state_dict(),
                optim=state["optimizer"].state_dict(),
                extra_state=extra | {"rng": rng | {"random": random.getstate()}},
            )
        return tensors_of(state), bits(torch.get_rng_state())

    results = run_ranks(3, work)
    torch.save({"position": 2}, run / "global_step_2/data.pt")
    (run / "latest_checkpointed_iteration.txt").write_text("2")
    return run, results[0][0], [generator for _, generator in results]


@pytest.fixture
def actor(saved_run, tmp_path):
    return shutil.copytree(saved_run[0] / "global_step_2/actor", tmp_path / "actor")


def under(key, tensors):
    return {name: value for name, value in tensors.items() if name.startswith(key)}


@pytest.mark.parametrize(
    "inside",
    [
        "",
        "global_step_2",
        "global_step_2/actor",
        "global_step_2/actor/optim_world_size_3_rank_1.pt",
    ],
)
def test_any_path_gives_the_whole_state(saved_run, inside):
    run, expected, _ = saved_run
    state = training_state(Net())
    sk.load(run / inside, state)
    assert tensors_of(state) == expected
    assert state["scheduler"].last_epoch == sk.open(run / inside).step == 2
    assert state["optimizer"].param_groups[0]["lr"] == pytest.approx(0.001)


def test_it_verifies_and_converts(saved_run, actor, path):
    _, expected, generators = saved_run
    cli("verify", actor)
    assert "tied to model/embed.weight" in cli("convert", actor, path, "--dry-run")
    cli("convert", actor, path)
    found = contents(path)
    assert under("model", found) | under("optimizer", found) == expected
    assert [found[f"rng/{rank}/cpu"] for rank in range(3)] == generators


@pytest.mark.slow
def test_two_ranks_resume_from_three(saved_run, actor):
    def work(_):
        state = training_state(fully_shard(Net(), mesh=init_device_mesh("cpu", (2,))))
        sk.load(actor, state)
        return tensors_of(state)

    assert run_ranks(2, work) == [saved_run[1]] * 2


def first_step(run, kind):
    return file_of(run / "global_step_1/actor", kind, 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a, _: file_of(a, "model", 2).unlink(), "model file of rank 2 is missing"),
        (lambda a, _: shutil.copy(file_of(a, "model", 1), file_of(a, "model", "01")), "1 twice"),
        (lambda a, _: shutil.copy(file_of(a, "model", 1), file_of(a, "model", 3)), "of rank 3"),
        (
            lambda a, _: shutil.copy(file_of(a, "model", 0), file_of(a, "model", 1)),
            "model_world_size_3_rank_1.pt' was saved by rank 0",
        ),
        (
            lambda a, _: shutil.copy(file_of(a, "model", 0), file_of(a, "model", 0, size=2)),
            "different sizes, such as 'model_world_size_2_rank_0.pt'",
        ),
        (
            lambda a, _: torch.save(Net().state_dict(), file_of(a, "model", 1)),
            "model_world_size_3_rank_1.pt' is not from the same save",
        ),
        (
            lambda a, run: shutil.copy(first_step(run, "optim"), a),
            "optim_world_size_3_rank_1.pt' is not from the same save",
        ),
        (
            lambda a, run: shutil.copy(first_step(run, "extra_state"), a),
            "extra_state_world_size_3_rank_1.pt' is not from the same save",
        ),
    ],
)
def test_files_that_do_not_go_together_are_named(saved_run, actor, change, message):
    change(actor, saved_run[0])
    with pytest.raises(sk.DamagedError, match=message):
        sk.load(actor, {"model": Net()})


def test_a_larger_jobs_files_under_a_smaller_ones_names(actor, tmp_path):
    for rank in (0, 1):
        shutil.copy(file_of(actor, "model", rank), file_of(tmp_path, "model", rank, size=2))
    assert "a job of at least 3 ranks" in cli("verify", tmp_path, status=1)


def test_a_damaged_shard_is_found(actor):
    file = file_of(actor, "model", 1)
    shard = sk.open(actor)["model/embed.weight"][13:26].tobytes()
    flip_bit(file, file.read_bytes().index(shard))
    with pytest.raises(sk.DamagedError, match=file.name):
        sk.load(actor, {"model": Net()})


def test_the_weights_outlast_a_lost_optimizer_file(saved_run, actor):
    file_of(actor, "optim", 1).unlink()
    with pytest.raises(sk.DamagedError, match="optimizer file of rank 1 is missing"):
        sk.load(actor, training_state(Net()), strict=False)
    state = training_state(Net())
    sk.load(actor, {"model": state["model"]})
    assert tensors_of(state) == under("model", saved_run[1])


def test_several_models_of_one_step_are_listed(actor, tmp_path):
    for name in ("actor", "critic"):
        shutil.copytree(actor, tmp_path / "global_step_2" / name)
    with pytest.raises(sk.InvalidError, match=r"'actor'.* 'critic'"):
        sk.open(tmp_path / "global_step_2")


@pytest.mark.parametrize("name", ["rank{}.pt", "step_0_model_rank_{:02}.pth"])
def test_other_names_with_a_rank(saved_run, actor, path, name):
    path.mkdir()
    for rank in range(3):
        shutil.copy(file_of(actor, "model", rank), path / name.format(rank))
    assert contents(path) == contents(path / name.format(2)) == under("model", saved_run[1])
    (path / name.format(2)).unlink()
    with pytest.raises(sk.DamagedError, match="rank 2 is missing"):
        sk.open(path / name.format(0))


def test_one_file_of_shards_is_not_read_alone(actor, tmp_path):
    shutil.copy(file_of(actor, "model", 0), tmp_path / "weights.pt")
    with pytest.raises(sk.InvalidError, match="only one rank's shards"):
        sk.load(tmp_path / "weights.pt", {"model": Net()}, strict=False)


@pytest.fixture(scope="module")
def on_four_ranks(tmp_path_factory):
    """One folder for each way in which four ranks hold a model."""
    root = tmp_path_factory.mktemp("four")

    def work(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        line = init_device_mesh("cpu", (4,))
        save_as_verl(root / "hsdp", model=fully_shard(seeded_net(), mesh=mesh).state_dict())
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        model = fully_shard(parallelize_module(seeded_net(), mesh["tp"], plan), mesh=mesh["dp"])
        save_as_verl(root / "tp", model=model.state_dict())
        shuffled = torch.distributed.DeviceMesh("cpu", [[0, 2], [1, 3]])
        by_hand = {
            name: distribute_tensor(t, shuffled, [Shard(t.ndim - 1), Shard(0)]) if t.ndim else t
            for name, t in seeded_net().state_dict().items()
        }
        save_as_verl(root / "by_hand", model=by_hand)
        save_as_verl(root / "slice", model=fully_shard(seeded_net(), mesh=mesh["dp"]).state_dict())
        for name, options in {"sharded": {}, "fsdp1": {"device_mesh": line}}.items():
            model = seeded_net().requires_grad_()
            model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)
            optimizer = torch.optim.AdamW(model.parameters(), 0)
            model(torch.arange(37)).backward()
            optimizer.step()
            with model.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
                save_as_verl(root / name, model=model.state_dict(), optim=optimizer.state_dict())

        own = torch.full((3,), float(rank))
        shard = DTensor.from_local(own, line, [Shard(0)])
        save_as_verl(root / "partial", model={"w": DTensor.from_local(own, line, [Partial()])})
        save_as_verl(root / "plain", model={"w": shard, "own": own})
        save_as_verl(root / "statistics", model={"w": shard, "norm.running_mean": own})
        replicated = DTensor.from_local(own, mesh, [Replicate(), Shard(0)])
        save_as_verl(root / "replicated", model={"w": replicated})
        (root / "nested").mkdir(exist_ok=True)
        nested = {"model": {"w": shard}, "step": 7, "rank": rank, "loss": rank / 3}
        torch.save(nested, root / f"nested/rank{rank}.pt")
        everywhere = distribute_tensor(torch.arange(3.0), line, [Replicate()])
        torch.save({"w": everywhere}, root / f"whole{rank}.pt")

        layers = [torch.nn.Linear(4, 4, bias=False) for _ in range(3)]
        model = fully_shard(torch.nn.Sequential(*layers), mesh=line)
        weights = list(model.parameters())
        optimizer = torch.optim.AdamW([{"params": weights[2:]}, {"params": weights[:2]}])
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        save_as_verl(root / "groups", model=model.state_dict(), optim=optimizer.state_dict())
        return whole(optimizer.state[weights[2]]["exp_avg"])

    return root, run_ranks(4, work)[0]


@pytest.mark.parametrize("layout", ["hsdp", "tp", "by_hand", "slice", "fsdp1", "sharded"])
def test_every_layout_gives_the_weights(on_four_ranks, layout):
    state = training_state(Net())
    sk.load(on_four_ranks[0] / layout, {"model": state["model"]})
    assert tensors_of(state) == tensors_of(training_state(seeded_net()))


@pytest.mark.parametrize("layout", ["fsdp1", "sharded"])
def test_fsdp1s_flat_optimizer_is_a_gap(on_four_ranks, layout):
    with pytest.raises(sk.InvalidError, match=r"flat parts.*!optimizer"):
        sk.load(on_four_ranks[0] / layout, training_state(Net()), strict=False)


def test_an_optimizer_of_several_groups_stays_by_position(on_four_ranks):
    root, expected = on_four_ranks
    found = contents(root / "groups")
    assert found["optimizer/@param0/exp_avg"] == expected
    assert "optimizer/0.weight/exp_avg" not in found


def test_a_partial_dtensor_is_refused(on_four_ranks):
    with pytest.raises(sk.InvalidError, match="placement Partial"):
        sk.open(on_four_ranks[0] / "partial")


@pytest.mark.parametrize(
    ("layout", "name", "second"),
    [("plain", "own", [1] * 3), ("replicated", "w", [2] * 3 + [3] * 3)],
)
def test_copies_that_differ_must_be_chosen(on_four_ranks, path, layout, name, second):
    folder = on_four_ranks[0] / layout
    assert "differ" in cli("convert", folder, path, "--to", "safetensors", status=2)
    with pytest.raises(sk.InvalidError, match=r"rank 0 and rank [12] differ"):
        sk.open(folder)[f"model/{name}"][...]
    assert sk.open(folder, copies=1)[f"model/{name}"][...].tolist() == second


def test_running_statistics_are_the_lowest_ranks(on_four_ranks):
    assert sk.open(on_four_ranks[0] / "statistics")["model/norm.running_mean"][...].sum() == 0


def test_a_nested_state_with_numbers_of_each_rank(on_four_ranks):
    state = {"model": {"w": torch.zeros(12)}, "step": 0}
    sk.load(on_four_ranks[0] / "nested", state)
    assert (state["model"]["w"].tolist(), state["step"]) == (sorted([0, 1, 2, 3] * 3), 7)
    with pytest.raises(sk.InvalidError, match="differs among the ranks"):
        sk.load(on_four_ranks[0] / "nested", {"loss": 0.0})


def test_one_file_with_all_of_its_dtensors(on_four_ranks):
    assert sk.open(on_four_ranks[0] / "whole3.pt")["model/w"][...].tolist() == [0, 1, 2]


def test_an_export_finds_the_config_and_gives_the_same_logits(tmp_path):
    model = saved_model("qwen2", tmp_path / "base")
    model.config.save_pretrained(tmp_path / "actor/huggingface")
    (tmp_path / "actor/huggingface/tokenizer.json").write_text("{}")

    def work(_):
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        save_as_verl(tmp_path / "actor", model=model.state_dict(), optim={})

    run_ranks(2, work)
    cli("convert", tmp_path / "actor", tmp_path / "out", "--to", "hf")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert torch.equal(exported(TOKENS).logits, model(TOKENS).logits)
    assert (tmp_path / "out/tokenizer.json").exists()


@pytest.mark.heavy
@pytest.mark.parametrize("trainer", ["verl", "skyrl"])
def test_a_lora_run_exports_its_adapter(tmp_path, trainer):
    import peft

    base_folder, actor = tmp_path / "base", tmp_path / "actor"
    base = saved_model("llama", base_folder)
    base.config.save_pretrained(actor / "huggingface")
    settings = {"r": 2, "lora_alpha": 6, "task_type": "CAUSAL_LM"}
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **settings)
    model = peft.get_peft_model(base, config)
    if trainer == "verl":
        (actor / "lora_train_meta.json").write_text(json.dumps(settings))
    else:
        model.save_pretrained(actor / "lora_adapter")

    def work(_):
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        save_as_verl(actor, model=model.state_dict())

    run_ranks(2, work)
    cli("convert", actor, tmp_path / "out", "--to", "hf")
    fresh = transformers.AutoModelForCausalLM.from_pretrained(base_folder)
    exported = peft.PeftModel.from_pretrained(fresh, tmp_path / "out")
    assert torch.equal(exported(TOKENS).logits, model(TOKENS).logits)
    cli("convert", actor, tmp_path / "all", "--to", "hf", "--merge-adapter")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "all")
    torch.testing.assert_close(merged(TOKENS).logits, model(TOKENS).logits, atol=1e-4, rtol=1e-4)

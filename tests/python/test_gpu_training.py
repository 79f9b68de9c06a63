"""Real training on a GPU, with NCCL between the ranks: killed, resumed, resharded and exported."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformers
from helpers import bits, cli, differing, needs_gpu, run_ranks
from resuming import launch
from small_models import logits_of, on_meta, small_model, tensors_of
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FullyShardedDataParallel,
    MixedPrecisionPolicy,
    fully_shard,
)

import shardkeep as sk

DEVICE = "cuda"
pytestmark = [needs_gpu, pytest.mark.filterwarnings("ignore")]
Llama = transformers.LlamaForCausalLM  # Imported here, so that the ranks inherit it.
STEPS = 6


def llama(seed):
    """It has tensors that cross the bus alone, that are joined, and that are never deferred."""
    torch.manual_seed(seed)
    sizes = {"vocab_size": 3001, "hidden_size": 256, "intermediate_size": 690}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    return Llama(transformers.LlamaConfig(**sizes, attention_dropout=0.1, use_cache=False))


def shard(model, **options):
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, **options)
    return model


LAYOUTS = {
    "plain": lambda model: model.to(DEVICE),
    "ddp": lambda model: torch.nn.parallel.DistributedDataParallel(model.to(DEVICE)),
    "fsdp2": lambda model: shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16)),
    "offload": lambda model: shard(model, offload_policy=CPUOffloadPolicy()),
    "fsdp1": lambda model: FullyShardedDataParallel(
        model, device_id=torch.empty(0, device=DEVICE).device, use_orig_params=True
    ),
}


def gathered(model, optimizer):
    """All of the state, through PyTorch alone."""
    is_fsdp1 = isinstance(model, FullyShardedDataParallel)
    options = StateDictOptions(full_state_dict=is_fsdp1)
    weights, moments = get_state_dict(model, optimizer, options=options)
    for name, own in moments["state"].items():
        weights |= {f"{name}/{key}": tensor for key, tensor in own.items()}
    return {name: bits(tensor.to(DEVICE)) for name, tensor in weights.items()}


def train(watch, path, seed, layout, device, overlap=False):
    model = LAYOUTS[layout](llama(seed))
    optimizer = torch.optim.AdamW(model.parameters(), fused=layout != "offload")
    scaler = torch.amp.GradScaler(device, growth_interval=2, enabled=layout == "plain")
    torch.manual_seed(10 * seed + dist.get_rank())
    state = {"model": model, "optimizer": optimizer, "scaler": scaler, "rng": sk.RNG()}
    with sk.Checkpointer(path, overlap=overlap) as ckpt:
        for step in range((ckpt.restore(state) or 0) + 1, STEPS + 1):
            tokens = torch.randint(3001, (2, 32), device=device)
            with torch.autocast(device, torch.float16, enabled=scaler.is_enabled()):
                loss = model(tokens, labels=tokens).loss
            scaler.scale(loss).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
            watch.note(step, loss.item())
            watch.batch()
            ckpt.save(step, state, persist=False)
        return gathered(model, optimizer), ckpt.restored_from


@pytest.mark.parametrize(
    ("layout", "ranks", "overlap", "then"),
    [
        ("plain", 1, True, ("fsdp2", 2)),
        ("ddp", 2, False, ("fsdp1", 1)),
        ("fsdp2", 2, True, ("plain", 1)),
        ("fsdp2", 2, False, ("fsdp2", 3)),
        ("offload", 2, True, ("ddp", 1)),
        ("fsdp1", 2, True, ("fsdp2", 1)),
    ],
)
def test_a_loop_that_is_killed_ends_bit_equal(tmp_path, layout, ranks, overlap, then):
    run, options = tmp_path / "run", {"layout": layout, "device": DEVICE, "overlap": overlap}
    unbroken = launch(ranks, train, tmp_path / "unbroken", 1, **options)
    launch(ranks, train, run, 1, fatal=4, **options)
    for own, expected in zip(launch(ranks, train, run, 2, **options), unbroken, strict=True):
        assert own.notes == expected.notes[3:]
        assert not differing(own.tensors[0], expected.tensors[0])
        assert own.tensors[1] == "memory"

    def load(_):
        model = LAYOUTS[then[0]](llama(3))
        optimizer = torch.optim.AdamW(model.parameters())
        sk.load(run, {"model": model, "optimizer": optimizer})
        return gathered(model, optimizer)

    def export(_):
        cli("convert", run, tmp_path / "hf", "--to", "hf", asks=False)
        return {k: bits(x) for k, x in Llama.from_pretrained(tmp_path / "hf").state_dict().items()}

    final = unbroken[0].tensors[0]
    assert not differing(run_ranks(then[1], load, device=DEVICE)[0], final)
    assert not differing(run_ranks(1, export)[0], {k: x for k, x in final.items() if "/" not in k})


@pytest.mark.parametrize("how", ["built there", "meta, sharded", "empty, sharded"])
def test_a_model_starts_from_a_hugging_face_folder(path, how):
    def work(rank):
        model = small_model("Qwen3MoeForCausalLM")
        model.save_pretrained(path / str(rank), is_main_process=True)
        dist.barrier()
        expected = copy.deepcopy(model).to(DEVICE)
        if how == "built there":
            model = small_model("Qwen3MoeForCausalLM", seed=1).to(DEVICE)
        else:
            model = shard(on_meta(model))
        if how == "empty, sharded":
            model.to_empty(device=DEVICE)
        sk.load(path / "0", {"model": model})
        assert not differing(tensors_of(model), tensors_of(expected))
        assert {x.device.type for x in (*model.parameters(), *model.buffers())} == {DEVICE}
        with torch.device(DEVICE):
            assert torch.equal(logits_of(model), logits_of(expected))

    run_ranks(2, work, device=DEVICE)


def check_resume(work, path, ranks, plain, options):
    options = options | {"device": DEVICE}
    unbroken = launch(ranks, work, path / "unbroken", 1, device=DEVICE, **plain)
    launch(ranks, work, path / "run", 1, fatal=13, **options)
    for own, expected in zip(
        launch(ranks, work, path / "run", 2, **options), unbroken, strict=True
    ):
        assert 0 < len(own.notes) <= len(expected.notes) - 10
        assert own.notes == expected.notes[-len(own.notes) :]
        assert not differing(own.tensors, expected.tensors)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (1, {"fp16": True, "dataloader_num_workers": 1}),
        (1, {"bf16": True, "lora": True, "checkpointer": {"overlap": True}}),
        (2, {"per_device_train_batch_size": 2}),
        (2, {"per_device_train_batch_size": 2, "sharded": 2, "bf16": True}),
    ],
)
def test_the_trainer_ends_bit_equal_to_the_plain_one(tmp_path, ranks, options):
    import with_transformers as real

    plain = {key: value for key, value in options.items() if key != "checkpointer"}
    plain |= {"kind": real.Watched, "save_strategy": "no"}
    check_resume(real.train, tmp_path, ranks, plain, options)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (1, {"precision": "16-mixed", "data": "ours"}),
        (2, {"size": 2, "saving": {"checkpointer": {"overlap": True}}}),
        (2, {"size": 2, "sharded": 2}),
    ],
)
def test_lightning_ends_bit_equal(tmp_path, ranks, options):
    import with_lightning

    check_resume(with_lightning.fit, tmp_path, ranks, options, options)

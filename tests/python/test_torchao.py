"""torchao's low-bit optimizers, quantized weights and float8 training resume exactly."""

import pytest
import torch
import torch.distributed as dist
from helpers import bits, cli, differing, run_ranks
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import shardkeep as sk

pytestmark = pytest.mark.heavy


@pytest.fixture(autouse=True)
def ao():
    import torchao.float8
    import torchao.optim
    import torchao.prototype.quantized_training
    import torchao.quantization

    with torch.compiler.set_stance("force_eager"):  # Compiling each step takes most of a minute.
        yield torchao


def model_of(seed, rows=96, columns=256, dtype=torch.float32):
    torch.manual_seed(seed)
    layers = torch.nn.Linear(columns, rows), torch.nn.Tanh(), torch.nn.Linear(rows, 32)
    return torch.nn.Sequential(*layers).to(dtype)


def shard(model, **options):
    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    return fully_shard(model, mesh=mesh, **options)


WRAPS = {None: lambda m: m, "ddp": torch.nn.parallel.DistributedDataParallel, "fsdp2": shard}


def state_of(seed, kind, wrap=None, change=lambda _: None, options=None, **sizes):
    change(model := model_of(seed, **sizes))
    model = WRAPS[wrap](model)
    trained = [p for p in model.parameters() if p.requires_grad]
    return {"model": model, "optimizer": kind(trained, **options or {}), "rng": sk.RNG()}


def train(state, steps, after=lambda _: None):
    model, first = state["model"], next(state["model"].parameters())
    rank = dist.get_rank() if dist.is_initialized() else 0
    for step in steps:
        generator = torch.Generator().manual_seed(10 * step + rank)
        batch = torch.randn(16, first.shape[1], generator=generator).to(first.dtype)
        model(batch).float().square().mean().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        after(model)
    return contents(state)


def leaves(name, tensor):
    if not hasattr(tensor, "__tensor_flatten__"):
        return {name: bits(tensor)}
    keys = set(tensor.__tensor_flatten__()[0]) - {"_precomputed_scale", "device_mesh"}
    return {k: x for key in keys for k, x in leaves(f"{name}/{key}", getattr(tensor, key)).items()}


def contents(state):
    """The bytes of all that this rank has."""
    found = {}
    for name, tensor in state["model"].state_dict(keep_vars=True).items():
        found |= leaves(name, tensor)
        for key, item in state["optimizer"].state.get(tensor, {}).items():
            found |= leaves(f"{name}/{key}", item)
    return found


def check_resume(path, make, after=lambda _: None, **options):
    expected = train(make(1), range(4), after)
    with sk.Checkpointer(path, **options) as ckpt:
        state = make(1)
        assert ckpt.restore(state) is None
        train(state, range(2), after)
        ckpt.save(2, state)
        train(state, [7], after)
    with sk.Checkpointer(path) as ckpt:
        for live in (make(2), state):  # A new one, and one that has gone further.
            assert ckpt.restore(live) == 2
            assert differing(train(live, range(2, 4), after), expected) == []
    return expected


def on_ranks(wrap, work, ranks=2):
    return run_ranks(ranks, lambda _: work())[0] if wrap else work()


def stored(path):
    return {name: bits(x[...]) for name, x in sk.open(path).items() if not name.startswith("rng")}


@pytest.mark.parametrize("wrap", ["fsdp2", "ddp", None])
@pytest.mark.parametrize("name", ["AdamW8bit", "Adam8bit", "AdamW4bit", "AdamWFp8"])
def test_a_low_bit_optimizer_resumes_bit_equal(ao, path, name, wrap):
    def make(seed):
        return state_of(seed, getattr(ao.optim, name), wrap)

    found = on_ranks(wrap, lambda: check_resume(path, make, overlap=wrap == "ddp"))
    assert any(key.endswith("/codes") for key in found)


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
@pytest.mark.parametrize("rows", [96, 47])
def test_low_bit_state_reshards(ao, tmp_path, name, rows):
    """With 47 rows, the shards are uneven, and torchao would not quantize the smallest."""

    def work(source, target, wrap="fsdp2"):
        state = state_of(1, getattr(ao.optim, name), wrap, rows=rows)
        del state["rng"]
        sk.load(tmp_path / source, state) if source else train(state, range(2))
        sk.save(tmp_path / target, state)
        train(state, [2])

    run_ranks(2, lambda _: work(None, "2"))
    run_ranks(3, lambda _: work("2", "3"))
    run_ranks(4, lambda _: work("3", "4"))
    work("4", "1", None)
    run_ranks(2, lambda _: work("1", "again"))
    assert "optimizer/0.weight/exp_avg/codes" in stored(tmp_path / "2")
    for other in ("3", "4", "1", "again"):
        assert differing(stored(tmp_path / other), stored(tmp_path / "2")) == []


def test_a_low_bit_optimizer_of_bfloat16_weights_resumes(ao, path):
    check_resume(path, lambda seed: state_of(seed, ao.optim.AdamW8bit, dtype=torch.bfloat16))


def test_cuts_through_a_block_are_refused(ao, path):
    def make(seed):
        return state_of(seed, ao.optim.AdamW8bit, "fsdp2", rows=128, columns=128)

    def load(_):
        with pytest.raises(
            sk.InvalidError, match=r"cannot be resharded.*\[4., 128\].*blocks of 256"
        ):
            sk.load(path, make(2))
        sk.load(path, make(2), only="!optimizer")

    run_ranks(2, lambda _: check_resume(path, make))
    run_ranks(3, load)


def test_state_that_only_some_ranks_quantize_resumes_on_those_ranks(ao, path):
    def make(seed, wrap="fsdp2"):
        return state_of(seed, ao.optim.AdamW8bit, wrap, rows=129, columns=64)

    found = run_ranks(2, lambda _: check_resume(path, make))
    assert ["0.weight/exp_avg/_local_tensor/codes" in own for own in found] == [False, True]
    with pytest.raises(sk.InvalidError, match="OptimState8bit, which cannot be resharded"):
        sk.load(path, make(1, None), strict=False)


def as_files(state):
    return {key: state[key].state_dict() for key in ("model", "optimizer")}


@pytest.mark.parametrize("as_file", [False, True])
def test_another_optimizer_or_block_size_is_an_error(ao, path, as_file):
    train(state := state_of(1, ao.optim.AdamW8bit), range(1))
    torch.save(as_files(state), path) if as_file else sk.save(path, state)
    for kind, options, message in (
        (ao.optim.AdamW8bit, {"block_size": 128}, "OptimState8bit whose .*(scale|block_size)"),
        (ao.optim.AdamW4bit, {}, "OptimState8bit in the checkpoint, but a .*OptimState4bit"),
        (torch.optim.AdamW, {}, "OptimState8bit, which AdamW does not keep"),
    ):
        with pytest.raises(sk.InvalidError, match=message):
            sk.load(path, state_of(2, kind, options=options), strict=False)


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_low_bit_state_resumes_from_torch_save(ao, tmp_path, name):
    def make(seed, wrap=None):
        state = state_of(seed, getattr(ao.optim, name), wrap, rows=95)
        return {key: state[key] for key in ("model", "optimizer")}

    def save(rank):
        train(state := make(1, "fsdp2"), range(2))
        torch.save(as_files(state), tmp_path / f"ranks/rank{rank}.pt")
        sk.save(tmp_path / "own", state)

    (tmp_path / "ranks").mkdir()
    run_ranks(2, save)
    sk.load(tmp_path / "own", expected := make(2))
    torch.save(as_files(expected), tmp_path / "one.pt")
    final = train(expected, range(2, 4))
    for source in ("ranks", "one.pt"):
        sk.load(tmp_path / source, state := make(3))
        assert differing(train(state, range(2, 4)), final) == []


def test_fsdp1_with_a_low_bit_optimizer_is_refused_at_the_start(ao, path):
    def work(_):
        model = FullyShardedDataParallel(model_of(1), device_id=torch.device("cpu"))
        state = {"model": model, "optimizer": ao.optim.AdamW8bit(model.parameters())}
        with (
            sk.Checkpointer(path) as ckpt,
            pytest.raises(sk.InvalidError, match=r"AdamW8bit.*FSDP1"),
        ):
            ckpt.restore(state)

    run_ranks(2, work)


def test_deepspeed_with_a_low_bit_optimizer_is_refused_at_the_start(ao, path):
    import with_deepspeed as real

    def work(_):
        real.join()
        model, config = model_of(1), real.config_for(2, zero_allow_untested_optimizer=True)
        optimizer = ao.optim.AdamW8bit(model.parameters())
        engine = real.deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        refusal = pytest.raises(sk.InvalidError, match=r"AdamW8bit.*DeepSpeed")
        with sk.Checkpointer(path) as ckpt, refusal:
            ckpt.restore({"engine": engine})

    run_ranks(2, work)


def test_a_guides_model_parallelism_is_refused_at_the_start(ao, path):
    def work(rank):
        place = {"guide": sk.Guide().split("*"), "coordinates": sk.Coordinates(tp=(rank, 2))}
        refusal = pytest.raises(sk.InvalidError, match=r"OptimState8bit.*guide cannot place")
        with sk.Checkpointer(path, **place) as ckpt, refusal:
            ckpt.restore(state_of(1, ao.optim.AdamW8bit))

    run_ranks(2, work)


def test_dcps_own_files_of_low_bit_state_are_refused_by_name(ao, path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    def save(_):
        train(state := state_of(1, ao.optim.AdamW8bit, "fsdp2"), range(1))
        optimizer = get_optimizer_state_dict(state["model"], state["optimizer"])
        dcp.save({"model": state["model"].state_dict(), "optimizer": optimizer}, checkpoint_id=path)

    run_ranks(2, save)
    state = state_of(2, ao.optim.AdamW8bit)
    with pytest.raises(sk.InvalidError, match="OptimState8bit, and DCP's files"):
        sk.load(path, {key: state[key] for key in ("model", "optimizer")})


def to_nf4(model):
    from torchao.quantization import to_nf4

    weight = model[0].weight.detach()
    model[0].weight = torch.nn.Parameter(to_nf4(weight, 64, 16), requires_grad=False)


def change_for(ao, scheme):
    training, weights = ao.prototype.quantized_training, ao.quantization
    configs = {
        "int8 training": training.int8_weight_only_quantized_training,
        "int8 mixed": training.int8_mixed_precision_training,
        "int8": weights.Int8WeightOnlyConfig,
        "int8 dynamic": weights.Int8DynamicActivationInt8WeightConfig,
        "float8": weights.Float8WeightOnlyConfig,
        "intx": weights.IntxWeightOnlyConfig,
    }
    if scheme == "nf4":
        return to_nf4
    return lambda model: weights.quantize_(model, configs[scheme](), lambda _, name: name == "0")


@pytest.mark.parametrize(
    ("scheme", "wrap"),
    [
        *(
            (s, None)
            for s in (
                "int8 training",
                "int8 mixed",
                "int8",
                "int8 dynamic",
                "float8",
                "intx",
                "nf4",
            )
        ),
        *((s, "fsdp2") for s in ("int8 training", "nf4")),
    ],
)
def test_quantized_weights_resume_and_reshard(ao, tmp_path, scheme, wrap):
    def make(seed, wrap=wrap):
        return state_of(seed, ao.optim.AdamW8bit, wrap, change_for(ao, scheme))

    on_ranks(wrap, lambda: check_resume(tmp_path / "run", make))
    sk.load(tmp_path / "run", {"model": (model := make(3, None)["model"])})
    torch.save(model.state_dict(), tmp_path / "model.pt")
    sk.load(tmp_path / "model.pt", {"model": (other := make(4, None)["model"])})
    sk.save(tmp_path / "again", {"model": other})
    again, run = stored(tmp_path / "again"), stored(tmp_path / "run")
    assert again == {name: x for name, x in run.items() if name.startswith("model/")}
    assert bits(other(torch.ones(16, 256))) == bits(model(torch.ones(16, 256)))


@pytest.mark.parametrize("precomputes", [True, False])
def test_float8_training_resumes_and_its_weights_are_plain(ao, tmp_path, precomputes):
    config = ao.float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    after = ao.float8.precompute_float8_dynamic_scale_for_fsdp if precomputes else lambda _: None

    def convert(model):
        ao.float8.convert_to_float8_training(model, config=config)

    def work(rank):
        def make(seed):
            return state_of(seed, torch.optim.AdamW, "fsdp2", convert)

        check_resume(tmp_path / "run", make, after, overlap=True)
        sk.load(tmp_path / "run", state := make(3))
        after(state["model"])
        torch.save(state["model"].state_dict(), tmp_path / f"ranks/rank{rank}.pt")

    (tmp_path / "ranks").mkdir()
    run_ranks(2, work)
    cli("convert", tmp_path / "ranks", tmp_path / "model.safetensors")
    sk.load(tmp_path / "run", {"model": (plain := model_of(5))})
    convert(wrapped := model_of(6))
    sk.load(tmp_path / "model.safetensors", {"model": wrapped})
    assert bits(wrapped[0].weight._tensor) == bits(plain[0].weight)


def test_the_adapter_of_a_quantized_base_exports_and_the_base_does_not(ao, tmp_path):
    import peft
    import transformers
    from small_models import small_model

    def base_of(seed):
        torch.manual_seed(seed)
        quantization = transformers.TorchAoConfig(ao.quantization.Int8WeightOnlyConfig())
        return transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / f"base{seed}", quantization_config=quantization
        )

    for seed in (1, 2):
        small_model("LlamaForCausalLM", seed).save_pretrained(tmp_path / f"base{seed}")
    tokens = torch.arange(4)[None]
    sk.save(tmp_path / "whole", {"model": (base := base_of(1))})
    sk.load(tmp_path / "whole", {"model": (other := base_of(2))})
    assert bits(other(tokens).logits) == bits(base(tokens).logits)
    assert "Int8Tensor" in cli(
        "convert", tmp_path / "whole", tmp_path / "no", "--to", "hf", status=2
    )

    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    sk.save(tmp_path / "run", {"model": (model := peft.get_peft_model(base, config))})
    cli("convert", tmp_path / "run", tmp_path / "adapter", "--to", "hf")
    again = peft.PeftModel.from_pretrained(other, tmp_path / "adapter")
    assert bits(again(tokens).logits) == bits(model(tokens).logits)
    merge = ("convert", tmp_path / "run", tmp_path / "merged", "--to", "hf", "--merge-adapter")
    assert "Int8Tensor" in cli(*merge, status=2)
    cli(*merge, "--base", tmp_path / "base1")


@pytest.mark.parametrize(("ranks", "sharded"), [(1, 0), (2, 0), (2, 2)])
def test_the_trainer_resumes_adamw_torch_8bit_bit_equal(tmp_path, ranks, sharded):
    import with_transformers as real
    from resuming import launch

    def train_wide(*arguments, **options):
        def wide(seed, *_):
            torch.manual_seed(seed)
            sizes = {"vocab_size": 130, "n_positions": 6, "n_embd": 64, "n_layer": 1, "n_head": 2}
            config = real.transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
            return real.transformers.GPT2LMHeadModel(config)

        def tensors_of(model, optimizer, *_):
            return contents({"model": model, "optimizer": optimizer})

        real.model_of, real.tensors_of = wide, tensors_of
        return real.train(*arguments, optim="adamw_torch_8bit", sharded=sharded, **options)

    plain = {"kind": real.Watched, "save_strategy": "no"}
    unbroken = launch(ranks, train_wide, tmp_path / "unbroken", 1, **plain)
    launch(ranks, train_wide, tmp_path / "run", 1, fatal=7)
    resumed = launch(ranks, train_wide, tmp_path / "run", 2)
    for own, expected in zip(resumed, unbroken, strict=True):
        assert 0 < len(own.notes) < len(expected.notes)
        assert own.notes == expected.notes[-len(own.notes) :]
        assert any(key.endswith("/codes") for key in own.tensors)
        assert differing(own.tensors, expected.tensors) == []


def test_zero_redundancy_saves_the_low_bit_optimizer_that_it_wraps(ao, path):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def kind(parameters):
        return ZeroRedundancyOptimizer(parameters, ao.optim.AdamW8bit)

    run_ranks(2, lambda _: check_resume(path, lambda seed: state_of(seed, kind, "ddp")))
    assert "optimizer/0.weight/exp_avg/codes" in stored(path)


def test_its_adamw_with_plain_state_resumes_bit_equal(ao, path):
    check_resume(path, lambda seed: state_of(seed, ao.optim._AdamW))

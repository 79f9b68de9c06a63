"""The real DeepSpeed with tensor parallelism, and resuming from our universal folders."""

import itertools
import types

import pytest
import torch
import transformers
from by_hand import add_parameters
from families import LLAMA, SHARED, changed, saved_model
from foreign import contents, trained
from helpers import bits, cli, differing, run_ranks

import shardkeep as sk

pytestmark = pytest.mark.heavy
UNIVERSAL = {"checkpoint": {"load_universal": True}}
FP32_SUMS = {"data_types": {"grad_accum_dtype": "fp32"}}
WITH_FROZEN_WEIGHTS = ("--to", "deepspeed-universal", "--allow", "untrained-weights")


@pytest.fixture(scope="module")
def ds():
    import with_deepspeed

    return with_deepspeed


def resumed_from(ds, folder, size, config):
    def work(_):
        engine = ds.engine_for(config | UNIVERSAL, seed=1)
        _, client = engine.load_checkpoint(str(folder))
        truth = ds.live_truth(engine)
        scale = getattr(engine.optimizer, "loss_scale", None)
        found = truth, client.get("epoch"), engine.global_steps, scale
        ds.train(engine, 1)
        return found

    return run_ranks(size, work)[0]


@pytest.mark.parametrize(("saved", "stage", "dtype"), [(3, 2, "bf16"), (2, 3, "fp16")])
def test_deepspeed_resumes_from_our_universal_folder(ds, tmp_path, saved, stage, dtype):
    config = ds.config_for(saved, dtype)
    if dtype == "fp16":
        config["fp16"]["initial_scale_power"] = 6
    truth = ds.save(tmp_path / "zero", 3, config)
    cli("convert", tmp_path / "zero", tmp_path / "out", *WITH_FROZEN_WEIGHTS)
    found, *others = resumed_from(ds, tmp_path / "out", 2, ds.config_for(stage, dtype))
    assert len(found) == 18
    assert not differing(truth | found, truth)
    assert others == [5, 2, 64.0 if dtype == "fp16" else 1.0]


def test_deepspeed_resumes_what_plain_pytorch_trained(ds, tmp_path):
    state = trained()
    del state["scheduler"]
    first, second = state["optimizer"].param_groups  # The engine has two, and this will have one.
    first["params"] += second["params"]
    state["optimizer"].param_groups.pop()
    sk.save(tmp_path / "ours", state)
    cli("convert", tmp_path / "ours", tmp_path / "out", *WITH_FROZEN_WEIGHTS)
    found = resumed_from(ds, tmp_path / "out", 3, ds.config_for(1, **FP32_SUMS))[0]
    truth = contents(tmp_path / "ours")
    assert not differing(truth | found, truth)


MODELS = {
    "uneven": lambda: transformers.LlamaConfig(**LLAMA | {"intermediate_size": 25}),
    "fused": lambda: transformers.Phi3Config(pad_token_id=0, **LLAMA),
    "one key-value head": lambda: transformers.GPTBigCodeConfig(
        n_embd=32, n_layer=2, n_head=4, n_positions=16, **SHARED
    ),
}


FUSED = {
    "use_default_specs": False,
    "layer_specs": [
        {"patterns": [r".*\.(o|down)_proj\.weight$"], "partition_type": "row"},
        {"patterns": [r".*\.qkv_proj\.weight$"], "shape": [[32, 8, 8], -1], "partition_dim": 0},
        {"patterns": [r".*\.gate_up_proj\.weight$"], "shape": [2, -1], "partition_dim": 0},
    ],
}


def split_engine(ds, kind, tp, seed, **options):
    ds.join()
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(MODELS[kind]())
    for parameter in model.parameters():
        parameter.data = torch.randn_like(parameter).bfloat16().float()
    whole = {f"model/{name}": bits(tensor) for name, tensor in model.state_dict().items()}
    config = ds.config_for(2, tensor_parallel={"autotp_size": tp}, **options)
    if kind == "fused":
        config["tensor_parallel"]["partition_config"] = FUSED
    config["optimizer"] = {"type": "AdamW", "params": {"torch_adam": True}}
    return ds.deepspeed.initialize(model=model, config=config)[0], whole


@pytest.mark.parametrize("kind", MODELS)
def test_autotp(ds, tmp_path, kind):
    """Before a step the weights are known, and after it ds_to_universal is the judge."""

    def work(_):
        engine, whole = split_engine(ds, kind, 2, 0)
        engine.save_checkpoint(str(tmp_path / "new"))
        engine.backward(sum(p.float().square().sum() for p in engine.parameters()))
        engine.step()
        engine.save_checkpoint(str(tmp_path / "run"))
        return whole

    whole = run_ranks(2, work)[0]
    assert not differing(contents(tmp_path / "new"), whole)
    cli("verify", tmp_path / "new")
    run_ranks(1, lambda _: ds.to_universal(tmp_path / "run/global_step1", tmp_path / "theirs"))
    assert not differing(contents(tmp_path / "run"), contents(tmp_path / "theirs"))
    cli("convert", tmp_path / "run", tmp_path / "ours", "--to", "deepspeed-universal")

    def resume(_):
        engine, _ = split_engine(ds, kind, 2, 1, **UNIVERSAL)
        engine.load_checkpoint(str(tmp_path / "ours"))
        engine.save_checkpoint(str(tmp_path / "again"))

    run_ranks(4, resume)
    assert not differing(contents(tmp_path / "run"), contents(tmp_path / "again"))


class Sharded(torch.nn.Module):
    """Tensor parallelism by hand. The values do not depend on its size."""

    def __init__(self, rank, size):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        make = lambda *shape: torch.randn(*shape, generator=generator)  # noqa: E731
        share = lambda *parts: torch.cat([part.chunk(size)[rank] for part in parts])  # noqa: E731
        table = torch.nn.functional.pad(make(37, 5), (0, 0, 0, -37 % (2 * size)))
        self.table = torch.nn.Parameter(share(table))
        self.qkv = torch.nn.Parameter(share(make(12, 5), make(6, 5), make(6, 5)))
        self.gate_up = torch.nn.Parameter(share(make(6, 5), make(6, 5)))
        self.down = torch.nn.Parameter(share(make(6, 5)).t().contiguous())
        self.norm = torch.nn.Parameter(make(5))

    def forward(self, _):
        return sum(parameter.float().square().sum() for parameter in self.parameters())


GUIDE = """
pad table size=37 multiple=2
split table
split qkv sections=2,1,1
split gate_up sections=1,1
split down dim=1
replicate norm
"""


def test_an_engine_with_a_guide_and_the_cuts_in_its_universal_folder(ds, tmp_path):
    def start(tp, **options):
        ds.join()
        grid = ds.tensor_parallel_grid(tp)
        model = Sharded(grid.get_tensor_model_parallel_rank(), tp)
        config = ds.config_for(1, gradient_clipping=0.0, **options)
        engine = ds.start(model, model.parameters(), config, mpu=grid)
        where = sk.Coordinates(tp=(grid.get_tensor_model_parallel_rank(), tp))
        return engine, {"guide": sk.Guide(GUIDE), "coordinates": where}

    def first(_, tp, name):
        engine, guiding = start(tp)
        ds.train(engine, 2)
        sk.save(tmp_path / name, {"engine": engine}, **guiding)

    def resume(_):
        engine, guiding = start(3, **UNIVERSAL)
        engine.load_checkpoint(str(tmp_path / "universal"))
        sk.save(tmp_path / "by deepspeed", {"engine": engine}, **guiding)
        engine, guiding = start(3)
        sk.load(tmp_path / "split", {"engine": engine}, coordinates=guiding["coordinates"])
        sk.save(tmp_path / "by us", {"engine": engine}, **guiding)

    run_ranks(2, first, 1, "whole")
    run_ranks(4, first, 2, "split")
    cli("convert", tmp_path / "split", tmp_path / "universal", "--to", "deepspeed-universal")
    run_ranks(3, resume)
    for name in ("split", "by deepspeed", "by us"):
        assert not differing(contents(tmp_path / name), contents(tmp_path / "whole"))


def bloom_layers(weights, cut):
    """By the numbers in BigScience's pipeline. Its QKV is interleaved as transformers has it."""
    table = {"weight": cut(weights["word_embeddings.weight"], padded=True)}
    table |= {f"norm.{k}": weights[f"word_embeddings_layernorm.{k}"] for k in ("weight", "bias")}
    layers = {1: {f"word_embeddings.{name}": weight for name, weight in table.items()}}
    layers[8] = {key: weights[f"ln_f.{key}"] for key in ("weight", "bias")}
    for name, weight in weights.items():
        if name.startswith("h."):
            by_rows = "query_key_value" in name or "h_to_4h" in name
            own = cut(weight, dim=int(not by_rows)) if by_rows or weight.ndim > 1 else weight
            layers.setdefault(int(name[2]) + 3, {})[name[4:]] = own
    return layers


def llama_layers(weights, cut):
    """By the numbers in Megatron-DeepSpeed's pipeline."""
    layers = {
        1: {"word_embeddings.weight": cut(weights["embed_tokens.weight"], padded=True)},
        6: {"weight": weights["norm.weight"]},
        7: {"lm_head.weight": cut(weights["lm_head.weight"], padded=True)},
    }
    for n in range(4):
        own = {k.split(".")[-2]: w for k, w in weights.items() if k.startswith(f"layers.{n}.")}
        qkv = torch.cat([own[f"{x}_proj"].unflatten(0, (2, -1)) for x in "qkv"], 1).flatten(0, 1)
        layers[n + 2] = {
            "input_layernorm.weight": own["input_layernorm"],
            "post_attention_layernorm.weight": own["post_attention_layernorm"],
            "self_attention.query_key_value.weight": cut(qkv),
            "self_attention.dense.weight": cut(own["o_proj"], dim=1),
            "mlp.dense_h_to_4h.weight": torch.cat([cut(own["gate_proj"]), cut(own["up_proj"])]),
            "mlp.dense_4h_to_h.weight": cut(own["down_proj"], dim=1),
        }
    return layers


@pytest.mark.parametrize(("family", "stage"), [("bloom", 1), ("bloom", 0), ("llama", 1)])
def test_megatron_deepspeed(ds, tmp_path, family, stage):
    """The pipeline and its files are DeepSpeed's. The layers only have the names and the shards of
    Megatron-DeepSpeed's, which is not on PyPI."""
    model = saved_model(family, tmp_path / "hf", torch.bfloat16)
    weights = model.base_model.state_dict() | {"lm_head.weight": model.lm_head.weight.data}

    class Holder(torch.nn.Module):
        def __init__(self, shards):
            super().__init__()
            add_parameters(self, shards)

        def forward(self, inputs):
            return inputs + sum(parameter.square().sum() for parameter in self.parameters())

    def work(rank):
        def cut(weight, dim=0, padded=False):
            weight = torch.nn.functional.pad(weight, (0, 0, 0, 256 - 131)) if padded else weight
            return weight.chunk(2, dim)[rank % 2].contiguous()

        layers = (bloom_layers if family == "bloom" else llama_layers)(weights, cut)
        specs = [Holder(layers[n]) if n in layers else torch.clone for n in range(max(layers) + 1)]
        if family == "bloom":
            tied = {"tied_weight_attr": "word_embeddings.weight"}
            specs.append(ds.TiedLayerSpec("embed", Holder, layers[1], **tied))
            specs[1] = specs[-1]
        config = ds.config_for(stage, **FP32_SUMS if stage else {})
        engine = ds.three_dimensional(specs, config, pp=2, tp=2)
        engine.train_batch(itertools.repeat((torch.ones(1, 2).bfloat16(), torch.ones(1))))
        args = types.SimpleNamespace(**({"embed_layernorm": True} if family == "bloom" else {}))
        engine.save_checkpoint(str(tmp_path / "run"), client_state={"args": args})

    run_ranks(4, work)
    given = ("--guide", family, "--config", tmp_path / "hf")
    cli("convert", tmp_path / "run", tmp_path / "back", "--to", "hf", *given)
    assert not changed(tmp_path / "hf", tmp_path / "back")
    cli("verify", tmp_path / "run", *given)
    found = sk.open(tmp_path / "run", guide=sk.Guide.open(family, config=model.config))
    for name, weight in model.named_parameters() if stage else ():
        moment = torch.from_numpy(found[f"optimizer/{name}/exp_avg"][...])
        assert torch.equal(moment.sign(), weight.sign().float()), name

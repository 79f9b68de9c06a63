"""The guides for torchtitan, judged by a forward pass that is written as torchtitan computes."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from families import SHARED, TOKENS
from foreign import contents
from helpers import bits, cli
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

import shardkeep as sk

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

WIDTH, HEADS, KV, HEAD, INNER, EXPERTS, LAYERS = 20, 4, 2, 6, 16, 3, 2
FAMILIES = ["llama", "qwen3", "qwen3_moe"]


def config_of(family, tied=False):
    experts = {"num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": INNER}
    return transformers.AutoConfig.for_model(
        family,
        hidden_size=WIDTH,
        num_attention_heads=HEADS,
        num_key_value_heads=KV,
        head_dim=HEAD,
        intermediate_size=INNER,
        num_hidden_layers=LAYERS,
        tie_word_embeddings=tied,
        **SHARED,
        **(experts | {"norm_topk_prob": True} if family == "qwen3_moe" else {}),
    )


def titan_weights(family):
    """Random weights under the names of torchtitan 0.2."""
    layer = {"attention.wq.weight": (HEADS * HEAD, WIDTH)}
    layer |= {f"attention.{name}.weight": (KV * HEAD, WIDTH) for name in ("wk", "wv")}
    layer |= {"attention.wo.weight": (WIDTH, HEADS * HEAD)}
    layer |= {f"{name}_norm.weight": (WIDTH,) for name in ("attention", "ffn")}
    if family != "llama":
        layer |= {f"attention.{name}_norm.weight": (HEAD,) for name in "qk"}
    mlp = {"w1": (INNER, WIDTH), "w2": (WIDTH, INNER), "w3": (INNER, WIDTH)}
    if family == "qwen3_moe":
        layer |= {f"moe.experts.{name}": (EXPERTS, *shape) for name, shape in mlp.items()}
        layer |= {"moe.router.gate.weight": (EXPERTS, WIDTH)}
    else:
        layer |= {f"feed_forward.{name}.weight": shape for name, shape in mlp.items()}
    shapes = {f"layers.{n}.{name}": shape for n in range(LAYERS) for name, shape in layer.items()}
    shapes |= {"tok_embeddings.weight": (131, WIDTH), "output.weight": (131, WIDTH)}
    torch.manual_seed(0)
    return {
        name: torch.randn(shape) * 0.3 + (len(shape) == 1)
        for name, shape in (shapes | {"norm.weight": (WIDTH,)}).items()
    }


def titan_logits(family, weights):
    angles = torch.outer(torch.arange(12.0), 10000 ** -(torch.arange(0, HEAD, 2) / HEAD))
    turns = torch.polar(torch.ones_like(angles), angles)

    def rotated(x):
        if family == "llama":
            return torch.view_as_real(torch.complex(x[..., ::2], x[..., 1::2]) * turns).flatten(-2)
        pairs = torch.complex(*x.chunk(2, -1)) * turns
        return torch.cat([pairs.real, pairs.imag], -1)

    def normed(x, weight):
        return rms_norm(x, weight.shape, weight, 1e-6)

    def mlp(x, w1, w2, w3):
        return (silu(x @ w1.T) * (x @ w3.T)) @ w2.T

    hidden = weights["tok_embeddings.weight"][TOKENS]
    for n in range(LAYERS):
        own = {name.removeprefix(f"layers.{n}."): weight for name, weight in weights.items()}
        x = normed(hidden, own["attention_norm.weight"])
        q, k, v = (
            (x @ own[f"attention.w{name}.weight"].T).unflatten(-1, (-1, HEAD)).transpose(1, 2)
            for name in "qkv"
        )
        if family != "llama":
            q = normed(q, own["attention.q_norm.weight"])
            k = normed(k, own["attention.k_norm.weight"])
        x = scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True, enable_gqa=True)
        hidden = hidden + x.transpose(1, 2).flatten(2) @ own["attention.wo.weight"].T
        x = normed(hidden, own["ffn_norm.weight"])
        if family != "qwen3_moe":
            hidden = hidden + mlp(x, *(own[f"feed_forward.w{i}.weight"] for i in "123"))
            continue
        scores, chosen = (x @ own["moe.router.gate.weight"].T).topk(2)
        for e in range(EXPERTS):
            share = (scores.softmax(-1) * (chosen == e)).sum(-1, keepdim=True)
            hidden = hidden + share * mlp(x, *(own[f"moe.experts.w{i}"][e] for i in "123"))
    return normed(hidden, weights["norm.weight"]) @ weights["output.weight"].T


def as_in_release(release, weights):
    """The tensors as torchtitan 0.2, 0.3 or 0.4 saves them."""
    if release == 2:
        return dict(weights)
    spellings = {"output.": "lm_head."} | {f"n.w{x}.": f"n.qkv_linear.w{x}." for x in "qkv"}
    inner = {"w1": "w1_EFD", "w2": "w2_EDF", "w3": "w3_EFD"}
    if release == 3:
        spellings |= {f"experts.{a}": f"routed_experts.inner_experts.{b}" for a, b in inner.items()}
    else:
        spellings |= {f"experts.{name}": f"routed_experts.{name}.weight" for name in inner}
        spellings |= {".moe.": ".feed_forward."}
    for old, new in spellings.items():
        weights = {name.replace(old, new): weight for name, weight in weights.items()}
    for name in list(weights) if release == 4 else []:
        if ".wq." in name:
            parts = [weights.pop(name.replace(".wq.", f".w{x}.")) for x in "qkv"]
            groups = torch.cat([part.view(KV, -1, WIDTH) for part in parts], 1)
            weights[name.replace(".wq.", ".wqkv.")] = groups.flatten(0, 1)
        elif ".w1." in name:
            parts = [weights.pop(name.replace(".w1.", f".w{i}.")) for i in "13"]
            weights[name.replace(".w1.", ".w13.")] = torch.stack(parts, -3)
    return weights


def save_titan(folder, weights, **more):
    """Each moment is twice its weight, so that it shows whether it has been moved alike."""
    optimizer = {}
    for name, weight in weights.items():
        optimizer[f"state.{name}.exp_avg"] = 2 * weight
        optimizer[f"state.{name}.step"] = torch.tensor(3.0)
        optimizer[f"param_groups.{name}.lr"] = 0.25
    rest = {"optimizer": optimizer, "lr_scheduler": {"last_epoch": 3}, "train_state": {"step": 3}}
    dcp.save(weights | rest | more, checkpoint_id=folder)


def assert_computes_as_titan(model, family, weights):
    with torch.no_grad():
        torch.testing.assert_close(
            model.eval()(TOKENS).logits, titan_logits(family, weights), atol=1e-4, rtol=1e-4
        )


def exported(source, base, *options):
    out = base.with_name("out")
    cli("convert", source, out, "--to", "hf", "--config", base, *options)
    return transformers.AutoModelForCausalLM.from_pretrained(out)


@pytest.fixture
def base(tmp_path):
    return tmp_path / "base"


@pytest.mark.parametrize("release", [2, 3, 4])
@pytest.mark.parametrize("family", FAMILIES)
def test_an_export_computes_alike_and_goes_back(path, base, family, release):
    weights = titan_weights(family)
    saved = as_in_release(release, weights)
    save_titan(path, saved, freqs_cis=torch.ones(4, 3, dtype=torch.complex64))
    config_of(family).save_pretrained(base)
    assert sk.open(path).step == 3
    assert_computes_as_titan(exported(path, base), family, weights)

    back = base.with_name("back.pt")
    guide = ("--guide", f"torchtitan-{family}", "--set", f"release={release}")
    cli("convert", base.with_name("out"), back, *guide)
    assert contents(back) == {f"model/{name}": bits(weight) for name, weight in saved.items()}


@pytest.mark.parametrize("release", [2, 4])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_load_fills_the_model_and_its_optimizer(path, family, release):
    weights = titan_weights(family)
    save_titan(path, as_in_release(release, weights))
    model = transformers.AutoModelForCausalLM.from_config(config_of(family))
    optimizer = torch.optim.AdamW(model.parameters())
    settings = {"stacked": 1} if family == "qwen3_moe" else {}
    guide = sk.Guide.open(f"torchtitan-{family}", config=model.config, **settings)
    sk.load(path, {"model": model, "optimizer": optimizer}, guide=guide)
    assert_computes_as_titan(model, family, weights)
    assert optimizer.param_groups[0]["lr"] == 0.25
    for parameter in model.parameters():
        assert torch.equal(optimizer.state[parameter]["exp_avg"], 2 * parameter)
        assert optimizer.state[parameter]["step"] == 3


def test_any_part_of_a_permuted_weight(path):
    weights = titan_weights("llama")
    save_titan(path, as_in_release(4, weights))
    opened = sk.open(path, guide=sk.Guide.open("torchtitan-llama", config=config_of("llama")))
    pairs = weights["layers.1.attention.wq.weight"].view(HEADS, HEAD // 2, 2, WIDTH)
    expected = pairs.transpose(1, 2).reshape(-1, WIDTH)
    for part in (slice(1, 2), slice(4, 9), slice(5, 24)):
        found = opened["model/model.layers.1.self_attn.q_proj.weight"][part, 3:8]
        assert found.tolist() == expected[part, 3:8].tolist()


@pytest.mark.parametrize("release", [2, 4])
def test_tied_embeddings(path, base, tmp_path, release):
    weights = titan_weights("qwen3")
    config_of("qwen3", tied=True).save_pretrained(base)
    save_titan(tmp_path / "untied", as_in_release(release, weights))
    refusal = cli("convert", tmp_path / "untied", path, "--to", "hf", "--config", base, status=2)
    assert "differ, but the guide ties them" in refusal

    weights["output.weight"] = weights["tok_embeddings.weight"]
    saved = as_in_release(release, weights)
    save_titan(path, saved)
    assert_computes_as_titan(exported(path, base), "qwen3", weights)
    guide = ("--guide", "torchtitan-qwen3", "--set", f"release={release}")
    cli("convert", tmp_path / "out", tmp_path / "back.pt", *guide)
    assert contents(tmp_path / "back.pt") == {f"model/{k}": bits(v) for k, v in saved.items()}


def test_metas_file_is_exported_unless_it_is_one_ranks_part(base, tmp_path):
    weights, file = titan_weights("llama"), tmp_path / "consolidated.00.pth"
    config_of("llama").save_pretrained(base)
    torch.save({k: v[: len(v) // 2] if ".wq." in k else v for k, v in weights.items()}, file)
    refusal = cli("convert", file, tmp_path / "out", "--to", "hf", "--config", base, status=2)
    assert "one rank's part" in refusal
    torch.save(weights | {"rope.freqs": torch.ones(3)}, file)
    assert_computes_as_titan(exported(file, base), "llama", weights)


def test_a_routers_bias_is_dropped_only_if_it_does_nothing(path, base, tmp_path):
    weights = titan_weights("qwen3_moe")
    config_of("qwen3_moe").save_pretrained(base)
    save_titan(tmp_path / "biased", weights, **{"layers.0.moe.expert_bias": torch.eye(3)[2]})
    convert = ("convert", tmp_path / "biased", tmp_path / "other", "--to", "hf", "--config", base)
    assert "expert_bias' is not all zeros" in cli(*convert, status=2)
    cli(*convert, "--set", "drop_expert_bias=1")
    save_titan(path, weights, **{"layers.0.moe.expert_bias": torch.zeros(3)})
    assert_computes_as_titan(exported(path, base), "qwen3_moe", weights)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("rename w -> a, b sections=1,1 rotary=2", "for each name on the right"),
        ("rename w -> v rotary=3", "not heads of 3"),
        ("rename w -> v rotary=4", "not heads of 4"),
        ("rename w -> a, b sections=2,1 stack", "equal sections"),
        ("rename w -> a, b sections=1,1 stack", "does not have 2 sections"),
    ],
)
def test_rules_that_do_not_suit_are_refused(path, rule, message):
    sk.save(path, {"model": {"w": torch.ones(6, 4)}})
    with pytest.raises(sk.InvalidError, match=message):
        sk.open(path, guide=sk.Guide(rule))

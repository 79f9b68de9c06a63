"""What the checkpoints in tests/data/format-1 hold, and the program that wrote them.

Those files are never written again, and the values here never change: together they are the
evidence that what the first release saved can still be read. `python format_1.py FOLDER` writes
their like. Every number follows from integer arithmetic, and so from no library's version.
"""

import collections
import math
import pathlib
import random
import sys

import ml_dtypes
import numpy as np
import torch
from helpers import run_ranks

import shardkeep as sk

RANKS = 3
METRICS = {10: {"loss": 2.5}, 20: {"loss": 1.25, "accuracy": 0.5}}
DTYPES = [bool, np.uint8, np.int8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
DTYPES += [np.float16, np.float32, np.float64, np.complex64, np.complex128, ml_dtypes.bfloat16]
DTYPES += [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
VALUES = {
    "json": [None, True, -3, 0.1, 'é "q"\t\n', {"a": []}],
    "tuple": (1, (2.0, "3")),
    "set": {1, 2},
    "frozenset": frozenset({"a"}),
    "dict": {1: "one", (2, 3): None, "$tuple": 4},
    "mappings": [collections.OrderedDict(b=1, a=2), collections.Counter(a=2)],
    "bytes": b"\x00\xff",
    "bytearray": bytearray(b"ab"),
    "floats": [math.inf, -math.inf, math.nan, -0.0],
    "int": -(2**70),
    "complex": 1 - 2j,
    "range": range(1, 9, 2),
    "deque": collections.deque([1, 2], 5),
    "path": pathlib.Path("a/b"),
    "numpy": np.float16(1.5),
    "torch": [torch.bfloat16, torch.device("cpu"), torch.Size([2, 3])],
}
GUIDE = """
layers blocks.{n}.* count=2
pad embed size=5 multiple=2
split embed, head
split *.fused sections=2,1
average *.gain
tie head = embed
"""


def numbers(seed, *shape):
    """Whole numbers below 101, which 16-bit floats hold exactly."""
    return ((np.arange(math.prod(shape)) * 7 + seed) % 101).reshape(shape).astype(np.float32)


def tensors_at(step):
    """Those of the run, whole, by name."""
    found = {"rows": numbers(step, 7, 4), "columns": numbers(step + 1, 2, 6)}
    found |= {"fused": numbers(step + 2, 9, 2), "flat": numbers(step + 3, 5, 2, 2)}
    found |= {"none": numbers(0, 0, 3), "odd/a%2Fb": numbers(step, 1), "odd/%40at": numbers(1, 1)}
    found |= {f"list/{n}": numbers(step + n, 2) for n in range(2)}
    found |= {f"dtypes/{np.dtype(d).name}": (numbers(step, 3) % 8).astype(d) for d in DTYPES}
    found |= dict.fromkeys(("model/embed.weight", "model/head.weight"), numbers(step + 4, 5, 3))
    found |= {"model/frozen.weight": numbers(5, 3, 3)}
    found["optimizer/embed.weight/step"] = np.array(step, np.float32)
    found["optimizer/embed.weight/exp_avg"] = numbers(step + 6, 5, 3)
    found["optimizer/embed.weight/exp_avg_sq"] = numbers(step + 7, 5, 3)
    return found


def own_at(step, rank):
    return {"seen": numbers(step + rank, rank + 1), "position": (step, rank)}


def fresh_training():
    model = torch.nn.Module()
    model.embed, model.head = torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5, bias=False)
    model.head.weight = model.embed.weight
    model.frozen = torch.nn.Linear(3, 3, bias=False).requires_grad_(False)
    model.register_buffer("mean", torch.zeros(2))
    optimizer = torch.optim.AdamW([model.embed.weight], lr=1.0)
    return {"model": model, "optimizer": optimizer}


def state_at(step, rank):
    whole, state = tensors_at(step), fresh_training()
    weights = {name[6:]: torch.tensor(whole[name]) for name in whole if name.startswith("model/")}
    state["model"].load_state_dict(weights | {"mean": torch.tensor(numbers(step + rank, 2))})
    state["optimizer"].param_groups[0].update(lr=1 / step, betas=(0.5, 0.75))
    state["optimizer"].state[state["model"].embed.weight] = {
        slot: torch.tensor(whole[f"optimizer/embed.weight/{slot}"])
        for slot in ("step", "exp_avg", "exp_avg_sq")
    }
    fused = whole["fused"][[2 * rank, 2 * rank + 1, 6 + rank]]
    boxes = [((2 * rank, 0), (2, 2)), ((6 + rank, 0), (1, 2))]
    padded = np.append(whole["flat"], np.float32(-1))
    return state | {
        "rows": sk.Shard(whole["rows"][3 * rank :][:3], (7, 4), (3 * rank, 0)),
        "columns": sk.Shard(whole["columns"][:, 2 * rank :][:, :2], (2, 6), (0, 2 * rank)),
        "fused": sk.Shard(fused, (9, 2), boxes=boxes),
        "flat": sk.FlatShard(padded[7 * rank :][:7], (5, 2, 2), 7 * rank),
        "none": whole["none"],
        "odd": {"a/b": whole["odd/a%2Fb"], "@at": whole["odd/%40at"]},
        "list": [whole["list/0"], whole["list/1"]],
        "dtypes": {name[7:]: whole[name] for name in whole if name.startswith("dtypes/")},
        "own": sk.PerRank(own_at(step, rank)),
        "values": VALUES,
    }


def guided_tensors():
    """The stored gains are these, less 1 on one tensor-parallel rank and plus 1 on the other."""
    found = dict.fromkeys(("model/embed", "model/head"), numbers(1, 5, 2))
    for layer in range(2):
        found[f"model/blocks.{layer}.fused"] = numbers(2 + layer, 6, 2)
        found[f"model/blocks.{layer}.gain"] = numbers(4 + layer, 2)
    return found


def guided_weights(tp, stage):
    """Those of a rank under TP 2 x PP 2."""
    whole = guided_tensors()
    padded = np.concatenate([whole["model/embed"], np.zeros((3, 2), np.float32)])
    return {
        "head" if stage else "embed": padded[4 * tp :][:4],
        "blocks.0.fused": whole[f"model/blocks.{stage}.fused"][[2 * tp, 2 * tp + 1, 4 + tp]],
        "blocks.0.gain": whole[f"model/blocks.{stage}.gain"] + (2 * tp - 1),
    }


def seed_generators(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def batches():
    sampler = sk.Sampler(10, seed=3)
    return sk.Batches(torch.utils.data.DataLoader(range(10), batch_size=2, sampler=sampler))


def write_run(rank, folder):
    with sk.Checkpointer(folder / "run") as ckpt:
        for step, metrics in METRICS.items():
            ckpt.save(step, state_at(step, rank), metrics=metrics).wait()
        ckpt.save(30, {"rolled back": True}).wait()
        ckpt.restore(state_at(20, rank), step=20)


def write_guided(rank, folder):
    stage, tp = divmod(rank, 2)
    where = sk.Coordinates(tp=(tp, 2), pp=(stage, 2))
    state = {"model": guided_weights(tp, stage)}
    sk.save(folder / "guided", state, guide=sk.Guide(GUIDE), coordinates=where)


def write_progress(folder):
    data = batches()
    taken = iter(data)
    next(taken), next(taken)
    seed_generators(1)
    sk.save(folder / "progress", {"data": data, "rng": sk.RNG()})


if __name__ == "__main__":
    import conftest  # noqa: F401  It sets PyTorch up for forked ranks.

    target = pathlib.Path(sys.argv[1])
    target.mkdir(parents=True)
    run_ranks(RANKS, write_run, target)
    run_ranks(4, write_guided, target)
    write_progress(target)

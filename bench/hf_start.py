"""A sharded start from a Hugging Face folder, beside `from_pretrained` and `fully_shard`."""

import functools
import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import transformers
from export import drop_cache, files_in, size_of, timed
from hf_export import MODELS, parse_arguments
from hf_models import on_meta, weights
from measure import largest, status_of
from ranks import RANKS, on_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardkeep as sk

SPEEDUP = 2


class Start(NamedTuple):
    seconds: float
    peaks: list[int]  # For each rank, the most bytes by which it has grown.


def sharded(model: Any) -> Any:
    mesh = init_device_mesh("cpu", (RANKS,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def with_shardkeep(folder: Path) -> Any:
    model = sharded(on_meta(transformers.AutoConfig.from_pretrained(folder)))
    sk.load(folder, {"model": model})
    return model


def with_transformers(folder: Path) -> Any:
    return sharded(transformers.AutoModelForCausalLM.from_pretrained(folder))


CONTENDERS = {"sk.load": with_shardkeep, "from_pretrained": with_transformers}


def check(model: Any, growth: int) -> None:
    """Memory that is only mapped from the files does not count as a rank's own."""
    shards = {name: tensor.to_local() for name, tensor in model.state_dict().items()}
    if growth < 0.95 * sum(shard.nbytes for shard in shards.values()):
        raise SystemExit("the weights are not in the rank's own memory")
    for name, whole in weights(model):
        if not torch.equal(shards[name], whole.chunk(RANKS)[dist.get_rank()]):
            raise SystemExit(f"{name} is wrong")


def start(load: Callable[[Path], Any], folder: Path, tiny: Path) -> Start:
    load(tiny)  # Its imports are not timed.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    resident, own = status_of("VmRSS"), status_of("RssAnon")
    dist.barrier()
    began = time.perf_counter()
    model = load(folder)
    seconds = largest(time.perf_counter() - began)
    peaks = [0] * RANKS
    dist.all_gather_object(peaks, status_of("VmHWM") - resident)
    check(model, status_of("RssAnon") - own)
    return Start(seconds, peaks)


def save_tiny(folder: Path, tiny: Path) -> None:
    """A model of the same class."""
    config = transformers.AutoConfig.from_pretrained(folder)
    sizes = ["hidden_size", "intermediate_size", "moe_intermediate_size", "head_dim", "vocab_size"]
    config.update(dict.fromkeys(sizes, 8))
    on_meta(config).to_empty(device="cpu").save_pretrained(tiny)


def compare(folder: Path, tiny: Path, is_cold: bool, rounds: int) -> None:
    starts = defaultdict(list)
    for _ in range(rounds):
        for name, load in CONTENDERS.items():
            timed(["cat", *files_in(folder)])
            if is_cold:
                drop_cache(folder)
            starts[name].append(on_ranks(functools.partial(start, load, folder, tiny)))
    print(f"\n{folder.name}, {size_of(folder) / 1e9:.1f} GB, {'cold' if is_cold else 'warm'}:")
    seconds, peaks = {}, {}
    for name, own in starts.items():
        seconds[name] = statistics.median(one.seconds for one in own)
        peaks[name] = [max(one.peaks[rank] for one in own) for rank in range(RANKS)]
        each = " and ".join(f"{peak / 2**20:.0f}" for peak in peaks[name])
        print(f"  {name:20}{seconds[name]:8.2f} s   ranks grow by {each} MiB")
    speedup = seconds["from_pretrained"] / seconds["sk.load"]
    met = speedup >= SPEEDUP and max(peaks["sk.load"]) < size_of(folder)
    print(
        f"  {speedup:.2f}x as fast; at least {SPEEDUP}x, and no rank with the whole model: "
        f"{'met' if met else 'MISSED'}",
        flush=True,
    )


def main() -> None:
    arguments = parse_arguments(__doc__, ["dense", "experts"], [1, 4])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)  # A forked rank would wait for threads that it does not have.
    transformers.logging.disable_progress_bar()
    for gigabytes in arguments.gigabytes:
        for kind in arguments.only:
            with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
                folder, tiny = Path(name, kind), Path(name, "tiny")
                timed([*MODELS, "write", kind, folder, str(gigabytes)])
                save_tiny(folder, tiny)
                for is_cold in (True, False):
                    compare(folder, tiny, is_cold, arguments.rounds)


if __name__ == "__main__":
    main()

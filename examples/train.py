"""Fine-tunes a language model with FSDP2, and resumes on however many ranks it is given.

torchrun --nproc-per-node 2 examples/train.py runs/gpt2 --stop 8
torchrun --nproc-per-node 3 examples/train.py runs/gpt2
torchrun --nproc-per-node 2 --max-restarts 1 examples/train.py runs/again --crash-after 5
"""

import argparse
import hashlib
import json
import os
import pydoc_data.topics
import signal
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch._C import _distributed_c10d as c10d
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.rendezvous import rendezvous

import shardkeep as sk

MODEL = "distilbert/distilgpt2"
BATCH = 6  # The global batch. It divides evenly among 1, 2, 3 or 6 ranks.
LENGTH = 64


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="the folder of the checkpoints")
    parser.add_argument(
        "--model", default=MODEL, help='a GPT-2 on the hub, or "small" for a new one'
    )
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--stop", type=int, help="end early, after this step")
    parser.add_argument("--persist-every", type=int, default=2, help="0 for no saves at all")
    parser.add_argument("--crash-after", type=int, help="the last rank kills itself, once")
    parser.add_argument("--rendezvous", help="let the ranks meet through this file, not a port")
    parser.add_argument("--report", type=Path, help="write the losses and timings here, as JSON")
    return parser.parse_args()


def model_and_text(name: str) -> tuple[Any, torch.Tensor]:
    """Returns the model, and the tokens of the language reference that comes with Python."""
    text = "\n".join(pydoc_data.topics.topics.values())
    # With dropout, runs on different numbers of ranks could not be compared.
    options: dict[str, Any] = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    torch.manual_seed(0)
    if name == "small":
        options |= {"vocab_size": 256, "n_embd": 256, "n_layer": 4, "n_head": 4}
        config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **options)
        return transformers.GPT2LMHeadModel(config), torch.tensor(list(text.encode()))
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text)["input_ids"]
    return transformers.GPT2LMHeadModel.from_pretrained(name, **options), torch.tensor(tokens)


def train_one_step(state: dict[str, Any], tokens: torch.Tensor, step: int) -> float:
    generator = torch.Generator().manual_seed(step)
    starts = torch.randint(len(tokens) - LENGTH, (BATCH, 1), generator=generator)
    batch = tokens[starts.chunk(dist.get_world_size())[dist.get_rank()] + torch.arange(LENGTH)]
    loss = state["model"](batch, labels=batch).loss
    loss.backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    state["scheduler"].step()
    total = loss.detach()
    dist.all_reduce(total)
    return float(total) / dist.get_world_size()


def digest_of(state: dict[str, Any]) -> str:
    """Returns a hash of this rank's shards of the weights and of the optimizer's moments."""
    digest = hashlib.sha256()
    for parameter in state["model"].parameters():
        moments = state["optimizer"].state[parameter]
        for tensor in (parameter, moments["exp_avg"], moments["exp_avg_sq"]):
            digest.update(tensor.detach().to_local().contiguous().numpy())
    return digest.hexdigest()


def write_report(path: Path, state: Any, losses: Any, saves: list[sk.SaveHandle]) -> None:
    timings = [[s.step, s.nbytes, s.stall_seconds, s.commit_seconds] for s in saves]
    by_rank: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, (timings, digest_of(state)))
    if dist.get_rank() == 0:
        timings, digests = zip(*by_rank, strict=True)  # type: ignore[assignment]
        path.write_text(json.dumps({"losses": losses, "saves": timings, "digests": digests}))


def join_ranks(file: str | None) -> int:
    """Starts the process group, and returns how often torchrun has restarted the job."""
    restarts = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = c10d.FileStore(file) if file else next(rendezvous("env://"))[0]
    # After a restart the store still has the old ranks' addresses, so each restart gets a prefix.
    store = c10d.PrefixStore(str(restarts), store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    return restarts


def main() -> None:
    arguments = parse_arguments()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    restarts = join_ranks(arguments.rendezvous)
    if BATCH % dist.get_world_size():
        raise SystemExit(f"the number of ranks must divide the batch of {BATCH}")
    model, tokens = model_and_text(arguments.model)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.transformer.h, model):
        fully_shard(module, mesh=mesh)
    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3 if arguments.model == "small" else 1e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.steps)
    losses, saves = {}, []

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "rng": sk.RNG()}
    with sk.Checkpointer(arguments.run, keep=2) as ckpt:
        done = ckpt.restore(state) or 0
        if done and dist.get_rank() == 0:
            print(f"  resumed from step {done}, from {ckpt.restored_from}", flush=True)
        for step in range(done + 1, (arguments.stop or arguments.steps) + 1):
            losses[step] = train_one_step(state, tokens, step)
            if every := arguments.persist_every:
                saves.append(ckpt.save(step, state, persist=step % every == 0))
            if dist.get_rank() == 0:
                print(f"  step {step:2}  loss {losses[step]:.4f}", flush=True)
            if step == arguments.crash_after and not restarts:
                dist.barrier()
                if dist.get_rank() == dist.get_world_size() - 1:
                    print(f"  rank {dist.get_rank()} kills itself", flush=True)
                    os.kill(os.getpid(), signal.SIGKILL)

    if arguments.report:
        write_report(arguments.report, state, losses, [s for s in saves if s.commit_seconds])
    dist.destroy_process_group()
    # Skip Python's shutdown. FSDP2 keeps gloo's threads alive, and a thread that is still freeing
    # the last collective's tensors would abort the process during that shutdown.
    os._exit(0)


if __name__ == "__main__":
    main()

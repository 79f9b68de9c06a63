"""One checkpoint, saved or loaded synchronously."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from shardkeep import _core
from shardkeep._base import arguments
from shardkeep._base.arguments import DEFAULT_MEMORY, DEFAULT_TIMEOUT, PathLike
from shardkeep._distributed.ranks import in_step, ranks_for, together
from shardkeep._protocols.contexts import CallOptions
from shardkeep._storage.client import StorageOptions, client_for

from . import overlap
from .callbacks import StateCallbacks
from .guide import GuideLike, guide_options_of
from .placement import Coordinates, Placement, coordinates_of


@dataclass(frozen=True)
class LoadResult:
    """What `load` found. The lists are empty unless `strict` was False."""

    step: int | None
    missing: list[str]
    """Names that this rank asked for and the checkpoint lacks. They keep their values."""
    unused: list[str]
    """Stored names, under the top-level keys of the state, that no rank asked for."""


def _phase(call: str, node_local: Any) -> str:
    """It includes `node_local`, since ranks that differ in it would run different collectives."""
    return f"{call} (node_local=True)" if isinstance(node_local, int) and node_local else call


def save(
    path: PathLike,
    state: Any,
    *,
    overwrite: bool = False,
    guide: GuideLike | None = None,
    coordinates: Coordinates | None = None,
    masters_only: bool = False,
    node_local: bool = False,
    storage_options: StorageOptions = None,
    group: Any = None,
    local: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    threads: int | None = None,
    max_memory: int | str = DEFAULT_MEMORY,
) -> None:
    """Saves `state` to the folder `path`, and returns when it is committed.

    A checkpoint that is already there is refused, unless `overwrite` is set; then it stays whole
    until the new one is. In a distributed job every rank of `group` (by default, of the job) must
    call this; with `local=True` one rank acts alone. The state is written through buffers of at
    most `max_memory`, with no second copy of it. `guide`, `coordinates`, `masters_only`,
    `node_local` and `storage_options` are as for a `Checkpointer`.
    """
    ranks = ranks_for(group, local)
    with in_step(ranks), together(ranks, _phase("sk.save", node_local), timeout):
        folder, seconds = arguments.place_of(path), arguments.seconds(timeout)
        placement = Placement(guide, coordinates)
        write = functools.partial(
            _core.save,
            folder,
            client=client_for(folder, storage_options, seconds, node_local),
            group=ranks,
            overwrite=bool(overwrite),
            guide=placement.text,
            coordinates=placement.coordinates,
            node_local=bool(node_local),
            timeout=seconds,
            threads=arguments.thread_count(threads),
            max_memory=arguments.memory_bound(max_memory),
        )
        options = CallOptions(masters_only=bool(masters_only), timeout=seconds)
    with in_step(ranks), StateCallbacks(state, ranks, options, placement=placement) as call:
        write(describe=call.describe)


def load(
    path: PathLike,
    state: Any,
    strict: bool = True,
    *,
    only: str | Iterable[str] | None = None,
    rename: Mapping[str, str] | None = None,
    grow: str | Iterable[str] | None = None,
    copies: int | Mapping[str, int] | None = None,
    guide: GuideLike | None = None,
    coordinates: Coordinates | None = None,
    node_local: bool = False,
    storage_options: StorageOptions = None,
    group: Any = None,
    local: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    threads: int | None = None,
    max_memory: int | str = DEFAULT_MEMORY,
) -> LoadResult:
    """Fills `state` in place from a checkpoint of any format and layout, verifying what it reads.

    `path` is a run's folder (for its newest step), a step's folder, or a file. Damage, a wrong
    shape and a cast other than float to float are errors, on every rank. So are missing and unused
    names, unless `strict` is False.

    `only` has globs for the stored names to load, as "model/encoder.*"; the rest of the state is
    left alone. `rename` then changes stored names into the state's, as {"ema": "model"}.

    `grow` has globs for weights that may be longer than they were saved, as "embed.weight" is with
    a larger vocabulary. What is past the stored end is left as it is, and is 0 in a new slot.

    Where the copies of a replicated tensor differed by more than rounding, only the layout that
    saved them can load them. For any other, `copies` is the number of the copy to take, from 0 for
    the lowest rank's, or a dict of such numbers by globs for stored names.

    Before `only` and `rename`, `guide` joins the checkpoint's shards and translates its names. With
    `coordinates`, the state is one model-parallel rank's, as that guide or else the checkpoint's
    describes it. The other arguments are as for `save`.
    """
    ranks = ranks_for(group, local)
    with in_step(ranks), together(ranks, _phase("sk.load", node_local), timeout):
        source, seconds = arguments.place_of(path), arguments.seconds(timeout)
        read = functools.partial(
            _core.load,
            source,
            client=client_for(source, storage_options, seconds, node_local),
            group=ranks,
            strict=bool(strict),
            only=arguments.globs(only),
            renames=arguments.renames(rename),
            grow=arguments.globs(grow, "grow"),
            guide_options=guide_options_of(guide, copies),
            coordinates=coordinates_of(coordinates),
            node_local=bool(node_local),
            timeout=seconds,
            threads=arguments.thread_count(threads),
            max_memory=arguments.memory_bound(max_memory),
        )
        overlap.end_all()
    # After a rename, the working copies under a model's key may be another model's.
    options = CallOptions(masters_only=bool(rename), grows=grow is not None, timeout=seconds)
    with in_step(ranks), StateCallbacks(state, ranks, options) as call:
        loaded = read(request=call.request, accept=call.accept)
        call.conclude()
    return LoadResult(loaded.step, loaded.missing, loaded.unused)

"""One checkpoint, saved or loaded synchronously."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from shardkeep import _core
from shardkeep._base import arguments
from shardkeep._base.arguments import DEFAULT_MEMORY, DEFAULT_TIMEOUT, PathLike
from shardkeep._distributed.ranks import Phase, collectively, in_step, ranks_for
from shardkeep._protocols.contexts import CallOptions
from shardkeep._storage.client import StorageOptions, client_for

from . import overlap
from .callbacks import StateCallbacks
from .guide import GuideLike, guide_options_of
from .placement import Coordinates, Placement, coordinates_of


@dataclass(frozen=True)
class LoadResult:
    """What `load` found.

    Attributes:
        step: The checkpoint's step, if it has one.
        missing: With `strict=False`, the names that this rank asked for and the checkpoint lacks.
            They keep their values.
        unused: With `strict=False`, the stored names under the state's top-level keys that no rank
            asked for.

    Examples:
        >>> sk.save("old", {"model": {"a": 1, "b": 2}})
        >>> sk.load("old", {"model": {"b": 0, "c": 0}}, strict=False)
        LoadResult(step=None, missing=['model/c'], unused=['model/a'])
    """

    step: int | None
    missing: list[str]
    unused: list[str]


def _phase(call: str, node_local: Any) -> Phase:
    """It includes `node_local`, since ranks that differ in it would run different collectives."""
    is_local = isinstance(node_local, int) and bool(node_local)
    return Phase(f"{call} {is_local}", f"{call} (node_local=True)" if is_local else call)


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
    """Saves one checkpoint, and returns when it is committed.

    It makes no second copy of the state. In a distributed job, every rank calls it. For the steps
    of a training run, a `Checkpointer` stops training for less time.

    Args:
        path: The checkpoint's folder, or a URL.
        state: A dict, list or tuple of models, optimizers, tensors and plain values.
        overwrite: Replaces a checkpoint at `path`, which stays valid until the new one is
            committed. By default that is refused.
        guide: How the ranks' plain tensors fit together under model parallelism. It needs
            `coordinates`. By default, a plain tensor that several ranks name is taken to be
            replicated.
        coordinates: This rank's place in the parallelism that `guide` describes.
        masters_only: Leaves out Paddle's 16-bit weights where they have master weights. By default
            both are stored.
        node_local: Lets each machine keep its own ranks' files under `path`. By default all ranks
            must see the same folder.
        storage_options: Options for the fsspec client of a URL. By default the client goes by its
            environment.
        group: The process group whose ranks take part. By default the whole job does.
        local: Makes this rank act alone, as a job of one.
        timeout: The most seconds to wait for another rank, or for storage to make progress.
        threads: The threads that write. By default they are this rank's share of the machine's
            cores, and at most 16.
        max_memory: The most bytes in buffers, as a number or as in "256MiB", and at least 2 MiB.
            More lets more requests be under way, which helps with slow storage.

    Raises:
        InvalidError: If an argument or the state is refused on any rank.
        StorageError: If storage fails.
        TimedOutError: If a rank does not arrive.

    Examples:
        >>> sk.save("checkpoint", {"weights": np.ones((2, 3)), "epoch": 4})
        >>> sk.open("checkpoint")["weights"].shape
        (2, 3)
    """
    ranks = ranks_for(group, local)
    with in_step(ranks), collectively(ranks, _phase("sk.save", node_local), timeout):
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
        options = CallOptions(
            masters_only=bool(masters_only),
            timeout=seconds,
            has_coordinates=coordinates is not None,
        )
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

    In a distributed job, every rank calls it, and an error is raised on all of them. Names, shapes
    and dtypes are checked before any tensor changes. Floats are cast to the state's dtype.

    Args:
        path: A run's folder (for its newest step), a step's folder, a file, or a URL.
        state: A dict, list or tuple of models, optimizers, tensors and plain values. Stored
            top-level keys that it lacks are not looked at.
        strict: Whether a missing or an unused name is an error. If False, they are logged and
            returned, and what is missing keeps its value.
        only: Globs for the stored names to load, as in "model/encoder.*". One that starts with "!"
            leaves names out. The rest of the state is left alone. By default all is loaded.
        rename: Changes stored names into the state's, after `only`, as in `{"ema": "model"}`.
        grow: Globs for weights that may be longer than they were saved, as an embedding is with a
            larger vocabulary. The new part keeps its values, and is 0 in a fresh optimizer's
            state. By default any other shape is an error.
        copies: Which copy another layout takes where those of a replicated tensor differed by more
            than rounding: a number, from 0 for the lowest rank's, or a dict of numbers by globs
            for stored names. By default only the layout that saved them can load them.
        guide: Joins the checkpoint's shards and translates its names, before `only` and `rename`.
            By default the checkpoint's own guide is used, if it has one.
        coordinates: Makes the state one model-parallel rank's, as the guide describes it. By
            default a plain tensor of the state is the whole tensor.
        node_local: Reads a checkpoint of any format whose files are on the machines' own disks.
            `path` may then differ between machines, and need not exist on all. By default all
            ranks must see the same folder.
        storage_options: Options for the fsspec client of a URL. By default the client goes by its
            environment.
        group: The process group whose ranks take part. By default the whole job does.
        local: Makes this rank act alone, as a job of one.
        timeout: The most seconds to wait for another rank, or for storage to make progress.
        threads: The threads that read. By default they are this rank's share of the machine's
            cores, and at most 16.
        max_memory: The most bytes in buffers, as a number or as in "256MiB", and at least 2 MiB.
            More lets more requests be under way, which helps with slow storage.

    Returns:
        The checkpoint's step, and the missing and unused names.

    Raises:
        InvalidError: If the state does not fit the checkpoint.
        NotFoundError: If `path` does not exist.
        DamagedError: If a file is missing, fails its checksum, or differs between machines. The
            state may then be partly filled, and must not be trained on.

    Examples:
        >>> sk.save("checkpoint", {"weights": np.ones(2), "epoch": 4})
        >>> state = {"weights": np.zeros(2, "float32"), "epoch": 0}
        >>> _ = sk.load("checkpoint", state)
        >>> state
        {'weights': array([1., 1.], dtype=float32), 'epoch': 4}
    """
    ranks = ranks_for(group, local)
    with in_step(ranks), collectively(ranks, _phase("sk.load", node_local), timeout):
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
    options = CallOptions(
        masters_only=bool(rename),
        grows=grow is not None,
        timeout=seconds,
        has_coordinates=coordinates is not None,
    )
    with in_step(ranks), StateCallbacks(state, ranks, options) as call:
        loaded = read(request=call.request, accept=call.accept)
        call.conclude()
    return LoadResult(loaded.step, loaded.missing, loaded.unused)

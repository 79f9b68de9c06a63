"""The C++ extension. See src/binding."""

import enum
from collections.abc import Callable, Sequence
from typing import TypeAlias, overload

version: str

def kernels() -> str: ...
def step_folder_name(step: int, /) -> str: ...
def parse_step_folder_name(name: str, /) -> int | None: ...
def parse_bytes(text: str, /) -> int: ...
def optimizer_state_name(key: str, /) -> str: ...
def beta_power(beta: float, steps: int, wide: bool = False) -> float: ...
def steps_of_powers(powers: Sequence[tuple[float, float]], recorded: int | None) -> int | None: ...

manifest_name: str
rounded_suffix: str
device_addresses: int
staging_bytes: int
pinned_chunk: int
digest_weights: bytes

class Kind(enum.IntEnum):
    """What a name of a checkpoint stands for.

    Attributes:
        TENSOR: A tensor.
        VALUE: A plain value.
        CONTAINER: No content. It says what the names below it form, such as a list.
    """

    TENSOR = 0
    VALUE = 1
    CONTAINER = 2

class Scope(enum.IntEnum):
    """What it means if ranks give different data under one name. Later members allow more.

    Attributes:
        SHARED: It is the same on all ranks. A plain difference at the first save is an error.
        COPIES: It may differ. Another layout gets a copy only if all agree, or by `copies=`.
        OPAQUE: As COPIES, for bytes that only their owner can read, whatever a guide says.
        BUFFER: It may differ, and the lowest rank's serves a job of another size.
        PER_RANK: Each rank has its own, and a job of another size cannot load it.
    """

    SHARED = 0
    COPIES = 1
    OPAQUE = 2
    BUFFER = 3
    PER_RANK = 4

class Whole: ...

class OnMesh:
    def __init__(
        self, shape: Sequence[int], ranks: Sequence[int], placements: Sequence[tuple[int, int]]
    ) -> None: ...

class ByHand:
    def __init__(
        self,
        boxes: Sequence[tuple[Sequence[int], Sequence[int]]],
        join_dim: int,
        flat_start: int | None,
    ) -> None: ...

class State:
    def __init__(self, rank: int, /) -> None: ...
    def add_tensor_layout(
        self,
        name: str,
        *,
        scope: Scope,
        type: str,
        dtype: str,
        shape: Sequence[int],
        sharding: Whole | OnMesh | ByHand,
        local_shape: Sequence[int],
        local_strides: Sequence[int],
        training_dtype: str,
    ) -> int: ...
    def join_layouts(self, layouts: Sequence[int], offsets: Sequence[int], /) -> int: ...
    def add_plain_layout(self, kind: Kind, scope: Scope, type: str) -> int: ...
    def add_tensors(
        self, names: Sequence[str], layouts: Sequence[int], addresses: Sequence[int]
    ) -> None: ...
    def __len__(self) -> int: ...
    def tensors_from(self, first: int, /) -> State: ...
    def add_tensors_of(self, other: State, /) -> None: ...
    def freeze(self, names: Sequence[str], /) -> None: ...
    def set_deferrable(self, names: Sequence[str], /) -> None: ...
    def set_models(self, names: Sequence[str], extras: Sequence[str], /) -> None: ...
    def mark_last_as_future(self) -> None: ...
    def set_device(self, device: object, /) -> None: ...
    def add_value(self, names: Sequence[str], layout: int, json: str) -> None: ...
    def finish(self) -> None: ...

class GuideText:
    text: str
    origin: str
    def __init__(self, text: str, origin: str, /) -> None: ...

def read_guide(name: bytes, /) -> GuideText: ...
def sizes_in(json: str, /) -> dict[str, int]: ...
def read_sizes(path: bytes, /) -> dict[str, int]: ...

class GuideOptions:
    copies: list[tuple[str, int]]
    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(
        self, guide: GuideText, *, config: dict[str, int], settings: dict[str, int], reverse: bool
    ) -> None: ...

class Coordinates:
    def __init__(
        self,
        *,
        tp: tuple[int, int],
        pp: tuple[int, int],
        ep: tuple[int, int],
        layers: Sequence[int] | None,
        experts: Sequence[int] | None,
    ) -> None: ...

class Guide:
    def __init__(self, guide_options: GuideOptions, /) -> None: ...
    def text(self) -> str: ...
    def renamed(self, name: str, index: Sequence[int], /) -> tuple[str, list[int]]: ...
    def place(self, state: State, where: Coordinates, /) -> State: ...
    def complaints(self, state: State, /) -> tuple[list[str], list[str]]: ...

class LiveModel:
    def __init__(self, record: str, trained: Sequence[str], /) -> None: ...

class Found:
    name: str
    tied_to: str
    loadable: bool
    by_rank: bool
    kind: Kind
    type: str
    dtype: str
    shape: list[int]
    def json(self) -> str: ...

class Translation:
    def __init__(self, prefix: str, views: str, ignored: Sequence[str], /) -> None: ...

def attachment_name(prefix: str, file: str, /) -> str: ...

class Checkpoint:
    format: str
    is_pretrained: bool
    step: int | None
    world_size: int
    path: bytes
    def names(self) -> list[str]: ...
    def items(self) -> list[Found]: ...
    def left_out(self) -> dict[str, str]: ...
    def attachment(self, name: str, file: str, /) -> bytes | None: ...
    def model_files(self, name: str, /) -> dict[str, bytes]: ...
    def are_equal(self, first: str, second: str, /) -> bool: ...
    def translated(self, translation: Translation, /) -> Checkpoint: ...
    def find(self, name: str, rank: int, world_size: int) -> Found | None: ...
    def read(
        self, found: Found, *, offset: Sequence[int], shape: Sequence[int], address: int
    ) -> None: ...

class Loaded:
    step: int | None
    missing: list[str]
    unused: list[str]

class Restored:
    step: int
    source: str

class Saved:
    step: int
    skipped: bool
    stop: bool
    overlaps: bool
    bytes: int
    stall_seconds: float
    wait_seconds: float
    snapshot_seconds: float
    done: bool
    persist_seconds: float | None
    commit_seconds: float | None
    @staticmethod
    def of_skipped(step: int, /) -> Saved: ...

class Completion(enum.Enum):
    DONE = 0
    TAKEN = 1
    GONE = 2

class Window:
    def __len__(self) -> int: ...
    def read(self, offset: int, size: int, /) -> bytes: ...
    def write(self, offset: int, data: bytes, /) -> None: ...

_Client: TypeAlias = Callable[..., object]

def is_url(path: bytes, /) -> bool: ...
def normal_url(url: bytes, /) -> bytes: ...
def run_program(client: _Client, program: bytes, arguments: list[bytes], /) -> int: ...

_Describe: TypeAlias = Callable[[], State]
_Request: TypeAlias = Callable[
    [Checkpoint], tuple[State, list[str], list[Translation], list[str], LiveModel | None]
]
_Accept: TypeAlias = Callable[[list[tuple[str, str]]], None]

class Checkpointer:
    def __init__(
        self,
        folder: bytes,
        *,
        client: _Client | None,
        group: object,
        keep: int | None,
        keep_every: int | None,
        best: tuple[str, int, bool] | None,
        timeout: float,
        linger: float,
        threads: int,
        slots: int | None,
        shared_memory: bytes,
        program: list[bytes],
        program_input: bytes,
        guide: str,
        coordinates: Coordinates | None,
        node_local: bool,
        replicas: int,
        write_rate: int,
        fresh: list[str] | None,
        copies: list[tuple[str, int]],
        max_overhead: float | None,
    ) -> None: ...
    def restore(
        self,
        *,
        request: _Request,
        accept: _Accept,
        dry_run: _Describe,
        strict: bool,
        step: int | None,
    ) -> Restored | None: ...
    def save(
        self,
        step: int,
        describe: _Describe,
        *,
        persist: bool,
        overwrite: bool,
        skip_if_busy: bool,
        stop: bool,
        metrics: dict[str, float],
        changed: Callable[[], str | None] | None,
    ) -> Saved: ...
    def is_due(
        self, step: int, *, is_required: bool, stop: bool, may_stop: bool, warns: bool
    ) -> bool: ...
    def skip_in_silence(self) -> bool: ...
    def vouch_for(self, step: int | None) -> None: ...
    def has_turned_non_finite(self) -> bool: ...
    def agree_to_stop(self, asked: bool, /) -> bool: ...
    def wait_for(self, saved: Saved, /) -> None: ...
    def await_snapshot(self) -> None: ...
    def await_slots(self) -> None: ...
    def wait(self) -> None: ...
    def close(self) -> None: ...
    def abandon(self) -> None: ...

def run_collectively(
    group: object, work: Callable[[], None], *, tag: str, phase: str, timeout: float
) -> None: ...
def open(path: bytes, *, client: _Client | None, guide_options: GuideOptions) -> Checkpoint: ...
def save(
    path: bytes,
    *,
    client: _Client | None,
    group: object,
    describe: _Describe,
    overwrite: bool,
    guide: str,
    coordinates: Coordinates | None,
    node_local: bool,
    timeout: float,
    threads: int,
    max_memory: int,
) -> None: ...
def load(
    path: bytes,
    *,
    client: _Client | None,
    group: object,
    request: _Request,
    accept: _Accept,
    strict: bool,
    only: list[str],
    renames: list[tuple[str, str]],
    grow: list[str],
    guide_options: GuideOptions,
    coordinates: Coordinates | None,
    node_local: bool,
    timeout: float,
    threads: int,
    max_memory: int,
) -> Loaded: ...

"""How an adapter tells the core where a tensor's elements are."""

from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, Protocol, TypeAlias

from shardkeep import _core

from .shards import Dims, Part

DeviceView: TypeAlias = tuple[int, int, Dims, Dims]
"""Elements on a device: their address, the bytes of one, their shape, and strides in elements."""

DeviceCopy: TypeAlias = tuple[int, int, list[DeviceView]]
"""One copy over the bus: the host's address, the bytes, and the views that lie there end to end."""


class Mesh(NamedTuple):
    """The sharding of a tensor that is cut evenly over a grid of ranks, as a DTensor is.

    Attributes:
        global_shape: The shape of the whole tensor.
        grid: The shape of the grid of ranks.
        ranks: The grid's ranks in row-major order, as `ProcessGroup.position_of` numbers them.
        cuts: For each axis of the grid, the dimension that it cuts, or -1 if its ranks hold
            copies, and the split factor, which is 1 except for a strided shard.

    Examples:
        The rows of a matrix, cut between two ranks:

        >>> mesh = sk.adapters.Mesh(global_shape=(8, 4), grid=(2,), ranks=(0, 1), cuts=((0, 1),))
    """

    global_shape: Dims
    grid: Dims
    ranks: Dims
    cuts: tuple[tuple[int, int], ...]


class Memory(NamedTuple):
    """The elements of a tensor that this rank holds.

    Tensors with the same address and layout are tied, and are stored once.

    Attributes:
        framework: The adapter's name. A load that must create the tensor asks that adapter first.
        address: Where the first element is. An empty tensor gives any number that no other tensor
            has, such as its `id`.
        dtype: The name of the dtype, as numpy and ml_dtypes spell it.
        shape: The shape of what this rank holds.
        strides: The strides, in bytes.
        sharding: Where these elements lie in the whole tensor. None means that they are all of it.
        trained_in: For a master weight, the dtype in which the model computes.

    Examples:
        >>> array = np.zeros((2, 3), "float32")
        >>> memory = sk.adapters.Memory("mine", array.ctypes.data, "float32", (2, 3), (12, 4))
    """

    framework: str
    address: int
    dtype: str
    shape: Dims
    strides: Dims
    sharding: Part | Mesh | None = None
    trained_in: str = ""


class Device(Protocol):
    """Copies between the host and the devices, such as GPUs, that hold one state's tensors.

    The adapter gives each tensor on a device a made-up address, from `FIRST_ADDRESS` on, and passes
    this object to `Context.use_device`. The core cuts and batches the copies, and calls the methods
    from several threads. They raise `StorageError` if the device fails.

    Attributes:
        FIRST_ADDRESS: The start of the 2^60 made-up addresses, where no process has memory.
        STAGING_BYTES: The largest copy that has more than one view, or a view with gaps.
        PINNED_CHUNK: No copy crosses a multiple of this in the host's addresses, so a slot can be
            pinned in such chunks.
        DIGEST_ROW: The bytes that `digest` makes one sum of.
        DIGEST_WEIGHTS: One 64-bit weight for each 32-bit word of such a row.

    Examples:
        >>> sk.adapters.Device.FIRST_ADDRESS == 2**62
        True
    """

    FIRST_ADDRESS: ClassVar[int] = _core.device_addresses
    STAGING_BYTES: ClassVar[int] = _core.staging_bytes
    PINNED_CHUNK: ClassVar[int] = _core.pinned_chunk
    DIGEST_ROW: ClassVar[int] = len(_core.digest_weights) // 2
    DIGEST_WEIGHTS: ClassVar[bytes] = _core.digest_weights

    def mark_queued(self) -> None:
        """Notes the work that the program has queued so far, which all copies must wait for.

        It is called once, on the program's thread, when the whole state has been described.
        """

    def start(self, up: bool, copies: Sequence[DeviceCopy]) -> Callable[[], None]:
        """Queues copies. If it raises, none of them may still be under way.

        Args:
            up: True for copies to the device, and False for copies to the host.
            copies: What to copy.

        Returns:
            A function that waits until the copies are done.
        """

    def digest(self, copies: Sequence[DeviceCopy]) -> Callable[[], None]:
        """As `start` for copies to the host, but the host gets only 8 bytes for each row.

        They are the sum of the row's signed 32-bit words, each times its weight, modulo 2^64.
        """

    def can_overlap(self) -> bool:
        """Returns whether this call's copies may go on while the program trains."""
        return True

    def must_repeat_uploads(self) -> bool:
        """Returns True, once, if it has found its copies to the device wrong, and has another way.

        The load then reads and copies everything again.
        """
        return False

    def numa_node(self) -> int:
        """Returns the NUMA node that the slots should lie on, or -1 for any."""
        return -1

    def allocate(self, size: int) -> tuple[object, int]:
        """Allocates `size` bytes of pinned memory on the host.

        Returns:
            An object that keeps the memory alive, and the memory's address.
        """

    def pinner(self) -> Callable[[int, int, object], Callable[[], None]]:
        """Returns a function that begins to pin a slot, and does not wait for that.

        The function gets the slot's address, its size, and an object that keeps it mapped. The slot
        stays pinned while the function's result lives, and calling the result waits until it is
        pinned. The function outlives the state, so it must keep no tensor alive.
        """

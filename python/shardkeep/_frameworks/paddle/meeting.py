"""The ranks tell each other their hosts, and where their links listen. All get links, or none."""

import socket
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import paddle.distributed as dist

from shardkeep._frameworks.roll_call import MOST_NAMED, named
from shardkeep.adapters import ProcessGroup

if TYPE_CHECKING:
    from .links import Links

_CARD_BYTES = 192  # What a rank says. A host's name takes up to 64, and an address up to 91.
_NO_PYZMQ = "pyzmq is not installed there"


class Meeting(NamedTuple):
    hosts: list[str]
    links: "Links | None"
    trouble: str = ""  # Why there are no links, unless no rank has pyzmq.


def own_host() -> str:
    """The launcher's address for this rank. Nothing listens at any other."""
    return str(dist.ParallelEnv().current_endpoint.rpartition(":")[0])


def _gather(group: ProcessGroup, add_up: Callable[[bytearray], None], text: str) -> list[str]:
    cards, own = bytearray(_CARD_BYTES * group.size), text.encode(errors="replace")[:_CARD_BYTES]
    cards[group.rank * _CARD_BYTES : group.rank * _CARD_BYTES + len(own)] = own
    add_up(cards)
    starts = range(0, len(cards), _CARD_BYTES)
    return [cards[at : at + _CARD_BYTES].rstrip(b"\0").decode(errors="ignore") for at in starts]


def meet(group: ProcessGroup, add_up: Callable[[bytearray], None], has_heartbeats: bool) -> Meeting:
    """All ranks call it. `add_up` sums words over them."""
    links, address, trouble = None, "", ""
    try:
        from .links import Links

        links = Links(group.rank, own_host(), has_heartbeats)
        address = links.address
    except (ImportError, OSError, RuntimeError) as error:
        trouble = _NO_PYZMQ if getattr(error, "name", "") == "zmq" else str(error)
    cards = _gather(group, add_up, f"{socket.gethostname()}\n{address}\n{trouble}")
    hosts, addresses, troubles = map(list, zip(*(c.split("\n", 2) for c in cards), strict=True))
    if links is not None and all(addresses):
        links.addresses = addresses
        return Meeting(hosts, links)
    if set(troubles) == {_NO_PYZMQ}:
        return Meeting(hosts, None)
    lacking = [rank for rank, address in enumerate(addresses) if not address]
    who = named(lacking, sorted({hosts[rank] for rank in lacking[:MOST_NAMED]}))
    return Meeting(hosts, None, f"{who} cannot exchange bytes with others: {troubles[lacking[0]]}")

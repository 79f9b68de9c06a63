"""The slots that this process has mapped."""

from pathlib import Path


def own_slots():
    """By file, the size and the resident part of each."""
    slots, name = {}, None
    for line in Path("/proc/self/smaps").read_text().splitlines():
        key, *rest = line.split()
        if not key.endswith(":"):
            name = rest[-1] if "/slot-" in rest[-1] and not rest[-1].endswith(".new") else None
        elif name and key in ("Size:", "Rss:"):
            slots.setdefault(name, []).append(int(rest[0]) << 10)
    return slots


def ready_slots():
    slots = own_slots()
    is_ready = len(slots) == 2 and all(rss >= size - (64 << 10) for size, rss in slots.values())
    return is_ready and slots

"""Paddle's global generators: the CPU's, this rank's device's, and those that fleet tracks."""

from typing import Any

import paddle
from paddle.base import core
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker

# The restored states of the generators that the program has yet to give the tracker.
_pending: dict[str, list[Any]] = {}


def _plain(state: Any) -> list[Any]:
    _, seed, offset, engine = state.__getstate__()
    return [seed, offset, bytes(engine)]


def _like(present: Any, plain: list[Any]) -> Any:
    seed, offset, engine = plain
    state = core.GeneratorState.__new__(core.GeneratorState)
    state.__setstate__((present.__getstate__()[0], seed, offset, list(engine)))
    return state


def _device() -> tuple[str, int]:
    """The kind of this rank's device, and its index in Paddle's lists of states."""
    kind, _, number = paddle.get_device().partition(":")
    return kind, int(number or 0)


def capture() -> dict[str, Any]:
    kind, number = _device()
    state: dict[str, Any] = {"cpu": _plain(core.default_cpu_generator().get_state())}
    if kind != "cpu":
        state[kind] = _plain(paddle.get_rng_state()[number])
    tracked = get_rng_state_tracker().get_states_tracker()
    own = {name: _plain(states[number]) for name, states in tracked.items()}
    state["tracked"] = {kind: _pending | own}
    return {"paddle": state}


def restore(state: dict[str, Any]) -> None:
    if (saved := state.get("paddle")) is None:
        return
    kind, number = _device()
    cpu = core.default_cpu_generator()
    cpu.set_state(_like(cpu.get_state(), saved["cpu"]))
    if kind != "cpu" and kind in saved:
        states = paddle.get_rng_state()
        states[number] = _like(states[number], saved[kind])
        paddle.set_rng_state(states)
    _pending.clear()
    _pending.update(saved["tracked"].get(kind, {}))
    _restore_tracked()


def _restore_tracked() -> None:
    """Restores the generators that the tracker has. Another is restored when it is added."""
    tracker, number = get_rng_state_tracker(), _device()[1]
    tracked = tracker.get_states_tracker()
    for name in tracked.keys() & _pending.keys():
        tracked[name][number] = _like(tracked[name][number], _pending.pop(name))
    tracker.set_states_tracker(tracked)
    if _pending:
        tracker.add = _add_and_restore
    else:
        vars(tracker).pop("add", None)


def _add_and_restore(name: str, seed: int) -> None:
    tracker = get_rng_state_tracker()
    type(tracker).add(tracker, name, seed)
    _restore_tracked()


def seed(number: int) -> None:
    """Skips the tracked generators, since only the program knows which ranks share each."""
    _pending.clear()
    paddle.seed(number)

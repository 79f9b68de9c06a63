"""The handlers for the random number generators of Python and numpy that a program has made."""

import random
from typing import Any

import numpy as np

from shardkeep._protocols import registry
from shardkeep._protocols.handlers import GeneratorHandler

_ALGORITHMS: dict[str, Any] = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}


def listed(state: Any) -> Any:
    """A state of numpy's, with lists for its arrays."""
    if isinstance(state, dict):
        return {key: listed(item) for key, item in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def _with_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _with_arrays(item) for key, item in state.items()}
    return np.array(state, np.uint64) if isinstance(state, list) else state


class _Random(GeneratorHandler):
    def capture(self, node: random.Random) -> Any:
        return node.getstate()

    def restore(self, node: random.Random, state: Any) -> None:
        node.setstate(state)

    def build(self, state: Any) -> random.Random:
        self.restore(made := random.Random(0), state)
        return made

    def seed(self, node: random.Random, number: int) -> None:
        node.seed(number)


class _BitGenerator(GeneratorHandler):
    """Its seed sequence is state too: it decides what `spawn` gives."""

    def capture(self, node: Any) -> Any:
        sequence = node._seed_seq
        has_sequence = isinstance(sequence, np.random.SeedSequence)
        return listed(node.state | ({"seed_sequence": sequence.state} if has_sequence else {}))

    def restore(self, node: Any, state: Any) -> None:
        own = dict(state)
        sequence = own.pop("seed_sequence", None)
        node.state = _with_arrays(own)
        if sequence is not None and isinstance(node.__getstate__(), tuple):  # From numpy 2 on.
            node.__setstate__((node.state, np.random.SeedSequence(**sequence)))

    def build(self, state: Any) -> Any:
        self.restore(made := _ALGORITHMS[state["bit_generator"]](0), state)
        return made

    def seed(self, node: Any, number: int) -> None:
        self.restore(node, self.capture(type(node)(number)))


_BITS = _BitGenerator()


class _Generator(GeneratorHandler):
    def capture(self, node: np.random.Generator) -> Any:
        return _BITS.capture(node.bit_generator)

    def restore(self, node: np.random.Generator, state: Any) -> None:
        _BITS.restore(node.bit_generator, state)

    def build(self, state: Any) -> np.random.Generator:
        return np.random.Generator(_BITS.build(state))

    def seed(self, node: np.random.Generator, number: int) -> None:
        _BITS.seed(node.bit_generator, number)


class _RandomState(GeneratorHandler):
    def capture(self, node: np.random.RandomState) -> Any:
        return listed(node.get_state(legacy=False))

    def restore(self, node: np.random.RandomState, state: Any) -> None:
        node.set_state(_with_arrays(state))

    def build(self, state: Any) -> np.random.RandomState:
        made = np.random.RandomState(_ALGORITHMS[state["bit_generator"]](0))
        self.restore(made, state)
        return made

    def seed(self, node: np.random.RandomState, number: int) -> None:
        algorithm = type(node._bit_generator)
        self.restore(node, self.capture(np.random.RandomState(algorithm(number))))


registry.register_handler(random.Random, _Random())
registry.register_handler(np.random.BitGenerator, _BITS)
registry.register_handler(np.random.Generator, _Generator())
registry.register_handler(np.random.RandomState, _RandomState())

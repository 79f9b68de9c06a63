"""For overlap=True: which of a state's names only an optimizer's step changes."""

from collections.abc import Iterable

LEAST_BYTES = 16 << 10  # A smaller tensor takes less time to copy than to watch.


class DeferrableNames:
    """Collects them while a state is walked."""

    def __init__(self) -> None:
        # Each model's weights, and whether any of them is trainable.
        self._models: list[tuple[list[str], bool]] = []
        self._stepped: set[str] = set()  # The optimizers' parameters and state.
        self._excluded: set[str] = set()
        self._has_optimizer = False

    def add_weights(self, names: list[str], is_trainable: bool) -> None:
        """Takes the names of one model's parameters."""
        self._models.append((names, is_trainable))

    def add_optimizer(self, names: Iterable[str]) -> None:
        """Takes the names of an optimizer's parameters and state."""
        self._has_optimizer = True
        self._stepped.update(names)

    def exclude(self, names: Iterable[str]) -> None:
        """Takes the names of weights that a forward pass changes."""
        self._excluded.update(names)

    def names(self) -> set[str]:
        """Leaves out a model that nothing trains, such as an average, which other code updates."""
        names = set(self._stepped)
        for weights, is_trainable in self._models:
            if not self._stepped.isdisjoint(weights) if self._has_optimizer else is_trainable:
                names.update(weights)
        return names - self._excluded

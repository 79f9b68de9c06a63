"""What the Trainer's degrees of parallelism mean for a checkpoint."""

from typing import Any

from shardkeep import RNG, Coordinates, Error, Guide, InvalidError


def parallelism_options(args: Any, model: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The `given` options of a Checkpointer, with a guide and coordinates where ranks need them."""
    if args.enable_auto_parallel:  # Its tensors know their meshes.
        return given
    options: dict[str, Any] = {}
    if args.tensor_parallel_degree > 1 and "guide" not in given:
        config = getattr(model, "config", None)
        kind = getattr(config, "model_type", type(model).__name__)
        try:
            options["guide"] = Guide.open(f"paddle-{kind}", config=config)
        except Error as error:
            raise InvalidError(
                f"no built-in guide says how tensor-parallel ranks hold a {kind!r}; pass "
                'checkpointer={"guide": ...}'
            ) from error
    if (options | given).get("guide") is not None:
        options["coordinates"] = Coordinates(
            tp=(args.tensor_parallel_rank, max(args.tensor_parallel_degree, 1)),
            pp=(args.pipeline_parallel_rank, max(args.pipeline_parallel_degree, 1)),
        )
    return options | given


def degrees_of(args: Any) -> list[int]:
    kinds = ("data", "sharding", "tensor", "pipeline", "sep", "context")
    return [max(getattr(args, f"{kind}_parallel_degree"), 1) for kind in kinds]


class Generators(RNG):
    """Keeps the loaded generators, which `Run` restores only if the parallel degrees are the same.

    Under other degrees, other groups of ranks must draw equal numbers.
    """

    loaded: dict[str, Any] | None = None

    def _restore(self, state: dict[str, Any]) -> None:
        self.loaded = state

    def _derive(self, *_: Any, **__: Any) -> None:
        """Leaves the generators as the Trainer has seeded them."""

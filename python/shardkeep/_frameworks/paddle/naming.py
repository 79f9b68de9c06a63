"""The structured names of an optimizer's parameters, found among the tensors of the state."""

from collections.abc import Iterator
from dataclasses import dataclass

from shardkeep._frameworks.common import entries_seen, model_of
from shardkeep.adapters import Context, InvalidError, Part, Scope, Stored

from .slices import is_sliced
from .tensors import Weight
from .wrapping import Share, Stack


@dataclass
class Named:
    share: Share
    names: list[str]  # In the state: several if it is tied.
    scope: Scope


class Naming:
    """With `by_static_names`, a parameter need not be in the state."""

    def __init__(
        self,
        context: Context,
        stack: Stack,
        weights: list[Weight],
        *,
        by_static_names: bool = False,
    ) -> None:
        self._name = stack.name
        self.parameters = [Named(share, [], Scope.SHARED) for share in stack.shares]
        by_id = {id(named.share.parameter): named for named in self.parameters}
        for weight in weights:
            if (named := by_id.get(id(weight.tensor))) is not None:
                named.names.append(weight.name)
                named.scope = weight.scope
        if not all(named.names for named in self.parameters):
            self._find_loose(context, {k: named for k, named in by_id.items() if not named.names})
        for named in self.parameters:
            if not named.names and not by_static_names:
                parameter = named.share.parameter
                raise InvalidError(
                    f"the parameter {parameter.name!r} of {stack.name!r} is nowhere in the state. "
                    "Optimizer state is stored by structured name, so put the model in the state "
                    "too. Of a sharded optimizer, give the outermost wrapper"
                )
        models = [set(map(model_of, named.names)) for named in self.parameters if named.names]
        common = set.intersection(*models) if models else set()
        # The key of the one model that has all of the parameters; empty if there is none.
        self.model = min(common, default="")
        self._is_qualified = not common
        for named in self.parameters:
            named.names.sort(key=lambda name: model_of(name) != self.model)

    @staticmethod
    def _find_loose(context: Context, wanted: dict[int, Named]) -> None:
        """The state may have parameters outside any layer, as in a state_dict."""
        for name, node, scope in entries_seen(context):
            named = wanted.get(id(node.local if isinstance(node, Part) else node))
            if named is None:
                continue
            share = named.share
            if share.may_have_master or share.view is not None or is_sliced(share.parameter):
                raise InvalidError(
                    f"{name!r} has a master weight or is under split_param or sharding stage 3, so "
                    "the state must have its layer, and not the bare tensor"
                )
            named.names.append(name)
            named.scope = scope
            if isinstance(node, Part):
                share.part = node

    def _prefix(self, name: str, *, qualified: bool) -> str:
        return f"{self._name}/{name if qualified else name.rpartition('/')[2]}"

    def prefix_of(self, named: Named) -> str:
        """Where its state is saved. That has its model's key if there are several."""
        return self._prefix(named.names[0], qualified=self._is_qualified)

    def prefixes_of_frozen(self, weights: list[Weight]) -> set[str]:
        """Where the state of frozen weights would be, had the job that saved it listed them."""
        frozen = [weight.name for weight in weights if weight.tensor.stop_gradient]
        return {self._prefix(name, qualified=q) for name in frozen for q in (False, True)}

    def stored_prefixes(self, stored: Stored, saved_model: str) -> Iterator[list[str]]:
        """For each parameter, where its state is stored: for a tied one, perhaps twice."""
        taken = set(map(self.prefix_of, self.parameters))
        for named in self.parameters:
            own, names = self.prefix_of(named), list(named.names)
            if len(names) == 1 and stored.has(own):
                yield [own]
                continue
            names += [f.tied_to for name in named.names if (f := stored.find(name)) and f.tied_to]
            # In the job that saved it, the optimizer may have spanned more models, or fewer.
            bare = [n for n in names if not self._is_qualified or model_of(n) == saved_model]
            spellings = [self._prefix(name, qualified=False) for name in bare]
            spellings += [self._prefix(name, qualified=True) for name in names]
            free = [p for p in dict.fromkeys(spellings) if p == own or p not in taken]
            found = [prefix for prefix in free if stored.has(prefix)] or [own]
            taken.update(found)
            yield found

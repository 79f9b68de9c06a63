"""Decides which ties, memory and derived values a transformers model gets from a load."""

import functools
import json
from typing import Any

import torch

from shardkeep.adapters import InvalidError

from . import blanks, new_adapters
from .adapted import base_names
from .blanks import Place
from .kinds import settled
from .naming import rules_labelled


class SetUp:
    """`load` is the model's load, whose names have been translated."""

    def __init__(self, load: Any) -> None:
        self._load, self._stored = load, load.context.stored
        self._is_new = load.base not in settled
        self._is_blank = False  # It was built on the meta device, and nothing has initialized it.

    def run(self) -> None:
        load = self._load
        self._take_rules()
        if any(hasattr(module, "_hf_hook") for module in load.model.modules()):
            return  # Accelerate keeps offloaded weights on the meta device on purpose.
        if not self._is_new and not any(map(blanks.is_empty, load.model.parameters())):
            return
        self._places = blanks.places_in(load.model)
        self._names = {base: name for name, base in base_names(load.model, self._places).items()}
        own = {base: self._places[name] for base, name in self._names.items()}
        if not load.is_adapter_only:
            self._set_up_base(own)
            self._set_up_adapters(own)
        filled = [place for name, place in self._places.items() if load.find(name)]
        blanks.allocate(load.model, filled)
        load.context.on_success(functools.partial(blanks.mark_filled, [p.tensor for p in filled]))

    @functools.cached_property
    def _record(self) -> dict[str, Any] | None:
        first = next(filter(self._load.find, self._load.shapes), None)
        text = first and self._stored.attachment(self._load.full(first), "record")
        return json.loads(text) if text else None

    def _take_rules(self) -> None:
        """The model then saves under the names of the files that it came from, also if resumed."""
        load, rules = self._load, self._load.rules
        has_none = getattr(load.base, "_weight_conversions", None) is None
        if rules is None and self._is_new and has_none and self._record:
            labels = self._record.get("rules")
            if labels is not None and load.skeleton:
                rules = rules_labelled(load.skeleton.model, labels)
        if rules is not None:
            load.context.on_success(lambda: setattr(load.base, "_weight_conversions", rules))

    def _set_up_base(self, places: dict[str, Place]) -> None:
        load = self._load
        self._is_blank = self._is_new and all(place.is_untouched() for place in places.values())
        self._set_ties(ties_equal=self._is_blank or self._stored.is_pretrained)
        self._set_up_buffers({name: place for name, place in places.items() if place.is_derived()})
        lacking = {
            name: place
            for name, place in places.items()
            if not (place.is_derived() or self._is_stored(place)) and self._has_no_values(place)
        }
        blanks.allocate(load.model, lacking.values())

        def initialize(*, is_collective: bool) -> None:
            values = blanks.initial_values(load.skeleton, lacking)
            self._refuse_unknown(lacking, values)
            for name, value in values.items():
                blanks.put(lacking[name].tensor, value, is_collective=is_collective)

        if lacking and load.context.options.grows:  # What grows needs its values first.
            initialize(is_collective=False)
        elif lacking:
            load.context.on_success(functools.partial(initialize, is_collective=True))
        load.context.on_success(functools.partial(settled.add, load.base))

    def _set_up_adapters(self, base: dict[str, Place]) -> None:
        load, of_base = self._load, set(self._names.values())
        lacking = {
            name: place
            for name, place in self._places.items()
            if not (name in of_base or self._is_stored(place)) and self._has_no_values(place)
        }
        if not lacking:
            return
        copies = base_names(load.model, lacking, with_copies=True)
        originals = {name: base[own] for name, own in copies.items() if own in base}
        blanks.allocate(load.model, lacking.values())
        load.context.on_success(lambda: new_adapters.initialize(load.model, lacking, originals))

    def _set_up_buffers(self, derived: dict[str, Place]) -> None:
        values = blanks.initial_values(self._load.skeleton, derived)
        self._refuse_unknown(derived, values)
        stale = {name: values[name] for name in self._stale(derived, values)}
        if stale and not self._is_blank:  # to_empty may have been at work, and it also ends ties.
            self._set_ties(ties_stored=True)
        blanks.allocate(self._load.model, [derived[name] for name in stale])

        def put() -> None:
            blanks.warn_of_replacing(derived, stale)
            for name, value in stale.items():
                blanks.put(derived[name].tensor, value, is_collective=False)

        self._load.context.on_filled(put)

    def _has_no_values(self, place: Place) -> bool:
        return blanks.is_empty(place.tensor) or (
            self._is_blank and blanks.is_unwritten(place.tensor)
        )

    def _refuse_unknown(self, places: dict[str, Place], values: dict[str, Any]) -> None:
        for name, place in places.items():
            # A buffer that the program has assigned is unwritten too.
            is_unset = (
                blanks.is_empty(place.tensor) if place.is_derived() else self._has_no_values(place)
            )
            if name not in values and is_unset:
                raise InvalidError(
                    f"{name!r} was built on the meta device, and neither the checkpoint nor the "
                    "model's config gives its values. Set it up before the load"
                )

    @functools.cached_property
    def _stored_tensors(self) -> set[int]:
        """The ids of those that the load fills completely. One that grows is not among them."""
        found = ((self._load.find(name), place.tensor) for name, place in self._places.items())
        grows = self._load.context.options.grows
        return {id(x) for own, x in found if own and not (grows and own.shape != list(x.shape))}

    def _is_stored(self, place: Place) -> bool:
        return id(place.tensor) in self._stored_tensors

    def _stale(self, places: dict[str, Place], values: dict[str, Any]) -> list[str]:
        """The buffers to set. Only a record shows whether a program has chosen one's values."""

        def is_own(name: str) -> bool:
            if self._record is None:
                return not (self._is_blank or self._stored.is_pretrained)
            digest = self._record.get("own_buffers", {}).get(name)
            return bool(digest == blanks.digest_of(places[name].tensor))

        names = blanks.differing(places, values)
        return [name for name in names if blanks.is_empty(places[name].tensor) or not is_own(name)]

    def _set_ties(self, *, ties_equal: bool = False, ties_stored: bool = False) -> None:
        """Ties what the config and the checkpoint have as one, and unties what files differ in."""
        load = self._load
        for pair in list(getattr(load.base, "all_tied_weights_keys", {}).items()):
            alias, owner = (self._names.get(name, "") for name in pair)
            if not (self._is_new and load.find(alias) and load.find(owner)):
                continue
            place, tensor = self._places[alias], self._places[owner].tensor
            is_tied = place.tensor is tensor
            owners = {found.tied_to or found.name for found in map(load.find, (alias, owner))}
            may_tie = ties_equal or (ties_stored and len(owners) == 1)
            if not (self._stored.is_pretrained if is_tied else may_tie or place.tensor.is_meta):
                continue
            if self._stored.are_equal(load.full(alias), load.full(owner)) == is_tied:
                continue
            if is_tied:
                why = f"is tied to {owner!r} in the model, but differs from it in the files"
                own = functools.partial(
                    torch.nn.Parameter, tensor.detach().clone(), tensor.requires_grad
                )
                blanks.replace(place, alias, own, why, "Give it a parameter of its own")
                del load.base.all_tied_weights_keys[pair[0]]
            else:
                why = f"is tied to {owner!r} by the config, but not in the model"
                blanks.replace(place, alias, lambda: tensor, why, "Call tie_weights()")  # noqa: B023

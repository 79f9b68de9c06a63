"""Decides which ties, memory and derived values a transformers model gets from a load."""

import functools
import json
from typing import Any

import torch

from shardkeep.adapters import InvalidError

from . import blanks
from .adapted import base_names
from .blanks import Place
from .kinds import settled
from .naming import rules_labelled


class SetUp:
    """`load` is the model's load, whose names have been translated."""

    def __init__(self, load: Any) -> None:
        self._load, self._stored = load, load.context.stored
        self._is_new = load.base not in settled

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
            model = load.skeleton.model if labels is not None and load.skeleton else None
            rules = model and rules_labelled(model, labels)
        if rules is not None:
            load.context.on_success(lambda: setattr(load.base, "_weight_conversions", rules))

    def _set_up_base(self, places: dict[str, Place]) -> None:
        load = self._load
        is_blank = self._is_new and any(place.is_untouched() for place in places.values())
        self._set_ties(is_blank or self._stored.is_pretrained)
        derived = {name: place for name, place in places.items() if place.is_derived()}
        values = blanks.initial_values(load.skeleton, derived)
        stale = {name: values[name] for name in self._stale(derived, values, is_blank)}
        if stale and not is_blank:  # to_empty has been at work, and it also ends ties.
            blanks.warn_of_replacing(places, stale)
            self._set_ties(True)
        self._put(places, [name for name in derived if name not in values], stale)
        lacking = {
            base: place
            for base, place in places.items()
            if base not in derived
            and not self._is_stored(place)
            and (blanks.is_empty(place.tensor) or (is_blank and self._names[base] in load.optional))
        }
        blanks.allocate(load.model, lacking.values())

        def initialize() -> None:
            values = blanks.initial_values(load.skeleton, lacking)
            self._put(places, [name for name in lacking if name not in values], values)

        # A tensor that grows needs its values first. Any other waits until the load has matched.
        initialize() if load.context.options.grows else load.context.on_filled(initialize)
        load.context.on_success(functools.partial(settled.add, load.base))

    def _put(self, places: dict[str, Place], unknown: list[str], values: dict[str, Any]) -> None:
        for name in unknown:
            if blanks.is_empty(places[name].tensor):
                raise InvalidError(
                    f"{name!r} was built on the meta device, and neither the checkpoint nor the "
                    "model's config gives its values. Set it up before the load"
                )
        blanks.allocate(self._load.model, [places[name] for name in values])
        for name, value in values.items():
            blanks.put(places[name].tensor, value)

    @functools.cached_property
    def _stored_tensors(self) -> set[int]:
        """The ids of those that the load fills completely. One that grows is not among them."""
        found = ((self._load.find(name), place.tensor) for name, place in self._places.items())
        grows = self._load.context.options.grows
        return {id(x) for own, x in found if own and not (grows and own.shape != list(x.shape))}

    def _is_stored(self, place: Place) -> bool:
        return id(place.tensor) in self._stored_tensors

    def _stale(self, places: dict[str, Place], values: dict[str, Any], is_blank: bool) -> list[str]:
        """The derived buffers to set. Memory cannot show whether a program has chosen its own."""
        names = blanks.differing(places, values)
        if names and self._record:
            kept = self._record.get("own_buffers", [])
        else:
            kept = [] if is_blank or self._stored.is_pretrained else names
        return [name for name in names if name not in kept or blanks.is_empty(places[name].tensor)]

    def _set_ties(self, may_tie: bool) -> None:
        """Ties what the config and the checkpoint have as one, and unties what files differ in."""
        load = self._load
        for pair in list(getattr(load.base, "all_tied_weights_keys", {}).items()):
            alias, owner = (self._names.get(name, "") for name in pair)
            if not (self._is_new and load.find(alias) and load.find(owner)):
                continue
            place, tensor = self._places[alias], self._places[owner].tensor
            is_tied = place.tensor is tensor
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

"""Stores as they look through the `fields=` of `open_many` or `mix`."""

from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from typing import Any, Self

import numpy as np

from diskreplay.errors import SchemaError, UsageError
from diskreplay.multi.union import Parts
from diskreplay.schema.facts import require_same_order
from diskreplay.schema.field import Field
from diskreplay.schema.schema import Schema
from diskreplay.store.population import StorePopulation
from diskreplay.store.tags import stored_facts


class Projection:
    """Some fields of some stores, each float as wide as it is in any. Refuses them if they differ.

    It is good until the schema of one of `parts` changes. With no `names`, it changes nothing.
    """

    def __init__(self, names: list[str] | None, parts: Iterable[StorePopulation]) -> None:
        self._schemas: dict[Schema, Schema] = {}
        known = [part for part in parts if part.state.schema]  # One with no step fits any other.
        if names is not None:
            chosen = {part.schema: _chosen(part, names) for part in known}
            widest = _widest(chosen.values())
            self._schemas = {old: _narrowed(old, new, widest) for old, new in chosen.items()}
        self._known = list(map(self.of, known))
        for part in self._known[1:]:
            _require_same_fields(self._known[0], part)

    def checked(self) -> Self:
        """Refuses stores that name elements in different orders. It is too slow for each change."""
        if len(self._known) > 1:
            facts = [stored_facts(part.state, part.store.backend.url) for part in self._known]
            require_same_order(facts, self._known[0].schema.fields, "fields= can leave it out")
        return self

    def of(self, part: StorePopulation) -> StorePopulation:
        is_changed = self._schemas and part.state.schema
        return part.projected(self._schemas[part.schema]) if is_changed else part

    def of_all(self, parts: Parts) -> Parts:
        return {number: self.of(part) for number, part in parts.items()}


def checked_field_names(fields: Any) -> list[str] | None:
    if fields is None:
        return None
    names = (
        list(fields) if isinstance(fields, Iterable) and not isinstance(fields, str) else [fields]
    )
    if not names or not all(isinstance(name, str) for name in names):
        raise UsageError(f"fields must be the names of one or more fields, not {fields!r:.80}")
    return names


def _require_same_fields(first: StorePopulation, other: StorePopulation) -> None:
    """Compression may differ."""
    ours, theirs = (
        {name: (field.dtype, field.shape) for name, field in part.schema.fields.items()}
        for part in (first, other)
    )
    for name in () if ours == theirs else ours | theirs:
        if ours.get(name) != theirs.get(name):
            raise SchemaError(
                f"the stores' schemas differ: field {name!r} is {_described(ours.get(name))} in "
                f"{first.store.backend.url}, and {_described(theirs.get(name))} in "
                f"{other.store.backend.url}"
            )


def _described(layout: tuple[np.dtype[Any], Any] | None) -> str:
    return "absent" if layout is None else f"{layout[0].name} of shape {layout[1]}"


def _chosen(part: StorePopulation, names: list[str]) -> dict[str, Field]:
    try:
        return {name: part.schema.fields[name] for name in part.schema.select(names)}
    except UsageError as error:
        raise SchemaError(f"{part.store.backend.url}: {error}") from None


def _widest(stores: Iterable[dict[str, Field]]) -> dict[str, Any]:
    dtypes: dict[str, Any] = {}
    for name, field in (item for fields in stores for item in fields.items()):
        if field.dtype.kind == "f":
            dtypes[name] = np.promote_types(dtypes.get(name, field.dtype), field.dtype)
    return dtypes


def _narrowed(schema: Schema, fields: dict[str, Field], widest: dict[str, Any]) -> Schema:
    """Only for reading: it offers just `fields`, and still knows where each of them lies."""
    twin = copy(schema)
    twin.fields = {
        name: replace(field, dtype=widest[name]) if field.dtype.kind == "f" else field
        for name, field in fields.items()
    }
    twin.stored = [name for name in schema.stored if name in fields]
    return twin

"""Stores as they look through the `fields=` of `open_many` or `mix`."""

from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from diskreplay.batch import Array, Batch, Episode
from diskreplay.errors import SchemaError, UsageError
from diskreplay.multi.union import Parts, require_same_fields
from diskreplay.sampling.window import Fields, Window
from diskreplay.schema.field import Field
from diskreplay.schema.schema import Schema
from diskreplay.store.population import StorePopulation

Kind = TypeVar("Kind", bound=Batch)


class Projection:
    """Some fields of some stores, each float as wide as it is in any. Refuses them if they differ.

    It is good until the schema of one of `parts` changes. With no `names`, it changes nothing.
    """

    def __init__(self, names: list[str] | None, parts: Iterable[StorePopulation]) -> None:
        self._schemas: dict[Schema, Schema] = {}
        known = [part for part in parts if part.state.schema]
        if names is not None:
            chosen = {part.schema: _chosen(part, names) for part in known}
            widest = _widest(chosen.values())
            self._schemas = {old: _narrowed(old, new, widest) for old, new in chosen.items()}
        require_same_fields(map(self.of, known))

    def of(self, part: StorePopulation) -> StorePopulation:
        is_changed = self._schemas and part.state.schema
        return _Projected(part, self._schemas[part.schema]) if is_changed else part

    def of_all(self, parts: Parts) -> Parts:
        return {number: self.of(part) for number, part in parts.items()}


class _Projected(StorePopulation):
    """Shares all that it knows with the population that it is made from."""

    def __init__(self, part: StorePopulation, schema: Schema) -> None:
        vars(self).update(vars(part))
        self._schema = schema

    @property
    def schema(self) -> Schema:
        return self._schema

    def fields(self) -> dict[str, Field]:
        return dict(self._schema.fields)

    def read_windows(self, places: Array, window: Window) -> Batch:
        return self._widened(super().read_windows(places, window))

    def read_steps(self, places: Array, names: list[str], mark_firsts: bool = False) -> Batch:
        return self._widened(super().read_steps(places, names, mark_firsts))

    def read_episodes(self, records: Array) -> list[Episode]:
        return list(map(self._widened, super().read_episodes(records)))

    def look_up_episode(self, record: int, fields: Fields, is_scan: bool) -> Episode:
        return self._widened(super().look_up_episode(record, fields, is_scan))

    def _widened(self, batch: Kind) -> Kind:
        stored = self.state.require_schema().fields
        for name, field in self._schema.fields.items():
            if field.dtype != stored[name].dtype and name in batch:
                batch[name] = batch[name].astype(field.dtype)
        return batch


def checked_field_names(fields: Any) -> list[str] | None:
    if fields is None:
        return None
    names = (
        list(fields) if isinstance(fields, Iterable) and not isinstance(fields, str) else [fields]
    )
    if not names or not all(isinstance(name, str) for name in names):
        raise UsageError(f"fields must be the names of one or more fields, not {fields!r:.80}")
    return names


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

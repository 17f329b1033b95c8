"""A store's fields, and the meaning of the ones with Gymnasium's names."""

import base64
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from diskreplay import codecs
from diskreplay.batch import Array
from diskreplay.codecs.settings import Jpeg, in_full
from diskreplay.errors import SchemaError, UsageError
from diskreplay.schema import nesting
from diskreplay.schema.casts import (
    cast_column,
    column_length,
    holds_jpegs,
    infer_field,
    jpeg_field,
    object_column,
    value_of,
)
from diskreplay.schema.compression import Rules
from diskreplay.schema.field import (
    Field,
    field_from_json,
    field_to_json,
    is_lossy,
    is_ragged,
    is_text,
    varies,
)

MAX_FIELDS = 4096
MAX_KEY_BYTES = 200

Columns = dict[str, Array]


class Schema:
    """The complete set of fields. A change makes a new schema.

    Attributes:
        successors: for each field under `obs`, its twin under `next_obs`, which shares its array.
        stored: the fields that have arrays of their own in segments.
        lossy: the codec of each field that has a lossy one.
        homes: for each field whose arrays do not go by its name, the name that they go by. That
            is its *home*, which it keeps when it is renamed, and which no other field ever gets.
        fills: the bytes of what a field holds in the steps and segments that lack it.
    """

    def __init__(
        self,
        fields: dict[str, Field],
        outline: nesting.Outline,
        homes: Mapping[str, str] | None = None,
        fills: Mapping[str, bytes] | None = None,
    ) -> None:
        self.fields, self.outline = fields, outline
        self.homes, self.fills = dict(homes or {}), dict(fills or {})
        self.terminated, self.truncated = _flag_names(fields)
        self.successors = _pair_observations(fields)
        self.predecessors = {after: before for before, after in self.successors.items()}
        self.mutable = [name for name, field in fields.items() if field.mutable]
        self.coded = [name for name in self.mutable if is_text(fields[name])]
        self.stored = [n for n in fields if n not in self.predecessors and n not in self.mutable]
        self.ragged = [name for name, field in fields.items() if is_ragged(field)]
        self.lossy = {n: c for n, f in fields.items() if (c := codecs.lossy(f.compression))}
        self.is_flat = all(child is None for _, child in outline[1])
        self._lenient = {self.terminated: np.bool_, self.truncated: np.bool_, "reward": np.float32}
        self._check()

    @classmethod
    def infer(
        cls,
        outline: nesting.Outline,
        columns: Mapping[str, Any],
        declared: Mapping[str, Field],
        rules: Rules,
    ) -> "Schema":
        """The schema of a store's first steps, with the fields that the user declared."""
        flags = _flag_names({**columns, **declared})
        fields = {}
        for name, values in columns.items():
            fields[name] = _declared(name, declared) or (
                jpeg_field(name, values)
                if holds_jpegs(values) and isinstance(in_full(rules.codec_for(name, True)), Jpeg)
                else usual_field(name, values, flags)
            )
        for name in fields.keys() - declared.keys():
            if nesting.is_under(name, "next_obs") and name[5:] in fields:
                fields[name] = fields[name[5:]]
        for name, field in declared.items():
            if name not in fields:
                outline = nesting.with_field(outline, name)
                fields[name] = field
        return cls(_with_shared_codecs(rules.applied(fields), fields), outline)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Schema":
        fills = {name: base64.b64decode(text) for name, text in stored.get("fills", {}).items()}
        return cls(
            fields_from_json(stored["fields"]), stored["nesting"], stored.get("homes"), fills
        )

    def to_json(self) -> dict[str, Any]:
        fills = {name: base64.b64encode(fill).decode() for name, fill in self.fills.items()}
        edits = {key: each for key, each in (("homes", self.homes), ("fills", fills)) if each}
        return {"fields": fields_to_json(self.fields), "nesting": self.outline, **edits}

    @cached_property
    def following(self) -> list[str]:
        """Each `next_X` that stands beside an `X`, and all that is nested under it."""
        split = [name.split("/") for name in self.fields]
        keys = {tuple(parts[:depth]) for parts in split for depth in range(1, len(parts) + 1)}
        return [
            "/".join(parts)
            for parts in split
            if any(
                part.startswith("next_") and (*parts[:at], part[5:]) in keys
                for at, part in enumerate(parts)
            )
        ]

    def home(self, name: str) -> str:
        name = self.predecessors.get(name, name)
        return self.homes.get(name, name)

    def by_home(self) -> dict[str, Field]:
        return {self.home(name): self.fields[name] for name in [*self.stored, *self.mutable]}

    def has_fill(self, name: str) -> bool:
        return self.predecessors.get(name, name) in self.fills

    def filled(self, name: str, count: int) -> Array:
        """A read-only column of a field's fill, or of zeros."""
        field, fill = self.fields[name], self.fills.get(self.predecessors.get(name, name))
        if varies(field):
            return object_column([value_of(field, fill or b"")]).repeat(count)
        value = np.frombuffer(fill or bytes(field.dtype.itemsize), field.dtype)
        return np.broadcast_to(
            value.reshape(field.shape if len(value) != 1 else ()), (count, *field.shape)
        )

    def cast(self, columns: Mapping[str, Any], count: int) -> Columns:
        """Every field's column for `count` steps, or a `SchemaError`."""
        self.check_names(columns)
        result = {}
        for name in self.fields:
            given = columns[name] if name in columns else self.filled(name, count)
            result[name] = self.cast_field(name, given)
        return result

    def cast_field(self, name: str, values: Any) -> Array:
        field = self.fields[name]
        return cast_column(name, field, values, field.dtype.type is self._lenient.get(name))

    def check_names(self, given: Mapping[str, Any]) -> None:
        if given.keys() == self.fields.keys():
            return
        missing = [n for n in self.fields if n not in given and not self.may_lack(n)]
        extra = [name for name in given if name not in self.fields]
        for name, other in product(missing[:8], extra):
            if nesting.is_under(other, name):
                raise SchemaError(
                    f"field {name!r} is one value, not a dict or tuple with {other!r}"
                )
            if nesting.is_under(name, other):
                raise SchemaError(
                    f"field {other!r} is a dict or tuple with {name!r}, not one value"
                )
        faults = [f"field {name!r} is missing" for name in missing]
        faults += [f"field {name!r} is not in the schema" for name in extra]
        if faults:
            hint = (
                f"; add_field({extra[0]!r}, dr.Field(...)) adds it" if extra and not missing else ""
            )
            raise SchemaError(f"{'; '.join(faults[:8])} (the store has {self.listing()}){hint}")

    def may_lack(self, name: str) -> bool:
        return name in self.mutable or self.has_fill(name)

    def select(self, names: Iterable[str] | str | None) -> list[str]:
        """The fields with these names, or nested under them."""
        if names is None:
            return list(self.fields)
        chosen: dict[str, None] = {}
        for prefix in (
            names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
        ):
            found = self.under(prefix) if isinstance(prefix, str) else []
            if not found:
                raise UsageError(f"there is no field {prefix!r} (the store has {self.listing()})")
            chosen.update(dict.fromkeys(found))
        return list(chosen)

    def under(self, prefix: str) -> list[str]:
        return [name for name in self.fields if nesting.is_under(name, prefix)]

    def nest(self, flat: Mapping[str, Any]) -> dict[str, Any]:
        return nesting.nest(self.outline, flat)

    def listing(self) -> str:
        return ", ".join(self.fields) or "no fields"

    def _check(self) -> None:
        if not 0 < len(self.fields) <= MAX_FIELDS:
            raise SchemaError(f"a step has 1 to {MAX_FIELDS} fields, not {len(self.fields)}")
        for name in self.fields:
            _check_name(name, self.fields)
        homes = self.by_home()
        for home in self.homes.values():
            _check_name(home, homes)
        if len(homes) != len(self.stored) + len(self.mutable):
            raise SchemaError("two fields share an array")
        for name in self.fills:
            self.filled(name, 0)
        flags = [name for name in (self.terminated, self.truncated) if name]
        for name in [*flags, *self.under("terminated"), *self.under("truncated")]:
            field = self.fields[name]
            if name not in flags or field.shape or varies(field):
                got = field if name in flags else f"a dict or tuple with {name!r}"
                raise SchemaError(
                    f"field {name.partition('/')[0]!r}: a flag is one scalar a step, not {got}; "
                    "give each agent or environment a stream of its own"
                )
        for name in [*flags, *self.successors, *self.predecessors]:
            if self.fields[name].mutable:
                raise SchemaError(f"field {name!r} defines episodes, so it cannot be mutable")


def checked_declaration(schema: Any) -> dict[str, Field]:
    """The `schema=` argument as a flat mapping."""
    declared = nesting.flatten(schema)
    for name, field in declared.items():
        if not isinstance(field, Field):
            raise SchemaError(f"schema entry {name!r} must be a dr.Field, not {field!r}")
        _check_name(name, declared)
    return declared


def common_length(columns: Mapping[str, Any]) -> int:
    lengths = {name: column_length(name, values) for name, values in columns.items()}
    if len(set(lengths.values())) != 1:
        raise SchemaError(f"the fields must have one length, and have {lengths or 'none'}")
    return next(iter(lengths.values()))


def fields_to_json(fields: Mapping[str, Field]) -> dict[str, Any]:
    return {name: field_to_json(field) for name, field in fields.items()}


def fields_from_json(stored: dict[str, Any]) -> dict[str, Field]:
    return {name: field_from_json(field) for name, field in stored.items()}


def _flag_names(names: Mapping[str, Any]) -> tuple[str | None, str | None]:
    terminated = next((name for name in ("terminated", "done") if name in names), None)
    return terminated, "truncated" if "truncated" in names else None


def _declared(name: str, declared: Mapping[str, Field]) -> Field | None:
    """A declaration of `obs` also covers `next_obs`, and the other way round."""
    if name in declared:
        return declared[name]
    if nesting.is_under(name, "next_obs"):
        return declared.get(name[5:])
    return declared.get(f"next_{name}") if nesting.is_under(name, "obs") else None


def usual_field(name: str, values: Any, flags: tuple[str | None, ...] = ()) -> Field:
    """The field for an undeclared column."""
    field = infer_field(name, values)
    if name in flags:
        return Field(field.shape, bool)
    return Field(field.shape, np.float32) if name == "reward" else field


def _with_shared_codecs(fields: dict[str, Field], as_given: dict[str, Field]) -> dict[str, Field]:
    """A codec of its own that only one of `obs` and `next_obs` names is that of both."""
    for name in [name for name in fields if nesting.is_under(name, "obs")]:
        pair = [each for each in (name, f"next_{name}") if each in fields]
        own = {as_given[each].compression for each in pair} - {"auto"}
        for each in pair if len(own) == 1 else ():
            fields[each] = replace(fields[each], compression=next(iter(own)))
    return fields


def _pair_observations(fields: Mapping[str, Field]) -> dict[str, str]:
    before = {name: f"next_{name}" for name in fields if nesting.is_under(name, "obs")}
    after = [name for name in fields if nesting.is_under(name, "next_obs")]
    if not before or not after:
        return {}
    for name in sorted(set(after) ^ set(before.values())):
        raise SchemaError(f"obs and next_obs must have the same parts; see field {name!r}")
    for name, twin in before.items():
        if _form(fields[name]) != _form(fields[twin]):
            raise SchemaError(f"field {twin!r} is {fields[twin]}, but {name!r} is {fields[name]}")
    return before


def _form(field: Field) -> tuple[object, ...]:
    return field.shape, field.dtype, is_lossy(field) and in_full(field.compression)


def _check_name(name: str, fields: Mapping[str, Field]) -> None:
    parts = name.split("/")
    if not all(0 < len(part.encode(errors="replace")) <= MAX_KEY_BYTES for part in parts):
        raise SchemaError(f"field {name!r}: each key must have 1 to {MAX_KEY_BYTES} bytes")
    for depth in range(1, len(parts)):
        if (parent := "/".join(parts[:depth])) in fields:
            raise SchemaError(f"field {parent!r} cannot both be a value and hold {name!r}")

"""What a store's steps become in a new one: some fields, with other types, sizes or codecs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from diskreplay.codecs.lossy import channels_last
from diskreplay.codecs.resizing import resize
from diskreplay.codecs.settings import in_full, is_picture
from diskreplay.errors import SchemaError, UsageError, concerning
from diskreplay.schema import nesting
from diskreplay.schema.compression import Rules
from diskreplay.schema.facts import Facts, with_names
from diskreplay.schema.field import Field, is_lossy
from diskreplay.schema.schema import Columns, Schema


@dataclass(frozen=True)
class Conversion:
    """A name also stands for the fields under it, and a part of `obs` for its twin.

    Attributes:
        fields: those to keep, or None for all. The flags that end episodes are always kept.
        sizes: a height and a width for pictures.
        orders: the names of a field's elements, in the order that they are to have.
        derives_next_obs: whether `next_obs` is taken from the following step.
    """

    fields: Sequence[str] | None = None
    dtypes: Mapping[str, Any] = field(default_factory=dict)
    sizes: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    compression: Rules = field(default_factory=Rules)
    orders: Mapping[str, list[str]] = field(default_factory=dict)
    derives_next_obs: bool = False

    def permutations(self, source: Schema, known: Facts) -> dict[str, list[int]]:
        """For each field to reorder, the old place of each element."""
        result: dict[str, list[int]] = {}
        for name, order in self.orders.items():
            if name not in self.schema(source).fields:
                raise UsageError(f"there is no field {name!r} to reorder")
            if not (names := known.names(name, source.fields[name])):
                raise UsageError(
                    f"the elements of {name!r} have no names to reorder them by, or the episodes "
                    "differ in them; docs/curating.md shows how to name them"
                )
            if sorted(order) != sorted(set(names)) or len(order) != len(names):
                raise UsageError(
                    f"--reorder must name each element of {name!r} once; they are {','.join(names)}"
                )
            result |= {twin: [*map(names.index, order)] for twin in _with_twins(source, [name])}
        return result

    def described(self, metadata: Any) -> Any:
        for name, order in self.orders.items():
            metadata = with_names(metadata, name, order)
        return metadata

    def schema(self, source: Schema) -> Schema:
        kept = {*_with_twins(source, self.fields), source.terminated, source.truncated}
        fields = {name: each for name, each in source.fields.items() if name in kept}
        for prefix, dtype in self.dtypes.items():
            for name in _among(source, prefix, fields):
                fields[name] = _changed(name, fields[name], dtype=dtype)
        for prefix, size in self.sizes.items():
            for name in _among(source, prefix, fields):
                fields[name] = _changed(
                    name, fields[name], shape=_resized_shape(name, fields[name], size)
                )
        self.compression.require_matches(fields)
        for name, each in fields.items():
            if self.compression.has_rule_for(name, each):
                fields[name] = _changed(
                    name, each, compression=self.compression.codec_of(name, each)
                )
        return Schema(fields, nesting.without_fields(source.outline, source.fields.keys() - kept))

    def kept_encoded(self, source: Schema) -> list[str]:
        """The lossy fields whose packets can be copied as they are."""

        def form(field: Field) -> tuple[object, ...]:
            return field.shape, in_full(field.compression)

        target = self.schema(source).fields
        names = source.lossy.keys() & target.keys()
        return [name for name in names if form(source.fields[name]) == form(target[name])]


def reordered(permutations: Mapping[str, list[int]], columns: Columns) -> Columns:
    for name, places in permutations.items():
        column = columns[name]
        columns[name] = column.reshape(len(column), -1)[:, places].reshape(column.shape)
    return columns


def resized(target: Schema, columns: Columns) -> Columns:
    """Columns whose pictures have the target's sizes."""
    for name, column in columns.items():
        if column.dtype != object and column.shape[1:] != target.fields[name].shape:
            columns[name] = np.empty((len(column), *target.fields[name].shape), column.dtype)
            for picture, out in zip(column, columns[name], strict=True):
                resize(channels_last(picture), channels_last(out))
    return columns


def _with_twins(schema: Schema, names: Sequence[str] | None) -> list[str]:
    twins, chosen = schema.successors | schema.predecessors, schema.select(names)
    return [*chosen, *(twins[name] for name in chosen if name in twins)]


def _among(source: Schema, prefix: str, kept: Mapping[str, Field]) -> list[str]:
    if not (names := [name for name in _with_twins(source, [prefix]) if name in kept]):
        raise UsageError(f"field {prefix!r} is to be changed, but --fields leaves it out")
    return list(dict.fromkeys(names))


def _changed(name: str, old: Field, **changes: Any) -> Field:
    if (is_lossy(old) or old.compression == "depth") and "dtype" in changes:
        changes["compression"] = "auto"
    with concerning(f"field {name!r}"):
        return replace(old, **changes)


def _resized_shape(name: str, old: Field, size: tuple[int, int]) -> tuple[int, ...]:
    shape = old.shape
    if not is_picture(shape):
        raise SchemaError(f"field {name!r} is {old}, which is not a picture to resize")
    return (shape[0], *size) if len(shape) == 3 and shape[2] not in (1, 3) else (*size, *shape[2:])

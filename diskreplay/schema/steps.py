"""Turning what the adding calls are given into checked columns."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from diskreplay.base import checks
from diskreplay.batch import Array, Batch
from diskreplay.codecs.settings import Jpeg, in_full
from diskreplay.errors import SchemaError, UsageError
from diskreplay.schema import nesting
from diskreplay.schema.casts import column_length, holds_jpegs, infer_field, jpeg_field
from diskreplay.schema.compression import Rules
from diskreplay.schema.field import Field, is_ragged, is_text
from diskreplay.schema.schema import Columns, Schema, common_length

Name = int | str  # A stream's.

_NO_RANGE = (1, 0)


class Given(NamedTuple):
    """Steps as the caller gave them: unchecked columns by name, and their nesting."""

    columns: dict[str, Any]
    nested: Any

    @classmethod
    def one(cls, step: Any) -> "Given":
        return cls({name: [value] for name, value in nesting.flatten(step).items()}, step)

    @classmethod
    def many(cls, steps: Any) -> "Given":
        """A batch that was read from a store gets its ragged values back unpadded."""
        columns = nesting.flatten(steps := nesting.as_step(steps))
        for name, lengths in steps.lengths.items() if isinstance(steps, Batch) else ():
            if name in columns:
                columns[name] = _unpadded(name, columns[name], checks.as_array(lengths))
        return cls(columns, steps)

    @classmethod
    def episode(cls, steps: Any) -> "Given":
        """Splits T+1 observations into `obs` and `next_obs`."""
        columns, steps = cls.many(steps)
        lengths = {name: column_length(name, values) for name, values in columns.items()}
        observed = [name for name in columns if nesting.is_under(name, "obs")]
        others = {lengths[name] for name in columns if name not in observed}
        has_next = any(nesting.is_under(name, "next_obs") for name in columns)
        if has_next or len(others) != 1 or {lengths[name] - 1 for name in observed} != others:
            return cls(columns, steps)
        for name in observed:
            columns[name], columns[f"next_{name}"] = columns[name][:-1], columns[name][1:]
        twins = {f"next_{key}": steps[key] for key in steps if nesting.is_under(str(key), "obs")}
        return cls(columns, {**steps, **twins})

    def cast(
        self,
        schema: Schema | None,
        declared: Mapping[str, Field],
        rules: Rules,
        for_connectors: bool = False,
    ) -> "Arrival":
        """The steps in a store's schema, or in the one that they would give it."""
        size = common_length(self.columns)
        if for_connectors:
            declared = _lossless_fields(schema.fields if schema else declared, self.columns, rules)
            rules = Rules()
        if schema is None or for_connectors:
            schema = Schema.infer(nesting.outline_of(self.nested), self.columns, declared, rules)
        return Arrival(schema, schema.cast(self.columns, size), size)


class Arrival(NamedTuple):
    """Checked steps, with the schema that they fit."""

    schema: Schema
    columns: Columns
    size: int

    def take(self, rows: Array) -> "Arrival":
        """The steps at some rising rows."""
        if len(rows) == self.size:
            return self
        columns = {name: column[rows] for name, column in self.columns.items()}
        return Arrival(self.schema, columns, len(rows))

    def as_pixels(self, rows: Any = slice(None)) -> Columns:
        """Copies of some rows, as connectors see them: with arrays in place of frames."""
        columns = {name: column[rows].copy() for name, column in self.columns.items()}
        for name, codec in self.schema.lossy.items():
            columns[name] = codec.pictures(columns[name], self.schema.fields[name].shape)
        return columns

    def with_jpegs_of(self, original: "Arrival") -> "Arrival":
        """Take back the ready JPEGs whose pictures connectors have left as they were."""
        for name in original.schema.lossy.keys() & self.schema.lossy.keys():
            codec, shape = original.schema.lossy[name], original.schema.fields[name].shape
            if self.schema.lossy[name].name == codec.name:
                given, column = original.columns[name], self.columns[name]
                for row, pixels in enumerate(codec.pictures(given, shape)):
                    if np.array_equal(pixels, column[row].pixels):
                        column[row] = given[row]
        return self

    def is_flagged(self) -> Array:
        """Which steps are terminated or truncated."""
        flags = [self.columns[n] for n in (self.schema.terminated, self.schema.truncated) if n]
        return np.any(flags, axis=0) if flags else np.zeros(self.size, bool)

    def with_final_obs(self, final_obs: Any, rows: Array, is_due: bool) -> "Arrival":
        """Put final observations in place of `next_obs`, in those of `rows` that end an episode."""
        if final_obs is None:
            if is_due and self.schema.successors and self.is_flagged()[rows].any():
                raise UsageError("autoreset='same_step' needs final_obs when an episode ends")
            return self
        names = self.schema.under("next_obs")
        if not names:
            raise SchemaError("final_obs replaces field 'next_obs', which these steps do not have")
        columns = {**self.columns, **{name: self.columns[name].copy() for name in names}}
        is_list = isinstance(final_obs, tuple) and names == ["next_obs"]
        is_stacked = nesting.is_branch(final_obs) and not is_list
        parts = nesting.flatten({"next_obs": final_obs}) if is_stacked else {"final_obs": final_obs}
        if common_length(parts) != self.size:
            raise UsageError(f"final_obs must have an entry for each of the {self.size} rows")
        for row in rows[self.is_flagged()[rows]].tolist():
            final = {name: part[row] for name, part in parts.items()}
            final = final if is_stacked else nesting.flatten({"next_obs": final["final_obs"]})
            if final.keys() != set(names) or any(value is None for value in final.values()):
                raise SchemaError(
                    f"row {row} ends an episode, but final_obs has no {names[0]!r} for it"
                )
            for name, value in final.items():
                columns[name][row] = self.schema.cast_field(name, [value])[0]
        return self._replace(columns=columns)


class RowOptions(NamedTuple):
    """The options of `add_batch`."""

    streams: Any
    mask: Any
    priority: Any
    autoreset: Any
    final_obs: Any

    def checked(
        self, count: int, width: int
    ) -> tuple[Sequence[Name], Array, Array | None, str | None, Any]:
        names, mode = checked_names(self.streams, width), checked_autoreset(self.autoreset)
        priorities, mask = checked_priorities(self.priority, count), np.ones(count, bool)
        if self.mask is not None:
            mask = checks.numbers("mask", self.mask, "b", "booleans")
            if mask.shape != (count,):
                raise UsageError(f"mask must have shape ({count},), not {mask.shape}")
        return names, mask, priorities, mode, self.final_obs


class StepCopier:
    """The short path of `add`: copies one step into a slot of some columns, if it plainly fits."""

    def __init__(self, schema: Schema, columns: Mapping[str, Array]) -> None:
        self._schema = schema
        self._fields = []
        optional = [n for n in schema.fields if schema.may_lack(n) and n not in schema.ragged]
        self._defaults = {name: schema.filled(name, 1)[0] for name in optional}
        self._ragged = [columns[name] for name in schema.ragged]
        self._blanks = [schema.cast_field(name, [[]])[0] for name in schema.ragged]
        for name, field in schema.fields.items():
            exact, ranged, bounds = (), (), _NO_RANGE
            if not field.shape:
                exact, ranged, bounds = _scalar_rules(name, field.dtype)
            # Only an empty ragged value is plain: others count against the tail's budget.
            shape = (0, *field.shape[1:]) if is_ragged(field) else field.shape
            entry = name, columns[name], field.dtype, shape, exact, ranged, *bounds
            self._fields.append(entry)

    @staticmethod
    def suits(schema: Schema) -> bool:
        return not schema.lossy and not any(map(is_text, schema.fields.values()))

    def copy(self, step: Mapping[str, Any], slot: int) -> bool:
        """False if the step needs the general path, which also words any refusal."""
        try:
            if not self._schema.is_flat:
                step = nesting.flatten(step)
            found = 0
            for name, column, dtype, shape, exact, ranged, lo, hi in self._fields:
                value: Any = step.get(name)
                kind = type(value)
                if (
                    (value.dtype == dtype and value.shape == shape)
                    if kind is np.ndarray
                    else (kind in exact or (kind in ranged and lo <= value <= hi))
                ):
                    column[slot] = value
                elif value is None:
                    if name not in self._defaults:
                        return False
                    column[slot] = self._defaults[name]
                    continue
                elif isinstance(value, tuple | Mapping) or column.dtype == object:
                    return False
                else:
                    column[slot] = self._schema.cast_field(name, [value])[0]
                found += 1
        except SchemaError:
            return False
        if self._ragged:  # Hold no array of the caller's.
            for column, blank in zip(self._ragged, self._blanks, strict=True):
                column[slot] = blank
        return found == len(step)


def merged_step(step: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of an `add`, which may come both in a step and as keywords."""
    step = nesting.as_step(step)
    if twice := fields.keys() & step.keys():
        raise UsageError(f"field {twice.pop()!r} is given both in the step and as a keyword")
    return {**step, **fields}


def checked_names(streams: Any, count: int) -> Sequence[Name]:
    """The streams of an `add_batch`."""
    if streams is None:
        return range(count)
    checks.refuse_masked(streams)
    given = streams.tolist() if hasattr(streams, "tolist") else streams
    if isinstance(given, str) or not hasattr(given, "__len__") or len(given) != count:
        raise UsageError(f"streams must name one stream for each of the {count} rows")
    names = [name if type(name) is int else checks.label("a stream", name) for name in given]
    if len(set(names)) != count:
        raise UsageError(f"streams names a stream twice: {names!r:.80}; use extend for one stream")
    return names


def checked_autoreset(mode: Any) -> str | None:
    """`mode` may be a member of Gymnasium's `AutoresetMode`."""
    name = mode.name.lower() if hasattr(mode, "name") else mode
    return checks.one_of("autoreset", name, ("next_step", "same_step", "disabled", None))


def checked_priorities(priority: Any, count: int) -> Array | None:
    if priority is None:
        return None
    values = checks.priority_array(priority)
    if values.size != 1 and values.shape not in ((count,), (count, 1)):
        raise UsageError(f"priority must be one number or {count}, not shape {values.shape}")
    return np.broadcast_to(values.ravel(), count).copy()


def _lossless_fields(
    known: Mapping[str, Field], columns: Mapping[str, Any], rules: Rules
) -> dict[str, Field]:
    """Connectors may reshape any field, so they get steps as given, with nothing rounded."""
    fields = {name: known[name] for name in columns if name in known and is_ragged(known[name])}
    for name, values in columns.items():
        codec = known[name].compression if name in known else "auto"
        codec = rules.codec_for(name, True) if codec == "auto" else codec
        if holds_jpegs(values) and isinstance(in_full(codec), Jpeg):
            shape = (known.get(name) or jpeg_field(name, values)).shape
            fields[name] = Field(shape, np.uint8, compression=codec)
    if "reward" in known and "reward" in columns.keys() - fields.keys():
        fields["reward"] = Field(
            infer_field("reward", columns["reward"]).shape, known["reward"].dtype
        )
    for name in columns.keys() - fields.keys():
        is_pair = f"next_{name}" in columns.keys() - fields.keys()
        if nesting.is_under(name, "obs") and name in known and is_pair:
            own, twin = (infer_field(each, columns[each]) for each in (name, f"next_{name}"))
            if not (is_text(own) or is_text(twin)):
                fields[name] = Field(own.shape, np.result_type(own.dtype, twin.dtype))
    return fields


def _unpadded(name: str, column: Any, lengths: Array) -> Any:
    """A list or an array of objects has no padding. Any other array must match its lengths."""
    if isinstance(column, list) or (column := checks.as_array(column)).dtype == object:
        return column
    if lengths.ndim != 1 or column.shape[:2] != (len(lengths), lengths.max(initial=0)):
        raise SchemaError(
            f"field {name!r} no longer matches batch.lengths[{name!r}]; "
            "set that too, or give a list of values"
        )
    return [value[:length] for value, length in zip(column, lengths.tolist(), strict=True)]


def _scalar_rules(name: str, dtype: np.dtype[Any]) -> tuple[Any, Any, tuple[Any, Any]]:
    """The types that always fit a scalar field, and those that fit within some bounds."""
    if dtype.kind == "b":
        return (bool, np.bool_), (), _NO_RANGE
    if dtype.kind in "iu":
        return (dtype.type,), (int,), (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    if dtype.kind == "f":
        largest = float(np.finfo(dtype).max)
        may_round = (int,) if name == "reward" and dtype == np.float32 else ()
        return (dtype.type,), (float, np.float64, *may_round), (-largest, largest)
    return (dtype.type,), (), _NO_RANGE

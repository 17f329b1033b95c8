"""Turning what the writing calls are given into checked columns. Nothing here changes a store."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from diskreplay import checks
from diskreplay.batch import Array, Batch
from diskreplay.errors import SchemaError, UsageError
from diskreplay.index import records as r
from diskreplay.index.digests import digest_rows
from diskreplay.schema import nesting
from diskreplay.schema.casts import column_length, infer_field
from diskreplay.schema.field import Field, is_ragged, is_text
from diskreplay.schema.schema import Columns, Schema, common_length
from diskreplay.store import connectors
from diskreplay.store.state import State
from diskreplay.store.store import as_batch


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
        columns = nesting.flatten(steps)
        for name, lengths in steps.lengths.items() if isinstance(steps, Batch) else ():
            if name in columns:
                columns[name] = _unpadded(name, columns[name], checks.as_array(lengths))
        return cls(columns, steps)

    @classmethod
    def episode(cls, steps: Any) -> "Given":
        """Splits T+1 observations into `obs` and `next_obs`."""
        columns, _ = cls.many(steps)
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


class Arrival(NamedTuple):
    """Checked steps, with the schema that they fit."""

    schema: Schema
    columns: Columns
    size: int

    def take(self, rows: Array) -> "Arrival":
        columns = {name: column[rows] for name, column in self.columns.items()}
        return Arrival(self.schema, columns, len(rows))

    def is_flagged(self) -> Array:
        """Which steps are terminated or truncated."""
        flags = [self.columns[n] for n in (self.schema.terminated, self.schema.truncated) if n]
        return np.any(flags, axis=0) if flags else np.zeros(self.size, bool)


def check(state: State, given: Given, before_connectors: bool = False) -> Arrival:
    """Cast steps to the store's schema, or to the one that they would give it."""
    size, schema = common_length(given.columns), state.schema
    if schema is None or before_connectors:
        declared = state.config.declared
        if before_connectors:
            declared = _lossless_fields(schema.fields if schema else declared, given.columns)
        schema = Schema.infer(nesting.outline_of(given.nested), given.columns, declared)
    return Arrival(schema, schema.cast(given.columns, size), size)


def connect(state: State, links: list[connectors.Link], arrival: Arrival) -> Arrival:
    """What the connectors make of some steps."""
    copies = {name: column.copy() for name, column in arrival.columns.items()}
    batch = as_batch(Batch, arrival.schema, copies)
    batch.arriving = True
    result = check(state, Given.many(connectors.run(links, batch)))
    if result.size != arrival.size:
        raise UsageError(f"the connectors turned {arrival.size} steps into {result.size}")
    return result


def with_final_obs(arrival: Arrival, final_obs: Any, rows: Array) -> Arrival:
    """Put the final observations in place of `next_obs`, in those of `rows` that end an episode."""
    names = arrival.schema.under("next_obs")
    if not names:
        raise SchemaError("final_obs replaces field 'next_obs', which these steps do not have")
    columns = {**arrival.columns, **{name: arrival.columns[name].copy() for name in names}}
    is_stacked = isinstance(final_obs, Mapping) or (
        isinstance(final_obs, tuple) and names != ["next_obs"]
    )
    parts = nesting.flatten({"next_obs": final_obs}) if is_stacked else {"final_obs": final_obs}
    if common_length(parts) != arrival.size:
        raise UsageError(f"final_obs must have an entry for each of the {arrival.size} rows")
    for row in rows[arrival.is_flagged()[rows]].tolist():
        final = {name: part[row] for name, part in parts.items()}
        final = final if is_stacked else nesting.flatten({"next_obs": final["final_obs"]})
        if final.keys() != set(names) or any(value is None for value in final.values()):
            raise SchemaError(
                f"row {row} ends an episode, but final_obs has no {names[0]!r} for it"
            )
        for name, value in final.items():
            columns[name][row] = arrival.schema.cast_field(name, [value])[0]
    return arrival._replace(columns=columns)


def require_one_episode(arrival: Arrival) -> None:
    if (early := np.flatnonzero(arrival.is_flagged()[:-1])).size:
        raise UsageError(
            f"add_episode takes one episode, but step {early[0]} of {arrival.size} ends one; "
            "use extend for several"
        )
    schema, pairs = arrival.schema, arrival.size - 1
    before = digest_rows([arrival.columns[name][1:] for name in schema.successors], pairs)
    after = digest_rows([arrival.columns[name][:-1] for name in schema.predecessors], pairs)
    if (breaks := np.flatnonzero(before != after)).size:
        raise UsageError(
            f"add_episode takes one episode, but next_obs of step {breaks[0]} differs from the "
            "obs of the step after it; use extend for several"
        )


def checked_priorities(priority: Any, count: int) -> Array | None:
    if priority is None:
        return None
    values = checks.priority_array(priority)
    if values.size != 1 and values.shape not in ((count,), (count, 1)):
        raise UsageError(f"priority must be one number or {count}, not shape {values.shape}")
    return np.broadcast_to(values.ravel(), count).copy()


def checked_mask(mask: Any, count: int) -> Array:
    values = checks.numbers("mask", mask, "b", "booleans")
    if values.shape != (count,):
        raise UsageError(f"mask must have shape ({count},), not {values.shape}")
    return values


def ending_of(arrival: Arrival) -> int:
    """How a whole episode ends."""
    flags = (arrival.schema.terminated, r.TERMINATED), (arrival.schema.truncated, r.TRUNCATED)
    return next((ending for name, ending in flags if name and arrival.columns[name][-1]), r.CUT)


def _lossless_fields(known: Mapping[str, Field], columns: Mapping[str, Any]) -> dict[str, Field]:
    """Connectors may reshape any field, so they get steps as given, with nothing rounded."""
    fields = {name: known[name] for name in columns if name in known and is_ragged(known[name])}
    if "reward" in known and "reward" in columns.keys() - fields.keys():
        fields["reward"] = Field(
            infer_field("reward", columns["reward"]).shape, known["reward"].dtype
        )
    for name in columns.keys() - fields.keys():
        if nesting.is_under(name, "obs") and name in known and f"next_{name}" in columns:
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

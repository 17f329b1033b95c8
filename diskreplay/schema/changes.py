"""Schemas with a field added, dropped or renamed. Each function refuses what would not hold."""

from collections.abc import Collection, Mapping
from itertools import count
from typing import Any

import numpy as np

from diskreplay.errors import SchemaError, UsageError
from diskreplay.schema import nesting
from diskreplay.schema.casts import cast_column, value_bytes
from diskreplay.schema.field import Field, varies
from diskreplay.schema.nesting import is_under
from diskreplay.schema.schema import Schema

_LARGEST_FILL = 2**16  # Every commit repeats it.


def added(schema: Schema, name: str, field: Field, home: str, fill: bytes | None = None) -> Schema:
    """A part of `obs` gets its twin under `next_obs`."""
    if name in schema.fields:
        raise SchemaError(f"there is already a field {name!r}; replace=True replaces it")
    names = [name, f"next_{name}"] if schema.successors and is_under(name, "obs") else [name]
    outline = schema.outline
    for each in names:
        outline = nesting.with_field(outline, each)
    result = Schema(
        schema.fields | dict.fromkeys(names, field),
        outline,
        schema.homes | ({name: home} if home != name else {}),
        schema.fills | ({} if fill is None else {name: fill}),
    )
    _require_same_episodes(schema, result, {}, pairs_too=False)
    return result


def dropped(schema: Schema, prefix: str) -> Schema:
    """Without a field, or all those under a name. A part of `obs` takes its twin along."""
    names = set(_named(schema, prefix))
    names |= {schema.successors[name] for name in names & schema.successors.keys()}
    if names == schema.fields.keys():
        raise SchemaError(f"dropping {prefix!r} would leave no field")
    if names & schema.predecessors.keys() and prefix.startswith("next_obs/"):
        raise SchemaError(
            f"{prefix!r} is stored with {prefix[5:]!r}; drop that, or all of next_obs"
        )
    result = Schema(
        _without(schema.fields, names),
        nesting.without_fields(schema.outline, names),
        _without(schema.homes, names),
        _without(schema.fills, names),
    )
    _require_same_episodes(schema, result, {}, pairs_too=False)
    return result


def replaced(schema: Schema, name: str, field: Field, home: str, fill: bytes | None) -> Schema:
    if name in schema.predecessors or name in (schema.terminated, schema.truncated):
        raise SchemaError(f"field {name!r} defines episodes, so it cannot be replaced by itself")
    names = [name, schema.successors[name]] if name in schema.successors else [name]
    return Schema(
        schema.fields | dict.fromkeys(names, field),
        schema.outline,
        schema.homes | {name: home},
        _without(schema.fills, names) | ({} if fill is None else {name: fill}),
    )


def renamed(schema: Schema, old: str, new: str) -> Schema:
    """With a field, or all those under a name, renamed. The fields keep their order."""
    names = {name: checked_name(new) + name[len(old) :] for name in _named(schema, old)}
    if twins := names.keys() & schema.predecessors.keys():
        raise SchemaError(f"{min(twins)!r} follows {min(twins)[5:]!r}; rename that")
    names |= {schema.successors[a]: f"next_{b}" for a, b in names.items() if a in schema.successors}
    if taken := (schema.fields.keys() - names.keys()) & set(names.values()):
        raise SchemaError(f"there is already a field {min(taken)!r}")
    outline = nesting.without_fields(schema.outline, names)
    for name in names.values():
        outline = nesting.with_field(outline, name)
    order = [names.get(name, name) for name in nesting.names_in(schema.outline)]
    outline = nesting.in_order(outline, order)
    homes = {names.get(name, name): schema.home(name) for name in [*schema.stored, *schema.mutable]}
    result = Schema(
        {names.get(name, name): field for name, field in schema.fields.items()},
        outline,
        {name: home for name, home in homes.items() if name != home},
        {names.get(name, name): fill for name, fill in schema.fills.items()},
    )
    _require_same_episodes(schema, result, names, pairs_too=True)
    return result


def checked_name(name: Any) -> str:
    if not isinstance(name, str):
        raise UsageError(f"a field's name is text, not {name!r}")
    if name.count("/") > nesting.MAX_DEPTH:
        raise SchemaError(f"field {name!r:.80} is nested more than {nesting.MAX_DEPTH} deep")
    return name


def checked_fill(name: str, field: Field, fill: Any) -> bytes:
    """One number stands for every element, and 0 also for an empty text or ragged value."""
    if varies(field) and type(fill) is int and fill == 0:
        return b""
    if not varies(field) and np.ndim(fill) == 0:
        field = Field((), field.dtype)
    elif not varies(field):
        field = Field(field.shape, field.dtype)
    content = value_bytes(cast_column(name, field, [fill])[0])
    if len(content) > _LARGEST_FILL:
        raise SchemaError(f"field {name!r}: a constant fill has at most 64 KiB; give a function")
    return content


def fresh_home(name: str, used: Collection[str]) -> str:
    """The name itself, unless an array of that name would lie in or around one that was used."""
    flat = name.replace("/", ".").encode(errors="replace")[:150].decode(errors="ignore")
    homes = (f"{flat}~{number}" if number > 1 else name for number in count(1))
    return next(h for h in homes if not any(is_under(h, u) or is_under(u, h) for u in used))


def _named(schema: Schema, prefix: Any) -> list[str]:
    return schema.select([checked_name(prefix)])


def _without(mapping: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in mapping.items() if name not in names}


def _require_same_episodes(
    before: Schema, after: Schema, names: Mapping[str, str], pairs_too: bool
) -> None:
    """The stored episodes and runs were made by the flags and by `next_obs` as they were."""
    for role in ("terminated", "truncated"):
        old, new = getattr(before, role), getattr(after, role)
        if names.get(old, old) != new:
            raise SchemaError(
                f"field {old or new!r} says where episodes end, so it cannot be added, dropped or "
                "given another meaning in place; `diskreplay export` and `import --map` can"
            )
    paired = {names.get(name, name) for name in before.successors}
    if (after.successors and not paired) or (pairs_too and paired != after.successors.keys()):
        raise SchemaError(
            "the parts of obs share their arrays with next_obs, so no field can move into or out "
            "of either; add_field can make a copy"
        )

"""Finding the observations in a batch, whatever its window."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from diskreplay.base.checks import as_array
from diskreplay.batch import Array, Batch
from diskreplay.connectors import trees
from diskreplay.errors import UsageError
from diskreplay.schema.nesting import is_under
from diskreplay.store.connectors import RESCALED

# The arrays of an observation, and the shape that one step of each has, by path.
Parts = dict[str, Array]
Shapes = dict[str, tuple[int, ...]]


def field_name(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise UsageError(f"{name} must name a field, such as 'obs' or 'obs/state', not {value!r}")
    return value


def as_batch(batch: Any) -> Batch:
    if not isinstance(batch, Mapping):
        raise UsageError(f"a connector takes a Batch, not {type(batch).__name__}")
    return batch if isinstance(batch, Batch) else Batch(batch)


def parts_in(batch: Batch, field: str) -> Parts:
    if field not in batch:
        raise UsageError(f"there is no field {field!r} (the batch has {', '.join(batch)})")
    for name in batch.lengths:
        if is_under(name, field):
            raise UsageError(f"field {name!r} is ragged; pass field= to choose one of fixed shape")
    parts = {path: as_array(leaf) for path, leaf in trees.leaves(field, batch[field]).items()}
    if not parts:
        raise UsageError(f"field {field!r} is empty")
    return parts


def has_offsets(batch: Batch, field: str) -> bool:
    return _overlaps(field, batch.valid)


def mark_rescaled(batch: Batch, fields: list[str]) -> None:
    vars(batch)[RESCALED] = (*vars(batch).get(RESCALED, ()), *fields)


def is_rescaled(batch: Batch, field: str) -> bool:
    return _overlaps(field, vars(batch).get(RESCALED, ()))


def _overlaps(field: str, names: Iterable[str]) -> bool:
    return any(is_under(name, field) or is_under(field, name) for name in names)


def shapes_of(parts: Parts) -> Shapes:
    """The shapes of one step, from arrays with one leading dimension."""
    lengths = {part.shape[:1] for part in parts.values()}
    if len(lengths) != 1 or () in lengths:
        raise UsageError(f"expected one observation a row, not shapes {_listed(parts)}")
    return {path: part.shape[1:] for path, part in parts.items()}


def leading_shape(parts: Parts, shapes: Shapes) -> tuple[int, ...]:
    """The dimensions that come before those of one step. All parts must agree on them."""
    if parts.keys() == shapes.keys():
        path, first = next(iter(parts.items()))
        leading = first.shape[: max(first.ndim - len(shapes[path]), 0)]
        if all(part.shape == leading + shapes[path] for path, part in parts.items()):
            return leading
    raise misfit(parts, shapes)


def misfit(parts: Parts, shapes: Shapes) -> UsageError:
    return UsageError(f"observations of shapes {_listed(parts)} do not fit those seen: {shapes}")


def as_rows(parts: Parts) -> list[Array]:
    """Each part as a matrix, with a row for each step."""
    return [part.reshape(len(part), math.prod(part.shape[1:])) for part in parts.values()]


def require_numbers(parts: Parts) -> None:
    for path, part in parts.items():
        if part.dtype.kind not in "biuf":
            raise UsageError(f"field {path!r} holds no real numbers; pass field= to leave it out")


def _listed(parts: Parts) -> Shapes:
    return {path: part.shape for path, part in parts.items()}

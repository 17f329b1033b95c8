"""One batch out of the pieces that several stores gave."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from diskreplay.base import checks
from diskreplay.batch import Array, Batch
from diskreplay.errors import SchemaError
from diskreplay.schema import nesting
from diskreplay.store.connectors import carry_marks

_PADDING = {"ids": -1, "episode_ids": -1, "weights": 0, "discounts": 0, "mask": False}


def merge(pieces: Sequence[Batch], rows: Sequence[Any], uneven: bool = False) -> Batch:
    """Put each piece at its rows. With `uneven`, the narrower ones are padded, as groups are."""
    total, first = sum(piece.size for piece in pieces), pieces[0]

    def combine(name: str, arrays: list[Any], may_pad: bool, padding: Any = None) -> Array:
        return _scatter(name, arrays, rows, total, may_pad, padding)

    def combine_all(mappings: list[Mapping[str, Any]]) -> dict[str, Array]:
        for name in set().union(*mappings).difference(set(mappings[0]).intersection(*mappings)):
            raise SchemaError(f"field {name!r} comes from only some of the stores")
        return {
            name: combine(name, [each[name] for each in mappings], uneven or name in first.lengths)
            for name in mappings[0]
        }

    columns = combine_all([nesting.flatten(piece) for piece in pieces])
    batch = Batch(nesting.nest(nesting.outline_of(first), columns))
    batch.n_step, batch.gamma, batch.burn_in = first.n_step, first.gamma, first.burn_in
    for piece in pieces:
        carry_marks(piece, batch)
    batch.lengths = combine_all([piece.lengths for piece in pieces])
    batch.valid = combine_all([piece.valid for piece in pieces])
    for name, padding in _PADDING.items():
        if getattr(first, name) is not None:
            arrays = [getattr(piece, name) for piece in pieces]
            setattr(batch, name, combine(name, arrays, uneven, padding))
    return batch


def relabel(batch: Any, translate: Callable[[Array], Array]) -> Any:
    """Give a batch or an episode the ids that its steps have in the set."""
    batch.ids = translate(checks.as_array(batch.ids))
    batch.episode_ids = translate(checks.as_array(batch.episode_ids))
    if hasattr(batch, "id"):
        batch.id = int(translate(np.array([batch.id]))[0])
    return batch


def _scatter(
    name: str, given: list[Any], rows: Sequence[Any], total: int, may_pad: bool, padding: Any
) -> Array:
    arrays = [checks.as_array(array) for array in given]
    shapes, dtype = {array.shape[1:] for array in arrays}, arrays[0].dtype
    if len({array.dtype for array in arrays}) > 1 or (len(shapes) > 1 and not may_pad):
        kinds = sorted({f"{array.dtype} of shape {array.shape[1:]}" for array in arrays})
        raise SchemaError(f"field {name!r} differs between the stores: {' and '.join(kinds)}")
    if len(shapes) == 1:
        result = np.empty((total, *shapes.pop()), dtype)
        for at, array in zip(rows, arrays, strict=True):
            result[at] = array
        return result
    padding = ("" if dtype.kind == "O" else 0) if padding is None else padding
    result = np.full((total, *map(max, zip(*shapes, strict=True))), padding, dtype)
    for at, array in zip(rows, arrays, strict=True):
        result[(at, *map(slice, array.shape[1:]))] = array
    return result

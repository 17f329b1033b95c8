"""Reading a store in pieces of bounded size."""

from collections.abc import Iterator
from typing import Any

from diskreplay.batch import Array
from diskreplay.schema.casts import unpadded
from diskreplay.schema.field import Field, is_ragged, step_bytes

PIECE_BYTES = 16 * 2**20
PIECE_STEPS = 2**17
CACHE_BYTES = 128 * 10**6
_RAGGED_STEPS = 256  # Their size is not known beforehand.


def read(source: Any, name: str, ids: Array) -> Array:
    """One field. Ragged values come as objects, without their padding."""
    return unpadded(source.get(ids, fields=[name]), name)


def steps_in(size: int, field: Field) -> int:
    """How many steps of a field fit in `size` bytes."""
    return min(max(size // max(step_bytes([field]), 1), 1), PIECE_STEPS)


def pieces(start: int, stop: int, field: Field) -> Iterator[slice]:
    size = _RAGGED_STEPS if is_ragged(field) else steps_in(PIECE_BYTES, field)
    return (slice(first, min(first + size, stop)) for first in range(start, stop, size))

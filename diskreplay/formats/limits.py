"""How much a dataset may ask for. Sizes are checked before anything is allocated."""

import math
from collections.abc import Sequence

from diskreplay.errors import UsageError
from diskreplay.formats.names import way_without

MAX_ARRAY_BYTES = 8 * 2**30
MAX_RECORD_BYTES = 2 * 2**30
MAX_JSON_BYTES = 256 * 2**20
MAX_JSON_DEPTH = 64
MAX_DEPTH = 16
MAX_ROWS = 10**9
MAX_ENTRIES = 4096
MAX_GROUPS = 10**6
MAX_FACT_VALUES = 2**14


def check_array(name: str, shape: Sequence[int], item_bytes: int) -> None:
    size = math.prod(map(int, shape)) * item_bytes
    if size > MAX_ARRAY_BYTES:
        raise UsageError(
            f"{name!r} would take {size / 2**30:,.1f} GiB at once, over the limit of "
            f"{MAX_ARRAY_BYTES // 2**30} GiB{way_without(name)}"
        )


def check_record(what: str, size: int) -> None:
    if size > MAX_RECORD_BYTES:
        raise UsageError(f"{what} is over the limit of {MAX_RECORD_BYTES // 2**30} GiB")


def check_json(what: str, size: int) -> None:
    if size > MAX_JSON_BYTES:
        raise UsageError(f"{what} is over the limit of {MAX_JSON_BYTES // 2**20} MiB")


def check_rows(rows: int) -> None:
    if rows > MAX_ROWS:
        raise UsageError(f"{rows:,} rows are over the limit of {MAX_ROWS:,} for one table")


def check_depth(what: str, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise UsageError(f"{what} is nested more than {MAX_DEPTH} deep")

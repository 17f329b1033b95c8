"""Between Arrow or Parquet columns and NumPy arrays."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError, import_extra
from diskreplay.formats import limits
from diskreplay.schema.casts import object_column
from diskreplay.schema.field import Field, is_ragged, is_text

_BATCH_BYTES = 2**24


def pa() -> Any:
    return import_extra("pyarrow", "formats")


def pq() -> Any:
    return import_extra("pyarrow.parquet", "formats")


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1" or path.suffix == ".parquet"


def open_parquet(path: Path) -> Any:
    try:
        return pq().ParquetFile(path, page_checksum_verification=True)
    except pa().ArrowException as error:
        raise UsageError(f"{path} is not a whole Parquet file: {error}") from None


def batches(paths: Sequence[Path], columns: list[str] | None = None) -> Iterator[Any]:
    """The files' rows, some megabytes at a time."""
    for path in paths:
        with open_parquet(path) as file:
            about = file.metadata
            groups = [about.row_group(number) for number in range(about.num_row_groups)]
            values = sum(g.column(i).num_values for g in groups for i in range(g.num_columns))
            size = max(sum(group.total_byte_size for group in groups), 8 * values, 1)
            limits.check_record(f"a row of {path}", size // max(about.num_rows, 1) // 8)
            rows = min(max(_BATCH_BYTES * about.num_rows // size, 1), 2**16)
            yield from file.iter_batches(rows, columns=columns)


def leaves(name: str, array: Any) -> dict[str, Any]:
    """A column's parts by path, if it is a struct."""
    limits.check_depth(repr(name[:80]), name.count("/"))
    array = array.combine_chunks() if isinstance(array, pa().ChunkedArray) else array
    if not pa().types.is_struct(array.type):
        return {name: array}
    parts = zip(array.type, array.flatten(), strict=True)
    return {k: v for part, child in parts for k, v in leaves(f"{name}/{part.name}", child).items()}


def to_numpy(name: str, array: Any, ragged: bool = False) -> Array:
    """Lists become dimensions; text and bytes become objects. Nulls are refused."""
    kinds, way = pa().types, f"pass --exclude {name} to import without it"
    array = array.combine_chunks() if isinstance(array, pa().ChunkedArray) else array
    if array.null_count:
        raise UsageError(f"{name!r} has missing values; {way}")
    if isinstance(array, pa().ExtensionArray):
        values, shape = to_numpy(name, array.storage), getattr(array.type, "shape", None)
        return values.reshape(len(values), *shape) if shape else values
    if kinds.is_dictionary(array.type):
        return to_numpy(name, array.dictionary_decode())
    if not hasattr(array.type, "value_type"):
        return array.to_numpy(zero_copy_only=False)
    values = to_numpy(name, array.flatten())
    if kinds.is_fixed_size_list(array.type):
        return values.reshape(len(array), array.type.list_size, *values.shape[1:])
    lengths = array.value_lengths().to_numpy()
    if ragged:
        return object_column(np.split(values, np.cumsum(lengths)[:-1]))
    if len(array) and (lengths != lengths[0]).any():
        raise UsageError(f"the rows of {name!r} differ in length; {way}")
    return values.reshape(len(array), lengths[0] if len(array) else 0, *values.shape[1:])


def to_arrow(values: Array, field: Field) -> Any:
    if is_text(field):
        return pa().array(values, pa().string())
    if is_ragged(field):
        offsets = np.cumsum([0, *map(len, values)])
        return pa().LargeListArray.from_arrays(offsets, _lists(np.concatenate(list(values))))
    return _lists(values)


def _lists(values: Array) -> Any:
    array = pa().array(values.reshape(-1))
    for size in reversed(values.shape[1:]):
        array = pa().FixedSizeListArray.from_arrays(array, size)
    return array


class Appender:
    """Writes tables to one Parquet file, gathering small ones into row groups."""

    def __init__(self, path: Path, metadata: dict[str, str] | None = None) -> None:
        self._path, self._metadata = path, metadata
        self._writer: Any = None
        self._waiting: list[Any] = []
        self._waiting_bytes = 0

    def add(self, columns: dict[str, Any]) -> None:
        self._waiting.append(table := pa().table(columns, metadata=self._metadata))
        self._waiting_bytes += table.nbytes
        if self._waiting_bytes > _BATCH_BYTES or len(self._waiting) >= 512:
            self._write()

    def close(self) -> None:
        self._write()
        if self._writer:
            self._writer.close()

    def _write(self) -> None:
        if not self._waiting:
            return
        table = pa().concat_tables(self._waiting)
        self._waiting, self._waiting_bytes = [], 0
        if self._writer is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._writer = pq().ParquetWriter(
                self._path, table.schema, compression="zstd", write_page_checksum=True
            )
        self._writer.write_table(table)

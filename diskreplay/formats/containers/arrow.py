"""Between Arrow or Parquet columns and NumPy arrays."""

from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError, import_extra
from diskreplay.formats import limits
from diskreplay.formats.names import way_without
from diskreplay.formats.rows import Column
from diskreplay.schema.casts import object_column
from diskreplay.schema.field import Field, is_ragged, is_text

_BATCH_BYTES = 2**23


def pa() -> Any:
    return import_extra("pyarrow", "formats")


def pq() -> Any:
    return import_extra("pyarrow.parquet", "formats")


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1" or path.suffix == ".parquet"


def _parquet(path: Path) -> Any:
    try:
        return pq().ParquetFile(
            path, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        )
    except pa().ArrowException as error:
        raise UsageError(f"{path} is not a whole Parquet file: {error}") from None


def schema_of(path: Path) -> Any:
    return schema_and_rows([path])[0]


def schema_and_rows(paths: Sequence[Path]) -> tuple[Any, int]:
    """Of one table, which may run on through several files."""
    schema, rows = None, 0
    for path in paths:
        if path.suffix == ".arrow":
            own, count = _ipc(path).schema, sum(map(len, batches([path])))
        else:
            with _parquet(path) as file:
                own, count = file.schema_arrow, file.metadata.num_rows
        if schema is not None and not own.equals(schema):
            raise UsageError(f"{path.name} has other columns than {paths[0].name}")
        schema, rows = own if schema is None else schema, rows + count
    return schema, rows


def batches(paths: Sequence[Path], columns: list[str] | None = None) -> Iterator[Any]:
    """The rows of Parquet or Arrow files, some megabytes at a time."""
    for path in paths:
        yield from (_ipc_batches if path.suffix == ".arrow" else _parquet_batches)(path, columns)


def _parquet_batches(path: Path, columns: list[str] | None) -> Iterator[Any]:
    with _parquet(path) as file:
        about = file.metadata
        groups = [about.row_group(number) for number in range(about.num_row_groups)]
        values = sum(g.column(i).num_values for g in groups for i in range(g.num_columns))
        size = max(sum(group.total_byte_size for group in groups), 8 * values, 1)
        limits.check_record(f"a row of {path}", size // max(about.num_rows, 1) // 8)
        rows = min(max(_BATCH_BYTES * about.num_rows // size, 1), 2**16)
        for number in range(about.num_row_groups):  # Given several, it holds on to them all.
            yield from file.iter_batches(rows, [number], columns, use_threads=False)


def _ipc(path: Path) -> Any:
    limits.check_record(str(path), path.stat().st_size)
    return pa().ipc.open_file(pa().memory_map(str(path)))


def _ipc_batches(path: Path, columns: list[str] | None) -> Iterator[Any]:
    file = _ipc(path)
    for batch in map(file.get_batch, range(file.num_record_batches)):
        batch = batch if columns is None else batch.select(columns)
        batch.validate(full=columns is not None)
        rows = max(_BATCH_BYTES * len(batch) // max(batch.nbytes, 1), 1)
        yield from (batch[start : start + rows] for start in range(0, len(batch), rows))


def columns(paths: Sequence[Path], ragged: Collection[str] = ()) -> dict[str, "ArrowColumn"]:
    """A table's columns by path, with each part of a struct as one."""
    schema, rows = schema_and_rows(paths)

    def column(top: str, leaf: str) -> ArrowColumn:
        return ArrowColumn(
            paths, top, rows, lambda array: to_numpy(leaf, leaves(top, array)[leaf], leaf in ragged)
        )

    empty = {part.name: pa().nulls(0, part.type) for part in schema}
    return {leaf: column(top, leaf) for top, array in empty.items() for leaf in leaves(top, array)}


class ArrowColumn(Column):
    """Reads forwards. Going back starts again."""

    # A row's size is unknown, and batches already read ahead.
    item_bytes = 2**30
    _start: int
    _rows: Array

    def __init__(
        self, paths: Sequence[Path], name: str, rows: int, convert: Callable[[Any], Array]
    ) -> None:
        self._paths, self._name, self._convert = paths, name, convert
        self.shape: tuple[int, ...] = (rows,)
        self._rewind()

    def read(self, start: int, stop: int) -> Array:
        if start < self._start:
            self._rewind()
        parts = []
        while True:
            end = self._start + len(self._rows)
            if end > start:
                parts.append(self._rows[max(start - self._start, 0) : stop - self._start])
                limits.check_array(self._name, (stop - start,), parts[0][:1].nbytes)
            if end >= stop:
                return np.concatenate(parts) if parts else self._rows[:0]
            self._start, self._rows = end, self._convert(next(self._batches).column(self._name))

    def whole_shape(self) -> tuple[int, ...]:
        """With that of a row, which only reading one tells."""
        return (*self.shape, *self.read(0, min(self.shape[0], 1)).shape[1:])

    def _rewind(self) -> None:
        self._batches, self._start = batches(self._paths, [self._name]), 0
        self._rows = np.zeros(0)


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
    kinds, way = pa().types, way_without(name)
    array = array.combine_chunks() if isinstance(array, pa().ChunkedArray) else array
    if array.null_count:
        raise UsageError(f"{name!r} has missing values{way}")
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
        raise UsageError(f"the rows of {name!r} differ in length{way}")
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

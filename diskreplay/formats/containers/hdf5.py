"""HDF5 files. Links to other files, and parts that were never written, are refused."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError, import_extra
from diskreplay.formats import limits
from diskreplay.formats.containers.folders import files_with, is_series
from diskreplay.formats.containers.pictures import text_or_images
from diskreplay.formats.containers.text import plain
from diskreplay.formats.names import way_without
from diskreplay.formats.rows import Column, Rows, Values, in_blocks

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
SUFFIXES = (".hdf5", ".h5")
_CHUNK_BYTES = 2**18
_VLEN_BYTES = 2**14  # A guess at a value whose length varies, which is most often a JPEG.


def h5py() -> Any:
    return import_extra("h5py", "formats")


def series(path: Path) -> list[Path]:
    """The file if it is HDF5, or a folder's files if they belong together."""
    if path.is_dir():
        return found if is_series(found := files_with(path, SUFFIXES)) else []
    with path.open("rb") as file:
        return [path] if file.read(8) == _SIGNATURE or path.suffix.lower() in SUFFIXES else []


@contextmanager
def opened(path: Path) -> Iterator["Group"]:
    try:
        file = h5py().File(path, "r")
    except OSError as error:
        raise UsageError(f"{path} cannot be read as HDF5: {error}") from None
    with file:
        yield Group(file)


class Group:
    def __init__(self, node: Any) -> None:
        self._node = node

    def names(self) -> list[str]:
        return list(self._node)

    def group(self, name: str) -> "Group | None":
        node = _child(self._node, name)
        return Group(node) if isinstance(node, h5py().Group) else None

    def columns(self, names: Mapping[str, str] | None = None) -> dict[str, "Dataset"]:
        found: dict[str, Dataset] = {}
        names = {key: key for key in self._node} if names is None else names
        pending = deque((name, self._node, key) for key, name in names.items())
        for _ in range(limits.MAX_ENTRIES + 1):
            if not pending:
                return found
            path, parent, key = pending.popleft()
            node = _child(parent, key)
            if isinstance(node, h5py().Group):
                limits.check_depth(f"the group {path!r}", path.count("/") + 1)
                keys = islice(node, max(limits.MAX_ENTRIES + 1 - len(pending), 0))
                pending.extend((f"{path}/{inner}", node, inner) for inner in keys)
            elif isinstance(node, h5py().Dataset) and node.shape is not None:
                found[path] = Dataset(path, node)
        raise UsageError(f"{self._node.name!r} has more than {limits.MAX_ENTRIES} entries")

    def attributes(self) -> dict[str, Any]:
        return plain(dict(self._node.attrs))


def _child(group: Any, key: str) -> Any:
    if not isinstance(group.get(key, getlink=True), h5py().HardLink):
        raise UsageError(f"{key!r} in {group.name!r} is missing, or is a link to somewhere else")
    return group[key]


class Dataset(Column):
    """`name` is the one by which `--exclude` knows it."""

    def __init__(self, name: str, dataset: Any) -> None:
        self.name, self.shape, self._dataset, self._is_checked = name, dataset.shape, dataset, False
        is_vlen = dataset.dtype == object and not h5py().check_string_dtype(dataset.dtype)
        self.item_bytes = _VLEN_BYTES if is_vlen else dataset.dtype.itemsize

    def read(self, start: int, stop: int) -> Array:
        limits.check_array(self.name, (stop - start, *self.shape[1:]), self.item_bytes)
        self._check()
        values = self._dataset[start:stop]
        is_text = h5py().check_string_dtype(self._dataset.dtype) and values.ndim == 1
        return text_or_images(values) if is_text else values

    def value(self) -> Any:
        self._check()
        return plain(self.whole() if self.shape else self._dataset[()])

    def _check(self) -> None:
        dataset, way = self._dataset, way_without(self.name)
        if self._is_checked:
            return
        if dataset.is_virtual or dataset.external:
            raise UsageError(f"{dataset.name!r} keeps its data in other files{way}")
        if dataset.chunks:
            limits.check_record(
                f"a chunk of {dataset.name!r}", math.prod(dataset.chunks) * dataset.dtype.itemsize
            )
            grid = (-(-n // size) for n, size in zip(self.shape, dataset.chunks, strict=True))
            is_whole = dataset.id.get_num_chunks() >= math.prod(grid)
        else:
            is_whole = dataset.id.get_storage_size() > 0 or not dataset.size
        if not is_whole:
            raise UsageError(f"parts of {dataset.name!r} were never written{way}")
        self._is_checked = True


def append(group: Any, name: str, values: Array) -> None:
    """Add rows to a dataset, which the first rows create."""
    if name not in group:
        row_bytes = max(values.dtype.itemsize * math.prod(values.shape[1:]), 1)
        chunks = (max(min(_CHUNK_BYTES // row_bytes, 4096), 1), *values.shape[1:])
        empty, endless = (0, *values.shape[1:]), (None, *values.shape[1:])
        group.create_dataset(
            name, empty, _dtype(name, values), maxshape=endless, chunks=chunks, compression="gzip"
        )
    dataset = group[name]
    _dtype(name, values)
    dataset.resize(len(dataset) + len(values), axis=0)
    dataset[-len(values) :] = values


def from_json(value: Any) -> Any:
    """Metadata as an attribute or a dataset would hold it, or None if neither can.

    JSON does not say how wide its numbers were. A list that fits float32 exactly gets that type.
    """
    if isinstance(value, str):
        return (
            value if "\0" not in value and value == value.encode(errors="ignore").decode() else None
        )
    try:
        array = np.asarray(value)
    except ValueError:
        return None
    if array.dtype.kind == "f" and array.ndim:
        with np.errstate(over="ignore"):
            narrow = array.astype(np.float32)
        return narrow if np.array_equal(narrow, array, equal_nan=True) else array
    return array if array.dtype.kind in "biuf" else None


def put(group: Any, name: str, values: Values) -> None:
    if isinstance(values, Rows):
        for block in in_blocks(values):
            append(group, name, block)
        return
    compression = "gzip" if values.nbytes > _CHUNK_BYTES else None
    group.create_dataset(name, data=values, dtype=_dtype(name, values), compression=compression)


def _dtype(name: str, values: Array) -> np.dtype[Any]:
    if values.dtype != object:
        return values.dtype
    if any("\0" in text for text in values):
        raise UsageError(f"HDF5 cannot hold the NUL characters in {name!r}; see --exclude")
    return h5py().string_dtype()

"""The arrays of an npz file, read and written a few rows at a time."""

import json
import math
import shutil
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.formats import limits
from diskreplay.formats.containers.pictures import text_or_images
from diskreplay.formats.containers.text import plain
from diskreplay.formats.names import way_without
from diskreplay.formats.rows import Column


class Group:
    """The arrays of an archive. Slashes in their names make groups."""

    def __init__(self, archive: zipfile.ZipFile, members: dict[str, str] | None = None) -> None:
        if members is None:
            members = {name[:-4]: name for name in archive.namelist() if name.endswith(".npy")}
        self._archive = archive
        self._children: dict[str, dict[str, str]] = {}
        for path, member in members.items():
            limits.check_depth(repr(path[:80]), path.count("/"))
            name, slash, rest = path.partition("/")
            self._children.setdefault(name, {})[slash + rest] = member

    def names(self) -> list[str]:
        return list(self._children)

    def group(self, name: str) -> "Group | None":
        under = self._children[name]
        return None if "" in under else Group(self._archive, {k[1:]: v for k, v in under.items()})

    def columns(self, names: Mapping[str, str] | None = None) -> dict[str, Column]:
        names = {name: name for name in self._children} if names is None else names
        members = {new + k: v for old, new in names.items() for k, v in self._children[old].items()}
        if len(members) > limits.MAX_ENTRIES:
            raise UsageError(f"{self._archive.filename} has more than {limits.MAX_ENTRIES} arrays")
        return {name: _Member(name, self._archive.open(member)) for name, member in members.items()}

    def attributes(self) -> dict[str, Any]:
        return {}


class _Member(Column):
    def __init__(self, name: str, file: IO[bytes]) -> None:
        is_old = npy.read_magic(file) == (1, 0)
        header = (npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0)(file)
        self.shape, self._is_fortran, self._dtype = header
        if min(self.shape, default=0) < 0:
            raise UsageError(f"{name!r} has the impossible shape {self.shape}")
        self._name, self._file, self._first = name, file, file.tell()
        self._whole: Array | None = None
        self.item_bytes = self._dtype.itemsize

    def read(self, start: int, stop: int) -> Array:
        if self._is_fortran:
            if self._whole is None:
                self._whole = self._values(0, self.shape[::-1]).T
            return self._whole[start:stop]
        rest = self.shape[1:]
        values = self._values(start * math.prod(rest), (stop - start, *rest))
        return text_or_images(values) if values.dtype.kind in "SU" and not rest else values

    def value(self) -> Any:
        return plain(self.whole() if self.shape else self._values(0, ()))

    def _values(self, skip: int, shape: tuple[int, ...]) -> Array:
        name = self._name
        if self._dtype.hasobject:
            raise UsageError(
                f"{name!r} is a pickle of Python objects, and loading one can run code"
                + way_without(name)
            )
        limits.check_array(name, shape, self.item_bytes)
        self._file.seek(self._first + skip * self.item_bytes)
        content = self._file.read(size := math.prod(shape) * self.item_bytes)
        if len(content) != size:
            raise UsageError(f"{name!r} is shorter than its header says")
        return np.frombuffer(content, self._dtype).reshape(shape)


class Spool:
    """Rows wait in a nameless file, as a zip takes one member at a time, header first."""

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._rows, self._width = 0, 1
        self._sample: Array = np.zeros(0)

    def append(self, values: Array) -> None:
        self._rows, self._sample = self._rows + len(values), values[:0].copy()
        if values.dtype != object:
            self._file.write(values.tobytes())
            return
        if any(text.endswith("\0") for text in values):
            raise UsageError("npz cannot hold text that ends in a NUL character; see --exclude")
        self._width = max(self._width, *map(len, values))
        self._file.write(json.dumps(values.tolist()).encode() + b"\n")

    def save(self, archive: zipfile.ZipFile, name: str) -> None:
        is_text = self._sample.dtype == object
        dtype = np.dtype(f"U{self._width}") if is_text else self._sample.dtype
        shape = (self._rows, *self._sample.shape[1:])
        header = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
        self._file.seek(0)
        with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
            npy.write_array_header_1_0(member, header)
            if is_text:
                for line in self._file:
                    member.write(np.array(json.loads(line), dtype).tobytes())
            else:
                shutil.copyfileobj(self._file, member, 2**20)

    def close(self) -> None:
        self._file.close()

"""The arrays of an npz file, read and written a few rows at a time."""

import json
import math
import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.formats import limits
from diskreplay.formats.containers.text import plain, text_column


def columns(archive: zipfile.ZipFile) -> dict[str, "Column"]:
    members = [name for name in archive.namelist() if name.endswith(".npy")]
    if len(members) > limits.MAX_ENTRIES:
        raise UsageError(f"{archive.filename} has more than {limits.MAX_ENTRIES} arrays")
    return {name[:-4]: Column(name[:-4], archive.open(name)) for name in members}


class Column:
    def __init__(self, name: str, file: IO[bytes]) -> None:
        is_old = npy.read_magic(file) == (1, 0)
        header = (npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0)(file)
        self.shape, self._is_fortran, self._dtype = header
        self._name, self._file, self._first = name, file, file.tell()
        self._whole: Array | None = None
        self.item_bytes: int = self._dtype.itemsize

    def read(self, start: int = 0, stop: int | None = None) -> Array:
        stop = self.shape[0] if stop is None else stop
        if self._is_fortran:
            if self._whole is None:
                self._whole = self._values(0, self.shape[::-1]).T
            return self._whole[start:stop]
        rest = self.shape[1:]
        values = self._values(start * math.prod(rest), (stop - start, *rest))
        return text_column(values) if values.dtype.kind in "SU" and not rest else values

    def value(self) -> Any:
        """All of it, as metadata."""
        return plain(self.read() if self.shape else self._values(0, ()))

    def _values(self, skip: int, shape: tuple[int, ...]) -> Array:
        name = self._name
        if self._dtype.hasobject:
            raise UsageError(
                f"{name!r} is a pickle of Python objects, and loading one can run code; "
                f"pass --exclude {name} to import without it"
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

"""Other programs' zarr arrays, in a folder or a zip, with their missing chunks known."""

import math
import re
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.core.sync import sync
from zarr.storage import LocalStore, ZipStore

from diskreplay.batch import Array
from diskreplay.errors import UsageError, import_extra
from diskreplay.formats import limits
from diskreplay.formats.containers.text import parse_json, plain, text_column
from diskreplay.formats.names import way_without
from diskreplay.formats.rows import Column

_HEADER = re.compile(r"(.+)/(\.zarray|zarr\.json)")
# An array names its own codecs, and numcodecs has one that unpickles.
_CODECS = {"blosc", "zstd", "lz4", "zlib", "gzip", "bz2", "lzma", "delta", "shuffle", "crc32c"}
_CODECS |= {"bytes", "transpose", "vlen-utf8"}
_IMAGE_CODECS = {f"imagecodecs_{name}" for name in ("jpegxl", "jpeg2k", "jpeg", "png")}
_MAX_CHUNKS = 10**7


class Files:
    """The files of a folder or a zip, by their path from the zarr group."""

    def __init__(self, store: Any, source: Path | zipfile.ZipFile, landmark: str) -> None:
        self.store, self._source, self.root = store, source, ""
        if isinstance(source, Path):
            found = (file for file in source.rglob("*") if file.is_file())
            self.keys = {file.relative_to(source).as_posix() for file in found}
            return
        names = source.namelist()
        roots = (name.partition(f"{landmark}/")[0] for name in names if f"{landmark}/" in name)
        self.root = min(roots, key=len, default="")
        self.keys = {name.removeprefix(self.root) for name in names if name.startswith(self.root)}

    def arrays(self) -> dict[str, "ZarrColumn"]:
        paths = sorted({found[1] for key in self.keys if (found := _HEADER.fullmatch(key))})
        if len(paths) > limits.MAX_ENTRIES:
            raise UsageError(f"it has more than {limits.MAX_ENTRIES} arrays")
        nodes = {path: ZarrColumn(self, path) for path in paths}
        return {path: node for path, node in nodes.items() if "shape" in node.header}

    def json(self, key: str) -> Any:
        source = self._source
        if isinstance(source, Path):
            limits.check_json(key, (source / key).stat().st_size)
            return parse_json((source / key).read_bytes(), key)
        limits.check_json(key, source.getinfo(self.root + key).file_size)
        return parse_json(source.read(self.root + key), key)


@contextmanager
def opened(path: Path, landmark: str) -> Iterator[Files]:
    """`landmark`, the path of an array, shows where in a zip the group is."""
    if path.is_dir():
        yield Files(LocalStore(path, read_only=True), path, landmark)
        return
    with zipfile.ZipFile(path) as archive:
        largest = max((member.file_size for member in archive.infolist()), default=0)
        limits.check_record("a file in the zip", largest)
        with closing(sync(ZipStore.open(path, mode="r"))) as store:
            yield Files(store, archive, landmark)


class ZarrColumn(Column):
    def __init__(self, files: Files, path: str) -> None:
        self._files, self._path, self._name = files, path, path.removeprefix("data/")
        self._version: Any = 2 if f"{path}/.zarray" in files.keys else 3
        self.header = files.json(f"{path}/{'.zarray' if self._version == 2 else 'zarr.json'}")
        self.shape = tuple(self.header.get("shape", ()))

    @cached_property
    def array(self) -> Any:
        header = self.header
        codecs = [
            header.get("compressor"),
            *(header.get("filters") or ()),
            *header.get("codecs", ()),
        ]
        for name in (codec.get("id") or codec.get("name") for codec in codecs if codec):
            if name in _IMAGE_CODECS:
                import_extra("imagecodecs.numcodecs", "umi").register_codecs([name], verbose=False)
            elif name not in _CODECS:
                raise UsageError(
                    f"{self._name!r} uses the codec {name!r}, which is not among those known to "
                    f"be safe{way_without(self._name)}"
                )
        path = self._files.root + self._path
        array = zarr.open_array(self._files.store, path=path, mode="r", zarr_format=self._version)
        chunk_bytes = math.prod(array.chunks) * array.dtype.itemsize
        limits.check_record(f"a chunk of {self._name!r}", chunk_bytes)
        return array

    @property
    def item_bytes(self) -> int:  # type: ignore[override]
        return self.array.dtype.itemsize

    def lost_rows(self) -> Array:
        """Which rows lie in a chunk that is not there. zarr would read them as zeros."""
        if not self.shape:
            return np.zeros(0, bool)
        array, keys = self.array, self._files.keys
        limits.check_rows(self.shape[0])
        if math.prod(array.cdata_shape) > _MAX_CHUNKS:
            raise UsageError(f"{self._name!r} has more than {_MAX_CHUNKS:,} chunks")
        lost = np.zeros(array.cdata_shape[0], bool)
        for place in np.ndindex(*array.cdata_shape):
            lost[place[0]] |= f"{self._path}/{array.metadata.encode_chunk_key(place)}" not in keys
        return lost.repeat(min(array.chunks[0], self.shape[0]))[: self.shape[0]]

    def read(self, start: int, stop: int) -> Array:
        limits.check_array(self._name, (stop - start, *self.shape[1:]), self.item_bytes)
        values = self.array[start:stop]
        return text_column(values) if values.dtype.kind in "OSUT" and values.ndim == 1 else values

    def value(self) -> Any:
        if self.lost_rows().any():
            raise UsageError(f"{self._name!r} lacks chunks{way_without(self._name)}")
        return plain(self.array[...])

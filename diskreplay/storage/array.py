"""How a field is laid out as zarr arrays: paths, chunk sizes, codecs and metadata."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from diskreplay import codecs
from diskreplay.batch import Array
from diskreplay.codecs.codec import IMAGE_CHUNK_BYTES, Codec, rows_in
from diskreplay.codecs.lossy import LossyCodec
from diskreplay.codecs.settings import Compression
from diskreplay.kernels.chunks import Format
from diskreplay.schema.field import Field, is_text, item_bytes, varies

MAX_SEGMENT_ROWS = 2**16
SEGMENT_BYTES = 64 * 2**20
VALUE_SHARD_CHUNKS = 256

_TINY_ROW_BYTES = 16
_WORTHWHILE_RATIO = 1.25
_UNSAFE = re.compile(r'[\x00-\x1f\x7f\ud800-\udfff%\\:*?"<>|#\[\]{}]|^\.|^_(?=_)|^z(?=arr\.json$)')


@dataclass(frozen=True)
class ArraySpec:
    """One zarr array. Both row counts are powers of two; `shape` is that of one row."""

    path: str
    dtype: str
    shape: tuple[int, ...]
    codec: Codec
    chunk_rows: int
    shard_rows: int

    @cached_property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @cached_property
    def chunk_bytes(self) -> int:
        return self.row_bytes * self.chunk_rows

    @cached_property
    def chunks_per_shard(self) -> int:
        return self.shard_rows // self.chunk_rows

    @property
    def is_lossy(self) -> bool:
        """If so, its rows are written and copied as frames."""
        return isinstance(self.codec, LossyCodec)

    @cached_property
    def format(self) -> Format | None:
        return self.codec.format(self.chunk_rows, self.row_bytes)

    def key(self, shard: int) -> str:
        return f"{self.path}/c.{shard}" + ".0" * len(self.shape)

    def to_json(self) -> list[Any]:
        return [self.codec.to_json(), self.chunk_rows, self.shard_rows]

    def zarr_metadata(self, rows: int) -> dict[str, Any]:
        shape = [max(size, 1) for size in self.shape]
        as_bytes = {"name": "bytes", "configuration": {"endian": "little"}}
        compressors = self.codec.zarr_codecs(np.dtype(self.dtype).itemsize)
        sharding = {
            "chunk_shape": [self.chunk_rows, *shape],
            "codecs": [as_bytes, *compressors, {"name": "crc32c"}],
            "index_codecs": [as_bytes, {"name": "crc32c"}],
            "index_location": "start",
        }
        grid = {"chunk_shape": [self.shard_rows, *shape]}
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": [rows, *self.shape],
            "data_type": self.dtype,
            "chunk_grid": {"name": "regular", "configuration": grid},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": {"b": False, "c": [0, 0]}.get(np.dtype(self.dtype).kind, 0),
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        }


def field_path(name: str) -> str:
    """A field's name as a path. What a file system or zarr would misread is percent-encoded."""
    path = "/".join(_UNSAFE.sub(_percent, part) for part in name.split("/"))
    return re.sub(r"^_(?=(log|index)(/|$))", _percent, path)


def row_types(home: str, field: Field) -> dict[str, tuple[str, tuple[int, ...]]]:
    """The dtype and row shape of each of a field's arrays, by path."""
    path = field_path(home)
    if not varies(field):
        return {path: (field.dtype.name, field.shape)}
    values = ("uint8", ()) if is_text(field) else (field.dtype.name, field.shape[1:])
    return {f"{path}/offsets": ("int64", (2,)), f"{path}/values": values}


def plan_frames(path: str, field: Field, rows: int) -> ArraySpec:
    """Lay out the array of a lossy field."""
    codec = codecs.for_field(field.compression)
    chunk_rows = min(codec.chunk_rows(item_bytes(field)), rows)
    return ArraySpec(path, field.dtype.name, field.shape, codec, chunk_rows, rows)


def plan_array(path: str, sample: Array, compression: Compression, rows: int | None) -> ArraySpec:
    """Lay out an array from its first data. `rows` is None for a ragged field's values."""
    row_bytes = sample.itemsize * math.prod(sample.shape[1:])
    codec = codecs.for_field(compression).fitted(sample)
    if compression == "auto":
        is_tiny = rows is not None and row_bytes <= _TINY_ROW_BYTES
        codec = codec if not is_tiny and _gains(codec, sample, row_bytes) else codecs.RAW
    chunk_rows = codec.chunk_rows(row_bytes)
    rows = rows or chunk_rows * VALUE_SHARD_CHUNKS
    return ArraySpec(path, sample.dtype.name, sample.shape[1:], codec, min(chunk_rows, rows), rows)


def plan_segment_rows(row_bytes: int, tail_steps: int) -> int:
    """Rows in a segment: room for a tail's steps, within the limits on rows and bytes."""
    wanted = 1 << (tail_steps * 8 // 7).bit_length()
    return max(2, min(wanted, MAX_SEGMENT_ROWS, rows_in(SEGMENT_BYTES, row_bytes)))


def _gains(codec: Codec, sample: Array, row_bytes: int) -> bool:
    chunk_rows = codec.chunk_rows(row_bytes)
    if len(sample) < 2 * chunk_rows and sample.nbytes < IMAGE_CHUNK_BYTES:
        return sample.dtype.kind not in "fc"  # Too little to measure, so go by the usual.
    starts = np.unique(np.linspace(0, max(len(sample) - chunk_rows, 0), 16).astype(int))
    chunks = [sample[start : start + chunk_rows] for start in starts]
    packed = sum(len(codec.encode(chunk)) for chunk in chunks)
    return sum(chunk.nbytes for chunk in chunks) >= _WORTHWHILE_RATIO * packed


def _percent(match: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in match[0].encode(errors="surrogatepass"))

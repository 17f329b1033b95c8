"""The entry points through which zarr-python reads and writes arrays that use our own codecs."""

import asyncio
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from zarr.abc.codec import BytesBytesCodec

from diskreplay import codecs
from diskreplay.codecs.codec import Codec
from diskreplay.errors import CorruptionError

_PREFIX = "diskreplay."


@dataclass(frozen=True)
class ZarrCodec(BytesBytesCodec):
    """Any of `diskreplay.delta`, `diskreplay.depth`, `diskreplay.jpeg` and `diskreplay.h264`."""

    is_fixed_size = False

    name: str
    configuration: tuple[tuple[str, Any], ...]

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return cls(data["name"], tuple(data.get("configuration", {}).items()))

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, "configuration": dict(self.configuration)}

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: Any) -> int:
        raise NotImplementedError("a chunk's size depends on what it holds")

    def _decode_sync(self, stored: Any, spec: Any) -> Any:
        chunk = np.empty(spec.shape, spec.dtype.to_native_dtype())
        if not self._codec().decode(stored.to_bytes(), chunk):
            raise CorruptionError(f"a {self.name} chunk is damaged")
        return spec.prototype.buffer.from_array_like(chunk.reshape(-1).view(np.uint8))

    def _encode_sync(self, plain: Any, spec: Any) -> Any:
        chunk = plain.as_numpy_array().view(spec.dtype.to_native_dtype()).reshape(spec.shape)
        return spec.prototype.buffer.from_bytes(self._codec().encode(chunk))

    async def _decode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        return await asyncio.to_thread(self._decode_sync, chunk_data, chunk_spec)

    async def _encode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        return await asyncio.to_thread(self._encode_sync, chunk_data, chunk_spec)

    def _codec(self) -> Codec:
        return codecs.from_json(
            {"name": self.name.removeprefix(_PREFIX), **dict(self.configuration)}
        )

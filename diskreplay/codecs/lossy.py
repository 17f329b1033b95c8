"""What the codecs for cameras share: a chunk is packed frames, and each is a picture."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.codecs import frames, settings
from diskreplay.codecs.codec import Codec, rows_in
from diskreplay.codecs.frames import Frame

# A frame, and the array to fill with its picture.
Target = tuple[Frame | None, Array]

_SMALL_CHUNK_BYTES = 2**17


class LossyCodec(Codec):
    """Subclasses see every picture as `[height, width, channels]`.

    Attributes:
        group: the most frames that are encoded together: a power of two.
    """

    group = 1

    def __init__(self, chosen: settings.Jpeg | settings.H264) -> None:
        self.name, self._chosen = chosen.name, chosen

    @abstractmethod
    def _encode_group(self, pictures: list[Array]) -> list[bytes]:
        """A packet for each picture. The first needs no other to be decoded."""

    @abstractmethod
    def _decode_group(self, packets: list[bytes], pictures: list[Array | None]) -> bool:
        """Fill those of a group's pictures that are wanted. False if a packet is damaged."""

    def ready_frame(self, content: bytes, shape: tuple[int, ...]) -> Frame:
        """A picture that the caller has encoded. Raises `ValueError` with what is wrong with it."""
        raise ValueError(f"{self.name} takes pixels, and only a jpeg field takes a ready JPEG")

    def encode_group(self, pictures: list[Array]) -> list[bytes]:
        return self._encode_group([np.ascontiguousarray(channels_last(p)) for p in pictures])

    def encode(self, chunk: Array) -> bytes:
        """The store gives frames, whose packets are copied. Zarr gives pixels."""
        if chunk.dtype == object:
            return frames.pack(chunk)
        column: list[Frame] = []
        for start in range(0, len(chunk), self.group):
            previous = None
            for packet in self.encode_group(list(chunk[start : start + self.group])):
                previous = Frame(None, packet, previous, len(column) % settings.MAX_GROUP)
                column.append(previous)
        return frames.pack(column)

    def decode(self, stored: bytes, out: Array, rows: Iterable[int] | None = None) -> bool:
        """An array of objects gets the frames, undecoded."""
        try:
            column = frames.unpack(stored, len(out))
        except ValueError:
            return False
        if out.dtype == object:
            out[:] = column
            return True
        return self.paint(
            [(column[r], out[r]) for r in (range(len(out)) if rows is None else rows)]
        )

    def paint(self, targets: Sequence[Target]) -> bool:
        """Fill arrays with frames' pictures, decoding each group once. False if one is damaged."""
        waiting: dict[Frame, list[Array]] = {}
        for frame, out in targets:
            if frame is not None:
                frame.settle()
            if frame is None or frame.pixels is not None:
                out[...] = 0 if frame is None else frame.pixels
            else:
                waiting.setdefault(frame, []).append(out)
        for chain in sorted((frame.chain() for frame in waiting), key=len, reverse=True):
            if chain[-1] in waiting and not self._paint_chain(chain, waiting):
                return False
        return True

    def pictures(self, column: Array, shape: tuple[int, ...]) -> Array:
        """The pixels of frames that have been checked."""
        out = np.empty((len(column), *shape), np.uint8)
        self.paint(list(zip(column, out, strict=True)))
        return out

    def stored_size(self, start: Array, chunk_bytes: int) -> int:
        try:
            return frames.packed_size(start.data)
        except ValueError:
            return 0

    def zarr_codecs(self, item_bytes: int) -> list[dict[str, object]]:
        chosen = self.to_json()
        return [{"name": f"diskreplay.{chosen.pop('name')}", "configuration": chosen}]

    def chunk_rows(self, row_bytes: int) -> int:
        return max(self.group, rows_in(_SMALL_CHUNK_BYTES, row_bytes))

    def to_json(self) -> Any:
        return settings.to_json(self._chosen)

    def _paint_chain(self, chain: list[Frame], waiting: dict[Frame, list[Array]]) -> bool:
        outs = [[channels_last(out) for out in waiting.pop(frame, [])] for frame in chain]
        pictures = [_contiguous(each[0]) if each else None for each in outs]
        if not self._decode_group([frame.packet for frame in chain], pictures):
            return False
        for picture, each in zip(pictures, outs, strict=True):
            for out in each:
                if out is not picture:
                    out[...] = picture
        return True


def channels_last(picture: Array) -> Array:
    """A view of a picture as `[height, width, channels]`."""
    if picture.ndim == 2:
        return picture[:, :, None]
    return picture if picture.shape[2] in (1, 3) else picture.transpose(1, 2, 0)


def size_of(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A picture's height, width and channels."""
    return channels_last(np.broadcast_to(0, shape)).shape


def _contiguous(out: Array) -> Array:
    return out if out.flags.c_contiguous else np.empty(out.shape, np.uint8)

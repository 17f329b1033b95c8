"""Writing RGB frames to a GIF or an MP4, one at a time."""

import secrets
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import StorageError, import_extra

_GREYS = np.arange(256, dtype=np.uint32) * 0x010101


class Encoder:
    def __init__(self, size: tuple[int, int], fps: float) -> None:
        self.av, self.pillow = import_extra("av", "formats"), import_extra("PIL.Image", "formats")
        self.size, self.rate = size, Fraction(fps).limit_denominator(1001)

    def resized(self, image: Any) -> Any:
        """Enlarged pixels stay sharp."""
        methods = self.pillow.Resampling
        return image.resize(
            self.size, methods.BOX if self.size[0] < image.width else methods.NEAREST
        )


class Mp4(Encoder):
    def open(self, path: Path) -> tuple[Any, Any]:
        container = self.av.open(str(path), "w", format="mp4", options={"movflags": "faststart"})
        if "libx264" in self.av.codecs_available:
            stream = container.add_stream("libx264", self.rate, {"crf": "18", "preset": "veryfast"})
        else:
            stream = container.add_stream("mpeg4", self.rate, {"qmax": "4"})
        stream.pix_fmt = "yuv420p"
        return container, stream

    def convert(self, frame: Array) -> Any:
        return self.av.VideoFrame.from_image(self.resized(self.pillow.fromarray(frame)))


class Gif(Encoder):
    """Frames that fit one palette, found in `samples`, are stored as their changes alone.

    Each other frame gets a palette of its own, which is exact up to 256 colours.
    """

    def __init__(self, size: tuple[int, int], fps: float, samples: Iterable[Array]) -> None:
        super().__init__(size, fps)
        seen = np.unique(np.concatenate([np.unique(_codes(frame)) for frame in samples]))
        self._shared = _GREYS if len(seen) > 256 or np.isin(seen, _GREYS).all() else seen

    def open(self, path: Path) -> tuple[Any, Any]:
        container = self.av.open(str(path), "w", format="gif")
        stream = container.add_stream("gif", self.rate)
        stream.pix_fmt = "pal8"
        return container, stream

    def convert(self, frame: Array) -> Any:
        if self.size[0] < frame.shape[1]:
            frame = np.asarray(self.resized(self.pillow.fromarray(frame)))
        indices, colours = self._indexed(frame)
        indices = np.asarray(self.resized(self.pillow.fromarray(indices)))
        # As bytes: alpha, red, green, blue. Spare entries repeat the colours.
        palette = (np.resize(colours, 256) | 0xFF000000).astype(">u4").view(np.uint8)
        return self.av.VideoFrame.from_ndarray((indices, palette.reshape(256, 4)), format="pal8")

    def _indexed(self, frame: Array) -> tuple[Array, Array]:
        codes = _codes(frame)
        indices = np.searchsorted(self._shared[:-1], codes).astype(np.uint8)
        if np.array_equal(self._shared[indices], codes):
            return indices, self._shared
        image = self.pillow.fromarray(frame).quantize(256)
        return np.asarray(image), _codes(np.reshape(image.getpalette(), (-1, 3)))


def write(target: Path, encoder: Gif | Mp4, frames: Iterable[Array]) -> None:
    """The file appears whole or not at all."""
    partial = target.absolute().with_name(f".{secrets.token_hex(8)}.partial")
    try:
        container, stream = encoder.open(partial)
        with container:
            stream.width, stream.height = encoder.size
            for frame in frames:
                container.mux(stream.encode(encoder.convert(frame)))
            container.mux(stream.encode())
        partial.replace(target)
    except encoder.av.FFmpegError as error:
        raise StorageError(f"could not write {target}: {error.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)


def _codes(rgb: Array) -> Array:
    """Each colour as one number, 0xRRGGBB."""
    wide = rgb.astype(np.uint32)
    return wide[..., 0] << 16 | wide[..., 1] << 8 | wide[..., 2]

"""Encoded images and video."""

import io
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError, import_extra
from diskreplay.formats import limits

# Pillow hands some other formats to outside programs, and FFmpeg's playlists open other files.
_IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF")
_VIDEO_FORMAT = "mp4"


def decode_images(name: str, encoded: Sequence[Any]) -> Array:
    pillow, frames = import_extra("PIL.Image", "formats"), None
    for row, content in enumerate(encoded):
        try:
            image = pillow.open(io.BytesIO(bytes(content)), formats=_IMAGE_FORMATS)
            limits.check_array(name, (len(encoded), *image.size), len(image.getbands()))
            frame = np.asarray(image.convert("RGB") if image.mode == "P" else image)
        except (OSError, SyntaxError, pillow.DecompressionBombError):
            raise UsageError(
                f"image {row} of {name!r} cannot be decoded; "
                f"pass --exclude {name} to import without it"
            ) from None
        if frames is None:
            frames = np.empty((len(encoded), *frame.shape), frame.dtype)
        if (frame.shape, frame.dtype) != (frames.shape[1:], frames.dtype):
            raise UsageError(f"the images of {name!r} differ in size or type; see --exclude")
        frames[row] = frame
    return np.zeros(0, np.uint8) if frames is None else frames


def encode_png(frame: Array) -> bytes:
    content = io.BytesIO()
    import_extra("PIL.Image", "formats").fromarray(frame).save(content, "PNG", compress_level=3)
    return content.getvalue()


def read_video(name: str, path: Path, start: float, count: int, fps: float) -> Array | None:
    """RGB frames `start` seconds in and on, 1 / fps apart. None if any is missing or damaged."""
    av = import_extra("av", "formats")
    try:
        with av.open(str(path), format=_VIDEO_FORMAT) as video:
            return _frames(name, video, start, count, fps)
    except av.FFmpegError:
        return None


def _frames(name: str, video: Any, start: float, count: int, fps: float) -> Array | None:
    if not video.streams.video:
        return None
    stream = video.streams.video[0]
    stream.codec_context.options = {"err_detect": "explode"}
    limits.check_array(name, (count, stream.height, stream.width), 3)
    frames, filled = np.empty((count, stream.height, stream.width, 3), np.uint8), 0
    first = stream.start_time or 0
    # Making a converter costs more than using it, and a frame would make its own.
    converter = import_extra("av.video.reformatter", "formats").VideoReformatter()
    if start:
        video.seek(first + int(start / stream.time_base), stream=stream)
    for frame in video.decode(stream):
        row = round((float((frame.pts - first) * stream.time_base) - start) * fps)
        if row > filled or (row == filled and frame.is_corrupt):
            return None
        if row == filled:
            frames[row] = converter.reformat(frame, format="rgb24").to_ndarray()
            filled += 1
        if filled == count:
            return frames
    return None


class VideoWriter:
    """An H.264 file with a key frame every other frame, so that seeking is quick."""

    def __init__(self, path: Path, height: int, width: int, fps: int) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._av = import_extra("av", "formats")
        self._video = self._av.open(str(path), "w", format=_VIDEO_FORMAT)
        self._stream = self._video.add_stream("libx264", fps, options={"crf": "18", "g": "2"})
        self._stream.height, self._stream.width, self._stream.pix_fmt = height, width, "yuv420p"
        self._tick, self.frames = Fraction(1, fps), 0

    def add(self, images: Array) -> None:
        for image in images:
            frame = self._av.VideoFrame.from_ndarray(np.ascontiguousarray(image), format="rgb24")
            frame.pts, frame.time_base = self.frames, self._tick
            self._video.mux(self._stream.encode(frame))
            self.frames += 1

    def close(self) -> None:
        self._video.mux(self._stream.encode())
        self._video.close()

"""MP4 files, read and written a frame at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from functools import partial
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError, import_extra
from diskreplay.formats import limits
from diskreplay.formats.rows import Column

# FFmpeg's playlists would open other files.
_FORMAT = "mp4"
_SEEKS = 3
# FFmpeg's numbers for a colour matrix and a range.
_BT601, _FULL_RANGE = 5, 2


class Video:
    """Where a file's frames are, found without decoding them.

    Attributes:
        times: when each frame shows, in seconds from the first. Empty if the file is unreadable.
        period: the usual time between frames, or 0 if there is just one.
        size: the height and the width.
        bits: of one sample.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.size, self.bits = path, (0, 0), 0
        is_key: dict[int, bool] = {}
        tick = 0.0
        with suppress(_av().FFmpegError, IndexError), self._opened() as (file, stream):
            codec, tick = stream.codec_context, float(stream.time_base)
            if codec and codec.format:
                self.size, self.bits = (codec.height, codec.width), codec.format.components[0].bits
                for packet in file.demux(stream):
                    if packet.pts is not None and not packet.is_discard:
                        is_key[packet.pts] = packet.is_keyframe
        self._ticks = np.array(sorted(is_key), np.int64)
        self._keys = np.flatnonzero([is_key[ticks] for ticks in self._ticks.tolist()])
        self.times: Array = (self._ticks - self._ticks[:1]) * tick
        self.period = float(np.median(np.diff(self.times))) if len(self.times) > 1 else 0.0

    def frames(self, place: int) -> Iterator[Any]:
        """Those from `place` on, up to the first that is missing or damaged.

        In open groups a frame needs more than the key frame before it, and a seek can land late.
        """
        keys = self._keys[self._keys <= place][::-1]
        for key in (*keys[:_SEEKS].tolist(), 0):
            frames = self._decoded(key, place)
            if (first := next(frames, None)) is not None:
                return chain([first], frames)
        return iter(())

    def _decoded(self, key: int, due: int) -> Iterator[Any]:
        with suppress(_av().FFmpegError), self._opened() as (file, stream):
            stream.codec_context.options = {"err_detect": "explode"}
            if key:
                file.seek(int(self._ticks[key]), stream=stream)
            frames = dropwhile(lambda frame: frame.pts < self._ticks[due], file.decode(stream))
            for ticks, frame in zip(self._ticks[due:], frames, strict=False):
                if (
                    frame.pts != ticks
                    or frame.is_corrupt
                    or (frame.height, frame.width) != self.size
                ):
                    return
                yield frame

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        with self.path.open("rb") as raw, _av().open(raw, "r", format=_FORMAT) as file:
            yield file, file.streams.video[0]


class Clip(Column):
    """Some frames of a video, as a column.

    Args:
        places: which frame each row has.
        damage: what to say if a frame turns out to be missing or damaged.
        table: for grey video, the value that each level stands for. Without it, frames are RGB.
    """

    def __init__(self, video: Video, places: Array, damage: str, table: Array | None) -> None:
        self._video, self._places, self._damage, self._table = video, places, damage, table
        self._dtype = np.dtype(np.uint8) if table is None else table.dtype
        self._frames: Iterator[Any] = iter(())
        self._position, self.item_bytes = -1, self._dtype.itemsize
        self.shape = (len(places), *video.size, 3 if table is None else 1)

    def is_whole(self) -> bool:
        """Decodes all of it."""
        return sum(1 for _ in self._decoded(0)) == len(self._places)

    def read(self, start: int, stop: int) -> Array:
        limits.check_array(self._video.path.name, (stop - start, *self.shape[1:]), self.item_bytes)
        if start != self._position:
            self._frames = map(self._converter(), self._decoded(start))
        frames, filled = np.empty((stop - start, *self.shape[1:]), self._dtype), 0
        for pixels in islice(self._frames, stop - start):
            frames[filled], filled = pixels, filled + 1
        if filled < len(frames):
            raise UsageError(self._damage)
        self._position = stop
        if stop == len(self._places):
            self._frames, self._position = iter(()), -1  # This closes the file.
        return frames

    def _converter(self) -> Callable[[Any], Array]:
        if (table := self._table) is not None:
            return lambda frame: table[_grey_levels(frame)][..., None]
        # Making a converter costs more than using it, and a frame would make its own.
        converter = import_extra("av.video.reformatter", "formats").VideoReformatter()
        return partial(_rgb, converter)

    def _decoded(self, row: int) -> Iterator[Any]:
        """The frames from a row on, up to the first that is missing or damaged."""
        frames: Iterator[Any] = iter(())
        at, frame = None, None
        for place in self._places[row:].tolist():
            if at is None or place < at:
                frames, at = self._video.frames(place), place - 1
            if place > at and (frame := next(islice(frames, place - at - 1, None), None)) is None:
                return
            at = place
            yield frame


class VideoWriter:
    """An H.264 file with a key frame every other frame, so that seeking is quick."""

    def __init__(self, path: Path, height: int, width: int, fps: float) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._video = _av().open(str(path), "w", format=_FORMAT)
        rate = Fraction(fps).limit_denominator(10_000)
        self._stream = self._video.add_stream("libx264", rate, options={"crf": "18", "g": "2"})
        codec = self._stream.codec_context
        codec.height, codec.width, codec.pix_fmt = height, width, pixel_format(height, width)
        self._tick, self.frames = 1 / rate, 0

    def add(self, images: Array) -> None:
        for image in images:
            frame = _av().VideoFrame.from_ndarray(np.ascontiguousarray(image), format="rgb24")
            frame.pts, frame.time_base = self.frames, self._tick
            self._video.mux(self._stream.encode(frame))
            self.frames += 1

    def close(self) -> None:
        self._video.mux(self._stream.encode())
        self._video.close()


def pixel_format(height: int, width: int) -> str:
    """The usual one halves the size of the colour planes, which an odd size does not allow."""
    return "yuv444p" if height % 2 or width % 2 else "yuv420p"


def _av() -> Any:
    return import_extra("av", "formats")


def _rgb(converter: Any, frame: Any) -> Array:
    """Before 17, PyAV heeds a frame's matrix and range only if the target's differ.

    A matrix means nothing to RGB, so the target's is any other.
    """
    converted = converter.reformat(
        frame,
        format="rgb24",
        dst_colorspace="ITU709" if frame.colorspace == _BT601 else "ITU601",
        src_color_range="JPEG" if frame.color_range == _FULL_RANGE else "MPEG",
        dst_color_range="JPEG",
    )
    return np.asarray(converted.to_ndarray())


def _grey_levels(frame: Any) -> Array:
    """The first plane of a frame of 9 to 16 bits, with no scaling."""
    plane = frame.planes[0]
    return np.frombuffer(plane, "<u2").reshape(plane.height, -1)[:, : plane.width]

"""MP4 files, read and written a frame at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError, import_extra
from diskreplay.formats import limits

# FFmpeg's playlists would open other files.
_FORMAT = "mp4"


class Clip:
    """`count` frames of a file, from `start` seconds in, 1 / fps apart.

    Args:
        damage: what to say if a frame turns out to be missing or damaged.
        table: for grey video, the value that each level stands for. Without it, frames are RGB.

    Attributes:
        bits: of one sample in the file. 0 if it cannot be opened.
    """

    def __init__(
        self,
        path: Path,
        span: tuple[float, int, float],
        damage: str,
        table: Array | None = None,
    ) -> None:
        self._path, self._damage, self._table = path, damage, table
        self._start, self._count, self._fps = span
        self._dtype = np.dtype(np.uint8) if table is None else table.dtype
        self._frames: Iterator[Any] = iter(())
        self._position, self.bits, self.item_bytes = -1, 0, self._dtype.itemsize
        self.shape: tuple[int, ...] = (self._count,)
        with suppress(_av().FFmpegError, IndexError), self._opened() as (_, stream):
            self.shape += (stream.height, stream.width, 3 if table is None else 1)
            self.bits = stream.format.components[0].bits if stream.format else 0

    def is_whole(self) -> bool:
        """Decodes all of it."""
        return sum(1 for _ in self._decoded(0)) == self._count

    def read(self, start: int = 0, stop: int | None = None) -> Array:
        stop = self._count if stop is None else stop
        limits.check_array(self._path.name, (stop - start, *self.shape[1:]), self.item_bytes)
        if start != self._position:
            self._frames = map(self._converter(), self._decoded(start))
        frames, filled = np.empty((stop - start, *self.shape[1:]), self._dtype), 0
        for pixels in islice(self._frames, stop - start):
            frames[filled], filled = pixels, filled + 1
        if filled < len(frames):
            raise UsageError(self._damage)
        self._position = stop
        if stop == self._count:
            self._frames, self._position = iter(()), -1  # This closes the file.
        return frames

    def _converter(self) -> Callable[[Any], Array]:
        if (table := self._table) is not None:
            return lambda frame: table[_grey_levels(frame)][..., None]
        # Making a converter costs more than using it, and a frame would make its own.
        converter = import_extra("av.video.reformatter", "formats").VideoReformatter()
        return lambda frame: converter.reformat(frame, format="rgb24").to_ndarray()

    def _decoded(self, due: int) -> Iterator[Any]:
        """The frames from row `due` on, up to the first that is missing or damaged."""
        with suppress(_av().FFmpegError), self._opened() as (video, stream):
            stream.codec_context.options = {"err_detect": "explode"}
            first = stream.start_time or 0
            if seconds := self._start + due / self._fps:
                video.seek(first + int(seconds / stream.time_base), stream=stream)
            for frame in video.decode(stream):
                time = float((frame.pts - first) * stream.time_base)
                if (row := round((time - self._start) * self._fps)) < due:
                    continue
                if row > due or frame.is_corrupt or (frame.height, frame.width) != self.shape[1:3]:
                    return
                yield frame
                if (due := due + 1) == self._count:
                    return

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        with self._path.open("rb") as file, _av().open(file, "r", format=_FORMAT) as video:
            yield video, video.streams.video[0]


class VideoWriter:
    """An H.264 file with a key frame every other frame, so that seeking is quick."""

    def __init__(self, path: Path, height: int, width: int, fps: float) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._video = _av().open(str(path), "w", format=_FORMAT)
        rate = Fraction(fps).limit_denominator(1001)
        self._stream = self._video.add_stream("libx264", rate, options={"crf": "18", "g": "2"})
        self._stream.height, self._stream.width, self._stream.pix_fmt = height, width, "yuv420p"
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


def _av() -> Any:
    return import_extra("av", "formats")


def _grey_levels(frame: Any) -> Array:
    """The first plane of a frame of 9 to 16 bits, with no scaling."""
    plane = frame.planes[0]
    return np.frombuffer(plane, "<u2").reshape(plane.height, -1)[:, : plane.width]

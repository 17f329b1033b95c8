"""An episode as a GIF or an MP4 file."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from fractions import Fraction
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

import diskreplay as dr
from diskreplay.base import checks
from diskreplay.base.scratch import fresh_name, scratch_folder
from diskreplay.batch import Array
from diskreplay.errors import NotEnoughData, StorageError, UsageError, import_extra
from diskreplay.multi.discovery import Addresses, Options, addresses, find_stores
from diskreplay.viewer import sources
from diskreplay.viewer.pictures import Camera, camera_names, is_camera
from diskreplay.viewer.returns import has_returns, sum_rewards

_MAX_FPS = {".gif": 50, ".mp4": 1000}  # Browsers slow a faster GIF down to 10 frames a second.
_CHOICES = ("first", "last", "best", "worst", "longest")
_MAX_SIDE = 8192
_COMFORTABLE_SIDE = 256
_PALETTE_SAMPLES = 16
_GREYS = np.arange(256, dtype=np.uint32) * 0x010101

Progress = Callable[[int, int], None] | None


def render(
    stores: Addresses,
    path: str | os.PathLike[str],
    *,
    episode: int | str = "first",
    fields: Iterable[str] | str | None = None,
    fps: float = 30.0,
    scale: float | None = None,
    overwrite: bool = False,
    storage_options: Options = None,
    progress: Progress = None,
    checkpoint: str | None = None,
) -> dict[str, Any]:
    """Write an episode to a `.gif` or `.mp4` file, with one frame for each step.

    The file appears whole or not at all. This needs the extra `formats`.

    Args:
        stores: a store's path or URL, a folder of stores, a glob, or a list of these.
        path: the file to write. Its ending chooses the format.
        episode: an id, or "first", "last", "longest", or by return "best" or "worst". Among
            several stores, an id is one that `open_many` gives.
        fields: the cameras, which go side by side. By default, all of them.
        fps: steps a second, at most 50 in a GIF.
        scale: by default, the least whole factor that makes the picture 256 pixels high.
        overwrite: whether a file that exists may be replaced.
        storage_options: passed to fsspec, as in `open`.
        progress: called with the frames done and their total.
        checkpoint: read a lone store as it was at the checkpoint with this name.

    Returns: a dict with the `path`, `episode`, `fields`, `frames`, `width`, `height`, `fps` and
    `bytes` of what was written.

    Raises: `UsageError` for an unknown episode, a field that holds no pictures, or a file that
    exists; `NotEnoughData` if there is no episode yet; `StorageError` if writing fails.
    """
    target = _checked_target(path, overwrite)
    fps = checks.number("fps", fps, 0.1, _MAX_FPS[target.suffix.lower()])
    scale = None if scale is None else checks.number("scale", scale, 0.01, 100)
    with closing(_open(stores, storage_options, checkpoint)) as source:
        episode_id = _choose_episode(source, episode)
        ids = source.episodes.get(episode_id, fields=[]).ids
        cameras = [Camera.probe(source, name, ids) for name in _choose_fields(source, fields)]
        is_gif = target.suffix.lower() == ".gif"
        size = _output_size(cameras, scale, even=not is_gif)
        samples = _frames(source, cameras, ids[:: len(ids) // _PALETTE_SAMPLES + 1])
        encoder = Gif(size, fps, samples) if is_gif else Mp4(size, fps)
        _write(target, encoder, _frames(source, cameras, ids, progress))
    return {
        "path": str(target),
        "episode": episode_id,
        "fields": [camera.name for camera in cameras],
        "frames": len(ids),
        "width": size[0],
        "height": size[1],
        "fps": fps,
        "bytes": target.stat().st_size,
    }


def _open(stores: Addresses, options: Options, checkpoint: str | None) -> Any:
    """A lone store keeps its own ids, which a set would not."""
    named, cache = addresses(stores), sources.CACHE_BYTES
    if len(named) == 1 and find_stores(named, options) == named:
        return dr.open(named[0], "r", cache=cache, storage_options=options, checkpoint=checkpoint)
    if checkpoint is not None:
        raise UsageError("a checkpoint belongs to one store, so name only that store")
    return dr.open_many(named, refresh_every=None, cache=cache, storage_options=options)


def _checked_target(path: str | os.PathLike[str], overwrite: bool) -> Path:
    target = Path(path).expanduser()
    if target.suffix.lower() not in _MAX_FPS:
        raise UsageError(f"the file's name must end in .gif or .mp4, and {target.name!r} does not")
    if not target.parent.is_dir():
        raise UsageError(f"there is no folder {target.parent} to write {target.name} in")
    if target.is_dir():
        raise UsageError(f"{target} is a folder")
    if target.exists() and not overwrite:
        raise UsageError(f"{target} exists; overwrite=True replaces it")
    return target


def _choose_episode(source: Any, episode: int | str) -> int:
    if isinstance(episode, Integral) and not isinstance(episode, bool):
        if episode not in source.episodes:
            raise UsageError(f"there is no episode {episode}")
        return int(episode)
    if episode not in _CHOICES:
        raise UsageError(f"episode must be an id or one of {', '.join(_CHOICES)}, not {episode!r}")
    table = source.episodes.table()
    ids, ended = table["id"], table["ended"] != "open"
    if not len(ids):
        raise NotEnoughData("there are no episodes yet")
    if episode in ("first", "last"):
        return int(ids[0 if episode == "first" else -1])
    if episode == "longest":
        return int(ids[table["length"].argmax()])
    if not has_returns(source.schema):
        raise UsageError(f"the {episode} episode is chosen by return, and there is no reward field")
    ids = ids[ended] if ended.any() else ids
    scores = sum_rewards(source, ids) * (1 if episode == "best" else -1)
    return int(ids[np.where(np.isnan(scores), -np.inf, scores).argmax()])


def _choose_fields(source: Any, fields: Iterable[str] | str | None) -> list[str]:
    schema = source.schema
    cameras = camera_names(schema)
    names = [fields] if isinstance(fields, str) else list(fields or cameras)
    for name in names:
        if name not in schema or not is_camera(schema[name]):
            why = f"has shape {schema[name].shape}" if name in schema else "does not exist"
            raise UsageError(
                f"the field {name!r} {why}; fields with pictures: {', '.join(cameras) or 'none'}"
            )
    if not names:
        shapes = ", ".join(f"{name} {field.shape}" for name, field in schema.items())
        raise UsageError(f"no field holds pictures ({shapes}); `diskreplay view` plots numbers")
    return names


def _output_size(cameras: list[Camera], scale: float | None, even: bool) -> tuple[int, int]:
    width = sum(camera.geometry.width for camera in cameras)
    height = max(camera.geometry.height for camera in cameras)
    scale = scale or max(min(-(-_COMFORTABLE_SIDE // height), _MAX_SIDE // width), 1)
    width, height = max(round(width * scale), 1), max(round(height * scale), 1)
    if max(width, height) > _MAX_SIDE:
        raise UsageError(f"{width} x {height} is over {_MAX_SIDE} pixels a side; lower the scale")
    return (width + width % 2, height + height % 2) if even else (width, height)


def _frames(
    source: Any, cameras: list[Camera], ids: Array, progress: Progress = None
) -> Iterator[Array]:
    """RGB frames, read a piece at a time, so that a long episode need not fit in memory."""
    schema, names = source.schema, [camera.name for camera in cameras]
    size = min(sources.steps_in(sources.PIECE_BYTES // len(names), schema[n]) for n in names)
    height = max(camera.geometry.height for camera in cameras)
    lefts = np.cumsum([0] + [camera.geometry.width for camera in cameras])
    for start in range(0, len(ids), size):
        batch = source.get(ids[start : start + size], fields=names)
        for step in range(batch.size):
            frame = np.zeros((height, lefts[-1], 3), np.uint8)
            for camera, left in zip(cameras, lefts, strict=False):
                (picture,) = camera.pictures(batch[camera.name][step : step + 1])
                frame[: picture.shape[0], left : left + picture.shape[1]] = picture
            yield frame
            if progress:
                progress(start + step + 1, len(ids))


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


def _write(target: Path, encoder: Gif | Mp4, frames: Iterable[Array]) -> None:
    """The file appears whole or not at all."""
    hidden = target.absolute().with_name(fresh_name(f".{target.name[:50]}.partial-"))
    try:
        with scratch_folder(hidden):
            container, stream = encoder.open(hidden / "partial")
            with container:
                stream.width, stream.height = encoder.size
                for frame in frames:
                    container.mux(stream.encode(encoder.convert(frame)))
                container.mux(stream.encode())
            (hidden / "partial").replace(target)
    except encoder.av.FFmpegError as error:
        raise StorageError(f"could not write {target}: {error.strerror}") from error


def _codes(rgb: Array) -> Array:
    """Each colour as one number, 0xRRGGBB."""
    wide = rgb.astype(np.uint32)
    return wide[..., 0] << 16 | wide[..., 1] << 8 | wide[..., 2]

"""Which fields are cameras, and how their values become 8-bit pictures."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from diskreplay.batch import Array
from diskreplay.schema.field import Field, is_lossy, varies
from diskreplay.schema.nesting import is_under
from diskreplay.viewer import sources

_MAX_CHANNELS = 16
_PROBED_FRAMES = 8
_PROBED_VALUES = 2**18


class Geometry(NamedTuple):
    """`stacked`: a first dimension holds several pictures. `channel_axis`: -1, -3 or None."""

    height: int
    width: int
    channel_axis: int | None
    stacked: bool = False


def geometry_of(field: Field) -> Geometry | None:
    """None if the field cannot be drawn. Any matrix can."""
    shape, least = field.shape, _least_side(field)
    if varies(field) or field.dtype.kind == "c" or 0 in shape or not 2 <= len(shape) <= 4:
        return None
    if len(shape) == 2:
        return Geometry(*shape, None)
    a, b, c = shape[-3:]
    if c <= min(a, _MAX_CHANNELS) and min(a, b) >= least:
        return Geometry(a, b, -1, len(shape) == 4)
    if a <= _MAX_CHANNELS and min(b, c) >= least:
        return Geometry(b, c, -3, len(shape) == 4)
    return None


def is_camera(field: Field) -> bool:
    """Whether the field is best shown as pictures, as stacks of frames and grid worlds are too."""
    geometry = geometry_of(field)
    return geometry is not None and min(geometry[:2]) >= _least_side(field)


def camera_names(schema: Mapping[str, Field]) -> list[str]:
    return [name for name in schema if is_camera(schema[name]) and not repeats_obs(name, schema)]


def repeats_obs(name: str, schema: Mapping[str, Field]) -> bool:
    return is_under(name, "next_obs") and name.removeprefix("next_") in schema


@dataclass(frozen=True)
class Camera:
    """One field of one episode. `low` is black and `high` white in all of its frames."""

    name: str
    geometry: Geometry
    channels: slice
    low: float
    high: float
    note: str

    @classmethod
    def probe(cls, source: Any, name: str, ids: Array) -> Self:
        """Choose the channels and the range from a few frames, spread over the episode."""
        field = source.schema[name]
        geometry = geometry_of(field)
        assert geometry is not None
        if is_lossy(field):  # Its pictures are plain grey or RGB, so no frame need be decoded.
            depth = field.shape[geometry.channel_axis] if geometry.channel_axis else 1
            return cls(name, geometry, slice(0, depth), 0, 255, "")
        count = min(len(ids), _PROBED_FRAMES, sources.steps_in(4 * sources.PIECE_BYTES, field))
        chosen = ids[np.linspace(0, len(ids) - 1, count).astype(np.int64)]
        frames = _channels_last(sources.read(source, name, chosen), geometry)
        channels, channel_note = _channels_to_show(frames)
        low, high = _range_of(frames[..., channels])
        notes = [f"last of {field.shape[0]} frames" if geometry.stacked else "", channel_note]
        return cls(name, geometry, channels, low, high, ", ".join(filter(None, notes)))

    @property
    def depth(self) -> int:
        return self.channels.stop - self.channels.start

    def pictures(self, values: Array) -> Array:
        """`[steps, height, width, 1 or 3]` bytes. NaN is black."""
        frames = _channels_last(values, self.geometry)[..., self.channels]
        if frames.dtype == np.uint8 and (self.low, self.high) == (0, 255):
            return np.ascontiguousarray(frames)
        with np.errstate(all="ignore"):
            scaled = (frames.astype(np.float64) - self.low) * (255 / (self.high - self.low))
            return np.nan_to_num(scaled).clip(0, 255).round().astype(np.uint8, order="C")


def _least_side(field: Field) -> int:
    """Small float matrices are poses and key points. Small integer ones are grid worlds."""
    return 16 if field.dtype.kind == "f" else 5


def _channels_last(values: Array, geometry: Geometry) -> Array:
    values = values[:, -1] if geometry.stacked else values
    if geometry.channel_axis is None:
        return values[..., None]
    return np.moveaxis(values, geometry.channel_axis, -1)


def _channels_to_show(frames: Array) -> tuple[slice, str]:
    """More than three channels are a stack of frames, newest last, unless the fourth is alpha."""
    count = frames.shape[-1]
    if count in (1, 3):
        return slice(0, count), ""
    if count == 4 and frames[0, 0, 0, 3] and (frames[..., 3] == frames[0, 0, 0, 3]).all():
        return slice(0, 3), ""
    if count % 3 == 0:
        return slice(count - 3, count), f"last 3 of {count} channels"
    return slice(count - 1, count), f"last of {count} channels"


def _range_of(frames: Array) -> tuple[float, float]:
    if frames.dtype == np.uint8:
        may_be_mask = frames.shape[-1] == 1 and np.ptp(frames, axis=(1, 2)).any()
        may_be_grid = max(frames.shape[1:3]) <= 32  # As MiniGrid's cells are.
        high = _usual_extent(frames)[1] if may_be_mask or may_be_grid else 255
        return (0, high) if 0 < high < 16 else (0, 255)
    low, high = _usual_extent(frames)
    if low >= -1 and high <= 1:
        return (0, 1) if low >= 0 else (-1, 1)
    if low >= 0 and 32 <= high <= 255:
        return 0, 255
    return (low, high) if low < high else (min(low, 0), max(high, 0))


def _usual_extent(frames: Array) -> tuple[float, float]:
    """The lowest and the highest value, outliers aside."""
    is_whole = frames.dtype.kind in "iu"
    # Sensors and masks give their type's highest value where they have nothing to say.
    values = frames[frames != np.iinfo(frames.dtype).max if is_whole else np.isfinite(frames)]
    if not values.any():
        return 0, float(frames.max()) if is_whole else 0
    low, high = float(values.min()), float(values.max())
    if is_whole and high - low < 256:  # A rare code is no outlier.
        return low, high
    sample = values[:: 1 + len(values) // _PROBED_VALUES].astype(np.float64)
    first, last = np.percentile(sample, [2, 98], method="nearest")
    if room := last / 2 - first / 2:
        values = values[(values >= first - room) & (values <= last + room)]
    return float(values.min()), float(values.max())

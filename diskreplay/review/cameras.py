"""Cameras that stand still while the robot moves."""

from collections.abc import Iterator
from itertools import chain
from math import inf
from typing import NamedTuple

import numpy as np

from diskreplay.batch import Array
from diskreplay.codecs.lossy import channels_last
from diskreplay.codecs.settings import H264, Jpeg, in_full
from diskreplay.review.motion import LEAST_TOLERANCE, reach, widest_range
from diskreplay.review.problem import Problem
from diskreplay.review.take import Take
from diskreplay.schema.field import Field, is_lossy

FROZEN_SECONDS = 0.25
FROZEN_STEPS = 5
MOVING_SHARE, MOST_MOVING_SHARE = 0.05, 0.5
MOVING_SHARE_WITHIN_GROUP = 0.2  # Between key frames, video itself holds a picture.
MOVING_SHARE_BEFORE_LEAP = 0.01  # A picture that catches up at once is evidence in itself.
# A video codec gives a repeated picture a little new noise, and more at each key frame.
QUIET_LEVELS = 2.5
KEY_FRAME_LEVELS, MOST_KEY_FRAME_LEVELS = 16, 32
LEAP_LEVELS, MOST_LEAP_LEVELS = 24, 160
MASK_LEVELS = 32  # Up to here, bytes are taken for classes, in which any change counts.
_DRIFT_JUMPS = 1.5
_QUIET_SHARE = 0.25
_PATCH = 4
_SAMPLED_SIDE = 240


class _Stretch(NamedTuple):
    """Steps that show one picture.

    Attributes:
        held: the most of them in a row that hardly differ at all.
        leap: how far the next picture is from their last.
    """

    start: int
    stop: int
    held: int
    leap: float


class _Loss(NamedTuple):
    """A lossy codec hides a small movement, and then catches up with a jump of its own.

    Attributes:
        coarseness: its quantiser's step, as a multiple of a usual one, and at least 1.
        group: the frames from one key frame of video to the next.
    """

    coarseness: float = 1
    group: int = 0

    @classmethod
    def of(cls, field: Field) -> "_Loss":
        codec = in_full(field.compression)
        if isinstance(codec, H264):
            return cls(max(2 ** ((codec.crf - H264.crf) / 6), 1), codec.group)
        return cls(max(50 / codec.quality, 1)) if isinstance(codec, Jpeg) else cls()

    def most_noise(self) -> float:
        return min(KEY_FRAME_LEVELS * self.coarseness, MOST_KEY_FRAME_LEVELS)

    def telling_share(self, still: _Stretch) -> float:
        """How much of its reach the robot must move for the camera to be at fault."""
        if still.leap > min(LEAP_LEVELS * self.coarseness, MOST_LEAP_LEVELS):
            return MOVING_SHARE_BEFORE_LEAP
        if still.held <= self.group:
            return MOVING_SHARE_WITHIN_GROUP * self.coarseness
        return min(MOVING_SHARE * self.coarseness, MOST_MOVING_SHARE)


def frozen(take: Take) -> Iterator[Problem]:
    if (motion := take.roles.motion) is None or not take.roles.cameras:
        return
    least = take.steps_in(FROZEN_SECONDS, FROZEN_STEPS)
    widest = reach(take, motion)
    for name in take.roles.cameras:
        loss = _Loss.of(take.roles.fields[name])
        for still in _stills(take, name, loss.most_noise()):
            start, stop = still[:2]
            far = max(loss.telling_share(still) * widest, LEAST_TOLERANCE)
            lag = min((stop - start) // 5, least)  # A camera may see a movement late, or early.
            if stop - start < least or _travel(take, motion, start + lag, stop - lag) <= far:
                continue
            if stop - start < take.length or not take.roles.is_placeholder(name):
                detail = f"shows one picture for {take.duration(stop - start)} while {motion} moves"
                yield take.problem("frozen", detail, name, (start, stop))


class _Still:
    """Pictures that differ only by a codec's noise. Unlike a slow movement, that does not add up,
    and unlike a live sensor's noise, it often pauses."""

    def __init__(self, step: int, patches: Array, entry: float) -> None:
        self._start, self._stop, self._first, self._entry = step, step + 1, patches, entry
        self._jumps, self._quiet_jumps, self._largest = 0, 0, 0.0
        self._run = self._held = 1

    def takes(self, patches: Array, jump: float, most_noise: float) -> bool:
        """Add the next picture, which is `jump` from the last, if it is the same again."""
        largest = max(self._largest, jump)
        noise = min(max(QUIET_LEVELS, _DRIFT_JUMPS * largest), most_noise)
        is_quiet = jump <= QUIET_LEVELS
        if not (is_quiet or self._jumps) or _distance(patches, self._first) > noise:
            return False
        self._jumps, self._quiet_jumps = self._jumps + 1, self._quiet_jumps + is_quiet
        self._largest, self._run = largest, self._run * is_quiet + 1
        self._held = max(self._held, self._run)
        self._stop = self._start + self._jumps + 1 if is_quiet else self._stop
        return True

    def stretch(self, leap: float) -> _Stretch:
        """The picture before is a part if it differs about as much as the others do."""
        if self._quiet_jumps < _QUIET_SHARE * self._jumps:
            return _Stretch(self._start, self._start, 0, leap)
        start = self._start - (QUIET_LEVELS < self._entry <= 2 * self._largest)
        return _Stretch(start, self._stop, self._held, leap)


def _stills(take: Take, name: str, most_noise: float) -> Iterator[_Stretch]:
    pictures = map(_patches, chain.from_iterable(take.pieces(name)))
    field = take.roles.fields[name]
    last = next(pictures)
    still = _Still(0, last, inf)
    for step, patches in enumerate(pictures, 1):
        jump, last = _distance(patches, last), patches
        is_mask = not is_lossy(field) and patches.max() <= MASK_LEVELS
        jump = inf if jump and (is_mask or field.dtype != np.uint8) else jump  # These are no video.
        if jump == inf or not still.takes(patches, jump, most_noise):
            yield still.stretch(jump)
            still = _Still(step, patches, jump)
    yield still.stretch(0)


def _distance(patches: Array, others: Array) -> float:
    return float(np.abs(patches - others).max())


def _patches(picture: Array) -> Array:
    """The mean of each patch, over all channels."""
    picture = channels_last(picture)
    stride = max(min(picture.shape[:2]) // _SAMPLED_SIDE, 1)
    rows = picture[::stride]
    height, width = len(rows) // _PATCH, rows.shape[1] // (_PATCH * stride)
    rows = rows[: height * _PATCH, : width * _PATCH * stride]
    if picture.dtype.kind in "fc":
        rows = np.nan_to_num(rows.real, posinf=0, neginf=0)
    bands = rows.reshape(height, _PATCH, -1).sum(axis=1, dtype=np.float32) / _PATCH
    means: Array = bands.reshape(height, width, -1).mean(axis=2)
    return means


def _travel(take: Take, name: str, start: int, stop: int) -> float:
    """The largest range of an element, in a few steps spread over a stretch."""
    steps = np.unique(np.linspace(start, stop - 1, 17).astype(int)).tolist()
    rows = np.stack([take.vector(name, step) for step in steps])
    rows[np.isinf(rows)] = np.nan
    return widest_range(rows)

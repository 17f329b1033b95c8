"""Cameras that stand still while the robot moves."""

from collections.abc import Iterator
from itertools import chain, pairwise

import numpy as np

from diskreplay.batch import Array
from diskreplay.codecs.lossy import channels_last
from diskreplay.review.motion import LEAST_TOLERANCE, reach
from diskreplay.review.problem import Problem
from diskreplay.review.take import Take

FROZEN_SECONDS = 0.25
FROZEN_STEPS = 5
MOVING_SHARE = 0.02
# A lossy codec gives a repeated picture new noise, which averages out over a patch.
NOISE_LEVELS = 3
_PATCH = 8
_SAMPLED_SIDE = 240


def frozen(take: Take) -> Iterator[Problem]:
    if (motion := take.roles.motion) is None or not take.roles.cameras:
        return
    least = take.steps_in(FROZEN_SECONDS, FROZEN_STEPS)
    far = max(MOVING_SHARE * reach(take, motion), LEAST_TOLERANCE)
    for name in take.roles.cameras:
        for start, stop in pairwise(_changes(take, name)):
            if stop - start >= least and _travel(take, motion, start, stop) > far:
                detail = f"shows one picture for {take.duration(stop - start)} while {motion} moves"
                yield take.problem("frozen", detail, name, (start, stop))


def _changes(take: Take, name: str) -> Iterator[int]:
    """The steps whose picture differs from that of the last change, and then the episode's end.

    Neighbours are not compared, as a slow movement would pass for rest.
    """
    noise = NOISE_LEVELS if take.roles.fields[name].dtype == np.uint8 else 0
    held = None
    for step, picture in enumerate(chain.from_iterable(take.pieces(name))):
        patches = _patches(picture)
        if held is None or np.abs(patches - held).max() > noise:
            held = patches
            yield step
    yield take.length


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
    return float(np.fmax.reduce(np.fmax.reduce(rows) - np.fmin.reduce(rows), initial=0))

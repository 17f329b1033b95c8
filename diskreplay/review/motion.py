"""Whether the robot moves, and the rest at an episode's ends."""

from collections.abc import Iterator

import numpy as np

from diskreplay.batch import Array
from diskreplay.review.problem import Problem
from diskreplay.review.take import Take

IDLE_SECONDS = 2
IDLE_STEPS = 20
IDLE_SHARE = 0.01
LEAST_TOLERANCE = 0.001


def differs(values: Array, rest: Array, tolerance: float) -> Array:
    """Which steps have an element that is away from rest. NaN differs from every number."""
    wide = np.result_type(values, np.float64)
    with np.errstate(all="ignore"):
        is_near = (np.abs(values.astype(wide) - rest) <= tolerance) | (values == rest)
    is_near |= np.isnan(values) & np.isnan(rest)
    return ~is_near.all(axis=tuple(range(1, values.ndim)))


def bulk(rows: Array) -> Array:
    """Each element's lowest and highest value, less the outer 1%, so that a spike has no say."""
    ordered, counts = np.sort(rows, axis=0), np.isfinite(rows).sum(axis=0)
    outer = np.where(counts > 4, -(-counts // 100), 0)
    return np.take_along_axis(ordered, np.stack([outer, counts - 1 - outer]), axis=0)


def widest_range(rows: Array) -> float:
    """Of any element, NaN aside."""
    return float(np.fmax.reduce(np.fmax.reduce(rows) - np.fmin.reduce(rows), initial=0))


def reach(take: Take, name: str) -> float:
    """The range of the element that moves most."""
    return widest_range(np.concatenate([bulk(rows) for rows in take.vectors(name)]))


def idle(take: Take) -> Iterator[Problem]:
    name, least = take.roles.motion, take.steps_in(IDLE_SECONDS, IDLE_STEPS)
    if name is None or take.length < least:
        return
    # With no rate, this may be a simulation in which holding still is the task.
    tolerance = float(f"{max(IDLE_SHARE * reach(take, name), LEAST_TOLERANCE):.1g}")
    tolerance = tolerance if take.rate else 0
    head = _leading(~_away(take, name, 0, tolerance))
    tail = _leading(~_away(take, name, take.length - 1, tolerance)[::-1])
    rests = {"at the start": (0, head), "at the end": (take.length - tail, take.length)}
    if take.length in (head, tail):
        rests = {"throughout": (0, take.length)}
    for when, (start, stop) in rests.items():
        if stop - start >= least:
            detail = f"stays within {tolerance:g} for {take.duration(stop - start)} {when}"
            yield take.problem("idle", detail, name, (start, stop))


def _away(take: Take, name: str, step: int, tolerance: float) -> Array:
    rest = take.vector(name, step)
    return take.each_step(name, lambda rows: differs(rows, rest, tolerance))


def _leading(is_true: Array) -> int:
    return int(np.argmin(np.append(is_true, False)))

"""The rules that compare an episode with the store's others."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial

import numpy as np

from diskreplay.batch import Array
from diskreplay.review.motion import bulk, reach
from diskreplay.review.problem import Problem, stretches
from diskreplay.review.take import Take
from diskreplay.schema.field import varies

OUTLIER_RANGES = 5
LEAST_RANGE_SHARE = 0.2
SWITCH_LIMIT = 1.1  # A gripper that seldom closes goes from one of -1, 0 and 1 to another.
SHORT_SHARE = 0.25
DUPLICATE_STEPS = 5


class Ranges:
    """Where the elements of each signal usually lie, going by a sample of episodes."""

    def __init__(self, sample: Iterable[Take]) -> None:
        ends: dict[str, list[Array]] = {}
        for take in sample:
            with suppress(KeyError):  # A writer has removed it.
                for name in take.roles.signals:
                    ends.setdefault(name, []).append(bulk(next(take.vectors(name))))
        self._usual = {name: _usual(np.stack(found)) for name, found in ends.items()}

    def outliers(self, take: Take) -> Iterator[Problem]:
        for name, (low, high) in self._usual.items():
            excess = take.each_step(name, partial(self._worst, name))
            for start, stop in stretches(excess > OUTLIER_RANGES):
                values = take.vector(name, start)
                at = int(self._excess(name, np.where(np.isinf(values), np.nan, values)).argmax())
                detail = f"element {at} is {values[at]:.4g}, "
                detail += f"but usually lies from {low[at]:.4g} to {high[at]:.4g}"
                yield take.problem("outlier", detail, name, (start, stop))

    def _worst(self, name: str, rows: Array) -> Array:
        return np.fmax.reduce(self._excess(name, rows), axis=1)

    def _excess(self, name: str, values: Array) -> Array:
        """How many ranges lie between each value and its element's range."""
        low, high = self._usual[name]
        # A joint that mostly rests may still move as the others do.
        widths = np.fmax(high - low, LEAST_RANGE_SHARE * np.fmax.reduce(high - low))
        with np.errstate(all="ignore"):
            excess = np.maximum(low - values, values - high) / np.where(widths > 0, widths, np.nan)
        is_switched = (high - low < widths) & (np.abs(values) <= SWITCH_LIMIT)
        return np.where(is_switched, 0, np.fmax(excess, 0))


def _usual(ends: Array) -> tuple[Array, Array]:
    """From each episode's lows and highs, less those of the outer tenth of the episodes."""
    counts = np.isfinite(ends[:, 0]).sum(axis=0, keepdims=True)
    outer = np.where(counts > 2, -(-counts // 10), 0)
    low = np.take_along_axis(np.sort(ends[:, 0], axis=0), outer, axis=0)
    high = np.take_along_axis(np.sort(ends[:, 1], axis=0), counts - 1 - outer, axis=0)
    return low[0], high[0]


def fingerprint(take: Take) -> bytes | None:
    """None if an equal episode would be no surprise, as in a small world of whole numbers."""
    roles, digest = take.roles, hashlib.sha256()
    names = roles.signals
    if all(name.startswith("action") for name in names):
        names = names + roles.cameras
    if not names or take.length < DUPLICATE_STEPS:
        return None
    if names == roles.signals and not any(reach(take, name) for name in names):
        return None
    has_action = "action" in roles.fields and not varies(roles.fields["action"])
    for name in sorted({*names, *["action"] * has_action}):
        for piece in take.pieces(name):
            digest.update(piece.tobytes())
    return digest.digest()


def short(take: Take, median: float) -> Iterator[Problem]:
    """Without a rate, this may be a game, in which an episode that terminates soon is no fault."""
    is_natural = take.episode.ended == "terminated" and not take.rate
    is_finished = take.episode.ended != "open"
    if take.length < SHORT_SHARE * median and is_finished and not is_natural:
        detail = f"has {take.duration(take.length)}, where the median is {median:,.0f} steps"
        yield take.problem("short", detail)

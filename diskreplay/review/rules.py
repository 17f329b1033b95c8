"""The rules that need only the episode itself."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.reading.source import facts_of, narrow
from diskreplay.review.cameras import frozen
from diskreplay.review.motion import idle
from diskreplay.review.problem import MOST_STRETCHES, Problem, stretches
from diskreplay.review.take import Roles, Take
from diskreplay.sampling.scope import Subset
from diskreplay.store import interruptions
from diskreplay.view import store_of

GAP_PERIODS = 1.75  # One dropped step makes 2, and a clock's jitter seldom gets this far.


def problems_of(source: Any, episode_id: int) -> list[Problem]:
    """Those of one episode of a buffer or a view, by step. Raises `KeyError` if it is gone."""
    episode = source.episodes.get(episode_id, fields=[])
    alone = narrow(source, Subset(None, np.array([episode_id], np.int64), ()), seed=0)
    take = Take(source, episode, Roles(source), facts_of(alone))
    found = own_problems(take, store_of(source).interrupted_episodes())
    return sorted(found, key=lambda problem: problem.step)


def own_problems(take: Take, left_open: Collection[int]) -> list[Problem]:
    return [*_nans(take), *frozen(take), *_gaps(take), *idle(take), *_interrupted(take, left_open)]


def _nans(take: Take) -> Iterator[Problem]:
    names = [name for name, field in take.roles.fields.items() if field.dtype.kind in "fc"]
    bad = {name: _not_finite(take, name) for name in names}
    for name in names:
        is_bad = bad[name].copy()
        if name.startswith("next_obs") and name.removeprefix("next_") in bad:
            is_bad[:-1] &= ~bad[name.removeprefix("next_")][1:]  # That is the same value.
        for start, stop in stretches(is_bad):
            detail = f"NaN or infinity in {take.duration(int(is_bad[start:stop].sum()))}"
            yield take.problem("nan", detail, name, (start, stop))


def _not_finite(take: Take, name: str) -> Array:
    """A depth camera gives NaN where it has no reading, so only a picture of NaN counts."""
    is_depth = "depth" in name and name.removeprefix("next_") in take.roles.cameras
    test = np.all if is_depth else np.any
    flat = (piece.reshape(len(piece), -1) for piece in take.pieces(name))
    return np.concatenate([test(~np.isfinite(rows), axis=1) for rows in flat])


def _gaps(take: Take) -> Iterator[Problem]:
    for name in take.roles.clocks:
        jumps = np.diff(take.each_step(name, np.ravel))
        if not (jumps > 0).any():
            continue
        period = float(np.quantile(jumps[jumps > 0], 0.5, method="lower"))
        is_gap = jumps > GAP_PERIODS * period
        if not take.rate and is_gap.mean() > 0.1:  # These steps keep no rate.
            is_gap[:] = False
        for at in np.flatnonzero(is_gap | (jumps < 0))[:MOST_STRETCHES].tolist():
            detail = f"jumps by {jumps[at]:.4g}, where a step usually takes {period:.4g}"
            yield take.problem("gap", detail, name, (at + 1, at + 2))


def _interrupted(take: Take, left_open: Collection[int]) -> Iterator[Problem]:
    metadata, last = take.episode.metadata, (take.length - 1, take.length)
    if take.episode.id in left_open:
        yield take.problem("interrupted", "a crash left it open", span=last)
    elif isinstance(metadata, dict) and metadata.get(interruptions.KEY) is True:
        yield take.problem("interrupted", "a crash cut it short", span=last)

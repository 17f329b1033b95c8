"""Where the episodes of a flat table end."""

import shlex
from collections.abc import Mapping

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.formats.job import Job
from diskreplay.formats.names import FIRST_ROWS, LAST_ROWS
from diskreplay.formats.recording import Columns, as_flags
from diskreplay.formats.rows import Column

_CLOCKS = ("step", "t", "timestep", "time_step", "frame_index")
_LENGTHS = ("episode_lengths", "traj_lengths")
_PROBED_ROWS, _PROBED_VALUES = 20_000, 256


def take_listed(columns: dict[str, Column]) -> Array | None:
    """The cumulative ends, if a column lists them or the lengths. It is taken out."""
    for name in ("episode_ends", *_LENGTHS):
        if name in columns and columns[name].shape:
            listed = columns.pop(name).whole()
            return np.cumsum(listed) if name in _LENGTHS else listed
    return None


def clocks(columns: Mapping[str, Column]) -> list[str]:
    """Those that count an episode's steps."""
    return [name for name in columns if name.lower() in _CLOCKS]


def checked(ends: Array, rows: int) -> Array:
    """Cumulative and exclusive ends, as a file lists them."""
    if ends.ndim != 1 or ends.dtype.kind not in "iu":
        raise UsageError("episode_ends must be a list of whole numbers")
    ends = ends.astype(np.int64)
    if (np.diff(ends, prepend=0) < 0).any() or (len(ends) and ends[-1] > rows):
        raise UsageError(f"episode_ends must rise, and stay within the {rows:,} rows")
    return ends


def named(columns: Mapping[str, Column], job: Job) -> Array:
    """For each row, whether a column of `--ends-at` is set there."""
    if unknown := [name for name in job.ends_at if name not in columns]:
        raise UsageError(f"--ends-at: there is no {unknown[0]!r} among {', '.join(columns)}")
    return np.logical_or.reduce([as_flags(name, columns[name].whole()) for name in job.ends_at])


def marked(marker: str, values: Array) -> Array:
    """For each row, whether one of the `MARKERS` ends an episode there."""
    if marker in LAST_ROWS:
        return as_flags(marker, values)
    if marker in FIRST_ROWS:
        return np.append(as_flags(marker, values)[1:], False)
    if marker == "step_type":  # As in dm_env, where 0 is a reset.
        return np.append(~as_flags(marker, values)[1:], False)
    if values.size != len(values):
        raise UsageError(f"{marker!r} must hold one label a step")
    labels = values.reshape(len(values))
    last = np.append(labels[1:] != labels[:-1], False)
    if len(np.unique(labels)) != last.sum() + 1:
        raise UsageError(f"the rows of an episode are not together; sort by {marker!r} and time")
    return last


def restarted(name: str, clock: Array, job: Job) -> Array | None:
    """The rows after which a count of steps starts again, if it only ever rises in between."""
    if clock.ndim != 1 or clock.dtype.kind not in "iuf":
        return None
    restarts, falls = clock[1:] == clock.min(), clock[1:] < clock[:-1]
    if not falls.any() or not (restarts | (clock[1:] > clock[:-1])).all():
        return None
    job.note(f"{name!r} restarts, so each restart is taken to begin an episode")
    return np.append(restarts, False)


def flagged(
    flags: Columns, sources: Mapping[str, str], rows: int, seen: Column | None, job: Job
) -> Array:
    """The rows with a flag. Terminals that mark a goal and no reset give way to a time limit."""
    last = np.logical_or.reduce([np.zeros(rows, bool), *flags.values()])
    terminated = flags.get("terminated", np.zeros(rows, bool))
    repeats = int((terminated[1:] & terminated[:-1]).sum())
    is_common = repeats >= terminated.sum() / 3
    if repeats >= 3 and not last.all() and (is_common or _runs_on(seen, terminated)):
        column = sources["terminated"]
        doubt = (
            f"{column!r} is set on {repeats:,} rows that follow another such row, so it may "
            "mark a goal and no reset"
        )
        if job.episode_length:
            job.note(f"{doubt}; it ends no episode, and is kept as source_{column}")
            flags |= {f"source_{column}": terminated, "terminated": np.zeros(rows, bool)}
            return flags.get("truncated", np.zeros(rows, bool))
        way = "--episode-length with the time limit"
        if np.any(flags.get("truncated", False)):
            way = f"--ends-at {shlex.quote(sources['truncated'])}"
        if is_common:
            raise UsageError(f"{doubt}; pass {way}")
        job.warn(f"{doubt}; it is taken to end episodes, unless you pass {way}")
    job.count("episodes of one step, where a flag follows a flag", repeats)
    return last


def settled(last: Array, flags: Columns, sources: Mapping[str, str], job: Job) -> Array:
    """The ends, with any time limit. `flags` gains it too, and a copy of any that disagrees."""
    if job.episode_length:
        timed_out = _with_time_limit(last, job.episode_length)
        if not timed_out.any():
            job.count("tables in which no episode reaches --episode-length")
        flags.setdefault("terminated", np.zeros(len(last), bool))
        flags["truncated"] = flags.get("truncated", False) | (timed_out & ~last)
        last = last | timed_out
    last = np.append(last[:-1], True)
    for name, column in sources.items():
        if (flags[name] & ~last).any():
            flags[f"source_{column}"] = flags[name]
            job.note(f"{column!r} is also set inside episodes; source_{column} keeps it as is")
    return np.flatnonzero(last) + 1


def doubt_order(name: str, clock: Array, ends: Array, job: Job) -> None:
    """A count of steps that falls inside an episode shows an unmarked reset, or sorted rows."""
    if clock.ndim == 1 and clock.dtype.kind in "iuf":
        falls = np.setdiff1d(np.flatnonzero(clock[1:] < clock[:-1]) + 1, ends)
        if len(falls):
            job.warn(
                f"{name!r} falls inside an episode, so the rows may be out of order, "
                "or a reset may be unmarked"
            )


def _runs_on(seen: Column | None, flagged: Array) -> bool:
    """Whether observations change smoothly, and no more after a flag than elsewhere."""
    if seen is None or seen.read(0, 1).size > _PROBED_VALUES:
        return False
    values = seen.read(0, min(len(flagged), _PROBED_ROWS))
    after = flagged[: len(values) - 1]
    if values.dtype.kind != "f" or after.all() or not after.any():
        return False
    values = values.reshape(len(values), -1)
    with np.errstate(all="ignore"):
        moves = np.abs(np.diff(values, axis=0) / (values.std(axis=0) + 1e-12)).max(axis=1)
        return bool(np.median(moves[after]) <= min(2 * np.median(moves[~after]), 0.5))


def _with_time_limit(last: Array, limit: int) -> Array:
    """The rows where an episode that has not ended reaches `limit` steps."""
    rows = np.arange(len(last))
    starts = np.maximum.accumulate(np.where(np.append(True, last[:-1]), rows, 0))
    return (rows - starts + 1) % limit == 0

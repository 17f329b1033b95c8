"""Where the episodes end in a table that holds them all, one after another."""

from collections.abc import Callable, Collection

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.formats.job import Job
from diskreplay.formats.recording import Columns, as_flags

_LAST_ROWS = ("episode_terminals", "is_last")
_FIRST_ROWS = ("episode_starts", "is_first")
_LABELS = ("episode_id", "episode_index", "episode", "eps_id")
MARKERS = (*_LAST_ROWS, *_FIRST_ROWS, *_LABELS)


def marker_among(names: Collection[str]) -> str:
    """The column that is there to mark episodes, or "" if none is."""
    return next((name for name in MARKERS if name in names), "")


def checked_ends(ends: Array, rows: int) -> Array:
    """Cumulative and exclusive ends, as a file lists them."""
    if ends.ndim != 1 or ends.dtype.kind not in "iu":
        raise UsageError("episode_ends must be a list of whole numbers")
    ends = ends.astype(np.int64)
    if (np.diff(ends, prepend=0) < 0).any() or (len(ends) and ends[-1] > rows):
        raise UsageError(f"episode_ends must rise, and stay within the {rows:,} rows")
    return ends


def marked_ends(names: Collection[str], read: Callable[[str], Array], job: Job) -> Array | None:
    """For each row, whether a column made for the purpose ends an episode there."""
    if job.ends_at:
        if unknown := [name for name in job.ends_at if name not in names]:
            raise UsageError(f"--ends-at: there is no {unknown[0]!r} among {', '.join(names)}")
        return np.logical_or.reduce([as_flags(name, read(name)) for name in job.ends_at])
    if not (name := marker_among(names)):
        return None
    values = read(name)
    if name in _LAST_ROWS:
        return as_flags(name, values)
    if name in _FIRST_ROWS:
        return np.append(as_flags(name, values)[1:], False)
    labels = values.reshape(len(values))
    last = np.append(labels[1:] != labels[:-1], False)
    if len(np.unique(labels)) != last.sum() + 1:
        raise UsageError(f"the rows of an episode are not together; sort them by {name!r} and time")
    return last


def flagged_ends(flags: Columns, rows: int, sources: list[str], job: Job) -> Array:
    """The rows with a flag, unless the flags look like something other than endings."""
    last = np.logical_or.reduce([np.zeros(rows, bool), *flags.values()])
    terminated = flags.get("terminated", np.zeros(rows, bool))
    repeats = int((terminated[1:] & terminated[:-1]).sum())
    if repeats >= max(3, terminated.sum() / 3) and not last.all():
        raise UsageError(
            f"{sources[0]!r} is set on {repeats:,} rows that follow another such row, so it may "
            "mark a goal and no reset; name the columns that end an episode, as in "
            + " or ".join(f"--ends-at {name}" for name in sources[::-1])
        )
    job.count("episodes of one step, where a flag follows a flag", repeats)
    return last


def with_time_limit(last: Array, limit: int) -> Array:
    """The rows where an episode that has not ended reaches `limit` steps."""
    rows = np.arange(len(last))
    starts = np.maximum.accumulate(np.where(np.append(True, last[:-1]), rows, 0))
    return (rows - starts + 1) % limit == 0

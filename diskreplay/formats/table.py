"""Flat tables, which keep all episodes in one array a field, and where their episodes end."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.formats import limits
from diskreplay.formats.containers.text import parse_json
from diskreplay.formats.job import Job
from diskreplay.formats.recording import FLAGS, Columns, Recording, as_flags, split_observations
from diskreplay.formats.rows import Column, Window
from diskreplay.schema.nesting import is_under

_SPELLINGS = {
    "obs": ("observations", "observation"),
    "next_obs": ("next_observations", "next_observation", "new_obs"),
    "action": ("actions", "acts"),
    "reward": ("rewards", "rews"),
    "terminated": (
        "terminals",
        "terminations",
        "terminateds",
        "terminal",
        "is_terminal",
        "dones",
        "done",
    ),
    "truncated": ("timeouts", "truncations", "truncateds", "timeout"),
    "info": ("infos",),
}
_MAX_FACT_VALUES = 4096
_LAST_ROWS = ("episode_terminals", "is_last")
_FIRST_ROWS = ("episode_starts", "is_first")
_LABELS = ("episode_id", "episode_index", "episode", "eps_id")
MARKERS = (*_LAST_ROWS, *_FIRST_ROWS, *_LABELS)


def usual_names(columns: Collection[str]) -> dict[str, str]:
    """Our name for each column. Of two spellings of one thing, the likelier one gets it."""
    tops = {name.partition("/")[0] for name in columns}
    renames = {}
    for usual, spellings in _SPELLINGS.items():
        if found := next((name for name in (usual, *spellings) if name in tops), None):
            renames[found] = usual
    parts = {name: name.partition("/") for name in columns}
    return {
        name: renames.get(top, top) + slash + rest for name, (top, slash, rest) in parts.items()
    }


@dataclass
class FlatTable:
    """A file's columns, and what else it says.

    Attributes:
        ends: the column that lists where episodes end, if there is one.
        episode_metadata: a column of JSON text, with a row for each episode.
        facts: about the whole dataset. They go to the first episode's metadata.
        is_episode: whether rows with no boundary among them are one episode.
        missing: for columns with holes, which rows are lost.
    """

    label: str
    columns: Mapping[str, Column]
    names: Mapping[str, str]
    ends: Column | None = None
    episode_metadata: Column | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    is_episode: bool = True
    missing: Mapping[str, Array] = field(default_factory=dict)

    def episodes(self, job: Job) -> Iterator[Recording]:
        chosen = {c: name for c in self.columns if (name := job.choose(c, self.names[c]))}
        if not job.declared and self.ends is None and not job.ends_at:
            chosen.pop(_marker_among(self.columns), None)
        limits.check_rows(rows := self._row_count(chosen))
        chosen = self._per_step(chosen, rows, job)
        ends, flags = self._find_ends(rows, chosen, job)
        job.total = job.total or len(ends)
        longer = [n for c, n in chosen.items() if self.columns[c].shape[0] > rows]
        if longer and len(ends) > 1:
            raise UsageError(f"{longer[0]!r} has a row too many for {len(ends):,} episodes")
        readers = {n: Window(self.columns[c]) for c, n in chosen.items() if n not in flags}
        texts = self.episode_metadata and Window(self.episode_metadata)
        starts = np.append(0, ends)[:-1]
        for number in self._complete(starts, ends, chosen, job):
            start, stop = int(starts[number]), int(ends[number])
            columns = {n: reader.rows(start, stop + (n in longer)) for n, reader in readers.items()}
            columns |= {name: values[start:stop] for name, values in flags.items()}
            for name in longer:
                columns |= split_observations(name, columns[name])
            episode = Recording(f"{self.label}, episode {number}", columns)
            if texts:
                episode.metadata = parse_json(texts.read(number, number + 1)[0], "episode metadata")
            if self.facts:
                episode.add_facts(dataset=self.facts)
                self.facts = {}
            yield episode

    def _row_count(self, chosen: Mapping[str, str]) -> int:
        """That of the actions, or else of the field that is likeliest to have a row a step."""
        sized = {
            name: self.columns[c].shape[0] for c, name in chosen.items() if self.columns[c].shape
        }
        for top in ("action", "reward", "terminated", "obs"):
            if counts := [count for name, count in sized.items() if is_under(name, top)]:
                return counts[0]
        return max(sized.values(), default=0)

    def _per_step(self, chosen: Mapping[str, str], rows: int, job: Job) -> dict[str, str]:
        """Sets aside what has no row a step. Of that, the small things are kept as facts."""
        kept, has_next = {}, "next_obs" in _tops(chosen)
        for column, name in chosen.items():
            source: Any = self.columns[column]
            has_final = is_under(name, "obs") and not has_next and source.shape[:1] == (rows + 1,)
            is_fact = is_under(name, "metadata") and not job.declared
            if not is_fact and (source.shape[:1] == (rows,) or has_final):
                kept[column] = name
            elif source.shape and (job.declared or name.partition("/")[0] in _SPELLINGS):
                raise UsageError(
                    f"{column!r} has {source.shape[0]:,} rows where {rows:,} are due; "
                    f"pass --exclude {column} to import without it"
                )
            elif math.prod(source.shape) <= _MAX_FACT_VALUES:
                self.facts[column] = source.value()
                if source.shape and not is_fact:
                    job.note(f"{column!r} does not have a row a step, so it is kept as metadata")
            else:
                job.note(f"{column!r} is left out: it does not have a row a step")
        return kept

    def _find_ends(self, rows: int, chosen: Mapping[str, str], job: Job) -> tuple[Array, Columns]:
        """Where the episodes end, and the flag columns made to agree with that."""
        if (self.ends or job.declared) and (job.ends_at or job.episode_length):
            raise UsageError("it lists its episodes; leave out --ends-at and --episode-length")
        if not rows:
            return np.zeros(0, np.int64), {}
        sources = {
            name: column for flag in FLAGS for column, name in chosen.items() if name == flag
        }
        flags = {name: as_flags(c, self.columns[c].read()) for name, c in sources.items()}
        if sources.get("terminated") in ("done", "dones") and "truncated" in flags:
            flags["terminated"] = flags["terminated"] & ~flags["truncated"]  # Done is either.
        if self.ends is not None:
            ends = _checked_ends(self.ends.read(), rows)
            job.count("rows after the last episode left out", rows - ends.max(initial=0))
            return ends, flags
        stepwise = [name for name, column in self.columns.items() if column.shape[:1] == (rows,)]
        last = _marked_ends(stepwise, lambda name: self.columns[name].read(), job)
        if last is None:
            last = _flagged_ends(flags, rows, list(sources.values()), job)
            if not (job.episode_length or "next_obs" in _tops(chosen) or "truncated" in flags):
                self._doubt_time_limits(last, job)
        elif "terminated" in flags and "truncated" not in flags and not job.declared:
            flags["truncated"] = last & ~flags["terminated"]
        return _settled(last, flags, sources, job), flags

    def _doubt_time_limits(self, last: Array, job: Job) -> None:
        way = "if episodes were cut at a time limit, pass --episode-length with it"
        if last.any():
            job.note(f"the source marks no time-outs; {way}")
        elif self.is_episode:
            job.note(f"nothing marks an episode's end, so a file is one episode; {way}")
        else:
            raise UsageError(
                f"nothing marks an episode's end in the {len(last):,} rows; pass "
                "--episode-length with the time limit, or --ends-at with a column that does"
            )

    def _complete(
        self, starts: Array, ends: Array, chosen: Mapping[str, str], job: Job
    ) -> list[int]:
        """The episodes that have all their rows, known before any is read."""
        whole = np.ones(len(ends), bool)
        for column in chosen:
            if column in self.missing and len(ends):
                lost = np.append(0, np.cumsum(self.missing[column]))
                holed = lost[ends] > lost[starts]
                if (holed & whole).any():
                    problem = (
                        f"{column!r} lacks chunks in {holed.sum():,} of {len(ends):,} episodes, "
                        f"the first at row {np.argmax(self.missing[column]):,}"
                    )
                    job.incomplete(problem, column, int((holed & whole).sum()))
                whole &= ~holed
        return np.flatnonzero(whole).tolist()


def _tops(chosen: Mapping[str, str]) -> set[str]:
    return {name.partition("/")[0] for name in chosen.values()}


def _settled(last: Array, flags: Columns, sources: Mapping[str, str], job: Job) -> Array:
    """The ends, with any time limit. `flags` gains it too, and a copy of any that disagrees."""
    if job.episode_length:
        timed_out = _with_time_limit(last, job.episode_length)
        flags.setdefault("terminated", np.zeros(len(last), bool))
        flags["truncated"] = flags.get("truncated", False) | (timed_out & ~last)
        last = last | timed_out
    last = np.append(last[:-1], True)
    for name, column in sources.items():
        if (flags[name] & ~last).any():
            flags[f"source_{column}"] = flags[name]
            job.note(f"{column!r} is also set inside episodes; source_{column} keeps it as is")
    return np.flatnonzero(last) + 1


def _marker_among(names: Collection[str]) -> str:
    """The column that is there to mark episodes, or "" if none is."""
    return next((name for name in MARKERS if name in names), "")


def _checked_ends(ends: Array, rows: int) -> Array:
    """Cumulative and exclusive ends, as a file lists them."""
    if ends.ndim != 1 or ends.dtype.kind not in "iu":
        raise UsageError("episode_ends must be a list of whole numbers")
    ends = ends.astype(np.int64)
    if (np.diff(ends, prepend=0) < 0).any() or (len(ends) and ends[-1] > rows):
        raise UsageError(f"episode_ends must rise, and stay within the {rows:,} rows")
    return ends


def _marked_ends(names: Collection[str], read: Callable[[str], Array], job: Job) -> Array | None:
    """For each row, whether a column made for the purpose ends an episode there."""
    if job.ends_at:
        if unknown := [name for name in job.ends_at if name not in names]:
            raise UsageError(f"--ends-at: there is no {unknown[0]!r} among {', '.join(names)}")
        return np.logical_or.reduce([as_flags(name, read(name)) for name in job.ends_at])
    if not (name := _marker_among(names)):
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


def _flagged_ends(flags: Columns, rows: int, sources: list[str], job: Job) -> Array:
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


def _with_time_limit(last: Array, limit: int) -> Array:
    """The rows where an episode that has not ended reaches `limit` steps."""
    rows = np.arange(len(last))
    starts = np.maximum.accumulate(np.where(np.append(True, last[:-1]), rows, 0))
    return (rows - starts + 1) % limit == 0

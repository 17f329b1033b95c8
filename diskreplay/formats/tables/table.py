"""Tables, which keep one or more episodes in an array a field."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.formats import limits
from diskreplay.formats.containers import pictures
from diskreplay.formats.containers.text import parse_json, plain
from diskreplay.formats.job import Job
from diskreplay.formats.names import MARKERS, SPELLINGS, top, way_without
from diskreplay.formats.recording import (
    FLAGS,
    Columns,
    Recording,
    as_flags,
    chosen,
    ending_flags,
    split_observations,
)
from diskreplay.formats.rows import Column, ReadAhead, Values
from diskreplay.formats.tables import endings
from diskreplay.schema.nesting import is_under


class _Extent(Enum):
    """What a column has a row for."""

    STEP = auto()
    STEP_AND_FINAL = auto()
    EPISODE = auto()
    NOTHING = auto()


@dataclass
class FlatTable:
    """Columns, and what else their file says.

    Attributes:
        names: the usual field for each column.
        ends: where episodes end, if the file lists that.
        episode_metadata: a column of JSON text, with a row for each episode.
        facts: about the whole dataset. They go to the first episode's metadata.
        is_episode: whether rows with flags that are never set are one episode.
        missing: for columns with holes, which rows are lost.
        metadata: for each of its episodes.
        is_part: whether it is one file or group among others.
        is_whole: whether it is one episode, whatever its flags say.
        has_finals: whether columns may have a further row for each episode.
        ending: terminated and truncated, where no column has them.
        stepwise: columns that other parts show to have a row a step, with their usual fields.
        constant: columns that have no row a step, even if their length suggests it.
    """

    label: str
    columns: dict[str, Any]
    names: dict[str, str]
    ends: Array | None = None
    episode_metadata: Column | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    is_episode: bool = True
    missing: dict[str, Array] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    is_part: bool = False
    is_whole: bool = False
    has_finals: bool = True
    ending: tuple[bool, bool] | None = None
    stepwise: Mapping[str, str] = field(default_factory=dict)
    constant: Collection[str] = ()

    def episodes(self, job: Job) -> Iterator[Recording]:
        wanted = {c: name for c in self.columns if (name := job.choose(c, self.names[c]))}
        if not self.is_part:
            job.require_options_matched()
        if "done" in job.map.values() and "terminated" not in wanted.values():
            wanted = {c: "terminated" if name == "done" else name for c, name in wanted.items()}
        limits.check_rows(rows := self.row_count(job))
        ends, flags = self._find_ends(rows, wanted, job)
        if not len(ends):
            job.count("episodes without a step, left out", self.is_part)
            return
        if not self.is_part:
            job.total = len(ends)
        if (extents := self._extents(wanted, rows, ends, job)) is None:
            return
        self._set_aside(extents, job)
        reader = _Reader(self, wanted, extents, flags, job)
        starts = np.append(0, ends)[:-1]
        for number in self._complete(starts, ends, wanted, job):
            label = self.label if self.is_part else f"{self.label}, episode {number}"
            episode = reader.episode(label, number, int(starts[number]), int(ends[number]))
            if self.facts:
                episode.add_facts(dataset=self.facts)
                self.facts = {}
            yield episode

    def row_count(self, job: Job) -> int:
        """That of the actions, or else of the field that is likeliest to have a row a step."""
        sized = {
            name: column.shape[0]
            for c, column in self.columns.items()
            if column.shape and c not in self.constant and (name := job.choose(c, self.names[c]))
        }
        for first in ("action", "reward", "terminated", "obs"):
            if counts := [count for name, count in sized.items() if is_under(name, first)]:
                return counts[0]
        most = max(sized.values(), default=0)
        return most - (most > 2 and most - 1 in sized.values())  # The longer have a final row.

    def _find_ends(self, rows: int, wanted: dict[str, str], job: Job) -> tuple[Array, Columns]:
        """Where the episodes end, and the flag columns made to agree with that."""
        if (self.ends is not None or job.declared) and (job.ends_at or job.episode_length):
            raise UsageError("it lists its episodes; leave out --ends-at and --episode-length")
        if not rows:
            return np.zeros(0, np.int64), {}
        even = {c: column for c, column in self.columns.items() if column.shape[:1] == (rows,)}
        sources = {n: c for flag in FLAGS for c, n in wanted.items() if n == flag and c in even}
        flags = {name: as_flags(c, even[c].whole()) for name, c in sources.items()}
        is_done = sources.get("terminated", "").lower() in ("done", "dones")
        if is_done and "truncated" in flags:
            flags["terminated"] = flags["terminated"] & ~flags["truncated"]  # Done is either.
        if self.ends is not None:
            lengths = [self.columns[c].shape[:1] for c, n in wanted.items() if top(n) in SPELLINGS]
            ends = endings.checked(self.ends, max([(rows,), *lengths])[0])
            job.count("rows after the last episode left out", max(rows - ends.max(initial=0), 0))
            if 2 * ends.max(initial=0) < rows:
                job.warn(f"most rows of {self.label} come after its last episode, and are left out")
            return ends, flags
        if (last := self._marked_ends(even, rows, wanted, flags, job)) is None:
            seen = next((even.get(c) for c, name in wanted.items() if is_under(name, "obs")), None)
            last = endings.flagged(flags, sources, rows, seen, job)
            self._doubt_time_limits(last, flags, wanted, job)
        elif "terminated" in flags and "truncated" not in flags and not job.declared:
            flags["truncated"] = last & ~flags["terminated"]
            if is_done:
                job.note("'done' does not tell a time-out apart, and counts as terminated")
        ends = endings.settled(last, flags, sources, job)
        for clock in () if job.declared else endings.clocks(even):
            endings.doubt_order(clock, even[clock].whole(), ends, job)
        return ends, flags

    def _marked_ends(
        self,
        even: Mapping[str, Column],
        rows: int,
        wanted: dict[str, str],
        flags: Columns,
        job: Job,
    ) -> Array | None:
        """For each row, whether something other than the flags ends an episode there."""
        if job.ends_at:
            return endings.named(even, job)
        by_field = {c if job.declared else job.field_for(c, self.names[c]): c for c in even}
        if marker := next((name for name in MARKERS if name in by_field), None):
            if not job.declared:
                wanted.pop(by_field[marker], None)
            return endings.marked(marker, even[by_field[marker]].whole())
        if self.is_whole or (self.is_part and self._has_one_final(wanted, rows)):
            return np.arange(rows) == rows - 1
        is_unmarked = not (job.episode_length or job.declared or any(map(np.any, flags.values())))
        for clock in endings.clocks(even) if is_unmarked else ():
            if (last := endings.restarted(clock, even[clock].whole(), job)) is not None:
                return last
        return None

    def _has_one_final(self, wanted: Mapping[str, str], rows: int) -> bool:
        observed = [self.columns[c] for c, name in wanted.items() if is_under(name, "obs")]
        return any(column.shape[:1] == (rows + 1,) for column in observed)

    def _doubt_time_limits(
        self, last: Array, flags: Columns, wanted: Mapping[str, str], job: Job
    ) -> None:
        has_successors = "next_obs" in map(top, wanted.values())
        if job.episode_length or "truncated" in flags or has_successors:
            return
        if self._has_one_final(wanted, len(last)):
            return
        way = "if episodes were cut at a time limit, pass --episode-length with it"
        if last.any():
            job.note(f"the source marks no time-outs; {way}")
        elif self.is_part:
            job.note("nothing marks an episode's end, so each file or group is one episode")
        elif self.is_episode or not flags:
            job.note(f"nothing marks an episode's end, so a file is one episode; {way}")
        else:
            raise UsageError(
                f"nothing marks an episode's end in the {len(last):,} rows; pass "
                "--episode-length with the time limit"
            )

    def _extents(
        self, wanted: Mapping[str, str], rows: int, ends: Array, job: Job
    ) -> dict[str, _Extent] | None:
        """None if the table is incomplete, and to be skipped."""
        for column, usual in self.stepwise.items():
            if usual not in self.names.values() and job.choose(column, usual):
                job.incomplete(f"{self.label} has no {column!r}", column, len(ends))
                return None
        extents = {}
        for column, name in wanted.items():
            if extent := self._extent(column, name, rows, len(ends), job):
                extents[column] = extent
            elif self._tolerates(column, rows, ends, job):
                extents[column] = _Extent.STEP
            else:
                return None
        return extents

    def _extent(self, column: str, name: str, rows: int, count: int, job: Job) -> _Extent | None:
        """None if it should have a row a step, and has not."""
        shape = self.columns[column].shape
        if job.declared:
            return _Extent.STEP if shape[:1] == (rows,) else None
        if name in FLAGS and shape[:1] != (rows,) and math.prod(shape) == count:
            return _Extent.EPISODE
        if not shape or is_under(name, "metadata") or column in self.constant:
            return _Extent.NOTHING
        if shape[0] == rows:
            return _Extent.STEP
        is_transition = top(name) in ("action", "reward", "next_obs", *FLAGS)
        if shape[0] == rows + count and self.has_finals and not is_transition:
            return _Extent.STEP_AND_FINAL
        if column in self.stepwise or is_transition or name == "obs":
            return None
        if top(name) in SPELLINGS:  # Such as a camera's calibration, among the observations.
            is_near = rows / 2 < shape[0] < 2 * rows or abs(shape[0] - rows) <= 2
            if is_near or not self.is_part or not _is_small(self.columns[column]):
                return None
        return _Extent.EPISODE if shape[0] == count > 1 else _Extent.NOTHING

    def _tolerates(self, column: str, rows: int, ends: Array, job: Job) -> bool:
        """Whether to go on with a column of the wrong length. It takes `--complete-only`."""
        length = (self.columns[column].shape or (0,))[0]
        problem = f"{column!r} has {length:,} rows where {rows:,} are due"
        if self.ends is not None and not job.declared and length:
            job.incomplete(f"{problem}, as if its writer was interrupted", None, 0)
            return True
        if not self.is_part:
            raise UsageError(problem + way_without(column))
        problem = f"{self.label} has {length:,} rows of {column!r} where {rows:,} are due"
        job.incomplete(problem, column, len(ends))
        return False

    def _set_aside(self, extents: Mapping[str, _Extent], job: Job) -> None:
        """What has no row a step becomes metadata, if it is small."""
        aside = {c: self.columns[c] for c, extent in extents.items() if extent is _Extent.NOTHING}
        (self.metadata if self.is_part else self.facts).update(as_facts(aside, job))
        lost = sum(_values(column) for column in aside.values() if not _is_small(column))
        if 2 * lost > sum(_values(self.columns[column]) for column in extents):
            job.warn("most of the data does not have a row a step, and is left out")

    def _complete(
        self, starts: Array, ends: Array, wanted: Mapping[str, str], job: Job
    ) -> list[int]:
        """The episodes that have all their rows, known before any is read."""
        whole = np.ones(len(ends), bool)
        for column, name in wanted.items():
            if column in self.missing and len(self.missing[column]):
                lost = np.append(0, np.cumsum(self.missing[column]))
                holed = lost.take(ends, mode="clip") > lost.take(starts, mode="clip")
                if (holed & whole).any():
                    problem = (
                        f"{column!r} lacks chunks in {holed.sum():,} of {len(ends):,} episodes, "
                        f"the first at row {np.argmax(self.missing[column]):,}"
                    )
                    job.incomplete(problem, column, int((holed & whole).sum()))
                whole &= ~holed
            shape = self.columns[column].shape
            if self.ends is not None and top(name) in SPELLINGS and name not in FLAGS and shape:
                if (short := whole & (ends > shape[0])).any():
                    job.incomplete(f"{column!r} stops at row {shape[0]:,}", column, short.sum())
                whole &= ~short
        return np.flatnonzero(whole).tolist()


class _Reader:
    """Cuts a table's columns into episodes."""

    def __init__(
        self,
        table: FlatTable,
        wanted: Mapping[str, str],
        extents: Mapping[str, _Extent],
        flags: Columns,
        job: Job,
    ) -> None:
        self._table, self._flags, self._job = table, flags, job
        self._texts = table.episode_metadata and ReadAhead(table.episode_metadata)
        self._columns = {
            name: (column, extents[column], ReadAhead(table.columns[column]))
            for column, name in wanted.items()
            if name not in flags and extents[column] is not _Extent.NOTHING
        }
        observed = {e for n, (_, e, _) in self._columns.items() if top(n) in ("obs", "next_obs")}
        self._has_successors = observed == {_Extent.STEP_AND_FINAL}

    def episode(self, label: str, number: int, start: int, stop: int) -> Recording:
        episode, ending = Recording(label, {}, dict(self._table.metadata)), {}
        if self._texts:
            text = self._texts.read(number, number + 1)[0]
            episode.metadata = parse_json(text, "episode metadata")
        for name, (column, extent, window) in self._columns.items():
            if extent is _Extent.STEP:
                episode.columns[name] = self._decoded(column, window.rows(start, stop))
            elif extent is _Extent.STEP_AND_FINAL:
                rows = self._decoded(column, window.rows(start + number, stop + number + 1))
                self._add_with_final(episode, name, rows)
            elif name in FLAGS:
                source = self._table.columns[column]
                flag = window.read(number, number + 1) if source.shape else [source.value()]
                ending[name] = bool(as_flags(column, np.asarray(flag))[0])
            else:
                self._keep(episode, "", column, window.read(number, number + 1))
        if self._table.ending:
            episode.columns |= chosen(ending_flags(stop - start, *self._table.ending), self._job)
        elif ending:
            is_terminal = ending.get("terminated", False)
            is_timed_out = ending.get("truncated", not is_terminal)
            episode.columns |= ending_flags(stop - start, is_terminal, is_timed_out)
        episode.columns |= {name: values[start:stop] for name, values in self._flags.items()}
        return episode

    def _add_with_final(self, episode: Recording, name: str, rows: Values) -> None:
        if is_under(name, "obs") and self._has_successors:
            episode.columns |= split_observations(name, rows)
        elif is_under(name, "info"):
            episode.columns[name] = rows[1:]
            self._keep(episode, "reset_info", name.removeprefix("info/"), rows[:1])
        else:
            episode.columns[name] = rows[:-1]
            self._job.note(f"{name!r} has a final row, which goes to the metadata as last_row")
            self._keep(episode, "last_row", name, rows[-1:])

    def _keep(self, episode: Recording, group: str, name: str, row: Values) -> None:
        if row.size > limits.MAX_FACT_VALUES:
            self._job.note(f"a row of {name!r} is left out: it is too large for metadata")
            return
        facts = {name: plain(np.asarray(row)[0])}
        episode.add_facts(**({group: (episode.fact(group) or {}) | facts} if group else facts))

    def _decoded(self, column: str, rows: Values) -> Values:
        if self._job.declared or not pictures.holds_images(rows):
            return rows
        if self._job.bgr:
            return pictures.reversed_channels(pictures.images(column, rows))
        self._job.note(
            f"{column!r} holds encoded images; if red and blue come out swapped, as when OpenCV "
            "was given RGB to encode, pass --bgr"
        )
        return pictures.images(column, rows)


def as_facts(columns: Mapping[str, Any], job: Job) -> dict[str, Any]:
    """Those that are small enough for metadata. The user hears of the others."""
    facts = {}
    for name, column in columns.items():
        if not _is_small(column):
            job.note(f"{name!r} is left out: it does not have a row a step, and is large")
            continue
        facts[name] = column.value()
        if column.shape and not is_under(name, "metadata"):
            job.note(f"{name!r} does not have a row a step, so it is kept as metadata")
    return facts


def _values(column: Column) -> int:
    return math.prod(column.shape)


def _is_small(column: Column) -> bool:
    return _values(column) <= limits.MAX_FACT_VALUES

"""What is left of one table of a paged index, whose commits or page files are damaged."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import NONSENSE, CorruptionError
from diskreplay.index.persistence import generation_of
from diskreplay.index.table import Table
from diskreplay.storage.commit import Commit

UNREADABLE = CorruptionError, *NONSENSE


class Remains(NamedTuple):
    """The last word on each position that there is any on. `is_whole` if none was lost."""

    positions: Array
    records: Array
    is_whole: bool


def remains_of(table: Table, commits: Sequence[Commit], moves_with_steps: bool) -> Remains:
    """`table` is empty, and gives the form. The commits are those of one chain, oldest first."""
    loose: list[tuple[Array, Array]] = []
    is_whole, era = True, None
    for commit in commits:
        before = era
        era = generation_of(commit, table.name), moves_with_steps and squeezed(commit)
        if before not in (None, era) or commit.has(f"{table.name}/kept"):  # Positions have moved.
            loose, is_whole = [], False
            table.reset(0)
        for read in (_follow_files, _changed, _added):
            try:
                loose = read(table, commit, loose)
            except UNREADABLE:
                is_whole = False
    contents, lost = table.directory.salvage(table.record_bytes << table.shift)
    within = np.arange(1 << table.shift)
    pages = [
        ((page << table.shift) + within, table.encoding.records_of(plain))
        for page, plain in contents
    ]
    parts = [(np.zeros(0, np.int64), table.data[:0]), *pages, *loose]
    positions, records = map(np.concatenate, zip(*parts, strict=True))
    last = last_of_each(positions)
    last = last[positions[last] >= commits[-1].header["index"].get("paged", {}).get(table.name, 0)]
    return Remains(positions[last], records[last], is_whole and not lost)


def last_of_each(ids: Array) -> Array:
    """Where each distinct id occurs last, in order of id."""
    order = ids.argsort(kind="stable")
    return order[np.append(np.diff(ids[order]) != 0, True)[: len(ids)]]


def squeezed(commit: Commit) -> int:
    """While this stays the same, so do the positions of steps."""
    counters = commit.header["index"]["counters"]
    return counters["added"] - counters["end"]


Loose = list[tuple[Array, Array]]


def _follow_files(table: Table, commit: Commit, loose: Loose) -> Loose:
    """A file has a later word than the commits before it."""
    directory = table.directory
    for group in set(directory.apply(commit)) & directory.files.keys():
        lo = group * directory.per_file << table.shift
        hi = lo + (directory.files[group].pages << table.shift)
        outside = [(at < lo) | (at >= hi) for at, _ in loose]
        loose = [(at[kept], each[kept]) for (at, each), kept in zip(loose, outside, strict=True)]
    return loose


def _changed(table: Table, commit: Commit, loose: Loose) -> Loose:
    records = table.encoding.records_in(commit, "changed")
    return [*loose, (table.encoding.changed_by(commit).reshape(len(records)), records)]


def _added(table: Table, commit: Commit, loose: Loose) -> Loose:
    records = table.encoding.records_in(commit, "added")
    count = commit.header["index"]["tables"].get(table.name, 0)
    return [*loose, (np.arange(count - len(records), count), records)]

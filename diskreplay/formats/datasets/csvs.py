"""CSV and TSV with a row a step: a file, or a folder of them. Numbered columns make vectors."""

import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.formats.containers import delimited
from diskreplay.formats.containers.cells import Cells
from diskreplay.formats.containers.folders import files_with, is_series, parts_of
from diskreplay.formats.job import Job
from diskreplay.formats.names import MARKERS, SPELLINGS, top, usual_name, usual_names
from diskreplay.formats.recording import Recording
from diskreplay.formats.rows import Column
from diskreplay.formats.tables.table import FlatTable

_SUFFIXES = (".csv", ".tsv", ".tab")
_STATES = {"state": "obs", "next_state": "next_obs"}
_NUMBERED = re.compile(r"(.*?[^\d_./\[])[_./]?\[?(\d{1,6})\]?")
_PART = re.compile(r"(next_obs(?:ervations?)?|obs(?:ervations?)?|actions?)[_.](.+)")


class _Held(Column):
    """A column in memory."""

    def __init__(self, values: Array) -> None:
        self._values, self.shape, self.item_bytes = values, values.shape, values.dtype.itemsize

    def read(self, start: int, stop: int) -> Array:
        return self._values[start:stop]


def matches(path: Path) -> bool:
    if path.is_dir():
        return is_series(files_with(path, _SUFFIXES))
    return path.suffix.lower() in _SUFFIXES


def read(path: Path, job: Job) -> Iterator[Recording]:
    """A folder's files are typed together, so that a column has one dtype in all of them."""
    files, given = parts_of(path, _SUFFIXES), {*job.map, *job.exclude, *job.ends_at}
    sheet = delimited.read(files, lambda heading: _key(heading, given), lambda n: _is_known(n, job))
    if sheet.skipped:
        job.note("the lines above the header are left out")
    columns = _columns(sheet, given, job)
    job.layout = "a row a step" if len(files) == 1 else f"{len(files):,} files with a row a step"
    job.total, start = len(files), 0
    for file, stop in zip(files, sheet.ends, strict=True):
        own = {name: _Held(values[start:stop]) for name, values in columns.items()}
        table, start = FlatTable(file.name, own, _field_names(own)), stop
        if len(files) > 1:
            table.is_part, table.metadata = True, {"file": str(file.relative_to(path))}
        for episode in table.episodes(job):
            _note_other_columns(episode, job)
            yield episode


def _note_other_columns(episode: Recording, job: Job) -> None:
    """A sheet often has remarks and sums beside the steps, or a misspelt heading."""
    for name in episode.columns:
        is_copy = name.startswith("source_")
        if not (top(name) in SPELLINGS or is_copy or name in (*job.map.values(), *job.ends_at)):
            job.note(
                f"the column {name!r} has no usual name, and is kept as a field; --map renames "
                f"it, and --exclude {shlex.quote(name)} leaves it out"
            )


def _key(heading: str, given: Collection[str] = ()) -> str:
    """A heading as a column's name. One that an option spells out stays as it is."""
    return heading if heading in given else re.sub(r"[\s-]+", "_", heading.casefold())


def _is_known(name: str, job: Job) -> bool:
    found = _PART.fullmatch(name) or _NUMBERED.fullmatch(name)
    stem = usual_name(found[1] if found else _key(name))
    return name in job.map or stem in (*SPELLINGS, *MARKERS)


def _field_names(columns: Collection[str]) -> dict[str, str]:
    """Without a column `obs`, that is `state`, or has parts such as `obs_x` and `obs_y`."""
    keys = {column: _key(column) for column in columns}
    usual = usual_names(keys.values())
    if not any(key.startswith("obs") for key in usual.values()):
        usual = {key: _STATES.get(key, name) for key, name in usual.items()}
    names, whole = {c: usual[key] for c, key in keys.items()}, set(map(top, usual.values()))
    for column, key in keys.items():
        if (found := _PART.fullmatch(key)) and (first := usual_name(found[1])) not in whole:
            names[column] = f"{first}/{found[2]}"
    return names


def _columns(sheet: delimited.Sheet, given: Collection[str], job: Job) -> dict[str, Array]:
    members = _members([name for name in sheet.columns if name not in given])
    members |= {name: [name] for name in sheet.columns if name in given}
    names, columns = _field_names(members), {}
    needed = {*job.ends_at, *MARKERS}
    wanted = [c for c in members if job.choose(c, names[c]) or c in needed]
    cells = Cells(sheet, [part for column in wanted for part in members[column]])
    for column in wanted:
        parts, field = members[column], job.field_for(column, names[column]) or column
        if parts != [column] and top(field) in SPELLINGS:
            vector = [cells.values(part, column, is_number=True) for part in parts]
            columns[column] = np.stack(vector, axis=1).astype(np.float64)
        elif parts != [column]:
            own = {part: cells.values(part, column, is_number=False) for part in parts}
            is_vector = all(v.ndim == 1 and v.dtype != object for v in own.values())
            columns |= {column: np.stack(list(own.values()), axis=1)} if is_vector else own
        elif cells.is_empty(column) and top(field) not in SPELLINGS:
            job.note(f"{column!r} is left out: it is empty")
        else:
            is_number = field in ("reward", "terminated", "truncated", "done")
            columns[column] = cells.values(column, column, is_number)
    return columns


def _members(headings: list[str]) -> dict[str, list[str]]:
    """For each column, the headings that make it: `obs` may be `obs_0`, `obs_1` and so on."""
    numbered: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for found in filter(None, map(_NUMBERED.fullmatch, headings)):
        numbered[found[1]].append((int(found[2]), found[0]))
    vectors = {}
    for stem, parts in numbered.items():
        numbers = sorted(number for number, _ in parts)
        is_run = numbers[0] <= 1 and numbers == list(range(numbers[0], numbers[0] + len(parts)))
        is_known = usual_name(stem) in ("obs", "next_obs", "action") and stem not in headings
        if is_known and not is_run:
            listing = ", ".join(heading for _, heading in sorted(parts))[:200]
            raise UsageError(f"the columns of {stem!r} skip or repeat a number: {listing}")
        if is_known or (is_run and len(parts) > 1 and stem not in headings):
            vectors[stem] = [heading for _, heading in sorted(parts)]
    stems = {heading: stem for stem, parts in vectors.items() for heading in parts}
    return {stems.get(name, name): vectors.get(stems.get(name, ""), [name]) for name in headings}

"""Finding the episodes in files of named arrays, which are HDF5 and npz.

An episode may be a file in a folder, a group in a file, a numbered set of arrays, or a range of
rows. Each of the first three is a table, and a table finds the ranges in itself.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from diskreplay.errors import UsageError
from diskreplay.formats import limits
from diskreplay.formats.containers.folders import by_number
from diskreplay.formats.job import Job
from diskreplay.formats.names import EPISODE_NAME, EPISODE_WORD, top, usual_name, usual_names
from diskreplay.formats.recording import Recording
from diskreplay.formats.tables import endings
from diskreplay.formats.tables.table import FlatTable, as_facts

_NAMED_EPISODE = re.compile(rf"{EPISODE_WORD}\d+", re.IGNORECASE)
_NUMBERED = (
    re.compile(rf"(?:{EPISODE_WORD})?(?P<number>\d+)_(?P<name>.+)(?P<part>)", re.IGNORECASE),
    re.compile(
        rf"(?P<name>.+?)_(?:{EPISODE_WORD})?(?P<number>\d+)(?:_(?P<part>\d+))?", re.IGNORECASE
    ),
)
_OF_A_STEP = ("obs", "action", "reward", "terminated")
_SURVEYED = 8
Tables = Iterator[FlatTable]


class Group(Protocol):
    """A file, or a group in one."""

    def names(self) -> list[str]:
        """Its arrays and groups."""

    def group(self, name: str) -> "Group | None":
        """None if that is an array."""

    def columns(self, names: Mapping[str, str] | None = None) -> dict[str, Any]:
        """Its arrays at any depth, by path. `names` picks some children, and renames them."""

    def attributes(self) -> dict[str, Any]: ...


class _Entry(NamedTuple):
    path: str
    parent: Group
    name: str


def read(
    files: Sequence[Path], tables_in: Callable[[Path, Job], Tables], job: Job
) -> Iterator[Recording]:
    """The episodes of all the tables that `tables_in` finds in the files."""

    folder = os.path.commonpath(files)

    def tables() -> Generator[FlatTable, None, None]:
        for file in files:
            for table in tables_in(file, job):
                if len(files) > 1:
                    _make_part(table, os.path.relpath(file, folder))
                yield table

    with closing(tables()) as some:
        stepwise, constant = _survey(islice(some, _SURVEYED), job)
    if len(files) > 1:
        job.total, job.layout = len(files), f"{len(files):,} files, each with {job.layout}"
    with closing(tables()) as each:
        total, layout = job.total, job.layout
        for table in each:
            job.total, job.layout = total, layout
            if table.is_part and not job.declared:
                table.stepwise, table.constant = stepwise, {*constant, *table.constant}
            yield from table.episodes(job)


def tables(root: Group, label: str, job: Job) -> Tables:
    """A file's tables. The first has what the file says of the whole dataset."""
    names = root.names()
    has_episodes = any(_NAMED_EPISODE.fullmatch(name) and root.group(name) for name in names)
    if not job.declared and (has_episodes or not _has_steps(names, job)):
        if sets := _numbered_sets(root, job):
            return _set_tables(root, sets, job)
        facts = root.attributes()
        episodes, others = _search(root, facts, job)
        if episodes and not _run_side_by_side(episodes, others):
            return _group_tables(episodes, others, facts, job)
    table = _table(label, root.columns(), job)
    table.facts, job.layout = root.attributes(), "an array a field"
    return iter([table])


def _table(label: str, columns: dict[str, Any], job: Job) -> FlatTable:
    ends = None if job.declared else endings.take_listed(columns)
    return FlatTable(label, columns, usual_names(columns), ends)


def _make_part(table: FlatTable, file: str) -> None:
    table.label = f"{table.label} of {file}" if table.is_part else file
    if not table.is_part:
        table.is_part, table.metadata, table.facts = True, table.metadata | table.facts, {}
    table.metadata.setdefault("file", file)


def _has_steps(names: Iterable[str], job: Job) -> bool:
    mapped = {top(source) for source, field in job.map.items() if top(field) in _OF_A_STEP}
    return any(name in mapped or usual_name(name) in _OF_A_STEP for name in names)


def _length(parent: Group, names: Iterable[str]) -> int:
    """The most rows of any array at or under some names."""
    columns = parent.columns({name: name for name in names})
    return max((column.shape[0] for column in columns.values() if column.shape), default=0)


def _differ_in_length(parent: Group, sets: Iterable[Iterable[str]]) -> bool:
    """Numbered things are episodes if so. Otherwise they may be cameras or joints."""
    return len({_length(parent, names) for names in islice(sets, _SURVEYED)}) > 1


def _run_side_by_side(groups: list[_Entry], others: list[_Entry]) -> bool:
    """Such as two arms with one clock, which are parts of the same steps."""
    if len(groups) > _SURVEYED or any(EPISODE_NAME.fullmatch(entry.name) for entry in groups):
        return False
    inside, outside = (
        {_length(entry.parent, [entry.name]) for entry in entries[:_SURVEYED]}
        for entries in (groups, others)
    )
    return len(inside) == 1 and inside <= outside and min(inside) > len(groups) > 1


def _numbered_sets(root: Group, job: Job) -> dict[int, dict[str, str]]:
    """For names such as `actions_3`, those of each number, and what they are without it."""
    names = [name for name in root.names() if root.group(name) is None]
    for pattern in _NUMBERED:
        sets: dict[int, dict[str, str]] = defaultdict(dict)
        for found in filter(None, map(pattern.fullmatch, names)):
            part = f"/{found['part']}" if found["part"] else ""
            sets[int(found["number"])][found[0]] = found["name"] + part
        kinds = {frozenset(map(top, each.values())) for each in sets.values()}
        is_known = all(_has_steps(kind, job) for kind in kinds)
        if sets and (is_known or (len(kinds) == 1 and _differ_in_length(root, sets.values()))):
            return dict(sorted(sets.items()))
    return {}


def _set_tables(root: Group, sets: Mapping[int, Mapping[str, str]], job: Job) -> Tables:
    job.total, job.layout = len(sets), "a numbered set of arrays an episode"
    job.note("the arrays whose names have the same number are taken to be an episode")
    taken = {name for each in sets.values() for name in each}
    others = root.columns({name: name for name in root.names() if name not in taken})
    facts = root.attributes() | _wanted_facts(others, job)
    for number, names in sets.items():
        table = _table(f"episode {number}", root.columns(names), job)
        table.is_part, table.facts, facts = True, facts, {}
        yield table


def _search(root: Group, facts: dict[str, Any], job: Job) -> tuple[list[_Entry], list[_Entry]]:
    """The groups that hold steps, and the arrays outside them. `facts` gains what lies above."""
    episodes: list[_Entry] = []
    others: list[_Entry] = []
    opened = 0

    def visit(parent: Group, prefix: str) -> None:
        nonlocal opened
        limits.check_depth(f"the group {prefix!r}", prefix.count("/"))
        if (opened := opened + 1) > limits.MAX_ENTRIES or len(episodes) > limits.MAX_GROUPS:
            raise UsageError("it has too many groups")
        names = sorted(parent.names(), key=by_number)
        numbered = [name for name in names if name[-1:].isdecimal() and parent.group(name)]
        are_episodes = _differ_in_length(parent, ([name] for name in numbered))
        for name in names:
            entry, group = _Entry(prefix + name, parent, name), parent.group(name)
            if group is None or usual_name(name) in ("info", "metadata", "mask"):
                others.append(entry)
            elif (
                (are_episodes and name[-1].isdecimal())
                or _NAMED_EPISODE.fullmatch(name)
                or _has_steps(group.names(), job)
            ):
                episodes.append(entry)
            else:
                facts.update(group.attributes())
                visit(group, f"{entry.path}/")

    visit(root, "")
    return episodes, others


def _group_tables(
    episodes: list[_Entry], others: list[_Entry], facts: dict[str, Any], job: Job
) -> Tables:
    job.total, job.layout = len(episodes), f"groups such as {episodes[0].path}"
    if len(others) > limits.MAX_ENTRIES:
        raise UsageError(f"it has more than {limits.MAX_ENTRIES} arrays outside its episodes")
    for path, parent, name in others:
        facts |= _wanted_facts(parent.columns({name: path}), job) if name != "mask" else {}
    for path, parent, name in episodes:
        group: Any = parent.group(name)
        table = _table(path, group.columns(), job)
        table.is_part, table.is_whole = True, bool(EPISODE_NAME.fullmatch(name))
        if not table.is_whole and len(episodes) > 1:
            job.note("each group with observations or actions is taken to hold its own episodes")
        table.metadata, table.facts, facts = {"group": path} | group.attributes(), facts, {}
        yield table


def _wanted_facts(columns: Mapping[str, Any], job: Job) -> dict[str, Any]:
    return as_facts(
        {name: column for name, column in columns.items() if job.choose(name, name)}, job
    )


def _survey(tables: Iterable[FlatTable], job: Job) -> tuple[dict[str, str], set[str]]:
    """The columns with a row a step, and those that have one shape and fit only by chance."""
    shapes: dict[str, set[tuple[int, ...]]] = defaultdict(set)
    fitting: dict[str, str] = {}
    lengths: dict[str, set[int]] = defaultdict(set)
    for table in tables:
        rows = table.row_count(job)
        for name, column in table.columns.items():
            shapes[name].add(column.shape)
            lengths[name].add(rows)
            if rows and column.shape[:1] in ((rows,), (rows + 1,)) and name not in table.constant:
                fitting[name] = table.names[name]
    constant = {
        name
        for name, usual in fitting.items()
        if len(shapes[name]) == 1 < len(lengths[name]) and usual not in _OF_A_STEP
    }
    return {name: usual for name, usual in fitting.items() if name not in constant}, constant

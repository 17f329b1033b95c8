"""DreamerV3's replay folder: npz chunks, each a piece of one worker's stream."""

import re
import shlex
import zipfile
import zlib
from collections.abc import Collection, Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from diskreplay.errors import UsageError
from diskreplay.formats.containers import npy
from diskreplay.formats.containers.folders import files_in
from diskreplay.formats.job import Job
from diskreplay.formats.recording import (
    Columns,
    Recording,
    as_flags,
    chosen,
    ending_flags,
    split_observations,
)
from diskreplay.formats.rows import Pieces
from diskreplay.schema.nesting import is_under

_NAME = re.compile(r"\d{8}T\d{6}[^-]*-([^-]+)-([^-]+)-(\d+)\.npz")
_FLAGS = ("is_first", "is_last", "is_terminal")
_AGENT_STATE = ("dyn/", "enc/", "dec/")


class _Chunk(NamedTuple):
    path: Path
    successor: str
    length: int


def matches(path: Path) -> bool:
    return bool(_chunks(path))


def read(path: Path, job: Job) -> Iterator[Recording]:
    chunks = _chunks(path)
    if not chunks:
        raise UsageError("it has no files named like TIME-ID-SUCCESSOR-LENGTH.npz")
    followers = {chunk.successor for chunk in chunks.values()}
    for head in [name for name in chunks if name not in followers]:
        for label, rows in _episode_rows(_chain(head, chunks), job):
            job.count("episodes whose start is not in the files", not rows["is_first"][0])
            yield Recording(label, _steps(rows, job))
    if chunks:
        raise UsageError(f"the chunks from {next(iter(chunks.values())).path.name} form a loop")


def _chunks(path: Path) -> dict[str, _Chunk]:
    """By id. A chunk that was saved more than once counts at its longest."""
    chunks: dict[str, _Chunk] = {}
    for file in files_in(path, "*.npz") if path.is_dir() else [path]:
        if found := _NAME.fullmatch(file.name):
            chunk = _Chunk(file, found[2], int(found[3]))
            if found[1] not in chunks or chunk.length >= chunks[found[1]].length:
                chunks[found[1]] = chunk
    return chunks


def _chain(name: str, chunks: dict[str, _Chunk]) -> Iterator[_Chunk]:
    while chunk := chunks.pop(name, None):
        yield chunk
        name = chunk.successor


def _episode_rows(chain: Iterator[_Chunk], job: Job) -> Iterator[tuple[str, Columns]]:
    pieces, label, has_ended = Pieces(), "", False
    for chunk in chain:
        rows = _load(chunk, job)
        is_start = rows["is_first"][1:] | rows["is_last"][:-1] if rows else np.zeros(0)
        for start, stop in pairwise([0, *(np.flatnonzero(is_start) + 1), chunk.length]):
            if label and (not rows or rows["is_first"][start] or has_ended):
                yield label, pieces.columns()
                pieces, label = Pieces(), ""
            if rows:
                label = label or f"{chunk.path.name}, row {start}"
                pieces.add({key: values[start:stop] for key, values in rows.items()})
                has_ended = rows["is_last"][stop - 1]
    if label:
        yield label, pieces.columns()


def _load(chunk: _Chunk, job: Job) -> Columns:
    """Nothing, for a damaged chunk that is to be skipped."""
    try:
        with zipfile.ZipFile(chunk.path) as archive:
            stored = npy.Group(archive).columns()
            keys = [key for key in stored if key in _FLAGS or _field(key, job)]
            rows = {key: stored[key].whole()[: chunk.length] for key in keys}
    except (zipfile.BadZipFile, zlib.error, EOFError):
        rows = {}
    if any(key not in rows for key in _FLAGS) or {len(v) for v in rows.values()} != {chunk.length}:
        job.incomplete(f"{chunk.path.name} is damaged, or lacks some of its {chunk.length} rows")
        return {}
    _require_action(stored, rows, job)
    return rows | {key: as_flags(key, rows[key]) for key in _FLAGS} if chunk.length else {}


def _require_action(keys: Collection[str], rows: Columns, job: Job) -> None:
    """The files do not say which keys are actions, but those are zero in an episode's last row."""
    fields = {key: job.field_for(key, usual) or "" for key in keys if (usual := _usual_name(key))}
    observed = [key for key in rows if key not in job.map and is_under(fields.get(key, ""), "obs")]
    last = as_flags("is_last", rows["is_last"])
    zeroed = [k for k in observed if rows[k].ndim <= 2 and last.any() and not rows[k][last].any()]
    if any(name.startswith("action") for name in fields.values()):
        if observed:
            job.note(
                f"{', '.join(observed)} are taken to be observations; "
                "--map KEY=action/KEY makes one an action"
            )
        return
    problem = f"no key starts with 'action', so any of {', '.join(observed)} may be the actions"
    if not zeroed:
        raise UsageError(f"{problem}; name each with --map KEY=action/KEY")
    options = " ".join(f"--map {shlex.quote(f'{key}=action/{key}')}" for key in zeroed)
    raise UsageError(f"{problem}; if they are those that are zero in last rows, pass {options}")


def _usual_name(key: str) -> str | None:
    if key in (*_FLAGS, "stepid") or key.startswith("log/"):
        return None
    return key if key == "reward" or key.startswith(("action", *_AGENT_STATE)) else f"obs/{key}"


def _field(key: str, job: Job) -> str | None:
    usual = _usual_name(key)
    return usual and job.choose(key, usual)


def _steps(rows: Columns, job: Job) -> Columns:
    """A row's reward came with its observation, so it belongs to the action of the row before."""
    columns: Columns = {}
    for key, values in rows.items():
        name = _field(key, job)
        if name and is_under(name, "obs"):
            columns |= split_observations(name, values)
        elif name:
            columns[name] = values[1:] if name == "reward" else values[:-1]
    is_terminal, length = rows["is_terminal"][-1], len(rows["is_last"]) - 1
    flags = ending_flags(length, is_terminal, rows["is_last"][-1] and not is_terminal)
    return columns | chosen(flags, job)

"""Parquet with a row a step: one file, or a folder of files that run on from each other."""

import json
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.formats import layout, limits
from diskreplay.formats.containers import arrow
from diskreplay.formats.containers.text import files_in, parse_json, plain
from diskreplay.formats.job import Job
from diskreplay.formats.recording import Recording
from diskreplay.formats.table import MARKERS, FlatTable, usual_names
from diskreplay.schema.field import is_ragged

_EPISODE, _METADATA = "episode_id", "episode_metadata"


def matches(path: Path) -> bool:
    if path.is_file():
        return arrow.is_parquet(path)
    files = files_in(path, "*.parquet")
    return len(files) > 1 and len(files) == len(list(path.glob("[!._]*")))


def read(path: Path, job: Job) -> Iterator[Recording]:
    files = files_in(path, "*.parquet") if path.is_dir() else [path]
    if not files:
        raise UsageError("it has no .parquet file")
    schema, rows = _schema_and_rows(files[0])[0], 0
    for file in files:
        other, count = _schema_and_rows(file)
        if not other.equals(schema):
            raise UsageError(f"{file.name} has other columns than {files[0].name}")
        rows += count
    manifest = (schema.metadata or {}).get(layout.MANIFEST.encode())
    if manifest and len(files) > 1:
        for file in files:  # Each of our exports numbers its episodes from 0.
            yield from read(file, job)
        return
    ragged = set()
    if manifest:
        job.adopt(listed := parse_json(manifest, "the manifest"))
        ragged = {c for c, name in listed["columns"].items() if is_ragged(job.declared[name])}
    columns = {
        leaf: _Column(files, part.name, leaf, rows, leaf in ragged)
        for part in schema
        for leaf in arrow.leaves(part.name, arrow.pa().nulls(0, part.type))
    }
    episodes = FlatTable(path.name, columns, usual_names(columns)).episodes(job)
    metadata = _episode_metadata(files) if manifest else iter(())
    for episode in episodes:
        episode.metadata = next(metadata, episode.metadata)
        yield episode


def write(episodes: Iterable[Recording], fields: layout.Fields, path: Path, job: Job) -> list[str]:
    fields = layout.held(fields, job, "Parquet", without=("complex", "zero-sized"))
    reserved = (_METADATA, *MARKERS)
    columns = layout.columns_for(fields, str, reserved)
    manifest = {layout.MANIFEST: json.dumps(layout.manifest(fields, columns))}
    with closing(arrow.Appender(path, manifest)) as file:
        for number, episode in enumerate(episodes):
            rows = {c: arrow.to_arrow(episode.columns[n], fields[n]) for n, c in columns.items()}
            metadata = [json.dumps(episode.metadata), *[None] * (len(episode) - 1)]
            labels = np.full(len(episode), number, np.int64)
            file.add({_EPISODE: labels, **rows, _METADATA: arrow.pa().array(metadata)})
    return list(fields)


def _schema_and_rows(path: Path) -> tuple[Any, int]:
    with arrow.open_parquet(path) as file:
        return file.schema_arrow, file.metadata.num_rows


def _episode_metadata(files: list[Path]) -> Iterator[Any]:
    """It is in each episode's first row."""
    for batch in arrow.batches(files, [_METADATA]):
        for text in batch.column(_METADATA).drop_null().to_pylist():
            yield parse_json(text, "episode metadata")


class _Column:
    """Reads forwards. Going back starts again."""

    # A row's size is unknown, and batches already read ahead.
    item_bytes = 2**30
    _start: int
    _rows: Array

    def __init__(self, files: list[Path], top: str, leaf: str, rows: int, ragged: bool) -> None:
        self._files, self._top, self._leaf, self._ragged = files, top, leaf, ragged
        self.shape: tuple[int, ...] = (rows,)
        self._rewind()

    def read(self, start: int = 0, stop: int | None = None) -> Array:
        stop = self.shape[0] if stop is None else stop
        if start < self._start:
            self._rewind()
        parts = []
        while True:
            end = self._start + len(self._rows)
            if end > start:
                parts.append(self._rows[max(start - self._start, 0) : stop - self._start])
                limits.check_array(self._leaf, (stop - start,), parts[0][:1].nbytes)
            if end >= stop:
                return np.concatenate(parts)
            array = arrow.leaves(self._top, next(self._batches).column(self._top))[self._leaf]
            self._start, self._rows = end, arrow.to_numpy(self._leaf, array, self._ragged)

    def value(self) -> Any:
        return plain(self.read())

    def _rewind(self) -> None:
        self._batches, self._start = arrow.batches(self._files, [self._top]), 0
        self._rows = np.zeros(0)

"""Parquet with a row a step: one file, or a folder of files that run on from each other."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.formats.containers import arrow
from diskreplay.formats.containers.folders import files_in, parts_of
from diskreplay.formats.containers.text import parse_json
from diskreplay.formats.exporting import layout
from diskreplay.formats.job import Job
from diskreplay.formats.names import MARKERS, usual_names
from diskreplay.formats.recording import Recording
from diskreplay.formats.tables.stacked import unstack
from diskreplay.formats.tables.table import FlatTable
from diskreplay.schema.field import is_ragged
from diskreplay.schema.schema import fields_from_json

_EPISODE, _METADATA = "episode_id", "episode_metadata"
_MOST_TAGS = 256


def matches(path: Path) -> bool:
    if path.is_file():
        return arrow.is_parquet(path)
    files = files_in(path, "*.parquet")
    return len(files) > 1 and len(files) == len(list(path.glob("[!._]*")))


def read(path: Path, job: Job) -> Iterator[Recording]:
    files = parts_of(path, [".parquet"])
    schema = arrow.schema_and_rows(files)[0]
    manifest = (schema.metadata or {}).get(layout.MANIFEST.encode())
    if manifest and len(files) > 1:
        for file in files:  # Each of our exports numbers its episodes from 0.
            yield from read(file, job)
        return
    ragged = set()
    if manifest:
        job.adopt(listed := parse_json(manifest, "the manifest"))
        fields = fields_from_json(listed["fields"])
        ragged = {c for c, name in listed["columns"].items() if is_ragged(fields[name])}
    columns = arrow.columns(files, ragged)
    table = FlatTable(path.name, columns, usual_names(columns))
    unstack(table, job, arrow.ArrowColumn.whole_shape)
    metadata = _episode_metadata(files, job) if manifest else iter(())
    for episode in table.episodes(job):
        episode.metadata = next(metadata, episode.metadata)
        yield episode


def write(episodes: Iterable[Recording], fields: layout.Fields, path: Path, job: Job) -> list[str]:
    fields = layout.held(fields, job, "Parquet", without=("complex", "zero-sized"))
    reserved = (_METADATA, *MARKERS)
    columns = layout.columns_for(fields, str, reserved)
    manifest = {layout.MANIFEST: json.dumps(layout.manifest(fields, columns, job))}
    tags = _tag_columns(job, (*reserved, *columns.values()))
    with closing(arrow.Appender(path, manifest)) as file:
        for number, episode in enumerate(episodes):
            metadata: str | None = json.dumps(episode.metadata)
            for block in episode.blocks():
                rows = {c: arrow.to_arrow(block.columns[n], fields[n]) for n, c in columns.items()}
                texts = arrow.pa().array([metadata, *[None] * (len(block) - 1)], "string")
                labels, metadata = np.full(len(block), number, np.int64), None
                rows |= {c: _repeated(episode.fact(k), t, len(block)) for c, (k, t) in tags.items()}
                file.add({_EPISODE: labels, **rows, _METADATA: texts})
    layout.note_unplaced(job, "Parquet")
    return list(fields)


def _tag_columns(job: Job, taken: Collection[str]) -> dict[str, tuple[str, str]]:
    """For each key of the episodes' metadata, a column, with the key and its values' type."""
    kinds: dict[str, set[str]] = defaultdict(set)
    for metadata in job.facts.episodes():
        for key, value in metadata.items() if isinstance(metadata, dict) else ():
            if key != "dataset" and value is not None:
                kinds[key].add(_kind(value))
    keys = list(kinds)[:_MOST_TAGS]
    job.count(f"keys of metadata that are only in {_METADATA}", len(kinds) - len(keys))
    names = layout.columns_for(keys, lambda key: f"episode_{key}", taken)
    return {names[key]: (key, _common_kind(kinds[key])) for key in keys}


def _kind(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "texts"
    if type(value) is int and not -(2**63) <= value < 2**63:
        return "json"
    return {bool: "bool", int: "int64", float: "float64", str: "text"}.get(type(value), "json")


def _common_kind(kinds: set[str]) -> str:
    if kinds == {"float64", "int64"}:
        return "float64"
    return next(iter(kinds)) if len(kinds) == 1 else "json"


def _repeated(value: Any, kind: str, count: int) -> Any:
    """Text is held once, however many rows have it."""
    pa = arrow.pa()
    if kind == "texts":
        return pa.repeat(pa.scalar(value, pa.list_(pa.string())), count)
    if kind in ("text", "json"):
        text = json.dumps(value) if kind == "json" else value or ""
        places = pa.repeat(pa.scalar(None if value is None else 0, pa.int32()), count)
        return pa.DictionaryArray.from_arrays(places, [text.encode(errors="replace").decode()])
    value = float(value) if kind == "float64" and value is not None else value
    return pa.repeat(pa.scalar(value, kind), count)


def _episode_metadata(files: list[Path], job: Job) -> Iterator[Any]:
    """It is in each episode's first row, which a filter may have removed since the export."""
    previous = np.int64(-1)
    for batch in arrow.batches(files, [_EPISODE, _METADATA]):
        numbers = np.append(previous, arrow.to_numpy(_EPISODE, batch.column(_EPISODE)))
        for text in batch.column(_METADATA).take(np.flatnonzero(np.diff(numbers))).to_pylist():
            job.count("episodes that have lost their first row, and so their metadata", not text)
            yield parse_json(text or "{}", "episode metadata")
        previous = numbers[-1]

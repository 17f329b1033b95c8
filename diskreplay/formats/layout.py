"""What exporters share: which fields a format holds, their columns, and the manifest.

The manifest is JSON, kept where other readers ignore it. It gives each column's field, so that
importing the export restores names, shapes and types exactly.
"""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from diskreplay.errors import UsageError
from diskreplay.formats.containers.text import text_column
from diskreplay.formats.job import Job
from diskreplay.formats.recording import Columns, Recording, ending_flags
from diskreplay.schema.field import Field, is_ragged, is_text
from diskreplay.schema.schema import fields_to_json

MANIFEST = "diskreplay"
Fields = dict[str, Field]
_BLOCK_BYTES = 2**24
_KINDS: dict[str, Callable[[Field], bool]] = {
    "ragged": is_ragged,
    "text": is_text,
    "complex": lambda field: field.dtype.kind == "c",
    "zero-sized": lambda field: 0 in field.shape,
}


def held(fields: Fields, job: Job, target: str, *, without: Collection[str]) -> Fields:
    """The fields that are of none of the kinds `without`. The others are reported."""
    kept = {}
    for name, field in fields.items():
        if kind := next((kind for kind in without if _KINDS[kind](field)), None):
            job.note(f"{name!r} is left out: {target} cannot hold {kind} fields")
        else:
            kept[name] = field
    if not kept:
        raise UsageError(f"{target} can hold none of the store's fields; try --format parquet")
    return kept


def columns_for(
    fields: Iterable[str], spell: Callable[[str], str], reserved: Collection[str] = ()
) -> dict[str, str]:
    """A distinct column name for each field. No part of it can lead out of a folder."""
    columns: dict[str, str] = {}
    taken = set(reserved)
    for name in fields:
        parts = spell(name).replace("\\", "_").replace("\0", "_").split("/")
        parts = [f"_{part}" if part.startswith(".") else part for part in parts]
        while parts[0] in reserved or "/".join(parts) in taken:
            parts[0] += "_"
        columns[name] = "/".join(parts)
        taken.add(columns[name])
    return columns


def respelled(name: str, tops: Mapping[str, str]) -> str:
    """A field's name with its first part translated, and kept clear of the translations."""
    top, slash, rest = name.partition("/")
    return tops.get(top, f"{top}_" if top in tops.values() else top) + slash + rest


def manifest(fields: Fields, columns: Mapping[str, str]) -> dict[str, Any]:
    names = {column: name for name, column in columns.items()}
    return {"columns": names, "fields": fields_to_json(fields)}


def flags_that_end(episode: Recording, job: Job) -> Columns:
    """Both flags, for formats in which one of them must mark every episode's end."""
    terminated, truncated = episode.ends_with("terminated"), episode.ends_with("truncated")
    is_cut = not (terminated or truncated)
    job.count("episodes that were cut or still open, marked as truncated", is_cut)
    return ending_flags(len(episode), terminated, truncated or is_cut)


def blocks(
    episodes: Iterable[Recording], columns: Mapping[str, str], ends: str, metadata: str
) -> Iterator[Columns]:
    """Some episodes at a time, by column, with their cumulative ends and their metadata."""
    rows = 0
    for group in _groups(episodes):
        block = {c: np.concatenate([e.columns[name] for e in group]) for name, c in columns.items()}
        block[ends] = rows + np.cumsum([len(episode) for episode in group], dtype=np.int64)
        block[metadata] = text_column(json.dumps(episode.metadata) for episode in group)
        rows = int(block[ends][-1])
        yield block


def _groups(episodes: Iterable[Recording]) -> Iterator[list[Recording]]:
    group, size = [], 0
    for episode in episodes:
        group.append(episode)
        size += 4096 + sum(column.nbytes for column in episode.columns.values())
        if size > _BLOCK_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group

"""What exporters share: which fields a format holds, their columns, and the manifest.

The manifest is JSON, kept where other readers ignore it. It gives each column's field, so that
importing the export restores names, shapes and types exactly, and the store's metadata.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.formats.containers.text import text_column
from diskreplay.formats.job import Job
from diskreplay.formats.names import top
from diskreplay.formats.recording import Columns, Recording, ending_flags
from diskreplay.schema.field import Field, is_lossy, is_ragged, is_text
from diskreplay.schema.schema import fields_to_json

MANIFEST = "diskreplay"
Fields = dict[str, Field]
_BLOCK_BYTES = 2**22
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


def require_demonstrations(fields: Fields, job: Job, target: str, other_format: str) -> None:
    """For the formats that must have observations, actions and rewards."""
    for needed in ("obs", "action"):
        if needed not in map(top, fields):
            raise UsageError(
                f"{target} needs a field {needed!r} of fixed shape; try --format {other_format}"
            )
    if "reward" not in fields:
        job.note(f"there is no reward, which {target} needs, so zeros are written")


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
    first, slash, rest = name.partition("/")
    return tops.get(first, f"{first}_" if first in tops.values() else first) + slash + rest


def manifest(fields: Fields, columns: Mapping[str, str], job: Job) -> dict[str, Any]:
    """A lossy codec is not listed, or importing would lose as much again."""
    names = {column: name for name, column in columns.items()}
    exact = {n: replace(f, compression="auto") if is_lossy(f) else f for n, f in fields.items()}
    return {"columns": names, "fields": fields_to_json(exact), "metadata": job.facts.metadata}


def fact(key: str, job: Job) -> Any:
    """What the metadata says of all the episodes, for a format that has room for one value."""
    if len(values := job.facts.values(key)) > 1:
        job.note(f"the episodes differ in {key}, so the dataset does not give it")
    return values[0] if len(values) == 1 else None


def note_unplaced(job: Job, target: str, placed: Collection[str] = ()) -> None:
    """Name what the imported dataset said of itself, and other readers of the export will miss."""
    about = job.facts.metadata.get("dataset")
    if isinstance(about, dict) and (keys := [key for key in about if key not in placed]):
        job.note(
            f"{target} has no place here for the source's {', '.join(map(repr, keys))[:300]}; "
            f"they are kept as JSON under {MANIFEST!r}"
        )


def flags_that_end(episode: Recording, job: Job) -> Columns:
    """Both flags, for formats in which one of them must mark every episode's end."""
    terminated, truncated = episode.ends_with("terminated"), episode.ends_with("truncated")
    is_cut = not (terminated or truncated)
    job.count("episodes that were cut or still open, marked as truncated", is_cut)
    return ending_flags(len(episode), terminated, truncated or is_cut)


def blocks(
    episodes: Iterable[Recording], columns: Mapping[str, str], ends: str, metadata: str
) -> Iterator[tuple[str, Array]]:
    """Rows to append to each column in turn. `ends` and `metadata` have one for each episode."""
    waiting: dict[str, list[Array]] = defaultdict(list)
    rows = size = 0
    for episode in episodes:
        rows += len(episode)
        waiting[ends].append(np.array([rows], np.int64))
        waiting[metadata].append(text_column([json.dumps(episode.metadata)]))
        for block in episode.blocks():
            for name, column in columns.items():
                waiting[column].append(block.columns[name])
            size += 4096 + sum(values.nbytes for values in block.columns.values())
            if size > _BLOCK_BYTES:
                yield from ((column, np.concatenate(parts)) for column, parts in waiting.items())
                waiting, size = defaultdict(list), 0
    yield from ((column, np.concatenate(parts)) for column, parts in waiting.items())

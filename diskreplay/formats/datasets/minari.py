"""Reading Minari datasets: HDF5, Arrow and Parquet."""

import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from diskreplay.errors import UsageError
from diskreplay.formats import limits
from diskreplay.formats.containers import arrow, hdf5, pictures
from diskreplay.formats.containers.folders import by_number, files_in
from diskreplay.formats.containers.text import parse_json, plain, read_json
from diskreplay.formats.datasets import spaces
from diskreplay.formats.exporting import layout
from diskreplay.formats.job import Job
from diskreplay.formats.names import usual_names
from diskreplay.formats.recording import Columns, Recording, nested, split_observations
from diskreplay.formats.rows import Column, ReadAhead, Values

DATA_FILE = "main_data.hdf5"
SPACES = {"observation_space": "observations", "action_space": "actions"}
_BOOKKEEPING = re.compile(r"id|total_steps|rewards_(max|min|mean|std|sum)")
_MAX_REPEATED_TEXT = 2**13


class _Stored(NamedTuple):
    """An episode as it lies in the files."""

    name: str
    columns: dict[str, Callable[[], Values]]
    attributes: dict[str, Any]


def matches(path: Path) -> bool:
    if path.is_file():
        return path.name == DATA_FILE
    folder = _data_folder(path)
    has_data = (folder / DATA_FILE).exists() or (folder / "0").is_dir()
    return (folder / "metadata.json").is_file() and has_data


def read(path: Path, job: Job) -> Iterator[Recording]:
    folder = _data_folder(path)
    about = read_json(folder / "metadata.json") if (folder / "metadata.json").exists() else {}
    if layout.MANIFEST in about:
        job.adopt(about.pop(layout.MANIFEST))
    found = {key: parse_json(about.pop(key), key) for key in SPACES if about.get(key)}
    known = {k: v for key, s in found.items() for k, v in spaces.parts(s, SPACES[key]).items()}
    if len(found) < len(SPACES):
        job.note("the dataset does not list its spaces")
    shared = {key: spaces.shortened(space) for key, space in found.items()} | _environment(about)
    first = shared | {"dataset": about}
    shared = {key: text for key, text in shared.items() if len(text) <= _MAX_REPEATED_TEXT}
    for stored in (_from_hdf5 if (folder / DATA_FILE).exists() else _from_arrow)(folder, job):
        if (episode := _episode(stored, known, job)) is not None:
            if not job.declared:
                episode.add_facts(**(first or shared))
            first = {}
            yield episode
    job.compare_count("episodes", about.get("total_episodes"), job.total)


def _data_folder(path: Path) -> Path:
    if path.is_file():
        return path.parent
    return path / "data" if (path / "data").is_dir() else path


def _environment(about: dict[str, Any]) -> dict[str, str]:
    if not (spec := about.pop("env_spec", None)):
        return {}
    return {"env_id": str(parse_json(spec, "env_spec").get("id")), "env_spec": spec}


def _from_hdf5(folder: Path, job: Job) -> Iterator[_Stored]:
    with hdf5.opened(folder / DATA_FILE) as root:
        names = sorted((n for n in root.names() if n.startswith("episode_")), key=by_number)
        job.total = len(names)
        for name in names:
            group: Any = root.group(name)
            columns: dict[str, Callable[[], Values]] = {}
            for key, column in group.columns().items():
                column.name = key = re.sub(r"/_index_(\d+)", r"/\1", key)
                if column.shape:
                    columns[key] = ReadAhead(column).rows
                else:
                    job.note(f"{key!r} is left out: it does not have a row a step")
            yield _Stored(name, columns, nested(group.attributes()))


def _from_arrow(folder: Path, job: Job) -> Iterator[_Stored]:
    folders = sorted((f for f in folder.iterdir() if f.name.isdecimal()), key=by_number)
    job.total = len(folders)
    for episode in folders:
        if not (files := files_in(episode, "*.arrow", "*.parquet")):
            job.incomplete(f"episode {episode.name} has no table file")
            continue
        schema, rows = arrow.schema_and_rows(files)
        shapes = {k: v for part in schema for k, v in _shapes(part, part.name).items()}
        columns: dict[str, Callable[[], Values]] = {
            key: partial(_arrow_rows, key, column, shapes.get(key))
            for key, column in arrow.columns(files).items()
            if key != "episode_id"
        }
        own = episode / "metadata.json"
        attributes = read_json(own) if own.exists() else {}
        if rows == (due := attributes.get("total_steps", rows - 1) + 1):
            yield _Stored(f"episode {episode.name}", columns, attributes)
        else:
            job.incomplete(f"episode {episode.name} has {rows} rows where {due} are due")


def _shapes(part: Any, name: str) -> dict[str, tuple[int, ...]]:
    """Infos are flattened, with their shapes in the Arrow schema."""
    limits.check_depth(repr(name[:80]), name.count("/"))
    if arrow.pa().types.is_struct(part.type):
        return {k: v for p in part.type for k, v in _shapes(p, f"{name}/{p.name}").items()}
    text = (part.metadata or {}).get(b"shape")
    return {} if text is None else {name: tuple(int(size) for size in text.split(b",") if size)}


def _arrow_rows(name: str, column: Column, shape: tuple[int, ...] | None) -> Values:
    is_padded = not name.startswith(("observations", "infos"))
    values = ReadAhead(column).rows(0, column.shape[0] - is_padded)
    return values if shape is None else values.reshape(len(values), *shape)


def _episode(stored: _Stored, known: dict[str, spaces.Space], job: Job) -> Recording | None:
    if "rewards" not in stored.columns:
        job.incomplete(f"{stored.name} has no rewards")
        return None
    length, names = len(stored.columns["rewards"]()), usual_names(stored.columns)
    columns: Columns = {}
    at_reset = {}
    for key, load in stored.columns.items():
        if not (name := job.choose(key, names[key])):
            continue
        rows = _decoded(key, load(), known.get(key), job)
        is_info, is_obs = key.startswith("infos/"), key.startswith("observations")
        if len(rows) not in ((length, length + 1) if is_info else (length + is_obs,)):
            due = length + is_obs
            job.incomplete(
                f"{stored.name} has {len(rows)} rows of {key!r} where {due} are due", key
            )
            return None
        if is_info and len(rows) > length:
            at_reset[name.removeprefix("info/")], rows = plain(np.asarray(rows[:1])[0]), rows[1:]
        columns |= split_observations(name, rows) if is_obs else {name: rows}
    if layout.MANIFEST in stored.attributes:
        metadata = parse_json(stored.attributes[layout.MANIFEST], "episode metadata")
    else:
        metadata = {k: v for k, v in stored.attributes.items() if not _BOOKKEEPING.fullmatch(k)}
        metadata |= {"reset_info": at_reset} if at_reset else {}
    return Recording(stored.name, columns, metadata)


def _decoded(key: str, rows: Values, space: spaces.Space | None, job: Job) -> Values:
    """Rows in the shape of their space. Images that are not of its size are JPEG."""
    if space is None or space["type"] == "Text" or not len(rows):
        return rows
    shape = spaces.shape_of(space)
    is_image = space.get("dtype") == "uint8" and len(shape) in (2, 3) and min(shape[:2]) >= 32
    if is_image and rows.shape[1:] != (math.prod(shape),) and pictures.holds_jpegs(rows):
        job.note(f"{key!r} was stored as JPEG, which is lossy")
        rows = pictures.images(key, rows)
    if rows.size != len(rows) * math.prod(shape):
        raise UsageError(f"{key!r} has shape {rows.shape[1:]}, but its space has shape {shape}")
    return rows.reshape(len(rows), *shape)

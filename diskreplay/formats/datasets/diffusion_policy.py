"""The zarr replay buffer of diffusion_policy and UMI, as a folder or a zip."""

import math
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numcodecs
import zarr

from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.formats import limits
from diskreplay.formats.containers import zarrs
from diskreplay.formats.exporting import layout
from diskreplay.formats.job import Job
from diskreplay.formats.names import top, usual_names
from diskreplay.formats.recording import Recording
from diskreplay.formats.tables.table import FlatTable

_ENDS, _METADATA = "meta/episode_ends", "diskreplay/episode_metadata"
_NOT_OBSERVED = ("obs", "next_obs", "action", "reward", "terminated", "truncated", "info")
_CHUNK_BYTES = 2 * 10**6


def matches(path: Path) -> bool:
    if path.is_dir():
        return (path / _ENDS).is_dir()
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(f"{_ENDS}/" in name for name in archive.namelist())


def read(path: Path, job: Job) -> Iterator[Recording]:
    with zarrs.opened(path, _ENDS) as files:
        facts = files.json(".zattrs") if ".zattrs" in files.keys else {}
        if layout.MANIFEST in facts:
            job.adopt(facts.pop(layout.MANIFEST))
        arrays = files.arrays()
        ends, metadata = arrays.pop(_ENDS, None), arrays.pop(_METADATA, None)
        if ends is None or ends.lost_rows().any():
            raise UsageError(f"{_ENDS} is missing, in whole or in part")
        columns = {name[5:]: array for name, array in arrays.items() if name.startswith("data/")}
        names = _field_names(list(columns))
        for name, array in arrays.items():
            if name.startswith("data/") or not job.choose(name, name):
                continue
            if math.prod(array.shape) <= limits.MAX_ENTRIES and not array.lost_rows().any():
                facts[name] = array.value()
            else:
                job.note(f"{name!r} is left out: it is not step data, and is large or incomplete")
        missing = {c: a.lost_rows() for c, a in columns.items() if job.choose(c, names[c])}
        table = FlatTable(path.name, columns, names, ends.whole(), metadata, facts, missing=missing)
        table.has_finals = False
        yield from table.episodes(job)


def write(episodes: Iterable[Recording], fields: layout.Fields, path: Path, job: Job) -> list[str]:
    if path.suffix == ".zip":
        return _write_zip(episodes, fields, path, job)
    fields = layout.held(fields, job, "this layout", without=("ragged", "text", "zero-sized"))
    columns = {name: f"data/{key}" for name, key in layout.columns_for(fields, _key).items()}
    own = {name: column.removeprefix("data/") for name, column in columns.items()}
    attributes: Any = {layout.MANIFEST: layout.manifest(fields, own, job)}
    root = zarr.open_group(path, mode="w-", zarr_format=2, attributes=attributes)
    arrays: dict[str, Any] = {}
    for name, values in layout.blocks(episodes, columns, _ENDS, _METADATA):
        if name not in arrays:
            arrays[name] = _create(root, name, values)
        arrays[name].append(values)
    layout.note_unplaced(job, "zarr")
    return list(fields)


def _write_zip(
    episodes: Iterable[Recording], fields: layout.Fields, path: Path, job: Job
) -> list[str]:
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        folder = Path(scratch, "data.zarr")
        written = write(episodes, fields, folder, job)
        with zipfile.ZipFile(path, "x") as archive:
            for file in sorted(folder.rglob("*")):
                if file.is_file():
                    archive.write(file, file.relative_to(folder))
    return written


def _create(root: Any, name: str, values: Array) -> Any:
    """Chunks of zeros are written too: left out, they could not be told from lost ones."""
    rows = min(max(_CHUNK_BYTES // values[:1].nbytes, 1), 2**14)
    return root.create_array(
        name,
        shape=(0, *values.shape[1:]),
        chunks=(rows, *values.shape[1:]),
        dtype=str if values.dtype == object else values.dtype,
        compressors=numcodecs.Blosc("zstd", 5, numcodecs.Blosc.BITSHUFFLE),
        config={"write_empty_chunks": True},
    )


def _key(name: str) -> str:
    return name.removeprefix("obs/").replace("next_obs/", "next_").replace("/", "_")


def _field_names(keys: list[str]) -> dict[str, str]:
    """The layout does not say what is observed, so all but the familiar names are taken to be."""
    names = usual_names(keys)
    if "obs" in map(top, names.values()):
        return names
    return {k: n if top(n) in _NOT_OBSERVED else f"obs/{n}" for k, n in names.items()}

"""NumPy's npz: one file of all episodes, or a folder of such files."""

import json
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from diskreplay.errors import UsageError
from diskreplay.formats.containers import npy
from diskreplay.formats.containers.folders import files_with, is_series, parts_of
from diskreplay.formats.containers.text import parse_json, text_column
from diskreplay.formats.exporting import layout
from diskreplay.formats.job import Job
from diskreplay.formats.recording import Recording
from diskreplay.formats.tables import arrays, conventions

_ENDS, _METADATA = "episode_ends", "episode_metadata"


def matches(path: Path) -> bool:
    if path.is_dir():
        files = files_with(path, [".npz"])
        return is_series(files) or 1 < len(files) == len(list(path.glob("[!.]*")))
    if not zipfile.is_zipfile(path):
        return path.suffix == ".npz"
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith(".npy") for name in archive.namelist())


def read(path: Path, job: Job) -> Iterator[Recording]:
    yield from arrays.read(parts_of(path, [".npz"]), _tables, job)


def _tables(file: Path, job: Job) -> arrays.Tables:
    if not zipfile.is_zipfile(file):
        raise UsageError(f"{file} is not a whole npz file")
    with zipfile.ZipFile(file) as archive:
        root = npy.Group(archive)
        if layout.MANIFEST in root.names():
            (text,) = root.columns({layout.MANIFEST: "manifest"})["manifest"].whole()
            job.adopt(parse_json(text, "the manifest"))
        for table in conventions.tables(root, file, job):
            if job.declared:
                table.ends = table.columns.pop(_ENDS).whole()
                table.episode_metadata = table.columns.pop(_METADATA, None)
            yield table


def write(episodes: Iterable[Recording], fields: layout.Fields, path: Path, job: Job) -> list[str]:
    fields = layout.held(fields, job, "npz", without=("ragged",))
    columns = layout.columns_for(fields, str, (_ENDS, _METADATA, layout.MANIFEST))
    spools: dict[str, npy.Spool] = defaultdict(lambda: npy.Spool(path.parent))
    try:
        for name, values in layout.blocks(episodes, columns, _ENDS, _METADATA):
            spools[name].append(values)
        spools[layout.MANIFEST].append(
            text_column([json.dumps(layout.manifest(fields, columns, job))])
        )
        with zipfile.ZipFile(path, "x", zipfile.ZIP_DEFLATED, compresslevel=3) as archive:
            for name, spool in spools.items():
                spool.save(archive, name)
    finally:
        for spool in spools.values():
            spool.close()
    layout.note_unplaced(job, "npz")
    return list(fields)

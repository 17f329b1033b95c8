"""NumPy's npz: one file of all episodes, or a folder of such files."""

import json
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from diskreplay.formats import layout
from diskreplay.formats.containers import npy
from diskreplay.formats.containers.text import files_in, parse_json, text_column
from diskreplay.formats.job import Job
from diskreplay.formats.recording import Recording
from diskreplay.formats.table import FlatTable, usual_names

_ENDS, _METADATA = "episode_ends", "episode_metadata"


def matches(path: Path) -> bool:
    if path.is_dir():
        files = files_in(path, "*.npz")
        return len(files) > 1 and len(files) == len(list(path.glob("[!.]*")))
    if not zipfile.is_zipfile(path):
        return path.suffix == ".npz"
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith(".npy") for name in archive.namelist())


def read(path: Path, job: Job) -> Iterator[Recording]:
    files = files_in(path, "*.npz") if path.is_dir() else [path]
    job.total = len(files) if len(files) > 1 else None
    for file in files:
        with zipfile.ZipFile(file) as archive:
            columns = npy.columns(archive)
            metadata = None
            if layout.MANIFEST in columns:
                job.adopt(parse_json(columns.pop(layout.MANIFEST).read()[0], "the manifest"))
                metadata = columns.pop(_METADATA, None)
            ends = columns.pop(_ENDS, None)
            yield from FlatTable(file.name, columns, usual_names(columns), ends, metadata).episodes(
                job
            )


def write(episodes: Iterable[Recording], fields: layout.Fields, path: Path, job: Job) -> list[str]:
    fields = layout.held(fields, job, "npz", without=("ragged",))
    columns = layout.columns_for(fields, str, (_ENDS, _METADATA, layout.MANIFEST))
    spools: dict[str, npy.Spool] = defaultdict(lambda: npy.Spool(path.parent))
    try:
        for block in layout.blocks(episodes, columns, _ENDS, _METADATA):
            for name, values in block.items():
                spools[name].append(values)
        spools[layout.MANIFEST].append(text_column([json.dumps(layout.manifest(fields, columns))]))
        with zipfile.ZipFile(path, "x", zipfile.ZIP_DEFLATED, compresslevel=3) as archive:
            for name, spool in spools.items():
                spool.save(archive, name)
    finally:
        for spool in spools.values():
            spool.close()
    return list(fields)

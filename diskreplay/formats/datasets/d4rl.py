"""HDF5 in any layout that `arrays` finds. It is written flat, as D4RL's is."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from diskreplay.formats.containers import hdf5
from diskreplay.formats.containers.folders import parts_of
from diskreplay.formats.containers.text import parse_json
from diskreplay.formats.exporting import layout
from diskreplay.formats.job import Job
from diskreplay.formats.recording import FLAGS, Recording
from diskreplay.formats.tables import arrays, conventions

# D4RL's own helpers skip whatever is under "metadata".
_ENDS, _METADATA = "metadata/episode_ends", "metadata/episode_metadata"
_NAMES = {
    "obs": "observations",
    "next_obs": "next_observations",
    "action": "actions",
    "reward": "rewards",
    "terminated": "terminals",
    "truncated": "timeouts",
    "info": "infos",
}


def matches(path: Path) -> bool:
    return bool(hdf5.series(path))


def read(path: Path, job: Job) -> Iterator[Recording]:
    yield from arrays.read(parts_of(path, hdf5.SUFFIXES), _tables, job)


def _tables(file: Path, job: Job) -> arrays.Tables:
    with hdf5.opened(file) as root:
        if manifest := root.attributes().get(layout.MANIFEST):
            job.adopt(parse_json(manifest, "the manifest"))
        for table in conventions.tables(root, file, job):
            table.is_episode = False
            table.facts.pop(layout.MANIFEST, None)
            table.episode_metadata = table.columns.pop(_METADATA, None)
            if _ENDS in table.columns:
                table.ends = table.columns.pop(_ENDS).whole()
            yield table


def write(episodes: Iterable[Recording], fields: layout.Fields, path: Path, job: Job) -> list[str]:
    fields = layout.held(fields, job, "HDF5", without=("ragged", "zero-sized"))
    names = dict.fromkeys([*fields, *FLAGS])
    columns = layout.columns_for(names, lambda name: layout.respelled(name, _NAMES), ["metadata"])
    with hdf5.h5py().File(path, "x") as file:
        for name, values in layout.blocks(_flagged(episodes, job), columns, _ENDS, _METADATA):
            hdf5.append(file, name, values)
        own = {name: columns[name] for name in fields}
        file.attrs[layout.MANIFEST] = json.dumps(layout.manifest(fields, own, job))
    layout.note_unplaced(job, "HDF5")
    return list(fields)


def _flagged(episodes: Iterable[Recording], job: Job) -> Iterator[Recording]:
    for episode in episodes:
        episode.columns |= layout.flags_that_end(episode, job)
        yield episode

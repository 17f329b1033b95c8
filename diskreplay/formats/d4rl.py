"""Flat HDF5, as D4RL and d3rlpy write it."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from diskreplay.formats import layout
from diskreplay.formats.containers import hdf5
from diskreplay.formats.containers.text import parse_json
from diskreplay.formats.job import Job
from diskreplay.formats.recording import FLAGS, Recording
from diskreplay.formats.table import FlatTable, usual_names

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
    return hdf5.is_hdf5(path)


def read(path: Path, job: Job) -> Iterator[Recording]:
    with hdf5.h5py().File(path, "r") as file:
        facts = hdf5.attributes(file)
        if layout.MANIFEST in facts:
            job.adopt(parse_json(facts.pop(layout.MANIFEST), "the manifest"))
        columns = {name: hdf5.Column(name, found) for name, found in hdf5.datasets(file).items()}
        ends = columns.pop(_ENDS, None) or columns.pop("episode_ends", None)
        metadata = columns.pop(_METADATA, None)
        names = usual_names(columns)
        table = FlatTable(path.name, columns, names, ends, metadata, facts, is_episode=False)
        yield from table.episodes(job)


def write(episodes: Iterable[Recording], fields: layout.Fields, path: Path, job: Job) -> list[str]:
    fields = layout.held(fields, job, "HDF5", without=("ragged", "zero-sized"))
    names = dict.fromkeys([*fields, *FLAGS])
    columns = layout.columns_for(names, lambda name: layout.respelled(name, _NAMES), ["metadata"])
    with hdf5.h5py().File(path, "x") as file:
        for block in layout.blocks(_flagged(episodes, job), columns, _ENDS, _METADATA):
            for name, values in block.items():
                hdf5.append(file, name, values)
        own = {name: columns[name] for name in fields}
        file.attrs[layout.MANIFEST] = json.dumps(layout.manifest(fields, own))
    return list(fields)


def _flagged(episodes: Iterable[Recording], job: Job) -> Iterator[Recording]:
    for episode in episodes:
        episode.columns |= layout.flags_that_end(episode, job)
        yield episode

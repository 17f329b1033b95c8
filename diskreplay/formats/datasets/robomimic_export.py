"""Writing robomimic's HDF5, with a group for each demonstration."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.formats.containers import hdf5
from diskreplay.formats.datasets.robomimic import INITIAL_STATE
from diskreplay.formats.exporting import layout
from diskreplay.formats.job import Job
from diskreplay.formats.names import top
from diskreplay.formats.recording import Columns, Recording

_NAMES = {"action": "actions", "reward": "rewards"}
_VECTORS = ("obs", "next_obs", "actions", "action_dict")
_ADDED_KEYS = ("demo", "masks", "env_id")  # An import derives these from the rest of the file.
_GYM_TYPE = 2  # Of robomimic's kinds of environment, the one that needs no simulator's state.


def write(episodes: Iterable[Recording], fields: layout.Fields, path: Path, job: Job) -> list[str]:
    fields = layout.held(fields, job, "robomimic", without=("ragged", "zero-sized"))
    layout.require_demonstrations(fields, job, "robomimic", "hdf5")
    if "action" not in fields:
        job.note("the parts of action are under action_dict; list them in robomimic's action_keys")
    columns, masks = _columns(fields), defaultdict(list)
    with hdf5.h5py().File(path, "x") as file:
        data = file.create_group("data", track_order=True)
        for number, episode in enumerate(episodes):
            group = data.create_group(demo := f"demo_{number}")
            for column, rows in _rows(episode, columns).items():
                hdf5.put(group, column, rows)
            _describe(group, episode, job)
            for mask in _masks(episode):
                masks[mask].append(demo)
        data.attrs.update(_as_attributes(job.facts.metadata.get("dataset")))
        data.attrs["env_args"] = json.dumps(_environment(job))
        data.attrs["total"] = job.steps
        for mask, demos in masks.items():
            file[f"mask/{mask}"] = np.array(demos, "S")
        layout.note_unplaced(job, "robomimic", placed=data.attrs)
        file.attrs[layout.MANIFEST] = json.dumps(layout.manifest(fields, columns, job))
    return list(fields)


def _columns(fields: layout.Fields) -> dict[str, str]:
    """robomimic's observations are a dict with one level, which `next_obs` repeats."""

    def spelled(name: str) -> str:
        first, _, rest = name.partition("/")
        if first == "obs":
            return f"obs/{rest.replace('/', '_') or 'flat'}"
        if first == "action" and rest:
            return f"action_dict/{rest}"
        if name == "action_dict":  # That is the name of a group.
            return "action_dict_"
        return f"dones_/{rest}" if first == "dones" and rest else layout.respelled(name, _NAMES)

    columns = layout.columns_for([name for name in fields if top(name) != "next_obs"], spelled)
    after = {
        name: f"next_{columns[name[5:]]}"
        for name in fields
        if name[5:] in columns and top(name) == "next_obs"
    }
    rest = [name for name in fields if name not in columns and name not in after]
    return columns | after | layout.columns_for(rest, lambda name: f"_{name}")


def _rows(episode: Recording, columns: Mapping[str, str]) -> Columns:
    length = len(episode)
    is_done = (np.arange(length) == length - 1) & episode.ends_with("terminated")
    rows: Columns = {"rewards": np.zeros(length, np.float32), "dones": is_done.astype(np.int64)}
    for name, column in columns.items():
        values = episode.columns[name]
        is_number = len(values.shape) == 1 and values.dtype != object
        rows[column] = values[:, None] if is_number and top(column) in _VECTORS else values
    if any(column.startswith("rewards/") for column in rows):
        del rows["rewards"]
    return rows


def _describe(group: Any, episode: Recording, job: Job) -> None:
    """An episode's metadata, such as `success`, `model_file` and Isaac Lab's initial state."""
    about = episode.metadata if isinstance(episode.metadata, dict) else {}
    group.attrs.update(_as_attributes({k: v for k, v in about.items() if k not in _ADDED_KEYS}))
    group.attrs.update({"num_samples": len(episode), layout.MANIFEST: json.dumps(episode.metadata)})
    for key, value in about.items():
        if key.startswith(INITIAL_STATE) and (held := hdf5.from_json(value)) is not None:
            try:
                group[key] = held
            except (OSError, ValueError, TypeError):  # A field or another key has its place.
                job.note(f"the metadata {key!r} is kept only as JSON")


def _as_attributes(about: Any) -> dict[str, Any]:
    """The single values. An attribute has no room for a long list."""
    items = about.items() if isinstance(about, dict) else ()
    held = {key: hdf5.from_json(value) for key, value in items if key.isidentifier()}
    return {key: value for key, value in held.items() if value is not None and not np.ndim(value)}


def _masks(episode: Recording) -> list[str]:
    """The filter keys, such as train and valid, that the episode is tagged with."""
    given = episode.fact("masks")
    names = given if isinstance(given, list) else [given]
    return [name for name in names if isinstance(name, str) and name.strip("./")]


def _environment(job: Job) -> Any:
    if arguments := job.facts.agreed("dataset", "env_args"):
        return arguments
    if not (name := layout.fact("env_id", job)):
        job.note("no environment was recorded, so robomimic can train but not run rollouts")
    return {"env_name": name or "", "type": _GYM_TYPE, "env_kwargs": {}}

"""Writing a Minari dataset: HDF5, with images kept exact."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.formats.containers import hdf5
from diskreplay.formats.containers.text import parse_json
from diskreplay.formats.datasets import spaces
from diskreplay.formats.datasets.minari import DATA_FILE, SPACES
from diskreplay.formats.exporting import layout
from diskreplay.formats.job import Job
from diskreplay.formats.names import top
from diskreplay.formats.recording import FLAGS, Columns, Recording, flattened, nested
from diskreplay.formats.rows import Values, joined
from diskreplay.schema.field import is_text
from diskreplay.schema.nesting import is_under

_VERSION = "0.5.4"
_NAMES = {
    "obs": "observations",
    "action": "actions",
    "reward": "rewards",
    "terminated": "terminations",
    "truncated": "truncations",
}
_CREDITS = ("author", "author_email", "code_permalink", "description", "algorithm_name")
_SCORES = ("ref_min_score", "ref_max_score", "num_episodes_average_score")
_CREDITS_AND_SCORES = (*_CREDITS, "requirements", *_SCORES)
_STATISTICS = ("max", "min", "mean", "std", "sum")


def write(episodes: Iterable[Recording], fields: layout.Fields, path: Path, job: Job) -> list[str]:
    fields = layout.held(fields, job, "Minari", without=("ragged", "complex", "zero-sized"))
    layout.require_demonstrations(fields, job, "Minari", "parquet")
    if "next_obs" not in map(top, fields):
        raise UsageError(
            "Minari needs each episode's final observation, and there is no next_obs; pass "
            "--derive-next-obs, which drops the last step of each episode that did not terminate"
        )
    columns = _columns(fields)
    places = _places(columns)
    texts: dict[str, Any] = {columns[name]: (1, {" "}) for name in columns if is_text(fields[name])}
    (path / "data").mkdir(parents=True)
    with hdf5.h5py().File(path / "data" / DATA_FILE, "x", track_order=True) as file:
        for number, episode in enumerate(episodes):
            group = file.create_group(f"episode_{number}")
            for name, rows in _rows(episode, columns, job).items():
                hdf5.put(group, places.get(name, name), rows)
                if name in texts:
                    longest, characters = texts[name]
                    texts[name] = max(longest, *map(len, rows)), characters.union(*rows)
            group.attrs.update(_attributes(episode, number))
    about = _about(fields, texts, job) | {
        "dataset_id": _dataset_id(job.destination),
        "dataset_size": round((path / "data" / DATA_FILE).stat().st_size / 1e6, 1),
        layout.MANIFEST: layout.manifest(fields, columns, job),
    }
    layout.note_unplaced(job, "Minari", placed=about)
    (path / "data" / "metadata.json").write_text(json.dumps(about))
    return list(fields)


def _columns(fields: layout.Fields) -> dict[str, str]:
    """Whatever Minari has no place for goes among the infos."""
    own = [name for name in fields if top(name) in ("obs", "action")]
    own += [name for name in ("reward", *FLAGS) if name in fields]
    others = [name for name in fields if name not in own and not is_under(name, "next_obs")]
    infos = layout.columns_for(others, lambda name: name.removeprefix("info/"))
    columns = {name: layout.respelled(name, _NAMES) for name in own}
    return columns | {name: f"infos/{column}" for name, column in infos.items()}


def _places(columns: Mapping[str, str]) -> dict[str, str]:
    """Where in an episode's group each column lies: tuples' members are `_index_0` and so on."""

    def renamed(node: Any) -> Any:
        if isinstance(node, tuple):
            return {f"_index_{index}": renamed(part) for index, part in enumerate(node)}
        return {k: renamed(part) for k, part in node.items()} if isinstance(node, dict) else node

    tree = renamed(nested({column: column for column in columns.values()}))
    return {column: place[1:] for place, column in flattened(tree, "").items()}


def _rows(episode: Recording, columns: Mapping[str, str], job: Job) -> Columns:
    rows: Columns = {"rewards": np.zeros(len(episode), np.float32)}
    for name, column in columns.items():
        values = episode.columns[name]
        if is_under(name, "obs"):
            values = joined([values, episode.columns[f"next_{name}"][-1:]])
        elif is_under(column, "infos"):
            values = joined(
                [_reset_row(episode, column.removeprefix("infos/"), values, job), values]
            )
        rows[column] = values
    flags = layout.flags_that_end(episode, job)
    return rows | {_NAMES[name]: values for name, values in flags.items()}


def _reset_row(episode: Recording, key: str, values: Values, job: Job) -> Array:
    """Minari's infos begin with that of the reset, which an import keeps in the metadata."""
    row = np.full((1, *values.shape[1:]), "" if values.dtype == object else 0, values.dtype)
    known = episode.fact("reset_info")
    if isinstance(known, dict) and key in known and np.shape(known[key]) == row.shape[1:]:
        row[0] = known[key]
    else:
        job.note("fields that Minari has no place for are infos, after a first row of zeros")
    return row


def _attributes(episode: Recording, number: int) -> dict[str, Any]:
    attributes: dict[str, Any] = {"id": number, "total_steps": len(episode)}
    attributes |= {layout.MANIFEST: json.dumps(episode.metadata)}
    if "reward" in episode.columns:
        rewards = np.asarray(episode.columns["reward"], np.float64)
        with np.errstate(all="ignore"):
            attributes |= {f"rewards_{name}": getattr(rewards, name)() for name in _STATISTICS}
    if isinstance(seed := episode.fact("seed"), int) and 0 <= seed < 2**64:
        attributes["seed"] = seed
    if isinstance(options := episode.fact("options"), dict):
        for key, value in flattened(options, "options").items():
            if (held := hdf5.from_json(value)) is not None:  # Ours has the others, as JSON.
                attributes[key] = held
    return attributes


def _about(fields: layout.Fields, texts: dict[str, Any], job: Job) -> dict[str, Any]:
    facts = {key: layout.fact(key, job) for key in (*SPACES, "env_spec")}
    credits = {
        key: job.facts.metadata.get(key, job.facts.agreed("dataset", key))
        for key in _CREDITS_AND_SCORES
    }
    about = {key: value for key, value in credits.items() if value is not None}
    about |= {"total_episodes": job.episodes, "total_steps": job.steps, "data_format": "hdf5"}
    about |= {"jpeg_encoding": False, "minari_version": _VERSION}
    for (key, column), first in zip(SPACES.items(), ("obs", "action"), strict=True):
        given = facts.get(key)
        known = spaces.parts(parse_json(given, key) if isinstance(given, str) else None, column)
        if not known:
            job.note(f"no {key} was recorded, so it is written as wide as the dtypes allow")
        inner = nested({name: field for name, field in fields.items() if top(name) == first})
        about[key] = json.dumps(spaces.describe(inner[first], column, known, texts))
    if facts.get("env_spec"):
        about["env_spec"] = facts["env_spec"]
    else:
        job.note("no env_spec was recorded, so Minari's recover_environment() will not work")
    if job.derive_next_obs:
        about["derived_next_obs"] = job.derived_counts()
    return about


def _dataset_id(destination: Path) -> str:
    """Minari finds a dataset by its path under its root, which ends in a version."""
    root = (
        Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser().absolute()
    )
    is_inside = destination.is_relative_to(root)
    name = destination.relative_to(root).as_posix() if is_inside else destination.name
    return name if re.search(r"-v\d+$", name) else f"{name}-v0"

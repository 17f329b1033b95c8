"""RLDS, as TensorFlow Datasets writes it: one `tf.train.Example` an episode."""

import math
import re
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.formats import limits
from diskreplay.formats.containers import pictures, tfrecord
from diskreplay.formats.containers.folders import files_in
from diskreplay.formats.containers.text import plain, read_json, text_column
from diskreplay.formats.job import Job
from diskreplay.formats.names import usual_names, way_without
from diskreplay.formats.recording import (
    Columns,
    Recording,
    as_flags,
    chosen,
    ending_flags,
    nested,
    split_observations,
)
from diskreplay.formats.rows import Values, on_demand
from diskreplay.schema.nesting import is_under

_SHARD = re.compile(r".*-([^-]+)\.tfrecord-\d+-of-(\d+)")
_FLAGS = ("is_first", "is_last", "is_terminal")
Spec = dict[str, Any]


def matches(path: Path) -> bool:
    if path.is_file():
        return bool(_SHARD.fullmatch(path.name))
    return (path / "features.json").is_file() and (path / "dataset_info.json").is_file()


def read(path: Path, job: Job) -> Iterator[Recording]:
    folder = path.parent if path.is_file() else path
    specs = _specs(read_json(folder / "features.json"), "")
    if not any(key.startswith("steps/") for key in specs):
        raise UsageError("features.json describes no 'steps'")
    about = read_json(folder / "dataset_info.json")
    first = {
        "dataset": {
            k: about[k] for k in ("name", "version", "description", "citation") if k in about
        }
    }
    for split, file in _shards(path, about, job):
        try:
            for number, record in enumerate(tfrecord.records(file)):
                episode = _episode(f"{file.name}, record {number}", record, specs, job)
                if episode is not None:
                    episode.add_facts(split=split, **first)
                    first = {}
                    yield episode
        except tfrecord.DamagedRecord as damage:
            job.incomplete(f"{damage}, so its later episodes are lost")
    if path.is_dir():
        job.compare_count("episodes in the splits that are here", job.total, job.done)


def _shards(path: Path, about: dict[str, Any], job: Job) -> list[tuple[str, Path]]:
    files = [path] if path.is_file() else files_in(path, "*.tfrecord-*")
    shards = [(found[1], file) for file in files if (found := _SHARD.fullmatch(file.name))]
    for split in about.get("splits", ()) if path.is_dir() else ():
        lengths = [int(length) for length in split.get("shardLengths", ())]
        here = sum(name == split["name"] for name, _ in shards)
        if here < len(lengths):
            job.note(f"the split {split['name']!r} has {here} of its {len(lengths)} files")
        if here and lengths:
            job.total = (job.total or 0) + sum(lengths)
    return shards


def _specs(spec: Spec, name: str) -> dict[str, Spec]:
    """The description of each leaf, by the key that it has in a record."""
    limits.check_depth("features.json", name.count("/"))
    if name == "steps" and "sequence" in spec:
        spec = spec["sequence"]["feature"]
    if "featuresDict" not in spec:
        return {name: spec}
    children = spec["featuresDict"]["features"].items()
    prefix = f"{name}/" if name else ""
    return {k: v for key, child in children for k, v in _specs(child, prefix + key).items()}


def _episode(label: str, record: bytes, specs: dict[str, Spec], job: Job) -> Recording | None:
    stored = tfrecord.features(record)
    steps = {key[6:]: spec for key, spec in specs.items() if key.startswith("steps/")}
    names = usual_names([key for key in steps if key not in _FLAGS])
    rows, flags = {}, {}
    for key, spec in steps.items():
        if name := key if key in _FLAGS else job.choose(key, names[key]):
            if f"steps/{key}" not in stored:
                job.incomplete(f"{label} has no {key!r}", key)
                return None
            values = _decode(key, spec, tfrecord.values(stored[f"steps/{key}"]))
            if key in _FLAGS:
                flags[key] = as_flags(key, np.asarray(values))
            else:
                rows[name] = values
    if len(lengths := {len(values) for values in (rows | flags).values()}) > 1:
        job.incomplete(f"the fields of {label} differ in length: {sorted(lengths)}")
        return None
    episode = Recording(label, rows, _metadata(stored, specs, job))
    return _as_steps(episode, flags, job) if len(episode) else episode


def _metadata(stored: dict[str, Any], specs: dict[str, Spec], job: Job) -> dict[str, Any]:
    facts = {}
    for key, spec in specs.items():
        name = key.removeprefix("episode_metadata/")
        if key in stored and not key.startswith("steps/") and job.choose(key, key):
            values = _decode(key, spec, tfrecord.values(stored[key]))
            if values.size > limits.MAX_ENTRIES:
                job.note(f"{key!r} is left out: it is too large for metadata")
            else:
                facts[name] = plain(
                    np.asarray(values)[0] if len(values) == 1 else np.asarray(values)
                )
    return nested(facts)


def _as_steps(episode: Recording, flags: Columns, job: Job) -> Recording:
    """By the specification, the row with `is_last` only gives the final observation."""
    is_last, is_terminal = (name in flags and flags[name][-1] for name in _FLAGS[1:])
    if job.last_row is None:
        job.last_row = "observation" if is_last else "step"
        if not is_last:
            job.note("is_last is not set, so each record is an episode, and every row is a step")
    if job.last_row == "observation":
        rows, episode.columns, last = episode.columns, {}, {}
        for name, values in rows.items():
            if is_under(name, "obs"):
                episode.columns |= split_observations(name, values)
                continue
            episode.columns[name] = values[:-1]
            if (is_under(name, "action") or name == "reward") and np.any(np.asarray(values[-1:])):
                last[name] = plain(np.asarray(values[-1:])[0])
        if last:
            episode.add_facts(last_row=last)
            job.count(
                "episodes whose last row has an action or a reward, kept only as metadata "
                "(--last-row step makes it a step)"
            )
    episode.columns |= chosen(ending_flags(len(episode), is_terminal, not is_terminal), job)
    return episode


def _decode(key: str, spec: Spec, values: Any) -> Values:
    if "text" in spec:
        return text_column(map(bytes, values))
    if "classLabel" in spec:
        return np.asarray(values, np.int64)
    about = spec.get("tensor") or spec.get("image") or {}
    shape = tuple(int(size) for size in about.get("shape", {}).get("dimensions", ()))
    if "image" in spec:
        return pictures.images(key, values, partial(_pixels, about.get("dtype", "uint8")))
    if about.get("dtype") == "string" and not shape:
        return text_column(map(bytes, values))
    if not about or about["dtype"] == "string" or min(shape, default=1) < 1:
        raise UsageError(f"{key!r} has no fixed shape{way_without(key)}")
    dtype, encoding = np.dtype(about["dtype"]), about.get("encoding", "none")
    if encoding == "none":
        return np.asarray(values).astype(dtype, copy=False).reshape(-1, *shape)

    def read(start: int, stop: int) -> Array:
        limits.check_array(key, (stop - start, *shape), dtype.itemsize)
        rows, size = values[start:stop], math.prod(shape) * dtype.itemsize
        if encoding == "zlib":
            rows = [zlib.decompressobj().decompress(content, size) for content in rows]
        return np.frombuffer(b"".join(rows), dtype).reshape(stop - start, *shape)

    return on_demand(read, len(values))


def _pixels(dtype: str, image: Array) -> Array:
    if dtype == "float32":  # Each float is spread over a PNG's four channels.
        return image.view("<f4")
    return np.atleast_3d(image.astype(dtype, copy=False))

"""robomimic's HDF5: a group for each demonstration."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from diskreplay.formats.containers import hdf5
from diskreplay.formats.containers.text import by_number, parse_json
from diskreplay.formats.job import Job
from diskreplay.formats.recording import Recording, as_flags, chosen, ending_flags
from diskreplay.formats.rows import Window

_NAMES = {"actions": "action", "rewards": "reward"}


def matches(path: Path) -> bool:
    if not hdf5.is_hdf5(path):
        return False
    with hdf5.h5py().File(path, "r") as file:
        data = hdf5.child(file, "data") if "data" in list(file) else None
        return isinstance(data, hdf5.h5py().Group) and any(k.startswith("demo_") for k in data)


def read(path: Path, job: Job) -> Iterator[Recording]:
    with hdf5.h5py().File(path, "r") as file:
        data, masks = hdf5.child(file, "data"), _masks(file)
        about = hdf5.attributes(data)
        shared = {}
        if "env_args" in about:
            about["env_args"] = parse_json(about["env_args"], "env_args")
            shared = {"env_id": about["env_args"].get("env_name")}
        names, first = sorted(data, key=by_number), {"dataset": about}
        job.total, steps = len(names), 0
        for name in names:
            if (episode := _episode(name, hdf5.child(data, name), job)) is not None:
                episode.add_facts(demo=name, masks=masks[name], **shared, **first)
                first, steps = {}, steps + len(episode)
                yield episode
        if not job.complete_only:
            job.compare_count("steps", about.get("total"), steps)


def _masks(file: Any) -> dict[str, list[str]]:
    """The subsets, such as train and valid, that each demonstration is in."""
    masks = defaultdict(list)
    if "mask" in list(file):
        for mask, dataset in hdf5.datasets(hdf5.child(file, "mask")).items():
            for name in hdf5.Column(f"mask/{mask}", dataset).value():
                masks[name].append(mask)
    return masks


def _episode(name: str, group: Any, job: Job) -> Recording | None:
    stored = {key: hdf5.Column(key, dataset) for key, dataset in hdf5.datasets(group).items()}
    stored = {key: column for key, column in stored.items() if column.shape}
    if "actions" not in stored:
        job.incomplete(f"{name} has no actions")
        return None
    length, columns = stored["actions"].shape[0], {}
    for key, column in stored.items():
        if field := job.choose(key, _NAMES.get(key, key)):
            if column.shape[0] != length:
                rows = column.shape[0]
                job.incomplete(f"{name} has {rows} rows of {key!r} where {length} are due", key)
                return None
            columns[field] = Window(column).rows()
    if "dones" in stored and length:
        job.note("'dones' can mark any success, so only its last row decides terminated")
        is_done = as_flags("dones", stored["dones"].read())[-1]
        columns |= chosen(ending_flags(length, is_done, not is_done), job)
    metadata = hdf5.attributes(group)
    if metadata.pop("num_samples", length) != length:
        job.count("demonstrations whose num_samples is wrong")
    if "model_file" in metadata and not job.choose("model_file", "model_file"):
        del metadata["model_file"]
    return Recording(name, columns, metadata)

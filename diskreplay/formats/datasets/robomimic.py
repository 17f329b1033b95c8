"""robomimic's HDF5, with a group for each demonstration. LIBERO and Isaac Lab write it too."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from diskreplay.errors import UsageError
from diskreplay.formats.containers import hdf5
from diskreplay.formats.containers.folders import by_number, parts_of
from diskreplay.formats.containers.text import parse_json
from diskreplay.formats.exporting import layout
from diskreplay.formats.job import Job
from diskreplay.formats.recording import Recording, as_flags
from diskreplay.formats.rows import ReadAhead
from diskreplay.formats.tables import arrays
from diskreplay.formats.tables.table import FlatTable

INITIAL_STATE = "initial_state/"


def matches(path: Path) -> bool:
    if not (files := hdf5.series(path)):
        return False
    with hdf5.opened(files[0]) as root:
        data = root.group("data") if "data" in root.names() else None
        return data is not None and any(name.startswith("demo_") for name in data.names())


def read(path: Path, job: Job) -> Iterator[Recording]:
    files = parts_of(path, hdf5.SUFFIXES)
    if all(map(_is_ours, files)):
        for file in files:
            yield from _exported(file, job)
    else:
        yield from arrays.read(files, _tables, job)


def _is_ours(file: Path) -> bool:
    with hdf5.opened(file) as root:
        return layout.MANIFEST in root.attributes()


def _exported(file: Path, job: Job) -> Iterator[Recording]:
    """The manifest leaves nothing to guess."""
    with hdf5.opened(file) as root:
        job.adopt(parse_json(root.attributes()[layout.MANIFEST], "the manifest"))
        data: Any = root.group("data")
        job.total = job.done + len(data.names())
        for demo in sorted(data.names(), key=by_number):
            group = data.group(demo)
            found = group.columns()
            metadata = parse_json(group.attributes().get(layout.MANIFEST, "{}"), "episode metadata")
            keys = [
                key for key in found if key in job.declared or not key.startswith(INITIAL_STATE)
            ]
            wanted = {name: found[key] for key in keys if (name := job.choose(key, key))}
            if len({column.shape[:1] for column in wanted.values()}) > 1:
                raise UsageError(f"the arrays of {demo} differ in length")
            columns = {name: ReadAhead(c).rows() for name, c in wanted.items()}
            yield Recording(demo, columns, metadata)


def _tables(file: Path, job: Job) -> arrays.Tables:
    with hdf5.opened(file) as root:
        if (data := root.group("data")) is None:
            raise UsageError(f"{file} has no group 'data'")
        about, masks, steps = data.attributes(), _masks(root), 0
        shared = _environment(about) | _libero(about, job)
        for number, table in enumerate(arrays.tables(root, file.name, job)):
            table.label = table.metadata.pop("group", table.label).removeprefix("data/")
            table.metadata |= {"demo": table.label, "masks": masks[table.label], **shared}
            table.facts |= {} if number else about
            steps += _as_demonstration(table, job)
            yield table
        job.compare_count("steps", about.get("total"), steps)


def _environment(about: dict[str, Any]) -> dict[str, Any]:
    if "env_args" not in about:
        return {}
    about["env_args"] = parse_json(about["env_args"], "env_args")
    return {"env_id": about["env_args"].get("env_name")}


def _libero(about: dict[str, Any], job: Job) -> dict[str, Any]:
    if "problem_info" not in about:
        return {}
    if not job.observed:
        job.note(
            "LIBERO records a row's observation after its action. The rows are kept as they are, "
            "as its own loader does; --observed after gives each action the observation before it"
        )
    return {"task": parse_json(about["problem_info"], "problem_info").get("language_instruction")}


def _masks(root: hdf5.Group) -> dict[str, list[str]]:
    """The subsets, such as train and valid, that each demonstration is in."""
    masks = defaultdict(list)
    for mask, column in root.columns({"mask": "mask"} if "mask" in root.names() else {}).items():
        for name in column.value():
            masks[name].append(mask.removeprefix("mask/"))
    return masks


def _as_demonstration(table: FlatTable, job: Job) -> int:
    """Returns its length."""
    table.is_whole = True
    table.constant = [name for name in table.columns if name.startswith(INITIAL_STATE)]
    length = table.row_count(job)
    if "dones" in table.columns:
        table.names["dones"] = "dones"
        job.note("'dones' can mark any success, so only its last row decides terminated")
        is_done = bool(as_flags("dones", table.columns["dones"].whole())[-1:].any())
        table.ending = is_done, not is_done
    if table.metadata.pop("num_samples", length) != length:
        job.note("some demonstrations have a wrong num_samples")
    if "model_file" in table.metadata and not job.choose("model_file", "model_file"):
        del table.metadata["model_file"]
    return length

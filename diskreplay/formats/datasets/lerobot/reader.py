"""Reading LeRobot datasets, v2 and v3. The files count for more than what the metadata claims."""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from functools import partial
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.formats.containers import arrow, pictures
from diskreplay.formats.containers.folders import files_in
from diskreplay.formats.containers.text import json_records, plain, read_json, text_column
from diskreplay.formats.datasets.lerobot import language, modality
from diskreplay.formats.datasets.lerobot.cameras import Cameras
from diskreplay.formats.datasets.lerobot.names import (
    INDEXES,
    MANIFEST,
    METADATA,
    MODALITY,
    field_name,
    is_annotation,
)
from diskreplay.formats.job import Job
from diskreplay.formats.names import way_without
from diskreplay.formats.recording import Columns, Recording, as_flags, chosen
from diskreplay.formats.rows import ReadAhead, Rows, Values
from diskreplay.schema.casts import object_column
from diskreplay.schema.field import is_text

_LARGE_ROW = 1024
_USUAL_FILES = re.compile(
    r"(info|stats|episodes(_stats)?|tasks|modality|diskreplay\w*)(\.\w+)?|\..*"
)
_USUAL_ENTRIES = re.compile(r"episode_index|tasks?|length|dataset_(from|to)_index|.*/.*")


def matches(path: Path) -> bool:
    return (path / "meta" / "info.json").is_file()


def read(path: Path, job: Job) -> Iterator[Recording]:
    dataset, steps, seen = _Dataset(path, job), 0, dict[int, str]()
    job.total = len(dataset.episodes) or None
    for number, files, table in _episode_tables(dataset.files, dataset.large):
        if number in seen:
            raise UsageError(
                f"the rows of episode {number} are not together: see {seen[number]} and {files}"
            )
        seen[number] = files
        if (episode := dataset.episode(number, files, table, steps)) is not None:
            yield episode
        steps += len(table)
    job.count(
        "episodes in the metadata that have no data", len(dataset.episodes.keys() - seen.keys())
    )
    job.compare_count("episodes", dataset.info.get("total_episodes"), len(seen))
    job.compare_count("frames", dataset.info.get("total_frames"), steps)


def _episode_tables(files: list[Path], without: Collection[str]) -> Iterator[tuple[int, str, Any]]:
    """Each episode's number, the names of its files, and its rows."""
    for number, group in groupby(_runs(files, without), key=lambda run: run[0]):
        _, places, parts = zip(*group, strict=True)
        names = " and ".join(f"{file.parent.name}/{file.name}" for file in dict.fromkeys(places))
        yield number, names, arrow.pa().Table.from_batches(parts)


def _runs(files: list[Path], without: Collection[str]) -> Iterator[tuple[int, Path, Any]]:
    for file, batch in ((each, batch) for each in files for batch in _batches(each, without)):
        numbers = arrow.to_numpy("episode_index", batch["episode_index"]).ravel()
        cuts = np.flatnonzero(np.diff(numbers)) + 1
        for start, stop in pairwise([0, *cuts.tolist(), len(numbers)] if len(numbers) else []):
            yield int(numbers[start]), file, batch[start:stop]


def _batches(file: Path, without: Collection[str]) -> Iterator[Any]:
    names = arrow.schema_of(file).names if without else None
    return arrow.batches([file], names and [name for name in names if name not in without])


class _Dataset:
    def __init__(self, root: Path, job: Job) -> None:
        self._root, self._job = root, job
        self.info = read_json(root / "meta" / "info.json")
        _require_known_storage(root, self.info)
        self._features: dict[str, Any] = self.info["features"]
        self.episodes = {int(row["episode_index"]): row for row in self._listed("episodes")}
        self._tasks = {row["task_index"]: _task_text(row) for row in self._listed("tasks")}
        self._lists_tasks = any(map(_tasks_in, self.episodes.values()))
        self._own = None
        if (root / MANIFEST).exists():
            job.adopt(read_json(root / MANIFEST))
            # The file may have been edited since the export.
            if isinstance(about := job.metadata.get("dataset", {}), dict) and self._modality():
                job.metadata["dataset"] = about | self._modality()
            self._own = {row["episode_index"]: row for _, row in json_records(root / METADATA)}
        self.files, columns = _data_files(root)
        self.large = self._large_columns()
        self._annotations = [key for key in columns if self._holds_tasks(key)]
        self._cameras = Cameras(root, self.info, self.episodes, job)
        self._first = {"dataset": self._description()}
        self._note_what_is_left_out()

    def episode(self, number: int, files: str, table: Any, start: int) -> Recording | None:
        """`start` is its first row, counted through all the files."""
        label, listed = f"episode {number}", self.episodes.get(number, {})
        if listed.get("length", len(table)) != len(table):
            self._job.count("episodes whose length is not the one in the metadata")
        if "frame_index" in table.column_names:
            frames = arrow.to_numpy("frame_index", table["frame_index"]).ravel()
            if (np.diff(frames) != 1).any():
                self._job.incomplete(
                    f"the frames of {label} are out of order, or some are missing, in {files}"
                )
                return None
        columns = self._columns(table, start, _tasks_in(listed))
        if (videos := self._cameras.frames(number, table)) is None:
            return None
        columns |= videos
        if self._own is not None:
            return Recording(label, columns, self._own.get(number, {}).get("metadata", {}))
        metadata = {k: plain(v) for k, v in listed.items() if not _USUAL_ENTRIES.fullmatch(k)}
        metadata |= {key: self.info[key] for key in ("fps", "robot_type") if self.info.get(key)}
        metadata |= {"episode_index": number, "tasks": _tasks_in(listed)} | self._first
        self._first = {}
        return Recording(label, columns, metadata)

    def _description(self) -> dict[str, Any]:
        about = {"features": self._features, "codebase_version": self.info.get("codebase_version")}
        if self.info.get("tools"):
            about["tools"] = self.info["tools"]
        return about | self._modality()

    def _modality(self) -> dict[str, Any]:
        path = self._root / MODALITY
        return modality.kept(read_json(path), self._features) if path.exists() else {}

    def _note_what_is_left_out(self) -> None:
        for path in sorted((self._root / "meta").iterdir()):
            if not _USUAL_FILES.fullmatch(path.name):
                self._job.note(f"meta/{path.name} is left out")
        if len(splits := self.info.get("splits") or ()) > 1:
            self._job.note(f"the splits are left out, and all are imported: {json.dumps(splits)}")

    def _holds_tasks(self, key: str) -> bool:
        """Whether a column is one of GR00T's. It is kept as text, which any table of tasks fits."""
        if not is_annotation(key) or not (
            name := self._job.choose(key, field_name(key, self._features))
        ):
            return False
        if self._own is not None:
            return is_text(self._job.declared[name])
        for batch in arrow.batches(self.files, [key]):
            numbers = arrow.to_numpy(key, batch[key])
            if numbers.dtype.kind not in "iu" or numbers.size != len(numbers):
                return False
            if not set(numbers.ravel().tolist()) <= self._tasks.keys():
                self._job.note(f"{key!r} is kept as numbers, as some are not in the list of tasks")
                return False
        return True

    def _listed(self, what: str) -> Iterator[dict[str, Any]]:
        """A table of the metadata: JSON lines in v2, Parquet in v3."""
        meta = self._root / "meta"
        if (meta / f"{what}.jsonl").exists():
            yield from (row for _, row in json_records(meta / f"{what}.jsonl"))
        for file in files_in(meta, f"{what}.parquet", f"{what}/**/*.parquet"):
            names = [name for name in arrow.schema_of(file).names if name[:6] != "stats/"]
            for batch in arrow.batches([file], names):
                yield from batch.to_pylist()

    def _columns(self, table: Any, start: int, listed: list[str]) -> Columns:
        job = self._job
        columns: Columns = {}
        keys = {*table.column_names, *self._features}
        for key in (*table.column_names, *self.large):
            if key in (*INDEXES, "next.done") or key.startswith("__index_level_"):
                continue
            if name := job.choose(key, field_name(key, keys)):
                columns[name] = self._values(key, table, start)
        has_tasks = "task_index" in table.column_names or self._lists_tasks
        if has_tasks and "task" not in columns and (name := job.choose("task_index", "task")):
            columns[name] = self._task_texts(table, listed)
        if "next.done" in table.column_names and not job.declared and "next.terminated" not in keys:
            done = as_flags("next.done", arrow.to_numpy("next.done", table["next.done"]))
            truncated = as_flags("truncated", columns.get("truncated", np.zeros(len(done))))
            columns |= chosen({"terminated": done & ~truncated}, job)
            if "next.truncated" not in keys:
                job.note("'next.done' does not tell a time-out apart, and counts as terminated")
        return columns

    def _task_texts(self, table: Any, listed: list[str]) -> Array:
        """Some datasets give a task only in the list of episodes."""
        if "task_index" in table.column_names and (any(self._tasks.values()) or not listed):
            return self._looked_up("task_index", table)
        self._job.count("episodes that list several tasks, and get the first", len(listed) > 1)
        return text_column([next(iter(listed), "")] * len(table))

    def _looked_up(self, key: str, table: Any) -> Array:
        numbers = arrow.to_numpy(key, table[key]).ravel().tolist()
        if not set(numbers) <= self._tasks.keys():
            raise UsageError(
                f"a {key} is not in the list of tasks" + way_without(key.removesuffix("_index"))
            )
        return text_column(self._tasks[number] for number in numbers)

    def _large_columns(self) -> dict[str, ReadAhead]:
        """Images and the like, which are read apart from the rest of the table."""
        keys = [key for key, feature in self._features.items() if _is_large(feature)]
        parts = [arrow.schema_and_rows([file]) for file in self.files if keys]
        rows, large = sum(count for _, count in parts), {}
        for key in (key for key in keys if parts and key in parts[0][0].names):
            is_image = self._features[key]["dtype"] == "image"
            convert = self._encoded_images if is_image else partial(arrow.to_numpy, key)
            large[key] = ReadAhead(arrow.ArrowColumn(self.files, key, rows, convert))
        return large

    def _values(self, key: str, table: Any, start: int) -> Values:
        if key in self._annotations:
            return self._looked_up(key, table)
        if key in language.KEYS and hasattr(table[key].type, "value_type"):
            return language.to_text(table[key])
        if key not in self.large:
            return arrow.to_numpy(key, table[key])
        if self._features[key]["dtype"] != "image":
            return self.large[key].rows(start, start + len(table))

        def encoded(first: int, stop: int) -> Array:
            found = self.large[key].read(start + first, start + stop)
            return object_column([self._image_file(e) if isinstance(e, str) else e for e in found])

        return pictures.images(key, Rows(encoded, (len(table),), object))

    def _encoded_images(self, column: Any) -> Array:
        return object_column([entry["bytes"] or entry["path"] for entry in column.to_pylist()])

    def _image_file(self, name: str) -> bytes:
        path = Path(os.path.normpath(self._root / name))
        if not path.is_relative_to(self._root):
            raise UsageError(f"the image {name!r} lies outside the dataset")
        return path.read_bytes()


def _require_known_storage(root: Path, info: dict[str, Any]) -> None:
    if (storage := info.get("storage_format") or "lerobot") != "lerobot":
        raise UsageError(
            f"{root} has the storage_format {storage!r}; only LeRobot's own, of Parquet and MP4 "
            "files, can be imported"
        )
    if (version := str(info.get("codebase_version"))).startswith("v1."):
        raise UsageError(f"{root} is LeRobot {version}; only v2 and v3 can be imported")


def _data_files(root: Path) -> tuple[list[Path], tuple[str, ...]]:
    """With their columns. A file without the indexes that most have is none of the dataset's."""
    files = files_in(root, "data/**/*.parquet")
    columns = {file: tuple(sorted(arrow.schema_of(file).names)) for file in files}
    counts = Counter(own for own in columns.values() if "episode_index" in own)
    usual = max(counts, key=counts.__getitem__, default=("episode_index",))
    for file, own in columns.items():
        if missing := sorted({*usual} & {*INDEXES} - {*own}):
            raise UsageError(
                f"{file} is no table of this dataset, as it has no {missing[0]!r}; move it away"
            )
    return files, usual


def _tasks_in(listed: dict[str, Any]) -> list[str]:
    tasks = listed.get("tasks") or listed.get("task") or []
    return [tasks] if isinstance(tasks, str) else list(plain(tasks))


def _is_large(feature: dict[str, Any]) -> bool:
    return feature.get("dtype") == "image" or (
        feature.get("dtype") != "video" and math.prod(feature.get("shape") or ()) >= _LARGE_ROW
    )


def _task_text(row: dict[str, Any]) -> str:
    """In v3 the text is a pandas index, whose column has no fixed name."""
    return row.get("task", next((value for value in row.values() if isinstance(value, str)), ""))

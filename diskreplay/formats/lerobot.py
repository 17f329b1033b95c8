"""Reading LeRobot datasets, v2 and v3. The files count for more than what the metadata claims."""

import os
import re
from collections.abc import Collection, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.formats.containers import arrow, pictures
from diskreplay.formats.containers.text import files_in, json_records, plain, read_json, text_column
from diskreplay.formats.job import Job
from diskreplay.formats.recording import Columns, Recording, as_flags, chosen

INDEXES = ("frame_index", "episode_index", "index", "task_index")
NAMES = {"next.reward": "reward", "next.terminated": "terminated", "next.truncated": "truncated"}
METADATA = "meta/diskreplay_episodes.jsonl"
MANIFEST = "meta/diskreplay.json"


def matches(path: Path) -> bool:
    return (path / "meta" / "info.json").is_file()


def read(path: Path, job: Job) -> Iterator[Recording]:
    dataset, steps, seen = _Dataset(path, job), 0, set()
    job.total = len(dataset.episodes) or None
    for number, table in _episode_tables(files_in(path, "data/**/*.parquet")):
        if number in seen:
            raise UsageError(f"the rows of episode {number} are not together")
        seen.add(number)
        steps += len(table)
        if (episode := dataset.episode(number, table)) is not None:
            yield episode
    job.count("episodes in the metadata that have no data", len(dataset.episodes.keys() - seen))
    job.compare_count("episodes", dataset.info.get("total_episodes"), len(seen))
    job.compare_count("frames", dataset.info.get("total_frames"), steps)


def _episode_tables(files: list[Path]) -> Iterator[tuple[int, Any]]:
    parts: list[Any] = []
    current = -1
    for batch in arrow.batches(files):
        numbers = arrow.to_numpy("episode_index", batch["episode_index"]).ravel()
        cuts = np.flatnonzero(np.diff(numbers)) + 1
        for start, stop in pairwise([0, *cuts.tolist(), len(numbers)] if len(numbers) else []):
            if parts and numbers[start] != current:
                yield current, arrow.pa().Table.from_batches(parts)
                parts = []
            current = int(numbers[start])
            parts.append(batch[start:stop])
    if parts:
        yield current, arrow.pa().Table.from_batches(parts)


def _field_name(key: str, keys: Collection[str]) -> str:
    """Dots nest, except after a part that is a feature by itself."""
    if key in NAMES:
        return NAMES[key]
    parts = key.split(".")
    depth = next((n for n in range(1, len(parts)) if ".".join(parts[:n]) in keys), len(parts))
    name = "/".join([*parts[: depth - 1], ".".join(parts[depth - 1 :])])
    return re.sub(r"^observation(?=/|$)", "obs", name)


class _Dataset:
    def __init__(self, root: Path, job: Job) -> None:
        self._root, self._job = root, job
        self.info = read_json(root / "meta" / "info.json")
        self._features: dict[str, Any] = self.info["features"]
        self.episodes = {int(row["episode_index"]): row for row in self._listed("episodes")}
        self._tasks = {row["task_index"]: _task_text(row) for row in self._listed("tasks")}
        self._own = None
        if (root / MANIFEST).exists():
            job.adopt(read_json(root / MANIFEST))
            self._own = {row["episode_index"]: row for _, row in json_records(root / METADATA)}
        self._cameras = self._find_cameras()
        about = {"features": self._features, "tasks": self._tasks}
        self._first = {"dataset": about | {"codebase_version": self.info.get("codebase_version")}}

    def episode(self, number: int, table: Any) -> Recording | None:
        label, listed = f"episode {number}", self.episodes.get(number, {})
        if listed.get("length", len(table)) != len(table):
            self._job.count("episodes whose length is not the one in the metadata")
        if "frame_index" in table.column_names:
            frames = arrow.to_numpy("frame_index", table["frame_index"]).ravel()
            if (np.diff(frames) != 1).any():
                self._job.incomplete(f"the frames of {label} are out of order, or some are missing")
                return None
        columns = self._columns(table)
        for key, (name, files) in self._cameras.items():
            if (video := self._video(key, files, number, table)) is None:
                problem = f"the video {key!r} of {label} is missing, damaged or too short"
                self._job.incomplete(problem, key)
                return None
            columns[name] = video
        if self._own is not None:
            return Recording(label, columns, self._own.get(number, {}).get("metadata", {}))
        metadata = {key: self.info[key] for key in ("fps", "robot_type") if self.info.get(key)}
        metadata |= {"episode_index": number, "tasks": plain(listed.get("tasks", []))} | self._first
        self._first = {}
        return Recording(label, columns, metadata)

    def _listed(self, what: str) -> Iterator[dict[str, Any]]:
        """A table of the metadata: JSON lines in v2, Parquet in v3."""
        meta = self._root / "meta"
        if (meta / f"{what}.jsonl").exists():
            yield from (row for _, row in json_records(meta / f"{what}.jsonl"))
        for file in files_in(meta, f"{what}.parquet", f"{what}/**/*.parquet"):
            with arrow.open_parquet(file) as opened:
                names = [name for name in opened.schema_arrow.names if name[:6] != "stats/"]
            for batch in arrow.batches([file], names):
                yield from batch.to_pylist()

    def _columns(self, table: Any) -> Columns:
        job, columns = self._job, {}
        keys = {*table.column_names, *self._features}
        for key in table.column_names:
            if key in (*INDEXES, "next.done") or key.startswith("__index_level_"):
                continue
            if name := job.choose(key, _field_name(key, keys)):
                columns[name] = self._values(key, table[key])
        if "task_index" in table.column_names and (name := job.choose("task_index", "task")):
            numbers = arrow.to_numpy("task_index", table["task_index"]).ravel().tolist()
            if not set(numbers) <= self._tasks.keys():
                raise UsageError("a task_index is not in the list of tasks; see --exclude task")
            columns[name] = text_column(self._tasks[number] for number in numbers)
        if "next.done" in table.column_names and not job.declared and "next.terminated" not in keys:
            done = as_flags("next.done", arrow.to_numpy("next.done", table["next.done"]))
            truncated = as_flags("truncated", columns.get("truncated", np.zeros(len(done))))
            columns |= chosen({"terminated": done & ~truncated}, job)
            if "next.truncated" not in keys:
                job.note("'next.done' does not tell a time-out apart, and counts as terminated")
        return columns

    def _values(self, key: str, column: Any) -> Array:
        if self._features.get(key, {}).get("dtype") != "image":
            return arrow.to_numpy(key, column)
        images = [entry["bytes"] or self._image_file(entry["path"]) for entry in column.to_pylist()]
        return pictures.decode_images(key, images)

    def _image_file(self, name: str) -> bytes:
        path = Path(os.path.normpath(self._root / name))
        if not path.is_relative_to(self._root):
            raise UsageError(f"the image {name!r} lies outside the dataset")
        return path.read_bytes()

    def _find_cameras(self) -> dict[str, tuple[str, dict[tuple[int, ...], Path]]]:
        """Each camera's field and files. They are found by number, as templates can be wrong."""
        videos, cameras = files_in(self._root, "videos/**/*.mp4"), {}
        for key, feature in self._features.items():
            if feature.get("dtype") != "video":
                continue
            if not (name := self._job.choose(key, _field_name(key, self._features))):
                continue
            if own := [path for path in videos if key in path.relative_to(self._root).parts]:
                cameras[key] = name, {_numbers(path): path for path in own}
            else:
                self._job.note(f"the camera {key!r} is left out: it has no video files")
        return cameras

    def _video(
        self, key: str, files: dict[tuple[int, ...], Path], number: int, table: Any
    ) -> Array | None:
        listed, prefix = self.episodes.get(number, {}), f"videos/{key}/"
        place: tuple[int, ...] = (number,)
        start, fps = 0.0, float(self.info["fps"])
        if f"{prefix}file_index" in listed:
            place = listed[f"{prefix}chunk_index"], listed[f"{prefix}file_index"]
            start = listed[f"{prefix}from_timestamp"]
        first = table["frame_index"][0].as_py() if "frame_index" in table.column_names else 0
        start += int(np.ravel(first)[0]) / fps
        if round((listed.get(f"{prefix}to_timestamp", 1e12) - start) * fps) < len(table):
            return None
        path = files.get(place)
        return pictures.read_video(key, path, start, len(table), fps) if path else None


def _numbers(path: Path) -> tuple[int, ...]:
    """A video's episode in v2, and its chunk and file in v3."""
    name = path.stem if path.stem.startswith("episode") else f"{path.parent.name}/{path.stem}"
    return tuple(int(digits) for digits in re.findall(r"[0-9]+", name))


def _task_text(row: dict[str, Any]) -> str:
    """In v3 the text is a pandas index, whose column has no fixed name."""
    return row.get("task", next((value for value in row.values() if isinstance(value, str)), ""))

"""Reading LeRobot datasets, v2 and v3. The files count for more than what the metadata claims."""

import math
import os
import re
from collections.abc import Collection, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.formats.containers import arrow, pictures
from diskreplay.formats.containers.folders import files_in
from diskreplay.formats.containers.text import json_records, plain, read_json, text_column
from diskreplay.formats.containers.video import Clip
from diskreplay.formats.job import Job
from diskreplay.formats.names import way_without
from diskreplay.formats.recording import Columns, Recording, as_flags, chosen
from diskreplay.formats.rows import ReadAhead, Rows, Values
from diskreplay.schema.casts import object_column

INDEXES = ("frame_index", "episode_index", "index", "task_index")
NAMES = {"next.reward": "reward", "next.terminated": "terminated", "next.truncated": "truncated"}
METADATA = "meta/diskreplay_episodes.jsonl"
MANIFEST = "meta/diskreplay.json"
_LARGE_ROW = 1024
_DEPTH_BITS = 12


def matches(path: Path) -> bool:
    return (path / "meta" / "info.json").is_file()


def read(path: Path, job: Job) -> Iterator[Recording]:
    dataset, steps, seen = _Dataset(path, job), 0, set()
    job.total = len(dataset.episodes) or None
    for number, table in _episode_tables(dataset.files, dataset.large):
        if number in seen:
            raise UsageError(f"the rows of episode {number} are not together")
        seen.add(number)
        if (episode := dataset.episode(number, table, steps)) is not None:
            yield episode
        steps += len(table)
    job.count("episodes in the metadata that have no data", len(dataset.episodes.keys() - seen))
    job.compare_count("episodes", dataset.info.get("total_episodes"), len(seen))
    job.compare_count("frames", dataset.info.get("total_frames"), steps)


def _episode_tables(files: list[Path], without: Collection[str]) -> Iterator[tuple[int, Any]]:
    parts: list[Any] = []
    current = -1
    for batch in (batch for file in files for batch in _batches(file, without)):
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


def _batches(file: Path, without: Collection[str]) -> Iterator[Any]:
    names = arrow.schema_and_rows([file])[0].names if without else None
    return arrow.batches([file], names and [name for name in names if name not in without])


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
        self.files = files_in(root, "data/**/*.parquet")
        self.large = self._large_columns()
        self._cameras = self._find_cameras()
        job.videos = [name for name, _ in self._cameras.values()]
        job.video_steps = self._steps_on_video()
        about = {"features": self._features, "tasks": self._tasks}
        self._first = {"dataset": about | {"codebase_version": self.info.get("codebase_version")}}

    def episode(self, number: int, table: Any, start: int) -> Recording | None:
        """`start` is its first row, counted through all the files."""
        label, listed = f"episode {number}", self.episodes.get(number, {})
        if listed.get("length", len(table)) != len(table):
            self._job.count("episodes whose length is not the one in the metadata")
        if "frame_index" in table.column_names:
            frames = arrow.to_numpy("frame_index", table["frame_index"]).ravel()
            if (np.diff(frames) != 1).any():
                self._job.incomplete(f"the frames of {label} are out of order, or some are missing")
                return None
        columns = self._columns(table, start)
        for key, (name, _) in self._cameras.items():
            if (video := self._video(key, number, table)) is None:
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

    def _columns(self, table: Any, start: int) -> Columns:
        job = self._job
        columns: Columns = {}
        keys = {*table.column_names, *self._features}
        for key in (*table.column_names, *self.large):
            if key in (*INDEXES, "next.done") or key.startswith("__index_level_"):
                continue
            if name := job.choose(key, _field_name(key, keys)):
                columns[name] = self._values(key, table, start)
        if "task_index" in table.column_names and (name := job.choose("task_index", "task")):
            numbers = arrow.to_numpy("task_index", table["task_index"]).ravel().tolist()
            if not set(numbers) <= self._tasks.keys():
                raise UsageError("a task_index is not in the list of tasks" + way_without("task"))
            columns[name] = text_column(self._tasks[number] for number in numbers)
        if "next.done" in table.column_names and not job.declared and "next.terminated" not in keys:
            done = as_flags("next.done", arrow.to_numpy("next.done", table["next.done"]))
            truncated = as_flags("truncated", columns.get("truncated", np.zeros(len(done))))
            columns |= chosen({"terminated": done & ~truncated}, job)
            if "next.truncated" not in keys:
                job.note("'next.done' does not tell a time-out apart, and counts as terminated")
        return columns

    def _large_columns(self) -> dict[str, ReadAhead]:
        """Images and the like, which are read apart from the rest of the table."""
        keys = [key for key, feature in self._features.items() if _is_large(feature)]
        parts = [arrow.schema_and_rows([file]) for file in self.files if keys]
        rows, large = sum(count for _, count in parts), {}
        for key in (key for key in keys if parts and key in parts[0][0].names):
            is_image = self._features[key]["dtype"] == "image"
            convert = self._encoded_images if is_image else partial(arrow.to_numpy, key)
            large[key] = ReadAhead(arrow.Column(self.files, key, rows, convert))
        return large

    def _values(self, key: str, table: Any, start: int) -> Values:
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

    def _video_file(self, key: str, number: int) -> Path | None:
        listed, prefix = self.episodes.get(number, {}), f"videos/{key}/"
        place: tuple[int, ...] = (number,)
        if f"{prefix}file_index" in listed:
            place = listed[f"{prefix}chunk_index"], listed[f"{prefix}file_index"]
        return self._cameras[key][1].get(place)

    def _steps_on_video(self) -> int:
        filmed = (n for n in self.episodes if all(self._video_file(k, n) for k in self._cameras))
        listed = sum(self.episodes[number].get("length", 0) for number in filmed)
        return listed or int(self.info.get("total_frames") or 0)

    def _video(self, key: str, number: int, table: Any) -> Values | None:
        """Damage may show only as the frames are read. To skip it, they are decoded once before."""
        listed, fps = self.episodes.get(number, {}), float(self.info["fps"])
        first = table["frame_index"][0].as_py() if "frame_index" in table.column_names else 0
        start = listed.get(f"videos/{key}/from_timestamp", 0) + int(np.ravel(first)[0]) / fps
        room = round((listed.get(f"videos/{key}/to_timestamp", 1e12) - start) * fps)
        problem = f"the video {key!r} of episode {number} is missing, damaged or too short"
        if (path := self._video_file(key, number)) and room >= len(table):
            depths = _depths(key, self._features[key], self._job)
            clip = Clip(
                path, (start, len(table), fps), self._job.with_ways_on(problem, key), depths
            )
            if clip.bits and (not self._job.complete_only or clip.is_whole()):
                _check_bits(key, clip.bits, depths is not None, self._job)
                return ReadAhead(clip).rows()
        self._job.incomplete(problem, key)
        return None


def _is_large(feature: dict[str, Any]) -> bool:
    return feature.get("dtype") == "image" or (
        feature.get("dtype") != "video" and math.prod(feature.get("shape") or ()) >= _LARGE_ROW
    )


def _depths(key: str, feature: dict[str, Any], job: Job) -> Array | None:
    """For a depth camera, the distance that each grey level of its video stands for."""
    about = feature.get("info") or feature.get("video_info") or {}
    if not (about.get("is_depth_map") or about.get("video.is_depth_map")):
        return None
    if about.get("video.depth_max") is None:
        job.note(f"{key!r} is a depth map with no scale, so it is kept as the video's RGB")
        return None
    near, far = float(about["video.depth_min"]), float(about["video.depth_max"])
    if about.get("video.use_log", True):
        shift = float(about["video.shift"])
        metres = np.geomspace(near + shift, far + shift, 2**_DEPTH_BITS) - shift
    else:
        metres = np.linspace(near, far, 2**_DEPTH_BITS)
    if about.get("depth_unit", "mm") == "mm" and far < 2**16 / 1000:
        job.note(f"{key!r} is depth in millimetres, from {_DEPTH_BITS}-bit video")
        return np.rint(metres * 1000).astype(np.uint16)
    job.note(f"{key!r} is depth in metres, from {_DEPTH_BITS}-bit video")
    return metres.astype(np.float32)


def _check_bits(key: str, bits: int, is_depth: bool, job: Job) -> None:
    if is_depth and bits != _DEPTH_BITS:
        raise UsageError(
            f"the depth video {key!r} has {bits} bits a pixel where {_DEPTH_BITS} are due"
            + way_without(key)
        )
    if not is_depth and bits > 8:
        job.note(f"{key!r} is {bits}-bit video, and is reduced to 8-bit RGB")


def _numbers(path: Path) -> tuple[int, ...]:
    """A video's episode in v2, and its chunk and file in v3."""
    name = path.stem if path.stem.startswith("episode") else f"{path.parent.name}/{path.stem}"
    return tuple(int(digits) for digits in re.findall(r"[0-9]+", name))


def _task_text(row: dict[str, Any]) -> str:
    """In v3 the text is a pandas index, whose column has no fixed name."""
    return row.get("task", next((value for value in row.values() if isinstance(value, str)), ""))

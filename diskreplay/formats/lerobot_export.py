"""Writing a LeRobot v3 dataset. Images are exact PNGs, unless video is asked for."""

import json
from collections.abc import Iterable
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.formats import layout, lerobot
from diskreplay.formats.containers import arrow, pictures
from diskreplay.formats.containers.video import VideoWriter
from diskreplay.formats.job import Job
from diskreplay.formats.recording import Columns, Recording
from diskreplay.schema.field import Field, is_text
from diskreplay.schema.nesting import is_under

_DATA = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_VIDEO = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
_FILES_A_CHUNK, _FILE_MEGABYTES, _USUAL_FPS = 1000, 100, 30
_ADDED = dict.fromkeys(lerobot.INDEXES, Field((), np.int64)) | {"timestamp": Field((), np.float32)}


def write(episodes: Iterable[Recording], fields: layout.Fields, path: Path, job: Job) -> list[str]:
    if job.derive_next_obs:
        raise UsageError("LeRobot has no place for next_obs; leave out --derive-next-obs")
    if any(is_under(name, "next_obs") for name in fields):
        job.note("next_obs is left out, and so each final observation: LeRobot has no place for it")
    fields = {name: field for name, field in fields.items() if not is_under(name, "next_obs")}
    fields = layout.held(fields, job, "LeRobot", without=("ragged", "complex", "zero-sized"))
    episodes = iter(episodes)
    if (first := next(episodes, None)) is not None:
        with closing(_Writer(path, fields, first, job)) as writer:
            for episode in chain([first], episodes):
                writer.add(episode)
        writer.describe()
    return list(fields)


def _is_image(field: Field) -> bool:
    return field.dtype == np.uint8 and len(field.shape) == 3 and field.shape[2] == 3


def _key(name: str, field: Field) -> str:
    if name == "obs":
        return "observation.image" if _is_image(field) else "observation.state"
    keys = {name: key for key, name in lerobot.NAMES.items()}
    return keys.get(name) or layout.respelled(name, {"obs": "observation"}).replace("/", ".")


def _keys(fields: layout.Fields) -> dict[str, str]:
    """Each field's feature. A store's task and timestamp take the place of the ones we add."""
    standard = {}
    if "task" in fields and is_text(fields["task"]):
        standard["task"] = "task_index"
    if (clock := fields.get("timestamp")) and not clock.shape and clock.dtype.kind == "f":
        standard["timestamp"] = "timestamp"
    others, reserved = [n for n in fields if n not in standard], (*_ADDED, "next.done", "task")
    return standard | layout.columns_for(others, lambda name: _key(name, fields[name]), reserved)


class _Writer:
    def __init__(self, root: Path, fields: layout.Fields, first: Recording, job: Job) -> None:
        self._root, self._job, self._own = root, job, fields
        self._fps, self._robot = _fps(first, job), first.fact("robot_type")
        self._source = first.fact("dataset")
        self._keys = _keys(fields)
        self._fields = _ADDED | {
            key: fields[n] for n, key in self._keys.items() if key != "task_index"
        }
        if "terminated" in fields or "truncated" in fields:
            self._fields["next.done"] = Field((), bool)
        self._cameras = [key for key in self._fields if self._is_video(key)]
        self._videos: dict[str, VideoWriter] = {}
        self._tasks: dict[str, int] = {}
        self._stats: dict[str, _Moments] = {}
        self._episodes = self._rows = self._file = self._file_bytes = 0
        self._data = arrow.Appender(root / _DATA.format(**self._place()))
        self._index = arrow.Appender(root / "meta/episodes/chunk-000/file-000.parquet")
        (root / "meta").mkdir(parents=True)
        self._metadata = (root / lerobot.METADATA).open("x")

    def add(self, episode: Recording) -> None:
        if self._file_bytes > _FILE_MEGABYTES * 10**6:
            self._close_files()
            self._file, self._file_bytes = self._file + 1, 0
            self._data = arrow.Appender(self._root / _DATA.format(**self._place()))
        columns, tasks = self._columns(episode)
        moments: dict[str, _Moments] = {}
        for block in Recording(episode.name, columns).blocks():
            self._write(block.columns)
            _merge(moments, self._measure(block.columns))
        row = {"episode_index": self._episodes, "tasks": tasks, "length": len(episode)}
        row |= {f"data/{key}": value for key, value in self._place().items()}
        row |= {"dataset_from_index": self._rows, "dataset_to_index": self._rows + len(episode)}
        for key in self._cameras:
            row |= self._span(key, len(episode))
        for key, found in moments.items():
            row |= {f"stats/{key}/{name}": value for name, value in found.summary().items()}
        _merge(self._stats, moments)
        row |= {"meta/episodes/chunk_index": 0, "meta/episodes/file_index": 0}
        self._index.add({key: [value] for key, value in row.items()})
        own = {"episode_index": self._episodes, "metadata": episode.metadata}
        self._metadata.write(json.dumps(own) + "\n")
        self._episodes, self._rows = self._episodes + 1, self._rows + len(episode)

    def close(self) -> None:
        self._close_files()
        self._index.close()
        self._metadata.close()

    def describe(self) -> None:
        info = {
            "codebase_version": "v3.0",
            "robot_type": self._robot,
            "total_episodes": self._episodes,
            "total_frames": self._rows,
            "total_tasks": len(self._tasks),
            "chunks_size": _FILES_A_CHUNK,
            "data_files_size_in_mb": _FILE_MEGABYTES,
            "video_files_size_in_mb": 2 * _FILE_MEGABYTES,
            "fps": self._fps,
            "splits": {"train": f"0:{self._episodes}"},
            "data_path": _DATA,
            "video_path": _VIDEO if self._cameras else None,
            "features": {key: self._feature(key) for key in self._fields},
        }
        stats = {key: moments.summary() for key, moments in self._stats.items()}
        documents = {"meta/info.json": info, "meta/stats.json": stats}
        documents[lerobot.MANIFEST] = layout.manifest(self._own, self._keys)
        for name, content in documents.items():
            (self._root / name).write_text(json.dumps(content, indent=2))
        _write_tasks(self._root / "meta/tasks.parquet", list(self._tasks))

    def _is_video(self, key: str) -> bool:
        field = self._fields[key]
        if not (self._job.video and _is_image(field)):
            return False
        if field.shape[0] % 2 or field.shape[1] % 2:
            self._job.note(f"{key!r} is kept as images: H.264 needs an even height and width")
            return False
        self._job.note(f"{key!r} is H.264 video, which is lossy")
        return True

    def _place(self) -> dict[str, int]:
        chunk, file = divmod(self._file, _FILES_A_CHUNK)
        return {"chunk_index": chunk, "file_index": file}

    def _columns(self, episode: Recording) -> tuple[Columns, list[str]]:
        frames = np.arange(len(episode), dtype=np.int64)
        own = {key: episode.columns[name] for name, key in self._keys.items()}
        tasks = list(own.pop("task_index", [str(episode.fact("env_id") or "")] * len(episode)))
        numbers = [self._tasks.setdefault(task, len(self._tasks)) for task in tasks]
        columns: Columns = {
            "timestamp": (frames / self._fps).astype(np.float32),
            "frame_index": frames,
            "episode_index": np.full_like(frames, self._episodes),
            "index": self._rows + frames,
            "task_index": np.array(numbers, np.int64),
        }
        if (
            self._cameras
            and np.abs(own.get("timestamp", 0) - frames / self._fps).max() > 1e-4
            and "timestamp" in own
        ):
            self._job.note("timestamp is rewritten as frame / fps, which is how video is found")
            own["timestamp"] = (frames / self._fps).astype(own["timestamp"].dtype)
        if "next.done" in self._fields:
            is_done = episode.ends_with("terminated") or episode.ends_with("truncated")
            columns["next.done"] = (frames == frames[-1]) & is_done
        return columns | own, list(dict.fromkeys(tasks))

    def _encoded(self, key: str, values: Array) -> Any:
        """A feature of shape (1,) is a plain value in the table."""
        field = self._fields[key]
        if not _is_image(field):
            return arrow.to_arrow(values.ravel() if field.shape == (1,) else values, field)
        kind = arrow.pa().struct([("bytes", arrow.pa().binary()), ("path", arrow.pa().string())])
        return arrow.pa().array([{"bytes": pictures.encode_png(frame)} for frame in values], kind)

    def _write(self, block: Columns) -> None:
        table = {k: self._encoded(k, v) for k, v in block.items() if k not in self._cameras}
        self._data.add(table)
        self._file_bytes += sum(column.nbytes for column in table.values())
        for key in self._cameras:
            self._film(key, block[key])

    def _film(self, key: str, frames: Array) -> None:
        path = self._root / _VIDEO.format(video_key=key, **self._place())
        if key not in self._videos:
            self._videos[key] = VideoWriter(path, frames.shape[1], frames.shape[2], self._fps)
        size = path.stat().st_size if path.exists() else 0
        self._videos[key].add(frames)
        self._file_bytes += path.stat().st_size - size if path.exists() else 0

    def _span(self, key: str, length: int) -> dict[str, Any]:
        """Where a camera's last `length` frames are."""
        end = self._videos[key].frames
        times = {"from_timestamp": (end - length) / self._fps, "to_timestamp": end / self._fps}
        return {f"videos/{key}/{name}": value for name, value in (self._place() | times).items()}

    def _measure(self, block: Columns) -> dict[str, "_Moments"]:
        numeric = {key: values for key, values in block.items() if values.dtype != object}
        return {key: _Moments(v, _is_image(self._fields[key])) for key, v in numeric.items()}

    def _feature(self, key: str) -> dict[str, Any]:
        field = self._fields[key]
        feature: dict[str, Any] = {"dtype": "string" if is_text(field) else field.dtype.name}
        feature |= {"shape": list(field.shape or (1,)), "names": None}
        with suppress(KeyError, TypeError):
            feature["names"] = self._source["features"][key]["names"]
        if _is_image(field):
            feature |= {"dtype": "image", "names": ["height", "width", "channels"]}
        if key in self._cameras:
            about = {"height": field.shape[0], "width": field.shape[1], "channels": 3}
            about |= {
                "codec": "h264",
                "pix_fmt": "yuv420p",
                "is_depth_map": False,
                "fps": self._fps,
            }
            info = {f"video.{name}": value for name, value in about.items()}
            feature |= {"dtype": "video", "info": info | {"has_audio": False}}
        return feature

    def _close_files(self) -> None:
        self._data.close()
        while self._videos:
            self._videos.popitem()[1].close()


class _Moments:
    """The statistics that policies normalise by. Those of an image are by channel, from 0 to 1."""

    def __init__(self, values: Array, is_image: bool) -> None:
        self.count, self._shape = len(values), (3, 1, 1) if is_image else values.shape[1:] or (1,)
        if is_image:
            stride = max(max(values.shape[1:3]) // 100, 1)
            values = values[:: -(-len(values) // 100), ::stride, ::stride].reshape(-1, 3) / 255
        values = values.astype(np.float64)
        with np.errstate(all="ignore"):
            self.low, self.high = values.min(axis=0), values.max(axis=0)
            self.mean, self.variance = values.mean(axis=0), values.var(axis=0)

    def merge(self, other: "_Moments") -> "_Moments":
        self.count += other.count
        with np.errstate(all="ignore"):
            share, shift = other.count / self.count, other.mean - self.mean
            self.variance = (1 - share) * (
                self.variance + share * shift**2
            ) + share * other.variance
            self.mean = self.mean + share * shift
        self.low, self.high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return self

    def summary(self) -> dict[str, Any]:
        found = {"min": self.low, "max": self.high, "mean": self.mean, "std": self.variance**0.5}
        lists = {name: np.reshape(value, self._shape).tolist() for name, value in found.items()}
        return lists | {"count": [self.count]}


def _merge(totals: dict[str, _Moments], more: dict[str, _Moments]) -> None:
    for key, moments in more.items():
        totals[key] = totals[key].merge(moments) if key in totals else moments


def _fps(first: Recording, job: Job) -> int:
    fps = job.fps or first.fact("fps")
    if not fps:
        job.note(f"no frame rate was recorded, so {_USUAL_FPS} is written; --fps sets it")
        return _USUAL_FPS
    if not isinstance(fps, int | float) or fps < 1 or fps % 1:
        raise UsageError(f"LeRobot needs a whole frame rate, not {fps!r}; pass --fps")
    return int(fps)


def _write_tasks(path: Path, tasks: list[str]) -> None:
    """LeRobot reads this with pandas, and expects the text as the index."""
    columns = [
        {
            "name": name,
            "field_name": name,
            "pandas_type": kind,
            "numpy_type": dtype,
            "metadata": None,
        }
        for name, kind, dtype in (("task_index", "int64", "int64"), ("task", "unicode", "object"))
    ]
    pandas = {"index_columns": ["task"], "column_indexes": [], "columns": columns}
    with closing(arrow.Appender(path, {"pandas": json.dumps(pandas)})) as file:
        file.add({"task_index": np.arange(len(tasks), dtype=np.int64), "task": tasks})

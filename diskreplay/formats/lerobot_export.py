"""Writing a LeRobot v3 dataset. Images are exact PNGs, unless video is asked for."""

import json
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.codecs.lossy import size_of
from diskreplay.errors import UsageError
from diskreplay.formats import layout, lerobot
from diskreplay.formats.containers import arrow, pictures
from diskreplay.formats.containers.video import VideoWriter
from diskreplay.formats.job import Job
from diskreplay.formats.lerobot_features import Features, Summary, is_image
from diskreplay.formats.recording import Columns, Recording
from diskreplay.formats.rows import as_rgb
from diskreplay.schema.field import is_text

_DATA = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_VIDEO = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
_FILES_A_CHUNK, _FILE_MEGABYTES = 1000, 100


def write(episodes: Iterable[Recording], fields: layout.Fields, path: Path, job: Job) -> list[str]:
    if job.derive_next_obs:
        raise UsageError("LeRobot has no place for next_obs; leave out --derive-next-obs")
    features = Features(fields, job)
    with closing(_Writer(path, features, job)) as writer:
        for episode in episodes:
            writer.add(episode)
    writer.describe()
    return list(features.own)


class _Writer:
    def __init__(self, root: Path, features: Features, job: Job) -> None:
        self._root, self._job, self._features = root, job, features
        self._fields, self._fps = features.fields, features.fps
        self._cameras = [key for key in self._fields if self._is_video(key)]
        self._videos: dict[str, VideoWriter] = {}
        self._stats = self._summaries()
        self._file = self._file_bytes = 0
        self._data = arrow.Appender(root / _DATA.format(**self._place()))
        self._index = arrow.Appender(root / "meta/episodes/chunk-000/file-000.parquet")
        (root / "meta").mkdir(parents=True)
        self._metadata = (root / lerobot.METADATA).open("x")

    def add(self, episode: Recording) -> None:
        if self._file_bytes > _FILE_MEGABYTES * 10**6:
            self._close_files()
            self._file, self._file_bytes = self._file + 1, 0
            self._data = arrow.Appender(self._root / _DATA.format(**self._place()))
        number, first = self._features.episodes, self._features.frames
        (columns, tasks), stats = self._columns(episode), self._summaries()
        for block in Recording(episode.name, columns).blocks():
            self._write(block.columns)
            for key, summary in (*stats.items(), *self._stats.items()):
                summary.add(block.columns[key])
        row = {"episode_index": number, "tasks": tasks, "length": len(episode)}
        row |= {f"data/{key}": value for key, value in self._place().items()}
        row |= {"dataset_from_index": first, "dataset_to_index": first + len(episode)}
        for key in self._cameras:
            row |= self._span(key, len(episode))
        for key, summary in stats.items():
            row |= {f"stats/{key}/{name}": value for name, value in _listed(summary).items()}
        row |= {"meta/episodes/chunk_index": 0, "meta/episodes/file_index": 0}
        self._index.add({key: [value] for key, value in row.items()})
        own = {"episode_index": number, "metadata": episode.metadata}
        self._metadata.write(json.dumps(own) + "\n")

    def close(self) -> None:
        self._close_files()
        self._index.close()
        self._metadata.close()

    def describe(self) -> None:
        features = self._features
        info = {
            "codebase_version": "v3.0",
            "robot_type": features.robot_type,
            "total_episodes": features.episodes,
            "total_frames": features.frames,
            "total_tasks": len(features.tasks),
            "chunks_size": _FILES_A_CHUNK,
            "data_files_size_in_mb": _FILE_MEGABYTES,
            "video_files_size_in_mb": 2 * _FILE_MEGABYTES,
            "fps": self._fps,
            "splits": {"train": f"0:{features.episodes}"},
            "data_path": _DATA,
            "video_path": _VIDEO if self._cameras else None,
            "features": {key: self._feature(key) for key in self._fields},
        }
        stats = {key: _listed(summary) for key, summary in self._stats.items()}
        documents = {"meta/info.json": info, "meta/stats.json": stats}
        documents[lerobot.MANIFEST] = layout.manifest(features.own, features.keys, self._job)
        for name, content in documents.items():
            (self._root / name).write_text(json.dumps(content, indent=2))
        _write_tasks(self._root / "meta/tasks.parquet", list(features.tasks))

    def _is_video(self, key: str) -> bool:
        field = self._fields[key]
        if not (self._job.video and is_image(field)):
            return False
        if any(side % 2 for side in size_of(field.shape)[:2]):
            self._job.note(f"{key!r} is kept as images: H.264 needs an even height and width")
            return False
        self._job.note(f"{key!r} is H.264 video, which is lossy")
        return True

    def _place(self) -> dict[str, int]:
        chunk, file = divmod(self._file, _FILES_A_CHUNK)
        return {"chunk_index": chunk, "file_index": file}

    def _columns(self, episode: Recording) -> tuple[Columns, list[str]]:
        columns, tasks = self._features.indexes(episode)
        keys = self._features.keys.items()
        own = {key: episode.columns[name] for name, key in keys if key not in columns}
        for key in own:
            if is_image(self._fields[key]):
                own[key] = as_rgb(own[key])
        times = columns["frame_index"] / self._fps
        if self._cameras and np.abs(columns["timestamp"] - times).max() > 1e-4:
            self._job.note("timestamp is rewritten as frame / fps, which is how video is found")
            columns["timestamp"] = times.astype(columns["timestamp"].dtype)
        return columns | own, tasks

    def _encoded(self, key: str, values: Array) -> Any:
        """A feature of shape (1,) is a plain value in the table."""
        field = self._fields[key]
        if not is_image(field):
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

    def _summaries(self) -> dict[str, Summary]:
        return {key: Summary(field) for key, field in self._fields.items() if not is_text(field)}

    def _feature(self, key: str) -> dict[str, Any]:
        feature = self._features.describe(key)
        if key in self._cameras:
            about = dict(zip(feature["names"], feature["shape"], strict=True))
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


def _listed(summary: Summary) -> dict[str, Any]:
    return {name: values.tolist() for name, values in summary.report().items()}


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

"""Writing a LeRobot dataset. In v3, images are exact PNGs unless video is asked for."""

import json
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.formats.containers import arrow, pictures
from diskreplay.formats.containers.video import VideoWriter, pixel_format
from diskreplay.formats.datasets.lerobot import language, modality
from diskreplay.formats.datasets.lerobot.features import Features, Summary
from diskreplay.formats.datasets.lerobot.names import MANIFEST, METADATA, MODALITY
from diskreplay.formats.datasets.lerobot.versions import V3, V21, Stats
from diskreplay.formats.exporting import layout
from diskreplay.formats.job import Job
from diskreplay.formats.recording import Columns, Recording
from diskreplay.formats.rows import as_rgb
from diskreplay.schema.cameras import is_image
from diskreplay.schema.field import Field, is_text

# In seconds. LeRobot allows twice this between one timestamp and the next.
_SLACK = 5e-5


def write(
    version: type[V3 | V21],
    episodes: Iterable[Recording],
    fields: layout.Fields,
    path: Path,
    job: Job,
) -> list[str]:
    if job.derive_next_obs:
        raise UsageError("LeRobot has no place for next_obs; leave out --derive-next-obs")
    features = Features(fields, job)
    (path / "meta").mkdir(parents=True)
    with closing(_Writer(path, version(path / "meta"), features, job)) as writer:
        for episode in episodes:
            writer.add(episode)
    writer.describe()
    return list(features.own)


class _Writer:
    def __init__(self, root: Path, version: V3 | V21, features: Features, job: Job) -> None:
        self._root, self._version, self._job, self._features = root, version, job, features
        self._fields, self._fps = features.fields, features.fps
        self._is_old = isinstance(version, V21)
        has_video = job.video or self._is_old
        self._cameras = [key for key, f in self._fields.items() if has_video and is_image(f)]
        for key in self._cameras:
            job.note(f"{key!r} is H.264 video, which is lossy")
        for name, key in features.keys.items():
            if key not in self._cameras and job.facts.feature(name).get("dtype") == "video":
                job.note(f"{key!r} was imported from video, and is written exactly, in the tables")
        subtask = features.own.get(language.SUBTASK)
        self._has_subtasks = subtask is not None and is_text(subtask) and not self._is_old
        if self._has_subtasks:
            self._fields.setdefault("language_persistent", Field((), str))
        self._records = [
            key for key in language.KEYS if key in self._fields and is_text(self._fields[key])
        ]
        if self._is_old and self._records:
            job.note(f"v2.1 has no language records, so {', '.join(self._records)} are JSON text")
            self._records = []
        self._videos: dict[str, VideoWriter] = {}
        self._stats = self._summaries()
        self._file = self._file_bytes = 0
        self._data = arrow.Appender(self._path(version.data_path))
        self._metadata = (root / METADATA).open("x")

    def add(self, episode: Recording) -> None:
        if self._version.is_full(self._file_bytes):
            self._close_files()
            self._file, self._file_bytes = self._file + 1, 0
            self._data = arrow.Appender(self._path(self._version.data_path))
        number = self._features.episodes
        (columns, tasks), stats = self._columns(episode), self._summaries()
        for block in Recording(episode.name, columns).blocks():
            self._write(block.columns)
            for key, summary in (*stats.items(), *self._stats.items()):
                summary.add(block.columns[key])
        row = {"episode_index": number, "tasks": tasks, "length": len(episode)}
        ends = {key: video.frames for key, video in self._videos.items()}
        spans = {k: ((end - len(episode)) / self._fps, end / self._fps) for k, end in ends.items()}
        self._version.list_episode(row, self._file, spans, _listed(stats))
        own = {"episode_index": number, "metadata": episode.metadata}
        self._metadata.write(json.dumps(own) + "\n")

    def close(self) -> None:
        self._close_files()
        self._version.close()
        self._metadata.close()

    def describe(self) -> None:
        features, info = self._features, self._info()
        documents = {"meta/info.json": info, "meta/stats.json": _listed(self._stats)}
        documents[MANIFEST] = layout.manifest(features.own, features.keys, self._job)
        if (imported := self._job.facts.values("dataset", "modality")) or self._is_old:
            documents[MODALITY] = modality.for_export(imported, info["features"], self._job)
        for name, content in documents.items():
            (self._root / name).write_text(json.dumps(content, indent=4))
        self._version.list_tasks(list(features.tasks))

    def _info(self) -> dict[str, Any]:
        tools = self._records and self._job.facts.agreed("dataset", "tools")
        info = summary_of(self._features, self._version, len(self._cameras))
        info["features"] = {key: self._feature(key) for key in self._fields}
        return info | ({"tools": tools} if tools else {})

    def _path(self, template: str, camera: str = "") -> Path:
        return self._root / template.format(video_key=camera, **self._version.place(self._file))

    def _columns(self, episode: Recording) -> tuple[Columns, list[str]]:
        columns, tasks = self._features.indexes(episode)
        keys = self._features.keys.items()
        own = {key: episode.columns[name] for name, key in keys if key not in columns}
        for key in own:
            if is_image(self._fields[key]):
                own[key] = as_rgb(own[key])
        has_records = "language_persistent" in self._records and "language_persistent" in own
        if has_records and "timestamp" in self._features.keys.values():
            start = float(episode.columns["timestamp"][0])
            own["language_persistent"] = language.counted_from(start, own["language_persistent"])
        times = columns["frame_index"] / self._fps
        if (self._cameras or self._is_old) and np.abs(columns["timestamp"] - times).max() > _SLACK:
            self._job.note("timestamp is rewritten as frame / fps, which is how video is found")
            columns["timestamp"] = times.astype(columns["timestamp"].dtype)
        if self._has_subtasks:
            labels, known = episode.columns[language.SUBTASK], own.get("language_persistent")
            own["language_persistent"] = language.with_subtasks(labels, columns["timestamp"], known)
        return columns | own, tasks

    def _encoded(self, key: str, values: Array) -> Any:
        """A feature of shape (1,) is a plain value in the table."""
        field = self._fields[key]
        if key in self._records:
            return language.to_records(key, values)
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
        path = self._path(self._version.video_path, key)
        if key not in self._videos:
            self._videos[key] = VideoWriter(path, frames.shape[1], frames.shape[2], self._fps)
        size = path.stat().st_size if path.exists() else 0
        self._videos[key].add(frames)
        self._file_bytes += path.stat().st_size - size if path.exists() else 0

    def _summaries(self) -> dict[str, Summary]:
        return {key: Summary(field) for key, field in self._fields.items() if not is_text(field)}

    def _feature(self, key: str) -> dict[str, Any]:
        feature = self._features.describe(key)
        if key in self._cameras:
            about = dict(zip(feature["names"], feature["shape"], strict=True))
            about |= {
                "codec": "h264",
                "pix_fmt": pixel_format(*feature["shape"][:2]),
                "is_depth_map": False,
                "fps": self._fps,
            }
            info = {f"video.{name}": value for name, value in about.items()}
            feature |= {"dtype": "video", "info": info | {"has_audio": False}}
        return feature | {"dtype": "language"} if key in self._records else feature

    def _close_files(self) -> None:
        self._data.close()
        while self._videos:
            self._videos.popitem()[1].close()


def summary_of(features: Features, version: V3 | V21, videos: int) -> dict[str, Any]:
    """The contents of `info.json`, but for the features."""
    return {
        "codebase_version": version.name,
        "robot_type": features.robot_type,
        "total_episodes": features.episodes,
        "total_frames": features.frames,
        "total_tasks": len(features.tasks),
        **version.info(features.episodes, videos),
        "fps": features.fps,
        "splits": {"train": f"0:{features.episodes}"},
        "data_path": version.data_path,
        "video_path": version.video_path if videos else None,
    }


def _listed(summaries: dict[str, Summary]) -> Stats:
    reports = {key: summary.report() for key, summary in summaries.items()}
    return {key: {name: v.tolist() for name, v in found.items()} for key, found in reports.items()}

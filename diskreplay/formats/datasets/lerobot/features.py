"""A store's fields as LeRobot knows them: their keys, tasks, frame rate and statistics."""

from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.codecs.lossy import size_of
from diskreplay.formats.datasets.lerobot.annotations import Annotations
from diskreplay.formats.datasets.lerobot.names import INDEXES, NAMES
from diskreplay.formats.exporting import layout
from diskreplay.formats.job import Job
from diskreplay.formats.recording import Columns, Recording
from diskreplay.schema import facts
from diskreplay.schema.cameras import is_image
from diskreplay.schema.field import Field, is_text
from diskreplay.schema.nesting import is_under
from diskreplay.statistics.moments import Statistics

_USUAL_FPS = 30
_ADDED = dict.fromkeys(INDEXES, Field((), np.int64)) | {"timestamp": Field((), np.float32)}
_ANY_IMAGE = Field((8, 8, 3), np.uint8)  # Large enough to have statistics by channel.


class Features:
    """Numbers the episodes, frames and tasks, as `indexes` is given the episodes in turn.

    Attributes:
        own: the fields that LeRobot can hold, and `keys` the feature that each becomes.
        fields: each feature's shape and type, with those that LeRobot adds.
        instruction: the field that gives the task, if one does.
        annotations: the fields that become numbers of tasks.
    """

    def __init__(self, fields: layout.Fields, job: Job) -> None:
        if any(is_under(name, "next_obs") for name in fields):
            job.note(
                "next_obs is left out, and so each final observation: LeRobot has no place for it"
            )
        fields = {name: field for name, field in fields.items() if not is_under(name, "next_obs")}
        self.own = layout.held(fields, job, "LeRobot", without=("ragged", "complex", "zero-sized"))
        self.keys = _keys(self.own)
        self.fields = _ADDED | {
            key: self.own[name] for name, key in self.keys.items() if key != "task_index"
        }
        self.annotations = Annotations(self.own, job)
        for name in self.annotations.names:
            self.own[name], self.fields[self.keys[name]] = Field((), str), Field((), np.int64)
        if "terminated" in fields or "truncated" in fields:
            self.fields["next.done"] = Field((), bool)
        self.instruction = facts.instruction_field(self.own)
        self.fps, self.robot_type = _fps(job), layout.fact("robot_type", job)
        self.tasks: dict[str, int] = {}
        self.episodes = self.frames = 0
        self._job, self._names = job, {key: name for name, key in self.keys.items()}

    def indexes(self, episode: Recording) -> tuple[Columns, list[str]]:
        """The columns that LeRobot adds to the next episode, and that episode's tasks."""
        frames, tasks = np.arange(len(episode), dtype=np.int64), self._tasks_of(episode)
        columns: Columns = {
            "timestamp": self._times(episode).astype(self.fields["timestamp"].dtype),
            "frame_index": frames,
            "episode_index": np.full_like(frames, self.episodes),
            "index": self.frames + frames,
            "task_index": self._numbers(tasks),
        }
        for name in self.annotations.names:
            texts = self.annotations.texts(name, episode)
            columns[self.keys[name]], tasks = self._numbers(texts), tasks + texts
        if "next.done" in self.fields:
            is_done = episode.ends_with("terminated") or episode.ends_with("truncated")
            columns["next.done"] = (frames == frames[-1]) & is_done
        self.episodes, self.frames = self.episodes + 1, self.frames + len(episode)
        return columns, list(dict.fromkeys(tasks))

    def describe(self, key: str) -> dict[str, Any]:
        field = self.fields[key]
        feature: dict[str, Any] = {"dtype": "string" if is_text(field) else field.dtype.name}
        feature |= {"shape": field.shape or (1,), "names": None}
        if is_image(field):
            shape, axes = (*size_of(field.shape)[:2], 3), ["height", "width", "channels"]
            return {"dtype": "image", "shape": shape, "names": axes}
        if (name := self._names.get(key)) and self._job.facts.names(name, field):
            feature["names"] = self._job.facts.feature(name)["names"]
        return feature

    def _numbers(self, tasks: list[str]) -> Array:
        return np.array([self.tasks.setdefault(task, len(self.tasks)) for task in tasks], np.int64)

    def _times(self, episode: Recording) -> Array:
        if self._names.get("timestamp") != "timestamp":
            return np.arange(len(episode)) / self.fps
        if (times := np.asarray(episode.columns["timestamp"]))[0]:
            self._job.note("timestamps are shifted to count from each episode's first step")
        return facts.elapsed(times)

    def _tasks_of(self, episode: Recording) -> list[str]:
        given = episode.columns[self.instruction] if self.instruction else [""] * len(episode)
        tasks = facts.tasks(given, self.instruction, episode.metadata, self._job.facts.metadata)
        self._job.count("episodes without a task, for want of an instruction", not any(tasks))
        return tasks


class Summary:
    """What policies normalise a feature by. That of an image is by channel, from 0 to 1."""

    def __init__(self, field: Field) -> None:
        self._field, self._count = field, 0
        self._statistics = Statistics(_ANY_IMAGE if is_image(field) else field)

    def add(self, values: Array) -> None:
        """Pictures come as `as_rgb` gives them."""
        self._statistics.add(values)
        self._count += len(values)

    def report(self) -> dict[str, Array]:
        shape, is_rgb = self._statistics.shape, is_image(self._field)
        is_by_channel = shape != self._field.shape
        if is_rgb or (is_by_channel and (shape == (1,) or shape != self._field.shape[-1:])):
            shape = (*shape, 1, 1)
        found = self._statistics.report().items()
        scaled = {name: np.reshape(v, shape or (1,)) / (255 if is_rgb else 1) for name, v in found}
        return scaled | {"count": np.array([self._count])}


def _key(name: str, field: Field) -> str:
    if name == "obs":
        return "observation.image" if is_image(field) else "observation.state"
    keys = {name: key for key, name in NAMES.items()}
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


def _fps(job: Job) -> float:
    way = "choose one rate's episodes, as with --where fps=30 or view(where=...), or pass --fps"
    if not (fps := job.fps or job.facts.rate(way)):
        job.warn(
            f"no frame rate was recorded, so {_USUAL_FPS} is used; "
            "export's --fps sets it, and so does fps in the store's metadata"
        )
        return _USUAL_FPS
    return fps if fps % 1 else int(fps)

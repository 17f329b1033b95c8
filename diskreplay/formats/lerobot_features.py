"""A store's fields as LeRobot knows them: their keys, tasks, frame rate and statistics."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.formats import layout, lerobot
from diskreplay.formats.job import Job
from diskreplay.formats.recording import Columns, Recording
from diskreplay.schema.field import Field, is_text
from diskreplay.schema.nesting import is_under
from diskreplay.statistics import Statistics

_USUAL_FPS = 30
_ADDED = dict.fromkeys(lerobot.INDEXES, Field((), np.int64)) | {"timestamp": Field((), np.float32)}
_INSTRUCTION = re.compile(r"(.*[/_.])?(instruction|prompt|task)", re.IGNORECASE)
_ANY_IMAGE = Field((8, 8, 3), np.uint8)  # Large enough to have statistics by channel.


class Features:
    """Numbers the episodes, frames and tasks, as `indexes` is given the episodes in turn.

    Attributes:
        own: the fields that LeRobot can hold, and `keys` the feature that each becomes.
        fields: each feature's shape and type, with those that LeRobot adds.
        instruction: the field that gives the task, if one does.
    """

    def __init__(self, fields: layout.Fields, first: Recording, job: Job) -> None:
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
        if "terminated" in fields or "truncated" in fields:
            self.fields["next.done"] = Field((), bool)
        self.instruction = instruction_field(self.own)
        self.fps, self.robot_type = _fps(first, job), layout.fact("robot_type", first, job)
        self.tasks: dict[str, int] = {}
        self.episodes = self.frames = 0
        self._job, self._source = job, job.metadata.get("dataset") or first.fact("dataset")

    def indexes(self, episode: Recording) -> tuple[Columns, list[str]]:
        """The columns that LeRobot adds to the next episode, and that episode's tasks."""
        frames, tasks = np.arange(len(episode), dtype=np.int64), self._tasks_of(episode)
        numbers = [self.tasks.setdefault(task, len(self.tasks)) for task in tasks]
        columns: Columns = {
            "timestamp": (frames / self.fps).astype(np.float32),
            "frame_index": frames,
            "episode_index": np.full_like(frames, self.episodes),
            "index": self.frames + frames,
            "task_index": np.array(numbers, np.int64),
        }
        if "next.done" in self.fields:
            is_done = episode.ends_with("terminated") or episode.ends_with("truncated")
            columns["next.done"] = (frames == frames[-1]) & is_done
        if not self._job.fps and (own := episode.fact("fps")) and own != self.fps:
            self._job.note(f"some episodes record {own} frames a second, but {self.fps} is used")
        self.episodes, self.frames = self.episodes + 1, self.frames + len(episode)
        return columns, list(dict.fromkeys(tasks))

    def describe(self, key: str) -> dict[str, Any]:
        field = self.fields[key]
        feature: dict[str, Any] = {"dtype": "string" if is_text(field) else field.dtype.name}
        feature |= {"shape": field.shape or (1,), "names": None}
        if is_image(field):
            return feature | {"dtype": "image", "names": ["height", "width", "channels"]}
        with suppress(KeyError, TypeError):
            known = self._source["features"][key]
            if tuple(known.get("shape", feature["shape"])) == feature["shape"]:
                feature["names"] = known["names"]
        return feature

    def _tasks_of(self, episode: Recording) -> list[str]:
        usual = _task_in(episode.metadata) or _task_in(self._job.metadata)
        usual = usual or str(episode.fact("env_id") or self._job.metadata.get("env_id") or "")
        given = episode.columns[self.instruction] if self.instruction else [""] * len(episode)
        # A field named task is written nowhere else, so it must stay as it is.
        tasks = list(given) if self.instruction == "task" else [text or usual for text in given]
        self._job.count("episodes without a task, for want of an instruction", not any(tasks))
        return tasks


class Summary:
    """What policies normalise a feature by. That of an image is by channel, from 0 to 1."""

    def __init__(self, field: Field) -> None:
        self._field, self._count = field, 0
        self._statistics = Statistics(_ANY_IMAGE if is_image(field) else field)

    def add(self, values: Array) -> None:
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


def is_image(field: Field) -> bool:
    return field.dtype == np.uint8 and len(field.shape) == 3 and field.shape[2] == 3


def instruction_field(fields: layout.Fields) -> str | None:
    texts = [name for name in fields if is_text(fields[name]) and _INSTRUCTION.fullmatch(name)]
    return "task" if "task" in texts else next(iter(texts), None)


def _task_in(metadata: Any) -> str:
    known = metadata if isinstance(metadata, Mapping) else {}
    texts = (known[key] for key in ("task", *known) if key in known and _INSTRUCTION.fullmatch(key))
    return next((text for text in texts if text and isinstance(text, str)), "")


def _key(name: str, field: Field) -> str:
    if name == "obs":
        return "observation.image" if is_image(field) else "observation.state"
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


def _fps(first: Recording, job: Job) -> int:
    fps = job.fps or job.metadata.get("fps") or first.fact("fps")
    if not fps:
        job.warn(
            f"no frame rate was recorded, so {_USUAL_FPS} is used; "
            "export's --fps sets it, and so does fps in the store's metadata"
        )
        return _USUAL_FPS
    if not isinstance(fps, int | float) or fps < 1 or fps % 1:
        raise UsageError(f"LeRobot needs a whole frame rate, not {fps!r}; pass --fps")
    return int(fps)

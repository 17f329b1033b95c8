"""One episode, served in the pieces that the player asks for."""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.schema.facts import Facts
from diskreplay.schema.field import Field, is_lossy, is_text, item_bytes, varies
from diskreplay.store.tags import dataset_metadata
from diskreplay.view import store_of
from diskreplay.viewer import labels, plots, sources
from diskreplay.viewer.numbers import Report
from diskreplay.viewer.pictures import Camera, geometry_of, is_camera, repeats_obs
from diskreplay.viewer.timeline import Timeline
from diskreplay.viewer.tracker import Tracker

_BLOCK_BYTES = 2**20
_BLOCK_STEPS = {"camera": 64, "plot": 256, "text": 32}
_LEAST_VIDEO_STEPS = 8  # Reading one frame decodes those before it in its group.
_MAX_SIDE = 1024
_MAX_SWITCHED_LINES = 4096
_MAX_SEARCHED_BYTES = 2**26
_UID_DIGITS = 8
_FIRST = ("reward", "action", "obs")
_FLAGS = ("terminated", "truncated")


class Playback:
    """`key` names these very steps, so that an eviction cannot shift one panel against another."""

    def __init__(self, store: Tracker, episode_id: int) -> None:
        self.timeline = Timeline(store.reader, episode_id)
        self._schema, self._ids = self.timeline.schema, self.timeline.ids
        self._facts = store_of(store.reader).run(
            lambda state: Facts(dataset_metadata(state), [state.metadata_of(episode_id)].copy)
        )
        self._uid = store_of(store.reader).run(lambda state: state.uid[:_UID_DIGITS])
        self._cameras: dict[str, Camera] = {}
        self.ref = labels.reference(store.name, episode_id)
        self.key = f"{self.ref}:{self._ids[0]}:{len(self._ids)}"

    def describe(self, switched: Collection[str]) -> Report:
        """`switched` names the cameras to plot, and the matrices to draw."""
        episode = self.timeline.episode
        return {
            "episode": episode.id,
            "ref": self.ref,
            "uid": self._uid,
            "key": self.key,
            "length": len(self._ids),
            "ended": episode.ended,
            "tags": labels.tags_of(episode.metadata),
            "metadata": labels.metadata_lines(episode.metadata),
            "last_id": int(self._ids[-1]),
            "id_block": _BLOCK_STEPS["plot"],
            "panels": [self._panel(name, name in switched) for name in self._names()],
        }

    def step_ids(self, start: int) -> list[int]:
        return self._ids[start : start + _BLOCK_STEPS["plot"]].tolist()

    def frames(self, name: str, start: int, limits: tuple[float, float] | None) -> bytes:
        """`limits` are the values to draw black and white, if not the camera's own."""
        values, camera = self._block(name, "camera", start), self._camera(name)
        if limits:
            camera = replace(camera, low=limits[0], high=limits[1])
        return camera.pictures(values)[:, :: _stride(camera), :: _stride(camera)].tobytes()

    def texts(self, name: str, start: int) -> list[str]:
        values = self._block(name, "text", start)
        return [labels.cut(v if is_text(self._schema[name]) else _outline(v)) for v in values]

    def values(self, name: str, start: int, line: int) -> list[list[str]]:
        """A plot's exact values in a block of steps, from one line on."""
        stop = start + _block_steps(self._field(name, "plot"), "plot")
        earlier = min(self.timeline.span(name, start, stop).start, 1)  # To compare the first with.
        lines = plots.lines_of(self.timeline.read(name, start - earlier, stop), line)
        return plots.readouts(lines)[earlier:]

    def series(self, name: str, start: int, stop: int, line: int) -> Report:
        names = self._line_names(name, line)
        rows = self.timeline.span(name, start, stop)
        return plots.series(self.timeline, name, rows, line) | {"names": names}

    def not_finite(self) -> dict[str, Report | None]:
        """The fields that hold NaN or infinities. None stands for a camera too large to search."""
        found: dict[str, Report | None] = {}
        for name in self._names():
            field = self._schema[name]
            if field.dtype.kind not in "fc":
                continue
            if is_camera(field) and item_bytes(field) * len(self._ids) > _MAX_SEARCHED_BYTES:
                found[name] = None
            elif (report := plots.not_finite(self.timeline, name))["count"]:
                found[name] = report
        return found

    def _names(self) -> list[str]:
        schema = self._schema
        names = [name for name in schema if name not in _FLAGS and not repeats_obs(name, schema)]
        return [name for name in sorted(names, key=_rank) if _size(schema[name])]

    def _panel(self, name: str, is_switched: bool) -> Report:
        field = self._schema[name]
        kinds = _kinds(field)
        can_switch = len(kinds) > 1 and _size(field) <= _MAX_SWITCHED_LINES
        kind = kinds[is_switched and can_switch]
        panel = {
            "name": name,
            "kind": kind,
            "type": labels.type_of(field),
            "block": _block_steps(field, kind),
            "length": self.timeline.length(name),
            "can_switch": can_switch,
        }
        if kind == "plot":
            panel |= {"lines": _size(field), "page": plots.LINES}
        if kind == "camera":
            camera = self._camera(name)
            height, width = (-(-side // _stride(camera)) for side in camera.geometry[:2])
            panel |= {"height": height, "width": width, "depth": camera.depth, "note": camera.note}
            is_photograph = field.dtype == np.uint8 and camera.depth == 3 and camera.high == 255
            panel["range"] = None if is_photograph else [camera.low, camera.high]
        return panel

    def _line_names(self, name: str, first: int) -> list[str]:
        """The elements' own names if they have any, and otherwise their indexes."""
        field = self._field(name, "plot")
        names, lines = self._facts.names(name, field), slice(first, first + plots.LINES)
        if names:
            return names[lines]
        indexes = (np.unravel_index(line, field.shape) for line in range(_size(field))[lines])
        return [",".join(map(str, index)) for index in indexes]

    def _camera(self, name: str) -> Camera:
        if name not in self._cameras:
            self._cameras[name] = Camera.probe(self.timeline.reader, name, self._ids)
        return self._cameras[name]

    def _field(self, name: str, kind: str) -> Field:
        if name not in self._schema or kind not in _kinds(self._schema[name]):
            raise UsageError(f"there is no {kind} field {name!r}")
        return self._schema[name]

    def _block(self, name: str, kind: str, start: int) -> Array:
        return self.timeline.read(name, start, start + _block_steps(self._field(name, kind), kind))


def _kinds(field: Field) -> tuple[str, ...]:
    """The ways to show a field, the usual one first."""
    if varies(field):
        return ("text",)
    if is_camera(field):
        return "camera", "plot"
    return ("plot", "camera") if geometry_of(field) else ("plot",)


def _size(field: Field) -> int:
    return 1 if varies(field) else math.prod(field.shape)


def _rank(name: str) -> int:
    root = name.partition("/")[0]
    return _FIRST.index(root) if root in _FIRST else len(_FIRST)


def _block_steps(field: Field, kind: str) -> int:
    steps = min(sources.steps_in(_BLOCK_BYTES, field), _BLOCK_STEPS[kind])
    if not is_lossy(field):
        return steps
    return max(steps, min(_LEAST_VIDEO_STEPS, sources.steps_in(2 * sources.PIECE_BYTES, field)))


def _stride(camera: Camera) -> int:
    return -(-max(camera.geometry[:2]) // _MAX_SIDE)


def _outline(value: Array) -> str:
    text = np.array2string(value, threshold=200, precision=5, separator=", ")
    return f"n = {len(value)}: {' '.join(text.split())}"

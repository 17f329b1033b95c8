"""One episode, served in the pieces that the player asks for."""

import json
import math
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.schema.field import Field, is_text, varies
from diskreplay.viewer import sources
from diskreplay.viewer.listing import Report
from diskreplay.viewer.numbers import bucket_starts, plottable, shown
from diskreplay.viewer.pictures import Camera, geometry_of, repeats_obs

LINES = 8  # In one plot. The player pages through a field that has more.
_PLOT_POINTS = 600
_BLOCK_BYTES = 2**20
_BLOCK_STEPS = {"camera": 64, "plot": 256, "text": 32}
_MAX_SIDE = 1024
_MAX_CHARACTERS = 20_000
_FIRST = ("reward", "action", "obs")
_FLAGS = ("terminated", "truncated")


class Playback:
    """The steps that an episode had when it was opened. `KeyError` once one of them is gone."""

    def __init__(self, source: Any, episode_id: int) -> None:
        self._source = source
        self._episode = source.episodes.get(episode_id, fields=[])
        self._schema = source.schema
        self._cameras: dict[str, Camera] = {}
        self._ids = self._episode.ids

    @property
    def key(self) -> str:
        """Names these very steps, so that an eviction cannot shift one panel against another."""
        return f"{self._episode.id}:{self._ids[0]}:{len(self._ids)}"

    def describe(self) -> Report:
        episode, schema = self._episode, self._schema
        names = [name for name in schema if name not in _FLAGS and not repeats_obs(name, schema)]
        return {
            "id": str(episode.id),
            "key": self.key,
            "length": len(self._ids),
            "ended": episode.ended,
            "metadata": _cut(_metadata_lines(episode.metadata)),
            "panels": [
                self._panel(name) for name in sorted(names, key=_rank) if _size(schema[name])
            ],
        }

    def frames(self, name: str, start: int) -> bytes:
        values = sources.read(self._source, name, self._block(name, "camera", start))
        camera = self._camera(name)
        return camera.pictures(values)[:, :: _stride(camera), :: _stride(camera)].tobytes()

    def values(self, name: str, start: int, line: int) -> list[list[str]]:
        """A plot's exact values in a block of steps, from one line on."""
        values = sources.read(self._source, name, self._block(name, "plot", start))
        return [[shown(value) for value in step] for step in _lines(values, line).tolist()]

    def texts(self, name: str, start: int) -> list[str]:
        batch = self._source.get(self._block(name, "text", start), fields=[name])
        if is_text(self._schema[name]):
            return [_cut(text) for text in batch[name]]
        values = zip(batch[name], batch.lengths[name], strict=True)
        return [_outline(value[:length]) for value, length in values]

    def series(self, name: str, start: int, stop: int, line: int) -> Report:
        """The lowest and highest value in each run of steps, so that no spike is lost."""
        field, ids = self._field(name, "plot"), self._range(start, stop)
        starts = bucket_starts(len(ids), _PLOT_POINTS)
        count = len(range(_size(field))[line : line + LINES])
        low, high = np.full((2, len(starts), count), np.nan)
        done = not_finite = 0
        for piece in sources.pieces(ids, field):
            values = _lines(sources.read(self._source, name, piece), line)
            values = (np.abs(values) if field.dtype.kind == "c" else values).astype(np.float64)
            odd = ~np.isfinite(values)
            values[odd] = np.nan
            first, last = np.searchsorted(starts, [done, done + len(piece) - 1], "right") - 1
            runs = slice(first, last + 1)
            cuts = np.maximum(starts[runs] - done, 0)
            low[runs] = np.fmin(low[runs], np.fmin.reduceat(values, cuts))
            high[runs] = np.fmax(high[runs], np.fmax.reduceat(values, cuts))
            done, not_finite = done + len(piece), not_finite + int(odd.sum())
        return {
            "step": (starts + start).tolist(),
            "low": plottable(low.T),
            "high": plottable(high.T) if len(starts) < len(ids) else None,
            "not_finite": not_finite,
        }

    def _panel(self, name: str) -> Report:
        field = self._schema[name]
        sizes = ", ".join("n" if size is None else str(size) for size in field.shape)
        kind = "text" if is_text(field) else field.dtype.name + (f" [{sizes}]" if sizes else "")
        panel = {"name": name, "kind": _kind(field), "type": kind, "block": _block_steps(field)}
        if panel["kind"] == "plot":
            panel |= {"lines": _size(field), "page": LINES}
        if panel["kind"] == "camera":
            camera = self._camera(name)
            height, width = (-(-side // _stride(camera)) for side in camera.geometry[:2])
            panel |= {"height": height, "width": width, "depth": camera.depth, "note": camera.note}
        return panel

    def _camera(self, name: str) -> Camera:
        if name not in self._cameras:
            self._cameras[name] = Camera.probe(self._source, name, self._ids)
        return self._cameras[name]

    def _field(self, name: str, kind: str) -> Field:
        if name not in self._schema or _kind(self._schema[name]) != kind:
            raise UsageError(f"there is no {kind} field {name!r}")
        return self._schema[name]

    def _block(self, name: str, kind: str, start: int) -> Array:
        return self._range(start, start + _block_steps(self._field(name, kind)))

    def _range(self, start: int, stop: int) -> Array:
        if start >= min(stop, len(self._ids)):
            raise UsageError(f"the episode has {len(self._ids)} steps, none from {start} to {stop}")
        return self._ids[start:stop]


def _kind(field: Field) -> str:
    return "text" if varies(field) else "camera" if geometry_of(field) else "plot"


def _size(field: Field) -> int:
    return 1 if varies(field) else math.prod(field.shape)


def _rank(name: str) -> int:
    root = name.partition("/")[0]
    return _FIRST.index(root) if root in _FIRST else len(_FIRST)


def _block_steps(field: Field) -> int:
    return min(sources.steps_in(_BLOCK_BYTES, field), _BLOCK_STEPS[_kind(field)])


def _stride(camera: Camera) -> int:
    return -(-max(camera.geometry[:2]) // _MAX_SIDE)


def _lines(values: Array, first: int) -> Array:
    flat = values.reshape(len(values), -1)
    if first >= flat.shape[1]:
        raise UsageError(f"the field has {flat.shape[1]} values a step, none from {first} on")
    return flat[:, first : first + LINES]


def _outline(value: Array) -> str:
    text = np.array2string(value, threshold=200, precision=5, separator=", ")
    return _cut(f"n = {len(value)}: {' '.join(text.split())}")


def _metadata_lines(metadata: Any) -> str:
    def text(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    if isinstance(metadata, dict):
        return "\n".join(f"{key}: {text(value)}" for key, value in metadata.items())
    return "" if metadata is None else text(metadata)


def _cut(text: str) -> str:
    extra = len(text) - _MAX_CHARACTERS
    return text if extra <= 0 else f"{text[:_MAX_CHARACTERS]}… ({extra:,} more characters)"

"""One episode, read in pieces of bounded size, and the parts that its fields play."""

import re
from collections.abc import Callable, Iterator
from math import prod
from typing import Any

import numpy as np

from diskreplay.batch import Array, Episode
from diskreplay.errors import UsageError
from diskreplay.review.problem import Problem
from diskreplay.schema.cameras import is_camera
from diskreplay.schema.facts import Facts
from diskreplay.schema.field import Field, is_ragged, step_bytes, varies
from diskreplay.schema.nesting import is_under

PIECE_BYTES = 2**24
_RAGGED_STEPS = 256  # Their size is not known beforehand.
_SAMPLED_EPISODES = 16
_MOST_ELEMENTS = 1024
_CLOCK = re.compile(r"(.*[/_.])?(timestamps?|time|stamp)(_[mun]?s)?", re.IGNORECASE)
_STATE = re.compile(r"state|qpos|joint|proprio|pos", re.IGNORECASE)
_NO_POSITION = re.compile(r"vel|effort|torque|force|goal", re.IGNORECASE)


class Roles:
    """Which fields the rules read.

    Attributes:
        signals: the observations and actions that are vectors of floats.
        motion: the signal that best shows whether the robot moves.
    """

    def __init__(self, source: Any) -> None:
        fields: dict[str, Field] = source.schema
        self.fields, self._source, self._placeholders = fields, source, dict[str, bool]()
        own = {n: f for n, f in fields.items() if not varies(f) and not is_under(n, "next_obs")}
        own = {name: field for name, field in own.items() if prod(field.shape)}
        self.cameras = [name for name, field in own.items() if is_camera(field)]
        self.clocks = [name for name, field in own.items() if _is_clock(name, field)]
        others = [name for name in own if name not in self.cameras + self.clocks]
        self.signals = [name for name in others if _is_signal(name, own[name])]
        self.motion = max(self.signals, key=self._telling, default=None)

    def is_placeholder(self, camera: str) -> bool:
        """Whether a sample of episodes all begin with zeros, as for a camera that a rig lacks."""
        if camera not in self._placeholders:
            episodes = self._source.episodes
            ids = episodes.ids()
            sample = ids[:: -(-len(ids) // _SAMPLED_EPISODES)].tolist()
            firsts = (episodes.get(each, fields=[]).ids[:1] for each in sample)
            is_lit = (self._source.get(first, fields=[camera])[camera].any() for first in firsts)
            self._placeholders[camera] = len(sample) > 1 and not any(is_lit)
        return self._placeholders[camera]

    def _telling(self, name: str) -> tuple[int, ...]:
        is_observed, is_state = not name.startswith("action"), bool(_STATE.search(name))
        is_position, size = not _NO_POSITION.search(name), prod(self.fields[name].shape)
        return is_position, is_observed, name == "obs/state", is_state, size


class Take:
    """Steps are numbered from 0. A read raises `KeyError` once one of them is gone."""

    def __init__(self, source: Any, episode: Episode, roles: Roles, facts: Facts) -> None:
        self._source, self.episode, self.roles = source, episode, roles
        self.length = len(episode.ids)
        try:
            self.rate = facts.rate("")
        except UsageError:  # The rules can do without one.
            self.rate = None

    def pieces(self, name: str) -> Iterator[Array]:
        """A ragged field's values are padded with zeros."""
        field = self.roles.fields[name]
        size = _RAGGED_STEPS if is_ragged(field) else PIECE_BYTES // max(step_bytes([field]), 64)
        for start in range(0, self.length, size := max(size, 1)):
            yield self._source.get(self.episode.ids[start : start + size], fields=[name])[name]

    def vectors(self, name: str) -> Iterator[Array]:
        """Pieces with a row of float64 for each step, in which an infinity is NaN."""
        for piece in self.pieces(name):
            rows = piece.reshape(len(piece), -1).astype(np.float64)
            yield np.where(np.isinf(rows), np.nan, rows)

    def vector(self, name: str, step: int) -> Array:
        values: Array = self._source.get(self.episode.ids[step : step + 1], fields=[name])[name]
        return values.reshape(-1).astype(np.float64)

    def each_step(self, name: str, measure: Callable[[Array], Array]) -> Array:
        return np.concatenate([measure(rows) for rows in self.vectors(name)])

    def steps_in(self, seconds: float, least: int) -> int:
        return max(round(seconds * (self.rate or 0)), least)

    def duration(self, steps: int) -> str:
        text = f"{steps:,} step{'s' * (steps != 1)}"
        return f"{text} ({steps / self.rate:.1f} s)" if self.rate else text

    def problem(
        self, kind: str, detail: str, field: str | None = None, span: tuple[int, int] | None = None
    ) -> Problem:
        start, stop = span or (0, self.length)
        return Problem(int(self.episode.id), kind, field, int(start), int(stop), detail)


def _is_clock(name: str, field: Field) -> bool:
    is_stamp = "stamp" in name.lower() or name == "time"  # Unlike a duration, such as step_time.
    is_number = prod(field.shape) == 1 and field.dtype.kind in "iuf"
    return is_number and is_stamp and bool(_CLOCK.fullmatch(name))


def _is_signal(name: str, field: Field) -> bool:
    is_vector = field.dtype.kind == "f" and prod(field.shape) <= _MOST_ELEMENTS
    is_named = name.startswith(("obs", "action", "state", "qpos", "joint", "proprio"))
    return is_vector and is_named and not field.mutable and "embedding" not in name

"""A part whose names, rate and relative pairs have been checked, and how its steps are read."""

from collections.abc import Mapping
from fractions import Fraction
from math import ceil
from typing import Any, NamedTuple

import numpy as np

from diskreplay.base import checks
from diskreplay.batch import Array
from diskreplay.cotraining.forms import kind_of, width_of
from diskreplay.cotraining.part import Part
from diskreplay.errors import UsageError
from diskreplay.reading.source import Source, facts_of, whole
from diskreplay.schema import facts
from diskreplay.schema.field import Field
from diskreplay.schema.nesting import is_under


class Reference(NamedTuple):
    """The field that another is relative to, in the elements that `mask` marks."""

    name: str
    mask: Array


class Window(NamedTuple):
    """A field's values at some shifts from each drawn step, and which lie in its episode."""

    values: Array
    valid: Array


class Robot:
    """All names are the mixture's.

    Attributes:
        stored: the source's own name for each field.
        rate: steps a second, if `find_rate` has found it.
    """

    def __init__(self, part: Part, source: Source[Any]) -> None:
        schema, self.source = source.schema, source
        self.stored = _renamed(schema, checks.mapping("rename", part.rename) or {})
        self.fields = {name: schema[own] for name, own in self.stored.items()}
        pairs = (checks.mapping("relative", part.relative) or {}).items()
        self.relative = dict(self._checked_pair(name, given) for name, given in pairs)
        self.rate = None if part.fps is None else checks.number("fps", part.fps, 1e-6)
        self._instruction, self._metadata = facts.instruction_field(schema), source.metadata

    def find_rate(self) -> float | None:
        way = "give the part a view of one rate's episodes, or an fps"
        self.rate = self.rate or facts_of(self.source).rate(way)
        return self.rate

    def shifts(self, offsets: Array, fps: float | None) -> Array:
        """The steps nearest in time to offsets at another rate, and the earlier one in a tie."""
        if fps is None or self.rate is None:
            return offsets
        ratio = Fraction(str(self.rate)) / Fraction(str(fps))
        return np.array([ceil(each * ratio - Fraction(1, 2)) for each in offsets.tolist()])

    def read(self, source: Any, steps: Any, shifts: Mapping[str, Array]) -> dict[str, Window]:
        """`steps` has `ids` and `episode_ids` of `source`, which is ours or a copy of it."""
        offsets = {self.stored[name]: each.tolist() for name, each in shifts.items() if each.any()}
        try:
            batch = source.get(steps.ids, offsets=offsets or None, fields=self._own(shifts))
        except KeyError:
            return self._read_within_runs(source, steps, shifts)
        alone = np.ones((len(steps.ids), 1), bool)
        return {
            name: Window(batch[own], batch.valid[own])
            if own in offsets
            else Window(batch[own][:, None], alone)
            for name, own in zip(shifts, self._own(shifts), strict=True)
        }

    def gives_task(self, name: str) -> bool:
        return self.stored[name] == self._instruction if name in self.stored else name == "task"

    def tasks(self, source: Any, name: str, texts: Array, episode_ids: Array) -> Array:
        """The texts as an export would give them. The first dimension is that of `episode_ids`."""
        result, rows = texts.copy(), texts.reshape(len(texts), -1)
        instruction = self._instruction if name in self.stored else None
        episodes = episode_ids.tolist()
        # Read for each batch, since a tag may be corrected while a job runs.
        tags = {each: source.episodes.get(each, fields=[]).metadata for each in set(episodes)}
        for at, episode in enumerate(episodes):
            found = facts.tasks(rows[at], instruction, tags[episode], self._metadata)
            result[at] = found if texts.ndim > 1 else found[0]
        return result

    def _own(self, names: Any) -> list[str]:
        return [self.stored[name] for name in names]

    def _read_within_runs(
        self, source: Any, steps: Any, shifts: Mapping[str, Array]
    ) -> dict[str, Window]:
        """Where an episode has lost steps, the gap counts as its end."""
        runs, source = [], whole(source)
        for step, episode_id in zip(steps.ids.tolist(), steps.episode_ids.tolist(), strict=True):
            episode = source.episodes.get(episode_id, fields=[])
            if not (found := [run for run in np.split(episode.ids, episode.gaps) if step in run]):
                raise KeyError(f"there is no step with id {step}")
            runs.append((found[0], int(found[0].searchsorted(step))))
        windows = {}
        for name, own in zip(shifts, self._own(shifts), strict=True):
            ids = np.array([run.take(at + shifts[name], mode="clip") for run, at in runs])
            valid = [(-at <= shifts[name]) & (shifts[name] < len(run) - at) for run, at in runs]
            windows[name] = Window(source.get(ids, fields=[own])[own], np.array(valid))
        return windows

    def _checked_pair(self, name: str, given: Any) -> tuple[str, Reference]:
        is_masked = isinstance(given, tuple | list) and len(given) == 2
        other, mask = given if is_masked else (given, None)
        for each in (name, other):
            if not isinstance(each, str) or each not in self.fields:
                known = ", ".join(self.fields)
                raise UsageError(f"relative names {each!r}, but the fields are {known}")
            if kind_of(self.fields[each]) != "vector":
                raise UsageError(f"relative names {each!r}, which is not a vector")
        if name == other:
            raise UsageError(f"field {name!r} cannot be relative to itself")
        width = width_of(self.fields[name])
        if width != (theirs := width_of(self.fields[other])):
            raise UsageError(
                f"field {name!r} has {width} elements, so it cannot be relative to {other!r}, "
                f"which has {theirs}"
            )
        mask = np.ones(width, bool) if mask is None else np.asarray(mask)
        if (
            mask.shape != (width,)
            or mask.dtype.kind not in "biu"
            or not np.isin(mask, (0, 1)).all()
        ):
            raise UsageError(f"the mask of field {name!r} must be {width} true or false values")
        return name, Reference(other, mask.astype(bool))


def _renamed(schema: Mapping[str, Field], rename: Mapping[str, str]) -> dict[str, str]:
    for old, new in rename.items():
        if not any(is_under(own, str(old)) for own in schema):
            raise UsageError(f"there is no field {old!r} to rename; there are {', '.join(schema)}")
        if not isinstance(new, str) or not all(new.split("/")):
            raise UsageError(f"field {old!r} cannot be named {new!r}")
    stored: dict[str, str] = {}
    for own in schema:
        prefix = max((each for each in rename if is_under(own, each)), key=len, default="")
        name = rename[prefix] + own[len(prefix) :] if prefix else own
        if stored.setdefault(name, own) != own:
            raise UsageError(f"fields {stored[name]!r} and {own!r} would both be {name!r}")
    return stored

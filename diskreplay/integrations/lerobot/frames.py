"""The rows of a LeRobot dataset, and the stored step that each one is read from."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from diskreplay.batch import Array
from diskreplay.codecs.lossy import size_of
from diskreplay.cotraining.forms import Form, kind_of
from diskreplay.formats.datasets.lerobot.features import Features, Summary
from diskreplay.formats.exporting.exporter import learn_facts, stored_names
from diskreplay.formats.job import Job
from diskreplay.formats.recording import FLAGS, Columns, Recording
from diskreplay.formats.rows import as_rgb
from diskreplay.reading.source import BLOCK_BYTES
from diskreplay.schema import facts
from diskreplay.schema.cameras import is_image
from diskreplay.schema.field import Field, is_text, item_bytes

IDS = ""  # The column of an episode that has its steps' ids. No field has this name.
_IMAGES_MEASURED = 1000
_FARTHEST_PADDING = 10  # In standard deviations.


class Origin(NamedTuple):
    """A source, and its name for each feature that it has."""

    source: Any
    names: dict[str, str]


@dataclass
class Frames:
    """Steps, episode by episode. The parts of one that has lost steps are episodes.

    Attributes:
        fields: each feature's shape and type.
        corrections: for the feature with the instruction, the tag that replaces it in each
            episode, or None.
        added: the columns that LeRobot adds, such as `index`.
        homes: which of the `origins` each row is from, and `ids` its step there.
    """

    fields: dict[str, Field]
    fps: float
    tasks: list[str]
    corrections: dict[str, list[str | None]]
    added: Columns
    origins: list[Origin]
    homes: Array
    ids: Array

    @cached_property
    def edges(self) -> Array:
        """The row at which each episode starts, and then the number of rows."""
        return np.append(np.flatnonzero(self.added["frame_index"] == 0), len(self.ids))

    @cached_property
    def presence(self) -> Columns:
        """For each feature that a mixture pads, a row for each origin that says what is real."""
        schemas, masks = [origin.source.schema for origin in self.origins], {}
        for key in (key for key in self.fields if key not in self.added):
            pairs = zip(schemas, self.origins, strict=True)
            own = (schema.get(origin.names.get(key)) for schema, origin in pairs)
            masks[key] = np.array(list(map(_form(self.fields[key]).presence, own)))
        return {key: mask for key, mask in masks.items() if not mask.all()}

    def read(self, keys: Sequence[str], rows: Array) -> Columns:
        """Reads each origin once. Raises `KeyError` if a step has gone."""
        found = {key: self.added[key][rows] for key in keys if key in self.added}
        stored, homes = [key for key in keys if key not in found], self.homes[rows]
        if not stored:
            return found
        if (homes == homes.flat[0]).all():  # Spares a copy of every picture.
            return found | self._read_from(self.origins[homes.flat[0]], stored, rows)
        found |= {key: _blank(self.fields[key], rows.shape) for key in stored}
        for home in np.unique(homes):
            own = homes == home
            for key, values in self._read_from(self.origins[home], stored, rows[own]).items():
                found[key][own] = values
        return found

    def statistics(self) -> dict[str, dict[str, Array]]:
        """Those of a camera are of evenly spaced frames."""
        return {key: self._statistics(key) for key, f in self.fields.items() if not is_text(f)}

    def _read_from(self, origin: Origin, keys: list[str], rows: Array) -> Columns:
        names = {key: origin.names[key] for key in keys if key in origin.names}
        batch = origin.source.get(self.ids[rows].ravel(), fields=list(names.values()))
        found = {key: _blank(self.fields[key], rows.shape) for key in keys if key not in names}
        for key, name in names.items():
            values = _fitted(batch[name], self.fields[key])
            found[key] = values.reshape(*rows.shape, *values.shape[1:])
        for key in self.corrections.keys() & found.keys():
            episodes = self.added["episode_index"][rows]
            for at in np.ndindex(rows.shape):
                found[key][at] = self.corrections[key][episodes[at]] or found[key][at]
        return found

    def _statistics(self, key: str) -> dict[str, Array]:
        """Of the real values. LeRobot normalises the padding too, so it counts in an element whose
        real values would make it huge, and in one that has none."""
        padded = self._measure(key, None)
        if key not in self.presence or not self.presence[key].any():
            return padded
        real = self._measure(key, self.presence[key])
        is_safe = np.abs(real["mean"]) <= _FARTHEST_PADDING * real["std"]
        chosen = {name: np.where(is_safe, real[name], padded[name]) for name in real}
        return chosen | {"count": real["count"]}

    def _measure(self, key: str, presence: Array | None) -> dict[str, Array]:
        field, rows = self.fields[key], self.added["index"]
        if presence is not None:
            rows = rows[np.isin(self.homes, presence.nonzero()[0])]
        rows = rows[:: -(-len(rows) // _IMAGES_MEASURED)] if is_image(field) else rows
        summary, size = Summary(field), max(BLOCK_BYTES // max(item_bytes(field), 128), 1)
        for block in np.split(rows, range(size, len(rows), size)):
            values = self.read([key], block)[key]
            if presence is not None and presence.ndim > 1:  # Statistics leave NaN out.
                values = np.where(presence[self.homes[block]], values, np.float32("nan"))
            summary.add(values)
        return summary.report()


class Survey(NamedTuple):
    """Frames, with what LeRobot's metadata says of them."""

    frames: Frames
    features: Features
    episode_tasks: list[list[str]]


def survey(source: Any, job: Job) -> Survey:
    stored = stored_names(source, job)
    learn_facts(source, stored, job)
    features = Features({name: source.schema[own] for name, own in stored.items()}, job)
    wanted = *FLAGS, features.instruction, "timestamp", *features.annotations.names
    needed = {name: stored[name] for name in wanted if name and name in features.own}
    origin = Origin(source, {key: stored[name] for name, key in features.keys.items()})
    return numbered(features, [origin], [unbroken_episodes(source, needed)])


def numbered(
    features: Features, origins: list[Origin], episodes: Iterable[Iterable[Recording]]
) -> Survey:
    """Lays the episodes of each origin end to end."""
    parts, homes, episode_tasks, tags = [], [], [], []
    for home, own in enumerate(episodes):
        for episode in own:
            columns, tasks = features.indexes(episode)
            parts.append(columns | {IDS: episode.columns[IDS]})
            homes.append(np.full(len(episode), home, np.int32))
            episode_tasks.append(tasks)
            tags.append(facts.corrected_task(episode.metadata, features.instruction))
    added = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    rows = np.concatenate(homes), added.pop(IDS)
    instruction = features.instruction
    corrections = {features.keys[instruction]: tags} if instruction and any(tags) else {}
    texts = [*features.tasks], corrections
    frames = Frames(features.fields, features.fps, *texts, added, origins, *rows)
    return Survey(frames, features, episode_tasks)


def unbroken_episodes(source: Any, fields: Mapping[str, str]) -> Iterator[Recording]:
    for episode_id in source.episodes.ids().tolist():
        episode = source.episodes.get(episode_id, fields=list(fields.values()))
        columns = {IDS: episode.ids} | {name: episode[own] for name, own in fields.items()}
        whole = Recording(f"episode {episode_id}", columns, episode.metadata)
        yield from (whole.part(*span) for span in pairwise([0, *episode.gaps, len(whole)]))


def _form(field: Field) -> Form:
    return Form(kind_of(field), field.shape, field.dtype)


def _fitted(values: Array, field: Field) -> Array:
    """Only a part of a mixture has values of another shape than their feature's."""
    if is_text(field):
        return values
    if values.shape[1:] != field.shape:
        form, own = _form(field), Field(values.shape[1:], values.dtype)
        flat = values.reshape(len(values), -1) if form.kind == "vector" else values
        values = form.fitted(flat, own)
    return np.asarray(as_rgb(values)) if is_image(field) else values.astype(field.dtype, copy=False)


def _blank(field: Field, shape: tuple[int, ...]) -> Array:
    if is_text(field):
        return np.full(shape, "", object)
    own = (*size_of(field.shape)[:2], 3) if is_image(field) else field.shape
    return np.zeros((*shape, *own), field.dtype)

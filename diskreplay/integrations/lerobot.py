"""A dataset that LeRobot's policies train from. It does not need LeRobot itself."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from diskreplay import checks
from diskreplay.batch import Array
from diskreplay.errors import UsageError, import_extra
from diskreplay.formats.exporter import learn_facts, stored_names
from diskreplay.formats.job import Job
from diskreplay.formats.lerobot.features import Features, Summary, is_image
from diskreplay.formats.recording import FLAGS, Columns, Recording
from diskreplay.formats.rows import as_rgb
from diskreplay.integrations.torch.dataset import BatchedDataset, read_unchanged, readable
from diskreplay.schema.field import Field, is_text, item_bytes
from diskreplay.source import BLOCK_BYTES

__all__ = ["LeRobotDataset"]

torch = import_extra("torch", "torch")

_TOLERANCE_SECONDS = 1e-4
_IMAGES_MEASURED = 1000


class LeRobotDataset(BatchedDataset):
    """A PyTorch dataset that LeRobot's policies can train on, read directly from a store.

    Its items are those that LeRobot's own dataset would give for an export of the source.

    Args:
        source: a store's path or URL, a buffer, a view, or the result of `dr.open_many`.
        delta_timestamps: for some features, the times to read, in seconds from the item's own. Past
            an episode's ends its first or last frame repeats, and `KEY_is_pad` is true.

    Attributes:
        meta: the `features`, `stats`, `fps` and other metadata that LeRobot builds a policy from.
        ids: the step id of each item.

    Raises: `UsageError` if the source is empty, or if `delta_timestamps` names an unknown feature
    or a time that is not a multiple of `1 / fps`.
    """

    episodes = None  # To LeRobot's sampler, this means all of them.

    def __init__(
        self, source: Any, *, delta_timestamps: Mapping[str, Sequence[float]] | None = None
    ) -> None:
        job = Job()
        self._frames = _Frames(readable(source), job)
        self.meta, self.ids = _Metadata(self._frames), self._frames.ids
        self.features, self.fps = self.meta.features, self.meta.fps
        self.num_frames, self.num_episodes = self.meta.total_frames, self.meta.total_episodes
        self.delta_timestamps = delta_timestamps
        self._shifts = {key: self._in_frames(key, t) for key, t in (delta_timestamps or {}).items()}
        for doubt in job.warnings if self._shifts else ():
            warnings.warn(doubt, stacklevel=2)

    def __len__(self) -> int:
        return len(self.ids)

    def _items(self, indices: Array) -> list[dict[str, Any]]:
        frames, rows = self._frames, self._frames.added["index"][indices]
        episodes = frames.added["episode_index"][rows, None]
        first, last = frames.edges[episodes], frames.edges[episodes + 1] - 1
        batch: dict[str, Any] = {}
        for key, field in frames.features.fields.items():
            places = rows
            if key in self._shifts:
                wanted = rows[:, None] + self._shifts[key]
                places = wanted.clip(first, last)
                batch[f"{key}_is_pad"] = torch.from_numpy(places != wanted)
            batch[key] = _tensor(frames.read(key, places), field)
        batch["task"] = [self.meta.tasks[number] for number in frames.added["task_index"][rows]]
        return [{key: values[row] for key, values in batch.items()} for row in range(len(rows))]

    def _in_frames(self, key: str, times: Any) -> Array:
        if key not in self.features:
            raise UsageError(f"there is no feature {key!r}; there are: {', '.join(self.features)}")
        seconds = checks.numbers(f"delta_timestamps[{key!r}]", times, "fiu", "numbers")
        shifts = np.rint(seconds * self.fps)
        is_whole = np.abs(seconds - shifts / self.fps) <= _TOLERANCE_SECONDS
        if seconds.ndim != 1 or not seconds.size or not is_whole.all():
            raise UsageError(
                f"delta_timestamps[{key!r}] must be a list of multiples of 1/{self.fps} seconds, "
                f"not {times!r:.80}"
            )
        return shifts.clip(-len(self), len(self)).astype(np.int64)


class _Frames:
    """A source's steps, episode by episode. The parts of one that has lost steps are episodes.

    Attributes:
        added: the columns that LeRobot adds, such as `index`.
        edges: the row at which each episode starts, and then the number of rows.
    """

    def __init__(self, source: Any, job: Job) -> None:
        self._source, stored = source, stored_names(source, job)
        fields = {name: source.schema[own] for name, own in stored.items()}
        learn_facts(source, stored, job)
        self.features = features = Features(fields, job)
        wanted = *FLAGS, features.instruction, "timestamp", *features.annotations.names
        needed = {n: stored[n] for n in wanted if n and n in features.own}
        self._names = {k: stored[n] for n, k in features.keys.items()}
        parts: list[Columns] = []
        self.episode_tasks = []
        for episode in _unbroken_episodes(source, needed):
            columns, tasks = self.features.indexes(episode)
            parts.append(columns | {"": episode.columns[""]})
            self.episode_tasks.append(tasks)
        self.added = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
        self.ids: Array = self.added.pop("")
        self.edges = np.cumsum([0, *(len(part[""]) for part in parts)])

    def read(self, key: str, rows: Array) -> Array:
        if key in self.added:
            return self.added[key][rows]
        name, ids = self._names[key], self.ids[rows].ravel()
        values = read_unchanged(lambda: self._source.get(ids, fields=[name]))[name]
        values = np.asarray(as_rgb(values)) if is_image(self.features.fields[key]) else values
        return values.reshape(*rows.shape, *values.shape[1:])


class _Metadata:
    """What LeRobot's policies, processors and sampler read of a dataset's `meta`."""

    has_language_columns = False

    def __init__(self, frames: _Frames) -> None:
        self._frames, features = frames, frames.features
        self.fps, self.robot_type, self.tasks = features.fps, features.robot_type, [*features.tasks]
        self.total_frames, self.total_episodes = features.frames, features.episodes
        self.features = {key: features.describe(key) for key in features.fields}
        self.camera_keys = self.image_keys = [k for k, f in features.fields.items() if is_image(f)]
        self.video_keys: list[str] = []
        self.depth_keys: list[str] = []
        self.episodes = {
            "episode_index": list(range(features.episodes)),
            "tasks": frames.episode_tasks,
            "length": np.diff(frames.edges).tolist(),
            "dataset_from_index": frames.edges[:-1].tolist(),
            "dataset_to_index": frames.edges[1:].tolist(),
        }

    @cached_property
    def stats(self) -> dict[str, dict[str, Array]]:
        """Read when first asked for. Those of a camera are of evenly spaced frames."""
        fields = self._frames.features.fields.items()
        return {key: self._measure(key, field) for key, field in fields if not is_text(field)}

    def _measure(self, key: str, field: Field) -> dict[str, Array]:
        stride = -(-self.total_frames // _IMAGES_MEASURED) if is_image(field) else 1
        rows, summary = np.arange(0, self.total_frames, stride), Summary(field)
        size = max(BLOCK_BYTES // max(item_bytes(field), 128), 1)
        for start in range(0, len(rows), size):
            summary.add(self._frames.read(key, rows[start : start + size]))
        return summary.report()


def _unbroken_episodes(source: Any, fields: Mapping[str, str]) -> Iterator[Recording]:
    """The steps' ids are the column with no name."""
    for episode_id in source.episodes.ids().tolist():
        episode = source.episodes.get(episode_id, fields=list(fields.values()))
        columns = {"": episode.ids} | {name: episode[own] for name, own in fields.items()}
        whole = Recording(f"episode {episode_id}", columns, episode.metadata)
        yield from (whole.part(*span) for span in pairwise([0, *episode.gaps, len(whole)]))


def _tensor(values: Array, field: Field) -> Any:
    """LeRobot gives float32, int64 and bool, and images with channels first, from 0 to 1."""
    if is_text(field):
        return values.tolist()
    if is_image(field):
        return torch.from_numpy(values).movedim(-1, -3).contiguous().float().div_(255)
    dtype = {"f": np.float32, "b": np.bool_}.get(field.dtype.kind, np.int64)
    return torch.from_numpy((values[..., 0] if field.shape == (1,) else values).astype(dtype))

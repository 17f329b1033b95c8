"""A dataset that LeRobot's policies train from, in a loop of the user's own."""

import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.formats.job import Job
from diskreplay.integrations.lerobot.frames import Survey, survey
from diskreplay.integrations.lerobot.items import Items
from diskreplay.integrations.torch.dataset import BatchedDataset
from diskreplay.integrations.torch.sources import read_unchanged, readable
from diskreplay.schema.cameras import is_image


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
        found = survey(readable(source), job := Job())
        self._frames, self.meta, self.ids = found.frames, _Metadata(found), found.frames.ids
        self.features, self.fps = self.meta.features, self.meta.fps
        self.num_frames, self.num_episodes = self.meta.total_frames, self.meta.total_episodes
        self.delta_timestamps = delta_timestamps
        self._reader = Items(found.frames, delta_timestamps)
        for doubt in job.warnings if delta_timestamps else ():
            warnings.warn(doubt, stacklevel=2)

    def __len__(self) -> int:
        return len(self.ids)

    def _items(self, indices: Array) -> list[dict[str, Any]]:
        return self._reader.at(self._frames.added["index"][indices])


class _Metadata:
    """What LeRobot's policies, processors and sampler read of a dataset's `meta`."""

    has_language_columns = False

    def __init__(self, found: Survey) -> None:
        frames, features, episode_tasks = found
        self._frames = frames
        self.fps, self.robot_type, self.tasks = features.fps, features.robot_type, [*features.tasks]
        self.total_frames, self.total_episodes = features.frames, features.episodes
        self.features = {key: features.describe(key) for key in features.fields}
        self.camera_keys = self.image_keys = [k for k, f in features.fields.items() if is_image(f)]
        self.video_keys: list[str] = []
        self.depth_keys: list[str] = []
        self.episodes = {
            "episode_index": list(range(features.episodes)),
            "tasks": episode_tasks,
            "length": np.diff(frames.edges).tolist(),
            "dataset_from_index": frames.edges[:-1].tolist(),
            "dataset_to_index": frames.edges[1:].tolist(),
        }

    @cached_property
    def stats(self) -> dict[str, dict[str, Array]]:
        """Read when first asked for. Those of a camera are of evenly spaced frames."""
        return read_unchanged(self._frames.statistics)

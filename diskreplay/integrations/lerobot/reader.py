"""What LeRobot's dataset reads a link through."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.errors import UsageError
from diskreplay.integrations.lerobot import folder
from diskreplay.integrations.lerobot.items import TOLERANCE_SECONDS, Items, Times
from diskreplay.integrations.lerobot.pins import Options
from diskreplay.schema.cameras import is_image


class LinkReader:
    """The calls of LeRobot's `BaseDatasetReader`. Options for videos and the Hub go unused."""

    def __init__(
        self,
        meta: Any,
        episodes: Sequence[int] | None = None,
        delta_timestamps: Times = None,
        image_transforms: Callable[[Any], Any] | None = None,
        tolerance_s: float = TOLERANCE_SECONDS,
        return_uint8: bool = False,
        storage_options: Options = None,
        **unused: Any,
    ) -> None:
        frames = folder.read(Path(meta.root), storage_options)
        self.episodes = None if episodes is None else list(episodes)
        self._items = Items(frames, delta_timestamps, tolerance_s, return_uint8)
        self._cameras = [key for key, field in frames.fields.items() if is_image(field)]
        self._image_transforms = image_transforms
        self._rows, self._count = frames.added["index"], len(frames.edges) - 1
        if self.episodes is not None:
            if unknown := [each for each in self.episodes if not 0 <= each < self._count]:
                raise UsageError(f"this link has episodes 0 to {self._count - 1}, not {unknown[0]}")
            self._rows = self._rows[np.isin(frames.added["episode_index"], self.episodes)]
            self._count = len(set(self.episodes))

    @property
    def num_frames(self) -> int:
        return len(self._rows)

    @property
    def num_episodes(self) -> int:
        return self._count

    @cached_property
    def absolute_to_relative_idx(self) -> dict[int, int] | None:
        if self.episodes is None:
            return None
        return {row: place for place, row in enumerate(self._rows.tolist())}

    def get_item(self, idx: int) -> dict[str, Any]:
        return self.get_items([idx])[0]

    def get_items(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        items = self._items.at(self._rows[np.asarray(indices, np.int64)])
        if transform := self._image_transforms:
            for item in items:
                item.update({key: transform(item[key]) for key in self._cameras})
        return items

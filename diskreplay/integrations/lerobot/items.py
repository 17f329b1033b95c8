"""Frames as the dicts of tensors that LeRobot's policies take."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from diskreplay.base import checks
from diskreplay.batch import Array
from diskreplay.errors import UsageError, import_extra
from diskreplay.integrations.lerobot.frames import Frames
from diskreplay.integrations.torch.sources import read_unchanged
from diskreplay.schema.cameras import is_image
from diskreplay.schema.field import Field, is_text

torch = import_extra("torch", "torch")

Times = Mapping[str, Sequence[float]] | None
TOLERANCE_SECONDS = 1e-4


class Items:
    """Reads a batch with one call to the store, and one more for each different window."""

    def __init__(
        self,
        frames: Frames,
        delta_timestamps: Times,
        tolerance: float = TOLERANCE_SECONDS,
        as_uint8: bool = False,
    ) -> None:
        self._frames, self._tolerance, self._as_uint8 = frames, tolerance, as_uint8
        shifts = {key: self._in_frames(key, t) for key, t in (delta_timestamps or {}).items()}
        self._keys_by_window: dict[tuple[int, ...], list[str]] = {}
        for key in frames.fields:
            self._keys_by_window.setdefault(shifts.get(key, ()), []).append(key)

    def at(self, rows: Array) -> list[dict[str, Any]]:
        frames, batch = self._frames, dict[str, Any]()
        episodes = frames.added["episode_index"][rows, None]
        first, last = frames.edges[episodes], frames.edges[episodes + 1] - 1
        for window, keys in self._keys_by_window.items() if len(rows) else ():
            places = rows
            if window:
                wanted = rows[:, None] + window
                places = wanted.clip(first, last)
                batch |= {f"{key}_is_pad": torch.from_numpy(places != wanted) for key in keys}
            found = read_unchanged(partial(frames.read, keys, places))
            batch |= {key: self._tensor(found[key], frames.fields[key]) for key in keys}
        for key, masks in frames.presence.items():
            batch[f"present.{key}"] = torch.from_numpy(masks[frames.homes[rows]])
        batch["task"] = [frames.tasks[number] for number in frames.added["task_index"][rows]]
        return [{key: values[row] for key, values in batch.items()} for row in range(len(rows))]

    def _in_frames(self, key: str, times: Any) -> tuple[int, ...]:
        fields, fps, count = self._frames.fields, self._frames.fps, len(self._frames.ids)
        if key not in fields:
            raise UsageError(f"there is no feature {key!r}; there are: {', '.join(fields)}")
        seconds = checks.numbers(f"delta_timestamps[{key!r}]", times, "fiu", "numbers")
        shifts = np.rint(seconds * fps)
        is_whole = np.abs(seconds - shifts / fps) <= self._tolerance
        if seconds.ndim != 1 or not seconds.size or not is_whole.all():
            raise UsageError(
                f"delta_timestamps[{key!r}] must be a list of multiples of 1/{fps} seconds, "
                f"not {times!r:.80}"
            )
        return tuple(shifts.clip(-count, count).astype(np.int64).tolist())

    def _tensor(self, values: Array, field: Field) -> Any:
        """LeRobot gives float32, int64 and bool, and images with channels first."""
        if is_text(field):
            return values.tolist()
        if is_image(field):
            pictures = torch.from_numpy(values).movedim(-1, -3)
            return pictures if self._as_uint8 else pictures.contiguous().float().div_(255)
        dtype = {"f": np.float32, "b": np.bool_}.get(field.dtype.kind, np.int64)
        return torch.from_numpy((values[..., 0] if field.shape == (1,) else values).astype(dtype))

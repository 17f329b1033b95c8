"""Warnings about steps that look wrongly recorded. Each is given once."""

import warnings
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.index.records import BEGINS, BEGINS_ON_FINAL_OBS, CUTS_PREVIOUS
from diskreplay.schema.field import is_image_for, step_bytes
from diskreplay.schema.schema import Schema

_CUTTING = (
    "most steps do not continue from their stream's last next_obs, so each is becoming an episode "
    "of its own; pass stream= for each environment or agent"
)
_AUTORESET = (
    "episodes keep starting on the final observation of the one before; pass "
    "autoreset='next_step' or final_obs= to add_batch, as your vector environment's mode requires"
)
# What other libraries call the end of an episode.
_OTHER_FLAGS = (
    *("dones", "terminal", "terminals", "is_terminal", "terminations", "terminateds"),
    *("timeout", "timeouts", "truncations", "truncateds", "is_last", "episode_terminals"),
)
_CAMERA_BYTES = 2**17  # Above an Atari screen, and below 224x224 in RGB.
_USUAL_FPS = 30
_ENOUGH_CUTS = 8
_ENOUGH_RESTARTS = 3
# A fault that shows at all shows early.
_STEPS_WATCHED = 2**20


class Advice:
    def __init__(self) -> None:
        self.due: list[str] = []
        self.is_recording = True  # False while data is only moved, by an import or a merge.
        self._given: set[str] = set()
        self._steps = self._cuts = self._starts = self._restarts = 0

    def watch(self, events: Array, unmanaged_resets: bool) -> None:
        self._steps += len(events)
        if self._steps > _STEPS_WATCHED or events.max() < BEGINS:
            return
        self._cuts += _count(events, CUTS_PREVIOUS)
        if self._cuts >= _ENOUGH_CUTS and 2 * self._cuts > self._steps:
            self._note(_CUTTING)
        if unmanaged_resets:
            self._starts += _count(events, BEGINS)
            self._restarts += _count(events, BEGINS_ON_FINAL_OBS)
            if self._restarts >= _ENOUGH_RESTARTS and 2 * self._restarts >= self._starts:
                self._note(_AUTORESET)

    def note_fields(self, schema: Schema) -> None:
        found = [name for name in _OTHER_FLAGS if name in schema.fields]
        if found and not (schema.terminated or schema.truncated):
            self._note(
                f"field {found[0]!r} does not end episodes, so n-step returns, stacks and "
                "sequences will run on past it; the flags that do are named 'terminated' (or "
                "'done') and 'truncated'"
            )

    def note_cameras(self, schema: Schema, fps: Any) -> None:
        cameras = {
            name: field
            for name in schema.stored
            if (field := schema.fields[name]).compression == "auto"
            and is_image_for("h264", field)
            and step_bytes([field]) >= _CAMERA_BYTES
        }
        if cameras and self.is_recording:
            fps = fps if isinstance(fps, int | float) and fps > 0 else _USUAL_FPS
            hourly = step_bytes(list(cameras.values())) * fps * 3600 / 1e9
            self._note(
                f"the images of {', '.join(map(repr, cameras))} are kept exactly: at {fps:g} steps "
                f"a second they are {hourly:,.0f} GB an hour, which for a real camera compresses "
                "to about half; create the store with compression='h264' to keep them as video, "
                "about 100 times smaller, or with compression='zstd' to keep them exactly without "
                "this warning"
            )

    def note_replacing(self, episode_id: int, old: Any, new: Any) -> None:
        """This is given each time, as something is lost each time."""
        if old not in ({}, new):
            self.due.append(
                f"the stream has no open episode, so its last one takes this metadata; episode "
                f"{episode_id} had {old!r:.200}, which is replaced (update_episodes merges keys)"
            )

    def give(self, depth: int = 3) -> None:
        """Warn at the line that called the buffer."""
        while self.due:
            warnings.warn(self.due.pop(), stacklevel=depth)

    def _note(self, message: str) -> None:
        if message not in self._given:
            self._given.add(message)
            self.due.append(message)


def _count(events: Array, kind: int) -> int:
    return int(np.count_nonzero(events & kind))

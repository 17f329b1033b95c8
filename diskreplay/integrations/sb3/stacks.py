"""Stacked frames, stored one frame a step and put together again exactly.

The store restacks an episode's frames, repeating its first. Each step also notes how its two real
stacks differ from those: by some leading blank frames, as `VecFrameStack` makes, or in any other
way, in which case the step keeps both whole.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from diskreplay.batch import Array

WHOLE = -1
DEEPEST = 127

# Smaller observations share a chunk with their neighbours, where compression finds the repeats.
_LEAST_FRAME_VALUES = 256
_COLOURS = 3

Shape = tuple[int, ...]


class Tip(NamedTuple):
    """Where an episode has got to.

    Attributes:
        frames: the stack that the store would make, oldest frame first.
        blank: how many of those are zeros in the real stack, or `WHOLE`.
    """

    frames: bytes
    blank: int


@dataclass(frozen=True)
class Stacking:
    """Observations of `shape` are `depth` frames, joined along the first axis or the last."""

    shape: Shape
    depth: int
    axis: int

    @classmethod
    def detect(cls, obs: Array, next_obs: Array, depth: int | None) -> "Stacking | None":
        """The stacking, of this depth or of any, under which one observation follows the other."""
        if depth is None and (obs.ndim < 2 or _may_be_a_still_picture(obs, next_obs)):
            return None
        deepest = min(obs.size // _LEAST_FRAME_VALUES, DEEPEST)
        for axis in (0, -1) if obs.ndim else ():
            for each in range(deepest, 1, -1) if depth is None else [depth]:
                if obs.shape[axis] % each == 0:
                    stacking = cls(obs.shape, each, axis)
                    if stacking.split(obs)[1:].tobytes() == stacking.split(next_obs)[:-1].tobytes():
                        return stacking
        return None

    @classmethod
    def of_frames(cls, shape: Shape, frame: Shape) -> "Stacking | None":
        """The stacking that makes observations of `shape` from stored frames."""
        depth = math.prod(shape) // max(math.prod(frame), 1)
        options = [cls(shape, depth, axis) for axis in (0, -1) if depth > 1]
        return next((each for each in options if each.frame == frame), None)

    @property
    def frame(self) -> Shape:
        if self.axis:
            return (*self.shape[:-1], self.shape[-1] // self.depth)
        rows = self.shape[0] // self.depth
        return self.shape[1:] if rows == 1 else (rows, *self.shape[1:])

    def split(self, obs: Array) -> Array:
        """`[depth, *frame]` of one observation."""
        if self.axis:
            return np.moveaxis(obs.reshape(*self.shape[:-1], self.depth, -1), -2, 0)
        return obs.reshape(self.depth, *self.frame)

    def join(self, frames: Array, blank: Array) -> Array:
        """Observations from the store's stacks, `[n, depth or more, *frame]`, which it changes."""
        frames = frames[:, -self.depth :]
        frames[np.arange(self.depth) < blank[:, None]] = 0
        frames = np.moveaxis(frames, 1, -2) if self.axis else frames
        return np.ascontiguousarray(frames).reshape(len(frames), *self.shape)

    def follow(self, tip: Tip | None, stack: bytes) -> Tip:
        """The tip after one more real stack. With no tip, that stack begins an episode."""
        size = len(stack) // self.depth
        newest = stack[-size:]
        frames = newest * self.depth if tip is None else tip.frames[size:] + newest
        if stack == frames:
            return Tip(frames, 0)
        blank = 0
        while stack.startswith(bytes(size), blank * size):
            blank += 1
        return Tip(frames, blank if stack[blank * size :] == frames[blank * size :] else WHOLE)


def _may_be_a_still_picture(obs: Array, next_obs: Array) -> bool:
    """A grey picture that has not changed looks like a stack of three equal frames."""
    has_colours = obs.ndim == 3 and _COLOURS in (obs.shape[0], obs.shape[-1])
    return has_colours and obs.tobytes() == next_obs.tobytes()

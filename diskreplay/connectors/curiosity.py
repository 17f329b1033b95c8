"""Rewards for novel observations."""

import hashlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from diskreplay.base import checks
from diskreplay.batch import Array, Batch
from diskreplay.connectors import observations, trees
from diskreplay.connectors.config import Configurable, register
from diskreplay.connectors.nearest import BytePoints, Points
from diskreplay.connectors.observations import Parts, Shapes
from diskreplay.errors import UsageError
from diskreplay.reading.source import whole
from diskreplay.store.connectors import SCORERS, Undo, restorer

_BONUS = "intrinsic_reward"


class _Curiosity(Configurable, ABC):
    """What the kinds of curiosity share: all but how novelty is measured and remembered."""

    def __init__(self, coeff: float, field: str) -> None:
        self.coeff = checks.number("coeff", coeff)
        self.field = observations.field_name("field", field)
        self._shapes: Shapes = {}  # Empty until something is remembered.
        self._reader: Any = None

    @abstractmethod
    def _novelty(self, parts: Parts) -> Array:
        """A float64 for each observation of `[n, ...]` parts."""

    @abstractmethod
    def _remember(self, parts: Parts) -> None: ...

    def bind(self, reader: Any) -> None:
        """Keeps a reader of the store, for observations that a batch lacks. `use` calls it."""
        self._reader = whole(reader)  # A sequence may reach outside a view that is mixed.

    def __call__(self, batch: Mapping[str, Any]) -> Batch:
        """Sets the batch's `intrinsic_reward`, and adds it to `reward` unless it runs on add.

        Padding gets 0. The bonuses of several curiosity connectors add up, and a stored
        `intrinsic_reward` is replaced.

        Returns: the batch. A `Batch` is changed in place.

        Raises: `UsageError` if the field is missing, ragged or of another shape than before, or if
        `reward` was sampled with offsets.
        """
        batch = observations.as_batch(batch)
        if self._needs_reading(batch):
            bonus = np.zeros(batch.ids.shape)
            real = batch.ids >= 0
            stored = self._reader.get(batch.ids[real], fields=self.field)
            bonus[real] = self._bonus(observations.parts_in(stored, self.field), (stored.size,))
        else:
            parts = observations.parts_in(batch, self.field)
            parts = self._as_stored(parts) if batch.arriving and self._reader is not None else parts
            leading = self._steps_shape(batch, parts)
            bonus = self._bonus(self._newest_frames(parts, leading), leading)
            bonus = bonus if batch.mask is None else np.where(batch.mask, bonus, 0.0)
        if "reward" in batch and not batch.arriving:
            if observations.has_offsets(batch, "reward"):
                raise UsageError(
                    "curiosity cannot add to 'reward' with offsets; use it with on='add'"
                )
            batch["reward"] = _with_bonus(batch, "reward", bonus)
        earlier = vars(batch).get(SCORERS, ())
        if earlier and id(self) not in earlier and _BONUS in batch:
            batch[_BONUS] = _with_bonus(batch, _BONUS, bonus)
        else:
            batch[_BONUS], earlier = bonus, ()
        vars(batch)[SCORERS] = (*earlier, id(self))
        return batch

    def observe(self, episode: Mapping[str, Any]) -> None:
        """Updates the memory from an episode. A buffer calls it whenever an episode ends.

        Raises: `UsageError` if the field is missing, ragged or of another shape than before.
        """
        parts = observations.parts_in(observations.as_batch(episode), self.field)
        shapes = observations.shapes_of(parts)
        if self._shapes and shapes != self._shapes:
            raise observations.misfit(parts, self._shapes)
        if len(next(iter(parts.values()))):
            self._remember(parts)
            self._shapes = shapes

    def _needs_reading(self, batch: Batch) -> bool:
        """`fields=` may leave a step's own observation out of a draw, and so may `offsets=`. A
        normalized one cannot be compared with those remembered, which are as they were stored."""
        is_shifted = observations.has_offsets(batch, self.field)
        if self._reader is not None and batch.ids is not None:
            is_changed = is_shifted or observations.is_rescaled(batch, self.field)
            return is_changed or not all(name in batch for name in self._shapes or [self.field])
        if is_shifted:
            raise UsageError(f"to score {self.field!r} with offsets, pass this connector to use()")
        return False

    def _as_stored(self, parts: Parts) -> Parts:
        """What is remembered has been rounded to the store's floats, and what arrives has not."""
        fields, rounded = self._reader.schema, {}
        for path, part in parts.items():
            dtype = fields[path].dtype if path in fields else part.dtype
            is_rounded = part.dtype.kind == dtype.kind == "f"
            rounded[path] = part.astype(dtype, copy=False) if is_rounded else part
        return rounded

    def _steps_shape(self, batch: Batch, parts: Parts) -> tuple[int, ...]:
        """`[n]` or `[n, length]`. A batch made by hand has only its fields to go by."""
        known = batch.ids if batch.ids is not None else batch.mask
        if known is not None:
            return tuple(known.shape)
        first = next(iter(parts.values())).shape
        if batch.arriving:
            return first[:1]
        most = observations.leading_shape(parts, self._shapes) if self._shapes else first
        rewards = np.shape(batch["reward"]) if "reward" in batch else ()
        if rewards and rewards == most[: len(rewards)]:
            return rewards
        return most if self._shapes else first[:1]

    def _newest_frames(self, parts: Parts, leading: tuple[int, ...]) -> Parts:
        """The last frame of a stack is the step's own observation."""
        if not self._shapes:
            return parts
        found = observations.leading_shape(parts, self._shapes)
        if found == leading:
            return parts
        if found[:-1] != leading:
            raise observations.misfit(parts, self._shapes)
        return {path: part.take(-1, axis=len(leading)) for path, part in parts.items()}

    def _bonus(self, parts: Parts, leading: tuple[int, ...]) -> Array:
        count = int(np.prod(leading))
        flat = {path: p.reshape(count, *p.shape[len(leading) :]) for path, p in parts.items()}
        if self._shapes and observations.shapes_of(flat) != self._shapes:
            raise observations.misfit(parts, self._shapes)
        return (self.coeff * self._novelty(flat)).reshape(leading)

    def _checked_shapes(self, field: Any, shapes: Any) -> Shapes:
        if field != self.field:
            raise UsageError(f"the state is of field {field!r}, not {self.field!r}")
        return {path: tuple(shape) for path, shape in shapes.items()}


@register
class EuclideanCuriosity(_Curiosity):
    """Adds an intrinsic reward for the distance to the nearest remembered observation.

    The reward is `coeff` times the Euclidean distance, or 0 while the memory is empty. From each
    episode that ends, it remembers the observation that is farthest from the memory, or the first
    of several that tie. The parts of a nested observation count as one vector.

    Args:
        memory: how many observations to remember. The oldest is forgotten first.
        field: the field to measure: "obs", a part such as "obs/position", or any other.
    """

    def __init__(self, coeff: float = 1.0, memory: int = 100, *, field: str = "obs") -> None:
        super().__init__(coeff, field)
        self.memory = checks.whole("memory", memory)
        self._rows: Array = np.zeros((0, 0))
        self._points: Points | BytePoints | None = None

    def state_dict(self) -> dict[str, Any]:
        """Copies the remembered observations."""
        return {"field": self.field, "shapes": dict(self._shapes), "memory": self._rows.copy()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores the remembered observations from a `state_dict`.

        Raises: `UsageError` if they are of another field, or are more than `memory`.
        """
        field, shapes, rows = trees.unpack(state, "field", "shapes", "memory")
        shapes, rows = self._checked_shapes(field, shapes), np.array(rows)
        width = sum(int(np.prod(shape)) for shape in shapes.values())
        if rows.ndim != 2 or (len(rows) and rows.shape[1] != width) or not np.isfinite(rows).all():
            raise UsageError(f"the state's memory is not finite rows of {width} values")
        if len(rows) > self.memory:
            raise UsageError(f"the state has {len(rows)} observations, but memory={self.memory}")
        self._shapes, self._rows, self._points = shapes, rows, None

    def __savepoint__(self) -> Undo:
        return restorer(self, "_shapes", "_rows", "_points")

    def _novelty(self, parts: Parts) -> Array:
        distances = self._distances(_vectors(parts))
        if not np.isfinite(distances).all():
            raise UsageError(f"field {self.field!r} holds NaN or infinity, which has no distance")
        return distances

    def _remember(self, parts: Parts) -> None:
        rows = _vectors(parts)
        # Refusing these would leave their episode, which is mostly stored by now, unable to end.
        rows = rows[np.isfinite(rows).all(axis=1)] if rows.dtype.kind == "f" else rows
        if len(rows):
            farthest = rows[[np.argmax(self._distances(rows))]]
            rows = np.concatenate([self._rows, farthest]) if len(self._rows) else farthest
            self._rows, self._points = rows[-self.memory :], None

    def _distances(self, rows: Array) -> Array:
        if not len(self._rows):
            return np.zeros(len(rows))
        kind = BytePoints if rows.dtype == self._rows.dtype == np.uint8 else Points
        points = self._points if isinstance(self._points, kind) else kind(self._rows)
        self._points = points
        return points.distances(rows)


@register
class CountCuriosity(_Curiosity):
    """Adds a count-based intrinsic reward of `coeff / sqrt(visits + 1)`.

    Only the visits in episodes that have ended are counted.

    Args:
        bin_size: counts visits to the cells of a grid of this size, since real values seldom
            repeat. It is one number, or an array that broadcasts against an observation.
        field: the field to count: "obs", a part such as "obs/position", or any other.
    """

    # The empty end of a linked list of [counter, cells counted, next change]. Only a savepoint
    # holds an earlier link, so changes are forgotten once nothing can undo them.
    _next_change: list[Any] | None = None

    def __init__(self, coeff: float = 1.0, *, bin_size: Any = None, field: str = "obs") -> None:
        super().__init__(coeff, field)
        self.bin_size = None if bin_size is None else _checked_bin_size(bin_size)
        self._visits: Counter[int] = Counter()

    def state_dict(self) -> dict[str, Any]:
        """Copies the visit counts."""
        visits = dict(self._visits)
        return {
            "field": self.field,
            "shapes": dict(self._shapes),
            "bin_size": self.bin_size,
            "cells": np.fromiter(visits.keys(), np.uint64, len(visits)),
            "visits": np.fromiter(visits.values(), np.int64, len(visits)),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores the visit counts from a `state_dict`.

        Raises: `UsageError` if they were counted on another field or with another `bin_size`.
        """
        keys = "field", "shapes", "bin_size", "cells", "visits"
        field, shapes, bin_size, cells, visits = trees.unpack(state, *keys)
        shapes = self._checked_shapes(field, shapes)
        if bin_size != self.bin_size:
            raise UsageError(f"the state was counted with bin_size={bin_size}, not {self.bin_size}")
        if np.ndim(cells) != 1 or np.shape(cells) != np.shape(visits):
            raise UsageError("the state must have one count for each cell")
        self._visits = Counter(dict(zip(cells.tolist(), visits.tolist(), strict=True)))
        self._shapes = shapes

    def __savepoint__(self) -> Undo:
        self._next_change = first = [] if self._next_change is None else self._next_change
        restore = restorer(self, "_shapes", "_visits", "_next_change")

        def undo() -> None:
            change = first
            while change:
                visits, cells, change = change
                visits.subtract(cells)
                for cell in set(cells):
                    if not visits[cell]:
                        del visits[cell]
            first.clear()
            restore()

        return undo

    def _novelty(self, parts: Parts) -> Array:
        visits = [self._visits.get(cell, 0) for cell in self._cells(parts)]
        return 1 / np.sqrt(np.array(visits, np.float64) + 1)

    def _remember(self, parts: Parts) -> None:
        self._visits.update(cells := self._cells(parts))
        if (change := self._next_change) is not None:
            self._next_change = []
            change += self._visits, cells, self._next_change

    def _cells(self, parts: Parts) -> list[int]:
        """A 64-bit hash of each observation."""
        binned = {path: self._binned(path, part) for path, part in parts.items()}
        contents = [_contents(rows) for rows in observations.as_rows(binned)]
        digests = (hashlib.sha256(b"".join(row)).digest() for row in zip(*contents, strict=True))
        return [int.from_bytes(digest[:8], "little") for digest in digests]

    def _binned(self, path: str, part: Array) -> Array:
        if self.bin_size is None or part.dtype.kind not in "biuf":
            return part
        try:
            sizes = np.broadcast_to(self.bin_size, part.shape)
        except ValueError:
            raise UsageError(f"bin_size does not fit {path!r}, of shape {part.shape}") from None
        return np.floor(part / sizes)


def _vectors(parts: Parts) -> Array:
    observations.require_numbers(parts)
    rows = observations.as_rows(parts)
    return rows[0] if len(rows) == 1 else np.concatenate(rows, axis=1)


def _contents(rows: Array) -> list[bytes]:
    """Bytes for each row that are equal when the values are, whatever the dtype.

    On add a connector sees what the caller gave, and in `observe` what the store made of it.
    """
    if rows.dtype.kind not in "biuf":
        return [repr(row).encode() for row in rows.tolist()]
    if rows.dtype == np.uint8:
        return [b"b" + row.tobytes() for row in rows]
    with np.errstate(invalid="ignore"):
        small, large, real = rows.astype(np.uint8), rows.astype("<i8"), rows.astype("<f8") + 0.0
    kinds = zip((small == rows).all(axis=1), (large == rows).all(axis=1), strict=True)
    return [
        b"b" + small[i].tobytes()
        if is_small
        else (b"i" + large[i].tobytes() if is_whole else b"f" + real[i].tobytes())
        for i, (is_small, is_whole) in enumerate(kinds)
    ]


def _checked_bin_size(bin_size: Any) -> Any:
    sizes = checks.numbers("bin_size", bin_size, "fiu", "positive numbers").astype(np.float64)
    if not (sizes.size and (np.isfinite(sizes) & (sizes > 0)).all()):
        raise UsageError(f"bin_size must be positive and finite, not {bin_size!r}")
    return sizes.tolist()


def _with_bonus(batch: Batch, name: str, bonus: Array) -> Array:
    reward = checks.as_array(batch[name])
    if reward.dtype.kind not in "biuf" or reward.shape[: bonus.ndim] != bonus.shape:
        raise UsageError(
            f"{name!r} is {reward.dtype}{list(reward.shape)}, where curiosity needs numbers for "
            f"steps of shape {list(bonus.shape)}"
        )
    total = reward + bonus.reshape(bonus.shape + (1,) * (reward.ndim - bonus.ndim))
    return total.astype(reward.dtype if reward.dtype.kind == "f" else np.float32)

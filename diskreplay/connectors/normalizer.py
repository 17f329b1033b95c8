"""Scaling observations by their running mean and variance."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np

from diskreplay.base import checks
from diskreplay.batch import Array, Batch
from diskreplay.connectors import observations, trees
from diskreplay.connectors.config import Configurable, register
from diskreplay.connectors.observations import Parts
from diskreplay.errors import UsageError
from diskreplay.schema.nesting import is_under
from diskreplay.store.connectors import Undo, restorer

# Long episodes of images are converted to float64 about this many values at a time.
_BLOCK = 2**21


class _Moments(NamedTuple):
    steps: int
    mean: Array
    variance: Array

    def joined(self, rows: Array) -> "_Moments":
        """Chan's update, which does not cancel when the mean dwarfs the spread."""
        rows = rows.astype(np.float64)
        steps, shift = self.steps + len(rows), rows.mean(axis=0) - self.mean
        new = len(rows) / steps
        variance = (1 - new) * self.variance + new * rows.var(axis=0) + new * (1 - new) * shift**2
        return _Moments(steps, np.asarray(self.mean + new * shift), np.asarray(variance))


@register
class NormalizeObservations(Configurable):
    """Normalizes `obs` and `next_obs` by a running mean and variance.

    The result is `(x - mean) / sqrt(variance + eps)` as float32, with statistics for each element.
    They cover the episodes that have ended, and each step counts once, however often it is sampled.
    Until an episode has ended, values are only cast to float32.

    Args:
        clip: the largest magnitude of a result, or None for no clipping.
        field: the field to normalize: "obs", a part such as "obs/state", or any other.
        frozen: stops updating the statistics. The attribute `frozen` can be changed at any time.
    """

    def __init__(
        self,
        clip: float | None = 10.0,
        eps: float = 1e-8,
        *,
        field: str = "obs",
        frozen: bool = False,
    ) -> None:
        self.clip = None if clip is None else checks.number("clip", clip)
        self.eps = checks.number("eps", eps)
        if not self.eps:
            raise UsageError("eps must be positive, as a constant value has no variance")
        self.field = observations.field_name("field", field)
        self.frozen = bool(frozen)
        self._moments: dict[str, _Moments] = {}

    def __call__(self, batch: Mapping[str, Any]) -> Batch:
        batch = observations.as_batch(batch)
        if batch.arriving and not (self.frozen and self._moments):
            raise UsageError(
                "on add, moving statistics would store each step at another scale; use "
                "NormalizeObservations on sample, or fit it and set frozen=True"
            )
        names = [name for name in (self.field, f"next_{self.field}") if name in batch]
        if not names and batch.ids is None:  # In a draw, `fields=` may have left them out.
            raise UsageError(f"there is no field {self.field!r} (the batch has {', '.join(batch)})")
        scaled = {}
        for name in names:
            for path, part in observations.parts_in(batch, name).items():
                scaled[path] = self._scaled(self.field + path[len(name) :], part)
                if batch.mask is not None:
                    scaled[path][~batch.mask] = 0
        for top in [key for key in batch if any(is_under(path, key) for path in scaled)]:
            batch[top] = trees.map_leaves(scaled.get, top, batch[top])
        if not batch.arriving:
            observations.mark_rescaled(batch, names)
        return batch

    def normalize(self, obs: Any) -> Any:
        """Normalizes one observation or a batch of them, as samples are. Use it when acting.

        Returns: float32 arrays, nested as `obs` is.

        Raises: `UsageError` if `obs` is not numbers, or has another shape than the statistics.
        """
        return trees.map_leaves(self._scaled, self.field, obs)

    def observe(self, episode: Mapping[str, Any]) -> None:
        """Adds an episode to the statistics, unless they are frozen.

        A buffer calls it whenever an episode ends. Steps with NaN or infinity are left out.

        Raises: `UsageError` if the field is missing, is not numbers, or has changed its shape.
        """
        if self.frozen:
            return
        parts = observations.parts_in(observations.as_batch(episode), self.field)
        observations.require_numbers(parts)
        shapes = observations.shapes_of(parts)
        known = {path: moments.mean.shape for path, moments in self._moments.items()}
        if known and known != shapes:
            raise observations.misfit(parts, known)
        rows = observations.as_rows(parts)
        finite = np.all([np.isfinite(part).all(axis=1) for part in rows], axis=0)
        if finite.any():
            self._moments = self._with(parts, np.flatnonzero(finite))

    def state_dict(self) -> dict[str, Any]:
        """Copies the count, the mean and the variance."""
        moments = {path: deepcopy(each._asdict()) for path, each in self._moments.items()}
        return {"field": self.field, "moments": moments}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores the statistics from a `state_dict`.

        Raises: `UsageError` if they are of another field.
        """
        field, stored = trees.unpack(state, "field", "moments")
        if field != self.field:
            raise UsageError(f"the state is of field {field!r}, not {self.field!r}")
        moments = {}
        for path, each in stored.items():
            steps, mean, variance = trees.unpack(each, *_Moments._fields)
            if np.shape(mean) != np.shape(variance):
                raise UsageError(f"the state's mean and variance of {path!r} differ in shape")
            moments[path] = _Moments(steps, np.array(mean, float), np.array(variance, float))
        self._moments = moments

    def __savepoint__(self) -> Undo:
        return restorer(self, "_moments")

    def _with(self, parts: Parts, rows: Array) -> dict[str, _Moments]:
        result = {}
        for path, part in parts.items():
            zeros = np.zeros(part.shape[1:])
            moments = self._moments.get(path, _Moments(0, zeros, zeros))
            step = _BLOCK // (zeros.size + 1) + 1
            for start in range(0, len(rows), step):
                moments = moments.joined(part[rows[start : start + step]])
            result[path] = moments
        return result

    def _scaled(self, path: str, value: Any) -> Array:
        values, known = checks.as_array(value), self._moments
        observations.require_numbers({path: values})
        if not known:
            return values.astype(np.float32)
        if path not in known:
            raise UsageError(f"there are no statistics of {path!r}, only of {', '.join(known)}")
        _, mean, variance = known[path]
        observations.leading_shape({path: values}, {path: mean.shape})
        scaled = np.asarray(values - mean)
        scaled /= np.sqrt(variance + self.eps)
        if self.clip is not None:
            np.clip(scaled, -self.clip, self.clip, out=scaled)
        return scaled.astype(np.float32)

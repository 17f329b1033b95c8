"""Windows: the steps around a drawn one, found by following its stream's links."""

from collections.abc import Iterable, Mapping
from copy import copy
from typing import Any, NamedTuple

import numpy as np

from diskreplay import checks
from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.index.index import Index, Steps
from diskreplay.index.records import FIRST, GAP_AFTER, GAP_BEFORE, LAST, LIVE, TERMINAL
from diskreplay.native.intrinsics import kernel
from diskreplay.schema.field import varies
from diskreplay.schema.schema import Schema

MAX_WIDTH = 2**20

Fields = Iterable[str] | str | None
Offsets = Mapping[str, Iterable[int]] | None

_LOST = -2
_EDGE = -1


class Reach(NamedTuple):
    """How far a window extends from its step. It stops early at the episode's edges.

    Attributes:
        full: the window must not stop early going forward.
        across: going forward, it passes into the stream's next episodes.
        members: how many steps, from its own on, count as drawn. In a sequence, all do.
        stride: only a step whose number in its episode is a multiple of this has a window.
    """

    back: int = 0
    ahead: int = 0
    full: bool = False
    across: bool = False
    members: int = 1
    stride: int = 1


@kernel
def _earlier(steps: Array, at: int) -> int:
    if steps[at].flags & FIRST:
        return _EDGE
    return _LOST if steps[at].flags & GAP_BEFORE else steps[at].before


@kernel
def later(steps: Array, at: int, across: bool) -> int:
    if steps[at].flags & LAST and not across:
        return _EDGE
    return _LOST if steps[at].flags & GAP_AFTER else steps[at].after


@kernel
def is_whole(steps: Array, start: int, back: int, ahead: int, full: bool, across: bool) -> bool:
    if not steps[start].flags & LIVE:
        return False
    at = start
    for _ in range(back):
        at = _earlier(steps, at)
        if at < 0:
            break
    if at == _LOST:
        return False
    at = start
    for _ in range(ahead):
        at = later(steps, at, across)
        if at < 0:
            return at == _EDGE and not full
    return True


@kernel
def _mark_whole(
    steps: Array, positions: Array, back: int, ahead: int, full: bool, across: bool, out: Array
) -> None:
    for i in range(len(positions)):
        out[i] = positions[i] >= 0 and is_whole(steps, positions[i], back, ahead, full, across)


@kernel
def _walk(steps: Array, positions: Array, back: int, across: bool, out: Array) -> None:
    for i in range(len(positions)):
        out[i, back] = positions[i]
        for k in range(back, 0, -1):
            out[i, k - 1] = max(_earlier(steps, out[i, k]), -1) if out[i, k] >= 0 else -1
        for k in range(back, out.shape[1] - 1):
            out[i, k + 1] = max(later(steps, out[i, k], across), -1) if out[i, k] >= 0 else -1


@kernel
def _farthest(steps: Array, positions: Array, ahead: int) -> int:
    farthest = 0
    for at in positions:
        taken = 0
        while taken < ahead and later(steps, at, False) >= 0:
            at, taken = later(steps, at, False), taken + 1
        farthest = max(farthest, taken)
    return farthest


def whole(index: Index, positions: Array, reach: Reach) -> Array:
    marks = np.empty(len(positions), bool)
    index.load_around(positions, reach.back, reach.ahead, reach.across)
    _mark_whole(index.steps.data, positions, *reach[:4], marks)
    if reach.stride > 1:
        marks[marks] = index.numbers.of(positions[marks]) % reach.stride == 0
    return marks


def walk(index: Index, positions: Array, reach: Reach) -> Array:
    """Each window's positions, oldest first, with -1 past an edge. Its step is at `reach.back`."""
    windows = np.empty((len(positions), reach.back + 1 + reach.ahead), np.int64)
    index.load_around(positions, reach.back, reach.ahead, reach.across)
    _walk(index.steps.data, positions, reach.back, reach.across, windows)
    return windows


def _trimmed(index: Index, positions: Array, reach: Reach) -> Reach:
    """The same windows, with no forward room that all of them would leave empty."""
    index.load_around(positions, 0, reach.ahead)
    return reach._replace(ahead=_farthest(index.steps.data, positions, reach.ahead))


class Picks(NamedTuple):
    """What to read for each field: stored ones by ref, mutable ones by position."""

    refs: dict[str, Array]
    positions: dict[str, Array]

    def add(self, schema: Schema, names: list[str], positions: Array, refs: Array) -> None:
        for name in names:
            if name in schema.predecessors:
                self.refs[name] = refs | 1  # Padding, -1, stays as it is.
            elif name in schema.mutable:
                self.positions[name] = positions
            else:
                self.refs[name] = refs


def picks_of(schema: Schema, names: list[str], steps: Steps) -> Picks:
    picks = Picks({}, {})
    picks.add(schema, names, steps.positions, steps.refs)
    return picks


class WindowOptions(NamedTuple):
    """The unchecked options of one `sample` or `get`."""

    n_step: int
    gamma: float
    stack: int | None
    offsets: Offsets
    fields: Fields


class Layout(NamedTuple):
    """Where the values of some windows lie, and what the index alone says about them."""

    steps: Steps
    picks: Picks
    discounts: Array
    valid: dict[str, Array]


class Window:
    """Which of the steps around a drawn one each field is read from."""

    def __init__(self, schema: Schema, options: WindowOptions) -> None:
        n_step, gamma, stack, offsets, fields = options
        self._schema = schema
        self.n_step = checks.whole("n_step", n_step)
        self.gamma = checks.number("gamma", gamma, 0, 1)
        self._stack = (
            None if stack is None else _within_limit("stack", checks.whole("stack", stack))
        )
        self._offsets = {} if offsets is None else _checked_offsets(offsets)
        self._names = schema.select(fields)
        self._is_plain = self.n_step == 1 and stack is None and not self._offsets
        self._discounts = np.where(np.arange(256) & TERMINAL, 0, self.gamma).astype(np.float32)
        self.reach = Reach()
        if not self._is_plain:
            self._assign_fields()
            shifts = [shift for each in self._offsets.values() for shift in each.tolist()]
            back = max([(self._stack or 1) - 1, *(-shift for shift in shifts)])
            self.reach = Reach(back, max([self.n_step - 1, *shifts]))

    def over(self, schema: Schema) -> "Window":
        """The same window in a store with the same fields, which it may hold differently."""
        if schema is self._schema:
            return self
        twin: Window = copy(self)
        twin._schema = schema
        return twin

    def locate(self, index: Index, positions: Array) -> Layout:
        steps = index.describe(positions)
        picks = picks_of(self._schema, self._names, steps)
        if self._is_plain:
            return Layout(steps, picks, self._discounts.take(steps.flags), {})
        reach = self.reach if self.n_step < 64 else _trimmed(index, positions, self.reach)
        around = _Around(index, positions, reach)
        last = np.minimum(around.newest, self.n_step - 1)
        valid = {}
        if self.n_step > 1:
            self._pick(picks, self._at_last, *around.at(last))
            self._pick(picks, ["reward"], *around.span(self.n_step))
        if self._stack:
            self._pick_stacks(picks, around, last)
        for key, shifts in self._offsets.items():
            self._pick(picks, self._schema.under(key), *around.at(shifts[None]))
            valid[key] = (shifts >= around.oldest[:, None]) & (shifts <= around.newest[:, None])
        ends = around.steps.flags[np.arange(len(last)), reach.back + last] & TERMINAL
        discounts = np.where(ends, 0, self.gamma ** (last + 1.0)).astype(np.float32)
        return Layout(steps, picks, discounts, valid)

    def finish(self, values: dict[str, Array]) -> None:
        """Sum the rewards that were read, if there are several for each draw."""
        if self.n_step > 1 and "reward" in values:
            rewards = values["reward"]
            factors = self.gamma ** np.arange(rewards.shape[1], dtype=np.float64)
            # Added in order, so that a sum does not depend on the rest of its batch.
            total = np.cumsum(np.moveaxis(rewards, 1, -1) * factors, axis=-1)[..., -1]
            values["reward"] = total.astype(rewards.dtype if rewards.dtype.kind in "fc" else "f4")

    def _pick(self, picks: Picks, names: list[str], positions: Array, refs: Array) -> None:
        picks.add(self._schema, [name for name in names if name in self._names], positions, refs)

    def _pick_stacks(self, picks: Picks, around: "_Around", last: Array) -> None:
        shifts = np.arange(1 - (self._stack or 1), 1)[None]
        self._pick(picks, self._schema.under("obs"), *around.at(shifts))
        # The next stack is the newest frames up to the last step, and then that step's next_obs.
        _, refs = around.at(last[:, None] + np.minimum(shifts + 1, 0))
        refs[:, -1] |= 1
        picks.refs.update({name: refs for name in self._schema.predecessors if name in self._names})

    def _assign_fields(self) -> None:
        schema = self._schema
        flags = [name for name in ("terminated", "truncated", "done") if name in schema.fields]
        shifted = {name for key in self._offsets for name in schema.select(key)}
        following = [name for name in schema.following if name not in shifted]
        self._at_last = list(dict.fromkeys([*schema.under("next_obs"), *following, *flags]))
        shaped: dict[str, str] = {}
        if self.n_step > 1:
            if "reward" not in schema.fields or varies(schema.fields["reward"]):
                raise UsageError(
                    f"n_step needs a field 'reward' (the store has {schema.listing()})"
                )
            shaped |= dict.fromkeys(["reward", *self._at_last], "n_step")
        if self._stack:
            if not schema.under("obs"):
                raise UsageError(f"stack needs a field 'obs' (the store has {schema.listing()})")
            shaped |= dict.fromkeys([*schema.under("obs"), *schema.predecessors], "stack")
        for key in self._offsets:
            for name in schema.select(key):
                if name in shaped:
                    raise UsageError(
                        f"field {name!r} is shaped twice, by {shaped[name]} and by offsets[{key!r}]"
                    )
                shaped[name] = f"offsets[{key!r}]"


class _Around:
    """The steps around each drawn one. `oldest` and `newest` are the real shifts at its edges."""

    def __init__(self, index: Index, positions: Array, reach: Reach) -> None:
        self._back = reach.back
        self.steps = index.describe(walk(index, positions, reach))
        real = self.steps.positions >= 0
        self.oldest = -real[:, : reach.back].sum(axis=1)
        self.newest = real[:, reach.back + 1 :].sum(axis=1)
        self._own = np.arange(len(positions)) * real.shape[1] + reach.back

    def at(self, shifts: Array) -> tuple[Array, Array]:
        """Positions and refs at shifts of shape [n] or [n or 1, k]. The edges repeat."""
        rows: Any = slice(None) if shifts.ndim == 1 else (slice(None), None)
        shifts = np.minimum(np.maximum(shifts, self.oldest[rows]), self.newest[rows])
        chosen = self._own[rows] + shifts
        return self.steps.positions.take(chosen), self.steps.refs.take(chosen)

    def span(self, count: int) -> tuple[Array, Array]:
        """Positions and refs from each step onward, padded."""
        columns = slice(self._back, self._back + count)
        return self.steps.positions[:, columns], self.steps.refs[:, columns]


def checked_length(name: str, value: int, least: int = 1) -> int:
    return _within_limit(name, checks.whole(name, value, least))


def _within_limit(name: str, width: int) -> int:
    if width > MAX_WIDTH:
        raise UsageError(f"{name} spans {width} steps; the limit is {MAX_WIDTH}")
    return width


def _checked_offsets(offsets: Offsets) -> dict[str, Array]:
    if not isinstance(offsets, Mapping):
        raise UsageError(f"offsets must map field names to lists of shifts, not {offsets!r}")
    checked = {}
    for key, given in offsets.items():
        shifts = checked[key] = checks.id_array(f"offsets[{key!r}]", given)
        if shifts.ndim != 1 or not len(shifts):
            raise UsageError(
                f"offsets[{key!r}] must be a list of one or more shifts, not {given!r}"
            )
        _within_limit(f"offsets[{key!r}]", max(map(abs, shifts.tolist())))
    return checked

"""The steps whose own fields meet some conditions, kept up to date at the cost of what changes."""

from collections.abc import Mapping

import numpy as np

from diskreplay.base.conditions import Conditions
from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.index.records import LIVE
from diskreplay.index.table import Table
from diskreplay.index.watch import Watch
from diskreplay.sampling.members import Positions, among
from diskreplay.schema.field import Field, is_number, is_text
from diskreplay.store.state import State
from diskreplay.store.values import Values

_BLOCK_STEPS = 2**16
_NONE = np.zeros(0, np.int64)


class Marked(Positions):
    """Used inside a block of its store.

    Attributes:
        regroupings: rises when steps that were already there join or leave.
    """

    def __init__(self, values: Values, state: State, conditions: Conditions) -> None:
        super().__init__(state.index)
        self._values, self._state, self._conditions = values, state, conditions
        self._keys = list(dict.fromkeys(each.key for each in conditions))
        self._watches: list[tuple[Table, Watch]] = []
        self._schema: object = None
        self._basis: object = None
        self.regroupings = 0

    def positions(self) -> Array:
        """Sorted. Good until the next call."""
        state = self._state
        if self._basis != (basis := (state.schema, state.edits, state.index.version)):
            self._basis, known, self._schema = None, self._schema, None  # In case this fails.
            changed = self._changed() if known is state.schema else None
            if changed is None:
                self._start_afresh()
            else:
                self._follow(changed)
            self._basis, self._schema, self._end = basis, state.schema, state.index.steps.count
        return self._held()

    def _changed(self) -> Array | None:
        """The older steps whose records or values have changed, or None if any may have."""
        news = [table.news(watch) for table, watch in self._watches]
        if not news or any(each is None for each in news):
            return None
        changed = np.unique(np.concatenate([each for each in news if each is not None]))
        return changed[(changed >= self._index.head) & (changed < self._end)]

    def _start_afresh(self) -> None:
        index = self._index
        tables = [index.mutable[key] for key in self._keys if key in index.mutable]
        self._watches = [(index.steps, self._watch), *((each, each.watch()) for each in tables)]
        for table, watch in self._watches:
            table.news(watch)
        self._hold(self._meeting(index.live_positions()))
        self.regroupings += 1

    def _follow(self, changed: Array) -> None:
        self._drop_dead(changed)
        live = changed[self._index.steps.read(changed)["flags"] & LIVE != 0]
        meeting, was_held = self._meeting(live), among(live, self._held())
        if not np.array_equal(meeting, live[was_held]):
            others = self._held()[~among(self._held(), live)]
            self._hold(np.insert(others, others.searchsorted(meeting), meeting))
            self.regroupings += 1
        self._append(self._meeting(self._index.live_positions(self._end)))

    def _meeting(self, positions: Array) -> Array:
        found = [_NONE]
        for start in range(0, len(positions), _BLOCK_STEPS):
            require_testable(self._state.known_fields, self._conditions)
            block = positions[start : start + _BLOCK_STEPS]
            columns = self._values.read_columns(self._keys, block)
            marks = [each.holds_for(columns[each.key].ravel()) for each in self._conditions]
            found.append(block[np.all(marks, axis=0)])
        return np.concatenate(found)


def require_testable(fields: Mapping[str, Field], conditions: Conditions) -> None:
    known = [name for name, field in fields.items() if is_text(field) or is_number(field)]
    for key in (each.key for each in conditions if each.key not in known):
        raise UsageError(
            f"steps= needs a field with one number or text a step, and {key!r} is not one; there "
            f"are: {', '.join(known) or 'none'}. where= takes conditions on episodes"
        )

"""A reading, worked out once for the fields of a store."""

from collections.abc import Callable
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.kernels.plans import Lane, Reader
from diskreplay.sampling.reading import Reading
from diskreplay.schema.field import varies
from diskreplay.schema.schema import Columns, Schema
from diskreplay.storage import ragged

_FLAGS = "terminated", "truncated", "done"

# The arguments of a `Lane` that say where it lies: its shifts, `from_last` and `is_padded`.
_Way = tuple[tuple[int, ...] | None, bool, bool]
_OWN: _Way = None, False, False


class Plan(Reader):
    """A step, a stack, an n-step return and offsets are each a *lane*: a start and some shifts.

    `stored_as` is the store's own schema, where `schema` shows only some fields, or wider floats.
    `texts` gives the values of a mutable text field from their codes.

    Attributes:
        stored, mutable: the fields to read, each with the number of its lane.
        offsets: the keys of `Batch.valid`, each with its shifts.
        outline: the batch's nesting, with a field's name for each array.
        needed_at_once: the stored fields that are worked on, and so cannot be decoded later.
    """

    def __init__(
        self, schema: Schema, stored_as: Schema, reading: Reading, texts: Callable[[Array], Array]
    ) -> None:
        self.schema, self.reading, self.reach = schema, reading, reading.reach
        self.names = names = schema.select(reading.fields)
        ways, lanes = _ways(schema, reading), dict[Any, int]()
        self.stored: list[tuple[str, int]] = []
        self.mutable: list[tuple[str, int]] = []
        for name in names:
            way, is_mutable = ways.get(name, _OWN), name in schema.mutable
            # The next stack is the newest frames up to the last step, and then its `next_obs`.
            nexts = len(way[0] or "1") if not reading.stack else 1
            key = *way, nexts * (name in schema.predecessors), is_mutable
            listed = self.mutable if is_mutable else self.stored
            listed.append((name, lanes.setdefault(key, len(lanes))))
        self.lanes = [Lane(*key) for key in lanes]
        self.offsets = [(key, np.array(shifts)) for key, shifts in reading.offsets]
        self.outline = schema.nest({name: name for name in names})
        self.marks_firsts = reading.marks_firsts and "is_first" not in self.outline
        self.sums_rewards = reading.n_step > 1 and "reward" in names
        self._ragged = [name for name in names if name in schema.ragged]
        self._wider = [n for n in names if schema.fields[n].dtype != stored_as.fields[n].dtype]
        self._coded, self._texts = [name for name in names if name in schema.coded], texts
        self.needs_finishing = bool(self._ragged or self._wider or self._coded)
        worked_on = *self._wider, *["reward"] * self.sums_rewards
        self.needed_at_once = tuple(name for name in worked_on if name not in schema.mutable)

    def finish(self, columns: Columns, lengths: Columns) -> None:
        for name in self._ragged:
            columns[name], lengths[name] = ragged.pad(self.schema.fields[name], columns[name])
        for name in self._coded:
            columns[name] = self._texts(columns[name])
        for name in self._wider:
            columns[name] = columns[name].astype(self.schema.fields[name].dtype, copy=False)


def _ways(schema: Schema, reading: Reading) -> dict[str, _Way]:
    """For the fields that are not simply read at the chosen step."""
    ways: dict[str, _Way] = {}
    shaped_by: dict[str, str] = {}
    if reading.n_step > 1:
        if "reward" not in schema.fields or varies(schema.fields["reward"]):
            raise UsageError(f"n_step needs a field 'reward' (the store has {schema.listing()})")
        at_last = [*schema.under("next_obs"), *(name for name in _FLAGS if name in schema.fields)]
        ways |= dict.fromkeys([*at_last, *schema.following], (None, True, False))
        ways["reward"] = None, False, True
        shaped_by |= dict.fromkeys(["reward", *at_last], "n_step")
    if reading.stack:
        if not schema.under("obs"):
            raise UsageError(f"stack needs a field 'obs' (the store has {schema.listing()})")
        shifts = tuple(range(1 - reading.stack, 1))
        ways |= dict.fromkeys(schema.under("obs"), (shifts, False, False))
        ways |= dict.fromkeys(schema.predecessors, ((*shifts[1:], 0), True, False))
        shaped_by |= dict.fromkeys([*schema.under("obs"), *schema.predecessors], "stack")
    for key, shifts in reading.offsets:
        for name in schema.select([key]):
            if name in shaped_by:
                raise UsageError(
                    f"field {name!r} is shaped twice, by {shaped_by[name]} and by offsets[{key!r}]"
                )
            ways[name], shaped_by[name] = (shifts, False, False), f"offsets[{key!r}]"
    return ways

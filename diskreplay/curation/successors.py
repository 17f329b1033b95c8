"""A store without `next_obs`, read as if it had one."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.schema.nesting import is_under
from diskreplay.schema.schema import Columns, Schema
from diskreplay.store.scan import ENDINGS, Scan, StepList

_CUT = ENDINGS.index("cut")


class ScanWithSuccessors(Scan):
    """As in an import, a terminal step repeats its observation, as no target reads it.

    Any other step without a known successor is left out. A time limit's flag moves back a step.
    """

    def __init__(self, url: str, checkpoint: str | None = None) -> None:
        super().__init__(url, checkpoint)
        try:
            self.schema = self.schema and _with_successors(self.schema)
            self._match()
        except BaseException:
            self.__exit__()
            raise

    def episodes_in(self, ids: range) -> Array:
        return self._records[(self._records["id"] >= ids.start) & (self._records["id"] < ids.stop)]

    def find(self, where: Any) -> Array:
        return np.intersect1d(super().find(where), self._records["id"])

    def metadata(self, episode_id: int) -> Any:
        own = super().metadata(episode_id)
        how = "repeated_observation" if episode_id in self._terminal else "dropped_last_step"
        return (own if isinstance(own, dict) else {"metadata": own}) | {"derived_next_obs": how}

    def steps(self, episode_ids: Array | None = None) -> StepList:
        steps = super().steps(episode_ids)
        return steps.take(np.isin(steps.ids, self._ids))

    def blocks(
        self, ids: Array, names: list[str], encoded: Collection[str] = ()
    ) -> Iterator[tuple[Array, Columns]]:
        assert self.schema is not None
        twins = {n: obs for n, obs in self.schema.predecessors.items() if n in names}
        for rows, columns in super().blocks(ids, [n for n in names if n not in twins], encoded):
            at = self._ids.searchsorted(ids[rows])
            found, after = self._read(self._successors[at], list(twins.values()), encoded)
            if len(found) < len(rows):
                return  # A writer has removed some, which the caller notices.
            if self.schema.truncated in columns:
                columns[self.schema.truncated][self._is_limit[at]] = True
            yield rows, columns | {name: after[obs] for name, obs in twins.items()}

    def _match(self) -> None:
        """List the steps that stay, by id, with their successors."""
        records = super().episodes_in(range(2**63)).copy()
        steps, ends = super().steps(records["id"]), np.cumsum(records["live"], dtype=np.int64) - 1
        records["ended"][steps.precedes_gap[ends] & _ended(records, "terminated")] = _CUT
        successors = np.where(steps.precedes_gap, -1, np.roll(steps.ids, -1))
        successors[ends] = np.where(_ended(records, "terminated"), steps.ids[ends], -1)
        stays = successors >= 0
        records["live"] = np.diff(np.cumsum(stays)[ends], prepend=0)
        is_limit = np.zeros(stays.sum(), bool)
        has_limit = _ended(records, "truncated") & (records["live"] > 0)
        is_limit[np.cumsum(records["live"], dtype=np.int64)[has_limit] - 1] = True
        order = np.argsort(steps.ids[stays])
        self._ids, self._successors = steps.ids[stays][order], successors[stays][order]
        self._is_limit, self._records = is_limit[order], records[records["live"] > 0]
        self._terminal = set(records["id"][_ended(records, "terminated")].tolist())


def _ended(records: Array, how: str) -> Array:
    return records["ended"] == ENDINGS.index(how)


def _with_successors(schema: Schema) -> Schema:
    if schema.under("next_obs"):
        raise UsageError("the store already has next_obs; leave out --derive-next-obs")
    if not (observed := schema.under("obs")):
        raise UsageError("next_obs cannot be derived: there is no field 'obs'")
    kind, children = schema.outline
    # A key may be a whole path, as in a step that was given as {"obs/state": ...}.
    twins = [[f"next_{key}", child] for key, child in children if is_under(str(key), "obs")]
    fields = schema.fields | {f"next_{name}": schema.fields[name] for name in observed}
    return Schema(fields, [kind, [*children, *twins]])

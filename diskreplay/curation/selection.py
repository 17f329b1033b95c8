"""Choosing episodes by their ids and by conditions, as the commands do."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from diskreplay.base.conditions import Conditions
from diskreplay.batch import Array
from diskreplay.curation.steps import episodes_by_id
from diskreplay.errors import UsageError
from diskreplay.store.scan import Scan


class Selection(NamedTuple):
    """An episode must be in one of the ranges, if there are any, and meet every condition."""

    episodes: Sequence[range] = ()
    where: Conditions = ()

    def __bool__(self) -> bool:
        return bool(self.episodes or self.where)

    def records(self, source: Scan) -> Array:
        """Oldest first."""
        if self.episodes:
            records = episodes_by_id(source, self.episodes)
            records = records[records["id"].argsort()]
        else:
            records = source.episodes
        return records[np.isin(records["id"], source.find(self.where))] if self.where else records

    def required(self, source: Scan) -> Array:
        """As `records`, for a command that would otherwise do nothing."""
        if not len(records := self.records(source)) and self.where:
            raise UsageError(f"no episode of {source.url} meets the conditions; nothing was done")
        return records

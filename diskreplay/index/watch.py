"""Hearing which records of a table change, for whoever keeps something derived from them."""

import numpy as np

from diskreplay.batch import Array

_LEAST_NOTED = 4096


class Watch:
    """`Table.watch` makes one, and `Table.news` empties it. Appended records are not noted."""

    def __init__(self) -> None:
        self._noted: list[Array] | None = None
        self._count = 0

    def note(self, positions: Array, records: int) -> None:
        """Past a share of the table's `records`, starting again is cheaper than catching up."""
        self._count += len(positions) + 16 * (len(positions) > 0)
        if self._count > max(records // 2, _LEAST_NOTED):
            self.give_up()
        elif self._noted is not None and len(positions):
            self._noted.append(positions)

    def give_up(self) -> None:
        self._noted = None

    def take(self) -> Array | None:
        noted, self._noted, self._count = self._noted, [], 0
        if noted is None:
            return None
        return (
            noted[0] if len(noted) == 1 else np.unique(np.concatenate([np.zeros(0, int), *noted]))
        )

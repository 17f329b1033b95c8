"""Streams' names, and the numbers that the index knows them by."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from diskreplay import checks
from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.store.state import State

Name = int | str


def checked_names(streams: Any, count: int) -> Sequence[Name]:
    """The streams of an `add_batch`."""
    if streams is None:
        return range(count)
    checks.refuse_masked(streams)
    given = streams.tolist() if hasattr(streams, "tolist") else streams
    if isinstance(given, str) or not hasattr(given, "__len__") or len(given) != count:
        raise UsageError(f"streams must name one stream for each of the {count} rows")
    names = [name if type(name) is int else checks.label("a stream", name) for name in given]
    if len(set(names)) != count:
        raise UsageError(f"streams names a stream twice: {names!r:.80}; use extend for one stream")
    return names


class Streams:
    def __init__(self, state: State) -> None:
        self._state = state
        self.numbers: dict[Name, int] = {name: int(n) for n, name in state.stream_names.items()}
        self._first_ones = np.zeros(0, np.int32)  # The numbers of streams 0, 1, 2 and so on.

    def known(self, names: Sequence[Name]) -> Array:
        """Each stream's number, or -1 for a new one."""
        if isinstance(names, range) and len(names) <= len(self._first_ones):
            return self._first_ones[: len(names)]
        numbers = np.array([self.numbers.get(name, -1) for name in names], np.int32)
        if isinstance(names, range) and numbers.min() >= 0:
            self._first_ones = numbers
        return numbers

    def register(self, name: Name) -> int:
        if name not in self.numbers:
            self.numbers[name] = self._state.index.add_stream()
            self._state.stream_names[str(self.numbers[name])] = name
        return self.numbers[name]

"""The thread that keeps the listing up to date while somebody looks at it."""

import threading
import time
from typing import Any

import numpy as np

from diskreplay.viewer.listing import Listing, Report
from diskreplay.viewer.returns import Returns, has_returns

_PAUSE = 0.5
_PAUSE_PER_SECOND_OF_WORK = 3  # The run being watched needs the processor more than we do.
_LONGEST_PAUSE = 10.0
_ROUNDS_BETWEEN_CHECKS = 15


class Watcher:
    def __init__(self, source: Any) -> None:
        self._source = source
        self._returns = Returns(source)
        self._wanted, self._stopping = threading.Event(), threading.Event()
        self._problem = ""
        self._revision = time.time_ns() // 10**6  # A page left open notices a restart too.
        self._list_episodes()
        self._wanted.set()
        self._thread = threading.Thread(target=self._follow, name="viewer-watcher", daemon=True)
        self._thread.start()

    def summary(self) -> Report:
        """`revision` changes whenever the table or the charts may have."""
        self._wanted.set()
        return {**self._summary, "problem": self._problem or self._returns.damage}

    def stop(self) -> None:
        self._stopping.set()
        self._wanted.set()
        self._thread.join()

    def _follow(self) -> None:
        behind, rounds = False, 0
        while self._wanted.wait() and not self._stopping.is_set():
            self._wanted.clear()
            started, rounds = time.monotonic(), rounds + 1
            try:
                if self._source.refresh() or behind or self._has_moved_unseen(rounds):
                    self._list_episodes()
                self._read_returns()
                self._problem, behind = "", False
            except KeyError:  # The writer evicted an episode as we read it.
                behind = True
            except Exception as error:  # The page shows it, and the next round tries again.
                self._problem, behind = str(error) or type(error).__name__, True
            worked = time.monotonic() - started
            self._stopping.wait(min(_PAUSE + worked * _PAUSE_PER_SECOND_OF_WORK, _LONGEST_PAUSE))

    def _has_moved_unseen(self, rounds: int) -> bool:
        """A read that meets an evicted step catches up by itself, and `refresh` never says so."""
        if rounds % _ROUNDS_BETWEEN_CHECKS:
            return False
        table = self._source.episodes.table()
        return not all(np.array_equal(table[n], self._table[n]) for n in ("id", "length", "ended"))

    def _list_episodes(self) -> None:
        self._table = self._source.episodes.table()
        self._returns.follow(self._table)
        self._publish()

    def _read_returns(self) -> None:
        for _ in self._returns.catch_up():
            self._publish()
            if self._stopping.is_set():
                return

    def _publish(self) -> None:
        self.listing = Listing(self._table, self._returns.values, self._returns.known)
        self._revision += 1
        self._summary = {
            **self.listing.totals(),
            "revision": self._revision,
            "pending": self._returns.pending,
            "has_returns": has_returns(self._source.schema),
            "has_stores": "store" in self._table,
        }

"""The thread that keeps the listing up to date while somebody looks at it."""

import threading
import time

from diskreplay.viewer.listing import Listing
from diskreplay.viewer.numbers import Report
from diskreplay.viewer.stores import Stores

_PAUSE = 0.5
_PAUSE_PER_SECOND_OF_WORK = 3  # The run being watched needs the processor more than we do.
_LONGEST_PAUSE = 10.0
_BETWEEN_LISTINGS = 0.2
_PATIENCE = 10.0


class Watcher:
    def __init__(self, stores: Stores) -> None:
        self._stores = stores
        self._wanted, self._stopping = threading.Event(), threading.Event()
        self._problem = ""
        self._refreshing = threading.Lock()
        self._asking_since: float | None = None
        self._revision = time.time_ns() // 10**6  # A page left open notices a restart too.
        self._publish()
        self._wanted.set()
        self._thread = threading.Thread(target=self._follow, name="viewer-watcher", daemon=True)
        self._thread.start()

    def summary(self) -> Report:
        """Never waits for a store. `revision` changes whenever the table or the charts may have."""
        self._wanted.set()
        problems = [self._silence(), self._problem]
        problems += [tracker.problem for tracker in self._stores.shown.values()]
        return {**self._summary, "problem": next(filter(None, problems), "")}

    def stop(self) -> None:
        self._stopping.set()
        self._wanted.set()
        self._thread.join()

    def _follow(self) -> None:
        while self._wanted.wait() and not self._stopping.is_set():
            self._wanted.clear()
            started = time.monotonic()
            self.catch_up()
            worked = time.monotonic() - started
            self._stopping.wait(min(_PAUSE + worked * _PAUSE_PER_SECOND_OF_WORK, _LONGEST_PAUSE))

    def catch_up(self) -> None:
        with self._refreshing:
            self._asking_since = time.monotonic()
            try:
                if self._stores.refresh():
                    self._publish()
                self._problem = ""
            except Exception as error:  # The page shows it, and the next round tries again.
                self._problem = str(error) or type(error).__name__
            self._asking_since = None
            self._read_returns()

    def _silence(self) -> str:
        since = self._asking_since
        is_late = since is not None and time.monotonic() - since > _PATIENCE
        return "the store is slow to answer, so this page may be out of date" if is_late else ""

    def _read_returns(self) -> None:
        is_unpublished = False
        for tracker in self._stores.shown.values():
            for _ in tracker.read_returns():
                if self._stopping.is_set():
                    return
                is_unpublished = time.monotonic() - self._published < _BETWEEN_LISTINGS
                if not is_unpublished:
                    self._publish()
        if is_unpublished:
            self._publish()

    def _publish(self) -> None:
        stores, trackers = self._stores, self._stores.shown.values()
        self.listing = Listing([tracker.columns() for tracker in trackers], stores.is_set)
        self._revision += 1
        self._published = time.monotonic()
        self._summary = {
            **self.listing.totals(),
            "title": stores.title,
            "revision": self._revision,
            "pending": sum(tracker.returns.pending for tracker in trackers),
            "has_returns": any(tracker.has_returns for tracker in trackers),
            "has_stores": stores.is_set,
            "stores": list(stores.shown),
            "limit": next((tracker.choice.in_words() for tracker in trackers), ""),
            "warnings": stores.warnings,
            "awaited": stores.awaited,
        }

"""The progress of views and mixes in a writer's commits, so that building them again resumes them.

A keeper saves the writer's views, the mixes that it is in, and those mixes' other sources with
their views. Each is an entry of its own, so a reader that two mixes share is resumed once.
"""

import itertools
import threading
import warnings
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from diskreplay.errors import NONSENSE, CorruptionError
from diskreplay.sampling.progress import Misfit, Progress, Saved, check
from diskreplay.sampling.state import DrawState
from diskreplay.storage.catalog import bounded

MOST_SAVED = 1000
_MOST_KEYS = 64  # Whose newest source is remembered after it has been dropped.


class _Forerunner(NamedTuple):
    """The equal source that was made last before another, and how many draws it had made then."""

    ending: list[int]
    delivered: int

    @property
    def lifespan(self) -> int | None:
        """All its draws, if the other has taken its place."""
        return self.delivered if self.ending == [self.delivered] else None


class Keeper:
    """It has a lock of its own, under which it takes no other.

    Attributes:
        saved: the entries of the newest commit, or of the one that is being made.
        is_rewound: the writer was opened at a checkpoint.
    """

    def __init__(self, saved: Sequence[Saved] = ()) -> None:
        self.saved, self._unclaimed = list(saved), list(saved)
        self.is_closed = self.is_rewound = False
        self._lock, self._serials = threading.RLock(), itertools.count()
        self._alive: weakref.WeakValueDictionary[int, Progress] = weakref.WeakValueDictionary()
        self._forerunners: weakref.WeakKeyDictionary[Progress, _Forerunner]
        self._forerunners = weakref.WeakKeyDictionary()
        self._newest: dict[str, tuple[weakref.ref[Progress], list[int]]] = {}

    @classmethod
    def from_json(cls, saved: Any) -> "Keeper":
        if type(saved) is not list:
            raise ValueError("its saved views are not a list")
        bounded("the number of its saved views", len(saved), MOST_SAVED)
        for entry in saved:
            if type(entry["key"]) is not str:
                raise ValueError("the key of a saved view is not text")
            for name in ("delivered", "lifespan"):
                bounded("a count of a saved view", entry.get(name, 0), 2**64 - 1)
            if "state" in entry:
                check(entry["state"])
        return cls(saved)

    def update(self) -> bool:
        """Bring `saved` up to date. True if it differed."""
        with self._lock:
            alive = map(self._entry, list(self._alive.values()))
            entries = list(itertools.islice(itertools.chain(alive, self._unclaimed), MOST_SAVED))
        has_news, self.saved = entries != self.saved, entries
        return has_news

    def enrol(self, progress: Progress) -> Saved:
        """Save a source from now on. Gives the first unclaimed entry of an equal one, if any."""
        key = progress.key
        ending = progress.ending = [] if progress.ending is None else progress.ending
        with self._lock:
            self._alive[next(self._serials)] = progress
            at = next((at for at, each in enumerate(self._unclaimed) if each["key"] == key), None)
            entry = {} if at is None else self._unclaimed.pop(at)
            newest = self._newest.pop(key, None)
            if (lifespan := entry.get("lifespan")) is not None:
                self._forerunners[progress] = _Forerunner([lifespan], lifespan)
            elif newest and (last := newest[0]()):
                self._forerunners[progress] = _Forerunner(newest[1], last.cursor.delivered)
            elif newest and newest[1]:
                self._forerunners[progress] = _Forerunner(newest[1], newest[1][0])
            self._newest[key] = weakref.ref(progress), ending
            if len(self._newest) > _MOST_KEYS:
                del self._newest[next(iter(self._newest))]
        return entry

    def _entry(self, progress: Progress) -> Saved:
        """A view that a loop makes anew may still be in its variable. Once it has been drawn from
        as often as the one that it replaced, the next equal view is its successor, not itself."""
        forerunner, entry = self._forerunners.get(progress), Saved(key=progress.key)
        if forerunner and forerunner.lifespan is not None:
            entry["lifespan"] = forerunner.lifespan
        if entry.get("lifespan") != progress.cursor.delivered:
            entry |= {"delivered": progress.cursor.delivered, "state": progress.save()}
        return entry


def keep(progress: Progress, others: Sequence[Keeper] = ()) -> None:
    """Have a source saved by the writers that it reads, its parent's keepers and some `others`, and
    resume it from the first of them that has its state. The source's locks are held."""
    parent = progress.parent
    if progress.writer is None:
        wanted = [*others, *_writers(progress), *(parent.keepers if parent else ())]
    else:  # A writer's own draws are in its commits, and no other writer's.
        wanted = [progress.writer] if parent else []
    known = [keeper for keeper in progress.keepers if not keeper.is_closed]
    new = [each for each in dict.fromkeys(wanted) if not each.is_closed and each not in known]
    if not new:
        return
    new.sort(key=lambda keeper: not keeper.is_rewound)
    for relative in (*([parent] if parent else ()), *progress.sources):
        keep(relative, new)
    if progress.keepers:
        progress.counted_in = None
    progress.keepers = (*known, *new)
    entries = [entry for keeper in new if "state" in (entry := keeper.enrol(progress))]
    if not known:  # Otherwise it is already running.
        _count_in_parent(progress, is_resumed=bool(entries) and _resume(progress, entries[0]))
    for reader in progress.readers:
        keep(reader, new)


def _writers(progress: Progress) -> list[Keeper]:
    if progress.writer is not None:
        return [progress.writer]
    return [keeper for source in progress.sources for keeper in _writers(source)]


def _resume(progress: Progress, entry: Saved) -> bool:
    try:
        changes = progress.prepare(entry["state"])
    except Misfit as error:
        warnings.warn(f"a source starts its draws afresh, as {error}", stacklevel=2)
        return False
    except NONSENSE as error:
        raise CorruptionError(
            f"a view or a mix in the store's commit is damaged: {error}"
        ) from None
    for change in changes:
        change()
    progress.cursor.delivered = entry.get("delivered", 0)
    return True


def _count_in_parent(progress: Progress, is_resumed: bool) -> None:
    """Keep the count that seeds views as it is in the unbroken run, which resumes none."""
    counter, draws = progress.counted_in, progress.cursor
    if counter is None or not isinstance(draws, DrawState):
        return
    is_counted = progress.counter_loads == counter.loads  # Or the count was replaced since.
    if is_resumed and is_counted:
        counter.take_back_child()
    elif not (is_resumed or is_counted or draws.delivered):
        draws.load(counter.child())

"""The stores that a viewer's addresses name, as they come and go.

Each has a reader of its own, unlike those of `open_many`, so that one store that is damaged or
has other fields does not hold up the rest.
"""

import glob
import os
from collections import Counter
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

import diskreplay as dr
from diskreplay.base.conditions import Conditions
from diskreplay.base.urls import shown_url
from diskreplay.errors import Error, UsageError
from diskreplay.multi.discovery import Addresses, Options, addresses, is_remote, nothing_at, search
from diskreplay.multi.numbering import Numbering
from diskreplay.multi.threads import each
from diskreplay.viewer import sources
from diskreplay.viewer.tracker import Choice, Tracker


class Stores:
    """One thread refreshes, and any may read: each attribute is replaced whole.

    Attributes:
        shown: the stores by name, in the order of their numbers.
        fields: what they all have.
        is_set: false if the one address is that of a store.
        warnings: which stores are left out, and why.
        awaited: the addresses that name no store yet.
    """

    def __init__(
        self, given: Addresses, options: Options, choice: Choice, checkpoint: str | None = None
    ) -> None:
        self._checkpoint = checkpoint
        self._addresses, self._options, self._choice = addresses(given), options, choice
        self._is_remote = is_remote(self._addresses)
        self._numbering = Numbering()
        self._trackers: dict[str, Tracker] = {}
        self._failures: dict[str, Error] = {}
        self.title = title_of(given)
        self.shown: dict[str, Tracker] = {}
        self.fields: Mapping[str, str] = {}
        self.warnings: list[str] = []
        self.awaited: list[str] = []
        self.is_set = False
        self.refresh()
        for error in () if self._trackers else self._failures.values():
            # A store that is still being made gives a UsageError, and is worth waiting for.
            if checkpoint is not None or not isinstance(error, UsageError):
                raise error

    def refresh(self) -> bool:
        """Catch up with every store, and look for new ones. True if anything changed."""
        before = self.shown, self.warnings, self.awaited
        urls, empty = search(self._addresses, self._options, self._trackers)
        self.awaited = [str(nothing_at(address)) for address in empty]
        self.is_set = len(self._addresses) > 1 or urls not in ([], self._addresses)
        for url, tracker in list(self._trackers.items()):
            if url not in urls or tracker.is_closed:
                self._trackers.pop(url).close()
        self._admit([url for url in urls if url not in self._trackers], len(urls))
        changes = each(Tracker.refresh, list(self._trackers.values()), self._is_remote)
        self._arrange()
        return any(changes) or before != (self.shown, self.warnings, self.awaited)

    def named(self, name: str) -> Tracker:
        """A lone store needs no name."""
        for tracker in self.shown.values():
            if tracker.name == name or not (name or self.is_set):
                return tracker
        if name:
            raise KeyError(f"this viewer shows no store named {name!r}")
        raise KeyError("no store is named; write the episode as STORE:ID")

    def lone_address(self) -> str:
        """That of the one store to edit. A label would give it other fields than any others."""
        if self.is_set or not self._trackers:
            why = self.awaited[0] if self.awaited else f"{self.title} is not one"
            raise UsageError(f"editing takes a single store; {why}")
        return next(iter(self._trackers))

    def doubt_about(self, where: Conditions) -> str:
        """A warning, if no store's episodes have one of the keys."""
        doubts = [one.doubt_about(where) for one in self.shown.values() if where and one.fields]
        return str(doubts[0]) if doubts and all(doubts) else ""

    def close(self) -> None:
        for tracker in self._trackers.values():
            tracker.close()

    def _admit(self, urls: list[str], total: int) -> None:
        settings: dict[str, Any] = {
            "storage_options": self._options,
            "checkpoint": self._checkpoint,
        }

        def open_reader(url: str) -> Any:
            try:
                return dr.open(url, "r", cache=sources.CACHE_BYTES // total, **settings)
            except Error as error:
                return error

        opened = dict(zip(urls, each(open_reader, urls, self._is_remote), strict=True))
        self._failures = {url: error for url, error in opened.items() if isinstance(error, Error)}
        for url in (url for url in urls if url not in self._failures):
            name, number = name_of(url, self._addresses), self._numbering.assign(url, 0)
            self._trackers[url] = Tracker(opened[url], name, number, self._choice)

    def _arrange(self) -> None:
        """The fields stay while any store has them, and are otherwise the most common ones."""
        trackers = sorted(self._trackers.values(), key=lambda tracker: tracker.number)
        kinds = Counter(frozenset(tracker.fields.items()) for tracker in trackers if tracker.fields)
        if frozenset(self.fields.items()) not in kinds:
            self.fields = dict(kinds.most_common(1)[0][0]) if kinds else {}
        reasons = {name_of(url, self._addresses): str(why) for url, why in self._failures.items()}
        for tracker in trackers:
            if tracker.fields and tracker.fields != self.fields:
                reasons[tracker.name] = _difference(tracker.fields, self.fields)
        self.shown = {tracker.name: tracker for tracker in trackers if tracker.name not in reasons}
        self.warnings = [f"{name} is left out: {reason}" for name, reason in reasons.items()]


def title_of(stores: Any) -> str:
    """The addresses as they were given, less any credentials."""
    given = [stores] if isinstance(stores, str | bytes | os.PathLike) else list(stores)
    first = shown_url(os.fsdecode(given[0]))
    return first if len(given) == 1 else f"{first} and {len(given) - 1} more"


def name_of(url: str, given: list[str]) -> str:
    """A store's path below the folder that the addresses share. Other stores never change it."""
    levels = zip(*(shown_url(address).split("/") for address in given), strict=False)
    shared = takewhile(lambda names: len(set(names)) == 1 and not glob.has_magic(names[0]), levels)
    parts = shown_url(url).split("/")
    return "/".join(parts[min(len(list(shared)), len(parts) - 1) :])


def _difference(own: Mapping[str, str], usual: Mapping[str, str]) -> str:
    name = min(name for name in {*own, *usual} if own.get(name) != usual.get(name))
    here, there = own.get(name, "absent"), usual.get(name, "absent")
    return f"its fields differ ({name!r} is {here} in it, and {there} in the stores shown)"

"""How far a source has come in its draws, as JSON and back."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from diskreplay.errors import NONSENSE, UsageError
from diskreplay.sampling.cursor import Cursor
from diskreplay.sampling.scope import Subset
from diskreplay.sampling.state import DrawState
from diskreplay.storage.catalog import bounded

Saved = dict[str, Any]
# One part of loading a state. All are prepared before the first is made, and none can fail.
Change = Callable[[], None]

_VERSION = 1
_HIGHEST_STORE = 2**11 - 1


class Misfit(Exception):
    """A sound state, of another source."""


class Progress(ABC):
    """It lives as long as its source or any view of that, and is read without any lock.

    Attributes:
        parent: that of the source of which this is a view.
        sources: those of a mix's sources.
        readers: those of the readers that were made for a set's or a mix's connectors.
        is_bound: whether a connector reads through this source.
        seed: the one that a view was given.
        counted_in, counter_loads: the state whose count of views seeded it, and its `loads` then.
        writer: the keeper of the writer whose store this source reads.
        keepers: those that save it.
        ending: receives the number of its draws once it is dropped.
    """

    cursor: Cursor
    sampler: str | None = None
    parent: "Progress | None" = None
    sources: Sequence["Progress"] = ()
    readers: tuple["Progress", ...] = ()
    is_bound = False
    seed: int | None = None
    counted_in: DrawState | None = None
    writer: Any = None
    keepers: tuple[Any, ...] = ()
    counter_loads = 0
    ending: list[int] | None = None

    @abstractmethod
    def definition(self) -> dict[str, Any]:
        """What a state's source must share with this one, as JSON."""

    @abstractmethod
    def save(self) -> Saved:
        """Its own state, without those of its sources."""

    @abstractmethod
    def prepare(self, saved: Saved) -> list[Change]:
        """Raises `Misfit`, or whatever JSON of the wrong form leads to."""

    def save_alone(self) -> Saved:
        """As `save`, with what it needs of its parent's state."""
        return self.save()

    def prepare_alone(self, saved: Saved) -> list[Change]:
        return self.prepare(saved)

    def shared(self) -> list["Progress"]:
        """The readers that the connectors of a set or a mix are using."""
        return [reader for reader in self.root.readers if reader.is_bound]

    @property
    def root(self) -> "Progress":
        progress = self
        while progress.parent:
            progress = progress.parent
        return progress

    @cached_property
    def key(self) -> str:
        """The same for sources that were built in the same way, in any run."""
        relatives = [each and each.key for each in (self.parent, *self.sources)]
        return _digest(json.dumps([self.definition(), self.seed, relatives]).encode())

    def descend(self, parent: "Progress", seed: int | None, counter: DrawState | None) -> None:
        self.parent, self.seed = parent, seed
        if counter and seed is None:
            self.count_in(counter)

    def count_in(self, counter: DrawState) -> None:
        self.counted_in, self.counter_loads = counter, counter.loads

    def __del__(self) -> None:
        if self.ending is not None:
            self.ending.append(self.cursor.delivered)


class StoreProgress(Progress):
    """Of a buffer or a view.

    Args:
        stored: the store's own state, which has the one that connectors draw with.
    """

    cursor: DrawState

    def __init__(
        self, draws: DrawState, stored: DrawState, uid: str, subsets: tuple[Subset, ...]
    ) -> None:
        self.cursor, self._stored, self._uid, self._subsets = draws, stored, uid, subsets

    def definition(self) -> dict[str, Any]:
        return {"kind": "store", "store": self._uid, "view": described(self._subsets)}

    def save(self) -> Saved:
        return {"draws": self.cursor.to_json()}

    def prepare(self, saved: Saved) -> list[Change]:
        return [partial(self.cursor.load, DrawState.from_json(saved["draws"]))]

    def save_alone(self) -> Saved:
        connectors = self._stored.to_json()["connectors"]
        return {"draws": self.cursor.to_json() | {"connectors": connectors}}

    def prepare_alone(self, saved: Saved) -> list[Change]:
        draws = DrawState.from_json(saved["draws"])
        if self.cursor is self._stored:
            return [partial(self.cursor.load, draws)]
        shared = partial(self._stored.load_connectors, draws)
        return [*self.prepare({"draws": saved["draws"] | {"connectors": None}}), shared]


def described(subsets: Iterable[Subset]) -> list[dict[str, Any]]:
    """A view's choices, in a form that no numbering of a set's stores changes."""

    def episodes(subset: Subset) -> str:
        known = subset.witnesses
        stores = known.values() if isinstance(known, dict) else [known]
        chosen = sorted((each.lineage[0], each.episodes.tolist()) for each in stores)
        return _digest(json.dumps(chosen).encode())

    return [
        ({} if subset.last is None else {"last": subset.last})
        | ({} if subset.episodes is None else {"episodes": episodes(subset)})
        | ({"where": ["".join(each[:3]) for each in subset.where]} if subset.where else {})
        | ({"steps": ["".join(each[:3]) for each in subset.steps]} if subset.steps else {})
        for subset in subsets
    ]


def state_of(progress: Progress) -> Saved:
    """All that a source's next draws depend on, besides the steps."""
    return {"version": _VERSION, **_tree(progress, progress.shared())}


def load(progress: Progress, state: Any) -> None:
    """Take up a `state_of`, or raise and change nothing."""
    if not isinstance(state, dict) or "version" not in state:
        raise UsageError(f"load_state_dict takes the result of state_dict, not {state!r:.80}")
    if type(version := state["version"]) is not int or version != _VERSION:
        raise UsageError(f"this state has version {version!r:.40}, and only {_VERSION} is known")
    try:
        changes = _changes(progress, progress.shared(), state)
    except Misfit as error:
        raise UsageError(f"this state does not fit: {error}") from None
    except NONSENSE as error:
        detail = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UsageError(f"this state is malformed: {detail}") from None
    for change in changes:
        change()


def check(saved: Saved) -> None:
    """Raise unless `save` could have given this, for some source."""
    if "owed" in saved:
        checked_mix(saved)
    else:
        DrawState.from_json(saved["draws"])
        checked_stores(saved.get("stores", []))


def checked_mix(saved: Saved) -> tuple[list[float], dict[tuple[int, int], int]]:
    """The rows that its sources are owed, and the number of each source's each store."""
    owed, rows = list(saved["owed"]), saved["numbers"]
    if not all(type(each) in (int, float) and abs(each) <= len(owed) for each in owed):
        raise ValueError("the rows that its sources are owed are outside the limits")
    _check_numbers([number for _, _, number in rows])
    for at, own, _ in rows:
        bounded("a source of the mix", at, len(owed) - 1)
        _check_numbers([own])
    return owed, {(at, own): number for at, own, number in rows}


def checked_stores(rows: Any) -> list[tuple[str, int]]:
    """The identifier and the number of each store of a set."""
    stores = [(uid, number) for uid, number in rows]
    if not all(type(uid) is str for uid, _ in stores):
        raise ValueError("a store's identifier is not text")
    _check_numbers([number for _, number in stores])
    return stores


def _check_numbers(numbers: list[Any]) -> None:
    for number in numbers:
        bounded("a store's number", number, _HIGHEST_STORE)
    if len(np.unique(numbers)) < len(numbers):
        raise ValueError("two stores have the same number")


def _identity(progress: Progress) -> dict[str, Any]:
    return progress.definition() | ({"sampler": progress.sampler} if progress.sampler else {})


def _tree(progress: Progress, readers: list[Progress]) -> Saved:
    state = _identity(progress) | progress.save_alone()
    if progress.sources:
        state["sources"] = [_tree(each, each.shared()) for each in progress.sources]
    return state | {"readers": [_tree(each, []) for each in readers]}


def _changes(progress: Progress, readers: list[Progress], state: Saved) -> list[Change]:
    for name, own in _identity(progress).items():
        if state[name] != own:
            raise Misfit(f"it was saved with {name}={state[name]!r:.80}, and here {name}={own!r}")
    if len(state["readers"]) != len(readers):
        raise Misfit(
            f"it was saved with {len(state['readers'])} connectors that read the source, and here "
            f"{len(readers)} do; call use() as before, and then load it"
        )
    changes = progress.prepare_alone(state)
    for reader, saved in zip(readers, state["readers"], strict=True):
        changes += _changes(reader, [], saved)
    if len(sources := state.get("sources", ())) != len(progress.sources):
        raise ValueError(f"it has {len(sources)} sources, not {len(progress.sources)}")
    for at, (source, saved) in enumerate(zip(progress.sources, sources, strict=True)):
        try:
            changes += _changes(source, source.shared(), saved)
        except Misfit as error:
            raise Misfit(f"in source {at} of the mix, {error}") from None
    return changes


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]

"""One store's episodes and returns, kept up to date."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from diskreplay.base.conditions import Conditions
from diskreplay.batch import Array
from diskreplay.multi.numbering import tagged
from diskreplay.reading.episodes import doubt_in
from diskreplay.reading.source import narrow, run
from diskreplay.sampling.scope import Subset
from diskreplay.view import store_of
from diskreplay.viewer.labels import type_of
from diskreplay.viewer.returns import Returns, has_returns

_KEPT_FILTERS = 4
_NAMED_EPISODES = 8
# `id` is an episode's id in the whole set, and `episode` the one in its own store.
NO_EPISODES: dict[str, Array] = {
    **dict.fromkeys(["id", "episode", "length"], np.zeros(0, np.int64)),
    **dict.fromkeys(["ended", "stream", "store", "metadata"], np.zeros(0, object)),
    **dict.fromkeys(["is_ended", "is_finished", "is_known"], np.zeros(0, bool)),
    "return": np.zeros(0),
}


class Choice(NamedTuple):
    """The only episodes that a viewer shows. `episodes` holds ids of each store's own."""

    episodes: Array | None
    where: Conditions

    def in_words(self) -> str:
        """Nothing, if every episode is shown."""
        parts = [f"{each.key}{each.operator}{each.text}" for each in self.where]
        if self.episodes is not None:
            ids = ", ".join(map(str, self.episodes[:_NAMED_EPISODES]))
            rest = len(self.episodes) - _NAMED_EPISODES
            parts.append(f"the ids {ids}" + (f" or {rest:,} others" if rest > 0 else ""))
        return " and ".join(parts)


class Tracker:
    """A failure stops nothing: it shows as `problem`, and the next refresh tries again.

    Attributes:
        number: goes into the high bits of the ids that tell a set's episodes apart.
        fields: the type of each field, or nothing while the store has no step.
    """

    def __init__(self, reader: Any, name: str, number: int, choice: Choice) -> None:
        self.reader, self.name, self.number, self.choice = reader, name, number, choice
        self.returns = Returns(reader)
        self.fields: dict[str, str] = {}
        self.has_returns = False
        self._table = dict(NO_EPISODES)
        self._is_behind, self._problem = True, ""
        self._views: dict[str, Any] = {}

    @property
    def problem(self) -> str:
        return self._problem or self.returns.damage

    @property
    def is_closed(self) -> bool:
        """Damage may shut a reader."""
        return store_of(self.reader).access.is_closed

    def close(self) -> None:
        self.reader.close()

    def refresh(self) -> bool:
        """True if the episodes may have changed."""
        with self._noting_failure():
            if self.reader.refresh() or self._is_behind:
                self._list_episodes()
                self._is_behind = False
                return True
        return False

    def read_returns(self) -> Iterator[None]:
        """Yields after each share of them."""
        if not self._is_behind:
            with self._noting_failure():
                yield from self.returns.catch_up()
                self._problem = ""

    def columns(self) -> dict[str, Array]:
        """What `NO_EPISODES` has, with a row for each episode."""
        known = self.returns.known
        return self._table | {
            "return": np.where(known, self.returns.values, np.nan),
            "is_known": known.copy(),
        }

    def in_set(self, own_ids: Any) -> Any:
        return tagged(self.number, own_ids)

    def matching(self, where: Conditions) -> Array:
        """The set's ids of the episodes that meet some conditions."""
        return self.in_set(self._view(where).episodes.ids())

    def doubt_about(self, where: Conditions) -> str | None:
        return run(self.reader, lambda population: doubt_in(population, where))

    def _view(self, where: Conditions) -> Any:
        """A view that is kept tests only the episodes that have changed since it was last used."""
        views, key = dict(self._views), repr(where)
        if (view := views.pop(key, None)) is None:
            view = narrow(self.reader, Subset(where=where), seed=0)
        self._views = dict([*views.items(), (key, view)][-_KEPT_FILTERS:])
        return view

    def _list_episodes(self) -> None:
        where, chosen = self.choice.where, self.choice.episodes
        table = (self._view(where) if where else self.reader).episodes.table()
        # Many datasets mark no endings, so that all of their episodes count as cut.
        is_whole = (table["ended"] == "terminated") | (table["ended"] == "truncated")
        is_ended = table["ended"] != "open"
        table |= {
            "episode": table["id"],
            "store": np.full(len(is_ended), self.name, object),
            "is_ended": is_ended,
            "is_finished": is_whole if is_whole.any() else is_ended,
        }
        if chosen is not None:
            rows = np.isin(table["id"], chosen)
            table = {name: column[rows] for name, column in table.items()}
        schema = self.reader.schema if len(self.reader) else {}
        self.returns.follow(table)
        self._table = table | {"id": self.in_set(table["id"])}
        self.fields = {name: type_of(field) for name, field in schema.items()}
        self.has_returns = has_returns(schema)

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except KeyError:  # The writer evicted an episode as we read it.
            self._is_behind = True
        except Exception as error:
            self._is_behind, self._problem = True, str(error) or type(error).__name__

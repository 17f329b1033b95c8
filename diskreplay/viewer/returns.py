"""Each episode's return, kept up to date by reading only the episodes that changed."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import CorruptionError
from diskreplay.schema.field import Field, varies
from diskreplay.store.state import State
from diskreplay.view import store_of
from diskreplay.viewer import sources


def has_returns(schema: Mapping[str, Field]) -> bool:
    field = schema.get("reward")
    return field is not None and not varies(field) and field.dtype.kind != "c"


def sum_rewards(source: Any, episode_ids: Array) -> Array:
    """The sum of all reward values in each episode. `KeyError` if one is gone."""
    order = np.argsort(episode_ids)
    totals = np.zeros(len(episode_ids))
    ids = source.view(episodes=episode_ids).ids()
    for piece in sources.pieces(0, len(ids), source.schema["reward"]):
        batch = source.get(ids[piece], fields=["reward"])
        rows = order[np.searchsorted(episode_ids, batch.episode_ids, sorter=order)]
        with np.errstate(all="ignore"):
            rewards = batch["reward"].reshape(batch.size, -1).sum(axis=1, dtype=np.float64)
            totals += np.bincount(rows, rewards, len(totals))
    return totals


class _Version(NamedTuple):
    lineage: tuple[str, int] = ("", 0)
    session: str = ""
    edits: int = 0

    @classmethod
    def of(cls, state: State) -> Self:
        return cls((state.uid, state.lineage), state.session, state.edits)

    def may_differ(self, other: Self, field: Field) -> bool:
        """A field that is replaced changes both the session and the count of edits."""
        is_edited = self.edits != other.edits and (field.mutable or self.session != other.session)
        return is_edited or self.lineage != other.lineage


class Returns:
    """`values` and `known` line up with the table last given to `follow`.

    Attributes:
        known: false where a return is not read yet, or cannot be.
    """

    def __init__(self, source: Any) -> None:
        self._source = source
        self._ids = self._lengths = np.zeros(0, np.int64)
        self._stale = self._open = self.known = np.zeros(0, bool)
        self._version = _Version()
        self.values = np.zeros(0)
        self._damage = ""

    @property
    def pending(self) -> int:
        return int(self._stale.sum())

    @property
    def damage(self) -> str:
        """Why some returns cannot be read, or nothing."""
        return "" if self.known.all() else self._damage

    def follow(self, table: Mapping[str, Array]) -> None:
        """Keep the returns of the episodes that had ended, and have lost no step since."""
        ids, lengths, is_open = table["id"], table["length"], table["ended"] == "open"
        schema = self._source.schema
        before, self._version = self._version, store_of(self._source).run(_Version.of)
        _, new, old = np.intersect1d(ids, self._ids, assume_unique=True, return_indices=True)
        values, known, stale = np.zeros(len(ids)), np.zeros(len(ids), bool), np.ones(len(ids), bool)
        values[new], known[new] = self.values[old], self.known[old]
        stale[new] = self._stale[old] | self._open[old] | (lengths[new] != self._lengths[old])
        known &= ~stale | is_open  # An open one shows its last figure meanwhile.
        self._ids, self._lengths, self._open = ids, lengths, is_open
        self.values, self.known, self._stale = values, known, stale
        if not has_returns(schema):
            stale[:] = known[:] = False
        elif self._version.may_differ(before, schema["reward"]):
            stale[:] = True

    def catch_up(self) -> Iterator[None]:
        """Read what is stale, newest first, and yield after each share of it."""
        rows = np.flatnonzero(self._stale)[::-1]
        shares = np.cumsum(self._lengths[rows]) // sources.PIECE_STEPS
        for share in np.split(rows, np.flatnonzero(np.diff(shares)) + 1) if len(rows) else []:
            self._read(share)
            yield

    def _read(self, rows: Array) -> None:
        try:
            self.values[rows] = sum_rewards(self._source, self._ids[rows])
            self.known[rows] = True
        except CorruptionError as error:
            self._damage, self.known[rows] = str(error), False
            for half in np.array_split(rows, 2) if len(rows) > 1 else []:
                self._read(half)
        self._stale[rows] = False

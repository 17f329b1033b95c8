"""The calls that are the same however a set of stores is drawn from."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from numbers import Integral
from typing import Any, Self, TypeVar

import numpy as np

from diskreplay import checks
from diskreplay import episodes as one_store
from diskreplay.batch import Array, Batch, Episode
from diskreplay.errors import NoSuchEpisode, NotEnoughData, UsageError
from diskreplay.multi.batches import merge, relabel
from diskreplay.multi.numbering import LOCAL, SHIFT, Parts, each, joined, split, tagged
from diskreplay.schema.field import Field
from diskreplay.schema.schema import Schema
from diskreplay.source import Readable
from diskreplay.storage.ledger import Ledger
from diskreplay.store import edits, summary
from diskreplay.store.connectors import Chain
from diskreplay.store.population import Draws, checked_id_list

Result = TypeVar("Result")
Connector = TypeVar("Connector", bound=Callable[..., Any])
Piece = tuple[int, Array, Array]

_COUNTS = ("steps", "episodes", "added", "evicted", "deleted", "sampled", "bytes", "raw_bytes")
_CACHE_COUNTS = ("cache_bytes", "cache_hits", "cache_misses", "chunks_decoded")


class JoinedDraws:
    """The parts of a `Source` that all sets of stores share."""

    def __init__(self, parts: Parts, connectors: Chain | None) -> None:
        self.parts = parts
        self.is_remote = not all(part.store.backend.is_local for part in parts.values())
        self._connectors = connectors.on_sample if connectors else []

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts.values())

    @property
    def filled(self) -> Parts:
        """The parts whose store has had a step. There is at least one."""
        filled = {number: part for number, part in self.parts.items() if part.store.state.schema}
        if not filled:
            raise NotEnoughData("the stores have no steps yet")
        return filled

    @property
    def schema(self) -> Schema:
        return next(iter(self.filled.values())).store.schema

    def ids(self) -> Array:
        return joined(tagged(number, part.ids()) for number, part in self.parts.items())

    def get(self, ids: Any, options: tuple[Any, ...]) -> Batch:
        ids = checked_id_list(ids)
        self.require_steps(ids, in_scope=True)

        def read(part: Draws, _: Array, own: Array) -> Batch:
            try:
                return part.get(own, options)
            except KeyError as error:
                raise KeyError(f"in {part.store.backend.url}, {error.args[0]}") from None

        return self.gather(list(split(ids)) or [(next(iter(self.filled)), ids, ids)], read)

    def require_steps(self, ids: Array, in_scope: bool) -> None:
        for number, rows, own in split(ids):
            found = np.zeros(len(rows), bool)
            if part := self.parts.get(number):
                positions = part.store.state.index.find(own)
                found = part.scope.holds(positions) if in_scope else positions >= 0
            if not found.all():
                raise KeyError(f"there is no step with id {ids[rows[~found][0]]}")

    def gather(self, pieces: list[Piece], read: Callable[[Draws, Array, Array], Batch]) -> Batch:
        """One batch, from `read(part, rows, its own values)` for each store's piece."""

        def one(piece: Piece) -> Batch:
            number, rows, own = piece
            return relabel(read(self.parts[number], rows, own), partial(tagged, number))

        return merge(self.each(one, pieces), [rows for _, rows, _ in pieces])

    def each(self, work: Callable[[Any], Result], items: list[Any]) -> list[Result]:
        """`work` may use one store from each thread."""
        stores = {id(part.store) for part in self.parts.values()}
        return each(work, items, self.is_remote and len(stores) == len(self.parts))


class Joined(Readable):
    """Several stores, or a view of them."""

    _chain: Chain | None

    @abstractmethod
    def _run(self, read: Callable[[Any], Result]) -> Result:
        """`read` gets a `Source` that is also a `JoinedDraws`."""

    @abstractmethod
    def _for_connectors(self) -> Self:
        """The reading calls that run no connector."""

    @abstractmethod
    def flush(self) -> None: ...

    @abstractmethod
    def refresh(self) -> bool: ...

    @abstractmethod
    def close(self) -> None: ...

    @property
    def episodes(self) -> "JoinedEpisodes":
        """The episodes: `len`, iteration, and `[episode id]`."""
        return JoinedEpisodes(self._run)

    @property
    def schema(self) -> dict[str, Field]:
        """The fields by name. Empty until some store has had a step."""
        try:
            return self._run(lambda draws: dict(draws.schema.fields))
        except NotEnoughData:
            return {}

    def locate(self, id: int) -> tuple[str, int]:
        """The address of a step's or an episode's store, and the id that it has there."""
        id = checks.whole("id", id, least=0)
        urls = self._run(lambda draws: {n: p.store.backend.url for n, p in draws.parts.items()})
        if id >> SHIFT not in urls:
            raise KeyError(f"id {id} belongs to none of these stores")
        return urls[id >> SHIFT], id & LOCAL

    def priorities(self, ids: Any) -> Array:
        """Raw priorities. `KeyError` for an id that is gone."""
        ids = checks.id_array("ids", ids)

        def read(draws: JoinedDraws) -> Array:
            draws.require_steps(ids.ravel(), in_scope=False)
            values = np.empty(ids.size)
            for number, rows, own in split(ids.ravel()):
                values[rows] = edits.read_priorities(draws.parts[number].store, own)
            return values.reshape(ids.shape)

        return self._run(read)

    def update_priorities(self, ids: Any, values: Any) -> int:
        """Set raw priorities. Ids that are gone are skipped; returns how many were not."""
        ids = checks.id_array("ids", ids)
        values = checks.priority_array(values, ids)
        if values.shape != ids.shape:
            values = checks.spread("priorities", values, ids.shape)
        flat = values.ravel()

        def update(draws: JoinedDraws) -> int:
            return sum(
                edits.update_priorities(draws.parts[number].store, own, flat[rows])
                for number, rows, own in split(ids.ravel())
                if number in draws.parts
            )

        return self._run(update)

    def use(self, connector: Connector, on: str = "sample", name: str | None = None) -> Connector:
        """Chain a connector, to run on every draw. Its state is not stored."""
        if on == "add":
            raise UsageError("a set of stores only reads; use on='add' with a store's own writer")
        if (connectors := self._chain) is None:
            raise UsageError("a connector's reader takes no connectors of its own")
        self._run(lambda _: connectors.use(connector, on, name, Ledger(), self._for_connectors()))
        return connector

    def stats(self) -> dict[str, Any]:
        """The stores' own statistics added up, and how many `stores` there are."""

        def add_up(draws: JoinedDraws) -> dict[str, Any]:
            stores = {id(part.store): part.store for part in draws.parts.values()}
            rows = draws.each(summary.stats, list(stores.values()))
            total = {name: sum(row[name] for row in rows) for name in _COUNTS + _CACHE_COUNTS}
            uses = sum(row["uses_at_eviction"] * row["evicted"] for row in rows)
            total["uses_at_eviction"] = uses / max(total["evicted"], 1)
            return {"stores": len(rows), **total}

        return self._run(add_up)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class JoinedEpisodes(one_store.Episodes):
    """The episodes that have a live step, store after store. Indexing is by id."""

    def __len__(self) -> int:
        return sum(self._each(len).values())

    def __iter__(self) -> Iterator[Episode]:
        for episode_id in self.ids().tolist():
            if (episode := self._read(episode_id, None, is_scan=True)) is not None:
                yield episode

    def __contains__(self, episode_id: object) -> bool:
        return bool(self._ask(episode_id, lambda part, own: one_store.record_of(part, own) >= 0))

    def get(self, episode_id: int, *, fields: Any = None) -> Episode:
        if (episode := self._read(episode_id, fields, is_scan=False)) is None:
            raise KeyError(f"there is no episode {episode_id!r}")
        return episode

    def ids(self) -> Array:
        return joined(tagged(*item) for item in self._each(one_store.Episodes.ids).items())

    def table(self) -> dict[str, Array]:
        """As for one store, with a column `store` that holds each one's address."""

        def read(draws: Any) -> list[dict[str, Array]]:
            tables = []
            for number, part in draws.parts.items():
                table = _episodes_of(part).table()
                store = np.full(len(table["id"]), part.store.backend.url, object)
                tables.append(table | {"id": tagged(number, table["id"]), "store": store})
            return tables

        tables = self._run(read)
        kinds: dict[str, Any] = {"id": np.int64, "length": np.int64}
        kinds |= dict.fromkeys(("ended", "stream", "metadata", "store"), object)
        return {name: joined((t[name] for t in tables), kind) for name, kind in kinds.items()}

    def _each(self, read: Callable[[one_store.Episodes], Result]) -> dict[int, Result]:
        def ask(draws: Any) -> dict[int, Result]:
            return {number: read(_episodes_of(part)) for number, part in draws.parts.items()}

        return self._run(ask)

    def _read(self, episode_id: Any, fields: Any, is_scan: bool) -> Episode | None:
        read = partial(one_store.read_by_id, fields=fields, is_scan=is_scan)
        episode = self._ask(episode_id, read)
        if episode is None:
            return None
        return relabel(episode, partial(tagged, int(episode_id) >> SHIFT))

    def _ask(self, episode_id: Any, read: Callable[[Draws, int], Any]) -> Any:
        """What `read` says of an episode's store and its id there, or None if it has no store."""
        if not isinstance(episode_id, Integral):
            return None
        number, own = int(episode_id) >> SHIFT, int(episode_id) & LOCAL

        def ask(draws: Any) -> Any:
            return read(draws.parts[number], own) if number in draws.parts else None

        return self._run(ask)


def checked_episodes(draws: JoinedDraws, episodes: Any) -> Array:
    ids = np.unique(checks.id_array("episodes", episodes))
    for number, rows, own in split(ids):
        gone = np.ones(len(rows), bool)
        if part := draws.parts.get(number):
            gone = part.store.state.index.find_episodes(own) < 0
        if gone.any():
            raise NoSuchEpisode(f"there is no episode {ids[rows[gone][0]]}")
    return ids


def _episodes_of(part: Draws) -> one_store.Episodes:
    return one_store.Episodes(lambda read: read(part))

"""The calls that `open_many` and `mix` have beyond those of any source."""

from abc import abstractmethod
from collections.abc import Callable
from copy import deepcopy
from typing import Any, Self, cast

import numpy as np

from diskreplay.base import checks
from diskreplay.base.checks import ArrayLike, Json
from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.multi.numbering import LOCAL, split
from diskreplay.multi.union import Union
from diskreplay.reading.source import Connector, Result, Source, ViewType, narrow, progress_of
from diskreplay.sampling.keeper import keep
from diskreplay.sampling.population import SHIFT, Population
from diskreplay.sampling.scope import Subset
from diskreplay.storage.ledger import Ledger
from diskreplay.store.connectors import Chain
from diskreplay.store.editing import edits
from diskreplay.store.store import Store

_COUNTS = ("steps", "episodes", "added", "evicted", "deleted", "sampled")
_SIZES = ("bytes", "pinned_bytes", "raw_bytes", "index_bytes", "scratch_bytes")
_CACHE_COUNTS = ("cache_bytes", "cache_hits", "cache_misses", "chunks_decoded")


class StoreSet(Source[ViewType]):
    """Several stores, or a view of them. Its population is a `Union`."""

    _chain: Chain | None  # None in a connector's reader.

    @abstractmethod
    def close(self) -> None: ...

    @property
    def metadata(self) -> dict[str, Json]:
        """A copy of the stores' metadata, merged. A key on which they disagree is left out, and
        each episode has its own store's value."""
        return self._run_on_union(lambda union: deepcopy(union.joining.metadata))

    def locate(self, id: int) -> tuple[str, int]:
        """Find the store that a step's or an episode's id belongs to.

        Returns: the store's path or URL, and the id within that store.

        Raises: `KeyError` if the id belongs to none of the stores.
        """
        id = checks.whole("id", id, least=0)
        part = self._run_on_union(lambda union: union.parts.get(id >> SHIFT))
        if part is None:
            raise KeyError(f"id {id} belongs to none of these stores")
        return part.store.backend.url, id & LOCAL

    def priorities(self, ids: ArrayLike) -> Array:
        """Read the priorities of some steps, as `Buffer.priorities` does.

        Returns: a float64 array in the shape of `ids`.

        Raises: `KeyError` if a step does not exist.
        """
        ids = self._whole_ids(ids)
        values = np.full(ids.size, np.nan)

        def read(store: Store, rows: Array, own: Array) -> None:
            values[rows] = edits.read_priorities(store, own)

        self._for_each_store(ids.ravel(), read)
        return edits.require_priorities(ids, values.reshape(ids.shape))

    def update_priorities(self, ids: ArrayLike, values: ArrayLike) -> int:
        """Set the priorities of some steps, as `Buffer.update_priorities` does.

        They are stored only for a mix's source that is a writer.

        Returns: the number of ids whose steps exist.

        Raises: `UsageError` if a priority is negative, NaN or infinite, or if the shapes do not
        match.
        """
        ids, values = edits.checked_priorities(self._whole_ids(ids), values)

        def update(store: Store, rows: Array, own: Array) -> int:
            return edits.update_priorities(store, own, values[rows])

        return sum(self._for_each_store(ids, update))

    def use(self, connector: Connector, on: str = "sample", name: str | None = None) -> Connector:
        """Append a connector that runs on every sampled batch, as `Buffer.use` does.

        Its state is not stored.

        Returns: the same connector.

        Raises: `UsageError` for `on="add"`.
        """
        if on == "add":
            raise UsageError("a set of stores only reads; use on='add' with a store's own writer")
        if (chain := self._chain) is None:
            raise UsageError("a connector's reader takes no connectors of its own")

        def attach(_: Population) -> None:
            reader = cast(Source[Any], self._for_connectors())
            progress, root = progress_of(reader), self._progress().root
            keep(progress, root.keepers)  # A connector may draw as soon as it is bound.
            chain.use(connector, on, name, Ledger(), reader)
            progress.is_bound = hasattr(connector, "bind")
            root.readers += (progress,)

        self._run(attach)
        return connector

    def stats(self) -> dict[str, Any]:
        """Add up the stores' counts and sizes.

        Returns: the keys of `Buffer.stats`, and `stores`, the number of stores.
        """

        def add_up(union: Union) -> dict[str, Any]:
            stores = {part.store: part.state for part in union.parts.values()}
            rows = union.each(lambda store: store.stats(stores[store]), list(stores))
            names = _COUNTS + _SIZES + _CACHE_COUNTS
            total = {name: sum(row[name] for row in rows) for name in names}
            uses = sum(row["uses_at_eviction"] * row["evicted"] for row in rows)
            total["uses_at_eviction"] = uses / max(total["evicted"], 1)
            return {"stores": len(rows), **total}

        return self._run_on_union(add_up)

    def _episode_ids(self, ids: Any) -> Array:
        return self._whole_ids(ids, "episodes")  # They too have their store's number.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @abstractmethod
    def _for_connectors(self) -> ViewType:
        """The same steps, read with no connector."""

    @staticmethod
    def _reader_of(source: "Source[Any]") -> "Source[Any]":
        if isinstance(source, StoreSet):
            return source._for_connectors()  # noqa: SLF001
        return narrow(source, Subset(), None)

    def _run_on_union(self, call: Callable[[Union], Result]) -> Result:
        return self._run(lambda population: call(cast(Union, population)))

    def _for_each_store(
        self, ids: Array, call: Callable[[Store, Array, Array], Result]
    ) -> list[Result]:
        """Call with each store that has some of the ids, their rows, and its own ids for them."""

        def visit(union: Union) -> list[Result]:
            pieces = (piece for piece in split(ids) if piece[0] in union.parts)
            return [call(union.parts[number].store, rows, own) for number, rows, own in pieces]

        return self._run_on_union(visit)

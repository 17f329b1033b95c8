"""Stores as a Ray Data source."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from diskreplay import buffer
from diskreplay.base.urls import shown_url
from diskreplay.batch import Array, Batch
from diskreplay.errors import UsageError, import_extra
from diskreplay.multi.discovery import find_stores
from diskreplay.multi.many import open_many
from diskreplay.options import Uniform
from diskreplay.reading.source import run
from diskreplay.schema.casts import unpadded
from diskreplay.schema.field import step_bytes
from diskreplay.schema.nesting import flatten

BLOCK_BYTES = 32 * 2**20

_ORIGIN = ("_store", "_id", "_episode")
# Tasks are cut at these ids, so that planning keeps few of them.
_MOST_CUTS_IN_A_STORE = 4096


def read_stores(
    urls_or_glob: Any,
    *,
    fields: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    **read_options: Any,
) -> Any:
    """Reads stores in parallel as a Ray dataset, with a row for each step.

    The dataset covers the steps that the stores hold now. Any that are evicted before their read
    task runs are left out.

    Args:
        urls_or_glob: the stores, as for `dr.open_many`.
        fields: the fields to read. By default all are read.
        read_options: options of `ray.data.read_datasource`, such as `override_num_blocks`.

    Returns: a `ray.data.Dataset`. Its columns are the fields, with names such as "obs/state", and
    `_store`, `_id` and `_episode`.

    Raises: `UsageError` if no store is found or a field is unknown; `SchemaError` if the stores
    have different fields.
    """
    data = import_extra("ray.data", "ray")
    plan = _Plan.of(urls_or_glob, fields, dict(storage_options or {}))

    class Stores(data.Datasource):  # type: ignore[name-defined]
        def estimate_inmemory_data_size(self) -> int:
            return plan.steps * plan.step_bytes

        def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[Any]:
            return list(plan.tasks(parallelism))

    return data.read_datasource(Stores(), **read_options)


@dataclass(frozen=True)
class _Extent:
    """A store's steps. `cuts` are evenly spaced ids, from the first to past the last."""

    url: str = field(repr=False)
    steps: int
    cuts: list[int]


@dataclass(frozen=True)
class _Plan:
    extents: list[_Extent]
    names: list[str]
    step_bytes: int
    options: dict[str, Any] = field(repr=False)

    @classmethod
    def of(cls, urls_or_glob: Any, fields: Any, options: dict[str, Any]) -> "_Plan":
        urls = {shown_url(url): url for url in find_stores(urls_or_glob, options)}

        def survey(union: Any) -> "_Plan":
            names, extents = union.schema.select(fields), []
            for name in set(names) & set(_ORIGIN):
                raise UsageError(f"field {name!r} has the name of a column that is added to it")
            for part in union.parts.values():
                if len(ids := part.ids()):
                    cuts = ids[:: math.ceil(len(ids) / _MOST_CUTS_IN_A_STORE)].tolist()
                    url = urls[part.store.backend.url]
                    extents.append(_Extent(url, len(ids), [*cuts, int(ids[-1]) + 1]))
            size = step_bytes([union.schema.fields[name] for name in names]) + 8 * len(_ORIGIN)
            return cls(extents, names, size, options)

        settings: dict[str, Any] = {"sampler": Uniform(), "refresh_every": None}
        with open_many(list(urls.values()), storage_options=options, **settings) as many:
            return run(many, survey)

    @property
    def steps(self) -> int:
        return sum(extent.steps for extent in self.extents)

    def tasks(self, parallelism: int) -> Iterator[Any]:
        from ray.data import ReadTask
        from ray.data.block import BlockMetadata

        rows, total = max(BLOCK_BYTES // self.step_bytes, 1), self.steps
        for extent in self.extents:
            count = min(max(round(parallelism * extent.steps / total), 1), len(extent.cuts) - 1)
            edges = [extent.cuts[(len(extent.cuts) - 1) * at // count] for at in range(count + 1)]
            for bounds in pairwise(edges):
                # Ray would trust a count of rows, which eviction can make untrue.
                about = BlockMetadata(
                    num_rows=None,
                    size_bytes=extent.steps * self.step_bytes // count,
                    input_files=(shown_url(extent.url),),
                    exec_stats=None,
                )
                read = partial(_blocks, extent.url, self.options, self.names, bounds, rows)
                yield ReadTask(read, about)


def _blocks(
    url: str, options: dict[str, Any], names: list[str], bounds: tuple[int, int], rows: int
) -> Iterator[Any]:
    from ray.data.block import BlockAccessor

    def live(start: int) -> Array:
        ids = store.ids()
        return ids[slice(*np.searchsorted(ids, [start, bounds[1]]))].copy()

    with buffer.open(url, "r", storage_options=options) as store:
        ids = live(bounds[0])
        while len(ids):
            try:
                batch = store.get(ids[:rows], fields=names)
            except KeyError:  # The writer has evicted some meanwhile.
                if len(left := live(ids[0])) == len(ids):
                    raise
                ids = left
            else:
                yield BlockAccessor.batch_to_block(_columns(batch, store.url))
                ids = ids[rows:]


def _columns(batch: Batch, url: str) -> dict[str, Array]:
    columns = flatten(batch) | {name: unpadded(batch, name) for name in batch.lengths}
    origin = np.full(batch.size, url, object), batch.ids, batch.episode_ids
    return columns | dict(zip(_ORIGIN, origin, strict=True))

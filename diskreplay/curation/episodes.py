"""The table of a store's episodes: filtered, sorted and cut short."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.curation.selection import Selection
from diskreplay.errors import UsageError
from diskreplay.schema.field import is_number
from diskreplay.store.scan import ENDINGS, Scan, ending

Bounds = tuple[float | None, float | None]


@dataclass(frozen=True)
class Filter:
    """An episode must meet every condition. Bounds are inclusive, and None is no bound."""

    ended: Sequence[str] = ()
    streams: Sequence[str] = ()
    length: Bounds = (None, None)
    returns: Bounds = (None, None)
    selection: Selection = Selection()  # noqa: RUF009


def list_episodes(
    source: Scan, wanted: Filter, sort: str, reverse: bool, limit: int | None
) -> tuple[list[dict[str, Any]], int]:
    """Up to `limit` rows, and how many episodes match. Ids rise; lengths and returns fall."""
    records = wanted.selection.records(source)
    records = records[_matches(source, records, wanted)]
    needs_returns = sort == "return" or wanted.returns != (None, None)
    if needs_returns and len(source.episodes) and not has_returns(source):
        raise UsageError("episodes have no return here: there is no `reward` of one number a step")
    returns = np.zeros(len(records))
    if needs_returns:
        records, returns = with_returns(source, records)
        kept = _within(returns, wanted.returns)
        records, returns = records[kept], returns[kept]
    keys = {"id": records["id"], "length": -records["live"], "return": -returns}[sort]
    order = np.argsort(-keys if reverse else keys, kind="stable")[:limit]
    shown, returns = records[order], returns[order]
    if not needs_returns and has_returns(source):  # Read only the rewards of the rows to show.
        shown, returns = with_returns(source, shown)
    values = returns.tolist() if has_returns(source) else [None] * len(shown)
    return [_row(source, *pair) for pair in zip(shown, values, strict=True)], len(records)


def has_returns(source: Scan) -> bool:
    return source.schema is not None and is_number(source.schema.fields.get("reward"))


def with_returns(source: Scan, records: Array) -> tuple[Array, Array]:
    """The records and the sums of their rewards, both less what a writer has removed meanwhile."""
    steps = source.steps(records["id"])
    order = np.argsort(records["id"])
    owners = order[np.searchsorted(records["id"], steps.episodes, sorter=order)]
    by_age = np.argsort(steps.ids, kind="stable")  # So that each chunk is decoded once.
    sums, lengths = np.zeros(len(records)), np.zeros(len(records), np.int32)
    for rows, columns in source.blocks(steps.ids[by_age], ["reward"]):
        with np.errstate(all="ignore"):
            np.add.at(sums, owners[by_age[rows]], columns["reward"].ravel().astype(np.float64))
        np.add.at(lengths, owners[by_age[rows]], np.int32(1))
    records = records.copy()
    records["live"] = lengths
    return records[lengths > 0], sums[lengths > 0]


def _matches(source: Scan, records: Array, wanted: Filter) -> Array:
    kept = _within(records["live"], wanted.length)
    if wanted.ended:
        kept &= np.isin(records["ended"], [ENDINGS.index(name) for name in wanted.ended])
    if wanted.streams:
        numbers = np.unique(records["stream"]).tolist()
        named = [number for number in numbers if str(source.stream_name(number)) in wanted.streams]
        kept &= np.isin(records["stream"], named)
    return kept


def _within(values: Array, bounds: Bounds) -> Array:
    kept = np.ones(len(values), bool)
    if bounds[0] is not None:
        kept &= values >= bounds[0]
    if bounds[1] is not None:
        kept &= values <= bounds[1]
    return kept


def _row(source: Scan, record: Any, total: float | None) -> dict[str, Any]:
    return {
        "id": int(record["id"]),
        "length": int(record["live"]),
        "return": total,
        "ended": ending(record),
        "stream": source.stream_name(record["stream"]),
        "metadata": source.metadata(record["id"]),
    }

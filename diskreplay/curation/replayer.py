"""Writing one store's episodes into another, as they are: endings, priorities, gaps and all."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.buffer import Buffer
from diskreplay.curation.conversion import Conversion, reordered, resized
from diskreplay.schema.schema import Columns, Schema
from diskreplay.store import interruptions
from diskreplay.store.receipts import Take
from diskreplay.store.scan import Scan, StepList, ending
from diskreplay.store.takes import Tracing, as_first_brought
from diskreplay.view import store_of

Part = tuple[Scan, Array]  # A store, and the records of some of its episodes.


class Replayer:
    """Where an episode has lost steps, a stand-in is written and then deleted.

    That leaves the same gap, so no window of the new store joins steps that were not neighbours.
    """

    def __init__(
        self, buffer: Buffer, schema: Schema, conversion: Conversion, advance: Callable[[int], None]
    ) -> None:
        """`schema` is what the buffer is to have, and a source may lack only what a step may."""
        self._buffer, self._schema = buffer, schema
        self._conversion, self._advance = conversion, advance
        self._has_priorities = False
        self._open_streams = set(store_of(buffer).require_writer().open_streams())
        self._stand_ins: list[Array] = []
        self._latest: Columns = {}  # The last step written of the episode under way.

    def add(self, parts: Sequence[Part], retag: Callable[[int, Any], Any]) -> dict[int, Take]:
        """Add each part's episodes, oldest first. Returns their takes, by their new ids.

        `retag` gives an episode's new metadata from its part's number and its old.
        """
        first, takes = store_of(self._buffer).counters()["next_episode"], []
        for at, (source, records) in enumerate(parts):
            takes += self._add_part(source, records, partial(retag, at))
        return dict(enumerate(takes, first))

    def _add_part(self, source: Scan, records: Array, retag: Callable[[Any], Any]) -> list[Take]:
        if (own := source.schema) is None:
            return []
        names = [name for name in own.fields if name in self._schema.fields]
        encoded = self._conversion.kept_encoded(own)
        permutations = self._conversion.permutations(own, source.facts)
        # A take knows a lossy field by its packets, so one that is decoded has no say.
        traced = [name for name in names if name in encoded or name not in own.lossy]
        tracing = Tracing(source, records, traced)
        steps, done = source.steps(records["id"]), 0
        self._has_priorities |= bool((steps.priorities != 1).any())
        ends = np.cumsum(records["live"], dtype=np.int64)
        for rows, columns in source.blocks(steps.ids, names, encoded):
            if not np.array_equal(rows, np.arange(done, done + len(rows))):
                break
            tracing.see(rows, columns)
            columns = reordered(permutations, resized(self._schema, columns))
            first, last = np.searchsorted(ends, [done, done + len(rows)], "right")
            bounds = np.unique([done, *ends[first:last], done + len(rows)]).tolist()
            for at, (start, stop) in enumerate(pairwise(bounds), first):
                piece = {name: each[start - done : stop - done] for name, each in columns.items()}
                self._add_piece(source, records[at], steps.take(slice(start, stop)), piece)
                if stop == ends[at]:
                    metadata = retag(source.metadata(records[at]["id"]))
                    self._finish(source, records[at], metadata, steps.take(stop - 1).precedes_gap)
            done += len(rows)
            self._advance(len(rows))
        if done != records["live"].sum() or done != len(steps.ids):
            raise source.overtaken()
        if self._stand_ins:
            self._buffer.delete(np.concatenate(self._stand_ins))
            self._stand_ins = []
        return as_first_brought(source, records, tracing.takes())

    def _add_piece(self, source: Scan, record: Any, steps: StepList, columns: Columns) -> None:
        schema, stream = self._schema, source.stream_name(record["stream"])
        if stream in self._open_streams:  # Only a stream's last episode can stay open.
            self._open_streams.remove(stream)
            self._buffer.end_episode(stream)
        priorities, stand_ins = steps.priorities, None
        gaps = np.flatnonzero(steps.follows_gap)
        if len(gaps):
            stand_ins = gaps + np.arange(len(gaps))
            columns = _with_stand_ins(schema, columns, gaps, self._latest)
            priorities = np.insert(priorities, gaps, 0)
        given = priorities if self._has_priorities else None
        ids = self._buffer.extend(schema.nest(columns), stream=stream, priority=given)
        if stand_ins is not None:
            self._stand_ins.append(ids[stand_ins])
        self._latest = {name: column[-1:] for name, column in columns.items()}

    def _finish(self, source: Scan, record: Any, metadata: Any, has_lost_end: Any) -> None:
        schema, stream = self._schema, source.stream_name(record["stream"])
        if has_lost_end:
            final = _final_stand_in(schema, self._latest, ending(record))
            self._stand_ins.append(self._buffer.extend(schema.nest(final), stream=stream))
        self._latest = {}
        if ending(record) == "open" and record["id"] in source.interrupted:
            self._buffer.end_episode(stream, metadata=interruptions.marked(metadata))
        elif ending(record) == "open":
            self._open_streams.add(stream)
        elif ending(record) == "cut" or metadata != {}:
            self._buffer.end_episode(stream, metadata=None if metadata == {} else metadata)


def _with_stand_ins(schema: Schema, columns: Columns, gaps: Array, latest: Columns) -> Columns:
    """Each stand-in leads from the `next_obs` before its gap to the `obs` after it."""
    count = len(next(iter(columns.values())))
    sources, added = np.insert(np.arange(count), gaps, gaps), gaps + np.arange(len(gaps))
    result = {name: column[sources] for name, column in columns.items()}
    for flag in filter(None, (schema.terminated, schema.truncated)):
        result[flag][added] = 0
    for obs, next_obs in schema.successors.items():
        before = latest[next_obs] if latest else columns[obs][:1]
        result[obs][added] = np.concatenate([before, columns[next_obs]])[gaps]
        result[next_obs][added] = columns[obs][gaps]
    return result


def _final_stand_in(schema: Schema, latest: Columns, ended: str) -> Columns:
    step = latest | {obs: latest[next_obs] for obs, next_obs in schema.successors.items()}
    flag = {"terminated": schema.terminated, "truncated": schema.truncated}.get(ended)
    return step | {flag: np.ones_like(step[flag])} if flag else step

"""The calls that change or remove stored steps. The caller holds the store's lock."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from diskreplay import checks
from diskreplay.batch import Array, Episode
from diskreplay.errors import NoSuchEpisode, SchemaError, UsageError
from diskreplay.index import records as r
from diskreplay.index.table import CHANGED, in_blocks
from diskreplay.native.maps import scratch_array
from diskreplay.schema import nesting
from diskreplay.schema.casts import cast_column, column_length
from diskreplay.schema.field import Field, varies
from diskreplay.schema.schema import usual_field
from diskreplay.store.store import Store


def update_priorities(store: Store, ids: Any, values: Any) -> int:
    ids = checks.id_array("ids", ids)
    values = checks.priority_array(values, ids)
    if values.shape != ids.shape:
        values = checks.spread("priorities", values, ids.shape)
    store.changed |= ids.size > 0
    return store.state.index.priorities.update(ids.flatten(), values.flatten())


def read_priorities(store: Store, ids: Any) -> Array:
    ids = checks.id_array("ids", ids)
    positions = store.state.index.find(ids)
    if (positions < 0).any():
        raise KeyError(f"there is no step with id {ids[positions < 0].flat[0]}")
    return np.asarray(store.state.index.priorities.read(positions))


def update(store: Store, ids: Any, fields: Mapping[str, Any]) -> int:
    ids, index = checks.id_array("ids", ids), store.state.index
    columns = {
        name: _new_values(store, name, v, ids) for name, v in nesting.flatten(fields).items()
    }
    if not columns:
        raise UsageError("update needs at least one field, as in update(ids, advantage=values)")
    positions = index.find(ids).ravel()
    live = np.flatnonzero(positions >= 0)[::-1]
    last = live[np.unique(positions[live], return_index=True)[1]]  # Of each repeated id.
    with store.shield:
        for name, column in columns.items():
            _write(store, name, positions[last], column[last])
    return len(live)


def annotate(store: Store, name: Any, function: Callable[[Episode], Any]) -> None:
    """Nothing changes until `function` has given good values for every episode."""
    state, index = store.state, store.state.index
    if not isinstance(name, str) or not callable(function):
        raise UsageError(
            f"annotate takes a field's name and a function, not {name!r}, {function!r}"
        )
    if state.schema is None or not len(index):
        return
    schema, filled = state.schema, None
    if schema.under(name):
        _mutable_field(store, name)
    version = index.version
    for record in np.flatnonzero(index.episode_records()["live"]).tolist():
        episode = store.read_episode(record)
        ids, values = episode.ids.copy(), function(episode)
        store.settle()
        if index.version != version:
            raise UsageError("the function given to annotate must not add or remove steps")
        if column_length(name, values) != len(ids):
            raise SchemaError(
                f"field {name!r} got {len(values)} values for the {len(ids)} steps of "
                f"episode {episode.id}"
            )
        if name not in schema.fields:
            inferred = usual_field(name, values)
            schema = schema.with_field(name, Field(inferred.shape, inferred.dtype, mutable=True))
        field = schema.fields[name]
        if filled is None:
            filled = scratch_array(index.scratch, (index.steps.count, *field.shape), field.dtype)
        filled[index.find(ids)] = schema.cast_field(name, values)
    assert filled is not None and state.tail is not None
    with store.shield:
        if schema is not state.schema:
            state.schema = schema
            state.tail.follow(schema)
            index.add_mutable(name, schema.fields[name])
        _write(store, name, slice(0, index.steps.count), filled)


def delete(store: Store, ids: Any) -> int:
    """Ids that are gone are skipped, as a learner cannot know what eviction has taken."""
    return _remove(store, store.state.index.find(checks.id_array("ids", ids)), by_hand=True)


def delete_episodes(store: Store, ids: Any) -> int:
    ids, index = np.unique(checks.id_array("episode ids", ids)), store.state.index
    records = index.find_episodes(ids)
    if (records < 0).any():
        raise NoSuchEpisode(f"there is no episode {ids[records < 0][0]}; nothing was deleted")
    _remove(store, index.episode_positions(records), by_hand=True)
    return len(records)


def clear(store: Store) -> None:
    index = store.state.index
    with store.shield:
        for owner in range(index.streams.count):
            if index.streams.data["ended"][owner] == r.OPEN:
                index.cut(owner)
                store.changed = True
        _remove(store, index.live_positions(), by_hand=True)


def expire(store: Store, name: Any, below: Any) -> int:
    limit = checks.numbers("below", below, "biuf", "a number")
    if limit.ndim or np.isnan(limit):
        raise UsageError(f"below must be one number, not {below!r}")
    if store.state.schema is None:
        return 0
    store.schema.select([name])
    field = store.schema.fields.get(name)
    if field is None or field.shape or varies(field) or field.dtype.kind == "c":
        raise UsageError(f"expire needs a field with one number a step, and {name!r} is not one")
    live = store.state.index.live_positions()

    def stale(block: slice) -> Array:
        return live[block][store.read_columns([name], live[block])[name] < limit.item()]

    return _remove(store, np.concatenate([live[:0], *in_blocks(len(live), 64, stale)]), False)


def resize(store: Store, capacity: Any) -> None:
    capacity = None if capacity is None else checks.whole("capacity", capacity)
    state, before = store.state, store.state.keeping.capacity
    with store.shield:
        state.config = replace(state.config, capacity=capacity)
        if state.keeping.capacity > before:
            state.index.counters[r.THRESHOLD] = r.NO_THRESHOLD
        state.index.fit(state.keeping)
        store.changed |= state.keeping.capacity != before


def remove_used_up(store: Store, positions: Array) -> None:
    """Remove those of the positions that have reached `max_uses`."""
    if max_uses := store.state.config.max_uses:
        positions = positions[positions >= 0]
        _remove(store, positions[store.state.index.uses.data[positions] >= max_uses], False)


def _remove(store: Store, positions: Array, by_hand: bool) -> int:
    with store.shield:
        count = store.state.index.remove(positions, by_hand)
        store.changed |= count > 0
    return count


def _mutable_field(store: Store, name: str) -> Field:
    field = (store.state.schema.fields if store.state.schema else store.state.config.declared).get(
        name
    )
    if field is None or not field.mutable:
        raise SchemaError(
            f"field {name!r} is not a mutable field; declare one with dr.Field(..., mutable=True)"
        )
    return field


def _new_values(store: Store, name: str, given: Any, ids: Array) -> Array:
    """One value for each id. A single value is given to all."""
    field = _mutable_field(store, name)
    values = checks.numbers(f"field {name!r}", given, "biufc", "numbers")
    if values.shape not in (field.shape, ids.shape + field.shape):
        raise SchemaError(
            f"field {name!r} needs shape {ids.shape + field.shape}, not {values.shape}"
        )
    column = np.broadcast_to(values, ids.shape + field.shape).reshape(ids.size, *field.shape)
    return cast_column(name, field, column, lenient=name == "reward")


def _write(store: Store, name: str, positions: Any, values: Array) -> None:
    if len(values):
        table = store.state.index.mutable[name]
        table.data[positions], table.dirty[positions] = values, CHANGED
        store.state.edits += 1
        store.changed = True

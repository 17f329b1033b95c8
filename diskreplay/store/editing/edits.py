"""The calls that change or remove stored steps."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from diskreplay.base import checks
from diskreplay.batch import Array
from diskreplay.errors import NoSuchEpisode, SchemaError, UsageError
from diskreplay.index import records as r
from diskreplay.schema import nesting
from diskreplay.schema.casts import cast_column
from diskreplay.schema.field import Field, is_number, is_text
from diskreplay.schema.schema import Schema
from diskreplay.store import interruptions
from diskreplay.store.expiry import Expiry
from diskreplay.store.population import StorePopulation
from diskreplay.store.state import State
from diskreplay.store.store import Store
from diskreplay.store.tags import without_new_corrections


def checked_priorities(ids: Any, values: Any) -> tuple[Array, Array]:
    """Flat copies of some ids, and a priority for each."""
    ids = checks.id_array("ids", ids)
    values = checks.priority_array(values, ids)
    if values.shape != ids.shape:
        values = checks.spread("priorities", values, ids.shape)
    return ids.flatten(), values.flatten()


def update_priorities(store: Store, ids: Array, values: Array) -> int:
    """A reader may set priorities too, which stay its own."""
    if not store.is_writable:
        return store.run(lambda state: state.index.priorities.update(ids, values))
    with store.changing() as state:
        return state.index.priorities.update(ids, values)


def read_priorities(store: Store, ids: Array) -> Array:
    """NaN for an id that is gone."""

    def read(state: State) -> Array:
        positions, values = state.index.find(ids), np.full(ids.shape, np.nan)
        values[positions >= 0] = state.index.priorities.read(positions[positions >= 0])
        return values

    return store.run(read)


def require_priorities(ids: Array, values: Array) -> Array:
    if (gone := np.isnan(values)).any():
        raise KeyError(f"there is no step with id {ids[gone].flat[0]}")
    return values


def update(store: Store, ids: Any, fields: Mapping[str, Any]) -> int:
    with editing(store) as state:
        ids, given = checks.id_array("ids", ids), nesting.flatten(fields)
        columns = {name: _new_values(state, name, values, ids) for name, values in given.items()}
        if not columns:
            raise UsageError("update needs at least one field, as in update(ids, advantage=values)")
        positions = state.index.find(ids).ravel()
        live = np.flatnonzero(positions >= 0)[::-1]
        last = live[np.unique(positions[live], return_index=True)[1]]  # Of each repeated id.
        if len(last):
            columns = {name: np.ascontiguousarray(column[last]) for name, column in columns.items()}
            with store.changing():
                state.set_mutable(positions[last], columns)
        return len(live)


def delete(store: Store, ids: Any) -> int:
    """Ids that are gone are skipped, as a learner cannot know what eviction has taken."""
    with editing(store) as state:
        return _remove(store, state.index.find(checks.id_array("ids", ids)), by_hand=True)


def delete_episodes(store: Store, ids: Any) -> int:
    with editing(store) as state:
        ids = np.unique(checks.id_array("episode ids", ids))
        records = require_episodes(state, ids, "nothing was deleted")
        _remove(store, state.index.episode_positions(records), by_hand=True)
        return len(records)


def trim(store: Store, kept: Mapping[int, slice], ended: str | None = None) -> None:
    """Keep a slice of each of some episodes, in one commit."""
    writer = store.require_writer()
    with writer.committer.alone() if ended else nullcontext(), committing(store) as state:
        flags = ending_flags(state.schema, ended)
        ids = checks.id_array("episode ids", list(kept))
        records, index = require_episodes(state, ids, "nothing was trimmed"), state.index
        lengths = index.episodes.read(records)["live"].tolist()
        spans = [range(length)[part] for length, part in zip(lengths, kept.values(), strict=True)]
        for episode_id, length, span in zip(kept, lengths, spans, strict=True):
            if not span:
                raise UsageError(
                    f"that would leave none of the {length} steps of episode {episode_id}; "
                    "delete_episodes removes one"
                )
        if ended:  # First, as this is what a full disk stops.
            ends = np.cumsum(lengths) - lengths + [span[-1] for span in spans]
            last_ids = np.sort(index.steps.column("id", index.episode_positions(records)[ends]))
            writer.amend(last_ids, flags)
        with store.changing():
            interruptions.mark_cut(state)
            was_left_open = [each for each in kept if each in state.left_open]
            index.trim(records, spans)
            if ended:
                index.set_endings(records, index.find(last_ids), r.ENDINGS.index(ended))
            for episode_id in was_left_open:  # So that it is not taken to have gone on.
                record = index.find_episodes(np.array([episode_id]))
                state.left_open[episode_id] = int(index.episodes.read(record)["length"][0])
            state.edits += 1


def ending_flags(schema: Schema | None, ended: Any) -> dict[str, bool]:
    """What the flags hold in the last step of an episode that ends so."""
    if checks.one_of("ended", ended, (None, *r.ENDINGS[1:])) is None or schema is None:
        return {}
    names = {"terminated": schema.terminated, "truncated": schema.truncated}
    if ended != "cut" and not names[ended]:
        raise UsageError(f"ended={ended!r} needs a field {ended!r}, which this store does not have")
    either = {"done": ended != "cut"} if is_number(schema.fields.get("done")) else {}
    flags = either | {name: ending == ended for ending, name in names.items() if name}
    return {name: flag for name, flag in flags.items() if name in schema.stored}


def clear(store: Store) -> None:
    with editing(store), store.changing() as state:
        index = state.index
        index.remove(index.live_positions(), by_hand=True, cuts=index.open_streams())


def expire(population: StorePopulation, name: str, below: Any, by: str | None) -> int:
    """Spent steps are left to their checkpoint, as a model that was not saved has to get them."""
    store = population.store
    with editing(store) as state:
        limit = checks.numbers("below", below, "biuf", "a number")
        if limit.ndim or np.isnan(limit):
            raise UsageError(f"below must be one number, not {below!r}")
        if state.schema is None:
            return 0
        state.schema.select([name])
        field = state.schema.fields.get(name)
        if field is None or field.shape or not is_number(field):
            raise UsageError(f"expire needs a field with one number a step, not {name!r}")
        known = state.expiries.pop(name, None)  # It is good again only once the steps are gone.
        if known is None or known[0] is not state.schema:
            known = state.schema, Expiry(state.index, name, field.dtype)
        stale = known[1].stale(limit.item(), lambda at: store.values.read_columns([name], at)[name])
        stale = stale[population.scope.holds(stale)]
        if by is not None:
            stale = population.groups(by).whole(stale)
        count, state.expiries[name] = _remove(store, stale, by_hand=False), known
        return count


def resize(store: Store, capacity: int | None) -> None:
    with editing(store) as state:
        capacity = None if capacity is None else checks.whole("capacity", capacity)
        if capacity != state.config.capacity:
            config = replace(state.config, capacity=capacity).require_compatible()
            with store.changing():
                before = state.keeping
                state.index.fit(before._replace(capacity=capacity or len(state.index)))
                state.config = config
                if state.keeping.capacity > before.capacity:
                    state.index.counters[r.THRESHOLD] = r.NO_THRESHOLD


def editing(store: Store) -> AbstractContextManager[State]:
    """An edit checks its input in a reading block, so a refusal leaves nothing to commit."""
    store.require_writer()
    store.faults.raise_fatal()
    return store.reading()


@contextmanager
def committing(store: Store) -> Iterator[State]:
    """As `editing`, and then commit before any signal handler runs."""
    with store.faults.shield:
        with editing(store) as state:
            yield state
        store.require_writer().committer.commit()


def require_episodes(state: State, ids: Array, outcome: str) -> Array:
    """Their records."""
    records = state.index.find_episodes(ids)
    if (records < 0).any():
        raise NoSuchEpisode(f"there is no episode {ids[records < 0][0]}; {outcome}")
    return records


def _remove(store: Store, positions: Array, by_hand: bool) -> int:
    if not (positions >= 0).any():
        return 0
    with store.changing() as state:
        index = state.index
        if not by_hand:
            return index.remove(positions, by_hand)
        doomed = index.describe(np.unique(positions[positions >= 0]))
        ids, counts = np.unique(doomed.episodes, return_counts=True)
        episodes = index.episodes.read(index.find_episodes(ids))
        # An open episode that is emptied by hand ends, so that the stream's next one is whole.
        ends = (episodes["ended"] == r.OPEN) & (episodes["live"] == counts)
        is_whole = (episodes["live"] == counts).any()
        with without_new_corrections(state) if is_whole else nullcontext():
            return index.remove(positions, by_hand, episodes["stream"][ends])


def mutable_field(state: State, name: str) -> Field:
    field = state.known_fields.get(name)
    if field is None or not field.mutable:
        how = f"add_field({name!r}, dr.{field!r}, fill=fn, replace=True) writes it anew"
        if field is None:
            how = f"add_field({name!r}, dr.Field(shape, dtype, mutable=True)) adds one"
        raise SchemaError(f"field {name!r} is not a mutable field; {how}")
    return field


def _new_values(state: State, name: str, given: Any, ids: Array) -> Array:
    """One value for each id. A single value is given to all."""
    field = mutable_field(state, name)
    if is_text(field):
        values = np.array(given, object)
    else:
        values = checks.numbers(f"field {name!r}", given, "biufc", "numbers")
    if values.shape not in (field.shape, ids.shape + field.shape):
        raise SchemaError(
            f"field {name!r} needs shape {ids.shape + field.shape}, not {values.shape}"
        )
    column = np.broadcast_to(values, ids.shape + field.shape).reshape(ids.size, *field.shape)
    return cast_column(name, field, column, lenient=name == "reward")

"""Adding, filling, dropping and renaming the fields of a store that has steps.

Such a call holds the store's lock throughout, so other threads wait. A user's function may take
long, so signal handlers may run while it does.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace as with_changes
from typing import Any, NamedTuple

from diskreplay.batch import Array
from diskreplay.errors import CorruptionError, SchemaError, StorageError, UsageError
from diskreplay.sampling.reading import Fields
from diskreplay.schema import changes, facts
from diskreplay.schema.field import Field, is_lossy, require_codec
from diskreplay.schema.nesting import is_under
from diskreplay.schema.schema import Schema, usual_field
from diskreplay.storage import labels
from diskreplay.storage.catalog import Segment
from diskreplay.storage.segment import FieldRows, SegmentWriter, label_upload
from diskreplay.storage.spool import Spool
from diskreplay.store import headers
from diskreplay.store.editing import edits, tags
from diskreplay.store.editing.backfill import Backfill, Function
from diskreplay.store.state import State
from diskreplay.store.store import Store
from diskreplay.store.tags import dataset_metadata


class _NewField(NamedTuple):
    """A mutable one has `values` by place. A computed one has shards, which its segments list."""

    name: str = ""
    values: Array | None = None
    segments: Sequence[Segment] = ()
    block_sizes: dict[int, int] | None = None


def annotate(store: Store, name: str, function: Function) -> None:
    """Nothing changes until `function` has given good values for every episode."""
    if not isinstance(name, str) or not callable(function):
        raise UsageError(
            f"annotate takes a field's name and a function, not {name!r}, {function!r}"
        )
    with store.lock, ExitStack() as stack:
        with edits.editing(store) as state:
            if state.schema is None or not len(state.index):
                return None
            if state.schema.under(name):
                edits.mutable_field(state, name)
            schema, steps, spool = state.schema, Backfill(store, state, "annotate"), None
        for places, values in steps.results(name, function, None, 0):
            if name not in schema.fields:
                found = with_changes(usual_field(name, values), mutable=True)
                schema = changes.added(schema, name, found, _home_for(state, name))
            spool = spool or stack.enter_context(steps.spool(schema.fields[name]))
            spool.put(places, schema.cast_field(name, values))
        with store.changing():
            assert spool is not None and state.tail is not None
            steps.require_unchanged()
            if name in state.index.mutable:
                return steps.fill(state.index.mutable[name], spool.values)
            homes = _homes_with(store, state, schema) if state.catalog.homes else {}
            headers.require_room(state, schema, homes)
            tables = state.index.mutable_tables(schema)
            steps.fill(tables[name], spool.values)
            state.tail.follow(schema)
            state.index.adopt_mutable(tables)
            state.schema, state.catalog.homes = schema, homes
            return store.require_writer().leave_short_path()


def add_field(
    store: Store, name: str, field: Field, fill: Any, wanted: Fields, replace: bool
) -> None:
    if not isinstance(field, Field):
        raise UsageError(f"add_field takes a dr.Field, not {field!r}")
    with _changing_fields(store) as state, ExitStack() as stack:
        with store.reading():
            schema = _schema_with(store, state, changes.checked_name(name), field, fill, replace)
            headers.require_room(state, schema, _homes_with(store, state, schema))
            field, steps = schema.fields[name], Backfill(store, state, "add_field")
        if is_lossy(field) and not callable(fill):  # Its pictures must be encoded once, for good.
            extra = name in schema.successors
            fill, wanted = lambda episode: schema.filled(name, episode.size + extra), []
        if not callable(fill):
            is_blank = not any(schema.fills.get(name, b""))
            values = None if is_blank or not field.mutable else steps.filled_with(schema, name)
            return _adopt(store, schema, steps, _NewField(name, values))
        own, after = (stack.enter_context(steps.spool(field)) for _ in range(2))
        steps.compute(schema, name, fill, wanted, own, after)
        if field.mutable:
            return _adopt(store, schema, steps, _NewField(name, own.values))
        with store.reading():
            ends = blocks.ends() if (blocks := store.require_writer().blocks) else []
            sizes = dict(zip(ends, steps.block_sizes(ends, schema, name, own), strict=True))
        segments = _write_shards(store, schema, steps, name, own, after)
        with store.faults.shield:
            _adopt(store, schema, steps, _NewField(name, None, segments, sizes))
            return _relabel(store, schema, segments)


def edit_fields(
    store: Store,
    drops: list[str],
    renames: Mapping[str, str],
    constants: Mapping[str, tuple[Field, Any]],
) -> None:
    """Drop, then rename, then add constant fields that are not mutable, all in one commit."""
    with store.faults.shield, _changing_fields(store) as state:
        schema = planned(
            state.require_schema(), _used_homes(store, state), drops, renames, constants
        )
        headers.require_room(state, schema, _homes_with(store, state, schema))
        moves = _moves(state.require_schema(), drops, renames)
        _adopt(store, schema, Backfill(store, state, "the edit"), _NewField(), moves)


def _moves(schema: Schema, drops: list[str], renames: Mapping[str, str]) -> dict[str, str | None]:
    """The new name of each field that gets one, and None for each that goes."""
    names: dict[str, str | None] = {name: name for name in schema.fields}
    for old, new in [*dict.fromkeys(drops).items(), *renames.items()]:
        for first, name in names.items():
            if name and is_under(name, old):
                names[first] = new and new + name[len(old) :]
    return {old: new for old, new in names.items() if old != new}


def planned(
    schema: Schema,
    used: Mapping[str, Field],
    drops: list[str],
    renames: Mapping[str, str],
    constants: Mapping[str, tuple[Field, Any]],
) -> Schema:
    homes = set(used) | set(map(schema.home, schema.fields))
    for name in drops:
        schema = changes.dropped(schema, name)
    for old, new in renames.items():
        schema = changes.renamed(schema, old, new)
    for name, (field, fill) in constants.items():
        homes.add(home := changes.fresh_home(name, homes))
        schema = changes.added(schema, name, field, home, changes.checked_fill(name, field, fill))
    return schema


@contextmanager
def _changing_fields(store: Store) -> Iterator[State]:
    """With every step sealed, and no compaction under way."""
    writer = store.require_writer()
    store.access.refuse_inside_a_call("change the fields")
    with writer.committer.alone():
        with edits.editing(store) as state:
            if state.schema is None:
                raise UsageError(
                    "the store has no fields before its first step; pass schema= to open"
                )
            writer.seal()
        yield state


def _schema_with(
    store: Store, state: State, name: str, field: Field, fill: Any, replace: bool
) -> Schema:
    if field.compression == "auto":
        with suppress(SchemaError):  # The rule's codec does not suit it.
            field = with_changes(field, compression=state.config.compression.codec_of(name, field))
    constant = None if callable(fill) else changes.checked_fill(name, field, fill)
    constant = None if field.mutable and not any(constant or b"") else constant
    schema, home = state.require_schema(), changes.fresh_home(name, _used_homes(store, state))
    change = changes.replaced if replace and name in schema.fields else changes.added
    schema = change(schema, name, field, home, constant)
    if name in schema.predecessors:
        raise SchemaError(f"field {name!r} follows {name[5:]!r}; add that")
    require_codec(field)
    return schema


def _used_homes(store: Store, state: State) -> dict[str, Field]:
    """Until a first edit the catalog lists none, and only checkpoints know of some."""
    if state.catalog.homes:
        return state.catalog.homes
    with store.reading():
        commits = [entry["commit"] for entry in state.checkpoints.values()]
        stored = [store.log.header(number).header["schema"] for number in commits]
    schemas = [*map(Schema.from_json, filter(None, stored)), state.require_schema()]
    return {home: field for schema in schemas for home, field in schema.by_home().items()}


def _home_for(state: State, name: str) -> str:
    """Mutable fields have only derived arrays, so one that is gone leaves its home to the next."""
    current = state.require_schema().by_home()
    stored = [home for home, known in state.catalog.homes.items() if not known.mutable]
    return changes.fresh_home(name, [*stored, *current])


def _homes_with(store: Store, state: State, schema: Schema) -> dict[str, Field]:
    return _used_homes(store, state) | schema.by_home()


def _adopt(
    store: Store,
    schema: Schema,
    steps: Backfill,
    new: _NewField,
    moves: Mapping[str, str | None] | None = None,
) -> None:
    """Switch to a schema, all at once, and commit."""
    writer = store.require_writer()
    with edits.committing(store), store.changing() as state:
        steps.require_unchanged()
        restated = _described_after(state, moves) if moves else None
        homes, tables = _homes_with(store, state, schema), state.index.mutable_tables(schema)
        if new.values is not None:
            steps.fill(tables[new.name], new.values)
        state.catalog.homes = homes  # Until the switch, new shards pass for a dropped field's.
        for segment in new.segments:
            state.catalog.add(segment)
        writer.change_schema(schema, tables)
        if writer.blocks and new.block_sizes:
            writer.blocks.charge(new.block_sizes)
        if restated:
            tags.restate(state, *restated)


def _described_after(
    state: State, moves: Mapping[str, str | None]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The metadata of the store and of some episodes, as what describes a field follows it."""
    before = dataset_metadata(state)
    after = facts.following(before, moves)
    tagged = state.episode_metadata.items()
    describing = [(key, own) for key, own in tagged if type(own) is dict and "dataset" in own]
    episodes = {k: new for k, own in describing if (new := facts.following(own, moves)) is not own}
    return dict(state.metadata) if after is before else after, episodes


def _write_shards(
    store: Store, schema: Schema, steps: Backfill, name: str, own: Spool, after: Spool
) -> list[Segment]:
    """Each live segment's entry, with the new field's shards. They are listed later, together."""
    with store.changing() as state:  # So that what a kill leaves is known for what it is.
        state.catalog.homes = _homes_with(store, state, schema)
    store.require_writer().committer.commit()
    writer, home, done = SegmentWriter(store.backend, state.catalog), schema.home(name), []
    created: list[str] = []
    try:
        for number in state.live_segments():
            with store.reading():
                steps.require_unchanged()
                segment = state.catalog.segments[number]
                rows = steps.rows_of(
                    segment, schema.fields[name], own, after, name in schema.successors
                )
                done.append(
                    writer.extend(segment, FieldRows(home, schema.fields[name], rows), created)
                )
    except BaseException:
        with suppress(StorageError):
            store.backend.delete(created)
        raise
    return done


def _relabel(store: Store, schema: Schema, segments: list[Segment]) -> None:
    """So that the new shards are found even if every commit is lost."""
    for segment in segments:
        with suppress(StorageError, CorruptionError, MemoryError), store.reading() as state:
            label = labels.read(store.backend, segment.number)
            label.about["schema"] = schema.to_json()
            store.backend.replace(*label_upload(state.catalog, segment, label)[:2])

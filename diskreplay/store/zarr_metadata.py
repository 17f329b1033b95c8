"""What `close` writes so that plain zarr can read the store. We never read it back.

That is every `zarr.json`, the `_index` arrays, and the arrays of mutable fields. An array that zarr
would misread gets no `zarr.json`, so that asking for it is an error.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from diskreplay import codecs
from diskreplay.backends.backend import Backend, Upload
from diskreplay.batch import Array
from diskreplay.errors import StorageError
from diskreplay.schema.field import Field, varies
from diskreplay.schema.schema import Schema
from diskreplay.storage.array import ArraySpec, field_path, row_types
from diskreplay.storage.catalog import Segment
from diskreplay.storage.log import HEAD, Log, Note
from diskreplay.storage.shard import encode_shard
from diskreplay.store.state import State

INDEX = "_index"
# Written last, and removed first: while it exists, it describes the derived shards.
_MANIFEST = f"{INDEX}/zarr.json"
_LIVE_METADATA = f"{INDEX}/live/zarr.json"
_CHUNK_BYTES = 2**16


def mark_stale(backend: Backend) -> None:
    """Make plain zarr fail, rather than read zeros or old values."""
    if (note := Log(backend).note()) and note.is_closed:  # It would vouch for what is about to go.
        with suppress(StorageError):
            backend.replace(HEAD, [note._replace(is_closed=False).encode()])
    backend.delete([_LIVE_METADATA])


def is_current(backend: Backend, state: State) -> bool:
    with suppress(FileNotFoundError):
        due = _manifest(state, withheld_documents(state))
        return bool(backend.read(_LIVE_METADATA, 1)) and read_manifest(backend) == due
    return False


def write(backend: Backend, state: State, afresh: bool = False) -> None:
    """Bring the derived data up to the state, which is committed, and note that it is.

    Only the shards of segments that changed are written again, unless `afresh`.
    """
    if afresh or not is_current(backend, state):
        _rewrite(backend, state, afresh)
    log, note = Log(backend), Note(state.number, is_closed=True)
    if log.note() != note:
        log.leave_note(note)


def documents(state: State, withheld: list[str]) -> dict[str, bytes]:
    """Every `zarr.json` but some, by key."""
    metadata = _metadata(state)
    metadata[_MANIFEST]["attributes"] = _manifest(state, withheld)
    kept = (key for key in metadata if key not in withheld)
    return {key: json.dumps(metadata[key], indent=1).encode() for key in kept}


def withheld_documents(state: State) -> list[str]:
    """Those of the fields that lie under another's name, hold codes, or have an untold fill."""
    if (schema := state.schema) is None:
        return []
    keys = {name: _own_documents(name, field) for name, field in schema.fields.items()}
    named, withheld = set().union(*keys.values()), set()
    for name in [*schema.stored, *schema.mutable]:
        home = schema.home(name)
        own = _own_documents(home, schema.fields[name])
        is_misnamed = home != name and own & named - keys[name]
        if is_misnamed or name in schema.coded or _needs_untold_fill(state, name):
            withheld |= own
    return sorted(withheld)


def _needs_untold_fill(state: State, name: str) -> bool:
    schema = state.require_schema()
    field, fill = schema.fields[name], schema.fills.get(name, b"")
    is_blank = not fill if varies(field) else not any(fill)
    if field.mutable or is_blank or _fill_value(field, fill) is not None:
        return False
    segments = (state.catalog.segments[number] for number in state.live_segments())
    return not all(segment.holds(schema.home(name), field) for segment in segments)


def _rewrite(backend: Backend, state: State, afresh: bool) -> None:
    old, specs = read_manifest(backend), derived_specs(state)
    same_rows = set() if afresh else _unchanged_segments(state, old)
    same_values = same_rows & _unedited_segments(state, old)
    mark_stale(backend)
    _remove_arrays(backend, old.get("mutable"), [*specs.values(), *stored_specs(state)])
    withheld = withheld_documents(state)
    backend.delete([_MANIFEST, *_dropped_documents(state), *withheld])
    live = state.live_segments()
    due: dict[int, list[str]] = {number: [] for number in live}
    for name, spec in specs.items():
        present = shard_keys(backend, spec.path)
        backend.delete(present - {spec.key(number) for number in live})
        written = same_values if name in state.index.mutable else same_rows
        for number in live if spec.row_bytes else ():
            if number not in written or spec.key(number) not in present:
                due[number].append(name)
    texts = {key: Upload(key, [text]) for key, text in documents(state, withheld).items()}
    last = [[texts.pop(key)] for key in (_LIVE_METADATA, _MANIFEST)]
    backend.replace_all(_shards(state, specs, due), texts.values(), *last)


def _unchanged_segments(state: State, manifest: dict[str, Any]) -> set[int]:
    """Those with the live steps that they had at a manifest.

    Steps only ever leave a segment, so the count tells. Across a rewind, only a full one does.
    """
    before = manifest["live"] if isinstance(manifest.get("live"), dict) else {}
    is_rewound = manifest.get("lineage") != state.lineage
    return {
        number
        for number, count in state.live_segments().items()
        if before.get(str(number)) == count
        and not (is_rewound and count < state.catalog.segments[number].steps)
    }


def _unedited_segments(state: State, manifest: dict[str, Any]) -> set[int]:
    """Those whose mutable values are known to be as they were at a manifest."""
    version, live = (manifest.get("lineage"), manifest.get("edits")), set(state.live_segments())
    if version == (state.lineage, state.edits):
        return live
    if state.touched and version == state.touched[:2]:
        return live - state.touched.segments
    return set()


def derived_specs(state: State) -> dict[str, ArraySpec]:
    """The derived arrays: those of mutable fields by name, and the index's as "/id" and so on."""
    rows = state.catalog.segment_rows or 1
    chunk = min(rows, 2**13)
    columns = {"live": "bool", "id": "int64", "episode": "int64"}
    specs = {
        f"/{name}": ArraySpec(f"{INDEX}/{name}", dtype, (), codecs.BLOSC, chunk, rows)
        for name, dtype in columns.items()
    }
    for name, table in state.index.mutable.items():
        schema = state.require_schema()
        codec = codecs.for_field(schema.fields[name].compression)
        fitting = 1 << max(_CHUNK_BYTES // max(table.record_bytes, 1), 1).bit_length() - 1
        form = table.data.dtype.name, table.data.shape[1:]
        specs[name] = ArraySpec(
            field_path(schema.home(name)), *form, codec, min(fitting, rows), rows
        )
    return specs


def stored_specs(state: State) -> list[ArraySpec]:
    """The arrays of the other fields. One that was never sealed has no layout, and no rows."""
    types: dict[str, tuple[str, tuple[int, ...]]] = {}
    for home, field in state.schema.by_home().items() if state.schema else ():
        types |= {} if field.mutable else row_types(home, field)
    specs = state.catalog.specs
    return [specs.get(path) or ArraySpec(path, *types[path], codecs.RAW, 1, 1) for path in types]


def derived_rows(state: State, names: list[str], segment: Segment) -> Iterator[Array]:
    """One segment's rows of some derived arrays. Rows that are not steps hold zeros."""
    positions = state.segment_positions(segment)
    steps, mutable = state.index.describe(positions), state.index.mutable
    places = steps.refs >> 1 & state.catalog.segment_rows - 1
    own = {"/live": steps.ids >= 0, "/id": steps.ids, "/episode": steps.episodes}
    for name in names:
        values = mutable[name].read(positions) if name in mutable else own[name]
        rows = np.zeros((segment.rows, *values.shape[1:]), values.dtype)
        rows[places] = values
        yield rows


def _manifest(state: State, withheld: list[str]) -> dict[str, Any]:
    return {
        "lineage": state.lineage,
        "edits": state.edits,
        "mutable": [state.require_schema().home(name) for name in state.index.mutable],
        "arrays": hashlib.sha256(json.dumps(_metadata(state), sort_keys=True).encode()).hexdigest(),
        "live": {str(number): live for number, live in state.live_segments().items()},
    } | ({"withheld": withheld} if withheld else {})


def read_manifest(backend: Backend) -> dict[str, Any]:
    with suppress(FileNotFoundError, ValueError, LookupError, TypeError, RecursionError):
        return dict(json.loads(backend.read(_MANIFEST, 2**26))["attributes"])
    return {}


def _shards(
    state: State, specs: dict[str, ArraySpec], due: dict[int, list[str]]
) -> Iterator[Upload]:
    for number, names in due.items():
        arrays = derived_rows(state, names, state.catalog.segments[number]) if names else ()
        for name, rows in zip(names, arrays, strict=True):
            yield Upload(specs[name].key(number), encode_shard(specs[name], rows)[0])
        state.index.shed()


def shard_keys(backend: Backend, path: str) -> set[str]:
    pattern = re.compile(re.escape(path) + r"/c(\.[0-9]+)+")
    return set(filter(pattern.fullmatch, backend.list(path)))


def _remove_arrays(backend: Backend, names: Any, specs: list[ArraySpec]) -> None:
    """Remove mutable fields that a rewind has taken away. No checksum vouches for their names."""
    paths = (
        {field_path(name) for name in names if type(name) is str} if type(names) is list else set()
    )
    for path in paths - {spec.path for spec in specs}:
        if all(0 < len(part) <= 255 for part in path.split("/")):
            backend.delete([f"{path}/zarr.json", *shard_keys(backend, path)])


def _metadata(state: State) -> dict[str, dict[str, Any]]:
    segments = [state.catalog.segments[number] for number in state.live_segments()]
    rows = segments[-1].number * state.catalog.segment_rows + segments[-1].rows if segments else 0
    about: dict[str, Any] = {
        "format": state.format,
        "schema": state.schema and state.schema.to_json(),
    }
    homes = state.schema.homes if state.schema else {}
    about |= {"paths": {name: field_path(home) for name, home in homes.items()}} if homes else {}
    fills = _fill_values(state.schema) if state.schema else {}
    fields = state.schema.fields if state.schema else {}
    values = {f"{field_path(homes.get(n, n))}/values" for n in fields if varies(fields[n])}
    documents = {"zarr.json": _group({"diskreplay": about}), "_log/zarr.json": _group({})}
    for spec in [*derived_specs(state).values(), *stored_specs(state)]:
        parts, count = spec.path.split("/"), rows
        if spec.path in state.catalog.next_shard:  # The values of a ragged field.
            ends = (
                shard.number + 1 for each in segments for shard in each.shards.get(spec.path, ())
            )
            count = max(ends, default=0) * spec.shard_rows
        documents[f"{spec.path}/zarr.json"] = document = spec.zarr_metadata(count)
        document |= fills.get(spec.path, {})
        if state.format > 1:  # xarray needs these. Format 1 is checked against files without them.
            others = (f"{parts[-1]}_dim{axis + 1}" for axis in range(len(spec.shape)))
            document["dimension_names"] = ["value" if spec.path in values else "row", *others]
        for depth in range(1, len(parts)):
            documents["/".join([*parts[:depth], "zarr.json"])] = _group({})
    return documents


def _fill_values(schema: Schema) -> dict[str, dict[str, Any]]:
    """By path."""
    stored = (name for name in schema.fills if name in schema.stored)
    values = {name: _fill_value(schema.fields[name], schema.fills[name]) for name in stored}
    return {
        field_path(schema.home(name)): {"fill_value": value}
        for name, value in values.items()
        if value is not None
    }


def _fill_value(field: Field, fill: bytes) -> Any:
    """None unless the fill is one real number."""
    if varies(field) or field.dtype.kind == "c":
        return None
    values = np.unique(np.frombuffer(fill, field.dtype)).tolist()
    if len(values) != 1:
        return None
    return values[0] if np.isfinite(values[0]) else json.dumps(values[0])


def _dropped_documents(state: State) -> list[str]:
    """Those of the arrays of fields that are gone. Their shards go with their segments."""
    gone = state.dropped_fields().items()
    return sorted(key for home, field in gone for key in _own_documents(home, field))


def _own_documents(home: str, field: Field) -> set[str]:
    return {f"{path}/zarr.json" for path in [field_path(home), *row_types(home, field)]}


def _group(attributes: dict[str, Any]) -> dict[str, Any]:
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes}

"""What a store holds, from its newest commit's header. It does not load the index."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from diskreplay.backends.backend import COMMITS, FOLDER, Backend
from diskreplay.backends.registry import open_backend
from diskreplay.errors import CorruptionError, LockedError, UsageError
from diskreplay.schema.field import Field, field_to_json, item_bytes, varies
from diskreplay.schema.schema import Schema, fields_from_json
from diskreplay.storage.array import row_types
from diskreplay.storage.commit import Commit
from diskreplay.storage.ledger import Ledger
from diskreplay.storage.log import Log
from diskreplay.storage.pages import Shelf
from diskreplay.store.checkpoints import known_checkpoint

_AT_ONCE = 8
_OPTIONAL_SETTINGS = "max_bytes", "own_sampler", "acknowledge"


def describe(url: str, checkpoint: str | None = None) -> dict[str, Any]:
    """The size, the writer and the list of checkpoints are always those of the present."""
    backend = open_backend(url)
    commit = _newest_commit(backend)
    try:
        if (steps := commit.header["checkpoints"]) is None or checkpoint is not None:
            entries = Log(backend).at_newest(lambda number: _checkpoints(backend, number))
            steps = {name: entry["steps"] for name, entry in entries.items()}
        if checkpoint is not None:
            commit = Log(backend).header(entries[known_checkpoint(entries, checkpoint)]["commit"])
        report = _report(commit.header)
        report["checkpoints"] = {name: {"steps": int(n)} for name, n in steps.items()}
    except UsageError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        raise commit.damaged(f"its header makes no sense ({error!r})") from error
    size = sum(backend.list().values())
    return {"url": backend.url, **report, "bytes": size, "writer": backend.writer()}


def describe_all(urls: Sequence[str], checkpoint: str | None = None) -> dict[str, Any]:
    """Totals, the fields that every store with any has alike, and each store's own report."""
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        stores = list(pool.map(lambda url: describe(url, checkpoint), urls))
    layouts = [
        {name: {key: about[key] for key in ("shape", "dtype")} for name, about in fields.items()}
        for store in stores
        if (fields := store["fields"])
    ]
    shared = {
        name: about
        for name, about in (layouts[0].items() if layouts else ())
        if all(layout.get(name) == about for layout in layouts)
    }
    totals = {key: sum(store[key] for store in stores) for key in ("steps", "episodes", "bytes")}
    return {**totals, "fields": shared, "stores": stores}


def is_store_folder(path: Path) -> bool:
    return (path / FOLDER).is_dir()


def require_store(url: str) -> None:
    _newest_commit(open_backend(url))


def require_no_writer(url: str, storage_options: Mapping[str, Any] | None = None) -> str:
    """Returns the newest commit's digest. Unlike opening, this never creates a store."""
    backend = open_backend(url, storage_options)
    digest = _newest_commit(backend).digest
    if writer := backend.writer():
        raise LockedError(f"{backend.url} has a writer ({writer}); try again once it has closed")
    return digest


def dead_writer_seconds() -> float:
    """How long a writer that was killed may still count as the store's writer."""
    from diskreplay.backends.remote.lease import lease_seconds  # Local stores need no fsspec.

    return lease_seconds()


def _newest_commit(backend: Backend) -> Commit:
    """Its header alone. Refuses a place that holds no store."""
    log = Log(backend)
    try:
        return log.at_newest(log.header)
    except UsageError:
        has_data = bool(backend.list(FOLDER)) and not backend.is_empty(but=FOLDER)
        if has_data and log.newest() is None:  # A writer may have only just created it.
            raise CorruptionError(f"the commits in {backend.url}/{COMMITS} are missing") from None
        raise


def _checkpoints(backend: Backend, number: int) -> dict[str, Any]:
    """From the ledger, oldest first. A store may have too many to name in each header."""
    log = Log(backend)
    header = log.header(number).header
    ledger = Ledger("checkpoints", Shelf(backend, header.get("pages")), is_numbered=False)
    for commit in log.read(header["base"], number):
        ledger.apply(commit)
    return dict(sorted(ledger.items(), key=lambda pair: pair[1]["commit"]))


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


def _report(header: dict[str, Any]) -> dict[str, Any]:
    counts, config = header["index"]["counters"], header["config"]
    schema = header["schema"] and Schema.from_json(header["schema"])
    fields = schema.fields if schema else fields_from_json(config["declared"])
    return {
        "steps": int(counts["live"]),
        "episodes": int(counts["live_episodes"]),
        "fields": {name: _field_report(header, schema, name, f) for name, f in fields.items()},
        **{key: config[key] for key in ("capacity", "eviction", "sampler", "max_uses")},
        **{key: config[key] for key in _OPTIONAL_SETTINGS if key in config},
        **{key: int(counts[key]) for key in ("added", "evicted", "deleted", "sampled")},
        "streams": int(header["index"]["tables"]["streams"]),
        "commit": header["number"],
        "committed_at": timestamp(header["time"]),
        "is_sealed": not header["tail_half"] or header["unsealed_from"] >= counts["next_id"],
        "format": header["format"],
    }


def _field_report(
    header: dict[str, Any], schema: Schema | None, name: str, field: Field
) -> dict[str, Any]:
    """`bytes` counts shards, so not the steps that are still in a commit, nor mutable fields."""
    twin = schema.predecessors.get(name) if schema else None
    paths = (
        []
        if twin or field.mutable
        else list(row_types(schema.home(name) if schema else name, field))
    )
    layout = header["layout"]["arrays"].get(paths[-1]) if paths else None
    steps = header["index"]["counters"]["live"]
    about = field_to_json(field)
    codec = layout[0] if layout else about["compression"]
    return about | {
        "compression": codec["name"] if isinstance(codec, dict) else codec,
        "bytes": sum(header["stored_bytes"].get(path, 0) for path in paths),
        "raw_bytes": None if varies(field) else steps * item_bytes(field),
        "stored_with": twin,
    }

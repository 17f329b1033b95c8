"""RLlib's offline data: JSON batches or steps, and Parquet steps or episodes."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError, concerning
from diskreplay.formats.containers import arrow, pickles
from diskreplay.formats.containers.folders import files_in
from diskreplay.formats.containers.text import json_records, open_text, plain, text_column
from diskreplay.formats.exporting import layout
from diskreplay.formats.job import Job
from diskreplay.formats.names import SPELLINGS, usual_names, way_without
from diskreplay.formats.recording import (
    FLAGS,
    Columns,
    Recording,
    as_flags,
    chosen,
    ending_flags,
    flattened,
    split_observations,
)
from diskreplay.formats.rows import Pieces
from diskreplay.schema.schema import common_length

_PATTERNS = ("*.json", "*.jsonl", "*.JSON", "*.JSONL", "*.parquet")
_IDENTITY = ("eps_id", "agent_index", "agent_id", "module_id")
# Each agent's part of each episode is an episode here.
Key = tuple[tuple[str, Any], ...]
Piece = tuple[Key, Columns]


def matches(path: Path) -> bool:
    if path.is_dir() and any(f.is_dir() for f in path.glob("[!._]*") if f.name[:4] != "run-"):
        return False
    if not (files := _files(path)):
        return False
    if arrow.is_parquet(files[0]):
        schema = arrow.schema_of(files[0])
        is_ours = layout.MANIFEST.encode() in (schema.metadata or {})
        return not is_ours and ({"eps_id", "obs"} <= set(schema.names) or _is_packed(schema))
    if files[0].suffix.lower() not in (".json", ".jsonl"):
        return False
    with open_text(files[0]) as text:
        start = text.read(2**22)
    return any(
        f'"{key}"' in start for key in ("eps_id", "new_obs", "SampleBatch", "MultiAgentBatch")
    )


def read(path: Path, job: Job) -> Iterator[Recording]:
    """Episodes run on across lines and files, and may take turns, so the open ones are held."""
    waiting: dict[Key, Pieces] = defaultdict(Pieces)
    for file in _files(path):
        for key, piece in (_parquet_pieces if arrow.is_parquet(file) else _json_pieces)(file, job):
            waiting[key].add(piece)
            if any(piece[flag][-1] for flag in FLAGS):
                yield _joined(key, waiting.pop(key), job)
    job.count("episodes that stop before their end", len(waiting))
    for key in list(waiting):
        yield _joined(key, waiting.pop(key), job)


def _files(path: Path) -> list[Path]:
    return [path] if path.is_file() else files_in(path, *_PATTERNS, "run-*/*.parquet")


def _is_packed(schema: Any) -> bool:
    return len(schema) == 1 and str(schema[0].type) in ("binary", "large_binary")


def _json_pieces(path: Path, job: Job) -> Iterator[Piece]:
    for where, record in json_records(path):
        kind = record.pop("type", None)
        batches = record["policy_batches"] if kind == "MultiAgentBatch" else {None: record}
        for policy, batch in batches.items():
            is_step = kind is None and not isinstance(batch.get("rewards"), list)
            batch = {key: [value] if is_step else value for key, value in batch.items()}
            batch.pop("type", None)
            with concerning(where.rstrip(",")):
                yield from _pieces(batch, {} if policy is None else {"policy": policy}, job)


def _parquet_pieces(path: Path, job: Job) -> Iterator[Piece]:
    for batch in arrow.batches([path]):
        with concerning(str(path)):
            if _is_packed(batch.schema):
                for content in batch.column(0).to_pylist():
                    yield from _packed_episode(pickles.unpack_msgpack(content), job)
            else:
                yield from _pieces({name: batch[name] for name in batch.schema.names}, {}, job)


def _pieces(batch: dict[str, Any], identity: dict[str, Any], job: Job) -> Iterator[Piece]:
    """A batch, cut wherever an episode ends or another takes its turn."""
    if missing := [name for name in ("obs", "actions") if name not in batch]:
        raise UsageError(f"there is no column {missing[0]!r}")
    labels = {name: _listed(batch.pop(name)) for name in _IDENTITY if name in batch}
    infos = _listed(batch.pop("infos", []))
    names = usual_names(batch)
    for key in [key for key, values in batch.items() if _is_remark(names[key], values)]:
        if job.choose(key, names[key]):
            job.note(f"{key!r} is left out: it does not have a row a step")
        del batch[key]
    columns: Columns = {}
    for key, values in batch.items():
        if names[key] in FLAGS:
            columns |= _arrays(names[key], values)
        elif job.choose(key, names[key]):
            columns |= _fields(key, names[key], _arrays(names[key], values), job)
    count = common_length(columns | labels)
    columns |= _flags(columns, infos, count, job)
    keys = [(*identity.items(), *((k, v[row]) for k, v in labels.items())) for row in range(count)]
    ended = np.cumsum(np.append(False, (columns["terminated"] | columns["truncated"])[:-1]))
    for (key, _), group in groupby(range(count), lambda row: (keys[row], ended[row])):
        rows = list(group)
        yield key, {name: values[rows] for name, values in columns.items()}


def _is_remark(name: str, values: Any) -> bool:
    is_single = isinstance(values, str | int | float | None) and not pickles.is_packed(values)
    return is_single and name not in SPELLINGS


def _fields(key: str, usual: str, parts: Columns, job: Job) -> Columns:
    """The wanted parts of the column `key`, by their field."""
    fields = {job.choose(key + name.removeprefix(usual), name): v for name, v in parts.items()}
    return {name: values for name, values in fields.items() if name}


def _flags(columns: Columns, infos: list[Any], count: int, job: Job) -> Columns:
    """Old data has only `dones`. Gym's time limit then shows in the infos, if at all."""
    flags = {name: as_flags(name, columns.get(name, np.zeros(count))) for name in FLAGS}
    _note_infos(infos, job)
    if "truncated" not in columns:
        job.note(
            "there is no truncateds column, so an ending counts as terminated "
            "unless its infos say TimeLimit.truncated"
        )
        if len(infos) == count:
            marks = [isinstance(info, dict) and info.get("TimeLimit.truncated") for info in infos]
            flags["truncated"] = flags["terminated"] & np.array(marks, bool)
            flags["terminated"] = flags["terminated"] & ~flags["truncated"]
    return flags


def _note_infos(infos: Any, job: Job) -> None:
    if job.choose("infos", "info") and any(infos or ()):
        job.note("'infos' is left out: its keys can change from step to step")


def _listed(values: Any) -> list[Any]:
    if pickles.is_packed(values):
        values = pickles.unpack("a column", values)
    return values.to_pylist() if hasattr(values, "to_pylist") else plain(list(values))


def _arrays(name: str, values: Any) -> Columns:
    """A column by path. It may be packed whole, or row by row, and be nested either way round."""
    if hasattr(values, "to_pylist"):
        parts = {k: arrow.to_numpy(k, v) for k, v in arrow.leaves(name, values).items()}
        return {k: v for key, part in parts.items() for k, v in _arrays(key, part).items()}
    if pickles.is_packed(values):
        values = pickles.unpack(name, values)
    if isinstance(values, dict | tuple):
        parts = flattened(values, name)
        return {k: v for key, part in parts.items() for k, v in _arrays(key, part).items()}
    if isinstance(values, np.ndarray) and values.dtype != object and values.ndim:
        return {name: values}
    if not isinstance(values, list | np.ndarray):
        raise UsageError(f"{name!r} is not a list{way_without(name)}")
    rows = [flattened(pickles.unpack(name, v) if pickles.is_packed(v) else v, name) for v in values]
    if any(row.keys() != rows[0].keys() for row in rows):
        raise UsageError(f"the rows of {name!r} differ in their parts{way_without(name)}")
    return {key: _stacked(key, [row[key] for row in rows]) for key in (rows[0] if rows else [name])}


def _stacked(name: str, rows: list[Any]) -> Array:
    if rows and all(isinstance(row, str) for row in rows):
        return text_column(rows)
    with suppress(ValueError):
        if (values := np.asarray(rows)).dtype.kind in "biuf":
            return values
    raise UsageError(
        f"{name!r} has missing values, or is not numbers of one shape{way_without(name)}"
    )


def _packed_episode(state: dict[str, Any], job: Job) -> Iterator[Piece]:
    """The state of a `SingleAgentEpisode`, which may be one chunk of an episode."""
    if not (length := state["t"] - state["t_started"]):
        return
    columns: Columns = {}
    buffers = {"obs": state["observations"], "action": state["actions"], "reward": state["rewards"]}
    for top, buffer in (buffers | (state.get("extra_model_outputs") or {})).items():
        if not job.choose(top, top):
            continue
        data = buffer["data"] if isinstance(buffer, dict) and "lookback" in buffer else buffer
        is_batched = isinstance(buffer, dict) and buffer.get("finalized")
        parts = _arrays(top, _tuples(data) if is_batched else [_tuples(row) for row in data])
        for name, rows in _fields(top, top, parts, job).items():
            rows = rows[buffer["lookback"] :] if data is not buffer else rows
            if len(rows) != length + (top == "obs"):
                label, due = state["id_"], length + (top == "obs")
                job.incomplete(
                    f"episode {label} has {len(rows)} rows of {name!r} where {due} are due"
                )
                return
            columns |= split_observations(name, rows) if top == "obs" else {name: rows}
    infos = state.get("infos")
    _note_infos(infos["data"] if isinstance(infos, dict) else infos, job)
    key = (("eps_id", state["id_"]), *((name, state.get(name)) for name in _IDENTITY[2:]))
    yield key, columns | ending_flags(length, state["is_terminated"], state["is_truncated"])


def _tuples(node: Any) -> Any:
    """msgpack turns tuples into lists. A list that holds arrays was a tuple."""
    if isinstance(node, dict):
        return {key: _tuples(part) for key, part in node.items()}
    if isinstance(node, list) and any(isinstance(part, np.ndarray | dict) for part in node):
        return tuple(map(_tuples, node))
    return node


def _joined(key: Key, pieces: Pieces, job: Job) -> Recording:
    metadata = {name: value for name, value in key if value is not None}
    label = f"episode {metadata.get('eps_id', job.done)}"
    if odd := pieces.uneven():
        name = min(odd)
        raise UsageError(f"only part of {label} has {name!r}{way_without(name)}")
    columns = pieces.columns()
    flags = chosen({name: columns.pop(name) for name in FLAGS}, job)
    return Recording(label, columns | flags, metadata)

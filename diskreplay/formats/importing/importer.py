"""From any reader's episodes into a store."""

import math
import os
import warnings
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from diskreplay import transaction
from diskreplay.base import checks
from diskreplay.buffer import Buffer
from diskreplay.codecs.settings import Compression, Jpeg, in_full, is_lossy, is_picture
from diskreplay.errors import SchemaError, UsageError
from diskreplay.formats import names, registry, remote
from diskreplay.formats.importing import forecast, lfs
from diskreplay.formats.importing.alignment import Alignment
from diskreplay.formats.importing.description import Description
from diskreplay.formats.job import Job, Progress, Report
from diskreplay.formats.recording import (
    FLAGS,
    Recording,
    as_flags,
    breaks,
    nested,
    with_next_obs,
)
from diskreplay.formats.rows import Rows, from_rgb
from diskreplay.schema.compression import Rules
from diskreplay.schema.field import Field, is_text, varies

_STREAM = "import"
_TABLES = ("hdf5", "npz", "parquet", "csv")
# In these, a field may turn up only in a later episode.
_UNEVEN = ("minari", "robomimic", "rllib", "npz", "hdf5")
# Each step is written once and never read, so a larger cache would only fill.
_CACHE = "128MB"
_SAMPLE_BYTES = 2**28


class _Block(NamedTuple):
    """Consecutive steps of one episode, in memory."""

    steps: Recording
    is_first: bool


class _Target(NamedTuple):
    """Where steps go.

    Attributes:
        settings: the `schema` and `compression` that would make another store like it.
        room: the steps that fit without eviction.
        budget: the bytes after which steps are only counted.
        known: the store whose facts the dataset's join, which in a dry run is not `buffer`.
    """

    buffer: Buffer
    settings: dict[str, Any]
    room: float
    budget: float
    known: Buffer

    def codec_for(self, picture: str) -> Compression:
        if (field := self.buffer.schema.get(picture)) and field.compression != "auto":
            return field.compression
        return Rules.checked(self.settings["compression"]).codec_for(picture, True)


def import_dataset(
    source: str | os.PathLike[str],
    store: str | os.PathLike[str],
    format: str | None = None,
    *,
    exclude: Iterable[str] | str = (),
    map: Mapping[str, str] | None = None,
    complete_only: bool = False,
    derive_next_obs: bool = False,
    episode_length: int | None = None,
    ends_at: Iterable[str] | str = (),
    last_row: str | None = None,
    observed: str | None = None,
    bgr: bool = False,
    compression: Compression | Mapping[str, Compression] = None,
    evict: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
    storage_options: Mapping[str, Any] | None = None,
    source_options: Mapping[str, Any] | None = None,
) -> Report:
    """Adds a dataset's episodes to a new or existing store.

    The import is one commit, so if it fails, no episode is added. The report's notes list what was
    left out, repaired or assumed. The most serious ones, such as that the dataset has no action,
    are also raised as warnings before the commit.

    Args:
        source: the path or fsspec URL of a file, a folder, or a folder with one dataset under it.
        store: the path or fsspec URL of the store.
        format: "minari", "lerobot", "rlds", "zarr", "dreamer", "robomimic", "hdf5", "npz", "rllib",
            "parquet" or "csv". By default it is detected.
        exclude: fields to leave out, by their name in the source or in the store.
        map: renames columns or groups of the source, as in `{"command": "action"}`.
        complete_only: skips episodes that lack some data, instead of refusing the dataset.
        derive_next_obs: takes `next_obs` from the following step, if the source has none. A
            terminal step repeats its observation, and the last step of any other episode is
            dropped.
        episode_length: the time limit at which a flat table's episodes are truncated. Arrays of
            shape `[episodes, episode_length, ...]` are then read as one episode a row.
        ends_at: the columns of a flat table that are true on the last step of an episode.
        last_row: whether the last row of an RLDS episode is a "step" or only an "observation".
        observed: whether a row's observation was seen "before" that row's action or "after" it.
        bgr: swaps red and blue in the encoded images of an HDF5, npz or Parquet file.
        compression: the codecs of a new store, as in `dr.open`. By default nothing is lossy.
        evict: lets the import pass an existing store's capacity, so that steps are evicted.
        dry_run: reads the whole dataset and reports on it, but changes nothing.
        progress: called with the number of episodes read and their total, which may be None.
        storage_options: fsspec's options for the store.
        source_options: fsspec's options for the source.

    Returns: a `Report` of what was imported.

    Raises: `UsageError` if the source is missing, damaged or ambiguous, or does not fit the store's
    capacity, with the option that settles it if there is one; `SchemaError` if its fields differ
    from the store's or between episodes; `LockedError` if the store has a writer; `StorageError` if
    a download or a write fails.
    """
    job = Job(
        exclude=names.listed("exclude", exclude),
        derive_next_obs=derive_next_obs,
        progress=progress,
        complete_only=complete_only,
        ends_at=names.listed("ends_at", ends_at),
        last_row=checks.one_of("last_row", last_row, ("step", "observation", None)),
        map=names.checked_map(map),
        observed=checks.one_of("observed", observed, ("before", "after", None)),
        bgr=bgr,
        evict=evict,
        dry_run=dry_run,
    )
    if episode_length is not None:
        job.episode_length = checks.whole("episode_length", episode_length)
    Rules.checked(compression)
    format = None if format is None else registry.format_name(format, registry.READERS)
    with remote.fetched(source, source_options, job) as path, lfs.explained(path, job):
        path, format = registry.locate(path, format)
        _require_options_apply(format, job)
        with closing(_episodes(path, format, job)) as episodes:
            first = _first(episodes, path, format, job)
            settings = {"schema": _declared(first, compression, job), "compression": compression}
            with _opened(store, settings, storage_options, job) as target:
                blocks = _blocks(chain([first], episodes), path, format, target, job)
                schema = _add_all(blocks, target, job)
                size = forecast.size_at(target.buffer, job.steps) if dry_run else None
    types = {name: _described(schema[name]) for name in first.columns}
    return replace(job.report(format, list(types)), types=types, bytes=size)


def _require_options_apply(format: str, job: Job) -> None:
    if (job.episode_length or job.ends_at) and format not in _TABLES:
        raise UsageError(
            f"--episode-length and --ends-at are for flat tables, and this is {format}"
        )
    if job.last_row and format != "rlds":
        raise UsageError(f"--last-row is for RLDS, and this is {format}")
    if job.bgr and format not in (*_TABLES, "robomimic"):
        raise UsageError(f"--bgr is for HDF5, npz and Parquet, and this is {format}")


def _episodes(path: Path, format: str, job: Job) -> Generator[Recording, None, None]:
    reader = registry.READERS[format].read(path, job)
    job.is_aligned, aligned = format not in _TABLES, Alignment(job)
    with registry.blamed_on(path, format), closing(reader):
        for episode in reader:
            if format not in _UNEVEN:
                job.require_options_matched()
            job.require_map_matched()
            job.advance()
            if not len(episode) or not len(episode := aligned(episode)):
                job.count("episodes without a step, left out")
            elif len(episode := _tidied(episode, job)):
                yield episode
    if job.done:
        job.require_options_matched()


def _first(episodes: Iterator[Recording], path: Path, format: str, job: Job) -> Recording:
    if (first := next(episodes, None)) is None:
        notes = "".join(f"; {note}" for note in job.notes()[:4])
        raise UsageError(f"{path} holds no episode to import as {format}{notes}")
    if not job.declared:
        _doubt_fields(first, job)
    return first


def _doubt_fields(first: Recording, job: Job) -> None:
    if not first.under("action"):
        others = [name for name in first.columns if names.top(name) not in names.SPELLINGS]
        way = f"; if one of {', '.join(others[:12])} is the action, pass --map NAME=action"
        job.warn("the store will have no action" + way * bool(others))
    if not first.under("obs"):
        job.note("no field is an observation; --map NAME=obs/NAME makes one of a column")
    for name in first.columns.keys() & {"obs", "action"}:
        if isinstance(np.asarray(first.columns[name][:1])[0], str):
            job.note(f"{name} is text, not numbers")
    if "reward" in first.columns and (size := first.columns["reward"][:1].size) > 1:
        job.warn(
            f"a row has {size:,} rewards. It is taken as one step, which is wrong if it is a whole "
            "episode or a step of several environments"
        )


def _tidied(episode: Recording, job: Job) -> Recording:
    _conform(episode, job.declared)
    for name in FLAGS if "terminated" in episode.columns else ("done", *FLAGS):
        if name in episode.columns:
            flags = episode.columns[name] = as_flags(name, np.asarray(episode.columns[name]))
            job.count(f"{name} flags before an episode's last step, cleared", flags[:-1].sum())
            flags[:-1] = False
    if job.derive_next_obs:
        return with_next_obs(episode, job)
    if episode.under("obs") and not episode.under("next_obs"):
        job.note("there are no final observations, so no next_obs; see --derive-next-obs")
    return episode


def _conform(episode: Recording, declared: Mapping[str, Field]) -> None:
    """Undo what formats do to shapes and types."""
    columns, length = episode.columns, len(episode)
    for name, column in columns.items():
        if isinstance(column, Rows) and column.dtype == object:  # Blocks cannot tell its size.
            columns[name] = np.asarray(column)
        elif name in declared and not varies(declared[name]):
            columns[name] = _shaped(column, declared[name].shape)
        elif name == "reward" and column.shape[1:] == (1,):
            columns[name] = column.reshape(length)
    for name in episode.under("obs"):
        after: Any = columns.get(f"next_{name}", columns[name])
        if after.dtype != columns[name].dtype:
            wider = np.promote_types(after.dtype, columns[name].dtype)
            columns[name] = columns[name].astype(wider)
            columns[f"next_{name}"] = after.astype(wider)


def _shaped(column: Any, shape: tuple[Any, ...]) -> Any:
    """LeRobot holds every picture as RGB, with its channels last."""
    is_rgb = column.ndim == 4 and column.shape[3] == 3
    if is_rgb and is_picture(shape) and column.shape[1:] != shape:
        return from_rgb(column, shape)
    return column.reshape(len(column), *shape)


def _declared(first: Recording, compression: Any, job: Job) -> dict[str, Field] | None:
    """The fields that an export lists, and those whose JPEGs would not show their whole shape."""
    fields = {name: Field(first.columns[name].shape[1:], np.uint8) for name in first.jpegs()}
    for name in job.declared.keys() & first.columns.keys():
        field = job.declared[name]
        fields[name] = replace(field, compression="auto") if compression else field
    return {name: fields[name] for name in first.columns if name in fields} or None


@contextmanager
def _opened(store: Any, settings: dict[str, Any], options: Any, job: Job) -> Iterator[_Target]:
    """The store, or for a dry run, a temporary one like it."""
    if not job.dry_run:
        with transaction.adding(store, settings, options, _CACHE) as buffer:
            yield _Target(buffer, _like(buffer, settings), _room(buffer), math.inf, buffer)
        return
    with transaction.existing(store, settings["compression"], options) as known:
        settings = settings if known is None else _like(known, settings)
        room = math.inf if known is None else _room(known)
        with forecast.trial_store(settings, _CACHE) as trial:
            yield _Target(trial, settings, room, _SAMPLE_BYTES, trial if known is None else known)


def _like(buffer: Buffer, settings: dict[str, Any]) -> dict[str, Any]:
    return {"schema": dict(buffer.schema), "compression": None} if len(buffer) else settings


def _room(buffer: Buffer) -> float:
    return math.inf if buffer.capacity is None else buffer.capacity - len(buffer)


def _blocks(
    episodes: Iterable[Recording], path: Path, format: str, target: _Target, job: Job
) -> Iterator[_Block]:
    """Another episode begins wherever `next_obs` is not the following `obs`."""
    with registry.blamed_on(path, format):
        for episode in episodes:
            before = None
            for block in episode.blocks(_passed_through(episode, target)):
                cuts = breaks(block, before)
                job.count("cuts made where next_obs is not the following obs", len(cuts))
                starts = {*cuts, 0} if before is None else set(cuts)
                for start, stop in pairwise(sorted({0, *cuts, len(block)})):
                    yield _Block(block.part(start, stop), start in starts)
                before = block


def _passed_through(episode: Recording, target: _Target) -> list[str]:
    """The columns whose JPEGs the store keeps as they are."""
    return [name for name in episode.jpegs() if isinstance(in_full(target.codec_for(name)), Jpeg)]


def _add_all(blocks: Iterable[_Block], target: _Target, job: Job) -> Mapping[str, Field]:
    """Returns the store's fields."""
    buffer, budget, metadata = target.buffer, target.budget, None
    fields: Mapping[str, Field] = {}
    carried: set[str] = set()
    description = Description(target.known, job)
    for steps, is_first in blocks:
        if not fields:
            carried = set(steps.columns)
            _forecast_video(steps, target, job)
        _give_warnings(job)
        job.episodes, job.steps = job.episodes + is_first, job.steps + len(steps)
        if job.steps > target.room and not job.evict:
            raise UsageError(
                f"the store has room for only {target.room:,} more steps; resize it, or pass "
                "--evict to let it evict steps"
            )
        if odd := sorted(carried ^ steps.columns.keys()):
            problem = f"{steps.name} and the episodes before it do not both have {odd[0]!r}"
            raise SchemaError(problem + names.way_without(odd[0]))
        if budget > 0:
            if is_first:
                buffer.end_episode(_STREAM, metadata=metadata)
            _extend(buffer, steps)
            budget -= sum(column.nbytes for column in steps.columns.values())
        fields = fields or buffer.schema
        metadata = description.add(steps, fields) if is_first else metadata
        _note_rounding(steps, fields, job)
    _give_warnings(job)
    job.count("steps past the store's capacity, so evicted", int(max(job.steps - target.room, 0)))
    if metadata is not None and (job.dropped_steps or job.repeated_observations):
        metadata = metadata | {"derived_totals": job.derived_counts()}
    buffer.end_episode(_STREAM, metadata=metadata)
    description.finish()
    return fields


def _give_warnings(job: Job) -> None:
    while job.warnings:
        warnings.warn(job.as_given(job.warnings.pop(0)), stacklevel=4)


def _forecast_video(first: Recording, target: _Target, job: Job) -> None:
    """Decoded video is many times the size of its files, which should be no surprise."""
    videos = [n for n in first.columns if n in job.videos and first.columns[n].dtype == np.uint8]
    if not (exact := [name for name in videos if not is_lossy(target.codec_for(name))]):
        return
    with forecast.trial_store(target.settings, _CACHE) as trial:
        _extend(trial, first)
        size = forecast.size_at(trial, job.video_steps)
    job.warn(
        f"the video of {', '.join(exact)} is stored as exact frames, so the import will take about "
        f"{max(size / 1e6, 1):,.0f} MB; in a new store, --compression h264 keeps it as video, "
        "with a little loss"
    )


def _extend(buffer: Buffer, steps: Recording) -> None:
    try:
        buffer.extend(nested(steps.columns), stream=_STREAM)
    except SchemaError as error:
        extra = [name for name in steps.columns if len(buffer) and name not in buffer.schema]
        way = names.way_without(extra[0]) if extra else ""
        raise SchemaError(f"{steps.name} does not fit the store: {error}{way}") from None


def _note_rounding(episode: Recording, fields: Mapping[str, Field], job: Job) -> None:
    for name, column in episode.columns.items():
        dtype = fields[name].dtype
        is_cast = column.dtype.kind in "iuf" and dtype.kind == "f" and column.dtype != dtype
        if is_cast and not np.array_equal(column.astype(dtype), column, equal_nan=True):
            job.note(f"{name!r} is rounded from {column.dtype} to the store's {dtype}")


def _described(field: Field) -> str:
    return "text" if is_text(field) else f"{field.dtype.name}{list(field.shape) or ''}"

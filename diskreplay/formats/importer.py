"""From any reader's episodes into a store."""

import os
import warnings
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from diskreplay import checks, transaction
from diskreplay.buffer import Buffer
from diskreplay.errors import SchemaError, UsageError
from diskreplay.formats import forecast, registry
from diskreplay.formats.job import Job, Progress, Report, names
from diskreplay.formats.recording import FLAGS, Recording, as_flags, breaks, nested, with_next_obs
from diskreplay.formats.rows import Rows
from diskreplay.schema.field import Field, varies

_STREAM = "import"
_TABLES = ("hdf5", "npz", "parquet")
# In these, a field may turn up only in a later episode.
_UNEVEN = ("minari", "robomimic", "rllib", "npz")
# Each step is written once and never read, so a larger cache would only fill.
_CACHE = "128MB"


class _Block(NamedTuple):
    """Consecutive steps of one episode, in memory."""

    steps: Recording
    is_first: bool


def import_dataset(
    source: str | os.PathLike[str],
    store: str | os.PathLike[str],
    format: str | None = None,
    *,
    exclude: Iterable[str] | str = (),
    complete_only: bool = False,
    derive_next_obs: bool = False,
    episode_length: int | None = None,
    ends_at: Iterable[str] | str = (),
    last_row: str | None = None,
    evict: bool = False,
    progress: Progress | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Report:
    """Add a dataset's episodes to a store, new or not. On any failure, none is added.

    Args:
        source: a local file or folder, or a folder with one dataset somewhere under it.
        store: a path or an fsspec URL.
        format: detected if None.
        exclude: fields to leave out, by their name in the source or in the store.
        complete_only: skip the episodes that lack some data, in place of refusing.
        derive_next_obs: for a source without final observations. Drops the last step of each
            episode that did not terminate, and repeats the observation at a terminal step.
        episode_length: in a flat table, the time limit at which episodes are truncated.
        ends_at: in a flat table, the columns that are true where an episode ends.
        last_row: in RLDS, whether a record's last row is a "step" or only an "observation".
        evict: allow the import to go past the capacity of an existing store.
        progress: called with the episodes done and their total, which may be None.
        storage_options: passed to fsspec.
    """
    job = Job(
        names("exclude", exclude),
        derive_next_obs,
        progress,
        complete_only,
        None if episode_length is None else checks.whole("episode_length", episode_length),
        names("ends_at", ends_at),
        checks.one_of("last_row", last_row, ("step", "observation", None)),
    )
    format = None if format is None else registry.format_name(format, registry.READERS)
    path, format = registry.locate(registry.local_path(source), format)
    _require_options_apply(format, job)
    with closing(_blocks(path, format, job)) as blocks:
        if (first := next(blocks, None)) is None:
            notes = "".join(f"; {note}" for note in job.notes()[:4])
            raise UsageError(f"{path} holds no episode to import as {format}{notes}")
        fields = list(first.steps.columns)
        declared = {name: field for name, field in job.declared.items() if name in fields}
        options = {"schema": declared or None}
        with transaction.adding(store, options, storage_options, _CACHE) as buffer:
            _forecast_video(first.steps, buffer, job)
            blocks_left, first = chain([first], blocks), None
            _add_all(blocks_left, buffer, evict, job)
    return job.report(format, fields)


def _require_options_apply(format: str, job: Job) -> None:
    if (job.episode_length or job.ends_at) and format not in _TABLES:
        raise UsageError(
            f"--episode-length and --ends-at are for flat tables, and this is {format}"
        )
    if job.last_row and format != "rlds":
        raise UsageError(f"--last-row is for RLDS, and this is {format}")


def _blocks(path: Path, format: str, job: Job) -> Generator[_Block, None, None]:
    reader = registry.READERS[format].read(path, job)
    with registry.blamed_on(path, format), closing(reader):
        for episode in reader:
            if format not in _UNEVEN:
                job.require_exclusions_matched()
            job.advance()
            if len(episode):
                yield from _unbroken(_tidied(episode, job), job)
            else:
                job.count("episodes without a step, left out")
    if job.done:
        job.require_exclusions_matched()


def _tidied(episode: Recording, job: Job) -> Recording:
    _conform(episode, job.declared)
    for name in FLAGS if "terminated" in episode.columns else ("done", *FLAGS):
        if name in episode.columns:
            flags = episode.columns[name] = as_flags(name, episode.columns[name])
            job.count(f"{name} flags before an episode's last step, cleared", flags[:-1].sum())
            flags[:-1] = False
    if job.derive_next_obs:
        return with_next_obs(episode, job)
    if episode.under("obs") and not episode.under("next_obs"):
        job.note("there are no final observations, so no next_obs; see --derive-next-obs")
    return episode


def _unbroken(episode: Recording, job: Job) -> Iterator[_Block]:
    """Another episode begins wherever `next_obs` is not the following `obs`."""
    before = None
    for block in episode.blocks():
        cuts = breaks(block, before)
        job.count("cuts made where next_obs is not the following obs", len(cuts))
        starts = {*cuts, 0} if before is None else set(cuts)
        for start, stop in pairwise(sorted({0, *cuts, len(block)})):
            yield _Block(block.part(start, stop), start in starts)
        before = block


def _conform(episode: Recording, declared: Mapping[str, Field]) -> None:
    """Undo what formats do to shapes and types."""
    columns, length = episode.columns, len(episode)
    for name, column in columns.items():
        if isinstance(column, Rows) and column.dtype == object:  # Blocks cannot tell its size.
            columns[name] = np.asarray(column)
        elif name in declared and not varies(declared[name]):
            columns[name] = column.reshape(length, *declared[name].shape)
        elif name == "reward" and column.shape[1:] == (1,):
            columns[name] = column.reshape(length)
    for name in episode.under("obs"):
        after: Any = columns.get(f"next_{name}", columns[name])
        if after.dtype != columns[name].dtype:
            wider = np.promote_types(after.dtype, columns[name].dtype)
            columns[name], columns[f"next_{name}"] = (
                columns[name].astype(wider),
                after.astype(wider),
            )


def _forecast_video(first: Recording, buffer: Buffer, job: Job) -> None:
    """Decoded video is many times the size of its files, which should be no surprise."""
    if not (exact := [name for name in job.videos if first.columns[name].dtype == np.uint8]):
        return
    with forecast.trial_store({"schema": buffer.schema or None}) as trial:
        _extend(trial, first)
        size = forecast.closed_size(trial) * max(job.video_steps / len(first), 1)
    job.warn(
        f"the video of {', '.join(exact)} is stored as exact frames, so the import will take about "
        f"{max(size / 1e6, 1):,.0f} MB; --compression h264 keeps it as video, with a little loss"
    )


def _add_all(blocks: Iterable[_Block], buffer: Buffer, evict: bool, job: Job) -> None:
    room = None if buffer.capacity is None else buffer.capacity - len(buffer)
    fields: Mapping[str, Field] = {}
    metadata = None
    for steps, is_first in blocks:
        while job.warnings:
            warnings.warn(job.warnings.pop(0), stacklevel=3)
        job.episodes, job.steps = job.episodes + is_first, job.steps + len(steps)
        if room is not None and job.steps > room and not evict:
            raise UsageError(
                f"the store has room for only {room:,} more steps; resize it, or pass --evict to "
                "let it evict steps"
            )
        if is_first:
            buffer.end_episode(_STREAM, metadata=metadata)
        _extend(buffer, steps)
        fields, metadata = fields or buffer.schema, steps.metadata
        _note_rounding(steps, fields, job)
    if room is not None:
        job.count("steps past the store's capacity, so evicted", max(job.steps - room, 0))
    if metadata is not None and (job.dropped_steps or job.repeated_observations):
        metadata = metadata | {"derived_totals": job.derived_counts()}
    buffer.end_episode(_STREAM, metadata=metadata)


def _extend(buffer: Buffer, steps: Recording) -> None:
    try:
        buffer.extend(nested(steps.columns), stream=_STREAM)
    except SchemaError as error:
        raise SchemaError(
            f"{steps.name} does not fit the store: {error}; --exclude leaves a field out"
        ) from None


def _note_rounding(episode: Recording, fields: Mapping[str, Field], job: Job) -> None:
    for name, column in episode.columns.items():
        dtype = fields[name].dtype
        is_cast = column.dtype.kind in "iuf" and dtype.kind == "f" and column.dtype != dtype
        if is_cast and not np.array_equal(column.astype(dtype), column, equal_nan=True):
            job.note(f"{name!r} is rounded from {column.dtype} to the store's {dtype}")

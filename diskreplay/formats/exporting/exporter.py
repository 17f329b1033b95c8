"""From a store's episodes to any writer."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from diskreplay import buffer
from diskreplay.base import checks
from diskreplay.base.urls import absolute_url, shown_url
from diskreplay.batch import Array, Episode
from diskreplay.errors import UsageError
from diskreplay.formats import names, registry, remote
from diskreplay.formats.exporting.layout import Fields
from diskreplay.formats.job import Job, Progress, Report
from diskreplay.formats.recording import Recording, with_next_obs
from diskreplay.formats.rows import Rows, Values
from diskreplay.options import Prioritized
from diskreplay.reading.source import Source, facts_of, run
from diskreplay.schema import facts
from diskreplay.schema.casts import unpadded
from diskreplay.schema.field import Field, is_text, item_bytes, varies
from diskreplay.schema.nesting import is_under
from diskreplay.store.tags import stored_facts
from diskreplay.view import StoreSource, store_of

_CACHE = "32MB"  # Each step is read once.
_FRAME_BYTES = 1024


def export_dataset(
    store: str | os.PathLike[str] | StoreSource,
    dest: str | os.PathLike[str],
    format: str,
    *,
    exclude: Iterable[str] | str = (),
    derive_next_obs: bool = False,
    fps: float | None = None,
    video: bool = False,
    progress: Progress | None = None,
    storage_options: Mapping[str, Any] | None = None,
    dest_options: Mapping[str, Any] | None = None,
) -> Report:
    """Writes a store's episodes as a dataset in another format.

    The store is only read. If the export fails, nothing is left at `dest`.

    Args:
        store: a path, an fsspec URL, an open buffer, or a view of one.
        dest: the path or fsspec URL to create.
        format: "minari", "hdf5", "zarr", "lerobot", "lerobot-v2.1", "parquet", "npz" or
            "robomimic".
        exclude: fields to leave out.
        derive_next_obs: works as in `import_dataset`. Minari needs it if there is no `next_obs`.
        fps: the frame rate of a LeRobot dataset. By default it is the one in the metadata, or 30.
        video: gives a LeRobot dataset lossy H.264 video instead of lossless images. v2.1 always
            has video.
        progress: called with the number of episodes written and their total.
        storage_options: fsspec's options for the store.
        dest_options: fsspec's options for `dest`. By default they are `storage_options`, unless the
            store's URL has another protocol.

    Returns: a `Report`, whose notes list what the format could not hold.

    Raises: `UsageError` if `dest` exists or is inside the store, or if the store is empty or lacks
    a field that the format needs; `CorruptionError` if the store is damaged; `OSError` if a
    write or an upload fails.
    """
    format, url = registry.format_name(format, registry.WRITERS), absolute_url(dest)
    path = Path(shown_url(url))
    if (fps is not None or video) and not format.startswith("lerobot"):
        raise UsageError(f"--fps and --video are for LeRobot, not {format}")
    job = Job(
        names.listed("exclude", exclude), derive_next_obs, progress, video=video, destination=path
    )
    job.fps = None if fps is None else checks.number("fps", fps, 0.01)
    with reading(store, storage_options) as source:
        home = shown_url(store_of(source).backend.url)
        if path.is_relative_to(home):
            raise UsageError(f"{shown_url(url)} is inside the store; choose a place outside it")
        if dest_options is None and urlsplit(home).scheme in ("", urlsplit(url).scheme):
            dest_options = storage_options
        stored = stored_names(source, job)
        learn_facts(source, stored, job)
        with remote.new_dataset(url, dest_options) as scratch:
            episodes = _episodes(source, stored, job)
            fields = _fields(source.schema, stored, job)
            written = registry.WRITERS[format](episodes, fields, scratch, job)
        _note_interrupted(source, job)
        if isinstance(run(source, lambda population: population.sampler), Prioritized):
            job.note("priorities are left out: no dataset format has a place for them")
    return job.report(format, written)


def _note_interrupted(source: StoreSource, job: Job) -> None:
    if found := store_of(source).interrupted_episodes():
        ids = sorted(set(found) & set(source.episodes.ids().tolist()))
        if named := ", ".join(f"episode {episode_id}" for episode_id in ids):
            job.note(f"takes that a crash interrupted are exported as they are: {named:.200}")


def reading(
    store: Any, storage_options: Mapping[str, Any] | None, checkpoint: str | None = None
) -> Any:
    if isinstance(store, StoreSource):
        return nullcontext(store)
    return buffer.open(
        store, "r", cache=_CACHE, storage_options=storage_options, checkpoint=checkpoint
    )


def stored_names(source: Source[Any], job: Job) -> dict[str, str]:
    """The store's name for each field to export. A lone `done` is what formats call terminated."""
    if not len(source):
        raise UsageError("the store has no steps to export")
    schema = source.schema
    kept = [name for name in schema if job.choose(name, name)]
    job.require_options_matched()
    if not kept:
        raise UsageError("every field is excluded")
    return {"terminated" if n == "done" and "terminated" not in schema else n: n for n in kept}


def learn_facts(source: Source[Any], stored: Mapping[str, str], job: Job) -> None:
    job.facts = facts_of(source).without(set(source.schema) - set(stored.values()))
    job.all_metadata = partial(run, source, _all_metadata)


def _all_metadata(population: Any) -> list[Any]:
    stores = [stored_facts(part.state) for part in population.parts.values()]
    return [each for store in stores for each in (store.metadata, *store.episodes())]


def _fields(schema: Fields, stored: Mapping[str, str], job: Job) -> Fields:
    fields = {name: schema[own] for name, own in stored.items()}
    if job.derive_next_obs and not any(is_under(name, "next_obs") for name in fields):
        fields |= {f"next_{name}": f for name, f in fields.items() if is_under(name, "obs")}
    return fields


def _episodes(source: StoreSource, stored: Mapping[str, str], job: Job) -> Iterator[Recording]:
    ids = source.episodes.ids().tolist()
    job.total, schema = len(ids), source.schema
    corrections = store_of(source).run(lambda state: stored_facts(state).corrections)
    small = [own for own in stored.values() if not _is_frame(schema[own])]
    for episode_id in ids:
        try:
            episode = source.episodes.get(episode_id, fields=small)
        except KeyError:
            job.count("episodes evicted during the export")
            continue
        columns = {
            name: unpadded(episode, own) if own in small else _frames(source, episode, own)
            for name, own in stored.items()
        }
        metadata = episode.metadata | corrections if corrections else episode.metadata
        whole = Recording(f"episode {episode_id}", columns, job.facts.corrected(metadata))
        correct_task(whole, schema)
        for number, span in enumerate(pairwise([0, *episode.gaps.tolist(), len(whole)])):
            part = whole.part(*span)
            job.count("cuts made where an episode has lost steps", number > 0)
            part = with_next_obs(part, job) if job.derive_next_obs else part
            if len(part):
                job.episodes, job.steps = job.episodes + 1, job.steps + len(part)
                yield part
        job.advance()
    if not job.episodes:
        raise UsageError("no step is left to export")


def correct_task(episode: Recording, fields: Fields) -> None:
    """A tag replaces the instruction, and GR00T's annotations that repeat it."""
    instruction = facts.instruction_field({n: fields[n] for n in episode.columns if n in fields})
    if instruction and (task := facts.corrected_task(episode.metadata, instruction)):
        old = episode.columns[instruction]
        for name in (instruction, *episode.under("annotation")):
            if is_text(fields[name]):
                column = episode.columns[name]
                episode.columns[name] = np.where(column == old, task, column.astype(object))


def _is_frame(field: Field) -> bool:
    return not varies(field) and item_bytes(field) >= _FRAME_BYTES


def _frames(source: StoreSource, episode: Episode, name: str) -> Values:
    def read(start: int, stop: int) -> Array:
        try:
            return source.get(episode.ids[start:stop], fields=[name])[name]
        except KeyError:
            raise UsageError(
                f"episode {episode.id} lost steps while it was being exported; "
                "stop the writer that removes them, and export again"
            ) from None

    field = source.schema[name]
    return Rows(read, (len(episode.ids), *field.shape), field.dtype)

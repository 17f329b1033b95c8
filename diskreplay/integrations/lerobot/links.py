"""Making a link, through which `lerobot-train` reads stores as they are."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay import buffer, transaction
from diskreplay.base import checks
from diskreplay.base.scratch import fresh_name, scratch_folder
from diskreplay.base.urls import absolute_url, shown_url
from diskreplay.cotraining import Mixture
from diskreplay.errors import Error, UsageError
from diskreplay.formats import names
from diskreplay.formats.datasets.lerobot import language
from diskreplay.formats.job import Job, Report
from diskreplay.integrations.lerobot import folder, mixtures
from diskreplay.integrations.lerobot.frames import Origin, Survey, survey
from diskreplay.integrations.lerobot.pins import Options, Pin, Place, pin, place_of
from diskreplay.multi.mix import Mix
from diskreplay.multi.numbering import split
from diskreplay.reading.source import Source, frozen, run
from diskreplay.store.store import Store
from diskreplay.view import StoreSource, store_of

_CACHE = "32MB"  # Each step is read once.
_SCRATCH = ".partial-"


def link(
    source: Any,
    dest: str | os.PathLike[str],
    *,
    exclude: Iterable[str] | str = (),
    fps: float | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Report:
    """Writes a small folder through which `lerobot-train` reads a store itself.

    It gives each store a checkpoint, so later edits never change what the link shows. Linking again
    to the same folder takes them in, and deletes the old checkpoints. A source that was opened at a
    checkpoint is linked at that one, and its store is only read.

    Args:
        source: a store's path or URL, a buffer, a view, the result of `dr.open_many`, or a
            `Mixture`. A reader is refreshed first.
        dest: a local folder that is new, or is a link.
        exclude, fps: as for `export_dataset`. A `Mixture` has its own fields and rate.
        storage_options: fsspec's options for a URL. Credentials are never written in the link.

    Returns: a `Report`, whose notes list what LeRobot is not shown.

    Raises: `LockedError` if another writer has a store open; `UsageError` if `dest` holds something
    else, if the source is empty, or for a `Mixture` with shares, `offsets`, `relative` or
    `normalize`.
    """
    if "://" in (url := absolute_url(dest)):
        raise UsageError(f"a link is a local folder, which {shown_url(url)} is not")
    root, job = Path(url), Job(names.listed("exclude", exclude))
    job.fps = None if fps is None else checks.number("fps", fps, 0.01)
    old = _old_pins(root)
    with ExitStack() as opened:
        if isinstance(source, str | os.PathLike):
            source = opened.enter_context(buffer.open(source, "r", storage_options=storage_options))
        sources = _sources_in(source, job)
        stores = _current_stores(sources)
        transaction.require_apart([url], [store.backend.url for store in stores])
        with ExitStack() as undo:
            with _replacing(root) if old else transaction.new_path(root) as scratch:
                pins = _pin_all(stores, root, undo)
                found = _survey(source, [_steady(each) for each in sources], job)
                _write(scratch, found, pins)
            undo.pop_all()
        _release(old, stores, storage_options, job)
    job.episodes, job.steps = found.features.episodes, found.features.frames
    return job.report("lerobot", list(found.features.own))


def _sources_in(source: Any, job: Job) -> list[Source[Any]]:
    sources = mixtures.linkable_sources(source, job) if isinstance(source, Mixture) else [source]
    for each in sources:
        if isinstance(each, Mix):
            raise UsageError("a link cannot keep the shares of a mix; link dr.open_many's set")
        if not isinstance(each, Source):
            kinds = "a path, a buffer, a view, the result of open_many, or a Mixture"
            raise UsageError(f"link takes {kinds}, not {type(each).__name__}")
    return sources


def _current_stores(sources: list[Source[Any]]) -> list[Store]:
    """Those with steps to show. Writers come first, to pin a store that readers have too."""
    for source in sources:
        source.refresh()
    stores = [store for source in sources for store in _stores_of(source).values()]
    return sorted(stores, key=lambda store: not store.is_writable)


def _stores_of(source: Source[Any]) -> dict[int, Store]:
    return run(source, lambda whole: {n: p.store for n, p in whole.parts.items() if p.size})


def _pin_all(stores: list[Store], root: Path, undo: ExitStack) -> dict[Place, Pin]:
    name, pins = fresh_name(f"link-{root.name[:100]}-"), {}
    for store in stores:
        if (place := place_of(store)) not in pins:
            pins[place] = pin(store, name, {"link": str(root)})
            undo.callback(pins[place].release, store)
    return pins


def _steady(source: Source[Any]) -> Source[Any]:
    """What a source has just after it was pinned. Another thread may go on adding to a writer."""
    source.refresh()
    is_writer = isinstance(source, StoreSource) and store_of(source).is_writable
    return frozen(source) if is_writer else source


def _survey(source: Any, sources: list[Source[Any]], job: Job) -> Survey:
    fields = {name for each in sources for name in each.schema}
    for name in sorted(fields.intersection(language.KEYS).difference(job.exclude)):
        job.exclude += (name,)
        job.note(f"{name!r} is left out: only an export has LeRobot's language records")
    if isinstance(source, Mixture):
        return mixtures.survey(source, sources, job)
    return survey(sources[0], job)


def _write(root: Path, found: Survey, pins: dict[Place, Pin]) -> None:
    """Each origin becomes one for each of its stores, which is read at its pin."""
    frames, origins, own_pins = found.frames, list[Origin](), []
    homes, ids = frames.homes.copy(), frames.ids.copy()
    with ExitStack() as opened:
        readers = {at: opened.enter_context(each.open(cache=_CACHE)) for at, each in pins.items()}
        try:
            for home, origin in enumerate(frames.origins):
                stores, rows = _stores_of(origin.source), np.flatnonzero(frames.homes == home)
                for number, places, own in split(frames.ids[rows]):
                    homes[rows[places]], ids[rows[places]] = len(origins), own
                    own_pins.append(pins[place := place_of(stores[number])])
                    origins.append(Origin(readers[place], origin.names))
                    readers[place].describe(own)  # Refuses a step that the pin lacks.
            pinned = replace(frames, origins=origins, homes=homes, ids=ids)
        except KeyError:
            raise UsageError("the source changed while it was being linked; link again") from None
        folder.write(root, found._replace(frames=pinned), own_pins)


def _old_pins(root: Path) -> list[Pin]:
    """Those that linking here will make needless. It ends a `_replacing` that a kill cut short."""
    pins = []
    for old in () if (root / "meta").exists() else root.glob(f"{_SCRATCH}*/old"):
        if folder.is_link(old) and folder.is_link(old.parent):
            os.rename(old.parent / "meta", root / "meta")
            pins = folder.pins_in(old)
    return pins + folder.pins_in(root) if folder.is_link(root) else []


@contextmanager
def _replacing(root: Path) -> Iterator[Path]:
    """Where to write a link that takes the place of this one. Any other files in it stay."""
    with scratch_folder(root / fresh_name(_SCRATCH)) as scratch:
        yield scratch
        (scratch / "old").mkdir()
        os.rename(root / "meta", scratch / "old/meta")
        try:
            os.rename(scratch / "meta", root / "meta")
        except BaseException:
            os.rename(scratch / "old/meta", root / "meta")
            raise


def _release(old: list[Pin], stores: list[Store], options: Options, job: Job) -> None:
    """The new link is whole by now, so a failure only costs disk space."""
    by_path = {place_of(store): store for store in reversed(stores)}
    for each in old:
        try:
            each.release(by_path.get((each.path, None)), options)
        except (Error, OSError) as error:
            job.note(f"the old checkpoint {each.checkpoint!r} was not deleted: {error}")

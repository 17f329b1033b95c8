"""Writing a store or a dataset so that it appears whole, or not at all."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import permutations
from pathlib import Path
from typing import Any

from diskreplay.backends.backend import COMMITS
from diskreplay.backends.local import sync_name
from diskreplay.backends.registry import open_backend
from diskreplay.base.scratch import fresh_name, scratch_folder
from diskreplay.base.urls import absolute_url, shown_url
from diskreplay.buffer import Buffer
from diskreplay.buffer import open as open_store
from diskreplay.errors import Error, UsageError
from diskreplay.schema.schema import Schema
from diskreplay.storage.log import Log
from diskreplay.store.overview import require_no_writer
from diskreplay.store.scan import Scan
from diskreplay.view import store_of


class Destination:
    """A place for something new.

    A free local path is *staged*: built in a hidden folder, and renamed at the end. A bucket or
    an existing folder is built where it is, and emptied on failure.

    Attributes:
        workplace: where to build.
    """

    def __init__(
        self, url: Any, storage_options: Mapping[str, Any] | None = None, stage: bool = False
    ) -> None:
        self.url = self.workplace = absolute_url(url)
        self._storage_options = storage_options
        self._is_claimed = self._is_published = False
        self._new_folders: list[Path] = []
        if stage or not ("://" in self.url or os.path.lexists(self.url)):
            path = Path(self.url)
            self._new_folders = [each for each in path.parents if not os.path.lexists(each)]
            hidden = fresh_name(f".{path.name[:100]}.partial-")
            self.workplace = str(path.parents[len(self._new_folders)] / hidden / path.name)

    def claim(self) -> None:
        """Say that we are the writer there, so that all it holds is ours to remove."""
        self._is_claimed = True

    @contextmanager
    def new_store(self, **options: Any) -> Iterator[Buffer]:
        """The writer of a store created here. `options` are those of `dr.open`."""
        with _writer(self.workplace, "x", self._storage_options, **options) as buffer:
            self.claim()
            yield buffer

    def publish(self) -> None:
        if self.workplace != self.url:
            path = Path(self.url)
            _require_free(path)
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.is_dir():
                path.rmdir()
            os.rename(self.workplace, path)
            self._is_published = True
            for each in (path, *self._new_folders):
                sync_name(str(each))

    def withdraw(self) -> None:
        """Undo everything, whether or not it has been published."""
        with suppress(Error, OSError):
            if self._is_published:
                os.rename(self.url, self.workplace)
            elif self._is_claimed and self.workplace == self.url:
                _empty(self.url, self._storage_options)
        for folder in self._new_folders:
            with suppress(OSError):
                folder.rmdir()


@contextmanager
def adding(
    store: Any, settings: Mapping[str, Any], storage_options: Mapping[str, Any] | None, cache: str
) -> Iterator[Buffer]:
    """A writer whose steps are committed together at the end.

    A new store takes `settings`. One that exists must agree with their `compression`.
    """
    new = Destination(store, storage_options)
    if _is_store(new, storage_options):
        options = {"cache": cache, "compression": settings.get("compression")}
        with _writer(new.url, "a", storage_options, **options) as buffer:
            yield buffer
    else:
        with _published([new]), new.new_store(cache=cache, **settings) as buffer:
            yield buffer


@contextmanager
def adding_as_planned(planned: Scan, schema: Schema) -> Iterator[Buffer]:
    """As `adding`, for a store that must be as it was scanned. One with no fields takes these."""
    options = {} if planned.known_fields else {"schema": schema.fields}
    changed = UsageError(f"{planned.url} has changed meanwhile; nothing was done, so run it again")
    if require_no_writer(planned.address) != planned.commit:
        raise changed
    with _writer(planned.address, "a", None, **options) as buffer:
        if store_of(buffer).counters()["added"] != planned.added:
            raise changed
        yield buffer


@contextmanager
def existing(
    store: Any, compression: Any, storage_options: Mapping[str, Any] | None
) -> Iterator[Buffer | None]:
    """A reader of the store that `adding` would add to, or None if it would make one."""
    if not _is_store(Destination(store, storage_options), storage_options):
        yield None
        return
    with open_store(store, "r", compression=compression, storage_options=storage_options) as buffer:
        yield buffer


@contextmanager
def new_stores(urls: Sequence[str], sources: Sequence[str]) -> Iterator[list[Destination]]:
    """Empty places for stores that are made from `sources`. All of them come to be, or none."""
    require_apart(urls, sources)
    for backend in map(open_backend, urls):
        if not backend.is_empty(but=""):
            what = "already a store" if Log(backend).numbers() else "not empty"
            raise UsageError(f"{backend.url} is {what}; name a new place, as none is overwritten")
    destinations = [Destination(url) for url in urls]
    with _published(destinations):
        yield destinations


@contextmanager
def new_path(path: Path) -> Iterator[Path]:
    """Where to write a file or a folder, which takes the name `path` if all goes well."""
    _require_free(path)
    destination = Destination(path, stage=True)
    with _published([destination]):
        yield Path(destination.workplace)


@contextmanager
def _published(destinations: Sequence[Destination]) -> Iterator[None]:
    with ExitStack() as staging:
        try:
            for destination in destinations:
                if destination.workplace != destination.url:
                    staging.enter_context(scratch_folder(Path(destination.workplace).parent))
            yield
            for destination in destinations:
                destination.publish()
        except BaseException:
            for destination in reversed(destinations):
                destination.withdraw()
            raise


@contextmanager
def _writer(url: str, mode: str, storage_options: Any, **options: Any) -> Iterator[Buffer]:
    buffer = open_store(url, mode, flush_every=None, storage_options=storage_options, **options)
    try:
        store_of(buffer).require_writer().advice.is_recording = False
        yield buffer
        buffer.flush()
    except BaseException:
        store_of(buffer).close(commit=False)  # A part must not pass for the whole.
        raise
    buffer.close()


def _is_store(place: Destination, storage_options: Mapping[str, Any] | None) -> bool:
    is_there = place.workplace == place.url
    return is_there and Log(open_backend(place.url, storage_options)).newest() is not None


def _empty(url: str, storage_options: Mapping[str, Any] | None) -> None:
    backend = open_backend(url, storage_options)
    backend.delete(list(backend.list(COMMITS)))  # First, so that what is left is never a store.
    backend.delete([key for key in backend.list() if not key.startswith("lost+found/")])
    for name in set(os.listdir(url)) - {"lost+found"} if backend.is_local else ():
        shutil.rmtree(os.path.join(url, name))


def _require_free(path: Path) -> None:
    is_empty_folder = path.is_dir() and not path.is_symlink() and not any(path.iterdir())
    if os.path.lexists(path) and not is_empty_folder:
        raise UsageError(f"{path} already exists; remove it, or choose another name")


def _real(url: str) -> str:
    url = absolute_url(url)
    return shown_url(url) if "://" in url else os.path.realpath(url)


def require_apart(urls: Sequence[str], sources: Sequence[str]) -> None:
    urls, sources = list(map(_real, urls)), list(map(_real, sources))
    for inner, outer in [*permutations(urls, 2), *((u, s) for u in urls for s in sources)]:
        if inner == outer:
            raise UsageError(f"{inner} is named twice; each store needs a place of its own")
        if inner.startswith(outer + "/"):
            raise UsageError(f"{inner} lies inside the store {outer}; name a place outside it")

"""Making new stores so that a failure leaves nothing behind."""

import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import permutations

from diskreplay.backends.backend import COMMITS
from diskreplay.backends.registry import open_backend
from diskreplay.errors import Error, UsageError
from diskreplay.storage.log import Log
from diskreplay.urls import absolute_url, shown_url


class Destination:
    """A new local folder is built under a hidden name. Other places are built where they are.

    Attributes:
        workplace: where to build the store.
        is_claimed: set by the builder once it is the writer there, so that all there is its own.
    """

    def __init__(self, url: str) -> None:
        self.url = self.workplace = absolute_url(url)
        self.is_claimed = self._is_renamed = False
        self._new_folders: list[str] = []
        backend = open_backend(self.url)
        if not backend.is_empty(but=""):
            what = "already a store" if Log(backend).numbers() else "not empty"
            raise UsageError(f"{backend.url} is {what}; name a new place, as none is overwritten")
        if backend.is_local and not os.path.lexists(self.url):
            parent, name = os.path.split(self.url)
            self.workplace = f"{parent}/.{name[:100]}.partial-{uuid.uuid4().hex[:8]}"
            while not os.path.lexists(parent):
                self._new_folders.append(parent)
                parent = os.path.dirname(parent)

    def publish(self) -> None:
        if self.workplace != self.url:
            os.rename(self.workplace, self.url)  # Fails if anything has been put there meanwhile.
            self.workplace, self._is_renamed = self.url, True
            with suppress(PermissionError):  # The parent may be closed to listing.
                _sync(os.path.dirname(self.url))

    def discard(self) -> None:
        if self.workplace != self.url or self._is_renamed:
            shutil.rmtree(self.workplace, ignore_errors=True)
            for folder in self._new_folders:
                with suppress(OSError):
                    os.rmdir(folder)
        elif self.is_claimed:
            with suppress(Error, OSError):
                _empty(self.url)


@contextmanager
def new_stores(urls: Sequence[str], sources: Sequence[str]) -> Iterator[list[Destination]]:
    """All of them come to be, or none."""
    _require_apart([_real(url) for url in urls], [_real(url) for url in sources])
    destinations = [Destination(url) for url in urls]
    try:
        yield destinations
        for destination in destinations:
            destination.publish()
    except BaseException:
        for destination in reversed(destinations):
            destination.discard()
        raise


def _empty(url: str) -> None:
    backend = open_backend(url)
    backend.delete(list(backend.list(COMMITS)))  # First, so that what is left is never a store.
    backend.delete([key for key in backend.list() if not key.startswith("lost+found/")])
    for name in set(os.listdir(url)) - {"lost+found"} if backend.is_local else ():
        shutil.rmtree(os.path.join(url, name))


def _sync(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _real(url: str) -> str:
    url = absolute_url(url)
    return shown_url(url) if "://" in url else os.path.realpath(url)


def _require_apart(urls: list[str], sources: list[str]) -> None:
    for inner, outer in [*permutations(urls, 2), *((u, s) for u in urls for s in sources)]:
        if inner == outer:
            raise UsageError(f"{inner} is named twice; each new store needs a place of its own")
        if inner.startswith(outer + "/"):
            raise UsageError(f"{inner} lies inside the store {outer}; name a place outside it")

"""Any other fsspec file system, through the methods that all of them have."""

import asyncio
import errno
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import fsspec
from fsspec.asyn import AsyncFileSystem

from diskreplay.backends.remote import driver, loop
from diskreplay.backends.remote.driver import (
    TRANSIENT_STATUSES,
    Body,
    Driver,
    Failure,
    Guard,
    Page,
    Piece,
    refusal,
)
from diskreplay.errors import Error

_DELETES_AT_ONCE = 8
_VERSION_FIELDS = "size", "generation", "etag", "ETag", "blob_id", "mtime", "created"
# What aiohttp, requests, httpx and Azure's client call a request that went unanswered.
_BROKEN = re.compile(
    r"Timeout|Connection(Error|Reset)|ClientPayloadError|ChunkedEncodingError|IncompleteRead"
    r"|^(TransportError|ServiceRequestError|ServiceResponseError)$"
)


class GenericDriver(Driver):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        fresh = {"skip_instance_cache": True, "use_listings_cache": False}
        self._files, root = fsspec.url_to_fs(url, **{**_with_web_timeouts(url, options), **fresh})
        self._connection = loop.Connection(self._files, self._close)
        self._root: str = root.rstrip("/") + "/" if root else ""
        kind = type(self._files)
        names = {base.__name__ for base in kind.__mro__}
        # Elsewhere, fsspec creates by looking and then writing, so two writers could both succeed.
        self._is_in_memory = self.creates_atomically = "MemoryFileSystem" in names
        # Few blocking file systems are safe in threads.
        is_safe = self._files.async_impl or "HfFileSystem" in names
        self._turn = nullcontext() if is_safe else threading.Lock()
        # fsspec's own `cat_file` reads megabytes ahead, and its own `find` hides failures.
        reads_ahead = kind.cat_file is fsspec.AbstractFileSystem.cat_file
        self._exactly = {"cache_type": "none"} if reads_ahead and not self._files.async_impl else {}
        walks = kind.find is fsspec.AbstractFileSystem.find
        walks &= getattr(kind, "_find", AsyncFileSystem._find) is AsyncFileSystem._find  # noqa: SLF001
        self._strictly = {"on_error": _raise_unless_missing} if walks else {}

    async def get(self, key: str, start: int, stop: int) -> Piece:
        def read(path: str) -> Piece:
            size, version = self._describe(path)
            if size is not None and size <= start:  # Servers refuse a range past the end.
                return Piece(b"", size, version)
            end = stop if size is None else min(stop, size)
            content = self._files.cat_file(path, start=start, end=end, **self._exactly)
            return Piece(content, size, version)

        return await self._call(read, key)

    async def size(self, key: str) -> int:
        return await self._call(self._files.size, key)

    async def put(self, key: str, body: Body, only_new: bool, guard: Guard) -> str:
        content, mode = body.cut(0, body.size), "create" if only_new else "overwrite"
        await guard()
        await self._call(lambda path: self._files.pipe_file(path, content, mode=mode), key)
        return await self._written_version(key)

    async def delete(self, keys: Sequence[str]) -> None:
        async def remove(key: str) -> None:
            with suppress(FileNotFoundError):
                await self._remove(key)

        await loop.each(remove, keys, _DELETES_AT_ONCE)

    async def list(self, folder: str, after: str, page: str | None) -> Page:
        def find(path: str) -> Any:
            self._forget_listings()
            return self._files.find(path, detail=True, **self._strictly)

        found = {}
        with suppress(FileNotFoundError):
            found = await self._call(find, folder)
        prefix = self._root + (folder and folder + "/")
        paths = [path for path in found if path.startswith(prefix) and not path.endswith("/")]
        return Page({p.removeprefix(self._root): found[p].get("size") or 0 for p in paths}, None)

    @staticmethod
    async def _close(files: Any) -> None:
        """Most file systems close themselves when they are dropped."""

    async def _remove(self, key: str) -> None:
        await self._call(self._files.rm_file, key)

    async def _written_version(self, key: str) -> str:
        with suppress(Failure, FileNotFoundError):  # The write stands. Only caching it needs this.
            return (await self._call(self._describe, key))[1]
        return ""

    def _describe(self, path: str) -> tuple[int | None, str]:
        """An object's size and version."""
        try:
            about = self._files.info(path)
        except FileNotFoundError:
            if not self._forget_listings():
                raise
            about = self._files.info(path)
        return about.get("size"), self._version(about)

    @staticmethod
    def _version(about: Mapping[str, Any]) -> str:
        return repr([about.get(name) for name in _VERSION_FIELDS])

    def _forget_listings(self) -> bool:
        """Whether there were any. Some file systems keep them though told not to, as `hf` does."""
        if not isinstance(self._files.dircache, dict) or not self._files.dircache:
            return False
        self._files.invalidate_cache()
        return True

    async def _call(self, call: Callable[[str], Any], key: str) -> Any:
        def in_turn() -> Any:
            with self._turn:
                return call((self._root + key).rstrip("/"))

        with translated(key):
            # All memory:// stores share one table. On the loop's thread, a create is atomic.
            return in_turn() if self._is_in_memory else await asyncio.to_thread(in_turn)


def stall_timeout() -> Any:
    """aiohttp's limits for a request that may take any time, so long as it keeps moving."""
    from aiohttp import ClientTimeout

    return ClientTimeout(sock_connect=driver.CONNECT_SECONDS, sock_read=driver.STALL_SECONDS)


def _with_web_timeouts(url: str, options: Mapping[str, Any]) -> Mapping[str, Any]:
    """Left alone, aiohttp gives a request five minutes, whether it is moving or not."""

    def timed(given: Mapping[str, Any]) -> dict[str, Any]:
        session = {"timeout": stall_timeout(), **(given.get("client_kwargs") or {})}
        return {**given, "client_kwargs": session}

    if url.startswith(("http://", "https://")):
        return timed(options)
    if hop := re.search(r"::(https?)://", url):  # A chain has options for each scheme.
        return {**options, hop[1]: timed(options.get(hop[1], {}))}
    return options


@contextmanager
def translated(key: str) -> Iterator[None]:
    """Turn any library's error into one that a driver may raise."""
    try:
        yield
    except (Error, Failure):
        raise
    except Exception as error:
        raise _translation(error, key) from None


def _translation(error: BaseException, key: str) -> Exception:
    """Some file systems report every failure as a missing file, so its causes count first."""
    causes = [error]
    while causes[-1].__cause__ and causes[-1].__cause__ not in causes:
        causes.append(causes[-1].__cause__)
    status = next(filter(None, map(_status, causes)), 0)
    if isinstance(error, FileExistsError):
        return FileExistsError(errno.EEXIST, "the object exists", key)
    for cause in causes:
        if any(_BROKEN.search(kind.__name__) for kind in type(cause).__mro__):
            return Failure(f"{type(cause).__name__}: {cause}", transient=True)
    is_missing = status == 404 or isinstance(error, FileNotFoundError | NotADirectoryError)
    if is_missing and status not in {401, 403, *TRANSIENT_STATUSES}:
        return FileNotFoundError(errno.ENOENT, "no such object", key)
    if status:
        detail = f"{type(causes[-1]).__name__}: {causes[-1]}"
        return refusal(status, detail, wait=max(map(_asked_wait, causes)))
    return Failure(f"{type(error).__name__}: {error}", getattr(error, "errno", None) or errno.EIO)


def _status(error: BaseException) -> int:
    """The HTTP status of an error, wherever its library keeps it, or 0."""
    for holder in error, getattr(error, "response", None):
        for name in "status", "status_code", "code":
            if isinstance(status := getattr(holder, name, None), int):
                return status if 400 <= status < 600 else 0
    return 0


def _asked_wait(error: BaseException) -> float:
    reply = getattr(error, "response", error)
    return driver.asked_wait(getattr(reply, "headers", None) or {})


def _raise_unless_missing(error: Exception) -> None:
    if not isinstance(_translation(error, ""), FileNotFoundError):
        raise error

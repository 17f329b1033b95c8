"""Any other fsspec file system, through the methods that all of them have."""

import asyncio
import errno
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import fsspec

from diskreplay.backends.remote import loop
from diskreplay.backends.remote.driver import ATTEMPTS, Body, Failure, Guard, Page, Piece

# Elsewhere, fsspec creates by looking and then writing, so two writers could both succeed.
_ATOMIC = {"GCSFileSystem", "MemoryFileSystem"}
_DELETES_AT_ONCE = 8
_VERSION_FIELDS = "size", "generation", "etag", "ETag", "mtime", "created"


class GenericDriver:
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        fresh = {"skip_instance_cache": True, "use_listings_cache": False}
        self._files, root = fsspec.url_to_fs(url, **{**options, **fresh})
        self._connection = loop.Connection(self._files)
        self._root = root.rstrip("/") + "/" if root else ""
        kinds = {kind.__name__ for kind in type(self._files).__mro__}
        self.creates_atomically = bool(kinds & _ATOMIC)
        self.attempts = 2 if "GCSFileSystem" in kinds else ATTEMPTS  # gcsfs makes its own.
        self._is_in_memory = "MemoryFileSystem" in kinds
        # Few blocking file systems are safe in threads.
        self._turn = nullcontext() if self._files.async_impl else threading.Lock()

    async def get(self, key: str, start: int, stop: int) -> Piece:
        def read(path: str) -> Piece:
            size, version = self._describe(path)
            if size is not None and size <= start:  # Servers refuse a range past the end.
                return Piece(b"", size, version)
            content = self._files.cat_file(path, start=start, end=stop)
            return Piece(content, size, version)

        return await self._call(read, key)

    async def size(self, key: str) -> int:
        return await self._call(self._files.size, key)

    async def put(self, key: str, body: Body, only_new: bool, guard: Guard) -> str:
        content, mode = body.cut(0, body.size), "create" if only_new else "overwrite"
        await guard()
        await self._call(lambda path: self._files.pipe_file(path, content, mode=mode), key)
        with suppress(Failure, FileNotFoundError):  # The write stands. Only caching it needs this.
            return (await self._call(self._describe, key))[1]
        return ""

    async def delete(self, keys: Sequence[str]) -> None:
        async def remove(key: str) -> None:
            with suppress(FileNotFoundError):
                await self._call(self._files.rm_file, key)

        await loop.each(remove, keys, _DELETES_AT_ONCE)

    async def list(self, folder: str, after: str, page: str | None) -> Page:
        found = {}
        with suppress(FileNotFoundError):
            found = await self._call(lambda path: self._files.find(path, detail=True), folder)
        prefix = self._root + (folder and folder + "/")
        paths = [path for path in found if path.startswith(prefix) and not path.endswith("/")]
        return Page({p.removeprefix(self._root): found[p].get("size") or 0 for p in paths}, None)

    def _describe(self, path: str) -> tuple[int | None, str]:
        """An object's size and version."""
        about = self._files.info(path)
        return about.get("size"), repr([about.get(name) for name in _VERSION_FIELDS])

    async def _call(self, call: Callable[[str], Any], key: str) -> Any:
        def in_turn() -> Any:
            with self._turn:
                return call((self._root + key).rstrip("/"))

        try:
            # All memory:// stores share one table. On the loop's thread, a create is atomic.
            return in_turn() if self._is_in_memory else await asyncio.to_thread(in_turn)
        except (FileNotFoundError, NotADirectoryError):
            raise FileNotFoundError(errno.ENOENT, "no such object", key) from None
        except FileExistsError:
            raise FileExistsError(errno.EEXIST, "the object exists", key) from None
        except Exception as error:
            code = getattr(error, "errno", None) or errno.EIO
            transient = isinstance(error, TimeoutError | ConnectionError)
            raise Failure(f"{type(error).__name__}: {error}", code, transient) from None

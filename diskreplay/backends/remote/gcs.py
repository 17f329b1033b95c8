"""Google Cloud Storage, through gcsfs's connection on the process's loop."""

import errno
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from diskreplay.backends.remote import loop
from diskreplay.backends.remote.driver import (
    TRANSIENT_STATUSES,
    Body,
    Failure,
    Guard,
    Page,
    Piece,
    asked_wait,
    piece_of,
    refusal,
)
from diskreplay.backends.remote.generic import GenericDriver, stall_timeout, translated
from diskreplay.errors import UsageError


class GcsDriver(GenericDriver):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        session = {"raise_for_status": _heed_wait, **(options.get("session_kwargs") or {})}
        # Older releases of gcsfs set no time-out at all.
        timeout = options.get("requests_timeout") or session.get("timeout") or stall_timeout()
        ours = {"loop": loop.current(), "session_kwargs": session, "requests_timeout": timeout}
        super().__init__(url, {**options, **ours})
        self.creates_atomically = True
        self._bucket, _, self._prefix = self._root.partition("/")
        # Its own attempts would wait for half a minute, and repeat a write without the lease.
        if request := getattr(type(self._files)._request, "__wrapped__", None):  # noqa: SLF001
            self._files._request = partial(_once, request, self._files)  # noqa: SLF001

    async def get(self, key: str, start: int, stop: int) -> Piece:
        """Unlike `cat_file`, one request gives the bytes and their version."""
        try:
            with translated(key):
                url, wanted = self._files.url(self._root + key), f"bytes={start}-{stop - 1}"
                call = self._files._call  # noqa: SLF001
                headers, content = await call("GET", url, headers={"Range": wanted})
        except Failure as failure:
            if failure.transient or failure.code == errno.EACCES:
                raise
            # The range is past the end, or the bucket is of a kind that only gcsfs can read.
            return await super().get(key, start, stop)
        return piece_of(content, start, stop, headers, "x-goog-generation")

    async def put(self, key: str, body: Body, only_new: bool, guard: Guard) -> str:
        """Not on a thread: slow uploads would take them all, and keep the lease's waiting."""
        content, mode = body.cut(0, body.size), "create" if only_new else "overwrite"
        await guard()
        with translated(key):
            await self._files._pipe_file(self._root + key, content, mode=mode)  # noqa: SLF001
        return await self._written_version(key)

    async def list(self, folder: str, after: str, page: str | None) -> Page:
        where = {"prefix": self._prefix + (folder and folder + "/"), "pageToken": page}
        where["startOffset"] = self._prefix + after if after else None
        try:
            with translated(folder):
                call = self._files._call  # noqa: SLF001
                reply = await call("GET", "b/{}/o", self._bucket, json_out=True, **where)
        except FileNotFoundError:
            raise UsageError(f"there is no bucket {self._bucket!r}; create it first") from None
        items = [item for item in reply.get("items", []) if not item["name"].endswith("/")]
        sizes = {item["name"].removeprefix(self._prefix): int(item["size"]) for item in items}
        return Page(sizes, reply.get("nextPageToken"))

    @staticmethod
    async def _close(files: Any) -> None:
        with suppress(RuntimeError):  # It has no session until it has connected.
            await files.session.close()

    @staticmethod
    def _version(about: Mapping[str, Any]) -> str:
        return str(about.get("generation", ""))


async def _heed_wait(reply: Any) -> None:
    """Sees each reply before gcsfs does, whose errors leave out the headers."""
    if reply.status in TRANSIENT_STATUSES and (wait := asked_wait(reply.headers)):
        reply.release()
        raise refusal(reply.status, reply.reason, wait=wait)


async def _once(request: Any, *args: Any, **kwargs: Any) -> Any:
    """One of gcsfs's requests, whose failure is transient if gcsfs would have tried again."""
    from gcsfs.retry import is_retriable

    try:
        return await request(*args, **kwargs)
    except Exception as error:
        if str(error).startswith("Forbidden"):
            raise refusal(403, str(error)) from None
        if is_retriable(error):
            raise Failure(f"{type(error).__name__}: {error}", transient=True) from None
        raise

"""Azure Blob Storage, through adlfs's connection on the process's loop.

Its file methods hide an object's version and the server's clock, and wait 15 s before they try
again. So we make the calls ourselves.
"""

import errno
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from diskreplay.backends.remote import loop
from diskreplay.backends.remote.driver import Body, Guard, Page, Piece, piece_of
from diskreplay.backends.remote.generic import GenericDriver, translated
from diskreplay.errors import UsageError

_TIMEOUTS = "timeout", "connection_timeout", "read_timeout"


class AzureDriver(GenericDriver):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, {**options, "loop": loop.current()})
        loop.detach_finalizers(self._files)  # They would keep its sockets open until exit.
        self.creates_atomically = True
        name, _, self._prefix = self._root.partition("/")
        self._container = self._files.service_client.get_container_client(name)
        self._once = {"retry_total": 0} | {k: options[k] for k in _TIMEOUTS if options.get(k)}

    async def get(self, key: str, start: int, stop: int) -> Piece:
        replies: list[Any] = []
        with self._translated(key):
            try:
                download = await self._container.download_blob(
                    self._prefix + key,
                    start,
                    stop - start,
                    raw_response_hook=replies.append,
                    **self._once,
                )
                content = await download.readall()
            except Exception as error:
                if getattr(error, "status_code", None) == 416:
                    return Piece(b"")
                raise
        return piece_of(content, start, stop, replies[0].http_response.headers)

    async def size(self, key: str) -> int:
        with self._translated(key):
            return (await self._blob(key).get_blob_properties(**self._once)).size

    async def put(self, key: str, body: Body, only_new: bool, guard: Guard) -> str:
        content = body.cut(0, body.size)
        await guard()
        with self._translated(key):
            reply = await self._blob(key).upload_blob(content, overwrite=not only_new, **self._once)
        return reply["etag"]

    async def list(self, folder: str, after: str, page: str | None) -> Page:
        prefix, sizes = self._prefix + (folder and folder + "/"), {}
        with self._translated(folder):
            pages = self._container.list_blobs(prefix, ["metadata"], **self._once).by_page(page)
            async for blob in await anext(pages):
                if not _is_folder(blob):
                    sizes[blob.name.removeprefix(self._prefix)] = blob.size
        return Page(sizes, pages.continuation_token or None)

    @staticmethod
    async def _close(files: Any) -> None:
        for part in files.service_client, files.credential:
            with suppress(Exception):  # Only some credentials have a connection of their own.
                await part.close()

    async def _remove(self, key: str) -> None:
        with self._translated(key):
            await self._blob(key).delete_blob(**self._once)

    def _blob(self, key: str) -> Any:
        return self._container.get_blob_client(self._prefix + key)

    @contextmanager
    def _translated(self, key: str) -> Iterator[None]:
        with translated(key):
            try:
                yield
            except Exception as error:
                code, name = getattr(error, "error_code", None), self._container.container_name
                if code in ("BlobAlreadyExists", "ConditionNotMet"):
                    raise FileExistsError(errno.EEXIST, "the object exists", key) from None
                if code == "ContainerNotFound":
                    raise UsageError(f"there is no container {name!r}; create it first") from None
                raise


def _is_folder(blob: Any) -> bool:
    """An account with a hierarchical namespace lists its folders too."""
    marks = {name.lower(): value for name, value in (blob.metadata or {}).items()}
    return blob.name.endswith("/") or "true" in (
        marks.get("hdi_isfolder"),
        marks.get("is_directory"),
    )

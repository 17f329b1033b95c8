"""S3 and servers like it, through s3fs's connection.

Its file methods hide what matters here: status codes, entity tags, the server's clock, and keys
that a bulk delete refused. So we make the S3 calls ourselves.
"""

import asyncio
import errno
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import cache
from typing import Any
from urllib.parse import unquote

from diskreplay.backends.remote import driver, loop
from diskreplay.backends.remote.driver import Body, Failure, Guard, Page, Piece
from diskreplay.errors import UsageError, import_extra
from diskreplay.urls import Address

PART_BYTES = 16 * 2**20

_MOST_PARTS = 10_000
_PARTS_AT_ONCE = 4
_CONNECTIONS = 128
_STALLED_SECONDS = 600  # The library's time-outs do not cover an upload that stops moving.
_TRANSIENT_STATUSES = {408, 409, 429, 500, 502, 503, 504}
_TRANSIENT_CODES = {"RequestTimeout", "InternalError", "SlowDown", "BadDigest", "IncompleteBody"}


class _PastTheEnd(Failure):
    """A range starts after an object's last byte."""


class S3Driver:
    creates_atomically = True

    def __init__(self, address: Address, options: Mapping[str, Any]) -> None:
        self._bucket, _, root = address.location.partition("/")
        if not self._bucket or address.query or {"", ".", ".."} & {*(root or "-").split("/")}:
            raise UsageError(
                f"an S3 store's address is s3://bucket/folder, with no query and no empty, '.' or "
                f"'..' part; {address!r} was given otherwise"
            )
        self._root = root and root + "/"
        config = {"max_pool_connections": _CONNECTIONS, **(options.get("config_kwargs") or {})}
        self.attempts = _attempts(config.get("retries") or {})
        config["retries"] = {"total_max_attempts": 1}
        key, _, secret = map(unquote, address.login.partition(":"))
        login = {"key": key, "secret": secret} if address.login else {}
        ours = {"config_kwargs": config, "asynchronous": True, "skip_instance_cache": True}
        self._connection = loop.Connection.shared(_file_system, {**login, **options, **ours})
        self._files = self._connection.files

    async def get(self, key: str, start: int, stop: int) -> Piece:
        try:
            reply = await self._call("get_object", key, Range=f"bytes={start}-{stop - 1}")
        except _PastTheEnd:
            return Piece(b"")
        content, size = reply["Body"], reply.get("ContentRange", "").rpartition("/")[2]
        if not size:  # The server has sent the whole object.
            content, size = content[start:stop], str(len(content))
        return Piece(
            content, int(size) if size.isdigit() else None, reply.get("ETag", ""), _age(reply)
        )

    async def size(self, key: str) -> int:
        return (await self._call("head_object", key))["ContentLength"]

    async def put(self, key: str, body: Body, only_new: bool, guard: Guard) -> str:
        condition = {"IfNoneMatch": "*"} if only_new else {}
        if body.size > 2 * PART_BYTES:
            return await self._put_in_parts(key, body, condition, guard)
        content = body.cut(0, body.size)
        await guard()
        return (await self._call("put_object", key, Body=content, **condition)).get("ETag", "")

    async def delete(self, keys: Sequence[str]) -> None:
        doomed = {"Objects": [{"Key": self._root + key} for key in keys], "Quiet": True}
        for refusal in (await self._call("delete_objects", None, Delete=doomed)).get("Errors", []):
            if refusal.get("Code") != "NoSuchKey":
                raise _refusal(200, refusal)

    async def list(self, folder: str, after: str, page: str | None) -> Page:
        where = {"Prefix": self._root + (folder and folder + "/")}
        if page or after:
            where |= {"ContinuationToken": page} if page else {"StartAfter": self._root + after}
        reply = await self._call("list_objects_v2", None, **where)
        entries = [entry for entry in reply.get("Contents", []) if not entry["Key"].endswith("/")]
        sizes = {entry["Key"].removeprefix(self._root): entry["Size"] for entry in entries}
        return Page(sizes, reply["NextContinuationToken"] if reply.get("IsTruncated") else None)

    async def _put_in_parts(
        self, key: str, body: Body, condition: dict[str, str], guard: Guard
    ) -> str:
        await guard()
        upload = {"UploadId": (await self._call("create_multipart_upload", key))["UploadId"]}

        async def send(part: tuple[int, tuple[int, int]]) -> dict[str, Any]:
            number, content = {"PartNumber": part[0]}, body.cut(*part[1])
            reply = await driver.retrying(
                lambda: self._call("upload_part", key, Body=content, **upload, **number),
                self.attempts,
            )
            return {"ETag": reply["ETag"], **number}

        try:
            bounds = driver.ranges(0, body.size, max(PART_BYTES, -(-body.size // _MOST_PARTS)))
            parts = {"Parts": await loop.each(send, enumerate(bounds, 1), _PARTS_AT_ONCE)}
            await guard()
            reply = await self._call(
                "complete_multipart_upload", key, MultipartUpload=parts, **upload, **condition
            )
        except BaseException:
            with suppress(Failure, OSError):
                await self._call("abort_multipart_upload", key, **upload)
            raise
        return reply.get("ETag", "")

    async def _call(self, method: str, key: str | None, **arguments: Any) -> Any:
        where = {"Bucket": self._bucket} | ({} if key is None else {"Key": self._root + key})
        try:
            async with asyncio.timeout(_STALLED_SECONDS):
                call = self._files._call_s3  # noqa: SLF001
                reply = await call(method, self._files.req_kw, **where, **arguments)
                if stream := reply.get("Body"):
                    try:
                        reply["Body"] = await stream.read()
                    finally:
                        stream.close()
                return reply
        except Exception as error:
            raise self._translated(error, key) from None

    def _translated(self, error: Exception, key: str | None) -> Exception:
        reply = getattr(error.__cause__, "response", None)
        if not isinstance(reply, dict):
            return _unanswered(error)
        status, about = reply["ResponseMetadata"].get("HTTPStatusCode"), reply.get("Error", {})
        if about.get("Code") == "NoSuchBucket":
            return UsageError(f"there is no bucket {self._bucket!r}; create it first")
        if key is not None and about.get("Code") in ("NoSuchKey", "404"):
            return FileNotFoundError(errno.ENOENT, "no such object", key)
        if status == 412:
            return FileExistsError(errno.EEXIST, "the object exists", key)
        return _PastTheEnd("no such range") if status == 416 else _refusal(status, about)


def _file_system(**options: Any) -> Any:
    files = import_extra("s3fs", "s3").S3FileSystem(**options)
    files.retries = 1
    if files.session is None:
        from aiobotocore.session import AioSession

        files.session = AioSession(**files.kwargs)
        files.session.register_component("data_loader", _descriptions())
    return files


@cache
def _descriptions() -> Any:
    """Parsing botocore's description of S3 is most of the cost of connecting, so do it once."""
    from botocore.loaders import create_loader

    return create_loader(os.environ.get("AWS_DATA_PATH"))


def _attempts(retries: Mapping[str, Any]) -> int:
    """Botocore's settings apply to our own attempts. Its `max_attempts` leaves out the first."""
    return retries.get("total_max_attempts", retries.get("max_attempts", driver.ATTEMPTS - 1) + 1)


def _age(reply: Any) -> float | None:
    with suppress(LookupError, ValueError, TypeError):
        now = parsedate_to_datetime(reply["ResponseMetadata"]["HTTPHeaders"]["date"])
        return (now - reply["LastModified"]).total_seconds() - 1  # Both are whole seconds.
    return None


def _refusal(status: int, about: Mapping[str, Any]) -> Failure:
    code = {401: errno.EACCES, 403: errno.EACCES, 501: errno.ENOTSUP}.get(status, errno.EIO)
    transient = status in _TRANSIENT_STATUSES or about.get("Code") in _TRANSIENT_CODES
    reason = f"the server answered {status} {about.get('Code')}: {about.get('Message')}"
    return Failure(reason, code, transient)


def _unanswered(error: Exception) -> Failure:
    import aiohttp
    from botocore import exceptions, parsers

    if isinstance(
        error, TimeoutError | exceptions.ReadTimeoutError | exceptions.ConnectTimeoutError
    ):
        return Failure("the request timed out", errno.ETIMEDOUT, transient=True)
    broken = (
        aiohttp.ClientError,
        ConnectionError,
        exceptions.ConnectionError,
        exceptions.HTTPClientError,
        exceptions.IncompleteReadError,
        exceptions.FlexibleChecksumError,
        parsers.ResponseParserError,
    )
    return Failure(f"{type(error).__name__}: {error}", transient=isinstance(error, broken))

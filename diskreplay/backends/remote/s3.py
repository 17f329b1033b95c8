"""S3 and servers like it, through s3fs's connection.

Its file methods hide what matters here: status codes, entity tags, the server's clock, and keys
that a bulk delete refused. So we make the S3 calls ourselves.
"""

import errno
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from diskreplay.backends.remote import driver, loop
from diskreplay.backends.remote.driver import Body, Driver, Failure, Guard, Page, Piece
from diskreplay.backends.remote.range_client import Declined
from diskreplay.backends.remote.s3_session import S3Session
from diskreplay.base.urls import Address
from diskreplay.errors import UsageError

PART_BYTES = 16 * 2**20

_MOST_PARTS = 10_000
_PARTS_AT_ONCE = 4
_CONNECTIONS = 128
# An access point's ARN stands for a bucket, and has slashes of its own.
_BUCKET = re.compile(r"(arn:[^/]*:(?:outpost/[^/]+/)?accesspoint/[^/]+|[^/]*)/?(.*)", re.S)
_TRANSIENT_CODES = {"RequestTimeout", "InternalError", "SlowDown", "BadDigest", "IncompleteBody"}
_STALE_CODES = {"ExpiredToken", "InvalidToken", "TokenRefreshRequired", "400"}


class _NotUnderstood(Failure):
    """The server may want the request in another form."""


class _Denied(Failure):
    """Other credentials may be let in."""


class _PastTheEnd(Failure):
    """A range starts after an object's last byte."""


class S3Driver(Driver):
    creates_atomically = True

    def __init__(self, address: Address, options: Mapping[str, Any]) -> None:
        self._bucket, root = _BUCKET.findall(address.location)[0]
        if not self._bucket or address.query or {"", ".", ".."} & {*(root or "-").split("/")}:
            raise UsageError(
                f"an S3 store's address is s3://bucket/folder, with no query and no empty, '.' or "
                f"'..' part; {address!r} was given otherwise"
            )
        self._root = root and root + "/"
        additional = options.get("s3_additional_kwargs") or {}
        self._content_type = additional.get("ContentType", "application/x-diskreplay")
        config = {"max_pool_connections": _CONNECTIONS, **(options.get("config_kwargs") or {})}
        self.attempts = _attempts(config.get("retries") or {})
        config["retries"] = {"total_max_attempts": 1}
        key, _, secret = map(unquote, address.login.partition(":"))
        login = {"key": key, "secret": secret} if address.login else {}
        ours = {"config_kwargs": config, "asynchronous": True, "skip_instance_cache": True}
        self._connection = loop.Connection.shared(S3Session, {**login, **options, **ours})
        self._session: S3Session = self._connection.client

    async def get(self, key: str, start: int, stop: int) -> Piece:
        try:
            reply = await self._call("get_object", key, Range=f"bytes={start}-{stop - 1}")
        except _PastTheEnd:
            return Piece(b"")
        headers = reply["ResponseMetadata"]["HTTPHeaders"]
        return driver.piece_of(reply["Body"], start, stop, headers)

    async def get_into(self, key: str, start: int, target: memoryview) -> Piece:
        try:
            return await self._session.get_into(self._bucket, self._root + key, start, target)
        except Declined as declined:
            if declined.status in driver.TRANSIENT_STATUSES:  # Asking again at once would not help.
                raise driver.refusal(declined.status, "to a range", wait=declined.wait) from None
        return await super().get_into(key, start, target)

    async def size(self, key: str) -> int:
        return (await self._call("head_object", key))["ContentLength"]

    async def put(self, key: str, body: Body, only_new: bool, guard: Guard) -> str:
        condition = {"IfNoneMatch": "*"} if only_new else {}
        if body.size > 2 * PART_BYTES:
            return await self._put_in_parts(key, body, condition, guard)
        content = body.cut(0, body.size)
        await guard()
        reply = await self._call("put_object", key, Body=content, **condition, **self._label(key))
        return reply.get("ETag", "")

    async def delete(self, keys: Sequence[str]) -> None:
        doomed = {"Objects": [{"Key": self._root + key} for key in keys], "Quiet": True}
        try:
            reply = await self._call("delete_objects", None, Delete=doomed)
        except _NotUnderstood:  # Older servers want a checksum that some newer ones refuse.
            self._session.wants_md5 = True
            reply = await self._call("delete_objects", None, Delete=doomed)
        for refusal in reply.get("Errors", []):
            if refusal.get("Code") != "NoSuchKey":
                raise _refusal(200, refusal)

    async def list(self, folder: str, after: str, page: str | None) -> Page:
        where = {"Prefix": self._root + (folder and folder + "/")}
        where |= {"ContinuationToken": page} if page else {}
        reply = None
        if after and not page and self._session.takes_start_after:
            try:
                start = self._root + after
                reply = await self._call("list_objects_v2", None, StartAfter=start, **where)
            except _NotUnderstood:  # As by S3 Express, whose listings have no order.
                self._session.takes_start_after = False
        reply = reply or await self._call("list_objects_v2", None, **where)
        entries = [entry for entry in reply.get("Contents", []) if not entry["Key"].endswith("/")]
        sizes = {entry["Key"].removeprefix(self._root): entry["Size"] for entry in entries}
        return Page(sizes, reply["NextContinuationToken"] if reply.get("IsTruncated") else None)

    async def abort_uploads(self) -> None:
        """One page is enough: a writer has far fewer than 1,000 uploads under way."""
        reply = await self._call("list_multipart_uploads", None, Prefix=self._root)
        for upload in reply.get("Uploads", []):
            key = upload["Key"].removeprefix(self._root)
            await self._call("abort_multipart_upload", key, UploadId=upload["UploadId"])

    async def _put_in_parts(
        self, key: str, body: Body, condition: dict[str, str], guard: Guard
    ) -> str:
        await guard()
        begun = await self._call("create_multipart_upload", key, **self._label(key))
        upload = {"UploadId": begun["UploadId"]}

        async def send(part: tuple[int, tuple[int, int]]) -> dict[str, Any]:
            number, content = {"PartNumber": part[0]}, body.cut(*part[1])
            await guard()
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

    def _label(self, key: str) -> dict[str, str]:
        """SeaweedFS gzips what has no type and looks like text, and unpacks 8 MB for each range."""
        return {} if key.endswith(".json") else {"ContentType": self._content_type}

    async def _call(self, method: str, key: str | None, **arguments: Any) -> Any:
        where = {"Bucket": self._bucket} | ({} if key is None else {"Key": self._root + key})
        for is_first in True, False:
            renewals = self._session.renewals
            try:
                return await self._session.call(method, **where, **arguments)
            except Exception as error:
                failure = self._translated(error, key)
            if not (
                is_first and isinstance(failure, _Denied) and await self._session.renew(renewals)
            ):
                break
        raise failure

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
        if status == 416:
            return _PastTheEnd("no such range")
        headers = reply["ResponseMetadata"].get("HTTPHeaders", {})
        return _refusal(status, about, driver.asked_wait(headers))


def _attempts(retries: Mapping[str, Any]) -> int:
    """Botocore's settings apply to our own attempts. Its `max_attempts` leaves out the first."""
    return retries.get("total_max_attempts", retries.get("max_attempts", driver.ATTEMPTS - 1) + 1)


def _refusal(status: int, about: Mapping[str, Any], wait: float = 0) -> Failure:
    code = about.get("Code")
    detail = f"{code}: {about.get('Message')}"
    failure = driver.refusal(status, detail, code in _TRANSIENT_CODES, wait)
    if status in (401, 403) or code in _STALE_CODES:
        return _Denied(str(failure), errno.EACCES)
    if status in (400, 411, 501) and not failure.transient:
        return _NotUnderstood(str(failure), failure.code)
    return failure


def _unanswered(error: Exception) -> Failure:
    import aiohttp
    from botocore import exceptions, parsers

    if isinstance(
        error, TimeoutError | exceptions.ReadTimeoutError | exceptions.ConnectTimeoutError
    ):
        return driver.timed_out()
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

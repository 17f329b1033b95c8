"""A process's connection to an S3 server: s3fs's client, and a lighter one for ranges.

Botocore finds the credentials, the region and the address, and signs every request of both.
"""

import asyncio
import base64
import hashlib
import os
import ssl
import time
import weakref
from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from typing import Any

from diskreplay.backends.remote.driver import Piece
from diskreplay.backends.remote.range_client import Declined, RangeClient, Template
from diskreplay.errors import import_extra

# A signature holds for 15 minutes, and botocore renews credentials 10 minutes before they end.
_SIGNED_SECONDS = 240
# Settings of the transport that only botocore's own can follow.
_OWN_TRANSPORT = "proxies", "client_cert", "connector_args", "http_session_cls"

_is_signing = ContextVar("is_signing", default=False)


class _Signed(Exception):
    """Stops a request that was made only to be signed."""

    def __init__(self, request: Any) -> None:
        self.request = request


class S3Session:
    """Stores with the same options share one.

    Attributes:
        takes_start_after, wants_md5: what the server's refusals have shown about it.
        renewals: how often new credentials were taken up.
    """

    def __init__(self, **options: Any) -> None:
        self.takes_start_after, self.wants_md5, self.renewals = True, False, 0
        self._options = options
        self._files = _file_system(options)
        self._retired: list[Any] = []
        self._clients: weakref.WeakSet[Any] = weakref.WeakSet()
        self._renewing, self._signing = asyncio.Lock(), asyncio.Lock()
        self._templates: dict[tuple[str, str], Template] = {}
        self._signed_at = 0.0
        self._tls: ssl.SSLContext | None = None
        config = options["config_kwargs"]
        read_timeout = config.get("read_timeout", self._files.read_timeout)
        connect_timeout = config.get("connect_timeout", self._files.connect_timeout)
        self._ranges = RangeClient(connect_timeout, read_timeout)
        self._sends_ranges = not any(config.get(name) for name in _OWN_TRANSPORT)

    async def call(self, method: str, **arguments: Any) -> Any:
        """One attempt at an S3 call, with any body read. Raises s3fs's errors."""
        files = self._files
        await self._prepare(files, arguments["Bucket"])
        reply = await files._call_s3(method, files.req_kw, **arguments)  # noqa: SLF001
        if stream := reply.get("Body"):
            try:
                reply["Body"] = await stream.read()
            finally:
                stream.close()
        return reply

    async def get_into(self, bucket: str, key: str, start: int, target: memoryview) -> Piece:
        """A range by the light client. Raises `Declined` if botocore must be asked instead."""
        if abs(time.time() - self._signed_at) > _SIGNED_SECONDS:
            self._templates, self._signed_at = {}, time.time()
        template = self._templates.get((bucket, key)) or await self._sign(bucket, key)
        try:
            return await self._ranges.get(template, self._tls, start, target)
        except Declined as declined:
            self._templates.pop((bucket, key), None)
            if declined.status in (0, 200, 206):  # It would only waste a request each time.
                self._sends_ranges, self._templates = False, {}
            raise

    async def renew(self, renewals: int) -> bool:
        """Whether there are other credentials than those used after this many renewals.

        Botocore reads a credentials file or the environment only once.
        """
        async with self._renewing:
            is_ours = not (self._files.anon or self._files.key or self._options.get("session"))
            if renewals == self.renewals and is_ours:
                with suppress(Exception):  # The refusal that led here says more.
                    fresh = _file_system(self._options)
                    if await _credentials(fresh) not in (None, await _credentials(self._files)):
                        self._retired.append(self._files)  # Requests may still be using it.
                        self._files, self._templates = fresh, {}
                        self.renewals += 1
            return renewals != self.renewals

    async def close(self) -> None:
        self._ranges.close()
        for files in [*self._retired, self._files]:
            with suppress(Exception):  # It has nothing to close until it has connected.
                await files._s3creator.__aexit__(None, None, None)  # noqa: SLF001

    async def _prepare(self, files: Any, bucket: str) -> None:
        from botocore.handlers import add_expect_header

        await files.set_session()
        if (client := await files.get_s3(bucket)) not in self._clients:
            self._clients.add(client)
            # Waiting for "100 Continue" has no time-out, and costs a round trip.
            client.meta.events.unregister("before-call.s3", add_expect_header)
            client.meta.events.register("before-sign.s3.DeleteObjects", self._add_md5)
            client.meta.events.register("before-send.s3.GetObject", _stop_if_signing)

    async def _sign(self, bucket: str, key: str) -> Template:
        """The range is not part of a signature, so one serves every read of an object."""
        from botocore.utils import get_environ_proxies

        async with self._signing:
            if template := self._templates.get((bucket, key)):
                return template
            request = await self._unsent_request(bucket, key) if self._sends_ranges else None
            if request is None:
                raise Declined(0)
            scheme = request.url.partition(":")[0]
            if not self._templates and scheme in get_environ_proxies(request.url):
                self._sends_ranges = False
                raise Declined(0)
            if scheme == "https" and self._tls is None:
                self._tls = await asyncio.to_thread(_tls_context, self._files)
            headers = {name: os.fsdecode(value) for name, value in request.headers.items()}
            return self._templates.setdefault((bucket, key), Template.of(request.url, headers))

    async def _unsent_request(self, bucket: str, key: str) -> Any:
        mark = _is_signing.set(True)
        try:
            await self.call("get_object", Bucket=bucket, Key=key)
        except Exception as error:
            return error.request if isinstance(error, _Signed) else None
        finally:
            _is_signing.reset(mark)

    def _add_md5(self, request: Any, **_: Any) -> None:
        if self.wants_md5 and "Content-MD5" not in request.headers:
            digest = hashlib.md5(request.body, usedforsecurity=False).digest()
            request.headers["Content-MD5"] = base64.b64encode(digest).decode()


def _stop_if_signing(request: Any, **_: Any) -> None:
    if _is_signing.get():
        raise _Signed(request)


async def _credentials(files: Any) -> Any:
    credentials = await files.session.get_credentials()
    return credentials and await credentials.get_frozen_credentials()


def _tls_context(files: Any) -> ssl.SSLContext:
    """Trusts what botocore would."""
    from botocore.httpsession import get_cert_path

    verify = files.client_kwargs.get("verify")
    if verify is None:
        verify = files.session.get_config_variable("ca_bundle")
    if verify is None:
        verify = os.environ.get("REQUESTS_CA_BUNDLE", True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if verify:
        with suppress(OSError):  # Then nothing is trusted, and botocore reports why.
            context.load_verify_locations(get_cert_path(verify))
    else:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _file_system(options: Mapping[str, Any]) -> Any:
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

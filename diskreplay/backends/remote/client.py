"""Requests that outlast passing faults, and whose errors name the object and no credential."""

import errno
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import fsspec

from diskreplay.backends.remote.azure import AzureDriver
from diskreplay.backends.remote.driver import Body, Driver, Failure, Guard, Piece, ranges, retrying
from diskreplay.backends.remote.gcs import GcsDriver
from diskreplay.backends.remote.generic import GenericDriver
from diskreplay.backends.remote.s3 import S3Driver
from diskreplay.base.urls import Address, Secrets, shown_url
from diskreplay.errors import Error, StorageError, UsageError

Result = TypeVar("Result")

_COMPARED_BYTES = 8 * 2**20
_KEYS_IN_A_DELETE = 1000
_SYSTEM_FAULTS = errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EIO, errno.EACCES
# By the class that fsspec has for the scheme, as a program may register another.
_DRIVERS = {"GCSFileSystem": GcsDriver, "AzureBlobFileSystem": AzureDriver}


async def unguarded() -> None:
    """The guard that allows everything."""


class BucketClient:
    """Its coroutines run on the process's loop."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.url = shown_url(url)
        self._secrets = Secrets(url, options)
        self._driver = self._connect(url, options)
        self.creates_atomically = self._driver.creates_atomically

    async def get(self, key: str, start: int, stop: int) -> Piece:
        if stop <= start:
            return Piece(b"")
        return await self._request("read", key, lambda: self._driver.get(key, start, stop))

    async def get_into(self, key: str, start: int, target: memoryview) -> Piece:
        return await self._request("read", key, lambda: self._driver.get_into(key, start, target))

    async def size(self, key: str) -> int:
        return await self._request("read", key, lambda: self._driver.size(key))

    async def pages(self, folder: str, after: str = "") -> AsyncIterator[dict[str, int]]:
        page = None

        async def next_page() -> Any:
            return await self._driver.list(folder, after, page)

        while True:
            sizes, page = await self._request("list", folder, next_page)
            yield {key: size for key, size in sizes.items() if key > after}
            if page is None:
                return

    async def list(self, folder: str, after: str = "") -> dict[str, int]:
        return {key: size async for page in self.pages(folder, after) for key, size in page.items()}

    async def create(self, key: str, body: Body, guard: Guard) -> str:
        """Returns the version. `FileExistsError` only if the object has other bytes.

        A request that seemed to fail may have been carried out, and then it is what the next one
        runs into. Even a first attempt may be a repeat: aiohttp resends on a broken connection.
        Commits and lease terms hold the time, so no two writers make the same bytes.
        """

        async def attempt() -> str:
            try:
                return await self._driver.put(key, body, True, guard)
            except FileExistsError:
                if (version := await self._version_holding(key, body)) is None:
                    raise
                return version

        return await self._request("write", key, attempt)

    async def accepts_twice(self, key: str, body: Body) -> bool:
        """Whether the back end lets us create an object that exists."""
        with suppress(FileExistsError):
            await self._request("write", key, lambda: self._driver.put(key, body, True, unguarded))
            return True
        return False

    async def replace(
        self, key: str, body: Body, guard: Guard, on_failure: Callable[[], None] = lambda: None
    ) -> None:
        """`on_failure` hears of each attempt that fails."""

        async def attempt() -> None:
            try:
                await self._driver.put(key, body, False, guard)
            except Failure:
                on_failure()
                raise

        await self._request("write", key, attempt)

    async def abort_uploads(self) -> None:
        await self._request("tidy", "", self._driver.abort_uploads)

    async def delete(self, keys: Sequence[str], guard: Guard) -> None:
        async def attempt() -> None:
            await guard()
            await self._driver.delete(some)

        for start, stop in ranges(0, len(keys), _KEYS_IN_A_DELETE):
            some = keys[start:stop]
            await self._request("remove", some[0], attempt)

    async def _version_holding(self, key: str, body: Body) -> str | None:
        """An object's version, if it has exactly these bytes."""
        with suppress(FileNotFoundError):
            for start, stop in ranges(0, body.size + 1, _COMPARED_BYTES):
                piece = await self._driver.get(key, start, stop)
                if piece.content != body.cut(start, stop):
                    return None
            return piece.version
        return None

    async def _request(self, verb: str, key: str, call: Callable[[], Awaitable[Result]]) -> Result:
        """Errors are made anew, as the library's own may hold credentials in their chain."""
        try:
            return await retrying(call, self._driver.attempts)
        except Failure as failure:
            reason = self._secrets.hide(str(failure))
            name = f"{self.url}/{key}".rstrip("/")
            error: Exception = StorageError(failure.code, f"could not {verb} {name}: {reason}")
        except (FileNotFoundError, FileExistsError) as plain:
            error = type(plain)(plain.errno, plain.strerror, key)
        except Error as ours:
            error = type(ours)(*ours.args)
        raise error

    def _connect(self, url: str, options: Mapping[str, Any]) -> Driver:
        address = Address.of(url)
        try:
            if address.scheme in ("s3", "s3a"):
                return S3Driver(address, options)
            kinds = () if "::" in url else fsspec.get_filesystem_class(address.scheme).__mro__
            drivers = (_DRIVERS[kind.__name__] for kind in kinds if kind.__name__ in _DRIVERS)
            return next(drivers, GenericDriver)(url, options)
        except Exception as error:
            reason = self._secrets.hide(str(error) or type(error).__name__)
            code = getattr(error, "errno", None)
        message = f"cannot open {self.url}: {reason}"
        raise StorageError(code, message) if code in _SYSTEM_FAULTS else UsageError(message)

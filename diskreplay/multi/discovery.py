"""Which stores an address names. This does not load the index."""

import glob
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import unquote

from diskreplay.backends.backend import FOLDER
from diskreplay.base.urls import Address, Secrets, absolute_url, shown_url
from diskreplay.errors import Error, StorageError, UsageError, import_extra
from diskreplay.multi.threads import each

Addresses = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
Options = Mapping[str, Any] | None


def find_stores(urls_or_glob: Addresses, storage_options: Options = None) -> list[str]:
    """List the stores that `open_many` would open.

    Args:
        urls_or_glob: a store, a folder whose children are stores, a glob, or a list of these.
        storage_options: fsspec's options for the URLs.

    Returns: the stores' absolute paths or URLs. A list keeps its order, and the stores that one
    entry names are sorted, with `run-2` before `run-10`.

    Raises: `UsageError` if an entry names no store.
    """
    found, empty = search(addresses(urls_or_glob), storage_options)
    if empty:
        raise nothing_at(empty[0])
    return found


def search(
    given: list[str], options: Options, known: Collection[str] = ()
) -> tuple[list[str], list[str]]:
    """The stores that some addresses name now, and the addresses that name none."""
    found = each(lambda address: stores_at(address, options, known), given, is_remote(given))
    empty = [address for address, urls in zip(given, found, strict=True) if not urls]
    return list(dict.fromkeys(url for urls in found for url in urls)), empty


def is_remote(given: list[str]) -> bool:
    return any("://" in address for address in given)


def nothing_at(address: str) -> UsageError:
    address = shown_url(address)
    if glob.has_magic(address):
        return UsageError(f"no diskreplay store matches {address}")
    return UsageError(f"there is no diskreplay store at {address}, nor directly under it")


def addresses(given: Any) -> list[str]:
    is_one = isinstance(given, str | bytes | os.PathLike) or not isinstance(given, Iterable)
    result = [absolute_url(address) for address in ([given] if is_one else given)]
    if not result:
        raise UsageError("the list of stores is empty")
    return result


def stores_at(address: str, options: Options, known: Collection[str] = ()) -> list[str]:
    """The stores that one address names now. Those in `known` cost no request of their own."""
    if address in known:
        return [address]
    with _asking(address, options):
        place = _Remote(address, options) if "://" in address else _Local()
        if place.is_store(address):
            return [address]
        candidates = place.children(address)
        if not candidates and glob.has_magic(address):
            candidates = place.matches(address)
        stores = [url for url in set(candidates) if url in known or place.is_store(url)]
    return sorted(stores, key=natural_order)


def natural_order(url: str) -> tuple[list[Any], str]:
    parts = re.split(r"([0-9]+)", url)
    return [int(part) if at % 2 else part for at, part in enumerate(parts)], url


class _Local:
    def is_store(self, url: str) -> bool:
        return os.path.isdir(os.path.join(url, FOLDER))

    def children(self, url: str) -> list[str]:
        return self.matches(os.path.join(glob.escape(url), "*"))

    def matches(self, pattern: str) -> list[str]:
        return [os.path.normpath(path) for path in glob.glob(pattern, recursive=True)]


class _Remote:
    """Whatever comes before the location in the address, such as a login, stays in the results."""

    def __init__(self, address: str, options: Options) -> None:
        from fsspec.core import url_to_fs

        scheme, login, _, _ = Address.of(address)
        self._start = f"{scheme}://{login}@" if login else f"{scheme}://"
        settings: dict[str, Any] = {"use_listings_cache": False}
        if scheme in ("s3", "s3a"):
            import_extra("s3fs", "s3")
            key, _, secret = map(unquote, login.partition(":"))
            settings |= {"key": key, "secret": secret} if login else {}
        try:
            self._files = url_to_fs(address, **{**settings, **(options or {})})[0]
        except (ImportError, ValueError, TypeError) as error:
            reason = Secrets(address, options or {}).hide(str(error))
            raise UsageError(f"cannot open {shown_url(address)}: {reason}") from None

    def is_store(self, url: str) -> bool:
        return bool(self._list(f"{url}/{FOLDER}"))

    def children(self, url: str) -> list[str]:
        folders = [entry["name"] for entry in self._list(url) if entry["type"] == "directory"]
        names = [folder.rstrip("/").rpartition("/")[2] for folder in folders]
        return [f"{url}/{name}" for name in names if not name.startswith(".")]

    def matches(self, pattern: str) -> list[str]:
        parent, _, name = pattern.rpartition("/")
        if not glob.has_magic(parent) and "**" not in name:  # One listing is enough.
            urls = self.children(parent)
            return [url for url in urls if fnmatchcase(url.rpartition("/")[2], name)]
        return [self._start + path.strip("/") for path in self._files.glob(shown_url(pattern))]

    def _list(self, url: str) -> list[dict[str, Any]]:
        try:
            return self._files.ls(shown_url(url), detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return []


@contextmanager
def _asking(address: str, options: Options) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # Each back end has error types of its own.
        reason = Secrets(address, options or {}).hide(str(error) or type(error).__name__)
        raise StorageError(f"could not list {shown_url(address)}: {reason}") from None

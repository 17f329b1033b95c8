"""Choosing the back end for a path or URL."""

from collections.abc import Mapping
from typing import Any

from diskreplay.backends.backend import Backend
from diskreplay.backends.local import LocalBackend
from diskreplay.base.urls import absolute_url, shown_url
from diskreplay.errors import UsageError, storage_errors


def open_backend(
    url: Any, storage_options: Mapping[str, Any] | None = None, cache_dir: Any = None
) -> Backend:
    url = absolute_url(url)
    folder = None if cache_dir is None else absolute_url(cache_dir)
    if folder and "://" in folder:
        raise UsageError(f"cache_dir must be a local folder, not {shown_url(folder)}")
    if "://" not in url:
        return LocalBackend(url, folder)
    with storage_errors(f"open {shown_url(url)}"):
        from diskreplay.backends.remote.bucket import BucketBackend  # Local stores need no fsspec.

        return BucketBackend(url, storage_options or {}, folder)

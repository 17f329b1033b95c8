"""Choosing the back end for a path or URL."""

import os
import re
from collections.abc import Mapping
from typing import Any

from diskreplay.errors import UsageError
from diskreplay.storage.local import LocalObjects
from diskreplay.storage.objects import Objects
from diskreplay.storage.remote.address import shown_url

__all__ = ["absolute_url", "open_objects", "shown_url"]

_MANGLED_URL = re.compile(r"(s3a?|gs|gcs|az|abfss?|https?|memory):/")


def absolute_url(url: Any) -> str:
    """The address of a store, in a form that stays true when the working folder changes."""
    try:
        text = os.fsdecode(url)
    except TypeError:
        text = ""
    if not text or "\0" in text:
        raise UsageError(f"a store's address is a path or a URL, not {shown_url(repr(url))}")
    text = text.removeprefix("file://").removeprefix("local://")
    if "://" in text:
        scheme, _, rest = text.partition("://")
        return f"{scheme}://{rest.rstrip('/')}"
    if mangled := _MANGLED_URL.match(text):
        scheme = mangled[1]
        raise UsageError(
            f"an address that starts with {scheme}:/ lacks a slash, which pathlib drops; give "
            f"{scheme}://... as text, or ./{scheme}:/... for a local folder"
        )
    return os.path.abspath(os.path.expanduser(text))


def open_objects(
    url: Any, storage_options: Mapping[str, Any] | None = None, cache_dir: Any = None
) -> Objects:
    url = absolute_url(url)
    folder = None if cache_dir is None else absolute_url(cache_dir)
    if folder and "://" in folder:
        raise UsageError(f"cache_dir must be a local folder, not {shown_url(folder)}")
    if "://" not in url:
        return LocalObjects(url, folder)
    from diskreplay.storage.remote.bucket import BucketObjects  # Local stores need no fsspec.

    return BucketObjects(url, storage_options or {}, folder)

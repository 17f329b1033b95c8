"""Choosing the back end for a path or URL."""

import os
from collections.abc import Mapping
from typing import Any

from diskreplay.errors import UsageError
from diskreplay.storage.local import LocalObjects
from diskreplay.storage.objects import Objects


def absolute_url(url: Any) -> str:
    """The address of a store, in a form that stays true when the working folder changes."""
    try:
        text = os.fsdecode(url)
    except TypeError:
        text = ""
    if not text or "\0" in text:
        raise UsageError(f"a store's address is a path or a URL, not {url!r}")
    text = text.removeprefix("file://").removeprefix("local://")
    return text.rstrip("/") if "://" in text else os.path.abspath(os.path.expanduser(text))


def open_objects(
    url: Any, storage_options: Mapping[str, Any] | None = None, cache_dir: Any = None
) -> Objects:
    url = absolute_url(url)
    folder = None if cache_dir is None else absolute_url(cache_dir)
    if "://" not in url:
        return LocalObjects(url, folder)
    raise UsageError(f"{url.partition('://')[0]}:// stores are not supported")

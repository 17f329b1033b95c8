"""Keeping credentials out of the settings that a trainer writes into its saves.

They stay in this process, and the settings get a random key to them in their place.
"""

import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

from diskreplay.base.urls import absolute_url, is_secret_name, shown_url

_KEY = "diskreplay_withheld"
# These only look like secrets, and a store is opened wrongly without them.
_HARMLESS_NAMES = {"signature_version", "SSEKMSKeyId"}
_HARMLESS_TOKENS = {"anon", "browser", "cache", "cloud", "google_default"}
_GONE: Any = object()


class Access(NamedTuple):
    """What opens a store. `is_whole` is false if another process withheld a part of it."""

    url: str
    options: dict[str, Any]
    is_whole: bool = True


_withheld: dict[str, Access] = {}


def withhold(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a replay buffer's settings, with no credential in `path` or `storage_options`."""
    access = supply(settings["path"], settings.get("storage_options"))
    url, options = shown_url(access.url), _public(access.options)
    if url == access.url and options == access.options:
        return dict(settings)
    key = secrets.token_hex(8)
    _withheld[key] = access
    path = settings["path"] if url == access.url else url
    return {**settings, "path": path, "storage_options": options | {_KEY: key}}


def supply(path: Any, storage_options: Mapping[str, Any] | None) -> Access:
    """Puts back what `withhold` took out, wherever the settings have not been changed since."""
    url, options = absolute_url(path), dict(storage_options or {})
    if (key := options.pop(_KEY, None)) not in _withheld:
        return Access(url, options, is_whole=key is None)
    kept = _withheld[key]
    public = _public(kept.options)
    for name, value in kept.options.items():
        if options.get(name, _GONE) == public.get(name, _GONE):
            options[name] = value
    return Access(kept.url if url == shown_url(kept.url) else url, options)


def _public(value: Any, is_secret: bool = False) -> Any:
    """Only plain values are known to hold no secret. A session or a signer may hold any."""
    if isinstance(value, Mapping):
        inner = {name: _public(each, is_secret or _hides(name)) for name, each in value.items()}
        kept = {name: each for name, each in inner.items() if each is not _GONE}
        return _GONE if is_secret and value and not kept else kept
    if isinstance(value, list | tuple):
        items = [_public(each, is_secret) for each in value]
        return value if items == list(value) else _GONE
    if isinstance(value, str) and (not is_secret or value in _HARMLESS_TOKENS):
        shown = shown_url(value)
        return value if shown == value.rstrip("/") else shown
    return value if isinstance(value, int | float | None) else _GONE


def _hides(name: Any) -> bool:
    return name == "headers" or (is_secret_name(name) and name not in _HARMLESS_NAMES)

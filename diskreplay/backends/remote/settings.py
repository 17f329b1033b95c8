"""What the environment may change about remote stores."""

import os
import tempfile
from contextlib import suppress

from diskreplay import checks
from diskreplay.backends.remote.lease import LONGEST_TERM
from diskreplay.errors import UsageError

_DISK_CACHE = "DISKREPLAY_DISK_CACHE"
_LEASE_SECONDS = "DISKREPLAY_LEASE_SECONDS"


def disk_cache_bytes() -> int:
    text = os.environ.get(_DISK_CACHE) or "10GB"
    return checks.byte_size(_DISK_CACHE, int(text) if text.isdecimal() else text)


def lease_seconds() -> float:
    text = os.environ.get(_LEASE_SECONDS) or "30"
    with suppress(ValueError):
        if 1 <= float(text) <= LONGEST_TERM:
            return float(text)
    raise UsageError(f"{_LEASE_SECONDS} must be from 1 to {LONGEST_TERM:g}, not {text!r}")


def local_folder(cache_dir: str | None) -> str | None:
    """The folder for a store's local side, or None if no default one can be written to."""
    if cache_dir is not None:
        try:
            os.makedirs(cache_dir, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cache_dir {cache_dir} cannot be used: {error.strerror}") from None
        return cache_dir
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    for folder in f"{home}/diskreplay", f"{tempfile.gettempdir()}/diskreplay-{os.getuid()}":
        with suppress(OSError):
            os.makedirs(folder, 0o700, exist_ok=True)
            if os.stat(folder).st_uid == os.getuid() and os.access(folder, os.W_OK):
                return os.path.abspath(folder)
    return None

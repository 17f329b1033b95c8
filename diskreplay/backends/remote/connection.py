"""One fsspec file system, shared by the open stores of a process that reach it the same way."""

import os
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from diskreplay.backends.remote import loop

_CLOSING_SECONDS = 2

_open: weakref.WeakValueDictionary[tuple[int, str], "Connection"] = weakref.WeakValueDictionary()


class Connection:
    """Closes `files` once no store refers to it."""

    def __init__(self, files: Any) -> None:
        self.files = files
        loop.file_systems()[id(files)] = files
        weakref.finalize(self, _close, files, os.getpid())

    @classmethod
    def shared(cls, make: Callable[..., Any], options: Mapping[str, Any]) -> "Connection":
        """Sharing bounds the sockets of a process that reads hundreds of stores."""
        environment = sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
        key = os.getpid(), repr((options, environment))
        return _open.get(key) or _open.setdefault(key, cls(make(**options)))


def _close(files: Any, pid: int) -> None:
    async def close() -> None:
        with suppress(Exception):  # Only s3fs, once it has connected, needs telling.
            await files._s3creator.__aexit__(None, None, None)  # noqa: SLF001
        del loop.file_systems()[id(files)]

    if pid == os.getpid():
        closing = loop.start(close())
        if not threading.current_thread().is_alive():  # The main thread, running exit handlers.
            with suppress(TimeoutError):
                closing.result(_CLOSING_SECONDS)

"""Making a destination change all at once, or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from diskreplay import buffer
from diskreplay.backends.registry import open_backend
from diskreplay.buffer import Buffer
from diskreplay.errors import Error, UsageError
from diskreplay.schema.field import Field
from diskreplay.storage.log import Log
from diskreplay.urls import absolute_url


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A hidden place to write, which takes the name `path` if all goes well."""
    _require_free(path)
    parent = next(folder for folder in path.parents if folder.exists())
    scratch = Path(tempfile.mkdtemp(prefix=f".{path.name[:100]}.partial-", dir=parent))
    try:
        yield scratch / path.name
        _require_free(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            path.rmdir()
        os.rename(scratch / path.name, path)
        _sync_folder(path.parent)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def transaction(
    store: Any, declared: Mapping[str, Field], storage_options: Mapping[str, Any] | None
) -> Iterator[Buffer]:
    """A writer whose steps are committed together at the end, if that is reached."""
    url = absolute_url(store)
    backend = open_backend(url, storage_options)
    if backend.is_local and not os.path.lexists(url):
        with staged(Path(url)) as path, _writer(str(path), "x", declared, None) as opened:
            yield opened
    elif Log(backend).newest() is not None:
        with _writer(url, "a", {}, storage_options) as opened:
            yield opened
    else:
        is_ours = False
        try:
            with _writer(url, "x", declared, storage_options) as opened:
                is_ours = True
                yield opened
        except BaseException:
            if is_ours:
                _remove(backend)
            raise


@contextmanager
def _writer(
    url: str, mode: str, declared: Mapping[str, Field], options: Mapping[str, Any] | None
) -> Iterator[Buffer]:
    opened = buffer.open(
        url, mode, schema=declared or None, flush_every=None, storage_options=options
    )
    try:
        yield opened
        opened.flush()
    except BaseException:
        opened._abandon()
        raise
    opened.close()


def _remove(backend: Any) -> None:
    """Take away a store that this import made in an empty folder or prefix."""
    with suppress(OSError, Error):
        backend.delete([key for key in backend.list() if not key.startswith("lost+found/")])
        for name in set(os.listdir(backend.url)) - {"lost+found"} if backend.is_local else ():
            shutil.rmtree(backend.path(name))


def _require_free(path: Path) -> None:
    is_empty_folder = path.is_dir() and not path.is_symlink() and not any(path.iterdir())
    if os.path.lexists(path) and not is_empty_folder:
        raise UsageError(f"{path} already exists; remove it, or choose another name")


def _sync_folder(folder: Path) -> None:
    with suppress(PermissionError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

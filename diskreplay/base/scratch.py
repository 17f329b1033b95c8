"""Folders for unfinished work. One that a killed process leaves is removed by the next."""

import fcntl
import glob
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from diskreplay.errors import StorageError

# It is locked while its folder is in use, and names the machine, as a lock may hold only there.
_OWNER = ".diskreplay-owner"
_RANDOM_DIGITS = 8


def fresh_name(prefix: str) -> str:
    return prefix + uuid.uuid4().hex[:_RANDOM_DIGITS]


def temporary_folder() -> AbstractContextManager[Path]:
    return scratch_folder(Path(tempfile.gettempdir(), fresh_name("diskreplay-")))


@contextmanager
def scratch_folder(folder: Path) -> Iterator[Path]:
    """Make a private folder with a `fresh_name`, and remove it after the block."""
    _remove_abandoned(folder)
    with ExitStack() as stack:
        try:
            folder.mkdir(0o700)
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            owner = stack.enter_context(open(folder / _OWNER, "xb", buffering=0))
        except OSError as error:
            raise StorageError(f"could not write in {folder.parent}: {error.strerror}") from error
        with suppress(OSError):  # Without a lock it stays unsigned, and nobody else removes it.
            fcntl.flock(owner, fcntl.LOCK_EX)
            owner.write(_machine())
        yield folder


def _remove_abandoned(like: Path) -> None:
    pattern = glob.escape(str(like)[:-_RANDOM_DIGITS]) + "[0-9a-f]" * _RANDOM_DIGITS
    for folder in glob.glob(pattern):
        with suppress(OSError):
            if os.lstat(folder).st_uid == os.geteuid() and _is_abandoned(Path(folder)):
                shutil.rmtree(folder)


def _is_abandoned(folder: Path) -> bool:
    """Raises `OSError` if it is in use, or has no owner's file."""
    with open(folder / _OWNER, "r+b") as owner:
        fcntl.flock(owner, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return owner.read() == _machine()


def _machine() -> bytes:
    return os.fsencode(os.uname().nodename) + b"\n"

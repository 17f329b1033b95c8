"""Objects as files in a local folder."""

import builtins
import fcntl
import os
import socket
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from diskreplay.batch import Array
from diskreplay.errors import LockedError, StorageError, UsageError
from diskreplay.storage.maps import map_file
from diskreplay.storage.objects import Bytes, Span, SyncFailed

LOCK = "_log/lock"
RESERVE = "_log/reserve"
TEMPORARY = "_log/tmp-"


class LocalObjects:
    """The `Objects` of a folder. A file appears under its name only once it is synced."""

    is_local = True

    def __init__(self, root: str, cache_dir: str | None = None) -> None:
        if os.path.lexists(root) and not os.path.isdir(root):
            raise UsageError(f"{root} is not a folder, so it cannot be a store")
        self.url = root
        self.scratch = cache_dir
        self._lock: int | None = None
        self._synced_folders: set[str] = set()

    def path(self, key: str) -> str:
        return f"{self.url}/{key}"

    def read(self, key: str, limit: int) -> bytes:
        return self.read_spans([Span(key, 0, limit, "")])[0]

    def load(self, keys: Sequence[str]) -> Iterator[Array]:
        for key in keys:
            with self._doing("read", key):
                content = map_file(self.path(key))
            yield content

    def read_spans(self, spans: Sequence[Span]) -> builtins.list[Bytes]:
        found = []
        for key, start, stop, _ in spans:
            with self._doing("read", key), open(self.path(key), "rb") as file:
                size = min(stop, os.fstat(file.fileno()).st_size) - start
                file.seek(start)
                found.append(file.read(max(size, 0)))
        return found

    def forget(self, spans: Sequence[Span]) -> None:
        """Files are read in place, so there is no copy to drop."""

    def list(self, folder: str = "") -> dict[str, int]:
        sizes: dict[str, int] = {}
        with (
            suppress(FileNotFoundError, NotADirectoryError),
            self._doing("list", folder),
            os.scandir(self.path(folder)) as entries,
        ):
            for entry in entries:
                key = f"{folder}/{entry.name}" if folder else entry.name
                if entry.is_dir(follow_symlinks=False):
                    sizes.update(self.list(key))
                else:
                    with suppress(FileNotFoundError):  # The writer has just removed it.
                        sizes[key] = entry.stat().st_size
        return sizes

    def is_empty(self, but: str) -> bool:
        with suppress(FileNotFoundError), self._doing("list", ""):
            return set(os.listdir(self.url)) <= {but, "lost+found"}
        return True

    def create(self, key: str, parts: Sequence[Bytes]) -> None:
        with self._doing("write", key), self._staged(key, parts, True) as staged:
            os.link(staged, self.path(key))

    def replace(self, key: str, parts: Sequence[Bytes], durable: bool = True) -> None:
        with self._doing("write", key), self._staged(key, parts, durable) as staged:
            os.replace(staged, self.path(key))

    def delete(self, keys: Iterable[str]) -> None:
        for key in keys:
            with suppress(FileNotFoundError), self._doing("remove", key):
                os.unlink(self.path(key))

    def lock(self) -> None:
        with self._doing("write", LOCK):
            self._make_folder(self.path("_log"))
            descriptor = os.open(self.path(LOCK), os.O_RDWR | os.O_CREAT, 0o666)
        for _ in range(10):  # `writer` holds the lock for an instant, to test it.
            if _try_lock(descriptor, fcntl.LOCK_EX):
                break
            time.sleep(0.01)
        else:
            os.close(descriptor)
            raise LockedError(
                f"{self.url} already has a writer ({self.writer() or 'just closed'}); "
                "close it, or open with mode='r'"
            )
        self._lock = descriptor
        self.scratch = self.scratch or self.path("_log")
        with suppress(OSError):
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
        self.delete([key for key in self.list("_log") if key.startswith(TEMPORARY)])

    def unlock(self) -> None:
        if self._lock is not None:
            with suppress(OSError):
                os.ftruncate(self._lock, 0)
                fcntl.flock(self._lock, fcntl.LOCK_UN)
        self.abandon()

    def writer(self) -> str | None:
        with suppress(OSError), open(self.path(LOCK), "rb") as file:
            if not _try_lock(file.fileno(), fcntl.LOCK_SH):
                return file.read(200).decode(errors="replace") or "another process"
        return None

    def keep_reserve(self, size: int) -> None:
        with suppress(OSError), open(self.path(RESERVE), "ab", buffering=0) as file:
            missing = size - file.tell()
            if missing > 0:
                file.write(os.urandom(missing))  # Zeros would take no space on some disks.
            elif missing < 0:
                file.truncate(size)

    def abandon(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    @contextmanager
    def _staged(self, key: str, parts: Sequence[Bytes], durable: bool) -> Iterator[str]:
        """A finished temporary file, for the caller to give its name."""
        folder = os.path.dirname(self.path(key))
        self._make_folder(folder)
        staged = self.path(TEMPORARY + uuid.uuid4().hex)
        try:
            with open(staged, "xb") as file:
                file.writelines(parts)
                file.flush()
                if durable:
                    _sync(file.fileno(), self.path(key))
            yield staged
            if durable:
                _sync_folder(folder)
        finally:
            with suppress(OSError):
                os.unlink(staged)

    def _make_folder(self, folder: str) -> None:
        """Make a folder durably. One that a killed writer made may never have been synced."""
        inside = folder.startswith(self.url)
        if folder in self._synced_folders or (not inside and os.path.isdir(folder)):
            return
        parent = os.path.dirname(folder)
        self._make_folder(parent)
        with suppress(FileExistsError):
            os.mkdir(folder)
        with suppress(PermissionError):  # The store's parent may be closed to listing.
            _sync_folder(parent)
        self._synced_folders.add(folder)

    @contextmanager
    def _doing(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except (FileExistsError, StorageError):
            raise
        except OSError as error:
            if verb != "write" and isinstance(error, FileNotFoundError | NotADirectoryError):
                raise FileNotFoundError(error.errno, error.strerror, key) from None
            message = f"could not {verb} {self.path(key)}: {error.strerror or error}"
            raise StorageError(error.errno, message) from error


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _sync(descriptor: int, name: str) -> None:
    try:
        if hasattr(fcntl, "F_FULLFSYNC"):  # On macOS, fsync stops at the drive's cache.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        else:
            os.fsync(descriptor)
    except OSError as error:
        raise SyncFailed(error.errno, f"could not sync {name}: {error.strerror}") from error


def _sync_folder(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        _sync(descriptor, folder)
    finally:
        os.close(descriptor)

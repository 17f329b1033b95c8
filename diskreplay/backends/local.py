"""Objects as files in a local folder."""

import builtins
import errno
import fcntl
import os
import resource
import socket
import threading
import time
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

import numpy as np

from diskreplay.backends.backend import (
    COMMITS,
    FOLDER,
    Bytes,
    Hold,
    Mapped,
    Permit,
    Ranges,
    SyncFailed,
    Upload,
)
from diskreplay.base import forks
from diskreplay.batch import Array
from diskreplay.errors import LockedError, StorageError, UsageError
from diskreplay.kernels.files import read_ahead
from diskreplay.native.maps import map_file
from diskreplay.native.threads import run_each

LOCK = "_log/lock"
RESERVE = "_log/reserve"
TEMPORARY = "_log/tmp-"

_MOST_SYNCS, _SLOW_SYNC_SECONDS = 64, 0.02
_GROUP_BYTES = 2**25
_UNSUPPORTED = errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.ENOTTY
_NO_LINKS = errno.EPERM, errno.ENOTSUP, errno.ENOSYS
_WHOLE, _FOR_GOOD = np.array([[0, 2**62]]), Permit()

_lockers: "weakref.WeakSet[LocalBackend]" = weakref.WeakSet()


class LocalBackend:
    """The `Backend` of a folder. A file appears under its name only once it is synced."""

    is_local = True
    keeps_in_ram = False

    def __init__(self, root: str, cache_dir: str | None = None) -> None:
        if os.path.lexists(root) and not os.path.isdir(root):
            raise UsageError(f"{root} is not a folder, so it cannot be a store")
        self.url = root
        self.scratch = cache_dir
        self._lock: int | None = None
        self._relocking = threading.Lock()
        self._synced_folders: set[str] = set()
        self._syncs = _Syncs()

    def path(self, key: str) -> str:
        return f"{self.url}/{key}"

    def read(self, key: str, limit: int) -> bytes:
        with self._doing("read", key), open(self.path(key), "rb") as file:
            return file.read(min(limit, os.fstat(file.fileno()).st_size))

    def load(self, keys: Sequence[str]) -> Iterator[Array]:
        for key in keys:
            with self._doing("read", key):
                content = map_file(self.path(key))
            yield content

    def map(self, wanted: Sequence[Ranges]) -> builtins.list[Mapped]:
        """The disk starts on every range at once. Left to page faults, it would go one by one."""
        found = []
        for ranges in wanted:
            try:
                content = map_file(self.path(ranges.key), random_access=True)
            except OSError:
                with self._doing("read", ranges.key):
                    raise
            read_ahead(content, ranges.bounds)
            found.append(Mapped(content, _WHOLE, b"", _FOR_GOOD))
        return found

    def hold(self, wanted: Sequence[Ranges], is_lasting: bool) -> Hold:
        """Have the system read ahead, in order, which is far faster than a page at a time."""
        for ranges in wanted if hasattr(os, "posix_fadvise") else ():
            with suppress(OSError), open(self.path(ranges.key), "rb", 0) as file:
                for start, stop in ranges.bounds.tolist():
                    os.posix_fadvise(file.fileno(), start, stop - start, os.POSIX_FADV_WILLNEED)
        return Hold()

    def revocations(self) -> int:
        return 0

    def forget(self, ranges: Ranges) -> None:
        """Files are read in place, so there is no copy to drop."""

    def list(self, folder: str = "", after: str = "") -> dict[str, int]:
        sizes: dict[str, int] = {}
        with (
            suppress(FileNotFoundError, NotADirectoryError),
            self._doing("list", folder),
            os.scandir(self.path(folder)) as entries,
        ):
            for entry in entries:
                key = f"{folder}/{entry.name}" if folder else entry.name
                if entry.is_dir(follow_symlinks=False):
                    sizes.update(self.list(key, after))
                elif key > after:
                    with suppress(FileNotFoundError):  # The writer has just removed it.
                        sizes[key] = entry.stat().st_size
        return sizes

    def is_empty(self, but: str) -> bool:
        with suppress(FileNotFoundError), self._doing("list", ""):
            return set(os.listdir(self.url)) <= {but, "lost+found"}
        return True

    def create(self, key: str, parts: Sequence[Bytes]) -> None:
        self.create_all([Upload(key, parts)], [])

    def create_all(self, uploads: Iterable[Upload], created: builtins.list[str]) -> None:
        def name(staged: str, key: str) -> None:
            _name_exclusively(staged, self.path(key))
            created.append(key)

        self._write([uploads], name)

    def replace(self, key: str, parts: Sequence[Bytes], durable: bool = True) -> None:
        self._write([[Upload(key, parts)]], self._name_over, durable)

    def replace_all(self, *batches: Iterable[Upload]) -> None:
        self._write(batches, self._name_over)

    def delete(self, keys: Iterable[str]) -> None:
        for key in keys:
            with suppress(FileNotFoundError), self._doing("remove", key):
                self._confirm_lock()
                os.unlink(self.path(key))

    def lock(self) -> None:
        with self._doing("write", LOCK):
            self._sync_folders(set(), self._make_folder(self.path(FOLDER)))
            with forks.barred:
                self._lock = descriptor = _open_in_place(self.path(LOCK), os.O_RDWR | os.O_CREAT)
                _lockers.add(self)
            try:
                self._wait_for_lock(descriptor)
            except BaseException:
                self.abandon()
                raise
        self.scratch = self.scratch or self.path(FOLDER)
        with suppress(OSError):
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
        try:
            self._recover()
        except BaseException:
            self.unlock()
            raise

    def unlock(self) -> None:
        if self._lock is not None:
            with suppress(OSError):
                os.ftruncate(self._lock, 0)
                fcntl.flock(self._lock, fcntl.LOCK_UN)
        self.abandon()

    def writer(self) -> str | None:
        with (
            self._doing("read", LOCK),
            suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError),
            open(self.path(LOCK), "rb") as file,
            suppress(OSError),  # Where there are no locks, there is no writer.
        ):
            if not _try_lock(file.fileno(), fcntl.LOCK_SH):
                return file.read(200).decode(errors="replace") or "another process"
            fcntl.flock(file, fcntl.LOCK_UN)  # Closing is not enough, after a fork.
        return None

    def keep_reserve(self, size: int) -> None:
        with suppress(OSError), open(self.path(RESERVE), "ab", 0, opener=_open_in_place) as file:
            missing = size - file.tell()
            if missing > 0:
                file.write(os.urandom(missing))  # Zeros would take no space on some disks.
            elif missing < 0:
                file.truncate(size)

    def abandon(self) -> None:
        descriptor, self._lock = self._lock, None
        if descriptor is not None:
            os.close(descriptor)

    def _wait_for_lock(self, descriptor: int) -> None:
        for _ in range(10):  # `writer` holds the lock for an instant, to test it.
            try:
                if _try_lock(descriptor, fcntl.LOCK_EX):
                    return
            except OSError as error:
                if error.errno not in (errno.ENOLCK, *_UNSUPPORTED):
                    raise
                raise UsageError(
                    f"cannot write to {self.url}: its file system has no flock ({error.strerror}), "
                    "so two writers could destroy each other's commits. Mount it with locks "
                    "(Lustre: -o flock; NFS: without nolock), or keep the store on another "
                    "disk. Mode 'r' can read it"
                ) from None
            time.sleep(0.01)
        raise LockedError(
            f"{self.url} already has a writer ({self.writer() or 'just closed'}); "
            "close it, or open with mode='r'"
        )

    def _recover(self) -> None:
        """Drop a killed writer's unfinished files, and sync the commit that it may have named.

        Older commits are about to be deleted on the strength of that one.
        """
        with self._doing("write", FOLDER):
            keys = [f"{FOLDER}/{name}" for name in os.listdir(self.path(FOLDER))]
            self.delete([key for key in keys if key.startswith(TEMPORARY)])
            if COMMITS in keys:
                _sync_folder(self.path(COMMITS))

    def _confirm_lock(self) -> None:
        """A lock is on a file, not on its name: deleting the file lets another writer in."""
        with self._relocking:
            if self._lock is None:
                return
            if not os.path.lexists(self.path(LOCK)):
                with suppress(FileExistsError):
                    fresh = _open_in_place(self.path(LOCK), os.O_RDWR | os.O_CREAT | os.O_EXCL)
                    if _try_lock(fresh, fcntl.LOCK_EX):
                        self._lock, fresh = fresh, self._lock
                    os.close(fresh)
            if not os.path.samestat(os.fstat(self._lock), os.stat(self.path(LOCK))):
                raise LockedError(
                    f"{self.path(LOCK)} was replaced, so another writer may have the store; "
                    "changes since the last commit are not saved"
                )

    def _write(
        self,
        batches: Iterable[Iterable[Upload]],
        name: Callable[[str, str], None],
        durable: bool = True,
    ) -> None:
        """Sync files side by side, name them, and then sync each of a batch's folders once."""
        folders: set[str] = set()
        made: set[str] = set()
        with closing(self._stage_all(batches, durable)) as files:
            for file in files:
                if file is not None:
                    key, staged = file
                    with self._doing("write", key):
                        folders.add(folder := os.path.dirname(self.path(key)))
                        made |= self._make_folder(folder)
                        self._confirm_lock()
                        name(staged, key)
                elif durable:
                    self._sync_folders(folders, made)
                    folders, made = set(), set()

    def _stage_all(
        self, batches: Iterable[Iterable[Upload]], durable: bool
    ) -> Generator[tuple[str, str] | None, None, None]:
        """Each key with a finished temporary file, and None after each batch."""
        staged: dict[str, str] = {}

        def stage(upload: Upload) -> None:
            with self._doing("write", upload.key):
                staged[upload.key] = path = self.path(TEMPORARY + uuid.uuid4().hex)
                self._stage(path, *upload[:2], durable)

        for group in _groups(batches):
            try:
                self._syncs.each(stage, [upload for upload in group if upload], durable)
                yield from (upload and (upload.key, staged[upload.key]) for upload in group)
            finally:
                while staged:
                    with suppress(OSError):
                        os.unlink(staged.popitem()[1])

    def _stage(self, path: str, key: str, parts: Sequence[Bytes], durable: bool) -> None:
        with open(path, "xb") as file:
            file.writelines(parts)
            file.flush()
            if durable:
                with _syncing(self.path(key)):
                    _sync_file(file.fileno())

    def _name_over(self, staged: str, key: str) -> None:
        os.replace(staged, self.path(key))

    def _make_folder(self, folder: str) -> set[str]:
        """Returns the folders whose names need a sync, as does one that a killed writer made."""
        inside = folder.startswith(self.url)
        if folder in self._synced_folders or (not inside and os.path.isdir(folder)):
            return set()
        above = self._make_folder(os.path.dirname(folder))
        with suppress(FileExistsError):
            os.mkdir(folder)
        return above | {folder}

    def _sync_folders(self, changed: set[str], made: set[str]) -> None:
        """Make durable the names in the `changed` folders, and those of the `made` ones."""
        children = {os.path.dirname(folder): folder for folder in made}

        def sync(folder: str) -> None:
            with self._doing("write", os.path.relpath(folder, self.url)):
                _sync_folder(folder) if folder in changed else sync_name(children[folder])

        self._syncs.each(sync, sorted(changed | children.keys()), True)
        self._synced_folders |= made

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


def _groups(batches: Iterable[Iterable[Upload]]) -> Iterator[list[Upload | None]]:
    """As many uploads as may be in memory at once, with None after each batch."""
    group: list[Upload | None] = []
    size = 0
    for batch in batches:
        for upload in batch:
            group.append(upload)
            size += sum(memoryview(part).nbytes for part in upload.parts)
            if size >= _GROUP_BYTES or len(group) >= 4 * _MOST_SYNCS:
                yield group
                group, size = [], 0
        group.append(None)
    yield group


class _Syncs:
    """A slow sync mostly waits, and a disk can serve many with one write, so those go side by side.
    Threads would cost more than quick ones take."""

    _are_slow = True

    def each(self, work: Callable[[Any], None], items: Sequence[Any], syncs: bool) -> None:
        failed_syncs: list[SyncFailed] = []
        waiting = deque(items)

        def attempt(item: Any) -> None:
            began = time.monotonic()
            try:
                work(item)
            except SyncFailed as error:
                failed_syncs.append(error)
                raise
            if syncs:
                self._are_slow = time.monotonic() - began > _SLOW_SYNC_SECONDS

        while waiting and not self._are_slow:
            attempt(waiting.popleft())
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0] % 2**63  # Each sync needs one.
        try:
            run_each(attempt, waiting, min(descriptors // 16, _MOST_SYNCS))
        finally:
            if failed_syncs:  # No other failure may hide one.
                raise failed_syncs[0]


def sync_name(path: str) -> None:
    """Make a new name durable, unless the folder that holds it is closed to listing."""
    with suppress(PermissionError):
        _sync_folder(os.path.dirname(path))


def _open_in_place(path: str, flags: int) -> int:
    """For the files that are written in place: a link must not lead that out of the store."""
    return os.open(path, flags | os.O_NOFOLLOW, 0o666)


def _name_exclusively(staged: str, path: str) -> None:
    try:
        os.link(staged, path)
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        # Without hard links, as on exFAT, the writer's lock alone keeps the name free.
        if os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path) from None
        os.rename(staged, path)


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _sync_file(descriptor: int) -> None:
    if hasattr(fcntl, "F_FULLFSYNC"):  # On macOS, fsync stops at the drive's cache.
        with _unless_unsupported():  # As on a network share, where fsync is all there is.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def _sync_folder(folder: str) -> None:
    """A file system that cannot sync a folder, such as SMB, leaves its names to the server."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with _syncing(folder), _unless_unsupported():
            _sync_file(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _unless_unsupported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


@contextmanager
def _syncing(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"could not sync {name}: {error.strerror}"
        if error.errno in _UNSUPPORTED:
            message += ". Its file system has no fsync; write elsewhere, such as to a bucket's URL"
        raise SyncFailed(error.errno, message) from error


def _abandon_in_child() -> None:
    """A child that kept a lock's file open would hold the lock after its parent was killed."""
    for backend in list(_lockers):
        backend.abandon()


os.register_at_fork(after_in_child=_abandon_in_child)

"""Hearing of changes to mapped cache files, for one system call a read.

Touching a map whose file was cut short kills the process, and a chunk is verified only once. So a
cache file is mapped only where Linux's inotify reports every change to it.
"""

import ctypes
import os
import struct
import threading
from weakref import WeakValueDictionary

from diskreplay.backends.backend import Permit
from diskreplay.native.maps import libc

# A file was modified, moved out, moved in or deleted; the folder was deleted or moved.
_CHANGES = 0x2 | 0x40 | 0x80 | 0x200 | 0x400 | 0x800
_EVENT = struct.Struct("12xI")  # Ends with the length of the name that follows.
# ext4, XFS, Btrfs, F2FS, ZFS, tmpfs and overlayfs. Changes made by other machines would go unheard.
_LOCAL_DISKS = {0xEF53, 0x58465342, 0x9123683E, 0xF2F52010, 0x2FC12FC1, 0x01021994, 0x794C7630}


class _Watcher:
    """One for the process, as the system allows each user only a few."""

    def __init__(self) -> None:
        self._events = -1
        self._turn = threading.RLock()
        self._permits: WeakValueDictionary[bytes, Permit] = WeakValueDictionary()
        self._revoked = 0

    def permit(self, folder: str, name: str) -> Permit | None:
        """To be taken before the file is opened. None if it cannot be watched."""
        path, about = os.fsencode(folder), (ctypes.c_uint32 * 64)()
        is_known = hasattr(libc, "inotify_init1") and libc.statfs(path, about) == 0
        if not is_known or about[0] not in _LOCAL_DISKS:
            return None
        with self._turn:
            if self._events < 0:
                self._events = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            if libc.inotify_add_watch(self._events, path, _CHANGES) < 0:
                return None
            self.poll()
            return self._permits.setdefault(name.encode(), Permit())

    def poll(self) -> int:
        """Revoke the permits of files that have changed, and count all revoked so far."""
        with self._turn:
            while self._events >= 0:
                try:
                    events, end = os.read(self._events, 2**12), 0
                except BlockingIOError:
                    break
                while end < len(events):
                    start = end + _EVENT.size
                    end = start + _EVENT.unpack_from(events, end)[0]
                    self._revoke(events[start:end].rstrip(b"\0"))
            return self._revoked

    def restart(self) -> None:
        """In a forked child, which must not take the parent's events."""
        if self._events >= 0:
            os.close(self._events)
        self._events, self._turn = -1, threading.RLock()
        self._revoke(b"")

    def _revoke(self, name: bytes) -> None:
        """An event without a name is about the folder, or says that events were lost."""
        for each in [name] if name else list(self._permits):
            if permit := self._permits.pop(each, None):
                permit.is_revoked = True
                self._revoked += 1


watcher = _Watcher()
os.register_at_fork(after_in_child=watcher.restart)

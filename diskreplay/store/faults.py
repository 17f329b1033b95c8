"""Failures of background work, held until a call can raise them."""

from diskreplay.backends.backend import SyncFailed
from diskreplay.errors import LockedError, OutOfMemory, StorageError
from diskreplay.kernels.signals import Shield


class Faults:
    """After a failed sync, a takeover or a torn change, the store must be reopened to write."""

    def __init__(self) -> None:
        self.latest: Exception | None = None
        self.fatal: Exception | None = None
        self.shield = Shield(guards_changes=True)

    def note(self, error: Exception, pending: bool = True, fatal: bool = False) -> None:
        """With `pending`, no caller has seen the error yet."""
        if isinstance(error, MemoryError) and not isinstance(error, OutOfMemory):
            error = OutOfMemory.like(error)
        if fatal or isinstance(error, SyncFailed | LockedError):
            self.fatal = self.fatal or error
        if pending or self.fatal:
            self.latest = error

    def raise_fatal(self) -> None:
        if self.shield.is_broken:
            self.note(StorageError("a repeated signal cut a change short"), fatal=True)
        if isinstance(self.fatal, LockedError):
            raise LockedError(str(self.fatal))
        if self.fatal:
            raise StorageError(f"{self.fatal}; reopen the store to write again") from self.fatal

    def raise_latest(self) -> None:
        self.raise_fatal()
        error, self.latest = self.latest, None
        if error:
            raise error

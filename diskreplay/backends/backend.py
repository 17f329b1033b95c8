"""What the rest of the store needs from a disk or a bucket."""

import builtins
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from diskreplay.batch import Array
from diskreplay.errors import CorruptionError, StorageError

FOLDER = "_log"
COMMITS = "_log/commits"

# Anything with the buffer protocol: bytes, or a contiguous array.
Bytes = Any


class Reuse(Enum):
    """How likely the bytes around some ranges are to be read, which decides what is cached."""

    RARE = auto()  # The caller keeps what it reads, so nothing more is fetched.
    USUAL = auto()
    OFTEN = auto()  # Cached first. Without a disk cache, RAM has them while their map is kept.


class Ranges(NamedTuple):
    """Parts of an object that never changes.

    Attributes:
        tag: identifies the object's content.
        size: the object's, as it was written.
        bounds: a start and a stop for each part, in order, within `size`.
    """

    key: str
    tag: str
    size: int
    bounds: Array
    reuse: Reuse = Reuse.USUAL


class Permit:
    """Lets a map be kept between reads, until the file behind it changes or its hold ends."""

    is_revoked = False


class Hold:
    """Keeps parts of objects at hand, until it is dropped."""

    def wait(self) -> None:
        """Return once they have come, or have failed to. Mapping them reports a failure."""


class Mapped(NamedTuple):
    """An object's bytes, each at its own offset.

    Attributes:
        content: not of the size asked for if the object is not, or changed during the call.
        bounds: the parts that may be touched: those asked for, and perhaps more.
        version: differs between two objects that have had the same key, in a bucket.
        permit: None for a copy in memory, which is not worth keeping after the read.
    """

    content: Array
    bounds: Array
    version: bytes
    permit: Permit | None


class Upload(NamedTuple):
    """An object to write. With a `tag`, as in `Ranges`, a copy may be cached for reading."""

    key: str
    parts: Sequence[Bytes]
    tag: str = ""


class MissingObject(CorruptionError):
    """A listed object is gone. For a reader, the writer may have removed it since."""


class SyncFailed(StorageError):
    """The disk could not confirm a write, so nothing written since can be trusted."""


def wiped(url: str) -> str:
    """Why a writer has lost a store that nobody took over."""
    return (
        f"the store at {url} was deleted while this writer had it open; nothing more can be saved"
    )


class Backend(Protocol):
    """Named objects under one root.

    Reading a missing object raises `FileNotFoundError`. Any other failure is a `StorageError`.

    Attributes:
        url: the root, fit to show in a message.
        is_local: whether `url` is a folder, and the writer's lock dies with its process.
        keeps_in_ram: whether RAM stands in for a disk cache, for what is `Reuse.OFTEN`.
        scratch: a local folder for nameless working files, or None for the system's.
    """

    url: str
    is_local: bool
    keeps_in_ram: bool
    scratch: str | None

    def read(self, key: str, limit: int) -> bytes:
        """At most `limit` bytes from the start of an object."""

    def load(self, keys: Sequence[str]) -> Iterable[Array]:
        """Whole objects, in order, as byte arrays that are mapped when large."""

    def map(self, wanted: Sequence[Ranges]) -> list[Mapped]:
        """Bring parts of objects into memory, all at once. The caller verifies them."""

    def hold(self, wanted: Sequence[Ranges], is_lasting: bool) -> Hold:
        """Start to fetch what will soon be mapped. `is_lasting` if many reads will want it."""

    def revocations(self) -> int:
        """Revoke the permits of maps that are no longer safe, and count all revoked so far."""

    def forget(self, ranges: Ranges) -> None:
        """Drop any cached copy of an object that proved damaged."""

    def list(self, folder: str = "", after: str = "") -> dict[str, int]:
        """The key and size of every object under a folder, at any depth, that sorts after a key."""

    def is_empty(self, but: str) -> bool:
        """Whether the root holds nothing outside the folder `but`."""

    def create(self, key: str, parts: Sequence[Bytes]) -> None:
        """Write a new object durably, whole or not at all. `FileExistsError` if it exists.

        A bucket cannot tell who wrote an object with these very bytes, and counts it as written.
        """

    def create_all(self, uploads: Iterable[Upload], created: builtins.list[str]) -> None:
        """`create` each, in any order. `created` gains those made, to delete if one fails."""

    def replace(self, key: str, parts: Sequence[Bytes], durable: bool = True) -> None:
        """Write an object, whole or not at all, over any older one."""

    def replace_all(self, *batches: Iterable[Upload]) -> None:
        """`replace` each, in any order within a batch, once the batch before it is durable."""

    def delete(self, keys: Iterable[str]) -> None:
        """Remove objects. Missing ones are skipped."""

    def lock(self) -> None:
        """Become the one writer, or raise `LockedError`."""

    def unlock(self) -> None:
        """Stop being the writer, if we are."""

    def writer(self) -> str | None:
        """Who holds the lock, if anyone does. Changes nothing."""

    def keep_reserve(self, size: int) -> None:
        """Set aside space that a commit can use on a full disk. Size 0 releases it."""

    def abandon(self) -> None:
        """In a forked child: let go of what belongs to the parent, without unlocking it."""


@contextmanager
def locked(backend: Backend) -> Iterator[None]:
    backend.lock()
    try:
        yield
    finally:
        backend.unlock()


def load_listed(backend: Backend, keys: Sequence[str]) -> Iterator[tuple[str, Array]]:
    """The address and the content of each of some objects that ought to exist."""
    contents = iter(backend.load(keys))
    for name in (f"{backend.url}/{key}" for key in keys):
        try:
            content = next(contents)
        except FileNotFoundError:
            raise MissingObject(f"{name} is missing") from None
        yield name, content


def create_together(backend: Backend, uploads: Iterable[Upload]) -> bool:
    """Create all of some objects, or none. False if a name is taken."""
    created: list[str] = []
    try:
        backend.create_all(uploads, created)
    except BaseException as error:
        with suppress(StorageError):
            backend.delete(created)
        if not isinstance(error, FileExistsError):
            raise
        return False
    return True

"""Page files: the parts of a large index that are read only when they are first needed.

A file starts with the size and the CRC-32C of each of its pages. A commit holds the SHA-256 of that
head. The pages follow, each a zstd frame and then its CRC-32C.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import google_crc32c
import numpy as np
import zstandard

from diskreplay import codecs
from diskreplay.backends.backend import Backend, Bytes, MissingObject, Ranges, Reuse
from diskreplay.batch import Array
from diskreplay.errors import CorruptionError
from diskreplay.kernels import tables
from diskreplay.native import maps
from diskreplay.native.threads import core_count
from diskreplay.storage.commit import MAX_EXPANSION, Blob, Commit

PAGES = "_log/pages"
# What a new store gets. The first is a power of 8, so that a page is a subtree of the sum tree.
PAGE_RECORDS = 512
FILE_PAGES = 256

_CRC_BYTES = 4
_MOST_HELD = 16_000  # Linux allows a process 65,530 maps.
_LISTING = np.dtype(
    [(name, "<i8") for name in ("group", "number", "born", "pages", "records", "size")]
    + [("digest", "V32")]
)


class PageFile(NamedTuple):
    """What a commit records about a file. `born` is at most the first commit to list it."""

    number: int
    born: int
    pages: int
    records: int
    size: int
    digest: bytes

    @property
    def key(self) -> str:
        return file_key(self.number)


def file_key(number: int) -> str:
    return f"{PAGES}/{number:012d}"


_NO_FILE = PageFile(-1, 0, 0, 0, 0, bytes(32))
_kept_maps: WeakValueDictionary[int, Array] = WeakValueDictionary()  # Those of all directories.


class Located(NamedTuple):
    """`which` of some pages a file holds, as `chunks` of memory that last as long as `files`."""

    which: Array
    chunks: Array
    files: object


class Encoded(NamedTuple):
    """The pages of a new file, end to end, and the size of each. An empty one has size 0."""

    body: Bytes
    sizes: Array
    records: int

    def to_file(self, number: int, born: int) -> tuple[PageFile, list[Bytes]]:
        body, head = np.frombuffer(self.body, np.uint8), np.zeros((len(self.sizes), 2), "<u4")
        ends = np.cumsum(self.sizes)[self.sizes > 0]
        head[:, 0] = self.sizes
        head[self.sizes > 0, 1:] = body[ends[:, None] + np.arange(-_CRC_BYTES, 0)].view("<u4")
        digest, size = hashlib.sha256(head.data).digest(), head.nbytes + len(body)
        return PageFile(number, born, len(head), self.records, size, digest), [head.tobytes(), body]


def encode_page(plain: bytes) -> bytes:
    frame = zstandard.compress(plain, 3)
    return frame + google_crc32c.value(frame).to_bytes(_CRC_BYTES, "little")


class Shelf:
    """Where a store's page files lie, and how large they are.

    Attributes:
        released: the files that the state has stopped listing since the last commit.
    """

    def __init__(self, backend: Backend | None = None, stored: dict[str, Any] | None = None):
        """`stored` is a header's account, which a commit of format 1 lacks."""
        self.backend = backend
        self.page_records: int = stored["records"] if stored else PAGE_RECORDS
        self.file_pages: int = stored["per_file"] if stored else FILE_PAGES
        self.released: list[PageFile] = []
        self.held: dict[PageFile, Array] = {}
        sizes = self.page_records, self.file_pages
        if {*map(type, sizes)} != {int} or self.page_records not in (8, 64, 512):
            raise ValueError("a page must have 8, 64 or 512 records, the limit")
        if self.file_pages not in [2**power for power in range(9)]:
            raise ValueError("the pages in a file must be a power of two up to the limit, 256")

    def hold(self, files: Sequence[PageFile]) -> None:
        """On a disk, map some files now, so that they can be read after a writer removes them."""
        assert self.backend is not None
        for file in files[:_MOST_HELD] if self.backend.is_local else ():
            with suppress(FileNotFoundError):
                (self.held[file],) = self.backend.load([file.key])

    def to_json(self) -> dict[str, int]:
        return {"records": self.page_records, "per_file": self.file_pages}


class Directory:
    """The files of one table or ledger. Each *group* of `per_file` consecutive pages has at most
    one, which holds that group's first pages."""

    def __init__(self, name: str, shelf: Shelf, per_file: int) -> None:
        self.shelf, self.per_file = shelf, per_file
        self.files: dict[int, PageFile] = {}
        self._blob = f"files/{name}"
        self._heads: dict[int, Array] = {}  # By group: each page's start, stop and CRC.
        self._maps: dict[int, Array] = {}  # Those that are kept, of files on a disk.
        self._changed: set[int] = set()
        self._captured: set[int] = set()

    def put(self, group: int, file: PageFile | None) -> None:
        if group in self.files:
            self.shelf.released.append(self.files[group])
        self._set(group, file)
        self._changed.add(group)

    def drop(self, groups: Iterable[int]) -> None:
        for group in self.files.keys() & set(groups):
            self.put(group, None)

    def forget(self, groups: Iterable[int]) -> None:
        """In a follower, as `drop`."""
        for group in list(groups):
            self._set(group, None)

    def are_short(self, groups: Array) -> Array:
        """Whether each has a file, which lacks its last pages."""
        pages = [self.files.get(group, _NO_FILE).pages for group in groups.tolist()]
        return np.array(pages, np.int64) % self.per_file > 0

    def groups_unlike(self, other: "Directory") -> set[int]:
        return {group for group, _ in self.files.items() ^ other.files.items()}

    def capture(self, whole: bool) -> dict[str, Blob]:
        self._captured |= self._changed
        self._changed = set()
        groups = sorted(self.files if whole else self._captured)
        listing = np.array([(g, *self.files.get(g, _NO_FILE)) for g in groups], _LISTING)
        return {self._blob: Blob(listing)} if groups else {}

    def confirm(self) -> None:
        self._captured = set()

    def apply(self, commit: Commit) -> list[int]:
        """Follow a commit. Returns the groups whose file came, went or was replaced."""
        told: dict[int, PageFile | None] = dict.fromkeys(self.files if commit.is_snapshot else ())
        if commit.has(self._blob):
            listing = commit.blob(self._blob).view(_LISTING)
            pages, size = listing["pages"], listing["size"]
            fits = (pages >= 0) & (pages <= self.per_file) & (8 * pages <= size) & (size < 2**40)
            if not np.all(fits & (listing["group"] >= 0) & (listing["number"] < 10**12)):
                raise ValueError(f"{self._blob!r} lists a file that passes the limits")
            for group, *file in listing.tolist():
                told[group] = PageFile(*file) if file[0] >= 0 else None
        changed = [group for group, file in told.items() if self.files.get(group) != file]
        for group in changed:
            self._set(group, told[group])
        return changed

    def locate(self, pages: Array) -> Located:
        """For sorted pages. Each one's CRC is the one that the commit vouches for."""
        files, wanted = {}, {}
        for group, members in groupby(pages.tolist(), self.per_file.__rfloordiv__):
            if group in self._maps:
                files[group] = self._heads[group], self._maps[group]
            elif group in self.files:
                own = np.array(list(members)) % self.per_file
                if own[0] < self.files[group].pages:
                    wanted[group] = own[own < self.files[group].pages]
        files |= self._fetch(wanted)
        which, chunks, wrong = tables.locate(pages, self.per_file, files)
        if wrong >= 0:
            raise self._unsound(pages[which[wrong]])
        return Located(which, chunks, files)

    def read_into(self, pages: Array, rows: Array, places: Array) -> Array:
        """Decompress sorted pages into those `places` of some rows. Returns which a file held."""
        which, chunks, files = self.locate(pages)
        if len(which):
            stretches = np.ones((len(which), 3), np.int64)
            stretches[:, 0] = pages[which]
            stretches[:, 2] = rows.ctypes.data + places[which] * rows.shape[1]
            form = codecs.ZSTD.format(1, rows.shape[1])
            if (page := form.decoding(chunks, stretches, (files, rows), core_count()).run()) >= 0:
                raise self._unsound(page)
        return which

    def read(self, pages: Sequence[int], size: int | None = None) -> Iterator[tuple[int, bytes]]:
        """Those of some sorted pages that a file holds, verified, and of any given `size`."""
        found, decoder = self.locate(np.array(pages, np.int64)), zstandard.ZstdDecompressor()
        for at, (address, length, *_) in zip(found.which, found.chunks.tolist(), strict=True):
            stored = maps.bytes_at(address, (length + _CRC_BYTES,)).tobytes()
            if (plain := _decode(decoder, stored, size)) is None:
                raise self._unsound(pages[at])
            yield pages[at], plain

    def salvage(self, size: int | None = None) -> tuple[list[tuple[int, bytes]], int]:
        """As `read`, all the pages that are intact, and a count of the others."""
        found, lost = [], 0
        for group, file in sorted(self.files.items()):
            pages = range(group * self.per_file, group * self.per_file + file.pages)
            try:
                found += list(self.read(pages, size))
            except CorruptionError:
                for page in pages:
                    try:
                        found += self.read([page], size)
                    except CorruptionError:
                        lost += 1
        return found, lost

    def damaged(self, page: int, why: str) -> CorruptionError:
        file = self.files.get(page // self.per_file)
        return CorruptionError(f"{self._name(file) if file else 'the index'} is damaged: {why}")

    def _unsound(self, page: int) -> CorruptionError:
        return self.damaged(page, f"page {page % self.per_file} fails its checksum")

    def _set(self, group: int, file: PageFile | None) -> None:
        self._maps.pop(group, None)
        self._heads.pop(group, None)
        if file is None:
            self.files.pop(group, None)
        else:
            self.files[group] = file

    def _fetch(self, wanted: dict[int, Array]) -> dict[int, tuple[Array, Array]]:
        """Each group's head, and content that has some pages of its file."""
        self._read_heads([group for group in wanted if group not in self._heads])
        contents = {group: self._maps[group] for group in wanted if group in self._maps}
        spans = {g: self._heads[g][own, :2] for g, own in wanted.items() if g not in contents}
        spans = {g: full for g, each in spans.items() if len(full := each[each[:, 0] < each[:, 1]])}
        contents.update(zip(spans, self._map(spans), strict=True))
        return {group: (self._heads[group], content) for group, content in contents.items()}

    def _read_heads(self, groups: list[int]) -> None:
        bounds = {group: np.array([[0, 8 * self.files[group].pages]]) for group in groups}
        for group, content in zip(groups, self._map(bounds), strict=True):
            file, backend = self.files[group], self.shelf.backend
            self._heads[group] = _read_head(self._name(file), file, content)
            if backend and backend.is_local and len(_kept_maps) < _MOST_HELD:
                self._maps[group] = _kept_maps[id(content)] = content

    def _map(self, bounds: dict[int, Array]) -> list[Array]:
        if not bounds:
            return []
        backend, files = self.shelf.backend, [self.files[group] for group in bounds]
        assert backend is not None
        held, parts = self.shelf.held, zip(files, bounds.values(), strict=True)
        wanted = [
            Ranges(f.key, f.digest.hex(), f.size, part, Reuse.RARE)
            for f, part in parts
            if f not in held
        ]
        try:
            mapped = iter(backend.map(wanted))
            found = [held[file] if file in held else next(mapped).content for file in files]
        except FileNotFoundError as error:
            raise MissingObject(f"{backend.url}/{error.filename} is missing") from None
        for file, content in zip(files, found, strict=True):
            _check_size(self._name(file), file, content)
        return found

    def _name(self, file: PageFile) -> str:
        assert self.shelf.backend is not None
        return f"{self.shelf.backend.url}/{file.key}"


def verify_file(name: str, file: PageFile, content: Array) -> None:
    """Check every byte of a file against its commit."""
    _check_size(name, file, content)
    for page, (start, stop, crc) in enumerate(_read_head(name, file, content).tolist()):
        if start < stop and _crc_of(content[start:stop].tobytes()) != crc:
            raise CorruptionError(f"{name} is damaged: page {page} fails its checksum")


def _check_size(name: str, file: PageFile, content: Array) -> None:
    if len(content) != file.size:
        raise CorruptionError(f"{name} is damaged: it has {len(content)} bytes, not {file.size}")


def _read_head(name: str, file: PageFile, content: Array) -> Array:
    head = content[: 8 * file.pages].tobytes()
    if hashlib.sha256(head).digest() != file.digest:
        raise CorruptionError(f"{name} is damaged: its head fails its checksum")
    sizes, crcs = np.frombuffer(head, "<u4").reshape(-1, 2).astype(np.int64).T
    if len(head) + sizes.sum() != file.size:
        raise CorruptionError(f"{name} is damaged: its head does not match its size")
    stops = len(head) + np.cumsum(sizes)
    return np.stack([stops - sizes, stops, crcs], axis=1)


def _crc_of(stored: bytes) -> int | None:
    """The one that a page ends with, if it is right."""
    own = int.from_bytes(stored[-_CRC_BYTES:], "little")
    return own if google_crc32c.value(stored[:-_CRC_BYTES]) == own else None


def _decode(decoder: zstandard.ZstdDecompressor, stored: bytes, size: int | None) -> bytes | None:
    """The size is checked first, so that a forged page cannot claim memory."""
    if _crc_of(stored) is None:
        return None
    try:
        claimed = zstandard.frame_content_size(stored)
        fits = 0 <= claimed <= MAX_EXPANSION + 64 * len(stored) if size is None else claimed == size
        return decoder.decompress(stored[:-_CRC_BYTES]) if fits else None
    except zstandard.ZstdError:
        return None

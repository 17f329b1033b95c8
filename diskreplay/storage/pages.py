"""Page files: the parts of a large index that are read only when they are first needed.

A file starts with the size and the CRC-32C of each of its pages. A commit holds the SHA-256 of that
head. The pages follow, each a zstd frame and then its CRC-32C.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
import zstandard

from diskreplay.backends.backend import Backend, Bytes, MissingObject, Ranges, Reuse
from diskreplay.batch import Array
from diskreplay.errors import CorruptionError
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

    def read(self, pages: Sequence[int], size: int | None = None) -> Iterator[tuple[int, bytes]]:
        """Those of some sorted pages that a file holds, verified, and of any given `size`."""
        wanted = {}
        for group, members in groupby(pages, lambda page: page // self.per_file):
            held = self.files.get(group, _NO_FILE).pages
            if own := [page % self.per_file for page in members if page % self.per_file < held]:
                wanted[group] = np.array(own)
        self._read_heads([group for group in wanted if group not in self._heads])
        wanted = {
            g: own[self._heads[g][own, 1] > self._heads[g][own, 0]] for g, own in wanted.items()
        }
        spans = {group: self._heads[group][own] for group, own in wanted.items() if len(own)}
        contents = self._map({group: each[:, :2] for group, each in spans.items()})
        decoder = zstandard.ZstdDecompressor()
        for (group, own), content in zip(spans.items(), contents, strict=True):
            for page, (start, stop, crc) in zip(wanted[group].tolist(), own.tolist(), strict=True):
                plain = _decode(decoder, content[start:stop].tobytes(), crc, size)
                if plain is None:
                    raise self.damaged(group * self.per_file, f"page {page} fails its checksum")
                yield group * self.per_file + page, plain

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

    def _set(self, group: int, file: PageFile | None) -> None:
        self._heads.pop(group, None)
        if file is None:
            self.files.pop(group, None)
        else:
            self.files[group] = file

    def _read_heads(self, groups: list[int]) -> None:
        bounds = {group: np.array([[0, 8 * self.files[group].pages]]) for group in groups}
        for group, content in zip(groups, self._map(bounds), strict=True):
            self._heads[group] = _read_head(
                self._name(self.files[group]), self.files[group], content
            )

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
        if start < stop and not _crc_holds(content[start:stop].tobytes(), crc):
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


def _crc_holds(stored: bytes, crc: int) -> bool:
    own = int.from_bytes(stored[-_CRC_BYTES:], "little")
    return google_crc32c.value(stored[:-_CRC_BYTES]) == own == crc


def _decode(
    decoder: zstandard.ZstdDecompressor, stored: bytes, crc: int, size: int | None
) -> bytes | None:
    """The size is checked first, so that a forged page cannot claim memory."""
    if not _crc_holds(stored, crc):
        return None
    try:
        claimed = zstandard.frame_content_size(stored)
        fits = 0 <= claimed <= MAX_EXPANSION + 64 * len(stored) if size is None else claimed == size
        return decoder.decompress(stored[:-_CRC_BYTES]) if fits else None
    except zstandard.ZstdError:
        return None

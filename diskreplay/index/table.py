"""A growing array of records that can say what changed since the last commit.

A small table lies whole in the commits. A *paged* one lies in page files, from which a page is
loaded when it is first needed. Commits then hold only its *loose* records: those that differ from
the files.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import CorruptionError
from diskreplay.index.changes import Changes
from diskreplay.index.encoding import Encoding
from diskreplay.index.marks import Marks
from diskreplay.index.patches import Patches
from diskreplay.index.watch import Watch
from diskreplay.kernels import tables
from diskreplay.native.sparse import Scratch, Sparse, slid
from diskreplay.storage.commit import Blob, Commit, blaming
from diskreplay.storage.pages import Directory, Encoded, PageFile, Shelf

# The states of a page. A kernel that needs an absent one marks it as wanted.
LOADED, ABSENT, WANTED = range(3)
# A table that holds more than this lets go of new pages once they are in a file.
HELD_BYTES = 2**30

_BLOCK_BYTES = 2**22
# Writing records of over this size costs more than anything else that is done with them.
_WIDE_BYTES = 64
_PAGE_BYTES = 2**15
_PAGES_A_TURN, _MOST_READ_AHEAD = 512, 2**12
_LEAST_SCATTERED = 8  # A turn that wants fewer pages is a lookup, and no sign of more to come.
_NO_POSITIONS = np.zeros(0, np.int64)


class Draft(NamedTuple):
    """A copy of a group's pages, from `first` on. The `skipped` before it have been dropped."""

    group: int
    first: int
    skipped: int
    pages: Array
    encoding: Encoding
    moves: int

    def encode(self) -> Encoded:
        return self.encoding.encode_pages(self.pages, self.skipped)


class Applied(NamedTuple):
    """What a commit did to a table, besides dropping records."""

    changed: Array
    added: range
    records: list[Array]
    unloaded: list[range]  # Pages.


class Table:
    """It has the records from position `start` to `count`, wherever their pages are loaded.

    Whoever changes one marks it in `dirty`. Loading may move `data`.

    Attributes:
        data: the records from position `base` on, which rises as the oldest pages are dropped.
        pages: the state of each page of `data`, which has `1 << shift` records.
        absent: how many pages are not loaded.
        moves: rises when positions change.
        generation: rises when they change in a way that a follower cannot repeat.
        fences: where records lie in order of id, the first id of each page that was ever written.
        check: whether some records are safe for kernels to follow.
    """

    def __init__(
        self,
        name: str,
        dtype: Any,
        scratch: Scratch | None,
        shape: tuple[int, ...] = (),
        shelf: Shelf | None = None,
        fill: float = 0,
    ) -> None:
        self.name, self._scratch, self._fill = name, scratch or Scratch(), fill
        self.data = np.zeros((0, *shape), dtype)
        self.encoding = Encoding(name, dtype, shape)
        self.record_bytes = self.encoding.record_bytes
        self.is_wide = self.record_bytes > _WIDE_BYTES
        shelf = shelf or Shelf()
        fitting = max(_PAGE_BYTES // max(self.record_bytes, 1), 1)
        self.shift = min(fitting, shelf.page_records).bit_length() - 1
        per_file = shelf.file_pages >> (max(self.record_bytes - 1, 0) // _PAGE_BYTES).bit_length()
        self.directory = Directory(name, shelf, max(per_file, 1))
        self._group_shift = self.shift + self.directory.per_file.bit_length() - 1
        is_keyed = "id" in (self.data.dtype.names or ())
        self.fences = Table(f"fences/{name}", np.int64, scratch, (), shelf) if is_keyed else None
        self.check: Callable[[Array], bool] | None = None
        self.generation = self.moves = 0
        self.changes = Changes(self._group_shift)
        self._empty()

    def _empty(self) -> None:
        self.start = self.count = self.absent = self._claimed_to = 0
        self.is_paged = False
        self._memory = Sparse(self._scratch, self.record_bytes << self.shift)
        self.pages = np.zeros(0, np.uint8)
        self._patches, self._passed = Patches(self._scratch), range(0)
        self.moves += 1
        self._view()

    @property
    def dirty(self) -> Marks:
        return self.changes.dirty

    @property
    def held(self) -> range:
        return range(self.start, self.count)

    @property
    def room(self) -> range:
        """The positions that `data` has."""
        return range(self.base, self.base + len(self.data))

    @property
    def held_bytes(self) -> int:
        return (self.count - self.start) * self.record_bytes

    @property
    def snapshot_cost(self) -> int:
        """The bytes that one would hold, as of the last `due_groups`. Wide records count twice."""
        if not self.is_paged:
            return self.held_bytes
        loose = sum(self.changes.loose_counts.values())
        return (loose * self.record_bytes << self.is_wide) + 48 * len(self.directory.files)

    # Reading and writing

    def read(self, positions: Array) -> Array:
        """The records at some positions, and any record at all for -1."""
        self.load(positions)
        return self.data.take(positions - self.base, axis=0, mode="clip")

    def column(self, name: str, positions: Array | int) -> Array:
        """One member of the records at some loaded positions."""
        return self.data[name][np.maximum(positions - self.base, 0) if self.base else positions]

    def span(self, lo: int, hi: int) -> Array:
        """A view of the records between two positions, from `start` on. It loads nothing."""
        return self.data[lo - self.base : max(hi, lo) - self.base]

    def write(self, positions: Array, records: Any) -> None:
        self.load(positions)
        self.data[positions - self.base] = records
        self.dirty.add(positions)

    def put(self, positions: Array, records: Array, is_news: bool = True) -> None:
        """As `write`, for loaded positions and records that fit exactly. It cannot fail."""
        tables.copy_loaded(self, positions, records, True)
        if is_news:
            self.dirty.add(positions)

    def blank(self, count: int) -> Array:
        """Records as they are until they are first set."""
        return np.full((count, *self.data.shape[1:]), self._fill, self.data.dtype)

    def all(self) -> Array:
        """The records from `start` on."""
        self.load_range()
        return self.span(self.start, self.count)

    def load(self, positions: Array) -> None:
        if self.absent and tables.want_positions(self, positions):
            self.load_wanted()

    def load_ids(self, ids: Array) -> None:
        """In a table that has fences, load the pages where these ids belong."""
        if self.absent and self.fences:
            self.fences.load_range()
            if tables.want_ids(self, ids):
                self.load_wanted()

    def load_along(self, starts: Array, lengths: Array | int, forward: bool, stop: int) -> None:
        """Load the steps that some links lead through, up to one that has a `stop` flag."""
        if self.absent:
            at = np.array(starts, np.int64).reshape(-1)
            left = np.full(len(at), lengths, np.int64)
            while tables.want_along(self, at, left, forward, stop):
                self.load_wanted()

    def position_from(self, wanted: int) -> int:
        """The position of the first record whose id is `wanted` or more."""
        self.load_ids(np.array([wanted]))
        return tables.position_from(self, wanted)

    def load_range(self, lo: int = 0, hi: int | None = None) -> None:
        if self.absent:
            first = max(lo, self.start) >> self.shift
            stop = self._pages_for(self.count if hi is None else min(hi, self.count))
            self.load_pages(first + np.flatnonzero(self.states(first, stop)))

    def load_like(self, other: "Table") -> None:
        """Load the pages that are loaded in another table, whose pages are as long."""
        if self.absent:
            pages = max(self.start, other.start) >> self.shift, self._pages_for(self.count)
            is_due = (self.states(*pages) != LOADED) & (other.states(*pages) == LOADED)
            self.load_pages(pages[0] + np.flatnonzero(is_due))

    def load_wanted(self) -> None:
        first = self.start >> self.shift
        states = self.states(first, self._pages_for(self.room.stop))
        wanted = np.flatnonzero(states == WANTED)
        states[wanted] = ABSENT
        self.load_pages(first + wanted)
        with suppress(CorruptionError):  # Damage is reported to whoever needs the page.
            self.load_pages(
                first + pages_ahead(states[: self._pages_for(self.count) - first], len(wanted))
            )
            if len(wanted) == 1:
                self._read_on(first + int(wanted[0]))

    def _read_on(self, page: int) -> None:
        """A pass in order asks for one page after another, so load as many again as it has had."""
        start = self._passed.start if page == self._passed.stop else page
        self._passed = range(start, page + 1 + min(page - start, _PAGES_A_TURN))
        self.load_range(page << self.shift, self._passed.stop << self.shift)

    def load_pages(self, pages: Array) -> None:
        """Load some absent pages, which are sorted."""
        step = max(2 * _BLOCK_BYTES // max(self._memory.rows.shape[1], 1), 1)
        for start in range(0, len(pages), step):
            self._load(pages[start : start + step])

    def _load(self, pages: Array) -> None:
        self._claim(pages)
        rows, places, size = self._memory.rows, pages - self._memory.base, 1 << self.shift
        stored = self.directory.read_into(pages, rows, places)
        self.encoding.unshuffle(rows, places[stored])
        by_page = self.data.reshape(len(rows), size, *self.data.shape[1:])
        if len(stored) < len(pages):
            by_page[np.delete(places, stored)] = self._fill
        self._patches.lay_over(self.data, self.base, pages << self.shift, size)
        if self.check and not self.check(rows[places].view(self.data.dtype).reshape(-1)):
            page = next(
                p for p, at in zip(pages, places, strict=True) if not self.check(by_page[at])
            )
            raise self.directory.damaged(page, f"table {self.name!r} is not consistent")
        self.pages[places] = LOADED
        self.absent -= len(pages)

    def states(self, first: int, stop: int) -> Array:
        """A view of those of some pages, from the first that is not dropped on."""
        return self.pages[first - self._memory.base : max(stop, first) - self._memory.base]

    def _set_states(self, first: int, stop: int, state: int) -> None:
        """It cannot fail. Unlike `fill`, assigning a number to a slice allocates."""
        states = self.states(first, stop)
        self.absent += len(states) * (state != LOADED) - int(np.count_nonzero(states))
        states.fill(state)

    def stretches_unlike(self, other: "Table") -> list[range]:
        """Where records may differ from this table's in another state, as both were loaded."""
        if not (self.is_paged and other.is_paged):
            return [self.held]
        groups = self.directory.groups_unlike(other.directory)
        groups |= self.changes.loose_counts.keys() | other.changes.loose_counts.keys()
        size = 1 << self._group_shift
        return [range(group * size, min((group + 1) * size, self.count)) for group in groups]

    def watch(self) -> Watch:
        return self.changes.watch()

    def news(self, watch: Watch) -> Array | None:
        """The sorted positions changed since a watch's last news, or None if any may have."""
        self.changes.collect(self.held)
        return watch.take()

    def changed(self) -> Array:
        """The positions that we have changed, and no commit holds."""
        return self.changes.unsent(self.held)

    def announce(self, positions: Array | range) -> None:
        """Tell the watches of a change that no commit needs to hear of."""
        self.changes.announce(positions, self.held)

    # Growing and shrinking

    def reserve(self, count: int) -> None:
        """Make room to write the records up to `count`."""
        if count > self._claimed_to:
            self.load_range(self.count >> self.shift << self.shift)
            ahead = min((count - self.start) // 8, _BLOCK_BYTES // max(self.record_bytes, 64))
            stop = self._pages_for(count + ahead)
            self._make_room(stop)
            self._claim(np.arange(self.count >> self.shift, stop))
            self._claimed_to = stop << self.shift

    def pad(self, count: int) -> None:
        """Grow by records that hold the fill value. In a paged table, they cost nothing yet."""
        end = min(self._pages_for(self.count) << self.shift, count) if self.is_paged else count
        self.reserve(end)
        self.span(self.count, end)[:] = self._fill
        self._extend(count, self._pages_for(end))
        self.changes.skip_to(count)

    def drop_below(self, position: int) -> None:
        """In a paged table, forget the whole pages below a position, even one past its end."""
        first, stop = self.start >> self.shift, position >> self.shift
        if first < stop:
            self._settle(self.start, min(stop << self.shift, self.count))
            self._set_states(first, stop, LOADED)
            self._memory.release(first, stop, for_good=True)
            group = stop // self.directory.per_file
            self.directory.drop([each for each in self.directory.files if each < group])
            self.start, self.count = stop << self.shift, max(self.count, stop << self.shift)

    def parts(self) -> list[object]:
        """What `keep` and `replace` change, for `undone_on_failure`."""
        own = [self, self.changes, self.directory, self.directory.shelf]
        return own + (self.fences.parts() if self.fences else [])

    def keep(self, keep: Array) -> None:
        """In a table that is not paged, close the gaps of the records that `keep` does not mark."""
        self.changes.squeeze(keep)
        self._gather(np.flatnonzero(keep))

    def replace(self, positions: Array) -> None:
        """Become the records at these loaded positions. The next commit holds them all anew."""
        self.changes.forget()
        self._gather(positions)
        self.generation += 1
        self.directory.drop(list(self.directory.files))
        if self.fences:
            self.fences.replace(_NO_POSITIONS)

    def _gather(self, positions: Array) -> None:
        source, base = self.data, self.base
        self._empty()
        self.reserve(len(positions))

        def move(block: slice) -> None:
            places = np.arange(block.start, block.stop)
            tables.move_records(self.data, places, source, positions[block] - base)

        in_blocks(len(positions), 16, move)
        self.count = len(positions)

    def _extend(self, count: int, first_absent: int) -> None:
        stop = self._pages_for(count)
        self._make_room(stop)
        if first_absent < stop:
            self._set_states(first_absent, stop, ABSENT)
            self._claimed_to = 0
        self.count = count

    def _make_room(self, stop: int) -> None:
        """Have the pages up to `stop`, and give up the addresses of those that were dropped."""
        memory = self._memory
        if stop > memory.base + len(self.pages):
            span = memory.span_for(self.start >> self.shift, stop)
            pages = slid(self.pages, span.start - memory.base, len(span))
            self.changes.slide(range(span.start << self.shift, span.stop << self.shift))
            memory.slide(span)
            self.pages = pages
            self._view()

    def _claim(self, pages: Array) -> None:
        try:
            self._memory.claim(pages)
        finally:
            self._view()

    def _view(self) -> None:
        shape = len(self._memory.rows) << self.shift, *self.data.shape[1:]
        self.data = np.ndarray(shape, self.data.dtype, self._memory.rows)
        self.base = self._memory.base << self.shift

    def _pages_for(self, count: int) -> int:
        return -(-count >> self.shift)

    # Writing pages

    def begin_paging(self) -> None:
        if not self.is_paged:
            self.changes.begin_paging(self.count)
            self.is_paged = True

    def due_groups(self, sparseness: int, limit: int) -> list[int]:
        """Those whose whole pages below `limit` have a loose record in every `sparseness`.

        So are the full ones whose file is short, or its last records might stay loose for ever.
        """
        self.changes.count_loose(self.held)
        shift, limit = self._group_shift, limit >> self.shift << self.shift
        counts = self.changes.loose_counts if self.record_bytes else {}
        groups, loose = np.array(sorted(counts.items()), np.int64).reshape(-1, 2).T
        sizes = np.minimum(groups + 1 << shift, limit) - np.maximum(groups << shift, self.start)
        beyond = np.clip(self.count, limit, np.maximum(groups + 1 << shift, limit)) - limit
        least = np.maximum(sizes // sparseness, 1 << self.shift)
        is_outgrown = (sizes == 1 << shift) & self.directory.are_short(groups)
        return groups[((loose - beyond >= least) | is_outgrown) & (sizes > 0)].tolist()

    def draft(self, group: int, limit: int) -> Draft | None:
        """None if the group has been dropped since it was due."""
        base, file = group * self.directory.per_file, self.directory.files.get(group)
        first = max(base, self.start >> self.shift)
        stop = min(base + self.directory.per_file, min(limit, self.count) >> self.shift)
        if not self.is_paged or stop <= first or (file and stop < base + file.pages):
            return None
        self.load_range(first << self.shift, stop << self.shift)
        pages = self._memory.rows[first - self._memory.base : stop - self._memory.base].copy()
        return Draft(group, first, first - base, pages, self.encoding, self.moves)

    def install(self, draft: Draft, file: PageFile, may_unload: bool = True) -> range:
        """List a draft's file. What has changed since stays loose. Returns the pages let go."""
        first = max(draft.first, self.start >> self.shift)
        stop = draft.first + len(draft.pages)
        if draft.moves != self.moves or stop <= first:
            self.directory.shelf.released.append(file)
            return range(0)
        lo, hi = first << self.shift, stop << self.shift
        is_new = draft.group not in self.directory.files
        differing = tables.differing(self, lo, draft.pages[first - draft.first :])
        self.changes.note_new(self.held)
        self._extend_fences(stop)
        self._settle(lo, hi)
        self.directory.put(draft.group, file)
        self.changes.resend(differing)
        if (
            len(differing)
            or not (is_new and may_unload)
            or self._memory.claimed_bytes <= HELD_BYTES
        ):
            return range(0)
        self._unload(first, stop)
        return range(first, stop)

    def shed(self) -> list[range]:
        """If the table holds too much, let go of the pages whose files say all, and return them."""
        if not self.is_paged or self._memory.claimed_bytes <= HELD_BYTES:
            return []
        self.changes.count_loose(self.held)
        lowest, size, shed = self.start >> self.shift, self.directory.per_file, []
        for group, file in self.directory.files.items():
            first, stop = max(group * size, lowest), group * size + file.pages
            if group not in self.changes.loose_counts and not self.states(first, stop).all():
                self._unload(first, stop)
                shed.append(range(first, stop))
        return shed

    def _extend_fences(self, stop: int) -> None:
        if (fences := self.fences) and fences.count < stop:
            first = max(fences.count, self.start >> self.shift)
            fences.reserve(stop)
            fences.span(fences.count, first)[:] = 0
            ids = self.span(first << self.shift, stop << self.shift)["id"][:: 1 << self.shift]
            fences.span(first, stop)[:], fences.count = ids, stop

    def _unload(self, first: int, stop: int) -> None:
        """It cannot fail."""
        self._set_states(first, stop, ABSENT)
        self._memory.release(first, stop)

    def _settle(self, lo: int, hi: int) -> None:
        patches = self._patches.without(lo, hi)
        self.changes.settle(lo, hi, self.held)
        self._patches = patches

    # Commits

    def capture(self, whole: bool) -> dict[str, Blob]:
        """Copies of the loose records, or of what differs from the last confirmed capture."""
        changed, first, kept = self.changes.capture(whole, self.held, self.is_paged)
        added = self._copy_from(first)
        blobs = self.encoding.blobs(added, changed, self._copy(changed), kept)
        return blobs | self.directory.capture(whole)

    def _copy_from(self, first: int) -> Array:
        if (
            first == self.count
            or self.states(first >> self.shift, self._pages_for(self.count)).any()
        ):
            return self._copy(np.arange(first, self.count))
        out = self._scratch.array((self.count - first, *self.data.shape[1:]), self.data.dtype)
        out.view(np.uint8)[:] = self.span(first, self.count).view(np.uint8)
        return out

    def _copy(self, positions: Array) -> Array:
        """Some loose records, without loading a page."""
        if not len(positions) or not self.record_bytes:
            return self.data[:0]
        out = self._scratch.array((len(positions), *self.data.shape[1:]), self.data.dtype)
        if tables.copy_loaded(self, positions, out, False):
            self._patches.copy_to(*self._absent_among(positions), out)
        return out

    def _absent_among(self, positions: Array) -> tuple[Array, Array]:
        """Those that are not loaded, and their places among these."""
        places = np.flatnonzero(self.pages[positions - self.base >> self.shift])
        return positions[places], places

    def confirm(self) -> None:
        """Note that the last capture is durable."""
        self.changes.confirm()
        self.directory.confirm()

    def reset(self, generation: int) -> None:
        """In a follower, before a commit that holds the whole table anew."""
        self.changes.forget()
        self._empty()
        self.generation = generation
        self.directory.forget(self.directory.files)

    def kept_by(self, commit: Commit) -> Array | None:
        """Which of the records a commit keeps, if it drops any."""
        kept = self.encoding.kept_by(commit, self.count)
        if kept is not None and self.is_paged:
            raise commit.damaged(f"it squeezes table {self.name!r}, which is paged")
        return kept

    def apply(self, commit: Commit, count: int, start: int | None) -> Applied:
        """Follow a commit, after `reset` or `keep`. `start` is None unless the table is paged."""
        encoding, known = self.encoding, self.count
        is_same = count == known and start == (self.start if self.is_paged else None)
        if is_same and not commit.is_snapshot and not encoding.is_in(commit):
            self.changes.follow(count)
            return Applied(_NO_POSITIONS, range(0), [], [])
        with blaming(commit):
            changed, records = encoding.changed_by(commit), encoding.records_in(commit, "changed")
            added = encoding.records_in(commit, "added")
            self._check_delta(count, start, changed, records, added)
        first, groups = (
            count - len(added),
            [] if start is None else self._follow_files(commit, start),
        )
        self._extend(count, self._pages_for(self.count))
        unloaded = self._unload_replaced(groups) if self.changes.durable_count else []
        self._enter(changed, records, added)
        self.changes.follow(count)
        for pages in unloaded:
            self.announce(range(pages.start << self.shift, pages.stop << self.shift))
        self.announce(range(first, known))
        self.announce(changed)
        return Applied(changed, range(first, count), [records, added], unloaded)

    def _check_delta(
        self, count: int, start: int | None, changed: Array, records: Array, added: Array
    ) -> None:
        first, lowest = count - len(added), start or 0
        if count < self.count or lowest < self.start:
            raise ValueError(f"table {self.name!r} shrinks to {count} records unannounced")
        if start is None and self.record_bytes and (first != self.count or self.is_paged):
            claim = f"{count - self.count} records in {added.nbytes} bytes"
            raise ValueError(f"table {self.name!r} claims {claim}")
        is_inside = not len(changed) or lowest <= changed[0] <= changed[-1] < first
        if len(changed) != len(records) or first < lowest or not is_inside:
            raise ValueError(f"table {self.name!r} changes records that it does not have")

    def _follow_files(self, commit: Commit, start: int) -> list[int]:
        self.begin_paging()
        with blaming(commit):
            groups = self.directory.apply(commit)
        self.drop_below(start)
        return groups

    def _unload_replaced(self, groups: list[int]) -> list[range]:
        unloaded = []
        for group in groups:
            file, base = self.directory.files.get(group), group * self.directory.per_file
            first = max(base, self.start >> self.shift)
            stop = min(base + file.pages, self.count >> self.shift) if file else first
            if first < stop:
                self._settle(first << self.shift, stop << self.shift)
                self._unload(first, stop)
                unloaded.append(range(first, stop))
        return unloaded

    def _enter(self, changed: Array, records: Array, added: Array) -> None:
        """The pages that the added records fill become loaded, so the newest always are."""
        first = self.count - len(added)
        if self.is_paged:
            self.changes.loosen(changed, range(first, self.count))
        if (filled := self._pages_for(first)) < (stop := self._pages_for(self.count)):
            self._claim(np.arange(filled, stop))
            self._set_states(filled, stop, LOADED)
        for positions, given in ((changed, records), (np.arange(first, self.count), added)):
            if tables.copy_loaded(self, positions, given, True):
                self._patches.add(*self._absent_among(positions), given)


def pages_ahead(is_absent: Array, wanted: int) -> Array:
    """What else to load in a turn that has loaded `wanted` pages.

    Once draws have touched an eighth of a table of moderate size, they will go on to touch the
    rest. Reading that in order is cheaper, and the draws reach their full speed much sooner.
    """
    if wanted < _LEAST_SCATTERED or not _PAGES_A_TURN // 8 <= len(is_absent) <= _MOST_READ_AHEAD:
        return _NO_POSITIONS
    absent = np.flatnonzero(is_absent)
    is_busy = 8 * (len(is_absent) - len(absent) - wanted) >= len(is_absent)
    return absent[: max(_PAGES_A_TURN - wanted, 0) * is_busy]


def in_blocks(count: int, record_bytes: int, visit: Callable[[slice], Any]) -> list[Any]:
    """Visit a long table a few megabytes at a time, so that temporaries stay small."""
    step = max(_BLOCK_BYTES // max(record_bytes, 1), 1)
    return [visit(slice(start, min(start + step, count))) for start in range(0, count, step)]

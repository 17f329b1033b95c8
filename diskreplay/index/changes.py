"""Which records of a table have changed, and who has yet to hear of it."""

from typing import NamedTuple
from weakref import WeakSet

import numpy as np

from diskreplay.batch import Array
from diskreplay.index.marks import Marks
from diskreplay.index.watch import Watch

_NO_POSITIONS = np.zeros(0, np.int64)


class _Baseline(NamedTuple):
    """How the table relates to a commit: its first `size` records are those that `kept` marks."""

    size: int = 0
    kept: Array | None = None

    def squeezed(self, keep: Array) -> "_Baseline":
        keep = keep[: self.size]
        if keep.all():
            return self
        kept = keep.copy() if self.kept is None else self.kept.copy()
        if self.kept is not None:
            kept[self.kept] = keep
        return _Baseline(int(np.count_nonzero(keep)), kept)


class Delta(NamedTuple):
    """What a commit is to hold: the `changed` records, all from `first` on, and which stay."""

    changed: Array
    first: int
    kept: Array | None


class Changes:
    """A change is first `dirty`, then *unsent* once the watches have heard of it, and then
    *unconfirmed* while a commit that holds it is being written. In a paged table it is also
    *loose* until a page file holds it.

    `held` is always the positions that the table has.

    Attributes:
        loose_counts: by group of `1 << group_shift` records, how many are loose, if any are.
    """

    def __init__(self, group_shift: int) -> None:
        self._group_shift = group_shift
        self._watches: WeakSet[Watch] = WeakSet()
        self.forget()

    def forget(self) -> None:
        """For a table that is empty again, and that no commit holds."""
        self.dirty, self._unsent, self._unconfirmed, self._loose = (Marks() for _ in range(4))
        self.loose_counts: dict[int, int] = {}
        self._room, self._noted_to = range(0), 0
        self._durable, self._captured = _Baseline(), _Baseline()
        for watch in self._watches:
            watch.give_up()

    @property
    def durable_count(self) -> int:
        return self._durable.size

    def slide(self, room: range) -> None:
        for marks in (self.dirty, self._unsent, self._unconfirmed, self._loose):
            marks.slide(room)
        self._room = room

    def watch(self) -> Watch:
        self._watches.add(watch := Watch())
        return watch

    def announce(self, positions: Array | range, held: range) -> None:
        for watch in self._watches:
            if isinstance(positions, range):
                positions = np.arange(positions.start, positions.stop)
            watch.note(positions, len(held))

    def collect(self, held: range) -> None:
        """Tell the watches of what is dirty."""
        if self._watches:
            self.announce(positions := self.dirty.listed(clear=True), held)
            self._unsent.add(positions)
        elif len(self.dirty.blocks()):
            self._unsent.absorb(self.dirty)
            self.dirty.clear()

    def unsent(self, held: range) -> Array:
        self.collect(held)
        return self._unsent.listed()

    def resend(self, positions: Array) -> None:
        self._unsent.add(positions)

    def squeeze(self, keep: Array) -> None:
        """Follow a table that is not paged, as it closes the gaps of what `keep` does not mark."""
        changed = np.zeros(len(keep), bool)
        changed[self.unsent(range(len(keep)))] = changed[self._unconfirmed.listed()] = True
        baselines = self._durable, self._captured
        self.forget()
        self.slide(range(np.count_nonzero(keep)))
        self._durable, self._captured = (baseline.squeezed(keep) for baseline in baselines)
        self._unsent.add(np.flatnonzero(changed[keep]))

    # Loose records

    def begin_paging(self, count: int) -> None:
        self._noted_to = self._durable.size
        self.loosen(_NO_POSITIONS, range(count))

    def skip_to(self, count: int) -> None:
        """The records up to `count` that are new hold only the fill value, which is not stored."""
        self._noted_to = count

    def count_loose(self, held: range) -> None:
        """Count as loose all that is dirty or new."""
        self.note_new(held)
        self._loose.absorb(self._unsent, self._group_shift, self.loose_counts)

    def note_new(self, held: range) -> None:
        self.collect(held)
        self._unsent.add_range(max(self._noted_to, held.start), held.stop)
        self._noted_to = held.stop

    def loosen(self, positions: Array, stretch: range) -> None:
        fresh = Marks(self._room)
        fresh.add(positions)
        fresh.add_range(stretch.start, stretch.stop)
        self._loose.absorb(fresh, self._group_shift, self.loose_counts)

    def settle(self, lo: int, hi: int, held: range) -> None:
        """No commit need tell of these records any more."""
        self.collect(held)
        shift = self._group_shift
        for group in range(lo >> shift, -(-hi >> shift)):
            part = max(lo, group << shift), min(hi, group + 1 << shift)
            if left := self.loose_counts.pop(group, 0) - self._loose.remove_range(*part):
                self.loose_counts[group] = left
        self._unsent.remove_range(lo, hi)
        self._unconfirmed.remove_range(lo, hi)

    # Commits

    def capture(self, whole: bool, held: range, is_paged: bool) -> Delta:
        """The loose records, or what differs from the last confirmed capture."""
        self._unsent.absorb(self._unconfirmed)
        self.collect(held)
        if is_paged:
            self.count_loose(held)
        changed = self._loose if whole and is_paged else self._unsent
        if len(self._unsent.blocks()):
            self._unconfirmed, self._unsent = self._unsent, Marks(self._room)
        self._captured = _Baseline(held.stop)
        first, kept = _Baseline() if whole else self._durable
        if is_paged:
            first = max(first, changed.start_of_run(held.stop))
        return Delta(changed.below(first), first, kept)

    def confirm(self) -> None:
        """Note that the last capture is durable. It is repeated if any table fails to."""
        self._durable = self._captured
        if len(self._unconfirmed.blocks()):
            self._unconfirmed.clear()

    def follow(self, count: int) -> None:
        """Note that the table is as a commit has it."""
        self._durable, self._noted_to = _Baseline(count), count

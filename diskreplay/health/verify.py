"""Checking every object of a store, and working out what its faults cost. Changes nothing."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from diskreplay.backends.backend import FOLDER, Backend
from diskreplay.backends.registry import open_backend
from diskreplay.batch import Array
from diskreplay.errors import CorruptionError, UsageError
from diskreplay.health import plain_zarr, salvage
from diskreplay.health.inventory import Inventory
from diskreplay.health.rebuild import Rebuilt, rebuild
from diskreplay.health.remains import UNREADABLE
from diskreplay.health.reports import Fault, Lost, Report, loss_of
from diskreplay.index import records as r
from diskreplay.index.index import Steps
from diskreplay.storage import labels
from diskreplay.storage.catalog import Segment
from diskreplay.storage.commit import blaming
from diskreplay.storage.log import HEAD, MAX_CHAIN, Log, Note, commit_key
from diskreplay.storage.pages import PageFile, verify_file
from diskreplay.store import checkpoints, manifest, receipts, zarr_metadata
from diskreplay.store.state import State

Progress = Callable[[int, int], None]


def verify(
    url: Any, *, storage_options: Mapping[str, Any] | None = None, progress: Progress | None = None
) -> Report:
    """Checks every checksum in a store, and checks its index against its data.

    It changes nothing, and it can run while a writer has the store open. Damage is reported, not
    raised. `progress` is called with the number of bytes checked and their total.

    Returns: a `Report` of the faults, and of the steps that a repair would lose.

    Raises: `UsageError` if there is no store at `url`; `StorageError` if a read fails.
    """
    return Survey(open_backend(url, storage_options), progress).report


class Survey:
    """One full check of a store, with what a repair needs to know of it.

    Attributes:
        state: at the newest commit, rebuilt if need be, and without the steps that are lost.
        usable: for each damaged segment, the rows whose steps are intact.
        unlabelled: the segments whose labels are damaged.
    """

    def __init__(self, backend: Backend, progress: Progress | None = None) -> None:
        self.backend, self._log = backend, Log(backend)
        self.report = Report(backend.url)
        self.usable: dict[int, Array] = {}
        self.unlabelled: set[int] = set()
        self.lost_receipts: list[str] = []
        self._commit_faults: dict[int, Fault | None] = {}
        self._file_faults: dict[PageFile, Fault | None] = {}
        self._lost: list[Lost] = []
        self._is_loaded = False
        self.state = self._latest = self._load_newest()
        self._check_note()
        self._check_receipts()
        self._check_segments(progress or (lambda done, total: None))
        if self._is_loaded and self._is_closed():
            faults = list(plain_zarr.check(backend, self.state, self.report))
            self.report.faults += faults if self._is_closed() else []
        self.report.lost = loss_of([*self._lost, self._drop_unusable(self.state)])
        self.report.steps = len(self.state.index)
        for name in list(self.state.checkpoints):
            self.mended_checkpoint(name)
        self._check_files(self.state, self.state.page_files())
        self.report.faults[:0] = [
            *filter(None, self._commit_faults.values()),
            *self._lasting_faults(),
        ]

    def mended_checkpoint(self, name: str) -> State | None:
        """A checkpoint without its lost steps, or None if it needs no repair."""
        entry, lost = self.state.checkpoints[name], []
        state = self._load(chain := checkpoints.chain_of(entry))
        if state is None:
            if self._now().checkpoints.get(name) != entry:  # The writer has let go of it.
                self._forget_missing(chain)
                return None
            rebuilt = rebuild(self._inventory, entry["commit"], entry=entry)
            state, lost = rebuilt.state, [rebuilt.lost]
            self._note(f"Checkpoint {name!r} is rebuilt, so it does not resume exactly.")
        elif not self._is_touched(state, chain):
            return None
        self.report.checkpoints[name] = loss_of([*lost, self._drop_unusable(state)])
        return state

    @cached_property
    def _pinned(self) -> set[int]:
        return checkpoints.pinned_segments(self.state)

    @cached_property
    def _inventory(self) -> Inventory:
        inventory = Inventory(self.backend)
        if self._is_loaded:  # Then a segment that it does not list is an orphan.
            inventory.catalog = self.state.catalog
        return inventory

    def _is_touched(self, state: State, chain: range) -> bool:
        live = state.live_segments().keys()
        if unlisted := live - self.state.catalog.segments.keys():
            self._blame_index(f"it has let go of pinned segment {min(unlisted)}")
        return bool(unlisted or live & self.usable.keys() or any(map(self._commit_fault, chain)))

    # Commits

    def _load_newest(self) -> State:
        while True:
            newest = self.report.commit = self._newest()
            self._commit_faults, self._file_faults = {}, {}
            state = self._load(range(self._base_of(newest), newest + 1))
            if state is not None:
                self._is_loaded = True
                return state
            if self._newest() == newest:  # Otherwise the writer may have folded the chain.
                return self._adopt(rebuild(self._inventory, newest, self._is_closed()))

    def _newest(self) -> int:
        note = self._log.note()
        with suppress(CorruptionError):
            if (newest := self._log.newest()) is not None:
                return newest
        if note is None and (self.backend.is_empty(but=FOLDER) or not self.backend.list(FOLDER)):
            if self.backend.list(zarr_metadata.INDEX):
                raise UsageError(
                    f"{self.backend.url} has lost its folder {FOLDER}, which a repair needs; "
                    "restore that, or read the arrays with zarr, as docs/exporting.md shows"
                )
            raise UsageError(f"there is no diskreplay store at {self.backend.url}")
        return note.number if note else 0

    def _base_of(self, newest: int) -> int:
        """With the newest header lost, go back only over commits that are there, and damaged."""
        for number in range(newest, max(newest - MAX_CHAIN, -1), -1):
            try:
                base = self._log.header(number).header["base"]
            except CorruptionError as error:
                if number < newest and salvage.problem_in(error) == salvage.MISSING:
                    return number + 1
            else:
                return max(base, newest - MAX_CHAIN)
        return max(newest - MAX_CHAIN, 0)

    def _load(self, chain: range) -> State | None:
        faults = list(filter(None, map(self._commit_fault, chain)))
        try:
            state = State.load(self._log, chain[-1])
            state.shelf.hold(state.listed_files())
            if not self._check_files(state, state.listed_files()):
                return None
            if state.index.is_paged or state.listed_files():
                with blaming(self._log.header(chain[-1])):
                    state.check()
            return state
        except CorruptionError as error:
            if not faults:
                named = (n for n in chain if commit_key(n) in str(error))
                number = next(named, chain[-1])
                self._commit_faults[number] = Fault(commit_key(number), salvage.problem_in(error))
            return None

    def _commit_fault(self, number: int) -> Fault | None:
        if number not in self._commit_faults:
            self.report.objects += 1
            try:
                commit = next(self._log.read(number, number))
                commit.verify()
                self.report.bytes += commit.size
                self._commit_faults[number] = None
            except CorruptionError as error:
                self._commit_faults[number] = Fault(commit_key(number), salvage.problem_in(error))
        return self._commit_faults[number]

    def _check_files(self, state: State, files: list[PageFile]) -> bool:
        """Whether some page files are all intact."""
        unseen = [file for file in files if file not in self._file_faults]
        loaded = salvage.load_each(
            self.backend, [f.key for f in unseen if f not in state.shelf.held]
        )
        for file in unseen:
            content = state.shelf.held[file] if file in state.shelf.held else next(loaded)
            self.report.objects += 1
            self.report.bytes += file.size
            self._file_faults[file] = Fault(file.key, salvage.MISSING) if content is None else None
            try:
                if content is not None:
                    verify_file(file.key, file, content)
            except CorruptionError as error:
                self._file_faults[file] = Fault(file.key, salvage.problem_in(error))
        return not any(self._file_faults[file] for file in files)

    def _lasting_faults(self) -> list[Fault]:
        """Those of page files, but for the ones that a writer has removed since."""
        faults = {file.number: fault for file, fault in self._file_faults.items() if fault}
        if faults and self._has_moved_on():
            needed = {file.number for file in self._now().page_files()}
            return [fault for number, fault in faults.items() if number in needed]
        return list(faults.values())

    def _forget_missing(self, chain: Iterable[int]) -> None:
        for number in chain:
            if (fault := self._commit_faults.get(number)) and fault.problem == salvage.MISSING:
                del self._commit_faults[number]

    def _adopt(self, rebuilt: Rebuilt) -> State:
        state, inventory = rebuilt.state, self._inventory
        self._lost.append(rebuilt.lost)
        self.report.notes += rebuilt.notes
        episodes = list(loss_of([rebuilt.lost]).episodes)
        for fault in filter(None, [*self._commit_faults.values(), *self._file_faults.values()]):
            fault.episodes = episodes
        newest = inventory.commits.get(state.number)
        names = newest.header.get("checkpoints") if newest else None
        names = names if isinstance(names, dict) else None
        for name, entry in inventory.ledger("checkpoints").items():
            with suppress(*UNREADABLE):
                manifest.check_checkpoint(state.number, name, entry)
                if entry["commit"] in inventory.commits if names is None else name in names:
                    state.set_checkpoint(name, entry)
        for name in sorted((names or {}).keys() - state.checkpoints.keys()):
            self._note(f"Checkpoint {name!r} is lost.")
        if names is None:
            self._note("Any checkpoint that only the damaged commits listed is lost.")
        return state

    def _now(self) -> State:
        """The newest state, to tell what a writer has removed since from what is missing."""
        with suppress(CorruptionError):
            if self._log.newest() != self._latest.number:
                self._latest = self._log.at_newest(lambda n: State.load(self._log, n))
        return self._latest

    def _is_closed(self) -> bool:
        return self._log.note() == Note(self.report.commit, True) and not self._has_moved_on()

    def _has_moved_on(self) -> bool:
        return bool(self._log.numbers(above=self.report.commit))

    def _check_note(self) -> None:
        """Only a closing writer syncs the note, so a power cut may leave none, or a blank one."""
        self.report.objects += 1
        if self._log.note() is None:
            (content,) = salvage.load_each(self.backend, [HEAD])
            was_closed = self._is_loaded and zarr_metadata.is_current(self.backend, self.state)
            if (was_closed if content is None else content.any()) and self._log.note() is None:
                problem = "is damaged: it fails its checksum"
                self.report.faults.append(
                    Fault(HEAD, salvage.MISSING if content is None else problem)
                )

    def _check_receipts(self) -> None:
        for key in receipts.expected_keys(self.backend, self.state):
            self.report.objects += 1
            try:
                self.report.bytes += receipts.read(self.backend, key).size
            except CorruptionError as error:
                self.lost_receipts.append(key)
                self.report.faults.append(Fault(key, salvage.problem_in(error)))
                self._note("A merge's receipt is lost, so an append may bring its episodes again.")

    # Segments

    def _check_segments(self, progress: Progress) -> None:
        catalog = self.state.catalog
        total, done = sum(catalog.stored_bytes.values()), 0
        progress(done, total)
        for number in sorted(catalog.segments):
            self._check_segment(catalog.segments[number])
            done += sum(shard.size for _, shard in catalog.shards_of(catalog.segments[number]))
            self.report.objects += len(catalog.keys_of(catalog.segments[number]))
            progress(done, total)
        self.report.bytes += total

    def _check_segment(self, segment: Segment) -> None:
        state, schema = self.state, self.state.schema
        assert schema is not None
        flags = [schema.home(name) for name in (schema.terminated, schema.truncated) if name]
        is_pinned = segment.number in self._pinned
        contents = salvage.read_segment(
            self.backend, state.catalog, schema, segment, flags, is_pinned
        )
        problems, label = dict(contents.problems), None
        try:
            label = labels.read(self.backend, segment.number)
        except CorruptionError as error:
            problems[labels.label_key(segment.number)] = salvage.problem_in(error)
        if (
            salvage.MISSING in problems.values()
            and segment.number not in self._now().catalog.segments
        ):
            return
        steps = state.index.describe(state.segment_positions(segment))
        episodes = np.unique(steps.episodes).tolist()
        self.report.faults += [Fault(key, problem, episodes) for key, problem in problems.items()]
        if label is None:
            self.unlabelled.add(segment.number)
        wrong = _contradicted_rows(state, segment, steps, contents, label)
        if wrong is not None:
            self._blame_index(f"its index disagrees with segment {segment.number}", episodes)
        if contents.problems or wrong is not None:
            self.usable[segment.number] = contents.usable & (True if wrong is None else ~wrong)

    def _blame_index(self, why: str, episodes: list[int] | None = None) -> None:
        fault = Fault(commit_key(self.report.commit), f"is damaged: {why}", episodes or [])
        if fault not in self.report.faults:
            self.report.faults.append(fault)

    def _drop_unusable(self, state: State) -> Lost:
        """Remove the steps that have lost a value."""
        index, live, listed = state.index, state.live_segments().keys(), self.state.catalog.segments
        doomed = [np.zeros(0, np.int64)]
        if damaged := live & self.usable.keys() | live - listed.keys():
            positions = index.live_positions()
            numbers, rows = np.divmod(
                index.steps.column("row", positions), 1 << index.segment_shift
            )
            for number in damaged:
                usable = np.append(self.usable.get(number, np.zeros(0, bool)), False)
                is_here = numbers == number
                doomed.append(positions[is_here][~usable.take(rows[is_here], mode="clip")])
        steps = index.describe(np.concatenate(doomed))
        if len(steps.ids):
            index.remove(steps.positions, by_hand=True)
        return steps.ids, steps.episodes

    def _note(self, text: str) -> None:
        if text not in self.report.notes:
            self.report.notes.append(text)


def _contradicted_rows(
    state: State,
    segment: Segment,
    steps: Steps,
    contents: salvage.Contents,
    label: labels.Label | None,
) -> Array | None:
    """The rows of live steps that are not what the index says, or None if it is right."""
    schema = state.schema
    assert schema is not None
    rows = steps.refs // 2 % state.catalog.segment_rows
    wrong = np.zeros(segment.rows, bool)
    counted = state.index.segments.data[: state.index.segments.count][segment.number :][:1].sum()
    if len(rows) != counted or rows.max(initial=0) >= segment.rows:
        return ~wrong
    is_wrong = np.bincount(rows, minlength=1)[rows] > 1
    if label is not None:
        ids = np.full(segment.rows, -1)
        ids.put(label.steps[labels.ROW], label.steps[labels.ID], mode="clip")
        is_wrong |= ids[rows] != steps.ids
    is_usable = contents.usable[rows]
    if not contents.problems:
        is_wrong |= ~is_usable
    if schema.terminated:
        is_terminal = contents.columns[schema.home(schema.terminated)][rows].astype(bool)
        is_wrong |= is_usable & (is_terminal != (steps.flags & r.TERMINAL != 0))
    if schema.truncated:
        is_truncated = contents.columns[schema.home(schema.truncated)][rows].astype(bool)
        is_wrong |= is_usable & is_truncated & (steps.flags & r.LAST == 0)
    wrong[rows[is_wrong]] = True
    return wrong if is_wrong.any() else None

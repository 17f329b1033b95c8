"""Making a damaged store whole again, with all that is intact.

Nothing is deleted until the repaired state is committed, so a repair that is killed can be rerun.
"""

import secrets
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext, suppress
from itertools import chain
from typing import Any

import numpy as np

from diskreplay.backends.backend import Backend, Bytes, locked
from diskreplay.backends.registry import open_backend
from diskreplay.errors import CorruptionError, LockedError
from diskreplay.health import salvage
from diskreplay.health.remains import last_of_each
from diskreplay.health.reports import Report
from diskreplay.health.verify import Progress, Survey
from diskreplay.storage import commit, labels
from diskreplay.storage.catalog import Segment
from diskreplay.storage.labels import Label
from diskreplay.storage.ledger import Ledger
from diskreplay.storage.log import Log, commit_key
from diskreplay.storage.pages import PAGES, PageFile
from diskreplay.storage.segment import FieldRows, Plan, SegmentWriter, label_upload
from diskreplay.storage.tail import TAIL, Tail
from diskreplay.store import checkpoints, receipts, zarr_metadata
from diskreplay.store.faults import Faults
from diskreplay.store.state import State
from diskreplay.store.writing import pager
from diskreplay.store.writing.committer import CLOSED_RESERVE
from diskreplay.store.writing.sealer import Sealer


def repair(
    url: Any,
    *,
    confirm: Callable[[Report], bool],
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> Report:
    """Repairs a damaged store, keeping every step that is intact.

    It verifies the store first. If there are faults, it calls `confirm(report)`, and changes the
    store only if that returns true. The steps that are kept keep their ids. A repair that is killed
    can be run again. `progress` works as in `verify`.

    Returns: the `Report` of the store as it was before the repair.

    Raises: `LockedError` if the store has a writer, or changes during the check; `UsageError` if
    there is no store at `url`; `StorageError` if a read or a write fails.
    """
    backend = open_backend(url, storage_options)
    if writer := backend.writer():
        raise LockedError(f"{backend.url} has a writer ({writer}); close it before a repair")
    before = Log(backend).numbers()
    survey = Survey(backend, progress)
    if survey.report.ok or not confirm(survey.report):
        return survey.report
    with locked(backend):
        if Log(backend).numbers() != before:
            raise LockedError(f"{backend.url} was written to meanwhile; run the repair again")
        _mend(survey)
    return survey.report


def _mend(survey: Survey) -> None:
    backend, head = survey.backend, survey.state
    mended = {name: survey.mended_checkpoint(name) for name in survey.report.checkpoints}
    pinned = {name: state for name, state in mended.items() if state is not None}
    states = [head, *pinned.values()]
    checkpoints.pass_over_orphans(backend, head)
    for state in states:
        _share_catalog(head, state)
        _seal_tail(backend, state)
    for number in sorted(survey.usable):
        _copy_survivors(backend, head.catalog.segments[number], states)
    present = checkpoints.numbered(backend, PAGES).values()
    head.next_file = max(head.next_file, min(max(present, default=-1) + 1, 10**10))
    for state in states:
        state.next_file, state.session = head.next_file, secrets.token_hex(8)
        pager.Pager(backend, state, nullcontext).write_due(pager.AT_CLOSE)
        head.next_file = state.next_file
    _commit(backend, head, pinned, survey.report.commit + 1)
    for number in survey.unlabelled & head.catalog.segments.keys():
        _relabel(backend, head, head.catalog.segments[number])
    for key in survey.lost_receipts:
        receipts.blank(backend, key)
    _clean_up(backend, head)


def _share_catalog(head: State, state: State) -> None:
    """A checkpoint's catalog is the head's, as in a rewind."""
    if state is not head:
        state.catalog, state.checkpoints = head.catalog, Ledger("checkpoints")
        state.use_segment_rows(head.catalog.segment_rows)
        if state.schema is None and head.schema is not None:
            state.adopt_schema(head.schema)


def _seal_tail(backend: Backend, state: State) -> None:
    if state.schema is None or state.tail is None:
        return
    positions = state.index.live_positions()
    positions = positions[state.index.steps.column("row", positions) >= TAIL]
    sealer = Sealer(backend, state, Faults())
    plans = sealer.plan(
        positions, state.index.steps.column("row", positions) - TAIL, state.tail.columns
    )
    sealer.install(sealer.write(state.tail.columns, plans))
    state.tail, state.unsealed_from = Tail(state.schema, 0), state.index.next_id


def _copy_survivors(backend: Backend, segment: Segment, states: list[State]) -> None:
    """Write a damaged segment again. Steps keep their places in it, so one copy serves all."""
    catalog, schema = states[0].catalog, states[0].schema
    label = _label_of(segment, reversed(states))
    if label is None or schema is None:
        return
    fields = catalog.stored_fields(schema)
    is_pinned = segment.number in checkpoints.pinned_segments(states[0])
    contents = salvage.read_segment(backend, catalog, schema, segment, fields, is_pinned)
    ids, rows = label.steps[labels.ID], label.steps[labels.ROW]
    if not contents.usable[rows].all():
        raise LockedError(f"{backend.url} has changed since it was checked; run the repair again")
    ends_run = (np.diff(rows, append=-1) != 1) & (rows + 1 < segment.rows)  # There may be next_obs.

    def intact_rows(count: int) -> list[FieldRows]:
        return [
            FieldRows(home, fields[home], own[:count]) for home, own in contents.columns.items()
        ]

    copy = SegmentWriter(backend, catalog).write(
        intact_rows, Plan(ids, rows, rows, ends_run, lambda: label)
    )
    catalog.add(copy)
    for state in states:
        steps = state.index.describe(state.segment_positions(segment))
        state.index.relocate(copy.number, steps.ids, steps.refs // 2 % catalog.segment_rows)


def _label_of(segment: Segment, states: Iterable[State]) -> Label | None:
    """A label for the steps of a segment that are live in any of the states. The last counts."""
    found = []
    for state in states:
        if len(positions := state.segment_positions(segment)):
            found.append(label := state.label(positions))
            rows = state.index.steps.column("row", positions)
            label.steps[labels.ROW] = rows % state.catalog.segment_rows
    if not found:
        return None
    lines = np.concatenate([label.steps for label in found], axis=1)
    streams = {number: name for label in found for number, name in label.about["streams"].items()}
    return Label(lines[:, last_of_each(lines[labels.ROW])], found[-1].about | {"streams": streams})


def _relabel(backend: Backend, head: State, segment: Segment) -> None:
    pinning = (
        State.load(Log(backend), entry["commit"])
        for entry in head.checkpoints.values()
        if any(start <= segment.number < stop for start, stop in entry["segments"])
    )
    if (label := _label_of(segment, chain(pinning, [head]))) is not None:
        key, parts, _ = label_upload(head.catalog, segment, label)
        backend.replace(key, parts)


def _commit(backend: Backend, head: State, pinned: dict[str, State], number: int) -> None:
    """The checkpoints' commits get numbers below one of the head's, so none is ever the newest."""
    log = Log(backend)
    head.lineage = number
    if pinned:
        _retire_pinned_files(log, head)
        log.publish(number + len(pinned), _snapshot(head, number + len(pinned)))
        for name in sorted(pinned, key=lambda name: head.checkpoints[name]["commit"]):
            backend.create(commit_key(number), _snapshot(pinned[name], number))
            old = head.checkpoints[name]
            new = checkpoints.checkpoint_entry(pinned[name], number, number, old["metadata"])
            head.set_checkpoint(name, new | {"time": old.get("time", new["time"])})
            number += 1
        number += 1
    for unneeded in checkpoints.unneeded_segments(head):
        head.catalog.remove(unneeded)
    _retire_pinned_files(log, head)
    log.publish(number, _snapshot(head, number))


def _retire_pinned_files(log: Log, head: State) -> None:
    """Ask the checkpoints themselves which page files they need, as the list may be lost."""
    listing: dict[PageFile, list[int]] = {}
    for number in sorted(entry["commit"] for entry in head.checkpoints.values()):
        with suppress(CorruptionError):
            for file in State.load(log, number).listed_files():
                listing.setdefault(file, []).append(number)
    head.retired.clear()
    head.shelf.released.clear()
    for file in listing.keys() - head.listed_files():
        head.retire(file._replace(born=listing[file][0]), died=listing[file][-1] + 1)


def _snapshot(state: State, number: int) -> list[Bytes]:
    """A snapshot, once it is known to load."""
    state.number = number - 1
    parts = commit.encode(*state.capture(True, 0)).parts
    state.number = state.base = number
    state.check()
    return parts


def _clean_up(backend: Backend, head: State) -> None:
    log = Log(backend)
    checkpoints.sweep_orphans(backend, head)
    log.delete(checkpoints.unneeded_commits(head, log.numbers(), head.base))
    backend.keep_reserve(CLOSED_RESERVE)
    zarr_metadata.write(backend, head, afresh=True)  # The damage may be in one of these files.

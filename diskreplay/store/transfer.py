"""An exact copy of a store's newest commit, with its checkpoints, and bringing one up to date."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple, cast

from diskreplay.backends.backend import FOLDER, Backend, MissingObject, locked
from diskreplay.backends.registry import open_backend
from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.storage import commit
from diskreplay.storage.log import HEAD, Log, Note, commit_key
from diskreplay.store import checkpoints, recovery, zarr_metadata
from diskreplay.store.config import Request
from diskreplay.store.contents import Contents, Mover, Progress, load_commits
from diskreplay.store.copy_note import CopyNote
from diskreplay.store.state import State
from diskreplay.store.writing.committer import CLOSED_RESERVE

_MAX_ROUNDS = 100
_SEALING_CACHE = 2**28
_WAY_OUT = "copy to a new place instead"


class Moved(NamedTuple):
    files: int = 0
    size: int = 0


def transfer(source: str, target: str, claim: Callable[[], None], progress: Progress) -> Moved:
    """Copy into an empty place. `claim` is called once we are its writer. Progress is in files."""
    origin, backend = open_backend(source), open_backend(target)
    with locked(backend):
        if Log(backend).newest() is not None or not backend.is_empty(but=FOLDER):
            raise UsageError(f"{backend.url} is no longer empty")
        claim()
        state, moved = _copy_anew(origin, backend, progress)
        if len(state.tail_positions()):  # Plain zarr needs steps sealed.
            _seal(origin, backend, state)
        return moved


def update(source: str, target: str, progress: Progress) -> Moved:
    """Bring a copy up to its source's newest commit. It is a whole store at every moment.

    An empty place gets a first copy, which is left unsealed so that a kill cannot fall in between.
    """
    origin, backend = open_backend(source), open_backend(target)
    _note_of(origin, backend)  # Before locking, which writes.
    with locked(backend):
        if (note := _note_of(origin, backend)).is_begun:
            backend.delete([HEAD])
            Log(backend).delete(Log(backend).numbers())
            state, moved = _copy_anew(origin, backend, progress)
        else:
            state, moved = _bring_forward(origin, backend, note, progress)
        if Log(backend).newest() == state.number:
            _tidy(backend, state)
        return moved


# A first copy


def _copy_anew(origin: Backend, target: Backend, progress: Progress) -> tuple[State, Moved]:
    """The head note goes first, so that a copy killed halfway cannot pass for an older state."""
    log, mover = Log(origin), Mover(origin, target, {})
    uid = log.at_newest(log.header).header["store"]
    CopyNote(uid, origin.url, {}, [], is_begun=True).write(target)
    state, commits = _gather(origin, mover, set(), lambda contents: None, progress)
    CopyNote(uid, origin.url, {state.number: state.digest}, [], is_begun=True).write(target)
    target.replace(HEAD, [Note(state.number, is_closed=False).encode()])
    _publish(target, commits)
    CopyNote(uid, origin.url, {state.number: state.digest}, []).write(target)
    _describe(target, state)
    return state, _total(mover, commits)


class _Keeping:
    """A backend from which a writer deletes nothing, and whose lock stays ours."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def delete(self, keys: Iterable[str]) -> None:
        pass

    def unlock(self) -> None:
        pass


def _seal(origin: Backend, target: Backend, state: State) -> None:
    """Every file stays, as an update must take these commits back one by one."""
    log, request = Log(target), Request(target.url, "a", cache_bytes=_SEALING_CACHE)
    recovery.start_writer(cast(Backend, _Keeping(target)), request, state.number).close()
    own = [log.header(number).digest for number in log.numbers(above=state.number)]
    CopyNote(state.uid, origin.url, {state.number: state.digest}, own).write(target)


# An update


def _note_of(origin: Backend, target: Backend) -> CopyNote:
    """Refuses any target but a copy of the origin that nobody has written to."""
    source, log, note = Log(origin), Log(target), CopyNote.read(target)
    uid = source.at_newest(source.header).header["store"]
    highest = max(log.numbers(), default=-1)
    if note and note.is_begun and note.store == uid and highest <= max(note.copied, default=-1):
        return note._replace(is_begun=highest not in note.copied)
    if log.newest() is None:
        if target.is_empty(but=FOLDER):
            return CopyNote(uid, origin.url, {}, [], is_begun=True)
        raise UsageError(f"{target.url} is not empty, and is not a copy of {origin.url}")
    newest = log.at_newest(log.header)
    if newest.header["store"] != uid:
        raise UsageError(f"{target.url} is another store, not a copy of {origin.url}")
    if note and newest.digest in (*note.copied.values(), *note.own):
        return note
    if _digest(origin, newest.header["number"]) == newest.digest:  # As after `cp -r`.
        return CopyNote(uid, origin.url, {newest.header["number"]: newest.digest}, [])
    why = "has been written to since it was copied"
    if not note:
        why += ", or is the original, or is an older copy that `cp` or release 2.0 made"
    raise UsageError(f"{target.url} {why}, so an update could destroy its changes; {_WAY_OUT}")


def _digest(backend: Backend, number: int) -> str | None:
    with suppress(MissingObject):
        return Log(backend).header(number).digest
    return None


def _bring_forward(
    origin: Backend, target: Backend, note: CopyNote, progress: Progress
) -> tuple[State, Moved]:
    if not (numbers := [n for n, digest in note.copied.items() if _digest(target, n) == digest]):
        raise UsageError(f"{target.url} has lost the commit at which it was copied; {_WAY_OUT}")
    old, sizes = Contents.at(target, max(numbers)), target.list()
    mover = Mover(origin, target, {key: part for key, part in old.parts.items() if key in sizes})

    def prepare(new: Contents) -> None:
        _require_descent(origin, target, note, old, new)
        if new.state.number > old.state.number or len(note.copied) > 1:  # Or an update was killed.
            _take_back(target, old.state.number)

    state, commits = _gather(origin, mover, old.commits, prepare, progress)
    if commits:
        mover.relabel(old.state, state)  # First, as no later update would see that it is due.
        copied = {each.number: each.digest for each in (old.state, state)}
        _switch(target, old.state, commits, CopyNote(state.uid, origin.url, copied, []))
        CopyNote(state.uid, origin.url, {state.number: state.digest}, []).write(target)
    return state, _total(mover, commits)


def _require_descent(
    origin: Backend, target: Backend, note: CopyNote, old: Contents, new: Contents
) -> None:
    """Two copies of a store have one identifier, and each may have recorded on."""
    shared = old.parts.keys() & new.parts.keys()
    if (digest := _digest(origin, old.state.number)) is not None:
        descends = digest == old.state.digest
    else:  # The commit has been folded away. From another address, the newest segment must vouch.
        newest = max(old.state.catalog.segments, default=-1)
        descends = new.state.number > old.state.number and (
            note.source == origin.url or newest in new.state.catalog.segments
        )
    if not descends or any(old.parts[key] != new.parts[key] for key in shared):
        raise UsageError(
            f"{target.url} has a state that {origin.url} did not go through: it is ahead of it, or "
            f"was copied from another copy that has been written to; {_WAY_OUT}"
        )


def _take_back(target: Backend, number: int) -> None:
    """Remove a copy's own commits, so that each that becomes the newest has its chain."""
    log = Log(target)
    if not (own := log.numbers(above=number)):
        return
    newest, copied = State.load(log, own[-1]), State.load(log, number)
    segments = newest.catalog.segments.keys() - copied.catalog.segments.keys()
    specs = zarr_metadata.derived_specs(newest).values()
    _withdraw_derived(target, number)
    target.delete([spec.key(each) for spec in specs for each in segments])
    log.delete(each for each in own if each < newest.base)
    for each in reversed([each for each in own if each >= newest.base]):
        log.delete([each])


def _switch(target: Backend, old: State, commits: dict[int, Array], note: CopyNote) -> None:
    """The highest commit is the store, and those on the way to the last may list files that are
    gone. So they arrive beneath a *cover*: the old state, as a snapshot with a higher number."""
    _withdraw_derived(target, old.number)
    if len(commits) > 1:
        old.number = max(commits)
        old.store_masses()
        parts, digest, _ = commit.encode(*old.capture(whole=True, unsaved_from=0))
        note._replace(own=[digest]).write(target)
        target.create(commit_key(max(commits) + 1), parts)
    else:
        note.write(target)
    for number, content in commits.items():
        target.create(commit_key(number), [content])
    Log(target).delete([max(commits) + 1])
    Log(target).leave_note(Note(max(commits), is_closed=False))


def _withdraw_derived(target: Backend, number: int) -> None:
    """The head note stops vouching for them first."""
    target.replace(HEAD, [Note(number, is_closed=False).encode()])
    zarr_metadata.mark_stale(target)


def _tidy(target: Backend, state: State) -> None:
    log = Log(target)
    if log.note() != Note(state.number, is_closed=True):
        state.shelf.backend = target
        checkpoints.sweep_orphans(target, state)
        log.delete(checkpoints.unneeded_commits(state, log.numbers(), state.base))
        _describe(target, state)


# Both


def _gather(
    origin: Backend,
    mover: Mover,
    known_commits: set[int],
    prepare: Callable[[Contents], None],
    progress: Progress,
) -> tuple[State, dict[int, Array]]:
    """Move all but the commits. It takes more rounds if a writer removes some objects first."""

    def read(number: int) -> tuple[Contents, dict[int, Array]]:
        contents = Contents.at(origin, number)
        return contents, load_commits(origin, contents.commits - known_commits)

    for _ in range(_MAX_ROUNDS):
        contents, commits = Log(origin).at_newest(read)
        prepare(contents)
        mover.move(contents, progress)
        if not (missing := contents.parts.keys() - mover.settled.keys()):
            mover.require_arrived()
            return contents.state, commits
        if Log(origin).newest() == contents.state.number:
            raise MissingObject(f"{origin.url}/{min(missing)} is missing")
    raise UsageError(f"the writer of {origin.url} replaces its steps faster than they are copied")


def _publish(target: Backend, commits: dict[int, Array]) -> None:
    *earlier, last = commits
    for number in earlier:
        target.create(commit_key(number), [commits[number]])
    Log(target).publish(last, [commits[last]])


def _describe(target: Backend, state: State) -> None:
    state.shelf.backend = target  # The origin's writer may have replaced its pages by now.
    if not len(state.tail_positions()):
        zarr_metadata.write(target, state)
    target.keep_reserve(CLOSED_RESERVE)


def _total(mover: Mover, commits: dict[int, Array]) -> Moved:
    sizes = [*mover.moved.values(), *map(len, commits.values())]
    return Moved(len(sizes), sum(sizes))

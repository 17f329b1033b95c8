"""An exact copy of a store's newest commit, with its checkpoints."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from diskreplay.backends.backend import FOLDER, Backend, MissingObject
from diskreplay.backends.registry import open_backend
from diskreplay.batch import Array
from diskreplay.errors import StorageError, UsageError
from diskreplay.storage.array import ArraySpec
from diskreplay.storage.commit import Commit
from diskreplay.storage.labels import label_key
from diskreplay.storage.log import HEAD, Log, Note, commit_key
from diskreplay.storage.pages import PageFile, verify_file
from diskreplay.storage.shard import Shard, verify_shard
from diskreplay.store import zarr_metadata
from diskreplay.store.checkpoints import chain_of
from diskreplay.store.state import State
from diskreplay.store.writing.committer import CLOSED_RESERVE

Progress = Callable[[int, int], None]
# What an object must be: a shard, a page file, or the label or commit of this number.
_Part = tuple[ArraySpec, Shard] | PageFile | int

_AT_ONCE = 4
_MAX_ROUNDS = 100


class _Contents(NamedTuple):
    state: State
    commits: dict[int, Array]
    parts: dict[str, _Part]


class _Copied(NamedTuple):
    part: _Part
    size: int


def transfer(source: str, target: str, claim: Callable[[], None], progress: Progress) -> bool:
    """Copy into an empty place, checking each byte. True if some steps are not yet sealed.

    `claim` is called once we are the target's writer. Progress counts objects.
    """
    backend = open_backend(target)
    backend.lock()
    try:
        if Log(backend).newest() is not None or not backend.is_empty(but=FOLDER):
            raise UsageError(f"{backend.url} is no longer empty")
        claim()
        return len(_copy_newest(open_backend(source), backend, progress).tail_positions()) > 0
    finally:
        backend.unlock()


def _copy_newest(origin: Backend, target: Backend, progress: Progress) -> State:
    """A writer may remove objects before we reach them. Each round copies only what is new."""
    copied: dict[str, _Copied] = {}
    for _ in range(_MAX_ROUNDS):
        contents = Log(origin).at_newest(lambda number: _contents(origin, number))
        stale = [key for key, each in copied.items() if contents.parts.get(key) != each.part]
        target.delete(stale)
        for key in stale:
            del copied[key]
        _copy_parts(origin, target, contents, copied, progress)
        if not (missing := contents.parts.keys() - copied.keys()):
            _require_arrived(target, copied)
            _commit(target, contents)
            return contents.state
        if Log(origin).newest() == contents.state.number:
            raise MissingObject(f"{origin.url}/{min(missing)} is missing")
    raise UsageError(f"the writer of {origin.url} replaces its steps faster than they are copied")


def _contents(origin: Backend, number: int) -> _Contents:
    state = State.load(Log(origin), number)
    state.shelf.hold(state.listed_files())
    chains = [range(state.base, number + 1), *map(chain_of, state.checkpoints.values())]
    numbers = sorted({each for chain in chains for each in chain})
    loaded, commits = iter(origin.load([commit_key(each) for each in numbers])), {}
    for each in numbers:
        name = f"{origin.url}/{commit_key(each)}"
        try:
            commits[each] = next(loaded)
        except FileNotFoundError:
            raise MissingObject(f"{name} is missing") from None
        _verify(name, each, commits[each])
    parts: dict[str, _Part] = {file.key: file for file in state.page_files()}
    for each, segment in sorted(state.catalog.segments.items()):  # The oldest are evicted first.
        for spec, shard in state.catalog.shards_of(segment):
            parts[spec.key(shard.number)] = spec, shard
        parts[label_key(each)] = each
    return _Contents(state, commits, parts)


def _verify(name: str, part: _Part, content: Array) -> None:
    if isinstance(part, PageFile):
        verify_file(name, part, content)
        return
    if isinstance(part, tuple):
        verify_shard(name, *part, content)
        return
    commit = Commit(name, content)
    if commit.header["number"] != part:
        raise commit.damaged(f"it holds number {commit.header['number']}")
    commit.verify()


def _copy_parts(
    origin: Backend,
    target: Backend,
    contents: _Contents,
    copied: dict[str, _Copied],
    progress: Progress,
) -> None:
    parts, held = contents.parts, {f.key: each for f, each in contents.state.shelf.held.items()}

    def copy_one(key: str) -> None:
        try:
            (content,) = [held[key]] if key in held else origin.load([key])
        except FileNotFoundError:
            return
        _verify(f"{origin.url}/{key}", parts[key], content)
        target.create(key, [content])
        copied[key] = _Copied(parts[key], len(content))

    pool = ThreadPoolExecutor(_AT_ONCE)
    try:
        for _ in pool.map(copy_one, [key for key in parts if key not in copied]):
            progress(len(copied), len(parts))
    finally:
        pool.shutdown(cancel_futures=True)


def _require_arrived(target: Backend, copied: dict[str, _Copied]) -> None:
    sizes = target.list()
    for key, each in copied.items():
        if sizes.get(key) != each.size:
            raise StorageError(f"{target.url}/{key} did not arrive whole")


def _commit(target: Backend, contents: _Contents) -> None:
    """The note goes first, so that a copy killed halfway cannot pass for an older state."""
    state = contents.state
    state.shelf.backend = target  # The origin's writer may have replaced its pages by now.
    target.replace(HEAD, [Note(state.number, is_closed=False).encode()])
    for number in sorted(contents.commits)[:-1]:
        target.create(commit_key(number), [contents.commits[number]])
    Log(target).publish(state.number, [contents.commits[state.number]])
    if not len(state.tail_positions()):
        zarr_metadata.write(target, state)
    target.keep_reserve(CLOSED_RESERVE)

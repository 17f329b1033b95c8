"""An exact copy of a store's newest commit, with its checkpoints."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

from diskreplay.batch import Array
from diskreplay.buffer import open as open_store
from diskreplay.curation.destinations import Destination, new_stores
from diskreplay.curation.overview import newest_commit
from diskreplay.engine import derived, retention
from diskreplay.engine.committer import CLOSED_RESERVE
from diskreplay.engine.following import at_newest
from diskreplay.engine.state import State
from diskreplay.errors import StorageError, UsageError
from diskreplay.storage.arrays import ArraySpec
from diskreplay.storage.backends import open_objects
from diskreplay.storage.commit import Commit
from diskreplay.storage.labels import label_key
from diskreplay.storage.log import FOLDER, HEAD, Log, Note, commit_key
from diskreplay.storage.objects import MissingObject, Objects
from diskreplay.storage.shard import Shard, verify_shard

Progress = Callable[[int, int], None]
# What an object must be: a shard, or the label or commit of this number.
_Part = tuple[ArraySpec, Shard] | int

_AT_ONCE = 4
_MAX_ROUNDS = 100


class _Contents(NamedTuple):
    state: State
    commits: dict[int, Array]
    parts: dict[str, _Part]


class _Copied(NamedTuple):
    part: _Part
    size: int


def copy(source: str, target: str, progress: Progress) -> None:
    """Every byte is checked against its checksum on the way. Progress counts objects."""
    origin = open_objects(source)
    newest_commit(origin)
    with new_stores([target], [source]) as (destination,):
        with _claimed(destination) as objects:
            state = _transfer(origin, objects, progress)
        if len(state.tail_positions()):  # Plain zarr sees these steps only once they are sealed.
            open_store(destination.workplace, flush_every=None).close()


@contextmanager
def _claimed(destination: Destination) -> Iterator[Objects]:
    objects = open_objects(destination.workplace)
    objects.lock()
    try:
        if Log(objects).newest() is not None or not objects.is_empty(but=FOLDER):
            raise UsageError(f"{objects.url} is no longer empty")
        destination.is_claimed = True
        yield objects
    finally:
        objects.unlock()


def _transfer(origin: Objects, target: Objects, progress: Progress) -> State:
    """A writer may remove objects before we reach them. Each round copies only what is new."""
    copied: dict[str, _Copied] = {}
    for _ in range(_MAX_ROUNDS):
        contents = at_newest(Log(origin), lambda number: _contents(origin, number))
        stale = [key for key, each in copied.items() if contents.parts.get(key) != each.part]
        target.delete(stale)
        for key in stale:
            del copied[key]
        _copy_parts(origin, target, contents.parts, copied, progress)
        if not (missing := contents.parts.keys() - copied.keys()):
            _require_arrived(target, copied)
            _commit(target, contents)
            return contents.state
        if Log(origin).newest() == contents.state.number:
            raise MissingObject(f"{origin.url}/{min(missing)} is missing")
    raise UsageError(f"the writer of {origin.url} replaces its steps faster than they are copied")


def _contents(origin: Objects, number: int) -> _Contents:
    state = State.load(Log(origin), number, None, share=True)
    chains = [range(state.base, number + 1), *retention.pinned_chains(state)]
    numbers = sorted({each for chain in chains for each in chain})
    loaded, commits = iter(origin.load([commit_key(each) for each in numbers])), {}
    for each in numbers:
        name = f"{origin.url}/{commit_key(each)}"
        try:
            commits[each] = next(loaded)
        except FileNotFoundError:
            raise MissingObject(f"{name} is missing") from None
        _verify(name, each, commits[each])
    parts: dict[str, _Part] = {}
    for each, segment in sorted(state.catalog.segments.items()):  # The oldest are evicted first.
        for spec, shard in state.catalog.shards_of(segment):
            parts[spec.key(shard.number)] = spec, shard
        parts[label_key(each)] = each
    return _Contents(state, commits, parts)


def _verify(name: str, part: _Part, content: Array) -> None:
    if isinstance(part, tuple):
        verify_shard(name, *part, content)
        return
    commit = Commit(name, content)
    if commit.header["number"] != part:
        raise commit.damaged(f"it holds number {commit.header['number']}")
    commit.verify()


def _copy_parts(
    origin: Objects,
    target: Objects,
    parts: dict[str, _Part],
    copied: dict[str, _Copied],
    progress: Progress,
) -> None:
    def copy_one(key: str) -> None:
        try:
            (content,) = origin.load([key])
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


def _require_arrived(target: Objects, copied: dict[str, _Copied]) -> None:
    sizes = target.list()
    for key, each in copied.items():
        if sizes.get(key) != each.size:
            raise StorageError(f"{target.url}/{key} did not arrive whole")


def _commit(target: Objects, contents: _Contents) -> None:
    """The note goes first, so that a copy killed halfway cannot pass for an older state."""
    state = contents.state
    target.replace(HEAD, [Note(state.number, is_closed=False).encode()])
    for number in sorted(contents.commits)[:-1]:
        target.create(commit_key(number), [contents.commits[number]])
    Log(target).publish(state.number, [contents.commits[state.number]])
    if not len(state.tail_positions()):
        derived.write(target, state)
    target.keep_reserve(CLOSED_RESERVE)

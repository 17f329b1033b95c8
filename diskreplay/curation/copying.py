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
from diskreplay.storage.log import FOLDER, Log, commit_key
from diskreplay.storage.objects import MissingObject, Objects
from diskreplay.storage.shard import Shard, verify_shard

Progress = Callable[[int, int], None]

_AT_ONCE = 4
_MAX_ROUNDS = 100


class _Contents(NamedTuple):
    state: State
    commits: dict[int, Array]
    shards: dict[str, tuple[ArraySpec, Shard]]


def copy(source: str, target: str, progress: Progress) -> None:
    """Every byte is checked against its checksum on the way. Progress counts shards."""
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
    """A writer may remove shards before we reach them. Each round copies only what is new."""
    copied: dict[str, Shard] = {}
    for _ in range(_MAX_ROUNDS):
        contents = at_newest(Log(origin), lambda number: _contents(origin, number))
        listed = {key: shard for key, (_, shard) in contents.shards.items()}
        target.delete([key for key, shard in copied.items() if listed.get(key) != shard])
        copied = {key: shard for key, shard in copied.items() if listed.get(key) == shard}
        _copy_shards(origin, target, contents, copied, progress)
        if len(copied) == len(listed):
            _commit(target, contents)
            return contents.state
        if Log(origin).newest() == contents.state.number:
            raise MissingObject(f"{origin.url}/{min(listed.keys() - copied.keys())} is missing")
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
        commit = Commit(name, commits[each])
        if commit.header["number"] != each:
            raise commit.damaged(f"it holds commit {commit.header['number']}")
        commit.verify()
    segments = [state.catalog.segments[each] for each in sorted(state.catalog.segments)]
    pairs = [pair for segment in segments for pair in state.catalog.shards_of(segment)]
    return _Contents(state, commits, {pair[0].key(pair[1].number): pair for pair in pairs})


def _copy_shards(
    origin: Objects, target: Objects, contents: _Contents, copied: dict[str, Shard], show: Progress
) -> None:
    def copy_one(key: str) -> bool:
        try:
            (content,) = origin.load([key])
        except FileNotFoundError:
            return False
        verify_shard(f"{origin.url}/{key}", *contents.shards[key], content)
        target.create(key, [content])
        return True

    wanted = [key for key in contents.shards if key not in copied]
    pool = ThreadPoolExecutor(_AT_ONCE)
    try:
        for key, is_copied in zip(wanted, pool.map(copy_one, wanted), strict=True):
            if is_copied:
                copied[key] = contents.shards[key][1]
            show(len(copied), len(contents.shards))
    finally:
        pool.shutdown(cancel_futures=True)


def _commit(target: Objects, contents: _Contents) -> None:
    sizes, state, log = target.list(), contents.state, Log(target)
    for key, (_, shard) in contents.shards.items():
        if sizes.get(key) != shard.size:
            raise StorageError(f"{target.url}/{key} did not arrive whole")
    # Newest first: a copy that is killed halfway must not pass for the store at an older commit.
    log.publish(state.number, [contents.commits[state.number]])
    for number in sorted(contents.commits, reverse=True)[1:]:
        target.create(commit_key(number), [contents.commits[number]])
    if not len(state.tail_positions()):
        derived.write(target, state)
    target.keep_reserve(CLOSED_RESERVE)

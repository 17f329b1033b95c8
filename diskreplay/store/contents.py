"""The objects that make up a store at one commit, and moving them with every byte checked."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from diskreplay.backends.backend import Backend, load_listed
from diskreplay.batch import Array
from diskreplay.errors import CorruptionError, StorageError
from diskreplay.storage.array import ArraySpec
from diskreplay.storage.commit import Commit
from diskreplay.storage.labels import label_key
from diskreplay.storage.log import Log, commit_key
from diskreplay.storage.pages import PageFile, verify_file
from diskreplay.storage.shard import Shard, verify_shard
from diskreplay.store import receipts
from diskreplay.store.checkpoints import chain_of
from diskreplay.store.state import State

Progress = Callable[[int, int], None]
# What an object must be: a shard, a page file, or the label, receipt or commit of this number.
Part = tuple[ArraySpec, Shard] | PageFile | int

_AT_ONCE = 4


class Contents(NamedTuple):
    """`commits` are those of the state's chain and of its checkpoints'."""

    state: State
    commits: set[int]
    parts: dict[str, Part]

    @classmethod
    def at(cls, backend: Backend, number: int) -> "Contents":
        state = State.load(Log(backend), number)
        state.shelf.hold(state.listed_files())
        chains = [range(state.base, number + 1), *map(chain_of, state.checkpoints.values())]
        # A file stays the same part once it is retired, which drops its count of records.
        parts: dict[str, Part] = {f.key: f._replace(records=0) for f in state.page_files()}
        # The oldest come first, as they are evicted first.
        for each, segment in sorted(state.catalog.segments.items()):
            for spec, shard in state.catalog.shards_of(segment):
                parts[spec.key(shard.number)] = spec, shard
            parts[label_key(each)] = each
        parts |= dict.fromkeys(receipts.keys(backend), receipts.NUMBER)
        return cls(state, {each for chain in chains for each in chain}, parts)


def load_commits(backend: Backend, numbers: Iterable[int]) -> dict[int, Array]:
    """In rising order."""
    numbers, commits = sorted(numbers), {}
    loaded = load_listed(backend, [commit_key(each) for each in numbers])
    for each, (name, content) in zip(numbers, loaded, strict=True):
        _verify(name, each, content)
        commits[each] = content
    return commits


class Mover:
    """Attributes:
    settled: the parts that the target is known to have.
    moved: the sizes of those that were sent.
    """

    def __init__(self, origin: Backend, target: Backend, settled: dict[str, Part]) -> None:
        self._origin, self._target = origin, target
        self.settled = dict(settled)
        self.moved: dict[str, int] = {}

    def move(self, contents: Contents, progress: Progress) -> None:
        """Send what the target lacks, less what the origin's writer removes meanwhile."""
        held = {file.key: content for file, content in contents.state.shelf.held.items()}
        parts = contents.parts
        stale = [key for key in self.moved if parts.get(key) != self.settled[key]]
        self._target.delete(stale)
        for key in stale:
            del self.moved[key], self.settled[key]
        due = [key for key in parts if key not in self.settled]
        present = self._target.list() if due else {}

        def move_one(key: str) -> None:
            if not (key in present and self._keep_leftover(key, parts[key])):
                try:
                    (content,) = [held[key]] if key in held else self._origin.load([key])
                except FileNotFoundError:
                    return
                _verify(f"{self._origin.url}/{key}", parts[key], content)
                self._target.create(key, [content])
                self.moved[key] = len(content)
            self.settled[key] = parts[key]

        pool = ThreadPoolExecutor(_AT_ONCE)
        try:
            for done, _ in enumerate(pool.map(move_one, due), 1):
                progress(done, len(due))
        finally:
            pool.shutdown(cancel_futures=True)

    def relabel(self, old: State, new: State) -> None:
        """Send again the labels of segments that have gained a field. The old ones stay valid."""
        for number, segment in new.catalog.segments.items():
            if old.catalog.segments.get(number, segment) != segment:
                with suppress(CorruptionError):  # As when the origin's writer has removed it.
                    name, content = next(load_listed(self._origin, [key := label_key(number)]))
                    _verify(name, number, content)
                    self._target.replace(key, [content])
                    self.moved[key] = len(content)

    def require_arrived(self) -> None:
        sizes = self._target.list() if self.moved else {}
        for key, size in self.moved.items():
            if sizes.get(key) != size:
                raise StorageError(f"{self._target.url}/{key} did not arrive whole")

    def _keep_leftover(self, key: str, part: Part) -> bool:
        """Keep what a killed update has sent, if its digest shows that it is the right object."""
        with suppress(CorruptionError):
            if not isinstance(part, int):
                _verify(key, part, *self._target.load([key]))
                return True
        self._target.delete([key])
        return False


def _verify(name: str, part: Part, content: Array) -> None:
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

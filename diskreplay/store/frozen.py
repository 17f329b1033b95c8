"""A store as it was at one commit, for readers in any process, however the writer goes on."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from diskreplay.backends.backend import Backend, load_listed
from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.storage.commit import Commit
from diskreplay.storage.log import Log
from diskreplay.storage.pages import PageFile
from diskreplay.store.state import State

# A spawned worker is sent its own copy of the page files that are held.
_MOST_PAGE_BYTES = 2**28


class Frozen(NamedTuple):
    """The contents of the files that a writer replaces in its ordinary course."""

    commits: dict[int, Array]
    pages: dict[PageFile, Array]


class _HeldLog(Log):
    def __init__(self, backend: Backend, commits: dict[int, Array]) -> None:
        super().__init__(backend)
        self._commits = commits

    def header(self, number: int) -> Commit:
        return Commit(self._name(number), self._commits[number])

    def read(self, first: int, last: int) -> Iterator[Commit]:
        return map(self.header, range(first, last + 1))


def freeze(log: Log, number: int) -> Frozen:
    chain = log.read(log.header(number).header["base"], number)
    commits = {commit.header["number"]: np.array(commit.content) for commit in chain}
    state = thaw(log.backend, Frozen(commits, {}))
    # The newest files are the likeliest to be replaced. From a bucket, holding one downloads it.
    files = sorted(state.listed_files(), key=lambda file: -file.number)
    room = _MOST_PAGE_BYTES if log.backend.is_local else _MOST_PAGE_BYTES // 16
    files = files[: np.cumsum([file.size for file in files]).searchsorted(room)]
    contents = [content for _, content in load_listed(log.backend, [file.key for file in files])]
    return Frozen(commits, dict(zip(files, contents, strict=True)))


def thaw(backend: Backend, frozen: Frozen) -> State:
    state = State.load(_HeldLog(backend, frozen.commits), max(frozen.commits))
    state.shelf.held |= frozen.pages
    return state


def require_kept(log: Log, frozen: Frozen) -> None:
    """A file is missing, which is damage only if the writer has not moved on."""
    if log.newest() != max(frozen.commits):
        raise UsageError(
            f"a dataset with seed= reads {log.backend.url} as it was when the dataset was made, "
            "but its writer has since freed files of that state. Make a checkpoint, and give the "
            "dataset dr.open(path, 'r', checkpoint=name)"
        ) from None

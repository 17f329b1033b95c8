"""An index beside a plain Python model of it, and commits that never reach a disk."""

from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import numpy as np

from diskreplay.index import records as r
from diskreplay.index.index import Index, Keeping, Offer
from diskreplay.storage import commit, pages

UNBOUNDED = Keeping(r.FIFO, 2**31)
SLOTS = 2**20


def as_commit(blobs, is_snapshot, **header):
    parts = commit.encode({"number": 1, "base": int(is_snapshot), **header}, blobs).parts
    return commit.Commit("commit", np.frombuffer(b"".join(map(bytes, parts)), np.uint8))


@dataclass
class Step:
    """A step that was offered. `id` is -1 if it was turned away."""

    id: int
    episode: int
    flags: int
    priority: float


class Twins:
    """Makes each call on an index, and keeps every step ever offered in lists."""

    def __init__(self, keeping=UNBOUNDED, streams=3, seed=0):
        self.index, self.keeping = Index(None, seed), keeping
        self.random = np.random.default_rng(seed)
        self.streams = {self.index.add_stream(): [] for _ in range(streams)}
        self.endings = []  # By episode id.
        self.live = {}  # By step id, oldest first.
        self.highest = 1.0

    def offer(self, owners, endings, priorities=None):
        steps = []
        for row, (owner, ending) in enumerate(zip(owners, endings, strict=True)):
            begins = not self._is_open(owner)
            self.endings += [r.OPEN] * begins
            episode = len(self.endings) - 1 if begins else self.streams[owner][-1].episode
            self.endings[episode] = ending
            flags = r.FIRST * begins | r.LAST * (ending != r.OPEN)
            priority = self.highest if priorities is None else priorities[row]
            steps.append(Step(-1, episode, flags | r.TERMINAL * (ending == r.TERMINATED), priority))
            self.streams[owner].append(steps[-1])
        digests, ids = np.zeros(0, np.uint64), np.empty(len(steps), np.int64)
        given = np.zeros(0) if priorities is None else priorities
        arrays = np.array(owners, np.int32), np.array(endings, np.uint8), digests, digests
        self.index.place(self.keeping, Offer(*arrays, given, ids), 0, {})
        ids = ids.tolist()
        for step, step_id in zip(steps, ids, strict=True):
            if step_id >= 0:
                step.id, self.live[step_id] = step_id, step
                self.highest = max(self.highest, step.priority)
        self._evict()
        return ids

    def cut(self, owner):
        self.index.cut(owner)
        if self._is_open(owner):
            last = self.streams[owner][-1]
            self.endings[last.episode] = r.CUT
            last.flags |= r.LAST

    def remove(self, ids):
        count = self.index.remove(self.index.find(np.array(ids, np.int64)), by_hand=True)
        assert count == len([self.live.pop(each) for each in set(ids) & self.live.keys()])
        if count and not self.live:
            self.highest = 1.0

    def prioritize(self, ids, values):
        count = self.index.priorities.update(np.array(ids, np.int64), np.array(values, float))
        pairs = [pair for pair in zip(ids, values, strict=True) if pair[0] in self.live]
        assert count == len(pairs)
        for step_id, value in pairs:
            self.live[step_id].priority, self.highest = value, max(self.highest, value)

    def resize(self, capacity):
        self.keeping = Keeping(self.keeping.rule, capacity)
        self.index.fit(self.keeping)
        self._evict()

    def act(self):
        """One call, at random."""
        random, count = self.random, int(self.random.integers(1, 12))
        recent = (self.index.next_id - random.integers(-2, 40, count)).tolist()
        choice = random.random()
        if choice < 0.6:
            owners = random.integers(len(self.streams), size=count).tolist()
            endings = random.choice([r.OPEN] * 8 + [r.TERMINATED, r.TRUNCATED], count).tolist()
            self.offer(owners, endings, random.uniform(0, 3, count) if choice < 0.1 else None)
        elif choice < 0.75:
            self.remove(recent)
        elif choice < 0.85:
            self.prioritize(recent, random.uniform(0, 3, count).tolist())
        elif choice < 0.92:
            self.cut(int(random.integers(len(self.streams))))
        elif choice < 0.96:
            self.resize(int(random.integers(15, 60)))
        else:
            self.index.drop_dead_episodes(lazily=False)

    def check(self, index=None):
        """That an index, by default our own, says what the lists say."""
        index = self.index if index is None else index
        positions = index.live_positions()
        assert index.describe(positions).ids.tolist() == list(self.live)
        assert len(index) == len(self.live)
        assert index.priorities.read(positions).tolist() == [s.priority for s in self.live.values()]
        records = index.steps.data[positions]
        links = [index.describe(records[n].astype(np.int64)).ids for n in ("before", "after")]
        found = np.stack([records["episode"], records["flags"], *links], axis=1).tolist()
        assert dict(zip(self.live, found, strict=True)) == dict(self._records())
        self._check_episodes(index)

    def _records(self):
        for stream in self.streams.values():
            alive = [at for at, step in enumerate(stream) if step.id in self.live]
            ids = [-1, *(stream[at].id for at in alive), -1]
            for rank, at in enumerate(alive):
                flags = r.LIVE | stream[at].flags
                flags |= r.GAP_BEFORE * (at > 0 and at - 1 not in alive)
                flags |= r.GAP_AFTER * (at + 1 < len(stream) and at + 1 not in alive)
                yield stream[at].id, [stream[at].episode, flags, ids[rank], ids[rank + 2]]

    def _check_episodes(self, index):
        members = {}
        for step in self.live.values():
            members.setdefault(step.episode, []).append(step.id)
        records = index.find_episodes(np.arange(len(self.endings) + 1))
        assert np.flatnonzero(records >= 0).tolist() == sorted(members)
        for episode, ids in members.items():
            positions = index.episode_positions(records[[episode]])
            assert index.describe(positions).ids.tolist() == ids
            assert index.episodes.data["ended"][records[episode]] == self.endings[episode]

    def _is_open(self, owner):
        stream = self.streams[owner]
        return bool(stream) and self.endings[stream[-1].episode] == r.OPEN

    def _evict(self):
        """FIFO is modelled. What a reservoir keeps is random, so that is read from the index."""
        kept = list(self.live)[-self.keeping.capacity :]
        if self.keeping.rule != r.FIFO:
            kept = self.index.describe(self.index.live_positions()).ids.tolist()
            assert len(kept) <= self.keeping.capacity
        self.live = {step_id: self.live[step_id] for step_id in kept}


@contextmanager
def reads_of_page_files():
    """Gives a list that gains the size of each head and page that is read."""
    sizes, locate, read_head = [], pages.Directory.locate, pages._read_head

    def locating(directory, wanted):
        found = locate(directory, wanted)
        sizes.extend(found.chunks[:, 1] + 4)
        return found

    def reading_head(name, file, content):
        sizes.append(8 * file.pages)
        return read_head(name, file, content)

    with (
        mock.patch.object(pages.Directory, "locate", locating),
        mock.patch.object(pages, "_read_head", reading_head),
    ):
        yield sizes

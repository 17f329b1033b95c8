"""Each kind of draw, from several stores as if they were one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from diskreplay import checks
from diskreplay.batch import Array, Batch, Episode
from diskreplay.engine.chain import Chain
from diskreplay.errors import NotEnoughData, UsageError
from diskreplay.index import records as r
from diskreplay.multi.joined import JoinedDraws, Piece
from diskreplay.multi.merging import fold, relabel
from diskreplay.multi.parts import SHIFT, Parts, split, tagged
from diskreplay.multi.picking import SetDrawer, SetGroups, SetPicker
from diskreplay.policies import Sampler
from diskreplay.reading.draws import Draws
from diskreplay.sampling import reach as links
from diskreplay.sampling.groups import Groups
from diskreplay.sampling.reach import Reach
from diskreplay.sampling.samplers import choose
from diskreplay.sampling.windows import checked_length


class PooledDraws(JoinedDraws):
    """Good until a store changes. A connector's reader has no `connectors`."""

    def __init__(
        self,
        parts: Parts,
        connectors: Chain | None,
        drawer: SetDrawer,
        sampler: Sampler,
        names_episodes: bool,
    ) -> None:
        super().__init__(parts, connectors)
        self._counts = connectors is not None
        self._drawer, self._sampler, self._names_episodes = drawer, sampler, names_episodes
        self._groups: dict[str, SetGroups] = {}

    def prepare(self, call: str, n: Any, *arguments: Any) -> Callable[[], Any]:
        return partial(self._deliver, getattr(self, f"_{call}")(checks.whole("n", n), *arguments))

    def _sample(self, n: int, options: tuple[Any, ...], replace: bool, beta: Any) -> Batch:
        window = next(iter(self.filled.values())).window(options)
        pieces, weights = self._draw(n, window.reach, replace, beta)
        return self.gather(pieces, lambda part, rows, at: part.cut(window, at, weights[rows]))

    def _sample_sequences(
        self, n: int, length: Any, pad: bool, across: bool, beta: Any, fields: Any
    ) -> Batch:
        reach = Reach(0, checked_length("length", length) - 1, not pad, bool(across))
        if across and self._names_episodes:
            raise UsageError("across_episodes would leave a view of chosen episodes")
        names = self.schema.select(fields)
        pieces, weights = self._draw(n, reach, True, beta)

        def read(part: Draws, rows: Array, starts: Array) -> Batch:
            index = part.store.state.index
            positions = links.walk(index, starts, reach)
            batch = part.read(names, positions, weights[rows])
            if across and "is_first" not in batch:
                batch["is_first"] = index.describe(positions).flags & r.FIRST != 0
            return batch

        return self.gather(pieces, read)

    def _sample_groups(
        self, n: int, by: Any, size: Any, pad: bool, replace: bool, fields: Any
    ) -> Batch:
        size = None if size is None else checked_length("size", size)
        names = self.schema.select(fields)
        if self.schema.select([by]) != [by]:
            raise UsageError(f"groups need a single field, and {by!r} has parts")
        if by not in self._groups:
            found = self.each(partial(_groups_of, by), list(self.filled.values()))
            self._groups[by] = SetGroups(dict(zip(self.filled, found, strict=True)))
        places = self._groups[by].draw(self._drawer.generator, n, size, pad, replace)
        is_real = places.ravel() >= 0
        # Any store gives blanks for padding.
        flat = np.where(is_real, places.ravel(), places[0, 0])

        def read(part: Draws, rows: Array, positions: Array) -> Batch:
            return part.read(names, np.where(is_real[rows], positions, -1), rows)

        batch = fold(self.gather(list(split(flat)), read), places.shape)
        batch.weights = np.ones(n, np.float32)
        return batch

    def _sample_episodes(self, n: int) -> list[Episode]:
        self._allow(Reach(ahead=1))
        records = {number: part.episode_records(whole=True) for number, part in self.parts.items()}
        edges = np.cumsum([0, *map(len, records.values())])
        if not edges[-1]:
            lost = "; every episode has lost a step" if self.scope.size else ""
            raise NotEnoughData(f"there are no whole episodes to draw{lost}")
        chosen = choose(self._drawer.generator, int(edges[-1]), n, replace=True)
        owners = np.searchsorted(edges, chosen, "right") - 1
        episodes: list[Any] = [None] * n

        def read(piece: Piece) -> None:
            number, rows, ranks = piece
            part = self.parts[number]
            for row, record in zip(rows.tolist(), records[number][ranks], strict=True):
                episode = part.store.read_episode(record, part.is_hot())
                episode.weights = np.ones(episode.size, np.float32)
                episodes[row] = relabel(episode, partial(tagged, number))

        self.each(
            read, list(split(np.array(list(records))[owners] << SHIFT | chosen - edges[owners]))
        )
        return episodes

    def _draw(self, n: int, reach: Reach, replace: bool, beta: Any) -> tuple[list[Piece], Array]:
        self._allow(reach)
        beta = None if beta is None else checks.number("beta", beta)
        picker = SetPicker(self.parts, n, reach, bool(replace))
        weights = self._drawer.draw(picker, self._sampler, beta)
        return list(split(picker.picked)), weights

    def _allow(self, reach: Reach) -> None:
        for part in self.parts.values() if reach.back or reach.ahead else ():
            part.allow(reach)

    def _deliver(self, drawn: Any) -> Any:
        batches = drawn if isinstance(drawn, list) else [drawn]
        numbers = np.concatenate([batch.ids[batch.ids >= 0] >> SHIFT for batch in batches])
        drawn = self.connect(drawn)
        for number, count in zip(*np.unique(numbers, return_counts=True), strict=True):
            self.parts[number].store.state.index.counters[r.SAMPLED] += count * self._counts
        return drawn


def _groups_of(by: str, part: Draws) -> Groups:
    store, state = part.store, part.store.state
    validity = state.index, state.index.layout, state.edits if by in store.schema.mutable else 0
    groups: Groups = part.memo(("groups", by), validity, Groups)
    groups.update(state.index, part.scope, lambda at: store.read_columns([by], at)[by])
    return groups

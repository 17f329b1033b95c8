"""Each kind of draw, from several stores as if they were one."""

from functools import partial
from typing import Any

import numpy as np

from diskreplay import checks
from diskreplay.batch import Array, Batch
from diskreplay.index import records as r
from diskreplay.multi.batches import fold, relabel
from diskreplay.multi.joined import JoinedDraws, Piece
from diskreplay.multi.numbering import SHIFT, Parts, split, tagged
from diskreplay.multi.picking import SetDrawer, SetGroups, SetPicker
from diskreplay.options import Sampler
from diskreplay.sampling.reach import Reach
from diskreplay.sampling.scope import Subset
from diskreplay.sampling.window import checked_length
from diskreplay.source import Delivery
from diskreplay.store.connectors import Chain
from diskreplay.store.population import Draws, choose_episodes, connected, ids_in, sequence_reach


class PooledDraws(JoinedDraws):
    """Good until a store changes. A connector's reader has no `connectors`."""

    def __init__(
        self,
        parts: Parts,
        connectors: Chain | None,
        drawer: SetDrawer,
        sampler: Sampler,
        subset: Subset | None,
    ) -> None:
        super().__init__(parts, connectors)
        self._counts = connectors is not None
        self._drawer, self._sampler, self._subset = drawer, sampler, subset
        self._groups: dict[str, SetGroups] = {}

    def sample(self, n: Any, options: tuple[Any, ...], replace: bool, beta: Any) -> Delivery:
        n, window = checks.whole("n", n), next(iter(self.filled.values())).window(options)
        pieces, weights = self._draw(n, window.reach, replace, beta)
        batch = self.gather(pieces, lambda part, rows, at: part.cut(window, at, weights[rows]))
        return partial(self._deliver, batch)

    def sample_sequences(
        self, n: Any, length: Any, pad: bool, across: bool, beta: Any, fields: Any
    ) -> Delivery:
        n, reach = checks.whole("n", n), sequence_reach(length, pad, across, self._subset)
        names = self.schema.select(fields)
        pieces, weights = self._draw(n, reach, True, beta)

        def read(part: Draws, rows: Array, starts: Array) -> Batch:
            return part.read_sequences(names, starts, reach, weights[rows])[0]

        return partial(self._deliver, self.gather(pieces, read))

    def sample_groups(
        self, n: Any, by: Any, size: Any, pad: bool, replace: bool, fields: Any
    ) -> Delivery:
        n, size = checks.whole("n", n), None if size is None else checked_length("size", size)
        names = self.schema.select(fields)
        if not (isinstance(by, str) and by in self._groups):
            found = self.each(lambda part: part.groups(by), list(self.filled.values()))
            self._groups[by] = SetGroups(dict(zip(self.filled, found, strict=True)))
        places = self._groups[by].draw(self._drawer.generator, n, size, pad, replace)
        is_real = places.ravel() >= 0
        # Any store gives blanks for padding.
        flat = np.where(is_real, places.ravel(), places[0, 0])

        def read(part: Draws, rows: Array, positions: Array) -> Batch:
            return part.read(names, np.where(is_real[rows], positions, -1), rows)

        batch = fold(self.gather(list(split(flat)), read), places.shape)
        batch.weights = np.ones(n, np.float32)
        return partial(self._deliver, batch)

    def sample_episodes(self, n: Any) -> Delivery:
        n = checks.whole("n", n)
        self._allow(Reach(ahead=1))
        records = {number: part.episode_records(whole=True) for number, part in self.parts.items()}
        edges = np.cumsum([0, *map(len, records.values())])
        chosen = choose_episodes(self._drawer, n, int(edges[-1]), self.size)
        owners = np.searchsorted(edges, chosen, "right") - 1
        episodes: list[Any] = [None] * n

        def read(piece: Piece) -> None:
            number, rows, ranks = piece
            found = self.parts[number].read_episodes(records[number][ranks])
            for row, episode in zip(rows.tolist(), found, strict=True):
                episodes[row] = relabel(episode, partial(tagged, number))

        self.each(
            read, list(split(np.array(list(records))[owners] << SHIFT | chosen - edges[owners]))
        )
        return partial(self._deliver, episodes)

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
        ids = ids_in(drawn)
        drawn = connected(self._connectors, drawn)
        for number, count in zip(
            *np.unique(ids[ids >= 0] >> SHIFT, return_counts=True), strict=True
        ):
            self.parts[number].store.state.index.counters[r.SAMPLED] += count * self._counts
        return drawn

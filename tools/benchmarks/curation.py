"""Edits and filtered draws, on stores of two sizes."""

import argparse
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import diskreplay as dr
from tools.benchmarks import recordings
from tools.benchmarks.results import HEADINGS, Race
from tools.benchmarks.timing import print_setting, print_table, take_turns

EPISODE_STEPS, ROUNDS = 100, 15


class Curated:
    """A store of the HalfCheetah recording, cut into short episodes, and the edits to time."""

    def __init__(self, path: Path, count: int) -> None:
        steps = recordings.vectors(1_000_000)
        steps["truncated"] = np.arange(len(steps["obs"])) % EPISODE_STEPS == EPISODE_STEPS - 1
        with dr.open(path, sampler=dr.Prioritized(), seed=0) as buffer:
            for start in range(0, count, len(steps["obs"])):
                buffer.extend({name: column[: count - start] for name, column in steps.items()})
            buffer.update_episodes(buffer.episodes.ids()[::1000], {"rare": True})
        self.buffer, self._turn = dr.open(path, flush_every=None), itertools.count()
        self._episodes = iter(np.random.default_rng(0).permutation(count // EPISODE_STEPS).tolist())
        self._names = itertools.pairwise(itertools.cycle(["action", "command"]))
        self._added: list[str] = []
        self._take = {name: column[:EPISODE_STEPS] for name, column in steps.items()}
        self._rare = self.buffer.view(where="rare=true")

    def tag(self) -> None:
        self.buffer.update_episodes(next(self._episodes), {"seen": True})

    def trim(self) -> None:
        self.buffer.trim(next(self._episodes), 5, -5)

    def rename(self) -> None:
        self.buffer.rename_field(*next(self._names))

    def add_constant(self) -> None:
        self._added.append(f"day{next(self._turn)}")
        self.buffer.add_field(self._added[-1], dr.Field((), "int32"), fill=2)

    def drop(self) -> None:
        self.buffer.drop_field(self._added.pop())

    def label(self) -> None:
        self.buffer.add_field("subtask", dr.Field((), str, mutable=True), fill="")
        self.buffer.update(np.arange(0, len(self.buffer), 1000), subtask="grasp")
        self._labelled = self.buffer.view(steps="subtask=grasp")
        self._labelled.sample(256)

    def labelled_draw(self) -> None:
        self.buffer.extend(self._take)
        assert not (self._labelled.sample(256).ids % 1000).any()

    def filtered_draw(self) -> None:
        self.buffer.extend(self._take)
        assert not (self._rare.sample(256).episode_ids % 1000).any()


def rows(folder: Path, count: int) -> Iterator[Race]:
    sizes = {"diskreplay": count, "a tenth of the steps": count // 10}
    stores = {name: Curated(folder / str(size), size) for name, size in sizes.items()}
    works: dict[str, Callable[[Curated], Any]] = {
        "Tag an episode": Curated.tag,
        "Trim an episode": Curated.trim,
        "Rename a field": Curated.rename,
        "Add a constant field": Curated.add_constant,
        "Drop a field": Curated.drop,
        "Add an episode, and draw from the 1 in 1,000 that match": Curated.filtered_draw,
        "Add an episode, and draw from the 1 step in 1,000 with a label": Curated.labelled_draw,
    }
    for label, work in works.items():
        for store in stores.values() if work is Curated.labelled_draw else ():
            store.label()
        calls = {name: lambda s=store, w=work: w(s) for name, store in stores.items()}
        times = take_turns(calls, rounds=ROUNDS, before=lambda: None)
        yield Race(f"{label}, {count:,} steps", times, "a tenth of the steps", 2, lambda: None)
    for store in stores.values():
        store.buffer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5_000_000, help="of the larger store")
    with recordings.workspace() as folder:
        found = [row.judged().cells() for row in rows(Path(folder), parser.parse_args().steps)]
    print_table(HEADINGS, found)
    print_setting()


if __name__ == "__main__":
    main()

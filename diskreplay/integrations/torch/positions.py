"""Where a loader's process stands: among the ranks and workers, and in its sequence of epochs."""

from typing import Any, NamedTuple

import torch
from torch.utils.data import get_worker_info

from diskreplay.base import checks
from diskreplay.errors import UsageError
from diskreplay.options import Epochs
from diskreplay.sampling.population import Population
from diskreplay.sampling.progress import Progress
from diskreplay.sampling.schedule import Share
from diskreplay.sampling.state import DrawState

_MOST_WORKERS = 1024


class Place(NamedTuple):
    """A process that loads for itself counts as its rank's one worker."""

    rank: int
    ranks: int
    worker: int
    workers: int
    is_worker: bool

    @classmethod
    def here(cls, rank: int | None, world_size: int | None) -> "Place":
        worker = get_worker_info()
        own = (0, 1, False) if worker is None else (worker.id, worker.num_workers, True)
        return cls(rank or 0, world_size or 1, *own)

    def among_ranks(self) -> Share:
        if self.rank >= self.ranks:
            raise UsageError("to divide the steps among ranks, world_size must be more than rank")
        return Share(self.rank, self.ranks)

    def among_all(self, batches: int | None) -> Share:
        uneven = (self.workers, batches) if batches and batches % self.workers else ()
        ranks = self.among_ranks().parts
        return Share(self.rank * self.workers + self.worker, ranks * self.workers, *uneven)


class Tally:
    """A number that outlasts a loader's workers, which all set it alike.

    Each has slots of its own, so none sees what another has already set for the next epoch.
    """

    def __init__(self) -> None:
        self._slots = torch.zeros(_MOST_WORKERS, dtype=torch.int64).share_memory_()

    def get(self, place: Place) -> int:
        return int(self._slots[place.worker])

    def set(self, place: Place, value: int) -> None:
        self._slots.numpy()[place.worker :: place.workers] = value

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle that is not for a worker becomes a tally of its own."""
        self._slots = state["_slots"].share_memory_()


def loader_seed() -> int:
    """It follows from PyTorch's seed, and all the workers of an epoch have the same."""
    worker = get_worker_info()
    return int(torch.randint(2**62, ())) if worker is None else worker.seed - worker.id


def description(is_fixed: bool, population: Population) -> dict[str, Any]:
    """Of a source. Unless it `is_fixed`, it may grow between a save and a resume."""
    drawers = population.drawers()
    samplers = [
        repr(each.sampler) if isinstance(each.sampler, Epochs) else type(each.sampler).__name__
        for each in drawers
    ]
    stores = sorted({part.state.uid for part in population.parts.values()})
    sizes = {"steps": [each.size for each in drawers]} if is_fixed else {}
    return {"stores": stores, "samplers": samplers} | sizes


def choices(progress: Progress) -> list[Any]:
    """What a source's views select and how its mixes divide a batch, wherever its stores lie."""
    own = {name: value for name, value in progress.definition().items() if name != "store"}
    return [own, *map(choices, progress.sources)]


def require_sound(saved: Any) -> None:
    try:
        if saved != {}:
            for number in saved["done"], saved.get("first", 0), saved.get("key", 0):
                checks.seed(number)
            for draws in saved["draws"]:
                DrawState.from_json(draws)
    except (ValueError, TypeError, LookupError, AttributeError, UsageError) as error:
        raise UsageError(f"this is not an IterableReplayDataset's state: {saved!r:.80}") from error


def require_fit(saved: dict[str, Any], setting: dict[str, Any]) -> None:
    """A state from release 2.0 says nothing of its setting, and is taken on trust."""
    for name, ours in setting.items():
        theirs = saved.get(name, ours)
        has_grown = name == "stores" and "steps" not in setting and set(theirs) & set(ours)
        if theirs != ours and not has_grown:
            raise UsageError(
                f"this dataset's state was saved with {name} = {theirs!r:.200}, and here that is "
                f"{ours!r:.200}, so resuming would repeat some steps and miss others. Each process "
                "must load its own state; with seed= and start=, ranks and workers may change"
            )
    if saved and len(saved["draws"]) != len(setting["samplers"]):
        raise UsageError("this dataset's state was saved with another number of sources")

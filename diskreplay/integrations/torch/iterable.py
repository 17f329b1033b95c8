"""The iterable dataset."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from diskreplay import checks
from diskreplay.batch import Batch
from diskreplay.errors import UsageError
from diskreplay.integrations.torch.dataset import checked_options, readable
from diskreplay.integrations.torch.samples import Transform, checked_transform, tensors
from diskreplay.options import Epochs
from diskreplay.sampling.population import Population
from diskreplay.sampling.schedule import Share
from diskreplay.sampling.state import DrawState
from diskreplay.source import run


@dataclass
class _Progress:
    """How far one process is through its epoch."""

    view: Any
    done: int = 0


class IterableReplayDataset(IterableDataset[Batch]):
    """An iterable PyTorch dataset that yields batches from the source's sampler.

    Give its `DataLoader` `batch_size=None`. Each rank, worker and epoch samples differently, and
    PyTorch's seed makes them all repeatable. Under `Epochs(pool=...)`, the ranks and workers divide
    the steps among them.

    Args:
        source: a store's path or URL, a buffer, a view, or the result of `dr.open_many` or
            `dr.mix`.
        batches: how many batches each rank gets in an epoch. By default an epoch never ends.
        refresh_every: catches up with the writer after this many batches. By default that happens
            only at the start of an epoch.
        rank, world_size: by default, those of this process in `torch.distributed`.
        transform: a function from a batch of tensors to a batch. It runs in the loader's workers.
        options: those of `sample`, or those of `sample_sequences` if `length` is among them.

    Raises: `UsageError` for an unknown option.
    """

    def __init__(
        self,
        source: Any,
        batch_size: int,
        *,
        batches: int | None = None,
        refresh_every: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        transform: Transform | None = None,
        **options: Any,
    ) -> None:
        self._source, self._transform = readable(source), checked_transform(transform)
        self._batch_size = checks.whole("batch_size", batch_size)
        self._batches = None if batches is None else checks.whole("batches", batches)
        self._refresh_every = (
            None if refresh_every is None else checks.whole("refresh_every", refresh_every)
        )
        self._rank = None if rank is None else checks.whole("rank", rank, least=0)
        self._world_size = None if world_size is None else checks.whole("world_size", world_size)
        self._rank, self._world_size = self._place_in_group()
        self._call = "sample_sequences" if "length" in options else "sample"
        call = getattr(self._source, self._call)
        self._options = checked_options("IterableReplayDataset", call, options)
        self._epochs = 0
        self._progress: _Progress | None = None
        self._resumed: dict[str, Any] | None = None

    def __len__(self) -> int:
        if self._batches is None:
            raise TypeError("this dataset is endless; batches= gives it a length")
        return self._batches

    def __iter__(self) -> Iterator[Batch]:
        worker = get_worker_info()
        if worker is None:
            entropy, first, stride = [int(torch.randint(2**62, ()))], 0, 1
        else:
            # A persistent worker keeps its seed, and counts epochs. Any other gets a new seed.
            self._epochs += 1
            entropy, first, stride = [worker.seed, self._epochs], worker.id, worker.num_workers
        rank, world_size = self._place_in_group()
        seed = np.random.SeedSequence([rank or 0, *entropy]).generate_state(1, np.uint64)
        self._source.refresh()
        self._progress = progress = _Progress(self._source.view(seed=int(seed[0])))
        share = Share((rank or 0) * stride + first, (world_size or 1) * stride)
        run(progress.view, partial(self._prepare, share, progress))
        turns = itertools.count() if self._batches is None else range(first, self._batches, stride)
        return self._draw(progress, itertools.islice(turns, progress.done, None))

    def state_dict(self) -> dict[str, Any]:
        """Gives this process's position in its epoch. `StatefulDataLoader` calls it in each worker.

        Returns: a dict for `load_state_dict`, which is empty before the first epoch.
        """
        if self._resumed or self._progress is None:
            return self._resumed or {}
        drawers = run(self._progress.view, lambda population: population.drawers())
        return {"done": self._progress.done, "draws": [each.draws.to_json() for each in drawers]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Makes this process's next epoch resume from a `state_dict`."""
        self._resumed = state

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker is in no process group, so the rank travels with the dataset."""
        rank, world_size = self._place_in_group()
        return vars(self) | {"_rank": rank, "_world_size": world_size, "_progress": None}

    def _place_in_group(self) -> tuple[int | None, int | None]:
        group = torch.distributed
        if not (group.is_available() and group.is_initialized()):
            return self._rank, self._world_size
        rank = group.get_rank() if self._rank is None else self._rank
        return rank, self._world_size or group.get_world_size()

    def _prepare(self, share: Share, progress: _Progress, population: Population) -> None:
        drawers, resumed, self._resumed = population.drawers(), self._resumed, None
        for drawer in drawers:
            if isinstance(drawer.sampler, Epochs) and drawer.sampler.pool:
                if share.number >= share.parts:
                    raise UsageError("to divide a pooled pass, world_size must be more than rank")
                drawer.draws.share = share
        if resumed:
            progress.done = resumed["done"]
            for drawer, stored in zip(drawers, resumed["draws"], strict=True):
                drawer.draws.rewind(DrawState.from_json(stored).mark())

    def _draw(self, progress: _Progress, turns: Iterator[int]) -> Iterator[Batch]:
        draw = getattr(progress.view, self._call)
        for _ in turns:
            batch = tensors(draw(self._batch_size, **self._options), self._transform)
            progress.done += 1
            yield batch
            if self._refresh_every and progress.done % self._refresh_every == 0:
                self._source.refresh()

"""The iterable dataset."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from diskreplay import checks
from diskreplay.batch import Batch
from diskreplay.integrations.torch.dataset import checked_options, readable


class IterableReplayDataset(IterableDataset[Batch]):
    """Batches of tensors, drawn by the source's sampler. Load it with `batch_size=None`.

    Each rank, worker and epoch has draws of its own, which all follow from PyTorch's seed.

    Args:
        source: a store's address, a buffer, a view, or the result of `dr.open_many` or `dr.mix`.
        batches: how many make one rank's epoch, shared among its workers. None is endless.
        refresh_every: catch up with the writer after this many batches, and not only each epoch.
        rank: by default, this process's in `torch.distributed`.
        options: those of `sample`, or with `length`, those of `sample_sequences`.
    """

    def __init__(
        self,
        source: Any,
        batch_size: int,
        *,
        batches: int | None = None,
        refresh_every: int | None = None,
        rank: int | None = None,
        **options: Any,
    ) -> None:
        self._source = readable(source)
        self._batch_size = checks.whole("batch_size", batch_size)
        self._batches = None if batches is None else checks.whole("batches", batches)
        self._refresh_every = (
            None if refresh_every is None else checks.whole("refresh_every", refresh_every)
        )
        self._rank = _distributed_rank() if rank is None else checks.whole("rank", rank, least=0)
        self._call = "sample_sequences" if "length" in options else "sample"
        call = getattr(self._source, self._call)
        self._options = checked_options("IterableReplayDataset", call, options)
        self._epochs = 0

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
        seed = np.random.SeedSequence([self._known_rank(), *entropy]).generate_state(1, np.uint64)
        turns = itertools.count() if self._batches is None else range(first, self._batches, stride)
        return self._draw(int(seed[0]), turns)

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker is in no process group, so the rank travels with the dataset."""
        return {**vars(self), "_rank": _distributed_rank() if self._rank is None else self._rank}

    def _known_rank(self) -> int:
        return (_distributed_rank() if self._rank is None else self._rank) or 0

    def _draw(self, seed: int, turns: Any) -> Iterator[Batch]:
        self._source.refresh()
        draw = getattr(self._source.view(seed=seed), self._call)
        for done, _ in enumerate(turns, 1):
            yield draw(self._batch_size, **self._options).to_torch()
            if self._refresh_every and done % self._refresh_every == 0:
                self._source.refresh()


def _distributed_rank() -> int | None:
    distributed = torch.distributed
    is_in_group = distributed.is_available() and distributed.is_initialized()
    return distributed.get_rank() if is_in_group else None

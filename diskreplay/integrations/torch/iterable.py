"""The iterable dataset."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import IterableDataset

from diskreplay.base import checks
from diskreplay.batch import Batch
from diskreplay.cotraining.mixture import Mixture, chooser_of, filled
from diskreplay.errors import UsageError
from diskreplay.integrations.torch import positions
from diskreplay.integrations.torch.positions import Place, Tally
from diskreplay.integrations.torch.samples import Transform, checked_transform, tensors
from diskreplay.integrations.torch.sources import checked_options, readable
from diskreplay.kernels.rng import derive_seed
from diskreplay.options import Epochs
from diskreplay.reading.delivery import drawn
from diskreplay.reading.source import frozen, narrow, order_of, progress_of, run
from diskreplay.sampling.population import Population
from diskreplay.sampling.requests import Steps
from diskreplay.sampling.schedule import Share
from diskreplay.sampling.scope import Subset
from diskreplay.sampling.state import DrawState
from diskreplay.sampling.turns import Turn

_UNKNOWN = -1  # Where an endless epoch stopped, in workers that read ahead.


@dataclass
class _Epoch:
    """One process's part of an epoch.

    Attributes:
        first: in a global sequence, the number of the epoch's first batch. Otherwise, how many
            epochs came before.
        entropy: what PyTorch gave all the workers, and how many epochs this one has begun with it.
        key: orders the passes that the workers share.
    """

    place: Place
    first: int
    entropy: list[int]
    key: int = 0
    done: int = 0
    view: Any = None


class IterableReplayDataset(IterableDataset[Batch]):
    """An iterable PyTorch dataset that yields batches from the source's sampler.

    Give its `DataLoader` `batch_size=None`. Without `seed`, each rank, worker and epoch samples
    differently, and PyTorch's seed makes them all repeatable. Under `Epochs`, the ranks and workers
    divide each pass among them.

    Args:
        source: a store's path or URL, a buffer, a view, the result of `dr.open_many` or `dr.mix`,
            or a `Mixture`.
        batches: how many batches each rank gets in an epoch. By default an epoch never ends.
        refresh_every: catches up with the writer after this many batches. By default that happens
            only at the start of an epoch.
        rank, world_size: by default, those of this process in `torch.distributed`.
        transform: a function from a batch of tensors to a batch. It runs in the loader's workers.
        seed: makes all ranks read one global sequence of batches, from the source as it is now.
            Global batch k is the ranks' batches k end to end, for any number of ranks and workers.
        start: with `seed`, skips this many items of that sequence, counting those of all ranks.
        options: those of `sample`, or those of `sample_sequences` if `length` is among them.

    Raises: `UsageError` for an unknown option, for `refresh_every` with `seed`, or for a `start`
    that is not a multiple of the global batch, has no `seed`, or is in a pooled pass.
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
        seed: int | None = None,
        start: int | None = None,
        **options: Any,
    ) -> None:
        self._mixture = source if isinstance(source, Mixture) else None
        if self._mixture is not None:
            if options:
                raise UsageError(f"a Mixture has its own options, so it takes no {min(options)!r}")
            source, options = chooser_of(self._mixture), {"fields": []}
        self._source, self._transform = readable(source), checked_transform(transform)
        self._batch_size = checks.whole("batch_size", batch_size)
        self._batches = None if batches is None else checks.whole("batches", batches)
        self._refresh_every = (
            None if refresh_every is None else checks.whole("refresh_every", refresh_every)
        )
        self._rank = None if rank is None else checks.whole("rank", rank, least=0)
        self._world_size = None if world_size is None else checks.whole("world_size", world_size)
        self._rank, self._world_size = self._place_in_group()
        call = self._source.sample_sequences if "length" in options else self._source.sample
        self._options = checked_options("IterableReplayDataset", call, checks.reusable(options))
        self._seed = None if seed is None else checks.seed(seed)
        self._is_global = seed is not None and not any(each.pool for each in _passes(self._source))
        self._start = self._checked_start(start)
        if seed is not None:
            if refresh_every is not None:
                raise UsageError("with seed=, the source is read as it is now; drop refresh_every")
            self._source = frozen(self._source)
        # The epochs that have ended, or the batches of a global sequence that have come.
        self._tally = Tally()
        self._resumes, self._resume_number = Tally(), 0  # So that a state is used only once.
        self._epoch: _Epoch | None = None
        self._resumed: dict[str, Any] | None = None

    def __len__(self) -> int:
        if self._batches is None:
            raise TypeError("this dataset is endless; batches= gives it a length")
        return self._batches

    def __iter__(self) -> Iterator[Batch]:
        self._source.refresh()
        place = Place.here(*self._place_in_group())
        saved = self._resumed if self._resume_number > self._resumes.get(place) else None
        if saved:
            positions.require_fit(saved, self._setting(place))
        epoch = self._resumed_epoch(place, saved) if saved else self._next_epoch(place)
        self._begin(epoch, saved["draws"] if saved else None)
        self._epoch, self._resumed = epoch, None
        if not self._is_global:
            self._tally.set(place, epoch.first + 1)
        elif place.is_worker:
            self._tally.set(place, epoch.first + self._batches if self._batches else _UNKNOWN)
        else:
            self._tally.set(place, epoch.first + epoch.done)
        return self._draw(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Gives this process's position in its epoch. `StatefulDataLoader` calls it in each worker.

        Returns: a dict for `load_state_dict`, which is empty before the first epoch.
        """
        if self._resumed or (epoch := self._epoch) is None:
            return self._resumed or {}
        drawers = run(epoch.view, lambda population: population.drawers())
        progress = {name: getattr(epoch, name) for name in ("first", "entropy", "key", "done")}
        draws = [each.draws.to_json() for each in drawers]
        return self._setting(epoch.place) | progress | {"draws": draws}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Makes this process's next epoch resume from a `state_dict`.

        Raises: `UsageError`, now or when that epoch begins, if the state was saved with other
        ranks, workers, settings or data.
        """
        positions.require_sound(state)
        setting = self._setting(place := Place.here(*self._place_in_group()))
        del setting["worker"], setting["workers"]  # A loader may have yet to start them.
        positions.require_fit(state, setting)
        self._resumed, self._resume_number = state, self._resumes.get(place) + 1

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker is in no process group, so the rank travels with the dataset."""
        rank, world_size = self._place_in_group()
        return vars(self) | {"_rank": rank, "_world_size": world_size, "_epoch": None}

    def _place_in_group(self) -> tuple[int | None, int | None]:
        group = torch.distributed
        if not (group.is_available() and group.is_initialized()):
            return self._rank, self._world_size
        rank = group.get_rank() if self._rank is None else self._rank
        return rank, self._world_size or group.get_world_size()

    def _checked_start(self, start: Any) -> int:
        if start is not None and self._seed is None:
            raise UsageError("start needs seed=, which gives the sequence that it counts in")
        if start is not None and not self._is_global:
            raise UsageError(
                "a pooled pass keeps each rank to its own blocks, so it has no global sequence for "
                "start to count in; resume it with state_dict, on the same ranks"
            )
        start = 0 if start is None else checks.whole("start", start, least=0)
        if self._is_global:
            self._first_batch(start, Place.here(self._rank, self._world_size))
        return start

    def _first_batch(self, start: int, place: Place) -> int:
        number, rest = divmod(start, size := self._batch_size * place.among_ranks().parts)
        if rest:
            raise UsageError(f"start={start} is not a multiple of the global batch, {size} items")
        return number

    def _setting(self, place: Place) -> dict[str, Any]:
        """What a saved state must agree with."""
        setting: dict[str, Any] = {
            "seed": self._seed,
            "worker": place.worker,
            "workers": place.workers,
        }
        if self._is_global:
            setting["global batch"] = self._batch_size * place.ranks
        else:
            setting |= {"rank": place.rank, "ranks": place.ranks, "batch size": self._batch_size}
        is_fixed = self._shares_passes(place) and not self._refresh_every
        if is_fixed := is_fixed or self._seed is not None:
            setting["source"] = run(
                self._source, lambda _: positions.choices(progress_of(self._source))
            )
            request = order_of(self._source, self._batch_size, self._options).request
            setting["window"] = list(cast(Steps, request).reach)
        return setting | run(self._source, partial(positions.description, is_fixed))

    def _shares_passes(self, place: Place) -> bool:
        is_alone = place.workers == place.ranks == 1
        return not is_alone and any(each.pool is None for each in _passes(self._source))

    def _next_epoch(self, place: Place) -> _Epoch:
        count = self._tally.get(place)
        if self._is_global and count == _UNKNOWN:
            raise UsageError(
                "workers read ahead, so this endless dataset cannot tell where its last epoch "
                "stopped; give it batches=, or make a new one with start="
            )
        if self._is_global:
            count = count or self._first_batch(self._start, place)
        if self._seed is not None:
            return _Epoch(
                place, count, [self._seed, count], derive_seed(self._seed, place.rank, count)
            )
        last = self._epoch
        if last and place.is_worker and last.place.is_worker:  # A persistent one keeps its seed.
            entropy = [last.entropy[0], last.entropy[1] + 1]
        else:
            # A job that has restarted may well be given the seeds of its first epochs again.
            entropy = [positions.loader_seed(), 1 + count * (self._resumes.get(place) > 0)]
        return _Epoch(place, count, entropy, derive_seed(place.rank, *entropy))

    def _resumed_epoch(self, place: Place, saved: dict[str, Any]) -> _Epoch:
        self._resumes.set(place, self._resume_number)
        entropy = saved.get("entropy") or [positions.loader_seed(), 1]
        return _Epoch(place, saved.get("first", 0), entropy, saved.get("key", 0), saved["done"])

    def _begin(self, epoch: _Epoch, saved_draws: list[Any] | None) -> None:
        """Give the epoch a view, with a random sequence of its own."""
        place = epoch.place
        words = [place.rank, place.worker, *epoch.entropy]
        seed = np.random.SeedSequence(words).generate_state(1, np.uint64)
        epoch.view = narrow(self._source, Subset(), int(seed[0]))

        def prepare(population: Population) -> None:
            for at, drawer in enumerate(population.drawers()):
                if isinstance(drawer.sampler, Epochs) and drawer.sampler.pool:
                    drawer.draws.share = place.among_all(self._batches)
                if saved_draws:
                    drawer.draws.rewind(DrawState.from_json(saved_draws[at]).mark())

        run(epoch.view, prepare)

    def _draw(self, epoch: _Epoch) -> Iterator[Batch]:
        place, size = epoch.place, self._batch_size
        order = order_of(epoch.view, size * (place.ranks if self._is_global else 1), self._options)
        # A rank's passes are over all the steps if it chooses global batches, or else over its own.
        share = Share() if self._is_global or place.ranks == 1 else place.among_ranks()
        has_share = self._is_global or self._shares_passes(place)
        first = place.worker + epoch.done * place.workers
        numbers = itertools.count(first, place.workers)
        for number in itertools.takewhile(lambda n: n < (self._batches or n + 1), numbers):
            turn = self._turn(epoch, order.n, number, share if has_share else None)
            draw = partial(drawn, *order, turn)
            batch = draw() if self._mixture is None else filled(self._mixture, epoch.view, draw)
            batch = tensors(batch, self._transform)
            epoch.done += 1
            if self._is_global and not place.is_worker:
                self._tally.set(place, epoch.first + epoch.done)
            yield batch
            if self._refresh_every and epoch.done % self._refresh_every == 0:
                self._source.refresh()

    def _turn(self, epoch: _Epoch, n: int, number: int, share: Share | None) -> Turn:
        key, rows, rank = epoch.key, None, epoch.place.rank
        if self._is_global:
            key, number = derive_seed(self._seed), epoch.first + number
            rows = range(rank * self._batch_size, (rank + 1) * self._batch_size)
        return Turn(key, self._is_global, number, range(number * n, number * n + n), n, rows, share)


def _passes(source: Any) -> list[Epochs]:
    samplers = run(source, lambda population: [each.sampler for each in population.drawers()])
    return [sampler for sampler in samplers if isinstance(sampler, Epochs)]

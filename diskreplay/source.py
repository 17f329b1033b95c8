"""The reading calls, which buffers, views and sets of stores all have."""

import inspect
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from functools import partial
from types import SimpleNamespace
from typing import Any, Generic, TypeVar

import numpy as np

from diskreplay import checks, conditions
from diskreplay.batch import Array, Batch, Episode, unflattened
from diskreplay.episodes import Episodes
from diskreplay.errors import NoSuchEpisode, UsageError
from diskreplay.legacy import Unpickled
from diskreplay.prefetch import Request, prefetched
from diskreplay.sampling.groups import GroupShape
from diskreplay.sampling.population import Draw, Drawn, Population, Take
from diskreplay.sampling.sampler import choose_episodes, choose_steps
from diskreplay.sampling.scope import Subset
from diskreplay.sampling.window import Fields, Offsets, Reach, WindowOptions, checked_length
from diskreplay.schema.field import Field, is_text, step_bytes
from diskreplay.schema.steps import Given
from diskreplay.statistics import Statistics
from diskreplay.store import connectors
from diskreplay.store.limiter import Held

BLOCK_BYTES = 2**24

Result = TypeVar("Result")
Narrowed = TypeVar("Narrowed")
# `choose_steps`, or what stands in for it in a batch that is planned ahead.
Choose = Callable[..., tuple[Array, Array]]


class Source(ABC, Unpickled, Generic[Narrowed]):
    """What can be drawn from. `Narrowed` is the type of its views."""

    @abstractmethod
    def flush(self) -> None: ...

    @abstractmethod
    def refresh(self) -> bool: ...

    @property
    def episodes(self) -> Episodes:
        """The episodes: `len`, iteration, and `[episode id]`."""
        return Episodes(self._run)

    @property
    def schema(self) -> dict[str, Field]:
        """The fields by name. Before its first step, a store has the declared ones."""
        return self._run(lambda population: population.fields())

    def __len__(self) -> int:
        return self._run(lambda population: population.size)

    def ids(self) -> Array:
        """The ids of the live steps, oldest first."""
        return self._run(lambda population: population.ids())

    def sample(
        self,
        n: int,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        stack: int | None = None,
        offsets: Offsets = None,
        replace: bool = True,
        beta: float | None = None,
        fields: Fields = None,
    ) -> Batch:
        """Draw `n` steps with the sampler. A step whose window has lost a step is not drawn.

        Args:
            n_step: `reward` becomes the discounted sum over m <= n_step steps, and `next_obs` and
                the flags are the last one's. `discounts` is `gamma ** m`, or 0 if terminated.
            stack: `obs` and `next_obs` become `[n, stack, ...]`, oldest first. An episode's first
                frame repeats.
            offsets: time shifts for each field, as in `{"action": range(16)}`. An episode's edges
                repeat, and `valid[field]` marks the real entries.
            replace: whether a step may come twice.
            beta: overrides a prioritized sampler's for this call.
            fields: read only these.
        """
        options = WindowOptions(n_step, gamma, stack, offsets, fields)

        def take(
            population: Population, count: int, choose: Choose = choose_steps
        ) -> tuple[Batch, Array]:
            window = population.window(options)
            places, weights = choose(population, count, window.reach, replace, beta, fields)
            batch = population.read_windows(places, window)
            batch.weights = weights
            return batch, places

        return self._draw(n, take)

    def _draw(self, n: int, take: Take) -> Any:
        n = checks.whole("n", n)
        return self._deliver(lambda population: population.draw(n, take))

    def _deliver(self, make: Callable[[Population], Draw]) -> Any:
        """Every kind of draw: choose and read, run the connectors, and only then count uses."""

        def draw(population: Population) -> Drawn:
            try:
                drawn = make(population)
            finally:
                population.release()
            with connectors.atomic(population.links):
                result = drawn.connect()
                drawn.count()
            return result

        since = None
        while True:
            try:
                return self._run(draw)
            except Held as held:  # By a rate limit.
                held.wait(since := since or time.monotonic())

    def get(
        self,
        ids: Any,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        stack: int | None = None,
        offsets: Offsets = None,
        fields: Fields = None,
    ) -> Batch:
        """Read steps by `[n]` or `[n, length]` ids, with the same window options as `sample`.

        Among `[n, length]` ids, -1 gives padding. Raises `KeyError` if a step or any of its window
        is gone.
        """
        given = np.atleast_1d(self._whole_ids(ids))
        if given.ndim > 2:
            raise UsageError(f"get takes [n] or [n, length] ids, not an array of {given.shape}")
        ids, is_real = given.ravel(), (given.ravel() != -1) | (given.ndim == 1)

        def read(population: Population) -> Batch:
            places = population.find(ids)
            if (gone := is_real & (places < 0)).any():
                raise KeyError(f"there is no step with id {ids[gone][0]}")
            window = population.window(WindowOptions(n_step, gamma, stack, offsets, fields))
            if (broken := is_real & ~population.is_whole(places, window.reach)).any():
                raise KeyError(f"the window of step {ids[broken][0]} has lost a step")
            batch = population.read_windows(places, window)
            if not is_real.all():
                for values in (batch.discounts, *batch.valid.values()):
                    values[~is_real] = 0
            batch = unflattened(batch, given.shape) if given.ndim > 1 else batch
            batch.weights = np.ones(len(given), np.float32)
            return batch

        return self._run(read)

    def sample_sequences(
        self,
        n: int,
        length: int,
        *,
        pad: bool = False,
        across_episodes: bool = False,
        beta: float | None = None,
        fields: Fields = None,
        stack: int | None = None,
        burn_in: int = 0,
        stride: int = 1,
    ) -> Batch:
        """Draw `[n, burn_in + length, ...]` runs of one stream. The sampler draws `start_ids`.

        Args:
            pad: let any step start a sequence, and fill its end with zeros; see `mask`.
            across_episodes: run on into the stream's next episodes, and add the field `is_first`.
            stack: as in `sample`, for each step.
            burn_in: put this many earlier steps in front, masked where the episode has none.
                They do not count as drawn.
            stride: only every so many steps of an episode start a sequence, and count in weights.
        """
        length, burn_in = checked_length("length", length), checked_length("burn_in", burn_in, 0)
        run = Reach(burn_in, length - 1, not pad, bool(across_episodes), length)
        frames = 1 if stack is None else checked_length("stack", stack)
        reach = run._replace(back=burn_in + frames - 1, stride=checked_length("stride", stride))

        def take(
            population: Population, count: int, choose: Choose = choose_steps
        ) -> tuple[Batch, Array]:
            if reach.across and population.names_episodes:
                raise UsageError("across_episodes would leave a view of chosen episodes")
            population.allow(reach)
            names = population.schema.select(fields)
            starts, weights = choose(population, count, reach, True, beta, names)
            places = population.walk(starts, run)
            if stack is None:
                batch = population.read_steps(places, names, mark_firsts=run.across)
            else:
                batch = _read_stacks(population, places, names, frames, mark_firsts=run.across)
            batch.weights, batch.burn_in = weights, burn_in
            return batch, places[:, burn_in:]

        return self._draw(n, take)

    def sample_groups(
        self,
        n: int,
        by: str,
        *,
        size: int | None = None,
        pad: bool = False,
        replace: bool = False,
        fields: Fields = None,
    ) -> Batch:
        """Draw `n` values of the field `by`, equally likely, each with its steps in order.

        Args:
            size: take a random run of this many members, in place of all.
            pad: with `size`, also draw smaller groups.
        """
        shape = GroupShape(None if size is None else checked_length("size", size), pad, replace)

        def take(population: Population, count: int) -> tuple[Batch, Array]:
            names, generator = population.schema.select(fields), population.draws.generator
            places = population.groups(by).draw(generator, count, shape, population.quota)
            batch = population.read_steps(places, names)
            batch.weights = np.ones(count, np.float32)
            return batch, places

        return self._draw(n, take)

    def sample_episodes(self, n: int) -> list[Episode]:
        """Draw, equally likely and with replacement, episodes that have lost no step."""

        def take(population: Population, count: int) -> tuple[list[Episode], Array]:
            records = choose_episodes(population, count)
            episodes = population.read_episodes(records)
            for episode in episodes:
                episode.weights = np.ones(episode.size, np.float32)
            return episodes, population.episode_places(records)

        return self._draw(n, take)

    def batches(self, n: int, *, prefetch: int = 2, **options: Any) -> Generator[Batch, None, None]:
        """Endless results of `sample`, or of `sample_sequences` if `options` has `length`.

        Up to `prefetch` batches are drawn ahead, and count as drawn even if never taken. From a
        bucket, their requests are all under way at once.
        """
        call: Any = Source.sample_sequences if "length" in options else Source.sample
        try:
            inspect.signature(call).bind(self, n, **options)
        except TypeError as error:
            raise UsageError(f"batches passes its options to {call.__name__}: {error}") from None
        # In place of this source, the call gets one that hands back its `take`, and draws nothing.
        take = call(SimpleNamespace(_draw=lambda n, take: take), n, **options)
        request = Request(checks.whole("n", n), take, self._run, self._deliver)
        return prefetched(request, checks.whole("prefetch", prefetch, least=0))

    def view(
        self,
        *,
        last: int | None = None,
        episodes: Any = None,
        where: Any = None,
        seed: int | None = None,
    ) -> Narrowed:
        """The reading calls over a subset, with a generator and a pass of its own.

        Args:
            last: the newest this many steps, whichever they are at each call. They are divided
                among a set's stores by size, and among a mix's sources by share.
            episodes: the ids of some episodes. In a mix, a source with none loses its share.
            where: conditions, as for `episodes.find`. The view follows new episodes and new tags.
            seed: seeds the view. By default its seed follows from this one's.
        """
        last = None if last is None else checks.whole("last", last)
        ids = None if episodes is None else np.unique(self._episode_ids(episodes))
        seed = None if seed is None else checks.seed(seed)

        choice = Subset(last, ids, None, () if where is None else conditions.checked(where))
        if choice.where and (doubt := self._run(lambda each: each.doubt_about(choice.where))):
            warnings.warn(doubt, stacklevel=2)
        return narrow(self, choice, seed)

    def statistics(self, fields: Fields = None) -> dict[str, dict[str, Any]]:
        """For each numeric field: `count`, `min`, `max`, `mean`, `std`, and the quantiles `q01`,
        `q10`, `q50`, `q90` and `q99`.

        Each has a value for each element of a vector, or each channel of a picture. NaN is left
        out. It reads every step, a block at a time, and skips any that go meanwhile.
        """
        known, ids = self.schema, self.ids()
        names = self._run(lambda each: each.schema.select(fields)) if len(ids) else []
        texts = [name for name in names if is_text(known[name])]
        if named := set(texts) & ({fields} if isinstance(fields, str) else set(fields or ())):
            raise UsageError(f"field {min(named)!r} is text, which has no statistics")
        found = {name: Statistics(known[name]) for name in names if name not in texts}
        size = max(BLOCK_BYTES // max(step_bytes([known[name] for name in found]), 128), 1)
        for start in range(0, len(ids), size):
            batch = self._run(partial(_read_present, ids[start : start + size], list(found)))
            columns = Given.many(batch).columns if batch else {}
            for name, column in columns.items():
                found[name].add(column)
        return {name: each.report() for name, each in found.items()}

    def _whole_ids(self, ids: Any, name: str = "ids") -> Array:
        """Ids as int64. A narrower type may have lost their high bits, as JAX's int32 does."""
        array = checks.numbers(name, ids, "iu", "whole numbers")
        if array.itemsize < 8 and array.size:
            largest = self._run(lambda population: population.largest_id())
            if largest > np.iinfo(array.dtype).max:
                raise UsageError(
                    f"these {name} are {array.dtype}, which cannot hold the id {largest}, so they "
                    "may have been cut short; keep them int64, or use those of batch.to_jax()"
                )
        return array.astype(np.int64, copy=False)

    def _episode_ids(self, ids: Any) -> Array:
        return checks.id_array("episodes", ids)

    @abstractmethod
    def _run(self, call: Callable[[Population], Result]) -> Result:
        """`attempt` a call under every lock that it needs, with signal handlers held back."""

    @abstractmethod
    def _narrow(self, population: Population, choice: Subset, seed: int | None) -> Narrowed: ...


def _read_stacks(
    population: Population, places: Array, names: list[str], frames: int, mark_firsts: bool
) -> Batch:
    """As `read_steps`, with a stack of frames for each observation."""
    window = population.window(WindowOptions(1, 1.0, frames, None, names))
    batch = unflattened(population.read_windows(places.ravel(), window), places.shape)
    batch.discounts = None
    if mark_firsts and "is_first" not in batch:
        batch["is_first"] = population.read_steps(places, [], mark_firsts)["is_first"]
    return batch


def attempt(population: Population, call: Callable[[Population], Result]) -> Result:
    """Make a call that, if it raises, has moved no generator."""
    mark = population.draws.mark()
    try:
        return call(population)
    except BaseException:
        population.draws.rewind(mark)
        raise


def narrow(source: Source[Narrowed], choice: Subset, seed: int | None) -> Narrowed:
    def make(population: Population) -> Narrowed:
        ids = choice.episodes
        if ids is not None and (gone := population.find_episodes(ids, anywhere=True) < 0).any():
            raise NoSuchEpisode(f"there is no episode {ids[gone][0]}")
        return source._narrow(population, choice, seed)  # noqa: SLF001

    return run(source, make)


def _read_present(ids: Array, names: list[str], population: Population) -> Batch | None:
    places = population.find(ids)
    return population.read_steps(places[places >= 0], names) if places.max() >= 0 else None


def run(source: Source[Any], call: Callable[[Population], Result]) -> Result:
    """Call with a source's population, for the library's other packages."""
    return source._run(call)  # noqa: SLF001

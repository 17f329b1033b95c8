"""The reading calls, which buffers, views and sets of stores all have."""

import inspect
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from operator import methodcaller
from typing import Any, Generic, TypeVar

import numpy as np

from diskreplay.base import checks, conditions
from diskreplay.base.checks import ArrayLike
from diskreplay.batch import Array, Batch, Episode
from diskreplay.errors import NoSuchEpisode, UsageError
from diskreplay.kernels.choosing import ones
from diskreplay.kernels.plans import Memo
from diskreplay.kernels.warm import draw_warm
from diskreplay.reading.delivery import Order, drawn
from diskreplay.reading.episodes import Episodes, doubt_in
from diskreplay.reading.places import described, shifted
from diskreplay.reading.prefetch import prefetched
from diskreplay.sampling import requests
from diskreplay.sampling.groups import GroupShape
from diskreplay.sampling.keeper import keep
from diskreplay.sampling.population import SHIFT, Population
from diskreplay.sampling.progress import Progress, load, state_of
from diskreplay.sampling.reading import Fields, Offsets, Reading, checked_fields
from diskreplay.sampling.scope import Subset
from diskreplay.schema.facts import Facts, Joining
from diskreplay.schema.field import Field, is_text, step_bytes
from diskreplay.schema.steps import Given
from diskreplay.statistics.moments import Statistics
from diskreplay.store.marked import require_testable
from diskreplay.store.tags import stored_facts

BLOCK_BYTES = 2**24
_LISTED_IDS = 2**17

Result = TypeVar("Result")
Connector = TypeVar("Connector", bound=Callable[..., Any])
ViewType = TypeVar("ViewType")

# Checking the options costs as much as a small draw, so the usual ones are remembered.
_request = Memo(lambda kind, *options: kind.checked(*options)).get


class Source(ABC, Generic[ViewType]):
    """What can be drawn from. `ViewType` is the type of its views."""

    _handle: Any = None
    _population: Any = None
    _known_progress: Progress | None = None

    @property
    @abstractmethod
    def metadata(self) -> dict[str, Any]: ...

    @abstractmethod
    def flush(self) -> None: ...

    @abstractmethod
    def refresh(self) -> bool: ...

    @property
    def episodes(self) -> Episodes:
        """The episodes, which you can count, iterate over, search, and look up by id."""
        return Episodes(self._run)

    @property
    def schema(self) -> dict[str, Field]:
        """The fields by name. Before its first step, a store has only the declared ones."""
        return self._run(lambda population: population.fields())

    def __len__(self) -> int:
        return self._run(lambda population: population.size)

    def ids(self) -> Array:
        """List the steps that are held now.

        Returns: their ids as int64, oldest first. In a set or a mix, they come store by store.
        """
        return self._run(lambda population: population.gather(methodcaller("ids")))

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
        """Sample `n` steps with the sampler.

        `n_step`, `stack` and `offsets` read a *window* of steps around each sampled one, within its
        episode. A step is *eligible* unless its window includes a step that has been removed. Under
        a `RateLimit`, every sampling call may wait for adds to catch up.

        Args:
            n_step, gamma: `reward` becomes the sum over m <= n_step steps, discounted by `gamma`,
                and `next_obs` and the flags are those of the last one. The batch's `discounts` is
                `gamma ** m`, or 0 where the episode terminated.
            stack: `obs` and `next_obs` become stacks of frames, `[n, stack, ...]`, oldest first. At
                an episode's start, its first frame repeats.
            offsets: time shifts by field, as in `{"action": range(16)}`. Past an episode's edge,
                its first or last value repeats, and the batch's `valid[field]` marks the real
                entries.
            replace: whether a step may come more than once in the batch.
            beta: overrides a `Prioritized` sampler's `beta` for this call.
            fields: the fields to read. By default all are read.

        Returns: a `Batch` of `[n, ...]` arrays, with `ids`, `episode_ids`, `weights` and
        `discounts`.

        Raises: `NotEnoughData` if too few steps are eligible, or a rate limit's timeout passes;
        `UsageError` if a field that is named or needed does not exist, or two options shape the
        same field.
        """
        request = _request(requests.Steps, n_step, gamma, stack, offsets, fields, replace)
        n = n if type(n) is int and n > 0 else checks.whole("n", n)
        population = self._population  # A signal handler may close the buffer at any line.
        batch = draw_warm(self._handle, population, request, n) if beta is None else None
        if batch is None:
            return drawn(self._run, request, n, beta)
        population.draws.delivered += 1
        return batch

    def get(
        self,
        ids: ArrayLike,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        stack: int | None = None,
        offsets: Offsets = None,
        fields: Fields = None,
    ) -> Batch:
        """Read steps by id. It takes the same window options as `sample`.

        `ids` has the shape `[n]` or `[n, length]`. In the second, as sequences give it, -1 reads as
        padding. No connector runs, and the steps do not count as sampled.

        Returns: a `Batch` whose arrays start with the shape of `ids`.

        Raises: `KeyError` if a step does not exist, or its window includes one that has been
        removed.
        """
        given = np.atleast_1d(self._whole_ids(ids))
        if given.ndim > 2:
            raise UsageError(f"get takes [n] or [n, length] ids, not an array of {given.shape}")
        ids, is_real = given.ravel(), (given.ravel() != -1) | (given.ndim == 1)
        request = _request(requests.Steps, n_step, gamma, stack, offsets, fields, True)

        def read(population: Population) -> Batch:
            places = population.find(ids)
            if (gone := is_real & (places < 0)).any():
                raise KeyError(f"there is no step with id {ids[gone][0]}")
            population.plan(request.reading)
            if (broken := is_real & ~population.is_whole(places, request.reach)).any():
                raise KeyError(f"the window of step {ids[broken][0]} has lost a step")
            return request.read(population, places.reshape(given.shape), ones(len(given)))[0]

        return self._run(read)

    def shift(self, ids: ArrayLike, by: ArrayLike) -> Array:
        """Find the steps that come `by` steps later in the same episodes, or earlier if negative.

        A shift stops at its episode's first or last step, and counts only steps that still exist.

        Args:
            ids: in an array of two or more dimensions, as sequences give it, -1 stays -1.
            by: one whole number, one for each id, or one for each row of `ids`.

        Returns: the steps' ids, as int64 in the shape of `ids`.

        Raises: `KeyError` if a step does not exist.
        """
        ids, by = self._whole_ids(ids), checks.id_array("by", by)
        by = by if by.shape == ids.shape else checks.spread("by", by, ids.shape)
        return self._run(partial(shifted, ids, by))

    def describe(self, ids: ArrayLike) -> dict[str, Array]:
        """Say where some steps lie in their episodes, how old they are, and their priorities.

        Returns: arrays in the shape of `ids`. `step` counts from the episode's first step that
        still exists, and `remaining` to its last. `age` is how many steps its store has taken in
        since, and `priority` is as `priorities` gives it. Padding gets -1, and a priority of NaN.

        Raises: `KeyError` if a step does not exist.
        """
        return self._run(partial(described, self._whole_ids(ids)))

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
        """Sample `n` sequences of `length` consecutive steps, each from one stream.

        The sampler chooses each sequence's first step after the burn-in, which the batch gives as
        `start_ids`.

        Args:
            pad: let any step start a sequence, and fill the end with zeros if the steps run out.
            across_episodes: continue into the stream's next episodes, and add the field `is_first`.
            beta, fields: as for `sample`.
            stack: as for `sample`, for each step of the sequence.
            burn_in: put this many earlier steps in front, padded where the episode has none. They
                do not count as sampled.
            stride: only steps 0, stride, 2 * stride and so on of an episode start a sequence, and
                only they count in the importance weights.

        Returns: a `Batch` of `[n, burn_in + length, ...]` arrays, with a `mask` that is false on
        padding, and a weight for each sequence.

        Raises: `NotEnoughData` if no step can start such a sequence; `UsageError` under
        `Reservoir(unit="step")`, or for `across_episodes` in a view of chosen episodes.
        """
        options = length, pad, across_episodes, fields, stack, burn_in, stride
        return drawn(self._run, _request(requests.Sequences, *options), checks.whole("n", n), beta)

    def sample_groups(
        self,
        n: int,
        by: str,
        *,
        size: int | None = None,
        pad: bool = False,
        replace: bool = False,
        order: str = "random",
        fields: Fields = None,
    ) -> Batch:
        """Sample `n` groups of steps that share a value of the field `by`.

        A group's steps come oldest first. Every group is equally likely, whatever the sampler.

        Args:
            size: take a random run of this many steps from each group, in place of all its steps.
            pad: with `size`, also sample smaller groups, and pad them.
            replace: whether a group may come more than once in the batch.
            order: "oldest" takes the groups whose first steps are oldest, in that order, and the
                oldest `size` steps of each. In a mix, each source gives its own oldest.
            fields: the fields to read. By default all are read.

        Returns: a `Batch` of `[n, size, ...]` arrays, with a `mask` that is false on padding.
        Without `size`, they are as wide as the largest group in the batch.

        Raises: `NotEnoughData` if there are too few groups; `UsageError` if `by` is not a single
        field, or for "oldest" with `replace` or on a set of stores.
        """
        shape = GroupShape.checked(size, pad, replace, order)
        request = requests.Groups(by, shape, Reading(fields=checked_fields(fields)))
        return drawn(self._run, request, checks.whole("n", n), None)

    def sample_episodes(self, n: int) -> list[Episode]:
        """Sample `n` episodes with replacement, from those that have lost no step.

        Every such episode is equally likely, whatever the sampler. Open episodes count too.

        Returns: a list of `n` `Episode`s.

        Raises: `NotEnoughData` if there is no such episode; `UsageError` under
        `Reservoir(unit="step")`.
        """
        return drawn(self._run, requests.WholeEpisodes(), checks.whole("n", n), None)

    def batches(self, n: int, *, prefetch: int = 2, **options: Any) -> Generator[Batch, None, None]:
        """Sample batches without end, on a background thread that works ahead.

        Args:
            prefetch: how many batches to sample ahead. A batch goes through the connectors, and
                counts as sampled, when you take it. From a bucket, they are all fetched at once.
            options: those of `sample` or, if `length` is among them, those of `sample_sequences`.

        Returns: a generator of `Batch`es. An error in sampling is raised where its batch would have
        come.

        Raises: `UsageError` for an option that the sampling call does not take.
        """
        order = order_of(self, n, options)
        return prefetched(order, checks.whole("prefetch", prefetch, least=0))

    def view(
        self,
        *,
        last: int | None = None,
        episodes: ArrayLike | None = None,
        where: str | Iterable[str] | None = None,
        steps: str | Iterable[str] | None = None,
        seed: int | None = None,
    ) -> ViewType:
        """Make a view of a subset of the steps, which has all the reading and sampling calls.

        A view copies nothing, and has its own random generator and its own pass under `Epochs`.

        Args:
            last: only the newest this many steps, whichever they are at each call. A set divides
                them among its stores by size, and a mix among its sources by share.
            episodes: only the episodes with these ids. In a mix, a source with none of them loses
                its share.
            where: only the episodes that meet these conditions, as for `Episodes.find`. The view
                follows new episodes and changes to their metadata.
            steps: only the steps that meet these conditions, on scalar and text fields. The view
                follows adds and updates. Windows and sequences begin at its steps, and may reach
                the others. Its episodes have only its steps, with `gaps` between their runs.
            seed: seeds the view. By default the seed follows from its parent's.

        Returns: a `View` for a buffer or a view, a `Many` for a set, and a `Mix` for a mix.

        Raises: `KeyError` if one of `episodes` does not exist; `UsageError` for a malformed
        condition, or one in `steps` whose key is not such a field.
        """
        last = None if last is None else checks.whole("last", last)
        ids = None if episodes is None else np.unique(self._episode_ids(episodes))
        seed = None if seed is None else checks.seed(seed)

        by_episode = () if where is None else conditions.checked(where)
        choice = Subset(last, ids, by_episode, () if steps is None else conditions.checked(steps))
        if choice.steps and len(self):
            require_testable(self.schema, choice.steps)
        if choice.where and (doubt := self._run(lambda each: doubt_in(each, choice.where))):
            warnings.warn(doubt, stacklevel=2)
        return narrow(self, choice, seed, is_kept=True)

    def state_dict(self) -> dict[str, Any]:
        """Save how far the sampling has come, as of the last batch that was taken.

        It covers the random generators, beta, the pass of `Epochs`, and each source of a mix. It
        has no steps or priorities, and no connector's own state. A writer's commits save all this
        for the writer, for its views and for the mixes that it is in.

        Returns: a small dict that can be written as JSON.
        """
        return self._run(lambda _: state_of(self._progress()))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a `state_dict`, so that the same calls on the same steps draw the same.

        The stores may have moved or grown. A set's stores get back the numbers that they had, which
        can change its ids.

        Raises: `UsageError` if the state is malformed, or is that of another store, view, sampler
        or mix. Nothing has changed then.
        """

        def take_up(population: Population) -> None:
            load(self._progress(), state)
            for part in population.parts.values():
                part.state.is_dirty |= part.store.is_writable

        self._run(take_up)

    def statistics(self, fields: Fields = None) -> dict[str, dict[str, Any]]:
        """Compute the statistics of numeric fields, or of all of them by default.

        It reads every step, in bounded memory. NaN is left out, and so are steps that are removed
        meanwhile. Quantiles are exact up to two million values, and then within 0.1% in rank.

        Returns: for each field, a dict of `count`, `min`, `max`, `mean`, `std`, and the quantiles
        `q01`, `q10`, `q50`, `q90` and `q99`. Each has a value for each element of a vector, or each
        channel of a picture. With no steps, the result is empty.

        Raises: `UsageError` if a field that is named does not exist, or is text.
        """
        known, steps, fields = self.schema, len(self), checks.reusable(fields)
        names = self._run(lambda each: each.schema.select(fields)) if steps else []
        texts = [name for name in names if is_text(known[name])]
        asked = [fields] if fields is None or isinstance(fields, str) else fields
        if named := set(texts).intersection(asked):
            raise UsageError(f"field {min(named)!r} is text, which has no statistics")
        found = {name: Statistics(known[name], steps) for name in names if name not in texts}
        size = max(BLOCK_BYTES // max(step_bytes([known[name] for name in found]), 128), 1)
        for ids in _id_blocks(self, size) if found else ():
            batch = self._run(partial(_read_present, ids, list(found)))
            columns = Given.many(batch).columns if batch else {}
            for name, column in columns.items():
                found[name].add(column)
        return {name: each.report() for name, each in found.items()}

    def _whole_ids(self, ids: Any, name: str = "ids") -> Array:
        """Ids as int64. A narrower type may have lost their high bits, as JAX's int32 does."""
        array = checks.numbers(name, ids, "iu", "whole numbers")
        if array.itemsize < 8 and array.size:
            largest = self._run(_largest_id)
            if largest > np.iinfo(array.dtype).max:
                raise UsageError(
                    f"these {name} are {array.dtype}, which cannot hold the id {largest}, so they "
                    "may have been cut short; keep them int64, or use those of batch.to_jax()"
                )
        return checks.as_int64(array)

    def _episode_ids(self, ids: Any) -> Array:
        return checks.id_array("episodes", ids)

    @abstractmethod
    def _run(self, call: Callable[[Population], Result]) -> Result:
        """`attempt` a call under every lock that it needs, with signal handlers held back."""

    @abstractmethod
    def _narrow(self, population: Population, choice: Subset, seed: int | None) -> ViewType: ...

    @abstractmethod
    def _frozen(self) -> ViewType: ...

    @abstractmethod
    def _whole(self) -> ViewType: ...

    @abstractmethod
    def _progress(self) -> Progress:
        """Inside `_run`."""


def attempt(population: Population, call: Callable[[Population], Result]) -> Result:
    """Make a call that, if it raises, has moved no generator."""
    population.before = mark = population.mark()
    try:
        return call(population)
    except BaseException:
        population.rewind(mark)
        raise


def order_of(source: Source[Any], n: Any, options: dict[str, Any]) -> Order:
    """What `sample` would ask for or, if `length` is among the options, `sample_sequences`."""
    call: Any = Source.sample_sequences if "length" in options else Source.sample
    try:
        given = inspect.signature(call).bind(source, n, **options)
    except TypeError as error:
        raise UsageError(f"batches passes its options to {call.__name__}: {error}") from None
    given.apply_defaults()
    kind = requests.Sequences if "length" in options else requests.Steps
    request = _request(kind, *(given.arguments[name] for name in kind.OPTIONS))
    return Order(partial(run, source), request, checks.whole("n", n), given.arguments["beta"])


def whole(source: Source[ViewType]) -> ViewType:
    """A reader of all that a view was narrowed from, with the same ids."""
    return source._whole()  # noqa: SLF001


def frozen(source: Source[ViewType]) -> ViewType:
    """A reader of what a source has committed, which stays the same in any process."""
    return source._frozen()  # noqa: SLF001


def narrow(
    source: Source[ViewType], choice: Subset, seed: int | None, is_kept: bool = False
) -> ViewType:
    """A view. The library's own are not kept: no commit saves them, and they resume nothing."""

    def make(population: Population) -> ViewType:
        if (ids := choice.episodes) is not None:  # They may lie outside the parent view.
            records = population.translate(ids, lambda part, own: part.index.find_episodes(own))
            if (records < 0).any():
                raise NoSuchEpisode(f"there is no episode {ids[records < 0][0]}")
        view: Any = source._narrow(population, choice, seed)  # noqa: SLF001
        if is_kept:
            keep(view._known_progress)  # noqa: SLF001
        return view

    return run(source, make)


def facts_of(source: Source[Any]) -> Facts:
    """What a source's stores say of the episodes that it has, as if they were merged."""

    def joined(population: Population) -> Facts:
        parts = list(population.parts.values())
        joining = Joining([stored_facts(part.state) for part in parts], population.fields())
        episodes = [
            joining.episode(at, metadata)
            for at, part in enumerate(parts)
            for metadata in part.episode_table()["metadata"]
        ]
        return Facts(joining.metadata, episodes.copy, is_corrected=True)

    return run(source, joined)


def progress_of(source: Source[Any]) -> Progress:
    """Inside a call that holds the source's locks."""
    return source._progress()  # noqa: SLF001


def _largest_id(population: Population) -> int:
    """No id that was ever given is larger."""
    parts = population.parts.items()
    return max((n << SHIFT | max(part.index.next_id - 1, 0) for n, part in parts), default=0)


def _id_blocks(source: Source[Any], size: int) -> Iterator[Array]:
    """The ids of the steps that are held now, `size` at most at a time, and never all listed."""
    for first, end in run(source, lambda population: population.id_spans()):
        for start in range(first, end, _LISTED_IDS):
            span = np.array([[start, min(start + _LISTED_IDS, end)]])
            (ids,) = run(source, methodcaller("ids_within", span))
            yield from (ids[at : at + size] for at in range(0, len(ids), size))


def _read_present(ids: Array, names: list[str], population: Population) -> Batch | None:
    places = population.find(ids)
    return (
        population.read(places[places >= 0], Reading(fields=tuple(names)))
        if places.max() >= 0
        else None
    )


def run(source: Source[Any], call: Callable[[Population], Result]) -> Result:
    """Call with a source's population, for the library's other packages."""
    return source._run(call)  # noqa: SLF001

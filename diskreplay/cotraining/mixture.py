"""`Mixture`. A mix with no fields chooses the steps, and each part's recipe reads its own."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from typing import Any, Self

import numpy as np

import diskreplay as dr
from diskreplay.base import checks
from diskreplay.base.checks import ArrayLike, Json
from diskreplay.batch import Array, Batch
from diskreplay.cotraining import arguments
from diskreplay.cotraining.assembly import assembled, nested
from diskreplay.cotraining.part import Part
from diskreplay.cotraining.recipe import Recipe
from diskreplay.cotraining.robot import Robot
from diskreplay.errors import UsageError, concerning
from diskreplay.kernels.rng import derive_seed
from diskreplay.multi.mix import Mix, mix_of_steps
from diskreplay.multi.projection import checked_field_names
from diskreplay.reading.source import Source
from diskreplay.schema import nesting

_TRIES = 8


class Mixture:
    """Samples from several robots' data in fixed shares, with one set of names and shapes.

    It supports `len` and `with`, and can be given to `IterableReplayDataset`.

    Args:
        parts: 1 to 64 `Part`s, which are numbered from 0.
        fields: those of a batch, by default all. A part that lacks one gives zeros or empty text.
        offsets: time shifts by field, as in `sample`, in steps at `fps`.
        fps: the rate of `offsets`. Each part reads the step that is nearest in time, or the earlier
            of two. It may be left out if the parts' rates do not differ.
        width: pads every vector with zeros to this many elements. By default each is as wide as in
            its widest part.
        image_size: the height and width to which pictures are scaled and padded, in proportion.
        normalize: "quantile" maps each element's q01 to -1 and its q99 to 1, and "standard" its
            mean to 0 and its standard deviation to 1. Both use each part's own statistics of its
            float vectors, after `relative`.
        statistics: those of an earlier mixture, to use in place of measuring.
        seed: seeds `sample`. By default each source's own seed does.

    Raises: `UsageError`, which names the part and the field, for a wrong name, a missing rate or a
    `relative` pair that does not fit; `SchemaError` if a field cannot have one shape.
    """

    def __init__(
        self,
        parts: Iterable[Part],
        *,
        fields: Iterable[str] | None = None,
        offsets: Mapping[str, ArrayLike] | None = None,
        fps: float | None = None,
        width: int | None = None,
        image_size: tuple[int, int] | None = None,
        normalize: str | None = None,
        statistics: Json = None,
        seed: int | None = None,
    ) -> None:
        self._parts = arguments.checked_parts(parts)
        self._normalize = checks.one_of("normalize", normalize, ("quantile", "standard", None))
        self._statistics = arguments.checked_statistics(statistics, len(self._parts))
        with ExitStack() as opened:
            sources = self._each(lambda at: arguments.opened_source(self._parts[at].source, opened))
            robots = self._each(lambda at: Robot(self._parts[at], sources[at]))
            forms = arguments.common_forms(robots, checked_field_names(fields), width, image_size)
            shifts = arguments.checked_offsets(offsets, forms)
            self._fps = self._common_rate(robots, fps, is_needed=bool(shifts))
            self._recipes = self._each(lambda at: Recipe(robots[at], forms, shifts, self._fps))
            self._mix = self._mixed(sources, None if seed is None else checks.seed(seed))
            if method := self._normalize:
                known = self.statistics
                self._each(lambda at: self._recipes[at].normalise_by(known[at], method))
            opened.pop_all()

    @property
    def statistics(self) -> list[dict[str, Any]]:
        """For each part, the `count`, `min`, `max`, `mean`, `std`, `q01` and `q99` of each element
        of its float vectors, as JSON. They pool the real, finite entries of every chunk."""
        if self._statistics is None:
            self._statistics = [recipe.measure() for recipe in self._recipes]
        return deepcopy(self._statistics)

    def __len__(self) -> int:
        return len(self._mix)

    def sample(self, n: int) -> Batch:
        """Sample `n` steps in random order, each part's with its own sampler.

        Returns: a `Batch` of the fields. `batch["part"]` is each row's part, `batch["present/F"]`
        is false where field F is padding or is missing, and `valid` is as in `Buffer.sample`.
        """
        return filled(self, self._mix, lambda: self._mix.sample(n, fields=[]))

    def prepare(self, part: int, observation: Mapping[str, Any]) -> Batch:
        """Convert a live robot's fields, for one step or a batch, as training saw them.

        Args:
            observation: any of the part's fields, under its own names, nested or as paths.

        Returns: those fields, the ones that the part lacks, `present` and `part`.

        Raises: `UsageError` if a field's shape is not the recorded one.
        """
        with self._recipe(part) as recipe:
            columns, lead = recipe.prepared(nesting.flatten(observation))
        return nested(columns | {"part": np.full(lead, int(part))})

    def restore(
        self, part: int, field: str, values: ArrayLike, reference: ArrayLike | None = None
    ) -> Array:
        """Undo the padding, the normalising and `relative`, as for a policy's predicted actions.

        Args:
            values: a vector, a chunk of them, or a batch of either.
            reference: for a relative field, the other field at the present step, as `prepare` or
                `sample` gave it. If that has offsets, the row at offset 0 is used.

        Returns: the values in that robot's own width, dtype and units.

        Raises: `UsageError` if the part has no such vector, or a shape does not fit.
        """
        with self._recipe(part) as recipe:
            values = checks.numbers("values", values, "fiu", "numbers")
            if reference is not None:
                reference = checks.numbers("reference", reference, "fiu", "numbers")
            return recipe.restored(field, values, reference)

    def update_priorities(self, ids: ArrayLike, values: ArrayLike) -> int:
        """Set the priorities of sampled steps, as `Mix.update_priorities` does.

        Returns: how many of the steps still exist.
        """
        return self._mix.update_priorities(ids, values)

    def state_dict(self) -> dict[str, Any]:
        """Save how far `sample` has come, as `Mix.state_dict` does.

        Returns: a small dict that can be written as JSON.
        """
        return self._mix.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a `state_dict`.

        Raises: `UsageError` if the state is that of other sources or shares.
        """
        self._mix.load_state_dict(state)

    def close(self) -> None:
        """Close the stores that were given as paths."""
        self._mix.close()
        for part, recipe in zip(self._parts, self._recipes, strict=True):
            if isinstance(source := recipe.robot.source, dr.Buffer) and source is not part.source:
                source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _each(self, work: Callable[[int], Any]) -> list[Any]:
        results = []
        for number in range(len(self._parts)):
            with concerning(f"part {number}"):
                results.append(work(number))
        return results

    @contextmanager
    def _recipe(self, part: Any) -> Iterator[Recipe]:
        if (number := checks.whole("part", part, least=0)) >= len(self._parts):
            raise UsageError(f"there is no part {number}; the last is {len(self._parts) - 1}")
        with concerning(f"part {number}"):
            yield self._recipes[number]

    def _common_rate(self, robots: list[Robot], fps: Any, is_needed: bool) -> float | None:
        if fps is None and not is_needed:
            return None
        rates = self._each(lambda at: robots[at].find_rate())
        if fps is None:
            if len(known := sorted(set(filter(None, rates)))) > 1:
                raise UsageError(f"the parts have the rates {known}, so offsets need fps=")
            return None
        if None in rates:
            raise _no_rate(rates.index(None))
        return checks.number("fps", fps, 1e-6)

    def _mixed(self, sources: list[Source[Any]], seed: int | None) -> Mix:
        shares = [1 if part.share is None else part.share for part in self._parts]
        if all(part.share is None for part in self._parts):
            shares = list(map(len, sources))
        seeds = [None if seed is None else derive_seed(seed, at) for at in range(len(sources))]
        views = [source.view(seed=own) for source, own in zip(sources, seeds, strict=True)]
        return mix_of_steps(views, shares)


def chooser_of(mixture: Mixture) -> Mix:
    return mixture._mix  # noqa: SLF001


def recipes_of(mixture: Mixture) -> list[Recipe]:
    return mixture._recipes  # noqa: SLF001


def drawing_options(mixture: Mixture) -> list[str]:
    """The names of the options in use that apply only when the mixture itself draws a batch."""
    used = {
        "share": any(part.share is not None for part in mixture._parts),  # noqa: SLF001
        "offsets": recipes_of(mixture)[0].shifts,
        "relative": any(recipe.robot.relative for recipe in recipes_of(mixture)),
        "normalize": mixture._normalize,  # noqa: SLF001
    }
    return [name for name, value in used.items() if value]


def rate_of(mixture: Mixture) -> float:
    """Its `fps`, or else the rate that all its parts have."""
    robots = [recipe.robot for recipe in recipes_of(mixture)]
    if None in (rates := mixture._each(lambda at: robots[at].find_rate())):  # noqa: SLF001
        raise _no_rate(rates.index(None))
    if not (fps := mixture._fps) and len(set(rates)) > 1:  # noqa: SLF001
        raise UsageError(f"the parts have the rates {rates}, so the mixture needs fps=")
    return fps or rates[0]


def _no_rate(part: int) -> UsageError:
    return UsageError(f"part {part}: its metadata has no fps; give the Part one")


def filled(mixture: Mixture, chooser: Mix, choose: Callable[[], Batch]) -> Batch:
    """Choose steps from the mixture's chooser, or from a copy or a view of that, and read them."""
    for _ in range(_TRIES - 1):
        with suppress(KeyError):  # A writer has evicted one meanwhile.
            return assembled(recipes_of(mixture), chooser, choose())
    return assembled(recipes_of(mixture), chooser, choose())

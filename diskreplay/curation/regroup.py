"""Merging stores and splitting one, by writing their episodes into new stores."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fractions import Fraction

import numpy as np

from diskreplay.batch import Array
from diskreplay.buffer import Buffer
from diskreplay.buffer import open as open_store
from diskreplay.curation.destinations import Destination, new_stores
from diskreplay.curation.replayer import Replayer
from diskreplay.curation.source import Source
from diskreplay.errors import SchemaError, UsageError

Progress = Callable[[int, int], None]


def merge(urls: Sequence[str], target: str, progress: Progress) -> None:
    """The episodes of each store in turn. The first with fields gives the declarations."""
    with ExitStack() as stack:
        sources = [stack.enter_context(Source(url)) for url in urls]
        model = next((source for source in sources if source.schema), sources[0])
        for source in sources:
            _require_same_fields(model, source)
        advance = _counter(sources, progress)
        with new_stores([target], urls) as (destination,), _created(destination, model) as buffer:
            replayer = Replayer(buffer, advance)
            for source in sources:
                replayer.add(source, source.episodes)


def split(
    url: str, targets: Sequence[str], shares: Sequence[Fraction], seed: int, progress: Progress
) -> None:
    """Deal the episodes out at random, in proportion to `shares`. Each part keeps their order."""
    with Source(url) as source:
        parts = _deal(len(source.episodes), shares, seed)
        advance = _counter([source], progress)
        with new_stores(targets, [url]) as destinations:
            for destination, rows in zip(destinations, parts, strict=True):
                with _created(destination, source) as buffer:
                    Replayer(buffer, advance).add(source, source.episodes[rows])


def _deal(count: int, shares: Sequence[Fraction], seed: int) -> list[Array]:
    """Sizes go by largest remainder, but no part is left empty."""
    if count < len(shares):
        raise UsageError(f"{len(shares)} parts need as many episodes, and the store has {count}")
    due = [share * count / sum(shares) for share in shares]
    sizes, parts = [max(int(each), 1) for each in due], range(len(shares))
    while sum(sizes) < count:
        sizes[max(parts, key=lambda part: due[part] - sizes[part])] += 1
    while sum(sizes) > count:
        sizes[min((p for p in parts if sizes[p] > 1), key=lambda p: due[p] - sizes[p])] -= 1
    # NumPy keeps this generator's sequence fixed, so a seed gives the same split in any release.
    shuffled = np.random.RandomState(np.random.MT19937(seed)).permutation(count)
    return [np.sort(rows) for rows in np.split(shuffled, np.cumsum(sizes)[:-1])]


@contextmanager
def _created(destination: Destination, model: Source) -> Iterator[Buffer]:
    like = model.buffer
    options = {"schema": like.schema, "sampler": like.sampler, "flush_every": None}
    with open_store(destination.workplace, "x", **options) as buffer:  # type: ignore[arg-type]
        destination.is_claimed = True
        try:
            yield buffer
        except BaseException:
            buffer._abandon()  # Closing would commit, and a part must not pass for the whole.
            raise


def _counter(sources: Sequence[Source], progress: Progress) -> Callable[[int], None]:
    done, total = 0, sum(int(source.episodes["live"].sum()) for source in sources)

    def advance(steps: int) -> None:
        nonlocal done
        progress(done := done + steps, total)

    return advance


def _require_same_fields(model: Source, other: Source) -> None:
    if not (model.schema and other.schema):
        return
    ours, theirs = model.schema.fields, other.schema.fields
    for name in {**ours, **theirs}:
        forms = [(f[name].shape, f[name].dtype) if name in f else None for f in (ours, theirs)]
        if forms[0] != forms[1]:
            raise SchemaError(
                f"cannot merge: field {name!r} is {ours.get(name, 'missing')} in {model.url}, "
                f"and {theirs.get(name, 'missing')} in {other.url}"
            )

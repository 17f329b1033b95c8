"""Making new stores from old ones: a copy, a merge, or the parts of a split."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from fractions import Fraction

import numpy as np

from diskreplay.batch import Array
from diskreplay.buffer import Buffer
from diskreplay.buffer import open as open_store
from diskreplay.curation.replayer import Replayer
from diskreplay.errors import SchemaError, UsageError
from diskreplay.schema.schema import Schema
from diskreplay.store.overview import require_store
from diskreplay.store.scan import Scan
from diskreplay.store.transfer import Progress, transfer
from diskreplay.transaction import Destination, new_stores


def copy(url: str, target: str, progress: Progress) -> None:
    """The store's newest commit, exactly, with its checkpoints."""
    require_store(url)
    with new_stores([target], [url]) as (new,):
        if transfer(url, new.workplace, new.claim, progress):
            open_store(new.workplace, flush_every=None).close()  # Plain zarr needs steps sealed.


def merge(urls: Sequence[str], target: str, progress: Progress) -> None:
    """The episodes of each store in turn. The first with fields gives the declarations."""
    with ExitStack() as stack:
        sources = [stack.enter_context(Scan(url)) for url in urls]
        model = next((source for source in sources if source.schema), sources[0])
        for source in sources:
            _require_same_fields(model, source)
        advance = _counter(sources, progress)
        with new_stores([target], urls) as (new,), _store_like(model, new) as buffer:
            replayer = Replayer(buffer, advance)
            for source in sources:
                replayer.add(source, source.episodes)


def split(
    url: str, targets: Sequence[str], shares: Sequence[Fraction], seed: int, progress: Progress
) -> None:
    """Deal the episodes out at random, in proportion to `shares`. Each part keeps their order."""
    with Scan(url) as source:
        parts = _deal(len(source.episodes), shares, seed)
        advance = _counter([source], progress)
        with new_stores(targets, [url]) as destinations:
            for destination, rows in zip(destinations, parts, strict=True):
                with _store_like(source, destination) as buffer:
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


def _store_like(model: Scan, destination: Destination) -> AbstractContextManager[Buffer]:
    return destination.new_store(schema=model.known_fields, sampler=model.sampler)


def _counter(sources: Sequence[Scan], progress: Progress) -> Callable[[int], None]:
    done, total = 0, sum(int(source.episodes["live"].sum()) for source in sources)

    def advance(steps: int) -> None:
        nonlocal done
        progress(done := done + steps, total)

    return advance


def _form(schema: Schema, name: str) -> tuple[object, ...] | None:
    """Lossy pictures are copied as they are encoded, so they need a codec of the same kind."""
    field, codec = schema.fields.get(name), schema.lossy.get(name)
    return None if field is None else (field.shape, field.dtype, codec and codec.name)


def _require_same_fields(model: Scan, other: Scan) -> None:
    if not (model.schema and other.schema):
        return
    ours, theirs = model.schema.fields, other.schema.fields
    for name in {**ours, **theirs}:
        forms = [_form(each, name) for each in (model.schema, other.schema)]
        if forms[0] != forms[1]:
            raise SchemaError(
                f"cannot merge: field {name!r} is {ours.get(name, 'missing')} in {model.url}, "
                f"and {theirs.get(name, 'missing')} in {other.url}"
            )

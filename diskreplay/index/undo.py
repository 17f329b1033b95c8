"""Taking back a change that builds new arrays, and leaves the old ones as they were."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import copy


@contextmanager
def undone_on_failure(owners: Iterable[object]) -> Iterator[None]:
    """If the block raises, each owner gets back its attributes, and what its containers held."""
    saved = [(owner, {name: _kept(v) for name, v in vars(owner).items()}) for owner in owners]
    try:
        yield
    except BaseException:
        for owner, attributes in saved:
            vars(owner).update(attributes)
        raise


def _kept(value: object) -> object:
    return copy(value) if type(value) in (dict, list, set) else value

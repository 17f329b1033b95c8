"""Asking buckets side by side, so that a call waits for one round trip and not for many."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_THREADS = 32


def each(work: Callable[[Item], Result], items: Sequence[Item], remote: bool) -> list[Result]:
    if not remote or len(items) < 2:
        return [work(item) for item in items]
    with ThreadPoolExecutor(min(len(items), _MOST_THREADS), "diskreplay-many") as pool:
        return list(pool.map(work, items))

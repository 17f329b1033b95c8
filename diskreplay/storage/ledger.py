"""A mapping of JSON values that knows what changed since the last commit."""

from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any


class Ledger(MutableMapping[str, Any]):
    """Values are replaced whole, never changed in place, and are never None."""

    def __init__(self) -> None:
        self._entries: dict[str, Any] = {}
        self._changed: set[str] = set()
        self._captured: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        return self._entries[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._entries[key] = value
        self._changed.add(key)

    def __delitem__(self, key: str) -> None:
        del self._entries[key]
        self._changed.add(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def some(self, keys: Iterable[str]) -> dict[str, Any]:
        return {key: self._entries[key] for key in keys}

    def capture(self, whole: bool) -> dict[str, Any]:
        """All entries, or those changed since the last `confirm`, with None for a removal."""
        self._captured |= self._changed
        self._changed = set()
        if whole:
            return dict(self._entries)
        return {key: self._entries.get(key) for key in sorted(self._captured)}

    def confirm(self) -> None:
        """Note that the last capture is durable."""
        self._captured = set()

    def apply(self, captured: dict[str, Any]) -> None:
        for key, value in captured.items():
            if value is None:
                self._entries.pop(key, None)
            else:
                self._entries[key] = value

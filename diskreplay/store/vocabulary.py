"""The values of mutable text fields. The index has a code for each, which is a digest of its text.

So equal texts have equal codes in every state of a store, and 0 is the empty text.
"""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import CorruptionError
from diskreplay.index.table import Table
from diskreplay.schema.casts import object_column, value_bytes
from diskreplay.storage.ledger import Ledger
from diskreplay.storage.pages import Shelf

_LEAST_BEFORE_PRUNING = 4096


class Vocabulary:
    """The ledger has each text by its code."""

    def __init__(self, shelf: Shelf) -> None:
        self.ledger = Ledger("texts", shelf, is_numbered=False, check=_check_entry)
        self._entered = 0

    def codes(self, texts: Array) -> Array:
        """Texts that are new are entered."""
        known = {text: _code(text) for text in dict.fromkeys(texts.tolist())}
        for text, code in known.items():
            if code and str(code) not in self.ledger:
                self.ledger[str(code)], self._entered = text, self._entered + 1
        return np.array([known[text] for text in texts.tolist()], np.uint64)

    def texts(self, codes: Array) -> Array:
        distinct, places = np.unique(codes, return_inverse=True)
        known = self.ledger.some(keys := list(map(str, distinct.tolist()))) | {"0": ""}
        if not known.keys() >= set(keys):
            raise CorruptionError("a step's text is missing from the store; run diskreplay repair")
        return object_column([known[key] for key in keys])[places.reshape(codes.shape)]

    def knows(self, codes: Array) -> Array:
        return np.isin(codes, np.array([0, *map(int, self.ledger)], np.uint64))

    def is_overgrown(self, steps: int) -> bool:
        """Whether so many texts have come that a pass over the steps is paid for."""
        return self._entered > max(steps, _LEAST_BEFORE_PRUNING)

    def prune(self, tables: Iterable[Table], live: Array) -> None:
        """Forget the texts that no live step has. Checkpoints have their own."""
        used = {str(code) for table in tables for code in np.unique(table.read(live)).tolist()}
        for key in [key for key in self.ledger if key not in used]:
            del self.ledger[key]
        self._entered = 0

    def salvage(self, entries: Mapping[str, Any]) -> None:
        sound = {k: v for k, v in entries.items() if isinstance(v, str) and k == str(_code(v))}
        self.ledger.update(sound)


def _code(text: str) -> int:
    digest = hashlib.blake2b(value_bytes(text), digest_size=8).digest()
    return int.from_bytes(digest, "little") if text else 0


def _check_entry(key: str, text: Any) -> None:
    if not isinstance(text, str) or key != str(_code(text)):
        raise ValueError("a text does not match its code")

"""The note that makes a store a copy, which an update may bring forward.

A copy's commits are its source's, with perhaps some of its own on top that change no step. If its
newest commit is neither, it has been written to since.
"""

import json
from contextlib import suppress
from typing import NamedTuple

from diskreplay.backends.backend import Backend
from diskreplay.errors import NONSENSE

_KEY = "_log/copy"


class CopyNote(NamedTuple):
    """Attributes:
    store, source: the identifier and the address of what was copied.
    copied: the digests of the source's commits at which the copy is whole, by number.
    own: the digests of the copy's own commits.
    is_begun: it is a first copy that may not be whole yet.
    """

    store: str
    source: str
    copied: dict[int, str]
    own: list[str]
    is_begun: bool = False

    def write(self, backend: Backend) -> None:
        backend.replace(_KEY, [json.dumps(self._asdict()).encode()])

    @classmethod
    def read(cls, backend: Backend) -> "CopyNote | None":
        """None if it is missing or damaged."""
        with suppress(FileNotFoundError, *NONSENSE):
            note = cls(**json.loads(backend.read(_KEY, 2**20)))
            copied = {int(number): digest for number, digest in note.copied.items()}
            return note._replace(copied=copied, own=list(note.own))
        return None

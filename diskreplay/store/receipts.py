"""The history of merges: a *receipt* lists some of the takes that one brought.

Receipts are files that never change, so no commit holds more than a line for each. An append enters
its own in a ledger, which checkpoints pin and rewinds take back. Those of the merge that made the
store hold for all its life, so they need no commit, and release 2.0 can leave them where they are.
"""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from diskreplay.backends.backend import Backend, MissingObject, load_listed
from diskreplay.batch import Array
from diskreplay.errors import CorruptionError
from diskreplay.storage import commit
from diskreplay.storage.commit import Blob, Commit, blaming
from diskreplay.store.manifest import check_receipt
from diskreplay.store.state import State

RECEIPTS = "_log/receipts"
NUMBER = 0  # A receipt has the form of a commit, with this number.

_FIRST = "first"
_TAKES_A_RECEIPT = 1024

Origin = tuple[str, int]  # A store's identifier, and an episode's id there.


class Take(NamedTuple):
    """An episode as it was in the store that recorded it.

    Attributes:
        ids: those of its steps.
        marks: a digest of each step's values.
        digests: by home, one of each field's values.
        files: a digest of the segments that held it, or "" if some steps were in the tail.
        birth: the session of the writer that began it, or "" if that is unknown.
    """

    origin: Origin
    ids: Array
    marks: Array
    digests: dict[str, str]
    files: str
    birth: str


def keys(backend: Backend) -> list[str]:
    pattern = re.compile(rf"{RECEIPTS}/(?:{_FIRST}|[0-9a-f]{{64}})")
    return list(filter(pattern.fullmatch, backend.list(RECEIPTS)))


def expected_keys(backend: Backend, state: State) -> list[str]:
    """Those that exist, and those that an entry names."""
    entries = list(state.receipts.values())
    with suppress(CorruptionError):
        entries += _first_entries(backend)
    return sorted({*keys(backend), *map(_key, entries)})


def blank(backend: Backend, key: str) -> None:
    """Replace a damaged receipt by an empty one, which serves every checkpoint that names it."""
    backend.replace(key, _encode({"entries": Blob(b"[]"), "takes": Blob(b"[]")}).parts)


def write(backend: Backend, takes: dict[int, Take]) -> list[dict[str, Any]]:
    """Store takes by their episodes' ids here, and return an entry for each receipt."""
    pairs = list(takes.items())
    starts = range(0, len(pairs), _TAKES_A_RECEIPT)
    return [_write_one(backend, dict(pairs[at : at + _TAKES_A_RECEIPT])) for at in starts]


def write_first(backend: Backend, entries: list[dict[str, Any]]) -> None:
    """Enter the receipts of the merge that is making a store."""
    blobs = {"entries": Blob(json.dumps(entries).encode())}
    backend.create(f"{RECEIPTS}/{_FIRST}", _encode(blobs).parts)


class History:
    """A store's receipts at one commit. Only those that may bear on a question are read."""

    def __init__(self, backend: Backend, state: State) -> None:
        self._backend = backend
        self._entries = [*_first_entries(backend), *state.receipts.values()]

    def brought_as(self, episodes: Array) -> dict[int, Take]:
        """The takes that became some of this store's episodes, whose ids are in rising order."""
        entries = [each for each in self._entries if _meets(episodes, each["episodes"])]
        return {episode: take for entry in entries for episode, take in self._takes(entry)}

    def brought_from(self, origins: Collection[Origin]) -> Iterator[Take]:
        """At least those with these origins."""
        by_store: dict[str, list[int]] = {}
        for store, episode in sorted(origins):
            by_store.setdefault(store, []).append(episode)
        wanted = {store: np.array(episodes) for store, episodes in by_store.items()}
        for entry in self._entries:
            spans = entry["origins"]
            if any(_meets(wanted[store], spans[store]) for store in spans.keys() & wanted.keys()):
                yield from (take for _, take in self._takes(entry))

    def _takes(self, entry: dict[str, Any]) -> list[tuple[int, Take]]:
        receipt = read(self._backend, _key(entry))
        with blaming(receipt):
            rows = json.loads(receipt.blob("takes").tobytes())
            if not rows:
                return []
            ends = np.cumsum([row[3] for row in rows])[:-1]
            ids = np.split(receipt.blob("ids").view("<i8").cumsum(), ends)
            marks = np.split(receipt.blob("marks").view("<u4"), ends)
            return [
                (here, Take((store, episode), ids[at], marks[at], digests, files, birth))
                for at, (here, store, episode, _, digests, files, birth) in enumerate(rows)
            ]


def read(backend: Backend, key: str) -> Commit:
    """With every byte checked."""
    receipt = Commit(*next(load_listed(backend, [key])))
    receipt.verify()
    return receipt


def _first_entries(backend: Backend) -> list[dict[str, Any]]:
    try:
        first = read(backend, f"{RECEIPTS}/{_FIRST}")
    except MissingObject:
        return []
    with blaming(first):
        entries = list(json.loads(first.blob("entries").tobytes()))
        for entry in entries:
            check_receipt(_FIRST, entry)
        return entries


def _key(entry: dict[str, Any]) -> str:
    return f"{RECEIPTS}/{entry['name']}"


def _write_one(backend: Backend, takes: dict[int, Take]) -> dict[str, Any]:
    rows = [[at, *t.origin, len(t.ids), t.digests, t.files, t.birth] for at, t in takes.items()]
    ids = np.concatenate([take.ids for take in takes.values()])
    encoded = _encode(
        {
            "takes": Blob(json.dumps(rows).encode()),
            "ids": Blob(np.diff(ids, prepend=0)),
            "marks": Blob(np.concatenate([take.marks for take in takes.values()]), compress=False),
        }
    )
    # An append that was killed or undone may have left it already.
    backend.replace(f"{RECEIPTS}/{encoded.digest}", encoded.parts)
    origins: dict[str, list[int]] = {}
    for store, episode in sorted(take.origin for take in takes.values()):
        origins.setdefault(store, [episode, episode])[1] = episode
    return {"name": encoded.digest, "episodes": [min(takes), max(takes)], "origins": origins}


def _encode(blobs: dict[str, Blob]) -> commit.Encoded:
    return commit.encode({"number": NUMBER, "base": NUMBER}, blobs)


def _meets(ids: Array, span: Sequence[int]) -> bool:
    return bool(ids.searchsorted(span[0]) < ids.searchsorted(span[1], "right"))

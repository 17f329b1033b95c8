"""A segment's label: which steps its rows held when it was written.

No read needs one. They let `verify` test the index, and `repair` rebuild one that is lost.
"""

import json
from typing import Any, NamedTuple

import numpy as np

from diskreplay.backends.backend import Backend, Bytes, load_listed
from diskreplay.batch import Array
from diskreplay.storage import commit
from diskreplay.storage.commit import Blob, Commit

LABELS = "_log/labels"

# The lines of `steps`. PREVIOUS is the id of the stream's step before, or -1 if that is gone.
ID, ROW, EPISODE, STREAM, PREVIOUS, FLAGS, ENDED = LINES = range(7)


class Label(NamedTuple):
    """`steps` has a column for each step. `about` is JSON that says how to read the segment."""

    steps: Array
    about: dict[str, Any]


def label_key(number: int) -> str:
    return f"{LABELS}/{number:012d}"


def encode(number: int, label: Label) -> list[Bytes]:
    steps, differences = label.steps, np.empty(label.steps.shape, np.int64)
    differences[:, :1] = steps[:, :1]
    np.subtract(steps[:, 1:], steps[:, :-1], out=differences[:, 1:])
    blobs = {"about": Blob(json.dumps(label.about).encode()), "steps": Blob(differences)}
    return commit.encode({"number": number, "base": number}, blobs).parts


def read(backend: Backend, number: int) -> Label:
    """A label, with every byte checked."""
    stored = Commit(*next(load_listed(backend, [label_key(number)])))
    stored.verify()
    try:
        steps = stored.blob("steps").view("<i8").reshape(len(LINES), -1).cumsum(axis=1)
        about = dict(json.loads(stored.blob("about").tobytes()))
        if stored.header["number"] == about["segment"][0] == number:
            return Label(steps, about)
    except (ValueError, LookupError, TypeError, RecursionError):
        pass
    raise stored.damaged(f"it is not the label of segment {number}")

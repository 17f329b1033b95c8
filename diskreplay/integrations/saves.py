"""A trainer's saved replay buffer: a small versioned dict that names a checkpoint of the store."""

import secrets
from collections.abc import Mapping
from typing import Any

from diskreplay.base import checks
from diskreplay.base.urls import shown_url
from diskreplay.buffer import Buffer
from diskreplay.errors import UsageError

Save = dict[str, Any]

_VERSION = 1  # The saves of releases 1.0 and 2.0 have none.


def naming(url: str, checkpoint: str) -> Save:
    """What every save has. Each trainer adds keys of its own."""
    return {"version": _VERSION, "url": shown_url(url), "checkpoint": checkpoint}


def checked(save: Mapping[str, Any], kind: str) -> Save:
    if (version := save.get("version", 0)) > _VERSION:
        raise UsageError(
            f"this save has version {version}, and this release reads up to {_VERSION}; "
            "upgrade diskreplay"
        )
    if not {"url", "checkpoint"} <= save.keys():
        raise UsageError(f"this state was not saved by a {kind}")
    return dict(save)


def checked_keep_saves(keep_saves: int | None) -> int | None:
    return None if keep_saves is None else checks.whole("keep_saves", keep_saves)


def checkpoint(store: Buffer, trainer: str, keep_saves: int | None) -> str:
    """Make a checkpoint, and delete all but this trainer's newest `keep_saves`.

    Its name is unique, so a store that has it is the one that was saved, or a copy of that.
    """
    name = f"{trainer}-{secrets.token_hex(8)}"
    store.checkpoint(name, metadata={"saved_by": trainer, "steps": len(store)})
    if keep_saves is not None:
        saves = [
            each
            for each, metadata in store.checkpoints.items()
            if isinstance(metadata, dict) and metadata.get("saved_by") == trainer
        ]
        for old in saves[:-keep_saves]:
            store.delete_checkpoint(old)
    return name

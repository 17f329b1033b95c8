"""The checkpoints that stand behind a trainer's saved replay buffers."""

import secrets

from diskreplay import checks
from diskreplay.buffer import Buffer


def checked_keep_saves(keep_saves: int | None) -> int | None:
    return None if keep_saves is None else checks.whole("keep_saves", keep_saves)


def save(store: Buffer, trainer: str, keep_saves: int | None) -> str:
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

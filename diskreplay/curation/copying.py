"""`diskreplay copy`: an exact copy, or an update of one."""

from diskreplay.buffer import open as open_store
from diskreplay.store import transfer
from diskreplay.store.contents import Progress
from diskreplay.store.overview import describe, require_store
from diskreplay.transaction import Destination, new_stores, require_apart


def copy(url: str, target: str, progress: Progress, checkpoint: str | None = None) -> None:
    """The store's newest commit, or a checkpoint's, with the checkpoints that it has."""
    require_store(url) if checkpoint is None else describe(url, checkpoint)
    with new_stores([target], [url]) as (new,):
        transfer.transfer(url, new.workplace, new.claim, progress)
        if checkpoint is not None:
            _go_back(new.workplace, checkpoint)


def update(url: str, target: str, progress: Progress) -> transfer.Moved:
    require_store(url)
    require_apart([target], [url])
    if (place := Destination(target)).workplace == place.url:
        return transfer.update(url, target, progress)
    with new_stores([target], [url]) as (new,):  # It is built aside, and appears whole.
        return transfer.transfer(url, new.workplace, new.claim, progress)


def _go_back(url: str, checkpoint: str) -> None:
    with open_store(url, "r", checkpoint=checkpoint) as then:
        kept = {checkpoint, *then.checkpoints}
    with open_store(url, flush_every=None, checkpoint=checkpoint) as buffer:
        for name in buffer.checkpoints.keys() - kept:
            buffer.delete_checkpoint(name)

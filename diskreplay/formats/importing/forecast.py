"""How large a store will be, judged by writing a sample of its steps to a temporary one."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from diskreplay import buffer
from diskreplay.base.scratch import temporary_folder
from diskreplay.buffer import Buffer
from diskreplay.view import store_of


@contextmanager
def trial_store(settings: Mapping[str, Any], cache: str) -> Iterator[Buffer]:
    with (
        temporary_folder() as folder,
        buffer.open(folder / "trial", flush_every=None, cache=cache, **settings) as trial,
    ):
        store_of(trial).require_writer().advice.is_recording = False
        yield trial


def size_at(trial: Buffer, steps: int) -> int:
    """The bytes that so many steps like the trial's would take. This closes it."""
    url, held = trial.url, len(trial)
    trial.flush()
    trial.close()
    with buffer.open(url, "r") as closed:
        return int(closed.stats()["bytes"] * max(steps / held, 1))

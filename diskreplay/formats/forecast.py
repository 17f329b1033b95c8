"""How large a store will be, judged by writing a sample of its steps to a temporary one."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from diskreplay import buffer
from diskreplay.buffer import Buffer
from diskreplay.formats import rows


@contextmanager
def trial_store(options: Mapping[str, Any]) -> Iterator[Buffer]:
    with (
        tempfile.TemporaryDirectory(prefix="diskreplay-") as folder,
        buffer.open(folder, flush_every=None, cache=8 * rows.BLOCK_BYTES, **options) as trial,
    ):
        yield trial


def closed_size(trial: Buffer) -> int:
    url = trial.url
    trial.close()
    with buffer.open(url, "r") as closed:
        return int(closed.stats()["bytes"])

"""What a buffer becomes in a pickle or a forked child: a reader, with a sequence of its own."""

import os
import secrets
from collections import Counter
from dataclasses import replace
from multiprocessing.context import get_spawning_popen
from typing import NamedTuple

from diskreplay.engine.chain import Link
from diskreplay.engine.config import Config
from diskreplay.engine.opening import Request
from diskreplay.index.random import derive_seed
from diskreplay.reading.handle import Handle

_loads: Counter[int] = Counter()


class Ticket(NamedTuple):
    """All that is needed to open a copy. `request.seed` sets it apart from the others."""

    request: Request
    links: list[Link]

    @classmethod
    def of(cls, handle: Handle) -> "Ticket":
        """Takes no lock, as a forked child may find it held by a thread that it does not have."""
        request, state = handle.request, handle.store.state
        is_reader = request.mode == "r"
        config = Config(sampler=request.config.sampler)
        checkpoint = request.checkpoint if is_reader else None
        seed = derive_seed(state.drawer.seed, int(state.drawer.generator[0]))
        request = replace(request, mode="r", config=config, checkpoint=checkpoint, seed=seed)
        return cls(request, list(handle.store.chain.on_sample))

    def varied(self, label: int) -> "Ticket":
        seed = derive_seed(self.request.seed or 0, label) or 1
        return self._replace(request=replace(self.request, seed=seed))


class Origin(NamedTuple):
    """Where a pickle was made, so that its loads can be told apart."""

    pid: int
    token: int
    is_for_one_process: bool

    @classmethod
    def here(cls) -> "Origin":
        return cls(os.getpid(), secrets.randbits(64), get_spawning_popen() is not None)

    def label(self) -> int:
        """Repeatable, unless any number of other processes might load the same bytes."""
        if self.pid != os.getpid() and not self.is_for_one_process:
            return secrets.randbits(64)
        _loads[self.token] += 1
        return _loads[self.token]

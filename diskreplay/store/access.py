"""Taking turns at a store's state."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager

from diskreplay.errors import UsageError
from diskreplay.kernels.signals import Guard, Shield
from diskreplay.store.faults import Faults
from diskreplay.store.state import State

Block = Callable[[], AbstractContextManager[State]]


class Access:
    """The state is reached only through `reading` and `changing`, which may nest.

    Attributes:
        reading: `with access.reading() as state` takes the lock, holds signal handlers back, and
            gives the state that `settle` has brought up to date.
        changing: the same, and the next commit is due if the block succeeds.
        lock: for the few callers that keep other threads out across several blocks.
    """

    def __init__(self, url: str, settle: Callable[[], State]) -> None:
        self._url, self.is_closed = url, False
        self.lock, self.faults = threading.RLock(), Faults()
        self.reading: Block = Guard(self.lock, Shield(), settle)
        self.changing: Block = Guard(self.lock, self.faults.shield, settle)

    def require_open(self) -> None:
        if self.is_closed:
            raise UsageError(f"the buffer for {self._url} is closed")

    def is_inside_a_call(self) -> bool:
        return self.lock._is_owned()  # type: ignore[attr-defined]  # noqa: SLF001

    def refuse_inside_a_call(self, call: str) -> None:
        if self.is_inside_a_call():
            raise UsageError(
                f"a connector, or any function that the buffer calls, cannot {call} in the middle "
                "of that call; do it afterwards"
            )

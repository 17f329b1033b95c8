"""Keeping signal handlers out of the middle of a call.

Python runs a handler between any two steps of the main thread. Ctrl-C there would leave the index
half changed for `close` to commit, and a handler that checkpoints or closes would move the records
that a read is in the middle of.
"""

import _signal  # `signal` wraps these in enum lookups that cost more than a small draw does.
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import compress
from types import FrameType

from diskreplay.errors import UsageError

# A signal to stop that comes again after this many seconds is handled at once.
PATIENCE = 1.0

Handler = Callable[[int, FrameType | None], object]


def _numbers(names: str) -> list[int]:
    return [int(getattr(signal, f"SIG{name}")) for name in names.split()]


_STOPS = _numbers("INT TERM HUP QUIT")
# What schedulers and timers send. Looking at every signal would double the cost of a shield.
_SIGNALS = _STOPS + _numbers("USR1 USR2 ALRM VTALRM PROF XCPU URG TSTP CONT")


class _MainThread:
    """Handlers run on the main thread alone, so other threads need no shield."""

    def __init__(self) -> None:
        self.ident = threading.main_thread().ident
        self.shields: list[Shield] = []
        self.handlers: dict[int, Handler] = {}  # The program's own, for which `_hold` stands in.
        self.held: dict[int, tuple[float, FrameType | None]] = {}  # When each came, and where.
        self.is_standing_in = self.is_overruled = self.is_waiting = False


_main = _MainThread()


class Shield:
    """Handlers wait for the end of the outermost `with` block.

    Attributes:
        is_broken: a repeated signal was let into a block that changes something.
    """

    def __init__(self, guards_changes: bool = False) -> None:
        self.guards_changes = guards_changes
        self.is_broken = False

    def __enter__(self) -> None:
        if threading.get_ident() != _main.ident:
            return
        if _main.is_overruled:
            raise UsageError("a repeated signal has interrupted a call, so its handler makes none")
        depth = len(_main.shields)
        try:
            # Listed first, so that a handler that runs now cannot undo half of `_stand_in`.
            _main.shields.append(self)
            if not _main.is_standing_in:
                _stand_in()
        except BaseException:
            if len(_main.shields) > depth:
                self.__exit__()
            raise

    def __exit__(self, *error: object) -> None:
        if _main.shields and threading.get_ident() == _main.ident:
            _main.shields.pop()
            if not _main.shields:
                _main.is_standing_in = False
                for number, handler in _main.handlers.items():
                    if _signal.getsignal(number) is _hold:
                        _signal.signal(number, handler)
                if _main.held:
                    _run_held()


@contextmanager
def waiting() -> Iterator[None]:
    """Let Ctrl-C end a wait for the network at once, unless a change is under way."""
    is_main = threading.get_ident() == _main.ident
    if not is_main or any(shield.guards_changes for shield in _main.shields):
        yield
        return
    try:
        _main.is_waiting = True
        if signal.SIGINT in _main.held:
            _hold(signal.SIGINT, None)
        yield
    finally:
        _main.is_waiting = False


def _stand_in() -> None:
    for number in compress(_SIGNALS, map(callable, map(_signal.getsignal, _SIGNALS))):
        if (handler := _signal.getsignal(number)) is not _hold:
            _main.handlers[number] = handler
            _signal.signal(number, _hold)
    _main.is_standing_in = True


def _hold(number: int, frame: FrameType | None) -> None:
    handler, now = _main.handlers[number], time.monotonic()
    if _main.shields and not (_main.is_waiting and handler is signal.default_int_handler):
        since, _ = _main.held.setdefault(number, (now, frame))
        if number not in _STOPS or now - since < PATIENCE:
            return
        for shield in _main.shields:
            shield.is_broken = shield.guards_changes
    _main.held.pop(number, None)
    try:
        _main.is_overruled = bool(_main.shields)
        handler(number, frame)
    finally:
        _main.is_overruled = False


def _run_held() -> None:
    if _main.held:
        number, (_, frame) = _main.held.popitem()
        try:
            _main.handlers[number](number, frame)
        finally:
            _run_held()


def _forget_in_child() -> None:
    """The thread that was inside a shield may not be the one that forked."""
    _main.ident, _main.shields, _main.held = threading.get_ident(), [], {}
    _main.is_standing_in = False


os.register_at_fork(after_in_child=_forget_in_child)

"""Keeping signal handlers out of the middle of a change.

Python runs a handler between any two steps of the main thread. Ctrl-C there would leave the index
half changed for `close` to commit, and a pre-emption handler that checkpoints would do the same.
"""

import _signal  # `signal` wraps these in enum lookups that cost more than a small change does.
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

# A signal that comes again after this many seconds is handled at once.
PATIENCE = 1.0

_SIGNALS = [int(getattr(signal, f"SIG{name}")) for name in ("INT", "TERM", "HUP", "USR1", "USR2")]

_entered: list["Shield"] = []
_handlers: dict[int, Callable[..., Any]] = {}
_held: dict[int, tuple[float, Any]] = {}  # When each signal came, and in which frame.


class Shield:
    """Handlers wait for the end of the outermost `with` block. Other threads need no shield.

    Attributes:
        is_broken: a repeated signal was let in, so what the block was changing may be torn.
    """

    def __init__(self) -> None:
        self.is_broken = False

    def __enter__(self) -> None:
        if threading.get_ident() != threading.main_thread().ident:
            return
        if not _entered:
            for number in _SIGNALS:
                handler = _signal.getsignal(number)
                if callable(handler) and handler is not _hold:
                    _handlers[number] = handler
                    _signal.signal(number, _hold)
        _entered.append(self)

    def __exit__(self, *error: object) -> None:
        if _entered and threading.get_ident() == threading.main_thread().ident:
            _entered.pop()
            if not _entered:
                _release()


def _hold(number: int, frame: Any) -> None:
    if _entered:
        now = time.monotonic()
        if now - _held.setdefault(number, (now, frame))[0] < PATIENCE:
            return
        for shield in _entered:
            shield.is_broken = True
    _held.pop(number, None)
    _handlers[number](number, frame)


def _release() -> None:
    for number, handler in _handlers.items():
        if _signal.getsignal(number) is _hold:
            _signal.signal(number, handler)
    _run_held()


def _run_held() -> None:
    if _held:
        number, (_, frame) = _held.popitem()
        try:
            _handlers[number](number, frame)
        finally:
            _run_held()


def _forget_in_child() -> None:
    """The thread that was inside a shield may not be the one that forked."""
    _entered.clear()
    _held.clear()


os.register_at_fork(after_in_child=_forget_in_child)

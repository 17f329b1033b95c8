"""Keeping signal handlers out of the middle of a call.

Python runs a handler between any two steps of the main thread. Ctrl-C there would leave the index
half changed for `close` to commit, and a handler that checkpoints or closes would move the records
that a read is in the middle of.
"""

import _signal  # `signal` wraps these in enum lookups that cost more than a small draw does.
import os
import threading
import time
from typing import Any

import cython
from cython import cast, cfunc
from cython.cimports.cpython.pythread import PyThread_get_thread_ident
from cython.cimports.diskreplay.kernels import native as n

from diskreplay.errors import UsageError

# A signal to stop that comes again after this many seconds is handled at once.
PATIENCE = 1.0

_STOPS = [getattr(_signal, f"SIG{name}") for name in ("INT", "TERM", "HUP", "QUIT")]
# What schedulers and timers send. Looking at every signal would double the cost of a shield.
_OTHERS = "USR1", "USR2", "ALRM", "VTALRM", "PROF", "XCPU", "URG", "TSTP", "CONT"
_SIGNALS: list[Any] = _STOPS + [getattr(_signal, f"SIG{name}") for name in _OTHERS]
_get_handler = cython.declare(object, _signal.getsignal)


@cython.final
@cython.cclass
class _MainThread:
    """Handlers run on the main thread alone, so other threads need no shield."""

    ident: cython.ulong
    shields: list[Any]
    handlers: dict[Any, Any]  # The program's own, for which `_hold` stands in.
    held: dict[Any, Any]  # When each signal came, and where.
    is_standing_in: cython.bint
    is_overruled: cython.bint
    is_waiting: cython.bint
    usual: n.Action  # What Python asks of the system for each of its handlers.

    def begin(self, ident: Any) -> None:
        self.ident, self.shields, self.held, self.is_standing_in = ident, [], {}, False
        self.handlers = self.handlers or {}


_main = cython.declare(_MainThread, _MainThread())
_main.begin(threading.main_thread().ident)
# The thread that was inside a shield may not be the one that forked.
os.register_at_fork(after_in_child=lambda: _main.begin(threading.get_ident()))


@cython.final
@cython.cclass
class Shield:
    """Handlers wait for the end of the outermost `with` block.

    Attributes:
        is_broken: a repeated signal was let into a block that changes something.
    """

    guards_changes = cython.declare(cython.bint, visibility="readonly")
    is_broken = cython.declare(cython.bint, visibility="public")

    def __init__(self, guards_changes: cython.bint = False) -> None:
        self.guards_changes = guards_changes

    def __enter__(self) -> None:
        if cast(cython.ulong, PyThread_get_thread_ident()) != _main.ident:
            return
        if _main.is_overruled:
            raise UsageError("a repeated signal has interrupted a call, so its handler makes none")
        # Listed first, so that a handler that runs now cannot undo half of the standing in.
        _main.shields.append(self)
        try:
            for number in () if _main.is_standing_in else _SIGNALS:
                handler = _get_handler(number)
                if callable(handler) and handler is not _hold:
                    _main.handlers[number] = handler
                    _set_handler(number, _hold)
            _main.is_standing_in = True
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *error: Any) -> None:
        if _main.shields and cast(cython.ulong, PyThread_get_thread_ident()) == _main.ident:
            _main.shields.pop()
            if not _main.shields:
                _main.is_standing_in = False
                for number, handler in list(_main.handlers.items()):
                    if _get_handler(number) is _hold:
                        _set_handler(number, handler)
                _run_held()


@cython.final
@cython.cclass
class Guard:
    """A block in which one thread has a store's state to itself, and signal handlers wait.

    Calling it gives itself. `settle` brings the state up to date, and returns it.
    """

    _lock: Any
    _shield: Shield
    _settle: Any
    _states: list[Any]

    def __init__(self, lock: Any, shield: Shield, settle: Any) -> None:
        self._lock, self._shield, self._settle, self._states = lock, shield, settle, []

    def __call__(self) -> Any:
        return self

    def __enter__(self) -> Any:
        self._shield.__enter__()
        try:
            self._lock.acquire()
            try:
                self._states.append(self._settle())
            except BaseException:
                self._lock.release()
                raise
        except BaseException:
            self._shield.__exit__()
            raise
        return self._states[-1]

    def __exit__(self, error: Any, value: Any, trace: Any) -> None:
        state = self._states.pop()
        if self._shield.guards_changes and error is None:
            state.is_dirty = True
        self._lock.release()
        self._shield.__exit__()


@cython.final
@cython.cclass
class Waiting:
    """Lets Ctrl-C end a wait for the network at once, unless a change is under way."""

    _is_open: cython.bint

    def __enter__(self) -> None:
        is_main = cast(cython.ulong, PyThread_get_thread_ident()) == _main.ident
        self._is_open = is_main and not any([each.guards_changes for each in _main.shields])
        if self._is_open:
            _main.is_waiting = True
            try:
                if _signal.SIGINT in _main.held:
                    _hold(_signal.SIGINT, None)
            except BaseException:
                _main.is_waiting = False
                raise

    def __exit__(self, *error: Any) -> None:
        if self._is_open:
            _main.is_waiting = False


def give_way() -> None:
    """Let a waiting thread have the GIL, which Python would take from us only after 5 ms."""
    thread = n.release_gil(True)
    n.sched_yield()
    n.restore_gil(thread)


@cfunc
def _set_handler(number: cython.int, handler: Any) -> Any:
    """Change only Python's own table. The system may have a handler from C, as faulthandler's."""
    action = cython.declare(n.Action)
    n.sigaction(number, cython.NULL, cython.address(action))
    try:
        _signal.signal(number, handler)
        if not _main.usual.sa_handler:
            n.sigaction(number, cython.NULL, cython.address(_main.usual))
    finally:
        if action.sa_handler != _main.usual.sa_handler or action.sa_flags != _main.usual.sa_flags:
            n.sigaction(number, cython.address(action), cython.NULL)


def _hold(number: Any, frame: Any) -> None:
    handler, now = _main.handlers[number], time.monotonic()
    if _main.shields and not (_main.is_waiting and handler is _signal.default_int_handler):
        since = _main.held.setdefault(number, (now, frame))[0]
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


@cfunc
def _run_held() -> Any:
    if _main.held:
        number, (_, frame) = _main.held.popitem()
        try:
            _main.handlers[number](number, frame)
        finally:
            _run_held()

"""Keeping a forked child from inheriting a lock that another thread of its parent holds.

The child has only the thread that forked, so nothing would ever release such a lock. Each module
renews its own locks in the child. This one sees to those that Python takes during our calls.
"""

import _imp

# Hooks run before a fork in reverse order, and these modules' take locks that an import may need.
import concurrent.futures.thread  # noqa: F401
import logging
import os
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from functools import cached_property
from traceback import walk_stack
from types import FrameType

# No fork happens while this is held. It is for a moment's work, which imports nothing.
barred = threading.RLock()

_PATIENCE = 30.0  # An import that takes longer may be waiting for the thread that forks.
_forking = threading.local()


def _before() -> None:
    """Wait for the imports of our calls to end, and let no more begin.

    A child would hang on the lock of a module that is half imported, and could not repair it.
    """
    deadline = time.monotonic() + _PATIENCE
    while True:
        with ExitStack() as held:
            held.enter_context(barred)
            held.enter_context(vars(logging)["_lock"])  # Its holder may import, so it comes first.
            _imp.acquire_lock()
            held.callback(_imp.release_lock)
            if not _others_are_importing() or time.monotonic() > deadline:
                _forking.held = held.pop_all()
                return
        time.sleep(0.005)


def _others_are_importing() -> bool:
    frames = sys._current_frames()  # noqa: SLF001
    del frames[threading.get_ident()]
    ours = {each.ident for each in threading.enumerate() if each.name.startswith("diskreplay")}
    return any(_is_importing(frame, ident in ours) for ident, frame in frames.items())


def _is_importing(innermost: FrameType, is_ours: bool) -> bool:
    """Only within our code, as a whole program may run inside an import."""
    has_import = False
    for frame, _ in walk_stack(innermost):
        code = frame.f_code
        has_import |= code.co_filename == "<frozen importlib._bootstrap>"
        if str(frame.f_globals.get("__name__")).startswith("diskreplay"):
            is_ours |= has_import or code.co_name == "<module>"
    return has_import and is_ours


def _release() -> None:
    if held := vars(_forking).pop("held", None):
        held.close()


def _in_child() -> None:
    if "held" in vars(_forking):
        vars(logging)["_lock"].acquire()  # Logging has renewed it, and `_release` expects it held.
    _release()
    vars(tempfile)["_once_lock"] = threading.Lock()
    if sys.version_info < (3, 12):
        _renew_property_locks()


def _renew_property_locks() -> None:
    """A `cached_property` has one lock for all the objects of its class."""
    ours = [module for name, module in sys.modules.items() if name.startswith("diskreplay.")]
    values = (each for module in filter(None, ours) for each in vars(module).values())
    classes = {each for each in values if issubclass(type(each), type)}
    for attribute in (each for kind in classes for each in vars(kind).values()):
        if type(attribute) is cached_property:
            vars(attribute)["lock"] = threading.RLock()


os.register_at_fork(before=_before, after_in_parent=_release, after_in_child=_in_child)

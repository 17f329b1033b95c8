"""Making the nth allocation or file operation of some work fail, as SQLite's tests do."""

import ctypes
import errno
import os
import sys
import threading
from contextlib import ExitStack, contextmanager
from functools import cache
from unittest import mock

import numpy as np

from diskreplay.native import maps

_FILE_EVENTS = {"open", "os.link", "os.rename", "os.remove", "os.mkdir", "os.scandir"}
_MALLOC = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
_CALLOC = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
_SET_HANDLER, _GET_HANDLER = 304, 305  # In NumPy's table of C functions.

_armed = {}


class Fuse:
    """Fails operation number `at` and, if it `lasts`, every later one."""

    def __init__(self, at, lasts=False):
        self.at, self.lasts, self.count = at, lasts, 0

    def blows(self):
        self.count += 1
        return self.count == self.at or (self.lasts and self.count > self.at)


def _blows(kind):
    return kind in _armed and _armed[kind].blows()


class _Handler(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        ("context", ctypes.c_void_p),
        ("malloc", _MALLOC),
        ("calloc", _CALLOC),
        ("rest", ctypes.c_void_p * 2),
    )


def _python_function(name, result, *arguments):
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


@cache
def _failing_handler():
    """NumPy's own allocator behind the fuse, and the function that installs it."""
    obj, pointer, text = ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p
    unwrap = _python_function("PyCapsule_GetPointer", pointer, obj, text)
    table = ctypes.cast(
        unwrap(np._core._multiarray_umath._ARRAY_API, None), ctypes.POINTER(pointer)
    )
    name = b"mem_handler"
    usual = _Handler.from_address(unwrap(ctypes.PYFUNCTYPE(obj)(table[_GET_HANDLER])(), name))
    ours = _Handler.from_buffer_copy(usual)
    ours.malloc = _MALLOC(lambda *given: None if _blows("memory") else usual.malloc(*given))
    ours.calloc = _CALLOC(lambda *given: None if _blows("memory") else usual.calloc(*given))
    wrap = _python_function("PyCapsule_New", obj, pointer, text, pointer)
    _python_function("Py_IncRef", None, obj)((ours, name))  # Arrays are freed through it at exit.
    return wrap(ctypes.addressof(ours), name, None), ctypes.PYFUNCTYPE(obj, obj)(
        table[_SET_HANDLER]
    )


@cache
def _watch_files():
    def hook(event, arguments):
        if event in _FILE_EVENTS and _blows("files"):
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    sys.addaudithook(hook)


def _or_fail(kind, function, failure):
    return lambda *arguments: failure() if _blows(kind) else function(*arguments)


def _no_memory():
    ctypes.set_errno(errno.ENOMEM)
    return -1


def _no_sync():
    raise OSError(errno.EIO, os.strerror(errno.EIO))


@contextmanager
def failing(kind, fuse):
    """`kind` is "memory", for arrays and maps, or "files".

    No thread can start meanwhile, so the library does its background work here, and in one order.
    """
    with ExitStack() as stack:
        patch = lambda *arguments: stack.enter_context(mock.patch.object(*arguments))  # noqa: E731
        patch(threading.Thread, "start", mock.Mock(side_effect=RuntimeError("no thread")))
        if kind == "memory":
            handler, install = _failing_handler()
            stack.callback(install, install(handler))
            patch(maps.libc, "mmap", _or_fail(kind, maps.libc.mmap, _no_memory))
        else:
            _watch_files()
            patch(os, "fsync", _or_fail(kind, os.fsync, _no_sync))
        _armed[kind] = fuse
        try:
            yield
        finally:
            del _armed[kind]

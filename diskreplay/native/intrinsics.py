"""What compiled kernels need from below Python: raw memory, C calls and CRC-32C.

Addresses are plain int64 values. Nothing here checks bounds, so every kernel that uses it does.
"""

import platform
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from diskreplay.errors import storage_errors

_KERNEL_HOMES = "native", "storage", "index", "sampling"
_LINE_BYTES = 64
_PREFETCH_BYTES = 4096
_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)

_c_functions: list[object] = []  # Their code lasts as long as they do.


@cache
def _sources_stamp() -> str:
    """Part of each cached kernel's name. Numba alone misses a change in what it inlines."""
    package = Path(__file__).parent.parent
    files = sorted(file for name in _KERNEL_HOMES for file in package.glob(f"{name}/*.py"))
    return f"_{zlib.crc32(b''.join(file.read_bytes() for file in files)):08x}"


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on first use, cache the result on disk, and run without the GIL.

    Kernels allocate nothing, which lets Numba leave out reference counting. They are inlined into
    one another, as a call would pass each array as seven words.
    """
    options: dict[str, Any] = {
        "nogil": True,
        "_nrt": False,
        "forceinline": True,
        "error_model": "numpy",
    }
    function.__qualname__ += _sources_stamp()
    try:
        compiled: Any = numba.njit(cache=True, **options)(function)
    except RuntimeError:  # No folder is writable, so each process compiles for itself.
        compiled = numba.njit(**options)(function)
    # The first call reads files, in the middle of whatever call of ours needs the kernel.
    compiled.compile = storage_errors("load compiled code")(compiled.compile)
    return compiled


def c_function(function: Callable[..., int]) -> int:
    """Compile a function of six integers, for `call`, and return its address."""
    function.__qualname__ += _sources_stamp()
    signature = types.int64(*[types.int64] * 6)
    with storage_errors("load compiled code"):
        try:
            compiled = numba.cfunc(signature, cache=True, error_model="numpy")(function)
        except RuntimeError:
            compiled = numba.cfunc(signature, error_model="numpy")(function)
    _c_functions.append(compiled)
    return int(compiled.address or 0)


def _loader(kind: Any) -> Any:
    def typer(context: Any, address: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            value = builder.load(builder.inttoptr(args[0], kind.as_pointer()), align=1)
            return builder.zext(value, _I64)

        return types.int64(types.int64), build

    return intrinsic(typer)


load8, load32, load64 = _loader(_I8), _loader(_I32), _loader(_I64)


def _storer(kind: Any) -> Any:
    def typer(context: Any, address: Any, value: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pointer = builder.inttoptr(args[0], kind.as_pointer())
            builder.store(builder.trunc(args[1], kind), pointer, align=1)

        return types.void(types.int64, types.int64), build

    return intrinsic(typer)


store8, store32, store64 = _storer(_I8), _storer(_I32), _storer(_I64)


@intrinsic
def _memcpy(context: Any, target: Any, source: Any, size: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        to, start = (builder.inttoptr(address, _I8.as_pointer()) for address in args[:2])
        cgutils.raw_memcpy(builder, to, start, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), build


@intrinsic
def _memset(context: Any, target: Any, size: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        cgutils.memset(builder, builder.inttoptr(args[0], _I8.as_pointer()), args[1], 0)

    return types.void(types.int64, types.int64), build


@intrinsic
def _prefetch(context: Any, address: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [_I8.as_pointer(), _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        pointer = builder.inttoptr(args[0], _I8.as_pointer())
        builder.call(function, [pointer, _I32(0), _I32(3), _I32(1)])

    return types.void(types.int64), build


@intrinsic
def _call(context: Any, function: Any, a: Any, b: Any, c: Any, d: Any, e: Any, f: Any) -> Any:
    """Call a C function of up to six integer or pointer arguments."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(_I64, [_I64] * 6)
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])

    return types.int64(*[types.int64] * 7), build


@intrinsic
def _crc_instruction(context: Any, crc: Any, word: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(_I64, [_I64, _I64])
        name = "llvm.x86.sse42.crc32.64.64"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)

    return types.int64(types.int64, types.int64), build


# An intrinsic is called without its first parameter, which a type checker cannot know.
memcpy: Any = _memcpy
memset: Any = _memset
prefetch: Any = _prefetch
call: Any = _call


@kernel
def prefetch_span(address: int, size: int) -> None:
    """Fetch a span's first lines and its last. The CPU sees a longer one coming by itself."""
    for offset in range(0, min(size, _PREFETCH_BYTES), _LINE_BYTES):
        prefetch(address + offset)
    prefetch(address + size - 1)


def _crc_tables() -> np.ndarray[Any, Any]:
    """Table k gives the CRC of a byte followed by k zero bytes."""
    tables = np.zeros((8, 256), np.int64)
    crc = np.arange(256)
    for k in range(8):
        for _ in range(8):
            crc = (crc >> 1) ^ (crc & 1) * 0x82F63B78
        tables[k] = crc
    return tables


_CRC_TABLES = _crc_tables()


@kernel
def _crc_by_table(crc: int, word: int) -> int:
    word ^= crc
    crc = 0
    for k in range(8):
        crc ^= _CRC_TABLES[7 - k, (word >> (8 * k)) & 255]
    return crc


def _has_crc_instruction() -> bool:
    if platform.machine() != "x86_64" or numba.config.CPU_NAME:  # type: ignore[attr-defined]
        return False
    return bool(binding.get_host_cpu_features().get("sse4.2"))


_crc_word: Any = _crc_instruction if _has_crc_instruction() else _crc_by_table


@kernel
def crc32c(address: int, size: int) -> int:
    crc = 0xFFFFFFFF
    words = size & ~7
    for offset in range(0, words, 8):
        crc = _crc_word(crc, load64(address + offset))
    for offset in range(words, size):
        crc = (crc >> 8) ^ _CRC_TABLES[0, (crc ^ load8(address + offset)) & 255]
    return crc ^ 0xFFFFFFFF

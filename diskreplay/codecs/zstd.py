"""A chunk as one zstd frame that states its size."""

import ctypes
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from importlib.machinery import PathFinder
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import zstandard

from diskreplay.batch import Array
from diskreplay.codecs.codec import Codec, fill
from diskreplay.kernels import chunks

LEVEL = 3


class Zstd(Codec):
    name = "zstd"

    def encode(self, chunk: Array) -> bytes:
        return zstandard.compress(chunk.tobytes(), LEVEL)

    def decode(self, stored: bytes, out: Array, rows: Iterable[int] | None = None) -> bool:
        try:  # The size is checked first, so that a forged chunk cannot claim memory.
            fits = zstandard.frame_content_size(stored) == out.nbytes
            return fits and fill(out, zstandard.decompress(stored))
        except zstandard.ZstdError:
            return False

    def stored_size(self, start: Array, chunk_bytes: int) -> int:
        """A frame is a header, then blocks. Each starts with 24 bits: last, kind (2), and size."""
        try:
            end, is_last = zstandard.frame_header_size(start[:18].tobytes()), False
        except zstandard.ZstdError:
            return 0
        while not is_last and (block := int.from_bytes(start[end : end + 3].tobytes(), "little")):
            is_last, is_one_repeated_byte = bool(block & 1), block >> 1 & 3 == 1
            end += 3 + (1 if is_one_repeated_byte else block >> 3)
        return end

    def zarr_codecs(self, item_bytes: int) -> list[dict[str, object]]:
        return [{"name": "zstd", "configuration": {"level": LEVEL, "checksum": False}}]

    def format(self, rows: int, row_bytes: int) -> chunks.Format:
        return chunks.Format(chunks.ZSTD, rows, row_bytes)


def _find_library() -> ctypes.CDLL | None:
    """The libzstd inside one of our dependencies, or None where neither exports it."""
    for package, module in (("zstandard", "_cffi"), ("numcodecs", "zstd")):
        home = find_spec(package)
        if found := home and PathFinder.find_spec(module, home.submodule_search_locations):
            with suppress(OSError):
                if hasattr(library := ctypes.CDLL(found.origin), "ZSTD_decompressDCtx"):
                    return library
    return None


class _Context:
    def __init__(self, library: ctypes.CDLL, for_decoding: bool) -> None:
        create = library.ZSTD_createDCtx if for_decoding else library.ZSTD_createCCtx
        create.restype = ctypes.c_void_p
        self.address = create()  # The kernels keep it for the life of the process.
        if not self.address:
            raise MemoryError("zstd could not make a context")


def _through_python(work: Callable[[bytes, int], bytes]) -> Any:
    """A stand-in for one of libzstd's functions."""

    def call(context: int, target: int, room: int, source: int, size: int, level: int) -> int:
        try:
            result = work(ctypes.string_at(source, size), room)
        except (zstandard.ZstdError, MemoryError):
            return -1
        ctypes.memmove(target, result, min(len(result), room))
        return len(result) if len(result) <= room else -1

    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 6, ctypes.c_int)(call)


def _expanded(stored: bytes, room: int) -> bytes:
    return zstandard.decompress(stored) if 0 < zstandard.frame_content_size(stored) <= room else b""


def lend_to_kernels(library: ctypes.CDLL | None) -> None:
    global _functions  # The kernels have only their addresses.
    if library is None:
        warnings.warn(
            "no dependency exports libzstd, so diskreplay compresses slowly", stacklevel=1
        )
        works = lambda plain, room: zstandard.compress(plain, LEVEL), _expanded
        _functions = list(map(_through_python, works))
    else:
        _functions = [library.ZSTD_compressCCtx, library.ZSTD_decompressDCtx]
    compress, decompress = (ctypes.cast(function, ctypes.c_void_p).value for function in _functions)
    stand_in = SimpleNamespace(address=0)
    chunks.use_zstd(
        compress, decompress, partial(_Context, library) if library else lambda _: stand_in
    )


_functions: list[Any] = []
lend_to_kernels(_find_library())

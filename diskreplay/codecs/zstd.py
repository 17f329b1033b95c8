"""A chunk as one zstd frame that states its size."""

import ctypes
import threading
import weakref
from collections.abc import Iterable
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import find_spec

import zstandard

from diskreplay.batch import Array
from diskreplay.codecs.codec import Codec, Routine, fill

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

    def encoder(self, rows: int, row_bytes: int) -> Routine | None:
        return _routine("compress", "CCtx")

    def decoder(self, rows: int, row_bytes: int) -> Routine | None:
        return _routine("decompress", "DCtx")


def _find_library() -> ctypes.CDLL | None:
    """The libzstd inside one of our dependencies, or None where neither exports it."""
    for package, module in (("zstandard", "_cffi"), ("numcodecs", "zstd")):
        home = find_spec(package)
        if found := home and PathFinder.find_spec(module, home.submodule_search_locations):
            with suppress(OSError):
                if hasattr(library := ctypes.CDLL(found.origin), "ZSTD_decompressDCtx"):
                    return library
    return None


_library = _find_library()
_contexts = threading.local()


class _Context:
    """Freed with the thread that it was made for."""

    def __init__(self, library: ctypes.CDLL, verb: str, kind: str) -> None:
        create = library[f"ZSTD_create{kind}"]
        create.restype = ctypes.c_void_p
        if not (context := create()):
            raise MemoryError("zstd could not make a context")
        weakref.finalize(self, library[f"ZSTD_free{kind}"], ctypes.c_void_p(context)).atexit = False
        function = ctypes.cast(library[f"ZSTD_{verb}{kind}"], ctypes.c_void_p)
        self.routine = Routine(function.value or 0, context, LEVEL)


def _routine(verb: str, kind: str) -> Routine | None:
    if _library is None:
        return None
    if not hasattr(_contexts, kind):
        setattr(_contexts, kind, _Context(_library, verb, kind))
    return getattr(_contexts, kind).routine

"""How a chunk's rows become stored bytes. Each codec loads its libraries when it is first used."""

from functools import cache
from typing import Any

from diskreplay.codecs import settings
from diskreplay.codecs.blosc import Blosc
from diskreplay.codecs.codec import Codec
from diskreplay.codecs.delta import Delta
from diskreplay.codecs.depth import Depth
from diskreplay.codecs.h264 import H264Codec
from diskreplay.codecs.jpeg import JpegCodec
from diskreplay.codecs.lossy import LossyCodec
from diskreplay.codecs.raw import Raw
from diskreplay.codecs.zstd import Zstd

RAW, ZSTD, BLOSC = Raw(), Zstd(), Blosc()

_EXACT: dict[object, Codec] = {c.name: c for c in (RAW, ZSTD, BLOSC, Delta(), Depth())}
_EXACT["auto"] = ZSTD


def for_field(compression: settings.Compression) -> Codec:
    """The codec that a field asks for, where there is no data to choose by."""
    return lossy(compression) or _EXACT[compression]


@cache
def lossy(compression: settings.Compression) -> LossyCodec | None:
    chosen = settings.in_full(compression)
    if isinstance(chosen, settings.Jpeg):
        return JpegCodec(chosen)
    return H264Codec(chosen) if isinstance(chosen, settings.H264) else None


def from_json(stored: Any) -> Codec:
    """The inverse of `Codec.to_json`."""
    if isinstance(stored, dict) and stored["name"] == "delta":
        return Delta(stored["reference"])
    if stored == {"name": "depth"}:  # As zarr gives it.
        return Depth()
    if stored == "auto":
        raise ValueError("there is no codec 'auto'")
    return for_field(settings.from_json(stored))

"""How a chunk's rows become stored bytes. Importing this loads neither Numba nor numcodecs."""

from diskreplay.codecs.blosc import Blosc
from diskreplay.codecs.codec import Codec
from diskreplay.codecs.raw import Raw
from diskreplay.codecs.zstd import Zstd

RAW, ZSTD, BLOSC = CODECS = Raw(), Zstd(), Blosc()


def named(name: object) -> Codec:
    """The codec that a commit names."""
    for codec in CODECS:
        if codec.name == name:
            return codec
    raise ValueError(f"there is no codec {name!r:.40}")


def for_field(compression: str | None) -> Codec:
    """The codec that a field asks for, where there is no data to choose by."""
    return ZSTD if compression == "auto" else named(compression)

"""How users name a codec, and which pictures the lossy ones take."""

from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from diskreplay.base import checks
from diskreplay.errors import UsageError

MAX_GROUP = 256
NAMES = "auto", "zstd", "blosc", "delta", "depth", "jpeg", "h264", None


@dataclass(frozen=True)
class Jpeg:
    """A lossy codec that stores each picture as a JPEG, for cameras in online training.

    A field with this codec also takes a ready JPEG as `bytes`, and keeps it as it is.

    Args:
        quality: from 1 to 100. A higher one keeps more detail.

    Raises: `UsageError` if `quality` is out of range.
    """

    name: ClassVar[str] = "jpeg"
    quality: int = 90

    def __post_init__(self) -> None:
        object.__setattr__(self, "quality", _whole("quality", self.quality, 1, 100))


@dataclass(frozen=True)
class H264:
    """A lossy codec that stores pictures as H.264 video, for recordings and datasets.

    Args:
        crf: the constant rate factor, from 1 to 51. A lower one keeps more detail, and adding 6
            about halves the size.
        group: the most frames that depend on one another, from 1 to 256, rounded down to a power of
            two. Longer groups are smaller, and slower to read at random.

    Raises: `UsageError` if either is out of range.
    """

    name: ClassVar[str] = "h264"
    crf: float = 20
    group: int = 8

    def __post_init__(self) -> None:
        crf = checks.number("crf", self.crf, 1, 51)
        object.__setattr__(self, "crf", int(crf) if crf.is_integer() else crf)
        object.__setattr__(self, "group", _whole("group", self.group, 1, MAX_GROUP))


Compression = str | Jpeg | H264 | None

_LOSSY: dict[object, type[Jpeg | H264]] = {kind.name: kind for kind in (Jpeg, H264)}


def checked(compression: Any) -> Compression:
    if isinstance(compression, Jpeg | H264):
        return compression
    return checks.one_of("compression", compression, NAMES)


def in_full(compression: Compression) -> Compression:
    """With a lossy codec's name replaced by its default settings, so that equal ones are equal."""
    return _LOSSY[compression]() if compression in _LOSSY else compression


def is_lossy(compression: Compression) -> bool:
    return isinstance(compression, Jpeg | H264) or compression in _LOSSY


def to_json(compression: Compression) -> Any:
    if isinstance(compression, Jpeg | H264):
        return {"name": compression.name, **asdict(compression)}
    return compression


def from_json(stored: Any) -> Compression:
    if not isinstance(stored, dict):
        return checked(stored)
    return _LOSSY[stored["name"]](**{key: stored[key] for key in stored.keys() - {"name"}})


def is_picture(shape: tuple[Any, ...]) -> bool:
    """Whether a shape is that of one grey or RGB picture, with its channels last or first."""
    has_channels = len(shape) == 3 and (shape[2] in (1, 3) or shape[0] in (1, 3))
    return (len(shape) == 2 or has_channels) and all(shape)


def _whole(name: str, value: Any, least: int, most: int) -> int:
    found = checks.integer(value)
    if found is None or not least <= found <= most:
        raise UsageError(f"{name} must be a whole number from {least} to {most}, not {value!r}")
    return found

"""Each picture as a JPEG file, through libjpeg-turbo."""

from types import ModuleType

from diskreplay.batch import Array
from diskreplay.codecs import settings
from diskreplay.codecs.frames import Frame
from diskreplay.codecs.lossy import LossyCodec, size_of
from diskreplay.errors import UsageError, import_extra

_LONGEST_SIDE = 65_500
_SPACES = {1: "GRAY", 3: "RGB"}


class JpegCodec(LossyCodec):
    usual_ratio = 16

    def __init__(self, chosen: settings.Jpeg) -> None:
        super().__init__(chosen)
        self._quality = chosen.quality

    def require(self, shape: tuple[int, ...]) -> None:
        _library()
        if max(shape) > _LONGEST_SIDE:
            raise UsageError(f"a JPEG's sides have at most {_LONGEST_SIDE} pixels")

    def ready_frame(self, content: bytes, shape: tuple[int, ...]) -> Frame:
        (height, width, channels), found = size_of(shape), shape_of(content)
        if found[:2] != (height, width) or size_of(found)[2] > channels:
            raise ValueError(f"its pictures have shape {shape}, and this JPEG has {found}")
        try:  # At the smallest scale, which still reads every byte.
            _library().decode_jpeg(content, "GRAY", min_height=1, min_width=1)
        except ValueError as error:
            if "extraneous bytes" not in str(error):  # Many webcams leave those, harmlessly.
                raise ValueError(f"this JPEG is damaged ({error})") from None
        return Frame(packet=content)

    def _encode_group(self, pictures: list[Array]) -> list[bytes]:
        space = _SPACES[pictures[0].shape[2]]
        sampling = "420" if space == "RGB" else "Gray"
        encode = _library().encode_jpeg
        return [encode(each, self._quality, space, sampling, fastdct=False) for each in pictures]

    def _decode_group(self, packets: list[bytes], pictures: list[Array | None]) -> bool:
        decode = _library().decode_jpeg
        try:
            for packet, out in zip(packets, pictures, strict=True):
                if out is not None:
                    if shape_of(packet)[:2] != out.shape[:2]:
                        return False
                    decode(packet, _SPACES[out.shape[2]], buffer=out, strict=False)
        except ValueError:
            return False
        return True


def shape_of(content: bytes) -> tuple[int, ...]:
    """The shape of a JPEG's picture, from its header."""
    read_header = _library().decode_jpeg_header
    try:
        height, width, space, _ = read_header(content, strict=False)
    except (ValueError, KeyError) as error:
        raise ValueError(f"these bytes are not a JPEG ({error})") from None
    if space not in ("Gray", "YCbCr", "RGB"):
        raise ValueError(f"this JPEG is {space}, not grey or RGB")
    return (height, width) if space == "Gray" else (height, width, 3)


def _library() -> ModuleType:
    return import_extra("simplejpeg", "video")

"""Pictures as short, closed groups of H.264 packets, through PyAV. There is no container."""

import re
import threading
from fractions import Fraction
from types import ModuleType
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.codecs import settings
from diskreplay.codecs.lossy import LossyCodec
from diskreplay.errors import UsageError, import_extra
from diskreplay.kernels import yuv

_LONGEST_SIDE = 8192
_FRAME_RATE = 30  # It scales what a `crf` means, and has nothing to do with the steps' own rate.
# Without `fastdecode`, which leaves out CABAC and deblocking, reads take over twice as long.
_OPTIONS = {"preset": "veryfast", "tune": "fastdecode"}
# Without `cpu-independent`, the bytes depend on the CPU, and with AVX-512 even differ between runs.
_X264_PARAMS = "bframes=0:scenecut=0:cpu-independent=1"
# The encoder's 600 bytes about itself, which it would repeat in every group.
_SIGNATURE = re.compile(rb"\x00\x00\x01\x06\x05.*?(?=\x00\x00\x01)", re.DOTALL)

_decoders = threading.local()


class H264Codec(LossyCodec):
    usual_ratio = 64

    def __init__(self, chosen: settings.H264) -> None:
        super().__init__(chosen)
        self.group, self._crf = 1 << (chosen.group.bit_length() - 1), chosen.crf

    def require(self, shape: tuple[int, ...]) -> None:
        if "libx264" not in _library().codecs_available:
            raise UsageError("this build of PyAV has no libx264 to encode with; its wheels have")
        if max(shape) > _LONGEST_SIDE:
            raise UsageError(f"an H.264 picture's sides have at most {_LONGEST_SIDE} pixels")

    def _encode_group(self, pictures: list[Array]) -> list[bytes]:
        av, packets = _library(), []
        encoder = av.CodecContext.create("libx264", "w")
        encoder.height, encoder.width = _even(pictures[0].shape)
        encoder.pix_fmt, encoder.thread_count, encoder.gop_size = "yuv420p", 1, settings.MAX_GROUP
        encoder.time_base, encoder.framerate = Fraction(1, _FRAME_RATE), Fraction(_FRAME_RATE)
        encoder.options = _OPTIONS | {"crf": str(self._crf), "x264-params": _X264_PARAMS}
        for number, picture in enumerate(pictures):
            # Before PyAV 18, `from_numpy_buffer` can crash on an odd size.
            frame = av.VideoFrame.from_ndarray(_planes_of(picture), "yuv420p")
            frame.pts = number
            packets += encoder.encode(frame)
        first, *rest = map(bytes, [*packets, *encoder.encode(None)])
        return [_SIGNATURE.sub(b"", first, count=1), *rest]

    def _decode_group(self, packets: list[bytes], pictures: list[Array | None]) -> bool:
        av, last = _library(), pictures[-1]
        assert last is not None
        size = _even(last.shape)
        idle = vars(_decoders)
        decoder = idle.pop(str(size), None) or _new_decoder(size)  # One that fails is not put back.
        try:
            for number, (packet, out) in enumerate(zip(packets, pictures, strict=True)):
                (frame,) = decoder.decode(_padded_packet(av, packet))
                is_whole = not frame.is_corrupt and (number > 0 or frame.key_frame)
                if not is_whole or (frame.height, frame.width) != size:
                    return False
                if out is not None:
                    _fill(out, frame)
        except (av.FFmpegError, ValueError):
            return False
        idle[str(size)] = decoder
        return True


def _library() -> ModuleType:
    return import_extra("av", "video")


def _even(shape: tuple[int, ...]) -> tuple[int, int]:
    return shape[0] + shape[0] % 2, shape[1] + shape[1] % 2


def _new_decoder(size: tuple[int, int]) -> Any:
    """It gives each picture as soon as it has the packet, and refuses to guess at damage."""
    decoder = _library().CodecContext.create("h264", "r")
    decoder.thread_count, most = 1, (size[0] + 64) * (size[1] + 64)
    decoder.options = {"flags": "+low_delay", "err_detect": "explode", "max_pixels": str(most)}
    return decoder


def _padded_packet(av: ModuleType, content: bytes) -> Any:
    """The decoder reads past a packet's end, so it needs one that FFmpeg has allocated."""
    packet = av.Packet(len(content))
    packet.update(content)
    return packet


def _planes_of(picture: Array) -> Array:
    """The three planes, end to end. A grey picture is its own luma, with no change of range."""
    height, width = _even(picture.shape)
    if (height, width) != picture.shape[:2]:
        extra = (0, height - len(picture)), (0, width - picture.shape[1]), (0, 0)
        picture = np.pad(picture, extra, "edge")
    planes = np.empty((height * 3 // 2, width), np.uint8)
    y, (u, v) = planes[:height], planes[height:].reshape(2, height // 2, width // 2)
    if picture.shape[2] == 1:
        y[:], planes[height:] = picture[:, :, 0], 128
    else:
        yuv.from_rgb(np.ascontiguousarray(picture), y, u, v)
    return planes


def _fill(out: Array, frame: Any) -> None:
    if frame.format.name != "yuv420p":
        raise ValueError("the picture is in another format")
    y, u, v = (np.frombuffer(p, np.uint8).reshape(-1, p.line_size) for p in frame.planes)
    height, width, channels = out.shape
    if channels == 1:
        out[:, :, 0] = y[:height, :width]
        return
    rgb = np.empty((height, width + 1, 3), np.uint8) if width % 2 else out
    yuv.to_rgb(y, u, v, rgb)
    if rgb is not out:
        out[:] = rgb[:, :width]

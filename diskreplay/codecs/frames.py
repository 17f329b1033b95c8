"""Pictures of lossy fields as objects, so that their packets can move without being decoded.

A column of such a field is an array of `Frame`s, with None for a blank picture.
"""

import struct
import threading
from collections.abc import Callable, Iterable

import numpy as np

from diskreplay.batch import Array
from diskreplay.codecs.settings import MAX_GROUP

_COUNTS = struct.Struct("<II")  # Rows, and packets.
_PACKET = np.dtype([("size", "<u4"), ("previous", "<i4"), ("phase", "u1")])


class Frame:
    """One picture: its pixels until it is encoded, and its packet from then on.

    Attributes:
        previous: the frame that must be decoded just before it, if any.
        phase: its step's number in its episode, modulo `MAX_GROUP`. Groups begin at multiples of
            their length, so a frame in a row of the same phase shares a chunk with its group.
        group: those that it will be encoded with, until it has been.
    """

    __slots__ = "group", "packet", "phase", "pixels", "previous"

    def __init__(
        self,
        pixels: Array | None = None,
        packet: bytes = b"",
        previous: "Frame | None" = None,
        phase: int = 0,
    ) -> None:
        self.pixels, self.packet, self.previous, self.phase = pixels, packet, previous, phase
        self.group: Group | None = None

    def settle(self) -> None:
        """Have its packet, unless its group may still grow."""
        if (group := self.group) and not group.is_open:
            group.encode()

    def chain(self) -> list["Frame"]:
        """The frames to decode for this one, in order."""
        frames = [self]
        while previous := frames[-1].previous:
            frames.append(previous)
        return frames[::-1]


class Group:
    """Frames that are encoded together, once, by whichever thread needs them first."""

    def __init__(
        self, encode: Callable[[list[Array]], list[bytes]], on_close: Callable[["Group"], None]
    ) -> None:
        self.frames: list[Frame] = []
        self.is_open = True
        self.raw_bytes = self.stored_bytes = 0
        self._encode, self._on_close, self._turn = encode, on_close, threading.Lock()

    def add(self, pixels: Array, phase: int) -> Frame:
        """`pixels` must be ours to keep."""
        frame = Frame(pixels, b"", self.frames[-1] if self.frames else None, phase)
        frame.group = self
        self.frames.append(frame)
        self.raw_bytes += pixels.nbytes
        return frame

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._on_close(self)

    def encode(self) -> None:
        with self._turn:
            if self.frames:
                packets = self._encode([f.pixels for f in self.frames if f.pixels is not None])
                for frame, packet in zip(self.frames, packets, strict=True):
                    frame.packet, frame.pixels, frame.group = packet, None, None
                self.frames, self.stored_bytes = [], sum(map(len, packets))


def copy_pixels(column: Array, room: Array | None = None) -> None:
    """Put copies, in `room` if given, in place of the frames that have a caller's pixels."""
    for row, frame in enumerate(column):
        if frame and (pixels := frame.pixels) is not None:
            own = np.empty(pixels.shape, pixels.dtype) if room is None else room[row]
            own[...] = pixels
            column[row] = Frame(own)


def close_groups(frames: Iterable[Frame | None]) -> None:
    """Fix what these frames' packets will be. The store's lock must be held."""
    for frame in frames:
        if frame and (group := frame.group):
            group.close()


def pack(frames: Iterable[Frame | None]) -> bytes:
    """Frames of closed groups, with every packet that they need, each once."""
    numbers: dict[int, int] = {id(None): -1}
    packets: dict[tuple[int, bytes], tuple[int, int]] = {}
    rows = []
    for frame in frames:
        if frame and id(frame) not in numbers:
            frame.settle()
            for each in frame.chain():
                # By content, as a group that two commits or two segments held comes in two copies.
                key = numbers[id(each.previous)], each.packet
                numbers[id(each)] = packets.setdefault(key, (len(packets), each.phase))[0]
        rows.append(numbers[id(frame)])
    table = [(len(packet), previous, phase) for (previous, packet), (_, phase) in packets.items()]
    head = _COUNTS.pack(len(rows), len(table)), np.array(rows, "<i4"), np.array(table, _PACKET)
    return b"".join([*map(bytes, head), *(packet for _, packet in packets)])


def packed_size(start: bytes | memoryview) -> int:
    """The size that packed frames claim. Raises `ValueError` if there are too few bytes to say."""
    _, table, body = _tables(start)
    return body + int(table["size"].sum(dtype=np.int64))


def unpack(packed: bytes, count: int) -> Array:
    """The inverse of `pack`. Raises `ValueError` unless these are `count` frames."""
    rows, table, at = _tables(packed)
    frames: list[Frame] = []
    depths = {-1: 0}
    for size, previous, phase in table.tolist():
        if not size or depths.get(previous, MAX_GROUP) == MAX_GROUP:
            raise ValueError("a packet is empty, or follows none that it may")
        depths[len(frames)] = depths[previous] + 1
        before = frames[previous] if previous >= 0 else None
        frames.append(Frame(None, packed[at : at + size], before, phase))
        at += size
    if at != len(packed) or len(rows) != count or not depths.keys() >= set(rows.tolist()):
        raise ValueError("the packets do not match their table")
    return np.array([*frames, None], object)[rows]


def _tables(packed: bytes | memoryview) -> tuple[Array, Array, int]:
    """Each row's packet, the packets' entries, and where their bytes begin."""
    row_count, packet_count = np.frombuffer(packed, "<u4", 2).tolist()
    rows = np.frombuffer(packed, "<i4", row_count, _COUNTS.size)
    table = np.frombuffer(packed, _PACKET, packet_count, _COUNTS.size + rows.nbytes)
    return rows, table, _COUNTS.size + rows.nbytes + table.nbytes

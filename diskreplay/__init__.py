"""A persistent, compressed, crash-safe replay buffer for reinforcement learning."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from diskreplay.base import forks as _forks  # noqa: F401
from diskreplay.errors import (
    CorruptionError,
    Error,
    LockedError,
    NotEnoughData,
    SchemaError,
    StorageError,
    UsageError,
)

if _TYPE_CHECKING:
    from diskreplay.batch import Batch, Episode
    from diskreplay.buffer import Buffer, open
    from diskreplay.codecs.settings import H264, Jpeg
    from diskreplay.multi.many import Many, open_many
    from diskreplay.multi.mix import Mix, mix
    from diskreplay.options import Epochs, Fifo, Prioritized, RateLimit, Reservoir, Sampler, Uniform
    from diskreplay.reading.episodes import Episodes
    from diskreplay.schema.field import Field
    from diskreplay.server.client import Client, connect
    from diskreplay.server.server import Server
    from diskreplay.view import View

__version__ = "3.0.0"

__all__ = [
    "H264",
    "Batch",
    "Buffer",
    "Client",
    "CorruptionError",
    "Episode",
    "Episodes",
    "Epochs",
    "Error",
    "Field",
    "Fifo",
    "Jpeg",
    "LockedError",
    "Many",
    "Mix",
    "NotEnoughData",
    "Prioritized",
    "RateLimit",
    "Reservoir",
    "Sampler",
    "SchemaError",
    "Server",
    "StorageError",
    "Uniform",
    "UsageError",
    "View",
    "connect",
    "mix",
    "open",
    "open_many",
]

# Loaded on first use, so that the command line starts without NumPy.
_HOMES = {
    "Batch": "batch",
    "Buffer": "buffer",
    "Client": "server.client",
    "Episode": "batch",
    "Episodes": "reading.episodes",
    "Epochs": "options",
    "Field": "schema.field",
    "Fifo": "options",
    "H264": "codecs.settings",
    "Jpeg": "codecs.settings",
    "Many": "multi.many",
    "Mix": "multi.mix",
    "Prioritized": "options",
    "RateLimit": "options",
    "Reservoir": "options",
    "Sampler": "options",
    "Server": "server.server",
    "Uniform": "options",
    "View": "view",
    "connect": "server.client",
    "mix": "multi.mix",
    "open": "buffer",
    "open_many": "multi.many",
}

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'diskreplay' has no attribute {name!r}")
        globals()[name] = getattr(_import_module(f"diskreplay.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return list(__all__)

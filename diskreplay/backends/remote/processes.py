"""Telling whether the process that holds a lease has died on this machine."""

import hashlib
import os
import socket
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Process(NamedTuple):
    """`realm` is the same for processes whose ids mean the same. `born` tells reused ids apart."""

    host: str
    pid: int
    realm: str
    born: str

    @classmethod
    def this(cls) -> "Process":
        return cls(socket.gethostname(), os.getpid(), _realm(), _status(os.getpid())[1])

    def is_known_dead(self) -> bool:
        if self.realm != _realm() or self.pid <= 0:
            return False
        try:
            os.kill(self.pid, 0)
        except ProcessLookupError:
            return True
        except (OSError, OverflowError):
            return False
        state, born = _status(self.pid)
        return state == "Z" or bool(born and self.born and born != self.born)

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"


def _realm() -> str:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        machine = boot + os.readlink("/proc/self/ns/pid")
    except OSError:
        machine = str(uuid.getnode())
    return hashlib.sha256(f"{socket.gethostname()} {machine}".encode()).hexdigest()[:32]


def _status(pid: int) -> tuple[str, str]:
    """A process's state and start time, where the system shows them."""
    with suppress(OSError, IndexError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
        return fields[0], fields[19]
    return "", ""

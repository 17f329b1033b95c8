"""Who is at the other end of a connection on loopback."""

import os
import socket
import sys
from contextlib import suppress

Address = tuple[str, int]

# Linux lists every socket with its user. An IPv6 socket can reach us too, by a mapped address.
_TABLES = {"/proc/net/tcp": b"", "/proc/net/tcp6": bytes(10) + b"\xff\xff"}
_USER = 7
_LOOKS = 3  # A listing may skip a line if other sockets close while it is read.


def is_stranger(peer: Address, own: Address) -> bool:
    """Whether the system says that the peer is another user than ours or root.

    It does not list a peer outside its own kernel, such as a Windows browser beside WSL.
    """
    users = (_user_of(peer, own) for _ in range(_LOOKS))
    return next((user not in (os.geteuid(), 0) for user in users if user is not None), False)


def _user_of(peer: Address, own: Address) -> int | None:
    for table, prefix in _TABLES.items():
        ends = " ".join(_as_listed(prefix, address) for address in (peer, own))
        with suppress(OSError), open(table) as lines:
            for line in lines:
                if ends in line:
                    return int(line.split()[_USER])
    return None


def _as_listed(prefix: bytes, address: Address) -> str:
    host = prefix + socket.inet_aton(address[0])
    words = (int.from_bytes(host[at : at + 4], sys.byteorder) for at in range(0, len(host), 4))
    return "".join(f"{word:08X}" for word in words) + f":{address[1]:04X}"

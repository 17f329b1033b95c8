"""Memory for batches. Fresh pages cost a fault each, so large blocks are used again."""

from collections import deque

import numpy as np

from diskreplay.batch import Array

_LEAST_BYTES = 2**18
_MOST_BYTES = 2**24
_spare: deque[Array] = deque(maxlen=4)


class _Loan:
    """The base of every array over a block. When the last of them is gone, the block is spare."""

    def __init__(self, block: Array) -> None:
        self._block, self._home = block, _spare
        self.__array_interface__ = block.__array_interface__

    def __del__(self) -> None:
        self._home.append(self._block)


def empty_bytes(size: int) -> Array:
    if not _LEAST_BYTES <= size <= _MOST_BYTES:
        return np.empty(size, np.uint8)
    for _ in range(len(_spare)):
        try:
            block = _spare.popleft()
        except IndexError:  # Another thread was quicker.
            break
        if len(block) == size:
            return np.asarray(_Loan(block))
        _spare.append(block)
    return np.asarray(_Loan(np.empty(size, np.uint8)))

"""Bytes drawn as black and white squares, which can be read back after any lossy codec."""

import numpy as np

SIDE = 8


def draw(values):
    """`[..., n]` bytes as `[..., 8 * n, 64]` grey pictures."""
    bits = np.unpackbits(np.asarray(values, np.uint8)[..., None], axis=-1)
    return (bits * np.uint8(255)).repeat(SIDE, -2).repeat(SIDE, -1)


def read(pictures):
    *batch, height, _ = np.shape(pictures)
    squares = np.reshape(pictures, (*batch, height // SIDE, SIDE, 8, SIDE)).mean((-3, -1))
    assert ((squares < 32) | (squares > 223)).all(), "a square is neither black nor white"
    return np.packbits(squares > 127, axis=-1)[..., 0]

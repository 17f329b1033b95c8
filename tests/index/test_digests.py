"""Digests are stored, so their values never change."""

import hashlib

import numpy as np
import pytest

from diskreplay.index.digests import digest_rows
from diskreplay.schema.casts import object_column

WORD = 2**64


def scramble(x):
    """SplitMix64's finaliser."""
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % WORD
    x = (x ^ x >> 27) * 0x94D049BB133111EB % WORD
    return x ^ x >> 31


def digest(*parts):
    result = 0
    for part in parts:
        whole = len(part) // 8 * 8
        words = [int.from_bytes(part[at : at + 8], "little") for at in range(0, whole, 8)]
        words.append(int.from_bytes(part[whole:], "big"))
        salts = [scramble(result) + (n + 1) * 0x9E3779B97F4A7C15 for n in range(len(words))]
        result = sum(scramble(w ^ s % WORD) for w, s in zip(words, salts, strict=True)) % WORD
    return result


@pytest.mark.parametrize("width", [0, 1, 7, 8, 9, 16, 43])
def test_a_digest_is_that_of_the_rows_bytes_column_after_column(width):
    random = np.random.default_rng(width)
    columns = [random.integers(256, size=(5, width), dtype=np.uint8), random.random((3, 5)).T]
    expected = [digest(*(each.tobytes() for each in row)) for row in zip(*columns, strict=True)]
    assert digest_rows(columns, 5).tolist() == expected


def test_text_and_ragged_values_are_hashed_first():
    column = object_column(["", "é", np.int16([1, 2])])
    hashes = [hashlib.blake2b(b, digest_size=8).digest() for b in (b"", b"\xc3\xa9", b"\1\0\2\0")]
    assert digest_rows([column], 3).tolist() == list(map(digest, hashes))


def test_any_flipped_bit_or_swapped_words_change_the_digest():
    row = np.arange(19, dtype=np.uint8)
    flipped = row ^ np.packbits(np.eye(19 * 8, dtype=bool), axis=1)
    rows = np.vstack([row, flipped, row[np.r_[8:16, 0:8, 16:19]]])
    assert len(set(digest_rows([rows], len(rows)).tolist())) == len(rows)

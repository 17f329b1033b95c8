"""Stores whose steps say where they came from."""

import numpy as np
from scipy.stats import chisquare

import diskreplay as dr
from tests.support import episode


def fill(url, start, lengths, **options):
    """Episodes of these lengths, whose `action` counts up from `start`."""
    with dr.open(url, **options) as buffer:
        for length in lengths:
            buffer.extend(episode(start, length))
            start += length
    return url


def assert_drawn_in_proportion(drawn, masses):
    values, counts = np.unique(drawn, return_counts=True)
    assert values.tolist() == sorted(masses)
    expected = np.array([masses[value] for value in values], float)
    assert chisquare(counts, expected * counts.sum() / expected.sum()).pvalue > 1e-3

"""Pictures that move as a camera's do, and how near a stored one is to its original."""

import numpy as np


def scene(count, shape=(48, 64, 3), start=0):
    """Smooth waves that drift, so that each frame is far from its neighbours."""
    first = len(shape) == 3 and shape[2] not in (1, 3)
    height, width, channels = (*shape[1:], shape[0]) if first else (*shape, 1)[:3]
    t, y, x, c = np.ogrid[start : start + count, :height, :width, :channels]
    waves = 128 + 50 * np.sin(x / 9 + t * 0.7 + c) + 50 * np.cos(y / 7 - t * 0.31 + 2 * c)
    pictures = waves.astype(np.uint8)
    return (pictures.transpose(0, 3, 1, 2) if first else pictures).reshape(count, *shape)


def take(count, start=0, shape=(48, 64, 3), ends=True):
    """One episode, or the start of one."""
    frames, ticks = scene(count + 1, shape, start), np.arange(start, start + count)
    terminated = (ticks == ticks[-1]) & ends
    return {"obs": frames[:-1], "next_obs": frames[1:], "tick": ticks, "terminated": terminated}


def worst_psnr(found, original):
    errors = (np.asarray(found, float) - original).reshape(len(original), -1) ** 2
    return 10 * np.log10(255**2 / max(errors.mean(1).max(), 1e-9))


def assert_like(found, original):
    assert found.shape == original.shape
    assert found.dtype == np.uint8
    assert worst_psnr(found, original) > 29  # The next frame gives about 19 dB.

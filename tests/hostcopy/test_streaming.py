"""Stores that bypass the cache write whole lines, so every alignment has its own ends."""

import numpy as np
import pytest
from machine import overridden

import offload
from offload.hostcopy.tuning import HOST_TUNING


@pytest.fixture(autouse=True)
def everything_is_streamed():
    with overridden(HOST_TUNING, streaming_bytes=0, small_bytes=0):
        yield


@pytest.mark.parametrize("width", range(1, 66))
def test_fills_of_every_width_and_alignment(width):
    pattern, count = np.arange(1, width + 1, dtype="u1"), 64 + 1100 // width
    for start in range(64):
        ours, expected = np.zeros((2, 3, 64 + count * width + 7), "u1")
        offload.fill(ours[:, start : start + count * width].reshape(3, count, width), pattern)
        expected[:, start : start + count * width] = np.tile(pattern, count)
        assert np.array_equal(ours, expected)


@pytest.mark.parametrize("width", [256, 257, 319, 1000])
def test_rows_at_every_alignment(width):
    src = np.random.default_rng(0).integers(1, 256, (64, width), "u1")
    ours = np.zeros((64, width + 65 - width % 64), "u1")  # each row starts one byte further into its line
    offload.copy(ours[:, :width], src)
    assert np.array_equal(ours[:, :width], src)
    assert not ours[:, width:].any()

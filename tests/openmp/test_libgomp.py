"""The same random calls to the system's libgomp, on the host, and to us, on every device."""

import functools

import numpy as np
import pytest
from blocks import Mirrored
from machine import DEVICES
from runtimes import needs_libgomp

import offload

pytestmark = needs_libgomp
_runtime = functools.cache(lambda: offload.testing.Runtime("libgomp.so.1"))


def libgomp(routine, *arguments):
    """GCC 12 knows the host only as `omp_get_initial_device()`."""
    return getattr(_runtime(), routine)(*arguments, *[_runtime().omp_get_initial_device()] * 2)


def random_call(rng):
    """The arguments after the pointers, and the bytes that they reach. Rows may spill, and volumes be 0."""
    rank, size = int(rng.integers(1, 7)), int(rng.choice([1, 2, 3, 4, 8, 20]))
    volume = rng.integers(rng.random() < 0.9, 5, rank)
    offsets, dimensions = rng.integers(0, 3, (2, rank)), volume + rng.integers(0, 4, (2, rank))
    strides = np.cumprod(np.c_[[size, size], dimensions[:, :0:-1]], axis=1)[:, ::-1]
    dimensions[:, 0] = rng.choice([0, 1, 2**40], 2)
    reach = ((offsets + np.maximum(volume - 1, 0)) * strides).sum(axis=1) + size
    return (size, rank, volume.tolist(), *offsets.tolist(), *dimensions.tolist()), reach.tolist()


@pytest.mark.parametrize("src_place", DEVICES)
@pytest.mark.parametrize("dst_place", DEVICES)
def test_random_calls_agree(dst_place, src_place):
    rng, devices = (
        np.random.default_rng(list((dst_place + src_place).encode())),
        (DEVICES[dst_place], DEVICES[src_place]),
    )
    for _ in range(400 if devices == (-1, -1) else 25):
        arguments, reach = random_call(rng)
        dst, src = Mirrored(dst_place, reach[0] + 8, rng), Mirrored(src_place, reach[1], rng)
        ours, theirs = (dst.address, src.address), (dst.expected.ctypes.data, src.expected.ctypes.data)
        assert libgomp("omp_target_memcpy_rect", *theirs, *arguments) == 0
        assert offload.omp_target_memcpy_rect(*ours, *arguments, *devices) == 0, offload.last_error()
        dst.check()

        length = int(rng.integers(min(reach) + 1))
        flat = length, *(int(rng.integers(each - length + 1)) for each in reach)
        assert (
            libgomp("omp_target_memcpy", *theirs, *flat)
            == offload.omp_target_memcpy(*ours, *flat, *devices)
            == 0
        )
        dst.check()


@pytest.mark.parametrize("position", range(5))
def test_both_refuse_sizes_that_overflow(position):
    dst, src = Mirrored("host", 64), Mirrored("host", 65)
    lists = [[1, 2], [0, 0], [0, 0], [2, 4], [2, 4]]
    lists[position][1] = 2**62
    arguments = dst.address, src.address, 8, 2, *lists
    assert (
        offload.omp_target_memcpy_rect(*arguments, -1, -1)
        == libgomp("omp_target_memcpy_rect", *arguments)
        != 0
    )
    dst.check()

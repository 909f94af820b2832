"""Random views, and arrays that NumPy mirrors, so that every byte of both can be compared."""

import math

import numpy as np
from machine import PLACES

import offload


class Mirrored:
    """Random bytes in one of the PLACES, and the same bytes in a NumPy array."""

    def __init__(self, place, nbytes, rng=None):
        self.expected = (rng or np.random.default_rng(nbytes)).integers(0, 256, nbytes, np.uint8)
        self.actual = offload.empty(nbytes, np.uint8, **PLACES[place])
        offload.copy(self.actual, self.expected)

    @property
    def address(self):
        return self.actual.ctypes.data if isinstance(self.actual, np.ndarray) else self.actual.ptr

    def views(self, shape, dtype, offset=0, strides=None):
        """The same view of both, the actual one first."""
        expected = np.ndarray(shape, dtype, self.expected, offset, strides)
        if isinstance(self.actual, np.ndarray):
            return np.ndarray(shape, dtype, self.actual, offset, strides), expected
        options = {"strides": expected.strides, "device": self.actual.device, "owner": self.actual}
        return offload.from_pointer(self.address + offset, shape, dtype, **options), expected

    def check(self):
        np.testing.assert_array_equal(offload.to_host(self.actual), self.expected)


def mirrored_array(place, shape, dtype):
    """A dense array's memory, the array, and its mirror."""
    memory = Mirrored(place, math.prod(shape) * np.dtype(dtype).itemsize)
    return memory, *memory.views(shape, dtype)


def random_shape(rng, items):
    rank = rng.integers(0, 6)
    shares = rng.dirichlet(np.ones(rank)) if rank else []
    return tuple(max(1, round(rng.integers(1, items) ** share)) for share in shares)


def random_layout(rng, shape, itemsize, may_broadcast=False):
    """Bytes needed, offset and strides of a window with steps, reversals, any axis order and alignment."""
    offset = int(rng.choice([0, 0, 16, itemsize, rng.integers(0, 32)]))
    strides, size = [0] * len(shape), itemsize + (rng.integers(1, 4) if rng.random() < 0.1 else 0)
    for axis in rng.permutation(len(shape)) if rng.random() < 0.4 else reversed(range(len(shape))):
        step = int(rng.choice([1, 1, 1, 1, 1, 2, -1, -3, *[0] * may_broadcast]))
        strides[axis] = int(step * size)
        offset += max(0, -strides[axis] * (shape[axis] - 1))
        size *= max(1, shape[axis] * abs(step) + int(rng.choice([0, 0, 1, 4])))
    last = offset + sum(max(0, stride * (length - 1)) for stride, length in zip(strides, shape, strict=True))
    return last + itemsize + int(rng.choice([0, 9])), offset, tuple(strides)


def random_views(rng, place, shape, dtype, may_broadcast=False):
    """The memory, a random view of it, and the view's mirror."""
    nbytes, offset, strides = random_layout(rng, shape, np.dtype(dtype).itemsize, may_broadcast)
    memory = Mirrored(place, nbytes, rng)
    return memory, *memory.views(shape, dtype, offset, strides)


def random_dtype(rng):
    return np.dtype(f"V{rng.choice([1, 1, 2, 3, 4, 4, 8, 12, 16, 40])}")


def check_random_copies(seed, dst_place, src_place, count, items):
    rng = np.random.default_rng(seed)
    for _ in range(count):
        shape, dtype = random_shape(rng, items), random_dtype(rng)
        dst_memory, dst, expected_dst = random_views(rng, dst_place, shape, dtype)
        src_memory, src, expected_src = random_views(rng, src_place, shape, dtype, may_broadcast=True)
        offload.copy(dst, src)
        expected_dst[...] = expected_src
        try:
            dst_memory.check()
            src_memory.check()
        except AssertionError as error:
            error.add_note(str(offload.explain(dst, src)))
            raise

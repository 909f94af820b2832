"""Random views, and memory that NumPy mirrors, so that every byte of both can be compared."""

import math
from typing import Any

import numpy as np
import numpy.typing as npt

from ..arrays.copying import copy
from ..arrays.creation import empty, from_pointer
from ..arrays.duplicates import to_host
from ..arrays.explanation import explain

Place = dict[str, Any]  # arguments to `empty`
Shape = tuple[int, ...]
Rng = np.random.Generator


def require_equal(actual: npt.NDArray[np.uint8], expected: npt.NDArray[np.uint8], what: str) -> None:
    wrong = np.flatnonzero(actual != expected)
    if len(wrong):
        first = f"byte {wrong[0]} is {actual[wrong[0]]}, not {expected[wrong[0]]}"
        raise AssertionError(f"{what}: {len(wrong)} of {len(actual)} bytes are wrong; {first}")


class Mirrored:
    """Random bytes in some place, and the same bytes in a NumPy array."""

    def __init__(self, place: Place, nbytes: int, rng: Rng | None = None) -> None:
        self.expected = (rng or np.random.default_rng(nbytes)).integers(0, 256, nbytes, np.uint8)
        self.actual = empty(nbytes, np.uint8, **place)
        copy(self.actual, self.expected)

    @property
    def address(self) -> int:
        return int(self.actual.ctypes.data if isinstance(self.actual, np.ndarray) else self.actual.ptr)

    def views(
        self, shape: Any, dtype: npt.DTypeLike, offset: int = 0, strides: Shape | None = None
    ) -> tuple[Any, Any]:
        """The same view of both, the actual one first."""
        expected = np.ndarray(shape, dtype, self.expected, offset, strides)
        if isinstance(self.actual, np.ndarray):
            return np.ndarray(shape, dtype, self.actual, offset, strides), expected
        options = {"strides": expected.strides, "device": self.actual.device, "owner": self.actual}
        return from_pointer(self.address + offset, shape, dtype, **options), expected

    def check(self) -> None:
        require_equal(to_host(self.actual), self.expected, "the allocation")


def random_shape(rng: Rng, items: int) -> Shape:
    rank = rng.integers(0, 6)
    shares = rng.dirichlet(np.ones(rank)).tolist() if rank else []
    return tuple(max(1, round(rng.integers(1, items) ** share)) for share in shares)


def random_dtype(rng: Rng) -> np.dtype[Any]:
    return np.dtype(f"V{rng.choice([1, 1, 2, 3, 4, 4, 8, 12, 16, 40])}")


def random_layout(
    rng: Rng, shape: Shape, itemsize: int, may_broadcast: bool = False
) -> tuple[int, int, Shape]:
    """Bytes needed, offset and strides of a window with steps, reversals, any axis order and alignment."""
    offset = int(rng.choice([0, 0, 16, itemsize, int(rng.integers(0, 32))]))
    strides, size = [0] * len(shape), itemsize + (int(rng.integers(1, 4)) if rng.random() < 0.1 else 0)
    for axis in rng.permutation(len(shape)) if rng.random() < 0.4 else reversed(range(len(shape))):
        step = int(rng.choice([1, 1, 1, 1, 1, 2, -1, -3, *[0] * may_broadcast]))
        strides[axis] = step * size
        offset += max(0, -strides[axis] * (shape[axis] - 1))
        size *= max(1, shape[axis] * abs(step) + int(rng.choice([0, 0, 1, 4])))
    last = offset + sum(max(0, stride * (length - 1)) for stride, length in zip(strides, shape, strict=True))
    return last + itemsize + int(rng.choice([0, 9])), offset, tuple(strides)


def random_views(
    rng: Rng, place: Place, shape: Shape, dtype: npt.DTypeLike, may_broadcast: bool = False
) -> tuple[Mirrored, Any, Any]:
    """The memory, a random view of it, and the view's mirror."""
    nbytes, offset, strides = random_layout(rng, shape, np.dtype(dtype).itemsize, may_broadcast)
    memory = Mirrored(place, nbytes, rng)
    return memory, *memory.views(shape, dtype, offset, strides)


def mirrored_array(place: Place, shape: Shape, dtype: npt.DTypeLike) -> tuple[Mirrored, Any, Any]:
    """A dense array's memory, the array, and its mirror."""
    memory = Mirrored(place, math.prod(shape) * np.dtype(dtype).itemsize)
    return memory, *memory.views(shape, dtype)


def check_random_copies(seed: int, dst_place: Place, src_place: Place, count: int, items: int) -> None:
    rng = np.random.default_rng(seed)
    for _ in range(count):
        shape, dtype = random_shape(rng, items), random_dtype(rng)
        dst_memory, dst, expected_dst = random_views(rng, dst_place, shape, dtype)
        src_memory, src, expected_src = random_views(rng, src_place, shape, dtype, may_broadcast=True)
        copy(dst, src)
        expected_dst[...] = expected_src
        try:
            dst_memory.check()
            src_memory.check()
        except AssertionError as error:
            raise AssertionError(f"{error}, after a copy of {explain(dst, src)}") from None

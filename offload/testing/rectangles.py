"""The geometry of a call of `omp_target_memcpy_rect`: given, random, or a smaller form of one that failed."""

import math
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Sizes = tuple[int, ...]
_ELEMENT_SIZES = (1, 2, 3, 4, 5, 7, 8, 12, 13, 24)
_MOST_ROWS = 48  # some runtimes, and all plugins in plain Python, take a call for each


class Side(NamedTuple):
    """Where the block lies in one of the two arrays, in bytes."""

    start: int
    strides: Sizes
    stop: int  # one past the block's last byte
    nbytes: int  # of the whole array, or up to `stop` if the block reaches beyond its dimensions


class Rectangle(NamedTuple):
    """The routine's arguments. One of rank 1, in bytes, also describes a flat copy or a memset."""

    element_size: int
    volume: Sizes
    dst_offsets: Sizes
    src_offsets: Sizes
    dst_dimensions: Sizes
    src_dimensions: Sizes

    @property
    def dst(self) -> Side:
        return self._side(self.dst_offsets, self.dst_dimensions)

    @property
    def src(self) -> Side:
        return self._side(self.src_offsets, self.src_dimensions)

    @property
    def outer_axes(self) -> list[int]:
        """Those along which the block has more than one row."""
        return [axis for axis, length in enumerate(self.volume[:-1]) if length != 1]

    def _side(self, offsets: Sizes, dimensions: Sizes) -> Side:
        size = self.element_size
        strides = tuple(size * math.prod(dimensions[axis + 1 :]) for axis in range(len(dimensions)))
        start = sum(offset * stride for offset, stride in zip(offsets, strides, strict=True))
        reach = sum(max(length - 1, 0) * stride for length, stride in zip(self.volume, strides, strict=True))
        stop = start + reach + size * all(self.volume)
        return Side(start, strides, stop, max(stop, size * math.prod(dimensions)))

    def smaller(self) -> Iterator["Rectangle"]:
        """Valid rectangles with an axis less or one number lower, the boldest first."""
        volume, dst_offsets, src_offsets, dst_dimensions, src_dimensions = self[1:]
        margins = [
            [dimension - offset - length for dimension, offset, length in zip(*side, volume, strict=True)]
            for side in ((dst_dimensions, dst_offsets), (src_dimensions, src_offsets))
        ]
        lists = [list(volume), list(dst_offsets), list(src_offsets), *margins]
        for axis in range(len(volume) if len(volume) > 1 else 0):
            yield rectangle(*(each[:axis] + each[axis + 1 :] for each in lists), size=self.element_size)
        for size in _lower(self.element_size, 1):
            yield rectangle(*lists, size=size)
        for numbers in lists:
            for axis, number in enumerate(numbers):
                for lower in _lower(number, 1 if numbers is lists[0] else 0):
                    numbers[axis] = lower
                    yield rectangle(*lists, size=self.element_size)
                numbers[axis] = number


def _lower(number: int, lowest: int) -> Iterator[int]:
    """From the lowest up, in steps that halve, so that repeated tries close in on a threshold."""
    gap = number - lowest
    while gap > 0:
        yield number - gap
        gap //= 2


def rectangle(*lists: Sequence[int], size: int = 1) -> Rectangle:
    """From the volume, and if given, both sides' offsets and then their margins beyond the block."""
    volume, dst_offsets, src_offsets, dst_margins, src_margins = (
        *map(tuple, lists),
        *[(0,) * len(lists[0])] * (5 - len(lists)),
    )
    dst_dimensions = tuple(map(sum, zip(volume, dst_offsets, dst_margins, strict=True)))
    src_dimensions = tuple(map(sum, zip(volume, src_offsets, src_margins, strict=True)))
    return Rectangle(size, volume, dst_offsets, src_offsets, dst_dimensions, src_dimensions)


def flat(length: int, dst_offset: int = 0, src_offset: int = 0) -> Rectangle:
    return rectangle([length], [dst_offset], [src_offset])


def random_rectangle(rng: random.Random, rank: int) -> Rectangle:
    """Many offsets and margins are 0, since runtimes take other paths for rows that are adjacent."""
    volume = [rng.randint(1, 5) for _ in range(rank - 1)]
    while math.prod(volume) > _MOST_ROWS:
        volume[volume.index(max(volume))] -= 1
    volume.append(rng.randint(1, rng.choice([3, 9, 70 if rank < 4 else 9])))
    gaps = [[rng.choice([0, 0, 1, 2]) for _ in range(rank)] for _ in range(4)]
    return rectangle(volume, *gaps, size=rng.choice(_ELEMENT_SIZES))

"""OpenMP's rules for the copying routines, over every pair of memories, every route and every kind of caller.

`test_mapping` has the rules of the data environment, and `test_openmp_tasks` those of depend objects.
"""

import itertools

import numpy as np
import pytest
from blocks import Mirrored
from callers import CALLERS
from machine import GPUS, PLACES, overridden

import offload
from offload_plugins.nvptx import routes
from offload_plugins.nvptx.tuning import TUNING

NUMBERS = {name: place["device"] for name, place in PLACES.items()} | {"pinned": -1}

# The parameters that libgomp's own tests pass: volume, dst and src offsets, dst and src dimensions.
LIBGOMP_CASES = {
    "target-12, past dimension 0": ([128], [0], [1], [128], [128]),
    "target-12, rank 3": ([6, 3, 2], [0, 0, 1], [3, 0, 1], [6, 3, 3], [9, 4, 3]),
    "target-12, rows spill over": ([6, 3, 2], [0, 0, 1], [3, 0, 1], [6, 3, 2], [6, 4, 3]),
    "rect-async-1": ([1, 2, 3], [0, 0, 0], [0, 0, 0], [3, 4, 5], [2, 3, 4]),
    "rect-async-2": ([2, 2, 3], [0, 0, 0], [0, 0, 0], [3, 4, 5], [2, 3, 4]),
}
for volume, dst_at, src_at, shape in (
    ([13], [12], [13], [30]),
    ([16, 7], [5, 3], [2, 1], [30, 10]),
    ([5, 17, 10], [5, 3, 2], [2, 1, 4], [10, 30, 15]),
    ([5, 17, 10, 14], [5, 3, 2, 7], [2, 1, 4, 5], [10, 30, 15, 25]),
):
    origin = [0] * len(shape)
    LIBGOMP_CASES[f"rect-1, part of rank {len(shape)}"] = volume, dst_at, src_at, shape, shape
    LIBGOMP_CASES[f"rect-1, all of rank {len(shape)}"] = shape, origin, origin, shape, shape


def _ways(pairs):
    """Only a GPU has routes to choose from."""
    return [
        pytest.param((*pair, route), id="-".join((*pair, route)))
        for pair in pairs
        for route in (routes.BY_NAME if {NUMBERS[place] for place in pair} & set(GPUS) else ["auto"])
    ]


class Pair:
    def __init__(self, dst, src):
        self.dst, self.src, self.numbers = dst, src, (NUMBERS[dst], NUMBERS[src])

    def check_rect(self, omp, volume, dst_at, src_at, dst_shape, src_shape, size=4, numbers=None):
        """Each side gets exactly the memory from its origin to the block's last byte."""
        sides = []
        for seed, (place, at, shape) in enumerate(
            [(self.dst, dst_at, dst_shape), (self.src, src_at, src_shape)]
        ):
            strides = size * np.cumprod([1, *shape[:0:-1]])[::-1]
            nbytes = int(np.dot(np.add(at, volume) - 1, strides)) + size
            memory = Mirrored(place, nbytes, np.random.default_rng(seed))
            sides += (
                memory,
                np.ndarray(volume, f"V{size}", memory.expected, np.dot(at, strides), strides.tolist()),
            )
        dst, expected_dst, src, expected_src = sides
        lists = volume, dst_at, src_at, dst_shape, src_shape
        result = omp.omp_target_memcpy_rect(
            dst.address, src.address, size, len(volume), *lists, *(numbers or self.numbers)
        )
        assert result == 0, offload.last_error()
        expected_dst[...] = expected_src
        dst.check()
        src.check()


def _preferring(way):
    *places, route = way
    with overridden(TUNING, preferred_route=routes.BY_NAME[route]):
        yield Pair(*places)


@pytest.fixture(params=_ways(itertools.product(PLACES, repeat=2)))
def pair(request):
    yield from _preferring(request.param)


@pytest.fixture(params=_ways((place, place) for place in PLACES))
def one_place(request):
    yield from _preferring(request.param)


class TestMemcpyRect:
    def test_libgomps_own_cases(self, pair):
        for omp, case in zip(itertools.cycle(CALLERS.values()), LIBGOMP_CASES.values()):
            pair.check_rect(omp, *case)

    def test_the_lists_count_elements_in_c_order(self, pair):
        rng = np.random.default_rng(list(f"{pair.dst}{pair.src}".encode()))
        for omp in [*CALLERS.values()] * 2:
            volume = rng.integers(1, 5, rng.integers(1, 6))
            dst_at, src_at, dst_margin, src_margin = rng.integers(0, 3, (4, len(volume)))
            shapes = volume + dst_at + dst_margin, volume + src_at + src_margin
            pair.check_rect(omp, volume, dst_at, src_at, *shapes, size=int(rng.choice([1, 3, 8, 24])))

    def test_an_origin_may_lie_outside_its_allocation(self, pair):
        """As the base pointer of a mapped section does. The second bias takes it below zero."""
        for omp, rows_before in itertools.product(CALLERS.values(), (100, 2**44)):
            dst, src = Mirrored(pair.dst, 8 * 64), Mirrored(pair.src, 6 * 64)
            origins = (np.uintp((side.address - rows_before * 64) % 2**64) for side in (dst, src))
            lists = [4, 6], [rows_before + 2, 3], [rows_before + 1, 9], [0, 64], [0, 64]
            assert omp.omp_target_memcpy_rect(*origins, 1, 2, *lists, *pair.numbers) == 0
            dst.expected.reshape(8, 64)[2:6, 3:9] = src.expected.reshape(6, 64)[1:5, 9:15]
            dst.check()

    @pytest.mark.parametrize("caller", CALLERS)
    def test_null_pointers_ask_for_the_rank(self, caller):
        rect = CALLERS[caller].omp_target_memcpy_rect
        for numbers in itertools.product([*NUMBERS.values(), offload.omp_invalid_device], repeat=2):
            assert rect(0, 0, 0, 0, [], [], [], [], [], *numbers) == 64
            assert rect(0, 0, 0, 1, [0], [0], [0], [0], [0], *numbers) == 64
        assert offload.omp_target_memcpy_rect(None, None, 0, 0, *[None] * 5, 0, 0) == 64

    def test_the_promised_rank_works(self, one_place):
        volume, shape = ([each, 1, 1, 1, 1, 1, 1, 1] * 8 for each in (2, 3))
        for omp in CALLERS.values():
            one_place.check_rect(omp, volume, [0] * 64, np.subtract(shape, volume), volume, shape, size=2)

    def test_no_volume_copies_nothing(self, one_place):
        dst, src = Mirrored(one_place.dst, 60), Mirrored(one_place.src, 61)
        for omp, volume in itertools.product(CALLERS.values(), ([0, 2, 2], [2, 0, 2], [2, 2, 0])):
            lists = volume, [0] * 3, [1] * 3, [3, 4, 5], [3, 4, 5]
            assert omp.omp_target_memcpy_rect(dst.address, src.address, 1, 3, *lists, *one_place.numbers) == 0
        dst.check()

    def test_the_source_is_read_first(self, one_place):
        memory = Mirrored(one_place.dst, 90)
        grid, pointers = memory.expected.reshape(9, 10), (memory.address, memory.address)
        for omp in CALLERS.values():
            lists = [7, 8], [2, 1], [0, 2], [9, 10], [9, 10]
            assert omp.omp_target_memcpy_rect(*pointers, 1, 2, *lists, *one_place.numbers) == 0
            grid[2:, 1:9] = grid[:7, 2:].copy()
            memory.check()


class TestMemcpy:
    def test_the_length_and_offsets_are_bytes(self, pair):
        dst, src = Mirrored(pair.dst, 500), Mirrored(pair.src, 400)
        for omp, (length, to, start) in zip(
            CALLERS.values(), [(400, 100, 0), (1, 0, 399), (77, 3, 5)], strict=True
        ):
            assert omp.omp_target_memcpy(dst.address, src.address, length, to, start, *pair.numbers) == 0
            dst.expected[to : to + length] = src.expected[start : start + length]
            dst.check()

    def test_no_length_needs_no_memory(self, one_place):
        for omp in CALLERS.values():
            assert omp.omp_target_memcpy(0, 0, 0, 0, 0, *one_place.numbers) == 0
            assert omp.omp_target_memcpy(0, 0, 1, 0, 0, *one_place.numbers) != 0


class TestMemset:
    def test_it_writes_the_low_byte_and_returns_the_pointer(self, one_place):
        memory, device = Mirrored(one_place.dst, 50_000), one_place.numbers[0]
        for omp, (value, count) in zip(CALLERS.values(), [(0x1AB, 40_001), (-2, 17), (5, 0)], strict=True):
            assert omp.omp_target_memset(memory.address + 3, value, count, device) == memory.address + 3
            memory.expected[3 : 3 + count] = value & 0xFF
            assert omp.omp_target_memset(memory.address, 1, -1, device) == 0
            assert omp.omp_target_memset(memory.address, 1, 1, 99) == 0
            memory.check()


class TestDeviceNumbers:
    @pytest.mark.parametrize("place", PLACES)
    @pytest.mark.parametrize("caller", CALLERS)
    def test_the_initial_device_is_the_host(self, place, caller):
        host, case = offload.omp_get_initial_device(), LIBGOMP_CASES["target-12, rank 3"]
        Pair(place, "host").check_rect(CALLERS[caller], *case, numbers=(NUMBERS[place], host))
        Pair("host", place).check_rect(CALLERS[caller], *case, numbers=(host, NUMBERS[place]))

"""What OpenMP requires of `omp_target_memcpy_rect`."""

import functools
import random

from ..program import Program
from ..rectangles import Rectangle, random_rectangle, rectangle
from .calls import (
    ask_rank,
    buffers_for,
    check_copy,
    copying,
    copying_far_apart,
    copying_to_the_end,
    memcpy_rect,
)
from .rule import Examples, each_device, each_pair, required

SECTION = "5.1, 3.8.6"


def _rule(name: str, statement: str, examples: Examples, is_large: bool = False) -> None:
    define = required(f"rect.{name}", SECTION, statement, each_pair, examples=examples, is_large=is_large)
    define(copying(memcpy_rect))


def _random(rank: int, rng: random.Random) -> list[Rectangle]:
    return [random_rectangle(rng, rank) for _ in range(8)]


@required("rect.rank_query", SECTION, "two NULL pointers give the supported rank, at least 3", each_pair)
def _rank_query(program: Program, dst_device: int, src_device: int) -> None:
    program.expect(ask_rank(program, dst_device, src_device), ">=", 3)


_rule("whole_array", "it copies a whole array", [rectangle([4, 6], size=4), rectangle([2, 3, 5], size=8)])
_rule(
    "c_order",
    "the lists give the slowest dimension first",
    [
        rectangle([2, 3], [0, 0], [0, 0], [1, 4], [3, 1]),
        rectangle([2, 3, 4], *[[0] * 3] * 2, [0, 1, 3], [1, 2, 1]),
    ],
)
_rule(
    "dst_offsets",
    "`dst_offsets` count elements along each dimension",
    [rectangle([2, 2, 2], offsets, size=4) for offsets in ([1, 0, 0], [0, 2, 0], [0, 0, 3])],
)
_rule(
    "src_offsets",
    "`src_offsets` count elements along each dimension",
    [rectangle([2, 2, 2], [0] * 3, offsets, size=4) for offsets in ([1, 0, 0], [0, 2, 0], [0, 0, 3])],
)
_rule(
    "element_sizes",
    "an element may have any number of bytes",
    [rectangle([3, 2], [1, 2], [2, 1], [0, 1], [1, 0], size=size) for size in (1, 2, 3, 8, 11, 16, 257)],
)
_rule(
    "one_element",
    "a volume of ones copies one element",
    [rectangle([1] * rank, [2] * rank, [1] * rank, [1] * rank, size=4) for rank in (1, 2, 3)],
)
_rule(
    "thin_blocks",
    "it copies a row, a column, and each face of a cube",
    [
        rectangle(volume, *[[int(length == 1) for length in volume]] * 4, size=8)
        for volume in ([1, 9], [9, 1], [1, 4, 4], [4, 1, 4], [4, 4, 1])
    ],
)
_rule(
    "packing",
    "rows may be adjacent on one side and apart on the other",
    [rectangle([3, 4, 5], *offsets, size=2) for offsets in (([0] * 3, [1] * 3), ([1] * 3, [0] * 3))],
)
_rule(
    "libgomp_tests",
    "it copies the blocks that libgomp's own tests use",
    [
        Rectangle(4, (6, 3, 2), (0, 0, 1), (3, 0, 1), (6, 3, 3), (9, 4, 3)),
        Rectangle(4, (2, 2, 3), (0, 0, 0), (0, 0, 0), (3, 4, 5), (2, 3, 4)),
        Rectangle(4, (13,), (12,), (13,), (30,), (30,)),
        Rectangle(4, (16, 7), (5, 3), (2, 1), (30, 10), (30, 10)),
        Rectangle(4, (5, 17, 10), (5, 3, 2), (2, 1, 4), (10, 30, 15), (10, 30, 15)),
        Rectangle(4, (5, 17, 10, 14), (5, 3, 2, 7), (2, 1, 4, 5), (10, 30, 15, 25), (10, 30, 15, 25)),
    ],
)
for _rank in range(1, 7):
    _statement = f"random blocks of rank {_rank}, with odd element sizes too, give NumPy's bytes"
    _rule(f"random_rank_{_rank}", _statement, functools.partial(_random, _rank))
_rule(
    "rank_15",
    "Fortran's highest rank works, if the runtime claims it",
    [rectangle([2, 1, 1, 1, 1] * 3, [0, 0, 1, 0, 0] * 3, [1, 0, 0, 0, 0] * 3, size=3)],
)

# CUDA's header allows a pitched copy to refuse the shapes from here on, or its limits are close to them.
_rule(
    "odd_pitch",
    "rows may be an odd number of bytes apart",
    [rectangle(volume, *[[1] * len(volume)] * 2, *[[5] * len(volume)] * 2) for volume in ([8, 7], [4, 8, 7])],
)
_rule("many_rows", "a block may have over 65,535 rows", [rectangle([66_000, 2], [0, 1])], is_large=True)
_rule(
    "many_planes",
    "a block may have over 65,535 planes",
    [rectangle([66_000, 1, 2], [0, 1, 0], [0, 0, 1])],
    is_large=True,
)
for _name, _statement, _volume, _margins in (
    ("pitch_past_31_bits", "rows may be over 2^31 bytes apart", [2, 64], [0, 2**31 + 448]),
    ("pitch_past_32_bits", "rows may be over 2^32 bytes apart", [2, 64], [0, 2**32 + 448]),
    ("pitch_past_31_bits_3d", "rows of rank 3 may be over 2^31 bytes apart", [1, 2, 64], [0, 0, 2**31 + 448]),
    ("plane_past_32_bits", "planes may be over 2^32 bytes apart", [2, 2, 64], [0, 2**23, 448]),
):
    _none = [0] * len(_volume)
    _examples = [rectangle(_volume, _none, _none, *sides) for sides in ((_margins, _none), (_none, _margins))]
    required(f"rect.{_name}", SECTION, _statement, each_pair, examples=_examples, is_large=True)(
        copying_far_apart(memcpy_rect)
    )
required(
    "rect.allocation_end",
    SECTION,
    "the last row may end its allocation, with no room for a whole pitch",
    each_pair,
    examples=[
        rectangle(volume, *[[1] * len(volume)] * 3, [9] * len(volume)) for volume in ([8, 64], [2, 4, 64])
    ],
)(copying_to_the_end(memcpy_rect))


@required("rect.odd_base", SECTION, "the arrays may start at any byte of their allocations", each_pair)
def _odd_base(program: Program, dst_device: int, src_device: int) -> None:
    dst, src = buffers_for(program, dst_device, src_device, rectangle([10, 512]))
    check_copy(program, memcpy_rect, dst + 3, src + 1, rectangle([8, 8], [1, 56], [0, 56], size=8))


@required("rect.same_array", SECTION, "two blocks of one array may interleave without overlap", each_device)
def _same_array(program: Program, device: int) -> None:
    both = program.buffer("both", device, 6 * 10 * 4)
    check_copy(program, memcpy_rect, both, both, Rectangle(4, (5, 4), (1, 5), (0, 1), (6, 10), (6, 10)))


@required("rect.threads", SECTION, "several threads may copy tiles into one array", each_pair)
def _threads(program: Program, dst_device: int, src_device: int) -> None:
    dst, src = buffers_for(program, dst_device, src_device, rectangle([20, 36]))

    def copy_tile(thread: int) -> None:
        block = Rectangle(1, (19, 9), (0, 9 * thread), (1, 27 - 9 * thread), (20, 36), (20, 36))
        program.expect(memcpy_rect(program, dst, src, block), "==", 0)

    program.concurrently(4, copy_tile)
    program.verify()

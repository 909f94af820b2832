"""`omp_target_memcpy`."""

import random

from ..program import Program
from ..rectangles import Rectangle, flat, rectangle
from .calls import (
    buffers_for,
    check_copy,
    copying,
    copying_far_apart,
    copying_to_the_end,
    memcpy,
    observe_copy,
)
from .rule import REFUSES, each_but_the_host, each_device, each_pair, left_open, required

_SECTION = "5.1, 3.8.5"


# It comes first, and has no guards, since the leading guard of every later buffer relies on it.
@required("memcpy.inner_pointers", _SECTION, "a pointer may point into an allocation", each_device)
def _inner_pointers(program: Program, device: int) -> None:
    there, here = program.buffer("there", device, 1000, guard=0), program.buffer("here", program.host, 1000)
    check_copy(program, memcpy, there + 501, here + 3, flat(256))
    check_copy(program, memcpy, here + 64, there + 1, flat(7))


def _random(rng: random.Random) -> list[Rectangle]:
    return [
        rectangle([rng.randint(1, 10**digits)], *([rng.randrange(40)] for _ in range(4)))
        for digits in (1, 1, 2, 3, 4)
    ]


for _name, _statement, _examples in (
    ("length", "it copies `length` bytes, within a device or between any two", [flat(1), flat(1000)]),
    ("dst_offset", "`dst_offset` counts bytes", [flat(1, 1), flat(77, 501)]),
    ("src_offset", "`src_offset` counts bytes", [flat(1, 0, 1), flat(77, 0, 399)]),
    (
        "unaligned",
        "lengths and offsets need no alignment",
        [flat(n, n % 7, n % 5) for n in (3, 17, 31, 4099)],
    ),
    ("random", "random lengths and offsets give NumPy's bytes", _random),
):
    required(f"memcpy.{_name}", _SECTION, _statement, each_pair, examples=_examples)(copying(memcpy))

required(
    "memcpy.megabytes",
    _SECTION,
    "it copies more than a staging buffer is likely to hold",
    each_pair,
    examples=[flat(9 * 2**20 + 5, 3, 1)],
    is_large=True,
)(copying(memcpy))
required(
    "memcpy.allocation_end",
    _SECTION,
    "a copy may end with the last byte of its allocations",
    each_pair,
    examples=[flat(1, 255, 999), flat(509, 3, 491)],
)(copying_to_the_end(memcpy))
required(
    "memcpy.offset_past_32_bits",
    _SECTION,
    "an offset may exceed 2^32",
    each_pair,
    examples=[flat(100, 2**32 + 5000), flat(100, 0, 2**32 + 5000)],
    is_large=True,
)(copying_far_apart(memcpy))


@required("memcpy.same_allocation", _SECTION, "both ranges may lie in one allocation", each_device)
def _same_allocation(program: Program, device: int) -> None:
    both = program.buffer("both", device, 200)
    check_copy(program, memcpy, both, both, flat(100, 100, 0))


@required("memcpy.zero_length", _SECTION, "a length of 0 writes nothing", each_pair)
def _zero_length(program: Program, dst_device: int, src_device: int) -> None:
    memcpy(program, *buffers_for(program, dst_device, src_device, flat(8)), flat(0, 1, 2))
    program.verify()


@required("memcpy.complete", _SECTION, "once it returns, the source may be written again", each_pair)
def _complete(program: Program, dst_device: int, src_device: int) -> None:
    dst, src = buffers_for(program, dst_device, src_device, flat(300_000))
    program.expect(memcpy(program, dst, src, flat(300_000)), "==", 0)
    program.fill(src, 5)
    program.verify()


@required("memcpy.threads", _SECTION, "several threads may copy at once", each_pair)
def _threads(program: Program, dst_device: int, src_device: int) -> None:
    dst, src = buffers_for(program, dst_device, src_device, flat(12 * 10_000))

    def copy_three(thread: int) -> None:
        for piece in range(thread, 12, 4):
            block = flat(9999, piece * 10_000, (11 - piece) * 10_000)
            program.expect(memcpy(program, dst, src, block), "==", 0)

    program.concurrently(4, copy_three)
    program.verify()


@left_open("memcpy.null", _SECTION, "the source is NULL", each_device, promise=REFUSES)
def _null(program: Program, device: int) -> None:
    dst = program.buffer("dst", device, 8)
    program.observe(program.call("omp_target_memcpy", dst, None, 8, 0, 0, device, program.host))
    program.observe_contents(dst)


@left_open(
    "memcpy.null_zero_length", _SECTION, "NULL pointers, and no length", each_device, promise="returns 0"
)
def _null_zero_length(program: Program, device: int) -> None:
    program.observe(program.call("omp_target_memcpy", None, None, 0, 0, 0, device, program.host))


@left_open(
    "memcpy.past_allocation",
    _SECTION,
    "the destination ends one byte past its allocation",
    each_device,
    promise=REFUSES,
)
def _past_allocation(program: Program, device: int) -> None:
    dst = program.buffer("dst", device, 100, guard=0, is_from_runtime=True)
    src = program.buffer("src", program.host, 101)
    program.observe(program.call("omp_target_memcpy", dst, src, 101, 0, 0, device, program.host))
    program.expect_copy(dst, src, flat(100))
    program.observe_contents(dst)


@left_open("memcpy.wrong_device", _SECTION, "host memory is passed as a device's", each_but_the_host)
def _wrong_device(program: Program, device: int) -> None:
    dst, src = buffers_for(program, program.host, program.host, flat(100))
    observe_copy(program, memcpy, dst.on(device), src, flat(100))

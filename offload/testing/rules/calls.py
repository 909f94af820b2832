"""The three writing routines, each with its effect on the bytes that a Program expects.

Given dependences, even an empty list of them, each calls the asynchronous routine.
"""

from collections.abc import Callable, Sequence
from typing import Any

from ..program import Program
from ..rectangles import Rectangle
from ..steps import Operand, Pointer, Value

Dependences = Sequence[tuple[str, Pointer]] | None
Copy = Callable[..., Value]  # `memcpy` or `memcpy_rect`


def _call(program: Program, routine: str, operands: Sequence[Operand], dependences: Dependences) -> Value:
    if dependences is None:
        return program.call(routine, *operands)
    return program.call(f"{routine}_async", *operands, *program.depend_objects(dependences))


def rect_operands(dst: Pointer, src: Pointer, block: Rectangle) -> list[Operand]:
    return [dst, src, block.element_size, len(block.volume), *block[1:], dst.device, src.device]


def memcpy_rect(
    program: Program, dst: Pointer, src: Pointer, block: Rectangle, dependences: Dependences = None
) -> Value:
    result = _call(program, "omp_target_memcpy_rect", rect_operands(dst, src, block), dependences)
    program.expect_copy(dst, src, block)
    return result


def memcpy(
    program: Program, dst: Pointer, src: Pointer, block: Rectangle, dependences: Dependences = None
) -> Value:
    operands = dst, src, *block.volume, *block.dst_offsets, *block.src_offsets, dst.device, src.device
    result = _call(program, "omp_target_memcpy", operands, dependences)
    program.expect_copy(dst, src, block)
    return result


def memset(program: Program, dst: Pointer, value: int, count: int, dependences: Dependences = None) -> Value:
    result = _call(program, "omp_target_memset", (dst, value, count, dst.device), dependences)
    program.expect_bytes(dst, value & 0xFF, count)
    return result


def ask_rank(program: Program, dst_device: int, src_device: int, dependences: Dependences = None) -> Value:
    operands = None, None, 0, 0, *[None] * 5, dst_device, src_device
    return _call(program, "omp_target_memcpy_rect", operands, dependences)


def buffers_for(
    program: Program, dst_device: int, src_device: int, block: Rectangle, **options: Any
) -> tuple[Pointer, Pointer]:
    return (
        program.buffer("dst", dst_device, block.dst.nbytes, **options),
        program.buffer("src", src_device, block.src.nbytes, **options),
    )


def check_copy(
    program: Program,
    copy: Copy,
    dst: Pointer,
    src: Pointer,
    block: Rectangle,
    dependences: Dependences = None,
) -> None:
    """The copy succeeds, and changes the block's bytes and no others."""
    if (rank := len(block.volume)) > 3:
        supported = ask_rank(program, dst.buffer.device, src.buffer.device, dependences)
        program.skip_below(supported, rank, f"it supports fewer than {rank} dimensions")
    program.expect(copy(program, dst, src, block, dependences), "==", 0)
    if dependences is not None:
        program.taskwait()
    program.verify()


def copying(copy: Copy, dependences: Dependences = None) -> Callable[[Program, int, int, Rectangle], None]:
    """The usual rule: `check_copy`, between two new buffers."""

    def build(program: Program, dst_device: int, src_device: int, block: Rectangle) -> None:
        check_copy(program, copy, *buffers_for(program, dst_device, src_device, block), block, dependences)

    return build


def copying_to_the_end(copy: Copy) -> Callable[[Program, int, int, Rectangle], None]:
    """The same, between allocations that end with the block's last byte."""

    def build(program: Program, dst_device: int, src_device: int, block: Rectangle) -> None:
        dst = program.buffer("dst", dst_device, block.dst.stop, guard=0)
        src = program.buffer("src", src_device, block.src.stop, guard=0)
        check_copy(program, copy, dst, src, block)

    return build


def copying_far_apart(copy: Copy) -> Callable[[Program, int, int, Rectangle], None]:
    """The same, for a few rows in gigabytes of memory. Only the bytes near them are compared."""

    def build(program: Program, dst_device: int, src_device: int, block: Rectangle) -> None:
        pointers = []
        for name, device, side in (("dst", dst_device, block.dst), ("src", src_device, block.src)):
            # A truncated offset leads to the start, and a truncated stride to the block's first row.
            near = [range(at - 1024, at + 1024) for at in sorted({0, side.start, side.stop})]
            watched = near if side.stop > 2**20 else None
            pointers.append(program.buffer(name, device, side.stop, watched=watched))
        check_copy(program, copy, pointers[0], pointers[1], block)

    return build


def observe_copy(program: Program, copy: Copy, dst: Pointer, src: Pointer, block: Rectangle) -> None:
    program.observe(copy(program, dst, src, block))
    program.observe_contents(dst)

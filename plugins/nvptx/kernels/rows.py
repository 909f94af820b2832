"""Kernels that copy or fill row by row, and the parameters that they are launched with."""

import ctypes
import functools
from dataclasses import dataclass
from typing import Annotated, Any

from offload.native import Struct, helper

from .axes import THREADS, UNITS, GridAxes, GridAxis, divide, unravel
from .emitter import Emitter, Kernel, Value
from .moves import UNALIGNED_ITEM, Formats, Move, kernel_name, move_of

SKEWED = 0  # in place of a unit: wide rows at any alignment, moved as aligned words
SKEWED_WORD = 8
ROW_UNITS = (SKEWED, *UNITS)
FILL_WORD = 16
LONGEST_PATTERN = 256


@helper
def most_repeats(unit: int) -> int:
    """A thread moves several units, to spread the cost of finding its place and keep loads in flight."""
    if unit == UNALIGNED_ITEM:  # each of its bytes takes a register
        return 1
    if unit == SKEWED or unit >= 16:
        return 4
    return 8 if unit >= 4 else 16


class RowShape(Struct):
    """Threads count through `axes`, and what is left of their number picks their steps along `repeated`."""

    unit: int
    width: int
    threads: int
    repeats: int  # the steps that a thread takes, up to `most_repeats`
    spacing_bits: int  # a thread's steps are 2**spacing_bits apart, and its neighbours take those between
    repeated: GridAxis
    rank: int
    axes: GridAxes  # only `rank` of them are stored


class RowBlock(Struct):
    dst: int
    src: int
    shape_at: int


class RowTable(Struct):
    """Shapes, then a RowBlock for each `thread_block_y`. The `_at` fields are byte offsets into this."""

    blocks_at: int
    rest: Annotated[list[int], 511]  # a kernel's parameters may take 4 KiB


class SingleBlock(Struct):
    dst: int
    src: int
    turns: int  # for a `trickle` kernel: how many thread blocks of a full grid each of its few stands in for
    shape: RowShape


class FillBlock(Struct):
    """Here a step's `dst` is its row's first byte, and its `src` the word's distance along the row."""

    dst: int
    period: GridAxis
    pattern: Annotated[list[int], LONGEST_PATTERN // 8 + 3]  # repeated to the end, so any phase has a word
    shape: RowShape


@dataclass(frozen=True)
class Step:
    dst: Value
    src: Value
    exists: Value


def _steps(k: Emitter, shape: Any, unit: int, rest: Value, dst: Value, src: Value) -> list[Step]:
    axis, spacing_bits, repeats = shape.repeated, shape.spacing_bits, shape.repeats
    first_neighbour = rest >> spacing_bits << spacing_bits
    first = (first_neighbour * repeats + rest - first_neighbour).assume_32_bits()
    count = k.select(first < axis.extent, (axis.extent - 1 - first >> spacing_bits) + 1, 0)
    count = k.select(count < repeats, count, repeats)
    dst, src = dst + first * axis.dst_stride, src + first * axis.src_stride
    dst_step, src_step = axis.dst_stride << spacing_bits, axis.src_stride << spacing_bits
    return [Step(dst + n * dst_step, src + n * src_step, count > n) for n in range(most_repeats(unit))]


def move_units(k: Emitter, steps: list[Step], move: Move) -> None:
    values = [move.load(k, step.src, step.exists) for step in steps]
    for step, value in zip(steps, values, strict=True):
        move.store(k, step.dst, value, step.exists)


def _splice(k: Emitter, low: Value, high: Value, skew: Value) -> Value:
    """The 8 bytes that start `skew` bytes into two adjacent words."""
    return k.select(skew > 0, low >> skew * 8 | high << -skew * 8 + 64, low)


def move_skewed(k: Emitter, steps: list[Step], word_number: Value, width: Value) -> None:
    """Write one aligned word of each row, spliced from the two aligned source words that it straddles.

    Where one of the three would stick out of the row, the bytes move singly.
    """
    size, loaded = SKEWED_WORD, []
    for step in steps:
        start = word_number * size - (step.dst & size - 1)
        skew = step.src + start & size - 1
        end = start - skew + k.select(skew > 0, 2 * size, size)
        is_whole = step.exists & (start >= skew) & (end <= width)
        low = k.load(step.src + start - skew, size, only_if=is_whole)
        high = k.load(step.src + start - skew + size, size, only_if=is_whole & (skew > 0))
        loaded.append((start, skew, is_whole, low, high))
    for step, (start, skew, is_whole, low, high) in zip(steps, loaded, strict=True):
        k.store(step.dst + start, size, _splice(k, low, high, skew), only_if=is_whole)
        with k.when(step.exists & ~is_whole):
            offsets = [start + byte for byte in range(size)]
            edge = [Step(step.dst + at, step.src + at, (at >= 0) & (at < width)) for at in offsets]
            move_units(k, edge, move_of(1))


def _move(
    k: Emitter,
    shape: Any,
    unit: int,
    thread: Value,
    place: tuple[Value, Value, Value],
    formats: Formats = None,
) -> None:
    steps = _steps(k, shape, unit, *place)
    if unit == SKEWED:
        move_skewed(k, steps, divide(thread, shape.axes[0])[1], shape.width)
    else:
        move_units(k, steps, move_of(unit, formats))


def _copy_blocks(k: Emitter, *, units: tuple[int, ...], formats: Formats) -> None:
    block = k.parameter(RowBlock, k.parameter(RowTable).blocks_at)[k.thread_block_y]
    shape = k.parameter(RowShape, block.shape_at)
    thread = k.thread_block_x * THREADS + k.thread
    with k.when(thread < shape.threads):
        place = unravel(k, shape, thread, block.dst, block.src)
        for unit in units:
            with k.when(shape.unit.equals(unit)):
                _move(k, shape, unit, thread, place, formats)


def _copy_share(k: Emitter, unit: int, thread_block: Value) -> None:
    """Copy what one thread block of a full grid would."""
    block = k.parameter(SingleBlock)
    thread = thread_block * THREADS + k.thread
    with k.when(thread < block.shape.threads):
        _move(k, block.shape, unit, thread, unravel(k, block.shape, thread, block.dst, block.src))


def _copy_single_block(k: Emitter, *, unit: int) -> None:
    _copy_share(k, unit, k.thread_block_x)


def _trickle(k: Emitter, *, unit: int) -> None:
    """The thread blocks work far apart from each other.

    Neighbouring bytes of a staging slot were packed by one CPU core and are still in its cache, and one
    core's cache cannot feed the bus at full speed.
    """
    turns = k.parameter(SingleBlock).turns
    with k.loop(0, turns) as turn:
        _copy_share(k, unit, k.thread_block_x * turns + turn)


def _fill(k: Emitter) -> None:
    block = k.parameter(FillBlock)
    shape, thread = block.shape, k.thread_block_x * THREADS + k.thread
    with k.when(thread < shape.threads):
        for step in _steps(k, shape, FILL_WORD, *unravel(k, shape, thread, block.dst, thread * 0)):
            start = step.src - (step.dst & FILL_WORD - 1)
            _, phase = divide(k.select(step.exists, start + FILL_WORD * block.period.extent, 0), block.period)
            around = [block.pattern[(phase >> 3) + n] for n in range(3)]
            halves = [_splice(k, around[n], around[n + 1], phase & 7) for n in range(2)]
            is_whole = step.exists & (start >= 0) & (start + FILL_WORD <= shape.width)
            k.store(step.dst + start, FILL_WORD, k.assemble(halves), only_if=is_whole)
            with k.when(step.exists & ~is_whole):
                for byte in range(FILL_WORD):
                    at, value = start + byte, (halves[byte // 8] >> byte % 8 * 8).low_byte()
                    k.store(step.dst + at, 1, value, only_if=(at >= 0) & (at < shape.width))


def rows_kernel(units: tuple[int, ...], formats: Formats) -> Kernel:
    body = functools.partial(_copy_blocks, units=units, formats=formats)
    return Kernel(kernel_name("rows", formats), body, parameter_bytes=ctypes.sizeof(RowTable))


ROWS_KERNEL = rows_kernel(ROW_UNITS, None)
FILL_KERNEL = Kernel("fill", _fill, parameter_bytes=ctypes.sizeof(FillBlock))

# These need half the registers of `rows`, and their short parameter saves a microsecond at launch.
SINGLE_BLOCK_BYTES = 512
SINGLE_BLOCK_KERNELS, TRICKLE_KERNELS = (
    {
        unit: Kernel(f"{name}_{unit}", functools.partial(body, unit=unit), parameter_bytes=SINGLE_BLOCK_BYTES)
        for unit in ROW_UNITS
    }
    for name, body in (("rows", _copy_single_block), ("trickle", _trickle))
)

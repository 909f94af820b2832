"""The copy kernels, and the parameters that `launch` fills in for them.

`rows` copies any number of blocks of any shape in one launch. The `tiles` kernels transpose through shared
memory, so that both their reads and their writes are coalesced.
"""

import ctypes
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from offload.native import Struct, helper

from .emitter import Emitter, Kernel, Value, Variable

THREADS = 256
UNITS = (1, 2, 4, 8, 16)
SKEWED = 0  # in place of a unit: wide rows at any alignment, moved as words of...
SKEWED_WORD = 8
LAUNCH_LIMIT = 1 << 30  # bytes in one block, so that thread numbers stay within `_divide`'s range
_MAX_AXES = 32  # more than a normalised block of that size can have


@helper
def repeats_for(unit: int) -> int:
    """How many units a thread moves, to spread the cost of finding its place and keep more loads in flight."""
    if unit == SKEWED or unit == 16:
        return 4
    return 8 if unit >= 4 else 16


class Axis(Struct):
    extent: int
    magic: int  # n // extent == n * magic >> shift, for n below 2**31
    shift: int
    dst_stride: int
    src_stride: int


class RowShape(Struct):
    """Threads count through `axes`, and what is left of their number picks their steps along `repeated`."""

    unit: int
    width: int
    threads: int
    lane_bits: int  # a thread's steps are 2**lane_bits apart, and its neighbours take those between
    repeated: Axis
    rank: int
    axes: Annotated[list[Axis], _MAX_AXES]  # only `rank` of them are stored


class RowBlock(Struct):
    dst: int
    src: int
    shape_at: int


class RowTable(Struct):
    """Shapes, then a RowBlock for each `block_y`. The `_at` fields are byte offsets into this table."""

    blocks_at: int
    rest: Annotated[list[int], 511]  # a kernel's parameters may take 4 KiB


class TileShape(Struct):
    """Blocks count through `axes`, of which the first two are the tiles along `across` and `along`."""

    dst: int
    src: int
    along: Axis  # the destination's fastest
    across: Axis  # the source's
    rank: int
    axes: Annotated[list[Axis], _MAX_AXES]


def _divide(number: Value, axis: Any) -> tuple[Value, Value]:
    quotient = (number.assume_32_bits() * axis.magic.assume_32_bits() >> axis.shift).assume_32_bits()
    return quotient, (number - quotient * axis.extent).assume_32_bits()


def _locate(k: Emitter, shape: Any, number: Value, dst: Value, src: Value) -> tuple[Value, Value, Value]:
    """Count `number` through the shape's axes. Returns what is left of it, and the addresses reached."""
    rest, dst_at, src_at = Variable(number), Variable(dst), Variable(src)
    with k.loop(0, shape.rank) as index:
        axis = shape.axes[index]
        rest.value, step = _divide(rest.value, axis)
        dst_at.value += step * axis.dst_stride
        src_at.value += step * axis.src_stride
    return rest.value, dst_at.value, src_at.value


@dataclass(frozen=True)
class _Step:
    dst: Value
    src: Value
    exists: Value


def _steps(k: Emitter, shape: Any, unit: int, rest: Value, dst: Value, src: Value) -> list[_Step]:
    axis, lane_bits, repeats = shape.repeated, shape.lane_bits, repeats_for(unit)
    group = rest >> lane_bits << lane_bits
    first = (group * repeats + rest - group).assume_32_bits()
    count = k.select(first < axis.extent, (axis.extent - 1 - first >> lane_bits) + 1, 0)
    dst, src = dst + first * axis.dst_stride, src + first * axis.src_stride
    dst_step, src_step = axis.dst_stride << lane_bits, axis.src_stride << lane_bits
    return [_Step(dst + n * dst_step, src + n * src_step, count.assume_32_bits() > n) for n in range(repeats)]


def _move_units(k: Emitter, steps: list[_Step], unit: int) -> None:
    values = [k.load(step.src, unit, only_if=step.exists) for step in steps]
    for step, value in zip(steps, values, strict=True):
        k.store(step.dst, unit, value, only_if=step.exists)


def _move_skewed(k: Emitter, steps: list[_Step], word_number: Value, width: Value) -> None:
    """Write one aligned word of each row, spliced from the two aligned source words that it straddles.

    Where one of the three would stick out of the row, the bytes move singly.
    """
    size, loaded = SKEWED_WORD, []
    for step in steps:
        start = word_number * size - (step.dst & size - 1)
        skew = step.src + start & size - 1
        is_whole = (
            step.exists & (start >= skew) & (start - skew + k.select(skew > 0, 2 * size, size) <= width)
        )
        low = k.load(step.src + start - skew, size, only_if=is_whole)
        high = k.load(step.src + start - skew + size, size, only_if=is_whole & (skew > 0))
        loaded.append((start, skew * 8, is_whole, low, high))
    for step, (start, bits, is_whole, low, high) in zip(steps, loaded, strict=True):
        spliced = k.select(bits > 0, low >> bits | high << -bits + 8 * size, low)
        k.store(step.dst + start, size, spliced, only_if=is_whole)
        with k.when(step.exists & ~is_whole):
            offsets = [start + byte for byte in range(size)]
            _move_units(
                k, [_Step(step.dst + at, step.src + at, (at >= 0) & (at < width)) for at in offsets], 1
            )


def _copy_rows(k: Emitter, *, units: tuple[int, ...]) -> None:
    block = k.parameter(RowBlock, k.parameter(RowTable).blocks_at)[k.block_y]
    shape = k.parameter(RowShape, block.shape_at)
    thread = k.block_x * THREADS + k.thread
    with k.when(thread < shape.threads):
        place = _locate(k, shape, thread, block.dst, block.src)
        for unit in units:
            with k.when(shape.unit.equals(unit)):
                steps = _steps(k, shape, unit, *place)
                if unit == SKEWED:
                    _move_skewed(k, steps, _divide(thread, shape.axes[0])[1], shape.width)
                else:
                    _move_units(k, steps, unit)


# For a single block: they need half the registers, and a short table is quicker to launch.
BRIEF_TABLE_BYTES = 512
BRIEF_KERNELS = {
    unit: Kernel(f"rows_{unit}", (functools.partial(_copy_rows, units=(unit,)),), BRIEF_TABLE_BYTES)
    for unit in (SKEWED, *UNITS)
}
ROWS_KERNEL = Kernel(
    "rows", (functools.partial(_copy_rows, units=(SKEWED, *UNITS)),), ctypes.sizeof(RowTable)
)


@dataclass(frozen=True)
class _Tile:
    unit: int
    along: int
    across: int

    @property
    def pitch(self) -> int:
        """Of shared memory's lines, which run across. An odd number of banks keeps a column free of conflicts."""
        bank = max(self.unit, 4)
        return (self.across * self.unit // bank | 1) * bank

    def _items(self, k: Emitter, is_reading: bool) -> Iterator[tuple[Value, Value, Value]]:
        """This thread's items: the global address, the shared one, and whether it is inside the block."""
        shape = k.parameter(TileShape)
        _, dst, src = _locate(k, shape, k.block_x, shape.dst, shape.src)
        rest, tile_across = _divide(k.block_x, shape.axes[0])
        _, tile_along = _divide(rest, shape.axes[1])

        # Neighbouring threads take neighbouring items of the side that this phase touches.
        lanes = min(self.across if is_reading else self.along, THREADS)
        fast, slow = (k.thread % lanes, lanes), (k.thread // lanes, THREADS // lanes)
        (along, along_step), (across, across_step) = (slow, fast) if is_reading else (fast, slow)
        along_stride = shape.along.src_stride if is_reading else shape.along.dst_stride
        across_stride = shape.across.src_stride if is_reading else shape.across.dst_stride
        first = (src if is_reading else dst) + along * along_stride + across * across_stride
        first_shared = along * self.pitch + across * self.unit
        along_left = shape.along.extent - tile_along * self.along - along
        across_left = shape.across.extent - tile_across * self.across - across
        for down in range(0, self.along, along_step):
            for right in range(0, self.across, across_step):
                yield (
                    first + (down * along_stride + right * across_stride),
                    first_shared + (down * self.pitch + right * self.unit),
                    (along_left > down) & (across_left > right),
                )

    def move(self, k: Emitter, *, is_reading: bool) -> None:
        items = list(self._items(k, is_reading))
        values = [
            k.load(address if is_reading else shared, self.unit, only_if=inside, is_shared=not is_reading)
            for address, shared, inside in items
        ]
        for (address, shared, inside), value in zip(items, values, strict=True):
            k.store(shared if is_reading else address, self.unit, value, only_if=inside, is_shared=is_reading)

    def kernel(self) -> Kernel:
        phases = tuple(functools.partial(self.move, is_reading=is_reading) for is_reading in (True, False))
        name = f"tiles_{self.unit}_{self.along}x{self.across}"
        return Kernel(name, phases, ctypes.sizeof(TileShape), self.along * self.pitch)


TILE_FORMS = 5  # for each unit: square, and two thinner ones each way, for blocks such as RGB planes


@helper
def tile_items(unit: int) -> int:
    return 4096 if unit <= 4 else 1024


@helper
def tile_along(unit: int, form: int) -> int:
    """A tile's length along the destination's fastest axis; it grows with `form`."""
    if form == 2:
        return 64 if unit <= 4 else 32
    return 4 << 2 * form if form < 2 else tile_items(unit) // (4 << 2 * (4 - form))


TILE_KERNELS = tuple(
    _Tile(unit, tile_along(unit, form), tile_items(unit) // tile_along(unit, form)).kernel()
    for unit in UNITS
    for form in range(TILE_FORMS)
)

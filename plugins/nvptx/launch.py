"""The `kernel` route: turning Transfers into kernel launches on a stream."""

from typing import Annotated

from offload.core.boxes import Split, ceil_div, plan_split, take_box
from offload.core.transfer import (
    Transfer,
    Walk,
    advance,
    byte_count,
    cross_axis,
    first_byte,
    is_paged,
    normalise,
    regular_rank,
    start_walk,
    swap_axes,
)
from offload.native import Struct, Word, address_of, at, compiled, helper, libc, local, size_of

from . import driver
from .driver import ok
from .gpus import Gpu
from .kernels import (
    BRIEF_TABLE_BYTES,
    LAUNCH_LIMIT,
    SKEWED,
    SKEWED_WORD,
    THREADS,
    TILE_FORMS,
    UNITS,
    Axis,
    RowBlock,
    RowShape,
    RowTable,
    TileShape,
    repeats_for,
    tile_along,
    tile_items,
)
from .modules import load_tile_kernels
from .pointers import DEVICE_UNMAPPED
from .tuning import TUNING


@helper
def can_launch(gpu: Gpu, transfer: Transfer) -> bool:
    return gpu.rows_kernel != 0 and max(transfer.dst.memory, transfer.src.memory) != DEVICE_UNMAPPED


@helper
def _aligned_unit(transfer: Transfer) -> int:
    """The widest access that every row's start and length allow."""
    bits = UNITS[-1] | transfer.extent[0] | first_byte(transfer.dst) | first_byte(transfer.src)
    for axis in range(1, transfer.rank):
        bits |= transfer.dst.stride[axis] | transfer.src.stride[axis]
    return bits & -bits


@compiled
def unit_for(transfer: Transfer) -> int:
    unit = _aligned_unit(transfer)
    return SKEWED if unit < TUNING.skewed_below_unit and transfer.extent[0] >= TUNING.skewed_width else unit


@helper
def _ceil_log2(number: int) -> int:
    bits = 0
    while 1 << bits < number:
        bits += 1
    return bits


@compiled
def _set_axis(axis: Axis, extent: int, dst_stride: int, src_stride: int) -> None:
    axis.extent, axis.dst_stride, axis.src_stride = extent, dst_stride, src_stride
    axis.shift = 31 + _ceil_log2(extent)
    axis.magic = ceil_div(1 << axis.shift, extent)


@helper
def _copy_axis(axis: Axis, box: Transfer, number: int) -> None:
    _set_axis(axis, box.extent[number], box.dst.stride[number], box.src.stride[number])


@helper
def _launch(kernel: int, blocks_x: int, blocks_y: int, parameter: int, stream: int) -> bool:
    parameters = local(Word)
    parameters.value = parameter
    result = driver.cuLaunchKernel(kernel, blocks_x, blocks_y, 1, THREADS, 1, 1, 0, stream, parameters, 0)
    return ok(result, "cuLaunchKernel")


@helper
def _first_tile_kernel(transfer: Transfer) -> int:
    """Where the tile kernels for a transposing copy's items start in `Gpu.tile_kernels`; -1 if none suit it."""
    is_one_unit = _aligned_unit(transfer) == transfer.extent[0] and not is_paged(transfer)
    if not is_one_unit or not cross_axis(transfer, transfer.src) or byte_count(transfer) < TUNING.tile_bytes:
        return -1
    return _ceil_log2(transfer.extent[0]) * TILE_FORMS


@compiled
def prepare_kernels(gpu: Gpu, transfer: Transfer) -> None:
    """Loading takes the GIL, so it must come before any lock that the GIL's holder may be waiting for."""
    first = _first_tile_kernel(transfer)
    if first >= 0 and gpu.rows_kernel and not gpu.tile_kernels[first]:
        load_tile_kernels(gpu, first)


@helper
def _tile_form(box: Transfer) -> int:
    """The form that covers axes 1 and 2 with the fewest tiles; the square one unless another is much better."""
    unit, best, fewest = box.extent[0], 0, 0
    for form in range(TILE_FORMS):
        along = tile_along(unit, form)
        tiles = ceil_div(box.extent[1], along) * ceil_div(box.extent[2], tile_items(unit) // along)
        tiles *= 4 + abs(form - TILE_FORMS // 2)
        if form == 0 or tiles < fewest:
            best, fewest = form, tiles
    return best


@helper
def _launch_tiles(gpu: Gpu, box: Transfer, first_kernel: int, stream: int) -> bool:
    swap_axes(box, 2, cross_axis(box, box.src))
    form, shape = _tile_form(box), local(TileShape)
    along = tile_along(box.extent[0], form)
    across = tile_items(box.extent[0]) // along
    _copy_axis(shape.along, box, 1)
    _copy_axis(shape.across, box, 2)
    _set_axis(
        shape.axes[0], ceil_div(box.extent[2], across), across * box.dst.stride[2], across * box.src.stride[2]
    )
    _set_axis(
        shape.axes[1], ceil_div(box.extent[1], along), along * box.dst.stride[1], along * box.src.stride[1]
    )
    shape.rank = box.rank - 1
    blocks = shape.axes[0].extent * shape.axes[1].extent
    for number in range(3, box.rank):
        _copy_axis(shape.axes[number - 1], box, number)
        blocks *= box.extent[number]
    shape.dst, shape.src = first_byte(box.dst), first_byte(box.src)
    return _launch(gpu.tile_kernels[first_kernel + form], blocks, 1, address_of(shape), stream)


@helper
def _shape_rows(shape: RowShape, box: Transfer) -> None:
    """Repeat along the outermost axis; or, in a transposing copy, where a thread's reads are neighbours."""
    shape.unit = unit = unit_for(box)
    shape.width, shape.rank = box.extent[0], regular_rank(box) - 1
    cross = cross_axis(box, box.src)
    if cross:
        swap_axes(box, cross, shape.rank)
    for number in range(1, shape.rank):
        _copy_axis(shape.axes[number], box, number)
    if unit == SKEWED:
        _set_axis(shape.axes[0], ceil_div(shape.width + SKEWED_WORD - 1, SKEWED_WORD), 0, 0)
    else:
        _set_axis(shape.axes[0], shape.width // unit, unit, unit)

    if shape.rank:
        _copy_axis(shape.repeated, box, shape.rank)
    elif unit == SKEWED:
        shape.rank = 1
        _set_axis(shape.repeated, 1, 0, 0)
    else:
        _set_axis(shape.repeated, shape.width // unit, unit, unit)

    inner = 1
    for number in range(shape.rank):
        inner *= shape.axes[number].extent
    # Enough lanes that a block of threads covers adjacent memory at each step.
    repeats, steps = repeats_for(unit), shape.repeated.extent
    shape.lane_bits = _ceil_log2(min(ceil_div(THREADS, inner), ceil_div(steps, repeats)))
    shape.threads = inner * (ceil_div(steps, repeats << shape.lane_bits) << shape.lane_bits)


_SPARE_GROUPS = 4096  # idle groups of threads that cost less than another launch
_TABLE_BLOCKS = size_of(RowTable) // size_of(RowBlock)


class _Batch(Struct):
    """The next launch of the `rows` kernel, while blocks are being added to it."""

    stream: int
    count: int
    widest: int  # the most groups of threads that a block needs; every block gets that many
    needed: int
    shape_at: int  # of the shape that is being added; 0 if it is not in the table yet
    table: RowTable
    blocks: Annotated[list[RowBlock], _TABLE_BLOCKS]


@helper
def _clear(batch: _Batch) -> None:
    batch.count = batch.widest = batch.needed = batch.shape_at = 0
    batch.table.blocks_at = size_of(Word)


@compiled
def _flush(gpu: Gpu, batch: _Batch) -> bool:
    if batch.count == 0:
        return True
    table, nbytes = address_of(batch.table), batch.count * size_of(RowBlock)
    libc.memmove(table + batch.table.blocks_at, batch.blocks, nbytes)
    kernel = gpu.rows_kernel
    if batch.count == 1 and batch.table.blocks_at + nbytes <= min(BRIEF_TABLE_BYTES, TUNING.brief_bytes):
        kernel = gpu.brief_kernels[at(RowShape, table + batch.blocks[0].shape_at).unit]
    launched = _launch(kernel, batch.widest, batch.count, table, batch.stream)
    _clear(batch)
    return launched


@helper
def _add_rows(gpu: Gpu, batch: _Batch, box: Transfer) -> bool:
    shape, walk = local(RowShape), local(Walk)
    _shape_rows(shape, box)
    shape_bytes = address_of(shape.axes[shape.rank]) - address_of(shape)
    groups = ceil_div(shape.threads, THREADS)
    batch.shape_at = 0
    start_walk(walk, box, box.rank)
    while True:
        nbytes = (
            batch.table.blocks_at
            + (0 if batch.shape_at else shape_bytes)
            + (batch.count + 1) * size_of(RowBlock)
        )
        is_lopsided = (
            max(batch.widest, groups) * (batch.count + 1) > 2 * (batch.needed + groups) + _SPARE_GROUPS
        )
        if (nbytes > size_of(RowTable) or is_lopsided) and not _flush(gpu, batch):
            return False
        if not batch.shape_at:
            batch.shape_at = batch.table.blocks_at
            batch.table.blocks_at += shape_bytes
            libc.memmove(address_of(batch.table) + batch.shape_at, shape, shape_bytes)
        block = batch.blocks[batch.count]
        block.dst, block.src, block.shape_at = walk.dst, walk.src, batch.shape_at
        batch.count += 1
        batch.widest, batch.needed = max(batch.widest, groups), batch.needed + groups
        if not advance(walk, box):
            return True


@helper
def _add(gpu: Gpu, batch: _Batch, transfer: Transfer) -> bool:
    if transfer.rank == 1 and (transfer.extent[0] >= TUNING.engine_bytes or not can_launch(gpu, transfer)):
        dst, src = first_byte(transfer.dst), first_byte(transfer.src)
        return ok(driver.cuMemcpyAsync(dst, src, transfer.extent[0], batch.stream), "cuMemcpyAsync")
    split, box = local(Split), local(Transfer)
    plan_split(split, transfer, transfer.dst, LAUNCH_LIMIT)
    for number in range(split.count):
        take_box(box, transfer, split, number)
        normalise(box, box.dst)
        first_kernel = _first_tile_kernel(box)
        if first_kernel >= 0 and gpu.tile_kernels[first_kernel] > 0:
            added = _launch_tiles(gpu, box, first_kernel, batch.stream)
        else:
            added = _add_rows(gpu, batch, box)
        if not added:
            return False
    return True


@compiled
def enqueue(gpu: Gpu, transfers: Transfer, count: int, stream: int) -> bool:
    """Start copying independent Transfers whose memory the GPU can reach, in as few launches as will do."""
    batch = local(_Batch)
    batch.stream = stream
    _clear(batch)
    for number in range(count):
        if not _add(gpu, batch, transfers[number]):
            return False
    return _flush(gpu, batch)

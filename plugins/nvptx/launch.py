"""Launching kernels for Transfers, on a stream and without waiting."""

from typing import Annotated

from offload.core.boxes import Split, ceil_div, narrow, plan_split, take_box
from offload.core.contract import DECLINED, DONE, FAILED
from offload.core.transfer import (
    Side,
    Transfer,
    Walk,
    advance,
    byte_count,
    clone_into,
    first_byte,
    is_paged,
    normalise,
    start_walk,
)
from offload.native import Struct, Word, address_of, at, compiled, helper, libc, local, move_bytes, size_of

from . import driver
from .driver import ok
from .gpus import Gpu
from .kernels import PAGES_KERNEL_NUMBER
from .kernels.axes import LAUNCH_LIMIT, THREADS
from .kernels.rows import (
    SINGLE_BLOCK_BYTES,
    FillBlock,
    PagedBlock,
    PagedSide,
    RowBlock,
    RowShape,
    RowTable,
    SingleBlock,
)
from .kernels.tiles import TileShape
from .modules import load_optional_kernels
from .pointers import DEVICE, DEVICE_UNMAPPED, RING_SLOT
from .ring import SLOT_BYTES, is_ready
from .shapes import (
    first_tile_kernel,
    shape_fill,
    shape_pages,
    shape_rows,
    shape_tiles,
    should_trickle,
)
from .tuning import TUNING

_SPARE_GROUPS = 4096  # idle groups of threads that cost less than another launch
_TABLE_BLOCKS = size_of(RowTable) // size_of(RowBlock)


@helper
def can_launch(gpu: Gpu, transfer: Transfer) -> bool:
    return gpu.rows_kernel != 0 and DEVICE_UNMAPPED not in (transfer.dst.memory, transfer.src.memory)


@helper
def has_many_pages(transfer: Transfer) -> bool:
    return is_paged(transfer) and transfer.extent[transfer.rank - 1] > TUNING.many_pages


@helper
def missing_kernel(gpu: Gpu, transfer: Transfer) -> int:
    """The place in OPTIONAL_KERNELS of one that is wanted but not loaded yet, or -1."""
    first = PAGES_KERNEL_NUMBER if has_many_pages(transfer) else first_tile_kernel(transfer)
    return first if first >= 0 and gpu.rows_kernel and not gpu.optional_kernels[first] else -1


@compiled
def prepare_kernels(gpu: Gpu, transfers: Transfer, count: int) -> None:
    """Loading takes the GIL, so it must come before any lock that the GIL's holder may be waiting for."""
    for number in range(count):
        first = missing_kernel(gpu, transfers[number])
        if first >= 0:
            load_optional_kernels(gpu, first)


@compiled
def _launch(kernel: int, groups_x: int, groups_y: int, parameter: int, stream: int) -> bool:
    parameters = local(Word)
    parameters.value = parameter
    result = driver.cuLaunchKernel(kernel, groups_x, groups_y, 1, THREADS, 1, 1, 0, stream, parameters, 0)
    return ok(result, "cuLaunchKernel")


@helper
def _launch_tiles(gpu: Gpu, box: Transfer, first_kernel: int, stream: int) -> bool:
    shape = local(TileShape)
    form, tiles = shape_tiles(shape, box), 1
    for number in range(shape.rank):
        tiles *= shape.axes[number].extent
    return _launch(gpu.optional_kernels[first_kernel + form], tiles, 1, address_of(shape), stream)


@helper
def _list_pages(listed: PagedSide, side: Side, box: Transfer, place: int) -> None:
    """Put a side's index where the GPU can read it."""
    listed.first, listed.stride = first_byte(side), side.stride[box.rank - 1]
    listed.is_listed, listed.index = side.index != 0, place
    if side.index:
        move_bytes(place, side.index, 8 * box.extent[box.rank - 1])


@helper
def _launch_pages(gpu: Gpu, transfer: Transfer, stream: int) -> bool:
    """Two slots hold the indices in turn. A slot's event says when the kernel that read it has finished."""
    ring, block, box, axis = gpu.page_lists, local(PagedBlock), local(Transfer), transfer.rank - 1
    for start in range(0, transfer.extent[axis], TUNING.pages_per_launch):
        slot = ring.slots[start // TUNING.pages_per_launch % 2]
        if not ok(driver.cuEventSynchronize(slot.event), "cuEventSynchronize"):
            return False
        clone_into(box, transfer)
        narrow(box, axis, start, TUNING.pages_per_launch)
        _list_pages(block.dst, box.dst, box, slot.pinned)
        _list_pages(block.src, box.src, box, slot.pinned + SLOT_BYTES // 2)
        shape_pages(block, box)
        kernel, groups = gpu.optional_kernels[PAGES_KERNEL_NUMBER], ceil_div(block.threads, THREADS)
        if not _launch(kernel, groups, 1, address_of(block), stream):
            return False
        if not ok(driver.cuEventRecord(slot.event, stream), "cuEventRecord"):
            return False
    return True


@compiled
def _try_pages(gpu: Gpu, box: Transfer, stream: int) -> int:
    if not has_many_pages(box) or gpu.optional_kernels[PAGES_KERNEL_NUMBER] <= 0:
        return DECLINED
    ring, outcome = gpu.page_lists, DECLINED
    libc.pthread_mutex_lock(ring.mutex)
    if is_ready(ring, ring.slots[0]) and is_ready(ring, ring.slots[1]):
        outcome = DONE if _launch_pages(gpu, box, stream) else FAILED
    libc.pthread_mutex_unlock(ring.mutex)
    return outcome


class _Batch(Struct):
    """The next launch of the `rows` kernel, while blocks are being added to it."""

    stream: int
    may_wait: bool
    count: int
    widest: int  # the most groups of threads that a block needs; every block gets that many
    needed: int
    shape_at: int  # of the latest shape, which the next blocks may share; 0 if there is none
    table: RowTable
    blocks: Annotated[list[RowBlock], _TABLE_BLOCKS]


@helper
def _clear(batch: _Batch) -> None:
    batch.count = batch.widest = batch.needed = batch.shape_at = 0
    batch.table.blocks_at = size_of(Word)


@helper
def _stored_size(shape: RowShape) -> int:
    return address_of(shape.axes[shape.rank]) - address_of(shape)


@helper
def _is_short(shape: RowShape) -> bool:
    """Whether it fits in a SingleBlock's share of the parameters."""
    return size_of(SingleBlock) - size_of(RowShape) + _stored_size(shape) <= SINGLE_BLOCK_BYTES


@compiled
def _flush(gpu: Gpu, batch: _Batch) -> bool:
    if batch.count == 0:
        return True
    table, first, single = address_of(batch.table), batch.blocks[0], local(SingleBlock)
    shape = at(RowShape, table + first.shape_at)
    if batch.count == 1 and _is_short(shape):
        single.dst, single.src = first.dst, first.src
        move_bytes(single.shape, shape, _stored_size(shape))
        kernel, parameter = gpu.single_block_kernels[shape.unit], address_of(single)
    else:
        move_bytes(table + batch.table.blocks_at, batch.blocks, batch.count * size_of(RowBlock))
        kernel, parameter = gpu.rows_kernel, table
    launched = _launch(kernel, batch.widest, batch.count, parameter, batch.stream)
    _clear(batch)
    return launched


@helper
def _try_trickle(gpu: Gpu, box: Transfer, stream: int) -> int:
    block = local(SingleBlock)
    shape_rows(block.shape, box)
    kernel = gpu.trickle_kernels[block.shape.unit]
    if not (kernel and _is_short(block.shape)):
        return DECLINED
    in_flight = TUNING.upload_in_flight if box.src.memory < DEVICE else TUNING.download_in_flight
    groups = ceil_div(block.shape.threads * in_flight, byte_count(box) * THREADS)
    block.dst, block.src = first_byte(box.dst), first_byte(box.src)
    block.turns = ceil_div(block.shape.threads, groups * THREADS)
    return DONE if _launch(kernel, groups, 1, address_of(block), stream) else FAILED


@helper
def _has_room(batch: _Batch, shape: RowShape, groups: int) -> bool:
    count, shape_bytes = batch.count + 1, 0 if batch.shape_at else _stored_size(shape)
    is_lopsided = max(batch.widest, groups) * count > 2 * (batch.needed + groups) + _SPARE_GROUPS
    return (
        batch.table.blocks_at + shape_bytes + count * size_of(RowBlock) <= size_of(RowTable)
        and not is_lopsided
    )


@helper
def _add_rows(gpu: Gpu, batch: _Batch, box: Transfer) -> bool:
    """Add a block for each page, all with one shape."""
    shape, walk = local(RowShape), local(Walk)
    shape_rows(shape, box)
    groups = ceil_div(shape.threads, THREADS)
    latest, nbytes = at(RowShape, address_of(batch.table) + batch.shape_at), _stored_size(shape)
    if batch.shape_at and (latest.rank != shape.rank or libc.memcmp(latest, shape, nbytes)):
        batch.shape_at = 0
    start_walk(walk, box, box.rank)
    while _has_room(batch, shape, groups) or _flush(gpu, batch):
        if not batch.shape_at:
            batch.shape_at = batch.table.blocks_at
            batch.table.blocks_at += _stored_size(shape)
            move_bytes(address_of(batch.table) + batch.shape_at, shape, _stored_size(shape))
        block = batch.blocks[batch.count]
        block.dst, block.src, block.shape_at = walk.dst, walk.src, batch.shape_at
        batch.count += 1
        batch.widest, batch.needed = max(batch.widest, groups), batch.needed + groups
        if not advance(walk, box):
            return True
    return False


@helper
def _suits_copy_engine(row: Transfer, is_alone: bool) -> bool:
    """It starts sooner than a kernel, but has half the speed on a slot, which is in the CPU's caches."""
    if row.extent[0] <= TUNING.small_bytes:
        return is_alone
    return row.extent[0] >= TUNING.engine_bytes and RING_SLOT not in (row.dst.memory, row.src.memory)


@helper
def _add_box(gpu: Gpu, batch: _Batch, box: Transfer) -> bool:
    first_kernel, outcome = first_tile_kernel(box), DECLINED
    if first_kernel >= 0 and gpu.optional_kernels[first_kernel] > 0:
        return _launch_tiles(gpu, box, first_kernel, batch.stream)
    if should_trickle(box):
        outcome = _try_trickle(gpu, box, batch.stream)
    elif batch.may_wait:
        outcome = _try_pages(gpu, box, batch.stream)
    return _add_rows(gpu, batch, box) if outcome == DECLINED else outcome == DONE


@helper
def _add(gpu: Gpu, batch: _Batch, transfer: Transfer, is_alone: bool) -> bool:
    if transfer.rank == 1 and (_suits_copy_engine(transfer, is_alone) or not can_launch(gpu, transfer)):
        dst, src = first_byte(transfer.dst), first_byte(transfer.src)
        return ok(driver.cuMemcpyAsync(dst, src, transfer.extent[0], batch.stream), "cuMemcpyAsync")
    split, box = local(Split), local(Transfer)
    plan_split(split, transfer, transfer.dst, LAUNCH_LIMIT)
    for number in range(split.count):
        take_box(box, transfer, split, number)
        normalise(box, box.dst)
        if not _add_box(gpu, batch, box):
            return False
    return True


@compiled
def enqueue(gpu: Gpu, transfers: Transfer, count: int, stream: int, may_wait: bool = True) -> bool:
    """Start copying independent Transfers whose memory the GPU can reach, in as few launches as will do.

    `may_wait` lets it wait for earlier launches, to reuse the memory that long lists of pages travel in.
    """
    batch = local(_Batch)
    batch.stream, batch.may_wait = stream, may_wait
    _clear(batch)
    for number in range(count):
        if not _add(gpu, batch, transfers[number], count == 1):
            return False
    return _flush(gpu, batch)


@compiled
def enqueue_fill(gpu: Gpu, transfer: Transfer, stream: int) -> bool:
    """The pattern travels in the kernel's parameters."""
    split, box, block = local(Split), local(Transfer), local(FillBlock)
    plan_split(split, transfer, transfer.dst, LAUNCH_LIMIT)
    for number in range(split.count):
        take_box(box, transfer, split, number)
        shape_fill(block, box)
        if not _launch(gpu.fill_kernel, ceil_div(block.shape.threads, THREADS), 1, address_of(block), stream):
            return False
    return True

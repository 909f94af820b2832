"""The `kernel` route: launching kernels for Blocks, on a stream and without waiting for them."""

from errno import EIO
from typing import Annotated

from offload.core.errors import fail
from offload.device.contract import DECLINED, DONE, FAILED, ExecutionPolicy
from offload.native import Struct, Word, address_of, at, compiled, helper, libc, local, move_bytes, size_of
from offload.transfer.blocks import Block, are_alike, converts, is_paged, is_unread, page_count
from offload.transfer.builder import BlockBuilder, normalise, put_pages_last
from offload.transfer.chunks import Split, plan_split, take_chunk
from offload.transfer.layouts import DST, byte_count, ceil_div
from offload.transfer.walk import Walk, advance, start_walk

from .gpus import Gpu
from .kernels import converting_rows_kernel, page_group
from .kernels.axes import LAUNCH_LIMIT, THREADS, UNITS
from .kernels.rows import (
    SINGLE_BLOCK_BYTES,
    FillBlock,
    RowBlock,
    RowShape,
    RowTable,
    SingleBlock,
)
from .kernels.tiles import TILE_FORMS, TileShape
from .kinds import DEVICE, DEVICE_UNMAPPED, PINNED_IN_PIECES, farther_kind
from .legs import are_threads_converting, find_gpu_leg
from .modules import launch_kernel, load_optional_kernels, optional_kernel
from .page_launches import Layers, count_layers, launch_pages
from .shapes import first_tile_kernel, shape_fill, shape_rows, shape_tiles, unit_for
from .tuning import TUNING

_IDLE_THREAD_BLOCKS = 4096  # so many that find no work cost less than another launch
_TABLE_BLOCKS = size_of(RowTable) // size_of(RowBlock)


@helper
def can_launch(gpu: Gpu, block: Block) -> bool:
    return gpu.rows_kernel != 0 and DEVICE_UNMAPPED not in (block.dst.region.kind, block.src.region.kind)


@helper
def has_page_kernels(gpu: Gpu, block: Block) -> bool:
    return optional_kernel(gpu, page_group(block.layout)) > 0


@helper
def _wants_page_kernel(block: Block, layers: int) -> bool:
    """The `rows` kernel takes each page as a block of its own. That suits a few that do not interleave."""
    if not is_paged(block):
        return False
    interleave = (
        block.layout.paged_axis < block.layout.rank - 1 and byte_count(block.layout) >= TUNING.tile_bytes
    )
    return is_unread(block) or interleave or layers * page_count(block) > TUNING.many_pages


@helper
def missing_kernel(gpu: Gpu, block: Block, count: int) -> int:
    """The number of an unloaded optional kernel that this block of a batch of `count` wants; or -1."""
    if not gpu.rows_kernel:
        return -1
    if converts(block) and not optional_kernel(gpu, converting_rows_kernel(block.layout)):
        return converting_rows_kernel(block.layout)
    first = page_group(block.layout) if _wants_page_kernel(block, count) else first_tile_kernel(block)
    return first if first >= 0 and not optional_kernel(gpu, first) else -1


@helper
def _prepare_for_block(gpu: Gpu, block: Block, count: int) -> bool:
    for _ in range(1 + converts(block)):
        first = missing_kernel(gpu, block, count)
        if first >= 0:
            load_optional_kernels(gpu, first)
    if is_unread(block) and not has_page_kernels(gpu, block):
        return False
    return not converts(block) or optional_kernel(gpu, converting_rows_kernel(block.layout)) > 0


@compiled
def prepare_kernels(gpu: Gpu, blocks: Block, count: int, is_staged: bool = False) -> bool:
    """Load the optional kernels that these blocks want. False means that they cannot do without one.

    Loading takes the GIL. So it must come before a ring's mutex, for which the GIL's holder may be waiting.
    """
    leg = local(BlockBuilder)
    for number in range(count):
        block = blocks[number]
        if number and are_alike(block, blocks[number - 1], UNITS[-1]):
            continue
        if is_staged and converts(block) and are_threads_converting(block):
            find_gpu_leg(leg, block)
            block = leg.block
        if not _prepare_for_block(gpu, block, count):
            return False
    return True


@helper
def _launch_tiles(gpu: Gpu, chunk: BlockBuilder, first_kernel: int, stream: int) -> bool:
    shape = local(TileShape)
    form, places = shape_tiles(shape, chunk), 1
    for number in range(shape.rank):
        places *= shape.axes[number].extent
    thread_blocks = places if form < TILE_FORMS else ceil_div(places, THREADS)
    return launch_kernel(
        optional_kernel(gpu, first_kernel + form), thread_blocks, 1, address_of(shape), stream
    )


class NextLaunch(Struct):
    """The next launch of the `rows` kernel, while blocks are being added to it."""

    stream: int
    kernel: int  # the bytewise one, or a Conversion's
    count: int
    widest: int  # the most thread blocks that any of its blocks needs; each of them gets that many
    needed: int  # by all of them together
    shape_at: int  # of the latest shape, which the next blocks may share; 0 if there is none
    table: RowTable
    blocks: Annotated[list[RowBlock], _TABLE_BLOCKS]


@helper
def _clear(launch: NextLaunch) -> None:
    launch.count = launch.widest = launch.needed = launch.shape_at = 0
    launch.table.blocks_at = size_of(Word)


@helper
def _stored_size(shape: RowShape) -> int:
    return address_of(shape.axes[shape.rank]) - address_of(shape)


@helper
def _is_short(shape: RowShape) -> bool:
    """Whether it fits in a SingleBlock's share of the parameters."""
    return size_of(SingleBlock) - size_of(RowShape) + _stored_size(shape) <= SINGLE_BLOCK_BYTES


@compiled
def flush_launch(gpu: Gpu, launch: NextLaunch) -> bool:
    if launch.count == 0:
        return True
    table, first, single = address_of(launch.table), launch.blocks[0], local(SingleBlock)
    shape = at(RowShape, table + first.shape_at)
    if launch.count == 1 and launch.kernel == gpu.rows_kernel and _is_short(shape):
        single.dst, single.src = first.dst, first.src
        move_bytes(single.shape, shape, _stored_size(shape))
        kernel, parameter = gpu.single_block_kernels[shape.unit], address_of(single)
    else:
        move_bytes(table + launch.table.blocks_at, launch.blocks, launch.count * size_of(RowBlock))
        kernel, parameter = launch.kernel, table
    launched = launch_kernel(kernel, launch.widest, launch.count, parameter, launch.stream)
    _clear(launch)
    return launched


@helper
def _should_trickle(block: Block, policy: ExecutionPolicy) -> bool:
    """Whether a full grid would wait for the bus for long enough to hold up the caller's kernels."""
    is_across_bus = PINNED_IN_PIECES <= farther_kind(block) < DEVICE
    is_long = not is_paged(block) and not converts(block) and byte_count(block.layout) >= TUNING.trickle_bytes
    return policy.is_queued != 0 and is_across_bus and is_long


@helper
def _try_trickle(gpu: Gpu, chunk: BlockBuilder, stream: int) -> int:
    block, parameter = chunk.block, local(SingleBlock)
    shape_rows(parameter.shape, chunk, THREADS)
    kernel = gpu.trickle_kernels[parameter.shape.unit]
    if not (kernel and _is_short(parameter.shape)):
        return DECLINED
    in_flight = TUNING.upload_in_flight if block.src.region.kind < DEVICE else TUNING.download_in_flight
    thread_blocks = ceil_div(parameter.shape.threads * in_flight, byte_count(block.layout) * THREADS)
    parameter.dst, parameter.src = block.dst.address, block.src.address
    parameter.turns = ceil_div(parameter.shape.threads, thread_blocks * THREADS)
    return DONE if launch_kernel(kernel, thread_blocks, 1, address_of(parameter), stream) else FAILED


@helper
def _has_room(launch: NextLaunch, shape: RowShape, thread_blocks: int) -> bool:
    count, shape_bytes = launch.count + 1, 0 if launch.shape_at else _stored_size(shape)
    grid, needed = max(launch.widest, thread_blocks) * count, launch.needed + thread_blocks
    fits = launch.table.blocks_at + shape_bytes + count * size_of(RowBlock) <= size_of(RowTable)
    return fits and grid <= 2 * needed + _IDLE_THREAD_BLOCKS


@helper
def _add_block(gpu: Gpu, launch: NextLaunch, shape: RowShape, dst: int, src: int) -> bool:
    thread_blocks = ceil_div(shape.threads, THREADS)
    if not (_has_room(launch, shape, thread_blocks) or flush_launch(gpu, launch)):
        return False
    if not launch.shape_at:
        launch.shape_at = launch.table.blocks_at
        launch.table.blocks_at += _stored_size(shape)
        move_bytes(address_of(launch.table) + launch.shape_at, shape, _stored_size(shape))
    added = launch.blocks[launch.count]
    added.dst, added.src, added.shape_at = dst, src, launch.shape_at
    launch.count += 1
    launch.widest, launch.needed = max(launch.widest, thread_blocks), launch.needed + thread_blocks
    return True


@compiled
def _add_rows(gpu: Gpu, launch: NextLaunch, chunk: BlockBuilder, layers: Block, count: int) -> bool:
    """Add a chunk of the first layer, and the same of the others: a block for each page, of one shape."""
    shape, walk = local(RowShape), local(Walk)
    kernel = (
        optional_kernel(gpu, converting_rows_kernel(chunk.layout))
        if converts(chunk.block)
        else gpu.rows_kernel
    )
    if launch.count and kernel != launch.kernel and not flush_launch(gpu, launch):
        return False
    launch.kernel = kernel
    put_pages_last(chunk)
    shape_rows(
        shape,
        chunk,
        TUNING.busy_threads * (TUNING.widest_unit_factor if unit_for(chunk.block) == UNITS[-1] else 1),
    )
    latest = at(RowShape, address_of(launch.table) + launch.shape_at)
    if launch.shape_at and (latest.rank != shape.rank or libc.memcmp(latest, shape, _stored_size(shape))):
        launch.shape_at = 0
    start_walk(walk, chunk.block, chunk.layout.rank)
    while True:
        dst, src = walk.dst - layers.dst.address, walk.src - layers.src.address
        for number in range(count):
            if not _add_block(
                gpu, launch, shape, dst + layers[number].dst.address, src + layers[number].src.address
            ):
                return False
        if not advance(walk, chunk.block):
            return True


@helper
def _launch_alone(gpu: Gpu, chunk: BlockBuilder, stream: int, policy: ExecutionPolicy) -> int:
    """By a kernel that takes just one block, if the chunk wants one of those."""
    first_kernel = first_tile_kernel(chunk.block)
    if first_kernel >= 0 and optional_kernel(gpu, first_kernel) > 0:
        return DONE if _launch_tiles(gpu, chunk, first_kernel, stream) else FAILED
    return _try_trickle(gpu, chunk, stream) if _should_trickle(chunk.block, policy) else DECLINED


@helper
def begin_launches(launch: NextLaunch, stream: int) -> None:
    launch.stream = stream
    _clear(launch)


@compiled
def add_to_launches(gpu: Gpu, launch: NextLaunch, blocks: Block, most: int, policy: ExecutionPolicy) -> int:
    """Add the first block, and perhaps those after it that are alike. Returns how many, or 0 on failure.

    Blocks share as few launches as will do. `flush_launch` makes the last.
    """
    split, chunk, layers = local(Split), local(BlockBuilder), local(Layers)
    plan_split(split, blocks, DST, LAUNCH_LIMIT)
    layers.gpu, layers.stream, layers.blocks = gpu, launch.stream, blocks
    layers.count = count_layers(blocks, most) if split.count == 1 else 1
    looks_up = has_page_kernels(gpu, blocks) and _wants_page_kernel(blocks, layers.count)
    if is_unread(blocks) and not looks_up:
        return fail(EIO, "the kernels that read an index on the GPU could not be loaded")
    for number in range(split.count):
        take_chunk(chunk, blocks, split, number)
        normalise(chunk, DST)
        if looks_up:
            outcome = DONE if launch_pages(layers, chunk.block, policy) else FAILED
        else:
            outcome = _launch_alone(gpu, chunk, launch.stream, policy)
            layers.count = layers.count if outcome == DECLINED else 1
        if outcome == FAILED or (
            outcome == DECLINED and not _add_rows(gpu, launch, chunk, blocks, layers.count)
        ):
            return 0
    return layers.count


@compiled
def launch_kernels(gpu: Gpu, blocks: Block, count: int, stream: int, policy: ExecutionPolicy) -> bool:
    """Start copying independent Blocks whose memory the GPU can reach."""
    launch, number = local(NextLaunch), 0
    begin_launches(launch, stream)
    while number < count:
        taken = add_to_launches(gpu, launch, blocks[number], count - number, policy)
        if not taken:
            return False
        number += taken
    return flush_launch(gpu, launch)


@compiled
def launch_fill(gpu: Gpu, block: Block, stream: int) -> bool:
    """The pattern travels in the kernel's parameters, so it is read before this returns."""
    split, chunk, parameter = local(Split), local(BlockBuilder), local(FillBlock)
    plan_split(split, block, DST, LAUNCH_LIMIT)
    for number in range(split.count):
        take_chunk(chunk, block, split, number)
        shape_fill(parameter, chunk)
        thread_blocks = ceil_div(parameter.shape.threads, THREADS)
        if not launch_kernel(gpu.fill_kernel, thread_blocks, 1, address_of(parameter), stream):
            return False
    return True

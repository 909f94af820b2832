"""The threaded strided copy within host memory. It serves the host plugin, and staging for GPUs."""

from ..native import (
    Pointer,
    Struct,
    address_of,
    call,
    compiled,
    fence,
    helper,
    libc,
    local,
    static,
    words,
)
from ..transfer.blocks import Block, converts, cross_axis, is_paged, regular_rank
from ..transfer.builder import BlockBuilder, begin_from, swap_axes
from ..transfer.chunks import Split, plan_split, take_chunk
from ..transfer.layouts import DST, SRC, byte_count, ceil_div, row_bytes
from ..transfer.walk import Walk, advance, read_axis, start_walk
from .pages import PAGE_LOOPS
from .pool import POOL, share_out
from .rows import Plane, copy_plane, square_side, transpose_plane
from .tuning import HOST_TUNING


class _Converter(Struct):
    convert_chunk: int  # the function's address, so that a program that converts nothing need not load it


CONVERTER = static(_Converter)


@helper
def _arrange(chunk: BlockBuilder) -> bool:
    """Bring to axes 1 and 2 the two that the inner loops should take. True asks for them to be tiled."""
    axes, cross = chunk.layout.axes, cross_axis(chunk.block, SRC)
    if cross:
        swap_axes(chunk, 2, cross)
    longest, few = 1, HOST_TUNING.few_rows
    if (
        regular_rank(chunk.block) > 2
        and axes[1].extent < few
        and row_bytes(chunk.layout) <= HOST_TUNING.short_width
    ):
        for number in range(2, regular_rank(chunk.block)):
            if axes[number].extent >= 2 * axes[longest].extent and axes[longest].extent < few:
                longest = number
    if longest > 1:
        swap_axes(chunk, 2, longest)
        swap_axes(chunk, 1, 2)
    return (cross != 0 or longest > 1) and axes[1].extent * axes[2].extent >= HOST_TUNING.smallest_tile


@helper
def _copy_in_tiles(dst: int, src: int, plane: Plane) -> None:
    """Use up each cache line of both sides while it is at hand."""
    inner, outer = plane.inner, plane.outer
    length, height = inner.extent, outer.extent
    tile_height = min(height, HOST_TUNING.tile_side)
    tile_length = HOST_TUNING.tile_side * (HOST_TUNING.tile_side // tile_height)
    for top in range(0, height, tile_height):
        for left in range(0, length, tile_length):
            inner.extent, outer.extent = min(tile_length, length - left), min(tile_height, height - top)
            to = dst + top * outer.dst_stride + left * inner.dst_stride
            start = src + top * outer.src_stride + left * inner.src_stride
            if square_side(plane):
                transpose_plane(to, start, plane)
            else:
                copy_plane(to, start, plane)
    inner.extent, outer.extent = length, height


@compiled
def move_chunk(chunk: BlockBuilder, streaming: bool, is_woven: bool) -> None:
    """Copy on this thread. It reorders the chunk's axes. If `streaming`, a `fence` must follow."""
    if converts(chunk.block):
        call(CONVERTER.convert_chunk, chunk, streaming, is_woven)
        return
    if is_paged(chunk.block) and PAGE_LOOPS.try_copy and call(PAGE_LOOPS.try_copy, chunk):
        return
    is_tiled, walk, plane = _arrange(chunk), local(Walk), local(Plane)
    start_walk(walk, chunk.block, 3)
    plane.width, plane.streaming = row_bytes(chunk.layout), streaming
    # Prefetching past a strand would take the next one's lines away from the thread that is writing it.
    plane.write_ahead = 0 if is_woven else HOST_TUNING.prefetch_bytes
    read_axis(plane.inner, chunk.layout, walk, 1)
    read_axis(plane.outer, chunk.layout, walk, 2)
    while True:
        if is_tiled:
            _copy_in_tiles(walk.dst, walk.src, plane)
        else:
            copy_plane(walk.dst, walk.src, plane)
        if not advance(walk, chunk.block):
            break


@helper
def _scatters_closely(block: Block) -> bool:
    """Whether threads would keep taking the same few cache lines from each other."""
    if not (
        block.dst.pages and block.layout.rank == 2 and row_bytes(block.layout) <= HOST_TUNING.short_width
    ):
        return False
    listing = block.paging.listings[DST]
    return (listing.highest - listing.lowest) * abs(
        block.layout.axes[1].dst_stride
    ) <= HOST_TUNING.contended_span


@helper
def _work_of(block: Block) -> int:
    """The time that a copy takes, as the size of a flat one. Each row pays for the lines around it too."""
    layout = block.layout
    nbytes, width = byte_count(layout), row_bytes(layout)
    if converts(block):
        width = max(width, row_bytes(layout, SRC))
        nbytes = nbytes // row_bytes(layout) * width
    if layout.rank == 1:
        return nbytes
    gap = max(abs(layout.axes[1].dst_stride), abs(layout.axes[1].src_stride)) - width
    gap = HOST_TUNING.page_gap if regular_rank(block) == 1 else min(max(gap, 0), 128)
    work = nbytes + nbytes // width * (8 + gap)
    return min(work, HOST_TUNING.work_per_thread) if _scatters_closely(block) else work


class _Job(Struct):
    """What the threads share. They number the pieces of all the blocks in one sequence."""

    blocks: Pointer[Block]
    count: int
    piece_ends: int  # the address of a running total of pieces, with an entry for each Block
    work_per_piece: int
    streaming: bool
    strand_bytes: int
    threads: int
    share: int  # the pieces that a thread starts with


@helper
def _split_for(split: Split, job: _Job, block: Block) -> int:
    """Returns the number of pieces. Of n pieces, each takes every nth chunk; mostly that is just one."""
    pieces = ceil_div(_work_of(block), job.work_per_piece)
    limit = ceil_div(byte_count(block.layout), pieces) + 63
    limit = max(limit, HOST_TUNING.smallest_transposed_piece if cross_axis(block, SRC) else 0)
    is_woven = 0 < job.strand_bytes < limit
    plan_split(split, block, DST, job.strand_bytes if is_woven else limit)
    return min(pieces, split.count) if is_woven else split.count


@compiled
def _move_piece(job: _Job, number: int) -> None:
    ends = words(job.piece_ends)
    piece = number % job.share * job.threads + number // job.share if job.strand_bytes else number
    if piece >= ends[job.count - 1]:
        return
    low, high = 0, job.count - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if ends[middle] <= piece else (low, middle)
    block, split, chunk = job.blocks[low], local(Split), local(BlockBuilder)
    pieces = _split_for(split, job, block)
    for chunk_number in range(piece - (ends[low] - pieces), split.count, pieces):
        take_chunk(chunk, block, split, chunk_number)
        move_chunk(chunk, job.streaming, pieces < split.count)
    if job.streaming:
        fence()


@compiled
def move(blocks: Block, count: int, streaming: bool, is_cached: bool, strand_bytes: int) -> None:
    """Copy `count` normalised Blocks that do not depend on each other.

    `streaming` says that the destination is too large to stay in the cache. `is_cached` says that both
    sides may be in this core's cache, which makes other threads worth less. Unless it is 0,
    `strand_bytes` has the threads take turns along the destination, each for no more than that.
    """
    work = 0
    for number in range(count):
        work += _work_of(blocks[number])
    threads = min(work // HOST_TUNING.work_per_thread, POOL.size)
    is_shared = threads > 1 and (work >= HOST_TUNING.cached_work or not is_cached)
    piece_ends = libc.malloc(8 * count) if is_shared else 0
    if not piece_ends:
        whole = local(BlockBuilder)
        for number in range(count):
            begin_from(whole, blocks[number])
            move_chunk(whole, streaming, False)
        if streaming:
            fence()
        return

    job, split = local(_Job), local(Split)
    job.blocks, job.count, job.piece_ends, job.streaming = blocks, count, piece_ends, streaming
    job.strand_bytes, share = strand_bytes, ceil_div(work, threads)
    wanted = min(HOST_TUNING.pieces_per_thread, share // HOST_TUNING.work_per_thread)
    job.work_per_piece = min(ceil_div(share, wanted), HOST_TUNING.largest_piece)
    pieces = 0
    for number in range(count):
        pieces += _split_for(split, job, blocks[number])
        words(piece_ends)[number] = pieces
    job.threads = threads = min(threads, pieces)
    job.share = ceil_div(pieces, threads)
    share_out(
        address_of(_move_piece), address_of(job), job.share * threads if strand_bytes else pieces, threads
    )
    libc.free(piece_ends)

"""The threaded strided copy within host memory. It serves the host plugin, and staging for GPUs."""

from ..native import Struct, address_of, at, compiled, fence, helper, libc, local, words
from .boxes import Split, ceil_div, plan_split, take_box
from .pool import POOL, share_out
from .rows import Loop, Plane, copy_plane, square_side, transpose_plane
from .transfer import (
    Transfer,
    Walk,
    advance,
    byte_count,
    clone_into,
    cross_axis,
    regular_rank,
    start_walk,
    swap_axes,
)
from .tuning import HOST_TUNING


@helper
def _arrange(box: Transfer) -> bool:
    """Bring to axes 1 and 2 the two that the inner loops should take. True asks for them to be tiled."""
    cross = cross_axis(box, box.src)
    if cross:
        swap_axes(box, 2, cross)
    longest, few = 1, HOST_TUNING.few_rows
    if box.rank > 2 and box.extent[1] < few and box.extent[0] <= HOST_TUNING.short_width:
        for axis in range(2, regular_rank(box)):
            if box.extent[axis] >= 2 * box.extent[longest] and box.extent[longest] < few:
                longest = axis
    if longest > 1:
        swap_axes(box, 2, longest)
        swap_axes(box, 1, 2)
    return (cross != 0 or longest > 1) and box.extent[1] * box.extent[2] >= HOST_TUNING.smallest_tile


@helper
def _read_axis(loop: Loop, box: Transfer, walk: Walk, axis: int) -> None:
    loop.count, loop.dst_stride, loop.src_stride = 1, 0, 0
    if axis < walk.first_axis:
        loop.count, loop.dst_stride, loop.src_stride = (
            box.extent[axis],
            box.dst.stride[axis],
            box.src.stride[axis],
        )


@helper
def _copy_in_tiles(dst: int, src: int, plane: Plane) -> None:
    """Use up each cache line of both sides while it is at hand."""
    inner, outer = plane.inner, plane.outer
    length, height = inner.count, outer.count
    tile_height = min(height, HOST_TUNING.tile_side)
    tile_length = HOST_TUNING.tile_side * (HOST_TUNING.tile_side // tile_height)
    for top in range(0, height, tile_height):
        for left in range(0, length, tile_length):
            inner.count, outer.count = min(tile_length, length - left), min(tile_height, height - top)
            to = dst + top * outer.dst_stride + left * inner.dst_stride
            start = src + top * outer.src_stride + left * inner.src_stride
            if square_side(plane):
                transpose_plane(to, start, plane)
            else:
                copy_plane(to, start, plane)
    inner.count, outer.count = length, height


@compiled
def _move_box(box: Transfer, streaming: bool) -> None:
    """Copy on this thread. It reorders the box's axes."""
    is_tiled, walk, plane = _arrange(box), local(Walk), local(Plane)
    start_walk(walk, box, 3)
    plane.width, plane.streaming = box.extent[0], streaming
    _read_axis(plane.inner, box, walk, 1)
    _read_axis(plane.outer, box, walk, 2)
    while True:
        if is_tiled:
            _copy_in_tiles(walk.dst, walk.src, plane)
        else:
            copy_plane(walk.dst, walk.src, plane)
        if not advance(walk, box):
            break
    if streaming:
        fence()


@helper
def _work_of(transfer: Transfer) -> int:
    """The time that a copy takes, as the size of a flat one. Each row pays for the lines around it too."""
    nbytes, width = byte_count(transfer), transfer.extent[0]
    if transfer.rank == 1:
        return nbytes
    gap = max(abs(transfer.dst.stride[1]), abs(transfer.src.stride[1])) - width
    return nbytes + nbytes // width * (8 + min(max(gap, 0), 128))


class _Job(Struct):
    transfers: int
    count: int
    piece_ends: int  # the address of a running total of pieces, with an entry for each Transfer
    work_per_piece: int
    streaming: bool


@helper
def _split_for(split: Split, job: _Job, transfer: Transfer) -> None:
    pieces = ceil_div(_work_of(transfer), job.work_per_piece)
    plan_split(split, transfer, transfer.dst, ceil_div(byte_count(transfer), pieces) + 63)


@compiled
def _move_piece(job: _Job, piece: int) -> None:
    ends = words(job.piece_ends)
    low, high = 0, job.count - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if ends[middle] <= piece else (low, middle)
    transfer, split, box = at(Transfer, job.transfers)[low], local(Split), local(Transfer)
    _split_for(split, job, transfer)
    take_box(box, transfer, split, piece - (ends[low] - split.count))
    _move_box(box, job.streaming)


@compiled
def move(transfers: Transfer, count: int, streaming: bool, is_cached: bool) -> None:
    """Copy `count` normalised Transfers that do not depend on each other.

    `streaming` says that the destination is too large to stay in the cache, and `is_cached` that both
    sides may be in this core's, which makes other threads worth less.
    """
    work = 0
    for number in range(count):
        work += _work_of(transfers[number])
    threads = min(work // HOST_TUNING.work_per_thread, POOL.size)
    is_shared = threads > 1 and (work >= HOST_TUNING.cached_work or not is_cached)
    piece_ends = libc.malloc(8 * count) if is_shared else 0
    if not piece_ends:
        box = local(Transfer)
        for number in range(count):
            clone_into(box, transfers[number])
            _move_box(box, streaming)
        return

    job, split = local(_Job), local(Split)
    job.transfers, job.count, job.piece_ends, job.streaming = (
        address_of(transfers),
        count,
        piece_ends,
        streaming,
    )
    share = ceil_div(work, threads)
    wanted = min(HOST_TUNING.pieces_per_thread, share // HOST_TUNING.work_per_thread)
    job.work_per_piece = min(ceil_div(share, wanted), HOST_TUNING.largest_piece)
    pieces = 0
    for number in range(count):
        _split_for(split, job, transfers[number])
        pieces += split.count
        words(piece_ends)[number] = pieces
    share_out(address_of(_move_piece), address_of(job), pieces, threads)
    libc.free(piece_ends)

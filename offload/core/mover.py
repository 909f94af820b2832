"""The threaded strided copy within host memory. It serves the host plugin, and staging for GPUs."""

from ..native import Struct, address_of, at, compiled, fence, helper, libc, local, words
from .boxes import Split, ceil_div, plan_split, take_box
from .pool import POOL, share_out
from .rows import copy_rows, square_side, transpose_squares
from .transfer import (
    Transfer,
    Walk,
    advance,
    byte_count,
    clone_into,
    cross_axis,
    start_walk,
    swap_axes,
)
from .tuning import HOST_TUNING

_FEW_ROWS = 8  # a loop over fewer spends its time starting and ending


class _Axis(Struct):
    extent: int
    dst_stride: int
    src_stride: int


@helper
def _read_axis(axis: _Axis, box: Transfer, walk: Walk, number: int) -> None:
    if number < walk.first_axis:
        axis.extent, axis.dst_stride, axis.src_stride = (
            box.extent[number],
            box.dst.stride[number],
            box.src.stride[number],
        )
    else:
        axis.extent, axis.dst_stride, axis.src_stride = 1, 0, 0


@helper
def _move_tile(dst: int, src: int, width: int, along: _Axis, across: _Axis, streaming: bool) -> None:
    side = square_side(width) if along.dst_stride == width == across.src_stride else 0
    squares = along.extent // side if side else 0
    squared_lines = across.extent - across.extent % side if squares else 0
    for line in range(0, squared_lines, max(side, 1)):
        transpose_squares(
            dst + line * across.dst_stride,
            across.dst_stride,
            src + line * width,
            along.src_stride,
            width,
            squares,
        )
    for line in range(0 if squares * side < along.extent else squared_lines, across.extent):
        done = squares * side if line < squared_lines else 0
        first_dst = dst + line * across.dst_stride + done * along.dst_stride
        first_src = src + line * across.src_stride + done * along.src_stride
        copy_rows(
            first_dst, along.dst_stride, first_src, along.src_stride, width, along.extent - done, streaming
        )


@compiled
def _move_box(box: Transfer, streaming: bool) -> None:
    """Copy on this thread, in tiles over two axes, so that each cache line is used up while it is at hand."""
    cross = cross_axis(box, box.src)
    if cross:
        swap_axes(box, 2, cross)
    walk, along, across = local(Walk), local(_Axis), local(_Axis)
    start_walk(walk, box, 3)
    _read_axis(along, box, walk, 1)
    _read_axis(across, box, walk, 2)

    is_tiled = cross != 0
    if along.extent < min(_FEW_ROWS, across.extent) and box.extent[0] <= 64:
        along, across, is_tiled = across, along, True
    height, length = tile_height, tile_length = across.extent, along.extent
    if is_tiled:
        tile_height = min(height, HOST_TUNING.tile_planes)
        tile_length = HOST_TUNING.tile_rows * (HOST_TUNING.tile_planes // tile_height)

    while True:
        for top in range(0, height, tile_height):
            for left in range(0, length, tile_length):
                along.extent, across.extent = min(tile_length, length - left), min(tile_height, height - top)
                dst = walk.dst + top * across.dst_stride + left * along.dst_stride
                src = walk.src + top * across.src_stride + left * along.src_stride
                _move_tile(dst, src, box.extent[0], along, across, streaming)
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
def move(transfers: Transfer, count: int, streaming: bool) -> None:
    """Copy `count` normalised Transfers that do not depend on each other.

    `streaming` says that the destination is too large to stay in the cache.
    """
    work = 0
    for number in range(count):
        work += _work_of(transfers[number])
    threads = min(work // HOST_TUNING.work_per_thread, POOL.size)
    piece_ends = libc.malloc(8 * count) if threads > 1 else 0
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

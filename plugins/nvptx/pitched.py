"""The `driver` route: the driver's own copies, and the ladder down when it refuses one.

    cuMemcpy3D -> cuMemcpy2D for each plane -> cuMemcpy2DUnaligned -> one copy per row

Every descriptor is bias-corrected: its pointers are the block's first bytes, and its position fields are
zero. The driver rejects a pointer outside its allocation, even when the position leads back inside.
"""

from offload.core.errors import log_fallback
from offload.device.contract import DECLINED, DONE, FAILED
from offload.native import Struct, compiled, helper, libc, local, size_of
from offload.transfer.blocks import Block, Side, regular_rank, side_of
from offload.transfer.layouts import DST, SRC, row_bytes, stride
from offload.transfer.walk import Walk, advance, start_walk

from . import driver
from .contexts import finish, is_legacy_stream_forbidden
from .driver import (
    CU_MEMORYTYPE_DEVICE,
    CU_MEMORYTYPE_HOST,
    CU_STREAM_LEGACY,
    CUDA_MEMCPY2D,
    CUDA_MEMCPY3D,
    CUDA_SUCCESS,
    REFUSALS,
    noted,
)
from .kinds import DEVICE, PAGEABLE, farther_kind, host_side
from .pointers import bytes_to_border
from .row_lists import RowList, add_row, begin_rows


@helper
def _has_whole_planes(block: Block, side: int) -> bool:
    """cuMemcpy3D gives the distance between planes as a number of rows."""
    rows, planes = block.layout.axes[1], block.layout.axes[2]
    pitch, distance = stride(rows, side), stride(planes, side)
    return distance % pitch == 0 and distance // pitch >= rows.extent


@helper
def pitched_rank(block: Block) -> int:
    """How many axes one driver call can cover. It would report success for a pitch of 0, and copy wrongly."""
    rank, rows = regular_rank(block), block.layout.axes[1]
    if rank < 2 or min(rows.dst_stride, rows.src_stride) < row_bytes(block.layout):
        return 1
    return 3 if rank > 2 and _has_whole_planes(block, DST) and _has_whole_planes(block, SRC) else 2


class _Box(Struct):
    """What one call covers."""

    dst: int
    src: int
    width: int
    height: int
    depth: int


@helper
def _memory_type(side: Side) -> int:
    return CU_MEMORYTYPE_DEVICE if side.region.kind >= DEVICE else CU_MEMORYTYPE_HOST


@helper
def _copy_volume(block: Block, box: _Box, stream: int) -> int:
    copy, axes = local(CUDA_MEMCPY3D), block.layout.axes
    libc.memset(copy, 0, size_of(CUDA_MEMCPY3D))
    copy.width, copy.height, copy.depth = box.width, box.height, box.depth
    for fields, side, address in ((copy.dst, block.dst, box.dst), (copy.src, block.src, box.src)):
        fields.memory_type, fields.host, fields.device = _memory_type(side), address, address
    copy.dst.pitch, copy.dst.height = axes[1].dst_stride, axes[2].dst_stride // axes[1].dst_stride
    copy.src.pitch, copy.src.height = axes[1].src_stride, axes[2].src_stride // axes[1].src_stride
    return noted(driver.cuMemcpy3DAsync(copy, stream), "cuMemcpy3DAsync")


@helper
def _copy_plane(block: Block, box: _Box, stream: int, is_unaligned: bool) -> int:
    copy, axes = local(CUDA_MEMCPY2D), block.layout.axes
    libc.memset(copy, 0, size_of(CUDA_MEMCPY2D))
    copy.width, copy.height = box.width, box.height
    for fields, side, address in ((copy.dst, block.dst, box.dst), (copy.src, block.src, box.src)):
        fields.memory_type, fields.host, fields.device = _memory_type(side), address, address
    copy.dst.pitch, copy.src.pitch = axes[1].dst_stride, axes[1].src_stride
    if is_unaligned:
        return noted(driver.cuMemcpy2DUnaligned(copy), "cuMemcpy2DUnaligned")
    return noted(driver.cuMemcpy2DAsync(copy, stream), "cuMemcpy2DAsync")


@helper
def _fit_box(box: _Box, block: Block, walk: Walk, rank: int, copied: int) -> None:
    """Find the largest box that follows the bytes already `copied` at this stop of the walk.

    That is all of them at once, unless the host's memory was pinned in several pieces. The driver refuses a
    copy that crosses a border between those.
    """
    axes, host = block.layout.axes, host_side(block)
    width, height, depth = (
        axes[0].extent,
        axes[1].extent if rank > 1 else 1,
        axes[2].extent if rank > 2 else 1,
    )
    x, y, z = copied % width, copied // width % height, copied // width // height
    box.dst, box.src = walk.dst + x, walk.src + x
    for number in range(1, rank):
        box.dst += (y if number == 1 else z) * axes[number].dst_stride
        box.src += (y if number == 1 else z) * axes[number].src_stride
    room = bytes_to_border(side_of(block, host).region, box.dst if host == DST else box.src)
    box.width, box.height, box.depth = min(width - x, room), 1, 1
    if rank > 1 and box.width == width:
        box.height = min(height - y, 1 + (room - width) // stride(axes[1], host))
    if rank > 2 and box.height == height:
        plane_span = (height - 1) * stride(axes[1], host) + width
        box.depth = min(depth - z, 1 + (room - plane_span) // stride(axes[2], host))


@compiled
def start_calls(block: Block, rows: RowList, rank: int, is_unaligned: bool) -> int:
    """Start the whole block with calls that cover `rank` axes each. Returns the driver's result."""
    walk, box, nbytes, copied = local(Walk), local(_Box), 1, 0
    start_walk(walk, block, rank)
    for number in range(rank):
        nbytes *= block.layout.axes[number].extent
    while True:
        _fit_box(box, block, walk, rank, copied)
        if box.depth > 1:
            result = _copy_volume(block, box, rows.stream)
        elif box.height > 1:
            result = _copy_plane(block, box, rows.stream, is_unaligned)
        else:
            result = add_row(rows, box.dst, box.src, box.width)
        copied = (copied + box.width * box.height * box.depth) % nbytes
        if result != CUDA_SUCCESS or (copied == 0 and not advance(walk, block)):
            return result


@helper
def _has_another_way(block: Block) -> bool:
    """Whether a refusal of the last rung can be got round, rather than reported.

    The driver refuses a row that starts in pinned memory and ends outside it; staging can take that. And the
    dispatcher can relay between two GPUs through the host.
    """
    is_between_devices = min(block.dst.region.ordinal, block.src.region.ordinal) >= 0
    return block.layout.rank > 1 or is_between_devices or farther_kind(block) == PAGEABLE


@compiled
def start_by_driver(block: Block, stream: int, may_wait: bool) -> int:
    """Without `may_wait` it declines at the first refusal, since the lower rungs can wait."""
    rank, rows = pitched_rank(block), local(RowList)
    begin_rows(rows, stream, 0)
    if rank == 3:
        result = start_calls(block, rows, 3, False)
        if result not in REFUSALS:
            return DONE if result == CUDA_SUCCESS else FAILED
        if not may_wait:
            return DECLINED
        log_fallback("the driver refused cuMemcpy3D: copying plane by plane")
    if rank >= 2:
        result = start_calls(block, rows, 2, False)
        if result not in REFUSALS:
            return DONE if result == CUDA_SUCCESS else FAILED
        if not may_wait:
            return DECLINED
        log_fallback("the driver refused cuMemcpy2D: trying cuMemcpy2DUnaligned")
        result = result if is_legacy_stream_forbidden() else start_calls(block, rows, 2, True)
        if result not in REFUSALS:
            # This call takes no stream and runs on the default one, which our caller would not wait for.
            return DONE if finish(CU_STREAM_LEGACY, result == CUDA_SUCCESS) else FAILED
        log_fallback("the driver refused cuMemcpy2DUnaligned: copying row by row")
    result = start_calls(block, rows, 1, False)
    if result in REFUSALS and _has_another_way(block):
        return DECLINED
    return DONE if result == CUDA_SUCCESS else FAILED

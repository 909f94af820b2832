"""The `driver` route: the driver's own copies, and the ladder down when it refuses one.

    cuMemcpy3D -> cuMemcpy2D for each plane -> cuMemcpy2DUnaligned -> one copy per row

Every descriptor is bias-corrected: its pointers are the block's first bytes, and its position fields are
zero. The driver rejects a pointer outside its allocation, even when the position leads back inside.
"""

from offload.core.errors import log_fallback
from offload.device.contract import DECLINED, DONE, FAILED
from offload.native import compiled, helper, libc, local, size_of
from offload.transfer.blocks import Block, Side, regular_rank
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
    ok,
)
from .pointers import DEVICE, PAGEABLE, farther_kind

_REFUSALS = (
    driver.CUDA_ERROR_INVALID_VALUE,
    driver.CUDA_ERROR_PEER_ACCESS_UNSUPPORTED,
    driver.CUDA_ERROR_PEER_ACCESS_NOT_ENABLED,
    driver.CUDA_ERROR_NOT_SUPPORTED,
)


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


@helper
def _memory_type(side: Side) -> int:
    return CU_MEMORYTYPE_DEVICE if side.region.kind >= DEVICE else CU_MEMORYTYPE_HOST


@helper
def _copy_volume(block: Block, walk: Walk, stream: int) -> int:
    copy, axes = local(CUDA_MEMCPY3D), block.layout.axes
    libc.memset(copy, 0, size_of(CUDA_MEMCPY3D))
    copy.width, copy.height, copy.depth = axes[0].extent, axes[1].extent, axes[2].extent
    for fields, side, address in ((copy.dst, block.dst, walk.dst), (copy.src, block.src, walk.src)):
        fields.memory_type, fields.host, fields.device = _memory_type(side), address, address
    copy.dst.pitch, copy.dst.height = axes[1].dst_stride, axes[2].dst_stride // axes[1].dst_stride
    copy.src.pitch, copy.src.height = axes[1].src_stride, axes[2].src_stride // axes[1].src_stride
    return driver.cuMemcpy3DAsync(copy, stream)


@helper
def _copy_plane(block: Block, walk: Walk, stream: int, is_unaligned: bool) -> int:
    copy, axes = local(CUDA_MEMCPY2D), block.layout.axes
    libc.memset(copy, 0, size_of(CUDA_MEMCPY2D))
    copy.width, copy.height = axes[0].extent, axes[1].extent
    for fields, side, address in ((copy.dst, block.dst, walk.dst), (copy.src, block.src, walk.src)):
        fields.memory_type, fields.host, fields.device = _memory_type(side), address, address
    copy.dst.pitch, copy.src.pitch = axes[1].dst_stride, axes[1].src_stride
    return driver.cuMemcpy2DUnaligned(copy) if is_unaligned else driver.cuMemcpy2DAsync(copy, stream)


@compiled
def _try_rung(block: Block, stream: int, rank: int, is_unaligned: bool) -> int:
    """Start the whole block with calls that cover `rank` axes each. Returns the driver's result."""
    walk = local(Walk)
    start_walk(walk, block, rank)
    while True:
        if rank == 3:
            result = _copy_volume(block, walk, stream)
        elif rank == 2:
            result = _copy_plane(block, walk, stream, is_unaligned)
        else:
            result = driver.cuMemcpyAsync(walk.dst, walk.src, row_bytes(block.layout), stream)
        if result != driver.CUDA_SUCCESS or not advance(walk, block):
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
    rank = pitched_rank(block)
    if rank == 3:
        result = _try_rung(block, stream, 3, False)
        if result not in _REFUSALS:
            return DONE if ok(result, "cuMemcpy3DAsync") else FAILED
        if not may_wait:
            return DECLINED
        log_fallback("the driver refused cuMemcpy3D: copying plane by plane")
    if rank >= 2:
        result = _try_rung(block, stream, 2, False)
        if result not in _REFUSALS:
            return DONE if ok(result, "cuMemcpy2DAsync") else FAILED
        if not may_wait:
            return DECLINED
        log_fallback("the driver refused cuMemcpy2D: trying cuMemcpy2DUnaligned")
        result = result if is_legacy_stream_forbidden() else _try_rung(block, stream, 2, True)
        if result not in _REFUSALS:
            # This call takes no stream and runs on the default one, which our caller would not wait for.
            return DONE if finish(CU_STREAM_LEGACY, ok(result, "cuMemcpy2DUnaligned")) else FAILED
        log_fallback("the driver refused cuMemcpy2DUnaligned: copying row by row")
    result = _try_rung(block, stream, 1, False)
    if result in _REFUSALS and _has_another_way(block):
        return DECLINED
    return DONE if ok(result, "cuMemcpyAsync") else FAILED

"""The `driver` route: the driver's own copies, and the ladder down when it refuses one.

    cuMemcpy3D -> cuMemcpy2D for each plane -> cuMemcpy2DUnaligned -> one copy per row

Every descriptor is bias-corrected: its pointers are the block's first bytes, and its position fields are
zero. The driver rejects a pointer outside its allocation, even when the position leads back inside.
"""

from offload.core.contract import DECLINED, DONE, FAILED
from offload.core.errors import log_fallback
from offload.core.transfer import Side, Transfer, Walk, advance, regular_rank, start_walk
from offload.native import compiled, helper, libc, local, size_of

from . import driver
from .driver import (
    CU_MEMORYTYPE_DEVICE,
    CU_MEMORYTYPE_HOST,
    CU_STREAM_LEGACY,
    CUDA_MEMCPY2D,
    CUDA_MEMCPY3D,
    ok,
)
from .gpus import finish
from .pointers import DEVICE

_REFUSALS = (
    driver.CUDA_ERROR_INVALID_VALUE,
    driver.CUDA_ERROR_PEER_ACCESS_UNSUPPORTED,
    driver.CUDA_ERROR_PEER_ACCESS_NOT_ENABLED,
    driver.CUDA_ERROR_NOT_SUPPORTED,
)


@helper
def _stacks(transfer: Transfer, side: Side) -> bool:
    pitch, plane = side.stride[1], side.stride[2]
    return plane % pitch == 0 and plane // pitch >= transfer.extent[1]


@helper
def pitched_rank(transfer: Transfer) -> int:
    """How many axes one driver call can cover. It would report success for a pitch of 0, and copy wrongly."""
    rank = regular_rank(transfer)
    if rank < 2 or min(transfer.dst.stride[1], transfer.src.stride[1]) < transfer.extent[0]:
        return 1
    return 3 if rank > 2 and _stacks(transfer, transfer.dst) and _stacks(transfer, transfer.src) else 2


@helper
def _memory_type(side: Side) -> int:
    return CU_MEMORYTYPE_DEVICE if side.memory >= DEVICE else CU_MEMORYTYPE_HOST


@helper
def _copy_volume(transfer: Transfer, walk: Walk, stream: int) -> int:
    copy = local(CUDA_MEMCPY3D)
    libc.memset(copy, 0, size_of(CUDA_MEMCPY3D))
    copy.width, copy.height, copy.depth = transfer.extent[0], transfer.extent[1], transfer.extent[2]
    for fields, side, address in ((copy.dst, transfer.dst, walk.dst), (copy.src, transfer.src, walk.src)):
        fields.memory_type, fields.host, fields.device = _memory_type(side), address, address
        fields.pitch, fields.height = side.stride[1], side.stride[2] // side.stride[1]
    return driver.cuMemcpy3DAsync(copy, stream)


@helper
def _copy_plane(transfer: Transfer, walk: Walk, stream: int, is_unaligned: bool) -> int:
    copy = local(CUDA_MEMCPY2D)
    libc.memset(copy, 0, size_of(CUDA_MEMCPY2D))
    copy.width, copy.height = transfer.extent[0], transfer.extent[1]
    for fields, side, address in ((copy.dst, transfer.dst, walk.dst), (copy.src, transfer.src, walk.src)):
        fields.memory_type, fields.host, fields.device = _memory_type(side), address, address
        fields.pitch = side.stride[1]
    return driver.cuMemcpy2DUnaligned(copy) if is_unaligned else driver.cuMemcpy2DAsync(copy, stream)


@compiled
def _try_rung(transfer: Transfer, stream: int, rank: int, is_unaligned: bool) -> int:
    """Copy the whole block with calls that cover `rank` axes each. Returns the driver's result."""
    walk = local(Walk)
    start_walk(walk, transfer, rank)
    while True:
        if rank == 3:
            result = _copy_volume(transfer, walk, stream)
        elif rank == 2:
            result = _copy_plane(transfer, walk, stream, is_unaligned)
        else:
            result = driver.cuMemcpyAsync(walk.dst, walk.src, transfer.extent[0], stream)
        if result != driver.CUDA_SUCCESS or not advance(walk, transfer):
            return result


@helper
def _descend(transfer: Transfer, stream: int) -> int:
    rank = pitched_rank(transfer)
    if rank == 3:
        result = _try_rung(transfer, stream, 3, False)
        if result not in _REFUSALS:
            return DONE if ok(result, "cuMemcpy3DAsync") else FAILED
        log_fallback("the driver refused cuMemcpy3D: copying plane by plane")
    if rank >= 2:
        result = _try_rung(transfer, stream, 2, False)
        if result not in _REFUSALS:
            return DONE if ok(result, "cuMemcpy2DAsync") else FAILED
        log_fallback("the driver refused cuMemcpy2D: trying cuMemcpy2DUnaligned")
        result = _try_rung(transfer, stream, 2, True)
        if result not in _REFUSALS:
            # It takes no stream, and runs on the default one.
            return DONE if finish(CU_STREAM_LEGACY, ok(result, "cuMemcpy2DUnaligned")) else FAILED
        log_fallback("the driver refused cuMemcpy2DUnaligned: copying row by row")
    result = _try_rung(transfer, stream, 1, False)
    # The dispatcher then goes through the host, or has each row checked: one may run out of a pinned range.
    if result in _REFUSALS and (transfer.rank > 1 or min(transfer.dst.ordinal, transfer.src.ordinal) >= 0):
        return DECLINED
    return DONE if ok(result, "cuMemcpyAsync") else FAILED


@compiled
def copy_by_driver(transfer: Transfer, stream: int) -> int:
    outcome = _descend(transfer, stream)
    # A blocking call would need this too: it may return before an upload or a copy within a device ends.
    return outcome if finish(stream, outcome != FAILED) else FAILED


@compiled
def enqueue_by_driver(transfer: Transfer, stream: int) -> int:
    """Only the top rung, since the lower ones may wait."""
    result = _try_rung(transfer, stream, pitched_rank(transfer), False)
    if result in _REFUSALS:
        return DECLINED
    return DONE if ok(result, "the driver's asynchronous copy") else FAILED

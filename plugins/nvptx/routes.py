"""Which route a checked Transfer takes. The thresholds are in `tuning`."""

from offload.core.contract import note_route
from offload.core.transfer import HOST, WIDE_ROW, Transfer, byte_count, cross_axis
from offload.native import Text, compiled, helper

from .gpus import Gpu
from .launch import can_launch
from .pitched import pitched_rank
from .pointers import CPU_ONLY, PAGEABLE, PINNED
from .tuning import TUNING

# In a batch, the greatest of its Transfers' routes serves them all.
AUTO, KERNEL, STAGED_ON_GPU, STAGED, DRIVER, DECLINE = range(6)
BY_NAME = {"auto": AUTO, "driver": DRIVER, "kernel": KERNEL, "staged": STAGED}


@helper
def is_between_gpus(transfer: Transfer) -> bool:
    dst, src = transfer.dst.ordinal, transfer.src.ordinal
    return dst != src and min(dst, src) >= 0


@compiled
def _take(route: int, transfer: Transfer, reason: Text) -> int:
    if route == KERNEL:
        note_route(transfer, "kernel", reason)
    elif route == DRIVER:
        note_route(transfer, "driver", reason)
    elif route != DECLINE:
        note_route(transfer, "staged", reason)
    elif is_between_gpus(transfer):
        note_route(transfer, "relay", reason)
    else:
        note_route(transfer, "rows", reason)
    return route


@helper
def _choose_for_pinned(transfer: Transfer, is_alone: bool) -> int:
    is_upload, width = transfer.src.ordinal == HOST, transfer.extent[0]
    if byte_count(transfer) < TUNING.narrow_bytes:
        return _take(KERNEL, transfer, "a small block in pinned memory")
    if (
        is_upload
        and transfer.rank > 1
        and transfer.src.stride[transfer.rank - 1] * transfer.src.stride[1] == 0
    ):
        return _take(STAGED, transfer, "a broadcast source should cross the bus only once")
    host = transfer.src if is_upload else transfer.dst
    narrow = TUNING.narrow_upload_width if is_upload else TUNING.narrow_download_width
    if width < narrow or cross_axis(transfer, transfer.src):
        for axis in range(1, transfer.rank):
            if abs(host.stride[axis]) == width and width * transfer.extent[axis] >= narrow:
                return _take(
                    STAGED_ON_GPU, transfer, "the pinned side is in order, and the GPU rearranges it"
                )
    if width < narrow:
        return _take(STAGED, transfer, "the bus is slow for narrow rows, so threads pack them")
    wide = TUNING.driver_upload_width if is_upload else TUNING.driver_download_width
    if is_alone and width >= wide and pitched_rank(transfer) == transfer.rank:
        return _take(DRIVER, transfer, "wide rows of pinned memory")
    return _take(KERNEL, transfer, "the GPU reaches pinned memory directly")


@compiled
def choose_route(gpu: Gpu, transfer: Transfer, is_alone: bool) -> int:
    """`is_alone` is False in a batch, which a call of the driver for each block would slow down."""
    is_flat, preferred = transfer.rank == 1, TUNING.preferred_route
    lesser_memory = min(transfer.dst.memory, transfer.src.memory)
    crosses_bus = min(transfer.dst.ordinal, transfer.src.ordinal) == HOST

    if is_between_gpus(transfer):
        if is_flat or preferred == DRIVER or (transfer.extent[0] >= WIDE_ROW and pitched_rank(transfer) > 1):
            return _take(DRIVER, transfer, "two GPUs")
        return _take(DECLINE, transfer, "narrow rows between two GPUs are packed, moved flat and unpacked")
    if lesser_memory == CPU_ONLY:
        route = STAGED if can_launch(gpu, transfer) or (is_flat and is_alone) else DECLINE
        return _take(route, transfer, "the host memory is only partly pinned")
    if not can_launch(gpu, transfer):
        return _take(DRIVER, transfer, "kernels are not loaded, or cannot reach the memory")
    if (
        preferred == DRIVER
        or (preferred == STAGED and crosses_bus)
        or (preferred == KERNEL and lesser_memory >= PINNED)
    ):
        return _take(preferred, transfer, "OFFLOAD_NVPTX_ROUTE asks for it")

    if lesser_memory == PAGEABLE:
        if is_flat and is_alone and transfer.extent[0] <= TUNING.small_pageable_bytes:
            return _take(DRIVER, transfer, "a small flat copy")
        return _take(STAGED, transfer, "pageable memory goes through pinned slots")
    if is_flat and is_alone:
        return _take(DRIVER, transfer, "a flat copy")
    if lesser_memory == PINNED and crosses_bus:
        return _choose_for_pinned(transfer, is_alone)
    return _take(KERNEL, transfer, "both sides are in the GPU's reach")

"""Which route a checked Transfer takes. The thresholds are in `tuning`."""

from offload.core.boxes import packed_size
from offload.core.contract import note_route
from offload.core.pool import POOL
from offload.core.transfer import (
    HOST,
    WIDE_ROW,
    Side,
    Transfer,
    byte_count,
    cross_axis,
    has_one_source_row,
    regular_rank,
    repeats_pattern,
)
from offload.native import Text, compiled, helper

from .gpus import Gpu
from .kernels.rows import LONGEST_PATTERN, SKEWED
from .launch import can_launch, has_many_pages, missing_kernel
from .pitched import pitched_rank
from .pointers import CPU_ONLY, DEVICE, PAGEABLE, PINNED
from .shapes import first_tile_kernel, unit_for
from .tuning import TUNING

# In a batch, the greatest of its Transfers' routes serves them all.
AUTO, KERNEL, STAGED_ON_GPU, STAGED, DRIVER, FILL, DECLINE = range(7)
BY_NAME = {"auto": AUTO, "driver": DRIVER, "kernel": KERNEL, "staged": STAGED}


@helper
def is_between_gpus(transfer: Transfer) -> bool:
    dst, src = transfer.dst.ordinal, transfer.src.ordinal
    return dst != src and min(dst, src) >= 0


@compiled
def wasteful_bytes(transfer: Transfer) -> int:
    """What crosses the bus, if a kernel would reach the host in small, split or repeated pieces; else 0."""
    nbytes, unit, width = byte_count(transfer), unit_for(transfer), transfer.extent[0]
    transposes = cross_axis(transfer, transfer.src) != 0
    has_quick_tiles = width >= TUNING.bus_tile_item and first_tile_kernel(transfer) >= 0
    if transposes and transfer.src.memory < DEVICE and not has_quick_tiles:
        return nbytes // width * max(width, TUNING.smallest_read)
    # The ends of skewed rows are written byte by byte.
    is_piecemeal = (
        transfer.dst.memory < DEVICE and transfer.rank > 1 if unit == SKEWED else unit < TUNING.bus_unit
    )
    return nbytes if is_piecemeal or transposes or packed_size(transfer) < nbytes else 0


@compiled
def _take(route: int, transfer: Transfer, reason: Text) -> int:
    if route in (KERNEL, FILL):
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
def _longest_run(transfer: Transfer, side: Side) -> int:
    """How many of one side's bytes are adjacent, whatever the other side does."""
    run, grew = transfer.extent[0], True
    while grew:
        grew = False
        for axis in range(1, regular_rank(transfer)):
            if abs(side.stride[axis]) == run and transfer.extent[axis] > 1:
                run, grew = run * transfer.extent[axis], True
    return run


@helper
def _choose_for_pinned(transfer: Transfer, is_one_call: bool) -> int:
    is_upload, nbytes = transfer.src.ordinal == HOST, byte_count(transfer)
    host = transfer.src if is_upload else transfer.dst
    run, has_many_threads = _longest_run(transfer, host), POOL.size >= TUNING.many_threads
    is_wasteful = wasteful_bytes(transfer) >= TUNING.wasteful_bytes
    is_near = abs(host.stride[1]) < TUNING.driver_pitch
    if is_upload:
        is_narrow = has_many_threads and run < (WIDE_ROW if is_wasteful else TUNING.narrow_upload)
        # The engine leaves all of the GPU's cores to the kernels that run beside a queued copy.
        least_bytes = TUNING.trickle_bytes if transfer.is_queued and is_near else TUNING.driver_upload_bytes
        suits_driver = nbytes >= least_bytes and transfer.extent[0] >= TUNING.driver_upload_width
    else:
        is_narrow = run < (TUNING.narrow_download if has_many_threads else TUNING.narrow_download_alone)
        suits_driver = transfer.extent[0] >= WIDE_ROW and is_near

    if is_narrow and nbytes // run >= TUNING.narrow_rows:
        return _take(STAGED, transfer, "the bus is slow for narrow rows, so threads pack them")
    if is_one_call and suits_driver:
        return _take(DRIVER, transfer, "wide rows of pinned memory")
    if is_wasteful:
        return _take(
            STAGED_ON_GPU, transfer, "it crosses the bus in the host's order, and the GPU rearranges it"
        )
    return _take(KERNEL, transfer, "the GPU reaches pinned memory directly")


@helper
def _has_few_rows(transfer: Transfer) -> bool:
    """Pageable rows that are adjacent on the GPU are always quicker packed, and moved by one flat copy."""
    if min(transfer.dst.memory, transfer.src.memory) != PAGEABLE:
        return transfer.extent[1] <= TUNING.few_rows
    on_gpu = transfer.src if transfer.dst.memory == PAGEABLE else transfer.dst
    return transfer.extent[1] <= TUNING.few_pageable_rows and on_gpu.stride[1] != transfer.extent[0]


@helper
def _choose_by_speed(transfer: Transfer, is_alone: bool) -> int:
    """For memory that every route can serve, but for the kernel if it is pageable."""
    lesser_memory, nbytes = min(transfer.dst.memory, transfer.src.memory), byte_count(transfer)
    crosses_bus = lesser_memory < DEVICE and HOST in (transfer.dst.ordinal, transfer.src.ordinal)
    is_one_call = is_alone and pitched_rank(transfer) == transfer.rank
    if (
        is_one_call
        and transfer.rank == 1
        and (lesser_memory != PAGEABLE or nbytes <= TUNING.small_flat_bytes)
    ):
        return _take(DRIVER, transfer, "a flat copy")
    if not crosses_bus:
        return _take(KERNEL, transfer, "both sides are in the GPU's reach")
    if is_one_call and transfer.rank == 2 and nbytes <= TUNING.small_bytes and _has_few_rows(transfer):
        return _take(DRIVER, transfer, "a small block of few rows")
    if lesser_memory == PAGEABLE:
        return _take(STAGED, transfer, "pageable memory goes through pinned slots")
    return _choose_for_pinned(transfer, is_one_call)


@compiled
def choose_route(gpu: Gpu, transfer: Transfer, is_alone: bool) -> int:
    """`is_alone` is False in a batch, which a call of the driver for each block would slow down."""
    is_flat, preferred = transfer.rank == 1, TUNING.preferred_route
    lesser_memory = min(transfer.dst.memory, transfer.src.memory)
    if is_between_gpus(transfer):
        if is_flat or preferred == DRIVER or (transfer.extent[0] >= WIDE_ROW and pitched_rank(transfer) > 1):
            return _take(DRIVER, transfer, "two GPUs")
        return _take(DECLINE, transfer, "narrow rows between two GPUs are packed, moved flat and unpacked")
    if lesser_memory == CPU_ONLY:
        route = STAGED if can_launch(gpu, transfer) or (is_flat and is_alone) else DECLINE
        return _take(route, transfer, "the host memory is only partly pinned, or for reading")
    if not can_launch(gpu, transfer):
        return _take(DRIVER, transfer, "kernels are not loaded, or cannot reach the memory")

    # The fill kernel writes scattered items byte by byte, but spares a queue the threads that staging needs.
    is_pattern = has_one_source_row(transfer) if transfer.is_queued else repeats_pattern(transfer)
    is_short_pattern = is_pattern and transfer.extent[0] <= LONGEST_PATTERN
    if is_alone and is_short_pattern and transfer.src.memory == PAGEABLE and preferred in (AUTO, KERNEL):
        return _take(FILL, transfer, "a short pattern travels with the kernel")
    can_stage = HOST in (transfer.dst.ordinal, transfer.src.ordinal)
    if (
        preferred == DRIVER
        or (preferred == STAGED and can_stage)
        or (preferred == KERNEL and lesser_memory >= PINNED)
    ):
        return _take(preferred, transfer, "OFFLOAD_NVPTX_ROUTE asks for it")
    return _choose_by_speed(transfer, is_alone)


@helper
def route_for(gpu: Gpu, transfer: Transfer, is_alone: bool) -> int:
    """The check has chosen already, but as if the Transfer were alone."""
    return transfer.choice if is_alone else choose_route(gpu, transfer, False)


@helper
def _needs_threads(transfer: Transfer) -> bool:
    """A kernel would take ten times as long, and milliseconds, to write so many rows to the host."""
    is_tight = (
        transfer.dst.ordinal == HOST and transfer.rank > 1 and transfer.dst.stride[1] <= TUNING.tight_pitch
    )
    return is_tight and byte_count(transfer) // transfer.extent[0] >= TUNING.tight_rows


@helper
def route_on_stream(gpu: Gpu, transfer: Transfer, is_alone: bool, insists: bool) -> int:
    """A route on which the host never waits, or DECLINE. If the caller `insists`, a slower one will do."""
    route = route_for(gpu, transfer, is_alone)
    if route == FILL:
        return FILL
    if min(transfer.dst.memory, transfer.src.memory) < PINNED:
        return DECLINE
    if route == DRIVER and is_alone:
        return DRIVER
    # Listing pages in memory waits for the last list's launch, and loading a kernel may wait for all.
    is_best = route == KERNEL and not has_many_pages(transfer) and missing_kernel(gpu, transfer) < 0
    will_do = insists and can_launch(gpu, transfer) and not (route == STAGED and _needs_threads(transfer))
    return KERNEL if is_best or will_do else DECLINE

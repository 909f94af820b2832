"""Which route a batch of validated Blocks takes. The thresholds are in `tuning`."""

from offload.device.contract import ExecutionPolicy
from offload.hostcopy.pool import POOL
from offload.native import Struct, Text, compiled, helper, inline
from offload.transfer.blocks import (
    HOST,
    WIDE_ROW,
    Block,
    cross_axis,
    fills_device_with_narrow_rows,
    has_one_source_row,
    regular_rank,
    repeats_pattern,
)
from offload.transfer.layouts import DST, SRC, byte_count, packed_size, row_bytes, stride

from .gpus import Gpu, gpu_for, has_custom_context
from .kernels.rows import LONGEST_PATTERN, SKEWED
from .launch import can_launch, has_many_pages, missing_kernel
from .pitched import pitched_rank
from .pointers import CPU_ONLY, DEVICE, PAGEABLE, PINNED_IN_PIECES, farther_kind
from .shapes import first_tile_kernel, unit_for
from .tuning import TUNING

AUTO = 0  # only as `TUNING.preferred_route`
DRIVER = 1  # the driver's own copies; see `pitched`
KERNEL = 2  # see `launch`
FILL = 3  # the kernel that carries its pattern in its parameters
STAGED = 4  # through pinned slots, which threads pack or unpack; see `staging`
STAGED_ON_GPU = 5  # the same, but the GPU does the threads' part too
DECLINE = 6  # left to the dispatcher's fallbacks, or to a worker that may wait

BY_NAME = {"auto": AUTO, "driver": DRIVER, "kernel": KERNEL, "staged": STAGED}
_NAMES = {DRIVER: "driver", KERNEL: "kernel", FILL: "kernel", STAGED: "staged", STAGED_ON_GPU: "staged"}


class Reason(Struct):
    """Why a route was chosen, for `explain`."""

    text: Text


@inline
def _because(route: int, reason: Reason, text: Text) -> int:
    reason.text = text
    return route


@helper
def is_between_gpus(block: Block) -> bool:
    dst, src = block.dst.region.ordinal, block.src.region.ordinal
    return dst != src and min(dst, src) >= 0


@helper
def _has_host_side(block: Block) -> bool:
    return HOST in (block.dst.region.ordinal, block.src.region.ordinal)


@compiled
def wasteful_bytes(block: Block) -> int:
    """What crosses the bus, if a kernel would reach the host in small, split or repeated pieces; else 0."""
    nbytes, unit, width = byte_count(block.layout), unit_for(block), row_bytes(block.layout)
    transposes = cross_axis(block, SRC) != 0
    reads_host = block.src.region.kind < DEVICE
    if transposes and reads_host and not (width >= TUNING.bus_tile_item and first_tile_kernel(block) >= 0):
        return nbytes // width * max(width, TUNING.smallest_read)
    if unit == SKEWED:  # the ends of such rows are written byte by byte
        is_piecemeal = block.dst.region.kind < DEVICE and block.layout.rank > 1
    else:
        is_piecemeal = unit < TUNING.bus_unit
    return nbytes if is_piecemeal or transposes or packed_size(block.layout) < nbytes else 0


@helper
def _longest_run(block: Block, side: int) -> int:
    """How many of one side's bytes are adjacent, whatever the other side does."""
    run, grew = row_bytes(block.layout), True
    while grew:
        grew = False
        for number in range(1, regular_rank(block)):
            axis = block.layout.axes[number]
            if abs(stride(axis, side)) == run and axis.extent > 1:
                run, grew = run * axis.extent, True
    return run


@helper
def _choose_for_pinned(reason: Reason, block: Block, is_one_call: bool, policy: ExecutionPolicy) -> int:
    layout, host = block.layout, SRC if block.src.region.ordinal == HOST else DST
    nbytes, run, has_many_threads = (
        byte_count(layout),
        _longest_run(block, host),
        POOL.size >= TUNING.many_threads,
    )
    is_wasteful = wasteful_bytes(block) >= TUNING.wasteful_bytes
    is_near = layout.rank == 1 or abs(stride(layout.axes[1], host)) < TUNING.driver_pitch
    if host == SRC:
        is_narrow = has_many_threads and run < (WIDE_ROW if is_wasteful else TUNING.narrow_upload)
        # The copy engine leaves all the multiprocessors to the kernels that run beside a queued copy.
        least_bytes = TUNING.trickle_bytes if policy.is_queued and is_near else TUNING.driver_upload_bytes
        suits_driver = nbytes >= least_bytes and row_bytes(layout) >= TUNING.driver_upload_width
    else:
        is_narrow = run < (TUNING.narrow_download if has_many_threads else TUNING.narrow_download_alone)
        suits_driver = row_bytes(layout) >= WIDE_ROW and is_near

    if is_narrow and nbytes // run >= TUNING.narrow_rows:
        return _because(STAGED, reason, "the bus is slow for narrow rows, so threads pack them")
    if is_one_call and suits_driver:
        return _because(DRIVER, reason, "wide rows of pinned memory")
    if is_wasteful:
        return _because(
            STAGED_ON_GPU, reason, "it crosses the bus in the host's order, and the GPU rearranges it"
        )
    return _because(KERNEL, reason, "the GPU reaches pinned memory directly")


@helper
def _has_few_rows(block: Block) -> bool:
    """Pageable rows that are adjacent on the GPU are always quicker packed, and moved by one flat copy."""
    rows = block.layout.axes[1]
    if farther_kind(block) != PAGEABLE:
        return rows.extent <= TUNING.few_rows
    pitch_on_gpu = rows.src_stride if block.dst.region.kind == PAGEABLE else rows.dst_stride
    return rows.extent <= TUNING.few_pageable_rows and pitch_on_gpu != row_bytes(block.layout)


@helper
def _choose_by_speed(reason: Reason, block: Block, is_alone: bool, policy: ExecutionPolicy) -> int:
    """For memory that every route can serve, but for the kernel if it is pageable."""
    kind, nbytes, rank = farther_kind(block), byte_count(block.layout), block.layout.rank
    is_one_call = is_alone and kind != PINNED_IN_PIECES and pitched_rank(block) == rank
    if is_one_call and rank == 1 and (kind != PAGEABLE or nbytes <= TUNING.small_flat_bytes):
        return _because(DRIVER, reason, "a flat copy")
    if kind >= DEVICE or not _has_host_side(block):
        return _because(KERNEL, reason, "both sides are in the GPU's reach")
    if is_one_call and rank == 2 and nbytes <= TUNING.small_bytes and _has_few_rows(block):
        return _because(DRIVER, reason, "a small block of few rows")
    if kind == PAGEABLE:
        return _because(STAGED, reason, "pageable memory goes through pinned slots")
    return _choose_for_pinned(reason, block, is_one_call, policy)


@helper
def _suits_fill_kernel(gpu: Gpu, block: Block, policy: ExecutionPolicy) -> bool:
    """The kernel writes scattered items byte by byte, but spares a queue the threads that staging needs."""
    return (
        row_bytes(block.layout) <= LONGEST_PATTERN
        and block.src.region.kind == PAGEABLE
        and (has_one_source_row(block) if policy.is_queued else repeats_pattern(block))
        and can_launch(gpu, block)
        and TUNING.preferred_route in (AUTO, KERNEL)
    )


@helper
def _choose_for_block(reason: Reason, gpu: Gpu, block: Block, is_alone: bool, policy: ExecutionPolicy) -> int:
    """`is_alone` is False in a batch, which a driver call or a launch for each block would slow down."""
    is_flat, kind, preferred = block.layout.rank == 1, farther_kind(block), TUNING.preferred_route
    if is_between_gpus(block):
        if (
            is_flat
            or preferred == DRIVER
            or (row_bytes(block.layout) >= WIDE_ROW and pitched_rank(block) > 1)
        ):
            return _because(DRIVER, reason, "two GPUs")
        return _because(DECLINE, reason, "narrow rows between two GPUs are packed, moved flat and unpacked")
    if is_alone and _suits_fill_kernel(gpu, block, policy):
        return _because(FILL, reason, "a short pattern travels with the kernel")
    if is_alone and policy.may_wait and fills_device_with_narrow_rows(block):
        return _because(DECLINE, reason, "the fill kernel cannot take it")
    if kind == CPU_ONLY or (kind == PINNED_IN_PIECES and not can_launch(gpu, block)):
        route = STAGED if can_launch(gpu, block) or (is_flat and is_alone) else DECLINE
        return _because(route, reason, "the host memory is only partly pinned, or for reading")
    if not can_launch(gpu, block):
        return _because(DRIVER, reason, "kernels are not loaded, or cannot reach the memory")
    if (
        (preferred == DRIVER and kind != PINNED_IN_PIECES)
        or (preferred == STAGED and _has_host_side(block))
        or (preferred == KERNEL and kind >= PINNED_IN_PIECES)
    ):
        return _because(preferred, reason, "OFFLOAD_NVPTX_ROUTE asks for it")
    return _choose_by_speed(reason, block, is_alone, policy)


@helper
def _needs_threads(block: Block) -> bool:
    """A kernel would take ten times as long, and milliseconds, to write so many rows to the host."""
    layout = block.layout
    is_download = block.dst.region.ordinal == HOST
    is_tight = is_download and layout.rank > 1 and layout.axes[1].dst_stride <= TUNING.tight_pitch
    return is_tight and byte_count(layout) // row_bytes(layout) >= TUNING.tight_rows


@helper
def _without_waiting(route: int, gpu: Gpu, block: Block, is_alone: bool, policy: ExecutionPolicy) -> int:
    """What to do in place of the best route when the host must not wait. Staging always waits."""
    if has_custom_context(gpu):  # a custom context's work cannot go on the primary one's streams
        return DECLINE
    if route == FILL:
        return FILL
    if farther_kind(block) < PINNED_IN_PIECES:
        return DECLINE
    if route == DRIVER and is_alone:
        return DRIVER
    # Listing many pages waits for the launch that read the last list, and loading a kernel may wait for all.
    if route == KERNEL and not has_many_pages(block) and missing_kernel(gpu, block) < 0:
        return KERNEL
    will_do = can_launch(gpu, block) and not (route == STAGED and _needs_threads(block))
    return KERNEL if policy.prefers_stream and will_do else DECLINE


@compiled
def choose_route(reason: Reason, gpu: Gpu, blocks: Block, count: int, policy: ExecutionPolicy) -> int:
    """One route for all the blocks."""
    is_alone, shared = count == 1, KERNEL
    for number in range(count):
        route = _choose_for_block(reason, gpu, blocks[number], is_alone, policy)
        if not policy.may_wait:
            route = _without_waiting(route, gpu, blocks[number], is_alone, policy)
        if is_alone:
            return route
        # The driver copies one block at a time, which the dispatcher can arrange as well as we can.
        if route in (DRIVER, DECLINE):
            return DECLINE
        # Staging can copy whatever a kernel can, and threads can pack whatever the GPU can.
        if route == STAGED or (route == STAGED_ON_GPU and shared == KERNEL):
            shared = route
    return shared


def explain(block: Block) -> tuple[str | None, str]:
    reason = Reason()
    route = choose_route(reason, gpu_for(block), block, 1, ExecutionPolicy(may_wait=True))
    return _NAMES.get(route), reason.text.decode()

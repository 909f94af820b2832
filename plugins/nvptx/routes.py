"""Which route a batch of validated Blocks takes. The thresholds are in `tuning`."""

from offload.device.contract import ExecutionPolicy, stays_on_stream
from offload.hostcopy.pool import POOL
from offload.native import Struct, Text, compiled, helper, inline, local
from offload.transfer.blocks import (
    HOST,
    WIDE_ROW,
    Block,
    are_alike,
    converts,
    cross_axis,
    fills_device_with_narrow_rows,
    has_one_source_row,
    is_paged,
    is_unread,
    repeats_pattern,
)
from offload.transfer.builder import BlockBuilder
from offload.transfer.layouts import DST, SRC, byte_count, item_size, packed_size, row_bytes

from .device_indices import can_read_index
from .engine import engine_effort, is_easy_for_engine, longest_run, suits_engine
from .gpus import Gpu, gpu_for, has_custom_context
from .kernels.axes import UNITS
from .kernels.moves import WORD_OF_ITEMS
from .kernels.rows import LONGEST_PATTERN, SKEWED
from .kinds import CPU_ONLY, DEVICE, PAGEABLE, PINNED_IN_PIECES, crosses_bus, farther_kind, host_side
from .launch import can_launch, missing_kernel
from .legs import find_gpu_leg, find_host_leg, is_upload
from .pitched import pitched_rank
from .shapes import first_tile_kernel, unit_for
from .tuning import TUNING

AUTO = 0  # only as `TUNING.preferred_route`
DRIVER = 1  # the driver's own copies of one block, and the ladder if it refuses; see `pitched`
FILL = 2  # the kernel that carries its pattern in its parameters
DECLINE = 3  # left to the dispatcher's fallbacks, or to a worker that may wait
# Each of these can also copy whatever those before it can, so a batch takes the last that any block wants.
KERNEL = 4  # see `launch`
ENGINE = 5  # the copy engine where it suits a block, and else a kernel; see `engine`
SCRATCH = 6  # see `scratch`
STAGED = 7  # through pinned slots, which threads pack or unpack; see `staging`

BY_NAME = {"auto": AUTO, "driver": DRIVER, "kernel": KERNEL, "staged": STAGED}
_NAMES = {route: name for name, route in BY_NAME.items()} | {
    FILL: "kernel",
    ENGINE: "driver",
    SCRATCH: "staged",
}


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
def _wasteful_bytes(block: Block) -> int:
    """What crosses the bus, if a kernel would reach the host in small, split or repeated pieces; else 0."""
    nbytes, unit, width = byte_count(block.layout), unit_for(block), row_bytes(block.layout)
    transposes = cross_axis(block, SRC) != 0
    reads_host = block.src.region.kind < DEVICE
    if transposes and reads_host and not (width >= TUNING.bus_tile_item and first_tile_kernel(block) >= 0):
        return nbytes // width * max(width, TUNING.smallest_read)
    if unit == SKEWED:  # the ends of such rows are written byte by byte
        is_piecemeal = block.dst.region.kind < DEVICE and block.layout.rank > 1
    else:
        is_piecemeal = unit < TUNING.bus_unit or unit > WORD_OF_ITEMS
    return nbytes if is_piecemeal or transposes or packed_size(block.layout) < nbytes else 0


@compiled
def is_staged_via_scratch(blocks: Block, count: int, policy: ExecutionPolicy) -> bool:
    """Whether the engine would be slow between the slots and the device, and kernels many or slow."""
    leg, awkward, wasteful = local(BlockBuilder), 0, 0
    for number in range(count):
        find_gpu_leg(leg, blocks[number])
        if not is_easy_for_engine(leg.block, count == 1, policy):
            awkward += byte_count(leg.layout)
            wasteful += _wasteful_bytes(leg.block)
    return awkward > TUNING.smallest_chunk or wasteful >= TUNING.wasteful_bytes


@helper
def _gains_by_scratch(block: Block, policy: ExecutionPolicy) -> bool:
    """Whether the host's side alone suits the engine, and much better than the whole block does."""
    if byte_count(block.layout) <= TUNING.least_for_scratch:
        return False
    leg = local(BlockBuilder)
    find_host_leg(leg, block)
    effort = engine_effort(leg.block, policy)
    return suits_engine(leg.block, True, policy) and effort <= engine_effort(block, policy) // 2


@helper
def _is_quicker_by_threads(block: Block, policy: ExecutionPolicy) -> bool:
    """For pinned memory. On a caller's stream they would make the caller wait, which is seldom worth it."""
    layout, host = block.layout, host_side(block)
    nbytes, run = byte_count(layout), longest_run(block, host)
    if not policy.may_wait and policy.prefers_stream:
        # A kernel would take ten times as long, and milliseconds, to write so many rows to the host.
        is_tight = host == DST and layout.rank > 1 and layout.axes[1].dst_stride <= TUNING.tight_pitch
        return is_tight and nbytes // row_bytes(layout) >= TUNING.tight_rows and not policy.is_captured
    if POOL.size >= TUNING.many_threads:
        narrow = WIDE_ROW if _wasteful_bytes(block) >= TUNING.wasteful_bytes else TUNING.narrow_row
    else:
        narrow = TUNING.narrow_download_alone if host == DST else 0
    many_rows = TUNING.narrow_download_rows if host == DST else TUNING.narrow_rows
    return run < narrow and nbytes // run >= many_rows


@helper
def _is_quicker_narrowed(block: Block, policy: ExecutionPolicy) -> bool:
    """Whether threads should convert pinned memory, so that less crosses the bus. Few would be slower."""
    host = host_side(block)
    return (
        item_size(block.layout, host) > item_size(block.layout, 1 - host)
        and (policy.may_wait != 0 or not policy.prefers_stream)
        and POOL.size >= TUNING.many_threads
        and byte_count(block.layout) > TUNING.smallest_chunk
    )


@helper
def _choose_for_pinned(reason: Reason, block: Block, is_alone: bool, policy: ExecutionPolicy) -> int:
    if is_easy_for_engine(block, is_alone, policy):
        return _because(ENGINE, reason, "wide rows of pinned memory")
    if _is_quicker_by_threads(block, policy):
        return _because(STAGED, reason, "the bus is slow for narrow rows, so threads pack them")
    if _is_quicker_narrowed(block, policy):
        return _because(STAGED, reason, "threads convert it, so that the narrower type crosses the bus")
    if _gains_by_scratch(block, policy) or _wasteful_bytes(block) >= TUNING.wasteful_bytes:
        return _because(SCRATCH, reason, "it crosses the bus in the host's order, and the GPU rearranges it")
    if suits_engine(block, is_alone, policy):
        return _because(ENGINE, reason, "the copy engine is as quick as a kernel")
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
    is_one_call = is_alone and not converts(block) and pitched_rank(block) == rank
    if is_one_call and rank == 1 and (kind != PAGEABLE or nbytes <= TUNING.small_flat_bytes):
        return _because(DRIVER, reason, "a flat copy")
    if kind >= DEVICE or not _has_host_side(block):
        return _because(KERNEL, reason, "both sides are in the GPU's reach")
    if is_one_call and rank == 2 and nbytes <= TUNING.small_bytes and _has_few_rows(block):
        return _because(DRIVER, reason, "a small block of few rows")
    if kind == PAGEABLE:
        return _because(STAGED, reason, "pageable memory goes through pinned slots")
    return _choose_for_pinned(reason, block, is_alone, policy)


@helper
def _suits_fill_kernel(gpu: Gpu, block: Block, policy: ExecutionPolicy) -> bool:
    """The kernel writes scattered items byte by byte, but spares a queue the threads that staging needs."""
    return (
        row_bytes(block.layout) <= LONGEST_PATTERN
        and block.src.region.kind == PAGEABLE
        and block.dst.region.kind >= PINNED_IN_PIECES
        and (has_one_source_row(block) if policy.is_queued else repeats_pattern(block))
        and can_launch(gpu, block)
        and (TUNING.preferred_route in (AUTO, KERNEL) or policy.is_captured != 0)
    )


@helper
def _choose_for_block(reason: Reason, gpu: Gpu, block: Block, is_alone: bool, policy: ExecutionPolicy) -> int:
    """`is_alone` is False in a batch, which a driver call or a launch for each block would slow down."""
    is_flat, kind, preferred = block.layout.rank == 1, farther_kind(block), TUNING.preferred_route
    is_for_driver = (
        is_between_gpus(block)
        or not can_launch(gpu, block)
        or (preferred == DRIVER and not policy.is_captured)
    )
    if converts(block) and is_for_driver:
        return _because(DECLINE, reason, "the driver cannot convert, so the host does")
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
    if block.dst.region.ordinal == block.src.region.ordinal == HOST:
        return _because(KERNEL if can_launch(gpu, block) else DECLINE, reason, "a graph has no threads")
    if kind == CPU_ONLY:
        route = STAGED if can_launch(gpu, block) or (is_flat and is_alone) else DECLINE
        return _because(route, reason, "the host memory is only partly pinned, or for reading")
    if not can_launch(gpu, block):
        return _because(DRIVER, reason, "kernels are not loaded, or cannot reach the memory")
    if (
        (preferred == DRIVER and not converts(block))
        or (preferred == STAGED and _has_host_side(block))
        or (preferred == KERNEL and kind >= PINNED_IN_PIECES)
    ):
        return _because(preferred, reason, "OFFLOAD_NVPTX_ROUTE asks for it")
    return _choose_by_speed(reason, block, is_alone, policy)


@helper
def _without_waiting(route: int, gpu: Gpu, block: Block, count: int, policy: ExecutionPolicy) -> int:
    """What to do in place of the best route when the host must not wait. Staging always waits."""
    if route == FILL:
        return FILL
    if farther_kind(block) < PINNED_IN_PIECES:
        return DECLINE
    if route == STAGED:
        is_forced = TUNING.preferred_route == STAGED and policy.prefers_stream != 0
        return ENGINE if is_forced else DECLINE
    # Loading a kernel waits for every stream, so that is a worker's job if there is one.
    must_load = route != DRIVER and missing_kernel(gpu, block, count) >= 0
    return DECLINE if must_load and not policy.prefers_stream else route


@helper
def _go_one_way(blocks: Block, count: int) -> bool:
    for number in range(count):
        if not crosses_bus(blocks[number]) or is_upload(blocks[number]) != is_upload(blocks):
            return False
    return True


@helper
def _is_short_blocking_batch(blocks: Block, count: int, policy: ExecutionPolicy) -> bool:
    """Such a batch starts sooner with one kernel than with a driver's copy for each small page or block.

    The call has waited for its caller's kernels, so ours seldom has to, and it is soon over.
    """
    if policy.is_queued or (count == 1 and not is_paged(blocks)):
        return False
    nbytes = 0
    for number in range(count):
        nbytes += byte_count(blocks[number].layout)
    return nbytes <= TUNING.least_for_scratch


@helper
def _choose_for_unread(gpu: Gpu, blocks: Block, count: int, policy: ExecutionPolicy) -> int:
    """Only a kernel can follow an index on the GPU. After a decline, the dispatcher fetches that."""
    if not can_read_index(gpu, blocks, count, policy):
        return DECLINE
    if policy.may_wait:
        return KERNEL if TUNING.preferred_route in (AUTO, KERNEL) else DECLINE
    return _without_waiting(KERNEL, gpu, blocks, count, policy)


@compiled
def choose_route(reason: Reason, gpu: Gpu, blocks: Block, count: int, policy: ExecutionPolicy) -> int:
    """One route for all the blocks."""
    # A custom context's work cannot go on the primary one's streams.
    if has_custom_context(gpu) and stays_on_stream(policy):
        return DECLINE
    if is_unread(blocks):
        return _choose_for_unread(gpu, blocks, count, policy)
    is_alone, is_short, shared = count == 1, _is_short_blocking_batch(blocks, count, policy), KERNEL
    for number in range(count):
        block = blocks[number]
        if number and are_alike(block, blocks[number - 1], UNITS[-1]):
            continue
        route = _choose_for_block(reason, gpu, block, is_alone, policy)
        if not policy.may_wait:
            route = _without_waiting(route, gpu, block, count, policy)
        if route == ENGINE and is_short and not is_easy_for_engine(block, is_alone, policy):
            route = _because(KERNEL, reason, "one short kernel starts sooner than a copy for each page")
        if is_alone:
            return route
        if route == DRIVER and not policy.may_wait and policy.prefers_stream and can_launch(gpu, block):
            route = ENGINE
        # The ladder takes one block at a time, which the dispatcher can arrange as well as we can.
        if route in (DRIVER, DECLINE):
            return DECLINE
        shared = max(shared, route)
    return ENGINE if shared == SCRATCH and not _go_one_way(blocks, count) else shared


def explain(block: Block) -> tuple[str | None, str]:
    reason = Reason()
    route = choose_route(reason, gpu_for(block), block, 1, ExecutionPolicy(may_wait=True))
    return _NAMES.get(route), reason.text.decode()

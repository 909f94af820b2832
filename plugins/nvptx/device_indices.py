"""Copying unread Blocks: the kernel reads the index where it is, on the GPU.

A blocking copy must write nothing if an entry is bad. So another kernel checks them all first, and closes a
gate that the copy looks at. We then decline, and leave it to the dispatcher to say what is wrong.
"""

from offload.device.contract import DECLINED, DONE, FAILED, ExecutionPolicy, stays_on_stream
from offload.native import at, compiled, helper, local
from offload.transfer.blocks import Block
from offload.transfer.layouts import DST, byte_count
from offload.transfer.position_sets import PositionSet, size_set
from offload.transfer.selections import Index, Selection, fail_as_skipped, is_on_device, selection_of

from . import driver
from .contexts import finish
from .driver import ok
from .gpus import GPUS, Gpu
from .kernels.axes import LAUNCH_LIMIT
from .kinds import DEVICE, PINNED_IN_PIECES, farther_kind
from .launch import can_launch, launch_kernels
from .memory_pool import allocate_on_stream, free_on_stream
from .page_launches import MOST_COLUMNS, launch_check
from .reports import Report, give_report_back, take_report
from .tuning import TUNING


@helper
def _is_readable(index: Index) -> bool:
    is_aligned = (index.address | index.page_stride | index.column_stride) % index.entry_bytes == 0
    return index.entry_bytes >= 4 and is_aligned and PINNED_IN_PIECES <= index.region.kind <= DEVICE


@helper
def _is_worth_checking_here(selection: Selection) -> bool:
    """The kernel cannot compare rectangles, and the host is quicker to find a repeat among few pages."""
    for side in range(2):
        if selection.indices[side].is_given and not is_on_device(selection.indices[side]):
            return False
    fewest = TUNING.many_scattered_pages if selection.indices[DST].is_given else 1
    return not selection.paging.are_offsets and fewest <= selection.count <= LAUNCH_LIMIT


@helper
def can_read_index(gpu: Gpu, blocks: Block, count: int, policy: ExecutionPolicy) -> bool:
    """A long copy across the bus fetches the index if it may wait, so that the engine can take it."""
    selection, across_bus = selection_of(blocks), 0
    for side in range(2):
        if is_on_device(selection.indices[side]) and not _is_readable(selection.indices[side]):
            return False
    for number in range(count):
        if not can_launch(gpu, blocks[number]) or farther_kind(blocks[number]) < PINNED_IN_PIECES:
            return False
        across_bus += byte_count(blocks[number].layout) if farther_kind(blocks[number]) < DEVICE else 0
    return (
        not selection.is_overwritten
        and selection.columns <= MOST_COLUMNS
        and (not policy.may_wait or across_bus <= TUNING.least_for_scratch)
        and (policy.is_queued != 0 or _is_worth_checking_here(selection))
    )


@helper
def _start_check(gpu: Gpu, block: Block, stream: int) -> int:
    selection = selection_of(block)
    if not selection.indices[DST].is_given:
        return DONE if launch_check(gpu, block, 0, 0, stream) else FAILED
    written = local(PositionSet)
    size_set(
        written, 2 * selection.count, selection.indices[DST].limits[0]
    )  # spare slots keep searches short
    storage = allocate_on_stream(gpu, written.nbytes, stream)
    if not storage:
        return DECLINED
    is_started = ok(
        driver.cuMemsetD8Async(storage, 0, written.nbytes, stream), "cuMemsetD8Async"
    ) and launch_check(gpu, block, storage, written.slot_bits, stream)
    return free_on_stream(storage, stream, DONE if is_started else FAILED)


@compiled
def close_report(selection: Selection, ordinal: int) -> int:
    report = at(Report, selection.report)
    told, was_checked, selection.report = report.told, report.ticket != 0, 0
    give_report_back(GPUS.by_ordinal[ordinal].reports, report)
    if not told:
        return DONE
    return DECLINED if was_checked else fail_as_skipped(selection, (told - 1) % 2, (told - 1) // 2)


@compiled
def copy_unread(gpu: Gpu, blocks: Block, count: int, stream: int, policy: ExecutionPolicy) -> int:
    """Unless the policy leaves it on the stream, it is complete on return."""
    selection = selection_of(blocks)
    if not policy.is_captured:
        selection.report = take_report(gpu.reports, not policy.is_queued)
        if not selection.report:
            return FAILED
    outcome = DONE if policy.is_queued else _start_check(gpu, blocks, stream)
    if outcome == DONE and not launch_kernels(gpu, blocks, count, stream, policy):
        outcome = FAILED
    if stays_on_stream(policy):
        return outcome
    if not finish(stream, outcome != FAILED):
        at(Report, selection.report).told, outcome = 0, FAILED
    verdict = close_report(selection, blocks.dst.region.accessor)
    return verdict if outcome == DONE else outcome

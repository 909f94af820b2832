"""The one executor. Every copy, single or batched, blocking or queued, is a call of `run`."""

from ..device.allocation import allocate_temporary, free_temporary
from ..device.contract import DECLINED, DONE, FAILED, ExecutionPolicy, stays_on_stream
from ..hostcopy.faults import advise_if_uncached, may_repay_advice
from ..native import call, compiled, helper, libc, local
from ..transfer.batches import Batch, is_batch_unread
from ..transfer.blocks import HOST, Block, Region, converts, has_one_source_row, is_ordinary, is_paged
from ..transfer.builder import BlockBuilder
from ..transfer.chunks import via_buffer
from ..transfer.layouts import narrower_side, packed_size, row_bytes
from ..transfer.overlap import has_equal_sides
from ..transfer.selections import selection_of
from .fallbacks import ask_plugin, copy_block, describe_buffer
from .validation import validate_block

_SMALL_TEMPORARY = 1 << 20  # above it, the host plugin's huge pages repay a call into Python
_LONGEST_PATTERN = 1 << 10  # no plugin carries more than this in a launch's parameters


@helper
def changes_nothing(block: Block) -> bool:
    """Whether every byte would be copied onto itself."""
    is_plain = not is_paged(block) and not converts(block)
    return is_plain and has_equal_sides(block) and block.dst.region.space == block.src.region.space


@helper
def _copy_via_temporary(block: Block, policy: ExecutionPolicy) -> bool:
    """Read all of the source before any of the destination is written."""
    device, held = block.dst.region.accessor, narrower_side(block.layout)
    nbytes = packed_size(block.layout, held)
    small = libc.malloc(nbytes) if device == HOST and nbytes < _SMALL_TEMPORARY else 0
    temporary = small or allocate_temporary(device, nbytes)
    if not temporary:
        return False
    region, pack, unpack = local(Region), local(BlockBuilder), local(BlockBuilder)
    describe_buffer(region, device)
    via_buffer(pack, unpack, block, region, temporary, held)
    copied = (
        validate_block(pack)
        and validate_block(unpack)
        and copy_block(pack.block, policy)
        and copy_block(unpack.block, policy)
    )
    if small:
        libc.free(small)
    else:
        free_temporary(device, temporary)
    return copied


@helper
def is_short_pattern(batch: Batch) -> bool:
    block = batch.blocks[0]
    return batch.count == 1 and has_one_source_row(block) and row_bytes(block.layout) <= _LONGEST_PATTERN


@helper
def fits_on_stream(batch: Batch, device: int) -> bool:
    """Whether one device's plugin could copy all of it, with no help from our threads."""
    for number in range(batch.region_count):
        region = batch.regions[number]
        if region.accessor != device or region.device not in (HOST, device):
            return False
        if is_ordinary(region) and (region.is_written or not is_short_pattern(batch)):
            return False
    return batch.direct_count == batch.count


@helper
def is_upload_to(batch: Batch, device: int) -> bool:
    """Whether all of it goes straight from the host to that device."""
    for number in range(batch.region_count):
        region = batch.regions[number]
        if region.device != (device if region.is_written else HOST):
            return False
    return batch.direct_count == batch.count


@helper
def _count_between_same_devices(blocks: Block, most: int) -> int:
    dst, src = blocks.dst.region.device, blocks.src.region.device
    for number in range(1, most):
        if blocks[number].dst.region.device != dst or blocks[number].src.region.device != src:
            return number
    return most


@helper
def _copy_together(blocks: Block, count: int, policy: ExecutionPolicy) -> bool:
    outcome = ask_plugin(blocks, count, policy) if count > 1 else DECLINED
    if outcome != DECLINED:
        return outcome == DONE
    for number in range(count):
        if not copy_block(blocks[number], policy):
            return False
    return True


@compiled
def run(batch: Batch, policy: ExecutionPolicy) -> int:
    """Copy a validated batch. Only a policy that keeps it on a stream can have it DECLINED.

    Every fallback waits: it reads host memory, calls Python or frees a buffer. So on a stream the batch
    must be one that `fits_on_stream` or `is_upload_to` the device, and the plugin takes all of it or none.
    """
    if batch.count and may_repay_advice(batch.blocks, batch.count) and not is_batch_unread(batch):
        advise_if_uncached(batch.blocks, batch.count)
    if stays_on_stream(policy):
        return ask_plugin(batch.blocks, batch.count, policy) if batch.count else DONE
    if is_batch_unread(batch):
        return call(selection_of(batch.blocks).run, batch, policy)
    start = 0
    while start < batch.direct_count:
        count = _count_between_same_devices(batch.blocks[start], batch.direct_count - start)
        if not _copy_together(batch.blocks[start], count, policy):
            return FAILED
        start += count
    for number in range(batch.direct_count, batch.count):
        if not (changes_nothing(batch.blocks[number]) or _copy_via_temporary(batch.blocks[number], policy)):
            return FAILED
    return DONE

"""Many copies as one Batch: add the pairs, and execute it once; or `prepare` it, for any number of runs."""

from ..device.contract import DECLINED, DONE, FAILED, ExecutionPolicy
from ..dispatch.batching import collect, prepare
from ..dispatch.submission import execute
from ..dispatch.tasks import as_task
from ..dispatch.validation import validate
from ..native import compiled, helper, local
from ..transfer.batches import Batch, reserve, take_annexes
from ..transfer.blocks import HOST, is_ordinary, is_unread
from ..transfer.builder import BlockBuilder
from ..transfer.layouts import byte_count
from ..transfer.views import View, is_empty, pair_views
from .copying import BRIEF_BYTES

_USUAL_LAYOUT_BYTES, _MOST_EXPECTED_LAYOUTS = 64, 1024
_BRIEF_BLOCKS = 64


@helper
def make_room_for_pairs(batch: Batch, count: int) -> bool:
    """It spares a batch its growing step by step."""
    return reserve(batch, count, 2 * count, _USUAL_LAYOUT_BYTES * min(count, _MOST_EXPECTED_LAYOUTS))


@compiled
def add_pair(batch: Batch, dst: View, src: View, number: int, conversion: int = 0) -> bool:
    """Add a block for `dst[...] = src`, unless that is empty. An error may give the pair's number."""
    builder = local(BlockBuilder)
    return pair_views(builder, dst, src, conversion) and (
        is_empty(builder) or collect(batch, builder, number)
    )


@helper
def batch_may_take_long(batch: Batch, policy: ExecutionPolicy) -> bool:
    """`copying.may_take_long`, for a batch that has yet to be prepared."""
    if batch.count > _BRIEF_BLOCKS or policy.is_deferred:
        return batch.count > _BRIEF_BLOCKS
    nbytes = 0
    for number in range(batch.count):
        block = batch.blocks[number]
        nbytes += byte_count(block.layout)
        if (
            nbytes > BRIEF_BYTES
            or block.dst.region.device != HOST
            or block.src.region.device != HOST
            or is_unread(block)
        ):
            return True
    return False


@helper
def execute_once(batch: Batch, policy: ExecutionPolicy) -> bool:
    """For a batch that has just been prepared, and that the caller is about to clear."""
    if policy.is_deferred:
        take_annexes(as_task(policy).batch, batch)
    return execute(batch, policy)


@compiled
def copy_pairs(batch: Batch, policy: ExecutionPolicy) -> bool:
    return prepare(batch, "pair") and execute_once(batch, policy)


@helper
def _count_ordinary(batch: Batch) -> int:
    count = 0
    for number in range(batch.region_count):
        count += is_ordinary(batch.regions[number])
    return count


@compiled
def execute_prepared(batch: Batch, policy: ExecutionPolicy) -> int:
    """Validate the batch's Regions again, since memory can be freed or pinned between runs, and execute it.

    DECLINED asks for the batch to be made anew, with nothing copied. Ordinary memory has been pinned since,
    and one Region for several arrays would keep them from the quicker routes.
    """
    ordinary = _count_ordinary(batch)
    if not validate(batch.regions, batch.region_count):
        return FAILED
    if _count_ordinary(batch) < ordinary:
        return DECLINED
    return DONE if execute(batch, policy) else FAILED

"""The way in for every entry point: validate, then run now or leave it to a Task, as the policy says."""

from ..device.contract import DONE, ExecutionPolicy
from ..native import compiled, helper, local, static
from ..transfer.batches import Batch, borrow
from ..transfer.builder import BlockBuilder
from ..transfer.overlap import may_overlap_itself
from .executor import run
from .ordering import follow_current_streams, follow_stream
from .pending import follow_queued_work
from .tasks import add_batch, as_task
from .validation import validate_block

BLOCKING = static(ExecutionPolicy)  # copy now, after what `ordering` lists, and return when that is complete
BLOCKING.may_wait = True


@helper
def execute(batch: Batch, policy: ExecutionPolicy) -> bool:
    """For a batch that has just been validated."""
    if policy.is_deferred:
        return add_batch(as_task(policy), batch)
    return follow_current_streams(batch, policy) and follow_queued_work(batch) and run(batch, policy) == DONE


@compiled
def execute_block(builder: BlockBuilder, dst_stream: int, src_stream: int, policy: ExecutionPolicy) -> bool:
    """Validate and copy a normalised Block, after its operands' streams, as if its source were read first."""
    if not (
        validate_block(builder)
        and follow_stream(policy, builder.block.dst.region.device, dst_stream)
        and follow_stream(policy, builder.block.src.region.device, src_stream)
    ):
        return False
    batch = local(Batch)
    borrow(batch, builder, not may_overlap_itself(builder.block))
    return execute(batch, policy)

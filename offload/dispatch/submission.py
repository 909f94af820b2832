"""The way in for every entry point: validate, then run now or leave it to a Task, as the policy says."""

from ..device.contract import DONE, ExecutionPolicy
from ..device.device_table import open_device
from ..device.events import check_stream, has_streams, synchronise_stream
from ..native import compiled, helper, local, static
from ..transfer.batches import Batch, borrow
from ..transfer.builder import BlockBuilder
from ..transfer.overlap import may_overlap_itself
from .executor import run
from .tasks import add_batch, add_operand_stream, as_task
from .validation import validate_block

BLOCKING = static(ExecutionPolicy)  # copy now, after the default stream, and return when that is complete
BLOCKING.may_wait = True


@compiled
def follow_stream(policy: ExecutionPolicy, device: int, stream: int) -> bool:
    """Order the copy after the work that is on an operand's stream.

    Stream 0, the default, is followed without being named: by the plugin, or for a Task by `add_batch`.
    """
    if stream == 0:
        return True
    if not open_device(device):
        return False
    if not has_streams(device):
        return True
    if policy.is_deferred:
        return add_operand_stream(as_task(policy), device, stream)
    return check_stream(device, stream) and synchronise_stream(device, stream)


@helper
def execute(batch: Batch, policy: ExecutionPolicy) -> bool:
    """For a batch that has just been validated."""
    if policy.is_deferred:
        return add_batch(as_task(policy), batch)
    return run(batch, policy) == DONE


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

"""The way in for every entry point: validate, then run now, record in a graph, or leave it to a Task."""

from errno import EINVAL

from ..core.errors import fail, recording_failure
from ..device.contract import DONE, ExecutionPolicy
from ..device.events import StreamEvent
from ..native import address_of, call, callback, compiled, helper, local, static
from ..transfer.batches import Batch, borrow
from ..transfer.builder import BlockBuilder
from ..transfer.overlap import may_overlap_itself
from . import capture
from .executor import run
from .ordering import follow_current_streams, follow_stream
from .pending import follow_queued_work
from .small_copies import copy_small_block
from .tasks import add_batch, as_task
from .validation import validate_block

BLOCKING = static(ExecutionPolicy)  # copy now, after what `ordering` lists, and return when that is complete
BLOCKING.may_wait = True
UNCAPTURED = static(ExecutionPolicy)  # the same, but a graph capture is an error rather than recording it
UNCAPTURED.may_wait = UNCAPTURED.refuses_capture = True


@callback
def _load_recorder(unused: int) -> int:
    """Its address, or 0. Naming it in `execute` would compile it for programs that capture nothing."""
    with recording_failure():
        return address_of(capture.record)
    return 0


@helper
def execute(batch: Batch, policy: ExecutionPolicy) -> bool:
    """For a batch that has just been validated."""
    if policy.is_deferred:
        return add_batch(as_task(policy), batch)
    captured = local(StreamEvent)
    if not follow_current_streams(batch, policy, captured):
        return False
    if captured.capture and policy.refuses_capture:
        return fail(EINVAL, "this cannot be captured in a graph, which would outlive the memory that it uses")
    if captured.capture:
        record = _load_recorder(0)
        return record != 0 and call(record, batch, captured) != 0
    return follow_queued_work(batch) and run(batch, policy) == DONE


@compiled
def execute_block(builder: BlockBuilder, dst_stream: int, src_stream: int, policy: ExecutionPolicy) -> bool:
    """Validate and copy a normalised Block, after its operands' streams, as if its source were read first."""
    if policy.divert:
        return call(policy.divert, policy, builder) != 0
    if not (dst_stream or src_stream) and copy_small_block(builder, policy):
        return True
    if not (
        validate_block(builder)
        and follow_stream(policy, builder.block.dst.region.device, dst_stream)
        and follow_stream(policy, builder.block.src.region.device, src_stream)
    ):
        return False
    batch = local(Batch)
    borrow(batch, builder, not may_overlap_itself(builder.block))
    return execute(batch, policy)

"""Recording copies in a graph, on a stream that is being captured.

Nothing runs now, and at a replay there are no threads and no fallbacks. So the device's plugin must take all
of it on the stream, host memory included. A refusal comes before anything is recorded, and spoils no capture.
"""

from errno import EINVAL

from ..core.errors import fail
from ..device.contract import DECLINED, DONE, ExecutionPolicy
from ..device.device_table import entry_of
from ..device.events import StreamEvent
from ..native import call, compiled, helper, libc, local, size_of
from ..transfer.batches import Batch, begin_batch, clear, extend
from ..transfer.blocks import HOST, ORDINARY
from .executor import changes_nothing, is_short_pattern
from .fallbacks import ask_plugin
from .validation import validate


@helper
def _lend_to(device: int, batch: Batch) -> bool:
    """Have the device touch all the memory, even where both sides are the host's; or fail."""
    for number in range(batch.region_count):
        region = batch.regions[number]
        if region.device not in (HOST, device):
            template = "%s is on device %ld, but the graph that is being captured is device %ld's"
            return fail(EINVAL, template, region.name, region.device, device)
        region.accessor = device
    return validate(batch.regions, batch.region_count)


@helper
def _has_no_pageable_operand(batch: Batch) -> bool:
    """A fill's value may be pageable, since it is recorded itself, rather than its address."""
    for number in range(batch.region_count):
        region = batch.regions[number]
        if region.kind == ORDINARY and not (region.is_value and is_short_pattern(batch)):
            template = (
                "%s is pageable memory, which cannot be captured in a graph; "
                "use `pin` or `empty(kind='pinned')`, or copy before or after the capture"
            )
            return fail(EINVAL, template, region.name)
    return True


@helper
def _record_blocks(batch: Batch, policy: ExecutionPolicy) -> bool:
    outcome = ask_plugin(batch.blocks, batch.direct_count, policy) if batch.direct_count else DONE
    copy_via_temporary = entry_of(policy.device).operations.streams.copy_via_temporary
    for number in range(batch.direct_count, batch.count):
        if outcome == DONE and not changes_nothing(batch.blocks[number]):
            outcome = call(copy_via_temporary, batch.blocks[number], policy)
    if outcome == DECLINED:
        return fail(
            EINVAL,
            "this cannot be captured in a graph: it needs host threads, as memory that is only partly "
            "pinned, a fill value of more than 256 bytes and a custom context do, and an index on the GPU "
            "that lies in dst or has neither 32 nor 64 bits",
        )
    return outcome == DONE


@compiled
def record(batch: Batch, place: StreamEvent) -> bool:
    """Record a validated batch on the captured stream that `place` names."""
    policy, lent = local(ExecutionPolicy), local(Batch)
    libc.memset(policy, 0, size_of(ExecutionPolicy))
    policy.is_queued = policy.prefers_stream = policy.is_captured = True
    policy.device, policy.stream = place.device, place.stream
    begin_batch(lent)  # a copy, since a plan's batch is shared between threads
    is_recorded = batch.count == 0 or (
        extend(lent, batch)
        and _lend_to(place.device, lent)
        and _has_no_pageable_operand(lent)
        and _record_blocks(lent, policy)
    )
    clear(lent)
    return is_recorded

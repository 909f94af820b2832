"""The plugin's compiled copy: choose a route, and take it. Blocking and queued copies both come here."""

from offload.core.errors import log_fallback
from offload.device.contract import DECLINED, DONE, FAILED, ExecutionPolicy, stays_on_stream
from offload.native import Word, compiled, helper, local
from offload.transfer.blocks import Block, converts, fills_device_with_narrow_rows, is_unread

from .contexts import enter, finish, finish_default_stream, outcome_on_leaving, resolve_stream
from .device_indices import copy_unread
from .engine import enqueue
from .gpus import GPUS, Gpu, gpu_for, has_custom_context
from .kinds import PAGEABLE, farther_kind
from .launch import can_launch, launch_fill, launch_kernels, prepare_kernels
from .pitched import start_by_driver
from .routes import (
    DECLINE,
    DRIVER,
    FILL,
    KERNEL,
    SCRATCH,
    STAGED,
    Reason,
    choose_route,
    is_between_gpus,
    is_staged_via_scratch,
)
from .scratch import copy_via_scratch, copy_via_temporary
from .staging import copy_staged, ring_for


@helper
def _follow_default_streams(gpu: Gpu, block: Block, route: int, stream: int) -> bool:
    """Order a blocking copy after the work that callers have put on the primary contexts' default streams.

    A copy that runs on that same stream is in order already. Staging has streams of its own, and reads host
    memory from the CPU, so it has to wait here.
    """
    if is_between_gpus(block) and not finish_default_stream(
        GPUS.by_ordinal[block.src.region.ordinal].primary_context
    ):
        return False
    if has_custom_context(gpu):
        return finish_default_stream(gpu.primary_context)
    return route not in (STAGED, DECLINE) or finish(stream, True)


@helper
def _find_stream(stream: Word, gpu: Gpu, policy: ExecutionPolicy) -> bool:
    """The GPU's context must be current."""
    if stays_on_stream(policy):
        return resolve_stream(stream, gpu.context, policy.stream)
    return resolve_stream(stream, gpu.context, gpu.side_stream if policy.is_queued else 0)


@helper
def _conclude(outcome: int, stream: int, policy: ExecutionPolicy) -> int:
    """Wait for the stream, unless the policy leaves that to the caller.

    The driver's blocking copies would need this too: they may return before an upload, or a copy within a
    device, has ended.
    """
    return outcome if stays_on_stream(policy) or finish(stream, outcome != FAILED) else FAILED


@compiled
def _copy_on_stream(
    gpu: Gpu, blocks: Block, count: int, route: int, stream: int, policy: ExecutionPolicy
) -> int:
    """The routes that are only work on one stream."""
    outcome = copy_via_scratch(gpu, blocks, count, stream, policy, False) if route == SCRATCH else DECLINED
    if route == DRIVER:
        outcome = start_by_driver(blocks, stream, not stays_on_stream(policy))
    elif route == FILL:
        outcome = DONE if launch_fill(gpu, blocks, stream) else FAILED
    elif route == KERNEL:
        outcome = DONE if launch_kernels(gpu, blocks, count, stream, policy) else FAILED
    elif outcome == DECLINED:
        outcome = DONE if enqueue(gpu, blocks, count, stream, policy) else FAILED
    return _conclude(outcome, stream, policy)


@compiled
def _copy_through_slots(gpu: Gpu, blocks: Block, count: int, policy: ExecutionPolicy) -> int:
    stream = policy.stream if policy.ends_on_stream else ring_for(gpu, blocks, count).stream
    if not stream:
        return DECLINED
    if can_launch(gpu, blocks) and is_staged_via_scratch(blocks, count, policy):
        outcome = copy_via_scratch(gpu, blocks, count, stream, policy, True)
        if outcome != DECLINED:
            return _conclude(outcome, stream, policy)
    return copy_staged(gpu, blocks, count, stream, policy)


@helper
def _take_route(gpu: Gpu, blocks: Block, count: int, route: int, policy: ExecutionPolicy) -> int:
    found = local(Word)
    if not _find_stream(found, gpu, policy):
        return FAILED
    stream = found.value
    if not (policy.is_queued or _follow_default_streams(gpu, blocks, route, stream)):
        return FAILED
    if route == DECLINE:
        return DECLINED
    if route not in (DRIVER, FILL) and not prepare_kernels(gpu, blocks, count, route == STAGED):
        return DECLINED
    if is_unread(blocks):
        return copy_unread(gpu, blocks, count, stream, policy)
    if route == STAGED:
        outcome = _copy_through_slots(gpu, blocks, count, policy)
        if outcome != DECLINED or count > 1 or converts(blocks):
            return outcome
        log_fallback("there is no memory for staging: leaving the copy to the driver")
        return _copy_on_stream(gpu, blocks, 1, DRIVER, stream, policy)
    outcome = _copy_on_stream(gpu, blocks, count, route, stream, policy)
    if outcome == DECLINED and blocks.layout.rank == 1 and farther_kind(blocks) == PAGEABLE:
        # Both ends of its Region are pageable, but this row must lie partly in a pinned range between.
        log_fallback("the driver refused a row of host memory: staging it")
        return _copy_through_slots(gpu, blocks, 1, policy)
    return outcome


@compiled
def copy_blocks(blocks: Block, count: int, policy: ExecutionPolicy) -> int:
    gpu = gpu_for(blocks)
    route = choose_route(local(Reason), gpu, blocks, count, policy)
    # The fallback for a pattern reads it from the CPU, so that decline too must follow the default stream.
    if route == DECLINE and (policy.is_queued or not fills_device_with_narrow_rows(blocks)):
        return DECLINED
    entered = enter(gpu.context)
    return outcome_on_leaving(entered, _take_route(gpu, blocks, count, route, policy)) if entered else FAILED


@compiled
def copy_overlapping_block(block: Block, policy: ExecutionPolicy) -> int:
    gpu = gpu_for(block)
    if choose_route(local(Reason), gpu, block, 1, policy) == DECLINE:
        return DECLINED
    entered = enter(gpu.context)
    if not entered:
        return FAILED
    return outcome_on_leaving(entered, copy_via_temporary(gpu, block, policy.stream, policy))

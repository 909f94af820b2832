"""The plugin's compiled copy: choose a route, and take it. Blocking and queued copies both come here."""

from offload.core.errors import log_fallback
from offload.device.contract import DECLINED, DONE, FAILED, ExecutionPolicy
from offload.native import compiled, helper, local
from offload.transfer.blocks import Block, fills_device_with_narrow_rows

from .contexts import default_stream, enter, finish, finish_default_stream, outcome_on_leaving
from .gpus import GPUS, Gpu, gpu_for, has_custom_context
from .launch import enqueue, enqueue_fill, prepare_kernels
from .pitched import start_by_driver
from .pointers import PAGEABLE, farther_kind
from .routes import DECLINE, DRIVER, FILL, KERNEL, STAGED_ON_GPU, Reason, choose_route, is_between_gpus
from .staging import copy_staged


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
    return route in (KERNEL, DRIVER, FILL) or finish(stream, True)


@helper
def _stream_for(gpu: Gpu, policy: ExecutionPolicy) -> int:
    """The GPU's context must be current. 0 is a failure, unless it is the caller's own stream."""
    if not policy.may_wait:
        return policy.stream
    return gpu.side_stream if policy.is_queued and gpu.side_stream else default_stream(gpu.context)


@compiled
def _copy_on_stream(
    gpu: Gpu, blocks: Block, count: int, route: int, stream: int, policy: ExecutionPolicy
) -> int:
    """The routes that are only work on one stream."""
    if route == DRIVER:
        outcome = start_by_driver(blocks, stream, policy.may_wait)
    elif route == FILL:
        outcome = DONE if enqueue_fill(gpu, blocks, stream) else FAILED
    else:
        outcome = DONE if enqueue(gpu, blocks, count, stream, policy) else FAILED
    # The driver's blocking copies would need this wait too: they may return before an upload, or a copy
    # within a device, has ended.
    return outcome if not policy.may_wait or finish(stream, outcome != FAILED) else FAILED


@helper
def _take_route(gpu: Gpu, blocks: Block, count: int, route: int, policy: ExecutionPolicy) -> int:
    stream = _stream_for(gpu, policy)
    if policy.may_wait and not stream:
        return FAILED
    if not (policy.is_queued or _follow_default_streams(gpu, blocks, route, stream)):
        return FAILED
    if route == DECLINE:
        return DECLINED
    if route not in (DRIVER, FILL):
        prepare_kernels(gpu, blocks, count)
    if route in (KERNEL, DRIVER, FILL):
        outcome = _copy_on_stream(gpu, blocks, count, route, stream, policy)
        if outcome == DECLINED and blocks.layout.rank == 1 and farther_kind(blocks) == PAGEABLE:
            # Both ends of its Region are pageable, but this row must lie partly in a pinned range between.
            log_fallback("the driver refused a row of host memory: staging it")
            return copy_staged(gpu, blocks, 1, False, policy)
        return outcome
    outcome = copy_staged(gpu, blocks, count, route == STAGED_ON_GPU, policy)
    if outcome == DECLINED and count == 1:
        log_fallback("there is no memory for staging: leaving the copy to the driver")
        return _copy_on_stream(gpu, blocks, 1, DRIVER, stream, policy)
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

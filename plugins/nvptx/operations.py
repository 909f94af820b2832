"""The plugin's compiled entry points."""

from offload.core.contract import DECLINED, DONE, ELSEWHERE, FAILED, Operations
from offload.core.errors import log_fallback
from offload.core.transfer import Transfer
from offload.native import address_of, compiled, helper

from .driver import CU_STREAM_LEGACY
from .gpus import GPUS, Gpu, enter, finish, gpu_for, leave, outcome_on_leaving, wait_for
from .launch import enqueue, enqueue_fill, prepare_kernels
from .pitched import copy_by_driver
from .pointers import classify, locate
from .routes import (
    AUTO,
    DECLINE,
    DRIVER,
    FILL,
    KERNEL,
    STAGED_ON_GPU,
    choose_route,
    is_between_gpus,
    route_for,
)
from .staging import copy_staged
from .streams import stream_operations


@compiled
def _check(transfer: Transfer) -> int:
    gpu, dst, src = gpu_for(transfer), transfer.dst, transfer.src
    if not enter(gpu.context):
        return FAILED
    passed = dst.ordinal == ELSEWHERE or classify(transfer, dst, "dst")
    passed = passed and (src.ordinal == ELSEWHERE or classify(transfer, src, "src"))
    if passed and max(dst.ordinal, src.ordinal) >= 0:
        transfer.choice = choose_route(gpu, transfer, True)
    return DONE if leave(passed) else FAILED


@helper
def _follow_default_streams(gpu: Gpu, transfer: Transfer, route: int) -> bool:
    """Callers queue work on the primary context's default stream. Our own use of it is in order already."""
    if is_between_gpus(transfer) and not wait_for(GPUS.by_ordinal[transfer.src.ordinal]):
        return False
    if gpu.context != gpu.primary_context:
        return wait_for(gpu)
    return route in (KERNEL, DRIVER, FILL) or finish(CU_STREAM_LEGACY, True)


@helper
def _take_route(gpu: Gpu, transfers: Transfer, count: int, route: int) -> int:
    if not (transfers.is_queued or _follow_default_streams(gpu, transfers, route)):
        return FAILED
    stream = gpu.side_stream if transfers.is_queued else CU_STREAM_LEGACY
    if route == DRIVER:
        return copy_by_driver(transfers, stream)
    if route == FILL:
        return DONE if finish(stream, enqueue_fill(gpu, transfers, stream)) else FAILED
    prepare_kernels(gpu, transfers, count)
    if route == KERNEL:
        return DONE if finish(stream, enqueue(gpu, transfers, count, stream)) else FAILED
    outcome = copy_staged(gpu, transfers, count, route == STAGED_ON_GPU)
    if outcome == DECLINED and count == 1:
        log_fallback("there is no memory for staging: leaving the copy to the driver")
        return copy_by_driver(transfers, stream)
    return outcome


@compiled
def _copy_batch(transfers: Transfer, count: int) -> int:
    gpu, route = gpu_for(transfers), AUTO
    for number in range(count):
        route = max(route, route_for(gpu, transfers[number], count == 1))
    if route == DECLINE or (route == DRIVER and count > 1):
        return DECLINED
    return outcome_on_leaving(_take_route(gpu, transfers, count, route)) if enter(gpu.context) else FAILED


@compiled
def _copy(transfer: Transfer) -> int:
    return _copy_batch(transfer, 1)


@compiled
def _fill(transfer: Transfer) -> int:
    return _copy(transfer) if transfer.choice == FILL else DECLINED


def operations() -> Operations:
    return Operations(
        check=address_of(_check),
        copy_flat=address_of(_copy),
        copy_strided=address_of(_copy),
        copy_batch=address_of(_copy_batch),
        fill=address_of(_fill),
        locate=address_of(locate),
        streams=stream_operations(),
    )

"""The plugin's side of queues: copies started on a stream, and events as marks.

Queues' streams are in the primary context, like callers' own.
"""

from errno import EINVAL

from offload.core.contract import DECLINED, DONE, FAILED, StreamOperations
from offload.core.errors import fail
from offload.core.transfer import Transfer
from offload.native import Word, address_of, compiled, helper, libc, local, words

from . import driver
from .driver import CU_EVENT_DISABLE_TIMING, CUDA_ERROR_NOT_READY, ok
from .gpus import GPUS, SPARE_EVENTS, Gpu, enter, gpu_for, leave, outcome_on_leaving, wait_for
from .launch import enqueue, enqueue_fill, prepare_kernels
from .pitched import enqueue_by_driver
from .routes import AUTO, DECLINE, DRIVER, FILL, route_on_stream


@compiled
def _admit(ordinal: int, stream: int) -> int:
    """Waiting for a stream, or for an event on it, would spoil its capture."""
    status = local(Word)
    status.value = driver.CU_STREAM_CAPTURE_STATUS_NONE
    if not enter(GPUS.by_ordinal[ordinal].primary_context):
        return FAILED
    if not leave(ok(driver.cuStreamIsCapturing(stream, status), "cuStreamIsCapturing")):
        return FAILED
    if status.value == driver.CU_STREAM_CAPTURE_STATUS_NONE:
        return DONE
    fail(EINVAL, "stream %#lx is being captured in a CUDA graph; copy before or after the capture", stream)
    return FAILED


@compiled
def _wait(ordinal: int, stream: int) -> int:
    return DONE if wait_for(GPUS.by_ordinal[ordinal], stream) else FAILED


@helper
def _start(gpu: Gpu, transfers: Transfer, count: int, stream: int, route: int) -> int:
    if route == DRIVER:
        return enqueue_by_driver(transfers, stream)
    if route == FILL:
        return DONE if enqueue_fill(gpu, transfers, stream) else FAILED
    prepare_kernels(gpu, transfers, count)
    return DONE if enqueue(gpu, transfers, count, stream, False) else FAILED


@compiled
def _enqueue(transfers: Transfer, count: int, stream: int, insists: bool) -> int:
    gpu, route = gpu_for(transfers), AUTO
    for number in range(count):
        route = max(route, route_on_stream(gpu, transfers[number], count == 1, insists))
        # A custom context's kernels cannot run on the primary one's streams.
        if route == DECLINE or gpu.context != gpu.primary_context:
            return DECLINED
    return outcome_on_leaving(_start(gpu, transfers, count, stream, route)) if enter(gpu.context) else FAILED


@helper
def _take_event(event: Word, gpu: Gpu) -> bool:
    spare = gpu.spare_events
    libc.pthread_mutex_lock(spare.mutex)
    event.value = words(spare.handles)[spare.count - 1] if spare.count else 0
    spare.count = max(spare.count - 1, 0)
    libc.pthread_mutex_unlock(spare.mutex)
    return event.value != 0 or ok(driver.cuEventCreate(event, CU_EVENT_DISABLE_TIMING), "cuEventCreate")


@compiled
def _unmark(event: int, ordinal: int) -> int:
    """A stream that follows the event is not affected when it is recorded again, or destroyed."""
    spare = GPUS.by_ordinal[ordinal].spare_events
    libc.pthread_mutex_lock(spare.mutex)
    spare.handles = spare.handles or libc.malloc(8 * SPARE_EVENTS)
    is_kept = spare.handles != 0 and spare.count < SPARE_EVENTS
    if is_kept:
        words(spare.handles)[spare.count] = event
        spare.count += 1
    libc.pthread_mutex_unlock(spare.mutex)
    if not is_kept:
        driver.cuEventDestroy(event)
    return DONE


@helper
def _record(event: Word, ordinal: int, stream: int) -> int:
    if not _take_event(event, GPUS.by_ordinal[ordinal]):
        return FAILED
    if ok(driver.cuEventRecord(event.value, stream), "cuEventRecord"):
        return DONE
    _unmark(event.value, ordinal)
    return FAILED


@compiled
def _mark(event: Word, ordinal: int, stream: int) -> int:
    if not enter(GPUS.by_ordinal[ordinal].primary_context):
        return FAILED
    return outcome_on_leaving(_record(event, ordinal, stream))


@compiled
def _follow(event: int, ordinal: int, stream: int) -> int:
    if not enter(GPUS.by_ordinal[ordinal].primary_context):
        return FAILED
    return DONE if leave(ok(driver.cuStreamWaitEvent(stream, event, 0), "cuStreamWaitEvent")) else FAILED


@compiled
def _reach(event: int, ordinal: int, may_wait: bool) -> int:
    if not enter(GPUS.by_ordinal[ordinal].primary_context):
        return FAILED
    if may_wait:
        return DONE if leave(ok(driver.cuEventSynchronize(event), "cuEventSynchronize")) else FAILED
    result = driver.cuEventQuery(event)
    if result == CUDA_ERROR_NOT_READY:
        return outcome_on_leaving(DECLINED)
    return DONE if leave(ok(result, "cuEventQuery")) else FAILED


def stream_operations() -> StreamOperations:
    return StreamOperations(
        admit=address_of(_admit),
        wait=address_of(_wait),
        enqueue=address_of(_enqueue),
        mark=address_of(_mark),
        follow=address_of(_follow),
        reach=address_of(_reach),
        unmark=address_of(_unmark),
    )

"""The plugin's streams and events, for queues. They are all in the primary context, like callers' own."""

from errno import EINVAL

from offload.core.errors import fail
from offload.device.contract import DECLINED, DONE, FAILED, StreamOperations
from offload.native import HalfWord, Word, address_of, compiled, helper, libc, local, words

from . import driver
from .driver import CU_EVENT_DISABLE_TIMING, CUDA_ERROR_NOT_READY, ok
from .gpus import CACHED_EVENTS, GPUS, Gpu, enter, leave, outcome_on_leaving, wait_for


@compiled
def _check_stream(ordinal: int, stream: int) -> int:
    """Refuse a stream that is being captured. Waiting for it, or for an event on it, would spoil that."""
    status = local(HalfWord)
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
def _synchronise_stream(ordinal: int, stream: int) -> int:
    return DONE if wait_for(GPUS.by_ordinal[ordinal], stream) else FAILED


@helper
def _take_event(event: Word, gpu: Gpu) -> bool:
    cache = gpu.event_cache
    libc.pthread_mutex_lock(cache.mutex)
    event.value = words(cache.handles)[cache.count - 1] if cache.count else 0
    cache.count = max(cache.count - 1, 0)
    libc.pthread_mutex_unlock(cache.mutex)
    return event.value != 0 or ok(driver.cuEventCreate(event, CU_EVENT_DISABLE_TIMING), "cuEventCreate")


@compiled
def _release_event(event: int, ordinal: int) -> int:
    """A stream that already waits for the event is not affected when that is recorded again, or destroyed."""
    cache = GPUS.by_ordinal[ordinal].event_cache
    libc.pthread_mutex_lock(cache.mutex)
    cache.handles = cache.handles or libc.malloc(8 * CACHED_EVENTS)
    is_kept = cache.handles != 0 and cache.count < CACHED_EVENTS
    if is_kept:
        words(cache.handles)[cache.count] = event
        cache.count += 1
    libc.pthread_mutex_unlock(cache.mutex)
    if not is_kept:
        driver.cuEventDestroy(event)
    return DONE


@helper
def _record(event: Word, ordinal: int, stream: int) -> int:
    if not _take_event(event, GPUS.by_ordinal[ordinal]):
        return FAILED
    if ok(driver.cuEventRecord(event.value, stream), "cuEventRecord"):
        return DONE
    _release_event(event.value, ordinal)
    return FAILED


@compiled
def _record_event(event: Word, ordinal: int, stream: int) -> int:
    if not enter(GPUS.by_ordinal[ordinal].primary_context):
        return FAILED
    return outcome_on_leaving(_record(event, ordinal, stream))


@compiled
def _wait_for_event(event: int, ordinal: int, stream: int) -> int:
    if not enter(GPUS.by_ordinal[ordinal].primary_context):
        return FAILED
    return DONE if leave(ok(driver.cuStreamWaitEvent(stream, event, 0), "cuStreamWaitEvent")) else FAILED


@compiled
def _query_event(event: int, ordinal: int, may_wait: bool) -> int:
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
        check_stream=address_of(_check_stream),
        synchronise_stream=address_of(_synchronise_stream),
        record_event=address_of(_record_event),
        wait_for_event=address_of(_wait_for_event),
        query_event=address_of(_query_event),
        release_event=address_of(_release_event),
    )

"""The plugin's streams and events, for queues. They are all in the primary context, like callers' own."""

from errno import EINVAL

from offload.core.errors import fail
from offload.core.pages import has_been_readable
from offload.device.contract import DECLINED, DONE, ELSEWHERE, FAILED, StreamIdentity, StreamOperations
from offload.native import HalfWord, Text, Word, address_of, compiled, helper, libc, local, words

from . import driver
from .contexts import Context, enter, is_alive, leave, outcome_on_leaving, resolve_stream, retain_primary
from .copying import copy_overlapping_block
from .device_indices import close_report
from .driver import CU_EVENT_DISABLE_TIMING, CU_STREAM_LEGACY, CUDA_ERROR_NOT_READY, made, ok
from .gpus import CACHED_EVENTS, GPUS, Gpu

_LEGACY_SERIAL = -1


@helper
def _enter_primary(ordinal: int) -> int:
    return enter(GPUS.by_ordinal[ordinal].primary_context)


@helper
def _outcome_of(result: int, function: Text) -> int:
    if result == CUDA_ERROR_NOT_READY:
        return DECLINED
    return DONE if ok(result, function) else FAILED


@helper
def _find_primary(identity: StreamIdentity, handle: int) -> bool:
    """Find the GPU whose primary context this is."""
    for number in range(GPUS.count):
        if GPUS.by_ordinal[number].primary_context.handle == handle:
            identity.ordinal = number
            return True
    context, device = local(Context), local(HalfWord)
    context.handle, context.life = handle, 0
    entered = enter(context)
    if not (entered and leave(entered, ok(driver.cuCtxGetDevice(device), "cuCtxGetDevice"))):
        return False
    identity.ordinal, primary = device.value, GPUS.by_ordinal[device.value].primary_context
    template = (
        "the stream is not in the primary context of GPU %ld; "
        "the streams of other contexts, green ones too, are not supported"
    )
    return retain_primary(primary, identity.ordinal) and (
        primary.handle == handle or fail(EINVAL, template, identity.ordinal)
    )


@helper
def _serial_of(stream: int) -> int:
    """A captured stream is not asked, since NVIDIA does not promise that the capture would survive that."""
    status, serial = local(HalfWord), local(Word)
    is_live = (
        driver.cuStreamIsCapturing(stream, status) == driver.CUDA_SUCCESS
        and status.value == driver.CU_STREAM_CAPTURE_STATUS_NONE
    )
    return made(driver.cuStreamGetId(stream, serial), serial) if is_live else 0


@compiled
def identify_stream(identity: StreamIdentity, stream: int) -> int:
    identity.ordinal, identity.serial, context = ELSEWHERE, 0, local(Word)
    if stream in (0, CU_STREAM_LEGACY, driver.CU_STREAM_PER_THREAD):
        identity.serial = 0 if stream == driver.CU_STREAM_PER_THREAD else _LEGACY_SERIAL
        return DONE
    if not has_been_readable(stream):  # a handle is a pointer, and the driver would crash on a wild one
        return fail(EINVAL, "%#lx is not a stream's handle", stream)
    is_found = ok(driver.cuStreamGetCtx(stream, context), "cuStreamGetCtx")
    identity.serial = _serial_of(stream) if is_found and driver.FEATURES.has_ids else 0
    return DONE if is_found and _find_primary(identity, context.value) else FAILED


@compiled
def _find_capture(capture: Word, ordinal: int, stream: int) -> int:
    capture.value = 0
    if stream == CU_STREAM_LEGACY:
        return DONE
    # Any other handle names its own context, and this question is safe in every capture mode.
    entered, status = _enter_primary(ordinal) if stream == driver.CU_STREAM_PER_THREAD else 0, local(HalfWord)
    if stream == driver.CU_STREAM_PER_THREAD and not entered:
        return FAILED
    is_known = ok(driver.cuStreamGetCaptureInfo(stream, status, capture, 0, 0, 0), "cuStreamGetCaptureInfo")
    # The driver's numbers may start at 0, and a spoilt capture has none.
    capture.value = 0 if status.value == driver.CU_STREAM_CAPTURE_STATUS_NONE else capture.value + 1
    return DONE if (leave(entered, is_known) if entered else is_known) else FAILED


@helper
def _query(ordinal: int, handle: int, may_wait: bool) -> int:
    stream = local(Word)
    if not resolve_stream(stream, GPUS.by_ordinal[ordinal].primary_context, handle):
        return FAILED
    if may_wait:
        return _outcome_of(driver.cuStreamSynchronize(stream.value), "cuStreamSynchronize")
    return _outcome_of(driver.cuStreamQuery(stream.value), "cuStreamQuery")


@compiled
def _query_stream(ordinal: int, stream: int, may_wait: bool) -> int:
    entered = _enter_primary(ordinal)
    return outcome_on_leaving(entered, _query(ordinal, stream, may_wait)) if entered else FAILED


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
    if not is_kept and is_alive(GPUS.by_ordinal[ordinal].primary_context):
        driver.cuEventDestroy(event)
    return DONE


@helper
def _record(event: Word, ordinal: int, handle: int) -> int:
    gpu, stream = GPUS.by_ordinal[ordinal], local(Word)
    if not (resolve_stream(stream, gpu.primary_context, handle) and _take_event(event, gpu)):
        return FAILED
    if ok(driver.cuEventRecord(event.value, stream.value), "cuEventRecord"):
        return DONE
    _release_event(event.value, ordinal)
    return FAILED


@compiled
def _record_event(event: Word, ordinal: int, stream: int) -> int:
    entered = _enter_primary(ordinal)
    return outcome_on_leaving(entered, _record(event, ordinal, stream)) if entered else FAILED


@compiled
def _wait_for_event(event: int, ordinal: int, stream: int) -> int:
    entered = _enter_primary(ordinal)
    if not entered:
        return FAILED
    return outcome_on_leaving(
        entered, _outcome_of(driver.cuStreamWaitEvent(stream, event, 0), "cuStreamWaitEvent")
    )


@compiled
def _query_event(event: int, ordinal: int, may_wait: bool) -> int:
    entered = _enter_primary(ordinal)
    if not entered:
        return FAILED
    if may_wait:
        return outcome_on_leaving(
            entered, _outcome_of(driver.cuEventSynchronize(event), "cuEventSynchronize")
        )
    return outcome_on_leaving(entered, _outcome_of(driver.cuEventQuery(event), "cuEventQuery"))


def stream_operations() -> StreamOperations:
    return StreamOperations(
        identify=address_of(identify_stream),
        find_capture=address_of(_find_capture),
        copy_via_temporary=address_of(copy_overlapping_block),
        query_stream=address_of(_query_stream),
        record_event=address_of(_record_event),
        wait_for_event=address_of(_wait_for_event),
        query_event=address_of(_query_event),
        release_event=address_of(_release_event),
        close_report=address_of(close_report),
    )

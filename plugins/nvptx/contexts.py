"""Making a CUDA context current for a while, without disturbing anybody's graph capture.

While any thread captures a graph, most of the driver's waits and queries would spoil that capture, unless the
calling thread is in *relaxed* capture mode. So `enter` sets that mode, and `leave` restores the caller's.
"""

from collections.abc import Callable
from errno import EIO

from offload.core.errors import fail, last_exception
from offload.device.contract import FAILED
from offload.native import HalfWord, Struct, Word, call, compiled, helper, local

from . import driver
from .driver import CU_STREAM_LEGACY, CUDA_SUCCESS, ok

_NOT_ENTERED = -1
_WAS_PUSHED = 1 << 8  # in what `enter` returns; the rest is the caller's capture mode, plus one


class Context(Struct):
    handle: int
    # The driver's number for this life of the context. A reset keeps the handle, but changes the number. It
    # is 0 with a driver from before CUDA 12, which has none.
    life: int
    stand_in_stream: int


@compiled
def adopt(context: Context, handle: int) -> bool:
    life = local(Word)
    life.value = 0
    if driver.FEATURES.has_ids and not ok(driver.cuCtxGetId(handle, life), "cuCtxGetId"):
        return False
    context.life, context.handle = life.value, handle
    return True


@compiled
def retain_primary(context: Context, ordinal: int) -> bool:
    """Fill in a GPU's primary context, unless that has been done. We never release it."""
    device, handle = local(HalfWord), local(Word)
    return context.handle != 0 or (
        ok(driver.cuDeviceGet(device, ordinal), "cuDeviceGet")
        and ok(driver.cuDevicePrimaryCtxRetain(handle, device.value), "cuDevicePrimaryCtxRetain")
        and adopt(context, handle.value)
    )


@compiled
def is_alive(context: Context) -> bool:
    """Fail after a reset, which has freed our staging memory, kernels and streams, and every array."""
    life = local(Word)
    result = driver.cuCtxGetId(context.handle, life) if context.life else CUDA_SUCCESS
    if result != driver.CUDA_ERROR_CONTEXT_IS_DESTROYED and not ok(result, "cuCtxGetId"):
        return False
    if context.life == 0 or (result == CUDA_SUCCESS and life.value == context.life):
        return True
    return fail(
        EIO,
        "the GPU's context was reset, as by `numba.cuda.close()`, after offload had begun to use it; "
        "leave the reset out, or start a new process",
    )


@helper
def _exchange_capture_mode(mode: HalfWord) -> bool:
    return ok(driver.cuThreadExchangeStreamCaptureMode(mode), "cuThreadExchangeStreamCaptureMode")


@compiled
def enter(context: Context) -> int:
    """Make the context current on this thread. Returns what `leave` takes, or 0 on failure."""
    mode, current = local(HalfWord), local(Word)
    mode.value = driver.CU_STREAM_CAPTURE_MODE_RELAXED
    if not (is_alive(context) and _exchange_capture_mode(mode)):
        return 0
    if driver.cuCtxGetCurrent(current) == CUDA_SUCCESS and current.value == context.handle:
        return mode.value + 1
    if ok(driver.cuCtxPushCurrent(context.handle), "cuCtxPushCurrent"):
        return mode.value + 1 | _WAS_PUSHED
    driver.cuThreadExchangeStreamCaptureMode(mode)
    return 0


@compiled
def leave(entered: int, succeeded: bool) -> bool:
    """Give the caller its own context and mode back. An earlier failure stays the one that is reported."""
    mode, result = (
        local(HalfWord),
        driver.cuCtxPopCurrent(local(Word)) if entered & _WAS_PUSHED else CUDA_SUCCESS,
    )
    mode.value = (entered & ~_WAS_PUSHED) - 1
    driver.cuThreadExchangeStreamCaptureMode(mode)
    return succeeded and ok(result, "cuCtxPopCurrent")


@helper
def outcome_on_leaving(entered: int, outcome: int) -> int:
    return outcome if leave(entered, outcome != FAILED) else FAILED


@helper
def finish(stream: int, succeeded: bool) -> bool:
    """Wait for a stream, after a failure too: the caller may free the memory as soon as we return."""
    result = driver.cuStreamSynchronize(stream)
    return succeeded and ok(result, "cuStreamSynchronize")


@helper
def is_legacy_stream_forbidden() -> bool:
    """Using it spoils the capture of a blocking stream, which is numba's and CuPy's default kind."""
    result = driver.cuStreamIsCapturing(CU_STREAM_LEGACY, local(HalfWord))
    return result == driver.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT


@compiled
def order_after(later: int, earlier: int) -> bool:
    """Make one stream's next work wait for what another has now."""
    event = local(Word)
    if not ok(driver.cuEventCreate(event, driver.CU_EVENT_DISABLE_TIMING), "cuEventCreate"):
        return False
    is_ordered = ok(driver.cuEventRecord(event.value, earlier), "cuEventRecord") and ok(
        driver.cuStreamWaitEvent(later, event.value, 0), "cuStreamWaitEvent"
    )
    driver.cuEventDestroy(event.value)
    return is_ordered


@compiled
def stand_in_stream(context: Context) -> int:
    """A blocking stream of our own, for where the legacy stream may not be used; 0 on failure."""
    new = local(Word)
    if not context.stand_in_stream and ok(
        driver.cuStreamCreateWithPriority(new, 0, driver.TOP_PRIORITY), "cuStreamCreateWithPriority"
    ):
        context.stand_in_stream = new.value
    return context.stand_in_stream


@compiled
def default_stream(context: Context) -> int:
    """The stream by which to follow the default stream of the current context; 0 on failure.

    That is the legacy stream itself, unless it is forbidden. Then the stand-in serves, since its work follows
    the legacy stream's earlier work. Waiting for an event of its own gives it some work; without that,
    synchronising it would return at once.
    """
    if not is_legacy_stream_forbidden():
        return CU_STREAM_LEGACY
    stream = stand_in_stream(context)
    return stream if stream and order_after(stream, stream) else 0


@helper
def resolve_stream(stream: Word, context: Context, handle: int) -> bool:
    """Find the stream to use, in the current context, for a handle that may mean the default one."""
    stream.value = default_stream(context) if handle in (0, CU_STREAM_LEGACY) else handle
    return stream.value != 0


@compiled
def finish_default_stream(context: Context) -> bool:
    entered, stream = enter(context), local(Word)
    return entered != 0 and leave(entered, resolve_stream(stream, context, 0) and finish(stream.value, True))


@compiled
def _call_in(context: Context, function: int, first: int, second: int, third: int) -> int:
    entered = enter(context)
    if not entered:
        return _NOT_ENTERED
    result = call(function, first, second, third) & 0xFFFFFFFF  # it returns C's `int`
    return result if leave(entered, True) else _NOT_ENTERED


def call_in(context: Context, function: Callable[..., int], *arguments: object) -> int:
    """The driver's result, in a context. It is one compiled call, so Ctrl-C cannot leave that current."""
    result = _call_in(context, driver.TABLE.address_of(function), *(*arguments, 0, 0, 0)[:3])  # type: ignore[arg-type]
    if result == _NOT_ENTERED:
        raise last_exception(function.__name__)
    return result


def require_in(context: Context, function: Callable[..., int], *arguments: object) -> None:
    driver.check(call_in(context, function, *arguments), function)


def make_in(context: Context, function: Callable[..., int], *arguments: object) -> int:
    """The handle that `function` puts in its first parameter."""
    made = Word()
    require_in(context, function, made, *arguments)
    return made.value

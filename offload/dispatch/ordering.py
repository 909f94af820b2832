"""What a copy follows, so that it sees what a sequential program would.

1. The default stream of each GPU that can touch an operand, and any stream that an operand names.
2. On those GPUs, the current streams of PyTorch and CuPy.
3. If it is blocking, our own queued work on the same bytes; see `pending`.

A blocking copy waits for these here. A Task only notes the streams, and `prerequisites` records their events.
"""

from errno import EINVAL

from ..core.errors import fail
from ..device.contract import ELSEWHERE, ExecutionPolicy
from ..device.device_table import entry_of, open_device
from ..device.events import StreamEvent, find_capture, has_streams, synchronise_stream
from ..native import Word, compiled, copy_struct, helper, local
from ..native.waiting import begin_long_wait, end_long_wait
from ..transfer.batches import Batch
from ..transfer.blocks import HOST, ORDINARY, Region
from .current_streams import gpu_that_may_use, library_count, read_current_stream
from .tasks import add_operand_stream, as_task


@compiled
def _follow_unless_captured(policy: ExecutionPolicy, place: StreamEvent) -> bool:
    """A blocking call must not wait for a stream that is being captured. `place.capture` then says so."""
    place.capture = 0
    if not open_device(place.device):
        return False
    if not has_streams(place.device):
        return True
    if policy.is_deferred:
        return add_operand_stream(as_task(policy), place.device, place.stream)
    thread = begin_long_wait()
    is_followed = find_capture(place) and (
        place.capture != 0 or synchronise_stream(place.device, place.stream)
    )
    end_long_wait(thread)
    return is_followed


@helper
def _is_current(place: StreamEvent) -> bool:
    stream, ordinal = local(Word), entry_of(place.device).ordinal
    for library in range(library_count()):
        if read_current_stream(stream, library, ordinal) and stream.value == place.stream:
            return True
    return False


@compiled
def follow_any_stream(policy: ExecutionPolicy, device: int, stream: int) -> bool:
    place = local(StreamEvent)
    place.device, place.stream = device, stream
    template = "an array's stream, %#lx, is being captured in a graph; pass it as `stream` to record the copy"
    return _follow_unless_captured(policy, place) and (
        place.capture == 0 or _is_current(place) or fail(EINVAL, template, stream)
    )


@helper
def follow_stream(policy: ExecutionPolicy, device: int, stream: int) -> bool:
    """Order the copy after the work that is on an operand's stream.

    Stream 0, the default, is followed without being named: by the plugin, or for a Task by `add_batch`.
    """
    return stream == 0 or follow_any_stream(policy, device, stream)


@helper
def _gpu_of(region: Region) -> int:
    if region.device != HOST:
        return region.device if has_streams(region.device) else ELSEWHERE
    # GPUs come first among the devices, so their ordinals are their numbers.
    return ELSEWHERE if region.kind == ORDINARY else gpu_that_may_use(region)


@helper
def _follow_libraries(policy: ExecutionPolicy, gpu: int, captured: StreamEvent) -> bool:
    stream, place = local(Word), local(StreamEvent)
    for library in range(library_count()):
        if not read_current_stream(stream, library, entry_of(gpu).ordinal):
            return False
        place.device, place.stream, place.capture = gpu, stream.value, 0
        if place.stream and not _follow_unless_captured(policy, place):
            return False
        if place.capture:
            copy_struct(captured, place)
    return True


@compiled
def follow_current_streams(batch: Batch, policy: ExecutionPolicy, captured: StreamEvent) -> bool:
    """For a batch that has just been validated. `captured` gets any current stream that is in a capture."""
    captured.capture = 0
    visited = defaults_followed = 0  # a bit for each GPU
    for number in range(batch.region_count if library_count() else 0):
        region = batch.regions[number]
        gpu = _gpu_of(region)
        if gpu == ELSEWHERE:
            continue
        # A plugin follows the default stream by itself, but pinned memory may be copied without it.
        if gpu != region.accessor and not defaults_followed >> gpu & 1:
            defaults_followed |= 1 << gpu
            if not follow_any_stream(policy, gpu, 0):
                return False
        if not visited >> gpu & 1:
            visited |= 1 << gpu
            if not _follow_libraries(policy, gpu, captured):
                return False
    return True

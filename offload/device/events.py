"""Events in devices' streams, by which queued work is ordered and awaited, whichever plugin has them."""

from ..native import Struct, Word, call, helper, local
from .contract import DONE
from .device_table import entry_of, is_open


class StreamEvent(Struct):
    """The work that a stream had at one moment."""

    device: int
    stream: int  # 0 is the device's default
    handle: int  # the plugin's; 0 until it is recorded, which stands for no work
    # The graph capture that the stream was in, or 0. Such an event is only an edge of the graph.
    capture: int


@helper
def has_streams(device: int) -> bool:
    return entry_of(device).operations.streams.record_event != 0


@helper
def is_open_gpu(device: int) -> bool:
    return is_open(device) and has_streams(device)


@helper
def find_capture(event: StreamEvent) -> bool:
    """Set `event.capture` to that of its stream now. The default stream cannot be captured."""
    entry, capture = entry_of(event.device), local(Word)
    capture.value, find = 0, entry.operations.streams.find_capture
    is_known = event.stream == 0 or call(find, capture, entry.ordinal, event.stream) == DONE
    event.capture = capture.value
    return is_known


@helper
def query_stream(device: int, stream: int, may_wait: bool) -> int:
    """DONE once the stream has finished its work, DECLINED before, or FAILED."""
    entry = entry_of(device)
    return call(entry.operations.streams.query_stream, entry.ordinal, stream, may_wait)


@helper
def synchronise_stream(device: int, stream: int) -> bool:
    return query_stream(device, stream, True) == DONE


@helper
def record_event(event: StreamEvent) -> bool:
    entry, handle = entry_of(event.device), local(Word)
    is_recorded = call(entry.operations.streams.record_event, handle, entry.ordinal, event.stream) == DONE
    event.handle = handle.value if is_recorded else 0
    return is_recorded


@helper
def stream_wait_event(place: StreamEvent, event: StreamEvent) -> bool:
    """Make later work on the stream of `place` wait for the event, if both are in one capture or in none.

    The calling thread does not wait.
    """
    if event.handle == 0 or event.capture != place.capture:
        return True
    entry = entry_of(place.device)
    return call(entry.operations.streams.wait_for_event, event.handle, entry.ordinal, place.stream) == DONE


@helper
def query_event(event: StreamEvent, may_wait: bool) -> int:
    """DONE once the event's work has finished, DECLINED before, or FAILED."""
    if event.handle == 0 or event.capture:
        return DONE
    entry = entry_of(event.device)
    return call(entry.operations.streams.query_event, event.handle, entry.ordinal, may_wait)


@helper
def release_event(event: StreamEvent) -> None:
    if event.handle and is_open(event.device):  # in a forked child it is not, and the handle means nothing
        entry = entry_of(event.device)
        call(entry.operations.streams.release_event, event.handle, entry.ordinal)
    event.handle = 0

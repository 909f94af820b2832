"""Events in devices' streams, by which queued work is ordered and awaited, whichever plugin has them."""

from ..native import Struct, Word, call, helper, local
from .contract import DONE
from .device_table import entry_of, is_open


class StreamEvent(Struct):
    """The work that a stream had at one moment."""

    device: int
    stream: int  # 0 is the device's default
    handle: int  # the plugin's; 0 until it is recorded, which stands for no work


@helper
def has_streams(device: int) -> bool:
    return entry_of(device).operations.streams.record_event != 0


@helper
def check_stream(device: int, stream: int) -> bool:
    entry = entry_of(device)
    return stream == 0 or call(entry.operations.streams.check_stream, entry.ordinal, stream) == DONE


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
def stream_wait_event(device: int, stream: int, event: StreamEvent) -> bool:
    """Make the stream's later work wait for the event. The calling thread does not wait."""
    entry = entry_of(device)
    wait_for_event = entry.operations.streams.wait_for_event
    return event.handle == 0 or call(wait_for_event, event.handle, entry.ordinal, stream) == DONE


@helper
def query_event(event: StreamEvent, may_wait: bool) -> int:
    """DONE once the event's work has finished, DECLINED before, or FAILED."""
    entry = entry_of(event.device)
    query = entry.operations.streams.query_event
    return call(query, event.handle, entry.ordinal, may_wait) if event.handle else DONE


@helper
def release_event(event: StreamEvent) -> None:
    if event.handle and is_open(event.device):  # in a forked child it is not, and the handle means nothing
        entry = entry_of(event.device)
        call(entry.operations.streams.release_event, event.handle, entry.ordinal)
    event.handle = 0

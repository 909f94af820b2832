"""Points in devices' streams, by which queued work is ordered and awaited."""

from ..native import Struct, Word, call, helper, local
from .contract import DONE
from .slots import is_open, slot_of


class Mark(Struct):
    """The work that a stream had at one moment."""

    device: int
    stream: int  # 0 is the device's default
    handle: int  # the plugin's; 0 stands for no work


@helper
def has_streams(device: int) -> bool:
    return slot_of(device).operations.streams.mark != 0


@helper
def admits(device: int, stream: int) -> bool:
    slot = slot_of(device)
    return stream == 0 or call(slot.operations.streams.admit, slot.ordinal, stream) == DONE


@helper
def wait_for(device: int, stream: int) -> bool:
    slot = slot_of(device)
    return call(slot.operations.streams.wait, slot.ordinal, stream) == DONE


@helper
def set_mark(mark: Mark) -> bool:
    slot, handle = slot_of(mark.device), local(Word)
    is_set = call(slot.operations.streams.mark, handle, slot.ordinal, mark.stream) == DONE
    mark.handle = handle.value if is_set else 0
    return is_set


@helper
def follow_mark(mark: Mark, device: int, stream: int) -> bool:
    """Make a stream wait for it."""
    slot = slot_of(device)
    return mark.handle == 0 or call(slot.operations.streams.follow, mark.handle, slot.ordinal, stream) == DONE


@helper
def reach_mark(mark: Mark, may_wait: bool) -> int:
    """DONE once the work has finished, DECLINED before, or FAILED."""
    slot = slot_of(mark.device)
    return call(slot.operations.streams.reach, mark.handle, slot.ordinal, may_wait) if mark.handle else DONE


@helper
def drop_mark(mark: Mark) -> None:
    if mark.handle and is_open(mark.device):  # in a forked child it is not
        slot = slot_of(mark.device)
        call(slot.operations.streams.unmark, mark.handle, slot.ordinal)
    mark.handle = 0

"""The compiled code's table of devices, and its calls back into Python for what the table lacks."""

import os
from typing import Annotated

from ..native import Atomic, Struct, atomic_load, callback, helper, libc, size_of, static
from . import registry, settings
from .contract import DECLINED, DONE, FAILED, Operations
from .errors import blaming, recording_failure
from .pool import POOL
from .registry import MAX_DEVICES
from .transfer import HOST, Transfer, first_byte


class Slot(Struct):
    is_open: Atomic
    device: int  # -1 under both of the host's numbers
    ordinal: int
    plugin: int  # equal for the devices of one plugin
    space: int
    operations: Operations


class _Slots(Struct):
    highest_open: int
    by_number: Annotated[list[Slot], MAX_DEVICES + 2]  # from -1 to N


SLOTS = static(_Slots)
# A child reopens each device, which lets its plugin refuse.
os.register_at_fork(after_in_child=lambda: libc.memset(SLOTS, 0, size_of(_Slots)))


def open_slot(device: int) -> None:
    target = registry.target(device)
    with registry.set_up_lock():
        slot = slot_of(device)
        if slot.is_open[0]:
            return
        if target.number != device:  # the host's other number
            open_slot(target.number)
        POOL.size = settings.thread_count()
        slot.operations = target.plugin.open(target.ordinal)
        slot.device, slot.ordinal, slot.space = target.number, target.ordinal, target.space
        slot.plugin = id(target.plugin)
        SLOTS.highest_open = max(SLOTS.highest_open, device)
        slot.is_open[0] = True


@callback
def _open_in_python(device: int) -> bool:
    with recording_failure():
        open_slot(device)
        return True
    return False


@helper
def slot_of(device: int) -> Slot:
    return SLOTS.by_number[device + 1]


@helper
def is_open(device: int) -> bool:
    return HOST <= device <= MAX_DEVICES and atomic_load(slot_of(device).is_open) != 0


@helper
def open_device(device: int) -> bool:
    """Make `slot_of(device)` valid, or fail."""
    return is_open(device) or _open_in_python(device)


@callback
def copy_in_python(row: Transfer) -> int:
    """The generic `copy_flat`."""
    with recording_failure():
        dst, src = row.dst, row.src
        plugin = registry.target(max(dst.device, src.device)).plugin
        with blaming(plugin.name):
            answer = plugin.copy(dst.ordinal, first_byte(dst), src.ordinal, first_byte(src), row.extent[0])
        return DECLINED if answer is NotImplemented else DONE
    return FAILED

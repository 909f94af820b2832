"""The table in which compiled code looks devices up. A device's entry is filled in at its first use."""

import os
from typing import Annotated

from ..core import settings
from ..core.cores import usable_core_count
from ..core.errors import recording_failure
from ..core.threads import choose_affinity
from ..hostcopy.pool import POOL
from ..native import Atomic, Struct, Word, atomic_load, callback, helper, inline, libc, size_of, static
from ..transfer.blocks import HOST
from . import registry
from .contract import Operations
from .registry import DEFAULT_KEY, MAX_DEVICES


class DeviceEntry(Struct):
    is_open: Atomic  # set last, and the other fields never change afterwards, so readers take no lock
    device: int  # -1 under both of the host's numbers
    ordinal: int
    plugin: int  # equal for the devices of one plugin
    space: int
    operations: Operations


class _DeviceTable(Struct):
    highest_open: int
    by_number: Annotated[list[DeviceEntry], MAX_DEVICES + 2]  # from -1 to N


DEVICE_TABLE = static(_DeviceTable)
# A forked child opens each device again, which gives its plugin the chance to refuse.
os.register_at_fork(after_in_child=lambda: libc.memset(DEVICE_TABLE, 0, size_of(_DeviceTable)))


def require_open(device: int) -> None:
    """`open_device`, for callers in Python."""
    target = registry.numbered(device)
    with registry.set_up_lock():
        entry = entry_of(device)
        if entry.is_open[0]:
            return
        if target.number != device:  # the host's other number
            require_open(target.number)
        POOL.size, POOL.cores = settings.thread_count(), usable_core_count()
        choose_affinity()
        entry.operations = target.plugin.open(target.ordinal)
        entry.device, entry.ordinal, entry.space = target.number, target.ordinal, target.space
        entry.plugin = id(target.plugin)
        DEVICE_TABLE.highest_open = max(DEVICE_TABLE.highest_open, device)
        entry.is_open[0] = True


@callback
def _open_in_python(device: int) -> bool:
    with recording_failure():
        require_open(device)
        return True
    return False


@inline
def entry_of(device: int) -> DeviceEntry:
    return DEVICE_TABLE.by_number[device + 1]


@helper
def is_open(device: int) -> bool:
    return HOST <= device <= MAX_DEVICES and atomic_load(entry_of(device).is_open) != 0


@helper
def open_device(device: int) -> bool:
    """Make `entry_of(device)` valid, or fail."""
    return is_open(device) or _open_in_python(device)


@callback
def _inherit_default_device() -> bool:
    with recording_failure():
        registry.default_device()
        return True
    return False


@helper
def read_default_device(number: Word) -> bool:
    """Find this thread's default device, or fail. Only a thread's first use of it takes the GIL."""
    if not (libc.pthread_getspecific(DEFAULT_KEY.value) or _inherit_default_device()):
        return False
    number.value = libc.pthread_getspecific(DEFAULT_KEY.value) >> 1
    return True

"""The live allocations of the plugins that have no MemoryManager, and validation against them."""

import os
from errno import EINVAL

from ..core.errors import fail
from ..native import (
    Pointer,
    Struct,
    at,
    builtin,
    compiled,
    helper,
    libc,
    local,
    size_of,
    static,
)
from ..transfer.blocks import HOST, Region


class _Allocation(Struct):
    space: int
    start: int
    end: int
    device: int


class _AllocationTable(Struct):
    # Only the compiled functions below hold it, and they run no Python. So a finaliser, which updates the
    # table, can never find that its own thread holds it.
    mutex: libc.Mutex
    allocations: Pointer[_Allocation]  # sorted by space, then start
    count: int
    capacity: int


_TABLE = static(_AllocationTable)
os.register_at_fork(after_in_child=lambda: libc.memset(_TABLE.mutex, 0, size_of(libc.Mutex)))


@helper
def _count_up_to(space: int, address: int) -> int:
    low, high = 0, _TABLE.count
    while low < high:
        middle = (low + high) // 2
        allocation = _TABLE.allocations[middle]
        if allocation.space < space or (allocation.space == space and allocation.start <= address):
            low = middle + 1
        else:
            high = middle
    return low


@builtin
def add(space: int, start: int, nbytes: int, device: int) -> bool:
    """False means that the table could not grow. It keeps the GIL, so no fork finds the table half moved."""
    libc.pthread_mutex_lock(_TABLE.mutex)
    if _TABLE.count == _TABLE.capacity:
        grown = libc.realloc(_TABLE.allocations, (2 * _TABLE.count + 64) * size_of(_Allocation))
        if not grown:
            libc.pthread_mutex_unlock(_TABLE.mutex)
            return False
        _TABLE.allocations, _TABLE.capacity = at(_Allocation, grown), 2 * _TABLE.count + 64
    position = _count_up_to(space, start)
    added = _TABLE.allocations[position]
    libc.memmove(added[1], added, (_TABLE.count - position) * size_of(_Allocation))
    added.space, added.start, added.end, added.device = space, start, start + nbytes, device
    _TABLE.count += 1
    libc.pthread_mutex_unlock(_TABLE.mutex)
    return True


@builtin
def remove(space: int, start: int) -> None:
    """Remove the allocation that starts here, if there is one."""
    libc.pthread_mutex_lock(_TABLE.mutex)
    position = _count_up_to(space, start)
    removed = _TABLE.allocations[position - 1]
    if position > 0 and removed.space == space and removed.start == start:
        libc.memmove(removed, removed[1], (_TABLE.count - position) * size_of(_Allocation))
        _TABLE.count -= 1
    libc.pthread_mutex_unlock(_TABLE.mutex)


@helper
def _look_up(found: _Allocation, space: int, address: int) -> None:
    """Set the device and end of the allocation that holds the address; else HOST and 0."""
    found.device, found.end = HOST, 0
    libc.pthread_mutex_lock(_TABLE.mutex)
    position = _count_up_to(space, address)
    if position > 0:
        allocation = _TABLE.allocations[position - 1]
        if allocation.space == space and address < allocation.end:
            found.device, found.end = allocation.device, allocation.end
    libc.pthread_mutex_unlock(_TABLE.mutex)


@helper
def owner_in_table(space: int, address: int) -> int:
    """The device that has this address in a live allocation, or else HOST."""
    found = local(_Allocation)
    _look_up(found, space, address)
    return found.device


@helper
def end_in_table(space: int, address: int) -> int:
    """The address after the allocation that holds this one, or 0."""
    found = local(_Allocation)
    _look_up(found, space, address)
    return found.end


@compiled
def validate_in_table(region: Region) -> bool:
    """A Region on a device must lie within one of its allocations; one on the host, in none of a device's."""
    found, name, first = local(_Allocation), region.name, region.span.first
    _look_up(found, region.space, first)
    if found.device != region.device and not found.end:
        return fail(
            EINVAL, "%s at %#lx is not in a live allocation on device %ld", name, first, region.device
        )
    if found.device != region.device:
        template = "%s at %#lx belongs to device %ld, not to device %ld"
        return fail(EINVAL, template, name, first, found.device, region.device)
    if found.end and region.span.last >= found.end:
        return fail(EINVAL, "%s ends %ld bytes past its allocation", name, region.span.last + 1 - found.end)
    return True

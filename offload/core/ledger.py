"""The live allocations of the plugins that cannot tell for themselves, and the generic check against them."""

import os
from errno import EINVAL

from ..native import Struct, Text, address_of, at, builtin, compiled, helper, libc, local, size_of, static
from ..native.cpython import PyBool_FromLong, PyLong_AsLongLong
from .errors import fail
from .slots import slot_of
from .transfer import HOST, Side, Span, Transfer, find_span

FREED = -2  # in place of a device: memory that the plugin has not been given back yet


class _Entry(Struct):
    space: int
    start: int
    end: int
    device: int


class _Ledger(Struct):
    # Held only inside the compiled functions below, so a finaliser can never find its own thread holding it.
    mutex: libc.Mutex
    entries: int  # sorted by space, then start
    count: int
    capacity: int


_LEDGER = static(_Ledger)
os.register_at_fork(after_in_child=lambda: libc.memset(_LEDGER.mutex, 0, size_of(libc.Mutex)))


@helper
def _entries_up_to(space: int, address: int) -> int:
    low, high = 0, _LEDGER.count
    while low < high:
        middle = (low + high) // 2
        entry = at(_Entry, _LEDGER.entries)[middle]
        if entry.space < space or (entry.space == space and entry.start <= address):
            low = middle + 1
        else:
            high = middle
    return low


@helper
def _update(space: int, start: int, nbytes: int, device: int) -> bool:
    libc.pthread_mutex_lock(_LEDGER.mutex)
    if nbytes and _LEDGER.count == _LEDGER.capacity:
        grown = libc.realloc(_LEDGER.entries, (2 * _LEDGER.count + 64) * size_of(_Entry))
        if not grown:
            libc.pthread_mutex_unlock(_LEDGER.mutex)
            return False
        _LEDGER.entries, _LEDGER.capacity = grown, 2 * _LEDGER.count + 64
    position = _entries_up_to(space, start)
    entry, change = at(_Entry, _LEDGER.entries)[position], 1 if nbytes else -1
    libc.memmove(address_of(entry[change]), entry, (_LEDGER.count - position) * size_of(_Entry))
    if nbytes:
        entry.space, entry.start, entry.end, entry.device = space, start, start + nbytes, device
    _LEDGER.count += change
    libc.pthread_mutex_unlock(_LEDGER.mutex)
    return True


@compiled
def _update_entry(_: int, arguments: list[int], count: int) -> int:
    """It keeps the GIL, so that no fork finds the entries half moved."""
    space, start = PyLong_AsLongLong(arguments[0]), PyLong_AsLongLong(arguments[1])
    nbytes, device = PyLong_AsLongLong(arguments[2]), PyLong_AsLongLong(arguments[3])
    return PyBool_FromLong(_update(space, start, nbytes, device))


def load() -> None:
    builtin(_update_entry)


def update(space: int, start: int, nbytes: int, device: int) -> bool:
    """Enter an allocation, or with `nbytes` 0 strike it out. False means that the ledger could not grow."""
    return bool(builtin(_update_entry)(space, start, nbytes, device))


@helper
def _look_up(found: _Entry, space: int, address: int) -> None:
    """Set the device and end of the allocation that holds the address; else HOST and 0."""
    found.device, found.end = HOST, 0
    libc.pthread_mutex_lock(_LEDGER.mutex)
    position = _entries_up_to(space, address)
    if position > 0:
        entry = at(_Entry, _LEDGER.entries)[position - 1]
        if entry.space == space and address < entry.end:
            found.device, found.end = entry.device, entry.end
    libc.pthread_mutex_unlock(_LEDGER.mutex)


@helper
def owner_in_ledger(space: int, address: int) -> int:
    entry = local(_Entry)
    _look_up(entry, space, address)
    return entry.device


@compiled
def check_in_ledger(transfer: Transfer, side: Side, name: Text) -> bool:
    """A block on a device must lie within one of its allocations; one on the host, in none of a device's.

    Where the plugin has its own check, this only refuses memory that is FREED.
    """
    span = local(Span)
    find_span(span, transfer, side)
    entry = local(_Entry)
    _look_up(entry, side.space, span.first)
    owner, end = entry.device, entry.end

    if owner != FREED and slot_of(side.device).operations.check:
        return True
    if owner == FREED or (owner != side.device and not end):
        return fail(
            EINVAL, "%s at %#lx is not in a live allocation on device %ld", name, span.first, side.device
        )
    if owner != side.device:
        return fail(
            EINVAL,
            "%s at %#lx belongs to device %ld, not to device %ld",
            name,
            span.first,
            owner,
            side.device,
        )
    if end and span.last >= end:
        return fail(EINVAL, "%s ends %ld bytes past its allocation", name, span.last + 1 - end)
    return True

"""The memory of dropped arrays on a MemoryManager's devices, until it is reused or freed.

Dropping an array only puts its memory in a list. It moves on from there:

    shared: others had the address --> unsettled --(earlier work has finished)--> reusable --> taken again
    not shared: only we have used it -------------------------------------------> reusable --> or freed

A kernel on any stream may still be using shared memory, whereas our own work keeps its arrays alive. Waiting
for those kernels, and freeing what is beyond the bounds, are the jobs of `reclaimer`.

Nothing waits, and no Python runs, under the mutex. So a finaliser can take it at any moment, on any thread.
"""

import os

from ..core.lists import Link, LinkedList, append, first_owner, unlink
from ..native import (
    Struct,
    address_of,
    at,
    call,
    compiled,
    copy_struct,
    helper,
    libc,
    local,
    size_of,
    static,
)
from ..native.waiting import Spin, back_off, now_ns, sleep_until_taken, start_spin
from ..transfer.blocks import HOST
from ..transfer.intervals import Interval, IntervalTree, find_meeting, insert, remove
from .contract import DONE, MANAGED_MEMORY
from .device_table import entry_of, is_open

MOST_BYTES = 256 << 20
MOST_ALLOCATIONS = 256
# While the cache is beyond those bounds, the program may allocate this much more before it must wait.
_MOST_OVERDRAFT = 1 << 30
_LEAST_CHARGE = 1 << 20  # for each allocation, which bounds their number too
# Pinning takes about 0.4 ns a byte. Waiting a small part of that for memory to settle is the better bet.
_BYTES_PER_NS_OF_WAIT, _LONGEST_WAIT_NS = 16, 2_000_000

TAKEN, MISSING, SETTLING, OVERDRAWN = range(4)  # what `take` returns


class Memory(Struct):
    address: int  # or 0; it comes first, so that a plugin can fill it in as a Word
    nbytes: int
    device: int
    kind: int
    is_shared: bool


class _Dropped(Struct):
    memory: Memory
    may_be_reused: bool
    link: Link
    interval: Interval


class _Cache(Struct):
    mutex: libc.Mutex
    by_address: IntervalTree
    unsettled: LinkedList
    reusable: LinkedList  # the oldest first
    surplus: LinkedList  # settled, but never to be kept for long
    unsettled_bytes: int
    is_wanted: bool  # an allocation has missed, but would have matched unsettled memory
    reusable_bytes: int
    all_bytes: int
    overdraft: int
    wake_up: libc.Semaphore  # the reclaimer's
    is_asleep: bool  # it will not look again unless it is woken


CACHE = static(_Cache)


def _reset() -> None:
    libc.memset(CACHE, 0, size_of(_Cache))
    libc.sem_init(CACHE.wake_up, 0, 0)


_reset()
os.register_at_fork(after_in_child=_reset)


@helper
def is_dropped(address: int) -> bool:
    """The driver takes such memory for live, but to the program it has been freed."""
    if not CACHE.by_address.root:
        return False
    libc.pthread_mutex_lock(CACHE.mutex)
    found = find_meeting(CACHE.by_address, address, address)
    libc.pthread_mutex_unlock(CACHE.mutex)
    return found != 0


@helper
def _shelve(dropped: _Dropped) -> None:
    """Put settled memory in its list."""
    if dropped.may_be_reused and dropped.memory.nbytes <= MOST_BYTES:
        append(CACHE.reusable, dropped.link, address_of(dropped))
        CACHE.reusable_bytes += dropped.memory.nbytes
    else:
        append(CACHE.surplus, dropped.link, address_of(dropped))


@compiled
def _withdraw(memory: Memory, dropped: _Dropped) -> None:
    copy_struct(memory, dropped.memory)
    if dropped.link.list == address_of(CACHE.reusable):
        CACHE.reusable_bytes -= memory.nbytes
    CACHE.all_bytes -= memory.nbytes
    unlink(dropped.link)
    remove(CACHE.by_address, dropped.interval)
    libc.free(dropped)


@helper
def _next_to_free(keeps_some: bool) -> int:
    """The address of a _Dropped, or 0."""
    if CACHE.surplus.length:
        return first_owner(CACHE.surplus)
    is_over = CACHE.reusable_bytes > MOST_BYTES or CACHE.reusable.length > MOST_ALLOCATIONS
    return first_owner(CACHE.reusable) if CACHE.reusable.length and (is_over or not keeps_some) else 0


@helper
def _has_work() -> bool:
    return CACHE.unsettled.length != 0 or _next_to_free(True) != 0


@compiled
def drop(memory: Memory) -> None:
    """Take over the memory, if there is any. In a forked child it is only the parent's."""
    if not memory.address or not is_open(memory.device):
        return
    address = libc.malloc(size_of(_Dropped))
    if not address:
        return
    dropped, start = at(_Dropped, address), memory.address
    copy_struct(dropped.memory, memory)
    # The advice that its user gave the driver about managed memory would stick to the next array.
    dropped.may_be_reused, memory.address = memory.kind != MANAGED_MEMORY, 0
    libc.pthread_mutex_lock(CACHE.mutex)
    insert(CACHE.by_address, dropped.interval, start, start + memory.nbytes - 1, address)
    CACHE.all_bytes += memory.nbytes
    if memory.is_shared:
        append(CACHE.unsettled, dropped.link, address)
        CACHE.unsettled_bytes += memory.nbytes
    else:
        _shelve(dropped)
    # Another library may be about to need a large array's memory, so that does not wait for the next round.
    must_wake = (CACHE.is_asleep != 0 and _has_work()) or memory.nbytes > MOST_BYTES
    CACHE.is_asleep = CACHE.is_asleep and not must_wake
    libc.pthread_mutex_unlock(CACHE.mutex)
    if must_wake:
        libc.sem_post(CACHE.wake_up)


@helper
def _find_match(members: LinkedList, wanted: Memory) -> int:
    """The address of the newest _Dropped that would do, or 0."""
    link = members.last
    for _ in range(min(members.length, MOST_ALLOCATIONS)):
        dropped = at(_Dropped, at(Link, link).owner)
        memory, link = dropped.memory, dropped.link.previous
        is_alike = memory.nbytes == wanted.nbytes and memory.device == wanted.device
        if is_alike and memory.kind == wanted.kind and dropped.may_be_reused:
            return address_of(dropped)
    return 0


@helper
def _is_overdrawn(nbytes: int) -> bool:
    """Count a new allocation against the overdraft."""
    count = CACHE.unsettled.length + CACHE.reusable.length + CACHE.surplus.length
    is_beyond_bounds = CACHE.all_bytes > MOST_BYTES or count > MOST_ALLOCATIONS
    is_overdrawn = is_beyond_bounds and CACHE.overdraft >= _MOST_OVERDRAFT
    CACHE.overdraft = (
        CACHE.overdraft + max(nbytes, _LEAST_CHARGE) if is_beyond_bounds and not is_overdrawn else 0
    )
    return is_overdrawn


@compiled
def _take_if_settled(wanted: Memory) -> bool:
    found = local(Memory)
    libc.pthread_mutex_lock(CACHE.mutex)
    match = _find_match(CACHE.reusable, wanted) or _find_match(CACHE.surplus, wanted)
    if match:
        _withdraw(found, at(_Dropped, match))
        wanted.address = found.address
    libc.pthread_mutex_unlock(CACHE.mutex)
    return match != 0


@compiled
def take(wanted: Memory) -> int:
    """Give it an address from the cache, if that is TAKEN. It never waits.

    After SETTLING, `take_soon` may succeed. After OVERDRAWN, the caller must wait for the reclaimer's work.
    """
    entry = entry_of(wanted.device)
    if not is_open(wanted.device) or call(entry.operations.memory.check_device, entry.ordinal) != DONE:
        return MISSING
    if _take_if_settled(wanted):
        return TAKEN
    libc.pthread_mutex_lock(CACHE.mutex)
    is_overdrawn, is_settling = _is_overdrawn(wanted.nbytes), _find_match(CACHE.unsettled, wanted) != 0
    libc.pthread_mutex_unlock(CACHE.mutex)
    if is_settling:
        CACHE.is_wanted = True
        libc.sem_post(CACHE.wake_up)
    # While there is room, a new allocation is better: with one more in rotation, the next need not wait.
    is_full = CACHE.all_bytes + wanted.nbytes > MOST_BYTES
    return OVERDRAWN if is_overdrawn else SETTLING if is_settling and is_full else MISSING


@compiled
def take_soon(wanted: Memory) -> int:
    """For pinned memory: give the reclaimer a moment, which is enough if the GPU is idle."""
    spin, deadline = local(Spin), now_ns() + min(wanted.nbytes // _BYTES_PER_NS_OF_WAIT, _LONGEST_WAIT_NS)
    start_spin(spin)
    while not _take_if_settled(wanted):
        if now_ns() > deadline:
            return MISSING
        back_off(spin)
    return TAKEN


@helper
def count_unsettled(oldest: Memory) -> int:
    """If there is any, `oldest` describes the first. The caller goes on to settle that many."""
    libc.pthread_mutex_lock(CACHE.mutex)
    count, CACHE.is_wanted = CACHE.unsettled.length, False
    if count:
        copy_struct(oldest, at(_Dropped, first_owner(CACHE.unsettled)).memory)
    libc.pthread_mutex_unlock(CACHE.mutex)
    return count


@helper
def mark_settled(count: int, is_certain: bool) -> None:
    """If the wait has failed, the memory can only be freed."""
    libc.pthread_mutex_lock(CACHE.mutex)
    for _ in range(count):
        dropped = at(_Dropped, first_owner(CACHE.unsettled))
        unlink(dropped.link)
        CACHE.unsettled_bytes -= dropped.memory.nbytes
        dropped.may_be_reused = dropped.may_be_reused and is_certain
        _shelve(dropped)
    libc.pthread_mutex_unlock(CACHE.mutex)


@helper
def withdraw_surplus(memory: Memory, keeps_some: bool) -> bool:
    """Hand over the next memory to free, if any. Without `keeps_some`, all that is settled counts."""
    libc.pthread_mutex_lock(CACHE.mutex)
    dropped = _next_to_free(keeps_some)
    if dropped:
        _withdraw(memory, at(_Dropped, dropped))
    libc.pthread_mutex_unlock(CACHE.mutex)
    return dropped != 0


@helper
def device_with_surplus() -> int:
    """That of the next memory to free, or HOST."""
    libc.pthread_mutex_lock(CACHE.mutex)
    dropped = _next_to_free(True)
    device = at(_Dropped, dropped).memory.device if dropped else HOST
    libc.pthread_mutex_unlock(CACHE.mutex)
    return device


@helper
def sleep_unless_needed() -> bool:
    """For the reclaimer: if there is no work, sleep until there is, and return True."""
    libc.pthread_mutex_lock(CACHE.mutex)
    is_asleep = CACHE.is_asleep = not _has_work()
    libc.pthread_mutex_unlock(CACHE.mutex)
    if is_asleep:
        sleep_until_taken(CACHE.wake_up)
    return is_asleep

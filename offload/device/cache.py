"""The memory of dropped arrays on a MemoryManager's devices, until it is reused or freed.

Dropping an array only puts its memory in a list. It moves on from there:

    shared: others had the address ---> unsettled --(all earlier work has finished)--> reusable --> taken again
    not shared: only we have used it ------------------------------------------------> reusable --> freed

A kernel on any stream may still be using shared memory, whereas our own work keeps its arrays alive. Waiting
for those kernels, and freeing what is beyond the bounds, are the jobs of one native thread, the *reclaimer*.

Nothing waits, and no Python runs, under the mutex. So a finaliser can take it at any moment, on any thread.
"""

import atexit
import os
import warnings

from ..core.errors import last_exception
from ..core.lists import Link, LinkedList, append, first_owner, unlink
from ..core.threads import start_thread
from ..native import (
    Atomic,
    Struct,
    address_of,
    at,
    atomic_add,
    atomic_load,
    atomic_store,
    call,
    callback,
    compiled,
    copy_struct,
    helper,
    libc,
    local,
    size_of,
    static,
)
from ..native.waiting import Spin, back_off, now_ns, sleep_ns, sleep_until_taken, start_spin, take_within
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

# Settling costs the driver's time, so it is put off until somebody wants the memory, or there is this much.
_WORTH_SETTLING_BYTES, _WORTH_SETTLING_COUNT, _WORTH_SETTLING_NS = 16 << 20, 32, 50_000_000

_ROUND_NS = 400_000
_LONGEST_NAP_NS = 100_000_000
_AWAKE_NS = (
    100_000_000  # for so long after its last work it keeps looking, which spares each drop a system call
)
_IDLE_DEVICE_NS = 500_000  # if waiting for all its work takes less, a device had none
_PATIENCE_NS, _PATIENCE_ROUNDS = 1_000_000_000, 3  # for a device to be idle
_EXIT_NS = 2_000_000_000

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

    reclaiming: libc.Mutex  # held while memory is settled or freed
    wake_up: libc.Semaphore
    has_reclaimer: bool
    is_asleep: bool
    is_in_driver: Atomic
    is_exiting: Atomic
    surplus_since: int
    surplus_rounds: int


_CACHE = static(_Cache)
os.register_at_fork(after_in_child=lambda: libc.memset(_CACHE, 0, size_of(_Cache)))


def has_started() -> bool:
    return bool(_CACHE.has_reclaimer)


@helper
def is_dropped(address: int) -> bool:
    """The driver takes such memory for live, but to the program it has been freed."""
    if not _CACHE.by_address.root:
        return False
    libc.pthread_mutex_lock(_CACHE.mutex)
    found = find_meeting(_CACHE.by_address, address, address)
    libc.pthread_mutex_unlock(_CACHE.mutex)
    return found != 0


@helper
def _shelve(dropped: _Dropped) -> None:
    """Put settled memory in its list."""
    if dropped.may_be_reused and dropped.memory.nbytes <= MOST_BYTES:
        append(_CACHE.reusable, dropped.link, address_of(dropped))
        _CACHE.reusable_bytes += dropped.memory.nbytes
    else:
        append(_CACHE.surplus, dropped.link, address_of(dropped))


@compiled
def _withdraw(memory: Memory, dropped: _Dropped) -> None:
    copy_struct(memory, dropped.memory)
    if dropped.link.list == address_of(_CACHE.reusable):
        _CACHE.reusable_bytes -= memory.nbytes
    _CACHE.all_bytes -= memory.nbytes
    unlink(dropped.link)
    remove(_CACHE.by_address, dropped.interval)
    libc.free(dropped)


@helper
def _next_to_free(keeps_some: bool) -> int:
    """The address of a _Dropped, or 0."""
    if _CACHE.surplus.length:
        return first_owner(_CACHE.surplus)
    is_over = _CACHE.reusable_bytes > MOST_BYTES or _CACHE.reusable.length > MOST_ALLOCATIONS
    return first_owner(_CACHE.reusable) if _CACHE.reusable.length and (is_over or not keeps_some) else 0


@helper
def _has_work() -> bool:
    return _CACHE.unsettled.length != 0 or _next_to_free(True) != 0


@callback
def _warn_of_failure(unused: int) -> None:
    warnings.warn(str(last_exception("memory could not be freed")), RuntimeWarning, stacklevel=1)


@helper
def _free(memory: Memory) -> None:
    entry = entry_of(memory.device)
    if call(entry.operations.memory.free, memory.address, entry.ordinal, memory.kind) != DONE:
        _warn_of_failure(0)


@compiled
def drop(memory: Memory) -> None:
    """Take over the memory, if there is any. At exit, and in a forked child, the system will free it."""
    if not memory.address or atomic_load(_CACHE.is_exiting) or not is_open(memory.device):
        return
    address = libc.malloc(size_of(_Dropped))
    if not address:
        return
    dropped, start = at(_Dropped, address), memory.address
    copy_struct(dropped.memory, memory)
    # The advice that its user gave the driver about managed memory would stick to the next array.
    dropped.may_be_reused, memory.address = memory.kind != MANAGED_MEMORY, 0
    libc.pthread_mutex_lock(_CACHE.mutex)
    insert(_CACHE.by_address, dropped.interval, start, start + memory.nbytes - 1, address)
    _CACHE.all_bytes += memory.nbytes
    if memory.is_shared:
        append(_CACHE.unsettled, dropped.link, address)
        _CACHE.unsettled_bytes += memory.nbytes
    else:
        _shelve(dropped)
    must_wake = _CACHE.is_asleep != 0 and _has_work()
    _CACHE.is_asleep = _CACHE.is_asleep and not must_wake
    libc.pthread_mutex_unlock(_CACHE.mutex)
    if must_wake:
        libc.sem_post(_CACHE.wake_up)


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
    count = _CACHE.unsettled.length + _CACHE.reusable.length + _CACHE.surplus.length
    is_beyond_bounds = _CACHE.all_bytes > MOST_BYTES or count > MOST_ALLOCATIONS
    is_overdrawn = is_beyond_bounds and _CACHE.overdraft >= _MOST_OVERDRAFT
    _CACHE.overdraft = (
        _CACHE.overdraft + max(nbytes, _LEAST_CHARGE) if is_beyond_bounds and not is_overdrawn else 0
    )
    return is_overdrawn


@compiled
def _take_if_settled(wanted: Memory) -> bool:
    found = local(Memory)
    libc.pthread_mutex_lock(_CACHE.mutex)
    match = _find_match(_CACHE.reusable, wanted) or _find_match(_CACHE.surplus, wanted)
    if match:
        _withdraw(found, at(_Dropped, match))
        wanted.address = found.address
    libc.pthread_mutex_unlock(_CACHE.mutex)
    return match != 0


@compiled
def take(wanted: Memory) -> int:
    """Give it an address from the cache, if that is TAKEN. It never waits.

    After SETTLING, `take_soon` may succeed. After OVERDRAWN, the caller should `reclaim` before it allocates.
    """
    entry = entry_of(wanted.device)
    if not is_open(wanted.device) or call(entry.operations.memory.check_device, entry.ordinal) != DONE:
        return MISSING
    if _take_if_settled(wanted):
        return TAKEN
    libc.pthread_mutex_lock(_CACHE.mutex)
    is_overdrawn, is_settling = _is_overdrawn(wanted.nbytes), _find_match(_CACHE.unsettled, wanted) != 0
    libc.pthread_mutex_unlock(_CACHE.mutex)
    if is_settling:
        _CACHE.is_wanted = True
        libc.sem_post(_CACHE.wake_up)
    # While there is room, a new allocation is better: with one more in rotation, the next need not wait.
    is_full = _CACHE.all_bytes + wanted.nbytes > MOST_BYTES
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


@compiled
def _settle() -> None:
    """Wait for the work that may use what is unsettled now. Memory that is dropped meanwhile stays so."""
    libc.pthread_mutex_lock(_CACHE.mutex)
    count, _CACHE.is_wanted = _CACHE.unsettled.length, False
    device = at(_Dropped, first_owner(_CACHE.unsettled)).memory.device if count else HOST
    libc.pthread_mutex_unlock(_CACHE.mutex)
    # Another GPU's kernels can reach the memory too, so this is about all of them.
    is_settled = count == 0 or call(entry_of(device).operations.memory.wait_for_all_work, HOST) == DONE
    libc.pthread_mutex_lock(_CACHE.mutex)
    for _ in range(count):
        dropped = at(_Dropped, first_owner(_CACHE.unsettled))
        unlink(dropped.link)
        _CACHE.unsettled_bytes -= dropped.memory.nbytes
        dropped.may_be_reused = dropped.may_be_reused and is_settled
        _shelve(dropped)
    libc.pthread_mutex_unlock(_CACHE.mutex)


@compiled
def _free_next(keeps_some: bool) -> bool:
    """False means that there was nothing to free."""
    memory = local(Memory)
    libc.pthread_mutex_lock(_CACHE.mutex)
    dropped = _next_to_free(keeps_some)
    if dropped:
        _withdraw(memory, at(_Dropped, dropped))
    libc.pthread_mutex_unlock(_CACHE.mutex)
    if dropped:
        _free(memory)
    return dropped != 0


@compiled
def reclaim(keeps_some: bool) -> None:
    """Free what is beyond the cache's bounds, or else all of it. That waits for the devices."""
    libc.pthread_mutex_lock(_CACHE.reclaiming)
    _settle()
    for _ in range(_CACHE.surplus.length + _CACHE.reusable.length):
        _free_next(keeps_some)
    libc.pthread_mutex_unlock(_CACHE.reclaiming)


@helper
def _device_with_surplus() -> int:
    libc.pthread_mutex_lock(_CACHE.mutex)
    dropped = _next_to_free(True)
    device = at(_Dropped, dropped).memory.device if dropped else HOST
    libc.pthread_mutex_unlock(_CACHE.mutex)
    return device


@helper
def _is_idle(device: int) -> bool:
    entry, began = entry_of(device), now_ns()
    call(entry.operations.memory.wait_for_all_work, entry.ordinal)
    return now_ns() - began < _IDLE_DEVICE_NS


@helper
def _free_surplus_politely() -> None:
    """While the driver frees memory, it waits for every kernel, and no other thread can launch one.

    So this frees when the device is idle. If that never happens, it goes ahead about once a second.
    """
    if not _CACHE.surplus_rounds:
        _CACHE.surplus_since = now_ns()
    is_overdue = _CACHE.surplus_rounds >= _PATIENCE_ROUNDS and now_ns() - _CACHE.surplus_since > _PATIENCE_NS
    _CACHE.surplus_rounds += 1
    idle_device = HOST
    while not atomic_load(_CACHE.is_exiting):
        device = _device_with_surplus()
        if device == HOST:
            _CACHE.surplus_rounds = 0
            return
        if not (is_overdue or device == idle_device or _is_idle(device)):
            return
        began = now_ns()
        _free_next(True)
        idle_device = device if now_ns() - began < _IDLE_DEVICE_NS else HOST


@helper
def _is_worth_settling(since_last_time: int) -> bool:
    is_much = (
        _CACHE.unsettled_bytes >= _WORTH_SETTLING_BYTES or _CACHE.unsettled.length >= _WORTH_SETTLING_COUNT
    )
    return is_much or _CACHE.is_wanted != 0 or since_last_time > _WORTH_SETTLING_NS


@helper
def _falls_asleep(last_work: int) -> bool:
    libc.pthread_mutex_lock(_CACHE.mutex)
    is_asleep = _CACHE.is_asleep = not _has_work() and now_ns() - last_work > _AWAKE_NS
    libc.pthread_mutex_unlock(_CACHE.mutex)
    return is_asleep


@compiled
def _reclaim_for_ever(unused: int) -> int:
    last_work = last_settled = 0
    while not atomic_load(_CACHE.is_exiting):
        if _falls_asleep(last_work):
            sleep_until_taken(_CACHE.wake_up)
        libc.pthread_mutex_lock(_CACHE.reclaiming)
        atomic_add(_CACHE.is_in_driver, 1)
        began = now_ns()
        if not atomic_load(_CACHE.is_exiting):
            last_work = began if _CACHE.unsettled.length else last_work
            if _is_worth_settling(began - last_settled):
                _settle()
                last_settled = now_ns()
            _free_surplus_politely()
        atomic_store(_CACHE.is_in_driver, 0)
        libc.pthread_mutex_unlock(_CACHE.reclaiming)
        # The driver spins while it waits. Resting for longer than that took keeps this to a part of one core.
        take_within(_CACHE.wake_up, min(_ROUND_NS + 3 * (now_ns() - began), _LONGEST_NAP_NS))
    return 0


@compiled
def start_reclaimer() -> bool:
    """Call it before allocating, so that no drop pays for starting a thread."""
    libc.pthread_mutex_lock(_CACHE.mutex)
    if not _CACHE.has_reclaimer:
        libc.sem_init(_CACHE.wake_up, 0, 0)
        _CACHE.has_reclaimer = start_thread(address_of(_reclaim_for_ever), 0, "offload reclaim")
    libc.pthread_mutex_unlock(_CACHE.mutex)
    return _CACHE.has_reclaimer


@compiled
def _stop_reclaimer() -> None:
    atomic_add(_CACHE.is_exiting, 1)
    deadline = now_ns() + _EXIT_NS
    while atomic_load(_CACHE.is_in_driver) and now_ns() < deadline:
        sleep_ns(_ROUND_NS)


@atexit.register
def _at_exit() -> None:
    """The driver should not shut down under the reclaimer; but a kernel that never ends must not stop exit."""
    if has_started():
        _stop_reclaimer()

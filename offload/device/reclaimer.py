"""The native thread that does the cache's waiting: it settles dropped memory, and frees what is surplus."""

import atexit
import os
import warnings

from ..core.errors import last_exception
from ..core.threads import start_thread
from ..native import (
    Atomic,
    Struct,
    address_of,
    atomic_add,
    atomic_exchange,
    atomic_load,
    atomic_store,
    call,
    callback,
    compiled,
    helper,
    libc,
    local,
    size_of,
    static,
)
from ..native.waiting import now_ns, sleep_ns, take_within
from ..transfer.blocks import HOST
from .cache import (
    CACHE,
    Memory,
    count_unsettled,
    device_with_surplus,
    mark_settled,
    sleep_unless_needed,
    withdraw_surplus,
)
from .contract import DONE
from .device_table import entry_of

# Settling costs the driver's time, so it is put off until somebody wants the memory, or there is this much.
_WORTH_SETTLING_BYTES, _WORTH_SETTLING_COUNT, _WORTH_SETTLING_NS = 16 << 20, 32, 50_000_000

_ROUND_NS = 400_000
_LONGEST_NAP_NS = 100_000_000
_AWAKE_NS = 100_000_000  # it keeps looking for so long after its last work, which spares drops a system call
_IDLE_DEVICE_NS = 500_000  # if waiting for all its work takes less, a device had none
_PAUSE_NS = 2_000_000
_PATIENCE_NS, _PATIENCE_ROUNDS = 1_000_000_000, 3  # for a device to be idle
_EXIT_NS = 2_000_000_000


class _Reclaimer(Struct):
    has_thread: Atomic
    is_in_driver: Atomic
    is_exiting: Atomic
    mutex: libc.Mutex  # held while memory is settled or freed; it guards the rest
    last_settled: int  # a time
    prepare_to_wait: int  # the plugin's function, if there has been a wait since it was last called
    surplus_since: int
    surplus_rounds: int


RECLAIMER = static(_Reclaimer)
os.register_at_fork(after_in_child=lambda: libc.memset(RECLAIMER, 0, size_of(_Reclaimer)))


def has_started() -> bool:
    return bool(RECLAIMER.has_thread[0])


@compiled
def _settle() -> None:
    """Wait for the work that may use what is unsettled now. Memory that is dropped meanwhile stays so."""
    oldest = local(Memory)
    count = count_unsettled(oldest)
    if count:
        operations = entry_of(oldest.device).operations.memory
        # Another GPU's kernels can reach the memory too, so this is about all of them.
        mark_settled(count, call(operations.wait_for_all_work, HOST) == DONE)
        RECLAIMER.last_settled, RECLAIMER.prepare_to_wait = now_ns(), operations.prepare_to_wait


@callback
def _warn_of_failure(unused: int) -> None:
    warnings.warn(str(last_exception("memory could not be freed")), RuntimeWarning, stacklevel=1)


@compiled
def _free_next(keeps_some: bool) -> None:
    memory = local(Memory)
    if withdraw_surplus(memory, keeps_some):
        entry = entry_of(memory.device)
        if call(entry.operations.memory.free, memory.address, entry.ordinal, memory.kind) != DONE:
            _warn_of_failure(0)


@compiled
def settle() -> None:
    """Make all dropped memory reusable now. That waits for the devices."""
    libc.pthread_mutex_lock(RECLAIMER.mutex)
    _settle()
    libc.pthread_mutex_unlock(RECLAIMER.mutex)


@compiled
def reclaim(keeps_some: bool) -> None:
    """Free what is beyond the cache's bounds, or else all of it, now. That waits for the devices."""
    libc.pthread_mutex_lock(RECLAIMER.mutex)
    _settle()
    for _ in range(CACHE.surplus.length + CACHE.reusable.length):
        _free_next(keeps_some)
    libc.pthread_mutex_unlock(RECLAIMER.mutex)


@helper
def _is_idle(device: int) -> bool:
    """It pauses first, since programs often launch a kernel just after a drop, or after the last one."""
    sleep_ns(_PAUSE_NS)
    entry, began = entry_of(device), now_ns()
    call(entry.operations.memory.wait_for_all_work, entry.ordinal)
    RECLAIMER.prepare_to_wait = entry.operations.memory.prepare_to_wait
    return now_ns() - began < _IDLE_DEVICE_NS


@helper
def _free_surplus_politely() -> None:
    """While the driver frees memory, it waits for every kernel, and no other thread can launch one.

    So this frees when the device is idle. If that never happens, it goes ahead about once a second.
    """
    if not RECLAIMER.surplus_rounds:
        RECLAIMER.surplus_since = now_ns()
    has_waited_long = now_ns() - RECLAIMER.surplus_since > _PATIENCE_NS
    is_overdue = has_waited_long and RECLAIMER.surplus_rounds >= _PATIENCE_ROUNDS
    RECLAIMER.surplus_rounds += 1
    idle_device = HOST
    while not atomic_load(RECLAIMER.is_exiting):
        device = device_with_surplus()
        if device == HOST:
            RECLAIMER.surplus_rounds = 0
            return
        if not (is_overdue or device == idle_device or _is_idle(device)):
            return
        began = now_ns()
        _free_next(True)
        idle_device = device if now_ns() - began < _IDLE_DEVICE_NS else HOST


@helper
def _make_round() -> bool:
    """Whether the program has been quiet for so long that this thread may sleep."""
    since_settled = now_ns() - RECLAIMER.last_settled
    is_much = (
        CACHE.unsettled_bytes >= _WORTH_SETTLING_BYTES or CACHE.unsettled.length >= _WORTH_SETTLING_COUNT
    )
    if is_much or CACHE.is_wanted or since_settled > _WORTH_SETTLING_NS:
        _settle()
    _free_surplus_politely()
    is_quiet = now_ns() - RECLAIMER.last_settled > _AWAKE_NS
    if is_quiet and RECLAIMER.prepare_to_wait:
        call(RECLAIMER.prepare_to_wait)
        RECLAIMER.prepare_to_wait = 0
    return is_quiet


@compiled
def _make_rounds(unused: int) -> int:
    while not atomic_load(RECLAIMER.is_exiting):
        libc.pthread_mutex_lock(RECLAIMER.mutex)
        atomic_add(RECLAIMER.is_in_driver, 1)
        began, is_wanted = now_ns(), CACHE.is_wanted
        is_quiet = not atomic_load(RECLAIMER.is_exiting) and _make_round()
        atomic_store(RECLAIMER.is_in_driver, 0)
        libc.pthread_mutex_unlock(RECLAIMER.mutex)
        if not (is_quiet and sleep_unless_needed()):
            # The driver spins while it waits. Resting for longer than that keeps this to a part of one core.
            # But a round that an allocation asked for is slow because that holds the driver's lock.
            rest = 0 if is_wanted else 3 * (now_ns() - began)
            take_within(CACHE.wake_up, min(_ROUND_NS + rest, _LONGEST_NAP_NS))
    return 0


@compiled
def start() -> None:
    """Call it before allocating, so that no drop pays for starting a thread."""
    if not atomic_exchange(RECLAIMER.has_thread, 1):
        atomic_store(RECLAIMER.has_thread, start_thread(address_of(_make_rounds), 0, "offload reclaim"))


@compiled
def _stop() -> None:
    atomic_add(RECLAIMER.is_exiting, 1)
    deadline = now_ns() + _EXIT_NS
    while atomic_load(RECLAIMER.is_in_driver) and now_ns() < deadline:
        sleep_ns(_ROUND_NS)


@atexit.register
def _at_exit() -> None:
    """The driver should not shut down under this thread; but a kernel that never ends must not stop exit."""
    if has_started():
        _stop()

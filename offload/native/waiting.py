"""How a native thread waits for another.

Waking a sleeping thread takes some 50 us, so a thread that waits first spins for a while. It never calls
`sched_yield`: on a shared core that gives a busy neighbour a whole time slice, of several milliseconds.

But a spin must not keep the core from the very thread that it waits for. So our threads mark the core on
which they begin some work. Whoever finds a mark on its own core has pushed that thread aside, and goes to
sleep. Nor does an idle thread spin on the core that its work came from, where the program is running.
"""

import os
from typing import Annotated

from . import libc
from .cpython import holds_gil, release_gil, restore_gil
from .functions import helper
from .instructions import atomic_add, atomic_load, atomic_store, spin_hint
from .structs import Atomic, Struct, local, size_of, static

_LINGER_NS = 300_000
_NAP_NS = 50_000_000
_CORES = 1024


class _Core(Struct):
    marks: Atomic
    padding: Annotated[list[int], 15]  # keeps neighbours out of one cache line


class _Cores(Struct):
    are_all_wanted: Atomic  # by the threads that share out a copy
    padding: Annotated[list[int], 15]
    by_number: Annotated[list[_Core], _CORES]


_MARKED = static(_Cores)
os.register_at_fork(after_in_child=lambda: libc.memset(_MARKED, 0, size_of(_Cores)))


class Spin(Struct):
    end: int


@helper
def now_ns() -> int:
    return libc.clock_ns(libc.CLOCK_MONOTONIC)


@helper
def mark_core() -> int:
    """Say that this thread has work in hand. Returns what `unmark_core` takes."""
    core = libc.sched_getcpu() % _CORES
    atomic_add(_MARKED.by_number[core].marks, 1)
    return core


@helper
def unmark_core(core: int) -> None:
    atomic_add(_MARKED.by_number[core].marks, -1)


@helper
def count_marks() -> int:
    """Those on the core that this thread is running on."""
    return atomic_load(_MARKED.by_number[libc.sched_getcpu() % _CORES].marks)


@helper
def want_all_cores(is_wanted: bool) -> None:
    """While they are, a thread that waits for a semaphore sleeps, to leave its core to one that is waking."""
    atomic_store(_MARKED.are_all_wanted, is_wanted)


@helper
def start_spin(spin: Spin) -> None:
    spin.end = now_ns() + _LINGER_NS


@helper
def spin_once(spin: Spin, own_marks: int = 0) -> bool:
    """One turn of a spinning wait. False means that it is time to sleep instead."""
    for _ in range(16):
        spin_hint()
    return count_marks() <= own_marks and now_ns() < spin.end


@helper
def sleep_ns(duration: int) -> None:
    span = local(libc.Timespec)
    libc.set_timespec(span, duration)
    libc.nanosleep(span, 0)


@helper
def back_off(spin: Spin, own_marks: int = 0) -> None:
    """One turn of a wait for another thread's last few steps, after which nobody will wake this one."""
    if not spin_once(spin, own_marks):
        sleep_ns(10_000)


@helper
def sleep_until_taken(semaphore: libc.Semaphore) -> None:
    while libc.sem_wait(semaphore) != 0:  # a signal ends the wait early
        pass


@helper
def take_within(semaphore: libc.Semaphore, duration: int) -> bool:
    """Sleep until the semaphore is taken, a signal comes, or so many nanoseconds have passed."""
    deadline = local(libc.Timespec)
    libc.set_timespec(deadline, libc.clock_ns(libc.CLOCK_REALTIME) + duration)
    return libc.sem_timedwait(semaphore, deadline) == 0


@helper
def try_to_take(semaphore: libc.Semaphore, duration: int = _NAP_NS) -> bool:
    """Spin, and then sleep. By default it gives up soon, so that a caller in Python gets to see Ctrl-C."""
    spin = local(Spin)
    start_spin(spin)
    while libc.sem_trywait(semaphore) != 0:
        if atomic_load(_MARKED.are_all_wanted) or not spin_once(spin):
            return take_within(semaphore, duration)
    return True


@helper
def begin_long_wait() -> int:
    """Release the GIL if this thread holds it, as a small copy's and an `@njit` function's do.

    The work that it waits for may need the GIL. Returns what `end_long_wait` takes.
    """
    return release_gil(holds_gil())


@helper
def end_long_wait(thread: int) -> None:
    restore_gil(thread)

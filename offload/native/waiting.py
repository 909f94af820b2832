"""How a native thread waits for another.

Waking a sleeping thread takes some 50 us, so a thread that waits first spins for a while. It never calls
`sched_yield`: on a shared core that gives a busy neighbour a whole time slice, of several milliseconds.
"""

from . import libc
from .cpython import holds_gil, release_gil, restore_gil
from .functions import helper
from .instructions import spin_hint
from .structs import Struct, Word, local, static

_LINGER_NS = 300_000
_NAP_NS = 50_000_000
_PREEMPTED_NS = 200_000  # one turn of a spin takes a few microseconds at most, unless the core was taken away
_CROWDED_NS = 100_000_000


class _Crowded(Word):
    """Until this time, there are taken to be more busy threads than cores, and nobody spins.

    A spinning thread would then keep its core from the very thread that it waits for.
    """


_CROWDED = static(_Crowded)


class Spin(Struct):
    latest: int  # the time of the last turn
    end: int


@helper
def now_ns() -> int:
    return libc.clock_ns(libc.CLOCK_MONOTONIC)


@helper
def start_spin(spin: Spin) -> None:
    spin.latest = now_ns()
    spin.end = spin.latest + _LINGER_NS


@helper
def spin_once(spin: Spin) -> bool:
    """One turn of a spinning wait. False means that it is time to sleep instead."""
    for _ in range(16):
        spin_hint()
    now = now_ns()
    if now - spin.latest > _PREEMPTED_NS:
        _CROWDED.value = now + _CROWDED_NS
    spin.latest = now
    return _CROWDED.value < now < spin.end


@helper
def sleep_ns(duration: int) -> None:
    span = local(libc.Timespec)
    libc.set_timespec(span, duration)
    libc.nanosleep(span, 0)


@helper
def back_off(spin: Spin) -> None:
    """One turn of a wait for another thread's last few steps, after which nobody will wake this one."""
    if not spin_once(spin):
        sleep_ns(10_000)
        spin.latest = now_ns()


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
        if not spin_once(spin):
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

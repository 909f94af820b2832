"""How a native thread waits for another."""

from . import libc
from .functions import helper
from .instructions import spin_hint
from .structs import local

# Waking a sleeping thread takes some 50 us, so a thread that waits first spins for this long.
LINGER_NS = 300_000
_NAP_NS = 50_000_000


@helper
def pause() -> None:
    """One turn of a spinning wait."""
    for _ in range(16):
        spin_hint()
    libc.sched_yield()  # with more threads than cores, the thread that we wait for may need this core


@helper
def sleep_until_taken(semaphore: libc.Semaphore) -> None:
    while libc.sem_wait(semaphore) != 0:  # a signal ends the wait early
        pass


@helper
def try_to_take(semaphore: libc.Semaphore) -> bool:
    """Take the semaphore, or give up after a short sleep, so that a caller in Python gets to see Ctrl-C."""
    bedtime = libc.clock_ns(libc.CLOCK_MONOTONIC) + LINGER_NS
    while libc.sem_trywait(semaphore) != 0:
        if libc.clock_ns(libc.CLOCK_MONOTONIC) > bedtime:
            deadline, alarm = local(libc.Timespec), libc.clock_ns(libc.CLOCK_REALTIME) + _NAP_NS
            deadline.seconds, deadline.nanoseconds = alarm // libc.SECOND_NS, alarm % libc.SECOND_NS
            return libc.sem_timedwait(semaphore, deadline) == 0
        pause()
    return True

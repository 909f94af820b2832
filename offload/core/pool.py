"""Native worker threads that share out the pieces of one job at a time.

The caller works too, and never waits for a worker to arrive: each thread starts on its own share of
the pieces, then takes what is left of the others'. So a job is done even if every worker is asleep,
and a caller that finds the pool busy simply works alone. Repeated jobs give each thread the same share,
which is then still in its cache.

numba's `parallel=True` would not do: its workqueue layer aborts on concurrent calls, and GNU OpenMP
does not survive a fork.
"""

import os
from typing import Annotated

from ..native import (
    Atomic,
    Struct,
    Word,
    address_of,
    atomic_add,
    atomic_exchange,
    atomic_load,
    atomic_store,
    call,
    compiled,
    helper,
    libc,
    local,
    size_of,
    static,
)
from .settings import MAX_THREADS
from .waiting import LINGER_NS, pause, sleep_until_taken

# Each thread wakes this many others, since the system calls would otherwise hold up the caller.
_FAN_OUT = 3


class _Seat(Struct):
    """One thread's state. Seat 0 is the caller's."""

    next_piece: Atomic
    end_piece: int
    is_asleep: Atomic
    alarm: libc.Semaphore
    padding: Annotated[list[int], 9]  # keeps the counters of neighbours out of one cache line


class _Pool(Struct):
    size: int  # threads that a job may use, the caller included
    workers: int
    task: int
    job: int
    threads: int
    generation: Atomic
    is_open: Atomic
    padding: Annotated[list[int], 16]
    is_taken: Atomic
    visitors: Atomic  # workers that may be looking at the job
    more_padding: Annotated[list[int], 16]
    seats: Annotated[list[_Seat], MAX_THREADS]


POOL = static(_Pool)


def _forget_threads() -> None:
    size = POOL.size
    libc.memset(POOL, 0, size_of(_Pool))
    POOL.size = size


os.register_at_fork(after_in_child=_forget_threads)


@helper
def _wake(seat: _Seat) -> None:
    if atomic_load(seat.is_asleep) and atomic_exchange(seat.is_asleep, 0):
        libc.sem_post(seat.alarm)


@helper
def _wake_children(number: int) -> None:
    first = number * _FAN_OUT + 1
    for child in range(first, min(first + _FAN_OUT, POOL.threads)):
        _wake(POOL.seats[child])


@helper
def _take_pieces(number: int) -> None:
    for turn in range(POOL.threads):
        seat = POOL.seats[(number + turn) % POOL.threads]
        while atomic_load(seat.next_piece) < seat.end_piece:
            piece = atomic_add(seat.next_piece, 1)
            if piece < seat.end_piece:
                call(POOL.task, POOL.job, piece)


@helper
def _sleep(seat: _Seat, generation: int) -> None:
    atomic_exchange(seat.is_asleep, 1)
    if atomic_load(POOL.generation) != generation:  # its caller may have seen us still awake
        _wake(seat)
    sleep_until_taken(seat.alarm)


@compiled
def _work(number: int) -> int:
    generation = 0
    bedtime = libc.clock_ns(libc.CLOCK_MONOTONIC) + LINGER_NS
    while True:
        if atomic_load(POOL.generation) != generation:
            generation = atomic_load(POOL.generation)
            if number < POOL.threads:
                _wake_children(number)
                atomic_add(POOL.visitors, 1)
                # The job may have changed since the last test; only now does it hold still.
                if atomic_load(POOL.is_open) and number < POOL.threads:
                    _take_pieces(number)
                atomic_add(POOL.visitors, -1)
                bedtime = libc.clock_ns(libc.CLOCK_MONOTONIC) + LINGER_NS
        elif libc.clock_ns(libc.CLOCK_MONOTONIC) < bedtime:
            pause()
        else:
            _sleep(POOL.seats[number], generation)


@helper
def _start_workers(wanted: int) -> None:
    thread = local(Word)
    while POOL.workers < wanted:
        number = POOL.workers + 1
        libc.sem_init(POOL.seats[number].alarm, 0, 0)
        if libc.pthread_create(thread, 0, address_of(_work), number) != 0:
            return  # the others take this one's share
        POOL.workers = number


@compiled
def share_out(task: int, job: int, pieces: int, threads: int) -> None:
    """Call the function at `task` as `task(job, piece)` for every piece, on up to `threads` threads."""
    threads = min(threads, pieces, POOL.size)
    if threads < 2 or atomic_exchange(POOL.is_taken, 1):
        for piece in range(pieces):
            call(task, job, piece)
        return

    POOL.task, POOL.job, POOL.threads = task, job, threads
    for number in range(threads):
        POOL.seats[number].next_piece[0] = pieces * number // threads
        POOL.seats[number].end_piece = pieces * (number + 1) // threads
    atomic_store(POOL.is_open, 1)
    atomic_add(POOL.generation, 1)
    _wake_children(0)
    _start_workers(threads - 1)
    _take_pieces(0)
    atomic_exchange(POOL.is_open, 0)
    while atomic_load(POOL.visitors):
        pause()
    atomic_store(POOL.is_taken, 0)

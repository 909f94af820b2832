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

from ..core.settings import MAX_THREADS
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
    compiled,
    helper,
    libc,
    local,
    size_of,
    static,
)
from ..native.waiting import (
    Spin,
    back_off,
    count_marks,
    mark_core,
    now_ns,
    sleep_until_taken,
    spin_once,
    start_spin,
    take_within,
    unmark_core,
    want_all_cores,
)
from .tuning import HOST_TUNING

# Waking a thread is a system call. So that the caller need not make them all, each thread wakes this many.
_FAN_OUT = 3


class _ThreadState(Struct):
    """One thread's share of the job, and what wakes it. Thread 0 is the caller."""

    next_piece: Atomic
    end_piece: int
    is_asleep: Atomic
    wake_up: libc.Semaphore
    padding: Annotated[list[int], 9]  # keeps the counters of neighbours out of one cache line


class _Pool(Struct):
    size: int  # threads that a job may use, the caller included
    cores: int  # that the process may use
    workers: int
    function: int
    job: int
    threads: int
    callers_core: int  # of the latest job
    generation: Atomic
    is_open: Atomic
    padding: Annotated[list[int], 16]
    is_taken: Atomic
    readers: Atomic  # workers that may be looking at the job, which must stay as it is until they have left
    more_padding: Annotated[list[int], 16]
    states: Annotated[list[_ThreadState], MAX_THREADS]


POOL = static(_Pool)


def _forget_threads() -> None:
    """A forked child has none of the workers, and would wait for ever for one that was a reader."""
    size = POOL.size
    libc.memset(POOL, 0, size_of(_Pool))
    POOL.size = size


os.register_at_fork(after_in_child=_forget_threads)


@helper
def _wake(state: _ThreadState) -> None:
    if atomic_load(state.is_asleep) and atomic_exchange(state.is_asleep, 0):
        libc.sem_post(state.wake_up)


@helper
def _wake_children(number: int) -> None:
    first = number * _FAN_OUT + 1
    for child in range(first, min(first + _FAN_OUT, POOL.threads)):
        _wake(POOL.states[child])


@helper
def _take_pieces(number: int) -> None:
    for turn in range(POOL.threads):
        state = POOL.states[(number + turn) % POOL.threads]
        while atomic_load(state.next_piece) < state.end_piece:
            piece = atomic_add(state.next_piece, 1)
            if piece < state.end_piece:
                call(POOL.function, POOL.job, piece)


@helper
def _sleep(state: _ThreadState, generation: int) -> None:
    """It dozes first, in naps so short that its core never idles deeply and so wakes three times as fast.

    Spinning would be quicker still, but would keep the core from the program's own threads.
    """
    atomic_exchange(state.is_asleep, 1)
    if atomic_load(POOL.generation) != generation:  # a job came while this thread still looked awake
        _wake(state)
    end = now_ns() + HOST_TUNING.doze_ns
    while now_ns() < end:
        if take_within(state.wake_up, HOST_TUNING.nap_ns):
            return
    sleep_until_taken(state.wake_up)


@compiled
def _work(number: int) -> int:
    generation, spin = 0, local(Spin)
    start_spin(spin)
    while True:
        if atomic_load(POOL.generation) != generation:
            generation = atomic_load(POOL.generation)
            if number < POOL.threads:
                core = mark_core()
                _wake_children(number)
                atomic_add(POOL.readers, 1)
                # The job may have been replaced since the test above. Now that this thread counts as a
                # reader, the caller cannot return or start another, so test again.
                if atomic_load(POOL.is_open) and number < POOL.threads:
                    _take_pieces(number)
                atomic_add(POOL.readers, -1)
                unmark_core(core)
                start_spin(spin)
        elif not spin_once(spin) or libc.sched_getcpu() == POOL.callers_core:
            _sleep(POOL.states[number], generation)
            start_spin(spin)


@helper
def _start_workers(wanted: int) -> None:
    while POOL.workers < wanted:
        number = POOL.workers + 1
        libc.sem_init(POOL.states[number].wake_up, 0, 0)
        if not start_thread(address_of(_work), number, "offload copy"):
            return  # the threads that do exist take the missing ones' shares
        POOL.workers = number


@helper
def rouse(wanted: int) -> None:
    """Wake the threads that a job will soon want. They then spin, as they do after a job."""
    threads = min(wanted, POOL.size)
    is_needed = threads > 1 and atomic_load(POOL.states[threads - 1].is_asleep) != 0
    if is_needed and not atomic_exchange(POOL.is_taken, 1):
        POOL.callers_core = libc.sched_getcpu()
        POOL.threads = threads
        atomic_add(POOL.generation, 1)
        _wake_children(0)
        atomic_store(POOL.is_taken, 0)


@compiled
def share_out(function: int, job: int, pieces: int, threads: int) -> None:
    """Call the function at `function` with `(job, piece)` for every piece, on up to `threads` threads."""
    threads = min(threads, pieces, POOL.size)
    if threads < 2 or atomic_exchange(POOL.is_taken, 1):
        for piece in range(pieces):
            call(function, job, piece)
        return

    POOL.callers_core = libc.sched_getcpu()
    core = mark_core()
    own_marks = count_marks()  # a queue's worker has marked its core once already
    want_all_cores(threads >= POOL.cores)
    POOL.function, POOL.job, POOL.threads = function, job, threads
    for number in range(threads):
        POOL.states[number].next_piece[0] = pieces * number // threads
        POOL.states[number].end_piece = pieces * (number + 1) // threads
    atomic_store(POOL.is_open, 1)
    atomic_add(POOL.generation, 1)
    _wake_children(0)
    _start_workers(threads - 1)
    _take_pieces(0)
    atomic_exchange(POOL.is_open, 0)
    spin = local(Spin)
    start_spin(spin)
    while atomic_load(POOL.readers):
        back_off(spin, own_marks)
    want_all_cores(False)
    unmark_core(core)
    atomic_store(POOL.is_taken, 0)

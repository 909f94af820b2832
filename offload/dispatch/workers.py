"""The few threads that all queues share, and the lines in which queues wait for one.

A queue's Backlog is in exactly one of these places:

- nowhere, because it is empty, or because a thread is starting its first Task;
- in the `ready` line;
- among the `dependents` of another queue's Task, which its first Task must follow;
- in the `polled` line, while its first Task waits for a device and no thread can be spared to wait with it.

So a Task that cannot start yet never takes the last threads away from those that can. One mutex guards the
lines, the Backlogs, and the moment at which a Task in a Backlog changes its state.
"""

import os

from ..core.lists import Link, LinkedList, append, first_owner, unlink
from ..core.threads import start_thread
from ..native import (
    Atomic,
    Struct,
    address_of,
    at,
    atomic_add,
    atomic_load,
    call,
    compiled,
    helper,
    libc,
    size_of,
    static,
)
from ..native.waiting import (
    mark_core,
    now_ns,
    take_within,
    try_to_take,
    unmark_core,
)
from .tasks import WAITING, Task, publish_state

# Who starts a Task decides how long it may wait for a device: a WORKER if it can be spared, a HELPER only for
# a moment, since its caller must get to see Ctrl-C, and the SUBMITTER for as long as it takes.
WORKER, HELPER, SUBMITTER = range(3)

MOST_WORKERS = 16
_MOST_WAITING_FOR_DEVICES = 8
_POLL_NS = 200_000
_POLL_NS_EACH = (
    20_000  # asking about one Task takes a few microseconds, which must not add up to a whole core
)
_NAP_NS = 10_000_000
_IDLE_NS = 500_000_000  # starting a thread takes as long as ten submissions, so an idle one stays for a while


class Backlog(Struct):
    """The Tasks of one queue that are left to the workers, in order. All zeros is an empty one."""

    link: Link
    tasks: LinkedList


class _Workers(Struct):
    mutex: libc.Mutex
    wake_up: libc.Semaphore
    work: int  # the address of `_work`, which cannot name itself
    start_first: (
        int  # that of the scheduler's function, from a Backlog and a role to its first Task's next state
    )
    count: int
    idle: int
    waiting_for_devices: Atomic
    ready: LinkedList
    polled: LinkedList
    next_poll: int
    callers_core: int  # of the latest Task


_WORKERS = static(_Workers)


def _reset() -> None:
    libc.memset(_WORKERS, 0, size_of(_Workers))
    libc.sem_init(_WORKERS.wake_up, 0, 0)


_reset()
os.register_at_fork(after_in_child=_reset)


@helper
def first_task(backlog: Backlog) -> Task:
    return at(Task, first_owner(backlog.tasks))


@helper
def _add_worker() -> bool:
    is_started = _WORKERS.count < MOST_WORKERS and start_thread(_WORKERS.work, 0, "offload queue")
    _WORKERS.count += is_started
    _WORKERS.idle += is_started
    return is_started


@compiled
def _make_ready(backlog: Backlog) -> None:
    append(_WORKERS.ready, backlog.link, address_of(backlog))
    if _WORKERS.ready.length <= _WORKERS.idle:
        libc.sem_post(_WORKERS.wake_up)
    else:
        _add_worker()


@helper
def _make_all_ready(line: LinkedList) -> None:
    while line.length:
        backlog = at(Backlog, first_owner(line))
        unlink(backlog.link)
        _make_ready(backlog)


@compiled
def _serve(backlog: Backlog, role: int) -> bool:
    """Try the first Task of a Backlog that is in no line. True means that the caller must line it up.

    The caller holds the mutex, which is released meanwhile.
    """
    task = first_task(backlog)
    libc.pthread_mutex_unlock(_WORKERS.mutex)
    core = mark_core()
    state = call(_WORKERS.start_first, backlog, role)
    unmark_core(core)
    libc.pthread_mutex_lock(_WORKERS.mutex)
    if state != WAITING:
        unlink(task.link)
        _make_all_ready(task.dependents)
        has_more = backlog.tasks.length != 0
        publish_state(task, state)  # Python may now free the Task, and an empty Backlog too
        return has_more
    task.is_brief = task.is_brief and task.blocker != 0  # a device that keeps it waiting is a worker's job
    if not task.blocker and role == WORKER:
        append(_WORKERS.polled, backlog.link, address_of(backlog))
    elif task.blocker and atomic_load(at(Task, task.blocker).state) == WAITING:
        append(at(Task, task.blocker).dependents, backlog.link, address_of(backlog))
    return backlog.link.list == 0


@helper
def _poll_if_due() -> None:
    if _WORKERS.polled.length and now_ns() >= _WORKERS.next_poll:
        _WORKERS.next_poll = now_ns() + max(_POLL_NS, _WORKERS.polled.length * _POLL_NS_EACH)
        _make_all_ready(_WORKERS.polled)


@compiled
def _work(unused: int) -> int:
    last_busy, expects_more = now_ns(), False
    libc.pthread_mutex_lock(_WORKERS.mutex)
    while _WORKERS.ready.length or _WORKERS.polled.length or now_ns() - last_busy < _IDLE_NS:
        _poll_if_due()
        if _WORKERS.ready.length:
            backlog = at(Backlog, first_owner(_WORKERS.ready))
            unlink(backlog.link)
            _WORKERS.idle -= 1
            if _serve(
                backlog, WORKER
            ):  # it goes to the back, and this thread is about to look there: none need wake
                append(_WORKERS.ready, backlog.link, address_of(backlog))
            _WORKERS.idle += 1
            last_busy, expects_more = now_ns(), True
            continue
        is_polling = _WORKERS.polled.length != 0
        libc.pthread_mutex_unlock(_WORKERS.mutex)
        if expects_more and not (is_polling or libc.sched_getcpu() == _WORKERS.callers_core):
            expects_more = try_to_take(_WORKERS.wake_up, _NAP_NS)
        else:
            expects_more = take_within(_WORKERS.wake_up, _POLL_NS if is_polling else _NAP_NS)
        libc.pthread_mutex_lock(_WORKERS.mutex)
    _WORKERS.count -= 1
    _WORKERS.idle -= 1
    libc.pthread_mutex_unlock(_WORKERS.mutex)
    return 0


@compiled
def hand_over(backlog: Backlog, task: Task, start_first: int) -> bool:
    """Leave a Task to the workers. False means that there are none, and the system has no thread to spare."""
    libc.pthread_mutex_lock(_WORKERS.mutex)
    _WORKERS.callers_core = libc.sched_getcpu()
    _WORKERS.work, _WORKERS.start_first = address_of(_work), start_first
    has_workers = _WORKERS.count != 0 or _add_worker()
    if has_workers:
        append(backlog.tasks, task.link, address_of(task))
        if backlog.tasks.length == 1:
            _make_ready(backlog)
    libc.pthread_mutex_unlock(_WORKERS.mutex)
    return has_workers


@helper
def is_empty(backlog: Backlog) -> bool:
    libc.pthread_mutex_lock(_WORKERS.mutex)
    length = backlog.tasks.length
    libc.pthread_mutex_unlock(_WORKERS.mutex)
    return length == 0


@helper
def _is_worth_helping(backlog: Backlog, awaited: Task) -> bool:
    return atomic_load(awaited.state) == WAITING and first_task(backlog).is_brief != 0


@helper
def help_towards(backlog: Backlog, awaited: Task) -> None:
    """Start the brief Tasks up to `awaited` on this thread, which would otherwise only wait for a worker.

    On a busy machine, it can take milliseconds for a worker that was woken to get a core.
    """
    libc.pthread_mutex_lock(_WORKERS.mutex)
    if backlog.link.list == address_of(_WORKERS.ready) and _is_worth_helping(backlog, awaited):
        unlink(backlog.link)
        has_more = True
        while has_more and _is_worth_helping(backlog, awaited):
            has_more = _serve(backlog, HELPER)
        if has_more:
            _make_ready(backlog)
    libc.pthread_mutex_unlock(_WORKERS.mutex)


@helper
def begin_device_wait() -> bool:
    """Whether this thread can be spared to wait for a device. Either way, call `end_device_wait` after."""
    return atomic_add(_WORKERS.waiting_for_devices, 1) < _MOST_WAITING_FOR_DEVICES


@helper
def end_device_wait() -> None:
    atomic_add(_WORKERS.waiting_for_devices, -1)

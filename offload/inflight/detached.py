"""Tasks that nobody has an Event for. Compiled lists keep them and their operands until they end."""

import os

from ..core.lists import Link, LinkedList, append, first_owner, unlink
from ..dispatch.pending import release_task, retire_task
from ..dispatch.scheduler import Scheduler, state_of, submit
from ..dispatch.tasks import BROKEN, ON_STREAM, FailureRecord, Task, initialise_task
from ..native import (
    Object,
    Struct,
    Text,
    address_of,
    as_method,
    at,
    builtin,
    compiled,
    helper,
    libc,
    size_of,
    static,
    with_gil,
    without_gil,
)
from ..native.cpython import Py_BuildValue, Py_DecRef, Py_IncRef, release_gil, restore_gil
from . import reaper
from .failures import FailureGroup

REFUSED = -1  # in place of a state

_release_task = with_gil(release_task)


class DetachedTask(Task):
    """A queue of one Task, on a caller's stream. Call `initialise` before it serves as a policy."""

    scheduler: Scheduler
    failure: FailureRecord
    held: int  # a tuple, which starts with the Task's own Python object

    __del__ = as_method(_release_task)


class _Lists(Struct):
    """Of DetachedTasks. These are in no Backlog, so their `link` is free for this."""

    mutex: libc.Mutex  # for `submitted` and `over`; it is never held for long
    submitted: LinkedList
    over: LinkedList
    collecting: libc.Mutex  # for `running`
    running: LinkedList


_LISTS = static(_Lists)


@helper
def as_plain_task(task: DetachedTask) -> Task:
    return at(Task, address_of(task))


@compiled
def _initialise(task: DetachedTask, operation: Text) -> None:
    initialise_task(as_plain_task(task), operation, task.failure)


initialise = with_gil(_initialise, undone_by=_release_task)


@helper
def _move(task: DetachedTask, to: LinkedList) -> None:
    libc.pthread_mutex_lock(_LISTS.mutex)
    if task.link.list:
        unlink(task.link)
    append(to, task.link, address_of(task))
    libc.pthread_mutex_unlock(_LISTS.mutex)


@builtin
def submit_detached(task: DetachedTask, device: int, stream: int, shadow_stream: int, held: Object) -> int:
    """Returns the Task's state, or REFUSED. If it is ON_STREAM, call `watch`."""
    scheduler = task.scheduler
    scheduler.device, scheduler.stream, scheduler.shadow_stream = device, stream, shadow_stream
    scheduler.has_stream = scheduler.is_callers_stream = True
    thread = release_gil(True)  # even a launch waits, if the driver's own queue is full
    state = task.state[0] if submit(scheduler, as_plain_task(task)) else REFUSED
    if state != ON_STREAM:
        retire_task(as_plain_task(task))
    restore_gil(thread)
    if state == ON_STREAM:
        Py_IncRef(held)
        task.held = held
        _move(task, _LISTS.submitted)
    return state


@compiled
def _find_ended(may_wait: bool) -> None:
    """Move the Tasks that have ended to `over`."""
    libc.pthread_mutex_lock(_LISTS.collecting)
    for _ in range(_LISTS.submitted.length):
        _move(at(DetachedTask, first_owner(_LISTS.submitted)), _LISTS.running)
    link, busy_stream = _LISTS.running.first, -1
    while link:
        task, link = at(DetachedTask, at(Link, link).owner), at(Link, link).next
        if task.end.stream == busy_stream:  # it is behind one that has not ended, so spare the question
            continue
        if state_of(task.scheduler, as_plain_task(task), may_wait) == ON_STREAM:
            busy_stream = task.end.stream
        else:
            retire_task(as_plain_task(task))
            _move(task, _LISTS.over)
    libc.pthread_mutex_unlock(_LISTS.collecting)


_collect = without_gil(_find_ended)


@builtin
def _let_go() -> Object:
    """Drop what the Tasks in `over` hold. Returns None, or stops at one that failed and returns its tuple."""
    while True:
        libc.pthread_mutex_lock(_LISTS.mutex)
        task = at(DetachedTask, first_owner(_LISTS.over) if _LISTS.over.length else 0)
        if address_of(task):
            unlink(task.link)
        libc.pthread_mutex_unlock(_LISTS.mutex)
        if not address_of(task):
            return Py_BuildValue("")
        if task.state[0] >= BROKEN:
            return task.held
        Py_DecRef(task.held)


def failure_of(task: DetachedTask) -> FailureGroup:
    return FailureGroup.from_buffer_copy(task.failure)


class _Watcher:
    """The reaper's view of the lists."""

    is_watched = False

    def _retire(self, may_wait: bool) -> None:
        _collect(may_wait)
        while failed := _let_go():
            failure_of(failed[0]).warn_when_dropped()

    def retire_finished(self) -> None:
        self._retire(False)

    def finish(self) -> None:
        self._retire(True)

    def watch(self) -> None:
        reaper.watch(self)
        self.is_watched = True

    def rest(self) -> None:
        """It looks after leaving, since a submission that still saw `is_watched` relies on that."""
        self.is_watched = False
        reaper.forget(self)
        if _LISTS.submitted.length or _LISTS.running.length:
            self.watch()


WATCHER = _Watcher()


def _after_fork() -> None:
    libc.memset(_LISTS, 0, size_of(_Lists))
    WATCHER.is_watched = False


os.register_at_fork(after_in_child=_after_fork)

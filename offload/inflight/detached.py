"""Tasks that nobody has an Event for. Compiled lists keep them and their operands until they end.

A thread that keeps submitting also retires the ended ones, while they are still in its cache, and reuses
them. The reaper gets the last few.
"""

import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ..core.lists import Link, LinkedList, append, first_owner, unlink
from ..device.contract import StreamIdentity
from ..dispatch.pending import release_task, retire_task
from ..dispatch.scheduler import Scheduler, state_of, submit
from ..dispatch.tasks import BROKEN, FINISHED, ON_STREAM, FailureRecord, Task, initialise_task
from ..native import (
    Object,
    Struct,
    Text,
    address_of,
    as_method,
    at,
    callback,
    compiled,
    helper,
    libc,
    size_of,
    static,
    with_gil,
)
from ..native.cpython import (
    CDataObject,
    Py_DecRef,
    Py_IncRef,
    PyObject_CallFunctionObjArgs,
    release_gil,
    restore_gil,
)
from . import reaper
from .failures import FailureGroup

Adapter = TypeVar("Adapter", bound=Callable[..., Any])

REFUSED = -1  # in place of a state
_MOST_SPARES = 64
_RETIRED_TOGETHER = 16

_release_task = with_gil(release_task)


class DetachedTask(Task):
    """A queue of one Task, on a caller's stream."""

    scheduler: Scheduler
    failure: FailureRecord
    identity: StreamIdentity
    thread: int  # that submitted it
    python_object: int  # which owns this memory
    held: int  # a Python object that keeps the operands alive

    __del__ = as_method(_release_task)


class _Lists(Struct):
    """Each holds a reference to its DetachedTasks. Those are in no Backlog, so their `link` is free."""

    mutex: libc.Mutex  # for `submitted`, `over` and `spares`; it is never held for long
    submitted: LinkedList
    over: LinkedList
    spares: LinkedList
    collecting: libc.Mutex  # for `running`
    running: LinkedList
    is_watched: bool  # by the reaper


class _TaskClass(Struct):
    address: int


_LISTS, _TASK_CLASS = static(_Lists), static(_TaskClass)
_TASK_CLASS.address = id(DetachedTask)
os.register_at_fork(after_in_child=lambda: libc.memset(_LISTS, 0, size_of(_Lists)))


def adapter_with_tasks(function: Adapter) -> Adapter:
    """`builtin`, for a function that calls `take_task`."""
    return with_gil(compiled(function), undone_by=_release_task)


@helper
def as_plain_task(task: DetachedTask) -> Task:
    return at(Task, address_of(task))


@helper
def _move(task: DetachedTask, to: LinkedList) -> None:
    libc.pthread_mutex_lock(_LISTS.mutex)
    if task.link.list:
        unlink(task.link)
    append(to, task.link, address_of(task))
    libc.pthread_mutex_unlock(_LISTS.mutex)


@helper
def _pop(tasks: LinkedList) -> int:
    libc.pthread_mutex_lock(_LISTS.mutex)
    first = first_owner(tasks) if tasks.length else 0
    if first:
        unlink(at(Task, first).link)
    libc.pthread_mutex_unlock(_LISTS.mutex)
    return first


@compiled
def take_task(operation: Text) -> int:
    """The address of a new Task, whose `python_object` is a new reference; or 0, with an exception set."""
    spare = _pop(_LISTS.spares)
    owner = (
        at(DetachedTask, spare).python_object
        if spare
        else PyObject_CallFunctionObjArgs(_TASK_CLASS.address, 0)
    )
    if not owner:
        return 0
    task = at(DetachedTask, at(CDataObject, owner).buffer)
    task.python_object = owner
    initialise_task(as_plain_task(task), operation, task.failure)
    return address_of(task)


@adapter_with_tasks
def _new_task(operation: Text) -> Object:
    task = take_task(operation)
    return task and at(DetachedTask, task).python_object


# An entry point fills in the Task when it is given it as its policy.
new_task = cast(Callable[[bytes], DetachedTask], _new_task)


@compiled
def give_task_back(task: DetachedTask) -> None:
    """It takes over one reference to a Task that is over, or was never submitted."""
    owner = task.python_object
    if _LISTS.spares.length >= _MOST_SPARES:
        Py_DecRef(owner)
        return
    release_task(as_plain_task(task))
    libc.memset(task, 0, size_of(DetachedTask))
    task.python_object = owner
    _move(task, _LISTS.spares)


@helper
def _task_at(link: int) -> DetachedTask:
    return at(DetachedTask, at(Link, link).owner)


@helper
def _is_in_line(earlier: DetachedTask, later: DetachedTask) -> bool:
    """Whether it is certain that they end in this order."""
    return (
        earlier.identity.serial == later.identity.serial != 0
        and earlier.end.device == later.end.device
        and earlier.thread == later.thread
    )


@helper
def _last_in_line(link: int, most: int) -> int:
    for _ in range(most - 1):
        following = at(Link, link).next
        if not (following and _is_in_line(_task_at(link), _task_at(following))):
            break
        link = following
    return link


@compiled
def _find_ended(may_wait: bool, is_thorough: bool) -> None:
    """Move Tasks that have ended to `over`: all of them, or the first few.

    Asking the driver costs nearly half as much as a launch, so one answer serves a whole line of Tasks.
    """
    for _ in range(_LISTS.submitted.length):
        _move(at(DetachedTask, first_owner(_LISTS.submitted)), _LISTS.running)
    link, most = _LISTS.running.first, _RETIRED_TOGETHER
    while link:
        last = _last_in_line(link, most)
        asked, after = _task_at(last), at(Link, last).next
        state = state_of(asked.scheduler, as_plain_task(asked), may_wait)
        if state == ON_STREAM and not is_thorough:
            return
        if state != FINISHED and last != link:  # the earlier ones may have fared otherwise
            most = 1
        elif state == ON_STREAM:
            link, most = at(Link, _last_in_line(link, _LISTS.running.length)).next, _RETIRED_TOGETHER
        else:
            while link != after:
                task, link = _task_at(link), at(Link, link).next
                retire_task(as_plain_task(task))
                _move(task, _LISTS.over)


def failure_of(task: DetachedTask) -> FailureGroup:
    return FailureGroup.from_buffer_copy(task.failure)


@callback
def _warn_of_failure(task: DetachedTask) -> None:
    failure_of(task).warn_when_dropped()


@compiled
def _let_go() -> None:
    """Drop what the Tasks in `over` hold. The caller holds the GIL."""
    while _LISTS.over.length:
        task = at(DetachedTask, _pop(_LISTS.over))
        if address_of(task):
            if task.state[0] >= BROKEN:
                _warn_of_failure(task)
            Py_DecRef(task.held)
            give_task_back(task)


@compiled
def _retire_all(may_wait: bool) -> None:
    thread = release_gil(True)
    libc.pthread_mutex_lock(_LISTS.collecting)
    _find_ended(may_wait, True)
    libc.pthread_mutex_unlock(_LISTS.collecting)
    restore_gil(thread)
    _let_go()


_retire = with_gil(_retire_all)


class _Watcher:
    """The reaper's view of the lists."""

    def retire_finished(self) -> None:
        _retire(False)

    def finish(self) -> None:
        _retire(True)

    def watch(self) -> None:
        reaper.watch(self)
        _LISTS.is_watched = True

    def rest(self) -> None:
        """It looks after leaving, since a submission that still saw `is_watched` relies on that."""
        _LISTS.is_watched = False
        reaper.forget(self)
        if _LISTS.submitted.length or _LISTS.running.length or _LISTS.over.length:
            self.watch()


_WATCHER = _Watcher()


@callback
def _wake_reaper(unused: int) -> None:
    _WATCHER.watch()


@compiled
def submit_detached(task: DetachedTask, held: Object) -> int:
    """Returns the Task's state, or REFUSED. The caller holds the GIL, and has filled in the scheduler.

    If the state is ON_STREAM, the lists have taken references to the Task and to `held`.
    """
    thread = release_gil(True)  # even a launch waits, if the driver's own queue is full
    state = task.state[0] if submit(task.scheduler, as_plain_task(task)) else REFUSED
    task.thread = libc.pthread_self()
    task.scheduler.has_stream = False  # from here on, its owner may destroy it
    if state != ON_STREAM:
        retire_task(as_plain_task(task))
    if _LISTS.submitted.length >= _RETIRED_TOGETHER and libc.pthread_mutex_trylock(_LISTS.collecting) == 0:
        _find_ended(False, False)
        libc.pthread_mutex_unlock(_LISTS.collecting)
    restore_gil(thread)
    if state == ON_STREAM:
        Py_IncRef(task.python_object)
        Py_IncRef(held)
        task.held = held
        _move(task, _LISTS.submitted)
    if _LISTS.submitted.length and not _LISTS.is_watched:
        _wake_reaper(0)
    if state != REFUSED:  # a finaliser might replace the recorded failure
        _let_go()
    return state

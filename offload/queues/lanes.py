"""The mechanism beneath Queue and OpenMP's tasks: a Lane runs operations in order, and an Event tracks one.

`core/scheduler.py` starts the work. This keeps its operands alive meanwhile.
"""

import bisect
import ctypes
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from errno import EIO
from typing import Any, NoReturn

from ..core.errors import fail, last_exception, report_into
from ..core.marks import drop_mark
from ..core.registry import Target
from ..core.scheduler import Scheduler, await_start, dismiss_worker, state_of, submit
from ..core.slots import open_slot
from ..core.tasks import BROKEN, CANCELLED, FINISHED, WAITING, FailureRecord, Task, add_dependency, empty_task
from ..native import at, atomic_store, builtin, compiled, libc, size_of
from ..native.cpython import (
    PyBool_FromLong,
    PyBytes_AsString,
    PyErr_NoMemory,
    PyEval_RestoreThread,
    PyEval_SaveThread,
    PyLong_AsLongLong,
    PyLong_FromLongLong,
)
from . import janitor
from .failures import Fate


@compiled
def _new_task_entry(_: int, arguments: list[int], count: int) -> int:
    """The arguments are the operation's name, as bytes, and a Fate's address."""
    address = libc.calloc(1, size_of(Task))
    if not address:
        return PyErr_NoMemory()
    task = at(Task, address)
    task.operation, task.failures = PyBytes_AsString(arguments[0]), PyLong_AsLongLong(arguments[1])
    return PyLong_FromLongLong(address)


@compiled
def _free_task_entry(_: int, arguments: list[int], count: int) -> int:
    task = at(Task, PyLong_AsLongLong(arguments[0]))
    empty_task(task)
    drop_mark(task.end)
    libc.free(task)
    return PyLong_FromLongLong(0)


@compiled
def _submit_entry(_: int, arguments: list[int], count: int) -> int:
    """The arguments are the addresses of a Scheduler, a Task, and the Tasks that it depends on."""
    scheduler = at(Scheduler, PyLong_AsLongLong(arguments[0]))
    task = at(Task, PyLong_AsLongLong(arguments[1]))
    for number in range(2, count):
        if not add_dependency(task, PyLong_AsLongLong(arguments[number])):
            return PyBool_FromLong(False)
    thread = PyEval_SaveThread()  # a launch waits if the driver's own queue is full
    is_queued = submit(scheduler, task)
    PyEval_RestoreThread(thread)
    return PyBool_FromLong(is_queued)


@compiled
def _abandon(task: Task) -> None:
    """In a forked child, where nothing will ever finish it."""
    failures = at(FailureRecord, task.failures)
    fail(EIO, "it was queued before the process forked, and runs only in the parent")
    atomic_store(failures.code, report_into(failures.message, task.operation))
    atomic_store(task.state, BROKEN)


class _Entries:
    @functools.cached_property
    def new_task(self) -> Callable[..., Any]:
        # Compiling takes a lock, so it cannot wait for the first finaliser.
        self.free_task, self.submit = builtin(_free_task_entry), builtin(_submit_entry)
        return builtin(_new_task_entry)


_entries = _Entries()


class Event:
    """One queued operation."""

    __slots__ = ("__weakref__", "_address", "_fate", "_lane", "_number", "_operation")
    _lane: "Lane"
    _number: int

    def __init__(self, operation: bytes, fate: Fate) -> None:
        self._operation, self._fate = operation, fate
        self._address: int = _entries.new_task(operation, ctypes.addressof(fate))

    def __del__(self, entries: _Entries = _entries) -> None:
        """The default argument outlives this module's names."""
        if hasattr(self, "_address"):
            entries.free_task(self._address)

    @property
    def _task(self) -> Task:
        return at(Task, self._address)

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Event cannot be pickled or copied")

    @property
    def _may_matter(self) -> bool:
        """False once it is known to be over, with no failure left to raise. It does not ask the device."""
        return self._number >= self._lane.retired or (self._fate.has_failed and not self._fate.is_told)

    def _state(self, may_wait: bool) -> int:
        if self._number < self._lane.retired:
            return max(self._task.state[0], FINISHED)
        state = state_of(self._lane.scheduler, self._task, may_wait)
        while may_wait and state == WAITING:
            state = state_of(self._lane.scheduler, self._task, may_wait)
        return state

    def _finish(self) -> int:
        state = self._state(True)
        self._lane.retire(self._number + 1)
        return state

    def done(self) -> bool:
        """Whether the operation is over, in success or failure. It never waits."""
        return self._state(False) >= FINISHED

    def wait(self) -> None:
        """Return when the operation is complete. Raises OffloadError if it failed or was cancelled."""
        state = self._finish()
        if state == CANCELLED:
            raise self._fate.tell(f"{self._operation.decode()}: cancelled by an earlier failure: ")
        if state == BROKEN:
            raise self._fate.tell()


Dependencies = Event | Iterable[Event] | None


class Lane:
    """Operations in order, for one device. On a GPU it has a stream: the caller's, or else its own."""

    def __init__(
        self,
        target: Target,
        stream: int | None = None,
        follows_operands: bool = True,
        stream_owner: object = None,
    ) -> None:
        self._own_stream: int | None = None
        open_slot(target.number)
        self._target, self._stream_owner, self._lock = target, stream_owner, threading.RLock()
        # By number: an Event, and what it needs alive. Threads retire entries without a lock.
        self._pending: dict[int, tuple[Event, object, object]] = {}
        self.retired = 0  # the Events numbered below it are over
        self.is_closed = self._is_watched = False
        if target.has_streams:
            target.plugin.prepare_for_queues(target.ordinal)
            if stream is None:
                self._own_stream = target.plugin.create_stream(target.ordinal)
        self.scheduler = Scheduler(
            device=target.number,
            has_stream=target.has_streams,
            stream=stream or self._own_stream or 0,
            is_callers_stream=stream is not None,
            follows_operands=follows_operands,
        )
        self._address = ctypes.addressof(self.scheduler)
        _lanes.add(self)

    def _checked(self, depends_on: Dependencies) -> tuple[Event, ...]:
        events = (depends_on,) if isinstance(depends_on, Event) else tuple(depends_on or ())
        for event in events:
            if not isinstance(event, Event):
                raise TypeError(f"depends_on holds {event!r}, which is not an offload.Event")
            # The Scheduler would wait too, but deaf to Ctrl-C.
            while self.scheduler.is_callers_stream and not await_start(event._task):
                pass
        return events

    def submit(self, event: Event, operands: object, depends_on: Dependencies) -> Event:
        """Start an Event whose Task has been filled in."""
        earlier: Iterable[int] = ()
        if depends_on is not None:
            depends_on = self._checked(depends_on)
            earlier = [each._address for each in depends_on]
        with self._lock:
            if self.is_closed:
                raise ValueError(f"{event._operation.decode()}: the queue is closed")
            if not self._is_watched:
                janitor.watch(self)
                self._is_watched = True
            event._lane, event._number = self, self.scheduler.submitted
            self._pending[event._number] = event, operands, depends_on
            if not _entries.submit(self._address, event._address, *earlier):
                del self._pending[event._number]
                raise last_exception(event._operation.decode())
        return event

    def retire(self, end: int) -> None:
        """Let go of the operands of the Events numbered below `end`, which are over."""
        has_failures = self.scheduler.has_failures
        for number in range(self.retired, end):
            entry = self._pending.pop(number, None)
            if has_failures and entry and entry[0]._fate.has_failed:
                entry[0]._fate.warn_when_dropped()
        self.retired = max(self.retired, end)

    def _is_running(self, number: int) -> bool:
        entry = self._pending.get(number)
        return entry is not None and entry[0]._state(False) < FINISHED

    def retire_finished(self) -> None:
        """Events end in order, so a few questions to the device tell about all."""
        numbers = range(self.retired, self.scheduler.submitted)
        if numbers and self._is_running(numbers[-1]):
            self.retire(numbers.start + bisect.bisect(numbers, False, key=self._is_running))
        else:
            self.retire(numbers.stop)

    def finish(self) -> None:
        """Wait for all that has been submitted. It raises no failure."""
        if entry := self._pending.get(self.scheduler.submitted - 1):
            entry[0]._finish()

    def rest(self) -> None:
        """Give up the worker and the janitor's watch, if there is no work."""
        if self._lock.acquire(blocking=False):
            try:
                if self.retired == self.scheduler.submitted:
                    dismiss_worker(self.scheduler)
                    self._is_watched = False
                    janitor.forget(self)
            finally:
                self._lock.release()

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
        self.finish()
        self.rest()
        self._destroy_stream()

    def _destroy_stream(self) -> None:
        if (stream := vars(self).pop("_own_stream", None)) is not None:
            self.scheduler.has_stream = False
            self._target.plugin.destroy_stream(self._target.ordinal, stream)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            self._destroy_stream()

    def _start_afresh(self) -> None:
        """In a forked child, which has none of the parent's threads."""
        for event, _, _ in self._pending.values():
            event._fate.is_told = True
            if event._task.state[0] < FINISHED:
                _abandon(event._task)
        self._lock, self._is_watched = threading.RLock(), False
        self.retired = self.scheduler.submitted = max(self._pending, default=self.retired - 1) + 1
        self._pending.clear()
        start = Scheduler.worker.offset
        ctypes.memset(self._address + start, 0, ctypes.sizeof(Scheduler) - start)


_lanes: weakref.WeakSet[Lane] = weakref.WeakSet()


def _after_fork() -> None:
    for lane in list(_lanes):
        lane._start_afresh()


os.register_at_fork(after_in_child=_after_fork)

"""Beneath Queue and OpenMP's tasks: a TaskQueue runs operations in order, and an Event tracks one.

`dispatch/scheduler.py` starts the work. This module keeps the operands alive until that is over.
"""

import bisect
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import NoReturn

from ..core.errors import last_exception
from ..device.device_table import require_open
from ..device.registry import Target
from ..dispatch.scheduler import Scheduler, Worker, abandon, await_start, dismiss_worker, state_of, submit
from ..dispatch.tasks import (
    BROKEN,
    CANCELLED,
    FINISHED,
    WAITING,
    Task,
    add_dependency,
    initialise_task,
    release_task,
)
from ..native import with_gil, without_gil
from . import reaper
from .failures import FailureGroup

_add_dependency = with_gil(add_dependency)
_release_task = with_gil(release_task)
_initialise_task = with_gil(initialise_task, undone_by=_release_task)
_submit = without_gil(submit)  # even a launch waits, if the driver's own queue is full
_await_start = without_gil(await_start)
_state_of = without_gil(state_of)


class Event:
    """One queued operation."""

    __slots__ = ("__weakref__", "_failures", "_number", "_operation", "_queue", "_task")
    _queue: "TaskQueue"
    _number: int

    def __init__(self, operation: bytes, failures: FailureGroup) -> None:
        """An entry point fills in `_task`, which it is given as its policy; then a TaskQueue submits it."""
        self._operation, self._failures = operation, failures  # the Task points into both
        task = Task()
        _initialise_task(task, operation, failures)
        self._task = task

    def __del__(self, release_task: Callable[[Task], None] = _release_task) -> None:
        """At exit `_release_task` may be gone from this module, but not from the default argument."""
        if hasattr(self, "_task"):  # Ctrl-C can stop `__init__` before that
            release_task(self._task)

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Event cannot be pickled or copied")

    @property
    def _may_matter(self) -> bool:
        """False once it is known to be over, with no failure left to raise. It does not ask the device."""
        return self._number >= self._queue.retired or (
            self._failures.has_failed and not self._failures.is_told
        )

    def _state(self, may_wait: bool) -> int:
        if self._number < self._queue.retired:
            return max(self._task.state[0], FINISHED)
        state = _state_of(self._queue.scheduler, self._task, may_wait)
        while may_wait and state == WAITING:
            state = _state_of(self._queue.scheduler, self._task, may_wait)
        return state

    def _finish(self) -> int:
        state = self._state(True)
        self._queue.retire(self._number + 1)
        return state

    def done(self) -> bool:
        """Whether the operation is over, in success or failure. It never waits."""
        return self._state(False) >= FINISHED

    def wait(self) -> None:
        """Return when the operation is complete. Raises OffloadError if it failed or was cancelled."""
        state = self._finish()
        if state == CANCELLED:
            raise self._failures.tell(f"{self._operation.decode()}: cancelled by an earlier failure: ")
        if state == BROKEN:
            raise self._failures.tell()


Dependencies = Event | Iterable[Event] | None


class TaskQueue:
    """Operations in order, for one device. On a GPU it has a stream: the caller's, or else its own."""

    def __init__(
        self,
        target: Target,
        stream: int | None = None,
        follows_operands: bool = True,
        stream_owner: object = None,
    ) -> None:
        self._own_stream: int | None = None
        require_open(target.number)
        self._target, self._stream_owner, self._lock = target, stream_owner, threading.RLock()
        # By number: an Event, with its operands and dependencies. Any thread may retire entries without the
        # lock, since each step of that is one operation on this dict.
        self._pending: dict[int, tuple[Event, object, object]] = {}
        self.retired = 0  # the Events numbered below it are over
        self.is_closed = self._is_watched = False
        if target.streams:
            target.streams.prepare_for_queues(target.ordinal)
            if stream is None:
                self._own_stream = target.streams.create_stream(target.ordinal)
        self.scheduler = Scheduler(
            device=target.number,
            has_stream=target.streams is not None,
            stream=stream or self._own_stream or 0,
            is_callers_stream=stream is not None,
            follows_operands=follows_operands,
        )
        _queues.add(self)

    def _add_dependencies(self, event: Event, depends_on: Dependencies) -> tuple[Event, ...]:
        events = (depends_on,) if isinstance(depends_on, Event) else tuple(depends_on or ())
        for earlier in events:
            if not isinstance(earlier, Event):
                raise TypeError(f"depends_on holds {earlier!r}, which is not an offload.Event")
            # On a caller's stream the Scheduler would wait for this too, but Ctrl-C could not stop it there.
            while self.scheduler.is_callers_stream and not _await_start(earlier._task):
                pass
            if not _add_dependency(event._task, earlier._task):
                raise last_exception(event._operation.decode())
        return events

    def submit(self, event: Event, operands: object, depends_on: Dependencies) -> Event:
        """Start an Event whose Task has been filled in."""
        if depends_on is not None:
            depends_on = self._add_dependencies(event, depends_on)
        with self._lock:
            if self.is_closed:
                raise ValueError(f"{event._operation.decode()}: the queue is closed")
            if not self._is_watched:
                reaper.watch(self)
                self._is_watched = True
            event._queue, event._number = self, self.scheduler.submitted
            self._pending[event._number] = event, operands, depends_on
            if not _submit(self.scheduler, event._task):
                del self._pending[event._number]
                raise last_exception(event._operation.decode())
        return event

    def retire(self, end: int) -> None:
        """Let go of the operands of the Events numbered below `end`, which are over."""
        has_failures = self.scheduler.has_failures
        for number in range(self.retired, end):
            entry = self._pending.pop(number, None)
            if has_failures and entry and entry[0]._failures.has_failed:
                entry[0]._failures.warn_when_dropped()
        self.retired = max(self.retired, end)

    def _is_running(self, number: int) -> bool:
        entry = self._pending.get(number)
        return entry is not None and entry[0]._state(False) < FINISHED

    def retire_finished(self) -> None:
        """Events end in order, so a binary search needs only a few questions to the device."""
        numbers = range(self.retired, self.scheduler.submitted)
        if numbers and self._is_running(numbers[-1]):
            self.retire(numbers.start + bisect.bisect(numbers, False, key=self._is_running))
        else:
            self.retire(numbers.stop)

    def finish(self) -> None:
        """Wait for all that has been submitted. It raises no failure."""
        if entry := self._pending.get(self.scheduler.submitted - 1):
            entry[0]._finish()

    @property
    def submitted(self) -> int:
        return self.scheduler.submitted

    def is_on_worker(self) -> bool:
        return self.scheduler.worker.thread.value == threading.get_ident()

    def rest(self) -> None:
        """If there is no work, end the worker thread and leave the reaper's list. A submission undoes it."""
        if self._lock.acquire(blocking=False):
            try:
                if self.retired == self.scheduler.submitted:
                    dismiss_worker(self.scheduler.worker)
                    self._is_watched = False
                    reaper.forget(self)
            finally:
                self._lock.release()

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
        self.finish()
        self.rest()
        self._destroy_stream()

    def _destroy_stream(self) -> None:
        # One `pop` takes the handle, so that two threads cannot both destroy it.
        if (stream := vars(self).pop("_own_stream", None)) is not None and self._target.streams:
            self.scheduler.has_stream = False
            self._target.streams.destroy_stream(self._target.ordinal, stream)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            self._destroy_stream()

    def _start_afresh(self) -> None:
        """In a forked child, fail what was pending and forget the worker, which exists only in the parent."""
        for event, _, _ in self._pending.values():
            event._failures.is_told = True
            if event._task.state[0] < FINISHED:
                abandon(event._task)
        self._lock, self._is_watched = threading.RLock(), False
        self.retired = self.scheduler.submitted = max(self._pending, default=self.retired - 1) + 1
        self._pending.clear()
        self.scheduler.worker = Worker()


_queues: weakref.WeakSet[TaskQueue] = weakref.WeakSet()


def _after_fork() -> None:
    for queue in list(_queues):
        queue._start_afresh()


os.register_at_fork(after_in_child=_after_fork)

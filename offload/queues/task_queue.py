"""Beneath Queue and OpenMP's tasks: a TaskQueue runs operations in order, and an Event tracks one.

`dispatch/scheduler.py` starts the work. This module keeps the operands alive until that is over.
"""

import bisect
import collections
import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from ..core.errors import last_exception
from ..device.device_table import require_open
from ..device.registry import Target
from ..dispatch.pending import release_task, retire_task
from ..dispatch.scheduler import Scheduler, abandon, state_of, submit
from ..dispatch.tasks import (
    BROKEN,
    CANCELLED,
    FINISHED,
    WAITING,
    Task,
    add_dependency,
    await_start,
    initialise_task,
)
from ..dispatch.workers import Backlog
from ..interop.storages import protect, tensors_among
from ..native import as_method, finaliser, prepare_finalisers, with_gil, without_gil
from . import reaper
from .failures import FailureGroup

_add_dependency = with_gil(add_dependency)
_retire_task = with_gil(retire_task)
_release_task = with_gil(release_task)
_initialise_task = with_gil(initialise_task, undone_by=_release_task)
_submit = without_gil(submit)  # even a launch waits, if the driver's own queue is full
_await_start = without_gil(await_start)
_state_of = without_gil(state_of)

# By device, the streams that no queue has at present. They are reused and never destroyed, because PyTorch's
# allocator keeps the handle of any stream that a tensor was used on.
_spare_streams: collections.defaultdict[int, list[int]] = collections.defaultdict(list)


class _OwnedTask(Task):
    __del__ = as_method(_release_task)


class Event:
    """One queued operation."""

    __slots__ = ("__weakref__", "_failures", "_number", "_operation", "_queue", "_task")
    _queue: "TaskQueue"
    _number: int

    def __init__(self, operation: bytes, failures: FailureGroup) -> None:
        """An entry point fills in `_task`, which it is given as its policy; then a TaskQueue submits it."""
        self._operation, self._failures = operation, failures  # the Task points into both
        self._task = _OwnedTask()
        _initialise_task(self._task, operation, failures)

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
        prepare_finalisers()
        self._own_streams: list[int] = []  # at most one
        self._target, self._stream_owner, self._lock = target, stream_owner, threading.RLock()
        require_open(target.number)
        # By number: an Event, and all that it keeps alive. Any thread may retire entries without the lock,
        # since each step of that is one operation on this dict.
        self._pending: dict[int, tuple[Event, object, object, object]] = {}
        self.retired = 0  # the Events numbered below it are over
        self.is_closed = self._is_watched = False
        self._is_on_callers_stream, self._last_thread = stream is not None, 0
        if target.streams:
            target.streams.prepare_for_queues(target.ordinal)
        self.scheduler = Scheduler(
            device=target.number,
            has_stream=target.streams is not None,
            stream=self._own_stream() if target.streams and stream is None else stream or 0,
            is_callers_stream=stream is not None,
            follows_operands=follows_operands,
        )
        _queues.add(weakref.ref(self, _queues.discard))

    def _own_stream(self) -> int:
        if not self._own_streams:
            assert self._target.streams
            try:
                self._own_streams.append(_spare_streams[self._target.number].pop())
            except IndexError:
                self._own_streams.append(self._target.streams.create_stream(self._target.ordinal))
        return self._own_streams[0]

    def _protect(self, task: Task, tensors: list[Any]) -> object:
        stream = self._own_stream() if self._target.streams else 0
        if self._is_on_callers_stream:  # its owner may destroy it, so PyTorch is told of ours instead
            self.scheduler.shadow_stream = stream
        return protect(task, tensors, self._target.number, stream)

    def _follow_other_thread(self, event: Event) -> object:
        """The handle of the per-thread default stream means another stream on each thread."""
        last = self._pending_event(self.scheduler.submitted - 1)
        return self._add_dependencies(event, last if last and not last._failures.has_failed else None)

    def _add_dependencies(self, event: Event, depends_on: Dependencies) -> tuple[Event, ...]:
        events = (depends_on,) if isinstance(depends_on, Event) else tuple(depends_on or ())
        for earlier in events:
            if not isinstance(earlier, Event):
                raise TypeError(f"depends_on holds {earlier!r}, which is not an offload.Event")
            # On a caller's stream the Scheduler would wait for this too, but Ctrl-C could not stop it there.
            while self._is_on_callers_stream and not _await_start(earlier._task):
                pass
            if not _add_dependency(event._task, earlier._task):
                raise last_exception(event._operation.decode())
        return events

    def submit(self, event: Event, operands: tuple[object, ...], depends_on: Dependencies) -> Event:
        """Start an Event whose Task has been filled in."""
        earlier: object = None if depends_on is None else self._add_dependencies(event, depends_on)
        tensors = tensors_among(operands)
        with self._lock:
            if self.is_closed:
                raise ValueError(f"{event._operation.decode()}: the queue is closed")
            storages = self._protect(event._task, tensors) if tensors else None
            thread = self._is_on_callers_stream and threading.get_ident()
            if thread != self._last_thread:
                earlier = earlier, self._follow_other_thread(event)
            if not self._is_watched:
                reaper.watch(self)
                self._is_watched = True
            event._queue, event._number = self, self.scheduler.submitted
            self._pending[event._number] = event, operands, storages, earlier
            if not _submit(self.scheduler, event._task):
                del self._pending[event._number]
                raise last_exception(event._operation.decode())
            self._last_thread = thread
        return event

    def _pending_event(self, number: int) -> Event | None:
        """Only the Event: to hold its operands too would keep them alive after another thread's `wait`."""
        return self._pending.get(number, (None,))[0]

    def retire(self, end: int) -> None:
        """Let go of the operands of the Events numbered below `end`, which are over."""
        for number in range(self.retired, end):
            if event := self._pending_event(number):
                if _retire_task(event._task) >= BROKEN:
                    event._failures.warn_when_dropped()
                self._pending.pop(number, None)
        self.retired = max(self.retired, end)

    def _is_running(self, number: int) -> bool:
        event = self._pending_event(number)
        return event is not None and event._state(False) < FINISHED

    def retire_finished(self) -> None:
        """Events end in order, so a binary search needs only a few questions to the device."""
        numbers = range(self.retired, self.scheduler.submitted)
        if numbers and self._is_running(numbers[-1]):
            self.retire(numbers.start + bisect.bisect(numbers, False, key=self._is_running))
        else:
            self.retire(numbers.stop)

    def finish(self) -> None:
        """Wait for all that has been submitted. It raises no failure."""
        if event := self._pending_event(self.scheduler.submitted - 1):
            event._finish()

    def rest(self) -> None:
        """If there is no work, leave the reaper's list. Only the reaper calls it, so no Ctrl-C comes here."""
        if self._lock.acquire(blocking=False):
            try:
                self._rest_if_idle()
            finally:
                self._lock.release()

    def _rest_if_idle(self) -> None:
        if self.retired == self.scheduler.submitted:
            self._is_watched = False
            reaper.forget(self)

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
        self.finish()
        with self._lock:
            self._rest_if_idle()
        self._give_stream_back()

    def _give_stream_back(self) -> None:
        # One `pop` takes the handle, so that two threads cannot both give it back.
        with contextlib.suppress(IndexError):
            _spare_streams[self._target.number].append(self._own_streams.pop())

    @finaliser
    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing() and hasattr(self, "_target"):
            self._give_stream_back()

    def _start_afresh(self) -> None:
        """In a forked child, fail what was pending, since the workers exist only in the parent."""
        for event, *_ in self._pending.values():
            event._failures.is_told = True
            abandon(event._task)
        self._lock, self._is_watched = threading.RLock(), False
        self.retired = self.scheduler.submitted = max(self._pending, default=self.retired - 1) + 1
        self._pending.clear()
        self.scheduler.backlog = Backlog()


_queues: set[weakref.ref[TaskQueue]] = set()


def _after_fork() -> None:
    _spare_streams.clear()
    for reference in list(_queues):
        if queue := reference():
            queue._start_afresh()


os.register_at_fork(after_in_child=_after_fork)

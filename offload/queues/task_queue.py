"""Beneath Queue and OpenMP's tasks: a TaskQueue runs operations in order, and an Event tracks one.

`dispatch/scheduler.py` starts the work. This module keeps the operands alive until that is over.
"""

import bisect
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from ..core.errors import last_exception
from ..device import registry
from ..device.device_table import require_open
from ..device.registry import Target
from ..dispatch.pending import release_task, retire_task
from ..dispatch.prerequisites import add_foreign_event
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
from ..inflight import reaper
from ..inflight.failures import FailureGroup
from ..inflight.spare_streams import OwnStream, is_in_capture
from ..interop.storages import has_tensors, has_tensors_on, protect, torch_stream
from ..interop.streams import event_handle
from ..native import as_method, with_gil, without_gil

_add_dependency = with_gil(add_dependency)
_has_tensors = with_gil(has_tensors)
_has_tensors_on = with_gil(has_tensors_on)
_protect = with_gil(protect)
_retire_task = with_gil(retire_task)
_release_task = with_gil(release_task)
_initialise_task = with_gil(initialise_task, undone_by=_release_task)
_submit = without_gil(submit)  # even a launch waits, if the driver's own queue is full
_await_start = without_gil(await_start)
_state_of = without_gil(state_of)
_add_foreign_event = without_gil(add_foreign_event)

_LONGEST_NAP = 0.001  # seconds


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

    def _await_within(self, timeout: float) -> None:
        """The driver has no wait with a limit, so this asks, at intervals of an eighth of the time so far."""
        if math.isnan(timeout):
            raise ValueError("wait: the timeout is NaN")
        began = time.monotonic()
        while not self.done():
            waited = time.monotonic() - began
            if waited >= timeout:
                raise TimeoutError(f"{self._operation.decode()}: not complete after {timeout} s")
            time.sleep(min(waited / 8, timeout - waited, _LONGEST_NAP))

    def _finish(self, timeout: float | None) -> int:
        if timeout is not None:
            self._await_within(timeout)
        state = self._state(True)
        self._queue.retire(self._number + 1)
        return state

    def done(self) -> bool:
        """Whether the operation is over, in success or failure. It never waits."""
        return self._state(False) >= FINISHED

    def wait(self, *, timeout: float | None = None) -> None:
        """Return when the operation is complete. Raises OffloadError if it failed or was cancelled.

        After `timeout` seconds it raises TimeoutError, and the operation goes on.
        """
        state = self._finish(timeout)
        if state == CANCELLED:
            raise self._failures.tell(f"{self._operation.decode()}: cancelled by an earlier failure: ")
        if state == BROKEN:
            raise self._failures.tell()


Dependencies = Any  # None, an Event or another library's, or an iterable of those


class TaskQueue:
    """Operations in order, for one device. On a GPU it has a stream: the caller's, or else its own."""

    def __init__(
        self,
        target: Target,
        stream: int | None = None,
        follows_operands: bool = True,
        stream_owner: object = None,
    ) -> None:
        self._own_stream = OwnStream(target)
        self._relay: OwnStream | None = None  # it waits for other libraries' events
        self._target, self._stream_owner, self.lock = target, stream_owner, threading.RLock()
        require_open(target.number)
        # By number: an Event, and all that it keeps alive. Any thread may retire entries without the lock,
        # since each step of that is one operation on this dict.
        self._pending: dict[int, tuple[Event, object, object, object]] = {}
        self.retired = 0  # the Events numbered below it are over
        self.is_closed = self._is_watched = False
        # While compiled code gathers small copies behind the last Event, this submits them.
        self.send_held_back: Callable[[], None] | None = None
        self._is_on_callers_stream, self._last_thread = stream is not None, 0
        if target.streams:
            target.streams.prepare_for_queues(target.ordinal)
        self.scheduler = Scheduler(
            device=target.number,
            has_stream=target.streams is not None,
            stream=self._own_stream.handle() if target.streams and stream is None else stream or 0,
            is_callers_stream=stream is not None,
            follows_operands=follows_operands,
        )
        _queues.add(weakref.ref(self, _queues.discard))

    def _protect(self, task: Task, operands: tuple[object, ...]) -> object:
        device = self._target.number
        if not (self._target.streams and _has_tensors_on(operands, device)):
            return _protect(task, operands, device)
        stream = self._own_stream.handle()
        if self._is_on_callers_stream:  # its owner may destroy it, so PyTorch is told of ours instead
            self.scheduler.shadow_stream = stream
        return _protect(task, operands, device, torch_stream(stream, device))

    def _follow_other_thread(self, event: Event) -> object:
        """The handle of the per-thread default stream means another stream on each thread."""
        last = self._pending_event(self.scheduler.submitted - 1)
        return self._add_dependencies(event, last if last and not last._failures.has_failed else ())

    def _follow_foreign_event(self, event: Event, foreign: object) -> None:
        handle = event_handle(foreign)
        if handle is None:
            raise TypeError(
                f"depends_on holds {foreign!r}, which is not an offload.Event, nor a CUDA library's"
            )
        if not handle:
            return
        with self.lock:
            gpu = self._target if self._target.streams else registry.target(registry.gpu_number(0))
            require_open(gpu.number)
            self._relay = self._relay or OwnStream(gpu)
            is_added = _add_foreign_event(event._task, handle, gpu.number, self._relay.handle())
            if is_in_capture(gpu.number, self._relay.handle()):
                self._relay.give_back()
        if not is_added:
            raise last_exception(event._operation.decode())

    def _add_dependencies(self, event: Event, depends_on: Dependencies) -> tuple[object, ...]:
        events = tuple(depends_on) if isinstance(depends_on, Iterable) else (depends_on,)
        for earlier in events:
            if not isinstance(earlier, Event):
                self._follow_foreign_event(event, earlier)
                continue
            # On a caller's stream the Scheduler would wait for this too, but Ctrl-C could not stop it there.
            while self._is_on_callers_stream and not _await_start(earlier._task):
                pass
            if not _add_dependency(event._task, earlier._task):
                raise last_exception(event._operation.decode())
        return events

    def _watch(self) -> None:
        if not self._is_watched:
            reaper.watch(self)
            self._is_watched = True

    def catch_up(self) -> None:
        if send := self.send_held_back:
            send()

    def hold_back(self, send: Callable[[], None]) -> bool:
        """Whether copies may be held back until `send` is called. The caller holds the lock.

        On a caller's stream they may not, since the caller's next kernel must follow them.
        """
        if self.is_closed or self._is_on_callers_stream or self.send_held_back:
            return False
        self._watch()
        self.send_held_back = send
        return True

    def submit(self, event: Event, operands: tuple[object, ...], depends_on: Dependencies) -> Event:
        """Start an Event whose Task has been filled in."""
        earlier: object = None if depends_on is None else self._add_dependencies(event, depends_on)
        with self.lock:
            if self.is_closed:
                raise ValueError(f"{event._operation.decode()}: the queue is closed")
            self.catch_up()
            storages = self._protect(event._task, operands) if _has_tensors(operands) else None
            thread = self._is_on_callers_stream and threading.get_ident()
            if thread != self._last_thread:
                earlier = earlier, self._follow_other_thread(event)
            self._watch()
            event._queue, event._number = self, self.scheduler.submitted
            self._pending[event._number] = event, operands, storages, earlier
            if not _submit(self.scheduler, event._task):
                del self._pending[event._number]
                raise last_exception(event._operation.decode())
            if event._number == self.scheduler.submitted:  # it was recorded in a graph, so it is over already
                del self._pending[event._number]
                event._number = -1
            else:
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
        self.catch_up()
        numbers = range(self.retired, self.scheduler.submitted)
        if numbers and self._is_running(numbers[-1]):
            self.retire(numbers.start + bisect.bisect(numbers, False, key=self._is_running))
        else:
            self.retire(numbers.stop)

    def finish(self, timeout: float | None = None) -> None:
        """Wait for all that has been submitted. It raises no failure."""
        self.catch_up()
        if event := self._pending_event(self.scheduler.submitted - 1):
            event._finish(timeout)

    def rest(self) -> None:
        """If there is no work, leave the reaper's list. Only the reaper calls it, so no Ctrl-C comes here."""
        if self.lock.acquire(blocking=False):
            try:
                self._rest_if_idle()
            finally:
                self.lock.release()

    def _rest_if_idle(self) -> None:
        if self.retired == self.scheduler.submitted and not self.send_held_back:
            self._is_watched = False
            reaper.forget(self)

    def close(self) -> None:
        with self.lock:
            self.catch_up()
            self.is_closed = True
        self.finish()
        with self.lock:
            self._rest_if_idle()
        self._own_stream.give_back()
        self._relay = None

    def _start_afresh(self) -> None:
        """In a forked child, fail what was pending, since the workers exist only in the parent."""
        for event, *_ in self._pending.values():
            event._failures.is_told = True
            abandon(event._task)
        self.lock, self._is_watched, self.send_held_back = threading.RLock(), False, None
        self.retired = self.scheduler.submitted = max(self._pending, default=self.retired - 1) + 1
        self._pending.clear()
        self.scheduler.backlog = Backlog()


_queues: set[weakref.ref[TaskQueue]] = set()


def _after_fork() -> None:
    for reference in list(_queues):
        if queue := reference():
            queue._start_afresh()


os.register_at_fork(after_in_child=_after_fork)

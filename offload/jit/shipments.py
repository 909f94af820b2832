"""Opening an Outbox behind a queued operation, and sending what compiled code has gathered in it.

It is sent when anything else is done with its queue or its Event, before any blocking call or export, when
the compiled function that was given the queue returns, and otherwise by the reaper.
"""

import os
from collections.abc import Callable

from ..core.errors import recording_failure
from ..dispatch.pending import count_unsent
from ..dispatch.tasks import note_failure
from ..inflight.failures import FailureGroup
from ..native import (
    Object,
    Word,
    address_of,
    as_method,
    at,
    builtin,
    finaliser,
    preload,
    prepare_finalisers,
    static,
    with_cleanup,
    with_gil,
    without_gil,
)
from ..native.cpython import PyDictObject
from ..openmp.tasks import ThreadsTasks, this_threads_tasks
from ..queues.queue import Queue
from ..queues.task_queue import Event, TaskQueue
from .outboxes import (
    Outbox,
    Sender,
    close_outbox,
    empty_outbox,
    load_task,
    name_this_threads_tasks,
    open_outbox,
)

_empty = with_gil(empty_outbox)
_close = with_gil(close_outbox)
_open = with_gil(open_outbox)
_load_task = without_gil(load_task)
_note_failure = with_gil(note_failure)

_unsent: dict["Shipment", None] = {}
os.register_at_fork(after_in_child=_unsent.clear)


@builtin
def _count(unsent: Object) -> None:
    """It reads the length itself, so that no other thread can change that first."""
    count_unsent(at(PyDictObject, unsent).length, _SENDER.value)


class _OwnedOutbox(Outbox):
    __del__ = as_method(_empty)


class Shipment:
    """An Outbox's copies. In compiled code it stands for the Event of each of them."""

    _latest: Event

    def __init__(
        self, queue: TaskQueue, new_event: Callable[[], Event], tasks: ThreadsTasks | None = None
    ) -> None:
        """If they are OpenMP's tasks, the Events go into a thread's list."""
        self._queue, self._new_event, self._tasks = queue, new_event, tasks
        self._sent, self._is_sending = 0, False

    def open(self, sender: Sender) -> None:
        """Compiled code sees it only after the last step, so Ctrl-C leaves nothing that nobody sends."""
        preload(_empty)
        self._outbox: Outbox | None = _OwnedOutbox(sender)
        with self._queue.lock:
            if self._queue.hold_back(self.send):
                _unsent[self] = None
                _count(_unsent)
                _open(self._outbox, self)

    def _submit_next(self, outbox: Outbox, count: int) -> Event | None:
        """Submit the next copies as one Task, unless they must be split. An empty one bears a failure."""
        event = self._new_event()
        if _load_task(event._task, outbox, self._sent, self._sent + count):
            with recording_failure():
                return self._queue.submit(event, (outbox,), None)
        elif count > 1:
            return None
        event = self._new_event()
        _note_failure(event._task)
        return self._queue.submit(event, (), None)

    def _send_in_order(self) -> None:
        """The copies of a batch run in any order, so where that matters they go in shorter runs.

        After Ctrl-C it goes on where it was. At worst it repeats its last batch, which changes nothing.
        """
        self._is_sending = True
        if (outbox := self._outbox) is not None:
            _close(outbox)
            count = outbox.batch.count
            while count := min(count, outbox.batch.count - self._sent):
                if event := self._submit_next(outbox, count):
                    if self._tasks:
                        self._tasks.tasks.append(event)
                    self._latest, self._sent = event, self._sent + count
                count = 2 * count if event else count // 2
        _unsent.pop(self, None)
        _count(_unsent)
        self._outbox = self._queue.send_held_back = None
        self._is_sending = False

    def _stop_sending(self) -> None:
        self._is_sending = False

    _send = with_cleanup(_send_in_order, _stop_sending)

    def send(self) -> None:
        with self._queue.lock:
            if self._queue.send_held_back == self.send and not self._is_sending:
                self._send()

    def _from_numba(self) -> Event:
        """Tasks end in order, so the last one's Event serves for all."""
        self.send()
        return self._latest


def _send_all(unused: int) -> bool:
    with recording_failure():
        for shipment in list(_unsent):
            shipment.send()
        return True
    return False


class _SendAll(Word):
    """The address of `_send_all`."""


_SENDER = static(_SendAll)
_SENDER.value = id(_send_all)


def gather_for_queue(queue: Queue, operation: bytes) -> None:
    shipment = Shipment(queue._tasks, lambda: queue._new_event(operation))
    shipment.open(Sender(address_of(queue._tasks.scheduler)))


def gather_for_tasks(operation: bytes, dst_device: int, src_device: int) -> None:
    tasks = this_threads_tasks()
    if queue := tasks.queues.get((dst_device, src_device)):
        name_this_threads_tasks(id(tasks))
        shipment = Shipment(queue, lambda: Event(operation, FailureGroup()), tasks)
        shipment.open(Sender(id(tasks), dst_device, src_device))


class SendingAtReturn:
    """It lives for as long as compiled code has a Queue."""

    def __init__(self, queue: Queue) -> None:
        prepare_finalisers()
        self._tasks: TaskQueue = queue._tasks

    @finaliser
    def __del__(self) -> None:
        if hasattr(self, "_tasks"):
            self._tasks.catch_up()

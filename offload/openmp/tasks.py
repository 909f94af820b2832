"""OpenMP's asynchronous routines. Each makes a task, which `taskwait` waits for.

A bad argument gets the blocking routine's result at once, and makes no task.
"""

import collections
import functools
import os
import threading
from collections.abc import Iterable
from typing import Any

from ..core.errors import OffloadError
from ..device import registry
from ..entry.openmp import MEMCPY, MEMCPY_RECT, MEMSET
from ..inflight.failures import FailureGroup
from ..interop.destinations import as_destination_pointer
from ..interop.readers import as_pointer
from ..native import is_foreign_thread
from ..queues.task_queue import Event, TaskQueue
from ..transfer.blocks import HOST
from .dependences import Dependence, DependenceTable, listed_dependences
from .from_python import has_started, refusal, submit_pointers

_NAMES = {
    MEMCPY: b"omp_target_memcpy_async",
    MEMCPY_RECT: b"omp_target_memcpy_rect_async",
    MEMSET: b"omp_target_memset_async",
}

DependObjects = Iterable[Dependence] | None


class ThreadsTasks:
    def __init__(self) -> None:
        # One for each direction, so that an upload and a download run side by side.
        self.queues: dict[tuple[int, int], TaskQueue] = {}
        self.tasks: collections.deque[Event] = collections.deque()

    def queue_for(self, dst_device_num: int, src_device_num: int) -> TaskQueue:
        key = registry.device_number(dst_device_num), registry.device_number(src_device_num)
        if key not in self.queues:
            dst, src = map(registry.target, key)
            self.queues.setdefault(key, TaskQueue(src if dst.number == HOST else dst))
        return self.queues[key]

    def finish(self) -> None:
        """Wait for the tasks, and leave their failures to `taskwait`."""
        for queue in list(self.queues.values()):
            queue.finish()


class _ThisThread(threading.local):
    def __init__(self, foreign: ThreadsTasks) -> None:
        self.own = foreign if is_foreign_thread() else ThreadsTasks()


class _State:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.dependences = DependenceTable()
        # The threads of a `prange` loop have no lasting state, and nothing says whose loop it is. So they
        # share their tasks, and every `taskwait` waits for those too.
        self.foreign = ThreadsTasks()
        self.thread = _ThisThread(self.foreign)


_state = _State()
os.register_at_fork(after_in_child=lambda: _State.__init__(_state))


def this_threads_tasks() -> ThreadsTasks:
    return _state.thread.own


def _join(queue: TaskQueue, routine: int, earlier: list[Event]) -> Event:
    event = queue.submit(Event(_NAMES[routine], FailureGroup()), (), earlier)
    this_threads_tasks().tasks.append(event)
    return event


def _spawn(count: int | None, objects: DependObjects, routine: int, dst: Any, src: Any, *rest: Any) -> int:
    try:
        dependences, dst, src = (
            listed_dependences(count, objects),
            as_destination_pointer(dst),
            as_pointer(src),
        )
    except (TypeError, ValueError):
        return refusal(routine)
    event = Event(_NAMES[routine], FailureGroup())
    result = submit_pointers(event._task, routine, dst, src, *rest)
    if not has_started(routine, result):
        return result
    own = _state.thread.own
    try:
        queue = own.queue_for(*rest[-2:])
        if not dependences:
            queue.submit(event, (dst, src), None)
        else:
            with _state.lock:
                earlier = _state.dependences.predecessors(
                    dependences, functools.partial(_join, queue, routine)
                )
                queue.submit(event, (dst, src), earlier)
                _state.dependences.enter(dependences, event)
    except (OffloadError, ValueError):
        return refusal(routine)
    tasks = own.tasks
    # Only `taskwait` takes from the list that several threads share.
    while tasks and own is not _state.foreign and not tasks[0]._may_matter:
        tasks.popleft()
    tasks.append(event)
    return result


def taskwait() -> None:
    """Wait for this thread's tasks. Raises OffloadError for the first that failed, once all are over."""
    failures = []
    for thread in dict.fromkeys((_state.thread.own, _state.foreign)):
        thread.finish()
        with _state.lock:
            over = [task for task in list(thread.tasks) if task._number < task._queue.retired]
            failures += [task._failures.tell() for task in over if task._failures.has_failed]
            for task in over:
                thread.tasks.remove(task)
    if failures:
        raise failures[0]


def omp_target_memcpy_async(
    dst: Any,
    src: Any,
    length: int,
    dst_offset: int,
    src_offset: int,
    dst_device_num: int,
    src_device_num: int,
    depobj_count: int | None = None,
    depobj_list: DependObjects = None,
) -> int:
    """`omp_target_memcpy` as a task. Returns 0 if the task was made, or an errno."""
    lists = (length,), (dst_offset,), (src_offset,), (0,), (0,)
    return _spawn(depobj_count, depobj_list, MEMCPY, dst, src, 1, 1, *lists, dst_device_num, src_device_num)


def omp_target_memcpy_rect_async(
    dst: Any,
    src: Any,
    element_size: int,
    num_dims: int,
    volume: Any,
    dst_offsets: Any,
    src_offsets: Any,
    dst_dimensions: Any,
    src_dimensions: Any,
    dst_device_num: int,
    src_device_num: int,
    depobj_count: int | None = None,
    depobj_list: DependObjects = None,
) -> int:
    """`omp_target_memcpy_rect` as a task, with the lists read at once. Returns 0 if it was made."""
    block = element_size, num_dims, volume, dst_offsets, src_offsets, dst_dimensions, src_dimensions
    return _spawn(depobj_count, depobj_list, MEMCPY_RECT, dst, src, *block, dst_device_num, src_device_num)


def omp_target_memset_async(
    ptr: Any,
    val: int,
    count: int,
    device_num: int,
    depobj_count: int | None = None,
    depobj_list: DependObjects = None,
) -> int:
    """`omp_target_memset` as a task. Returns the address in `ptr` if the task was made, or 0."""
    lists = (count,), (0,), (0,), (0,), (0,)
    return _spawn(depobj_count, depobj_list, MEMSET, ptr, 0, val, 1, *lists, device_num, HOST)

"""The bytes that unfinished Tasks will read and write, so that a blocking call can wait for just those Tasks.

A Task is listed from its submission until somebody learns that it is over. The mutex is never held while
waiting, or while Python runs.
"""

import os
from errno import ENOMEM
from typing import Annotated

from ..core.errors import fail
from ..device.contract import DONE
from ..device.device_table import entry_of
from ..device.events import query_event, release_event
from ..native import (
    Atomic,
    Struct,
    address_of,
    at,
    atomic_add,
    atomic_load,
    atomic_store,
    call,
    call_python,
    compiled,
    helper,
    libc,
    local,
    size_of,
    static,
)
from ..native.waiting import Spin, back_off, begin_long_wait, end_long_wait, start_spin
from ..transfer.batches import Batch, clear, is_batch_unread
from ..transfer.dependences import batches_conflict
from ..transfer.intervals import Interval, IntervalTree, find_meeting, insert, remove
from ..transfer.selections import selection_of
from .tasks import (
    BROKEN,
    ON_STREAM,
    Task,
    await_start,
    has_its_memory,
    is_inside_task,
    note_failure,
    release_inputs,
)


class _Pending(Struct):
    mutex: libc.Mutex
    await_conflicts: int  # the function's address, so that a program without queues need not load it
    count: Atomic  # of the listed Tasks, plus `unsent`
    unsent: int  # how many queues may have copies that are not Tasks yet
    send_unsent: int  # the address of the Python function that submits those
    clock: int  # it ticks for each Task that is listed, and for each call that looks
    trees: Annotated[list[IntervalTree], 2]  # of the Tasks' Regions, by `is_written`


_PENDING = static(_Pending)
os.register_at_fork(after_in_child=lambda: libc.memset(_PENDING, 0, size_of(_Pending)))


@helper
def is_anything_pending() -> bool:
    return atomic_load(_PENDING.count) != 0


@compiled
def add_pending(task: Task) -> bool:
    batch = task.batch
    if batch.region_count == 0:
        return True
    intervals = libc.malloc(batch.region_count * size_of(Interval))
    if not intervals:
        return fail(ENOMEM, "cannot allocate host memory to queue the operation")
    libc.pthread_mutex_lock(_PENDING.mutex)
    _PENDING.await_conflicts = address_of(_await_conflicts)
    _PENDING.clock += 1
    task.intervals, task.listed_at = intervals, _PENDING.clock
    for number in range(batch.region_count):
        region, interval = batch.regions[number], at(Interval, intervals)[number]
        insert(
            _PENDING.trees[region.is_written], interval, region.span.first, region.span.last, address_of(task)
        )
    atomic_store(_PENDING.count, _PENDING.count[0] + 1)
    libc.pthread_mutex_unlock(_PENDING.mutex)
    return True


@compiled
def count_unsent(unsent: int, send_unsent: int) -> None:
    libc.pthread_mutex_lock(_PENDING.mutex)
    _PENDING.await_conflicts, _PENDING.send_unsent = address_of(_await_conflicts), send_unsent
    count, _PENDING.unsent = _PENDING.count[0] + unsent - _PENDING.unsent, unsent
    atomic_store(_PENDING.count, count)
    libc.pthread_mutex_unlock(_PENDING.mutex)


@helper
def _has_skipped_nothing(task: Task) -> bool:
    if not (is_batch_unread(task.batch) and selection_of(task.batch.blocks).report):
        return True
    entry = entry_of(task.end.device)
    return call(entry.operations.streams.close_report, selection_of(task.batch.blocks), entry.ordinal) == DONE


@compiled
def conclude(task: Task) -> int:
    """Take a Task off the list, since its work is over, and return its state. Any thread may, at any time."""
    libc.pthread_mutex_lock(_PENDING.mutex)
    if task.intervals:
        for number in range(task.batch.region_count):
            tree = _PENDING.trees[task.batch.regions[number].is_written]
            remove(tree, at(Interval, task.intervals)[number])
        libc.free(task.intervals)
        task.intervals = 0
        atomic_store(_PENDING.count, _PENDING.count[0] - 1)
        is_whole = _has_skipped_nothing(task)
        clear(task.batch)
        if atomic_load(task.state) == ON_STREAM and not (is_whole and has_its_memory(task, True)):
            note_failure(task)
            task.state[0] = BROKEN
    libc.pthread_mutex_unlock(_PENDING.mutex)
    return atomic_load(task.state)


@compiled
def retire_task(task: Task) -> int:
    """`conclude`, after which no other thread touches the Task, so that Python may free it."""
    state = conclude(task)
    if atomic_load(task.followers):  # they are about to notice that it is over
        thread, spin = begin_long_wait(), local(Spin)
        start_spin(spin)
        while atomic_load(task.followers):
            back_off(spin)
        end_long_wait(thread)
    return state


@compiled
def release_task(task: Task) -> None:
    """Free all that a Task points to. It was never submitted, or it has been retired."""
    release_inputs(task)
    release_event(task.end)
    libc.free(task.guards.address)
    clear(task.batch)


@helper
def _find_conflict(batch: Batch, tree: IntervalTree, first: int, last: int, began: int) -> int:
    """The address of a Task in this range that was listed before the call `began`, and conflicts; or 0."""
    found = find_meeting(tree, first, last)
    while found:
        task = at(Task, at(Interval, found).owner)
        if task.listed_at < began and task.harmless_to != began:
            if batches_conflict(batch, task.batch):
                return address_of(task)
            task.harmless_to = began
        found = find_meeting(tree, first, last, found)
    return 0


@helper
def _await_end(task: Task) -> bool:
    """The caller holds the mutex, which is released meanwhile. A failed Task is its own queue's to report."""
    atomic_add(task.followers, 1)
    libc.pthread_mutex_unlock(_PENDING.mutex)
    thread = begin_long_wait()
    while not await_start(task):
        pass
    is_over = atomic_load(task.state) != ON_STREAM or query_event(task.end, True) == DONE
    if is_over:
        conclude(task)
    atomic_add(task.followers, -1)
    end_long_wait(thread)
    libc.pthread_mutex_lock(_PENDING.mutex)
    return is_over


@compiled
def _await_conflicts(batch: Batch) -> bool:
    if is_inside_task():  # a plugin that calls us while it copies would wait for its own Task
        return True
    if _PENDING.unsent and not call_python(_PENDING.send_unsent, False, 1, 0):
        return False
    libc.pthread_mutex_lock(_PENDING.mutex)
    _PENDING.clock += 1
    began, is_well = _PENDING.clock, True
    for number in range(batch.region_count):
        region = batch.regions[number]
        for is_written in range(0 if region.is_written else 1, 2):
            while is_well:
                task = _find_conflict(
                    batch, _PENDING.trees[is_written], region.span.first, region.span.last, began
                )
                if not task:
                    break
                is_well = _await_end(at(Task, task))
    libc.pthread_mutex_unlock(_PENDING.mutex)
    return is_well


@helper
def follow_queued_work(batch: Batch) -> bool:
    """Wait for the Tasks that write a byte of this resolved batch, or read one that it writes."""
    return not is_anything_pending() or call(_PENDING.await_conflicts, batch) != 0

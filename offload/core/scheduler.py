"""Starting Tasks in order: on a stream where the plugin can do that, and otherwise on a worker thread.

No stream ever waits for our threads. A Task goes onto a stream only when all that it follows is on one too,
or has finished; and a Task that needs threads waits for everything before it takes any staging memory.

Python lets one thread at a time call `submit` and `dismiss_worker` for a Scheduler.
"""

from errno import EIO

from ..native import (
    Atomic,
    Struct,
    Word,
    address_of,
    at,
    atomic_add,
    atomic_exchange,
    atomic_load,
    atomic_store,
    call,
    compiled,
    helper,
    libc,
)
from .contract import DECLINED, DONE, FAILED
from .dispatch import execute, execute_all
from .errors import fail, report_into
from .marks import Mark, admits, follow_mark, reach_mark, set_mark, wait_for
from .slots import open_device, slot_of
from .tasks import (
    BROKEN,
    CANCELLED,
    FINISHED,
    ON_STREAM,
    WAITING,
    FailureRecord,
    Task,
    earlier_task,
    empty_task,
    operand_marks,
    transfers_of,
)
from .transfer import HOST
from .waiting import pause, sleep_until_taken, try_to_take


class Scheduler(Struct):
    device: int
    has_stream: bool
    stream: int
    is_callers_stream: bool  # the caller's next kernel must see our work, so none can be left to a worker
    follows_operands: bool
    submitted: int
    has_failures: bool
    worker: Word  # its pthread_t, or 0
    backlog: Atomic  # the Tasks that the worker has yet to start
    work: libc.Semaphore  # posted for each of them, and once more to dismiss it
    mutex: libc.Mutex
    first: int
    last: int


@helper
def _drain_stream(scheduler: Scheduler) -> bool:
    return not scheduler.has_stream or wait_for(scheduler.device, scheduler.stream)


@compiled
def _record_failure(scheduler: Scheduler, task: Task) -> int:
    failures, scheduler.has_failures = at(FailureRecord, task.failures), True
    if not atomic_exchange(failures.is_claimed, 1):
        atomic_store(failures.code, report_into(failures.message, task.operation))
    _drain_stream(scheduler)  # a part may be running, and the operands are about to be let go
    return BROKEN


@compiled
def await_start(task: Task) -> bool:
    """Whether the Task has stopped WAITING. It waits for that, but only for a while."""
    if atomic_load(task.state) == WAITING and try_to_take(task.gate):
        libc.sem_post(task.gate)  # for the next who waits
        while atomic_load(task.state) == WAITING:
            pause()
    return atomic_load(task.state) != WAITING


@helper
def _settle(task: Task, state: int) -> None:
    empty_task(task)
    libc.sem_post(task.gate)
    atomic_store(task.state, state)  # last, since Python may now free the Task


@helper
def _follow(scheduler: Scheduler, mark: Mark, is_on_stream: bool) -> bool:
    if is_on_stream:
        return follow_mark(mark, scheduler.device, scheduler.stream)
    return reach_mark(mark, True) == DONE


@helper
def _follow_all(scheduler: Scheduler, task: Task, is_on_stream: bool) -> bool:
    """Make the stream wait for what the Task follows, or else wait for it here."""
    for number in range(task.operand_streams.count):
        if not _follow(scheduler, operand_marks(task)[number], is_on_stream):
            return False
    for number in range(task.earlier.count):
        if not _follow(scheduler, earlier_task(task, number).end, is_on_stream):
            return False
    return True


@helper
def _may_go_on_stream(scheduler: Scheduler, task: Task) -> bool:
    for number in range(task.transfers.count):
        dst, src = transfers_of(task)[number].dst.device, transfers_of(task)[number].src.device
        if max(dst, src) != scheduler.device or min(dst, src) not in (HOST, scheduler.device):
            return False
    return scheduler.has_stream != 0 and task.batched == task.transfers.count


@helper
def _put_on_stream(scheduler: Scheduler, task: Task) -> int:
    if not _follow_all(scheduler, task, True):
        return FAILED
    if task.transfers.count:
        enqueue, stream = slot_of(scheduler.device).operations.streams.enqueue, scheduler.stream
        outcome = call(enqueue, transfers_of(task), task.transfers.count, stream, scheduler.is_callers_stream)
        if outcome != DONE:
            return outcome
    task.end.device, task.end.stream = scheduler.device, scheduler.stream
    return DONE if set_mark(task.end) else FAILED


@helper
def _execute_here(scheduler: Scheduler, task: Task) -> bool:
    if not (_follow_all(scheduler, task, False) and _drain_stream(scheduler)):
        return False
    if task.transfers.count == 1:
        return execute(transfers_of(task))
    return execute_all(transfers_of(task), task.batched, task.transfers.count)


@helper
def _can_start_at_once(scheduler: Scheduler, task: Task) -> bool:
    for number in range(task.earlier.count):
        if atomic_load(earlier_task(task, number).state) not in (ON_STREAM, FINISHED):
            return False
    return atomic_load(scheduler.backlog) == 0 and atomic_load(at(FailureRecord, task.failures).code) == 0


@helper
def _await_dependencies(task: Task) -> bool:
    for number in range(task.earlier.count):
        earlier = earlier_task(task, number)
        while not await_start(earlier):
            pass
        if atomic_load(earlier.state) >= BROKEN:
            reason = at(FailureRecord, earlier.failures).message
            return fail(EIO, "cancelled, because work that it depends on failed (%s)", address_of(reason))
    return True


@compiled
def _start(scheduler: Scheduler, task: Task, may_wait: bool) -> int:
    """The Task's next state; WAITING if it cannot start without a wait that is not allowed."""
    if may_wait:
        if atomic_load(at(FailureRecord, task.failures).code):
            _drain_stream(scheduler)  # so that Tasks end in order
            return CANCELLED
        if not _await_dependencies(task):
            return _record_failure(scheduler, task)
    outcome = _put_on_stream(scheduler, task) if _may_go_on_stream(scheduler, task) else DECLINED
    if outcome == DONE:
        return ON_STREAM
    if outcome == DECLINED and not may_wait:
        return WAITING
    return (
        FINISHED
        if outcome == DECLINED and _execute_here(scheduler, task)
        else _record_failure(scheduler, task)
    )


@compiled
def _work(scheduler: Scheduler) -> int:
    while True:
        if not try_to_take(scheduler.work):
            sleep_until_taken(scheduler.work)
        libc.pthread_mutex_lock(scheduler.mutex)
        address = scheduler.first
        scheduler.first = at(Task, address).next if address else 0
        libc.pthread_mutex_unlock(scheduler.mutex)
        if not address:
            return 0
        _settle(at(Task, address), _start(scheduler, at(Task, address), True))
        atomic_add(scheduler.backlog, -1)


@helper
def _hand_to_worker(scheduler: Scheduler, task: Task) -> bool:
    if not scheduler.worker.value:
        libc.sem_init(scheduler.work, 0, 0)
        if libc.pthread_create(scheduler.worker, 0, address_of(_work), scheduler) != 0:
            scheduler.worker.value = 0
            return False
    atomic_add(scheduler.backlog, 1)
    libc.pthread_mutex_lock(scheduler.mutex)
    if scheduler.first:
        at(Task, scheduler.last).next = address_of(task)
    else:
        scheduler.first = address_of(task)
    scheduler.last = address_of(task)
    libc.pthread_mutex_unlock(scheduler.mutex)
    libc.sem_post(scheduler.work)
    return True


@helper
def _mark_operands(scheduler: Scheduler, task: Task) -> bool:
    for number in range(task.operand_streams.count if scheduler.follows_operands else 0):
        mark = operand_marks(task)[number]
        is_own = scheduler.has_stream and mark.device == scheduler.device and mark.stream == scheduler.stream
        if not (is_own or (admits(mark.device, mark.stream) and set_mark(mark))):
            return False
    return True


@compiled
def submit(scheduler: Scheduler, task: Task) -> bool:
    """False means that nothing was queued. Any later failure is in the Task's state."""
    callers_stream = scheduler.stream if scheduler.is_callers_stream else 0
    if not (
        open_device(scheduler.device)
        and admits(scheduler.device, callers_stream)
        and _mark_operands(scheduler, task)
    ):
        return False
    libc.sem_init(task.gate, 0, 0)
    state = _start(scheduler, task, False) if _can_start_at_once(scheduler, task) else WAITING
    if state == WAITING and (scheduler.is_callers_stream or not _hand_to_worker(scheduler, task)):
        state = _start(scheduler, task, True)
    if state != WAITING:
        _settle(task, state)
    scheduler.submitted += 1
    return True


@compiled
def state_of(scheduler: Scheduler, task: Task, may_wait: bool) -> int:
    """With `may_wait`, only WAITING is not final."""
    if may_wait:
        await_start(task)
    state = atomic_load(task.state)
    if state != ON_STREAM:
        return state
    outcome = reach_mark(task.end, may_wait)
    if outcome == FAILED:
        atomic_store(task.state, _record_failure(scheduler, task))
    return FINISHED if outcome == DONE else atomic_load(task.state)


@compiled
def dismiss_worker(scheduler: Scheduler) -> None:
    """Returns when it has started all of its Tasks, and is gone."""
    if scheduler.worker.value:
        libc.sem_post(scheduler.work)
        libc.pthread_join(scheduler.worker.value, 0)
        scheduler.worker.value = 0

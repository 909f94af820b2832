"""Starting Tasks in order: on a stream where the plugin can do that, and otherwise on a worker thread.

Two rules keep this free of deadlock:

- No stream ever waits for our threads. A Task goes onto a stream only when all that it depends on is on a
  stream too, or has finished. Otherwise a caller who synchronised the GPU could wait for a worker that is
  itself waiting for that caller.
- A Task that needs threads waits for everything before it first, and takes staging memory only then. So a
  Task that cannot start yet never holds up another queue's copy.

Python lets one thread at a time call `submit` and `dismiss_worker` for a Scheduler.
"""

from errno import EIO

from ..core.errors import fail, report_into
from ..device.contract import DECLINED, DONE, FAILED, ExecutionPolicy
from ..device.device_table import open_device
from ..device.events import (
    StreamEvent,
    check_stream,
    query_event,
    record_event,
    stream_wait_event,
    synchronise_stream,
)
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
    compiled,
    helper,
    libc,
    local,
)
from ..native.waiting import pause, sleep_until_taken, try_to_take
from .executor import fits_on_stream, run
from .tasks import (
    BROKEN,
    CANCELLED,
    FINISHED,
    ON_STREAM,
    WAITING,
    Task,
    earlier_task,
    operand_event,
    release_inputs,
)
from .validation import validate


class Worker(Struct):
    """A thread that starts Tasks in order, and the list of them. All zeros means that there is neither."""

    thread: Word  # its pthread_t
    backlog: Atomic  # how many Tasks it has yet to start, including the one in hand
    work: libc.Semaphore  # posted for each Task, and once more to dismiss the thread
    mutex: libc.Mutex  # guards `first`, `last` and the Tasks' `next`
    first: int
    last: int


class Scheduler(Struct):
    device: int
    has_stream: bool
    stream: int
    is_callers_stream: bool  # the caller's next kernel must see our work, so none can be left to a worker
    follows_operands: bool
    submitted: int
    has_failures: bool
    worker: Worker


@helper
def _drain_stream(scheduler: Scheduler) -> bool:
    return not scheduler.has_stream or synchronise_stream(scheduler.device, scheduler.stream)


@compiled
def _record_failure(scheduler: Scheduler, task: Task) -> int:
    scheduler.has_failures = True
    if not atomic_exchange(task.failures.is_claimed, 1):
        atomic_store(task.failures.code, report_into(task.failures.message, task.operation))
    _drain_stream(scheduler)  # a part of the copy may be running, and its arrays are about to be let go
    return BROKEN


@compiled
def await_start(task: Task) -> bool:
    """Whether the Task has stopped WAITING. It waits for that, but only for a while."""
    if atomic_load(task.state) == WAITING and try_to_take(task.started):
        libc.sem_post(task.started)  # for the next thread that waits
        while atomic_load(task.state) == WAITING:
            pause()
    return atomic_load(task.state) != WAITING


@helper
def _settle(task: Task, state: int) -> None:
    release_inputs(task)
    libc.sem_post(task.started)
    atomic_store(task.state, state)  # this comes last, since Python may free the Task as soon as it sees it


@helper
def _follow(event: StreamEvent, policy: ExecutionPolicy) -> bool:
    if policy.may_wait:
        return query_event(event, True) == DONE
    return stream_wait_event(policy.device, policy.stream, event)


@compiled
def _follow_and_run(scheduler: Scheduler, task: Task, may_wait: bool) -> int:
    """Copy on this thread, after waiting for what the Task follows; or else put all that on the stream."""
    policy = local(ExecutionPolicy)
    policy.is_deferred, policy.is_queued, policy.may_wait = False, True, may_wait
    policy.device, policy.stream = scheduler.device, scheduler.stream
    policy.prefers_stream = scheduler.is_callers_stream
    for number in range(task.operand_streams.count):
        if not _follow(operand_event(task, number), policy):
            return FAILED
    for number in range(task.earlier.count):
        if not _follow(earlier_task(task, number).end, policy):
            return FAILED
    # The Task may have waited for long, and nothing keeps alive the memory that was given as an address.
    if may_wait and not (_drain_stream(scheduler) and validate(task.batch.regions, task.batch.region_count)):
        return FAILED
    return run(task.batch, policy)


@helper
def _put_on_stream(scheduler: Scheduler, task: Task) -> int:
    if not (scheduler.has_stream and fits_on_stream(task.batch, scheduler.device)):
        return DECLINED
    outcome = _follow_and_run(scheduler, task, False)
    if outcome != DONE:
        return outcome
    task.end.device, task.end.stream = scheduler.device, scheduler.stream
    return DONE if record_event(task.end) else FAILED


@helper
def _can_start_at_once(scheduler: Scheduler, task: Task) -> bool:
    for number in range(task.earlier.count):
        if atomic_load(earlier_task(task, number).state) not in (ON_STREAM, FINISHED):
            return False
    return atomic_load(scheduler.worker.backlog) == 0 and atomic_load(task.failures.code) == 0


@helper
def _await_dependencies(task: Task) -> bool:
    for number in range(task.earlier.count):
        earlier = earlier_task(task, number)
        while not await_start(earlier):
            pass
        if atomic_load(earlier.state) >= BROKEN:
            template = "cancelled, because work that it depends on failed (%s)"
            return fail(EIO, template, address_of(earlier.failures.message))
    return True


@compiled
def _start(scheduler: Scheduler, task: Task, may_wait: bool) -> int:
    """The Task's next state; WAITING if it cannot start without a wait that is not allowed."""
    if may_wait:
        if atomic_load(task.failures.code):
            _drain_stream(scheduler)  # callers rely on Tasks ending in order, cancelled ones too
            return CANCELLED
        if not _await_dependencies(task):
            return _record_failure(scheduler, task)
    outcome = _put_on_stream(scheduler, task)
    if outcome == DONE:
        return ON_STREAM
    if outcome == DECLINED and not may_wait:
        return WAITING
    if outcome == DECLINED and _follow_and_run(scheduler, task, True) == DONE:
        return FINISHED
    return _record_failure(scheduler, task)


@compiled
def _work(scheduler: Scheduler) -> int:
    worker = scheduler.worker
    while True:
        if not try_to_take(worker.work):
            sleep_until_taken(worker.work)
        libc.pthread_mutex_lock(worker.mutex)
        address = worker.first
        worker.first = at(Task, address).next if address else 0
        libc.pthread_mutex_unlock(worker.mutex)
        if not address:
            return 0
        _settle(at(Task, address), _start(scheduler, at(Task, address), True))
        atomic_add(worker.backlog, -1)


@helper
def _hand_to_worker(scheduler: Scheduler, task: Task) -> bool:
    """False means that the system has no thread to spare."""
    worker = scheduler.worker
    if not worker.thread.value:
        libc.sem_init(worker.work, 0, 0)
        if libc.pthread_create(worker.thread, 0, address_of(_work), scheduler) != 0:
            worker.thread.value = 0
            return False
    atomic_add(worker.backlog, 1)
    libc.pthread_mutex_lock(worker.mutex)
    if worker.first:
        at(Task, worker.last).next = address_of(task)
    else:
        worker.first = address_of(task)
    worker.last = address_of(task)
    libc.pthread_mutex_unlock(worker.mutex)
    libc.sem_post(worker.work)
    return True


@helper
def _record_operand_events(scheduler: Scheduler, task: Task) -> bool:
    """The Task follows the work that its operands' streams have now, and not what they are given later."""
    for number in range(task.operand_streams.count if scheduler.follows_operands else 0):
        event = operand_event(task, number)
        is_own = (
            scheduler.has_stream and event.device == scheduler.device and event.stream == scheduler.stream
        )
        if not (is_own or (check_stream(event.device, event.stream) and record_event(event))):
            return False
    return True


@compiled
def submit(scheduler: Scheduler, task: Task) -> bool:
    """False means that nothing was queued. Any later failure is in the Task's state."""
    callers_stream = scheduler.stream if scheduler.is_callers_stream else 0
    if not (
        open_device(scheduler.device)
        and check_stream(scheduler.device, callers_stream)
        and _record_operand_events(scheduler, task)
    ):
        return False
    libc.sem_init(task.started, 0, 0)
    state = _start(scheduler, task, False) if _can_start_at_once(scheduler, task) else WAITING
    if state == WAITING and (scheduler.is_callers_stream or not _hand_to_worker(scheduler, task)):
        state = _start(scheduler, task, True)
    if state != WAITING:
        _settle(task, state)
    scheduler.submitted += 1
    return True


@compiled
def state_of(scheduler: Scheduler, task: Task, may_wait: bool) -> int:
    """With `may_wait` the answer is final, unless it is WAITING: then the caller should ask again."""
    if may_wait:
        await_start(task)
    state = atomic_load(task.state)
    if state != ON_STREAM:
        return state
    outcome = query_event(task.end, may_wait)
    if outcome == FAILED:
        atomic_store(task.state, _record_failure(scheduler, task))
    return FINISHED if outcome == DONE else atomic_load(task.state)


@compiled
def dismiss_worker(worker: Worker) -> None:
    """Returns when it has started all of its Tasks, and its thread is gone."""
    if worker.thread.value:
        libc.sem_post(worker.work)
        libc.pthread_join(worker.thread.value, 0)
        worker.thread.value = 0


@compiled
def abandon(task: Task) -> None:
    """Fail a Task in a forked child, where nothing would ever finish it."""
    fail(EIO, "it was queued before the process forked, and runs only in the parent")
    atomic_store(task.failures.code, report_into(task.failures.message, task.operation))
    atomic_store(task.state, BROKEN)

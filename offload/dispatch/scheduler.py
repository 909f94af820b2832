"""Starting a queue's Tasks in order: on a stream where the plugin can do that, and otherwise on a thread.

Two rules keep this free of deadlock:

- No stream ever waits for our threads. A Task goes onto a stream only when all that it depends on is on a
  stream too, or has finished. Otherwise a caller who synchronised the GPU could wait for a worker that is
  itself waiting for that caller.
- A Task that needs threads waits for everything before it first, and takes staging memory only then. So a
  Task that cannot start yet never holds up another queue's copy.

Python lets one thread at a time call `submit` for a Scheduler.
"""

from errno import EIO

from ..core.errors import fail
from ..device.contract import DECLINED, DONE, FAILED, ExecutionPolicy
from ..device.device_table import entry_of, open_device
from ..device.events import (
    StreamEvent,
    check_stream,
    query_event,
    query_stream,
    record_event,
    stream_wait_event,
)
from ..native import Struct, address_of, at, atomic_load, atomic_store, compiled, helper, libc, local
from ..native.waiting import Spin, spin_once, start_spin
from ..transfer.layouts import byte_count, row_bytes
from .executor import fits_on_stream, run
from .ordering import follow_current_streams
from .pending import add_pending, conclude
from .tasks import (
    BROKEN,
    CANCELLED,
    FINISHED,
    ON_STREAM,
    WAITING,
    Task,
    as_policy,
    await_start,
    earlier_task,
    has_its_memory,
    note_failure,
    operand_event,
    publish_state,
    release_inputs,
    set_inside_task,
)
from .validation import validate
from .workers import (
    HELPER,
    SUBMITTER,
    Backlog,
    begin_device_wait,
    end_device_wait,
    first_task,
    hand_over,
    help_towards,
    is_empty,
)

# These are sizes of flat copies. A row that lies apart from the others costs as much as `_ROW_BYTES` more.
_BRIEF_BYTES = 1 << 20  # a thread that waits for such a Task may as well run it
_TRIVIAL_BYTES = 32 << 10  # on the host, copying so much is quicker than waking a worker
_ROW_BYTES = 16


class Scheduler(Struct):
    backlog: Backlog  # it comes first, so that its address is the Scheduler's
    device: int
    has_stream: bool
    stream: int
    is_callers_stream: bool  # the caller's next kernel must see our work, so none can be left to a worker
    # If it is not 0, a stream of ours that follows the guarded Tasks on the caller's. See `Guard`.
    shadow_stream: int
    follows_operands: bool
    submitted: int


@helper
def _drain_stream(scheduler: Scheduler, may_wait: bool = True) -> int:
    return query_stream(scheduler.device, scheduler.stream, may_wait) if scheduler.has_stream else DONE


@compiled
def _record_failure(scheduler: Scheduler, task: Task) -> int:
    note_failure(task)
    _drain_stream(scheduler)  # a part of the copy may be running, and its arrays are about to be let go
    return BROKEN


@helper
def _event_before(task: Task, number: int) -> StreamEvent:
    """The events that a Task follows: those of its operands' streams, and then the ends of earlier Tasks."""
    operands = task.operand_streams.count
    return operand_event(task, number) if number < operands else earlier_task(task, number - operands).end


@helper
def _count_events_before(task: Task) -> int:
    return task.operand_streams.count + task.earlier.count


@compiled
def _run(scheduler: Scheduler, task: Task, may_wait: bool) -> int:
    policy = local(ExecutionPolicy)
    policy.is_deferred, policy.is_queued, policy.may_wait = False, True, may_wait
    policy.device, policy.stream = scheduler.device, scheduler.stream
    policy.prefers_stream = scheduler.is_callers_stream
    if not has_its_memory(task, False):
        return FAILED
    was_inside = set_inside_task(True)
    outcome = run(task.batch, policy)
    set_inside_task(was_inside)
    return outcome if outcome != DONE or has_its_memory(task, False) else FAILED


@helper
def _put_on_stream(scheduler: Scheduler, task: Task) -> int:
    device, stream = scheduler.device, scheduler.stream
    if task.needs_threads or not (scheduler.has_stream and fits_on_stream(task.batch, device)):
        return DECLINED
    for number in range(_count_events_before(task)):
        if not stream_wait_event(device, stream, _event_before(task, number)):
            return FAILED
    outcome = _run(scheduler, task, False)
    task.needs_threads = outcome == DECLINED
    if outcome != DONE:
        return outcome
    task.end.device, task.end.stream = device, stream
    if not record_event(task.end):
        return FAILED
    is_shadowed = task.guards.count != 0 and scheduler.shadow_stream != 0
    return DONE if not is_shadowed or stream_wait_event(device, scheduler.shadow_stream, task.end) else FAILED


@helper
def _query_work_before(scheduler: Scheduler, task: Task, may_wait: bool) -> int:
    for number in range(_count_events_before(task)):
        outcome = query_event(_event_before(task, number), may_wait)
        if outcome != DONE:
            return outcome
    return _drain_stream(scheduler, may_wait)


@helper
def _await_work_before(scheduler: Scheduler, task: Task, role: int) -> int:
    if role != HELPER:
        outcome = _query_work_before(scheduler, task, begin_device_wait() or role == SUBMITTER)
        end_device_wait()
        return outcome
    outcome, spin = _query_work_before(scheduler, task, False), local(Spin)
    start_spin(spin)
    while outcome == DECLINED and spin_once(spin, 1):  # it has marked its own core
        outcome = _query_work_before(scheduler, task, False)
    return outcome


@helper
def _run_on_this_thread(scheduler: Scheduler, task: Task, role: int) -> int:
    """DECLINED means that the devices are not ready, and that this thread cannot be spared to wait."""
    outcome = _await_work_before(scheduler, task, role)
    if outcome != DONE:
        return outcome
    # The Task may have waited for long, and nothing keeps alive the memory that was given as an address.
    if not (has_its_memory(task, False) and validate(task.batch.regions, task.batch.region_count)):
        return FAILED
    return _run(scheduler, task, True)


@helper
def _find_blocker(task: Task) -> int:
    """Set `task.blocker` to the first dependency that is not on a stream or finished. Returns its state."""
    while task.dependencies_met < task.earlier.count:
        earlier = earlier_task(task, task.dependencies_met)
        state = atomic_load(earlier.state)
        if state not in (ON_STREAM, FINISHED):
            task.blocker = address_of(earlier)
            return state
        task.dependencies_met += 1
    task.blocker = 0
    return FINISHED


@helper
def _state_after(scheduler: Scheduler, task: Task, outcome: int, if_done: int) -> int:
    if outcome == FAILED:
        return _record_failure(scheduler, task)
    return if_done if outcome == DONE else WAITING


@compiled
def _start(scheduler: Scheduler, task: Task, role: int) -> int:
    """The next state of a Task whose turn has come. It stays WAITING for its `blocker`, or for a device."""
    if atomic_load(task.failures.code):
        _drain_stream(scheduler)  # callers rely on Tasks ending in order, cancelled ones too
        return CANCELLED
    dependencies = _find_blocker(task)
    if dependencies == WAITING:
        return WAITING
    if dependencies != FINISHED:
        reason = address_of(at(Task, task.blocker).failures.message)
        fail(EIO, "cancelled, because work that it depends on failed (%s)", reason)
        return _record_failure(scheduler, task)
    outcome = _put_on_stream(scheduler, task)
    if outcome != DECLINED:
        return _state_after(scheduler, task, outcome, ON_STREAM)
    return _state_after(scheduler, task, _run_on_this_thread(scheduler, task, role), FINISHED)


@helper
def _tidy_up(task: Task, state: int) -> int:
    """Let go of what a Task no longer needs in its next state, which is returned."""
    if state != WAITING:
        release_inputs(task)
    if state >= FINISHED:
        conclude(task)
    return state


@compiled
def _start_first(scheduler: Scheduler, role: int) -> int:
    task = first_task(scheduler.backlog)
    return _tidy_up(task, _start(scheduler, task, role))


@helper
def _start_in_caller(scheduler: Scheduler, task: Task) -> int:
    state = _start(scheduler, task, SUBMITTER)
    while state == WAITING:
        await_start(at(Task, task.blocker))
        state = _start(scheduler, task, SUBMITTER)
    return state


@helper
def _is_within(task: Task, most_bytes: int) -> bool:
    """Whether the Task is a small job for compiled code alone."""
    work = 0
    for number in range(task.batch.count):
        block = task.batch.blocks[number]
        nbytes = byte_count(block.layout)
        work += nbytes + nbytes // row_bytes(block.layout) * _ROW_BYTES
        for region in (block.dst.region, block.src.region):
            if work > most_bytes or not entry_of(region.accessor).operations.copy:
                return False
    return True


@helper
def _is_trivial(scheduler: Scheduler, task: Task) -> bool:
    for number in range(_count_events_before(task)):
        if _event_before(task, number).handle:
            return False
    for number in range(task.batch.region_count):
        if entry_of(task.batch.regions[number].accessor).operations.streams.record_event:
            return False
    return not scheduler.has_stream and _is_within(task, _TRIVIAL_BYTES)


@helper
def _start_at_once(scheduler: Scheduler, task: Task) -> int:
    """The Task's next state; WAITING if it cannot start without a wait."""
    if not is_empty(scheduler.backlog) or atomic_load(task.failures.code) or _find_blocker(task) != FINISHED:
        return WAITING
    if _is_trivial(scheduler, task):
        return _start(scheduler, task, SUBMITTER)
    return _state_after(scheduler, task, _put_on_stream(scheduler, task), ON_STREAM)


@helper
def _record_operand_events(scheduler: Scheduler, task: Task) -> bool:
    """The Task follows the work that its operands' streams have now, and not what they are given later."""
    if not follow_current_streams(task.batch, as_policy(task)):
        return False
    for number in range(task.operand_streams.count):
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
    libc.sem_init(task.started, 0, 0)
    callers_stream = scheduler.stream if scheduler.is_callers_stream else 0
    if not (
        open_device(scheduler.device)
        and check_stream(scheduler.device, callers_stream)
        and (not scheduler.follows_operands or _record_operand_events(scheduler, task))
        and add_pending(task)
    ):
        return False
    state = _start_at_once(scheduler, task)
    if state == WAITING:
        task.is_brief = _is_within(task, _BRIEF_BYTES)
        if scheduler.is_callers_stream or not hand_over(scheduler.backlog, task, address_of(_start_first)):
            state = _start_in_caller(scheduler, task)
    if state != WAITING:
        publish_state(task, _tidy_up(task, state))
    scheduler.submitted += 1
    return True


@compiled
def state_of(scheduler: Scheduler, task: Task, may_wait: bool) -> int:
    """With `may_wait` the answer is final, unless it is WAITING: then the caller should ask again."""
    if may_wait and atomic_load(task.state) == WAITING:
        help_towards(scheduler.backlog, task)
        await_start(task)
    state = atomic_load(task.state)
    if state != ON_STREAM:
        return state
    outcome = query_event(task.end, may_wait)
    if outcome == DECLINED:
        return ON_STREAM
    if outcome == FAILED:
        atomic_store(task.state, _record_failure(scheduler, task))
    return max(conclude(task), FINISHED)


@compiled
def abandon(task: Task) -> None:
    """Forget a Task in a forked child, where nothing would ever finish it."""
    task.intervals = task.followers[0] = 0
    if task.state[0] < FINISHED:
        fail(EIO, "it was queued before the process forked, and runs only in the parent")
        note_failure(task)
        task.state[0] = BROKEN

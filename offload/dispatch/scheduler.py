"""Starting a queue's Tasks in order: on a stream where the plugin can do that, and otherwise on a thread.

Two rules keep this free of deadlock:

- No stream ever waits for our threads. A Task goes onto a stream only when all that it depends on is on a
  stream too, or has finished. Otherwise a caller who synchronised the GPU could wait for a worker that is
  itself waiting for that caller.
- A Task that needs threads waits for everything before it first, but for the last transfers of uploads, and
  takes staging memory only then. So a Task that cannot start yet never holds up another queue's copy.

Python lets one thread at a time call `submit` for a Scheduler.
"""

from errno import EIO

from ..core.errors import fail
from ..device.contract import DECLINED, DONE, FAILED, ExecutionPolicy
from ..device.device_table import entry_of, open_device
from ..device.events import (
    StreamEvent,
    query_event,
    query_stream,
    record_event,
    stream_wait_event,
)
from ..native import Struct, address_of, at, atomic_load, atomic_store, compiled, helper, libc, local, size_of
from ..native.waiting import Spin, spin_once, start_spin
from ..transfer.layouts import byte_count, row_bytes
from .capture import record
from .executor import fits_on_stream, is_upload_to, run
from .pending import add_pending, conclude
from .prerequisites import (
    count_events_before,
    event_before,
    find_blocker,
    make_stream_follow,
    query_events_before,
    record_operand_events,
    settle_capture,
)
from .tasks import (
    BROKEN,
    CANCELLED,
    FINISHED,
    ON_STREAM,
    WAITING,
    Task,
    await_start,
    has_its_memory,
    note_failure,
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
    # The stream has nothing but the last transfers of uploads, which wait for nobody. The next may pack.
    has_only_uploads: bool
    submitted: int  # not counting Tasks that were recorded in a graph, which are over out of turn


@helper
def _drain_stream(scheduler: Scheduler, may_wait: bool = True) -> int:
    return query_stream(scheduler.device, scheduler.stream, may_wait) if scheduler.has_stream else DONE


@compiled
def _record_failure(scheduler: Scheduler, task: Task) -> int:
    note_failure(task)
    _drain_stream(scheduler)  # a part of the copy may be running, and its arrays are about to be let go
    return BROKEN


@compiled
def _run(scheduler: Scheduler, task: Task, may_wait: bool, ends_on_stream: bool) -> int:
    policy = local(ExecutionPolicy)
    libc.memset(policy, 0, size_of(ExecutionPolicy))
    policy.is_queued, policy.may_wait, policy.ends_on_stream = True, may_wait, ends_on_stream
    policy.device, policy.stream = scheduler.device, scheduler.stream
    policy.prefers_stream = scheduler.is_callers_stream
    if not has_its_memory(task, False):
        return FAILED
    was_inside = set_inside_task(True)
    outcome = run(task.batch, policy)
    set_inside_task(was_inside)
    return outcome if outcome != DONE or has_its_memory(task, False) else FAILED


@helper
def _mark_end(scheduler: Scheduler, task: Task) -> int:
    """Record the event for a Task whose work is now on the stream."""
    if not record_event(task.end):
        return FAILED
    shadow = local(StreamEvent)
    shadow.device, shadow.stream, shadow.capture = scheduler.device, scheduler.shadow_stream, 0
    is_shadowed = task.guards.count != 0 and scheduler.shadow_stream != 0
    return DONE if not is_shadowed or stream_wait_event(shadow, task.end) else FAILED


@helper
def _put_on_stream(scheduler: Scheduler, task: Task) -> int:
    if task.needs_threads or not (scheduler.has_stream and fits_on_stream(task.batch, scheduler.device)):
        return DECLINED
    scheduler.has_only_uploads = False
    outcome = _run(scheduler, task, False, False) if make_stream_follow(task) else FAILED
    task.needs_threads = outcome == DECLINED
    return _mark_end(scheduler, task) if outcome == DONE else outcome


@helper
def _may_end_on_stream(scheduler: Scheduler, task: Task) -> bool:
    """On a caller's stream it may not, since we promise that such work is complete when the call returns."""
    is_own_stream = scheduler.has_stream != 0 and not scheduler.is_callers_stream
    return is_own_stream and is_upload_to(task.batch, scheduler.device)


@helper
def _query_work_before(scheduler: Scheduler, task: Task, may_wait: bool) -> int:
    outcome = query_events_before(task, may_wait)
    if outcome != DONE or (scheduler.has_only_uploads and _may_end_on_stream(scheduler, task)):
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
def _state_after(scheduler: Scheduler, task: Task, outcome: int, if_done: int) -> int:
    if outcome == FAILED:
        return _record_failure(scheduler, task)
    return if_done if outcome == DONE else WAITING


@helper
def _run_on_this_thread(scheduler: Scheduler, task: Task, role: int) -> int:
    """The next state. It stays WAITING if the devices are not ready, and this thread cannot be spared."""
    outcome = _await_work_before(scheduler, task, role)
    if outcome != DONE:
        return _state_after(scheduler, task, outcome, WAITING)
    # The Task may have waited for long, and nothing keeps alive the memory that was given as an address.
    if not (has_its_memory(task, False) and validate(task.batch.regions, task.batch.region_count)):
        return _record_failure(scheduler, task)
    scheduler.has_only_uploads = True
    if _may_end_on_stream(scheduler, task):
        outcome = _run(scheduler, task, True, True)
        if outcome != DECLINED:
            return _state_after(scheduler, task, outcome and _mark_end(scheduler, task), ON_STREAM)
        if _drain_stream(scheduler) != DONE:
            return _record_failure(scheduler, task)
    return _state_after(scheduler, task, _run(scheduler, task, True, False), FINISHED)


@helper
def _blame_blocker(task: Task) -> bool:
    reason = address_of(at(Task, task.blocker).failures.message)
    return fail(EIO, "cancelled, because work that it depends on failed (%s)", reason)


@compiled
def _start(scheduler: Scheduler, task: Task, role: int) -> int:
    """The next state of a Task whose turn has come. It stays WAITING for its `blocker`, or for a device."""
    if atomic_load(task.failures.code):
        _drain_stream(scheduler)  # callers rely on Tasks ending in order, cancelled ones too
        return CANCELLED
    dependencies = find_blocker(task)
    if dependencies == WAITING:
        return WAITING
    if dependencies != FINISHED:
        _blame_blocker(task)
        return _record_failure(scheduler, task)
    outcome = _put_on_stream(scheduler, task)
    if outcome != DECLINED:
        return _state_after(scheduler, task, outcome, ON_STREAM)
    return _run_on_this_thread(scheduler, task, role)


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
    for number in range(count_events_before(task)):
        if event_before(task, number).handle:
            return False
    for number in range(task.batch.region_count):
        if entry_of(task.batch.regions[number].accessor).operations.streams.record_event:
            return False
    return not scheduler.has_stream and _is_within(task, _TRIVIAL_BYTES)


@helper
def _start_at_once(scheduler: Scheduler, task: Task) -> int:
    """The Task's next state; WAITING if it cannot start without a wait."""
    has_backlog = not (scheduler.is_callers_stream or is_empty(scheduler.backlog))
    if has_backlog or atomic_load(task.failures.code) or find_blocker(task) != FINISHED:
        return WAITING
    if _is_trivial(scheduler, task):
        return _start(scheduler, task, SUBMITTER)
    return _state_after(scheduler, task, _put_on_stream(scheduler, task), ON_STREAM)


@helper
def _record_in_graph(task: Task) -> bool:
    """A graph cannot wait for work outside it, so this thread does."""
    if find_blocker(task) != FINISHED:
        return _blame_blocker(task)
    return (
        query_events_before(task, True) == DONE
        and make_stream_follow(task)
        and record(task.batch, task.end)
        and record_event(task.end)
    )


@compiled
def submit(scheduler: Scheduler, task: Task) -> bool:
    """False means that nothing was queued. Any later failure is in the Task's state."""
    libc.sem_init(task.started, 0, 0)
    task.end.device, task.end.stream = scheduler.device, scheduler.stream
    if not (
        open_device(scheduler.device)
        and settle_capture(task, scheduler.is_callers_stream)
        and (not scheduler.follows_operands or record_operand_events(task, scheduler.has_stream))
        and (_record_in_graph(task) if task.end.capture else add_pending(task))
    ):
        return False
    state = FINISHED if task.end.capture else _start_at_once(scheduler, task)
    if state == WAITING:
        task.is_brief = _is_within(task, _BRIEF_BYTES)
        if scheduler.is_callers_stream or not hand_over(scheduler.backlog, task, address_of(_start_first)):
            state = _start_in_caller(scheduler, task)
    if state != WAITING:
        publish_state(task, _tidy_up(task, state))
    scheduler.submitted += task.end.capture == 0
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

"""One queued operation: its validated blocks, what it must follow, and how it has fared.

A Task is a kind of policy: an entry point that is given one leaves its blocks there rather than copying them.
Python owns the Task and all the memory that its blocks name, and keeps them until the Task is over.
"""

from errno import EIO, ENOMEM

from ..core.errors import Message, fail, report_into
from ..core.lists import Link, LinkedList
from ..device.contract import ExecutionPolicy
from ..device.events import StreamEvent, has_streams, release_event
from ..native import (
    Atomic,
    Pointer,
    Struct,
    Text,
    Word,
    address_of,
    at,
    atomic_exchange,
    atomic_load,
    atomic_store,
    compiled,
    copy_struct,
    helper,
    libc,
    local,
    size_of,
    static,
)
from ..native.waiting import Spin, back_off, start_spin, try_to_take
from ..transfer.batches import Batch, extend

# The values of `Task.state`. Nothing watches a stream, so a Task stays ON_STREAM even after its work there
# is over; only its `end` event knows. A Task that was recorded in a graph is FINISHED.
WAITING, ON_STREAM, FINISHED, BROKEN, CANCELLED = range(5)


class FailureRecord(Struct):
    """The first failure among Tasks that stand or fall together."""

    is_claimed: Atomic
    code: Atomic  # an errno, set once the message is complete
    message: Message


class _List(Struct):
    address: int
    count: int


class Guard(Struct):
    """A word of another library's, which changes if that takes away the memory of an operand."""

    address: int
    value: int
    # The library keeps the memory from reuse until the work that is on our stream by then has finished.
    is_kept_for_stream: bool


class Task(ExecutionPolicy):
    operation: Text
    failures: Pointer[FailureRecord]
    state: Atomic
    started: libc.Semaphore  # posted when the Task stops WAITING
    batch: Batch
    operand_streams: _List  # of StreamEvents, which are recorded when the Task is submitted
    # The current streams were looked at when its copies were gathered, perhaps on another thread.
    ignores_current_streams: bool
    earlier: _List  # of the addresses of the Tasks that it depends on
    guards: _List  # of Guards
    end: StreamEvent  # from submission on, it names the queue's stream and that stream's capture

    # For `scheduler` and `workers`.
    link: Link  # in its queue's Backlog
    dependents: LinkedList  # the Backlogs that wait for it to start
    dependencies_met: int
    blocker: int  # the address of the earlier Task that it waits for, or 0
    needs_threads: bool
    is_brief: bool

    # For `pending`.
    intervals: int  # the address of an Interval for each Region, while it is listed
    listed_at: int
    harmless_to: int  # the latest call that has found it to share no byte
    followers: Atomic  # how many blocking calls are waiting for it; it must not be freed under them


class _InsideTask(Word):
    """A pthread key, whose value says that this thread is copying for a Task."""


_INSIDE_TASK = static(_InsideTask)
libc.pthread_key_create(_INSIDE_TASK, 0)


@helper
def is_inside_task() -> bool:
    return libc.pthread_getspecific(_INSIDE_TASK.value) != 0


@helper
def set_inside_task(is_inside: bool) -> bool:
    """Returns what it was."""
    was_inside = is_inside_task()
    libc.pthread_setspecific(_INSIDE_TASK.value, is_inside)
    return was_inside


@compiled
def initialise_task(task: Task, operation: Text, failures: FailureRecord) -> None:
    """The Task must be all zeros."""
    task.is_deferred, task.operation, task.failures = True, operation, failures


@helper
def as_task(deferred: ExecutionPolicy) -> Task:
    return at(Task, address_of(deferred))


@helper
def as_policy(task: Task) -> ExecutionPolicy:
    return at(ExecutionPolicy, address_of(task))


@helper
def _append(items: _List, size: int) -> int:
    """The address of a new last item, or 0."""
    if items.count & (items.count - 1) == 0:  # the capacity is a power of two
        grown = libc.realloc(items.address, max(2 * items.count, 1) * size)
        if not grown:
            return fail(ENOMEM, "cannot allocate host memory to queue the operation")
        items.address = grown
    items.count += 1
    return items.address + (items.count - 1) * size


@helper
def operand_event(task: Task, number: int) -> StreamEvent:
    return at(StreamEvent, task.operand_streams.address)[number]


@helper
def earlier_task(task: Task, number: int) -> Task:
    return at(Task, at(Word, task.earlier.address)[number].value)


@compiled
def add_dependency(task: Task, earlier: Task) -> bool:
    added = _append(task.earlier, size_of(Word))
    if added:
        at(Word, added).value = address_of(earlier)
    return added != 0


@helper
def add_guard(task: Task, address: int, is_kept_for_stream: bool) -> bool:
    added = _append(task.guards, size_of(Guard))
    if added:
        guard = at(Guard, added)
        guard.address, guard.value, guard.is_kept_for_stream = (
            address,
            at(Word, address).value,
            is_kept_for_stream,
        )
    return added != 0


@helper
def add_operand_event(task: Task, place: StreamEvent) -> bool:
    """Add an event, yet to be recorded, on the stream of `place`."""
    added = _append(task.operand_streams, size_of(StreamEvent))
    if added:
        copy_struct(at(StreamEvent, added), place)
        at(StreamEvent, added).handle = 0
    return added != 0


@compiled
def add_operand_stream(task: Task, device: int, stream: int) -> bool:
    """The device must be open, and have streams."""
    for number in range(task.operand_streams.count):
        if operand_event(task, number).device == device and operand_event(task, number).stream == stream:
            return True
    place = local(StreamEvent)
    place.device, place.stream, place.capture = device, stream, 0
    return add_operand_event(task, place)


@compiled
def add_batch(task: Task, batch: Batch) -> bool:
    """Keep a copy of a validated batch, which must not depend on the Task's other blocks."""
    for number in range(batch.region_count):
        device = batch.regions[number].device
        if has_streams(device) and not add_operand_stream(task, device, 0):
            return False
    return extend(task.batch, batch)


@compiled
def has_its_memory(task: Task, is_on_stream: bool) -> bool:
    """Fail if the memory of an operand has been taken away, unless that cannot harm work on our stream."""
    for number in range(task.guards.count):
        guard = at(Guard, task.guards.address)[number]
        is_safe = is_on_stream and guard.is_kept_for_stream != 0
        if not is_safe and at(Word, guard.address).value != guard.value:
            return fail(EIO, "a tensor's storage was resized before the copy was complete; wait for it first")
    return True


@compiled
def note_failure(task: Task) -> None:
    """Make this thread's recorded failure that of the Task's group, unless another came first."""
    if not atomic_exchange(task.failures.is_claimed, 1):
        atomic_store(task.failures.code, report_into(task.failures.message, task.operation))


@helper
def publish_state(task: Task, state: int) -> None:
    """End the Task's WAITING. The state comes last, since Python may free the Task once it sees that."""
    libc.sem_post(task.started)
    atomic_store(task.state, state)


@compiled
def await_start(task: Task) -> bool:
    """Whether the Task has stopped WAITING. It waits for that, but only for a while."""
    if atomic_load(task.state) == WAITING and try_to_take(task.started):
        libc.sem_post(task.started)  # for the next thread that waits
        spin = local(Spin)
        start_spin(spin)
        while atomic_load(task.state) == WAITING:
            back_off(spin)
    return atomic_load(task.state) != WAITING


@compiled
def release_inputs(task: Task) -> None:
    """Free what a Task needs only until it has started."""
    for number in range(task.operand_streams.count):
        release_event(operand_event(task, number))
    for items in (task.operand_streams, task.earlier):
        libc.free(items.address)
        items.address = items.count = 0

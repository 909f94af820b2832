"""One queued operation: its validated blocks, what it must follow, and how it has fared.

A Task is a kind of policy: an entry point that is given one leaves its blocks there rather than copying them.
Python owns the Task and all the memory that its blocks name, and keeps them until the Task is over.
"""

from errno import ENOMEM

from ..core.errors import Message, fail
from ..device.contract import ExecutionPolicy
from ..device.events import StreamEvent, has_streams, release_event
from ..native import Atomic, Pointer, Struct, Text, Word, address_of, at, compiled, helper, libc, size_of
from ..transfer.batches import Batch, clear, extend

# The values of `Task.state`. Nothing watches a stream, so a Task stays ON_STREAM even after its work there
# is over; only its `end` event knows.
WAITING, ON_STREAM, FINISHED, BROKEN, CANCELLED = range(5)


class FailureRecord(Struct):
    """The first failure among Tasks that stand or fall together."""

    is_claimed: Atomic
    code: Atomic  # an errno, set once the message is complete
    message: Message


class _List(Struct):
    address: int
    count: int


class Task(ExecutionPolicy):
    operation: Text
    failures: Pointer[FailureRecord]
    state: Atomic
    started: libc.Semaphore  # posted when the Task stops WAITING
    next: int  # the address of the next Task in a worker's backlog
    batch: Batch
    operand_streams: _List  # of StreamEvents, which are recorded when the Task is submitted
    earlier: _List  # of the addresses of the Tasks that it depends on
    end: StreamEvent


@compiled
def initialise_task(task: Task, operation: Text, failures: FailureRecord) -> None:
    """The Task must be all zeros."""
    task.is_deferred, task.operation, task.failures = True, operation, failures


@helper
def as_task(deferred: ExecutionPolicy) -> Task:
    return at(Task, address_of(deferred))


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


@compiled
def add_operand_stream(task: Task, device: int, stream: int) -> bool:
    """The device must be open, and have streams."""
    for number in range(task.operand_streams.count):
        if operand_event(task, number).device == device and operand_event(task, number).stream == stream:
            return True
    added = _append(task.operand_streams, size_of(StreamEvent))
    if added:
        event = at(StreamEvent, added)
        event.device, event.stream, event.handle = device, stream, 0
    return added != 0


@compiled
def add_batch(task: Task, batch: Batch) -> bool:
    """Keep a copy of a validated batch, which must not depend on the Task's other blocks."""
    for number in range(batch.region_count):
        device = batch.regions[number].device
        if has_streams(device) and not add_operand_stream(task, device, 0):
            return False
    return extend(task.batch, batch)


@compiled
def release_inputs(task: Task) -> None:
    """Free what a Task needs only until it has started."""
    for number in range(task.operand_streams.count):
        release_event(operand_event(task, number))
    for items in (task.operand_streams, task.earlier):
        libc.free(items.address)
        items.address = items.count = 0
    clear(task.batch)


@compiled
def release_task(task: Task) -> None:
    """Free all that a Task points to, once nobody will ask about it again."""
    release_inputs(task)
    release_event(task.end)

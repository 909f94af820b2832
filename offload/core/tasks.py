"""One queued operation: its checked Transfers, what it must follow, and how it has fared.

A front end that is given a Task adds its Transfers to it, rather than executing them. Python owns the Task
and all that it points to, and keeps them until the Task has finished.
"""

from errno import ENOMEM

from ..native import Atomic, Struct, Text, Word, at, compiled, helper, libc, size_of
from .checks import check
from .dispatch import execute, wait_for_stream
from .errors import Message, fail
from .marks import Mark, drop_mark, has_streams
from .overlap import may_overlap
from .slots import open_device
from .transfer import Transfer, clone_into

# The values of `Task.state`. A Task on a stream stays there until somebody asks its mark.
WAITING, ON_STREAM, FINISHED, BROKEN, CANCELLED = range(5)


class FailureRecord(Struct):
    """The first failure among Tasks that stand or fall together."""

    is_claimed: Atomic
    code: Atomic  # an errno, set once the message is complete
    message: Message


class _List(Struct):
    address: int
    count: int


class Task(Struct):
    operation: Text
    failures: int  # the address of a FailureRecord
    state: Atomic
    gate: libc.Semaphore  # opens when the Task stops WAITING
    next: int  # in a worker's backlog
    transfers: _List
    batched: int  # as for `execute_all`
    operand_streams: _List  # of Marks
    earlier: _List  # of the addresses of the Tasks that it depends on
    end: Mark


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
def transfers_of(task: Task) -> Transfer:
    return at(Transfer, task.transfers.address)


@helper
def operand_marks(task: Task) -> Mark:
    return at(Mark, task.operand_streams.address)


@helper
def earlier_task(task: Task, number: int) -> Task:
    return at(Task, at(Word, task.earlier.address)[number].value)


@helper
def add_dependency(task: Task, earlier: int) -> bool:
    added = _append(task.earlier, size_of(Word))
    if added:
        at(Word, added).value = earlier
    return added != 0


@compiled
def add_stream(task: Task, device: int, stream: int) -> bool:
    """Note an operand's stream."""
    if not open_device(device):
        return False
    if not has_streams(device):
        return True
    for number in range(task.operand_streams.count):
        if operand_marks(task)[number].device == device and operand_marks(task)[number].stream == stream:
            return True
    added = _append(task.operand_streams, size_of(Mark))
    if added:
        mark = at(Mark, added)
        mark.device, mark.stream, mark.handle = device, stream, 0
    return added != 0


@compiled
def add_transfer(task: Task, transfer: Transfer) -> bool:
    """Check a normalised Transfer, and keep a copy. It must not depend on the Task's other ones."""
    added = _append(task.transfers, size_of(Transfer))
    if not added:
        return False
    kept = at(Transfer, added)
    clone_into(kept, transfer)
    kept.is_queued = True
    if not check(kept):
        return False
    if task.batched == task.transfers.count - 1 and not may_overlap(kept, kept.dst, kept, kept.src):
        task.batched += 1
    return add_stream(task, kept.dst.device, 0) and add_stream(task, kept.src.device, 0)


@compiled
def execute_or_add(task: int, transfer: Transfer, dst_stream: int, src_stream: int) -> bool:
    """Copy now, after the operands' streams; or, given a Task's address, leave that to the Task."""
    dst, src = transfer.dst.device, transfer.src.device
    if not task:
        return wait_for_stream(dst, dst_stream) and wait_for_stream(src, src_stream) and execute(transfer)
    return (
        add_transfer(at(Task, task), transfer)
        and add_stream(at(Task, task), dst, dst_stream)
        and add_stream(at(Task, task), src, src_stream)
    )


@compiled
def empty_task(task: Task) -> None:
    """Free what a Task needs only until it has started."""
    for number in range(task.operand_streams.count):
        drop_mark(operand_marks(task)[number])
    for items in (task.transfers, task.operand_streams, task.earlier):
        libc.free(items.address)
        items.address = items.count = 0

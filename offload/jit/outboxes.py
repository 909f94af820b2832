"""Gathering the small copies that a compiled loop queues one after another, to send them as one batch.

Submitting a Task takes Python and several driver calls, which cost far more than a small copy's bytes. So
after compiled code has queued a copy, Python opens an Outbox behind it (see `shipments`). The entries add the
next copies to that, until one does not fit and goes to Python, which first sends the Outbox.

The mutex is never held while Python runs.
"""

import os
from typing import Annotated

from ..device.contract import DECLINED, DONE, ExecutionPolicy
from ..device.device_table import entry_of
from ..device.events import has_streams
from ..dispatch.batching import collect, prepare
from ..dispatch.current_streams import find_libraries, library_count, read_current_stream
from ..dispatch.scheduler import Scheduler
from ..dispatch.tasks import Task
from ..dispatch.tasks import as_policy as policy_of_task
from ..dispatch.validation import resolve, validate
from ..entry.batches import execute_once
from ..entry.copying import BRIEF_BYTES
from ..native import (
    Object,
    Pointer,
    Struct,
    Word,
    address_of,
    at,
    compiled,
    copy_struct,
    helper,
    libc,
    local,
    size_of,
    static,
)
from ..native.meminfo import acquire, meminfo_for, release
from ..transfer.batches import Batch, add_with_regions, begin_batch, clear
from ..transfer.blocks import HOST, Block
from ..transfer.builder import BlockBuilder
from ..transfer.layouts import byte_count
from ..transfer.overlap import may_overlap_itself
from .values import Value

# The first batches are on their way while the loop gathers the next, so an Outbox should not be large.
MOST_COPIES, MOST_BYTES = 1024, 8 << 20
_MOST_OPEN = 16


class Sender(Struct):
    """Whose copies an Outbox takes."""

    source: int  # a Queue's Scheduler; or for OpenMP's tasks, what keeps the thread's list of them
    dst_device: int  # tasks have a queue for each direction
    src_device: int


class Outbox(Struct):
    sender: Sender
    event: int  # while it is open, a MemInfo of what stands for the Event of its copies
    batch: Batch  # as collected, with two Regions for each Block
    nbytes: int
    held_count: int
    held: Annotated[list[int], 2 * MOST_COPIES]  # the operands' MemInfos


class _Open(Struct):
    mutex: libc.Mutex
    count: int
    outboxes: Annotated[list[int], _MOST_OPEN]


_OPEN = static(_Open)
os.register_at_fork(after_in_child=lambda: libc.memset(_OPEN, 0, size_of(_Open)))


class _TasksKey(Word):
    """A pthread key, for the `Sender.source` of this thread's tasks. A pthread_t is soon reused."""


_TASKS_KEY = static(_TasksKey)
libc.pthread_key_create(_TASKS_KEY, 0)


def name_this_threads_tasks(source: int) -> None:
    libc.pthread_setspecific(_TASKS_KEY.value, source)


class Gatherer(ExecutionPolicy):
    """The policy that has an entry point leave its Block in the sender's Outbox."""

    sender: Sender
    dst: Pointer[Value]
    src: Pointer[Value]
    follows_operands: bool
    wants_event: bool
    is_gathered: bool
    event: int  # if it is wanted, a new reference


@helper
def as_policy(gatherer: Gatherer) -> ExecutionPolicy:
    return at(ExecutionPolicy, address_of(gatherer))


@helper
def _follows_only_default_stream(block: Block) -> bool:
    """The thread that sends the Outbox cannot know this one's current streams."""
    gpu, stream = block.dst.region.accessor, local(Word)
    if library_count() and not (has_streams(gpu) and block.src.region.device in (HOST, gpu)):
        return False
    for library in range(library_count()):
        if not read_current_stream(stream, library, entry_of(gpu).ordinal) or stream.value:
            return False
    return True


@helper
def _can_wait(gatherer: Gatherer, builder: BlockBuilder) -> bool:
    """Whether the Block is small, and as safe to submit later as now."""
    block = builder.block
    if byte_count(block.layout) > BRIEF_BYTES or not (find_libraries() and resolve(builder)):
        return False
    return not may_overlap_itself(block) and (
        not gatherer.follows_operands or _follows_only_default_stream(block)
    )


@helper
def _hold(outbox: Outbox, meminfo: int) -> None:
    count = outbox.held_count
    if (
        meminfo
        and not (count > 0 and outbox.held[count - 1] == meminfo)
        and not (count > 1 and outbox.held[count - 2] == meminfo)
    ):
        acquire(meminfo)
        outbox.held[count], outbox.held_count = meminfo, count + 1


@helper
def _add(outbox: Outbox, gatherer: Gatherer, builder: BlockBuilder) -> bool:
    batch = outbox.batch
    if batch.count == MOST_COPIES or outbox.nbytes >= MOST_BYTES:
        return False
    if not collect(batch, builder, batch.count):
        batch.region_count = 2 * batch.count
        return False
    outbox.nbytes += byte_count(builder.layout)
    _hold(outbox, gatherer.dst.meminfo)
    _hold(outbox, gatherer.src.meminfo)
    if gatherer.wants_event:
        acquire(outbox.event)
        gatherer.event = outbox.event
    return True


@helper
def _are_addresses_known(outbox: Outbox, builder: BlockBuilder) -> bool:
    """Whether each side that is a bare address lies in the same allocation as the last copy's."""
    batch = outbox.batch
    for side in range(2):
        region = builder.regions[side]
        if region.is_bare:
            if not batch.count:
                return False
            last = batch.regions[2 * (batch.count - 1) + side]
            known, span = last.allocation, region.span
            if not (known.first <= span.first and span.last <= known.last and region.device == last.device):
                return False
            copy_struct(region.allocation, known)
    return True


@helper
def _offer(gatherer: Gatherer, builder: BlockBuilder, is_validated: bool) -> bool:
    """Add the Block to the sender's Outbox if it can. False asks for it to be validated first."""
    is_answered = True
    libc.pthread_mutex_lock(_OPEN.mutex)
    for number in range(_OPEN.count):
        outbox = at(Outbox, _OPEN.outboxes[number])
        if libc.memcmp(outbox.sender, gatherer.sender, size_of(Sender)) == 0:
            is_answered = is_validated or _are_addresses_known(outbox, builder)
            gatherer.is_gathered = is_answered and _add(outbox, gatherer, builder)
            break
    libc.pthread_mutex_unlock(_OPEN.mutex)
    return is_answered


@compiled
def _gather(gatherer: Gatherer, builder: BlockBuilder) -> bool:
    """Every copy is validated when it is sent, but a bad address must be refused by its own call."""
    if _can_wait(gatherer, builder):
        for side in range(2):
            builder.regions[side].allocation.first, builder.regions[side].allocation.last = 0, -1
        if not _offer(gatherer, builder, False) and validate(builder.regions[0], 2):
            _offer(gatherer, builder, True)
    return True


@helper
def _can_be_held(operand: Value) -> bool:
    return operand.is_bare != 0 or (operand.meminfo != 0 and operand.stream == 0)


@helper
def _begin(gatherer: Gatherer, dst: Value, src: Value) -> bool:
    gatherer.divert, gatherer.dst, gatherer.src = address_of(_gather), dst, src
    gatherer.is_gathered, gatherer.event = False, 0
    return _OPEN.count != 0 and _can_be_held(dst) and _can_be_held(src)


@helper
def begin_for_queue(gatherer: Gatherer, scheduler: int, dst: Value, src: Value) -> bool:
    """False means that there is no point in trying."""
    gatherer.sender.source, gatherer.sender.dst_device, gatherer.sender.src_device = scheduler, 0, 0
    gatherer.device, gatherer.wants_event = at(Scheduler, scheduler).device, True
    gatherer.follows_operands = at(Scheduler, scheduler).follows_operands
    return _begin(gatherer, dst, src)


@helper
def begin_for_tasks(gatherer: Gatherer, dst_device: int, src_device: int, dst: Value, src: Value) -> bool:
    gatherer.sender.source = libc.pthread_getspecific(_TASKS_KEY.value)
    gatherer.sender.dst_device, gatherer.sender.src_device = dst_device, src_device
    gatherer.follows_operands, gatherer.wants_event = True, False
    return _begin(gatherer, dst, src)


@helper
def outcome_of(gatherer: Gatherer, result: Word) -> int:
    """An entry's. If the entry point has refused its arguments, Python gets to say why."""
    result.value = gatherer.event
    return DONE if gatherer.is_gathered else DECLINED


@compiled
def open_outbox(outbox: Outbox, event: Object) -> None:
    """It stays closed if too many are open. The caller holds the GIL."""
    outbox.event = meminfo_for(event) if _OPEN.count < _MOST_OPEN else 0
    if outbox.event:
        libc.pthread_mutex_lock(_OPEN.mutex)
        _OPEN.outboxes[_OPEN.count] = address_of(outbox)
        _OPEN.count += 1
        libc.pthread_mutex_unlock(_OPEN.mutex)


@compiled
def close_outbox(outbox: Outbox) -> None:
    """It may be closed already. The caller holds the GIL."""
    libc.pthread_mutex_lock(_OPEN.mutex)
    for number in range(_OPEN.count):
        if _OPEN.outboxes[number] == address_of(outbox):
            _OPEN.count -= 1
            _OPEN.outboxes[number] = _OPEN.outboxes[_OPEN.count]
            break
    event, outbox.event = outbox.event, 0
    libc.pthread_mutex_unlock(_OPEN.mutex)
    if event:
        release(event)


@compiled
def empty_outbox(outbox: Outbox) -> None:
    """Let go of all that a closed one holds."""
    clear(outbox.batch)
    while outbox.held_count:
        outbox.held_count -= 1
        release(outbox.held[outbox.held_count])


@compiled
def load_task(task: Task, outbox: Outbox, start: int, stop: int) -> bool:
    """Make these copies of a closed Outbox the Task's. It fails if their order matters, or one is bad."""
    batch, is_well = local(Batch), True
    begin_batch(batch)
    for number in range(start, stop):
        is_well = is_well and add_with_regions(batch, outbox.batch.blocks[number])
    task.ignores_current_streams = True
    is_well = is_well and prepare(batch, "copy") and execute_once(batch, policy_of_task(task))
    clear(batch)
    return is_well

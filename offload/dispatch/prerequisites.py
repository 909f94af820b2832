"""What a Task follows: the events of its operands' streams and of other libraries, and earlier Tasks.

In a graph capture, events are edges of the graph. One that was recorded in a capture means nothing outside
it, and a captured stream may wait for no other kind: that would spoil the capture.
"""

from errno import EINVAL

from ..core.errors import fail
from ..device.contract import DONE
from ..device.events import StreamEvent, find_capture, query_event, record_event, stream_wait_event
from ..native import address_of, atomic_load, compiled, copy_struct, helper, local
from .ordering import follow_current_streams
from .tasks import FINISHED, ON_STREAM, Task, add_operand_event, as_policy, earlier_task, operand_event


@helper
def event_before(task: Task, number: int) -> StreamEvent:
    """The events that a Task follows: those of its operands' streams, and then the ends of earlier Tasks."""
    operands = task.operand_streams.count
    return operand_event(task, number) if number < operands else earlier_task(task, number - operands).end


@helper
def count_events_before(task: Task) -> int:
    return task.operand_streams.count + task.earlier.count


@helper
def make_stream_follow(task: Task) -> bool:
    """Make the Task's stream wait for those of its events that it can."""
    for number in range(count_events_before(task)):
        if not stream_wait_event(task.end, event_before(task, number)):
            return False
    return True


@compiled
def query_events_before(task: Task, may_wait: bool) -> int:
    for number in range(count_events_before(task)):
        outcome = query_event(event_before(task, number), may_wait)
        if outcome != DONE:
            return outcome
    return DONE


@helper
def find_blocker(task: Task) -> int:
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


@compiled
def add_foreign_event(task: Task, handle: int, device: int, relay_stream: int) -> bool:
    """Follow another library's event as it is now, though its owner may record it again or destroy it.

    A stream of ours waits for it, and gets an event of ours. That is also the one safe way to learn whether
    the event belongs to a capture: the stream then joins that.
    """
    foreign, relayed = local(StreamEvent), local(StreamEvent)
    foreign.handle, foreign.capture = handle, 0
    relayed.device, relayed.stream, relayed.capture = device, relay_stream, 0
    return (
        stream_wait_event(relayed, foreign)
        and find_capture(relayed)
        and add_operand_event(task, relayed)
        and record_event(operand_event(task, task.operand_streams.count - 1))
    )


@helper
def _refuse_capture(event: StreamEvent) -> bool:
    template = (
        "it would have to follow stream %#lx, which is being captured in a graph; "
        "to record it, give the queue that stream"
    )
    return fail(EINVAL, template, event.stream)


@compiled
def settle_capture(task: Task, is_callers_stream: bool) -> bool:
    """Find the capture that the Task belongs to: its stream's, or one that a dependency makes that join."""
    if is_callers_stream and not find_capture(task.end):
        return False
    now = local(StreamEvent)
    for number in range(count_events_before(task)):
        event = event_before(task, number)
        if event.capture not in (0, task.end.capture):
            copy_struct(now, event)
            if not find_capture(now):
                return False
            if now.capture == event.capture:  # otherwise that capture is over
                if task.end.capture or not is_callers_stream:
                    return _refuse_capture(event)
                task.end.capture = event.capture
    return True


@compiled
def record_operand_events(task: Task, has_stream: bool) -> bool:
    """The Task follows the work that its operands' streams have now, and not what they are given later."""
    if not (
        task.ignores_current_streams
        or follow_current_streams(task.batch, as_policy(task), local(StreamEvent))
    ):
        return False
    for number in range(task.operand_streams.count):
        event = operand_event(task, number)
        if event.handle or (
            has_stream and event.device == task.end.device and event.stream == task.end.stream
        ):
            continue
        if not find_capture(event):
            return False
        if event.capture not in (0, task.end.capture):
            return _refuse_capture(event)
        if not record_event(event):
            return False
    return True

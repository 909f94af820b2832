"""`stream=`: starting one operation on a caller's stream, as a Queue there would, but with less to keep."""

import os
from typing import Any

from ..core.errors import last_exception
from ..device import registry
from ..device.contract import DONE, ELSEWHERE, UNANSWERED
from ..device.device_table import entry_of, require_open
from ..device.events import has_streams
from ..device.registry import Target
from ..dispatch.tasks import BROKEN
from ..interop.destinations import temporary_error
from ..interop.storages import is_pooled_stream, protect, tensors_among, torch_stream
from ..interop.streams import stream_handle
from ..native import Word, builtin, call, local
from .detached import REFUSED, WATCHER, DetachedTask, failure_of, initialise, submit_detached
from .spare_streams import OwnStream

_shadows: dict[int, OwnStream] = {}  # by device; see `Scheduler.shadow_stream`
os.register_at_fork(after_in_child=_shadows.clear)


def place_of_stream(operation: str, stream: Any, device: int | None) -> tuple[Target, int]:
    """The GPU that a stream belongs to, and its handle."""
    handle = stream_handle(operation, stream)
    target = registry.target(device)
    if device is None and not target.streams:
        target = next((each for each in registry.targets() if each.streams), target)
    if not target.streams:
        raise ValueError(f"{operation}: device {target.number} is not a GPU, so it has no streams")
    ordinal = target.streams.stream_owner(handle)
    if ordinal == UNANSWERED:
        raise last_exception(operation)
    if ordinal == ELSEWHERE:  # every GPU has these handles, but PyTorch's object knows its own
        ordinal = getattr(stream, "device_index", target.ordinal)
    if device is not None and ordinal != target.ordinal:
        raise ValueError(
            f"{operation}: the stream belongs to device {registry.gpu_number(ordinal)}, not to {device}"
        )
    return registry.target(registry.gpu_number(ordinal)), handle


@builtin
def _find_gpu(task: DetachedTask, stream: int) -> int:
    """The quick form of `place_of_stream`, which asks an operand's GPU. It is negative if it cannot tell.

    A handle that every GPU has is taken as that GPU's.
    """
    owner = local(Word)
    for number in range(task.batch.region_count):
        device = task.batch.regions[number].device
        if has_streams(device):
            if call(entry_of(device).operations.streams.find_owner, owner, stream) != DONE:
                return UNANSWERED
            return device if owner.value == ELSEWHERE else owner.value
    return ELSEWHERE


def _prepare(device: int) -> OwnStream:
    target = registry.target(device)
    assert target.streams
    require_open(device)
    target.streams.prepare_for_queues(target.ordinal)
    return _shadows.setdefault(device, OwnStream(target))


def new_task(operation: bytes) -> DetachedTask:
    """The policy for an entry point, which fills it in."""
    task = DetachedTask()
    initialise(task, operation)
    return task


def start(
    operation: str, stream: Any, task: DetachedTask, is_lost: bool, operands: tuple[object, ...]
) -> None:
    """`is_lost` says that the destination is a temporary."""
    handle = stream_handle(operation, stream)
    device = _find_gpu(task, handle)
    if device < 0:
        device = place_of_stream(operation, stream, None)[0].number
    if is_lost:
        raise temporary_error(operation)
    shadow, shadow_handle, storages = _shadows.get(device) or _prepare(device), 0, None
    if tensors := tensors_among(operands):
        shadow_handle = 0 if is_pooled_stream(stream, device) else shadow.handle()
        storages = protect(
            task, tensors, device, torch_stream(shadow_handle, device) if shadow_handle else stream
        )
    try:
        state = submit_detached(task, device, handle, shadow_handle, (task, operands, storages, stream))
    finally:
        if not WATCHER.is_watched:
            WATCHER.watch()
    if state == REFUSED:
        raise last_exception(operation)
    if state >= BROKEN:
        raise failure_of(task).tell()

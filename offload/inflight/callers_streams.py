"""`stream=`: starting one operation on a caller's stream, as a Queue there would, but with less to keep."""

import functools
import os
from typing import Annotated, Any, NoReturn

from ..core.errors import last_exception
from ..device import registry
from ..device.contract import DONE, ELSEWHERE, UNANSWERED
from ..device.device_table import entry_of, require_open
from ..device.events import has_streams
from ..device.registry import MAX_DEVICES, DeviceLike, Target
from ..dispatch.tasks import BROKEN
from ..interop.destinations import temporary_error
from ..interop.storages import has_tensors, has_tensors_on, is_pooled_stream, protect, torch_stream
from ..interop.streams import stream_handle
from ..native import Object, Struct, call, compiled, helper, libc, size_of, static, with_gil
from ..native.cpython import (
    Py_BuildValue,
    Py_DecRef,
    PyObject_CallFunction,
    PyTuple_GetItem,
    PyTuple_Pack,
    consume_int,
    tuple_int,
)
from .detached import REFUSED, DetachedTask, as_plain_task, failure_of, submit_detached
from .spare_streams import OwnStream


class _Prepared(Struct):
    by_device: Annotated[list[int], MAX_DEVICES]


_PREPARED = static(_Prepared)


def place_of_stream(operation: str, stream: Any, device: DeviceLike) -> tuple[Target, int]:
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


def _prepare(operation: str, stream: Any, device: int) -> int:
    """Find the stream's GPU if `device` is negative, and get it ready."""
    target = registry.target(device) if device >= 0 else place_of_stream(operation, stream, None)[0]
    assert target.streams
    require_open(target.number)
    target.streams.prepare_for_queues(target.ordinal)
    _PREPARED.by_device[target.number] = True
    return target.number


@functools.cache
def _shadow_for(device: int) -> tuple[int, Any, OwnStream]:
    """A `Scheduler.shadow_stream`: its handle, PyTorch's object for it, and what keeps it."""
    stream = OwnStream(registry.target(device))
    return stream.handle(), torch_stream(stream.handle(), device), stream


def _raise_failure(operation: str, task: DetachedTask, state: int) -> NoReturn:
    raise last_exception(operation) if state == REFUSED else failure_of(task).tell()


class _Functions(Struct):
    """The addresses of those Python functions. Compiled code calls them so that their exceptions pass on."""

    prepare: int
    shadow_for: int
    raise_failure: int


_FUNCTIONS = static(_Functions)
_FUNCTIONS.prepare, _FUNCTIONS.shadow_for, _FUNCTIONS.raise_failure = map(
    id, (_prepare, _shadow_for, _raise_failure)
)


def _after_fork() -> None:
    libc.memset(_PREPARED, 0, size_of(_Prepared))
    _shadow_for.cache_clear()


os.register_at_fork(after_in_child=_after_fork)


@helper
def _gpu_by_operands(task: DetachedTask, handle: int) -> int:
    """The quick form of `place_of_stream`, which asks an operand's GPU. It is negative if it cannot tell.

    A handle that every GPU has is taken as that GPU's.
    """
    for number in range(task.batch.region_count):
        device = task.batch.regions[number].device
        if has_streams(device):
            if call(entry_of(device).operations.streams.identify, task.identity, handle) != DONE:
                return UNANSWERED
            return device if task.identity.ordinal == ELSEWHERE else task.identity.ordinal
    return ELSEWHERE


@helper
def _place(task: DetachedTask, stream: Object, handle: int) -> bool:
    """Fill in the Task's scheduler. False means that an exception is set."""
    device = _gpu_by_operands(task, handle)
    if device < 0 or not _PREPARED.by_device[device]:
        device = consume_int(PyObject_CallFunction(_FUNCTIONS.prepare, "sOL", task.operation, stream, device))
    task.scheduler.device, task.scheduler.stream = device, handle
    task.scheduler.has_stream = task.scheduler.is_callers_stream = True
    return device >= 0


@helper
def _protect_tensors(task: DetachedTask, stream: Object, operands: Object) -> Object:
    """PyTorch may be told of the caller's stream only if that lasts for ever. Otherwise ours follows it."""
    device = task.scheduler.device
    if is_pooled_stream(stream, device):
        return protect(as_plain_task(task), operands, device, stream)
    if not has_tensors_on(operands, device):
        return protect(as_plain_task(task), operands, device, 0)
    shadow = PyObject_CallFunction(_FUNCTIONS.shadow_for, "L", device)
    if not shadow:
        return 0
    task.scheduler.shadow_stream = tuple_int(shadow, 0)
    storages = protect(as_plain_task(task), operands, device, PyTuple_GetItem(shadow, 1))
    Py_DecRef(shadow)
    return storages


@compiled
def start_task(task: DetachedTask, stream: Object, handle: int, operands: Object) -> Object:
    """Submit a Task that has been filled in. `operands` is a tuple. Returns None, or raises."""
    if not _place(task, stream, handle):
        return 0
    if has_tensors(operands):
        held = Py_BuildValue("OON", operands, stream, _protect_tensors(task, stream, operands))
    else:
        held = PyTuple_Pack(2, operands, stream)
    if not held:
        return 0
    state = submit_detached(task, held)
    if state == REFUSED or state >= BROKEN:
        result = PyObject_CallFunction(
            _FUNCTIONS.raise_failure, "sOL", task.operation, task.python_object, state
        )
    else:
        result = Py_BuildValue("")
    Py_DecRef(held)
    return result


_start_task = with_gil(start_task)


def start(stream: Any, task: DetachedTask, is_lost: bool, operands: tuple[object, ...]) -> None:
    """For a `new_task` that an entry point has filled in. `is_lost` says that dst is a temporary."""
    operation = task.operation.decode()
    handle = stream_handle(operation, stream)
    if is_lost:
        raise temporary_error(operation)
    _start_task(task, stream, handle, operands)

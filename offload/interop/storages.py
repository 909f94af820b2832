"""Holding PyTorch's memory for work that outlives a call.

Holding the tensor is not enough. `t.data = other` gives it another storage and frees the old one, so we hold
the storage. `storage.resize_(0)`, as FSDP does, frees the memory even so. Against that there are two
defences: the caching allocator is told of our stream, and Guards let a Task see that its memory has gone.
"""

import functools
import sys
from typing import Any

from ..dispatch.tasks import Task, add_guard
from ..native import Object, Struct, at, compiled, helper, static
from ..native.cpython import (
    Py_DecRef,
    PyErr_NoMemory,
    PyErr_Occurred,
    PyList_Append,
    PyList_New,
    PyObject,
    PyObject_CallMethodObjArgs,
    PyTuple_GetItem,
    PyTuple_Size,
    consume_int,
    int_attribute,
    store_names,
)
from .operand import TensorOperand
from .tensor_fields import FIELDS, StorageImpl, storage_of
from .tensors import TORCH, is_plain_tensor

_DATA, _NBYTES = StorageImpl.data.offset, StorageImpl.nbytes.offset  # type: ignore[attr-defined]
_OWNER = TensorOperand._fields.index("owner")
_LOWEST_HANDLE = 1 << 16


class _Objects(Struct):
    """The addresses of a class, and of the names of attributes."""

    tensor_operand: int
    untyped_storage: int
    get_device: int
    record_stream: int
    device_index: int
    stream_id: int


_OBJECTS = static(_Objects)
_OBJECTS.tensor_operand = id(TensorOperand)
store_names(_OBJECTS, "untyped_storage", "get_device", "record_stream", "device_index", "stream_id")


class HeldStorage:
    """A tensor's storage, and where its memory is now."""

    def __init__(self, tensor: Any) -> None:
        self._storage = tensor.untyped_storage()
        self._place = self._storage.data_ptr(), self._storage.nbytes()

    def has_moved(self) -> bool:
        return (self._storage.data_ptr(), self._storage.nbytes()) != self._place


def hold(described: object) -> HeldStorage | None:
    return HeldStorage(described.owner) if type(described) is TensorOperand else None


@functools.cache
def torch_stream(handle: int, ordinal: int) -> Any:
    return sys.modules["torch"].cuda.ExternalStream(handle, ordinal)


@helper
def is_pooled_stream(stream: Object, ordinal: int) -> bool:
    """Whether it is one of PyTorch's own streams on that GPU, which are never destroyed.

    PyTorch numbers those, whereas the number of anybody else's stream is its handle.
    """
    return (
        at(PyObject, stream).type == TORCH.stream_class
        and int_attribute(stream, _OBJECTS.device_index) == ordinal
        and int_attribute(stream, _OBJECTS.stream_id) < _LOWEST_HANDLE
    )


@helper
def _tensor_in(operands: Object, number: int) -> Object:
    """An operand may be described or not. It gives 0 for one that is no tensor."""
    operand = PyTuple_GetItem(operands, number)
    if at(PyObject, operand).type == _OBJECTS.tensor_operand:
        return PyTuple_GetItem(operand, _OWNER)
    return operand if is_plain_tensor(operand) else 0


@compiled
def has_tensors(operands: Object) -> bool:
    """For a tuple."""
    for number in range(PyTuple_Size(operands)):
        if _tensor_in(operands, number):
            return True
    return False


@helper
def _is_on(tensor: Object, device: int) -> bool:
    """For a GPU, whose ordinal is its number."""
    return consume_int(PyObject_CallMethodObjArgs(tensor, _OBJECTS.get_device, 0)) == device


@compiled
def has_tensors_on(operands: Object, device: int) -> bool:
    """Ask this before `torch_stream`, which starts CUDA in PyTorch, and fails in a build without it."""
    for number in range(PyTuple_Size(operands)):
        tensor = _tensor_in(operands, number)
        if tensor and _is_on(tensor, device):
            return True
    return False


@helper
def _protect_tensor(task: Task, tensor: Object, device: int, stream: Object) -> bool:
    is_recorded = stream != 0 and _is_on(tensor, device)
    if is_recorded:
        Py_DecRef(PyObject_CallMethodObjArgs(tensor, _OBJECTS.record_stream, stream, 0))
    if FIELDS.impl_word and not (
        add_guard(task, storage_of(tensor) + _DATA, is_recorded)
        and add_guard(task, storage_of(tensor) + _NBYTES, is_recorded)
    ):
        PyErr_NoMemory()
    return PyErr_Occurred() == 0


@compiled
def protect(task: Task, operands: Object, device: int, stream: Object = 0) -> Object:
    """Returns the storages of the tensors in a tuple. The caller must hold them until the Task is concluded.

    `stream` is PyTorch's object for one on `device` that follows the Task's work there. The allocator uses
    its handle when the memory is freed, so the stream must never be destroyed.
    """
    storages, latest = PyList_New(0), 0
    for number in range(PyTuple_Size(operands) if storages else 0):
        tensor = _tensor_in(operands, number)
        if tensor and not (
            FIELDS.impl_word and storage_of(tensor) == latest
        ):  # views of one tensor come in runs
            latest = FIELDS.impl_word and storage_of(tensor)
            storage = PyObject_CallMethodObjArgs(tensor, _OBJECTS.untyped_storage, 0)
            is_held = storage != 0 and PyList_Append(storages, storage) == 0
            Py_DecRef(storage)
            if not (is_held and _protect_tensor(task, tensor, device, stream)):
                Py_DecRef(storages)
                return 0
    return storages

"""Reading CuPy's and numba's GPU arrays from compiled code. `readers` takes over whenever this declines one.

Nothing here runs Python code, where Ctrl-C could be raised and then cleared like a missing attribute.
"""

from ..device.device_table import DEVICE_TABLE, entry_of
from ..device.events import is_open_gpu
from ..native import Object, Struct, at, call, compiled, helper, static
from ..native.cpython import (
    Py_DecRef,
    PyDict_GetItem,
    PyErr_Clear,
    PyErr_Occurred,
    PyNumber_Long,
    PyObject,
    PyObject_GenericGetDict,
    PyObject_GetAttr,
    PyTuple_Size,
    consume_int,
    int_attribute,
    is_int,
    is_none,
    is_tuple,
    store_names,
    tuple_int,
)
from ..transfer.layouts import MAX_RANK
from ..transfer.views import View


class _Classes(Struct):
    """Their addresses, which are 0 until `readers` has met them."""

    cupy: int
    numba: int


class _Attributes(Struct):
    """The addresses of their names."""

    shape: int
    strides: int
    dtype: int
    # CuPy's.
    base: int
    data: int
    ptr: int
    device_id: int
    # numba's.
    stream: int
    gpu_data: int
    device_pointer: int
    device_ctypes_pointer: int
    value: int


ARRAY_CLASSES, _NAMES = static(_Classes), static(_Attributes)
store_names(_NAMES, *_Attributes.__annotations__)


@helper
def is_cupy_array(array: Object) -> bool:
    return at(PyObject, array).type == ARRAY_CLASSES.cupy


@helper
def is_cuda_array(array: Object) -> bool:
    return is_cupy_array(array) or at(PyObject, array).type == ARRAY_CLASSES.numba


@helper
def is_cupy_view(array: Object) -> bool:
    base = PyObject_GetAttr(array, _NAMES.base)
    Py_DecRef(base)
    return not is_none(base)


@helper
def _read_axes(values: list[int], array: Object, name: Object) -> int:
    """Returns the rank, or -1."""
    listed = PyObject_GetAttr(array, name)
    rank = PyTuple_Size(listed) if listed and is_tuple(listed) and PyTuple_Size(listed) <= MAX_RANK else -1
    for axis in range(rank):
        values[axis] = tuple_int(listed, axis)
    Py_DecRef(listed)
    return rank


@helper
def _locate_cupy_array(view: View, array: Object) -> None:
    memory = PyObject_GetAttr(array, _NAMES.data)
    if memory:
        view.address = int_attribute(memory, _NAMES.ptr)
        view.device = int_attribute(memory, _NAMES.device_id)
        Py_DecRef(memory)


@helper
def _stored_attribute(instance: Object, name: Object) -> Object:
    """What is in the instance's own dictionary, which keeps it alive; or 0."""
    attributes = instance and PyObject_GenericGetDict(instance, 0)
    found = attributes and PyDict_GetItem(attributes, name)
    Py_DecRef(attributes)
    return found


@helper
def _locate_numba_array(view: View, array: Object) -> None:
    """Its memory has the address under one of two names, by who owns it. Only the driver knows the GPU."""
    stream, memory = _stored_attribute(array, _NAMES.stream), _stored_attribute(array, _NAMES.gpu_data)
    if not (stream and is_int(stream) and int_attribute(array, _NAMES.stream) == 0):
        return
    handle = _stored_attribute(memory, _NAMES.device_pointer)
    word = _stored_attribute(memory, _NAMES.device_ctypes_pointer)
    if not (handle or word):
        return
    view.address = consume_int(PyNumber_Long(handle)) if handle else int_attribute(word, _NAMES.value)
    for gpu in range(DEVICE_TABLE.highest_open + 1):
        if is_open_gpu(gpu) and entry_of(gpu).operations.memory.find_owner:
            view.device = call(entry_of(gpu).operations.memory.find_owner, view.address)
            return


@compiled
def read_cuda_array_quickly(view: View, array: Object) -> int:
    """The address of its dtype object, or 0 to decline. It leaves the item size to the caller."""
    view.device = -1  # GPUs come first among the devices, so their ordinals are their numbers
    if is_cupy_array(array):
        _locate_cupy_array(view, array)
    else:
        _locate_numba_array(view, array)
    view.stream, view.is_writable, view.is_bare = 0, True, False
    view.rank = _read_axes(view.shape, array, _NAMES.shape)
    has_strides = view.rank >= 0 and _read_axes(view.strides, array, _NAMES.strides) == view.rank
    dtype = PyObject_GetAttr(array, _NAMES.dtype)
    Py_DecRef(dtype)  # the array keeps it alive
    if PyErr_Occurred():
        PyErr_Clear()
        return 0
    return dtype if has_strides and view.device >= 0 and is_open_gpu(view.device) else 0

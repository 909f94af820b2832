"""Reading a CuPy array from compiled code. `readers.read_cupy` takes over whenever this declines one."""

from ..device.events import is_open_gpu
from ..native import Object, Struct, at, compiled, helper, static
from ..native.cpython import (
    Py_DecRef,
    PyErr_Clear,
    PyErr_Occurred,
    PyObject,
    PyObject_GetAttr,
    PyTuple_Size,
    int_attribute,
    is_none,
    is_tuple,
    store_names,
    tuple_int,
)
from ..transfer.layouts import MAX_RANK
from ..transfer.views import View


class _Cupy(Struct):
    """The addresses of Python objects."""

    array_class: int  # 0 until `readers` has met it
    data: int
    ptr: int
    device_id: int
    shape: int
    strides: int
    dtype: int
    base: int


CUPY = static(_Cupy)
store_names(CUPY, "data", "ptr", "device_id", "shape", "strides", "dtype", "base")


@helper
def is_cupy_array(array: Object) -> bool:
    return at(PyObject, array).type == CUPY.array_class


@helper
def is_cupy_view(array: Object) -> bool:
    base = PyObject_GetAttr(array, CUPY.base)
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


@compiled
def read_cupy_quickly(view: View, array: Object) -> int:
    """The address of its dtype object, or 0 to decline. It leaves the item size to the caller."""
    memory = PyObject_GetAttr(array, CUPY.data)
    if memory:
        view.address = int_attribute(memory, CUPY.ptr)
        view.device = int_attribute(memory, CUPY.device_id)  # GPUs come first, so that is also its number
        Py_DecRef(memory)
    view.stream, view.is_writable, view.is_bare = 0, True, False
    view.rank = _read_axes(view.shape, array, CUPY.shape)
    has_strides = view.rank >= 0 and _read_axes(view.strides, array, CUPY.strides) == view.rank
    dtype = PyObject_GetAttr(array, CUPY.dtype)
    Py_DecRef(dtype)  # the array keeps it alive
    if PyErr_Occurred():
        PyErr_Clear()
        return 0
    return dtype if has_strides and view.device >= 0 and is_open_gpu(view.device) else 0

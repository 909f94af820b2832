"""Other views of an Operand's memory, by NumPy's rules."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..native import Object, Struct, Word, at, builtin, helper, local, static
from ..native.cpython import (
    Py_BuildValue,
    PyErr_Format,
    PyErr_Occurred,
    PyNumber_AsSsize_t,
    PyObject,
    PySlice_AdjustIndices,
    PySlice_Unpack,
    PyTuple_GetItem,
    PyTuple_Size,
    int_tuple,
    is_instance,
    is_int,
    is_none,
)
from ..transfer.layouts import MAX_RANK
from ..transfer.views import View
from .dtypes import ForeignType, ItemType
from .operand import Operand, as_ndarray
from .views import SHAPE_FIELD, read_view

_ORIGIN = 1 << 12  # an empty array may have no address, and then NumPy would allocate one


def rearranged(
    whole: Operand, change: Callable[[np.ndarray[Any, Any]], Any], dtype: ItemType | None = None
) -> Operand:
    """The view that `change` makes of a NumPy array with this layout. It must not read or copy that."""
    stand_in = as_ndarray(whole._replace(address=_ORIGIN), storage_type(whole.dtype))
    view = change(stand_in)
    return whole._replace(
        address=whole.address + view.ctypes.data - stand_in.ctypes.data,
        shape=view.shape,
        strides=view.strides,
        itemsize=view.itemsize,
        dtype=view.dtype if dtype is None else dtype,
    )


def storage_type(dtype: ItemType) -> np.dtype[Any]:
    """One of NumPy's, with the same size."""
    return np.dtype(f"V{dtype.itemsize}") if isinstance(dtype, ForeignType) else dtype


class _Objects(Struct):
    """The addresses of Python objects."""

    ellipsis: int
    slice_class: int
    bool_class: int
    numpy_integer: int
    index_error: int
    type_error: int


_OBJECTS = static(_Objects)
_OBJECTS.ellipsis, _OBJECTS.slice_class, _OBJECTS.bool_class = id(...), id(slice), id(bool)
_OBJECTS.numpy_integer, _OBJECTS.index_error = id(np.integer), id(IndexError)
_OBJECTS.type_error = id(TypeError)


@helper
def _add_axis(part: View, length: int, stride: int) -> bool:
    if part.rank == MAX_RANK:
        return PyErr_Format(_OBJECTS.index_error, "an array has at most %ld axes", MAX_RANK) != 0
    part.shape[part.rank], part.strides[part.rank] = length, stride
    part.rank += 1
    return True


@helper
def _take(part: View, index: Object, length: int, stride: int) -> bool:
    """Apply a slice or an integer to one axis. False means that Python's exception is set."""
    if at(PyObject, index).type == _OBJECTS.slice_class:
        start, stop, step = local(Word), local(Word), local(Word)
        if PySlice_Unpack(index, start, stop, step) < 0:
            return False
        count = PySlice_AdjustIndices(length, start, stop, step.value)
        part.address += start.value * stride if count else 0
        return _add_axis(part, count, stride * step.value if count > 1 else stride)
    is_integer = is_int(index) or is_instance(index, _OBJECTS.numpy_integer)
    if not is_integer or at(PyObject, index).type == _OBJECTS.bool_class:
        advice = "a DeviceArray takes integers, slices, ... and None, not %R; see `copy_indexed`"
        return PyErr_Format(_OBJECTS.type_error, advice, index) != 0
    position = PyNumber_AsSsize_t(index, 0)
    if not -length <= position < length:
        refusal = "index %S is out of bounds for an axis of length %ld"
        return PyErr_Format(_OBJECTS.index_error, refusal, index, length) != 0
    part.address += (position + length if position < 0 else position) * stride
    return PyErr_Occurred() == 0


@builtin
def _select(operand: Object, indices: Object) -> Object:
    """The address, shape and strides of the part that a tuple of indices picks."""
    whole, part, count = local(View), local(View), PyTuple_Size(indices)
    read_view(whole, operand)
    unnamed, ellipses = whole.rank, 0
    for place in range(count):
        index = PyTuple_GetItem(indices, place)
        ellipses += index == _OBJECTS.ellipsis
        unnamed -= index != _OBJECTS.ellipsis and not is_none(index)
    if unnamed < 0 or ellipses > 1:
        refusal = "too many indices or ellipses for an array of shape %R"
        return PyErr_Format(_OBJECTS.index_error, refusal, PyTuple_GetItem(operand, SHAPE_FIELD))

    part.address, part.rank, axis, is_well = whole.address, 0, 0, True
    for place in range(count + 1 - ellipses):  # an ellipsis is implied at the end
        index = PyTuple_GetItem(indices, place) if place < count else _OBJECTS.ellipsis
        if index == _OBJECTS.ellipsis:
            for _ in range(unnamed):
                is_well = is_well and _add_axis(part, whole.shape[axis], whole.strides[axis])
                axis += 1
        elif is_none(index):
            is_well = _add_axis(part, 1, 0)
        else:
            is_well = _take(part, index, whole.shape[axis], whole.strides[axis])
            axis += 1
        if not is_well:
            return 0
    shape, strides = int_tuple(part.shape, part.rank), int_tuple(part.strides, part.rank)
    return Py_BuildValue("LNN", part.address, shape, strides)


def select(whole: Operand, key: Any) -> Operand:
    """NumPy's basic indexing. It is compiled, since a program whose blocks change slices for each copy."""
    geometry: Any = _select(whole, key if isinstance(key, tuple) else (key,))
    return tuple.__new__(type(whole), geometry + whole[3:])

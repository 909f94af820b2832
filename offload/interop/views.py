"""Compiled code that reads Python's arrays into Views. All of it needs the GIL."""

import sys

import numpy as np

from ..native import Object, Struct, at, builtin, compiled, helper, local, prefetch, size_of, static, words
from ..native.cpython import (
    NPY_ARRAY_OWNDATA,
    NPY_ARRAY_WRITEABLE,
    NPY_ITEM_REFCOUNT,
    NPY_VOID,
    NPY_VSTRING,
    TEMPORARY_REFERENCES,
    Py_BuildValue,
    Py_DecRef,
    PyArrayDescr,
    PyArrayObject,
    PyLong_AsLong,
    PyObject,
    PyObject_GetAttr,
    PySequence_GetItem,
    PySequence_Size,
    PyTuple_GetItem,
    PyTuple_Size,
    int_tuple,
    is_instance,
    is_int,
    is_tuple,
    reference_count,
    tuple_int,
)
from ..transfer.blocks import HOST, Span
from ..transfer.views import View, find_view_span
from .cuda_arrays import is_cuda_array, is_cupy_array, is_cupy_view, read_cuda_array_quickly
from .dtypes import ForeignType, ItemType
from .operand import Operand, OwnArray
from .tensors import PREFETCH_STAGE, is_plain_tensor, prefetch_tensors, read_tensor_quickly, shares_storage

_ADDRESS, SHAPE_FIELD, _STRIDES, _ITEMSIZE, _DEVICE, _STREAM, _IS_WRITABLE, DTYPE_FIELD = range(
    Operand._fields.index("owner")
)


class _Objects(Struct):
    """The addresses of Python objects that live as long as the process."""

    ndarray: int
    dtype: int
    foreign_type: int
    own_array: int
    operand_name: int
    can_tell_temporaries: bool
    is_loaded: bool


_OPERAND_NAME = sys.intern("_operand")
_OBJECTS = static(_Objects)
_OBJECTS.ndarray, _OBJECTS.dtype, _OBJECTS.foreign_type = id(np.ndarray), id(np.dtype), id(ForeignType)
_OBJECTS.own_array, _OBJECTS.operand_name = id(OwnArray), id(_OPERAND_NAME)
_OBJECTS.can_tell_temporaries = TEMPORARY_REFERENCES != 0


@helper
def _described_already(array: int) -> int:
    """What `describe` would give for this object, if that takes no Python; else 0."""
    if at(PyObject, array).type == _OBJECTS.ndarray:
        return array
    if not is_instance(array, _OBJECTS.own_array):
        return 0
    operand = PyObject_GetAttr(array, _OBJECTS.operand_name)
    Py_DecRef(operand)  # the array keeps it alive
    return operand


@helper
def is_numpy_dtype(dtype: Object) -> bool:
    return is_instance(dtype, _OBJECTS.dtype)


@helper
def _if_plain(dtype: int) -> int:
    """NumPy's dtype object, unless its items may hold references or gaps; then 0. It may be ml_dtypes'."""
    if not is_numpy_dtype(dtype):
        return 0
    number, has_references = (
        at(PyArrayDescr, dtype).type_num,
        at(PyArrayDescr, dtype).flags & NPY_ITEM_REFCOUNT,
    )
    return dtype if 0 <= number < NPY_VSTRING and number != NPY_VOID and not has_references else 0


@helper
def _dtype_of(described: Object) -> Object:
    return (
        PyTuple_GetItem(described, DTYPE_FIELD) if is_tuple(described) else at(PyArrayObject, described).descr
    )


@helper
def plain_dtype(described: Object) -> int:
    return _if_plain(_dtype_of(described))


@compiled
def read_view(view: View, described: Object) -> None:
    """Read a NumPy array or an Operand."""
    view.is_bare = False
    if is_tuple(described):
        shape, strides = PyTuple_GetItem(described, SHAPE_FIELD), PyTuple_GetItem(described, _STRIDES)
        view.address, view.rank = tuple_int(described, _ADDRESS), PyTuple_Size(shape)
        view.device, view.stream = tuple_int(described, _DEVICE), tuple_int(described, _STREAM)
        view.itemsize, view.is_writable = (
            tuple_int(described, _ITEMSIZE),
            tuple_int(described, _IS_WRITABLE) != 0,
        )
        for axis in range(view.rank):
            view.shape[axis], view.strides[axis] = tuple_int(shape, axis), tuple_int(strides, axis)
    else:
        array = at(PyArrayObject, described)
        view.address, view.rank, view.device, view.stream = array.data, array.nd, HOST, 0
        view.itemsize = at(PyArrayDescr, array.descr).elsize
        view.is_writable = array.flags & NPY_ARRAY_WRITEABLE != 0
        for axis in range(view.rank):
            view.shape[axis], view.strides[axis] = words(array.dimensions)[axis], words(array.strides)[axis]


@helper
def read_pointer(view: View, pointer: Object) -> None:
    """Read a result of `readers.as_pointer`."""
    if is_int(pointer):
        view.address, view.stream, view.is_writable, view.is_bare = PyLong_AsLong(pointer), 0, True, True
    else:
        read_view(view, pointer)


@helper
def read_plain_array(view: View, array: Object, is_written: bool) -> int:
    """Read an array as the user gave it, if that takes no Python code and its dtype is plain.

    Returns the address of the dtype object, or 0 to decline.
    """
    if is_cuda_array(array):
        dtype = read_cuda_array_quickly(view, array)
        dtype = dtype and _if_plain(dtype)
        view.itemsize = at(PyArrayDescr, dtype).elsize if dtype else 0
        return dtype
    described = _described_already(array)
    if not described:
        return read_tensor_quickly(view, array, is_written)
    read_view(view, described)
    dtype = _dtype_of(described)
    return dtype if at(PyObject, dtype).type == _OBJECTS.foreign_type else _if_plain(dtype)


@helper
def prefetch_arrays(arrays: Object, number: int) -> None:
    """`prefetch_tensors`, and the same for NumPy's arrays."""
    prefetch_tensors(arrays, number)
    if number + 3 * PREFETCH_STAGE < PyTuple_Size(arrays):
        prefetch(PyTuple_GetItem(arrays, number + 3 * PREFETCH_STAGE) + size_of(PyArrayObject))
        nearer = PyTuple_GetItem(arrays, number + PREFETCH_STAGE)
        if at(PyObject, nearer).type == _OBJECTS.ndarray:
            prefetch(at(PyArrayObject, nearer).dimensions)


@helper
def can_be_resized(array: Object) -> bool:
    """Whether it is a NumPy array whose `resize` would move its memory."""
    return is_instance(array, _OBJECTS.ndarray) and at(PyArrayObject, array).flags & NPY_ARRAY_OWNDATA != 0


@helper
def may_have_gaps(array: Object) -> bool:
    """False only if it is certain that the array holds no records."""
    is_plain_ndarray = at(PyObject, array).type == _OBJECTS.ndarray and plain_dtype(array) != 0
    return not (is_plain_ndarray or is_plain_tensor(array))


@helper
def _may_own_its_memory(array: Object) -> bool:
    """Whether nothing but the array may lead to its memory. It is False for one that is not plain."""
    if is_plain_tensor(array):
        return not shares_storage(array)
    if is_cupy_array(array):
        return not is_cupy_view(array)
    while at(PyObject, array).type == _OBJECTS.ndarray:
        fields = at(PyArrayObject, array)
        if not fields.base or reference_count(fields.base) > 1:
            return fields.flags & NPY_ARRAY_OWNDATA != 0
        array = fields.base
    return False


@builtin
def find_suspect(arrays: Object, first: int) -> int:
    """The first place, from `first` on, of an array that perhaps only this list or tuple can see; or -1."""
    for place in range(first, PySequence_Size(arrays)):
        array = PySequence_GetItem(arrays, place)
        is_suspect = reference_count(array) == 2 and _may_own_its_memory(array)
        Py_DecRef(array)
        if is_suspect:
            return place
    return -1


@helper
def may_be_temporary(array: Object) -> bool:
    """A quick first test for `destinations.is_temporary`, on an array that `read_plain_array` has read.

    A temporary has two holders here: the public function's parameter, and its call of the adapter.
    """
    if not _OBJECTS.is_loaded:  # the first call passes through the loader, which holds the array too
        _OBJECTS.is_loaded = True
        return True
    return reference_count(array) == 2 and _OBJECTS.can_tell_temporaries != 0 and _may_own_its_memory(array)


@builtin
def addresses_of(described: Object) -> Object:
    """The address of an array's first item, that of its lowest byte, and the one after its highest."""
    view, span = local(View), local(Span)
    read_view(view, described)
    find_view_span(span, view)
    return Py_BuildValue("LLL", view.address, span.first, span.last + 1)


Form = tuple[int, int, tuple[int, ...], tuple[int, ...], int, ItemType]


@builtin
def form_of(array: Object) -> Object:
    """A plain array's address, device, shape, strides, item size and dtype, as a Form; else None."""
    view = local(View)
    dtype = read_plain_array(view, array, False)
    if not dtype:
        return Py_BuildValue("")
    shape, strides = int_tuple(view.shape, view.rank), int_tuple(view.strides, view.rank)
    return Py_BuildValue("LLNNLO", view.address, view.device, shape, strides, view.itemsize, dtype)

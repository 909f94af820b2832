"""Compiled code that reads described arrays, and pairs two of them into a Transfer."""

import sys
from errno import EINVAL
from typing import Annotated

import numpy as np

from ..core.errors import fail
from ..core.overlap import may_write_twice
from ..core.transfer import HOST, MAX_RANK, Transfer, add_axis, begin, normalise, place
from ..native import Struct, at, builtin, compiled, helper, local, static, words
from ..native.cpython import (
    NPY_ARRAY_WRITEABLE,
    NPY_NTYPES_LEGACY,
    NPY_OBJECT,
    NPY_VOID,
    Py_BuildValue,
    Py_DecRef,
    PyArrayDescr,
    PyArrayObject,
    PyObject,
    PyObject_GetAttr,
    PyTuple_GetItem,
    PyTuple_Size,
    is_instance,
    is_tuple,
    tuple_int,
)
from .operand import Described, Operand, OwnArray

_ADDRESS, _SHAPE, _STRIDES, _ITEMSIZE, _DEVICE, _STREAM, _IS_WRITABLE, _DTYPE = range(
    Operand._fields.index("owner")
)


class _Objects(Struct):
    ndarray: int
    dtype: int
    own_array: int
    operand_name: int


_OPERAND_NAME = sys.intern("_operand")
_OBJECTS = static(_Objects)
_OBJECTS.ndarray, _OBJECTS.dtype = id(np.ndarray), id(np.dtype)
_OBJECTS.own_array, _OBJECTS.operand_name = id(OwnArray), id(_OPERAND_NAME)


@helper
def described_already(array: int) -> int:
    """What `describe` would give for this object, if that takes no Python; else 0."""
    if at(PyObject, array).type == _OBJECTS.ndarray:
        return array
    if not is_instance(array, _OBJECTS.own_array):
        return 0
    operand = PyObject_GetAttr(array, _OBJECTS.operand_name)
    Py_DecRef(operand)  # the array keeps it alive
    return operand


@helper
def plain_dtype(described: int) -> int:
    """The dtype object, unless its items may hold references or gaps; then 0."""
    dtype = PyTuple_GetItem(described, _DTYPE) if is_tuple(described) else at(PyArrayObject, described).descr
    if not is_instance(dtype, _OBJECTS.dtype):
        return 0
    number = at(PyArrayDescr, dtype).type_num
    return dtype if 0 <= number < NPY_NTYPES_LEGACY and number not in (NPY_OBJECT, NPY_VOID) else 0


class View(Struct):
    address: int
    rank: int
    itemsize: int
    device: int
    stream: int
    is_writable: bool
    shape: Annotated[list[int], MAX_RANK]
    strides: Annotated[list[int], MAX_RANK]


@compiled
def read_view(view: View, described: int) -> None:
    """Read the NumPy array or the Operand at this address. The caller holds the GIL."""
    if is_tuple(described):
        shape, strides = PyTuple_GetItem(described, _SHAPE), PyTuple_GetItem(described, _STRIDES)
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
def is_empty(transfer: Transfer) -> bool:
    return transfer.extent[0] == 0


@compiled
def pair_views(transfer: Transfer, dst: View, src: View) -> bool:
    """Make the normalised Transfer for `dst[...] = src`, or fail."""
    if not dst.is_writable:
        return fail(EINVAL, "dst is read-only")
    place(transfer.dst, dst.device, dst.address)
    place(transfer.src, src.device, src.address)
    begin(transfer, dst.itemsize)
    for from_end in range(1, max(dst.rank, src.rank) + 1):
        length = dst.shape[dst.rank - from_end] if from_end <= dst.rank else 1
        src_length = src.shape[src.rank - from_end] if from_end <= src.rank else 1
        if src_length not in (1, length):
            template = (
                "cannot broadcast src to the shape of dst: axis -%ld has length %ld in src and %ld in dst"
            )
            return fail(EINVAL, template, from_end, src_length, length)
        if length == 0:
            transfer.extent[0] = 0
        elif length > 1:
            src_stride = src.strides[src.rank - from_end] if src_length > 1 else 0
            add_axis(transfer, length, dst.strides[dst.rank - from_end], src_stride)
    if is_empty(transfer):
        return True
    if (dst.address == 0 and dst.device == HOST) or (src.address == 0 and src.device == HOST):
        return fail(EINVAL, "an array that is not empty has a null address")
    normalise(transfer, transfer.dst)
    if may_write_twice(transfer):
        return fail(EINVAL, "dst overlaps itself, as a broadcast or sliding-window view does")
    return True


@compiled
def _locate_entry(_: int, arguments: list[int], count: int) -> int:
    view = local(View)
    read_view(view, arguments[0])
    start, stop = view.address, view.address + view.itemsize
    for axis in range(view.rank):
        if view.shape[axis] == 0:
            start = stop = view.address
            break
        reach = (view.shape[axis] - 1) * view.strides[axis]
        start, stop = start + min(reach, 0), stop + max(reach, 0)
    return Py_BuildValue("LLL", view.address, start, stop)


def locate(array: Described) -> tuple[int, int, int]:
    """The address of an array's first item, that of its lowest byte, and the one after its highest."""
    places: tuple[int, int, int] = builtin(_locate_entry)(array)
    return places

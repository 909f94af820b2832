"""Reading an index or a table of offsets, from whichever library and memory."""

from typing import Any

import numpy as np

from ..native import Object, Struct, Text, at, compiled, helper, static
from ..native.cpython import PyArrayDescr, PyList_Append, PyObject_CallFunction, append_new
from ..transfer.blocks import HOST
from ..transfer.views import View
from .operand import Described, Operand
from .readers import describe, is_array, refuse_masked
from .views import is_numpy_dtype, plain_dtype, read_plain_array, read_view

FAILED, SIGNED, UNSIGNED = 0, ord("i"), ord("u")  # the last two are NumPy's letters for those kinds
_FOREIGN_ORDER = ord(np.dtype("i2").newbyteorder().byteorder)


def _describe_index(operation: str, name: str, index: Any, rank: int, columns: int) -> Described:
    refuse_masked(type(index))
    table = describe(index) if is_array(index) else np.asarray(index)
    if isinstance(table, np.ndarray) and table.shape[:1] == (0,) and table.ndim in (1, rank):
        return np.empty((0, columns)[:rank], np.int64)  # an empty list has no type
    if len(table.shape) != rank or not isinstance(table.dtype, np.dtype) or table.dtype.kind not in "iu":
        wanted = "a sequence of integers" if rank == 1 else "integers of shape (rectangles, axes)"
        raise TypeError(f"{operation}: {name} must be {wanted}, not {len(table.shape)}-D {table.dtype}")
    if table.dtype.isnative:
        return table
    if isinstance(table, Operand):
        raise TypeError(f"{operation}: {name} is on a device, and so must have the native byte order")
    return table.astype(table.dtype.newbyteorder())


class _Functions(Struct):
    describe_index: int


_FUNCTIONS = static(_Functions)
_FUNCTIONS.describe_index = id(_describe_index)


@helper
def _integer_kind(dtype: int) -> int:
    if not (dtype and is_numpy_dtype(dtype)):
        return FAILED
    letters = at(PyArrayDescr, dtype).kind_and_byte_order
    kind, byte_order = letters & 0xFF, letters >> 16 & 0xFF
    return kind if kind in (SIGNED, UNSIGNED) and byte_order != _FOREIGN_ORDER else FAILED


@compiled
def read_index(
    view: View, index: Object, rank: int, columns: int, operation: Text, name: Text, held: Object
) -> int:
    """Returns SIGNED or UNSIGNED, or raises. What has to outlast the copy is appended to the list `held`."""
    kind = _integer_kind(read_plain_array(view, index, False))
    if kind and view.rank == rank:
        return kind if view.device == HOST or PyList_Append(held, index) == 0 else FAILED
    table = PyObject_CallFunction(_FUNCTIONS.describe_index, "ssOLL", operation, name, index, rank, columns)
    if not append_new(held, table):
        return FAILED
    read_view(view, table)
    return _integer_kind(plain_dtype(table))

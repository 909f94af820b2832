"""A DeviceArray as an argument: of an `@njit` function, and of a numba.cuda kernel.

Both dispatchers are quick only for an object with a `_numba_type_`. But a kernel needs an array type there,
with which code on the CPU would read the GPU's addresses. So the answer depends on which module asks.
"""

import functools
import math
import sys
from types import FrameType, SimpleNamespace
from typing import Any, NamedTuple

from numba import from_dtype, types

from ..arrays.awaiting import before_handing_over
from ..arrays.device_array import DeviceArray
from ..device import registry
from ..device.allocation import share
from ..device.contract import DLPACK_CUDA
from ..interop.dtypes import ItemType, is_numpy_number
from ..interop.operand import is_dense
from ..interop.views import DTYPE_FIELD, SHAPE_FIELD
from ..native import Object, Struct, builtin, static
from ..native.cpython import (
    Py_DecRef,
    Py_IncRef,
    PyDict_GetItemWithError,
    PyEval_GetGlobals,
    PyObject_CallFunctionObjArgs,
    PyObject_GetAttr,
    PyTuple_GetItem,
    PyTuple_Size,
)
from .types import device_array_type

_PROGRAM, _GO_BETWEEN, _NUMBA_CUDA, _OTHER_COMPILER = range(4)


# What `_numba_type` has learnt: the modules that are the program's, and for a dtype the types by rank.
_programs: dict[str | None, bool] = {}
_types_on_cpu: dict[ItemType, tuple[Any, ...]] = {}


@functools.cache
def _role_of(module: str | None) -> int:
    package, subpackage, *_ = f"{module}.".split(".")
    if (package, subpackage) == ("numba", "cuda"):
        return _NUMBA_CUDA
    if package in ("numba", "functools", "offload"):
        return _GO_BETWEEN
    if package.startswith("numba_cuda"):
        return _OTHER_COMPILER
    _programs[module] = True
    return _PROGRAM


@functools.lru_cache(maxsize=1024)
def _in_kernels(shape: tuple[int, ...], strides: tuple[int, ...], dtype: ItemType, device: int) -> Any:
    """All that a launch needs but the address; or None, which leaves the array to DLPack's checks."""
    is_number = is_numpy_number(dtype) and dtype.isnative
    if not is_number or registry.target(device).plugin.dlpack_device_type != DLPACK_CUDA:
        return None
    is_c, is_f = (is_dense(shape, strides, dtype.itemsize, order) for order in "CF")
    kind = types.Array(from_dtype(dtype), len(shape), "C" if is_c else "F" if is_f else "A")
    layout = SimpleNamespace(
        strides_in_bytes=strides, is_contiguous_c=is_c, is_contiguous_f=is_f, is_contiguous_any=is_c or is_f
    )
    return kind, {"shape": shape, "dtype": dtype, "size": math.prod(shape), "_layout": layout}


class _ForKernels(NamedTuple):
    type: Any
    description: SimpleNamespace  # with the attributes that numba-cuda reads of a StridedMemoryView


def _for_kernels(array: DeviceArray) -> _ForKernels | None:
    """A launch asks four times, so the array keeps the answer."""
    known: _ForKernels | None = getattr(array, "_for_kernels", None)
    if known is None:
        operand = array._operand
        if form := _in_kernels(operand.shape, operand.strides, operand.dtype, operand.device):
            known = _ForKernels(form[0], SimpleNamespace(ptr=operand.address, **form[1]))
            array._for_kernels = known  # type: ignore[attr-defined]
    return known


def _numba_type(array: DeviceArray) -> Any:
    operand, frame = array._operand, sys._getframe()
    asker: FrameType | None = frame.f_back
    while (role := _role_of(asker.f_globals.get("__name__")) if asker else _PROGRAM) == _GO_BETWEEN:
        asker = asker and asker.f_back
    if role == _PROGRAM:
        ranks = range(len(operand.shape) + 1)
        _types_on_cpu[operand.dtype] = tuple(device_array_type(operand.dtype, rank) for rank in ranks)
        return device_array_type(operand.dtype, len(operand.shape))
    if role == _NUMBA_CUDA and (known := _for_kernels(array)):
        return known.type
    raise AttributeError("_numba_type_")


class _Objects(Struct):
    programs: int
    types_on_cpu: int
    numba_type: int
    name_key: int
    operand_key: int


_KEYS = sys.intern("__name__"), sys.intern("_operand")
_OBJECTS = static(_Objects)
_OBJECTS.programs, _OBJECTS.types_on_cpu, _OBJECTS.numba_type = map(
    id, (_programs, _types_on_cpu, _numba_type)
)
_OBJECTS.name_key, _OBJECTS.operand_key = map(id, _KEYS)


@builtin
def _numba_type_quickly(array: Object) -> Object:
    """numba asks twice for each call, and in Python that would take longer than the call itself."""
    asker = PyEval_GetGlobals()
    module = asker and PyDict_GetItemWithError(asker, _OBJECTS.name_key)
    if module and PyDict_GetItemWithError(_OBJECTS.programs, module):
        operand = PyObject_GetAttr(array, _OBJECTS.operand_key)
        if not operand:
            return 0
        by_rank = PyDict_GetItemWithError(_OBJECTS.types_on_cpu, PyTuple_GetItem(operand, DTYPE_FIELD))
        rank = PyTuple_Size(PyTuple_GetItem(operand, SHAPE_FIELD))
        Py_DecRef(operand)
        if by_rank and rank < PyTuple_Size(by_rank):
            Py_IncRef(PyTuple_GetItem(by_rank, rank))
            return PyTuple_GetItem(by_rank, rank)
    return PyObject_CallFunctionObjArgs(_OBJECTS.numba_type, array, 0)


def _is_cuda_memory(array: DeviceArray) -> bool:
    """Only a launch is told so. The rest of numba.cuda would go on to treat the array as one of its own."""
    asker = sys._getframe(1).f_back
    is_launch = asker is not None and asker.f_code.co_name == "_to_strided_memory_view"
    return is_launch and _for_kernels(array) is not None


def _describe_for_launch(array: DeviceArray) -> SimpleNamespace:
    """As an export does, it waits for our queued work on the array."""
    known = _for_kernels(array)
    if known is None:
        raise AttributeError("_strided_memory_view_shim")
    before_handing_over("a kernel's launch", array._operand)
    share(array._operand.owner)
    return known.description


# The last two are private to numba-cuda. A release that does not ask for them takes the array through DLPack.
for _name, _getter in {
    "_numba_type_": _numba_type_quickly,
    "__cuda_memory__": _is_cuda_memory,
    "_strided_memory_view_shim": _describe_for_launch,
}.items():
    setattr(DeviceArray, _name, property(_getter))

"""Reading a plain PyTorch tensor from compiled code, through DLPack's C exchange API.

That is several times as quick as `readers.read_tensor`, which takes over whenever this declines a tensor.
"""

import sys
from typing import Annotated, Any

from ..device.contract import DLPACK_CPU, DLPACK_CUDA
from ..device.device_table import is_open
from ..device.events import has_streams
from ..native import Int32, Object, Struct, Word, at, call, compiled, helper, local, static, words
from ..native.cpython import Py_DecRef, PyErr_Clear, PyObject, PyObject_CallMethodObjArgs, PyObject_GetAttr
from ..transfer.blocks import HOST
from ..transfer.layouts import MAX_RANK
from ..transfer.views import View
from . import dlpack
from .dtypes import named_type

_NAMES = tuple(map(sys.intern, ("requires_grad", "is_conj", "is_neg", "dtype")))
_TYPES = {name: named_type(name, bits // 8) for (_, bits), name in dlpack.TYPE_NAMES.items()}
_TYPE_COUNT = len(_TYPES)


class _ExchangeApi(Struct):
    major: Int32
    minor: Int32
    unused: Annotated[list[int], 4]
    dltensor_from_py_object_no_sync: int
    current_work_stream: int


class _Type(Struct):
    theirs: int
    ours: int
    itemsize: int


class _Torch(Struct):
    """The addresses of Python objects, and of the API."""

    tensor_class: int
    api: int
    false: int
    requires_grad: int
    is_conj: int
    is_neg: int
    dtype: int
    types: Annotated[list[_Type], _TYPE_COUNT]


_TORCH = static(_Torch)


def learn(torch: Any) -> None:
    """Note the addresses that `read_tensor_quickly` needs. An older PyTorch lacks the API."""
    capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    api = dlpack.capsule_pointer(capsule, b"dlpack_exchange_api") if capsule else 0
    if api and at(_ExchangeApi, api).major == 1 and at(_ExchangeApi, api).dltensor_from_py_object_no_sync:
        _TORCH.requires_grad, _TORCH.is_conj, _TORCH.is_neg, _TORCH.dtype = map(id, _NAMES)
        for known, (name, ours) in zip(_TORCH.types, _TYPES.items(), strict=True):
            known.theirs, known.ours, known.itemsize = id(getattr(torch, name, None)), id(ours), ours.itemsize
        _TORCH.api, _TORCH.false, _TORCH.tensor_class = api, id(False), id(torch.Tensor)


@helper
def _is_false(answer: int) -> bool:
    """It consumes the reference. `answer` is 0 if the call that gave it raised."""
    Py_DecRef(answer)
    return answer == _TORCH.false


@helper
def _succeeds(result: int) -> bool:
    return result & 0xFFFFFFFF == 0  # the API returns C's `int`, so the high half of the word is undefined


@helper
def _read(view: View, tensor: Object, itemsize: int) -> bool:
    api, exported, stream = at(_ExchangeApi, _TORCH.api), local(dlpack.DLTensor), local(Word)
    if not (
        _is_false(PyObject_GetAttr(tensor, _TORCH.requires_grad))
        and _is_false(PyObject_CallMethodObjArgs(tensor, _TORCH.is_conj, 0))
        and _is_false(PyObject_CallMethodObjArgs(tensor, _TORCH.is_neg, 0))
        and _succeeds(call(api.dltensor_from_py_object_no_sync, tensor, exported))
        and exported.ndim <= MAX_RANK
    ):
        return False
    view.device, stream.value = HOST, 0
    if exported.device_type != DLPACK_CPU:
        view.device = exported.device_id  # GPUs come first, so their ordinals are their numbers
        if exported.device_type != DLPACK_CUDA or not (is_open(view.device) and has_streams(view.device)):
            return False
        if not _succeeds(call(api.current_work_stream, DLPACK_CUDA, view.device, stream)):
            return False
    view.address, view.stream = exported.data + exported.byte_offset, stream.value
    view.rank, view.itemsize, view.is_writable, view.is_bare = exported.ndim, itemsize, True, False
    for axis in range(view.rank):
        view.shape[axis] = words(exported.shape)[axis]
        view.strides[axis] = words(exported.strides)[axis] * itemsize
    return True


@compiled
def read_tensor_quickly(view: View, array: Object) -> int:
    """The address of our dtype object for it, or 0 to decline. The caller holds the GIL."""
    if at(PyObject, array).type != _TORCH.tensor_class:
        return 0
    # Several of PyTorch's dtypes have the same code in a DLTensor, so look at the dtype object itself.
    theirs = PyObject_GetAttr(array, _TORCH.dtype)
    Py_DecRef(theirs)
    for number in range(_TYPE_COUNT):
        known = _TORCH.types[number]
        if known.theirs == theirs and _read(view, array, known.itemsize):
            return known.ours
    PyErr_Clear()
    return 0

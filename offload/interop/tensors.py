"""Reading a plain PyTorch tensor from compiled code, through its fields or DLPack's C exchange API.

That is several times as quick as `readers.read_tensor`, which takes over whenever this declines a tensor.
"""

import contextlib
from collections.abc import Callable
from typing import Annotated, Any

from ..device.contract import DLPACK_CPU, DLPACK_CUDA
from ..device.events import is_open_gpu
from ..native import (
    Int32,
    Object,
    Struct,
    address_of,
    at,
    builtin,
    call,
    compiled,
    helper,
    local,
    prefetch,
    static,
    words,
)
from ..native.cpython import (
    Py_BuildValue,
    Py_DecRef,
    PyErr_Clear,
    PyObject,
    PyObject_CallFunction,
    PyObject_CallFunctionObjArgs,
    PyObject_CallMethodObjArgs,
    PyObject_GetAttr,
    PyTuple_GetItem,
    PyTuple_Size,
    store_names,
)
from ..transfer.blocks import HOST, Span
from ..transfer.layouts import MAX_RANK
from ..transfer.position_sets import SCRAMBLER
from ..transfer.views import View, find_view_span
from . import dlpack
from .dtypes import named_type
from .tensor_fields import (
    FIELDS,
    StorageImpl,
    entry_for,
    find_fields,
    has_readable_fields,
    impl_of,
    is_of_kind,
    prefetch_impl,
    prefetch_storage,
    read_fields,
    remember_kind,
    storage_of,
)

_TYPES = {name: named_type(name, bits // 8) for (_, bits), name in dlpack.TYPE_NAMES.items()}
_TYPE_COUNT = len(_TYPES)
PREFETCH_STAGE = 4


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

    tensor_class: int  # 0 unless all the rest is known
    parameter_class: int
    stream_class: int
    api: int
    false: int
    requires_grad: int
    is_conj: int
    is_neg: int
    dtype: int
    is_grad_enabled: int
    increment_versions: int
    read: int  # `_read_plain_tensor`, so that a program without tensors need not compile it
    types: Annotated[list[_Type], _TYPE_COUNT]


TORCH = static(_Torch)
store_names(TORCH, "requires_grad", "is_conj", "is_neg", "dtype")
_incrementers: list[Callable[[tuple[Any, ...]], None]] = []


def _exchange_api(torch: Any) -> int:
    """Its address, or 0. An older PyTorch lacks it."""
    capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    api = dlpack.capsule_pointer(capsule, b"dlpack_exchange_api") if capsule else 0
    is_usable = (
        api and at(_ExchangeApi, api).major == 1 and at(_ExchangeApi, api).dltensor_from_py_object_no_sync
    )
    return api if is_usable else 0


def current_stream_function(torch: Any) -> int:
    api = _exchange_api(torch)
    return api and at(_ExchangeApi, api).current_work_stream


def _version_incrementer(torch: Any, sample: Any) -> Any:
    """PyTorch's public function is three times as slow, and before 2.5 neither takes several tensors."""
    with contextlib.suppress(RuntimeError, TypeError):
        torch._C._increment_version((sample,))
        return torch._C._increment_version
    return lambda tensors: [torch._C._increment_version(tensor) for tensor in tensors]


def learn(torch: Any) -> None:
    """Note what the functions below need."""
    sample = torch.empty(5, dtype=torch.int32, device="cpu")
    _incrementers.append(_version_incrementer(torch, sample))
    TORCH.increment_versions = id(_incrementers[-1])
    if type(sample) is not torch.Tensor:  # one of PyTorch's modes is faking tensors at the moment
        return
    TORCH.stream_class = id(torch.cuda.Stream)
    TORCH.api = _exchange_api(torch)
    find_fields(torch, sample)
    if FIELDS.impl_word and TORCH.api:
        for known, (name, ours) in zip(TORCH.types, _TYPES.items(), strict=True):
            known.theirs, known.ours, known.itemsize = id(getattr(torch, name, None)), id(ours), ours.itemsize
        TORCH.false, TORCH.is_grad_enabled = id(False), id(torch.is_grad_enabled)
        TORCH.read = address_of(_read_plain_tensor)
        TORCH.parameter_class, TORCH.tensor_class = id(torch.nn.Parameter), id(torch.Tensor)


def increment_versions(tensors: tuple[Any, ...]) -> None:
    """Tell autograd that these were written, so that `backward` refuses to use their new values for old."""
    _incrementers[-1](tensors)


@helper
def is_plain_tensor(array: Object) -> bool:
    return at(PyObject, array).type in (TORCH.tensor_class, TORCH.parameter_class)


@helper
def increment_version(tensor: Object) -> None:
    Py_DecRef(PyObject_CallFunction(TORCH.increment_versions, "((O))", tensor))


@helper
def increment_all_versions(tensors: Object) -> bool:
    """For a list. False means that an exception is set."""
    result = PyObject_CallFunctionObjArgs(TORCH.increment_versions, tensors, 0)
    Py_DecRef(result)
    return result != 0


@helper
def shares_storage(tensor: Object) -> bool:
    """For a plain tensor: whether another has the same storage, as a view's base does."""
    storage = at(StorageImpl, storage_of(tensor))
    return address_of(storage) != 0 and storage.references - (storage.weak_references < 0) > 1


@helper
def _is_false(answer: int) -> bool:
    """It consumes the reference. `answer` is 0 if the call that gave it raised."""
    Py_DecRef(answer)
    return answer == TORCH.false


@helper
def _export(exported: dlpack.DLTensor, tensor: Object) -> bool:
    """The API returns C's `int`, so the high half of the word is undefined."""
    export = at(_ExchangeApi, TORCH.api).dltensor_from_py_object_no_sync
    return storage_of(tensor) != 0 and call(export, tensor, exported) & 0xFFFFFFFF == 0


@helper
def _may_be_written(tensor: Object) -> bool:
    if FIELDS.geometry_at and not impl_of(tensor).autograd_meta:
        return True
    answer = PyObject_GetAttr(tensor, TORCH.requires_grad)
    return _is_false(answer) or (
        answer != 0 and _is_false(PyObject_CallFunctionObjArgs(TORCH.is_grad_enabled, 0))
    )


@helper
def _lies_in_storage(view: View, storage: StorageImpl) -> bool:
    span = local(Span)
    find_view_span(span, view)
    return storage.data != 0 and storage.data <= span.first and span.last < storage.data + storage.nbytes


@helper
def _read_exported(view: View, tensor: Object, itemsize: int) -> bool:
    exported = local(dlpack.DLTensor)
    if not (
        _is_false(PyObject_CallMethodObjArgs(tensor, TORCH.is_conj, 0))
        and _is_false(PyObject_CallMethodObjArgs(tensor, TORCH.is_neg, 0))
        and _export(exported, tensor)
        and exported.ndim <= MAX_RANK
    ):
        return False
    # GPUs come first, so their ordinals are their numbers.
    view.device = HOST if exported.device_type == DLPACK_CPU else exported.device_id
    view.address, view.rank, view.itemsize = exported.data + exported.byte_offset, exported.ndim, itemsize
    for axis in range(view.rank):
        view.shape[axis] = words(exported.shape)[axis]
        view.strides[axis] = words(exported.strides)[axis] * itemsize
    return exported.device_type in (DLPACK_CPU, DLPACK_CUDA)


@helper
def _ask_tensor(view: View, tensor: Object) -> int:
    # Several of PyTorch's dtypes have the same code in a DLTensor, so look at the dtype object itself.
    theirs = PyObject_GetAttr(tensor, TORCH.dtype)
    Py_DecRef(theirs)
    for number in range(_TYPE_COUNT):
        known = TORCH.types[number]
        if known.theirs == theirs:
            return known.ours if _read_exported(view, tensor, known.itemsize) else 0
    return 0


@helper
def _read(view: View, tensor: Object) -> int:
    if not has_readable_fields(tensor):
        return _ask_tensor(view, tensor)
    if not is_of_kind(tensor, entry_for(tensor)):
        dtype = _ask_tensor(view, tensor)
        if not dtype:
            return 0
        remember_kind(tensor, dtype, view)
    kind = entry_for(tensor)
    read_fields(view, tensor, kind)
    return kind.dtype


@compiled
def _read_plain_tensor(view: View, array: Object, is_written: bool) -> int:
    dtype = _read(view, array) if not is_written or _may_be_written(array) else 0
    view.stream, view.is_writable, view.is_bare = 0, True, False
    if (
        dtype
        and (view.device == HOST or is_open_gpu(view.device))
        and _lies_in_storage(view, at(StorageImpl, storage_of(array)))
    ):
        return dtype
    PyErr_Clear()
    return 0


@helper
def read_tensor_quickly(view: View, array: Object, is_written: bool) -> int:
    """The address of our dtype object for it, or 0 to decline. The caller holds the GIL."""
    return call(TORCH.read, view, array, is_written) if is_plain_tensor(array) else 0


@helper
def prefetch_tensors(arrays: Object, number: int) -> None:
    """For a loop over a tuple of any objects. Each leads to another, so they are loaded in stages."""
    if number + 3 * PREFETCH_STAGE < PyTuple_Size(arrays):
        prefetch(PyTuple_GetItem(arrays, number + 3 * PREFETCH_STAGE))
        farther, nearer = (
            PyTuple_GetItem(arrays, number + 2 * PREFETCH_STAGE),
            PyTuple_GetItem(arrays, number + PREFETCH_STAGE),
        )
        if is_plain_tensor(farther):
            prefetch_impl(farther)
        if is_plain_tensor(nearer):
            prefetch_storage(nearer)


@helper
def _mix(digest: int, word: int) -> int:
    product = (digest ^ word) * SCRAMBLER
    return product ^ (product >> 32 & 0xFFFFFFFF)


@builtin
def _digest(tensors: Object) -> Object:
    """`fingerprint`; or None, if some tensor cannot be read this way."""
    places, forms, exported = 1, 1, local(dlpack.DLTensor)
    for number in range(PyTuple_Size(tensors)):
        tensor = PyTuple_GetItem(tensors, number)
        prefetch_tensors(tensors, number)
        if not _export(exported, tensor):
            PyErr_Clear()
            return Py_BuildValue("")
        storage = storage_of(tensor)
        for word in (exported.data + exported.byte_offset, storage, at(StorageImpl, storage).nbytes):
            places = _mix(places, word)
        forms = _mix(forms, exported.ndim << 16 | exported.code << 8 | exported.bits)
        for axis in range(exported.ndim):
            forms = _mix(_mix(forms, words(exported.shape)[axis]), words(exported.strides)[axis])
    return Py_BuildValue("LL", places, forms)


def fingerprint(tensors: tuple[Any, ...]) -> tuple[object, object]:
    """One value that changes with any address or storage, and one with any shape, strides or dtype."""
    return (TORCH.tensor_class and _digest(tensors)) or (
        [(each.data_ptr(), each.untyped_storage().nbytes()) for each in tensors],
        [(each.shape, each.stride(), each.dtype) for each in tensors],
    )

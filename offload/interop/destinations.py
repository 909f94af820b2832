"""The rules for an array that is written. Every writing call, in every front end, goes through these."""

import sys
import weakref
from typing import Any

import numpy as np

from ..native.cpython import TEMPORARY_REFERENCES
from .operand import Described, TensorOperand
from .readers import as_pointer, describe, read_cupy, read_tensor, reader_for
from .sources import describe_source
from .tensors import increment_versions
from .views import find_suspect


def _require_no_grad(described: Any) -> None:
    tensor: Any = described.owner if type(described) is TensorOperand else None
    if tensor is not None and tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise TypeError("dst requires grad; write to it under `torch.no_grad()`, or pass `t.detach()`")


def describe_destination(dst: Any) -> Described:
    if type(dst) is np.ndarray:
        return dst
    described = describe(dst)
    _require_no_grad(described)
    return described


def as_destination_pointer(dst: Any) -> Any:
    pointer = as_pointer(dst)
    _require_no_grad(pointer)
    return pointer


def _unit_of(array: Any) -> object:
    """astropy's name for it, or else that of unyt, pint and quantities. A record's field is no unit."""
    if getattr(getattr(array, "dtype", None), "names", None):
        return None
    unit = getattr(array, "unit", None)
    return getattr(array, "units", None) if unit is None else unit


def require_same_unit(operation: str, dst: Any, src: Any) -> None:
    """Plain numbers go with any unit, so that a quantity can be moved to a device and back."""
    if type(dst) is np.ndarray or not isinstance(dst, np.ndarray):
        return
    wanted, given = _unit_of(dst), _unit_of(src)
    if wanted is not None and given is not None and wanted != given:
        raise TypeError(f"{operation}: dst is in {wanted} but src is in {given}; convert one first")


def describe_pair(operation: str, dst: Any, src: Any, casting: str) -> tuple[Described, Described]:
    """A plan reads its sources again at each run, so it cannot make do with a copy of one."""
    require_same_unit(operation, dst, src)
    described = describe_destination(dst)
    if type(src) is np.ndarray or operation == "plan":
        return described, describe(src)
    return described, describe_source(operation, src, described.dtype, casting)


def note_written(dst: object) -> None:
    """Call it with the described destination, once it has been written or that has been queued."""
    if type(dst) is TensorOperand:
        increment_versions((dst.owner,))


def _is_private_ndarray(array: Any) -> bool:
    """Whether nothing but `array` leads to its memory."""
    while array.base is not None:
        # The base's holders are its view and the call of `getrefcount`.
        if not isinstance(array.base, np.ndarray) or sys.getrefcount(array.base) > 2:
            return False
        array = array.base
        if weakref.getweakrefcount(array):
            return False
    return bool(array.flags.owndata)


def _count_holders(tensor: Any) -> tuple[int, int, int]:
    storage, torch = tensor.untyped_storage(), sys.modules["torch"]
    return tensor._use_count(), torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)


def _is_private_tensor(tensor: Any) -> bool:
    if tensor._base is not None or tensor.numel() == 0:
        return False
    # A storage that cannot be resized is somebody else's memory. CUDA's storages all claim to be shared.
    is_own = tensor.untyped_storage().resizable() and (tensor.is_cuda or not tensor.is_shared())
    return bool(
        is_own and _count_holders(tensor) == _count_holders(sys.modules["torch"].empty(1, device="cpu"))
    )


def _is_private_cupy_array(array: Any) -> bool:
    if array.base is not None or array.size == 0 or type(array.data.mem).__name__ != "PooledMemory":
        return False
    return sys.getrefcount(array.data) == 2 and sys.getrefcount(array.data.mem) == 2


def is_temporary(dst: Any) -> bool:
    """Whether it is certain that nobody could ever see what is written to `dst`, as in `copy(a[[0, 2]], b)`.

    The public function must call this itself, while it holds no other reference to `dst`.
    """
    if sys.getrefcount(dst) != TEMPORARY_REFERENCES or weakref.getweakrefcount(dst):
        return False
    if isinstance(dst, np.ndarray):
        return _is_private_ndarray(dst) and dst.size != 0
    kind: type = type(dst)
    reader = reader_for(kind)
    return (
        _is_private_tensor(dst)
        if reader is read_tensor
        else reader is read_cupy and _is_private_cupy_array(dst)
    )


def holds_temporary(dsts: Any) -> bool:
    """`is_temporary`, for the arrays in a list that the caller has not kept."""
    if type(dsts) not in (list, tuple) or sys.getrefcount(dsts) != TEMPORARY_REFERENCES:
        return False
    place = find_suspect(dsts, 0)
    while place >= 0 and not is_temporary(dsts[place]):  # the list stands for the public function's parameter
        place = find_suspect(dsts, place + 1)
    return place >= 0


def temporary_error(operation: str) -> ValueError:
    """Raise it last, so that any other fault in the arguments is reported first."""
    return ValueError(
        f"{operation}: dst is a temporary copy, as `a[[0, 2]]` or a slice of a file's dataset is, so nothing "
        "would keep the result; use `copy_indexed`, or copy into a named array and assign that"
    )

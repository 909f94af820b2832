"""Fortran's `dst = src`, between descriptors, addresses and scalars in any memory."""

import math
import operator
from typing import Any

import numpy as np

from ..arrays.copying import copy, copy_arrays, fill
from ..arrays.creation import empty, from_pointer
from ..arrays.device_array import as_array
from ..device import registry
from ..device.ownership import device_holding
from ..dispatch.submission import UNCAPTURED
from ..interop.destinations import (
    describe_destination,
    is_temporary,
    note_written,
    require_same_unit,
    temporary_error,
)
from ..interop.dtypes import ItemType, require_same_type
from ..interop.operand import as_ndarray, as_operand, device_of, is_contiguous
from ..interop.readers import address_in, as_address, describe
from ..transfer.blocks import HOST
from .descriptor import Descriptor

_SCALARS = (int, float, complex, str, bytes, tuple, np.generic)
_BYTE = np.dtype("u1")


def _at_address(pointer: Any, nbytes: int, dtype: ItemType, device: int) -> Descriptor:
    if nbytes < 0 or nbytes % max(dtype.itemsize, 1):
        raise ValueError(f"assign: nbytes is {nbytes}, which is no whole number of {dtype} items")
    if nbytes == 0:
        return Descriptor(as_array(as_operand(np.empty(0))._replace(dtype=dtype, itemsize=dtype.itemsize)))
    address = as_address(pointer)
    owner = device_holding(address, nbytes, device, "assign")
    return Descriptor(from_pointer(address, nbytes // dtype.itemsize, dtype, device=owner))


def _reshaped(array: Any, shape: tuple[int, ...], items: int | None = None) -> Any:
    """The same items, or the first so many, in Fortran's order; None if no strides can give that view."""
    operand = as_operand(describe(array))
    stand_in = as_ndarray(operand, np.dtype(f"V{operand.itemsize}"))  # never read, so any address will do
    try:
        if items is not None:
            stand_in = np.reshape(stand_in, -1, order="F", copy=False)[:items]
        stand_in = np.reshape(stand_in, shape, order="F", copy=False)
    except ValueError:
        return None
    return as_array(operand._replace(shape=shape, strides=stand_in.strides))


def _copy_in_element_order(dst: Descriptor, src: Descriptor, truncate: bool) -> None:
    wanted, given = math.prod(dst.shape), math.prod(src.shape)
    can_be_cut = _can_be_cut(dst, src)
    if given != wanted and not (truncate and can_be_cut):
        remedy = "pass truncate=True to take the first of them" if can_be_cut else "the counts must be equal"
        raise ValueError(
            f"assign: dst, of shape {dst.shape}, has {wanted} elements, but src has {given}; {remedy}"
        )
    if wanted == 0:
        return
    if (view := _reshaped(src.array, dst.shape, wanted if can_be_cut else None)) is not None:
        copy(dst.array, view)
    elif (view := _reshaped(dst.array, src.shape)) is not None:
        copy(view, src.array)
    else:
        packed = empty(src.shape, src.dtype, device=device_of(describe(src.array)), order="F")
        copy_arrays(packed, src.array, UNCAPTURED)
        copy(dst.array, _reshaped(packed, dst.shape))


def _assign_array(dst: Descriptor, src: Descriptor, realloc: bool, truncate: bool) -> None:
    if src._array is None:
        raise ValueError("assign: src is not allocated")
    require_same_type("assign", dst._dtype, src._dtype)
    require_same_unit("assign", dst._array, src._array)
    if dst._array is not None and src._shape in (dst._shape, ()):
        copy(dst._array, src._array)
    elif realloc and dst._home and src.rank == dst.rank and not (truncate and _can_be_cut(dst, src)):
        storage = dst._new_storage(src.shape)
        copy(storage, src.array)  # before the old storage goes, which src may be a section of
        # LBOUND of a dimension with no elements is 1.
        dst._adopt(
            storage,
            tuple(bound if extent else 1 for bound, extent in zip(src.lower_bounds, src.shape, strict=True)),
        )
    else:
        _require_storage(dst)
        _copy_in_element_order(dst, src, truncate)


def _can_be_cut(dst: Descriptor, src: Descriptor) -> bool:
    is_longer = dst.is_allocated and math.prod(src.shape) > math.prod(dst.shape)
    return is_longer and is_contiguous(describe(src.array), "F")


def _require_storage(dst: Descriptor) -> None:
    if not dst.is_allocated:
        remedy = (
            "allocate it, or assign an array of its rank with realloc=True"
            if dst._home
            else "allocate it in Fortran"
        )
        raise ValueError(f"assign: dst is not allocated; {remedy}")


def _padded(value: Any, dtype: ItemType) -> Any:
    """Fortran pads a short string with blanks, where NumPy would use NULs."""
    if not isinstance(dtype, np.dtype):
        return value
    if dtype.names is not None and isinstance(value, tuple) and len(value) == len(dtype.names):
        return tuple(_padded(each, dtype[name].base) for each, name in zip(value, dtype.names, strict=True))
    if dtype.kind in "SU" and isinstance(value, bytes | str):
        return value.ljust(dtype.itemsize // (4 if dtype.kind == "U" else 1))
    return type(value)(_padded(each, dtype) for each in value) if type(value) in (tuple, list) else value


def _assign_scalar(dst: Descriptor, value: Any, realloc: bool) -> None:
    value = _padded(value, dst.dtype)
    if realloc and dst._home and dst.rank == 0 and not dst.is_allocated:
        storage = dst._new_storage(())
        fill(storage, value)
        dst._adopt(storage, ())
    else:
        _require_storage(dst)
        fill(dst.array, value)


def _read_side(given: Any) -> Descriptor:
    return given if isinstance(given, Descriptor) else Descriptor(given)


def _with_addresses(dst: Any, src: Any, nbytes: int | None, device: int | None) -> tuple[Descriptor, Any]:
    """An address becomes a contiguous array of the other side's type."""
    is_dst_address = address_in(dst) is not None
    is_src_address = address_in(src) is not None and nbytes is not None
    if not (is_dst_address or is_src_address):
        raise TypeError("assign: nbytes is for an address, but neither side is one")
    other = dst if not is_dst_address else None if is_src_address else src
    if other is not None and isinstance(other, _SCALARS) and not isinstance(other, np.generic):
        raise TypeError(
            "assign: an address does not say what it holds; pass a NumPy scalar, or nbytes with two addresses"
        )
    side = None if other is None else _read_side(other)
    dtype = side.dtype if side else _BYTE
    if device is None and side and side._device != HOST:
        device = side._device
    number = registry.target(device).number
    size = (
        operator.index(nbytes)
        if nbytes is not None
        else math.prod(side.shape if side else ()) * dtype.itemsize
    )
    dst = _at_address(dst, size, dtype, number) if is_dst_address else side
    return dst, _at_address(src, size, dtype, number) if is_src_address else side


def _read_sides(dst: Any, src: Any, nbytes: int | None, device: int | None) -> tuple[Descriptor, Any]:
    """Both become Descriptors, unless `src` is a scalar."""
    if nbytes is not None or address_in(dst) is not None:
        dst, src = _with_addresses(dst, src, nbytes, device)
    return _read_side(dst), src if isinstance(src, _SCALARS) else _read_side(src)


def assign(
    dst: Any,
    src: Any,
    *,
    realloc: bool = True,
    truncate: bool = False,
    nbytes: int | None = None,
    device: int | None = None,
) -> None:
    """Fortran's `dst = src`. Each side is a Descriptor, an array or an address, and `src` may be a scalar.

    With `realloc`, an allocatable `dst` takes the shape and bounds of `src` if its own shape differs.
    Otherwise the elements pair up in Fortran's order, and their counts must be equal; but with `truncate`, a
    longer contiguous `src` is cut. An address stands for `nbytes` contiguous bytes on `device` or on the
    host. An integer `src` is a scalar unless `nbytes` is given.
    """
    is_lost = type(dst) is not Descriptor and is_temporary(dst)
    if nbytes is not None or not (type(dst) is type(src) is Descriptor):
        dst, src = _read_sides(dst, src, nbytes, device)
    # Some cases write through a view of our own, which knows nothing of PyTorch's rules.
    tensor = dst._tensor
    written = None if tensor is None else describe_destination(tensor)
    if isinstance(src, Descriptor):
        _assign_array(dst, src, realloc, truncate)
    else:
        _assign_scalar(dst, src, realloc)
    note_written(written)
    if is_lost:
        raise temporary_error("assign")

"""Other views of an Operand's memory, by NumPy's rules."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..transfer.layouts import MAX_RANK
from .dtypes import ForeignType, ItemType
from .operand import Operand, as_ndarray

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


def out_of_bounds(index: Any, length: int) -> IndexError:
    return IndexError(f"index {index} is out of bounds for an axis of length {length}")


def select(whole: Operand, key: Any) -> Operand:
    """NumPy's basic indexing."""
    keys = list(key) if isinstance(key, tuple) else [key]
    ellipses = [position for position, each in enumerate(keys) if each is Ellipsis] or [len(keys)]
    unnamed = len(whole.shape) - sum(each is not None and each is not Ellipsis for each in keys)
    if unnamed < 0 or len(ellipses) > 1:
        raise IndexError(f"too many indices or ellipses for an array of shape {whole.shape}")
    keys[ellipses[0] : ellipses[0] + 1] = [slice(None)] * unnamed

    address, shape, strides = whole.address, [], []
    axes = zip(whole.shape, whole.strides, strict=True)
    for each in keys:
        length, stride = (1, 0) if each is None else next(axes)
        if each is None or isinstance(each, slice):
            steps = range(length)[each or slice(None)]
            address += steps.start * stride if steps else 0
            shape.append(len(steps))
            strides.append(stride * steps.step if len(steps) > 1 else stride)
        elif isinstance(each, int | np.integer) and not isinstance(each, bool):
            if not -length <= each < length:
                raise out_of_bounds(each, length)
            address += int(each) % length * stride
        else:
            raise TypeError(
                f"a DeviceArray takes integers, slices, ... and None, not {each!r}; see `copy_indexed`"
            )
    if len(shape) > MAX_RANK:
        raise IndexError(f"an array has at most {MAX_RANK} axes")
    return type(whole)(address, tuple(shape), tuple(strides), *whole[3:])

"""What we know of an array, whichever library it comes from."""

import functools
import math
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ..transfer.blocks import HOST
from ..transfer.layouts import MAX_RANK, SIZE_LIMIT
from .dtypes import ItemType


class Operand(NamedTuple):
    """An array of any library. `views.read_view` reads the fields by position, so their order matters."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    itemsize: int
    device: int
    stream: int  # with work that a copy must follow; 0 is the device's default
    is_writable: bool
    dtype: ItemType
    owner: object  # keeps the memory alive


class TensorOperand(Operand):
    """One whose owner is a PyTorch tensor, for which there are further rules."""

    __slots__ = ()


operand_of = functools.partial(tuple.__new__, Operand)  # twice as quick as calling the class


class OwnArray:
    """The base of DeviceArray, by which the layers beneath `arrays` recognise one without importing it."""

    __slots__ = ("__weakref__", "_operand")
    _operand: Operand


# Compiled code reads a NumPy array's own C struct, which is quicker than building an Operand.
Described = Operand | np.ndarray[Any, Any]
Geometry = tuple[tuple[int, ...], tuple[int, ...]]  # shape and strides


def as_operand(array: Described) -> Operand:
    if isinstance(array, Operand):
        return array
    address, is_writable = array.ctypes.data, array.flags.writeable
    return Operand(
        address, array.shape, array.strides, array.itemsize, HOST, 0, is_writable, array.dtype, array
    )


def device_of(array: Described) -> int:
    return array.device if isinstance(array, Operand) else HOST


def dense_strides(shape: tuple[int, ...], itemsize: int, order: str = "C") -> tuple[int, ...]:
    strides = []
    for length in reversed(shape) if order == "C" else shape:
        strides.append(itemsize)
        itemsize *= max(length, 1)
    return tuple(reversed(strides) if order == "C" else strides)


def is_dense(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int, order: str) -> bool:
    axes = zip(shape, strides, dense_strides(shape, itemsize, order), strict=True)
    return 0 in shape or all(length == 1 or stride == dense for length, stride, dense in axes)


def is_contiguous(array: Described, orders: str = "CF") -> bool:
    if isinstance(array, np.ndarray):
        return any(array.flags[order] for order in orders)  # type: ignore[index]
    return any(is_dense(array.shape, array.strides, array.itemsize, order) for order in orders)


def checked_geometry(
    shape: int | Iterable[int], strides: Iterable[int] | None, itemsize: int, order: str = "C"
) -> Geometry:
    """A caller's shape and strides, as tuples whose every product fits compiled code's integers."""
    lengths = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    if len(lengths) > MAX_RANK or min(lengths, default=0) < 0:
        raise ValueError(f"shape {lengths} must have at most {MAX_RANK} lengths, none negative")
    steps = (
        dense_strides(lengths, itemsize, order) if strides is None else tuple(map(operator.index, strides))
    )
    if len(steps) != len(lengths):
        raise ValueError(f"strides {steps} do not match shape {lengths}")
    reach = sum(max(length, 1) * abs(step) for length, step in zip(lengths, steps, strict=True))
    if max(reach, math.prod(filter(None, lengths)) * max(itemsize, 1)) >= SIZE_LIMIT:
        raise ValueError(f"shape {lengths} with strides {steps} is too large for any memory")
    return lengths, steps


@functools.lru_cache(maxsize=1024)
def geometry_like(
    shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int, new_size: int, order: str
) -> Geometry:
    """A dense one for items of `new_size`, by NumPy's rule for `order`."""
    if order == "A":
        is_fortran = is_dense(shape, strides, itemsize, "F") and not is_dense(shape, strides, itemsize, "C")
        order = "F" if is_fortran else "C"
    if order != "K":
        return checked_geometry(shape, None, new_size, order)
    # A broadcast axis, or one of length 1, says nothing of the order, and keeps its place.
    telling = [axis for axis, stride in enumerate(strides) if stride and shape[axis] > 1]
    slowest_first = iter(sorted(telling, key=lambda axis: -abs(strides[axis])))
    axes = [next(slowest_first) if axis in telling else axis for axis in range(len(shape))]
    _, steps = checked_geometry([shape[axis] for axis in axes], None, new_size)
    return tuple(shape), tuple(steps[axes.index(axis)] for axis in range(len(shape)))


class _Interface:
    __slots__ = ("__array_interface__", "owner")

    def __init__(self, operand: Operand, typestr: str) -> None:
        self.owner, self.__array_interface__ = operand.owner, array_interface(operand, typestr)


def array_interface(operand: Operand, typestr: str) -> dict[str, Any]:
    """The keys that NumPy's and CUDA's array interfaces both require."""
    data = (operand.address, not operand.is_writable)
    return {
        "version": 3,
        "shape": operand.shape,
        "strides": operand.strides,
        "data": data,
        "typestr": typestr,
    }


def as_ndarray(operand: Operand, dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    """A NumPy view that keeps the owner alive. Reading it crashes unless the memory is the host's."""
    if dtype.isbuiltin == 1 and dtype.kind in "biufc":  # its `str` says all that there is to say
        return np.asarray(_Interface(operand, dtype.str))
    return np.asarray(_Interface(operand, f"|V{dtype.itemsize}")).view(dtype)


def part_of_items(array: Described, offset: int, size: int) -> Described:
    """The same bytes of each item, as for a run of a record's fields."""
    if size == array.itemsize:
        return array
    operand = as_operand(array)
    return operand._replace(address=operand.address + offset, itemsize=size)

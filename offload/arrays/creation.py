"""New arrays, and arrays over memory that already exists."""

import functools
import operator
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from ..core.errors import OutOfMemoryError, last_exception
from ..device import registry
from ..device.contract import DEVICE_MEMORY, MANAGED_MEMORY, PINNED_MEMORY
from ..device.registry import DeviceLike, Target
from ..dispatch.validation import validate_range
from ..interop.casting import UNSAFE
from ..interop.dtypes import ItemType, item_type, numpy_type, refuse_objects
from ..interop.libraries import check_library, new_in_library
from ..interop.operand import (
    Geometry,
    Operand,
    as_ndarray,
    as_operand,
    checked_geometry,
    dense_strides,
    geometry_like,
)
from ..interop.readers import as_address, is_dataset
from ..interop.sources import describe_source
from ..interop.views import Form, addresses_of
from ..native import with_gil
from ..transfer.blocks import HOST
from ..transfer.layouts import SIZE_LIMIT
from .datasets import dataset_type
from .device_array import DeviceArray, allocate_operand

_KINDS = {
    "device": DEVICE_MEMORY,
    "managed": MANAGED_MEMORY,
    "unified": MANAGED_MEMORY,
    "pinned": PINNED_MEMORY,
}

_validate_range = with_gil(validate_range)


class Recipe(NamedTuple):
    """The checked arguments for a new array."""

    target: Target
    geometry: Geometry
    dtype: ItemType
    kind: int = DEVICE_MEMORY
    xp: ModuleType | None = None


def new_array(operation: str, recipe: Recipe) -> Any:
    target, geometry, dtype, kind, xp = recipe
    if xp:
        return new_in_library(operation, xp, target, geometry, dtype, kind)
    try:
        if target.number == HOST:
            return np.ndarray(geometry[0], numpy_type(operation, dtype), strides=geometry[1])
        operand = allocate_operand(target, geometry, dtype, kind)
    except MemoryError as error:
        raise OutOfMemoryError(f"{operation}: {error}") from None
    return (
        as_ndarray(operand, numpy_type(operation, dtype)) if kind == PINNED_MEMORY else DeviceArray(operand)
    )


def _find_memory(operation: str, device: DeviceLike, kind: str) -> tuple[Target, int]:
    if kind not in _KINDS:
        raise ValueError(f"{operation}: kind is {kind!r}; use one of {', '.join(_KINDS)}")
    target = registry.target(device)
    if kind == "pinned":
        target = registry.first_with_memory(target) or registry.host()
    return target, _KINDS[kind]


def _check_recipe(device: int, kind: str, order: str, xp: Any, dtype: Any, *shape: int) -> Recipe:
    if order not in ("C", "F"):
        raise ValueError(f"empty: order is {order!r}; use 'C' or 'F'")
    (target, memory), wanted = _find_memory("empty", device, kind), item_type("empty", dtype)
    geometry = checked_geometry(shape, None, wanted.itemsize, order)
    return Recipe(target, geometry, wanted, memory, check_library("empty", xp))


# A loop makes the same arrays again and again, and the checks take longer than taking memory from the cache.
_known_recipe = functools.lru_cache(maxsize=256, typed=True)(_check_recipe)


def empty(
    shape: int | Iterable[int],
    dtype: Any,
    *,
    device: DeviceLike = None,
    kind: str = "device",
    order: str = "C",
    xp: ModuleType | None = None,
) -> Any:
    """An uninitialised array: NumPy's on the host and for `kind="pinned"`, else a DeviceArray.

    `kind` is "device", "managed" (or "unified") or "pinned". Without a GPU, pinned is ordinary memory. With
    `xp=torch` or `xp=cupy`, that library allocates it, and it is that library's array.
    """
    number = device if type(device) is int and device >= HOST else registry.device_number(device)
    lengths: Any = (shape,) if type(shape) is int or not np.iterable(shape) else shape
    # Equal dtypes can differ in their metadata, so only the plain ones can serve as a key.
    is_plain = isinstance(dtype, (str, type)) or getattr(dtype, "isbuiltin", 0) == 1
    check: Callable[..., Recipe] = _known_recipe if is_plain else _check_recipe
    return new_array("empty", check(number, kind, order, xp, dtype, *map(operator.index, lengths)))


def check_order(operation: str, order: str) -> None:
    if order not in ("C", "F", "A", "K"):
        raise ValueError(f"{operation}: order is {order!r}; use 'C', 'F', 'A' or 'K'")


def type_like(dtype: ItemType, xp: ModuleType | None) -> ItemType:
    """Other libraries have only the machine's byte order."""
    return dtype.newbyteorder("=") if xp and isinstance(dtype, np.dtype) and not dtype.isnative else dtype


def form_of_any(operation: str, a: Any) -> tuple[Any, Form]:
    """A source that has been described, unless it is a dataset; and its Form."""
    if is_dataset(a):
        dtype = dataset_type(operation, a)
        return a, (id(a), HOST, a.shape, dense_strides(a.shape, dtype.itemsize), dtype.itemsize, dtype)
    array = as_operand(describe_source(operation, a, None, UNSAFE))
    refuse_objects(operation, array.dtype)
    return array, (
        array.address,
        array.device,
        tuple(array.shape),
        array.strides,
        array.itemsize,
        array.dtype,
    )


def empty_like(
    a: Any,
    dtype: Any = None,
    *,
    device: DeviceLike = None,
    kind: str = "device",
    order: str = "K",
    xp: ModuleType | None = None,
) -> Any:
    """`empty`, with the shape of `a`; and by default with its dtype, its device and its order of axes."""
    check_order("empty_like", order)
    xp = check_library("empty_like", xp)
    _, (_, own_device, shape, strides, itemsize, own_type) = form_of_any("empty_like", a)
    wanted = type_like(own_type, xp) if dtype is None else item_type("empty_like", dtype)
    target, memory = _find_memory("empty_like", own_device if device is None else device, kind)
    geometry = geometry_like(shape, strides, itemsize, wanted.itemsize, order)
    return new_array("empty_like", Recipe(target, geometry, wanted, memory, xp))


def from_pointer(
    ptr: Any,
    shape: int | Iterable[int],
    dtype: Any,
    *,
    strides: Iterable[int] | None = None,
    device: DeviceLike = None,
    owner: object = None,
) -> Any:
    """An array over memory that the caller manages: NumPy's on the host, else a DeviceArray.

    `strides` are in bytes. The array keeps `owner` alive. Raises ValueError if the device does not own
    all of the memory.
    """
    target, wanted, address = registry.target(device), item_type("from_pointer", dtype), as_address(ptr)
    geometry = checked_geometry(shape, strides, wanted.itemsize)
    if not 0 <= address < SIZE_LIMIT or (address == 0 and 0 not in geometry[0]):
        raise ValueError(f"from_pointer: {address:#x} is not a valid address")
    operand = Operand(address, *geometry, wanted.itemsize, target.number, 0, True, wanted, owner)
    _require_ownership(operand)
    if target.number != HOST:
        return DeviceArray(operand)
    on_host = numpy_type("from_pointer", wanted)
    return as_ndarray(operand, on_host) if address else np.empty(geometry[0], on_host)


def _require_ownership(operand: Operand) -> None:
    _, start, stop = addresses_of(operand)
    if (
        start < stop
        and operand.itemsize
        and not _validate_range(operand.device, start, stop - start, True, b"the array")
    ):
        raise last_exception("from_pointer")

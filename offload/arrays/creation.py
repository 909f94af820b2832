"""New arrays, and arrays over memory that already exists."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from ..core.errors import OutOfMemoryError, last_exception
from ..device import registry
from ..device.contract import DEVICE_MEMORY, MANAGED_MEMORY, PINNED_MEMORY
from ..device.registry import Target
from ..dispatch.validation import validate_range
from ..interop.dtypes import ForeignType, ItemType, refuse_objects
from ..interop.operand import Geometry, Operand, as_ndarray, checked_geometry
from ..interop.readers import as_address
from ..interop.views import addresses_of
from ..native import with_gil
from ..transfer.blocks import HOST
from ..transfer.layouts import SIZE_LIMIT
from .device_array import DeviceArray, allocate_operand

_KINDS = {
    "device": DEVICE_MEMORY,
    "managed": MANAGED_MEMORY,
    "unified": MANAGED_MEMORY,
    "pinned": PINNED_MEMORY,
}

_validate_range = with_gil(validate_range)


def _item_type(operation: str, dtype: npt.DTypeLike | ForeignType) -> ItemType:
    item_type = dtype if isinstance(dtype, ForeignType) else np.dtype(dtype)
    refuse_objects(operation, item_type)
    if isinstance(item_type, np.dtype) and item_type.kind in "SU" and item_type.itemsize == 0:
        return np.dtype((item_type, 1))  # as NumPy does for a string of no given length
    if isinstance(item_type, np.dtype) and item_type.shape:
        raise TypeError(f"{operation}: move the shape in dtype {item_type} to the array's shape")
    return item_type


def _numpy_type(operation: str, dtype: ItemType) -> np.dtype[Any]:
    if isinstance(dtype, ForeignType):
        bits = 8 * dtype.itemsize
        raise TypeError(
            f"{operation}: NumPy has no {dtype}; view the array as integers first, "
            f"with `t.view(torch.int{bits})` or `d.view('uint{bits}')`"
        )
    return dtype


class Recipe(NamedTuple):
    """The checked arguments for a new array."""

    target: Target
    geometry: Geometry
    dtype: ItemType
    kind: int = DEVICE_MEMORY


def new_array(operation: str, recipe: Recipe) -> Any:
    target, geometry, dtype, kind = recipe
    try:
        if target.number == HOST:
            return np.ndarray(geometry[0], _numpy_type(operation, dtype), strides=geometry[1])
        operand = allocate_operand(target, geometry, dtype, kind)
    except MemoryError as error:
        raise OutOfMemoryError(f"{operation}: {error}") from None
    return (
        as_ndarray(operand, _numpy_type(operation, dtype)) if kind == PINNED_MEMORY else DeviceArray(operand)
    )


def _check_recipe(device: int, kind: str, order: str, dtype: Any, *shape: int) -> Recipe:
    if kind not in _KINDS:
        raise ValueError(f"empty: kind is {kind!r}; use one of {', '.join(_KINDS)}")
    if order not in ("C", "F"):
        raise ValueError(f"empty: order is {order!r}; use 'C' or 'F'")
    target = registry.target(device)
    if kind == "pinned":
        target = registry.first_with_memory(target) or registry.host()
    item_type = _item_type("empty", dtype)
    return Recipe(target, checked_geometry(shape, None, item_type.itemsize, order), item_type, _KINDS[kind])


# A loop makes the same arrays again and again, and the checks take longer than taking memory from the cache.
_known_recipe = functools.lru_cache(maxsize=256, typed=True)(_check_recipe)


def empty(
    shape: int | Iterable[int],
    dtype: npt.DTypeLike | ForeignType,
    *,
    device: int | None = None,
    kind: str = "device",
    order: str = "C",
) -> Any:
    """An uninitialised array: NumPy's on the host and for `kind="pinned"`, else a DeviceArray.

    `kind` is "device", "managed" (or "unified") or "pinned". Without a GPU, pinned is ordinary memory.
    """
    number = registry.default_device() if device is None else device
    lengths: Any = (shape,) if type(shape) is int or not np.iterable(shape) else shape
    # Equal dtypes can differ in their metadata, so only the plain ones can serve as a key.
    is_plain = isinstance(dtype, (str, type)) or getattr(dtype, "isbuiltin", 0) == 1
    check: Callable[..., Recipe] = _known_recipe if is_plain else _check_recipe
    return new_array("empty", check(number, kind, order, dtype, *map(operator.index, lengths)))


def from_pointer(
    ptr: Any,
    shape: int | Iterable[int],
    dtype: npt.DTypeLike | ForeignType,
    *,
    strides: Iterable[int] | None = None,
    device: int | None = None,
    owner: object = None,
) -> Any:
    """An array over memory that the caller manages: NumPy's on the host, else a DeviceArray.

    `strides` are in bytes. The array keeps `owner` alive. Raises ValueError if the device does not own
    all of the memory.
    """
    target, item_type, address = (
        registry.target(device),
        _item_type("from_pointer", dtype),
        as_address(ptr),
    )
    geometry = checked_geometry(shape, strides, item_type.itemsize)
    if not 0 <= address < SIZE_LIMIT or (address == 0 and 0 not in geometry[0]):
        raise ValueError(f"from_pointer: {address:#x} is not a valid address")
    operand = Operand(address, *geometry, item_type.itemsize, target.number, 0, True, item_type, owner)
    _require_ownership(operand)
    if target.number != HOST:
        return DeviceArray(operand)
    numpy_type = _numpy_type("from_pointer", item_type)
    return as_ndarray(operand, numpy_type) if address else np.empty(geometry[0], numpy_type)


def _require_ownership(operand: Operand) -> None:
    _, start, stop = addresses_of(operand)
    if (
        start < stop
        and operand.itemsize
        and not _validate_range(operand.device, start, stop - start, True, b"the array")
    ):
        raise last_exception("from_pointer")

"""`to_device` and `to_host`: new copies of an array, or of all the arrays in a mapping."""

import functools
import math
from collections.abc import Mapping
from typing import Any, overload

import numpy as np

from ..core.errors import OutOfMemoryError
from ..device import registry
from ..device.allocation import new_allocation
from ..device.registry import Target
from ..dispatch.submission import BLOCKING
from ..interop.dtypes import refuse_objects
from ..interop.operand import (
    Described,
    Geometry,
    as_operand,
    checked_geometry,
    device_of,
    is_dense,
    operand_of,
)
from ..interop.readers import describe, is_array
from ..interop.views import Form, form_of
from ..native.libc import PAGE_BYTES
from ..transfer.blocks import HOST
from .copying import copy_bytes
from .creation import Recipe, new_array
from .device_array import DeviceArray
from .many import copy_together

_FRESH_BYTES = 32 << 20  # malloc gets blocks this large from the system, with no pages behind them yet
# A mapping's arrays share allocations, since the driver takes longer to make one than to fill it. Any one of
# them keeps its whole slab alive, so slabs are small.
_SLAB_BYTES = 16 << 20
_ALIGNMENT = 256  # that of the driver's own allocations

Path = tuple[Any, ...]  # of keys


@functools.lru_cache(maxsize=1024)
def _dense_like(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[Geometry, int]:
    """Also the bytes that it takes in a slab."""
    is_fortran = is_dense(shape, strides, itemsize, "F") and not is_dense(shape, strides, itemsize, "C")
    geometry = checked_geometry(shape, None, itemsize, "F" if is_fortran else "C")
    return geometry, -(-max(math.prod(shape) * itemsize, 1) // _ALIGNMENT) * _ALIGNMENT


def _prepare_for_download(operation: str, array: np.ndarray[Any, Any]) -> None:
    """Touch every page of a large new array, on all threads.

    Left to staging, the threads would wait for each other to fault in the same few huge pages, chunk after
    chunk.
    """
    if array.nbytes >= _FRESH_BYTES:
        copy_bytes(
            operation, array.reshape(-1, order="A").view(np.uint8)[::PAGE_BYTES], np.zeros((), np.uint8)
        )


def _duplicate(operation: str, array: Described, target: Target) -> Any:
    refuse_objects(operation, array.dtype)
    geometry, _ = _dense_like(array.shape, array.strides, array.itemsize)
    duplicate = new_array(operation, Recipe(target, geometry, array.dtype))
    if target.number == HOST and device_of(array) != HOST:
        _prepare_for_download(operation, duplicate)
    copy_bytes(operation, describe(duplicate), array)
    return duplicate


class _MappingCopy:
    """Arrays that are the same view of the same memory have one Form, and get one copy."""

    def __init__(self, operation: str, mapping: Mapping[Any, Any]) -> None:
        self._operation = operation
        self._sources: dict[Form, Any] = {}
        self._places: list[tuple[dict[Any, Any], Any, Form]] = []
        self._result = self._copy_structure(mapping, ())

    def _copy_structure(self, mapping: Mapping[Any, Any], path: Path) -> dict[Any, Any]:
        result = dict(mapping)
        for key, value in result.items():
            form = form_of(value)
            if form is None and isinstance(value, Mapping):
                result[key] = self._copy_structure(value, (*path, key))
            elif form is None:
                form = self._unusual_form(value, (*path, key))
            else:
                self._sources[form] = value
            if form:
                self._places.append((result, key, form))
        return result

    def _unusual_form(self, value: Any, path: Path) -> Form | None:
        try:
            if not is_array(value):
                return None
            array = as_operand(describe(value))
            refuse_objects(self._operation, array.dtype)
        except (TypeError, ValueError) as error:
            error.args = (f"{error} (at {''.join(f'[{key!r}]' for key in path)})",)
            raise
        form = array.address, array.device, tuple(array.shape), array.strides, array.itemsize, array.dtype
        self._sources[form] = array
        return form

    def _new_on_host(self, target: Target) -> list[Any]:
        arrays = []
        for _, device, shape, strides, itemsize, dtype in self._sources:
            arrays.append(
                new_array(self._operation, Recipe(target, _dense_like(shape, strides, itemsize)[0], dtype))
            )
            if device != HOST:
                _prepare_for_download(self._operation, arrays[-1])
        return arrays

    def _new_on_device(self, target: Target) -> list[Any]:
        places, slab_sizes = [], [0]
        for _, _, shape, strides, itemsize, dtype in self._sources:
            geometry, nbytes = _dense_like(shape, strides, itemsize)
            if slab_sizes[-1] and slab_sizes[-1] + nbytes > _SLAB_BYTES:
                slab_sizes.append(0)
            places.append((len(slab_sizes) - 1, slab_sizes[-1], geometry, itemsize, dtype))
            slab_sizes[-1] += nbytes
        try:
            slabs = [new_allocation(target, nbytes) for nbytes in slab_sizes if nbytes]
        except MemoryError as error:
            raise OutOfMemoryError(f"{self._operation}: {error}") from None
        starts, device = [slab.address for slab in slabs], target.number
        return [
            DeviceArray(
                operand_of(
                    (starts[slab] + offset, shape, strides, itemsize, device, 0, True, dtype, slabs[slab])
                )
            )
            for slab, offset, (shape, strides), itemsize, dtype in places
        ]

    def make(self, target: Target) -> dict[Any, Any]:
        arrays = self._new_on_host(target) if target.number == HOST else self._new_on_device(target)
        copy_together(self._operation.encode(), arrays, self._sources.values(), BLOCKING)
        by_form = dict(zip(self._sources, arrays, strict=True))
        for result, key, form in self._places:
            result[key] = by_form[form]
        return self._result


def _copy_to(operation: str, a: Any, target: Target) -> Any:
    if type(a) is not np.ndarray and isinstance(a, Mapping):
        return _MappingCopy(operation, a).make(target)
    return _duplicate(operation, describe(a), target)


def to_device(a: Any, *, device: int | None = None) -> Any:
    """A new copy of `a` on a device: Fortran-ordered if `a` is, else C-ordered. On the host it is NumPy's.

    For a mapping, nested or not, it is a dict with a copy of each array, all moved as one batch. Other values
    pass through, and arrays that are the same view of the same memory stay one array.
    """
    return _copy_to("to_device", a, registry.target(device))


@overload
def to_host(a: Mapping[Any, Any]) -> dict[Any, Any]: ...  # type: ignore[overload-overlap]
@overload
def to_host(a: object) -> np.ndarray[Any, Any]: ...
def to_host(a: Any) -> Any:
    """A new NumPy copy of `a`, or a dict of those for a mapping. All else is as in `to_device`."""
    return _copy_to("to_host", a, registry.host())

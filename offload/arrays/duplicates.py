"""`to_device` and `to_host`: new copies of an array, or of all the arrays in a mapping."""

import functools
import math
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

from ..conversion.formats import FLOAT, casting_needed
from ..core.errors import OutOfMemoryError
from ..device import registry
from ..device.allocation import new_allocation
from ..device.contract import DEVICE_MEMORY
from ..device.registry import DeviceLike, Target
from ..dispatch.submission import BLOCKING
from ..interop.casting import EXACT, UNSAFE, format_of
from ..interop.dtypes import ItemType, item_type, refuse_objects
from ..interop.libraries import check_library
from ..interop.operand import geometry_like, operand_of
from ..interop.readers import DatasetError, describe, is_array, is_dataset
from ..interop.sources import describe_source
from ..interop.views import Form, form_of
from ..transfer.blocks import HOST
from .creation import Recipe, check_order, form_of_any, new_array, type_like
from .datasets import copy_with_dataset
from .device_array import DeviceArray
from .items import copy_bytes, copy_items
from .many import copy_together

# A mapping's arrays share allocations, since the driver takes longer to make one than to fill it. Any one of
# them keeps its whole slab alive, so slabs are small.
_SLAB_BYTES = 16 << 20
_ALIGNMENT = 256  # that of the driver's own allocations

Path = tuple[Any, ...]  # of keys
Shape = tuple[int, ...]

_recipe_of = functools.partial(tuple.__new__, Recipe)  # twice as quick as calling the class


@functools.lru_cache(maxsize=64)
def _would_be_rounded(own: ItemType, wanted: ItemType) -> bool:
    """Whether these are integers, such as a state dict's counters, that a float type would spoil."""
    start, to = format_of(own), format_of(wanted)
    return bool(start and to and start.kind < FLOAT <= to.kind and casting_needed(to, start) != EXACT)


class _Request:
    """The checked options of one call."""

    __slots__ = ("dtype", "operation", "order", "target", "xp")

    def __init__(self, operation: str, target: Target, dtype: Any, order: str | None, xp: Any) -> None:
        self.operation, self.target = operation, target
        self.xp = None if xp is None else check_library(operation, xp)
        self.dtype = None if dtype is None else item_type(operation, dtype)
        if order is None:
            order = "K" if self.xp and self.xp.__name__ == "torch" else "A"
        check_order(operation, order)
        self.order = order

    def recipe(
        self, shape: Shape, strides: Shape, itemsize: int, own: ItemType, is_in_mapping: bool = False
    ) -> Recipe:
        dtype = self.dtype
        if dtype is None or (is_in_mapping and _would_be_rounded(own, dtype)):
            dtype = type_like(own, self.xp) if self.xp else own
        geometry = geometry_like(shape, strides, itemsize, dtype.itemsize, self.order)
        return _recipe_of((self.target, geometry, dtype, DEVICE_MEMORY, self.xp))


_known_request = functools.cache(_Request)  # for a call with no options, whose time the checks would add to


def _duplicate(request: _Request, a: Any) -> Any:
    operation = request.operation
    try:
        source = a if type(a) is np.ndarray else describe_source(operation, a, None, UNSAFE)
    except DatasetError:
        duplicate = new_array(operation, request.recipe(*form_of_any(operation, a)[1][2:]))
        copy_with_dataset(operation, duplicate, a, UNSAFE)
        return duplicate
    refuse_objects(operation, source.dtype)
    recipe = request.recipe(source.shape, source.strides, source.itemsize, source.dtype)
    duplicate = new_array(operation, recipe)
    if recipe.dtype is source.dtype:  # a record's gaps too, which makes it one flat copy
        copy_bytes(operation, describe(duplicate), source)
    else:
        copy_items(operation, describe(duplicate), source, BLOCKING, False, UNSAFE)
    return duplicate


def _new_in_slabs(operation: str, target: Target, recipes: list[Recipe]) -> list[Any]:
    places, slab_sizes = [], [0]
    for _, geometry, dtype, _, _ in recipes:
        nbytes = -(-max(math.prod(geometry[0]) * dtype.itemsize, 1) // _ALIGNMENT) * _ALIGNMENT
        if slab_sizes[-1] and slab_sizes[-1] + nbytes > _SLAB_BYTES:
            slab_sizes.append(0)
        places.append((len(slab_sizes) - 1, slab_sizes[-1], geometry, dtype))
        slab_sizes[-1] += nbytes
    try:
        slabs = [new_allocation(target, nbytes) for nbytes in slab_sizes if nbytes]
    except MemoryError as error:
        raise OutOfMemoryError(f"{operation}: {error}") from None
    starts, device = [slab.address for slab in slabs], target.number
    return [
        DeviceArray(
            operand_of(
                (starts[slab] + offset, shape, strides, dtype.itemsize, device, 0, True, dtype, slabs[slab])
            )
        )
        for slab, offset, (shape, strides), dtype in places
    ]


class _MappingCopy:
    """Arrays that are the same view of the same memory have one Form, and get one copy."""

    def __init__(self, request: _Request, mapping: Mapping[Any, Any]) -> None:
        self._request = request
        self._sources: dict[Form, Any] = {}
        self._datasets: list[Form] = []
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
            if not (
                is_array(value) or (hasattr(type(value), "__array__") and not isinstance(value, np.generic))
            ):
                return None
            source, form = form_of_any(self._request.operation, value)
        except (TypeError, ValueError) as error:
            error.args = (f"{error} (at {''.join(f'[{key!r}]' for key in path)})",)
            raise
        self._datasets += [form] if is_dataset(value) and form not in self._sources else []
        self._sources[form] = source
        return form

    def make(self) -> dict[Any, Any]:
        request, operation = self._request, self._request.operation
        recipes = [request.recipe(*form[2:], True) for form in self._sources]
        if request.xp or request.target.number == HOST:
            arrays = [new_array(operation, recipe) for recipe in recipes]
        else:
            arrays = _new_in_slabs(operation, request.target, recipes)
        by_form = dict(zip(self._sources, arrays, strict=True))
        for result, key, form in self._places:
            result[key] = by_form[form]
        for form in self._datasets:
            copy_with_dataset(operation, by_form.pop(form), self._sources.pop(form), UNSAFE)
        casting = EXACT if request.dtype is None else UNSAFE
        copy_together(operation.encode(), by_form.values(), self._sources.values(), BLOCKING, casting)
        return self._result


def _copy_to(operation: str, target: Target, a: Any, dtype: Any, order: str | None, xp: Any) -> Any:
    request = (_known_request if dtype is order is xp is None else _Request)(
        operation, target, dtype, order, xp
    )
    if type(a) is not np.ndarray and isinstance(a, Mapping):
        return _MappingCopy(request, a).make()
    return _duplicate(request, a)


def to_device(
    a: Any,
    *,
    device: DeviceLike = None,
    dtype: Any = None,
    order: str | None = None,
    xp: ModuleType | None = None,
) -> Any:
    """A new copy of `a` on a device. It is a DeviceArray, NumPy's on the host, or else that of `xp`.

    `dtype` converts as `astype` does. By default it is Fortran-ordered if `a` is, and else C-ordered; but
    with `xp=torch` it keeps the order of the axes of `a`, as `order="K"` does.

    For a mapping, nested or not, it is a dict with a copy of each array, all moved as one batch. Other values
    pass through, and arrays that are the same view of the same memory stay one array. There, integers that a
    float `dtype` would round keep their type.
    """
    return _copy_to("to_device", registry.target(device), a, dtype, order, xp)


def to_host(a: Any, *, dtype: Any = None, order: str | None = None, xp: ModuleType | None = None) -> Any:
    """`to_device`, with the host as the device."""
    return _copy_to("to_host", registry.host(), a, dtype, order, xp)

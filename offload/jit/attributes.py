"""The attributes and methods that our objects have in compiled code."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import TypingError, from_dtype, types
from numba.extending import type_callable

from ..native.numba_internals import (
    AttributeTemplate,
    cgutils,
    infer_getattr,
    lower_builtin,
    lower_getattr_generic,
)
from ..native.primitives import I64, CallSite
from .calls import emit_internal
from .indexing import VIEW_METHODS, method_template, transposed
from .overloads import METHOD_TEMPLATES
from .types import DeviceArrayType, HandleType, PlanType, QueueType, members_of


class _Attribute(NamedTuple):
    type: Any
    emit: Callable[[CallSite], Any] | None = None  # a method needs none


def _members(site: CallSite) -> Any:
    return members_of(site.context, site.builder, site.types[0], site.values[0])


def _size(site: CallSite) -> Any:
    lengths = cgutils.unpack_tuple(site.builder, _members(site).shape, site.types[0].ndim)
    return functools.reduce(site.builder.mul, lengths, I64(1))


def _pointer(site: CallSite) -> Any:
    """Python has to hear that somebody has the address."""
    return emit_internal(site, "share", types.uintp, array=(site.types[0], site.values[0]))


def _dtype(kind: DeviceArrayType) -> _Attribute:
    if not (
        isinstance(kind.item_type, np.dtype) and kind.item_type.isnative and kind.item_type.isbuiltin != 2
    ):
        raise TypingError(f"numba has no dtype {kind.item_type}; use `itemsize`")
    return _Attribute(types.DType(from_dtype(kind.item_type)), lambda site: site.context.get_dummy_value())


def _array_attribute(kind: DeviceArrayType, name: str) -> _Attribute:
    itemsize = I64(kind.item_type.itemsize)
    attributes = {
        "shape": _Attribute(kind.per_axis, lambda site: _members(site).shape),
        "strides": _Attribute(kind.per_axis, lambda site: _members(site).strides),
        "device": _Attribute(types.int64, lambda site: _members(site).device),
        "ndim": _Attribute(types.int64, lambda site: I64(kind.ndim)),
        "itemsize": _Attribute(types.int64, lambda site: itemsize),
        "size": _Attribute(types.int64, _size),
        "nbytes": _Attribute(types.int64, lambda site: site.builder.mul(_size(site), itemsize)),
        "ptr": _Attribute(types.uintp, _pointer),
        "T": _Attribute(kind, transposed),
    }
    if name in attributes:
        return attributes[name]
    if name in VIEW_METHODS:
        return _Attribute(types.BoundFunction(method_template(name, kind), kind))
    if name == "dtype":
        return _dtype(kind)
    raise TypingError(
        f"a DeviceArray has no `{name}` in compiled code; make such a view in Python, or read its items with "
        "`offload.copy` into a NumPy array"
    )


def _device_of_queue(site: CallSite) -> Any:
    return emit_internal(site, "device", types.int64, instance=(site.types[0], site.values[0]))


def _attribute(kind: Any, name: str) -> _Attribute | None:
    if isinstance(kind, DeviceArrayType):
        return None if name.startswith("__") else _array_attribute(kind, name)
    if template := METHOD_TEMPLATES.get((type(kind), name)):
        return _Attribute(types.BoundFunction(template, kind))
    return _Attribute(types.int64, _device_of_queue) if (type(kind), name) == (QueueType, "device") else None


def _resolve(_: Any, kind: Any, name: str) -> Any:
    attribute = _attribute(kind, name)
    return attribute and attribute.type


def _lower_attribute(context: Any, builder: Any, kind: Any, value: Any, name: str) -> Any:
    attribute = _attribute(kind, name)
    assert attribute and attribute.emit
    return attribute.emit(CallSite(context, builder, (kind,), (value,)))


def _type_length(_: Any) -> Callable[[Any], Any]:
    def typer(kind: Any) -> Any:
        has_length = isinstance(kind, PlanType) or (isinstance(kind, DeviceArrayType) and kind.ndim > 0)
        return types.int64 if has_length else None

    return typer


def _lower_length(context: Any, builder: Any, call: Any, values: tuple[Any, ...]) -> Any:
    site = CallSite(context, builder, call.args, values)
    if isinstance(call.args[0], PlanType):
        return emit_internal(site, "length", types.int64, instance=(call.args[0], values[0]))
    return builder.extract_value(_members(site).shape, 0)


def _type_iteration(_: Any) -> Callable[[Any], None]:
    def typer(kind: Any) -> None:
        if isinstance(kind, DeviceArrayType):
            raise TypingError("compiled code cannot iterate over a DeviceArray; loop over `range(len(d))`")

    return typer


type_callable(len)(_type_length)
type_callable("getiter")(_type_iteration)
for _owner in (DeviceArrayType, HandleType):
    infer_getattr(
        type(
            f"{_owner.__name__}Attributes", (AttributeTemplate,), {"key": _owner, "generic_resolve": _resolve}
        )
    )
    lower_getattr_generic(_owner)(_lower_attribute)
for _owner in (DeviceArrayType, PlanType):
    lower_builtin(len, _owner)(_lower_length)

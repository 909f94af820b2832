"""Compiling the code that writes a call's arguments on the stack, as Values."""

from typing import Any

import numpy as np
from numba import types
from numba.np.numpy_support import as_dtype

from ..native import size_of
from ..native.numba_internals import cgutils, items_of_list
from ..native.primitives import I64, CallSite, pointer, stack_slot
from ..transfer.blocks import HOST
from .types import ARRAY_WORDS, DeviceArrayType, HandleType, members_of
from .values import ABSENT, ARRAY, CONSTANT, HANDLE, INTEGERS, NUMBER, OTHER, Kind, Value


def _number_type(kind: Any) -> Any:
    """The widest of its sort, which is what Python would get."""
    if isinstance(kind, types.Integer):
        return types.int64 if kind.signed else types.uint64
    if isinstance(kind, types.Float | types.Complex):
        return types.float64 if isinstance(kind, types.Float) else types.complex128
    return types.boolean if isinstance(kind, types.Boolean) else None


def kind_of(kind: Any) -> Kind:
    """For a numba type."""
    if isinstance(kind, types.Omitted):
        return Kind(NUMBER, np.dtype(np.int64)) if type(kind.value) is int else Kind(CONSTANT, kind.value)
    if isinstance(kind, types.StringLiteral | types.NoneType):
        return Kind(CONSTANT, getattr(kind, "literal_value", None))
    if isinstance(kind, DeviceArrayType):
        return Kind(ARRAY, kind.item_type, kind.ndim)
    if isinstance(kind, types.Array):
        return Kind(ARRAY, as_dtype(kind.dtype), kind.ndim)
    if number := _number_type(kind):
        return Kind(NUMBER, as_dtype(number))
    if isinstance(kind, types.List) and isinstance(kind.dtype, types.Integer):
        return Kind(INTEGERS, as_dtype(types.unliteral(kind.dtype)), 1)
    if isinstance(kind, types.BaseTuple) and all(isinstance(each, types.Integer) for each in kind):
        is_signed = len(kind) == 0 or any(each.signed for each in kind)
        return Kind(INTEGERS, np.dtype(np.int64 if is_signed else np.uint64), 1)
    return Kind(HANDLE if isinstance(kind, HandleType) else OTHER)


def _on_stack(builder: Any, items: list[Any]) -> Any:
    first = cgutils.alloca_once(builder, items[0].type if items else I64, max(len(items), 1))
    for place, item in enumerate(items):
        builder.store(item, cgutils.gep(builder, first, place))
    return first


def _array_fields(site: CallSite, kind: Any, value: Any) -> dict[str, Any]:
    if isinstance(kind, DeviceArrayType):
        members = members_of(site.context, site.builder, kind, value)
        fields = {name: getattr(members, name) for name in ARRAY_WORDS}
    else:
        members = site.context.make_array(kind)(site.context, site.builder, value)
        fields = {"address": members.data, "is_writable": kind.mutable}
    for name in ("shape", "strides"):
        fields[name] = _on_stack(
            site.builder, cgutils.unpack_tuple(site.builder, getattr(members, name), kind.ndim)
        )
    return fields | {"meminfo": members.meminfo}


def _number_fields(site: CallSite, kind: Any, value: Any) -> dict[str, Any]:
    widest = _number_type(kind)
    number = site.context.get_value_as_data(
        site.builder, widest, site.context.cast(site.builder, value, kind, widest)
    )
    return {"address": _on_stack(site.builder, [number])}


def _integers_fields(site: CallSite, kind: Any, value: Any, itemsize: int) -> dict[str, Any]:
    builder = site.builder
    if isinstance(kind, types.List):
        address, length = items_of_list(site.context, builder, kind, value)
    else:
        items = CallSite(site.context, builder, tuple(kind), cgutils.unpack_tuple(builder, value, len(kind)))
        address, length = _on_stack(builder, items.words()), I64(len(kind))
    return {
        "address": address,
        "shape": _on_stack(builder, [length]),
        "strides": _on_stack(builder, [I64(itemsize)]),
    }


def _fields(site: CallSite, kind: Any, value: Any) -> dict[str, Any]:
    category, dtype, rank = kind_of(kind)
    if category in (CONSTANT, OTHER):
        return {"rank": ABSENT, "is_bare": True, "meminfo": 0}
    if category == HANDLE:
        return {"rank": 0, "address": members_of(site.context, site.builder, kind, value).word}
    if category == INTEGERS:
        fields = _integers_fields(site, kind, value, dtype.itemsize)
    else:
        fields = (_array_fields if category == ARRAY else _number_fields)(site, kind, value)
    plain = {
        "device": HOST,
        "stream": 0,
        "is_writable": False,
        "meminfo": 0,
        "is_signed": getattr(dtype, "kind", "") == "i",
    }
    return plain | {"rank": rank, "itemsize": dtype.itemsize, "is_bare": category == NUMBER} | fields


def put_values(site: CallSite) -> Any:
    """Write a Value for each argument on the stack, and return the address of the first."""
    builder = site.builder
    first = stack_slot(builder, len(site.types) * size_of(Value))
    for position, (kind, value) in enumerate(zip(site.types, site.values, strict=True)):
        for name, field in _fields(site, kind, value).items():
            word = I64(int(field)) if isinstance(field, int) else field
            address = builder.add(first, I64(position * size_of(Value) + getattr(Value, name).offset))
            builder.store(
                word if word.type == I64 else builder.ptrtoint(word, I64), pointer(builder, address)
            )
    return first

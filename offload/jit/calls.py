"""Compiling a call of an operation, which `linking` knows by its name."""

from collections.abc import Iterable
from typing import Any

from numba import types

from ..native.primitives import I64, CallSite
from ..native.user_calls import UserCall, emit_user_call
from .linking import link
from .marshalling import kind_of, put_values
from .types import EventType, members_of
from .values import CONSTANT, VALUES_VERSION


def _read_result(site: CallSite, kind: Any, word: Any) -> Any:
    """An entry's result is nothing, an integer, or a new reference to an Event's MemInfo."""
    if isinstance(kind, EventType):
        members = members_of(site.context, site.builder, kind)
        members.meminfo = site.builder.inttoptr(word, members.meminfo.type)
        return members._getvalue()
    return word if isinstance(kind, types.Integer) else site.context.get_constant_null(kind)


def emit_operation(site: CallSite, name: str, parameters: Iterable[str], result_type: Any) -> Any:
    kinds = [kind_of(each) for each in site.types]
    # An integer that was left out is passed as if it had been given.
    arguments = [
        (types.int64, I64(each.value))
        if isinstance(each, types.Omitted) and kind.category != CONSTANT
        else (each, value)
        for each, value, kind in zip(site.types, site.values, kinds, strict=True)
    ]
    request = name, VALUES_VERSION, tuple(zip(parameters, map(tuple, kinds), strict=True))
    boxed = [position for position, kind in enumerate(kinds) if kind.category != CONSTANT]
    given = CallSite(
        site.context, site.builder, *(tuple(each[part] for each in arguments) for part in range(2))
    )
    return emit_user_call(given, UserCall(link, request, boxed, result_type, put_values, _read_result))


def emit_internal(site: CallSite, name: str, result_type: Any, **arguments: tuple[Any, Any]) -> Any:
    """Each argument is a numba type and a value."""
    kinds, values = (tuple(each[part] for each in arguments.values()) for part in range(2))
    return emit_operation(CallSite(site.context, site.builder, kinds, values), name, arguments, result_type)

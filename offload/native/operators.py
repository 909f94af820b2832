"""What Python's operators and built-in functions mean in compiled code.

An integer of any kind is a signed word, so one rule types each operator. numba would first try all of its
rules for arrays, strings and dates, and would compile `min`, `max` and `in` as functions of their own.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

from numba import types

from .numba_internals import cgutils, signature
from .primitives import CallSite, is_integer, primitive
from .structs import element_type, get_element, set_element

_ARITHMETIC = "add", "sub", "mul", "floordiv", "mod", "lshift", "rshift", "and", "or", "xor"
_TESTS = "not_", "eq", "ne", "lt", "le", "gt", "ge"


def _common_type(*kinds: Any) -> Any:
    """That in which numbers are combined; None if one is no number."""
    if all(map(is_integer, kinds)):
        return types.int64
    return types.float64 if all(is_integer(kind) or kind == types.float64 for kind in kinds) else None


def _for_numbers(result: Any) -> Callable[..., Any]:
    return lambda *kinds: _common_type(*kinds) and result


def _converted(site: CallSite, kind: Any) -> list[Any]:
    arguments = zip(site.values, site.types, strict=True)
    return [site.context.cast(site.builder, value, given, kind) for value, given in arguments]


def _as_in_numba(operation: Callable[..., Any], result: Any = None, operands: Any = None) -> None:
    """numba writes the instructions. Both types are by default the common one."""

    def emit(site: CallSite) -> Any:
        kind = operands or _common_type(*site.types)
        write = site.context.get_function(operation, signature(result or kind, *[kind] * len(site.types)))
        return write(site.builder, _converted(site, kind))

    primitive(emit, _for_numbers(result) if result else _common_type)(operation)


def _extreme(function: Callable[..., Any], relation: str) -> None:
    def emit(site: CallSite) -> Any:
        def better(best: Any, other: Any) -> Any:
            return site.builder.select(site.builder.icmp_signed(relation, other, best), other, best)

        return functools.reduce(better, site.words())

    primitive(emit, lambda *kinds: types.int64 if all(map(is_integer, kinds)) else None)(function)


def _emit_contains(site: CallSite) -> Any:
    builder, items = site.builder, cgutils.unpack_tuple(site.builder, site.values[0])
    choices = CallSite(site.context, builder, tuple(site.types[0]), tuple(items)).words()
    return functools.reduce(builder.or_, [builder.icmp_signed("==", site.word(1), each) for each in choices])


def _contains_type(items: Any, item: Any) -> Any:
    is_known = isinstance(items, types.BaseTuple) and all(map(is_integer, (*items, item)))
    return types.boolean if is_known else None


def _emit_item(site: CallSite) -> Any:
    if isinstance(site.types[0], types.BaseTuple):
        return cgutils.unpack_tuple(site.builder, site.values[0])[site.types[1].literal_value]
    return get_element(site)


def _item_type(items: Any, index: Any) -> Any:
    """A tuple's index must be a constant."""
    if isinstance(items, types.BaseTuple) and isinstance(index, types.IntegerLiteral):
        return items[index.literal_value]
    return element_type(items, index)


def define_operators() -> None:
    for name in _ARITHMETIC:
        _as_in_numba(getattr(operator, f"__{name}__"))
        _as_in_numba(getattr(operator, f"__i{name}__"))
    for name in _TESTS:
        _as_in_numba(getattr(operator, name), types.boolean)
    for operation in (operator.neg, operator.invert, abs):
        _as_in_numba(operation)
    _as_in_numba(bool, types.boolean)
    _as_in_numba(operator.truediv, types.float64, types.float64)
    _extreme(min, "<")
    _extreme(max, ">")
    primitive(lambda site: _converted(site, types.int64)[0], _for_numbers(types.int64))(int)
    primitive(_emit_contains, _contains_type)(operator.contains)
    primitive(_emit_item, _item_type)(operator.getitem)
    primitive(set_element, lambda array, index, _: element_type(array, index) and types.void)(
        operator.setitem
    )

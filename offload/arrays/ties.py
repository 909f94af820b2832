"""Tied weights: one array under two names, which a batch restores from two equal copies on the host."""

from typing import Any

import numpy as np

from ..core.errors import last_exception
from ..interop.operand import Operand, as_ndarray, as_operand
from ..interop.readers import describe, is_array
from ..interop.sources import without_mask
from ..transfer.blocks import HOST
from .awaiting import before_reading

_BUFFERED_WORDS = 1 << 16
_DISAGREEMENT = "with other source bytes"  # in the failure that `transfer.conflicts` leaves

Tie = tuple[Any, Any]  # two sources for one destination


def _read(array: Any) -> Operand:
    return as_operand(describe(without_mask(array)))


def _place_of(array: Operand) -> object:
    return array.address, array.device, tuple(array.shape), array.strides, array.dtype


def _as_words(array: Operand) -> np.ndarray[Any, Any]:
    unit = min(array.itemsize & -array.itemsize, 8) or 1
    words = array._replace(shape=(*array.shape, array.itemsize // unit), strides=(*array.strides, unit))
    return as_ndarray(words, np.dtype(f"u{unit}"))


def are_equal(operation: str, tie: Tie) -> bool:
    """Whether they are the same view; or else both on the host, and have the same bytes now."""
    one, other = map(_read, tie)
    if _place_of(one) == _place_of(other):
        return True
    if (one.device, other.device, tuple(one.shape), one.dtype) != (
        HOST,
        HOST,
        tuple(other.shape),
        other.dtype,
    ):
        return False
    for array in (one, other):
        before_reading(operation, array)
    pieces = np.nditer(
        (_as_words(one), _as_words(other)),
        ("buffered", "external_loop", "zerosize_ok"),
        buffersize=_BUFFERED_WORDS,
    )
    return all((here == there).all() for here, there in pieces)


def untie(operation: str, dsts: tuple[Any, ...], srcs: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[Tie]]:
    """For a batch that has just been refused. It raises that failure, unless ties may be the reason.

    Then it returns the sources, in which each repeat of a destination has the first one's, and the ties.
    """
    failure, ties, untied = last_exception(operation), [], list(srcs)
    first_sources: dict[object, Any] = {}
    for number, src in enumerate(srcs if _DISAGREEMENT in str(failure) else ()):
        first = first_sources.setdefault(_place_of(_read(dsts[number])), src)
        if first is not src:
            if not (is_array(first) and is_array(src) and are_equal(operation, (first, src))):
                raise failure
            untied[number] = first
            ties.append((first, src))
    if not ties:
        raise failure
    return tuple(untied), ties

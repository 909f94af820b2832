"""Which types may be copied into which, and by what Conversions."""

import functools
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..conversion.formats import CASTINGS, FORMATS, Format, casting_needed
from ..conversion.table import conversion_for
from ..hostcopy.converting import load_converter
from ..native import Object, Struct, helper, static
from ..native.cpython import Py_DecRef, PyDict_GetItemWithError, PyErr_Clear, PyLong_AsLong, PyTuple_Pack
from .dtypes import ForeignType, ItemType, field_runs, is_same_type, refuse_objects

EXACT, UNSAFE = sys.intern("exact"), "unsafe"
UNKNOWN = -1  # in place of a Conversion's address
_MOST_KNOWN = 1024


class Run(NamedTuple):
    """A part of each item that is copied in one way. Only a record has several."""

    offset: int
    dst_size: int
    src_size: int
    conversion: int = 0  # its address


def format_of(dtype: ItemType) -> Format | None:
    found = FORMATS.get(dtype.name)
    return found if found is None or isinstance(dtype, ForeignType) else found.swapped(not dtype.isnative)


def _conversion(dst: Format, src: Format) -> int:
    load_converter()
    return int(conversion_for(dst, src))


def _swapped_runs(dst: np.dtype[Any], src: np.dtype[Any], start: int) -> Iterator[Run]:
    """For types that differ at most in byte order, at any depth."""
    if dst == src:
        yield from (Run(start + offset, size, size) for offset, size in field_runs(dst))
    elif dst.base.names is not None and (fields := dst.base.fields):
        for first in range(start, start + dst.itemsize, dst.base.itemsize or 1):
            for name in dst.base.names:
                yield from _swapped_runs(dst.base[name], src.base[name], first + fields[name][1])
    else:
        unit = 4 if dst.base.kind == "U" else dst.base.itemsize // (2 if dst.base.kind == "c" else 1)
        if not (word := FORMATS.get(f"uint{8 * unit}")):
            raise TypeError(f"the byte order of {dst.base} cannot be changed")
        yield Run(start, dst.itemsize, dst.itemsize, _conversion(word, word.swapped()))


def _merged(runs: list[Run]) -> Iterator[Run]:
    latest, *others = sorted(runs) or [Run(0, 0, 0)]
    for run in others:
        if run.conversion == latest.conversion and run.offset == latest.offset + latest.dst_size:
            size = latest.dst_size + run.dst_size
            latest = Run(latest.offset, size, size, run.conversion)
        else:
            yield latest
            latest = run
    yield latest


def _require_casting(needed: str, casting: str) -> None:
    if CASTINGS.index(casting) < CASTINGS.index(needed):
        raise TypeError(f"that needs casting={needed!r}")


@functools.lru_cache(maxsize=256)
def _find_runs(dst: ItemType, src: ItemType, casting: str) -> tuple[Run, ...]:
    if is_same_type(dst, src):
        return tuple(Run(offset, size, size) for offset, size in field_runs(dst) or [(0, 0)])
    if (
        isinstance(dst, np.dtype)
        and isinstance(src, np.dtype)
        and dst.newbyteorder("=") == src.newbyteorder("=")
    ):
        _require_casting("equiv", casting)
        return tuple(_merged([*_swapped_runs(dst, src, 0)]))
    to, start = format_of(dst), format_of(src)
    if not (to and start):
        raise TypeError("no `casting` converts between those; convert one first")
    _require_casting(casting_needed(to, start), casting)
    return (Run(0, dst.itemsize, src.itemsize, _conversion(to, start)),)


def check_casting(operation: str, casting: str) -> None:
    if casting not in CASTINGS:
        raise ValueError(f"{operation}: casting is {casting!r}; use one of {', '.join(CASTINGS)}")


# What compiled code has no need to ask again: a Conversion's address, or 0, by both types and the casting.
_known: dict[tuple[ItemType, ItemType, str], int] = {}


def runs_between(operation: str, dst: ItemType, src: ItemType, casting: str) -> tuple[Run, ...]:
    """At least one. Raises TypeError unless `casting` allows the copy."""
    check_casting(operation, casting)
    refuse_objects(operation, dst)
    refuse_objects(operation, src)
    try:
        runs = _find_runs(dst, src, casting)
    except TypeError as error:
        raise TypeError(f"{operation}: dst has dtype {dst} but src has {src}; {error}") from None
    if len(_known) >= _MOST_KNOWN:
        _known.clear()
    if dst.names is None:
        _known[dst, src, casting] = runs[0].conversion
    return runs


class _Objects(Struct):
    known: int
    exact: int


_OBJECTS = static(_Objects)
_OBJECTS.known, _OBJECTS.exact = id(_known), id(EXACT)


@helper
def known_conversion(dst: Object, src: Object, casting: Object) -> int:
    """For two results of `read_plain_array`. If it is UNKNOWN, `runs_between` has to decide."""
    if not (dst and src):
        return UNKNOWN
    if dst == src and casting == _OBJECTS.exact:
        return 0
    key = PyTuple_Pack(3, dst, src, casting)
    found = key and PyDict_GetItemWithError(_OBJECTS.known, key)
    Py_DecRef(key)
    if not found:
        PyErr_Clear()  # a bad `casting` may have no hash
    return PyLong_AsLong(found) if found else UNKNOWN

"""How a value that is no array, such as a fill's, becomes items of a type."""

import functools
import reprlib
import sys
from typing import Any

import numpy as np

from .dtypes import ForeignType, ItemType, refuse_objects

PLAIN_VALUES = (int, float, complex, str, bytes, tuple, list, np.generic)


def as_items(value: Any, dtype: ItemType, operation: str = "fill") -> Any:
    """`value` as a host array of `dtype`. It may be rounded to a float, but not changed otherwise."""
    if type(value) in (int, float):
        return _number_as_item(value, repr(value), dtype, operation)
    if isinstance(value, np.generic) and isinstance(dtype, np.dtype) and value.dtype == dtype:
        return np.asarray(value, dtype)
    return _as_items(value, dtype, operation)


@functools.lru_cache(maxsize=64)
def _number_as_item(value: float, spelling: str, dtype: ItemType, operation: str) -> Any:
    """It is cached because the checks take longer than a small fill.

    `spelling` is there for the cache's key, in which 0.0 would otherwise equal -0.0, and 1 equal 1.0.
    """
    return _as_items(value, dtype, operation)


def _as_items(value: Any, dtype: ItemType, operation: str) -> Any:
    refuse_objects(operation, dtype)
    try:
        with np.errstate(over="raise", invalid="raise"):
            items = (
                _convert_to_foreign(value, dtype)
                if isinstance(dtype, ForeignType)
                else _convert(value, dtype)
            )
    except (ArithmeticError, TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{operation}: {reprlib.repr(value)} does not fit dtype {dtype} ({error})") from None
    return items


def _convert(value: Any, dtype: np.dtype[Any]) -> Any:
    if dtype.names is not None and not (isinstance(value, np.ndarray | np.void) and value.dtype == dtype):
        # Field by field, so that each gets the checks below.
        loose = np.array(value, [(name, object, dtype[name].shape) for name in dtype.names])
        items = np.zeros(loose.shape, dtype)
        for name in dtype.names:
            items[name] = _convert(loose[name].tolist(), dtype[name].base)
        return items
    given = np.asarray(value)
    if (dtype.kind in "biufc" or dtype.isbuiltin == 2) and (
        given.dtype.kind in "SUMm" or (given.dtype.kind == "O" and None in given.flat)
    ):
        raise TypeError("it is not a number")
    if given.dtype.kind == "c" and "complex" not in dtype.name:
        raise TypeError("it is complex")
    items = np.asarray(value, dtype)
    if not _is_unchanged(items, given):
        raise ValueError(f"it would become {items}")
    return items


def _is_same_time(items: Any, given: Any) -> bool:
    """NumPy wraps around when a time is out of a unit's range, and again when it compares two units."""
    if given.dtype.kind in "biuf":
        return bool((items.astype(np.int64) == given).all())
    if np.isnat(items).all() or (given.dtype.kind in "SU" and items.dtype.kind == "m"):  # it names no unit
        return True
    exact = given.astype(items.dtype.kind)  # in the unit that the value itself has
    is_same = (items.astype(exact.dtype) == exact) & (items == exact)
    if given.dtype.kind in "SU" and items.dtype.kind == "M":  # with many digits, even reading the text wraps
        is_same &= items.astype("M8[Y]") == given.astype("M8[Y]")
    return bool((is_same | np.isnat(exact)).all())


def _require_in_range(given: Any, rounded: Any, largest: float, epsilon: float) -> None:
    """Past their range, the narrow floats give infinity, NaN or their largest value, by type."""
    half_step = 2.0 ** np.floor(np.log2(largest)) * epsilon / 2
    is_near = np.isfinite(rounded) & (np.abs(given) <= largest + half_step)
    if not np.where(
        np.isfinite(given), is_near, (rounded == given) | np.isnan(given) & np.isnan(rounded)
    ).all():
        raise ValueError(f"it would become {rounded}")


def _is_rounded(items: Any, given: Any) -> bool:
    """For the types of ml_dtypes."""
    if "int" in items.dtype.name:
        return bool((items.astype(np.int64) == given).all())
    if "ml_dtypes" in sys.modules and items.dtype.name.lstrip("b").startswith("float"):
        limits = sys.modules["ml_dtypes"].finfo(items.dtype)
        _require_in_range(given.astype(float), items.astype(float), float(limits.max), float(limits.eps))
    return True


def _is_unchanged(items: Any, given: Any) -> bool:
    kind = items.dtype.kind
    if kind in "SU":
        return bool((items == given.astype(kind)).all())
    if issubclass(items.dtype.type, np.void):
        return bool(given.itemsize <= items.itemsize)
    if kind in "Mm":
        return _is_same_time(items, given)
    if items.dtype.isbuiltin == 2:  # registered by another package, whose casts report nothing
        return _is_rounded(items, given)
    return kind not in "biu" or bool((items == given).all())


def _convert_to_foreign(value: Any, dtype: ForeignType) -> Any:
    """Only the library that brought the type knows how to round to it."""
    if known := getattr(sys.modules.get("ml_dtypes"), dtype.name, None):
        return _convert(value, np.dtype(known))
    torch = sys.modules.get("torch")
    if torch is None or not hasattr(torch, dtype.name):
        raise TypeError("import ml_dtypes, or pass an array of that type")
    known = getattr(torch, dtype.name)
    items = torch.tensor(value, dtype=known, device="cpu")
    if known.is_floating_point:
        limits = torch.finfo(known)
        _require_in_range(np.asarray(value, float), items.double().numpy(), limits.max, limits.eps)
    return items

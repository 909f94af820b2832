"""Sources that are no plain arrays, but that `numpy.copyto` would take: values, lists and columns."""

from typing import Any

import numpy as np

from ..conversion.formats import BOOL, FLOAT, SIGNED
from .casting import format_of
from .dtypes import ItemType
from .operand import Described
from .readers import NotAnArrayError, describe, is_array, is_dataset, is_masked_type
from .values import as_items

_ANY_VALUE_THAT_FITS = ("exact", "safe", "same_kind")  # the castings under which Python's values adapt
_LISTS = (list, tuple, range)


def without_mask(src: Any) -> Any:
    """A masked array's data, if nothing in it is masked, as in most that netCDF4 returns."""
    if is_masked_type(type(src)) and not np.ascontiguousarray(src.mask).view(np.uint8).any():
        return np.asarray(src)
    return src


def first_item(src: Any) -> Any:
    """Of nested lists."""
    while isinstance(src, _LISTS) and src:
        src = src[0]
    return src


def _refuse_masks_within(src: Any) -> None:
    """NumPy would drop them."""
    if isinstance(src, _LISTS) and src and np.ndim(src[0]):
        for each in src:
            _refuse_masks_within(each)
    elif is_masked_type(type(src)):
        describe(without_mask(src))


def _adapts(src: Any, dtype: ItemType) -> bool:
    """Whether these are Python's own values, which have no size, and of a kind that the type holds."""
    first, wanted = first_item(src), format_of(dtype)
    if isinstance(first, np.generic) or not isinstance(first, (int, float, complex, str, bytes, *_LISTS)):
        return False
    if wanted is None:
        return True
    values = np.asarray(src)
    given = format_of(values.dtype) if values.size else None
    highest_kind = SIGNED if BOOL < wanted.kind < FLOAT else wanted.kind
    return given is None or given.kind <= highest_kind


def describe_source(operation: str, src: Any, dtype: ItemType | None, casting: str) -> Described:
    """`dtype` is the destination's, if that is known. The result may be a copy, so it serves only once."""
    try:
        return describe(without_mask(src) if isinstance(src, np.ndarray) else src)
    except NotAnArrayError:
        if is_dataset(src):
            raise
    if is_array(first_item(src)):
        _refuse_masks_within(src)
    if dtype is not None and casting in _ANY_VALUE_THAT_FITS and _adapts(src, dtype):
        return describe(as_items(src, dtype, operation))
    array = np.asarray(src)
    return describe(src if array.dtype.hasobject and array.ndim == 0 else array)  # that raises

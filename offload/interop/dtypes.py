"""Item types, in every library's spelling."""

import functools
import importlib.util
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..conversion.formats import FORMATS

_NUMPY_NAMES = frozenset(np.dtype(code).name for code in "?bhilBHILefdFD")


@dataclass(frozen=True, eq=False)  # `named_type` makes only one of each
class ForeignType:
    """An item type that NumPy lacks, such as bfloat16. It has the few attributes of a dtype that we read."""

    name: str
    itemsize: int
    hasobject = False
    isnative = True
    names = None

    def __str__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[object, ...]:
        return named_type, (self.name, self.itemsize)


ItemType = np.dtype[Any] | ForeignType


@functools.cache  # compiled code compares types by their addresses
def named_type(name: str, itemsize: int) -> ItemType:
    return np.dtype(name) if name in _NUMPY_NAMES else ForeignType(name, itemsize)


def is_numpy_number(dtype: ItemType) -> bool:
    """Whether it is one of NumPy's own numbers, in either byte order, and no long double."""
    return isinstance(dtype, np.dtype) and dtype.char in "?bhilqBHILQefdFD"


def refuse_objects(operation: str, dtype: ItemType) -> None:
    if dtype.hasobject:
        raise TypeError(f"{operation}: dtype {dtype} holds references, which cannot be copied as bytes")


def item_type(operation: str, dtype: Any) -> ItemType:
    """For a `dtype` argument, which may be PyTorch's."""
    if type(dtype).__module__ == "torch" and hasattr(dtype, "itemsize"):
        return named_type(str(dtype).removeprefix("torch."), dtype.itemsize)
    if isinstance(dtype, ForeignType):
        return dtype
    if isinstance(dtype, str) and dtype in FORMATS and dtype not in np.sctypeDict:
        return named_type(dtype, FORMATS[dtype].itemsize)
    found: np.dtype[Any] = np.dtype(dtype)
    refuse_objects(operation, found)
    if found.kind in "SU" and found.itemsize == 0:
        return np.dtype((found, 1))  # as NumPy does for a string of no given length
    if found.shape:
        raise TypeError(f"{operation}: move the shape in dtype {found} to the array's shape")
    return found


def numpy_type(operation: str, dtype: ItemType) -> np.dtype[Any]:
    if not isinstance(dtype, ForeignType):
        return dtype
    library = importlib.util.find_spec("ml_dtypes") and importlib.import_module("ml_dtypes")
    if not hasattr(library, dtype.name):
        raise TypeError(
            f"{operation}: NumPy has no {dtype}; install ml_dtypes, or pass `xp=torch` or another dtype"
        )
    scalar_type: type[np.generic] = getattr(library, dtype.name)
    return np.dtype(scalar_type)


def is_same_type(one: ItemType, other: ItemType) -> bool:
    if isinstance(one, ForeignType) or isinstance(other, ForeignType):
        # ml_dtypes gives NumPy types with the names that PyTorch and DLPack use.
        return one.name == other.name and (one.isnative == other.isnative or one.itemsize == 1)
    return one == other


def require_same_type(operation: str, dst: ItemType, src: ItemType) -> None:
    """For the operations that never convert."""
    refuse_objects(operation, dst)
    refuse_objects(operation, src)
    if not is_same_type(dst, src):
        raise TypeError(
            f"{operation}: dst has dtype {dst} but src has {src}; convert one first, as `copy` can"
        )


@functools.lru_cache(maxsize=256)
def field_runs(dtype: ItemType) -> tuple[tuple[int, int], ...]:
    """The (offset, size) runs of an item that its fields cover.

    The gaps are not ours to write: in `records[["x", "z"]]` they hold the field "y".
    """
    if isinstance(dtype, ForeignType) or dtype.base.fields is None:
        return ((0, dtype.itemsize),)
    record = dtype.base  # a field may be an array of records
    pieces = sorted(
        (start + field[1] + offset, size)
        for start in range(0, dtype.itemsize, record.itemsize or 1)
        for field in (record.fields or {}).values()
        for offset, size in field_runs(field[0])
    )
    runs: list[tuple[int, int]] = []
    for offset, size in pieces:
        if runs and offset <= sum(runs[-1]):
            runs[-1] = (runs[-1][0], max(runs[-1][1], offset + size - runs[-1][0]))
        else:
            runs.append((offset, size))
    return tuple(runs)

"""`CFI_cdesc_t`, the C descriptor of Fortran 2018. The standard fixes only its first three fields."""

import ctypes
import struct
from typing import Any, NamedTuple

import numpy as np

from ..interop.dtypes import ItemType
from ..interop.operand import Operand
from ..native import libc
from ..transfer.layouts import SIZE_LIMIT

MAX_RANK = 15

_DIMENSION = struct.Struct("qqq")  # lower bound, extent, and stride in bytes
_GNU_HEAD = struct.Struct("QQibbh")  # address, item size, version, rank, attribute, type
_FLANG_HEAD = struct.Struct("QQiBbBx")  # the same, but the type comes before the attribute
_GNU_VERSION, _FLANG_VERSIONS = 1, (20180515, 20240719)
_GNU_ALLOCATABLE, _GNU_OTHER, _FLANG_OTHER = 1, 2, 0
# The kind of C's long double is 10 where that is x87's format, though an item then takes 16 bytes.
_LONG_DOUBLE_KIND = 10 if np.finfo(np.longdouble).nmant == 63 else np.dtype(np.longdouble).itemsize

# NumPy's letters for the types. gfortran's code is a family, plus 256 times Fortran's kind.
_GNU_FAMILIES = {1: "i", 2: "b", 3: "f", 4: "c", 5: "S", 6: "V"}
_FLANG_TYPES = {
    **dict.fromkeys(range(1, 25), "i"),
    **dict.fromkeys((25, 27, 28), "f"),
    **dict.fromkeys((34, 35), "c"),
    **{39: "b", 40: "S", 44: "U"},
    **dict.fromkeys(range(45, 49), "u"),
}


class Fields(NamedTuple):
    address: int
    dtype: np.dtype[Any]
    lower_bounds: tuple[int, ...]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    may_be_assumed_size: bool  # it is neither a pointer nor allocatable


def _dtype(letter: str, itemsize: int) -> np.dtype[Any]:
    """Plain bytes, for a type that NumPy has no sure match for."""
    if letter in "SU" and itemsize:
        return np.dtype(f"{letter}{itemsize // (4 if letter == 'U' else 1)}")
    letter = "i" if letter == "b" and itemsize > 1 else letter  # a wide logical
    is_matched = itemsize in ((8, 16) if letter == "c" else (2, 4, 8) if letter == "f" else (1, 2, 4, 8))
    return np.dtype(f"{letter if is_matched else 'V'}{itemsize}")


def _bytes_at(address: int, nbytes: int) -> bytes:
    if nbytes and (
        not 0 < address < SIZE_LIMIT or any(map(libc.is_unreadable, (address, address + nbytes - 1)))
    ):
        raise ValueError(f"from_cfi: {address:#x} is not in host memory")
    return ctypes.string_at(address, nbytes)


def read(address: int) -> Fields:
    head = _bytes_at(address, _GNU_HEAD.size)
    data, itemsize, version, rank, attribute, code = _GNU_HEAD.unpack(head)
    if version == _GNU_VERSION:
        letter = "U" if code == 5 + (4 << 8) else _GNU_FAMILIES.get(code & 0xFF, "V")
        is_other = attribute == _GNU_OTHER
    elif version in _FLANG_VERSIONS:
        code, attribute = _FLANG_HEAD.unpack(head)[4:]
        letter, is_other = _FLANG_TYPES.get(code, "V"), attribute == _FLANG_OTHER
    else:
        raise ValueError(
            f"from_cfi: the version is {version}, so it is no descriptor of gfortran's or flang's"
        )
    if not 0 <= rank <= MAX_RANK or itemsize >= 2**31:
        raise ValueError(f"from_cfi: the rank is {rank} and the item size {itemsize}, so it is no descriptor")
    dimensions = list(_DIMENSION.iter_unpack(_bytes_at(address + len(head), rank * _DIMENSION.size)))
    lower_bounds, shape, strides = (tuple(each[field] for each in dimensions) for field in range(3))
    return Fields(data, _dtype(letter, itemsize), lower_bounds, shape, strides, is_other)


def _gnu_type(dtype: ItemType) -> int:
    letter = dtype.kind if isinstance(dtype, np.dtype) and dtype.isnative else "V"
    part = dtype.itemsize // 2 if letter == "c" else dtype.itemsize
    real_kind = _LONG_DOUBLE_KIND if part > 8 else part
    kinds = {"i": dtype.itemsize, "b": 1, "f": real_kind, "c": real_kind, "S": 1, "U": 4}
    families = {name: family for family, name in _GNU_FAMILIES.items()} | {"U": 5}
    return families[letter] + (kinds[letter] << 8) if letter in kinds else families["V"]


def pack(
    dtype: ItemType, lower_bounds: tuple[int, ...], array: Operand | None, is_allocatable: bool
) -> bytes:
    """In gfortran's layout. The standard lets only a pointer or an allocatable have bounds other than 0."""
    lower_bounds = lower_bounds if is_allocatable else (0,) * len(lower_bounds)
    rank, attribute = len(lower_bounds), _GNU_ALLOCATABLE if is_allocatable else _GNU_OTHER
    address, shape, strides = array[:3] if array else (0, (0,) * rank, (0,) * rank)
    head = _GNU_HEAD.pack(address, dtype.itemsize, _GNU_VERSION, rank, attribute, _gnu_type(dtype))
    return head + b"".join(map(_DIMENSION.pack, lower_bounds, shape, strides))

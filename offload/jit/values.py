"""The one form in which a user's compiled function shows each argument to an entry.

Everything is an array there: a number has rank 0, and a tuple or list of integers rank 1. What an argument
is, and so which entry can take it, is settled from its `Kind` when the call is linked.
"""

from typing import Any, NamedTuple

from ..native import Struct, helper, inline, words
from ..transfer.checking import read_entry
from ..transfer.views import View

# Users' caches hold the layout of a Value, and these categories. Raise it when they change: a function that
# was compiled for another version then gets no entries, and runs through Python.
VALUES_VERSION = 1
ARRAY, NUMBER, INTEGERS, HANDLE, CONSTANT, OTHER = (
    "array",
    "number",
    "integers",
    "handle",
    "constant",
    "other",
)
ABSENT = -1  # the rank of a CONSTANT or an OTHER


class Kind(NamedTuple):
    category: str
    detail: Any = None  # the dtype; or a CONSTANT's value, which is None, a string, or a default
    rank: int = 0


class Value(Struct):
    rank: int
    address: int  # of the first item; for a HANDLE, its word
    itemsize: int
    is_signed: bool
    device: int
    stream: int
    is_writable: bool
    is_bare: bool  # it is a NUMBER or None, which as a pointer is an address
    meminfo: int  # it keeps the memory alive, if there is one
    shape: int  # the addresses of a word for each axis
    strides: int


@inline
def read_view(view: View, value: Value) -> None:
    view.address, view.rank, view.itemsize = value.address, value.rank, value.itemsize
    view.device, view.stream = value.device, value.stream
    view.is_writable, view.is_bare = value.is_writable, False
    for axis in range(value.rank):
        view.shape[axis], view.strides[axis] = words(value.shape)[axis], words(value.strides)[axis]


@inline
def integer_in(value: Value) -> int:
    """Of a NUMBER; and 0 for None. An unsigned one from 2**63 on comes out negative."""
    return 0 if value.rank == ABSENT else words(value.address)[0]


@helper
def read_pointer(view: View, pointer: Value) -> None:
    if pointer.is_bare:
        view.address, view.stream, view.is_writable, view.is_bare = integer_in(pointer), 0, True, True
    else:
        read_view(view, pointer)


@inline
def length_of(value: Value) -> int:
    return 0 if value.rank == ABSENT else words(value.shape)[0] if value.rank else 1


@helper
def integer_at(value: Value, place: int) -> int:
    """An item of a Value of integers, in host memory."""
    address, size = value.address + (place * words(value.strides)[0] if value.rank else 0), value.itemsize
    return read_entry(address, size, -1 if value.is_signed or size == 8 else (1 << 8 * size) - 1)

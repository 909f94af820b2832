"""Checking a destination and a source against each other, short of copying."""

from ..core.checks import check
from ..core.errors import last_exception
from ..core.transfer import Transfer
from ..native import address_of, at, builtin, compiled, local
from ..native.cpython import PyBool_FromLong, PyLong_AsLongLong
from .dtypes import field_runs, require_same_type
from .operand import Described, as_operand
from .views import View, is_empty, pair_views, read_view


def byte_pairs(operation: str, dst: Described, src: Described) -> list[tuple[Described, Described]]:
    """The pair itself; or, for records with gaps, a pair for each run of fields."""
    require_same_type(operation, dst.dtype, src.dtype)
    if dst.dtype.names is None or field_runs(dst.dtype) == ((0, dst.itemsize),):
        return [(dst, src)]
    dst, src = as_operand(dst), as_operand(src)
    return [
        (
            dst._replace(address=dst.address + offset, itemsize=size),
            src._replace(address=src.address + offset, itemsize=size),
        )
        for offset, size in field_runs(dst.dtype) or [(0, 0)]
    ]


@compiled
def _pair_entry(_: int, arguments: list[int], count: int) -> int:
    transfer, dst, src = at(Transfer, PyLong_AsLongLong(arguments[0])), local(View), local(View)
    read_view(dst, arguments[1])
    read_view(src, arguments[2])
    return PyBool_FromLong(pair_views(transfer, dst, src) and (is_empty(transfer) or check(transfer)))


def checked_transfer(operation: str, dst: Described, src: Described) -> Transfer:
    transfer = Transfer()
    if not builtin(_pair_entry)(address_of(transfer), dst, src):
        raise last_exception(operation)
    return transfer

"""A host array's twin on a device: the same layout, some bytes away."""

from ..arrays.copying import copy_checked, copy_views
from ..arrays.operand import Described, Operand, operand_of
from ..arrays.views import View, locate, plain_dtype, read_view
from ..core.contract import DECLINED, FAILED
from ..core.errors import last_exception
from ..native import builtin, compiled, local
from ..native.cpython import PyLong_AsLongLong, PyLong_FromLongLong


@compiled
def _twin_entry(_: int, arguments: list[int], count: int) -> int:
    """Takes the last four arguments of `copy_with_twin`. Making the twin in Python would double its cost."""
    here, there = local(View), local(View)
    if not plain_dtype(arguments[0]):
        return PyLong_FromLongLong(DECLINED)
    read_view(here, arguments[0])
    read_view(there, arguments[0])
    there.address += PyLong_AsLongLong(arguments[1])
    there.device, there.is_writable = PyLong_AsLongLong(arguments[2]), True
    return copy_views(there, here, 0) if PyLong_AsLongLong(arguments[3]) else copy_views(here, there, 0)


def twin_of(array: Described, shift: int, device: int, owner: object = None) -> Operand:
    address, dtype = locate(array)[0] + shift, array.dtype
    return operand_of((address, array.shape, array.strides, array.itemsize, device, 0, True, dtype, owner))


def copy_with_twin(operation: str, array: Described, shift: int, device: int, to_twin: bool) -> None:
    outcome = builtin(_twin_entry)(array, shift, device, to_twin)
    if outcome == DECLINED:
        twin = twin_of(array, shift, device)
        copy_checked(operation, *((twin, array) if to_twin else (array, twin)))
    elif outcome == FAILED:
        raise last_exception(operation)

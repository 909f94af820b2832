"""The device's copy of a mapped host array. It has the same shape and strides, some bytes away."""

from ..arrays.items import copy_items, copy_views_for_python
from ..core.errors import last_exception
from ..device.contract import DECLINED, FAILED, ExecutionPolicy
from ..dispatch.submission import UNCAPTURED
from ..interop.destinations import note_written
from ..interop.operand import Described, Operand, operand_of
from ..interop.views import addresses_of, plain_dtype, read_view
from ..native import Object, builtin, local
from ..transfer.views import View


def device_copy_of(array: Described, shift: int, device: int, owner: object = None) -> Operand:
    address, dtype = addresses_of(array)[0] + shift, array.dtype
    return operand_of((address, array.shape, array.strides, array.itemsize, device, 0, True, dtype, owner))


@builtin
def _update_plain(array: Object, shift: int, device: int, is_upload: bool, policy: ExecutionPolicy) -> int:
    """It declines a dtype that is not plain. Describing the device's copy in Python would double the cost."""
    here, there = local(View), local(View)
    if not plain_dtype(array):
        return DECLINED
    read_view(here, array)
    read_view(there, array)
    there.address, there.device, there.is_writable = here.address + shift, device, True
    dst, src = (there, here) if is_upload else (here, there)
    return copy_views_for_python(dst, src, policy, False)


def update(
    operation: str,
    array: Described,
    shift: int,
    device: int,
    is_upload: bool,
    policy: ExecutionPolicy = UNCAPTURED,
) -> None:
    """Copy `array` to its copy on the device, or back. By default a graph may not record that."""
    outcome = _update_plain(array, shift, device, is_upload, policy)
    if outcome == DECLINED:
        there = device_copy_of(array, shift, device)
        dst, src = (there, array) if is_upload else (array, there)
        copy_items(operation, dst, src, policy)
    elif outcome == FAILED:
        raise last_exception(operation)
    elif not is_upload:
        note_written(array)
